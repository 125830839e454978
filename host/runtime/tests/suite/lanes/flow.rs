//! Flow control: unexpected payload is bounded, and envelopes never wait for a match.

use memlane::{Endpoint, Filter, SendOptions};

use crate::harness::*;

const SMALL_WINDOW: &[(&str, &str)] = &[("MEMLANE_UNEXPECTED_LIMIT", "16KiB")];

on_every_lane! {
    past_the_window_senders_keep_their_payload: EVERY_MEMORY.with(SMALL_WINDOW),
    consumed_messages_open_the_window_again: HOST.with(SMALL_WINDOW),
    expected_and_unexpected_messages_together_withhold_little_of_the_window: HOST.with(SMALL_WINDOW),
    more_large_sends_may_wait_than_a_lane_has_keys: HOST.with(&[("MEMLANE_EAGER_LIMIT", "8"), ("MEMLANE_YIELD_TIME", "0")]),
    everything_works_without_a_window: HOST.with(&[("MEMLANE_UNEXPECTED_LIMIT", "0")]),
}

fn past_the_window_senders_keep_their_payload(rank: &mut Rank, peer: Endpoint) {
    const COUNT: u64 = 100;
    const SIZE: usize = 1000;
    if rank.index == 0 {
        let sends: Vec<_> = (0..COUNT)
            .map(|tag| rank.sending(peer, tag, SIZE))
            .collect();
        rank.settle(peer);
        let complete = sends.iter().filter(|&&send| !rank.is_pending(send)).count();
        assert!(
            (1..=(16 << 10) / SIZE).contains(&complete),
            "{complete} completed"
        );
        assert!(rank.counter("fallback.window") >= COUNT - complete as u64);
        rank.barrier();
        sends.into_iter().for_each(|send| _ = rank.succeeds(send));
    } else {
        rank.settle(peer);
        rank.barrier();
        (0..COUNT).rev().for_each(|tag| rank.pass(peer, tag, SIZE));
    }
}

fn consumed_messages_open_the_window_again(rank: &mut Rank, peer: Endpoint) {
    for round in 0..40 {
        if rank.index == 0 {
            (0..4).for_each(|tag| rank.pass(peer, tag, 1000));
            rank.settle(peer);
        } else {
            rank.settle(peer);
            for tag in 0..4 {
                match round % 2 {
                    0 => rank.pass(peer, tag, 1000),
                    _ => {
                        let (message, _) = rank.claim(Filter::ANY).unwrap().unwrap();
                        rank.release_message(message).unwrap();
                    }
                }
            }
        }
        rank.settle(peer);
    }
    assert_eq!(rank.counter("fallback.window"), 0);
}

fn expected_and_unexpected_messages_together_withhold_little_of_the_window(
    rank: &mut Rank,
    peer: Endpoint,
) {
    rank.settle(peer);
    for _ in 0..8 {
        for (count, is_expected) in [(3, true), (3, false), (10, false)] {
            let mut posted = Vec::new();
            if rank.index == 1 && is_expected {
                posted.extend((0..count).map(|tag| rank.receiving(Filter::tag(tag), 1000).0));
            }
            rank.settle(peer);
            if rank.index == 0 {
                posted.extend((0..count).map(|tag| rank.sending(peer, tag, 1000)));
            }
            rank.settle(peer);
            if rank.index == 1 && !is_expected {
                (0..count).for_each(|tag| rank.pass(peer, tag, 1000));
            }
            posted.into_iter().for_each(|one| _ = rank.succeeds(one));
        }
    }
    assert_eq!(rank.counter("fallback.window"), 0);
}

fn more_large_sends_may_wait_than_a_lane_has_keys(rank: &mut Rank, peer: Endpoint) {
    const COUNT: usize = 17_000;
    const SIZE: usize = 24;
    let block = if rank.index == 0 {
        rank.filled(1, COUNT * SIZE)
    } else {
        rank.block(COUNT * SIZE)
    };
    let buffer = |tag: usize| block.part(tag * SIZE, SIZE).buffer();
    let mut requests = Vec::new();
    for tag in 0..COUNT * (1 - rank.index) {
        requests.push(unsafe { rank.post_send(peer, tag as u64, buffer(tag), SendOptions::new()) });
    }
    rank.settle(peer);
    for tag in (0..COUNT * rank.index).rev() {
        requests.push(unsafe { rank.post_receive(Filter::tag(tag as u64), buffer(tag)) });
    }
    requests
        .into_iter()
        .for_each(|request| _ = rank.succeeds(request.unwrap()));
    block.holds(&pattern(1, COUNT * SIZE));
}

fn everything_works_without_a_window(rank: &mut Rank, peer: Endpoint) {
    for (tag, size) in [(0, 0), (1, 1), (2, 100_000)] {
        rank.pass(peer, tag, size);
    }
    if rank.index == 1 {
        let (_, block) = rank.expose(8);
        rank.barrier();
        return block.holds(b"12345678");
    }
    let (key, mut room) = (rank.key(peer), [0; 8]);
    rank.put(&key, key.address(), b"12345678").unwrap();
    rank.flushed(peer).unwrap();
    rank.get(&key, key.address(), &mut room).unwrap();
    assert_eq!(room, *b"12345678");
    rank.barrier();
}
