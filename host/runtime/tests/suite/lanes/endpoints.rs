//! Connecting, closing and connecting again.

use std::sync::mpsc::channel;
use std::time::Duration;

use memlane::{Atomic, AtomicOp, Endpoint, EndpointEvent, ErrorKind, Filter, SendOptions};

use crate::harness::*;

between_processes! {
    simultaneous_connects_give_one_endpoint_and_keep_order: HOST,
    a_client_connects_by_host_and_port: HOST,
    a_graceful_close_finishes_what_was_started: EVERY_MEMORY,
    a_forced_close_cancels_everything_and_frees_the_buffers: EVERY_MEMORY,
    a_forced_close_takes_over_from_a_graceful_one: HOST,
    a_failed_atomic_leaves_the_handle_of_an_earlier_receive_alone: HOST,
    either_side_can_connect_again_after_a_close: HOST,
    completed_sends_arrive_after_their_sender_has_exited: HOST,
    completed_sends_arrive_after_their_worker_is_dropped: HOST,
}

on_lanes! { [tcp]
    an_endpoint_that_the_peer_never_heard_of_does_not_shut_it_out: HOST,
}

on_lanes! { [myself]
    completed_sends_to_oneself_survive_a_close: HOST,
}

fn close(rank: &mut Rank, peer: Endpoint) {
    let request = rank.close(peer).unwrap();
    rank.succeeds(request);
}

fn until_failed(rank: &mut Rank, peer: Endpoint) {
    rank.until(|worker| worker.endpoint_status(peer).is_err());
}

fn simultaneous_connects_give_one_endpoint_and_keep_order(rank: &mut Rank, mut peer: Endpoint) {
    rank.on_endpoint_event(|_, event| assert!(matches!(event, EndpointEvent::Failed(..))));
    let messages = [(0, 8), (1, 100_000), (2, 0), (3, 1000)];
    for _ in 0..10 {
        rank.quiet_barrier();
        let sends = messages.map(|(tag, size)| rank.sending(peer, tag, size));
        rank.quiet_barrier();
        for (tag, size) in messages {
            let receive = rank.receiving(Filter::ANY, size);
            assert_eq!(rank.receives(receive, tag, size).source, Some(peer));
        }
        sends.into_iter().for_each(|send| _ = rank.succeeds(send));
        assert_eq!(rank.reconnect(), peer);
        rank.barrier();
        close(rank, peer);
        rank.barrier();
        peer = rank.reconnect();
    }
}

fn a_client_connects_by_host_and_port(rank: &mut Rank, unused: Endpoint) {
    const LONG: Duration = Duration::from_secs(60);
    close(rank, unused);
    if rank.index == 0 {
        let server = ("127.0.0.1", rank.hear_number() as u16);
        for wrong in [&b""[..], b"sesam", b"sesame!"] {
            fails(rank.connect_to(server, wrong, LONG), ErrorKind::Access);
        }
        let peer = rank.connect_to(server, b"sesame", LONG).unwrap();
        assert_eq!(
            rank.endpoint_address(peer).unwrap().as_bytes(),
            rank.peer_address.as_bytes()
        );
        rank.barrier();
        rank.pass(peer, 1, 100_000);

        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let result = rank.connect_to(silent.local_addr().unwrap(), b"", Duration::from_millis(20));
        fails(result, ErrorKind::TimedOut);
        return;
    }
    let (sender, events) = channel();
    rank.on_endpoint_event(move |_, event| _ = sender.send(event));
    let listener = rank.listen("127.0.0.1:0", b"sesame").unwrap();
    let port = rank.listener_address(listener).unwrap().port();
    rank.tell_number(port.into());
    let mut event = None;
    rank.until(|_| {
        event = event.take().or(events.try_recv().ok());
        event.is_some()
    });
    let Some(EndpointEvent::Connected(peer)) = event else {
        panic!("{event:?}");
    };
    rank.close_listener(listener).unwrap();
    fails(rank.close_listener(listener), ErrorKind::InvalidArgument);
    rank.barrier();
    rank.pass(peer, 1, 100_000);
}

fn a_graceful_close_finishes_what_was_started(rank: &mut Rank, peer: Endpoint) {
    const SIZE: usize = 400_000;
    let messages: Vec<_> = (0..).zip(rank.sizes(peer)).collect();
    if rank.index == 1 {
        let (_, target) = rank.expose(SIZE);
        let (named, any) = (
            rank.receiving(Filter::tag(99).source(peer), 8),
            rank.receiving(Filter::tag(99), 8),
        );
        rank.barrier();
        messages
            .iter()
            .rev()
            .for_each(|&(tag, size)| rank.pass(peer, tag, size));
        fails(rank.result(named.0), ErrorKind::PeerFailed);
        fails(rank.send(peer, 0, b""), ErrorKind::PeerFailed);
        assert!(rank.is_pending(any.0));
        same(&target.read(), &pattern(7, SIZE));
        return close(rank, peer);
    }
    let (key, from) = (rank.key(peer), rank.filled(7, SIZE));
    rank.barrier();
    let mut started: Vec<_> = messages
        .iter()
        .map(|&(tag, size)| rank.sending(peer, tag, size))
        .collect();
    started.push(unsafe { rank.post_put(&key, key.address(), from.buffer()) }.unwrap());
    let unmatched = rank.receiving(Filter::ANY.source(peer), 8).0;
    let closing = rank.close(peer).unwrap();
    fails(rank.send(peer, 0, b""), ErrorKind::InvalidArgument);
    rank.succeeds(closing);
    started
        .into_iter()
        .for_each(|request| _ = rank.test(request).unwrap().unwrap());
    fails(rank.test(unmatched).unwrap(), ErrorKind::Cancelled);
}

fn a_forced_close_cancels_everything_and_frees_the_buffers(rank: &mut Rank, peer: Endpoint) {
    let size = *rank.sizes(peer).last().unwrap();
    if rank.index == 1 {
        let (handle, target) = rank.expose(size);
        rank.tell_number(handle.to_raw());
        rank.settle(peer);
        rank.pass(peer, 0, 8);
        let room = rank.block(size);
        rank.quiet_barrier();
        rank.quiet_barrier();
        // This side has not heard of the close, and must not take the new bytes for the message.
        let request = unsafe { rank.post_receive(Filter::tag(1), room.buffer()) };
        match rank.result(request.unwrap()) {
            Ok(_) => room.holds(&pattern(1, size)),
            result => _ = fails(result, ErrorKind::PeerFailed),
        }
        until_failed(rank, peer);
        rank.barrier();
        return same(&target.read(), &vec![memory::BLANK; size]);
    }
    let start = rank.key(peer).address();
    let key = memlane::RemoteKey::from_handle(peer, rank.hear_number());
    let (from, into) = (rank.filled(1, size), rank.block(size));
    let mut requests =
        vec![unsafe { rank.post_send(peer, 1, from.buffer(), SendOptions::new()) }.unwrap()];
    rank.settle(peer);
    rank.pass(peer, 0, 8);
    rank.barrier();
    requests.extend([
        rank.sending_with(peer, 2, 8, SendOptions::new().synchronous()),
        rank.receiving(Filter::ANY.source(peer), 8).0,
        unsafe { rank.post_get(&key, start, into.buffer()) }.unwrap(),
        rank.post_fetch_atomic(&key, start, Atomic::u64(AtomicOp::Add, 0))
            .unwrap(),
        rank.post_flush(peer).unwrap(),
        unsafe { rank.post_put(&key, start, from.buffer()) }.unwrap(),
    ]);
    let closing = rank.force_close(peer).unwrap();
    rank.succeeds(closing);
    for request in requests {
        fails(rank.test(request).unwrap(), ErrorKind::Cancelled);
    }
    from.write(0, &pattern(2, size));
    rank.barrier();
    rank.barrier();
    into.holds(&[]);
}

fn a_forced_close_takes_over_from_a_graceful_one(rank: &mut Rank, peer: Endpoint) {
    rank.pass(peer, 1, 8);
    if rank.index == 1 {
        return until_failed(rank, peer);
    }
    let send = rank.sending_with(peer, 2, 8, SendOptions::new().synchronous());
    let graceful = rank.close(peer).unwrap();
    fails(
        rank.wait_timeout(graceful, Duration::from_millis(10)),
        ErrorKind::TimedOut,
    );
    fails(rank.close(peer), ErrorKind::InvalidArgument);
    let address = rank.peer_address.clone();
    assert!(
        rank.connect(&address)
            .unwrap_err()
            .message()
            .contains("closing")
    );
    let forced = rank.force_close(peer).unwrap();
    rank.succeeds(forced);
    fails(rank.result(graceful), ErrorKind::Cancelled);
    fails(rank.result(send), ErrorKind::Cancelled);
}

fn either_side_can_connect_again_after_a_close(rank: &mut Rank, mut peer: Endpoint) {
    for round in 0..8 {
        let (closer, forced) = (round % 2, round / 2 % 2 == 1);
        rank.pass(peer, round as u64, 50_000);
        rank.settle(peer);
        if rank.index == closer {
            let request = if forced {
                rank.force_close(peer)
            } else {
                rank.close(peer)
            };
            rank.succeeds(request.unwrap());
        } else {
            until_failed(rank, peer);
            close(rank, peer);
        }
        // In the first half the two wait for each other; in the second they race.
        if round < 4 {
            rank.barrier();
        }
        let old = std::mem::replace(&mut peer, rank.reconnect());
        fails(rank.endpoint_status(old), ErrorKind::InvalidArgument);
    }
}

fn an_endpoint_that_the_peer_never_heard_of_does_not_shut_it_out(
    rank: &mut Rank,
    mut peer: Endpoint,
) {
    // The connection cannot come up, because rank 0 makes no call.
    for _ in 0..3 * rank.index {
        rank.establish(peer).unwrap();
        let request = rank.force_close(peer).unwrap();
        rank.succeeds(request);
        peer = rank.reconnect();
    }
    rank.quiet_barrier();
    if rank.index == 0 {
        let send = rank.sending_with(peer, 1, 8, SendOptions::new().synchronous());
        rank.succeeds(send);
    } else {
        let receive = rank.receiving(Filter::ANY, 8);
        assert_eq!(rank.receives(receive, 1, 8).source, Some(peer));
    }
}

/// Rank 1 sends, ends in its own way, and only then does rank 0 make its first call if the lane
/// let the sends complete without it.
fn last_words(rank: &mut Rank, peer: Endpoint, end: fn(&mut Rank)) {
    const COUNT: u64 = 40;
    if rank.index == 1 {
        let sends: Vec<_> = (0..COUNT).map(|tag| rank.sending(peer, tag, 200)).collect();
        let last = sends[sends.len() - 1];
        let needs_peer = !rank.wait_until(Some(Duration::from_millis(50)), |worker| {
            !worker.is_pending(last)
        });
        rank.tell(&[needs_peer.into()]);
        sends.into_iter().for_each(|send| _ = rank.succeeds(send));
        end(rank);
        unsafe { libc::_exit(0) }
    }
    let mut child = rank.child.take().unwrap();
    if rank.line.hear() == [1] {
        while !child.has_ended() {
            rank.wait_for_activity(Some(Duration::from_millis(2)));
        }
    }
    assert!(child.reap().success());
    for tag in 0..COUNT {
        let receive = rank.receiving(Filter::ANY.source(peer), 200);
        rank.receives(receive, tag, 200);
    }
    fails(
        rank.receive(Filter::ANY.source(peer), &mut []),
        ErrorKind::PeerFailed,
    );
}

fn completed_sends_arrive_after_their_sender_has_exited(rank: &mut Rank, peer: Endpoint) {
    last_words(rank, peer, |_| {});
}

fn completed_sends_arrive_after_their_worker_is_dropped(rank: &mut Rank, peer: Endpoint) {
    last_words(rank, peer, |rank| rank.worker = None);
}

fn completed_sends_to_oneself_survive_a_close(rank: &mut Rank, myself: Endpoint) {
    if rank.index == 0 {
        rank.send(myself, 1, b"kept").unwrap();
        close(rank, myself);
        let mut room = [0; 4];
        assert!(rank.wait_until(Some(Duration::from_secs(1)), |worker| {
            worker.probe(Filter::ANY).unwrap().is_some()
        }));
        rank.receive(Filter::ANY, &mut room).unwrap();
        assert_eq!(room, *b"kept");
    }
}

/// The atomic gets the request slot that the receive had.
fn a_failed_atomic_leaves_the_handle_of_an_earlier_receive_alone(rank: &mut Rank, peer: Endpoint) {
    rank.settle(peer);
    if rank.index == 1 {
        rank.expose(8);
        rank.quiet_barrier();
        return rank.quiet_barrier();
    }
    let (key, block) = (rank.key(peer), rank.block(8));
    let handle = unsafe { rank.register(block.start, 8) }.unwrap();
    let buffer = block.buffer().with_handle(handle);
    let receive = unsafe { rank.post_receive(Filter::ANY, buffer) }.unwrap();
    assert!(rank.cancel(receive).unwrap());
    fails(rank.result(receive), ErrorKind::Cancelled);
    rank.quiet_barrier();
    let one = Atomic::u64(AtomicOp::Add, 1);
    let atomic = rank.post_fetch_atomic(&key, key.address(), one).unwrap();
    let close = rank.force_close(peer).unwrap();
    rank.succeeds(close);
    fails(rank.result(atomic), ErrorKind::Cancelled);
    let end = rank.deregister(handle).unwrap();
    rank.succeeds(end);
    rank.quiet_barrier();
}
