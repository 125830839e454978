//! Connections without a link, and links that come and go under them.

use std::time::{Duration, Instant};

use memlane_mlx5_model::{Nic, allow_pairs, count, delay_resolution, lose};
use memlane_plugin_api::abi::*;

use crate::any_nic::{get, node, send};
use crate::endings::{QUIET, Sent};
use crate::harness::{Node, join, pattern, run, table, until};

/// With one link at most, none is spare for a first contact.
fn capped(features: &str, cap: &str) -> Node {
    node(features, &[QUIET[0], ("connections", cap)])
}

fn start_get(
    node: &Node,
    on: Connection,
    local: (&mut [u8], u64),
    remote: (&[u8], &[u8]),
) -> Status {
    let params = TransferParams {
        local: local.0.as_mut_ptr(),
        local_registration: local.1,
        length: local.0.len() as u64,
        remote: remote.0.as_ptr() as u64,
        key: remote.1.as_ptr(),
        key_length: remote.1.len() as u64,
        token: Token(1),
        ..TransferParams::EMPTY
    };
    unsafe { table().get.unwrap()(node.handle(), on, &params) }
}

/// Every pair dials each other, and each connection carries messages both ways and gets. A message
/// starts with its stream and its number.
#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn order_holds_while_gets_take_the_links_from_each_other_and_datagrams_are_lost() {
    const NODES: usize = 5;
    const MESSAGES: usize = 120;
    Nic::new().isolate(|| {
        for features in ["", "direct"] {
            let mut nodes = [(); NODES].map(|()| capped(features, "2"));
            let mut ends = Vec::new();
            for (a, b) in (0..NODES).flat_map(|a| (0..NODES).map(move |b| (a, b))) {
                if let Ok([from, to]) = nodes.get_disjoint_mut([a, b]) {
                    let (out, back) = join(from, to);
                    ends.extend([(a, out, b), (b, back, a)]);
                }
            }
            lose(10);
            let (source, mut target) = (pattern(1, 5000), vec![0; 5000]);
            let keys = nodes.each_ref().map(|node| node.register(&source).1);
            let ids = nodes.each_ref().map(|node| node.register(&target).0);
            let message = |end: usize, number: usize| {
                let length = [0, 200, 2028, 2029, 8190][(end + number) % 5];
                [&[end as u8, number as u8], &pattern(number, length)[..]].concat()
            };
            let (mut sent, mut heard) = (vec![0; ends.len()], vec![0; ends.len()]);
            let (mut gets, mut completed) = (vec![0; ends.len()], 0);
            until(|| {
                for (end, &(own, on, peer)) in ends.iter().enumerate() {
                    let node = &nodes[own];
                    if gets[end] < (sent[end] + end) / 40 {
                        match start_get(node, on, (&mut target, ids[own]), (&source, &keys[peer])) {
                            Status::BUSY => {}
                            status => {
                                assert_eq!(status, Status::PENDING, "{}", node.error());
                                gets[end] += 1;
                            }
                        }
                    }
                    // Messages go on while a get waits, for a while.
                    if sent[end] < MESSAGES && (sent[end] + end) / 40 < gets[end] + 2 {
                        let status = node.send(on, &message(end, sent[end]), 2);
                        sent[end] += usize::from(status == Status::PENDING);
                    }
                }
                for node in &mut nodes {
                    node.progress();
                    assert_eq!(node.seen.failed, [""; 0]);
                    for bytes in node.seen.messages.drain(..) {
                        let end = usize::from(bytes[0]);
                        assert!(bytes == message(end, heard[end]));
                        heard[end] += 1;
                    }
                    for (_, status) in node.seen.completed.drain(..) {
                        assert_eq!(status, Status::OK);
                        completed += 1;
                    }
                }
                assert!(count("queue pairs") <= NODES as i64 * (2 + 2 + 1));
                gets.iter().all(|&gets| gets >= 3)
                    && heard.iter().all(|&heard| heard == MESSAGES)
                    && completed == ends.len() * MESSAGES + gets.iter().sum::<usize>()
            });
            let total = |name| nodes.iter().map(|node| node.count(name)).sum::<u64>();
            assert!(total("connections_given_up") > 5 && total("retransmissions") > 0);
            lose(0);
            std::thread::scope(|scope| nodes.map(|node| _ = scope.spawn(|| drop(node))));
        }
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn workers_that_dial_each_other_share_one_link_and_either_connection_outlives_the_other() {
    Nic::new().isolate(|| {
        for is_at_once in [true, false] {
            let [mut a, mut b] = [(); 2].map(|()| node("", QUIET));
            let (before, first) = (count("queue pairs"), a.connect(&b.address()));
            run(&mut a, &mut b, |_, b| {
                is_at_once || !b.seen.accepted.is_empty()
            });
            let second = b.connect(&a.address());
            run(&mut a, &mut b, |a, b| {
                a.seen.accepted.len() + b.seen.accepted.len() == 2
            });
            let second = (a.seen.accepted[0], second);
            let datagrams = a.count("datagrams");
            for (number, on) in [first, second.0].repeat(10).into_iter().enumerate() {
                send(&mut a, &mut b, on, &[number as u8]);
            }
            run(&mut a, &mut b, |_, b| b.seen.messages.len() == 20);
            assert!(a.count("datagrams") < datagrams + 10);
            assert_eq!(count("queue pairs"), before + 2);

            a.disconnect(first);
            run(&mut a, &mut b, |_, b| b.seen.failed.len() == 1);
            send(&mut b, &mut a, second.1, b"still here");
            run(&mut a, &mut b, |a, _| a.seen.messages == [b"still here"]);
            assert_eq!((a.seen.failed.len(), b.seen.failed.len()), (0, 1));
        }
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn closing_one_connection_of_a_link_fails_its_gets_and_none_of_the_others() {
    Nic::new().isolate(|| {
        let cases = ["", "direct"].map(|wire| [(wire, 100), (wire, 50_000)]);
        for ((wire, length), closed) in cases.concat().into_iter().flat_map(|it| [(it, 0), (it, 1)])
        {
            let [mut a, mut b] = [(); 2].map(|()| node(wire, QUIET));
            let (first, second) = (join(&mut a, &mut b), join(&mut b, &mut a));
            let (at_a, at_b) = ([first.0, second.1], [first.1, second.0]);
            let (source, mut target) = (pattern(1, length), vec![0; length]);
            let ((id, _), (_, key)) = (b.register(&target), a.register(&source));
            for on in at_b {
                assert_eq!(get(&mut b, on, &mut target, &source, &key), Status::OK);
            }
            assert_eq!(b.count("connections"), 1);

            // The reader has heard nothing of it when it starts both.
            a.disconnect(at_a[closed]);
            let (mut void, open) = (vec![0; length], at_b[1 - closed]);
            let void_id = b.register(&void).0;
            target.fill(0);
            for (on, local) in [
                (at_b[closed], (&mut *void, void_id)),
                (open, (&mut *target, id)),
            ] {
                assert_eq!(start_get(&b, on, local, (&source, &key)), Status::PENDING);
            }
            b.sleep_until(|seen| seen.completed.len() == 2);
            assert_eq!(
                b.seen.completed,
                [(1, Status::PEER_FAILED), (1, Status::OK)]
            );
            assert!(target == source);

            run(&mut a, &mut b, |_, b| !b.seen.failed.is_empty());
            send(&mut b, &mut a, open, b"still here");
            run(&mut a, &mut b, |a, _| a.seen.messages == [b"still here"]);
            assert_eq!((a.seen.failed.len(), b.seen.failed.len()), (0, 1));
        }
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_stale_key_on_a_shared_link_is_named_as_the_cause() {
    Nic::new().isolate(|| {
        let [mut a, mut b] = [(); 2].map(|()| node("", QUIET));
        let ((out, _), _) = (join(&mut a, &mut b), join(&mut b, &mut a));
        let (source, mut target) = (pattern(1, 100), vec![0; 100]);
        let (stale, key) = b.register(&source);
        b.deregister(stale);
        assert_eq!(get(&mut a, out, &mut target, &source, &key), Status::ACCESS);
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_peer_without_a_link_may_be_busy_beyond_the_peer_timeout_but_not_silent() {
    Nic::new().isolate(|| {
        let settings = [("connections", "1"), ("peer_timeout", "500000000")];
        let [mut a, mut b] = [(); 2].map(|()| node("", &settings));
        let ((out, _), start) = (join(&mut a, &mut b), Instant::now());
        assert_eq!(a.send(out, b"unread", 1), Status::PENDING);
        until(|| a.progress() >= 0 && start.elapsed() > Duration::from_millis(1500));
        assert_eq!((a.seen.failed.len(), a.count("connections")), (0, 0));
        lose(100);
        let start = Instant::now();
        a.sleep_until(|seen| !seen.failed.is_empty());
        assert!(start.elapsed() < Duration::from_secs(10));
        assert!(a.seen.failed[0].contains("MEMLANE_PEER_TIMEOUT"));
        assert_eq!(a.seen.completed, [(1, Status::PEER_FAILED)]);
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_first_contact_that_gets_no_answer_outlasts_the_peer_timeout() {
    Nic::new().isolate(|| {
        let settings = [("connections", "1"), ("peer_timeout", "200000000")];
        let [mut a, mut b] = [(); 2].map(|()| node("", &settings));
        lose(100);
        let (out, start) = (a.connect(&b.address()), Instant::now());
        until(|| a.progress() >= 0 && start.elapsed() > Duration::from_secs(1));
        assert_eq!(a.seen.failed, [""; 0]);
        lose(0);
        send(&mut a, &mut b, out, b"at last");
        run(&mut a, &mut b, |_, b| b.seen.messages == [b"at last"]);
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_burst_to_many_busy_peers_is_paced_and_keeps_nothing_from_another() {
    const PEERS: usize = 300;
    Nic::new().isolate(|| {
        let settings = [QUIET[0], ("connections", "1"), ("receive_buffers", "32")];
        let [mut centre, mut busy, mut other] = [(); 3].map(|()| node("", &settings));
        let (address, start) = (busy.address(), Instant::now());
        (0..PEERS).for_each(|_| _ = centre.connect(&address));
        centre.progress();
        // Half as many as it has buffers, in each 10 ms.
        let most = 16 * (1 + start.elapsed().as_millis() as u64 / 10);
        assert!((16..=most).contains(&centre.count("datagrams")));
        let (out, _) = join(&mut centre, &mut other);
        send(&mut centre, &mut other, out, b"through");
        run(&mut centre, &mut other, |_, it| {
            it.seen.messages == [b"through"]
        });
        run(&mut centre, &mut busy, |_, it| {
            it.seen.accepted.len() == PEERS
        });
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn traffic_earns_a_link_and_a_port_that_has_just_answered_gets_messages_at_once() {
    Nic::new().isolate(|| {
        let [mut a, mut b, mut c] = [(); 3].map(|()| capped("", "1"));
        let (out, _) = join(&mut a, &mut b);
        let at_once = a.connect(&c.address());
        assert_eq!(a.send(at_once, b"first", 0), Status::PENDING);
        c.sleep_until(|seen| seen.messages == [b"first"]);
        assert_eq!(a.count("connections"), 0);
        until(|| {
            send(&mut a, &mut b, out, &[7; 8000]);
            a.count("work_requests") > 10
        });
        assert_eq!(
            [&a, &b, &c].map(|node| node.count("connections")),
            [1, 1, 0]
        );
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn no_end_of_a_connection_without_a_link_loses_a_completed_send() {
    Nic::new().isolate(|| {
        for ending in ["sender", "receiver", "both"].repeat(3) {
            let [mut a, mut b] = [(); 2].map(|()| capped("", "1"));
            let ((out, back), mut sent) = (join(&mut a, &mut b), Sent::default());
            lose(20);
            sent.more(&a, out, 10);
            run(&mut a, &mut b, |a, _| a.seen.completed.len() == 10);
            sent.more(&a, out, 15);
            if ending != "sender" {
                unsafe { table().shutdown.unwrap()(b.handle(), back) };
            }
            if ending != "receiver" {
                a.disconnect(out);
            }
            run(&mut a, &mut b, |a, b| {
                a.seen.completed.len() == sent.pending && !b.seen.failed.is_empty()
            });
            lose(0);
            sent.complete(&mut a);
            sent.check(&mut b, ending);
            assert_eq!(a.count("connections"), 0);
            run(&mut a, &mut b, |a, _| {
                ending != "receiver" || !a.seen.failed.is_empty()
            });
        }
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_busy_peer_is_waited_for_beyond_the_time_out_and_a_silent_network_is_not() {
    Nic::new().isolate(|| {
        let settings = [("connections", "1"), ("connect_timeout", "800000000")];
        let [mut a, mut b] = [(); 2].map(|()| node("", &settings));
        let (out, start) = (a.connect(&b.address()), Instant::now());
        until(|| a.progress() >= 0 && start.elapsed() > Duration::from_millis(1600));
        send(&mut a, &mut b, out, b"patience");
        run(&mut a, &mut b, |_, b| b.seen.messages == [b"patience"]);
        lose(100);
        a.sleep_until(|seen| !seen.failed.is_empty());
        assert!(a.seen.failed[0].contains("MEMLANE_VERBS_CONNECT_TIMEOUT"));
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn links_whose_peers_are_busy_do_not_keep_a_get_from_another() {
    Nic::new().isolate(|| {
        let mut centre = capped("", "1");
        let (source, mut target) = (pattern(1, 100), vec![0; 100]);
        let id = centre.register(&target).0;
        let _busy = [(); 2].map(|()| {
            let mut peer = capped("", "1");
            let ((out, _), (_, key)) = (join(&mut centre, &mut peer), peer.register(&source));
            until(|| {
                centre.progress() + peer.progress() >= 0
                    && start_get(&centre, out, (&mut target, id), (&source, &key)) != Status::BUSY
            });
            centre.sleep_until(|seen| !seen.completed.is_empty());
            assert_eq!(centre.seen.completed.remove(0).1, Status::OK);
            peer
        });
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_nic_without_queue_pairs_carries_messages_and_refuses_gets() {
    Nic::new().isolate(|| {
        for pairs in [0, 1] {
            allow_pairs(u32::MAX);
            let [mut a, mut b] = [(); 2].map(|()| node("", QUIET));
            allow_pairs(pairs);
            let (out, _) = join(&mut a, &mut b);
            send(&mut a, &mut b, out, b"without");
            run(&mut a, &mut b, |_, b| b.seen.messages == [b"without"]);
            let (source, mut target) = (pattern(1, 100), vec![0; 100]);
            let ((id, _), (_, key)) = (a.register(&target), b.register(&source));
            until(|| {
                a.progress() + b.progress() >= 0
                    && start_get(&a, out, (&mut target, id), (&source, &key)) == Status::LIMIT
            });
            assert!(a.error().contains("queue pair"), "{}", a.error());
        }
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_resolution_that_times_out_is_tried_again() {
    Nic::new().isolate(|| {
        let [mut a, mut b] = [(); 2].map(|()| node("", QUIET));
        delay_resolution(3);
        let out = a.connect(&b.address());
        until(|| b.progress() >= 0 && b.count("connections") == 1);
        delay_resolution(3);
        let (source, mut target) = (pattern(1, 100), vec![0; 100]);
        let (_, key) = b.register(&source);
        assert_eq!(get(&mut a, out, &mut target, &source, &key), Status::OK);
        assert_eq!(a.count("connections"), 1);
    });
}
