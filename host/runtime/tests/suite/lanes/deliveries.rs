//! A completed send arrives, once and in order, whoever closes and whatever is at its limit.

use std::time::Duration;

use memlane::{Context, Endpoint, EndpointEvent, ErrorKind, Filter, SendOptions};
use rustix::process::Resource;

use crate::faults::limits::{first_free_descriptor, limit};
use crate::harness::*;

const QUIET: cases::Case = HOST.with(&[("MEMLANE_LOG", "off")]);

on_lanes! { [shm tcp minimal offload verbs chosen]
    messages_keep_their_order_across_reconnects_to_a_busy_receiver: HOST,
    a_receivers_close_loses_no_completed_send: HOST,
    a_full_worker_delivers_what_it_let_complete: QUIET,
}

on_lanes! { [shm]
    reconnects_do_not_use_up_the_window_of_a_receiver_that_holds_nothing: HOST,
    a_worker_can_connect_to_a_peer_that_it_has_turned_away: QUIET,
    a_long_backlog_of_connections_needs_few_descriptors_on_either_side: QUIET,
    a_receiver_without_descriptors_delivers_what_it_let_complete: QUIET,
}

/// Connects, sends `each` numbered messages and closes, so many times.
fn send_and_close(rank: &mut Rank, rounds: u64, each: u64) {
    for round in 0..rounds {
        let peer = rank.reconnect();
        for number in round * each..(round + 1) * each {
            rank.send(peer, number, &pattern(number, 100)).unwrap();
        }
        let closing = match round % 2 {
            0 => rank.close(peer),
            _ => rank.force_close(peer),
        };
        rank.succeeds(closing.unwrap());
    }
}

fn receive_in_order(rank: &mut Rank, count: u64) {
    for number in 0..count {
        let receive = rank.receiving(Filter::ANY, 100);
        rank.receives(receive, number, 100);
    }
}

fn messages_keep_their_order_across_reconnects_to_a_busy_receiver(rank: &mut Rank, _: Endpoint) {
    const ROUNDS: u64 = 8;
    const EACH: u64 = 150;
    if rank.index == 0 {
        send_and_close(rank, ROUNDS, EACH);
    } else {
        let receives = Vec::from_iter((0..ROUNDS * EACH).map(|_| rank.receiving(Filter::ANY, 100)));
        while rank.is_pending(receives.last().unwrap().0) {
            std::thread::sleep(Duration::from_millis(10));
            rank.progress();
        }
        (0..)
            .zip(receives)
            .for_each(|(number, receive)| _ = rank.receives(receive, number, 100));
    }
    rank.barrier();
}

fn a_long_backlog_of_connections_needs_few_descriptors_on_either_side(
    rank: &mut Rank,
    _: Endpoint,
) {
    const ROUNDS: u64 = 400;
    // Without privileges, the descriptors on their way count against the sender's limit.
    let room = if rank.index == 0 && !rustix::process::geteuid().is_root() {
        1000
    } else {
        50
    };
    limit(Resource::Nofile, Some(first_free_descriptor() + room));
    if rank.index == 0 {
        send_and_close(rank, ROUNDS, 2);
        return rank.quiet_barrier();
    }
    rank.quiet_barrier();
    receive_in_order(rank, 2 * ROUNDS);
}

/// Starts some sends, and tells the other rank, which makes no call meanwhile, how many completed.
fn send_to_the_busy(rank: &mut Rank, peer: Endpoint) {
    let sends = Vec::from_iter((0..40).map(|number| rank.sending(peer, number, 100)));
    rank.wait_until(Some(Duration::from_millis(100)), |worker| {
        !worker.is_pending(sends[39])
    });
    rank.quiet_barrier();
    let completed = sends.into_iter().filter(|&send| rank.result(send).is_ok());
    let completed = completed.count() as u64;
    rank.until(|worker| worker.endpoint_status(peer).is_err());
    rank.tell_number(completed);
}

fn a_receivers_close_loses_no_completed_send(rank: &mut Rank, mut peer: Endpoint) {
    for force in [false, true] {
        rank.settle(peer);
        if rank.lane == Lane::Offload {
            rank.switch_to_nics();
        }
        if rank.index == 0 {
            rank.quiet_barrier();
            send_to_the_busy(rank, peer);
        } else {
            rank.quiet_barrier();
            rank.quiet_barrier();
        }
        let closing = if force {
            rank.force_close(peer)
        } else {
            rank.close(peer)
        };
        rank.succeeds(closing.unwrap());
        if rank.index == 1 {
            let completed = rank.hear_number();
            // On some of libfabric's providers, a send completes only with its receiver's progress.
            assert!(completed > 0 || rank.lane == Lane::Chosen);
            receive_in_order(rank, completed);
            rank.until(|worker| !format!("{worker:?}").contains("endpoints"));
            while let Some((failed_send, _)) = rank.claim(Filter::ANY).unwrap() {
                rank.release_message(failed_send).unwrap();
            }
        }
        rank.barrier();
        peer = rank.reconnect();
    }
}

fn a_full_worker_delivers_what_it_let_complete(rank: &mut Rank, peer: Endpoint) {
    rank.pass(peer, 1, 8);
    if rank.index == 0 {
        let address = memlane::Address::from_bytes(&rank.hear()).unwrap();
        let full = rank.connect(&address).unwrap();
        send_to_the_busy(rank, full);
        fails(rank.send(full, 0, b""), ErrorKind::PeerFailed);
        return rank.barrier();
    }
    let context = Context::with_config(cases::config().set("endpoint_limit", "0")).unwrap();
    let mut full = context.worker().unwrap();
    full.on_endpoint_event(|_, event| assert!(!matches!(event, EndpointEvent::Connected(_))));
    rank.tell(full.address().as_bytes());
    rank.quiet_barrier();
    while !rank.line.has_news() {
        full.wait_for_activity(Some(Duration::from_millis(1)));
    }
    for number in 0..rank.hear_number() {
        assert_eq!(
            full.receive(Filter::ANY, &mut [0; 100]).unwrap().tag,
            number
        );
    }
    rank.barrier();
}

fn a_receiver_without_descriptors_delivers_what_it_let_complete(rank: &mut Rank, _: Endpoint) {
    const SENDERS: u64 = 5;
    if rank.index == 1 {
        let usual = rustix::process::getrlimit(Resource::Nofile).current;
        limit(Resource::Nofile, Some(first_free_descriptor()));
        rank.quiet_barrier();
        receive_in_order(rank, SENDERS);
        limit(Resource::Nofile, usual);
        return rank.barrier();
    }
    let senders = Vec::from_iter((0..SENDERS).map(|number| {
        let mut worker = rank.context().worker().unwrap();
        let peer = worker.connect(&rank.peer_address).unwrap();
        let send = worker.start_send(peer, number, pattern(number, 100), SendOptions::new());
        worker.finish(send).0.unwrap();
        (worker, peer)
    }));
    rank.quiet_barrier();
    for (mut worker, peer) in senders {
        assert!(worker.wait_until(None, |worker| worker.endpoint_status(peer).is_err()));
    }
    rank.barrier();
}

fn reconnects_do_not_use_up_the_window_of_a_receiver_that_holds_nothing(
    rank: &mut Rank,
    _: Endpoint,
) {
    for _ in 0..600 {
        if rank.index == 0 {
            let peer = rank.reconnect();
            rank.send(peer, 0, &[0; 2048]).unwrap();
            let closing = rank.close(peer).unwrap();
            rank.succeeds(closing);
        }
        rank.quiet_barrier();
        if rank.index == 1 {
            rank.receive(Filter::ANY, &mut [0; 2048]).unwrap();
        }
        rank.quiet_barrier();
    }
}

fn a_worker_can_connect_to_a_peer_that_it_has_turned_away(rank: &mut Rank, peer: Endpoint) {
    rank.pass(peer, 1, 8);
    let context = Context::with_config(cases::config().set("endpoint_limit", "1")).unwrap();
    let (mut full, mut caller) = (context.worker().unwrap(), rank.context().worker().unwrap());
    let only = full.connect(&rank.peer_address).unwrap();
    for _ in 0..3 {
        let refused = caller.connect(full.address()).unwrap();
        caller.send(refused, 0, b"").unwrap();
        while caller.endpoint_status(refused).is_ok() {
            _ = (full.progress(), caller.progress());
        }
        caller.force_close(refused).unwrap();
    }
    full.force_close(only).unwrap();
    let endpoint = full.connect(caller.address()).unwrap();
    full.send(endpoint, 1, b"").unwrap();
    let source = caller.receive(Filter::ANY, &mut []).unwrap().source;
    caller.endpoint_status(source.unwrap()).unwrap();
}
