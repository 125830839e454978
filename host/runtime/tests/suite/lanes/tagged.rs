//! Tagged messages: sizes, matching, and the ways to take a message.

use memlane::{Endpoint, ErrorKind, Filter, Protocol, SendOptions};

use crate::harness::*;

on_every_lane! {
    every_size_around_each_threshold_arrives_by_its_route: EVERY_MEMORY,
    a_long_message_is_cut_and_reports_its_length: EVERY_MEMORY,
    order_holds_across_sizes_and_wildcards: EVERY_MEMORY,
    unexpected_messages_are_received_in_any_order: EVERY_MEMORY,
    masks_and_channels_select_messages: HOST,
    a_synchronous_send_waits_for_its_match: EVERY_MEMORY,
    a_confirmed_send_waits_for_its_arrival_and_not_for_its_match: EVERY_MEMORY,
    immediate_data_arrives_with_every_protocol: EVERY_MEMORY,
    a_claimed_message_is_hidden_until_received_or_released: EVERY_MEMORY,
    a_cancelled_receive_gives_way_to_the_next: EVERY_MEMORY,
    a_cancelled_send_never_arrives_and_the_others_do: HOST.with(&[("MEMLANE_UNEXPECTED_LIMIT", "1GiB")]),
    a_buffer_may_be_reused_once_its_send_completes: EVERY_MEMORY,
    owned_buffers_come_back_with_their_results: HOST,
    the_eager_limit_moves_the_threshold: HOST.with(&[("MEMLANE_EAGER_LIMIT", "100")]),
}

between_processes! {
    a_source_selects_among_senders: HOST,
    both_sides_send_large_messages_at_once: EVERY_MEMORY,
}

/// The protocols that a message of `size` bytes may take.
fn protocols(rank: &mut Rank, peer: Endpoint, size: usize) -> Vec<Protocol> {
    let kind = if rank.memory == Memory::Cuda {
        "cuda"
    } else {
        "host"
    };
    let report = rank.routes(peer).unwrap();
    let whole_end = report.notes.iter().find_map(|note| {
        let (_, size) = note.split_once("takes a rendezvous from ")?;
        size.strip_suffix(" bytes")?.parse().ok()
    });
    let is_too_long = rank.memory == Memory::Allocated && whole_end.is_some_and(|end| size >= end);
    let (mut routes, place) = (report.routes, if is_too_long { usize::MAX } else { size });
    routes.retain(|route| {
        route.kind == kind
            && (route.min_size..=route.max_size.unwrap_or(usize::MAX)).contains(&place)
    });
    let [route] = &routes[..] else {
        panic!("the routes of {size} bytes are {routes:?}");
    };
    match (route.protocol, Memory::current()) {
        (Protocol::Eager, _) | (_, [Memory::Host, Memory::Host]) => vec![route.protocol],
        (_, [Memory::Allocated, Memory::Allocated]) if rank.lane.is_shm() && size >= 128 << 10 => {
            vec![Protocol::RendezvousGet]
        }
        (_, [from, to]) if from == to && rank.lane.is_shm() => vec![Protocol::RendezvousMapped],
        _ => vec![
            Protocol::RendezvousMapped,
            Protocol::RendezvousGet,
            Protocol::RendezvousStream,
        ],
    }
}

fn every_size_around_each_threshold_arrives_by_its_route(rank: &mut Rank, peer: Endpoint) {
    let mut sizes = vec![0, 1, 3, 4, 7, 8, 16, 17, 32, 33, 4097, (2 << 20) + 1];
    // The last three are where striping, a shared copy and staging start to cut a message up.
    for threshold in rank
        .thresholds(peer)
        .into_iter()
        .chain([64 << 10, 128 << 10, 512 << 10])
    {
        sizes.extend([
            threshold.saturating_sub(2),
            threshold - 1,
            threshold,
            threshold + 1,
        ]);
    }
    for (tag, size) in (0..).zip(sizes.into_iter().flat_map(|size| [size, size])) {
        let is_expected = tag % 2 == 0;
        if rank.index == 0 {
            let protocols = protocols(rank, peer, size);
            let sent = |rank: &mut Rank| -> u64 {
                let count = |way: &Protocol| rank.counter(&format!("sent.{}.bytes", way.name()));
                protocols.iter().map(count).sum()
            };
            let before = (sent(rank), rank.carried());
            rank.barrier();
            rank.pass(peer, tag, size);
            assert_eq!(
                sent(rank) - before.0,
                size as u64,
                "{size} by {protocols:?}"
            );
            // Rails count equal shares, which may lose a byte each.
            assert!(rank.carried() - before.1 + 2 >= size as u64);
        } else {
            let filter = Filter::tag(tag);
            let early = is_expected.then(|| rank.receiving(filter, size));
            rank.barrier();
            let receive = early.unwrap_or_else(|| {
                rank.until(|worker| worker.probe(filter).unwrap().is_some());
                rank.receiving(filter, size + 5)
            });
            let completion = rank.receives(receive, tag, size);
            assert_eq!(
                (completion.source, completion.immediate),
                (Some(peer), None)
            );
        }
    }
}

fn the_eager_limit_moves_the_threshold(rank: &mut Rank, peer: Endpoint) {
    assert_eq!(rank.thresholds(peer)[0], 101);
    every_size_around_each_threshold_arrives_by_its_route(rank, peer);
}

fn a_long_message_is_cut_and_reports_its_length(rank: &mut Rank, peer: Endpoint) {
    let sizes = rank.sizes(peer).into_iter().filter(|&size| size > 0);
    let cuts = sizes.flat_map(|size| [(size, 0), (size, size / 2), (size, size - 1)]);
    for (tag, (size, room)) in (0..).zip(cuts.flat_map(|cut| [cut, cut])) {
        if rank.index == 0 {
            rank.barrier();
            rank.pass(peer, tag, size);
            continue;
        }
        let early = (tag % 2 == 0).then(|| rank.receiving(Filter::ANY, room));
        rank.barrier();
        let (request, block) = early.unwrap_or_else(|| {
            rank.until(|worker| worker.probe(Filter::ANY).unwrap().is_some());
            rank.receiving(Filter::ANY, room)
        });
        let error = fails(rank.result(request), ErrorKind::Truncated);
        let message = error.completion().unwrap();
        assert_eq!(
            (message.length, message.tag, message.source),
            (size, tag, Some(peer))
        );
        block.holds(&pattern(tag, size)[..room]);
    }
}

fn order_holds_across_sizes_and_wildcards(rank: &mut Rank, peer: Endpoint) {
    let mut sizes = rank.sizes(peer);
    sizes.reverse();
    // The low byte of a tag is always 7, and the rest numbers the message.
    let tags = (0..30).map(|number| number << 8 | 7);
    let messages: Vec<(u64, usize)> = tags.zip(sizes.into_iter().cycle()).collect();
    for is_expected in [true, false] {
        if rank.index == 0 {
            rank.barrier();
            let sends = messages
                .iter()
                .map(|&(tag, size)| rank.sending(peer, tag, size));
            let sends: Vec<_> = sends.collect();
            rank.settle(peer);
            sends.into_iter().for_each(|send| _ = rank.succeeds(send));
            continue;
        }
        let post = |rank: &mut Rank| -> Vec<_> {
            let low = Filter::tag(7).mask(0xff);
            let filters = [Filter::ANY, low.source(peer), low, Filter::ANY.source(peer)];
            let post = |(index, &(tag, size)): (usize, &(u64, usize))| {
                rank.receiving(
                    filters.get(index % 7).copied().unwrap_or(Filter::tag(tag)),
                    size,
                )
            };
            messages.iter().enumerate().map(post).collect()
        };
        let early = is_expected.then(|| post(rank));
        rank.barrier();
        rank.settle(peer);
        for (receive, &(tag, size)) in early
            .unwrap_or_else(|| post(rank))
            .into_iter()
            .zip(&messages)
        {
            rank.receives(receive, tag, size);
        }
    }
}

fn unexpected_messages_are_received_in_any_order(rank: &mut Rank, peer: Endpoint) {
    let messages: Vec<_> = (0..20).zip(rank.sizes(peer).into_iter().cycle()).collect();
    if rank.index == 0 {
        let sends = messages
            .iter()
            .map(|&(tag, size)| rank.sending(peer, tag, size));
        let sends: Vec<_> = sends.collect();
        rank.settle(peer);
        sends.into_iter().for_each(|send| _ = rank.succeeds(send));
    } else {
        rank.settle(peer);
        assert!(rank.counter("received.unexpected.messages") >= 20);
        for &(tag, size) in messages.iter().rev() {
            rank.pass(peer, tag, size);
        }
        assert_eq!(rank.probe(Filter::ANY).unwrap(), None);
    }
}

fn masks_and_channels_select_messages(rank: &mut Rank, peer: Endpoint) {
    const HIGH: u64 = 1 << 63;
    if rank.index == 0 {
        rank.barrier();
        for (tag, channel) in [(5, 3), (HIGH | 5, 0), (0x15, 0), (u64::MAX, 0), (5, 0)] {
            let send = rank.sending_with(peer, tag, 10, SendOptions::new().channel(channel));
            rank.succeeds(send);
        }
        return;
    }
    let filters = [
        (Filter::tag(5), 5),
        (Filter::tag(u64::MAX), u64::MAX),
        // Bits outside the mask do not count, in the receive's tag either.
        (Filter::tag(0xf1f).mask(0xf0), 0x15),
        (Filter::ANY, HIGH | 5),
    ];
    let receives = filters.map(|(filter, tag)| (rank.receiving(filter, 10), tag));
    rank.barrier();
    for (receive, tag) in receives {
        rank.receives(receive, tag, 10);
    }
    assert_eq!(rank.probe(Filter::ANY).unwrap(), None);
    let receive = rank.receiving(Filter::ANY.channel(3), 10);
    rank.receives(receive, 5, 10);
}

fn a_source_selects_among_senders(rank: &mut Rank, peer: Endpoint) {
    if rank.index == 0 {
        let mut third = rank.context().worker().unwrap();
        let to = third.connect(&rank.peer_address).unwrap();
        rank.barrier();
        third.send(to, 1, b"third").unwrap();
        rank.line.hear();
        rank.pass(peer, 1, 20);
        rank.barrier();
    } else {
        let named = rank.receiving(Filter::tag(1).source(peer), 20);
        rank.barrier();
        rank.until(|worker| worker.probe(Filter::ANY).unwrap().is_some());
        assert!(rank.is_pending(named.0));
        assert_eq!(rank.probe(Filter::ANY.source(peer)).unwrap(), None);
        rank.tell(b"");
        rank.receives(named, 1, 20);
        let mut room = [0; 5];
        let source = rank
            .receive(Filter::ANY, &mut room)
            .unwrap()
            .source
            .unwrap();
        assert!(source != peer && room == *b"third");
        rank.barrier();
    }
}

fn a_synchronous_send_waits_for_its_match(rank: &mut Rank, peer: Endpoint) {
    for (tag, size) in (0..).zip(rank.sizes(peer)) {
        if rank.index == 0 {
            let send = rank.sending_with(peer, tag, size, SendOptions::new().synchronous());
            rank.settle(peer);
            rank.settle(peer);
            assert!(rank.is_pending(send));
            rank.barrier();
            rank.succeeds(send);
        } else {
            rank.settle(peer);
            assert_eq!(rank.probe(Filter::ANY).unwrap().unwrap().length, size);
            rank.settle(peer);
            rank.barrier();
            rank.pass(peer, tag, size);
        }
    }
}

fn a_confirmed_send_waits_for_its_arrival_and_not_for_its_match(rank: &mut Rank, peer: Endpoint) {
    rank.settle(peer);
    for (tag, is_expected) in [(1, false), (2, true)] {
        if rank.index == 0 {
            rank.barrier();
            let send = rank.sending_with(peer, tag, 9, SendOptions::new().confirm());
            if rank.lane != Lane::Myself {
                let pause = Some(std::time::Duration::from_millis(20));
                assert!(!rank.wait_until(pause, |worker| !worker.is_pending(send)));
                rank.quiet_barrier();
            }
            rank.succeeds(send);
            rank.barrier();
            continue;
        }
        let posted = is_expected.then(|| rank.receiving(Filter::tag(tag), 9));
        if rank.lane == Lane::Myself {
            rank.barrier();
        } else {
            rank.quiet_barrier();
            rank.quiet_barrier();
        }
        rank.barrier();
        posted
            .iter()
            .for_each(|posted| posted.1.holds(&pattern(tag, 9)));
        let receive = posted.unwrap_or_else(|| rank.receiving(Filter::tag(tag), 9));
        rank.receives(receive, tag, 9);
    }
}

fn immediate_data_arrives_with_every_protocol(rank: &mut Rank, peer: Endpoint) {
    for size in rank.sizes(peer) {
        for (options, data) in [
            (SendOptions::new(), 0),
            (SendOptions::new().synchronous(), u64::MAX - 1),
        ] {
            if rank.index == 0 {
                let send = rank.sending_with(peer, 1, size, options.immediate(data));
                rank.succeeds(send);
            } else {
                let receive = rank.receiving(Filter::tag(1), size);
                assert_eq!(rank.receives(receive, 1, size).immediate, Some(data));
            }
        }
    }
}

fn a_claimed_message_is_hidden_until_received_or_released(rank: &mut Rank, peer: Endpoint) {
    let eager_end = rank.thresholds(peer)[0];
    for size in rank.sizes(peer) {
        if rank.index == 0 {
            let options = [SendOptions::new(), SendOptions::new().synchronous()];
            let sends = [0, 1, 2, 3]
                .map(|tag| rank.sending_with(peer, tag, size, options[tag as usize % 2]));
            rank.settle(peer);
            sends.into_iter().for_each(|send| _ = rank.succeeds(send));
            rank.barrier();
            continue;
        }
        rank.settle(peer);
        let claims = [0, 1, 2, 3].map(|tag| {
            let seen = rank.probe(Filter::ANY).unwrap().unwrap();
            assert_eq!(
                (seen.tag, seen.length, seen.source),
                (tag, size, Some(peer))
            );
            let (message, claimed) = rank.claim(Filter::ANY).unwrap().unwrap();
            assert_eq!(claimed, seen);
            (message, tag)
        });
        assert!(rank.claim(Filter::ANY).unwrap().is_none());
        for (message, tag) in claims.into_iter().rev() {
            match rank.message_data(message).unwrap() {
                Some(held) => same(held, &pattern(tag, size)),
                None => assert!(size > 9 || size >= eager_end),
            }
            if tag < 2 {
                let block = rank.block(size);
                let request = unsafe { rank.post_receive_message(message, block.buffer()) };
                rank.receives((request.unwrap(), block), tag, size);
            } else {
                rank.release_message(message).unwrap();
            }
            fails(rank.release_message(message), ErrorKind::InvalidArgument);
        }
        rank.barrier();
    }
}

fn a_cancelled_receive_gives_way_to_the_next(rank: &mut Rank, peer: Endpoint) {
    for size in rank.sizes(peer) {
        if rank.index == 0 {
            rank.barrier();
            let send = rank.sending(peer, 1, size);
            rank.settle(peer);
            assert!(!rank.cancel(send).unwrap(), "it has left");
            rank.succeeds(send);
            continue;
        }
        let [first, second] = [(); 2].map(|()| rank.receiving(Filter::tag(1), size));
        assert!(rank.cancel(first.0).unwrap());
        assert!(!rank.cancel(first.0).unwrap(), "it has completed");
        fails(rank.result(first.0), ErrorKind::Cancelled);
        rank.barrier();
        rank.settle(peer);
        assert!(!rank.cancel(second.0).unwrap(), "it has matched");
        rank.receives(second, 1, size);
        first.1.holds(&[]);
    }
}

fn a_cancelled_send_never_arrives_and_the_others_do(rank: &mut Rank, peer: Endpoint) {
    rank.settle(peer);
    if rank.index == 0 {
        // The lane fills up, because the receiver makes no call.
        if rank.lane != Lane::Myself {
            rank.barrier();
        }
        let (block, mut sends) = (rank.filled(1, 1000), Vec::new());
        loop {
            let send =
                unsafe { rank.post_send(peer, 1, block.buffer(), SendOptions::new()) }.unwrap();
            if rank.cancel(send).unwrap() {
                fails(rank.result(send), ErrorKind::Cancelled);
                break;
            }
            sends.push(send);
        }
        let queued = [2, 3, 4].map(|tag| rank.sending(peer, tag, 50));
        assert!(rank.cancel(queued[1]).unwrap());
        rank.tell_number(sends.len() as u64);
        fails(rank.result(queued[1]), ErrorKind::Cancelled);
        sends.extend([queued[0], queued[2]]);
        sends.into_iter().for_each(|send| _ = rank.succeeds(send));
        return;
    }
    let count = if rank.lane == Lane::Myself {
        rank.hear_number()
    } else {
        rank.quiet_barrier();
        u64::from_ne_bytes(rank.line.hear().try_into().unwrap())
    };
    let messages = (0..count).map(|_| (1, 1000)).chain([(2, 50), (4, 50)]);
    let receives: Vec<_> = messages
        .map(|sent| (rank.receiving(Filter::ANY, sent.1), sent))
        .collect();
    for (receive, (tag, size)) in receives {
        rank.receives(receive, tag, size);
    }
}

fn a_buffer_may_be_reused_once_its_send_completes(rank: &mut Rank, peer: Endpoint) {
    for size in rank.sizes(peer) {
        let block = rank.block(size);
        for tag in 0..6 {
            if rank.index == 0 {
                block.write(0, &pattern(tag, size));
                let send = unsafe { rank.post_send(peer, tag, block.buffer(), SendOptions::new()) };
                rank.succeeds(send.unwrap());
            } else {
                let request = unsafe { rank.post_receive(Filter::ANY, block.buffer()) };
                rank.receives((request.unwrap(), block), tag, size);
            }
        }
    }
}

fn both_sides_send_large_messages_at_once(rank: &mut Rank, peer: Endpoint) {
    const SIZE: usize = (1 << 20) + 3;
    let sends = [0, 1, 2].map(|tag| rank.sending(peer, tag, SIZE));
    let receives = [0, 1, 2].map(|tag| (rank.receiving(Filter::tag(2 - tag), SIZE), 2 - tag));
    sends.into_iter().for_each(|send| _ = rank.succeeds(send));
    for (receive, tag) in receives {
        rank.receives(receive, tag, SIZE);
    }
}

fn owned_buffers_come_back_with_their_results(rank: &mut Rank, peer: Endpoint) {
    for size in rank.sizes(peer) {
        let transfer = match rank.index {
            0 => rank.start_send(peer, 1, pattern(1, size), SendOptions::new()),
            _ => rank.start_receive(Filter::tag(1), vec![0; size]),
        };
        rank.until(|worker| !worker.is_pending(transfer.request()));
        let (result, buffer) = rank.finish(transfer);
        assert_eq!(result.unwrap().length, size * rank.index);
        same(&buffer, &pattern(1, size));
    }
    let transfer = rank.start_receive(Filter::tag(2), vec![7; 3]);
    assert!(rank.cancel(transfer.request()).unwrap());
    let (result, buffer) = rank.finish(transfer);
    fails(result, ErrorKind::Cancelled);
    assert_eq!(buffer, [7; 3]);

    // The worker keeps the buffer of a transfer that is forgotten.
    if rank.index == 0 {
        let _ = rank.start_send(peer, 3, pattern(3, 500_000), SendOptions::new());
        std::hint::black_box(pattern(4, 500_000));
        rank.barrier();
    } else {
        rank.pass(peer, 3, 500_000);
        rank.barrier();
    }
}
