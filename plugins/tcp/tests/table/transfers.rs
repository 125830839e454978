//! Messages, gets and puts between two transports in one process.

use memlane_plugin_api::abi::{ACCESS_REMOTE_READ, Growable, MAX_KEY, TransferParams};
use memlane_plugin_api::{Connection, Region, Status, Token};

use crate::harness::{Node, join, pattern, run, table, until};

#[test]
fn messages_of_all_sizes_arrive_whole_and_in_order() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let (connection, _) = join(&mut a, &mut b);
    let sizes = [1, 2, 8, 4093, 16_384, 16_385, 65_536, 3, 65_535, 100];
    let sent: Vec<_> = (0..600)
        .map(|index| pattern(index, sizes[index % 10]))
        .collect();
    let mut pending = Vec::new();
    for (token, bytes) in (1..).zip(&sent) {
        until(|| match a.send(connection, bytes, token) {
            Status::BUSY => a.progress() + b.progress() < 0,
            status => {
                pending.extend((status == Status::PENDING).then_some((token, Status::OK)));
                true
            }
        });
    }
    run(&mut a, &mut b, |_, b| b.seen.messages.len() == sent.len());
    assert!(b.seen.messages == sent);
    assert_eq!(a.seen.completed, pending);
    assert_eq!(a.send(connection, &[0; 65_537], 0), Status::INVALID);
}

#[test]
fn a_lone_message_leaves_at_once_and_a_burst_waits_for_progress() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let (connection, _) = join(&mut a, &mut b);
    assert_eq!(a.send(connection, b"lone", 1), Status::OK);
    b.sleep_until(|seen| seen.messages.len() == 1);

    let deferred = (0..1000)
        .filter(|_| a.send(connection, b"burst", 2) == Status::PENDING)
        .count();
    assert!(deferred > 500, "{deferred}");
    a.progress();
    assert_eq!(a.seen.completed.len(), deferred);
    b.sleep_until(|seen| seen.messages.len() == 1001);
    assert_eq!(a.send(connection, b"lone", 3), Status::OK);
}

#[test]
fn simultaneous_connects_give_two_working_connections() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let (from_a, from_b) = (a.connect(&b.address()), b.connect(&a.address()));
    run(&mut a, &mut b, |a, b| {
        a.seen.accepted.len() + b.seen.accepted.len() == 2
    });
    for (node, own) in [(&a, from_a), (&b, from_b)] {
        assert_eq!(node.send(own, b"out", 0), Status::OK);
        assert_eq!(node.send(node.seen.accepted[0], b"back", 0), Status::OK);
    }
    run(&mut a, &mut b, |a, b| {
        a.seen.messages.len() + b.seen.messages.len() == 4
    });
}

#[test]
fn many_gets_land_in_their_buffers_while_messages_pass() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let (connection, back) = join(&mut a, &mut b);
    let source = pattern(3, 6 << 20);
    let (_, key) = b.register(&source);
    let size = |index: usize| {
        if index % 100 == 7 {
            (5 << 20) + 1
        } else {
            1 + index * 97
        }
    };
    let mut targets: Vec<_> = (0..400).map(|index| vec![0; size(index)]).collect();
    for (index, target) in targets.iter_mut().enumerate() {
        until(|| {
            let started = a.get(connection, target, &source[index], &key, 1) == Status::PENDING;
            if !started {
                a.progress();
                b.progress();
            }
            started
        });
        assert!(b.send(back, &pattern(index, 50), 0).0 < 2);
    }
    run(&mut a, &mut b, |a, _| {
        a.seen.completed.len() == 400 && a.seen.messages.len() == 400
    });
    assert_eq!(a.seen.completed, [(1, Status::OK); 400]);
    for (index, target) in targets.iter().enumerate() {
        assert!(source[index..].starts_with(target));
        assert_eq!(a.seen.messages[index], pattern(index, 50));
    }
}

#[test]
fn a_get_outside_the_key_is_refused_and_the_connection_goes_on() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let (connection, _) = join(&mut a, &mut b);
    let source = pattern(0, 300);
    let (old, stale) = b.register(&source);
    b.deregister(old);
    let (_, key) = b.register(&source[100..200]);
    let mut target = [0; 100];
    for (at, key) in [(99, &key), (101, &key), (100, &stale)] {
        assert_eq!(
            a.get(connection, &mut target, &source[at], key, 1),
            Status::PENDING
        );
    }
    assert_eq!(
        a.get(connection, &mut target, &source[100], &key[..16], 1),
        Status::INVALID
    );
    run(&mut a, &mut b, |a, _| {
        a.seen.completed == [(1, Status::ACCESS); 3]
    });
    assert_eq!(target, [0; 100]);
    a.get(connection, &mut target, &source[100], &key, 2);
    run(&mut a, &mut b, |a, _| {
        a.seen.completed.contains(&(2, Status::OK))
    });
    assert_eq!(target, source[100..200]);
}

/// Makes progress on both until `a` has taken the put and is done with `source`.
fn put(
    [a, b]: [&mut Node; 2],
    connection: Connection,
    source: &[u8],
    remote: *const u8,
    key: &[u8],
) {
    let params = TransferParams {
        local: source.as_ptr().cast_mut(),
        length: source.len() as u64,
        remote: remote as u64,
        key: key.as_ptr(),
        key_length: key.len() as u64,
        token: Token(9),
        ..TransferParams::EMPTY
    };
    let status = unsafe { table().put.unwrap()(a.handle(), connection, &params) };
    assert!(
        status == Status::OK || status == Status::PENDING,
        "{status:?}"
    );
    run(a, b, |a, _| {
        status == Status::OK || a.seen.completed.contains(&(9, Status::OK))
    });
    a.seen.completed.retain(|&(token, _)| token != 9);
}

#[test]
fn puts_land_before_later_messages_while_gets_are_answered() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let (connection, back) = join(&mut a, &mut b);
    let source = pattern(3, 24 << 20);
    let (mut target, mut fetched) = (vec![0; source.len()], vec![0; source.len()]);
    let ((_, lent), (_, key)) = (a.register(&source), b.register(&target));
    b.get(back, &mut fetched, source.as_ptr(), &lent, 1);
    for (index, size) in [1, 4093, 70_000, 5 << 20, 3, 20 << 20]
        .into_iter()
        .enumerate()
    {
        let bytes = &source[index..][..size];
        put(
            [&mut a, &mut b],
            connection,
            bytes,
            target.as_mut_ptr(),
            &key,
        );
        assert!(a.send(connection, b"behind", 0).0 < 2);
        run(&mut a, &mut b, |_, b| b.seen.messages.len() > index);
        assert!(target.starts_with(bytes) && target[target.len() - 1] == 0);
    }
    run(&mut a, &mut b, |_, b| b.seen.completed == [(1, Status::OK)]);
    assert!(fetched == source);
}

#[test]
fn a_put_that_its_key_does_not_cover_is_dropped_whole_and_the_connection_goes_on() {
    const SIZE: usize = 400_000;
    let (mut a, mut b) = (Node::new(), Node::new());
    let (connection, _) = join(&mut a, &mut b);
    let (source, mut target) = (vec![1; SIZE], vec![0; 3 * SIZE]);
    let (old, stale) = b.register(&target);
    b.deregister(old);
    let (_, key) = b.register(&target[SIZE..2 * SIZE]);
    let region = Region::host(target.as_ptr() as u64, target.len() as u64);
    let (mut bytes, mut length) = ([0; MAX_KEY], 0);
    let register = table().register_memory.unwrap();
    unsafe {
        register(
            b.handle(),
            &region,
            ACCESS_REMOTE_READ,
            &mut 0,
            bytes.as_mut_ptr(),
            &mut length,
        )
    };
    let (start, read_only) = (target.as_mut_ptr(), &bytes[..length].to_vec());
    for (at, key) in [
        (SIZE - 1, &key),
        (SIZE + 1, &key),
        (SIZE, &stale),
        (SIZE, read_only),
    ] {
        put(
            [&mut a, &mut b],
            connection,
            &source,
            start.wrapping_add(at),
            key,
        );
    }
    put(
        [&mut a, &mut b],
        connection,
        &source,
        (usize::MAX - 8) as *const u8,
        &key,
    );
    a.send(connection, b"behind", 0);
    run(&mut a, &mut b, |_, b| b.seen.messages == [b"behind"]);
    assert!(!target.contains(&1));
}

#[test]
fn memory_is_not_read_after_deregistration_or_disconnection_in_mid_answer() {
    for disconnect in [false, true] {
        let (mut a, mut b) = (Node::new(), Node::new());
        let (connection, back) = join(&mut a, &mut b);
        let (mut source, mut target) = (vec![1; 48 << 20], vec![0; 48 << 20]);
        let (registration, key) = b.register(&source);
        a.get(connection, &mut target, source.as_ptr(), &key, 1);
        run(
            &mut a,
            &mut b,
            |_, _| unsafe { target.as_ptr().read_volatile() } == 1,
        );
        while b.progress() > 0 {}
        b.send(back, b"after", 0);
        if disconnect {
            b.disconnect(back)
        } else {
            b.deregister(registration)
        }
        source.fill(2);
        run(&mut a, &mut b, |a, _| {
            !a.seen.completed.is_empty() && !a.seen.messages.is_empty()
        });
        let expected = if disconnect {
            Status::PEER_FAILED
        } else {
            Status::ACCESS
        };
        assert_eq!(a.seen.completed, [(1, expected)]);
        assert!(!target.contains(&2));
    }
}

#[test]
fn sleepers_are_woken_for_connections_messages_and_room() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let connection = a.connect(&b.address());
    let echo = std::thread::spawn(move || {
        b.sleep_until(|seen| !seen.accepted.is_empty());
        b.send(b.seen.accepted[0], b"up", 0);
        for count in 1..=300 {
            b.sleep_until(|seen| seen.messages.len() >= count);
            b.send(b.seen.accepted[0], b"pong", 0);
        }
        b.sleep_until(|seen| !seen.failed.is_empty());
    });
    for count in 1..=300 {
        // Spinning for the first answers takes the socket out of the epoll set.
        if count < 100 {
            until(|| a.progress() >= 0 && a.seen.messages.len() == count);
        }
        a.sleep_until(|seen| seen.messages.len() == count);
        a.send(connection, b"ping", 0);
    }
    let pending = (0..300)
        .map(|_| a.send(connection, &[0; 60_000], 1))
        .filter(|&status| status == Status::PENDING)
        .count();
    a.sleep_until(|seen| seen.completed.len() == pending);
    drop(a);
    echo.join().unwrap();
}
