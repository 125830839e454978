//! When ranks disagree or leave, each gets an error with the cause. None hangs or gets wrong bytes.

use memlane::{Error, ErrorKind, HaloOptions, HaloSegment, ReduceOp};

use super::*;
use crate::harness::fails;

#[track_caller]
fn says(error: &Error, words: &str) {
    assert!(error.message().contains(words), "{error}");
}

#[test]
fn an_allgather_that_fails_or_misorders_the_ranks_is_refused() {
    isolated(|_| {
        threads(2, |rank, meeting| {
            let context = Layout::OneNode.context(rank);
            let swapped = |mine: &[u8], all: &mut [u8]| meeting.allgather(1 - rank, mine, all);
            let error = fails(
                Group::new(&context, rank, 2, swapped),
                ErrorKind::InvalidArgument,
            );
            says(&error, "rank 1 of 2 in place 0");
            let broken = |_: &[u8], _: &mut [u8]| Err(Error::new(ErrorKind::System, "no line"));
            says(
                &Group::new(&context, rank, 2, broken).unwrap_err(),
                "no line",
            );
            says(
                &Group::new(&context, 2, 2, broken).unwrap_err(),
                "no rank 2",
            );
        });
    });
}

#[test]
fn patterns_that_do_not_match_fail_on_both_sides_and_leave_the_group_working() {
    isolated(|_| {
        for layout in [Layout::OneNode, Layout::Apart] {
            ranks(2, layout, |mut group| {
                let (me, options) = (group.rank(), HaloOptions::new());
                let other = |count| [HaloSegment::new(1 - me, count)];
                let error = group.halo(&other(5), &other(5 + me), &options).unwrap_err();
                says(
                    &error,
                    "rank 0 sends segments of [5] items to rank 1, which expects [6]",
                );

                let unrequited = group.halo(&other(5)[me..], &[], &options);
                if me == 0 {
                    says(
                        unrequited.as_ref().unwrap_err(),
                        "rank 1 does not list rank 0",
                    );
                }
                group.barrier().unwrap();

                let kind = options.clone().memory(["host", "tape"][me], None);
                says(
                    &group.halo(&other(5), &other(5), &kind).unwrap_err(),
                    "\"tape\"",
                );

                let part = Part::in_ring(&group, 3);
                let mut halo = part.plan(&mut group, &options);
                part.round(&mut halo, 0, 8).unwrap();
            });
        }
    });
}

#[test]
fn item_sizes_that_differ_fail_the_whole_plan_with_that_cause() {
    isolated(|_| {
        // The odd one is smaller; it alone grows; all grow, but not alike.
        for (usual, odd) in [(8, 4), (8, 100), (50, 100)] {
            for layout in LAYOUTS {
                ranks(6, layout, |mut group| {
                    let part = Part::in_ring(&group, 20);
                    let mut halo = part.plan(&mut group, &HaloOptions::new());
                    part.round(&mut halo, 0, 8).unwrap();
                    group.barrier().unwrap();
                    let item_size = if part.rank == 2 { odd } else { usual };
                    let failed =
                        (1..6).find_map(|round| part.round(&mut halo, round, item_size).err());
                    says(&failed.unwrap(), "different item sizes");
                    says(&halo.send_buffer(8).unwrap_err(), "different item sizes");
                    group.barrier().unwrap();
                });
            }
        }
    });
}

#[test]
fn a_neighbour_that_destroys_its_plan_fails_only_the_rounds_that_it_left_out() {
    isolated(|_| {
        for layout in [Layout::OneNode, Layout::Apart] {
            ranks(2, layout, |mut group| {
                let part = Part::in_ring(&group, 20);
                let mut halo = part.plan(&mut group, &HaloOptions::new().in_place());
                part.start(&mut halo, 0, 8).unwrap();
                if part.rank == 1 {
                    halo.wait().unwrap();
                    drop(halo);
                    return (0..2).for_each(|_| group.barrier().unwrap());
                }
                group.barrier().unwrap();
                halo.wait().unwrap();
                part.verify(&halo, 0, 8);
                let error = fails(part.round(&mut halo, 1, 8), ErrorKind::PeerFailed);
                says(&error, "rank 1 has destroyed");
                group.barrier().unwrap();
            });
        }
    });
}

#[test]
fn reductions_that_differ_fail_on_every_rank() {
    isolated(|_| {
        for (odd, layout) in [0, 4, 3].into_iter().zip(LAYOUTS) {
            ranks(5, layout, |mut group| {
                let result = match group.rank() == odd {
                    true if odd == 3 => group.barrier(),
                    true => group.allreduce(&mut [1.0f64; 600], ReduceOp::Max),
                    false => group.allreduce(&mut [1i32], ReduceOp::Sum),
                };
                let error = result.unwrap_err();
                says(&error, "the sum of 1 i32");
                says(
                    &error,
                    if odd == 3 {
                        "a barrier"
                    } else {
                        "the max of 600 f64"
                    },
                );
                says(&group.barrier().unwrap_err(), "the same calls");
            });
        }
    });
}

#[test]
fn puts_to_a_plan_that_was_destroyed_leave_the_other_plans_working() {
    isolated(|_| {
        for count in [1, 1 << 17] {
            ranks(2, Layout::Apart, |mut group| {
                let part = Part::in_ring(&group, count);
                let [mut first, mut second] =
                    [(); 2].map(|()| part.plan(&mut group, &HaloOptions::new()));
                if part.rank == 0 {
                    group.barrier().unwrap();
                    fails(part.round(&mut first, 0, 8), ErrorKind::PeerFailed);
                } else {
                    drop(first);
                    group.barrier().unwrap();
                }
                group.barrier().unwrap();
                (0..3).for_each(|round| part.round(&mut second, round, 8).unwrap());
            });
        }
    });
}

/// Rank 0 fails while its socket to rank 1 is full, and then makes no call.
#[test]
fn a_failure_is_passed_on_from_behind_unsent_data() {
    isolated(|_| {
        threads(3, |rank, meeting| {
            let mut config = cases::config();
            config
                .set("transports", "tcp")
                .set("unexpected_limit", "1GiB");
            let mut group = meeting.join(&Context::with_config(&config).unwrap(), rank);
            let edges = [vec![(0, 1, 1000); 4000], vec![(2, 0, 1)]].concat();
            let mut halo = Part::of(rank, &edges).plan(&mut group, &HaloOptions::new());
            group.barrier().unwrap();
            let mut round = || halo.start(8).and_then(|()| halo.wait());
            if rank == 0 {
                says(&round().unwrap_err(), "rank 2 has destroyed");
            }
            if rank == 2 {
                drop(halo);
                return (0..2).for_each(|_| _ = meeting.barrier.wait());
            }
            meeting.barrier.wait();
            if rank == 1 {
                says(
                    &round().and_then(|()| round()).unwrap_err(),
                    "rank 2 has destroyed",
                );
            }
            meeting.barrier.wait();
        });
    });
}
