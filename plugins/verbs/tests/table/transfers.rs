//! Messages, one-sided operations and their keys.

use memlane_plugin_api::abi::*;

use crate::harness::{Node, join, pattern, run, table, until};
use crate::{connected, far_node, guest};

#[test]
#[ignore = "rig: rdma-vm"]
fn messages_of_all_sizes_arrive_whole_and_in_order() {
    let count = 400;
    let (mut a, mut b, out, back) = connected();
    let sizes = [1, 8, 220, 221, 4096, 8192, 3, 4097];
    let sent: Vec<_> = (0..count)
        .map(|index| pattern(index, sizes[index % 8]))
        .collect();
    for bytes in &sent {
        until(|| a.send(out, bytes, 0) != Status::BUSY || a.progress() + b.progress() < 0);
        until(|| b.send(back, bytes, 0) != Status::BUSY || a.progress() + b.progress() < 0);
    }
    run(&mut a, &mut b, |a, b| {
        a.seen.messages.len() + b.seen.messages.len() == 2 * count
    });
    assert!(a.seen.messages == sent && b.seen.messages == sent);
}

#[test]
#[ignore = "rig: rdma-vm"]
fn simultaneous_connects_give_two_working_connections() {
    let (mut a, mut b) = (Node::new(), far_node());
    let (from_a, from_b) = (a.connect(&b.address()), b.connect(&a.address()));
    run(&mut a, &mut b, |a, b| {
        a.seen.accepted.len() + b.seen.accepted.len() == 2
    });
    for (node, own) in [(&a, from_a), (&b, from_b)] {
        assert_eq!(node.send(own, b"out", 0), Status::PENDING);
        assert_eq!(
            node.send(node.seen.accepted[0], b"back", 0),
            Status::PENDING
        );
    }
    a.sleep_until(|seen| seen.messages.len() == 2);
    b.sleep_until(|seen| seen.messages.len() == 2);
}

#[test]
#[ignore = "rig: rdma-vm"]
fn puts_and_gets_need_nothing_from_the_target() {
    let (mut a, b, out, _) = connected();
    for length in [1, 220, 300_000] {
        let (mut local, remote) = (pattern(length, length), vec![0; length + 2]);
        let ((id, _), (_, key)) = (a.register(&local), b.register(&remote));
        assert_eq!(
            a.transfer(true, out, (&mut local, id), &remote[1], &key),
            Status::PENDING
        );
        assert_eq!(a.completion(), Status::OK);
        assert!(remote == [&[0], &local[..], &[0]].concat());
        local.fill(0);
        a.transfer(false, out, (&mut local, id), &remote[1], &key);
        assert_eq!(a.completion(), Status::OK);
        assert!(local == pattern(length, length));
    }
}

#[test]
#[ignore = "rig: rdma-vm"]
fn every_atomic_works_on_words_and_none_on_half_of_one() {
    const OLD: u64 = 0xf000_00f1_f000_00f2;
    const OPERAND: u64 = 0x1000_0133_2000_0135;
    let (mut a, b, out, _) = connected();
    let mut word = Box::new(0_u64);
    let (_, key) = b.register(unsafe { std::slice::from_raw_parts((&raw const *word).cast(), 8) });
    for (op, compare, new) in [
        (AtomicOp::ADD, 0, OLD.wrapping_add(OPERAND)),
        (AtomicOp::AND, 0, OLD & OPERAND),
        (AtomicOp::OR, 0, OLD | OPERAND),
        (AtomicOp::XOR, 0, OLD ^ OPERAND),
        (AtomicOp::SWAP, 0, OPERAND),
        (AtomicOp::COMPARE_SWAP, OLD, OPERAND),
        (AtomicOp::COMPARE_SWAP, OLD + 1, OLD),
    ] {
        *word = OLD;
        for (width, status) in [(4, Status::INVALID), (8, Status::PENDING)] {
            let params = AtomicParams {
                op,
                width,
                operand: OPERAND,
                compare,
                remote: &raw const *word as u64,
                key: key.as_ptr(),
                key_length: key.len() as u64,
                token: Token(1),
                ..AtomicParams::EMPTY
            };
            assert_eq!(
                unsafe { table().atomic.unwrap()(a.handle(), out, &params) },
                status
            );
        }
        assert_eq!(a.completion(), Status::OK);
        assert_eq!((a.seen.value, *word), (OLD, new), "{op:?}");
    }
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_wrong_key_is_an_error_and_the_target_is_untouched() {
    let (mut a, mut b, out, _) = connected();
    let (mut local, remote) = (vec![1; 1000], vec![0; 1001]);
    let ((id, own_key), (registration, key)) = (a.register(&local), b.register(&remote[..1000]));
    for (at, key, status) in [
        (1, &key[..], Status::ACCESS),
        (0, &own_key, Status::ACCESS),
        (0, &key[1..], Status::INVALID),
    ] {
        assert_eq!(
            a.transfer(true, out, (&mut local, id), &remote[at], key),
            status
        );
    }
    // Only the peer's NIC can tell that this one is stale, and it ends the connection.
    b.deregister(registration);
    assert_eq!(
        a.transfer(true, out, (&mut local, id), &remote[0], &key),
        Status::PENDING
    );
    assert_eq!(a.completion(), Status::ACCESS);
    run(&mut a, &mut b, |a, b| {
        a.seen.failed.len() + b.seen.failed.len() == 2
    });
    assert!(!remote.contains(&1));
    a.seen.failed.clear();
    join(&mut a, &mut b);
}

#[test]
#[ignore = "rig: rdma-vm"]
fn accepted_messages_arrive_after_disconnect_or_close_but_reads_fail() {
    for close in [false, true] {
        let (a, mut b, out, back) = connected();
        let (source, mut target) = (vec![1; 100], vec![0; 100]);
        let ((_, key), (id, _)) = (a.register(&source), b.register(&target));
        let count = (0..)
            .take_while(|&index| a.send(out, &pattern(index, 5000), 0) != Status::BUSY)
            .count();
        let a = if close {
            drop(a);
            None
        } else {
            a.disconnect(out);
            // Long enough for the NIC, and the peer has not polled yet.
            std::thread::sleep(std::time::Duration::from_secs(1));
            b.transfer(false, back, (&mut target, id), &source[0], &key);
            assert_ne!(b.completion(), Status::OK);
            Some(a)
        };
        b.sleep_until(|seen| !seen.failed.is_empty());
        assert!(b.seen.messages == Vec::from_iter((0..count).map(|index| pattern(index, 5000))));
        drop(a);
    }
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_first_contact_outlasts_an_outage_and_times_out_in_a_longer_one() {
    let mut a = Node::open(None, &[("connect_timeout", "2000000000")]).unwrap();
    let mut b = far_node();
    guest("tc qdisc add dev veth0 root netem loss 100%");
    a.connect(&b.address());
    guest("tc qdisc del dev veth0 root");
    run(&mut a, &mut b, |_, b| b.seen.accepted.len() == 1);

    guest("tc qdisc add dev veth0 root netem loss 100%");
    a.connect(&b.address());
    a.sleep_until(|seen| !seen.failed.is_empty());
    guest("tc qdisc del dev veth0 root");
    assert!(
        a.seen.failed[0].contains("MEMLANE_VERBS_CONNECT_TIMEOUT"),
        "{:?}",
        a.seen.failed
    );
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_first_contact_with_a_closed_transport_on_this_node_fails_at_once() {
    let (mut a, address) = (Node::new(), far_node().address());
    a.connect(&address);
    a.sleep_until(|seen| !seen.failed.is_empty());
    assert_eq!(a.seen.failed, ["the peer's worker has been destroyed"]);
}

#[test]
#[ignore = "rig: rdma-vm"]
fn no_send_succeeds_that_the_network_has_dropped() {
    let (mut a, mut b, out, _) = connected();
    assert_eq!(a.send(out, b"arrives", 1), Status::PENDING);
    assert_eq!(a.completion(), Status::OK);
    guest("tc qdisc add dev veth0 root netem loss 100%");
    let started = a.send(out, b"lost", 1);
    a.disconnect(out);
    let ended = (started == Status::PENDING).then(|| a.completion());
    drop(a);
    guest("tc qdisc del dev veth0 root");
    assert!(ended.is_some_and(|status| status != Status::OK));
    b.sleep_until(|seen| !seen.failed.is_empty());
    assert_eq!(b.seen.messages, [b"arrives"]);
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_shutdown_delivers_every_message_whose_send_succeeds() {
    let (mut a, mut b, out, back) = connected();
    let send = |a: &Node, number: u8| a.send(out, &[number], number.into());
    (1..=4).for_each(|number| assert_eq!(send(&a, number), Status::PENDING));
    a.sleep_until(|seen| seen.completed.len() == 4);
    (5..=8).for_each(|number| assert_eq!(send(&a, number), Status::PENDING));
    unsafe { table().shutdown.unwrap()(b.handle(), back) };
    b.sleep_until(|seen| !seen.failed.is_empty());
    assert_eq!(send(&a, 9), Status::PENDING);
    a.sleep_until(|seen| !seen.failed.is_empty());
    assert_eq!(a.seen.completed.len(), 9);
    for &(number, status) in &a.seen.completed {
        let has_arrived = b.seen.messages.contains(&vec![number as u8]);
        assert!(
            has_arrived || status != Status::OK && number > 4,
            "{number}"
        );
    }
}

#[test]
#[ignore = "rig: rdma-vm"]
fn settings_choose_the_path_or_name_what_is_missing() {
    let settings = [
        ("gid_index", "0"),
        ("service_level", "3"),
        ("traffic_class", "106"),
        ("partition_key", "0x7fff"),
    ];
    let [mut a, mut b] = [(); 2].map(|()| Node::open(None, &settings).unwrap());
    assert_eq!(a.reach(&far_node().address()), Status::UNREACHABLE);
    let other_subnet = Node::open(None, &[("net_devices", "rxe2:1")]).unwrap();
    assert_eq!(
        far_node().reach(&other_subnet.address()),
        Status::UNREACHABLE
    );
    assert_eq!(a.reach(&b.address()), Status::OK);
    [a, b] = [(); 2].map(|()| Node::open(None, &settings[1..]).unwrap());
    join(&mut a, &mut b);
    for (name, value) in [("gid_index", "9"), ("partition_key", "0x8002")] {
        let error = Node::open(None, &[(name, value)]).err().unwrap();
        assert!(error.contains(&name.to_uppercase()), "{error}");
    }
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_disconnect_behind_a_put_gives_no_later_bytes_and_loses_no_accepted_message() {
    let (mut a, mut b, out, back) = connected();
    let (mut offered, mut fetched) = (vec![1; 2 << 20], vec![0; 2 << 20]);
    let (mut bulk, room) = (vec![3; 8 << 20], vec![0; 8 << 20]);
    let ((_, offer), (fetched_id, _)) = (a.register(&offered), b.register(&fetched));
    let ((bulk_id, _), (_, room_key)) = (a.register(&bulk), b.register(&room));
    a.transfer(true, out, (&mut bulk, bulk_id), &room[0], &room_key);
    assert_eq!(a.send(out, b"behind", 2), Status::PENDING);
    b.transfer(false, back, (&mut fetched, fetched_id), &offered[0], &offer);
    until(|| unsafe { (&raw const fetched[0]).read_volatile() } == 1);
    a.disconnect(out);
    offered
        .iter_mut()
        .rev()
        .step_by(4096)
        .for_each(|byte| *byte = 2);
    run(&mut a, &mut b, |a, b| {
        a.seen.completed.len() == 2 && !b.seen.failed.is_empty()
    });
    assert!(b.completion() != Status::OK || !fetched.contains(&2));
    assert!(a.seen.completed[1] != (2, Status::OK) || b.seen.messages == [b"behind"]);
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_dialer_that_is_away_for_longer_than_the_time_out_is_waited_for() {
    let [mut a, mut b] = ["rxe0:1", "rxe1:1"].map(|port| {
        Node::open(
            None,
            &[("net_devices", port), ("connect_timeout", "2000000000")],
        )
        .unwrap()
    });
    let out = a.connect(&b.address());
    until(|| b.progress() >= 0 && b.count("connections") == 1);
    let start = std::time::Instant::now();
    until(|| b.progress() >= 0 && start.elapsed().as_millis() > 2200);
    run(&mut a, &mut b, |_, b| !b.seen.accepted.is_empty());
    assert_eq!(a.send(out, b"late", 0), Status::PENDING);
    b.sleep_until(|seen| seen.messages == [b"late"]);
}

#[test]
#[ignore = "rig: rdma-vm"]
fn an_atomic_whose_word_reaches_outside_the_registration_is_refused() {
    let (a, b, out, _) = connected();
    let word = Box::new(0_u64);
    let (_, key) = b.register(unsafe { std::slice::from_raw_parts((&raw const *word).cast(), 4) });
    let params = AtomicParams {
        width: 8,
        remote: &raw const *word as u64,
        key: key.as_ptr(),
        key_length: key.len() as u64,
        ..AtomicParams::EMPTY
    };
    assert_eq!(
        unsafe { table().atomic.unwrap()(a.handle(), out, &params) },
        Status::ACCESS
    );
}
