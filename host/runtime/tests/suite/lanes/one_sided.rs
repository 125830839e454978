//! Handles, keys, puts, gets and atomics. Rank 1 owns the memory.

use memlane::{
    Atomic, AtomicOp, Endpoint, ErrorKind, Filter, RemoteAccess, RemoteKey, SendOptions, Signal,
};

use crate::harness::memory::BLANK;
use crate::harness::*;

on_every_lane! {
    puts_and_gets_of_every_size_touch_only_their_range: EVERY_MEMORY,
    every_atomic_works_at_both_widths: EVERY_MEMORY,
    a_fence_orders_what_follows_it: EVERY_MEMORY,
    a_signal_is_seen_only_after_its_put: EVERY_MEMORY,
    a_range_outside_the_key_is_refused_by_both_sides: EVERY_MEMORY,
    a_stale_key_fails_and_changes_nothing: EVERY_MEMORY,
    messages_use_registered_memory_with_or_without_its_handle: EVERY_MEMORY,
    deregistration_waits_for_a_send_from_the_memory: EVERY_MEMORY,
    blocking_and_owned_forms_move_the_same_bytes: HOST,
}

between_processes! {
    deregistration_waits_for_messages_that_name_a_restricted_handle: HOST,
    concurrent_additions_are_not_lost: EVERY_MEMORY,
}

on_lanes! { [shm]
    an_allocation_is_not_mapped_for_a_message_while_a_handle_on_it_restricts_peers: EVERY_MEMORY,
}

on_lanes! { [shm tcp]
    the_initiator_refuses_a_range_outside_the_key_in_the_call: HOST_AND_ALLOCATED,
}

fn add_one() -> Atomic {
    Atomic::u64(AtomicOp::Add, 1)
}

fn put(
    rank: &mut Rank,
    key: &RemoteKey,
    offset: usize,
    block: Block,
) -> memlane::Result<memlane::Request> {
    unsafe { rank.post_put(key, key.address() + offset as u64, block.buffer()) }
}

fn get(
    rank: &mut Rank,
    key: &RemoteKey,
    offset: usize,
    block: Block,
) -> memlane::Result<memlane::Request> {
    unsafe { rank.post_get(key, key.address() + offset as u64, block.buffer()) }
}

fn puts_and_gets_of_every_size_touch_only_their_range(rank: &mut Rank, peer: Endpoint) {
    let sizes = rank.sizes(peer);
    let length = sizes.last().unwrap() + 20;
    if rank.index == 1 {
        let (_, block) = rank.expose(length);
        let mut expected = vec![BLANK; length];
        for (offset, size) in sizes.into_iter().rev().enumerate() {
            expected[offset..][..size].copy_from_slice(&pattern(size as u64, size));
            rank.barrier();
            same(&block.read(), &expected);
            rank.barrier();
        }
        return;
    }
    let key = rank.key(peer);
    assert_eq!((key.endpoint(), key.length()), (peer, length as u64));
    for (offset, size) in sizes.into_iter().rev().enumerate() {
        let (from, into) = (rank.filled(size as u64, size), rank.block(size));
        let request = put(rank, &key, offset, from).unwrap();
        rank.succeeds(request);
        from.write(0, &vec![0; size]);
        rank.flushed(peer).unwrap();
        rank.barrier();
        let request = get(rank, &key, offset, into).unwrap();
        rank.succeeds(request);
        into.holds(&pattern(size as u64, size));
        rank.barrier();
    }
}

fn every_atomic_works_at_both_widths(rank: &mut Rank, peer: Endpoint) {
    use AtomicOp::*;
    const OPERAND: u64 = 0xf0f0_1234_fff0_5678;
    let model = |op, old: u64, operand: u64| match op {
        Add => old.wrapping_add(operand),
        And => old & operand,
        Or => old | operand,
        Xor => old ^ operand,
        CompareSwap(expected) if expected != old => old,
        _ => operand,
    };
    let mut expected = pattern(1, 32);
    let block = (rank.index == 1).then(|| rank.expose(32).1);
    block.inspect(|block| block.write(0, &expected));
    let key = (rank.index == 0).then(|| rank.key(peer));
    for (offset, width, fetch) in [(8, 8, true), (24, 8, false), (4, 4, true), (16, 4, false)] {
        let mask = u64::MAX >> (64 - 8 * width);
        for step in 0..7 {
            let mut old = [0; 8];
            old[..width].copy_from_slice(&expected[offset..][..width]);
            let old = u64::from_le_bytes(old);
            let op = [
                Add,
                Xor,
                And,
                Or,
                CompareSwap(old ^ 1),
                CompareSwap(old),
                Swap,
            ][step];
            let operand = OPERAND.rotate_left(5 * step as u32) & mask;
            expected[offset..][..width]
                .copy_from_slice(&model(op, old, operand).to_le_bytes()[..width]);
            rank.barrier();
            if let Some(key) = &key {
                let atomic = match width {
                    8 => Atomic::u64(op, operand),
                    _ => Atomic::u32(op, operand as u32),
                };
                let address = key.address() + offset as u64;
                if fetch {
                    let request = rank.post_fetch_atomic(key, address, atomic).unwrap();
                    assert_eq!(rank.succeeds(request).value, old, "{atomic:?}");
                } else {
                    let request = rank.post_atomic(key, address, atomic).unwrap();
                    assert_eq!(rank.succeeds(request).value, 0);
                    rank.flushed(peer).unwrap();
                }
            }
            rank.barrier();
            block.inspect(|block| same(&block.read(), &expected));
        }
    }
}

fn concurrent_additions_are_not_lost(rank: &mut Rank, peer: Endpoint) {
    const EACH: u64 = 200;
    // The owner adds through a second worker, while its first one serves both.
    let (mut second, mut block) = (None, None);
    let key = if rank.index == 1 {
        let (handle, exposed) = rank.expose(8);
        exposed.write(0, &[0; 8]);
        block = Some(exposed);
        let second = second.insert(rank.context().worker().unwrap());
        let owner = second.connect(rank.address()).unwrap();
        second
            .unpack_key(owner, &rank.pack_key(handle).unwrap())
            .unwrap()
    } else {
        rank.key(peer)
    };
    rank.barrier();
    let mut last = None;
    for _ in 0..EACH {
        let old = if let Some(second) = &mut second {
            let request = second
                .post_fetch_atomic(&key, key.address(), add_one())
                .unwrap();
            while second.is_pending(request) {
                if second.progress() + rank.progress() == 0 {
                    std::thread::yield_now();
                }
            }
            second.wait(request).unwrap().value
        } else {
            let request = rank
                .post_fetch_atomic(&key, key.address(), add_one())
                .unwrap();
            rank.succeeds(request).value
        };
        assert!(last.replace(old) < Some(old));
    }
    rank.barrier();
    block.inspect(|block| same(&block.read(), &(2 * EACH).to_ne_bytes()));
}

fn a_fence_orders_what_follows_it(rank: &mut Rank, peer: Endpoint) {
    const SIZE: usize = 400_000;
    let mut expected = pattern(1, SIZE);
    expected[SIZE - 16..].copy_from_slice(&pattern(2, 16));
    expected[SIZE - 8..]
        .iter_mut()
        .for_each(|byte| *byte ^= 0xff);
    if rank.index == 1 {
        let (_, block) = rank.expose(SIZE);
        rank.barrier();
        return same(&block.read(), &expected);
    }
    let key = rank.key(peer);
    let (large, small, back) = (rank.filled(1, SIZE), rank.filled(2, 16), rank.block(SIZE));
    let last = key.address() + SIZE as u64 - 8;
    let mut requests = vec![put(rank, &key, 0, large)];
    rank.fence(peer).unwrap();
    requests.push(put(rank, &key, SIZE - 16, small));
    rank.fence(peer).unwrap();
    requests.push(rank.post_atomic(&key, last, Atomic::u64(AtomicOp::Xor, u64::MAX)));
    rank.fence(peer).unwrap();
    requests.push(get(rank, &key, 0, back));
    rank.flushed(peer).unwrap();
    back.holds(&expected);
    for request in requests {
        rank.succeeds(request.unwrap());
    }
    rank.barrier();
}

fn a_signal_is_seen_only_after_its_put(rank: &mut Rank, peer: Endpoint) {
    let sizes = rank.sizes(peer);
    if rank.index == 1 {
        let ((_, data), (_, flag)) = (rank.expose(*sizes.last().unwrap()), rank.expose(8));
        flag.write(0, &[0; 8]);
        for (round, size) in (1u64..).zip(sizes) {
            rank.tell(b"");
            // A store into mapped memory wakes nobody, so this cannot be a wait.
            while flag.read() != round.to_ne_bytes() {
                rank.glance();
            }
            same(&data.part(0, size).read(), &pattern(round, size));
        }
        return;
    }
    let (data, flag) = (rank.key(peer), rank.key(peer));
    for (round, size) in (1u64..).zip(sizes) {
        let block = rank.filled(round, size);
        let signal = Signal {
            key: &flag,
            address: flag.address(),
            atomic: add_one(),
        };
        rank.hear();
        let request =
            unsafe { rank.post_put_signal(&data, data.address(), block.buffer(), signal) };
        rank.succeeds(request.unwrap());
        block.write(0, &vec![0; size]);
    }
}

/// The first error of an operation: from its call, its request or the flush after it.
fn outcome(
    rank: &mut Rank,
    peer: Endpoint,
    request: memlane::Result<memlane::Request>,
) -> memlane::Result<()> {
    let result = request.and_then(|request| rank.result(request));
    result.and(rank.flushed(peer)).map(drop)
}

fn a_range_outside_the_key_is_refused_by_both_sides(rank: &mut Rank, peer: Endpoint) {
    const SIZE: usize = 300_000;
    if rank.index == 1 {
        let (handle, block) = rank.expose(SIZE);
        rank.tell_number(handle.to_raw());
        rank.barrier();
        let mut expected = vec![BLANK; SIZE];
        expected[SIZE - 8..].copy_from_slice(&pattern(1, 8));
        return match rank.memory {
            Memory::Allocated => same(&block.read(), &expected),
            _ => block.holds(&expected),
        };
    }
    let checked = rank.key(peer);
    let unchecked = RemoteKey::from_handle(peer, rank.hear_number());
    let (start, end) = (checked.address(), checked.address() + SIZE as u64);
    let (from, into) = (rank.filled(2, SIZE + 1), rank.block(SIZE + 1));
    for key in [&checked, &unchecked] {
        for (address, size) in [
            (start - 1, 8),
            (end - 7, 8),
            (end, 1),
            (start, SIZE + 1),
            (u64::MAX - 3, 8),
        ] {
            let request = unsafe { rank.post_put(key, address, from.part(0, size).buffer()) };
            fails(outcome(rank, peer, request), ErrorKind::Access);
            let request = unsafe { rank.post_get(key, address, into.part(0, size).buffer()) };
            fails(outcome(rank, peer, request), ErrorKind::Access);
            // The signal of a refused put is not given.
            let signal = Signal {
                key,
                address: start,
                atomic: add_one(),
            };
            let request =
                unsafe { rank.post_put_signal(key, address, from.part(0, size).buffer(), signal) };
            fails(outcome(rank, peer, request), ErrorKind::Access);
        }
        for address in [start - 8, end] {
            let request = rank.post_atomic(key, address, add_one());
            fails(outcome(rank, peer, request), ErrorKind::Access);
            let request = rank.post_fetch_atomic(key, address, add_one());
            fails(outcome(rank, peer, request), ErrorKind::Access);
        }
    }
    into.holds(&[]);
    let good = rank.filled(1, 8);
    let request = unsafe { rank.post_put(&unchecked, end - 8, good.buffer()) };
    outcome(rank, peer, request).unwrap();
    rank.barrier();
}

fn the_initiator_refuses_a_range_outside_the_key_in_the_call(rank: &mut Rank, peer: Endpoint) {
    const SIZE: usize = 64;
    if rank.index == 1 {
        let (_, block) = rank.expose(SIZE);
        rank.quiet_barrier();
        rank.pass(peer, 1, 8);
        return same(&block.read(), &[BLANK; SIZE]);
    }
    let (key, block) = (rank.key(peer), rank.block(8));
    fails(put(rank, &key, SIZE - 7, block), ErrorKind::Access);
    fails(get(rank, &key, SIZE - 7, block), ErrorKind::Access);
    for address in [key.address() - 8, key.address() + SIZE as u64] {
        let added = rank.post_atomic(&key, address, add_one());
        fails(added, ErrorKind::Access);
        let fetched = rank.post_fetch_atomic(&key, address, add_one());
        fails(fetched, ErrorKind::Access);
    }
    rank.quiet_barrier();
    rank.pass(peer, 1, 8);
}

fn a_stale_key_fails_and_changes_nothing(rank: &mut Rank, peer: Endpoint) {
    const SIZE: usize = 300_000;
    if rank.index == 1 {
        let (handle, block) = rank.expose(SIZE);
        rank.barrier();
        let request = rank.deregister(handle).unwrap();
        rank.succeeds(request);
        // Another handle takes the old one's place in the table, and perhaps its addresses.
        let (_, other) = rank.expose(SIZE);
        rank.barrier();
        same(&other.read(), &vec![BLANK; SIZE]);
        if rank.memory != Memory::Allocated {
            block.holds(&pattern(1, 8));
        }
        return;
    }
    let key = rank.key(peer);
    let (first, from, into) = (rank.filled(1, 8), rank.filled(2, SIZE), rank.block(SIZE));
    let request = put(rank, &key, 0, first);
    outcome(rank, peer, request).unwrap();
    rank.barrier();
    rank.hear();
    let refused = |rank: &mut Rank, request| {
        let error = outcome(rank, peer, request).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Access || rank.endpoint_status(peer).is_err(),
            "{error:?}"
        );
    };
    for size in [8, SIZE] {
        let request = put(rank, &key, 0, from.part(0, size));
        refused(rank, request);
        let request = get(rank, &key, 0, into.part(0, size));
        refused(rank, request);
    }
    let request = rank.post_atomic(&key, key.address(), add_one());
    refused(rank, request);
    let request = rank.post_fetch_atomic(&key, key.address(), add_one());
    refused(rank, request);
    into.holds(&[]);
    rank.barrier();
}

fn messages_use_registered_memory_with_or_without_its_handle(rank: &mut Rank, peer: Endpoint) {
    let sizes = rank.sizes(peer);
    let (handle, whole) = rank.expose(sizes.last().unwrap() + 3);
    rank.hear();
    for (tag, size) in (0..).zip(sizes.into_iter().flat_map(|size| [size, size])) {
        let block = whole.part(3, size);
        let buffer = match tag % 2 {
            0 => block.buffer(),
            _ => block.buffer().with_handle(handle),
        };
        let request = if rank.index == 0 {
            block.write(0, &pattern(tag, size));
            unsafe { rank.post_send(peer, tag, buffer, SendOptions::new()) }
        } else {
            unsafe { rank.post_receive(Filter::ANY, buffer) }
        };
        rank.succeeds(request.unwrap());
        same(&block.read(), &pattern(tag, size));
    }
}

fn deregistration_waits_for_a_send_from_the_memory(rank: &mut Rank, peer: Endpoint) {
    let size = *rank.sizes(peer).last().unwrap();
    if rank.index == 1 {
        rank.hear();
        rank.settle(peer);
        rank.barrier();
        return rank.pass(peer, 1, size);
    }
    let (handle, block) = rank.expose(size);
    block.write(0, &pattern(1, size));
    let send = unsafe { rank.post_send(peer, 1, block.buffer(), SendOptions::new()) };
    let request = rank.deregister(handle).unwrap();
    rank.settle(peer);
    assert!(rank.is_pending(request));
    rank.barrier();
    rank.succeeds(request);
    rank.test(send.unwrap()).unwrap().unwrap();
}

fn deregistration_waits_for_messages_that_name_a_restricted_handle(
    rank: &mut Rank,
    peer: Endpoint,
) {
    const SIZE: usize = 300_000;
    let block = rank.block(SIZE);
    let handle = unsafe { rank.register_restricted(block.start, SIZE, RemoteAccess::None) };
    let (handle, buffer) = handle
        .map(|handle| (handle, block.buffer().with_handle(handle)))
        .unwrap();
    rank.settle(peer);
    let message = if rank.index == 0 {
        block.write(0, &pattern(1, SIZE));
        rank.barrier();
        unsafe { rank.post_send(peer, 1, buffer, SendOptions::new()) }.unwrap()
    } else {
        let receive = unsafe { rank.post_receive(Filter::tag(1), buffer) }.unwrap();
        rank.barrier();
        receive
    };
    rank.pass(peer, 2, 8);
    let deregistration = rank.deregister(handle).unwrap();
    assert!(rank.is_pending(deregistration) || !rank.is_pending(message));
    rank.quiet_barrier();
    rank.succeeds(deregistration);
    rank.test(message).unwrap().unwrap();
    block.holds(&pattern(1, SIZE));
}

fn an_allocation_is_not_mapped_for_a_message_while_a_handle_on_it_restricts_peers(
    rank: &mut Rank,
    peer: Endpoint,
) {
    const SIZE: usize = 100_000;
    const TAGS: [u64; 3] = [1, 2, 3];
    if rank.index == 1 {
        for tag in TAGS {
            let receive = rank.receiving(Filter::tag(tag), SIZE);
            rank.receives(receive, tag, SIZE);
        }
        return;
    }
    let block = rank.block(2 * SIZE);
    let handle = unsafe { rank.register_restricted(block.start, 2 * SIZE, RemoteAccess::Write) };
    let (handle, message) = (handle.unwrap(), block.part(0, SIZE));
    let [named, unnamed, afterwards] = TAGS.map(|tag| {
        let mut buffer = message.buffer();
        if tag == 1 {
            buffer = buffer.with_handle(handle);
        } else if tag == 3 {
            let deregistration = rank.deregister(handle).unwrap();
            rank.succeeds(deregistration);
        }
        message.write(0, &pattern(tag, SIZE));
        let send = unsafe { rank.post_send(peer, tag, buffer, SendOptions::new()) };
        rank.succeeds(send.unwrap());
        rank.counter("sent.rendezvous_mapped.messages")
    });
    assert_eq!(named, 0);
    // Allocated host memory has a handle of its own, which lets peers read all of it.
    if Memory::current() == [Memory::Cuda; 2] {
        assert_eq!((unnamed, afterwards), (0, 1));
    }
}

fn blocking_and_owned_forms_move_the_same_bytes(rank: &mut Rank, peer: Endpoint) {
    const SIZE: usize = 200_000;
    if rank.index == 1 {
        let (_, block) = rank.expose(SIZE);
        rank.barrier();
        return block.holds(&pattern(2, SIZE));
    }
    let (key, mut room) = (rank.key(peer), vec![0; SIZE]);
    rank.put(&key, key.address(), &pattern(1, SIZE)).unwrap();
    rank.flush_all().unwrap();
    rank.get(&key, key.address(), &mut room).unwrap();
    same(&room, &pattern(1, SIZE));
    let put = rank.start_put(&key, key.address(), pattern(2, SIZE));
    rank.fence(peer).unwrap();
    let get = rank.start_get(&key, key.address(), room);
    let (result, room) = rank.finish(get);
    result.and(rank.finish(put).0).unwrap();
    same(&room, &pattern(2, SIZE));
    rank.barrier();
}
