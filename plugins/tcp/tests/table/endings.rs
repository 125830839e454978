//! What still arrives when a connection, a transport or a process ends.

use std::io::{BufRead, BufReader, Write};
use std::time::{Duration, Instant};

use memlane_plugin_api::abi::{Growable, TransferParams};
use memlane_plugin_api::{Connection, Status, Token};

use crate::harness::{Node, Remote, fill, join, pattern, run, table, until};

const SIZE: usize = 8000;

pub fn shutdown(node: &Node, connection: Connection) {
    unsafe { table().shutdown.unwrap()(node.handle(), connection) }
}

/// Sends `pattern(index, SIZE)` until `most` have completed or one stays pending. Returns how many
/// have completed.
fn complete_sends(node: &mut Node, connection: Connection, most: usize) -> usize {
    let completes = |index: &usize| {
        let (token, start) = (*index as u64 + 1, Instant::now());
        let mut is_done = node.send(connection, &pattern(*index, SIZE), token) == Status::OK;
        while !is_done && start.elapsed() < Duration::from_millis(300) {
            node.progress();
            is_done = node.seen.completed.last() == Some(&(token, Status::OK));
        }
        is_done
    };
    (0..most).take_while(completes).count()
}

#[track_caller]
fn assert_arrived(node: &Node, completed: usize) {
    let messages = &node.seen.messages;
    let arrived = messages.len();
    assert!(arrived >= completed, "{arrived} of {completed} arrived");
    assert!((0..arrived).all(|index| messages[index] == pattern(index, SIZE)));
}

/// The other process of a [`Sender`]. `role` names a device, the most sends, and how it ends.
pub fn send_and_end(role: &str) -> ! {
    let [device, most, ending] = role.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{role}");
    };
    let mut node = Node::open(None, &[("net_devices", device), ("linger", "0")]).unwrap();
    eprintln!("{:?}", node.address());
    node.sleep_until(|seen| !seen.accepted.is_empty());
    let connection = node.seen.accepted[0];
    node.send(connection, b"up", 0);
    std::io::stdin().read_line(&mut String::new()).unwrap();
    let completed = complete_sends(&mut node, connection, most.parse().unwrap());
    eprintln!("{completed}");
    match ending {
        "exit" => std::process::exit(0),
        "disconnect" => node.disconnect(connection),
        "close" => drop(node),
        _ => {}
    }
    unsafe { libc::_exit(0) }
}

/// A process that sends and ends.
pub struct Sender(Remote, Connection);

impl Sender {
    pub fn start(node: &mut Node, role: &str) -> Self {
        let remote = Remote::start(&format!("sender {role}"));
        let connection = node.connect(&remote.1);
        node.sleep_until(|seen| !seen.messages.is_empty());
        node.seen.messages.clear();
        Self(remote, connection)
    }

    /// Lets it send. Returns how many sends have completed.
    pub fn send(&mut self) -> usize {
        let (child, mut line) = (&mut self.0.0, String::new());
        writeln!(child.stdin.as_mut().unwrap()).unwrap();
        let mut output = BufReader::new(child.stderr.as_mut().unwrap());
        output.read_line(&mut line).unwrap();
        line.trim().parse().expect(&line)
    }

    /// Waits for its end, writes to it, and only then reads.
    #[track_caller]
    pub fn expect(mut self, node: &mut Node, completed: usize) {
        until(|| self.0.0.try_wait().unwrap().is_some());
        until(|| {
            node.send(self.1, b"too late", 0);
            node.progress();
            !node.seen.failed.is_empty()
        });
        assert_arrived(node, completed);
    }
}

#[test]
fn completed_sends_arrive_however_their_sender_ends_while_the_receiver_is_busy() {
    for ending in ["exit", "_exit", "disconnect", "close"] {
        let mut node = Node::new();
        let mut sender = Sender::start(&mut node, &format!("lo 100000 {ending}"));
        let completed = sender.send();
        assert!(completed > 0);
        sender.expect(&mut node, completed);
    }
}

#[test]
fn a_busy_receiver_lets_a_megabyte_of_sends_complete() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let (connection, _) = join(&mut a, &mut b);
    assert_eq!(complete_sends(&mut a, connection, 128), 128);
}

#[test]
fn a_sleeping_sender_is_woken_when_its_send_leaves_the_kernel() {
    // With this time-out, no periodic check comes for a second.
    let (mut a, mut b) = (Node::new(), Node::new());
    let (connection, _) = join(&mut a, &mut b);
    let mut quickest = Duration::MAX;
    for _ in 0..3 {
        let stuck = (
            complete_sends(&mut a, connection, 100_000) as u64 + 1,
            Status::OK,
        );
        let sleeper = std::thread::spawn(move || {
            a.sleep_until(|seen| seen.completed.last() == Some(&stuck));
            a.seen.completed.clear();
            a
        });
        std::thread::sleep(Duration::from_millis(50));
        assert!(!sleeper.is_finished());
        let start = Instant::now();
        until(|| b.progress() == 0 && sleeper.is_finished());
        quickest = quickest.min(start.elapsed());
        a = sleeper.join().unwrap();
    }
    assert!(quickest < Duration::from_millis(250), "{quickest:?}");
}

#[test]
fn accepted_messages_arrive_after_disconnect_or_close_despite_unread_input() {
    for close in [false, true] {
        let (mut a, mut b) = (Node::new(), Node::new());
        let (connection, back) = join(&mut a, &mut b);
        let count = fill(&mut a, connection);
        b.send(back, b"never read", 0);
        let mut a = Some(a);
        let closing = if close {
            a.take().map(|a| std::thread::spawn(|| drop(a)))
        } else {
            a.as_ref().unwrap().disconnect(connection);
            None
        };
        until(|| {
            a.as_mut().map(Node::progress);
            b.send(back, b"nor this", 0);
            b.progress();
            !b.seen.failed.is_empty()
        });
        let sent: Vec<_> = (0..count).map(|index| pattern(index, 60_000)).collect();
        assert!(b.seen.messages == sent);
        assert!(a.is_none_or(|a| a.seen.messages.is_empty() && a.seen.failed.is_empty()));
        if let Some(thread) = closing {
            thread.join().unwrap();
        }
    }
}

#[test]
fn pending_operations_end_at_the_next_progress_although_the_peer_never_reads() {
    for end in [Node::disconnect, shutdown] {
        let mut a = Node::open(None, &[("linger", "200000000")]).unwrap();
        let mut b = Node::new();
        let (connection, _) = join(&mut a, &mut b);
        let mut target = [0; 8];
        let (_, key) = b.register(&target);
        a.get(connection, &mut target, std::ptr::null(), &key, 2);
        let pending = std::iter::repeat_with(|| a.send(connection, &[0; 60_000], 1))
            .take_while(|&status| status != Status::BUSY)
            .filter(|&status| status == Status::PENDING)
            .count();
        end(&a, connection);
        assert!(a.progress() > 0);
        assert_eq!(a.seen.completed.len(), pending + 1);
        assert!(
            a.seen
                .completed
                .ends_with(&[1, 2].map(|token| (token, Status::CANCELLED)))
        );
        drop(a);
    }
}

#[test]
fn after_shutdown_the_peers_completed_sends_arrive_and_then_its_end() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let (connection, back) = join(&mut a, &mut b);
    let completed = complete_sends(&mut b, back, 100_000);
    a.send(connection, b"last", 0);
    shutdown(&a, connection);
    b.sleep_until(|seen| !seen.failed.is_empty());
    assert_eq!(b.seen.messages, [b"last"]);
    assert_eq!(b.send(back, b"too late", 0), Status::PEER_FAILED);
    b.disconnect(back);
    b.progress();
    a.sleep_until(|seen| !seen.failed.is_empty());
    assert_arrived(&a, completed);
    a.disconnect(connection);
    a.progress();
    assert_eq!([a.seen.failed.len(), b.seen.failed.len()], [1, 1]);
}

#[test]
fn both_sides_shut_down_at_once_and_get_all_that_was_accepted() {
    for lopsided in [false, true] {
        let (mut a, mut b) = (Node::new(), Node::new());
        let (connection, back) = join(&mut a, &mut b);
        let from_a = fill(&mut a, connection);
        let from_b = if lopsided { 0 } else { fill(&mut b, back) };
        shutdown(&a, connection);
        shutdown(&b, back);
        run(&mut a, &mut b, |a, b| {
            a.seen.failed.len() + b.seen.failed.len() == 2
        });
        for (node, count) in [(&a, from_b), (&b, from_a)] {
            let sent: Vec<_> = (0..count).map(|index| pattern(index, 60_000)).collect();
            assert!(node.seen.messages == sent);
        }
    }
}

#[test]
fn after_shutdown_no_memory_is_read_or_written_and_messages_still_pass() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let (connection, back) = join(&mut a, &mut b);
    let source = vec![1; 100_000];
    let [mut landing, mut fetched_by_a, mut fetched_by_b] = [(); 3].map(|()| vec![0; 100_000]);
    let [(_, lent_by_a), (_, lent_by_b)] = [&a, &b].map(|node| node.register(&source));
    let (_, key) = a.register(&landing);
    a.get(
        connection,
        &mut fetched_by_a,
        source.as_ptr(),
        &lent_by_b,
        1,
    );
    until(|| b.progress() > 0);
    b.get(back, &mut fetched_by_b, source.as_ptr(), &lent_by_a, 2);
    let params = TransferParams {
        local: source.as_ptr().cast_mut(),
        length: source.len() as u64,
        remote: landing.as_mut_ptr() as u64,
        key: key.as_ptr(),
        key_length: key.len() as u64,
        token: Token::NONE,
        ..TransferParams::EMPTY
    };
    assert!(unsafe { table().put.unwrap()(b.handle(), back, &params) }.0 < 2);
    b.send(back, b"behind", 0);
    shutdown(&a, connection);
    run(&mut a, &mut b, |a, _| !a.seen.failed.is_empty());
    assert_eq!(a.seen.messages, [b"behind"]);
    assert_eq!(a.seen.completed, [(1, Status::CANCELLED)]);
    assert_eq!(b.seen.completed, [(2, Status::PEER_FAILED)]);
    assert!(![landing, fetched_by_a, fetched_by_b].concat().contains(&1));
}

#[test]
fn shutdown_of_a_connection_that_is_not_up_fails_it_at_once() {
    let (mut a, b) = (Node::new(), Node::new());
    let connection = a.connect(&b.address());
    assert_eq!(a.send(connection, b"early", 0), Status::BUSY);
    shutdown(&a, connection);
    a.progress();
    assert_eq!(a.seen.failed.len(), 1);
}
