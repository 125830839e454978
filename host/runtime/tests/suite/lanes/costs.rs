//! What the shared-memory lane does without: allocations, system calls and the peer's help.

use std::sync::atomic::Ordering::SeqCst;

use memlane::{Atomic, AtomicOp, Buffer, Endpoint, Filter, SendOptions};

use crate::harness::*;

on_lanes! { [shm]
    small_messages_make_no_allocation: HOST,
    small_messages_make_no_system_call: HOST,
    long_messages_make_no_allocation: HOST.with(&[("MEMLANE_SHM_METHOD", "split")]),
    a_split_receive_completes_while_its_sender_makes_no_call: HOST.with(&[("MEMLANE_SHM_METHOD", "split")]),
    an_exchange_needs_no_rendezvous_while_it_fits_the_ring: HOST,
    a_large_receive_completes_while_its_sender_makes_no_call: EVERY_MEMORY,
}

on_lanes! { [shm shm_denied]
    allocated_memory_is_reached_while_its_owner_makes_no_call: HOST,
}

const BATCH: usize = 32;
const ROUNDS: usize = 200;

/// What `meter` gains in each batch of sends or receives, the receives being posted first in every
/// other one. The ranks take turns, so that neither waits inside a batch.
fn cost_of_batches(rank: &mut Rank, peer: Endpoint, meter: impl Fn() -> u64) -> Vec<u64> {
    rank.settle(peer);
    let mut costs = Vec::new();
    for round in 0..ROUNDS {
        let (mut words, mut requests) = ([0u64; BATCH], Vec::with_capacity(BATCH));
        let (is_expected, word) = (round % 2 == 0, |tag| (round * BATCH + tag) as u64);
        let start = words.as_mut_ptr();
        let post = |rank: &mut Rank, tag: usize| unsafe {
            let buffer = Buffer::new(start.add(tag).cast(), 8);
            if rank.index == 1 {
                return rank.post_receive(Filter::tag(tag as u64), buffer).unwrap();
            }
            start.add(tag).write(word(tag));
            rank.post_send(peer, tag as u64, buffer, SendOptions::new())
                .unwrap()
        };
        rank.quiet_barrier();
        if rank.index == 1 {
            rank.quiet_barrier();
        }
        let before = meter();
        while rank.index == 1 && !is_expected && rank.progress() > 0 {}
        requests.extend((0..BATCH).map(|tag| post(rank, tag)));
        for request in requests.drain(..) {
            rank.wait(request).unwrap();
        }
        costs.push(meter() - before);
        if rank.index == 0 {
            rank.quiet_barrier();
        }
        assert_eq!(words, std::array::from_fn(word));
    }
    if rank.index == 1 {
        let unexpected = rank.counter("received.unexpected.messages") as usize;
        assert!((ROUNDS * BATCH / 2..ROUNDS * BATCH * 3 / 4).contains(&unexpected));
    }
    costs.split_off(ROUNDS / 2)
}

fn small_messages_make_no_allocation(rank: &mut Rank, peer: Endpoint) {
    let costs = cost_of_batches(rank, peer, counting::allocations);
    assert!(costs.iter().all(|&cost| cost == 0), "{costs:?}");
}

fn long_messages_make_no_allocation(rank: &mut Rank, peer: Endpoint) {
    const SIZE: usize = 128 << 10;
    rank.settle(peer);
    let (message, mut room) = (pattern(1, SIZE), vec![0; SIZE]);
    let round_trip = |_| {
        let before = counting::allocations();
        if rank.index == 1 {
            rank.receive(Filter::tag(1), &mut room).unwrap();
        }
        rank.send(peer, 1, &message).unwrap();
        if rank.index == 0 {
            rank.receive(Filter::tag(1), &mut room).unwrap();
        }
        let cost = counting::allocations() - before;
        same(&room, &message);
        room.fill(0);
        cost
    };
    // Each table grows when it is first needed, and that depends on who is ahead.
    let costs = Vec::from_iter((0..ROUNDS).map(round_trip));
    let allocating = costs.iter().filter(|&&cost| cost > 0).count();
    assert!(allocating < ROUNDS / 10, "{costs:?}");
}

fn small_messages_make_no_system_call(rank: &mut Rank, peer: Endpoint) {
    let calls = seccomp::count_system_calls();
    let before = calls.load(SeqCst);
    std::thread::yield_now();
    assert_eq!(calls.load(SeqCst), before + 1);
    // Housekeeping makes a few every few milliseconds, however many messages there are.
    let costs = cost_of_batches(rank, peer, || calls.load(SeqCst));
    for kind in 0..2 {
        assert_eq!(costs[kind..].iter().step_by(2).min(), Some(&0), "{costs:?}");
    }
}

fn an_exchange_needs_no_rendezvous_while_it_fits_the_ring(rank: &mut Rank, peer: Endpoint) {
    rank.settle(peer);
    let notes = rank.routes(peer).unwrap().notes;
    let note = notes
        .iter()
        .find(|note| note.contains("receives are posted"));
    let mut words = note.unwrap().split(' ');
    let longest: usize = words.find_map(|word| word.parse().ok()).unwrap();
    assert!(longest > 32 << 10 && longest > rank.thresholds(peer)[0]);
    let mut exchange = |size, count| {
        let before = rank.counter("sent.rendezvous_get.messages");
        let receives = Vec::from_iter((0..count).map(|_| rank.receiving(Filter::ANY, size)));
        rank.quiet_barrier();
        let sends = Vec::from_iter((0..count).map(|tag| rank.sending(peer, tag, size)));
        rank.quiet_barrier();
        for (tag, receive) in (0..).zip(receives) {
            rank.receives(receive, tag, size);
        }
        sends.into_iter().for_each(|send| _ = rank.succeeds(send));
        rank.barrier();
        rank.counter("sent.rendezvous_get.messages") - before
    };
    // Many laps, so that the messages lie across the ring's end in many ways.
    for _ in 0..20 {
        for size in [32 << 10, longest - 1, longest] {
            assert_eq!(exchange(size, 1), 0);
        }
        assert_eq!(exchange(longest + 1, 1), 1);
        assert_eq!(exchange(longest, 3), 2);
    }
}

/// The asks that the sender finds afterwards are stale, and must not touch a later message's buffer.
fn a_split_receive_completes_while_its_sender_makes_no_call(rank: &mut Rank, peer: Endpoint) {
    rank.settle(peer);
    for (tag, size) in (0..).step_by(2).zip([48 << 10, 65_537, 512 << 10]) {
        if rank.index == 0 {
            let send = rank.sending(peer, tag, size);
            rank.quiet_barrier();
            rank.succeeds(send);
        } else {
            rank.pass(peer, tag, size);
            rank.barrier();
        }
        rank.pass(peer, tag + 1, size);
    }
}

fn a_large_receive_completes_while_its_sender_makes_no_call(rank: &mut Rank, peer: Endpoint) {
    const SIZE: usize = 16 << 20;
    rank.settle(peer);
    // Only its sender can copy device memory to the host.
    if Memory::current() == [Memory::Cuda, Memory::Host] {
        return rank.pass(peer, 1, 8);
    }
    if rank.index == 0 {
        let send = rank.sending(peer, 1, SIZE);
        rank.quiet_barrier();
        rank.succeeds(send);
    } else {
        rank.pass(peer, 1, SIZE);
        rank.barrier();
    }
}

fn allocated_memory_is_reached_while_its_owner_makes_no_call(rank: &mut Rank, peer: Endpoint) {
    const SIZE: usize = 1 << 20;
    rank.settle(peer);
    if rank.index == 1 {
        let (handle, start) = rank.allocate("host", None, SIZE + 8).unwrap();
        let key = rank.pack_key(handle).unwrap();
        rank.tell(&key);
        rank.quiet_barrier();
        let found = unsafe { std::slice::from_raw_parts(start, SIZE + 8) };
        return same(
            found,
            &[&pattern(1, SIZE)[..], &5u64.to_ne_bytes()].concat(),
        );
    }
    let (key, mut room) = (rank.key(peer), vec![1; SIZE]);
    rank.get(&key, key.address(), &mut room).unwrap();
    same(&room, &vec![0; SIZE]);
    rank.put(&key, key.address(), &pattern(1, SIZE)).unwrap();
    let add = rank.post_fetch_atomic(
        &key,
        key.address() + SIZE as u64,
        Atomic::u64(AtomicOp::Add, 5),
    );
    assert_eq!(rank.succeeds(add.unwrap()).value, 0);
    rank.flushed(peer).unwrap();
    same(
        unsafe { std::slice::from_raw_parts(key.local_pointer().unwrap(), SIZE) },
        &pattern(1, SIZE),
    );
    assert_eq!(rank.counter("one_sided.mapped.bytes"), 2 * SIZE as u64 + 8);
    rank.barrier();
}
