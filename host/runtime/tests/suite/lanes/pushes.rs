//! Puts that go one way, on lanes that are not one-sided. Rank 1 owns the memory.

use memlane::{
    Atomic, AtomicOp, Buffer, Endpoint, ErrorKind, Filter, RemoteKey, Request, SendOptions, Signal,
};

use crate::harness::memory::BLANK;
use crate::harness::*;

on_lanes! { [tcp minimal]
    no_put_is_offered_whatever_its_size_and_shape: HOST.with(&[("MEMLANE_UNEXPECTED_LIMIT", "64KiB")]),
    a_put_that_loses_its_region_on_the_way_stops_and_gives_no_signal: HOST,
    a_put_that_follows_the_start_of_a_deregistration_changes_nothing: HOST,
    deregistration_waits_for_a_fenced_put_and_an_unanswered_get: HOST,
}

on_lanes! { [tcp]
    signalled_puts_complete_while_their_target_makes_no_call: HOST,
    a_forced_close_frees_the_buffer_and_gives_no_signal: HOST,
}

/// More than any lane takes without its receiver.
const HUGE: usize = 48 << 20;

/// A put at `offset`, with a signal that adds one to the first word of `flag`.
fn signalled(
    rank: &mut Rank,
    [data, flag]: &[RemoteKey; 2],
    offset: usize,
    buffer: Buffer,
) -> Request {
    let signal = Signal {
        key: flag,
        address: flag.address(),
        atomic: Atomic::u64(AtomicOp::Add, 1),
    };
    unsafe { rank.post_put_signal(data, data.address() + offset as u64, buffer, signal) }.unwrap()
}

fn expose_flag(rank: &mut Rank) -> impl Fn() -> u64 + use<> {
    let (_, flag) = rank.expose(8);
    flag.write(0, &[0; 8]);
    move || u64::from_ne_bytes(flag.read().try_into().unwrap())
}

fn no_put_is_offered_whatever_its_size_and_shape(rank: &mut Rank, peer: Endpoint) {
    const ROOM: usize = (3 << 20) + 5;
    // The last is a scattered buffer.
    let sizes = [0, 8, 5000, 70_000, 1 << 20, ROOM, 200_000];
    if rank.index == 1 {
        let ((_, data), signals) = (rank.expose(ROOM * sizes.len()), expose_flag(rank));
        for (index, size) in sizes.into_iter().enumerate() {
            rank.until(|_| signals() > index as u64);
            let part = data.part(index * ROOM, ROOM).read();
            same(&part[..size], &pattern(size as u64, size));
            same(&part[size..], &vec![BLANK; ROOM - size]);
        }
    } else {
        let keys = [rank.key(peer), rank.key(peer)];
        let requests = Vec::from_iter(sizes.into_iter().enumerate().map(|(index, size)| {
            let block = rank.filled(size as u64, size);
            let halves =
                [0, size / 2].map(|at| (block.start.wrapping_add(at).cast_const(), size / 2));
            let buffer = match index + 1 == sizes.len() {
                true => Buffer::iovec(halves).unwrap(),
                false => block.buffer(),
            };
            signalled(rank, &keys, index * ROOM, buffer)
        }));
        requests
            .into_iter()
            .for_each(|request| _ = rank.succeeds(request));
        rank.flushed(peer).unwrap();
        let direct = if rank.lane == Lane::Tcp {
            70_000 + (1 << 20) + ROOM
        } else {
            0
        };
        assert_eq!(rank.counter("sent.push_direct.bytes"), direct as u64);
    }
    rank.barrier();
    let mut counters = rank.counters();
    counters.retain(|name, count| name.contains("rendezvous") && *count > 0);
    assert!(counters.is_empty(), "{counters:?}");
}

/// So no round trip comes before a signal, or between one put and the next.
fn signalled_puts_complete_while_their_target_makes_no_call(rank: &mut Rank, peer: Endpoint) {
    const SIZE: usize = 66_000;
    rank.settle(peer);
    if rank.index == 1 {
        let ((_, data), signals) = (rank.expose(2 * SIZE), expose_flag(rank));
        rank.quiet_barrier();
        rank.until(|_| signals() == 2);
        data.holds(&pattern(1, 2 * SIZE));
        return rank.quiet_barrier();
    }
    let (keys, block) = ([rank.key(peer), rank.key(peer)], rank.filled(1, 2 * SIZE));
    let requests = [0, SIZE].map(|at| signalled(rank, &keys, at, block.part(at, SIZE).buffer()));
    requests
        .into_iter()
        .for_each(|request| _ = rank.succeeds(request));
    assert_eq!(rank.counter("sent.push_direct.messages"), 2);
    rank.quiet_barrier();
    rank.quiet_barrier();
}

fn a_put_that_loses_its_region_on_the_way_stops_and_gives_no_signal(
    rank: &mut Rank,
    peer: Endpoint,
) {
    rank.settle(peer);
    if rank.index == 1 {
        let ((handle, data), signals) = (rank.expose(HUGE), expose_flag(rank));
        // The sender makes no call meanwhile, so the put is sure to be cut.
        rank.quiet_barrier();
        rank.until(|_| data.part(0, 8).read() != [BLANK; 8]);
        let request = rank.deregister(handle).unwrap();
        rank.succeeds(request);
        data.write(0, &vec![BLANK; HUGE]);
        rank.barrier();
        rank.barrier();
        data.holds(&[]);
        return assert_eq!(signals(), 0);
    }
    let (keys, block) = ([rank.key(peer), rank.key(peer)], rank.filled(1, HUGE));
    let request = signalled(rank, &keys, 0, block.buffer());
    rank.quiet_barrier();
    rank.quiet_barrier();
    rank.succeeds(request);
    fails(rank.flushed(peer), ErrorKind::Access);
    rank.flushed(peer).unwrap();
    rank.barrier();
}

fn a_put_that_follows_the_start_of_a_deregistration_changes_nothing(
    rank: &mut Rank,
    peer: Endpoint,
) {
    const SIZE: usize = 1 << 20;
    if rank.index == 1 {
        let (handle, block) = rank.expose(SIZE);
        block.write(0, &pattern(1, SIZE));
        let send = unsafe { rank.post_send(peer, 1, block.buffer(), SendOptions::new()) };
        let deregistration = rank.deregister(handle).unwrap();
        rank.barrier();
        rank.succeeds(send.unwrap());
        rank.succeeds(deregistration);
        return block.holds(&pattern(1, SIZE));
    }
    let (key, other) = (rank.key(peer), rank.filled(2, SIZE));
    rank.barrier();
    let put = unsafe { rank.post_put(&key, key.address(), other.buffer()) };
    _ = rank.result(put.unwrap());
    fails(rank.flushed(peer), ErrorKind::Access);
    let (receive, block) = rank.receiving(Filter::tag(1), SIZE);
    rank.succeeds(receive);
    block.holds(&pattern(1, SIZE));
}

fn deregistration_waits_for_a_fenced_put_and_an_unanswered_get(rank: &mut Rank, peer: Endpoint) {
    rank.settle(peer);
    if rank.index == 1 {
        let (_, block) = rank.expose(100);
        for _ in 0..2 {
            rank.quiet_barrier();
            rank.quiet_barrier();
            rank.barrier();
        }
        return block.holds(&pattern(1, 100));
    }
    let key = rank.key(peer);
    for is_get in [false, true] {
        let block = if is_get {
            rank.block(100)
        } else {
            rank.filled(1, 100)
        };
        let handle = unsafe { rank.register(block.start, 100) }.unwrap();
        rank.quiet_barrier();
        let operation = if is_get {
            unsafe { rank.post_get(&key, key.address(), block.buffer()) }
        } else {
            rank.put(&key, key.address(), &[0; 8]).unwrap();
            rank.fence(peer).unwrap();
            unsafe { rank.post_put(&key, key.address(), block.buffer()) }
        };
        let deregistration = rank.deregister(handle).unwrap();
        rank.glance();
        assert!(rank.is_pending(deregistration));
        rank.quiet_barrier();
        rank.succeeds(deregistration);
        block.holds(&pattern(1, 100));
        rank.succeeds(operation.unwrap());
        rank.flushed(peer).unwrap();
        rank.barrier();
    }
}

fn a_forced_close_frees_the_buffer_and_gives_no_signal(rank: &mut Rank, peer: Endpoint) {
    rank.pass(peer, 1, 8);
    rank.settle(peer);
    if rank.index == 1 {
        let ((_, data), signals) = (rank.expose(HUGE), expose_flag(rank));
        rank.quiet_barrier();
        rank.until(|worker| worker.endpoint_status(peer).is_err());
        let found = data.read();
        assert!(found[0] == 1 && !found.contains(&2) && found[HUGE - 1] == BLANK);
        assert_eq!(signals(), 0);
        return rank.barrier();
    }
    let (keys, block) = ([rank.key(peer), rank.key(peer)], rank.block(HUGE));
    block.write(0, &vec![1; HUGE]);
    let request = signalled(rank, &keys, 0, block.buffer());
    let closing = rank.force_close(peer).unwrap();
    fails(rank.result(request), ErrorKind::Cancelled);
    rank.succeeds(closing);
    block.write(0, &vec![2; HUGE]);
    rank.quiet_barrier();
    rank.barrier();
}
