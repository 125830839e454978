//! Seeded scripts of sends, receives and cancels race the NIC, and must give the matches that
//! software gives. `TEST_SEEDS=FIRST..END` runs other seeds.

use std::collections::BTreeMap;

use fastrand::Rng;
use memlane::{ErrorKind, Filter, Request, SendOptions};

use super::script::{Action, BY_TCP, LATECOMER, Message, NUMBER, Receive, SENDERS, Script};
use super::{Cluster, Posted, on_the_model};
use crate::harness::{Lane, pattern, process};
use crate::simulation::seeds;

on_the_model! {
    offload_gives_the_same_matches_as_software,
    contested_receives_keep_each_senders_order,
    a_new_sender_takes_receives_off_the_list_in_order,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Matched(usize),
    Cancelled,
    Unmatched,
}

impl Script {
    /// Plays it, and checks every byte. With `earlier`, it leaves out the receives that were
    /// cancelled then, and cancels nothing itself.
    fn play(
        &self,
        seed: u64,
        earlier: Option<&[Fate]>,
        totals: &mut BTreeMap<String, u64>,
    ) -> Vec<Fate> {
        let mut random = Rng::with_seed(!seed);
        let (seed, is_on) = (seed.to_string(), earlier.is_none());
        let mut pick = |values: &[&'static str]| *random.choice(values).unwrap();
        let settings = [
            ("tag_offload", if is_on { "on" } else { "off" }),
            ("tag_offload_min_size", pick(&["0", "0", "1000", "auto"])),
            ("unexpected_limit", pick(&["1MiB", "1MiB", "20KiB"])),
            ("tagmodel.seed", &seed),
            ("tagmodel.receives", pick(&["2", "5", "16"])),
            ("tagmodel.packet", pick(&["300", "1000", "8KiB"])),
        ];
        let mut cluster = Cluster::new(0, &settings);
        for sender in 1..SENDERS {
            let lane = [
                ("transports", "tcp"),
                ("net_devices", "lo"),
                ("tag_offload", "off"),
            ];
            cluster.add(if sender == BY_TCP {
                &lane[..]
            } else {
                &settings
            });
            if is_on && sender < LATECOMER {
                cluster.switch(sender);
            }
        }
        let mut fates =
            earlier.map_or(vec![Fate::Unmatched; self.receives.len()], <[Fate]>::to_vec);
        let (mut sends, mut posted): (Vec<Request>, BTreeMap<usize, Posted>) = Default::default();
        for &action in &self.actions {
            match action {
                Action::Send(index) => {
                    let Message {
                        sender,
                        tag,
                        length,
                        immediate,
                        is_synchronous,
                    } = self.messages[index];
                    let options = immediate.map_or(SendOptions::new(), |data| {
                        SendOptions::new().immediate(data)
                    });
                    let options = if is_synchronous {
                        options.synchronous()
                    } else {
                        options
                    };
                    sends.push(cluster.send_with(sender, tag, length, options));
                }
                Action::Post(index) if fates[index] != Fate::Cancelled => {
                    let Receive {
                        source,
                        tag,
                        mask,
                        room,
                    } = self.receives[index];
                    let filter = Filter::tag(tag).mask(mask);
                    let filter =
                        source.map_or(filter, |source| filter.source(cluster.sources[source]));
                    posted.insert(index, cluster.post(filter, room));
                }
                Action::Cancel(index)
                    if is_on && cluster.workers[0].cancel(posted[&index].request).unwrap() =>
                {
                    fates[index] = Fate::Cancelled
                }
                Action::Greet(sender) => {
                    _ = cluster.workers[sender]
                        .routes(cluster.to_receiver[sender])
                        .unwrap()
                }
                Action::Progress(worker, times) => {
                    (0..times).for_each(|_| _ = cluster.workers[worker].progress())
                }
                _ => {}
            }
        }
        (0..SENDERS).for_each(|sender| cluster.settle(sender));
        for (&index, receive) in &posted {
            if fates[index] != Fate::Cancelled {
                fates[index] = self.fate(&mut cluster, index, receive);
            } else {
                assert_eq!(
                    cluster.result(0, receive.request).unwrap_err().kind(),
                    ErrorKind::Cancelled
                );
            }
        }
        let mut left = 0;
        while let Some((message, _)) = cluster.workers[0].claim(Filter::ANY).unwrap() {
            cluster.workers[0].release_message(message).unwrap();
            left += 1;
        }
        let matched = fates
            .iter()
            .filter(|fate| matches!(fate, Fate::Matched(_)))
            .count();
        assert_eq!(
            matched + left,
            self.messages.len(),
            "a message was lost or doubled"
        );
        for (message, send) in self.messages.iter().zip(sends) {
            cluster.result(message.sender, send).unwrap();
        }
        cluster.is_clean();
        for (&index, receive) in &posted {
            let bytes = match fates[index] {
                Fate::Matched(message) => {
                    pattern(self.messages[message].tag, self.messages[message].length)
                }
                _ => Vec::new(),
            };
            receive.holds(&bytes[..bytes.len().min(receive.room.len())]);
            drop(unsafe { Box::from_raw(receive.room) });
        }
        cluster
            .counts()
            .into_iter()
            .for_each(|(name, count)| *totals.entry(name).or_default() += count);
        fates
    }

    /// Every envelope has arrived, so a receive that can still be cancelled has no message.
    fn fate(&self, cluster: &mut Cluster, index: usize, posted: &Posted) -> Fate {
        cluster.workers[0].cancel(posted.request).unwrap();
        let (done, is_cut) = match cluster.result(0, posted.request) {
            Ok(done) => (done, false),
            Err(error) if error.kind() == ErrorKind::Cancelled => return Fate::Unmatched,
            Err(error) => (
                *error.completion().expect("only a truncation"),
                error.kind() == ErrorKind::Truncated,
            ),
        };
        let number = (done.tag & NUMBER) as usize;
        let message = &self.messages[number];
        assert!(
            self.receives[index].fits(message),
            "receive {index} got {message:?}"
        );
        assert_eq!(
            (done.source, done.tag, done.length, done.immediate, is_cut),
            (
                Some(cluster.sources[message.sender]),
                message.tag,
                message.length,
                message.immediate,
                message.length > posted.room.len()
            )
        );
        Fate::Matched(number)
    }

    /// No message and receive that fit each other were both passed over: one of them has a partner
    /// that may have come before the other.
    fn check_order(&self, fates: &[Fate]) {
        for (number, message) in self.messages.iter().enumerate() {
            let taker = fates.iter().position(|&fate| fate == Fate::Matched(number));
            for (index, receive) in self
                .receives
                .iter()
                .enumerate()
                .take(taker.unwrap_or(usize::MAX))
            {
                let is_excused = match fates[index] {
                    Fate::Cancelled => true,
                    Fate::Matched(other) => {
                        other < number || self.messages[other].sender != message.sender
                    }
                    Fate::Unmatched => false,
                };
                assert!(
                    is_excused || !receive.fits(message),
                    "message {number} passed over receive {index}: {fates:?}"
                );
            }
        }
    }
}

/// A few seeds of each sort, on another NIC than the model.
#[test]
#[ignore = "it takes its lane from MEMLANE_TRANSPORTS"]
fn chosen() {
    let command = Lane::Chosen.command(|_| {
        run(
            4,
            "additions removals expected_eager expected_rendezvous syncs",
            |seed, totals| {
                matches_as_software(seed, totals);
                for script in [Script::new(seed, true), Script::intrusion(seed)] {
                    script.check_order(&script.play(seed, None, totals));
                }
            },
        )
    });
    process::run("the races", command);
}

/// Each of the `wanted` counts must average more than one for each seed.
fn run(count: u64, wanted: &str, check: impl Fn(u64, &mut BTreeMap<String, u64>)) {
    let mut totals = BTreeMap::new();
    for seed in seeds(count) {
        // Shown only if the test fails.
        eprint!("seed {seed}\r");
        check(seed, &mut totals);
    }
    eprintln!("{totals:?}");

    for name in wanted.split(' ') {
        assert!(
            totals.get(name) > Some(&count) || seeds(count) != (0..count),
            "too few of {name}"
        );
    }
}

const EVERY_PATH: &str = "additions removals syncs expected_eager expected_rendezvous unexpected_eager \
    unexpected_rendezvous full lane order buffer";

fn matches_as_software(seed: u64, totals: &mut BTreeMap<String, u64>) {
    let script = Script::new(seed, false);
    let (on_nic, mut in_software) = (script.play(seed, None, totals), BTreeMap::new());
    assert_eq!(on_nic, script.play(seed, Some(&on_nic), &mut in_software));
    assert!(in_software.is_empty());
    script.check_order(&on_nic);
}

fn offload_gives_the_same_matches_as_software() {
    run(60, EVERY_PATH, matches_as_software);
}

fn contested_receives_keep_each_senders_order() {
    run(60, EVERY_PATH, |seed, totals| {
        let script = Script::new(seed, true);
        script.check_order(&script.play(seed, None, totals));
    });
}

fn a_new_sender_takes_receives_off_the_list_in_order() {
    run(150, "removals unexpected_eager", |seed, totals| {
        let script = Script::intrusion(seed);
        script.check_order(&script.play(seed, None, totals));
    });
}
