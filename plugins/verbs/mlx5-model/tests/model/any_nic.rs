//! What `memlane plugin check` does not reach: many peers, shared initiators, and unlike peers.

use std::time::Duration;

use memlane_mlx5_model::{INFINIBAND, Nic, count};
use memlane_plugin_api::abi::*;

use crate::harness::{Node, join, pattern, run, table, until};

fn real_port() -> Option<String> {
    std::env::var("TEST_MLX5_PORT").ok()
}

/// The settings of `mlx5` that give a connection each kind of wire.
pub const WIRES: [&str; 4] = ["", "direct", "dc", "tags"];

pub fn on_nic(part: impl FnOnce()) {
    match real_port() {
        Some(_) => part(),
        None => Nic::new().isolate(part),
    }
}

/// One of the model's counts.
fn modelled(name: &str) -> Option<i64> {
    real_port().is_none().then(|| count(name))
}

pub fn node(features: &str, settings: &[(&str, &str)]) -> Node {
    let port = real_port().unwrap_or(INFINIBAND.into());
    Node::open(
        None,
        &[&[("net_devices", &*port), ("mlx5", features)], settings].concat(),
    )
    .unwrap()
}

/// Sends as soon as the connection takes it.
pub fn send(from: &mut Node, to: &mut Node, connection: Connection, bytes: &[u8]) {
    until(|| match from.send(connection, bytes, 0) {
        Status::BUSY => from.progress() + to.progress() < 0,
        status => status.0 >= 0 || panic!("{}", from.error()),
    });
}

/// Gets all of `local`, and waits for the result without any progress of the peer.
pub fn get(
    node: &mut Node,
    connection: Connection,
    local: &mut [u8],
    remote: &[u8],
    key: &[u8],
) -> Status {
    let params = TransferParams {
        local_registration: node.register(local).0,
        local: local.as_mut_ptr(),
        length: local.len() as u64,
        remote: remote.as_ptr() as u64,
        key: key.as_ptr(),
        key_length: key.len() as u64,
        token: Token(1),
        ..TransferParams::EMPTY
    };
    until(
        || match unsafe { table().get.unwrap()(node.handle(), connection, &params) } {
            Status::BUSY => node.progress() < 0,
            status => status == Status::PENDING || panic!("{}", node.error()),
        },
    );
    node.sleep_until(|seen| !seen.completed.is_empty());
    node.deregister(params.local_registration);
    node.seen.completed.remove(0).1
}

/// Each peer is a connection of its own, with its own address vector, credits and status word.
/// Twenty workers stand for all of them, as ten thousand would not fit in one process.
#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn ten_thousand_peers_take_no_queue_pair() {
    const PEERS: usize = 10_000;
    const WORKERS: usize = 20;
    on_nic(|| {
        let settings = [("peer_timeout", "600000000000")];
        let mut centre = node("dc", &settings);
        // Those for datagrams and for the responder, the target, and the initiators.
        assert!(modelled("queue pairs").is_none_or(|pairs| pairs == 2 + 1 + 8));
        let mut workers: Vec<_> = (0..WORKERS).map(|_| node("dc", &settings)).collect();
        let before = modelled("queue pairs");
        let step = |centre: &mut Node, workers: &mut [Node]| {
            for node in workers.iter_mut().chain([centre]) {
                node.progress();
                assert_eq!(node.seen.failed, [""; 0]);
            }
        };
        let mut connections = Vec::new();
        while connections.len() < PEERS {
            // So few that no handshake is dropped and repeated.
            connections.extend(
                (0..2 * WORKERS).map(|at| centre.connect(&workers[at % WORKERS].address())),
            );
            until(|| {
                step(&mut centre, &mut workers);
                workers
                    .iter()
                    .map(|worker| worker.seen.accepted.len())
                    .sum::<usize>()
                    == connections.len()
            });
        }
        for (round, connections) in connections.chunks(WORKERS).enumerate() {
            let mut unsent = [[true; 2]; WORKERS];
            until(|| {
                for (at, [out, back]) in unsent.iter_mut().enumerate() {
                    let (name, worker) = ((round * WORKERS + at).to_le_bytes(), &workers[at]);
                    *out = *out && centre.send(connections[at], &name, 0) == Status::BUSY;
                    *back =
                        *back && worker.send(worker.seen.accepted[round], &name, 0) == Status::BUSY;
                }
                step(&mut centre, &mut workers);
                unsent == [[false; 2]; WORKERS]
            });
        }
        until(|| {
            step(&mut centre, &mut workers);
            workers
                .iter()
                .chain([&centre])
                .map(|node| node.seen.messages.len())
                .sum::<usize>()
                == 2 * PEERS
        });
        let names = |node: &Node| {
            let mut names: Vec<_> = node
                .seen
                .messages
                .iter()
                .map(|name| usize::from_le_bytes(name[..].try_into().unwrap()))
                .collect();
            names.sort();
            names
        };
        assert!(names(&centre).into_iter().eq(0..PEERS));
        for (at, worker) in workers.iter().enumerate() {
            assert!(names(worker).into_iter().eq((at..PEERS).step_by(WORKERS)));
        }
        assert_eq!(
            (centre.count("connections"), modelled("queue pairs")),
            (PEERS as u64, before)
        );
        drop(centre);
        until(|| {
            workers
                .iter_mut()
                .filter_map(|worker| (worker.progress() >= 0).then_some(worker.seen.failed.len()))
                .sum::<usize>()
                == PEERS
        });
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_link_that_never_pauses_gives_the_only_initiator_up_and_both_keep_their_order() {
    on_nic(|| {
        let (mut a, mut b) = (node("dc", &[("dc_initiators", "1")]), node("dc", &[]));
        let links = [join(&mut a, &mut b).0, join(&mut a, &mut b).0];
        let mut sent = [0_u32; 2];
        // The first link always has the first try, and takes all that it can get.
        until(|| {
            for (at, most) in [(0, usize::MAX), (1, 1)] {
                for _ in 0..most {
                    if a.send(
                        links[at],
                        &[&[at as u8], &sent[at].to_le_bytes()[..]].concat(),
                        0,
                    ) == Status::BUSY
                    {
                        break;
                    }
                    sent[at] += 1;
                }
            }
            a.progress() + b.progress() >= 0 && sent.iter().all(|&count| count >= 20)
        });
        run(&mut a, &mut b, |_, b| {
            b.seen.messages.len() as u32 == sent[0] + sent[1]
        });
        for (at, count) in sent.into_iter().enumerate() {
            let own = b
                .seen
                .messages
                .iter()
                .filter(|message| usize::from(message[0]) == at);
            assert!(
                own.map(|message| &message[1..])
                    .eq(Vec::from_iter((0..count).map(u32::to_le_bytes)).iter())
            );
        }
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_stale_key_ends_its_own_link_on_both_sides_and_no_other() {
    on_nic(|| {
        for features in ["direct", "dc", "tags"] {
            let [mut a, mut b] = [(); 2].map(|()| node(features, &[("dc_initiators", "1")]));
            let (doomed, sound) = (join(&mut a, &mut b).0, join(&mut a, &mut b).0);
            let (source, mut target) = (pattern(1, 100_000), vec![0; 100_000]);
            let ((stale, stale_key), (_, key)) = (b.register(&source), b.register(&source));
            b.deregister(stale);
            assert_eq!(
                get(&mut a, doomed, &mut target, &source, &stale_key),
                Status::ACCESS
            );
            assert_eq!(get(&mut a, sound, &mut target, &source, &key), Status::OK);
            assert!(target == source);
            run(&mut a, &mut b, |_, b| !b.seen.failed.is_empty());
            send(&mut a, &mut b, sound, b"still here");
            run(&mut a, &mut b, |_, b| b.seen.messages == [b"still here"]);
            assert_eq!(
                (a.seen.failed.len(), b.seen.failed.len()),
                (1, 1),
                "{features}"
            );
        }
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_get_fails_once_the_peer_has_disconnected_and_its_messages_still_arrive() {
    on_nic(|| {
        for features in ["direct", "dc", "tags"] {
            let [mut a, mut b] = [(); 2].map(|()| node(features, &[]));
            let (out, back) = join(&mut a, &mut b);
            let (source, mut target) = (vec![1; 100], vec![0; 100]);
            let (_, key) = a.register(&source);
            assert_eq!(get(&mut b, back, &mut target, &source, &key), Status::OK);
            send(&mut a, &mut b, out, b"last words");
            a.disconnect(out);
            // Long enough for the NIC, and the peer has not polled yet.
            std::thread::sleep(Duration::from_millis(200));
            assert_ne!(
                get(&mut b, back, &mut target, &source, &key),
                Status::OK,
                "{features}"
            );
            run(&mut a, &mut b, |_, b| !b.seen.failed.is_empty());
            assert_eq!(b.seen.messages, [b"last words"]);
        }
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn ports_with_any_two_sets_of_features_understand_each_other() {
    on_nic(|| {
        let sizes = [
            1, 24, 25, 32, 33, 64, 212, 213, 220, 221, 4088, 4089, 4096, 8192,
        ];
        let sent: Vec<_> = (0..200)
            .map(|at| pattern(at, sizes[at % sizes.len()]))
            .collect();
        let (mut left, mut right) = (
            WIRES.map(|set| node(set, &[])),
            WIRES.map(|set| node(set, &[])),
        );
        for (a, b) in (0..4).flat_map(|a| (0..4).map(move |b| (a, b))) {
            let (a, b) = (&mut left[a], &mut right[b]);
            let (out, back) = join(a, b);
            for bytes in &sent {
                send(a, b, out, bytes);
                send(b, a, back, bytes);
            }
            run(a, b, |a, b| {
                a.seen.messages.len() + b.seen.messages.len() == 2 * sent.len()
            });
            assert!(
                std::mem::take(&mut a.seen.messages) == sent
                    && std::mem::take(&mut b.seen.messages) == sent
            );
            let mut target = vec![0; 8192];
            let (_, key) = b.register(&sent[13]);
            assert_eq!(get(a, out, &mut target, &sent[13], &key), Status::OK);
            assert!(target == sent[13]);
        }
        assert!(modelled("fillers").is_none_or(|fillers| fillers > 0));
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn every_ring_and_its_16_bit_counter_wraps_and_the_library_posts_nothing() {
    on_nic(|| {
        for features in ["direct", "tags"] {
            let [mut a, mut b] = [(); 2].map(|()| node(features, &[]));
            let (out, _) = join(&mut a, &mut b);
            // One to four blocks each.
            let message = |at: u32| at.to_le_bytes().repeat(1 + at as usize % 50);
            (0..70_000).for_each(|at| send(&mut a, &mut b, out, &message(at)));
            run(&mut a, &mut b, |_, b| b.seen.messages.len() == 70_000);
            assert!(b.seen.messages.drain(..).eq((0..70_000).map(message)));
        }
        assert!(modelled("library requests").is_none_or(|requests| requests == 0));
    });
}
