//! Cases on the Sharing table.

use memlane_plugin_api::abi::*;

use super::super::case::{Case, Checked, Stage, Stop, fenced, pattern, require, same_bytes};
use super::super::device::{Access, LENGTH, Memory};
use super::super::loaded::{Loaded, call, honours_size, refused, succeeded};

fn has_sharing(plugin: &Loaded) -> bool {
    plugin.tables.sharing.is_some()
}

pub const CASES: &[Case] = &[
    Case {
        name: "sharing/info",
        rule: "a sharing lane is declared, and has memory that it can share",
        paired: false,
        applies: has_sharing,
        run: info,
    },
    Case {
        name: "sharing/import",
        rule: "an import is the exporter's memory, and outlives the export and other imports",
        paired: true,
        applies: has_sharing,
        run: import,
    },
    Case {
        name: "sharing/own-export",
        rule: "a process can import what it exported itself",
        paired: false,
        applies: has_sharing,
        run: own_export,
    },
    Case {
        name: "sharing/copy-process",
        rule: "a copy reaches each range of the exporter's process, or fails",
        paired: true,
        applies: |plugin| (plugin.tables.sharing).is_some_and(|table| table.copy_process.is_some()),
        run: copy_process,
    },
    Case {
        name: "sharing/bad-handle",
        rule: "a handle comes from the peer, and is checked before use",
        paired: false,
        applies: has_sharing,
        run: bad_handle,
    },
];

/// An exported allocation.
struct Shared {
    plugin: &'static Loaded,
    table: SharingTable,
    /// Where it came from, unless from the Sharing table itself.
    memory: Option<Memory>,
    region: Region,
    export: u64,
    handle: Vec<u8>,
    access: Access,
}

impl Shared {
    fn new(stage: &Stage) -> Checked<Self> {
        let plugin = stage.plugin;
        let (table, mut region) = (plugin.tables.sharing.unwrap_or_default(), Region::EMPTY);
        let memory = Memory::of(plugin).filter(|_| table.allocate.is_none());
        match memory {
            Some(memory) => region = memory.allocate(0)?,
            None if table.allocate.is_none() => return Err(Stop::Skip("it has no memory".into())),
            None => succeeded(
                "allocate",
                call!(table.allocate, plugin.instance, LENGTH as u64, &mut region),
            )?,
        }
        require!(
            region.length >= LENGTH as u64,
            "`allocate` gave {} bytes",
            region.length
        );
        let mut access = Access::to(stage, plugin, &region)?;
        if memory.is_none() {
            require!(
                region.base % 4096 == 0,
                "`allocate` gave memory that is not page-aligned"
            );
            same_bytes(
                &access.read(region.base, LENGTH)?,
                &vec![0; LENGTH],
                "new memory",
            )?;
        }
        let (mut export, mut handle, mut length) = (0, vec![0; 2 * MAX_SHARING_HANDLE], 0);
        let status = call!(
            table.export_region,
            plugin.instance,
            &region,
            &mut export,
            handle.as_mut_ptr(),
            &mut length
        );
        succeeded("export_region", status)?;
        require!(
            length <= MAX_SHARING_HANDLE,
            "the handle has {length} bytes"
        );
        handle.truncate(length);
        Ok(Self {
            plugin,
            table,
            memory,
            region,
            export,
            handle,
            access,
        })
    }

    fn try_import(&self, handle: &[u8], mapped: &mut Region) -> Status {
        fenced(handle, |at| {
            call!(
                self.table.import_region,
                self.plugin.instance,
                at,
                handle.len(),
                &self.region,
                mapped
            )
        })
    }

    fn import(&self, handle: &[u8]) -> Checked<Region> {
        let mut mapped = Region::EMPTY;
        succeeded("import_region", self.try_import(handle, &mut mapped))?;
        require!(
            mapped.length >= LENGTH as u64,
            "the import has {} bytes",
            mapped.length
        );
        Ok(mapped)
    }

    fn close_import(&self, mapped: &Region) {
        call!(self.table.close_import, self.plugin.instance, mapped);
    }

    fn holds(&mut self, address: u64, seed: usize, what: &str) -> Checked {
        same_bytes(
            &self.access.read(address, LENGTH)?,
            &pattern(seed, LENGTH),
            what,
        )
    }

    fn release_export(&self) {
        if self.table.release_export.is_some() {
            call!(self.table.release_export, self.plugin.instance, self.export);
        }
    }

    fn free(self) -> Checked {
        match self.memory {
            Some(memory) => return memory.free(&self.region),
            None => call!(self.table.free, self.plugin.instance, &self.region),
        }
        Ok(())
    }
}

fn info(stage: &Stage) -> Checked {
    let (plugin, mut info) = (stage.plugin, SharingInfo::EMPTY);
    let table = plugin.tables.sharing.unwrap_or_default();
    succeeded("info", call!(table.info, plugin.instance, &mut info))?;
    honours_size("info", |info| call!(table.info, plugin.instance, info))?;
    match info.flags & MEMORY_HOST_ACCESSIBLE {
        0 => require!(
            plugin.tables.memory.is_some(),
            "it shares its own kinds, but has no Memory table"
        ),
        _ => require!(
            table.allocate.is_some(),
            "it shares host memory, but lacks `allocate`"
        ),
    }
    plugin.declares(&info.lane)
}

fn import(stage: &Stage) -> Checked {
    let mut shared = Shared::new(stage)?;
    let (base, mine, theirs) = (
        shared.region.base,
        usize::from(stage.first),
        usize::from(!stage.first),
    );
    shared.access.write(base, &pattern(mine, LENGTH))?;
    let handle = stage.partner.exchange(&shared.handle)?;
    let (once, again) = (shared.import(&handle)?, shared.import(&handle)?);
    shared.holds(once.base, theirs, "an import")?;
    let retire = shared.table.retire_import.or(shared.table.close_import);
    call!(retire, shared.plugin.instance, &once);
    stage.partner.barrier()?;
    shared
        .access
        .write(again.base, &pattern(2 + mine, LENGTH))?;
    stage.partner.barrier()?;
    shared.holds(base, 2 + theirs, "after the importer wrote")?;
    shared.release_export();
    stage.partner.barrier()?;
    shared.holds(again.base, 2 + mine, "an import whose export was released")?;
    shared.close_import(&again);
    stage.partner.barrier()?;
    shared.free()
}

fn copy_process(stage: &Stage) -> Checked {
    let shared = Shared::new(stage)?;
    let (mine, theirs) = (usize::from(stage.first), usize::from(!stage.first));
    let (mut own, mut room) = (pattern(mine, LENGTH), vec![0; LENGTH]);
    let handle = stage.partner.exchange(&shared.handle)?;
    let address = (stage.partner).exchange(&(own.as_mut_ptr() as usize).to_ne_bytes())?;
    let address = usize::from_ne_bytes(address[..].try_into().unwrap_or_default());
    let copy = |local: usize, remote: usize, write: u32| {
        let [local, remote] = [local, remote].map(|base| {
            [(0, 7), (7, LENGTH - 7)].map(|(offset, length)| IoVec {
                base: (base + offset) as *const u8,
                length,
            })
        });
        Ok::<_, Stop>(call!(
            shared.table.copy_process,
            shared.plugin.instance,
            handle.as_ptr(),
            handle.len(),
            local.as_ptr(),
            remote.as_ptr(),
            2,
            write
        ))
    };
    let local = room.as_mut_ptr() as usize;
    let status = copy(local, address, 0)?;
    // Both sides give up together, or the other would be left waiting.
    let is_denied = [u8::from(status == Status::UNSUPPORTED)];
    if stage.partner.exchange(&is_denied)? != [0] || is_denied != [0] {
        return Err(Stop::Skip("the kernel forbids it here".into()));
    }
    succeeded("copy_process", status)?;
    same_bytes(&room, &pattern(theirs, LENGTH), "a read")?;
    room.copy_from_slice(&pattern(2 + mine, LENGTH));
    succeeded("copy_process", copy(room.as_ptr() as usize, address, 1)?)?;
    stage.partner.barrier()?;
    same_bytes(&own, &pattern(2 + theirs, LENGTH), "a write")?;
    let status = copy(room.as_mut_ptr() as usize, 1, 0)?;
    require!(status != Status::OK, "a copy from nowhere succeeded");
    stage.partner.barrier()?;
    shared.free()
}

fn own_export(stage: &Stage) -> Checked {
    let mut shared = Shared::new(stage)?;
    let mapped = shared.import(&shared.handle)?;
    shared
        .access
        .write(shared.region.base, &pattern(0, LENGTH))?;
    shared.holds(mapped.base, 0, "the import")?;
    shared.close_import(&mapped);
    shared.holds(
        shared.region.base,
        0,
        "the allocation, after its import was closed",
    )?;
    shared.release_export();
    shared.free()
}

fn bad_handle(stage: &Stage) -> Checked {
    let shared = Shared::new(stage)?;
    for length in 0..shared.handle.len() {
        let status = shared.try_import(&shared.handle[..length], &mut Region::default());
        refused(
            &format!("`import_region` of a handle cut to {length} bytes"),
            status,
        )?;
    }
    shared.release_export();
    shared.free()
}
