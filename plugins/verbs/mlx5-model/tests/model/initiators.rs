//! Links that end or fall silent must not keep the initiators from the others.

use std::time::Instant;

use memlane_mlx5_model::{Nic, silence};

use crate::any_nic::{node, send};
use crate::harness::{join, run};

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_closing_transport_says_farewell_on_more_links_than_it_has_initiators() {
    Nic::new().isolate(|| {
        let quiet = ("peer_timeout", "600000000000");
        let (mut a, mut b) = (
            node("dc", &[("dc_initiators", "2"), quiet]),
            node("dc", &[quiet]),
        );
        (0..20).for_each(|_| _ = join(&mut a, &mut b));
        drop(a);
        b.sleep_until(|seen| seen.failed.len() == 20);
        assert_eq!(b.seen.failed, ["the peer closed the connection"; 20]);
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn keepalives_to_silent_peers_leave_an_initiator_for_the_others() {
    Nic::new().isolate(|| {
        let mut centre = node("dc", &[("dc_initiators", "2")]);
        let (mut live, mut silent) = (node("dc", &[]), node("dc", &[]));
        let (out, _) = join(&mut centre, &mut live);
        (0..6).for_each(|_| _ = join(&mut centre, &mut silent));
        silence(true);
        // Keepalives are due four times a second.
        let start = Instant::now();
        run(&mut centre, &mut live, |_, _| {
            start.elapsed().as_millis() > 700
        });
        send(&mut centre, &mut live, out, b"alive");
        run(&mut centre, &mut live, |_, live| {
            live.seen.messages == [b"alive"]
        });
        silence(false);
    });
}
