//! What a message costs in driver calls, counted on the emulator.

use memlane::Buffer;
use memlane_emulator::{Control, Report};

use crate::gpu::{Kind, Memory};
use crate::link::{LARGE, Link};
use crate::rank::{Rank, emulator};

cases! {
    a_repeated_large_send_costs_one_query_and_one_copy: 2,
    a_hint_a_handle_or_no_plugin_costs_no_query: 2,
    the_data_path_never_waits_for_the_device: 2,
    strided_device_memory_takes_one_copy: 2,
    imports_stay_under_their_cap_for_ten_thousand_rounds: 2,
}

/// Caches never age, however slow the machine is.
const PATIENT: (&str, &str) = ("import_cache_age", "3600s");

/// The calls and totals that `work` adds.
struct Added([Report; 2]);

impl Added {
    fn by(control: Control, work: impl FnOnce()) -> Self {
        let before = control.report();
        work();
        Self([before, control.report()])
    }

    fn of(&self, total: impl Fn(&Report) -> u64) -> u64 {
        total(&self.0[1]) - total(&self.0[0])
    }

    fn calls(&self, functions: &[&str]) -> u64 {
        self.of(|report| functions.iter().map(|name| report.calls(name)).sum())
    }

    fn queries(&self) -> u64 {
        self.calls(&[
            "cuPointerGet*",
            "cuMemGetAddressRange",
            "hipPointerGet*",
            "hipDrvPointerGet*",
            "hipMemGetAddressRange",
        ])
    }

    /// On ROCm, each query of HIP follows one of HSA, which starts no driver.
    fn hsa_queries(&self) -> u64 {
        self.calls(&["hsa_amd_pointer_info"])
    }
}

fn repeat(link: &mut Link, times: u64, buffer: impl Fn() -> Buffer) {
    (0..times).for_each(|_| _ = link.transfer(buffer()).unwrap());
}

fn a_repeated_large_send_costs_one_query_and_one_copy(rank: &mut Rank) {
    let control = emulator();
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[PATIENT]));
    for &kind in rank.either(
        &[Kind::Device, Kind::SharedPool, Kind::SharedVirtual][..],
        &[Kind::Device],
    ) {
        let memory = gpu.allocate(kind, LARGE);
        link.pass_whole(&memory, 1);
        let added = Added::by(control, || repeat(&mut link, 20, || memory.whole()));
        assert_eq!(
            (added.queries(), added.hsa_queries()),
            (20, rank.either(0, 20))
        );
        assert_eq!(added.of(|report| report.copies), 20 * rank.index as u64);
        assert_eq!(
            added.of(|report| report.ipc_bytes),
            20 * (rank.index * LARGE) as u64
        );
        let set_up = [
            "cuIpc*",
            "hipIpc*",
            "cuMemExport*",
            "cuMemImport*",
            "cuMemPool*",
            "cuMemHostRegister",
            "hipHostRegister",
            "gdr_*",
        ];
        assert_eq!(added.calls(&set_up), 0);
        assert_eq!(
            added.calls(&[
                "cuStreamCreate",
                "cuEventCreate",
                "hipStreamCreate*",
                "hipEventCreate*"
            ]),
            0
        );
    }
    link.meet();
}

fn a_hint_a_handle_or_no_plugin_costs_no_query(rank: &mut Rank) {
    let control = emulator();
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[PATIENT]));
    let (device, host) = (gpu.allocate(Kind::Device, LARGE), Memory::host(LARGE));
    let queries = |link: &mut Link, buffer: &dyn Fn(usize) -> Buffer| {
        let mut work = || {
            [8, LARGE]
                .into_iter()
                .for_each(|size| repeat(link, 5, || buffer(size)))
        };
        work();
        let added = Added::by(control, work);
        added.queries().max(added.hsa_queries())
    };
    assert_eq!(queries(&mut link, &|size| host.part(0, size)), 10);
    assert_eq!(
        queries(&mut link, &|size| host.part(0, size).in_host_memory()),
        0
    );
    // SAFETY: the memory outlives the worker's use of it.
    let handle = unsafe { link.register(device.pointer(0), LARGE) }.unwrap();
    assert_eq!(
        queries(&mut link, &|size| device.part(0, size).with_handle(handle)),
        0
    );
    assert_eq!(queries(&mut link, &|size| device.part(0, size)), 0);
    link.meet();
    drop(link);

    let mut link = Link::new(rank, &[("plugins", &format!("^{}", rank.vendor.name()))]);
    assert_eq!(queries(&mut link, &|size| host.part(0, size)), 0);
    link.meet();
}

fn the_data_path_never_waits_for_the_device(rank: &mut Rank) {
    let control = emulator();
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[PATIENT]));
    let kinds = [&[Kind::Host, Kind::Pinned], rank.device_kinds()].concat();
    let memories: Vec<_> = kinds
        .iter()
        .map(|&kind| gpu.allocate(kind, LARGE))
        .collect();
    let added = Added::by(control, || {
        for (from, to) in memories
            .iter()
            .flat_map(|from| memories.iter().map(move |to| (from, to)))
        {
            let memory = if link.sends { from } else { to };
            [8, LARGE]
                .into_iter()
                .for_each(|size| repeat(&mut link, 1, || memory.part(0, size)));
        }
    });
    assert!(added.of(|report| report.copies) > 0);
    assert_eq!(added.of(|report| report.blocking_calls), 0);
    assert_eq!(
        added.of(|report| report.null_stream_uses + report.pageable_copies),
        0
    );
    link.meet();
}

fn strided_device_memory_takes_one_copy(rank: &mut Rank) {
    let control = emulator();
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let memory = gpu.allocate(Kind::Device, LARGE);
    let added = Added::by(control, || {
        repeat(&mut link, 1, || {
            Buffer::strided(memory.pointer(0), 8, 100, 50).unwrap()
        })
    });
    assert_eq!(added.of(|report| report.copies), 1);
    assert_eq!(added.calls(&["cuMemcpy2DAsync", "hipMemcpy2DAsync"]), 1);
    link.meet();
}

/// The sender keeps many allocations, so that imports do not simply go when an address is reused.
fn imports_stay_under_their_cap_for_ten_thousand_rounds(rank: &mut Rank) {
    const SIZE: usize = 4096;
    const CAP: u64 = 16 * SIZE as u64;
    let (gpu, cap) = (rank.gpu(), CAP.to_string());
    let mut link = Link::new(
        rank,
        &[PATIENT, ("import_cache_size", &cap), ("eager_limit", "64")],
    );
    // A real driver takes about a millisecond to open a handle.
    let rounds = Control::current().map_or(500, |control| {
        control.set("DELAY_US", 0);
        10_000
    });
    let mut live = Vec::new();
    // A few at a time, since each wait costs a turn on a busy machine.
    for round in (0..rounds).step_by(10) {
        live.extend([SIZE; 10].map(|size| gpu.allocate(Kind::Device, size)));
        let start = |memory: &Memory| match link.sends {
            true => link.start_send(memory.whole()),
            false => link.start_receive(memory.whole()),
        };
        let requests: Vec<_> = live[live.len() - 9..].iter().map(start).collect();
        requests
            .into_iter()
            .for_each(|request| _ = link.wait(request.unwrap()).unwrap());
        link.pass_whole(&live[live.len() - 10], round);
        live.drain(..live.len().saturating_sub(30));
    }
    assert_eq!(link.counter(&rank.lane_bytes("ipc")), rounds * SIZE as u64);
    if let Some(control) = Control::current().filter(|_| !link.sends) {
        assert!((SIZE as u64..=CAP).contains(&control.report().peak_imported_bytes));
    }
    link.meet();
}
