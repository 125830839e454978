//! What applications' allocators give stays on the fast routes for as long as it lives, and no longer.

use std::time::{Duration, Instant};

use memlane::RemoteAccess;
use memlane_emulator::Control;

use super::costs::{Added, SET_UP};
use crate::gpu::{GRANULE, Kind, Memory, Vendor};
use crate::link::{LARGE, Link};
use crate::rank::{Rank, emulator, skip};

cases! {
    a_huge_pool_is_mapped_once: 2,
    a_range_over_three_chunks_is_mapped_once: 2,
    no_range_that_overlaps_restricted_chunks_is_mapped: 2,
    a_pause_costs_no_new_mapping_or_pin: 2,
    freed_memory_is_let_go_and_the_rest_is_kept: 2,
    gdrcopy_pins_windows_of_pools_and_chunks: 2,
}

/// Each range goes by IPC, with no export, open or pin.
#[track_caller]
fn assert_mapped(rank: &Rank, link: &mut Link, memory: &Memory, ranges: &[(usize, usize)]) {
    let before = link.counter(&rank.lane_bytes("ipc"));
    let mut work = || {
        for &(offset, length) in ranges {
            link.pass(memory, offset, length, offset as u64);
        }
    };
    match Control::current() {
        Some(control) => assert_eq!(Added::by(control, work).calls(&SET_UP), 0),
        None => work(),
    }
    let sent: usize = ranges.iter().map(|range| range.1).sum();
    assert_eq!(link.counter(&rank.lane_bytes("ipc")) - before, sent as u64);
}

fn a_huge_pool_is_mapped_once(rank: &mut Rank) {
    const POOL: usize = 20 << 30;
    emulator().set("MEMORY", 48_u64 << 30);
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let pool = gpu.allocate(Kind::Device, POOL);
    link.pass(&pool, 5, LARGE, 1);
    let ranges = [5, 9 << 30, POOL - LARGE].map(|offset| (offset, LARGE));
    assert_mapped(rank, &mut link, &pool, &ranges);
    link.meet();
}

/// Ranges over some of the chunks take turns with the one over all, and none displaces another.
fn a_range_over_three_chunks_is_mapped_once(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    if rank.vendor == Vendor::Rocm && gpu.version() < 70_000_000 {
        skip("CUDA or ROCm 7");
    }
    let memory = gpu.allocate(Kind::Spanning, 3 * GRANULE);
    let ranges = [
        (GRANULE - 5, GRANULE + 10),
        (0, LARGE),
        (2 * GRANULE - 5, LARGE),
    ];
    for (offset, length) in ranges {
        link.pass(&memory, offset, length, 1);
    }
    assert_mapped(rank, &mut link, &memory, &ranges.repeat(2));
    link.meet();
    drop(memory);
    if let Some(control) = Control::current() {
        link.progress_until(|| control.report().imported_bytes == 0);
    }
    link.meet();
}

/// The second and third of four chunks are restricted.
fn no_range_that_overlaps_restricted_chunks_is_mapped(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    if rank.vendor == Vendor::Rocm && gpu.version() < 70_000_000 {
        skip("CUDA or ROCm 7");
    }
    let memory = gpu.allocate(Kind::Spanning, 4 * GRANULE);
    if link.sends {
        let middle = memory.pointer(2 * GRANULE - 4);
        // SAFETY: no peer may touch it, and no operation names the handle.
        unsafe { link.register_restricted(middle, 8, RemoteAccess::None) }.unwrap();
    }
    for (offset, is_mapped) in [
        (0, true),
        (GRANULE - 5, false),
        (2 * GRANULE + 100, false),
        (3 * GRANULE, true),
    ] {
        let before = link.counter(&rank.lane_bytes("ipc"));
        link.pass(&memory, offset, LARGE, 1);
        let mapped = link.counter(&rank.lane_bytes("ipc")) - before;
        assert_eq!(mapped > 0, is_mapped, "{offset}");
    }
    link.meet();
}

/// `GPU_SUITE_PAUSE` gives the seconds.
fn a_pause_costs_no_new_mapping_or_pin(rank: &mut Rank) {
    let seconds = std::env::var("GPU_SUITE_PAUSE").map_or(1.5, |text| text.parse().unwrap());
    let (control, gpu, mut link) = (emulator(), rank.gpu(), Link::new(rank, &[]));
    let [device, managed] = [Kind::Device, Kind::Managed].map(|kind| gpu.allocate(kind, LARGE));
    let time_step = |link: &mut Link| {
        (0..8).for_each(|seed| link.pass(&device, 0, 8, seed));
        link.pass_whole(&managed, 8);
    };
    time_step(&mut link);
    link.pass_whole(&device, 1);
    let added = Added::by(control, || {
        link.wait_until(Some(Duration::from_secs_f64(seconds)), |_| false);
        time_step(&mut link);
    });
    assert_eq!(added.calls(&SET_UP), 0);
    assert_mapped(rank, &mut link, &device, &[(0, LARGE)]);
    link.meet();
}

/// No address is used again, so only the sender can tell. Both ranks sleep meanwhile.
fn freed_memory_is_let_go_and_the_rest_is_kept(rank: &mut Rank) {
    let (control, gpu, mut link) = (emulator(), rank.gpu(), Link::new(rank, &[]));
    let [freed, kept] = [LARGE; 2].map(|size| gpu.allocate(Kind::Device, size));
    let own = link
        .context()
        .allocate(rank.vendor.name(), None, LARGE)
        .unwrap();
    for memory in [&freed, &kept] {
        (0..8).for_each(|seed| link.pass(memory, 0, 8, seed));
        link.pass_whole(memory, 8);
    }
    link.transfer(own.buffer()).unwrap();
    let held = || {
        (
            control.report().imported_bytes,
            control.report().gdrcopy_pins,
        )
    };
    let (bytes, pins) = ((rank.index * LARGE) as u64, u64::from(link.has_gdrcopy()));
    assert_eq!(held(), (3 * bytes, 2 * pins));
    link.meet();
    drop((freed, own));
    let start = Instant::now();
    while held() != (bytes, pins) {
        assert!(
            start.elapsed() < Duration::from_secs(20),
            "{:?} are held",
            held()
        );
        link.wait_for_activity(Some(Duration::from_millis(20)));
    }
    link.meet();
    assert_mapped(rank, &mut link, &kept, &[(0, LARGE)]);
    link.meet();
}

fn gdrcopy_pins_windows_of_pools_and_chunks(rank: &mut Rank) {
    let mut link = Link::new(rank, &[("pin_cache_size", "8MiB")]);
    if !link.has_gdrcopy() {
        skip("gdrcopy");
    }
    let gpu = rank.gpu();
    let (pool, chunks) = (
        gpu.allocate(Kind::Device, 1 << 30),
        gpu.allocate(Kind::Spanning, 2 * GRANULE),
    );
    let tiny = gpu.allocate(Kind::Device, 100);
    let takes_gdrcopy = |link: &mut Link, memory: &Memory, offset| {
        (0..4).for_each(|seed| link.pass(memory, offset, 8, seed));
        let before = link.counter("lane.gdrcopy.bytes");
        link.pass(memory, offset, 8, 4);
        link.counter("lane.gdrcopy.bytes") - before == 8
    };
    for (memory, offset) in [(&tiny, 0), (&pool, 900 << 20), (&chunks, GRANULE - 3)] {
        assert!(
            takes_gdrcopy(&mut link, memory, offset),
            "{:?}",
            memory.kind
        );
    }
    // The budget is spent, and the pins give way only once they have been idle for a second.
    link.wait_until(Some(Duration::from_millis(1100)), |_| false);
    assert!(takes_gdrcopy(&mut link, &pool, 0));
    assert_eq!(link.counter("fallback.pin"), 0);
    assert!(Control::current().is_none_or(|control| control.report().gdrcopy_pins == 1));
    link.meet();
}
