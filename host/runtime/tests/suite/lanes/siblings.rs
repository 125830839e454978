//! Memory handles and keys between the workers of one context.

use std::thread;
use std::time::Duration;

use memlane::{
    Address, Atomic, AtomicOp, Buffer, Completion, Endpoint, ErrorKind, Filter, Request, Result,
    SendOptions, Worker,
};

use crate::harness::*;

between_processes! {
    a_handle_and_a_key_serve_every_worker_of_their_context: EVERY_MEMORY,
    atomics_through_two_workers_lose_no_update: EVERY_MEMORY,
    a_deregistration_waits_for_a_siblings_send_and_not_for_an_idle_one: HOST_AND_ALLOCATED,
    a_sleeping_packer_is_woken_for_a_siblings_deregistration: HOST,
    handles_and_keys_do_not_cross_contexts: HOST,
}

const SIZE: usize = 400_000;

/// A second worker of this rank's context, and its endpoint for the other rank's second.
fn sibling(rank: &mut Rank) -> (Worker, Endpoint) {
    let mut worker = rank.context().worker().unwrap();
    rank.tell(worker.address().as_bytes());
    let address = Address::from_bytes(&rank.hear()).unwrap();
    let endpoint = worker.connect(&address).unwrap();
    (worker, endpoint)
}

/// Waits for a request of `second`, while both workers make progress.
fn result(rank: &mut Rank, second: &mut Worker, request: Result<Request>) -> Result<Completion> {
    let request = request?;
    while second.is_pending(request) {
        second.progress();
        rank.glance();
    }
    second.test(request).unwrap()
}

fn barrier(rank: &mut Rank, second: &mut Worker) {
    rank.tell(b"");
    while !rank.line.has_news() {
        second.progress();
        rank.glance();
    }
    rank.line.hear();
}

fn a_handle_and_a_key_serve_every_worker_of_their_context(rank: &mut Rank, peer: Endpoint) {
    let (mut second, far) = sibling(rank);
    rank.pass(peer, 1, 8);
    if rank.index == 1 {
        let (handle, block) = rank.expose(2 * SIZE);
        barrier(rank, &mut second);
        same(
            &block.read(),
            &[pattern(1, SIZE), pattern(2, SIZE)].concat(),
        );
        let buffer = block.part(SIZE, SIZE).buffer().with_handle(handle);
        let send = unsafe { second.post_send(far, 2, buffer, SendOptions::new()) };
        result(rank, &mut second, send).unwrap();
        let deregistration = second.deregister(handle);
        result(rank, &mut second, deregistration).unwrap();
        fails(rank.pack_key(handle), ErrorKind::InvalidArgument);
        barrier(rank, &mut second);
        return barrier(rank, &mut second);
    }
    // The first key is opened here and used there. The second goes to its packer's sibling.
    let packed = rank.hear();
    let keys = [
        rank.unpack_key(peer, &packed),
        second.unpack_key(far, &packed),
    ]
    .map(Result::unwrap);
    let put = |rank: &mut Rank, second: &mut Worker, which: usize| {
        let (key, block) = (&keys[which], rank.filled(1 + which as u64, SIZE));
        let put =
            unsafe { second.post_put(key, key.address() + (which * SIZE) as u64, block.buffer()) };
        let put = result(rank, second, put);
        let flush = second
            .key_endpoint(key)
            .and_then(|endpoint| second.post_flush(endpoint));
        result(rank, second, flush).and(put)
    };
    put(rank, &mut second, 0).unwrap();
    put(rank, &mut second, 1).unwrap();
    barrier(rank, &mut second);
    let block = rank.block(SIZE);
    let receive = unsafe { second.post_receive(Filter::tag(2), block.buffer()) };
    result(rank, &mut second, receive).unwrap();
    block.holds(&pattern(2, SIZE));
    barrier(rank, &mut second);
    fails(put(rank, &mut second, 1), ErrorKind::Access);
    assert!(put(rank, &mut second, 0).is_err());
    barrier(rank, &mut second);
}

fn atomics_through_two_workers_lose_no_update(rank: &mut Rank, peer: Endpoint) {
    const EACH: u64 = 200;
    let (mut second, far) = sibling(rank);
    rank.pass(peer, 1, 8);
    if rank.index == 1 {
        let (_, block) = rank.expose(8);
        block.write(0, &[0; 8]);
        barrier(rank, &mut second);
        barrier(rank, &mut second);
        return same(&block.read(), &(2 * EACH).to_ne_bytes());
    }
    let packed = rank.hear();
    let (near, other) = (
        rank.unpack_key(peer, &packed).unwrap(),
        second.unpack_key(far, &packed).unwrap(),
    );
    barrier(rank, &mut second);
    let (one, mut seen) = (Atomic::u64(AtomicOp::Add, 1), Vec::new());
    for _ in 0..EACH {
        let first = rank.post_fetch_atomic(&near, near.address(), one).unwrap();
        let request = second.post_fetch_atomic(&other, other.address(), one);
        seen.push(result(rank, &mut second, request).unwrap().value);
        seen.push(rank.succeeds(first).value);
    }
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..2 * EACH));
    barrier(rank, &mut second);
}

fn a_deregistration_waits_for_a_siblings_send_and_not_for_an_idle_one(
    rank: &mut Rank,
    peer: Endpoint,
) {
    let (mut second, far) = sibling(rank);
    rank.pass(peer, 1, 8);
    for is_idle in [false, true] {
        if rank.index == 1 {
            barrier(rank, &mut second);
            let block = rank.block(SIZE);
            let receive = unsafe { second.post_receive(Filter::tag(3), block.buffer()) };
            result(rank, &mut second, receive).unwrap();
            block.holds(&pattern(3, SIZE));
            barrier(rank, &mut second);
            continue;
        }
        let block = rank.filled(3, SIZE);
        let handle = unsafe { rank.register(block.start, SIZE) }.unwrap();
        let buffer = block.buffer().with_handle(handle);
        let send = unsafe { second.post_send(far, 3, buffer, SendOptions::new().synchronous()) };
        let early = (!is_idle).then(|| rank.deregister(handle).unwrap());
        if let Some(early) = early {
            fails(
                rank.wait_timeout(early, Duration::from_millis(20)),
                ErrorKind::TimedOut,
            );
        }
        barrier(rank, &mut second);
        result(rank, &mut second, send).unwrap();
        // From here on the sibling makes no progress.
        let request = early.unwrap_or_else(|| rank.deregister(handle).unwrap());
        rank.succeeds(request);
        let stale = unsafe {
            second.post_send(
                far,
                3,
                block.buffer().with_handle(handle),
                SendOptions::new(),
            )
        };
        fails(stale, ErrorKind::InvalidArgument);
        barrier(rank, &mut second);
    }
}

fn a_sleeping_packer_is_woken_for_a_siblings_deregistration(rank: &mut Rank, peer: Endpoint) {
    rank.pass(peer, 1, 8);
    let (mut second, block) = (rank.context().worker().unwrap(), rank.block(64));
    let handle = unsafe { rank.register(block.start, 64) }.unwrap();
    second.pack_key(handle).unwrap();
    let waker = second.waker().unwrap();
    let (stop, stopped) = std::sync::mpsc::channel();
    let sleeper = thread::spawn(move || second.wait_until(None, |_| stopped.try_recv().is_ok()));
    thread::sleep(Duration::from_millis(100));
    let request = rank.deregister(handle).unwrap();
    rank.succeeds(request);
    stop.send(()).unwrap();
    waker.wake();
    assert!(sleeper.join().unwrap());
}

fn handles_and_keys_do_not_cross_contexts(rank: &mut Rank, peer: Endpoint) {
    rank.pass(peer, 1, 8);
    let ((handle, block), key) = (rank.expose(64), rank.key(peer));
    let mut stranger = cases::context().worker().unwrap();
    fails(stranger.pack_key(handle), ErrorKind::InvalidArgument);
    let put = unsafe { stranger.post_put(&key, key.address(), Buffer::new(block.start, 8)) };
    assert!(
        fails(put, ErrorKind::InvalidArgument)
            .message()
            .contains("another context")
    );

    // A handle ends with the worker that made it.
    let mut second = rank.context().worker().unwrap();
    let (handle, _) = second.allocate("host", None, 64).unwrap();
    rank.pack_key(handle).unwrap();
    drop(second);
    fails(rank.pack_key(handle), ErrorKind::InvalidArgument);
    rank.barrier();
}
