//! Puts, gets, atomics and active messages on device memory. Rank 0 acts on rank 1.

use std::sync::mpsc;

use memlane::{Atomic, AtomicOp, ErrorKind, MemoryHandle, RemoteKey, Signal};

use crate::gpu::{Kind, Memory};
use crate::link::{LARGE, Link};
use crate::pattern::{assert_same, pattern};
use crate::rank::Rank;

cases! {
    puts_and_gets_work_between_all_kinds: 2,
    a_put_outside_or_after_its_registration_leaves_the_device_alone: 2,
    atomics_work_on_device_memory: 2,
    a_signal_follows_its_put_to_a_device: 2,
    active_messages_carry_device_memory: 2,
}

const KINDS: [Kind; 3] = [Kind::Host, Kind::Managed, Kind::Device];

/// Registers the first `length` bytes on each side, and gives the other side's key and address.
fn expose(link: &mut Link, memory: &Memory, length: usize) -> (MemoryHandle, RemoteKey, u64) {
    // SAFETY: cases keep the memory until they have deregistered it.
    let handle = unsafe { link.register(memory.pointer(0), length) }.unwrap();
    let packed = link.pack_key(handle).unwrap();
    let (key, peer) = (link.swap(&packed), link.peer);
    let address = u64::from_ne_bytes(link.swap(&memory.address.to_ne_bytes()).try_into().unwrap());
    (handle, link.unpack_key(peer, &key).unwrap(), address)
}

fn withdraw(link: &mut Link, handle: MemoryHandle) {
    link.meet();
    let request = link.deregister(handle).unwrap();
    link.wait(request).unwrap();
    link.meet();
}

fn put(link: &mut Link, key: &RemoteKey, address: u64, from: &Memory) -> memlane::Result<()> {
    // SAFETY: the memory outlives the wait.
    let request = unsafe { link.post_put(key, address, from.whole()) }?;
    link.wait(request)?;
    link.flush_all()
}

fn puts_and_gets_work_between_all_kinds(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    for target_kind in KINDS {
        let target = gpu.allocate(target_kind, LARGE + 8);
        let (handle, key, address) = expose(&mut link, &target, target.length);
        for (seed, kind) in (0..).zip(KINDS) {
            for size in [8, 3000, LARGE] {
                let mut expected = pattern(!seed, size + 8);
                target.write(0, &expected);
                expected[5..][..size].copy_from_slice(&pattern(seed, size));
                link.meet();
                if link.sends {
                    let (from, to) = (gpu.allocate(kind, size), gpu.allocate(kind, size + 8));
                    from.write(0, &pattern(seed, size));
                    put(&mut link, &key, address + 5, &from).unwrap();
                    // SAFETY: the memory outlives the wait.
                    let request = unsafe { link.post_get(&key, address, to.whole()) }.unwrap();
                    link.wait(request).unwrap();
                    assert_same(&to.read(0, size + 8), &expected, (kind, target_kind));
                }
                link.meet();
                if !link.sends {
                    assert_same(&target.read(0, size + 8), &expected, (kind, target_kind));
                }
            }
        }
        withdraw(&mut link, handle);
    }
    assert!(link.counter(&rank.lane_bytes("ipc")) >= 2 * LARGE as u64);
}

fn a_put_outside_or_after_its_registration_leaves_the_device_alone(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let [target, small, large] = [2 * LARGE, 8, LARGE].map(|size| gpu.allocate(Kind::Device, size));
    target.write(0, &pattern(1, target.length));
    let (handle, key, address) = expose(&mut link, &target, LARGE);
    for from in [&small, &large].into_iter().filter(|_| rank.index == 0) {
        let past = address + (LARGE - from.length + 1) as u64;
        assert_eq!(
            put(&mut link, &key, past, from).unwrap_err().kind(),
            ErrorKind::Access
        );
    }
    withdraw(&mut link, handle);
    for from in [&small, &large].into_iter().filter(|_| rank.index == 0) {
        assert_eq!(
            put(&mut link, &key, address, from).unwrap_err().kind(),
            ErrorKind::Access
        );
        _ = link.flush_all();
    }
    link.meet();
    assert_same(
        &target.read(0, target.length),
        &pattern(1, target.length),
        "the target",
    );
}

fn atomics_work_on_device_memory(rank: &mut Rank) {
    use AtomicOp::*;
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let target = gpu.allocate(Kind::Device, 16);
    target.write(0, &[0; 16]);
    let (handle, key, address) = expose(&mut link, &target, 16);
    // Each with its operand, and the value that it must find.
    let steps = [
        (Add, 12, 0),
        (And, 10, 12),
        (Or, 3, 8),
        (Xor, 1, 11),
        (Swap, 7, 10),
        (CompareSwap(6), 1, 7),
        (CompareSwap(7), 2, 7),
    ];
    if link.sends {
        for (op, operand, old) in steps {
            for (offset, atomic) in [
                (0, Atomic::u64(op, operand.into())),
                (8, Atomic::u32(op, operand)),
            ] {
                let request = link
                    .post_fetch_atomic(&key, address + offset, atomic)
                    .unwrap();
                assert_eq!(link.wait(request).unwrap().value, old, "{atomic:?}");
            }
        }
        for _ in 0..50 {
            let request = link
                .post_atomic(&key, address, Atomic::u64(Add, 1 << 32))
                .unwrap();
            link.detach(request).unwrap();
        }
        link.flush_all().unwrap();
    }
    withdraw(&mut link, handle);
    if !link.sends {
        assert_eq!(
            target.read(0, 16),
            [(50u64 << 32) + 2, 2].map(u64::to_ne_bytes).concat()
        );
    }
}

fn a_signal_follows_its_put_to_a_device(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let (memory, flag) = (gpu.allocate(Kind::Device, LARGE), Memory::host(8));
    let (handle, key, address) = expose(&mut link, &memory, LARGE);
    let (flag_handle, flag_key, flag_address) = expose(&mut link, &flag, 8);
    for (round, size) in (1u64..).zip([8, LARGE]) {
        if link.sends {
            memory.write(0, &pattern(round, size));
            let signal = Signal {
                key: &flag_key,
                address: flag_address,
                atomic: Atomic::u64(AtomicOp::Add, 1),
            };
            // SAFETY: the memory outlives the wait.
            let request =
                unsafe { link.post_put_signal(&key, address, memory.part(0, size), signal) };
            link.wait(request.unwrap()).unwrap();
        } else {
            while flag.read(0, 8) != round.to_ne_bytes() {
                link.progress();
                std::thread::yield_now();
            }
            assert_same(&memory.read(0, size), &pattern(round, size), size);
        }
        link.meet();
    }
    withdraw(&mut link, handle);
    withdraw(&mut link, flag_handle);
}

fn active_messages_carry_device_memory(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let (arrived, arrivals) = mpsc::channel();
    link.set_active_handler(3, move |worker, message| {
        let header = message.header().to_vec();
        arrived
            .send((header, worker.hold(message).unwrap()))
            .unwrap();
    });
    for (from, to) in [
        (Kind::Device, Kind::Device),
        (Kind::Device, Kind::Host),
        (Kind::Host, Kind::Device),
    ] {
        for size in [8, LARGE] {
            let (memory, peer) = (
                gpu.allocate(if link.sends { from } else { to }, size),
                link.peer,
            );
            memory.write(0, &pattern(rank.index as u64, size));
            let request = if link.sends {
                // SAFETY: the memory outlives the wait.
                unsafe { link.post_active(peer, 3, b"header", memory.whole()) }
            } else {
                let (header, message) = loop {
                    link.progress();
                    match arrivals.try_recv() {
                        Ok(arrival) => break arrival,
                        Err(_) => std::thread::yield_now(),
                    }
                };
                assert_eq!(header, b"header");
                // SAFETY: as above.
                unsafe { link.post_receive_message(message, memory.whole()) }
            };
            link.wait(request.unwrap()).unwrap();
            assert_same(&memory.read(0, size), &pattern(0, size), (from, to));
        }
    }
    link.meet();
}
