//! Cases on the Copier table. The memory comes from the plugin itself, or else from another.

use memlane_plugin_api::abi::*;

use super::super::case::{Case, Checked, Stage, Stop, pattern, require, same_bytes};
use super::super::device::{Access, LENGTH, Memory, Queue, row};
use super::super::loaded::{Loaded, call, honours_size, succeeded, unless};

fn has_copier(plugin: &Loaded) -> bool {
    plugin.tables.copier.is_some()
}

pub const CASES: &[Case] = &[
    Case {
        name: "copier/info",
        rule: "a copier names a declared lane and a direction, and refuses kinds that it does not know",
        paired: false,
        applies: has_copier,
        run: info,
    },
    Case {
        name: "copier/copies",
        rule: "each claimed direction copies exactly its bytes, and `poll` counts each copy once",
        paired: false,
        applies: has_copier,
        run: |stage| for_each_kind(stage, copies),
    },
    Case {
        name: "copier/rows",
        rule: "a copier that claims rows copies each row, and nothing between them",
        paired: false,
        applies: has_copier,
        run: |stage| for_each_kind(stage, rows),
    },
];

fn info(stage: &Stage) -> Checked {
    let (plugin, mut info) = (stage.plugin, CopierInfo::EMPTY);
    let table = plugin.tables.copier.unwrap_or_default();
    succeeded("info", call!(table.info, plugin.instance, &mut info))?;
    honours_size("info", |info| call!(table.info, plugin.instance, info))?;
    plugin.declares(&info.lane)?;
    require!(info.bandwidth != [0; 3], "no direction has a bandwidth");
    let foreign = Region {
        kind: Name::new("no-such-kind"),
        base: 4096,
        length: 4096,
        ..Region::EMPTY
    };
    let status = call!(table.accepts, plugin.instance, &foreign);
    require!(
        status == Status::UNSUPPORTED,
        "`accepts` of an unknown kind returned status {}",
        status.0
    );
    Ok(())
}

/// The queue that is checked, an allocation, and the memory plugin's own way to reach that.
struct Bench {
    queue: Queue,
    base: u64,
    reference: Access,
}

/// Runs `work` on every kind of memory that the copier accepts.
fn for_each_kind(stage: &Stage, work: fn(&mut Bench) -> Checked) -> Checked {
    let others = stage.memory_plugins.iter().filter_map(|path| {
        let other = Loaded::open(path, &stage.plugin.settings).ok()?;
        other.probe().ok().and(Memory::of(other))
    });
    for memory in Memory::of(stage.plugin).into_iter().chain(others) {
        let mut accepted = false;
        for (_, region) in memory.allocate_each()? {
            if let Some(queue) = Queue::open(stage, stage.plugin, &region)? {
                accepted = true;
                let reference = Access::to(stage, memory.plugin, &region)?;
                let mut bench = Bench {
                    queue,
                    base: region.base,
                    reference,
                };
                attached(stage, memory, &region, &mut bench, work)?;
            }
            memory.free(&region)?;
        }
        if accepted {
            return Ok(());
        }
    }
    Err(Stop::Skip(
        "no memory that it accepts can be allocated; name a plugin with --memory".into(),
    ))
}

fn attached(
    stage: &Stage,
    memory: Memory,
    region: &Region,
    bench: &mut Bench,
    work: fn(&mut Bench) -> Checked,
) -> Checked {
    let (table, instance) = (bench.queue.table, stage.plugin.instance);
    if table.attach.is_none() {
        return work(bench);
    }
    let status = memory.inside(region, || {
        call!(table.attach, instance, region, &mut bench.queue.attachment)
    })?;
    unless(Status::UNSUPPORTED, "attach", status)?;
    work(bench)?;
    call!(table.detach, instance, bench.queue.attachment);
    Ok(())
}

/// Offsets and lengths that do not overlap, in the first half of an allocation.
const RANGES: [(usize, usize); 6] = [
    (0, 1),
    (3, 13),
    (33, 63),
    (128, 4096),
    (5001, 70_001),
    (80_000, 900_000),
];

/// Runs a batch of copies, which are given as offsets, and compares every byte of the destination.
fn batch(bench: &mut Bench, direction: Direction, copies: &[CopyParams]) -> Checked {
    let (device, mut host) = (pattern(1, LENGTH), pattern(2, LENGTH));
    bench.reference.write(bench.base, &device)?;
    let (host_base, device_base) = (host.as_mut_ptr() as u64, bench.base);
    let (mut expected, source, to, from) = match direction {
        Direction::TO_DEVICE => (device, host.clone(), device_base, host_base),
        Direction::FROM_DEVICE => (host.clone(), device, host_base, device_base),
        _ => (device.clone(), device, device_base, device_base),
    };
    for copy in copies {
        for index in 0..copy.rows.max(1) {
            let to = (copy.destination + index * copy.destination_pitch) as usize;
            let from = (copy.source + index * copy.source_pitch) as usize;
            expected[to..][..copy.width as usize]
                .copy_from_slice(&source[from..][..copy.width as usize]);
        }
        bench.queue.start(CopyParams {
            destination: to + copy.destination,
            source: from + copy.source,
            ..*copy
        })?;
    }
    bench.queue.wait()?;
    if direction != Direction::FROM_DEVICE {
        host = bench.reference.read(bench.base, LENGTH)?;
    }
    let name = ["to the device", "from the device", "on the device"][direction.0 as usize];
    same_bytes(&host, &expected, &format!("after copies {name}"))
}

fn directions(bench: &Bench) -> Vec<Direction> {
    (0..3)
        .map(Direction)
        .filter(|&direction| bench.queue.offers(direction))
        .collect()
}

fn copies(bench: &mut Bench) -> Checked {
    for direction in directions(bench) {
        let copy = |(offset, length)| {
            row(
                direction,
                (LENGTH / 2 + offset + 1) as u64,
                offset as u64,
                length,
            )
        };
        batch(bench, direction, &RANGES.map(copy))?;
    }
    Ok(())
}

fn rows(bench: &mut Bench) -> Checked {
    if bench.queue.info.flags & COPIER_ROWS == 0 {
        return Err(Stop::Skip("it does not claim rows".into()));
    }
    for direction in directions(bench) {
        let first = row(direction, LENGTH as u64 / 2 + 8, 16, 40);
        let copy = CopyParams {
            rows: 100,
            destination_pitch: 56,
            source_pitch: 128,
            ..first
        };
        batch(bench, direction, &[copy])?;
    }
    Ok(())
}
