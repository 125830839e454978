//! Each way in which the shared-memory lane can copy a large message, whichever is the fastest here.

use std::collections::VecDeque;

use memlane::{Buffer, Endpoint, Filter, SendOptions};

use crate::harness::*;

#[test]
fn every_method_delivers_odd_sizes_at_odd_addresses() {
    const METHODS: [[(&str, &str); 1]; 4] = [
        [("MEMLANE_SHM_METHOD", "pipeline")],
        [("MEMLANE_SHM_METHOD", "stream")],
        [("MEMLANE_SHM_METHOD", "split")],
        [("MEMLANE_SHM_METHOD", "read")],
    ];
    for method in &METHODS {
        for lane in [Lane::Shm, Lane::ShmDenied] {
            HOST.with(method)
                .run(lane, |line| rank::play(line, odd_messages));
        }
    }
}

#[test]
fn exchanges_deliver_whether_or_not_the_peer_helps() {
    for setting in [
        &[("MEMLANE_SHM_METHOD", "auto")],
        &[("MEMLANE_SHM_METHOD", "split")],
    ] {
        for lane in [Lane::Shm, Lane::ShmDenied] {
            HOST.with(setting)
                .run(lane, |line| rank::play(line, exchanges));
        }
        HOST.with(setting)
            .run(Lane::Shm, |line| rank::play(line, exchanges_in_turn));
    }
}

#[test]
fn a_variable_that_names_the_removed_swap_method_still_works() {
    HOST.with(&[("MEMLANE_SHM_METHOD", "swap")])
        .run(Lane::Shm, |line| rank::play(line, exchanges));
}

#[test]
fn a_stream_of_long_messages_does_not_hold_up_one_the_other_way() {
    HOST.with(&[("MEMLANE_SHM_METHOD", "split")])
        .run(Lane::Shm, |line| rank::play(line, against_a_stream));
}

/// One thread drives two workers in step. With writes refused, the message's receiver cannot take
/// what its sender has taken.
fn against_a_stream(rank: &mut Rank, peer: Endpoint) {
    const SIZE: usize = 1 << 20;
    rank.pass(peer, 1, 8);
    if rank.index == 0 {
        return;
    }
    seccomp::deny_remote_writes();
    let [mut source, mut sink] = [(); 2].map(|()| rank.context().worker().unwrap());
    let to_sink = source.connect(sink.address()).unwrap();
    let to_source = sink.connect(source.address()).unwrap();
    let answer = source.start_receive(Filter::ANY, vec![0; SIZE]);
    let (mut stream, mut sent, mut streamed) = (VecDeque::new(), None, 0);
    while source.is_pending(answer.request()) {
        while stream.len() < 8 {
            let send = source.start_send(to_sink, 0, vec![0; SIZE], SendOptions::new());
            stream.push_back((send, sink.start_receive(Filter::ANY, vec![0; SIZE])));
        }
        source.progress();
        sink.progress();
        let (send, receive) = &stream[0];
        if !source.is_pending(send.request()) && !sink.is_pending(receive.request()) {
            let (send, receive) = stream.pop_front().unwrap();
            source.finish(send).0.unwrap();
            sink.finish(receive).0.unwrap();
            streamed += 1;
            let start = || sink.start_send(to_source, 1, pattern(1, SIZE), SendOptions::new());
            sent.get_or_insert_with(start);
        }
        assert!(streamed < 200, "the stream holds the message up");
    }
    assert!(source.finish(answer).1 == pattern(1, SIZE));
}

const EXCHANGED: [usize; 5] = [65_537, 512 << 10, 1 << 20, (1 << 20) + 4097, (3 << 20) - 1];

fn exchanges(rank: &mut Rank, peer: Endpoint) {
    for (tag, size) in (0..).zip(EXCHANGED.repeat(4)) {
        let receive = rank.receiving(Filter::tag(tag), size);
        let send = rank.sending(peer, tag, size);
        rank.receives(receive, tag, size);
        rank.succeeds(send);
    }
}

/// Rank 0 makes no call until rank 1 has its message.
fn exchanges_in_turn(rank: &mut Rank, peer: Endpoint) {
    rank.settle(peer);
    for (tag, size) in (0..).zip(EXCHANGED) {
        let send = rank.sending(peer, tag, size);
        if rank.index == 0 {
            rank.quiet_barrier();
        }
        let receive = rank.receiving(Filter::tag(tag), size);
        rank.receives(receive, tag, size);
        if rank.index == 1 {
            rank.barrier();
        }
        rank.succeeds(send);
    }
}

#[test]
fn long_messages_between_allocations_need_no_kernel_or_second_copy() {
    for lane in [Lane::Shm, Lane::ShmDenied] {
        HOST_AND_ALLOCATED.run(lane, |line| rank::play(line, counted_messages));
    }
}

fn counted_messages(rank: &mut Rank, peer: Endpoint) {
    odd_messages(rank, peer);
    if rank.index == 1 {
        let is_allocated = rank.memory == Memory::Allocated;
        let long = 3 * (131_073 + 524_351 + (3 << 20) + 4097);
        // A plugin publishes its counts at housekeeping, which a wait does before it sleeps.
        rank.wait_until(Some(std::time::Duration::from_millis(20)), |_| false);
        assert_eq!(
            rank.counter("shm.mapped.bytes"),
            if is_allocated { long } else { 0 }
        );
        let others = rank.counter("shm.pipelined.bytes") + rank.counter("shm.single_copy.bytes");
        assert_eq!(others == 0, is_allocated);
    }
}

fn odd_messages(rank: &mut Rank, peer: Endpoint) {
    let threshold = rank.thresholds(peer)[0];
    let sizes = [
        threshold,
        32_767,
        32_769,
        131_071,
        131_073,
        524_351,
        (3 << 20) + 4097,
    ];
    let post = |(tag, size): (usize, usize)| {
        let shift = tag * [9, 23][rank.index] % 64;
        let (block, message) = (rank.block(shift + size), pattern(tag as u64, size));
        let buffer: Buffer = block.part(shift, size).buffer();
        let request = if rank.index == 0 {
            block.write(shift, &message);
            unsafe { rank.post_send(peer, tag as u64, buffer, SendOptions::new()) }
        } else {
            unsafe { rank.post_receive(Filter::tag(tag as u64), buffer) }
        };
        (
            request.unwrap(),
            block,
            [vec![memory::BLANK; shift], message].concat(),
        )
    };
    let posted: Vec<_> = sizes.repeat(3).into_iter().enumerate().map(post).collect();
    for (request, block, expected) in posted {
        rank.succeeds(request);
        block.holds(&expected);
    }
}
