//! Halo plans in host memory.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use memlane::{ErrorKind, HaloMethod, HaloOptions, HaloSegment, ReduceOp};

use super::*;
use crate::harness::{counting, fails};

fn both_ways() -> [HaloOptions; 2] {
    [HaloOptions::new(), HaloOptions::new().in_place()]
}

/// Edges are one-way, repeated, empty, to the rank itself, or large. The last rank has none.
#[test]
fn random_patterns_deliver_every_byte_while_the_item_size_changes() {
    isolated(|_| {
        for (seed, layout) in LAYOUTS.repeat(2).into_iter().enumerate() {
            let count = |edge| [0, 1, 7, 300, 9000][random(seed + 200, edge, 5)];
            let edge = |at| (random(seed, at, 5), random(seed + 100, at, 5), count(at));
            let edges = Vec::from_iter((0..14).map(edge));
            ranks(6, layout, |mut group| {
                let part = Part::of(group.rank(), &edges);
                let mut halos = both_ways().map(|options| part.plan(&mut group, &options));
                for round in 0..24 {
                    let item_size = random(seed, round, 3 + 2 * round);
                    // The two plans overlap, and are waited for in the other order.
                    for (index, halo) in halos.iter_mut().enumerate() {
                        part.start(halo, 2 * round + index, item_size).unwrap();
                    }
                    for (index, halo) in halos.iter_mut().enumerate().rev() {
                        halo.wait().unwrap();
                        part.verify(halo, 2 * round + index, item_size);
                    }
                }
            });
        }
    });
}

#[test]
fn a_sender_that_receives_nothing_does_not_overrun_a_slow_reader() {
    isolated(|_| {
        for layout in [Layout::OneNode, Layout::Apart] {
            ranks(3, layout, |mut group| {
                let part = Part::of(group.rank(), &[(0, 1, 500), (0, 2, 500)]);
                for options in both_ways() {
                    let mut halo = part.plan(&mut group, &options);
                    for round in 0..12 {
                        let item_size = 8 + round / 8 * 100;
                        part.round(&mut halo, round, item_size).unwrap();
                        if part.rank == 1 {
                            sleep(Duration::from_millis(4));
                            part.verify(&halo, round, item_size);
                        }
                    }
                }
            });
        }
    });
}

#[test]
fn each_neighbour_gets_its_own_route_and_the_buffers_keep_to_two_addresses() {
    isolated(|_| {
        ranks(4, Layout::Mixed, |mut group| {
            let (me, part) = (group.rank(), Part::in_ring(&group, 100));
            let [mut halo, in_place] = both_ways().map(|options| part.plan(&mut group, &options));
            for (halo, if_mapped) in [(&halo, HaloMethod::Copy), (&in_place, HaloMethod::InPlace)] {
                let routes = halo.routes().unwrap().routes;
                assert_eq!(routes.len(), 2);
                for route in routes {
                    let is_mapped = me != 1 && route.rank != 1;
                    let (method, lane) = match is_mapped {
                        true => (if_mapped, "shm"),
                        false => (HaloMethod::Put, "tcp/lo"),
                    };
                    assert_eq!(
                        (route.method, &route.lanes[..]),
                        (method, &[lane.into()][..])
                    );
                    assert_eq!(route.note.is_empty(), is_mapped, "{route:?}");
                }
            }
            let (mut sends, mut receives) = (BTreeSet::new(), BTreeSet::new());
            for (round, item_size) in [8, 1, 5, 8, 3, 2].into_iter().enumerate() {
                sends.insert(halo.send_buffer(item_size).unwrap());
                part.round(&mut halo, round, item_size).unwrap();
                let whole = halo.receive_buffer().unwrap();
                assert_eq!(
                    halo.received(1).unwrap(),
                    whole.wrapping_add(100 * item_size)
                );
                receives.insert(whole);
            }
            assert!(sends.len() == 2 && receives.len() <= 2);
        });
    });
}

#[test]
fn growing_involves_only_neighbours() {
    isolated(|_| {
        threads(3, |rank, meeting| {
            let mut group = meeting.join(&Layout::OneNode.context(rank), rank);
            let part = Part::of(rank, &[(0, 1, 10), (1, 0, 3)]);
            let mut halo = part.plan(&mut group, &HaloOptions::new());
            // Rank 2 makes no call meanwhile.
            for round in (0..12).filter(|_| rank < 2) {
                part.round(&mut halo, round, 1 << round).unwrap();
            }
            meeting.barrier.wait();
        });
    });
}

/// Each rank sends two segments, which between nodes are single frames, streamed, or many frames.
#[test]
fn a_round_has_no_allocation_matching_or_rendezvous() {
    isolated(|_| {
        let cases = [
            ("shm", 100),
            ("tcp", 100),
            ("tcp", 20_000),
            ("tcp", 200_000),
            ("minimal", 20_000),
        ];
        for (transports, count) in cases {
            let repeats = if count > 100 { 20 } else { 200 };
            threads(2, |rank, meeting| {
                // Without sleeping, there is nobody to wake.
                let mut config = cases::config();
                config
                    .set("transports", transports)
                    .set("yield_time", "100s");
                let mut group = meeting.join(&Context::with_config(&config).unwrap(), rank);
                let part = Part::in_ring(&group, count);
                let mut halo = part.plan(&mut group, &HaloOptions::new());
                let allocations = |step: &mut dyn FnMut()| {
                    let before = counting::allocations();
                    (0..repeats).for_each(|_| step());
                    counting::allocations() - before
                };
                // The worker's housekeeping may allocate once, at any time.
                let fewest = |step: &mut dyn FnMut()| allocations(step).min(allocations(step));
                let mut reduce = || group.allreduce(&mut [1.0], ReduceOp::Sum).unwrap();
                allocations(&mut reduce);
                assert_eq!(fewest(&mut reduce), 0);
                let mut round = || {
                    halo.send_buffer(8).unwrap();
                    halo.start(8).and_then(|()| halo.wait()).unwrap();
                };
                allocations(&mut round);
                let before = group.counters();
                let allocations = fewest(&mut round);
                let mut moved = group.counters();
                moved.retain(|name, count| before.get(name) != Some(count));
                part.round(&mut halo, 0, 8).unwrap();
                meeting.barrier.wait();
                assert_eq!(allocations, 0, "{count} items by {transports}");
                let added = |name: &str| moved.get(name).map_or(0, |now| now - before[name]);
                let bytes = (2 * repeats * 2 * count * 8) as u64;
                let is_slow = |name: &String| {
                    ["rendezvous", "unexpected", "fallback"]
                        .iter()
                        .any(|word| name.contains(word))
                };
                assert!(!moved.keys().any(is_slow), "{moved:?}");
                assert!(count == 100 || added("sent.eager.messages") == 0);
                match (transports, count) {
                    ("shm", _) => {
                        let names = ["lane.shm.bytes", "received.halo_mapped.bytes"];
                        assert_eq!(Vec::from_iter(moved.keys()), names);
                        assert_eq!(added(names[1]), bytes);
                    }
                    // A frame that the lane has no room for at once is counted as pushed.
                    (_, 100) => assert_eq!(
                        added("sent.eager.bytes") + added("sent.push_frames.bytes"),
                        bytes
                    ),
                    ("tcp", _) => assert_eq!(added("sent.push_direct.bytes"), bytes),
                    _ => assert_eq!(added("sent.push_frames.bytes"), bytes),
                }
            });
        }
    });
}

/// Rank 1 takes nothing until rank 2 has all of rank 0's round, and rank 0 lists rank 1 first.
#[test]
fn a_neighbour_that_is_late_does_not_hold_up_the_others() {
    isolated(|_| {
        let has_ended = Barrier::new(2);
        ranks(3, Layout::Apart, |mut group| {
            let part = Part::of(
                group.rank(),
                &[(0, 1, 2_000_000), (0, 2, 300_000), (0, 2, 300_000)],
            );
            let mut halo = part.plan(&mut group, &HaloOptions::new());
            part.round(&mut halo, 0, 8).unwrap();
            if part.rank == 1 {
                has_ended.wait();
            }
            part.round(&mut halo, 1, 8).unwrap();
            if part.rank == 2 {
                has_ended.wait();
            }
        });
    });
}

/// Rank 0 waits between start and wait, as in MPI, for the ranks that first end the round.
#[test]
fn a_round_goes_on_while_a_rank_waits_elsewhere() {
    isolated(|_| {
        for layout in [Layout::Apart, Layout::Mixed] {
            let elsewhere = Barrier::new(3);
            ranks(3, layout, |mut group| {
                for count in [1, 3000, 1_000_000] {
                    let part = Part::in_ring(&group, count);
                    let mut halo = part.plan(&mut group, &HaloOptions::new());
                    for round in 0..4 {
                        // The last round follows a pause, in which all has come to rest.
                        sleep(Duration::from_millis(if round == 3 { 100 } else { 0 }));
                        let is_away = part.rank == round % 3;
                        part.start(&mut halo, round, 8).unwrap();
                        is_away.then(|| elsewhere.wait());
                        halo.wait().unwrap();
                        (!is_away).then(|| elsewhere.wait());
                        part.verify(&halo, round, 8);
                    }
                }
            });
        }
    });
}

#[test]
fn only_plans_that_put_have_a_thread_and_those_of_a_group_share_it() {
    isolated(|_| {
        for (layout, expected) in [(Layout::OneNode, 0), (Layout::Apart, 2)] {
            threads(2, |rank, meeting| {
                let mut group = meeting.join(&layout.context(rank), rank);
                let count = || {
                    meeting.barrier.wait();
                    // A thread that was joined is listed for a moment more.
                    sleep(Duration::from_millis(100));
                    let count = std::fs::read_dir("/proc/self/task").unwrap().count();
                    meeting.barrier.wait();
                    count
                };
                let (before, part) = (count(), Part::in_ring(&group, 100));
                let mut halos = both_ways().map(|options| part.plan(&mut group, &options));
                for halo in &mut halos {
                    part.round(halo, 0, 8).unwrap();
                }
                assert_eq!(count(), before + expected);
                drop(halos);
                assert_eq!(count(), before);
            });
        }
    });
}

/// One rank destroys its plans while the other makes no call, so every farewell and receipt waits.
#[test]
fn destroying_many_plans_costs_in_proportion() {
    isolated(|_| {
        let cost = |plans: usize, is_reversed: bool| {
            let costs = threads(2, |rank, meeting| {
                let mut group = meeting.join(&Layout::Apart.context(rank), rank);
                let part = Part::in_ring(&group, 1);
                let plan = |_| part.plan(&mut group, &HaloOptions::new());
                let mut halos = Vec::from_iter((0..plans).map(plan));
                if is_reversed {
                    halos.reverse();
                }
                meeting.barrier.wait();
                (rank == 1).then(|| meeting.barrier.wait());
                let before = counting::cpu_time();
                drop(halos);
                let cost = counting::cpu_time() - before;
                (rank == 0).then(|| meeting.barrier.wait());
                meeting.barrier.wait();
                cost
            });
            costs.into_iter().sum::<Duration>()
        };
        for is_reversed in [false, true] {
            let (few, many) = (cost(300, is_reversed), cost(3000, is_reversed));
            assert!(many < 30 * few, "{few:?}, then {many:?}");
        }
    });
}

#[test]
fn groups_and_plans_are_independent_of_each_other() {
    isolated(|_| {
        threads(3, |rank, meeting| {
            let context = Layout::Mixed.context(rank);
            let (mut first, mut second) =
                (meeting.join(&context, rank), meeting.join(&context, rank));
            let parts = [Part::in_ring(&first, 40), Part::in_ring(&second, 7)];
            let mut outliving = parts[0].plan(&mut first, &HaloOptions::new());
            drop(first);
            let descriptors = || {
                meeting.barrier.wait();
                let count = std::fs::read_dir("/proc/self/fd").unwrap().count();
                meeting.barrier.wait();
                count
            };
            let mut counts = Vec::new();
            for round in 0..40 {
                let mut brief = parts[1].plan(&mut second, &HaloOptions::new());
                parts[1].round(&mut brief, round, 8).unwrap();
                parts[0].round(&mut outliving, round + 100, 8).unwrap();
                counts.push(descriptors());
            }
            assert!(counts[39] <= counts[5] + 6, "{counts:?}");
        });
    });
}

#[test]
fn calls_out_of_turn_are_refused_and_change_nothing() {
    isolated(|_| {
        ranks(2, Layout::OneNode, |mut group| {
            let refused = |result: memlane::Result<()>, words: &str| {
                let error = fails(result, ErrorKind::InvalidArgument);
                assert!(error.message().contains(words), "{error}");
            };
            let (part, options) = (Part::in_ring(&group, 5), HaloOptions::new());
            let (absent, huge) = (
                [HaloSegment::new(2, 1)],
                [HaloSegment::new(0, usize::MAX); 2],
            );
            refused(group.halo(&absent, &[], &options).map(drop), "names rank 2");
            refused(group.halo(&[], &huge, &options).map(drop), "larger");
            let tape = HaloOptions::new().memory("tape", None);
            fails(group.halo(&[], &[], &tape), ErrorKind::Unsupported);

            let mut halo = part.plan(&mut group, &options.in_place());
            refused(halo.wait(), "not started");
            refused(halo.received(0).map(drop), "there is none");
            refused(halo.start(9), "without its send buffer");
            refused(halo.send_buffer(usize::MAX / 2).map(drop), "larger");
            part.start(&mut halo, 0, 8).unwrap();
            refused(halo.start(8), "during another");
            refused(halo.send_buffer(8).map(drop), "during a round");
            refused(halo.received(0).map(drop), "there is none");
            halo.wait().unwrap();
            refused(halo.received(2).map(drop), "no segment 2");
            refused(halo.receive_buffer().map(drop), "in-place");
            part.verify(&halo, 0, 8);
            part.round(&mut halo, 1, 8).unwrap();
        });
    });
}
