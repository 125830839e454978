//! What a lone message costs on each kind of wire.

use memlane_mlx5_model::Nic;
use memlane_plugin_api::Status;

use crate::any_nic::{WIRES, node};
use crate::harness::{join, run};

/// A post of one request is written to the doorbell whole. Under `dc` a read follows the message.
#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_lone_message_is_posted_alone_and_arrives_without_its_senders_progress() {
    Nic::new().isolate(|| {
        for features in WIRES {
            let quiet = [("peer_timeout", "600000000000")];
            let [mut a, mut b] = [(); 2].map(|()| node(features, &quiet));
            let (out, back) = join(&mut a, &mut b);
            let names = ["work_requests", "posts", "signalled"];
            let requests = if features == "dc" { 2 } else { 1 };
            let mut costs = Vec::new();
            for round in 1..=20 {
                let before = names.map(|name| a.count(name));
                assert_eq!(a.send(out, b"ping", 1), Status::PENDING);
                b.sleep_until(|seen| seen.messages.len() == round);
                assert_eq!(b.send(back, b"pong", 1), Status::PENDING);
                a.sleep_until(|seen| seen.messages.len() == round);
                run(&mut a, &mut b, |a, b| {
                    a.seen.completed.len() == round && b.seen.completed.len() == round
                });
                costs.push([0, 1, 2].map(|at| a.count(names[at]) - before[at]));
            }
            // A few rounds also count the set-up, a keep-alive or a grant of credit.
            costs.retain(|&cost| cost != [requests, requests, 1]);
            assert!(costs.len() <= 5, "{features}: {costs:?}");
        }
    });
}
