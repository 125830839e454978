//! Tagged messages of every size and shape, between every two kinds of memory.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use memlane::{Buffer, ErrorKind};

use crate::gpu::{Gpu, Kind, Memory};
use crate::link::{GUARD, LARGE, Link};
use crate::pattern::{Random, assert_same, pattern};
use crate::rank::{Rank, skip};

cases! {
    every_pair_of_kinds_works_at_each_threshold: 2,
    every_pair_of_kinds_works_at_each_threshold_over_tcp: 2,
    both_ends_can_be_in_one_process: 1,
    one_process_can_use_several_gpus: 1,
    mixed_sizes_and_kinds_arrive_in_order: 2,
    a_long_message_is_cut_at_the_end_of_a_device_buffer: 2,
    strided_buffers_keep_their_gaps: 2,
    an_iovec_can_mix_kinds: 2,
    a_send_waits_for_its_stream: 2,
    a_receive_waits_for_its_stream: 2,
    memlane_allocates_every_kind: 1,
    random_allocations_frees_and_sends_deliver_every_byte: 2,
    a_message_can_exceed_four_gibibytes: 2,
}

const KINDS: [Kind; 4] = [Kind::Host, Kind::Pinned, Kind::Managed, Kind::Device];

fn thresholds(rank: &mut Rank, settings: &[(&str, &str)]) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, settings));
    let staging = link
        .context()
        .settings()
        .into_iter()
        .find(|setting| setting.name == "staging_size");
    let staging = staging
        .unwrap()
        .value
        .strip_suffix("KiB")
        .map(str::parse::<usize>);
    let staging = staging.expect("a size in KiB").unwrap() << 10;
    // Staging takes pieces of at least 64 KiB, and four of them until they reach their full size.
    let edges = [
        link.eager_limits(),
        vec![1, 64 << 10, 256 << 10, 4 * staging],
    ]
    .concat();
    let sizes: BTreeSet<_> = edges
        .iter()
        .flat_map(|&edge| edge.saturating_sub(1)..=edge + 1)
        .collect();
    let memories = KINDS.map(|kind| gpu.allocate(kind, sizes.last().unwrap() + 2 * GUARD));
    let mut seed = 0;
    for from in &memories {
        for to in &memories {
            for &size in &sizes {
                seed += 1;
                link.pass(if link.sends { from } else { to }, GUARD, size, seed);
            }
        }
    }
    link.meet();
}

fn every_pair_of_kinds_works_at_each_threshold(rank: &mut Rank) {
    thresholds(rank, &[]);
}

/// As between two nodes.
fn every_pair_of_kinds_works_at_each_threshold_over_tcp(rank: &mut Rank) {
    let lanes = format!("tcp,{}", rank.lane("copy"));
    thresholds(rank, &[("transports", &lanes), ("staging_size", "128KiB")]);
}

fn both_ends_can_be_in_one_process(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::to_itself(&[]));
    let kinds = [&[Kind::Host], rank.device_kinds()].concat();
    for (seed, &kind) in (0..).zip(&kinds) {
        for size in [8, LARGE] {
            let (memory, device) = (gpu.allocate(kind, size), gpu.allocate(Kind::Device, size));
            link.pass_locally(&memory, &device, seed);
            link.pass_locally(&device, &memory, !seed);
        }
    }
    assert!(link.counter(&rank.lane_bytes("ipc")) >= LARGE as u64);
}

fn one_process_can_use_several_gpus(rank: &mut Rank) {
    let (gpus, mut link) = (rank.two_gpus(), Link::to_itself(&[]));
    for (seed, &kind) in (0..).zip(rank.device_kinds()) {
        for size in [8, LARGE] {
            let [first, second] = gpus.map(|gpu| gpu.allocate(kind, size));
            link.pass_locally(&first, &second, seed);
            link.pass_locally(&second, &first, !seed);
        }
    }
}

/// The first half is sent before any receive is posted.
fn mixed_sizes_and_kinds_arrive_in_order(rank: &mut Rank) {
    const SLOT: usize = 300_000;
    const COUNT: usize = 48;
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let memories = KINDS.map(|kind| gpu.allocate(kind, COUNT * SLOT));
    let (mut shared, mut own) = (Random(1), Random(2 + rank.index as u64));
    let messages: Vec<_> = (0..COUNT)
        .map(|at| {
            (
                at,
                &memories[own.below(4)],
                shared.pick(&[0, 8, 5000, SLOT]),
            )
        })
        .collect();
    if link.sends {
        messages
            .iter()
            .for_each(|&(at, memory, size)| memory.write(at * SLOT, &pattern(at as u64, size)));
    }
    let mut requests = Vec::new();
    for &(at, memory, size) in &messages {
        if at == if link.sends { COUNT / 2 } else { 0 } {
            link.meet();
        }
        let request = if link.sends {
            link.start_send(memory.part(at * SLOT, size))
        } else {
            link.start_receive(memory.part(at * SLOT, SLOT))
        };
        requests.push(request.unwrap());
    }
    for (request, (at, memory, size)) in requests.into_iter().zip(messages) {
        let length = link.wait(request).unwrap().length;
        if !link.sends {
            assert_same(
                &memory.read(at * SLOT, length),
                &pattern(at as u64, size),
                at,
            );
        }
    }
    link.meet();
}

fn a_long_message_is_cut_at_the_end_of_a_device_buffer(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    for (from, size) in [
        (Kind::Host, 100),
        (Kind::Device, 100),
        (Kind::Host, LARGE),
        (Kind::Device, LARGE),
    ] {
        let memory = gpu.allocate(if link.sends { from } else { Kind::Device }, size);
        memory.write(0, &pattern(rank.index as u64, size));
        let room = size - 7;
        if link.sends {
            link.transfer(memory.whole()).unwrap();
        } else {
            let error = link.transfer(memory.part(0, room)).unwrap_err();
            assert_eq!(
                (error.kind(), error.completion().unwrap().length),
                (ErrorKind::Truncated, size)
            );
            let expected = [&pattern(0, size)[..room], &pattern(1, size)[room..]].concat();
            assert_same(&memory.read(0, size), &expected, (from, size));
        }
    }
    link.meet();
}

fn strided_buffers_keep_their_gaps(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let memories = [Kind::Host, Kind::Device].map(|kind| gpu.allocate(kind, 3 * LARGE));
    // Widths and strides, on the sending and the receiving side.
    let shapes = [
        [(24, 37), (8, 13)],
        [(600, 600), (120, 256)],
        [(40, 100), (600, 600)],
    ];
    for (from, to) in [(0, 1), (1, 0), (1, 1)] {
        let memory = &memories[if link.sends { from } else { to }];
        for shape in shapes {
            for size in [1200, 138_000] {
                let ((width, stride), bytes) = (shape[rank.index], pattern(size as u64, size));
                let mut expected = pattern(rank.index as u64, size / width * stride);
                memory.write(1, &expected);
                for (row, item) in expected.chunks_mut(stride).zip(bytes.chunks(width)) {
                    row[..width].copy_from_slice(item);
                }
                if link.sends {
                    memory.write(1, &expected);
                }
                link.transfer(
                    Buffer::strided(memory.pointer(1), width, stride, size / width).unwrap(),
                )
                .unwrap();
                assert_same(
                    &memory.read(1, expected.len()),
                    &expected,
                    (from, to, shape, size),
                );
            }
        }
    }
    link.meet();
}

fn an_iovec_can_mix_kinds(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    for unit in [10, 70_001] {
        let shares = if link.sends {
            [1, 4, 0, 5]
        } else {
            [3, 2, 4, 1]
        };
        let pieces: Vec<Memory> = KINDS
            .iter()
            .zip(shares)
            .map(|(&kind, share)| gpu.allocate(kind, share * unit))
            .collect();
        let (bytes, mut at) = (pattern(unit as u64, 10 * unit), 0);
        for piece in pieces.iter().filter(|_| link.sends) {
            piece.write(0, &bytes[at..][..piece.length]);
            at += piece.length;
        }
        let buffer = Buffer::iovec(
            pieces
                .iter()
                .map(|piece| (piece.pointer(0).cast_const(), piece.length)),
        );
        link.transfer(buffer.unwrap()).unwrap();
        let joined: Vec<_> = pieces
            .iter()
            .map(|piece| piece.read(0, piece.length))
            .collect();
        assert_same(&joined.concat(), &bytes, unit);
    }
    link.meet();
}

/// One rank's stream is held, with a copy into the buffer behind it. The message must carry that
/// copy's bytes if the sender is held, and must overwrite them if the receiver is.
fn waits_for_stream(rank: &mut Rank, held: usize) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    for size in [8, LARGE] {
        let [memory, late, flag] =
            [Kind::Device, Kind::Pinned, Kind::Pinned].map(|kind| gpu.allocate(kind, size));
        // The first use of a route may wait for the device inside the driver.
        link.pass_whole(&memory, 9);
        if rank.index == held {
            flag.write(0, &[0; 4]);
            late.write(0, &pattern(rank.index as u64, size));
            gpu.hold_stream(&flag);
            gpu.start_copy(memory.address, late.address, size);
            let buffer = memory.whole().after_stream(gpu.stream as *mut _);
            let request = if link.sends {
                link.start_send(buffer)
            } else {
                link.start_receive(buffer)
            }
            .unwrap();
            let early = link.wait_timeout(request, Duration::from_millis(50));
            // SAFETY: the flag is aligned host memory.
            unsafe { AtomicU32::from_ptr(flag.pointer(0).cast()) }.store(1, Ordering::SeqCst);
            assert_eq!(early.unwrap_err().kind(), ErrorKind::TimedOut);
            link.wait(request).unwrap();
        } else {
            memory.write(0, &pattern(rank.index as u64, size));
            link.transfer(memory.whole()).unwrap();
        }
        assert_same(&memory.read(0, size), &pattern(0, size), size);
    }
    link.meet();
}

fn a_send_waits_for_its_stream(rank: &mut Rank) {
    waits_for_stream(rank, 0);
}

fn a_receive_waits_for_its_stream(rank: &mut Rank) {
    waits_for_stream(rank, 1);
}

/// The application never touches the driver.
fn memlane_allocates_every_kind(rank: &mut Rank) {
    let (mut link, name) = (Link::to_itself(&[]), rank.vendor.name());
    let context = link.context().clone();
    let devices = context.devices(name).unwrap();
    assert!(
        context
            .allocate(name, Some(devices.len() as u32), 8)
            .is_err()
    );
    for kind in [
        name.to_owned(),
        format!("{name}-managed"),
        format!("{name}-pinned"),
    ] {
        let [mut from, to] = [0, devices.len() - 1]
            .map(|device| context.allocate(&kind, Some(device as u32), LARGE).unwrap());
        let info = context.query_memory(from.as_ptr(), LARGE).unwrap();
        assert_eq!((&info.kind, info.device_uuid), (&kind, devices[0].uuid));
        let mut bytes = pattern(1, LARGE);
        from.write(0, &bytes).unwrap();
        let requests = [
            link.start_receive(to.buffer()),
            link.start_send(from.buffer()),
        ];
        requests
            .into_iter()
            .for_each(|request| _ = link.wait(request.unwrap()).unwrap());
        bytes.fill(0);
        to.read(0, &mut bytes).unwrap();
        assert_same(&bytes, &pattern(1, LARGE), kind);
    }
}

/// `GPU_SUITE_SEED` picks another sequence.
fn random_allocations_frees_and_sends_deliver_every_byte(rank: &mut Rank) {
    const ROOMS: [usize; 5] = [64, 5000, 70_000, 600_000, 2_200_000];
    let seed = std::env::var("GPU_SUITE_SEED").map_or(1, |seed| seed.parse().expect("a number"));
    let gpus: Vec<_> = (0..Gpu::count(rank.vendor).min(4))
        .map(|device| Gpu::open(rank.vendor, device))
        .collect();
    let mut link = Link::new(
        rank,
        &[
            ("import_cache_size", "6MiB"),
            ("allocation_cache_entries", "8"),
        ],
    );
    let kinds = [&KINDS, &[Kind::Device; 3][..], rank.device_kinds()].concat();
    let (mut shared, mut own) = (Random(seed), Random(!seed + rank.index as u64));
    let mut live: Vec<Memory> = Vec::new();
    for round in 0..400 {
        if !live.is_empty() && own.below(3) == 0 {
            live.swap_remove(own.below(live.len()));
        }
        let limit = shared.pick(&ROOMS);
        let length = shared.below(limit + 1);
        let fitting: Vec<_> = (0..live.len())
            .filter(|&at| live[at].length >= length)
            .collect();
        let at = if fitting.is_empty() || own.below(3) == 0 {
            live.push(
                own.pick(&gpus)
                    .allocate(own.pick(&kinds), limit.max(own.pick(&ROOMS))),
            );
            live.len() - 1
        } else {
            own.pick(&fitting)
        };
        link.sends = shared.below(2) == rank.index;
        link.pass(
            &live[at],
            own.below(live[at].length - length + 1),
            length,
            round,
        );
    }
    link.meet();
}

fn a_message_can_exceed_four_gibibytes(rank: &mut Rank) {
    const SIZE: usize = (5 << 30) + 1;
    let gpu = rank.gpu();
    if memlane_emulator::Control::current().is_some() || gpu.free_bytes() < 3 * SIZE {
        skip("a real GPU with 15 GiB free");
    }
    let (mut link, memory) = (Link::new(rank, &[]), gpu.allocate(Kind::Device, SIZE));
    let places = [0, (2 << 30) - 9, (4 << 30) - 9, SIZE - LARGE];
    places
        .iter()
        .for_each(|&at| memory.write(at, &pattern((at + rank.index) as u64, LARGE)));
    link.transfer(memory.whole()).unwrap();
    places
        .iter()
        .for_each(|&at| assert_same(&memory.read(at, LARGE), &pattern(at as u64, LARGE), at));
    link.meet();
}
