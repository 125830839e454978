//! What becomes of mirrored receives when peers, memory handles and the NIC itself come to an end.

use memlane::{Buffer, ErrorKind, Filter};

use super::{Cluster, EAGER, LONG, Posted, on_the_model};
use crate::harness::fails;
use crate::harness::memory::BLANK;

on_the_model! {
    a_dead_peer_fails_its_receives_and_leaves_the_others,
    a_peer_that_dies_during_the_nics_read_fails_the_receive,
    a_peer_that_dies_between_fragments_loses_no_whole_message,
    a_graceful_close_waits_for_the_nics_read,
    a_forced_close_costs_no_receive_from_any_source,
    a_rendezvous_that_was_read_before_a_close_succeeds,
    a_forced_close_ends_sends_that_the_nic_holds,
    a_waiting_receive_does_not_keep_its_handle_registered,
    a_sender_whose_first_port_is_dead_uses_the_nic_from_its_second,
    a_sender_that_forges_its_number_is_cut_off,
    a_nic_that_does_not_answer_a_cancel_fails_its_lane,
}

/// Many reads long, so that the NIC is still at it after a few steps.
const HUGE: usize = 2 << 20;

fn a_dead_peer_fails_its_receives_and_leaves_the_others() {
    let mut cluster = Cluster::new(2, &[]);
    let theirs = [10, LONG].map(|room| cluster.expect(2, 1, room));
    let (any, other) = (
        cluster.post(Filter::tag(1), LONG),
        cluster.expect(1, 2, LONG),
    );
    cluster.workers.pop();
    for posted in theirs {
        fails(cluster.result(0, posted.request), ErrorKind::PeerFailed);
        posted.holds(&[]);
    }
    cluster.idle();
    cluster.fill(&any, 1, 1, LONG);
    cluster.fill(&other, 1, 2, LONG);
    // All four left the list, and the two that remain went back.
    cluster.has_counted(&[
        ("additions", 6),
        ("removals", 4),
        ("expected_rendezvous", 2),
    ]);
    cluster.is_clean();
}

/// Returns a receive that the NIC has begun to fill.
fn half_read(cluster: &mut Cluster, filter: Filter) -> (Posted, memlane::Request) {
    let posted = cluster.post(filter, HUGE);
    cluster.idle();
    let send = cluster.send(1, 1, HUGE);
    while unsafe { posted.room.cast::<[u8; 8]>().read_volatile() } == [BLANK; 8] {
        cluster.step();
    }
    while cluster.workers[0].progress() > 0 {}
    assert!(!cluster.workers[0].cancel(posted.request).unwrap());
    assert!(cluster.workers[0].is_pending(posted.request));
    (posted, send)
}

fn a_peer_that_dies_during_the_nics_read_fails_the_receive() {
    let mut cluster = Cluster::new(1, &[]);
    let (posted, _) = half_read(&mut cluster, Filter::tag(1));
    cluster.workers.pop();
    fails(cluster.result(0, posted.request), ErrorKind::PeerFailed);
    cluster.is_clean();
}

fn a_peer_that_dies_between_fragments_loses_no_whole_message() {
    for (is_posted, fault, least) in [
        (false, "none", "1GiB"),
        (false, "dies_midway", "1GiB"),
        (true, "dies_midway", "1GiB"),
        (true, "dies_midway", "0"),
    ] {
        let mut cluster = Cluster::new(
            1,
            &[("tag_offload_min_size", least), ("tagmodel.fault", fault)],
        );
        let posted = is_posted.then(|| cluster.post(Filter::tag(2), EAGER));
        cluster.idle();
        for (tag, length) in [(1, 10), (2, EAGER)] {
            let send = cluster.send(1, tag, length);
            while cluster.workers[1].is_pending(send) {
                cluster.workers[1].progress();
            }
        }
        cluster.workers.pop();
        while cluster.workers[0]
            .endpoint_status(cluster.sources[1])
            .is_ok()
        {
            cluster.step();
        }
        for (tag, length) in [(1, 10)]
            .into_iter()
            .chain((fault == "none").then_some((2, EAGER)))
        {
            let whole = cluster.expect(1, tag, length);
            cluster.receives(&whole, 1, tag, length);
        }
        assert_eq!(cluster.workers[0].probe(Filter::ANY).unwrap(), None);
        // Half a message costs a receive only if the NIC has matched it.
        match posted {
            Some(posted) if least == "0" => {
                _ = fails(cluster.result(0, posted.request), ErrorKind::PeerFailed)
            }
            Some(posted) => cluster.fill(&posted, 0, 2, EAGER),
            None => {}
        }
        cluster.is_clean();
    }
}

fn a_graceful_close_waits_for_the_nics_read() {
    for is_named in [false, true] {
        let mut cluster = Cluster::new(1, &[]);
        let (source, idle) = (cluster.sources[1], cluster.expect(1, 2, LONG));
        let (posted, send) = half_read(
            &mut cluster,
            if is_named {
                Filter::tag(1).source(source)
            } else {
                Filter::tag(1)
            },
        );
        let close = cluster.workers[0].close(source).unwrap();
        fails(cluster.result(0, idle.request), ErrorKind::Cancelled);
        cluster.result(0, close).unwrap();
        assert!(!cluster.workers[0].is_pending(posted.request));
        cluster.receives(&posted, 1, 1, HUGE);
        cluster.result(1, send).unwrap();
        cluster.is_clean();
    }
}

/// The seeds leave the peer's messages at every stage between its socket and their report.
fn a_forced_close_costs_no_receive_from_any_source() {
    for seed in 0..60 {
        let mut cluster = Cluster::new(2, &[("tagmodel.seed", &seed.to_string())]);
        let posted = [10, EAGER, 10, EAGER].map(|room| cluster.post(Filter::tag(1), room));
        cluster.idle();
        for tag in [1, 9, 1, 9, 1, 9, 9, 9] {
            cluster.send(2, tag, 10);
        }
        cluster.workers[0].progress();
        let close = cluster.workers[0].force_close(cluster.sources[2]).unwrap();
        cluster.result(0, close).unwrap();
        cluster.idle();
        for posted in &posted {
            match cluster.workers[0].is_pending(posted.request) {
                true => cluster.fill(posted, 1, 1, 10),
                false => _ = cluster.receives(posted, 2, 1, 10),
            }
        }
        // Messages that the NIC took for the closed connection do not keep the next dormant.
        let (next, before) = (cluster.expect(1, 2, LONG), cluster.counts());
        cluster.fill(&next, 1, 2, LONG);
        assert_eq!(
            (
                before.get("expected_rendezvous"),
                cluster.counts().get("expected_rendezvous")
            ),
            (None, Some(&1))
        );
    }
}

fn a_rendezvous_that_was_read_before_a_close_succeeds() {
    let is_late_success = |seed: u32| {
        let mut cluster = Cluster::new(1, &[("tagmodel.seed", &seed.to_string())]);
        let (posted, send) = (cluster.expect(1, 1, 5000), cluster.send(1, 1, 5000));
        while cluster.workers[0].is_pending(posted.request) {
            cluster.workers[1].progress();
            cluster.workers[0].progress();
        }
        // With some seeds, this takes the NIC's notice in and does not report it yet.
        cluster.workers[1].progress();
        let was_pending = cluster.workers[1].is_pending(send);
        cluster.workers[1]
            .force_close(cluster.to_receiver[1])
            .unwrap();
        cluster.result(1, send).is_ok() && was_pending
    };
    assert!((0..300).any(is_late_success));
}

fn a_forced_close_ends_sends_that_the_nic_holds() {
    let mut cluster = Cluster::new(1, &[]);
    let (posted, read) = half_read(&mut cluster, Filter::tag(1));
    let unmatched = cluster.send(1, 2, LONG);
    let close = cluster.workers[1]
        .force_close(cluster.to_receiver[1])
        .unwrap();
    for send in [read, unmatched] {
        fails(cluster.result(1, send), ErrorKind::Cancelled);
    }
    cluster.result(1, close).unwrap();
    fails(cluster.result(0, posted.request), ErrorKind::PeerFailed);
    cluster.is_clean();
}

fn a_waiting_receive_does_not_keep_its_handle_registered() {
    let mut cluster = Cluster::new(1, &[]);
    let room: *mut [u8] = vec![BLANK; LONG].leak();
    let handle = unsafe { cluster.workers[0].register(room.cast(), LONG) }.unwrap();
    let buffer = Buffer::new(room.cast(), LONG).with_handle(handle);
    let request = unsafe { cluster.workers[0].post_receive(Filter::tag(1), buffer) }.unwrap();
    let next = cluster.expect(1, 1, LONG);
    cluster.has_counted(&[("additions", 2)]);
    let deregistration = cluster.workers[0].deregister(handle).unwrap();
    cluster.result(0, deregistration).unwrap();
    cluster.fill(&Posted { request, room }, 1, 1, LONG);
    cluster.fill(&next, 1, 1, 10);
    cluster.is_clean();
}

fn a_sender_whose_first_port_is_dead_uses_the_nic_from_its_second() {
    let mut cluster = Cluster::new(0, &[]);
    let sender = cluster.add(&[("tagmodel.fault", "dead_port")]);
    cluster.switch(sender);
    let posted = cluster.expect(sender, 1, LONG);
    cluster.fill(&posted, sender, 1, LONG);
    cluster.has_counted(&[("additions", 1), ("expected_rendezvous", 1)]);
}

fn a_sender_that_forges_its_number_is_cut_off() {
    for is_expected in [false, true] {
        let mut cluster = Cluster::new(1, &[]);
        let forger = cluster.add(&[("tagmodel.fault", "forges_number")]);
        cluster.switch(forger);
        let posted = is_expected.then(|| cluster.expect(1, 1, LONG));
        cluster.send(forger, 1, 10);
        while cluster.workers[0]
            .endpoint_status(cluster.sources[forger])
            .is_ok()
        {
            cluster.step();
        }
        let error = fails(
            cluster.workers[0].endpoint_status(cluster.sources[forger]),
            ErrorKind::PeerFailed,
        );
        assert!(
            error.message().contains("a number that it was not given"),
            "{error}"
        );
        if let Some(posted) = posted {
            fails(cluster.result(0, posted.request), ErrorKind::PeerFailed);
        }
        assert_eq!(cluster.workers[0].probe(Filter::ANY).unwrap(), None);
        let honest = cluster.expect(1, 1, LONG);
        cluster.fill(&honest, 1, 1, 20);
    }
}

fn a_nic_that_does_not_answer_a_cancel_fails_its_lane() {
    let mut cluster = Cluster::new(
        1,
        &[
            ("tagmodel.fault", "silent_cancel"),
            ("peer_timeout", "200ms"),
        ],
    );
    let (cancelled, named) = (cluster.expect(1, 1, LONG), cluster.expect(1, 2, LONG));
    let any = cluster.post(Filter::tag(3), LONG);
    assert!(cluster.workers[0].cancel(cancelled.request).unwrap());
    fails(cluster.result(0, cancelled.request), ErrorKind::Cancelled);
    let error = fails(cluster.result(0, named.request), ErrorKind::Device);
    assert!(
        error.message().contains("does not answer the cancel"),
        "{error}"
    );
    // The worker goes on without the lane.
    cluster.fill(&any, 0, 3, LONG);
    cluster.is_clean();
}
