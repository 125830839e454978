//! However a connection ends, a message whose send succeeded is delivered.

use std::time::{Duration, Instant};

use memlane_mlx5_model::{Nic, allow_pairs, starve};
use memlane_plugin_api::abi::*;

use crate::any_nic::{WIRES, get, node};
use crate::harness::{Node, join, run, table, until};

/// No keepalive finds anything out within a test.
pub const QUIET: &[(&str, &str)] = &[("peer_timeout", "600000000000")];

/// Messages that hold their number, which is also their token.
#[derive(Default)]
pub struct Sent {
    count: u64,
    pub pending: usize,
    pub succeeded: Vec<u64>,
}

impl Sent {
    /// Sends up to `count` more, without waiting for room.
    pub fn more(&mut self, node: &Node, connection: Connection, count: usize) {
        for _ in 0..count {
            let number = self.count + 1;
            match node.send(connection, &number.to_le_bytes(), number) {
                Status::OK => self.succeeded.push(number),
                Status::PENDING => self.pending += 1,
                _ => return,
            }
            self.count = number;
        }
    }

    /// Takes the completions, without any progress of the peer.
    pub fn complete(&mut self, node: &mut Node) {
        node.sleep_until(|seen| seen.completed.len() == self.pending);
        self.pending = 0;
        let completed = node.seen.completed.drain(..);
        self.succeeded.extend(
            completed.filter_map(|(token, status)| (status == Status::OK).then_some(token)),
        );
    }

    /// The receiver has seen the end, and before it a run of messages that has all that succeeded.
    #[track_caller]
    pub fn check(&self, receiver: &mut Node, what: &str) {
        receiver.sleep_until(|seen| !seen.failed.is_empty());
        let messages = &receiver.seen.messages;
        let in_order = (1_u64..).map(u64::to_le_bytes);
        assert!(
            messages
                .iter()
                .zip(in_order)
                .all(|(seen, sent)| *seen == sent)
        );
        let last = self.succeeded.iter().max().copied().unwrap_or(0);
        assert!(
            messages.len() as u64 >= last,
            "with `{what}`, send {last} succeeded and {} arrived",
            messages.len()
        );
    }
}

/// Two nodes and their connection, on which ten messages from the first have succeeded.
fn begun(features: &str) -> (Node, Node, (Connection, Connection), Sent) {
    let [mut a, mut b] = [(); 2].map(|()| node(features, QUIET));
    let (connections, mut sent) = (join(&mut a, &mut b), Sent::default());
    sent.more(&a, connections.0, 10);
    sent.complete(&mut a);
    assert_eq!(sent.succeeded.len(), 10);
    run(&mut a, &mut b, |_, b| b.seen.messages.len() == 10);
    (a, b, connections, sent)
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_disconnect_while_the_peer_reads_and_has_no_buffers_loses_no_completed_send() {
    Nic::new().isolate(|| {
        for features in WIRES {
            let (mut a, mut b, (out, back), mut sent) = begun(features);
            let (source, mut target) = (vec![1; 100], vec![0; 100]);
            let (_, key) = a.register(&source);
            starve(true);
            sent.more(&a, out, 10);
            a.disconnect(out);
            assert_ne!(get(&mut b, back, &mut target, &source, &key), Status::OK);
            sent.complete(&mut a);
            starve(false);
            sent.check(&mut b, features);
        }
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_disconnect_from_a_peer_without_buffers_ends_promptly_on_both_sides() {
    Nic::new().isolate(|| {
        for features in WIRES {
            let (mut a, mut b, (out, _), mut sent) = begun(features);
            starve(true);
            sent.more(&a, out, 10);
            a.disconnect(out);
            let start = Instant::now();
            sent.complete(&mut a);
            sent.check(&mut b, features);
            assert!(start.elapsed() < Duration::from_secs(6), "{features}");
            starve(false);
        }
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_close_that_gives_up_on_a_peer_without_buffers_loses_no_completed_send() {
    Nic::new().isolate(|| {
        let (mut a, mut b, (out, _), mut sent) = begun("");
        starve(true);
        sent.more(&a, out, 10);
        a.progress();
        assert_eq!(a.seen.completed, []);
        drop(a);
        sent.check(&mut b, "");
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn after_a_shutdown_all_that_succeeds_at_the_peer_arrives_and_the_end_needs_no_progress_of_it() {
    Nic::new().isolate(|| {
        for features in WIRES {
            let (mut a, mut b, (out, back), mut sent) = begun(features);
            sent.more(&a, out, 4);
            sent.complete(&mut a);
            sent.more(&a, out, 4);
            unsafe { table().shutdown.unwrap()(b.handle(), back) };
            // The sender does not poll, and so never hears of it.
            until(|| {
                sent.more(&a, out, usize::from(sent.count < 40));
                b.progress() >= 0 && !b.seen.failed.is_empty()
            });
            sent.more(&a, out, 4);
            sent.complete(&mut a);
            assert!(sent.succeeded.len() >= 14);
            sent.check(&mut b, features);
            b.disconnect(back);
            a.sleep_until(|seen| !seen.failed.is_empty());
        }
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_connection_that_breaks_delivers_what_succeeded_and_nothing_succeeds_afterwards() {
    Nic::new().isolate(|| {
        for features in WIRES {
            let (mut a, mut b, (out, back), mut sent) = begun(features);
            sent.more(&a, out, 20);
            sent.complete(&mut a);
            let (source, mut target) = (vec![1; 100], vec![0; 100]);
            let (stale, key) = a.register(&source);
            a.deregister(stale);
            assert_eq!(
                get(&mut b, back, &mut target, &source, &key),
                Status::ACCESS
            );
            sent.more(&a, out, 3);
            sent.complete(&mut a);
            assert_eq!(sent.succeeded.len(), 30, "{features}");
            sent.check(&mut b, features);
        }
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn no_send_succeeds_from_a_port_that_matches_tags_to_a_peer_that_is_out_of_queue_pairs() {
    Nic::new().isolate(|| {
        let [mut a, mut b] = ["tags", ""].map(|features| node(features, QUIET));
        allow_pairs(1);
        let (out, mut sent) = (a.connect(&b.address()), Sent::default());
        run(&mut a, &mut b, |a, _| {
            sent.more(a, out, 1);
            !a.seen.failed.is_empty()
        });
        assert_eq!((sent.count, b.seen.accepted.len()), (0, 0));
        assert!(a.seen.failed[0].contains("could not make a queue pair"));
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_first_contact_fails_promptly_whenever_the_transport_is_closed() {
    Nic::new().isolate(|| {
        for stage in ["before the request", "with it unread", "after its answer"] {
            let [mut a, b] = [(); 2].map(|()| node("", QUIET));
            let (address, mut b) = (b.address(), Some(b));
            b.take_if(|_| stage == "before the request");
            a.connect(&address);
            if let Some(b) = b.as_mut().filter(|_| stage == "after its answer") {
                until(|| b.progress() >= 0 && b.count("connections") == 1);
            }
            drop(b);
            let start = Instant::now();
            a.sleep_until(|seen| !seen.failed.is_empty());
            assert!(start.elapsed() < Duration::from_secs(10), "{stage}");
        }
    });
}
