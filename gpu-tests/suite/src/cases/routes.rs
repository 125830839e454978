//! Which route a device buffer takes, what it falls back to, and what the counters say about it.

use memlane::ErrorKind;
use memlane_emulator::Control;

use crate::gpu::{GRANULE, Gpu, Kind, Memory};
use crate::link::{LARGE, Link};
use crate::rank::{Rank, emulator, skip};

cases! {
    exportable_memory_goes_by_ipc_and_the_rest_is_staged: 2,
    strict_routes_fail_instead_of_staging: 2,
    excluding_every_gpu_lane_is_an_error_that_names_the_setting: 1,
    a_variable_that_excludes_every_gpu_lane_is_named_with_its_value: 1,
    ranks_that_each_see_one_gpu_are_told_apart_by_uuid: 2,
    gpus_without_peer_access_are_staged_between: 2,
    a_receiver_may_use_two_gpus_for_one_buffer: 2,
    every_kind_moves_between_two_gpus_of_one_process: 1,
    device_memory_has_an_eager_limit_of_its_own: 2,
    idle_imports_are_closed: 2,
    a_setting_closes_each_import_before_completion: 2,
    small_transfers_on_reused_buffers_take_gdrcopy: 2,
}

fn exportable_memory_goes_by_ipc_and_the_rest_is_staged(rank: &mut Rank) {
    const SIZE: usize = GRANULE + 4096;
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let names = [
        rank.lane_bytes("ipc"),
        rank.lane_bytes("copy"),
        "fallback.export".into(),
    ];
    for &kind in rank.device_kinds() {
        let memory = gpu.allocate(if link.sends { kind } else { Kind::Device }, SIZE);
        let is_host = link
            .context()
            .query_memory(memory.pointer(0), 1)
            .unwrap()
            .host_accessible;
        let before = names.clone().map(|name| link.counter(&name));
        link.pass_whole(&memory, 1);
        let added = [0, 1, 2].map(|at| (link.counter(&names[at]) - before[at]) as usize);
        let expected = match kind {
            Kind::Device | Kind::SharedPool | Kind::SharedVirtual | Kind::Spanning => [SIZE, 0, 0],
            _ if is_host => [0, 0, 0],
            _ => [0, SIZE, usize::from(link.sends)],
        };
        assert_eq!(added, expected, "{kind:?}: {names:?}");
    }
    link.meet();
}

fn strict_routes_fail_instead_of_staging(rank: &mut Rank) {
    let gpu = rank.gpu();
    let (device, host) = (gpu.allocate(Kind::Device, LARGE), Memory::host(LARGE));
    let without_ipc = format!("^{}", rank.lane("ipc"));
    for strict_rank in [0, 1] {
        let strict = (
            "strict_routes",
            if rank.index == strict_rank {
                "yes"
            } else {
                "no"
            },
        );
        let mut link = Link::new(rank, &[strict]);
        link.pass_whole(&device, 1);
        link.pass_whole(&host, 2);
        let mut staging = Link::new(rank, &[strict, ("transports", &without_ipc)]);
        let error = staging.transfer(device.whole()).unwrap_err();
        assert!(error.message().contains("MEMLANE_STRICT_ROUTES"), "{error}");
        staging.pass(&device, 0, 8, 3);
        staging.meet();
    }
}

fn excluding_every_gpu_lane_is_an_error_that_names_the_setting(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::to_itself(&[("transports", "self,tcp")]));
    for size in [8, LARGE] {
        let memory = gpu.allocate(Kind::Device, size);
        for result in [
            link.start_send(memory.whole()),
            link.start_receive(memory.whole()),
        ] {
            let error = result.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert!(
                error.message().to_lowercase().contains("transports"),
                "{error}"
            );
        }
    }
    link.pass_locally(&Memory::host(8), &Memory::host(8), 1);
}

fn a_variable_that_excludes_every_gpu_lane_is_named_with_its_value(rank: &mut Rank) {
    // SAFETY: the process has no other thread yet.
    unsafe { std::env::set_var("MEMLANE_TRANSPORTS", "tcp") };
    let (gpu, mut link) = (rank.gpu(), Link::to_itself(&[]));
    let memory = gpu.allocate(Kind::Device, LARGE);
    let error = link.start_send(memory.whole()).unwrap_err();
    let message = error.message();
    assert!(message.contains("MEMLANE_TRANSPORTS=tcp"), "{message}");
}

/// Whether the route is IPC depends on the machine; the bytes must arrive either way.
fn ranks_that_each_see_one_gpu_are_told_apart_by_uuid(rank: &mut Rank) {
    if Gpu::count_elsewhere(rank.vendor) < 2 {
        skip("two GPUs");
    }
    rank.see_only(rank.index);
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let memory = gpu.allocate(Kind::Device, LARGE);
    let uuid = link
        .context()
        .query_memory(memory.pointer(0), 1)
        .unwrap()
        .device_uuid;
    assert_ne!(link.swap(&uuid), uuid);
    link.pass_whole(&memory, 1);
    if let Some(control) = Control::current() {
        assert_eq!(link.counter(&rank.lane_bytes("ipc")), LARGE as u64);
        control.set("PEER_ACCESS", 0);
        link.pass_whole(&gpu.allocate(Kind::Device, LARGE), 2);
        assert_eq!(link.counter(&rank.lane_bytes("ipc")), LARGE as u64);
    }
    link.meet();
}

fn gpus_without_peer_access_are_staged_between(rank: &mut Rank) {
    let control = emulator();
    control.set("PEER_ACCESS", 0);
    let (gpus, mut link) = (rank.two_gpus(), Link::new(rank, &[]));
    link.pass_whole(&gpus[rank.index].allocate(Kind::Device, LARGE), 1);
    assert_eq!(link.counter("fallback.import"), rank.index as u64);
    assert_eq!(
        control
            .report()
            .calls(rank.either("cuIpcOpenMemHandle", "hipIpcOpenMemHandle")),
        0
    );
    link.meet();
}

fn a_receiver_may_use_two_gpus_for_one_buffer(rank: &mut Rank) {
    let (gpus, mut link) = (rank.two_gpus(), Link::new(rank, &[]));
    for &kind in rank.device_kinds() {
        let memories =
            gpus.map(|gpu| gpu.allocate(if link.sends { kind } else { Kind::Device }, LARGE));
        for (seed, device) in (0..).zip([1, 0, 1]) {
            link.pass_whole(&memories[device * rank.index], seed);
        }
    }
    link.meet();
}

fn every_kind_moves_between_two_gpus_of_one_process(rank: &mut Rank) {
    let (gpus, mut link) = (rank.two_gpus(), Link::to_itself(&[]));
    for &kind in rank.device_kinds() {
        let [first, second] = gpus.map(|gpu| gpu.allocate(kind, LARGE));
        link.pass_locally(&first, &second, 1);
        link.pass_locally(&second, &first, 2);
    }
    assert!(Control::current().is_none() || link.counter("fallback.import") == 0);
}

fn device_memory_has_an_eager_limit_of_its_own(rank: &mut Rank) {
    let gpu = rank.gpu();
    let [device, managed] = [Kind::Device, Kind::Managed].map(|kind| gpu.allocate(kind, 8192));
    for (settings, limit) in [
        (&[][..], 1024),
        (&[("device_eager_limit", "100")], 100),
        (&[("eager_limit", "4KiB")], 4096),
    ] {
        let mut link = Link::new(rank, settings);
        assert!(link.eager_limits().contains(&limit));
        link.pass(&device, 0, limit, 1);
        link.pass(&device, 0, limit + 1, 2);
        assert_eq!(link.counter(&rank.lane_bytes("ipc")), limit as u64 + 1);
        link.meet();
    }
    // What cannot be mapped gains nothing by a rendezvous.
    let mut link = Link::new(rank, &[]);
    link.pass_whole(&managed, 3);
    let way = if link.sends { "sent" } else { "received" };
    assert_eq!(link.counter(&format!("{way}.eager.bytes")), 8192);
    link.meet();
}

fn idle_imports_are_closed(rank: &mut Rank) {
    let control = emulator();
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[("import_cache_age", "20ms")]));
    let memory = gpu.allocate(Kind::Device, LARGE);
    link.pass_whole(&memory, 1);
    assert_eq!(control.report().peak_imported_bytes > 0, !link.sends);
    link.progress_until(|| control.report().imported_bytes == 0);
    link.meet();
}

fn a_setting_closes_each_import_before_completion(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[("import_cache_size", "0")]));
    let memory = gpu.allocate(Kind::Device, LARGE);
    for seed in 0..3 {
        link.pass_whole(&memory, seed);
        assert!(Control::current().is_none_or(|control| control.report().imported_bytes == 0));
    }
    assert_eq!(link.counter(&rank.lane_bytes("ipc")), 3 * LARGE as u64);
    link.meet();
}

fn small_transfers_on_reused_buffers_take_gdrcopy(rank: &mut Rank) {
    let mut link = Link::new(rank, &[]);
    if !link.has_gdrcopy() {
        skip("gdrcopy");
    }
    let gpu = rank.gpu();
    let [memory, managed] = [Kind::Device, Kind::Managed].map(|kind| gpu.allocate(kind, LARGE));
    link.pass(&memory, 0, 8, 0);
    (0..20).for_each(|seed| link.pass(&managed, 0, 8, seed));
    assert_eq!(
        link.counter("lane.gdrcopy.bytes"),
        0,
        "neither is worth a pin, or can have one"
    );
    (0..20).for_each(|seed| link.pass(&memory, 0, 8, seed));
    let before = link.counter("lane.gdrcopy.bytes");
    for offset in [0, 65_533, LARGE - 8] {
        link.pass(&memory, offset, 8, offset as u64);
    }
    link.pass_whole(&memory, 1);
    assert_eq!(link.counter("lane.gdrcopy.bytes") - before, 3 * 8);
    if let Some(control) = Control::current() {
        assert_eq!(control.report().calls("gdr_pin_buffer"), 1);
        control.fail("gdr_pin_buffer", libc::ENOMEM);
        let refused = gpu.allocate(Kind::Device, 100);
        (0..20).for_each(|seed| link.pass(&refused, 0, 8, seed));
        assert_eq!(link.counter("fallback.pin"), 1);
    }
    link.meet();
}
