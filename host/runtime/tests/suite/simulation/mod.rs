//! The protocols over a seeded link that delays, reports busy, completes late, fails and garbles.
//!
//! Every scenario checks that each request completes exactly once, that nothing touches a buffer
//! afterwards, that delivered bytes and their order are right, and that no registration, connection,
//! table entry or heap is left. `TEST_SEEDS=FIRST..END` runs other seeds.

mod actions;
mod deliveries;
mod lane;
mod ledger;
mod network;
mod scenario;

use std::cell::Cell;
use std::ops::Range;

use memlane::{Buffer, Context, SendOptions};
use memlane_plugin_api::abi::{TRANSPORT_ONE_SIDED, TRANSPORT_REGISTER_LOCAL};

use self::network::{Conditions, Dice, NETWORK};
use self::scenario::{Mix, Scenario};
use crate::harness::counting::heap;
use crate::harness::process::Line;
use crate::harness::{Lane, process};

const EVERYTHING: Mix = Mix {
    cancels: true,
    closes: true,
    deregisters: true,
};

pub fn seeds(usual: u64) -> Range<u64> {
    std::env::var("TEST_SEEDS").map_or(0..usual, |text| {
        let (first, end) = text.split_once("..").expect("FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    })
}

/// A lane that is late and busy, but never fails.
fn lane(seed: u64) -> Conditions {
    let mut dice = Dice(seed.rotate_left(32));
    let one_sided = TRANSPORT_ONE_SIDED | TRANSPORT_REGISTER_LOCAL;
    Conditions {
        rails: dice.pick(&[1, 1, 2, 3]),
        flags: dice.pick(&[0, TRANSPORT_ONE_SIDED, one_sided, one_sided]),
        has_atomics: dice.one_in(2),
        register_ns: dice.pick(&[0, 2000]),
        has_shutdown: !dice.one_in(3),
        ..Conditions::default()
    }
}

thread_local! {
    /// What a failure names.
    static PLAYING: Cell<Option<(u64, Conditions, Mix)>> = const { Cell::new(None) };
}

/// Returns how many steps the link took.
fn play(seed: u64, conditions: Conditions, mix: Mix, actions: usize) -> usize {
    let (is_first, before) = (
        PLAYING.replace(Some((seed, conditions, mix))).is_none(),
        heap(),
    );
    Scenario::new(seed, conditions, mix).run(actions);
    let steps = NETWORK.take().steps;
    // The first one also fills the process's tables.
    assert!(
        is_first || heap() == before,
        "{} bytes leaked",
        heap() - before
    );
    steps
}

/// Each test has a process of its own, in which any panic is fatal, even one that is caught.
macro_rules! simulations {
    ($($name:ident $body:block)*) => {$(
        #[test]
        fn $name() {
            let entry = |_: Line| {
                let report = std::panic::take_hook();
                std::panic::set_hook(Box::new(move |panic| {
                    eprintln!("in the scenario {:?}", PLAYING.get());
                    report(panic);
                }));
                $body
            };
            let mut command = Lane::Minimal.command(entry);
            command.env("MEMLANE_LOG", std::env::var("MEMLANE_LOG").unwrap_or("off".into()));
            command.env("TEST_TIME_LIMIT", "600");
            process::run("the simulation", command);
        }
    )*};
}

simulations! {
    on_a_slow_link_every_operation_succeeds {
        for seed in seeds(80) {
            play(seed, lane(seed), Mix::default(), 150);
        }
    }

    messages_take_another_route_when_registrations_and_transfers_fail {
        for seed in seeds(80) {
            play(seed, Conditions { refusals: 6, ..lane(seed) }, Mix::default(), 150);
        }
    }

    cancels_closes_and_deregistrations_may_come_at_any_time {
        for seed in seeds(200) {
            let [cancels, closes, deregisters] = [1, 2, 4].map(|bit| (seed % 7 + 1) & bit != 0);
            play(seed, lane(seed), Mix { cancels, closes, deregisters }, 150);
        }
    }

    a_completed_send_arrives_once_and_in_order_across_closes_exits_and_limits {
        for seed in seeds(200) {
            PLAYING.set(Some((seed, lane(seed), Mix::default())));
            deliveries::play(seed, lane(seed));
        }
    }

    a_connection_that_the_network_lost_whole_leaves_no_silent_gap {
        for seed in seeds(5) {
            deliveries::lose_a_connection(seed, Conditions { rails: 1, ..lane(seed) });
        }
    }

    the_link_may_fail_at_every_single_step {
        for seed in seeds(5) {
            for step in 1..=play(seed, lane(seed), Mix::default(), 25) {
                play(seed, Conditions { break_at: Some(step), ..lane(seed) }, Mix::default(), 25);
            }
        }
    }

    the_link_may_fail_again_and_again {
        // In the last two, a peer's rail comes before its connection for envelopes.
        for seed in seeds(200).chain([1065, 1462]) {
            let breaks = [20, 80, 300][seed as usize % 3];
            play(seed, Conditions { breaks, refusals: 30, ..lane(seed) }, EVERYTHING, 150);
        }
    }

    first_contacts_share_their_polls_once_there_are_many_connections {
        let conditions = Conditions { rails: 1, ..Conditions::default() };
        let context = Context::with_config(&lane::network(0, conditions)).unwrap();
        let mut worker = context.worker().unwrap();
        let peers = Vec::from_iter((0..250).map(|_| context.worker().unwrap()));
        let polls = Vec::from_iter(peers.iter().map(|peer| {
            let endpoint = worker.connect(peer.address()).unwrap();
            unsafe { worker.post_send(endpoint, 0, Buffer::new(std::ptr::null(), 0), SendOptions::new()) }.unwrap();
            NETWORK.with_borrow_mut(|network| std::mem::take(&mut network.full_polls))
        }));
        assert_eq!(polls[1..50], [1; 49]);
        assert!(polls[200..].iter().sum::<usize>() <= 13, "{polls:?}");
    }

    malformed_frames_never_panic_or_write_astray {
        for seed in seeds(300) {
            let damage = [5, 20, 60][seed as usize % 3];
            play(seed, Conditions { damage, ..lane(seed) }, EVERYTHING, 100);
        }
    }
}
