//! Knowing what a pointer is, whatever the application has allocated and freed, and whenever.

use memlane::ErrorKind;
use memlane_emulator::Control;

use crate::call;
use crate::gpu::{GRANULE, Gpu, Kind, Memory, Vendor};
use crate::link::{LARGE, Link};
use crate::rank::Rank;

cases! {
    memory_from_before_the_library_started_is_known: 2,
    a_driver_that_starts_after_the_first_message_is_found: 2,
    a_reused_address_delivers_new_bytes: 2,
    a_reused_address_delivers_new_bytes_to_another_worker: 2,
    an_address_reused_on_another_gpu_delivers_new_bytes: 2,
    remapped_virtual_memory_delivers_new_bytes: 2,
    interior_pointers_and_neighbours_are_told_apart: 2,
    a_range_past_its_allocation_is_an_error: 1,
    a_buffer_may_start_in_pinned_pages_and_leave_them: 2,
    a_recreated_context_is_not_taken_for_the_old: 2,
    a_mapping_is_not_used_after_the_context_that_held_it: 2,
    memory_that_outlives_its_context_can_be_used_again: 1,
    memory_that_outlives_its_context_can_wait_for_a_stream: 1,
}

fn memory_from_before_the_library_started_is_known(rank: &mut Rank) {
    let gpu = rank.gpu();
    let kinds = [&[Kind::Host, Kind::Pinned], rank.device_kinds()].concat();
    let memories: Vec<_> = kinds
        .iter()
        .map(|&kind| gpu.allocate(kind, LARGE))
        .collect();
    let (mut link, vendor) = (Link::new(rank, &[]), rank.vendor.name());
    for memory in &memories {
        let found = link
            .context()
            .query_memory(memory.pointer(5), 100)
            .unwrap()
            .kind;
        match memory.kind {
            Kind::Host => assert_eq!(found, "host"),
            Kind::Pinned => assert_eq!(found, format!("{vendor}-pinned")),
            // Where the kernel migrates the pages, they are ordinary memory to ROCm.
            Kind::Managed if rank.vendor == Vendor::Rocm && found == "host" => {}
            Kind::Managed => assert_eq!(found, format!("{vendor}-managed")),
            _ => assert_eq!(found, vendor),
        }
        link.pass_whole(memory, 1);
    }
    link.meet();
}

fn a_driver_that_starts_after_the_first_message_is_found(rank: &mut Rank) {
    let (mut link, host) = (Link::new(rank, &[]), Memory::host(100));
    link.pass_whole(&host, 1);
    Gpu::load(rank.vendor).unwrap();
    link.pass_whole(&host, 2);
    let memory = rank.gpu().allocate(Kind::Device, LARGE);
    link.pass(&memory, 0, 8, 3);
    link.pass_whole(&memory, 4);
    link.meet();
}

/// Each allocation is sent in small pieces too, often enough to be pinned.
fn send_and_free(link: &mut Link, steps: impl Iterator<Item = (Gpu, Kind, usize)>) {
    let (mut previous, mut reused) = (0, 0);
    for (seed, (gpu, kind, size)) in (0..).step_by(8).zip(steps) {
        let memory = gpu.allocate(kind, size);
        reused += usize::from(std::mem::replace(&mut previous, memory.address) == memory.address);
        link.pass_whole(&memory, seed);
        (1..7).for_each(|round| link.pass(&memory, 3, 8, seed + round));
    }
    assert!(
        reused > 0,
        "the driver reused no address, so this showed nothing"
    );
    link.meet();
}

fn a_reused_address_delivers_new_bytes(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let sizes = [LARGE, LARGE, 2 * LARGE, 300_000].map(|size| (gpu, Kind::Device, size));
    let kinds = [rank.device_kinds(), &[Kind::Pinned]].concat();
    let kinds = kinds.iter().flat_map(|&kind| [kind, kind, Kind::Device]);
    send_and_free(
        &mut link,
        sizes
            .into_iter()
            .chain(kinds.map(|kind| (gpu, kind, LARGE))),
    );
}

/// The first worker still has the old allocation open.
fn a_reused_address_delivers_new_bytes_to_another_worker(rank: &mut Rank) {
    let gpu = rank.gpu();
    let mut links = [Link::new(rank, &[]), Link::new(rank, &[])];
    for seed in 0..6 {
        let link = &mut links[seed as usize % 2];
        link.pass_whole(&gpu.allocate(Kind::Device, LARGE), seed);
        link.meet();
    }
}

fn an_address_reused_on_another_gpu_delivers_new_bytes(rank: &mut Rank) {
    let (gpus, mut link) = (rank.two_gpus(), Link::new(rank, &[]));
    let devices = if link.sends {
        [0, 0, 1, 0, 1, 1]
    } else {
        [0, 0, 0, 1, 1, 0]
    };
    send_and_free(
        &mut link,
        devices
            .into_iter()
            .map(|device| (gpus[device], Kind::Device, LARGE)),
    );
}

/// The second granule changes under a range whose first granule keeps its identity.
fn remapped_virtual_memory_delivers_new_bytes(rank: &mut Rank) {
    rank.needs_cuda();
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let memory = gpu.allocate(Kind::Spanning, 2 * GRANULE);
    for seed in [10, 20, 30] {
        link.pass(&memory, 0, LARGE, seed);
        link.pass(&memory, GRANULE + 1, LARGE, seed + 1);
        link.pass(&memory, GRANULE - 4, 8, seed + 2);
        link.pass_whole(&memory, seed + 3);
        call!(gpu, cuMemUnmap(memory.address + GRANULE as u64, GRANULE));
        assert!(
            link.start_send(memory.whole()).is_err(),
            "half of it is unmapped"
        );
        gpu.map(memory.address + GRANULE as u64, GRANULE, true);
    }
    assert_eq!(
        link.counter(&rank.lane_bytes("ipc")),
        (6 * LARGE + 6 * GRANULE) as u64
    );
    link.meet();
}

/// Real drivers cut allocations of this size from one block, and export the block.
fn interior_pointers_and_neighbours_are_told_apart(rank: &mut Rank) {
    const SIZE: usize = 256 << 10;
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[("eager_limit", "1KiB")]));
    for &kind in rank.device_kinds() {
        let neighbours = [kind; 3].map(|kind| gpu.allocate(kind, SIZE));
        for (seed, at) in (0..).zip([1, 0, 2, 1]) {
            let offset = if link.sends { 4097 } else { 513 };
            link.pass(&neighbours[at], offset, 100_000, seed);
            link.pass(&neighbours[at], SIZE - 5000, 5000, !seed);
        }
    }
    link.meet();
}

fn a_range_past_its_allocation_is_an_error(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::to_itself(&[]));
    for size in [1000, 4096, GRANULE] {
        let [first, second] = [size; 2].map(|size| gpu.allocate(Kind::Device, size));
        for memory in [&first, &second] {
            for result in [
                link.start_send(memory.part(1, size)),
                link.start_receive(memory.part(size - 1, 2)),
            ] {
                let error = result.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::InvalidArgument);
                assert!(error.message().contains("past"), "{error}");
            }
        }
        link.pass_locally(&first, &second, 1);
    }
}

fn a_buffer_may_start_in_pinned_pages_and_leave_them(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let (host, device) = (Memory::host(LARGE), gpu.allocate(Kind::Device, LARGE));
    call!(
        gpu,
        cuMemHostRegister_v2(host.address, 4096usize, 3),
        hipHostRegister(host.address, 4096usize, 3)
    );
    for (seed, uses_host) in [(1, link.sends), (2, !link.sends)] {
        let memory = if uses_host { &host } else { &device };
        link.pass(memory, 4090, 100, seed);
        link.pass_whole(memory, !seed);
    }
    call!(
        gpu,
        cuMemHostUnregister(host.address),
        hipHostUnregister(host.address)
    );
    link.meet();
}

fn a_recreated_context_is_not_taken_for_the_old(rank: &mut Rank) {
    let (mut gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    for seed in [10, 20, 30] {
        let memory = gpu.allocate(Kind::Device, LARGE);
        link.pass(&memory, 0, 8, seed);
        link.pass_whole(&memory, seed + 1);
        std::mem::forget(memory);
        link.meet();
        gpu = gpu.reset();
    }
    drop(link);
    if let Some(control) = Control::current() {
        assert_eq!(control.report().imported_bytes, 0);
    }
}

/// The receiver maps the sender's allocation for one context, and shares that with a second.
fn a_mapping_is_not_used_after_the_context_that_held_it(rank: &mut Rank) {
    let (first, second) = if rank.vendor == Vendor::Cuda {
        (rank.gpu(), Gpu::in_new_context())
    } else {
        rank.two_gpus().into()
    };
    let mut link = Link::new(rank, &[]);
    let [doomed, lasting] = [first, second].map(|gpu| gpu.allocate(Kind::Device, LARGE));
    link.pass_whole(if link.sends { &lasting } else { &doomed }, 1);
    (2..4).for_each(|seed| link.pass_whole(&lasting, seed));
    std::mem::forget(doomed);
    if !link.sends {
        first.reset();
    }
    (4..6).for_each(|seed| link.pass_whole(&lasting, seed));
    assert_eq!(link.counter("fallback.import"), 0);
    link.meet();
}

fn memory_that_outlives_its_context_can_wait_for_a_stream(rank: &mut Rank) {
    rank.needs_cuda();
    let (gpu, mut link) = (rank.gpu(), Link::to_itself(&[]));
    let (mut memory, host) = (gpu.allocate(Kind::Virtual, 100), Memory::host(100));
    link.pass_locally(&memory, &host, 1);
    let gpu = *memory.gpu.insert(gpu.reset());
    let buffer = || memory.whole().after_stream(gpu.stream as *mut _);
    let error = link.start_send(buffer()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Device, "{error}");
    memory.write(0, &[7; 100]);
    for request in [link.start_receive(host.whole()), link.start_send(buffer())] {
        link.wait(request.unwrap()).unwrap();
    }
    assert_eq!(host.read(0, 100), [7; 100]);
}

/// The first attempt finds that the context in which Memlane knew the memory is gone.
fn memory_that_outlives_its_context_can_be_used_again(rank: &mut Rank) {
    rank.needs_cuda();
    let (gpu, mut link) = (rank.gpu(), Link::to_itself(&[]));
    let (mut memory, host) = (gpu.allocate(Kind::Virtual, 100), Memory::host(100));
    link.pass_locally(&memory, &host, 1);
    memory.gpu = Some(gpu.reset());
    let requests = [
        link.start_receive(host.whole()),
        link.start_send(memory.whole()),
    ];
    for request in requests {
        let error = link.wait(request.unwrap()).unwrap_err();
        assert!(
            error.message().contains("destroyed the GPU context"),
            "{error}"
        );
    }
    link.pass_locally(&memory, &host, 2);
}
