//! Several groups of one context, which share its connections.

use memlane::{ErrorKind, HaloOptions, ReduceOp};

use super::*;
use crate::harness::fails;

fn sum(group: &mut Group, value: usize) -> usize {
    let mut values = [value as u64];
    group.allreduce(&mut values, ReduceOp::Sum).unwrap();
    values[0] as usize
}

#[test]
fn descriptors_do_not_grow_with_groups_or_plans() {
    isolated(|_| {
        for layout in LAYOUTS {
            threads(3, |rank, meeting| {
                let (context, mut kept) = (layout.context(rank), Vec::new());
                let mut descriptors_after = |more: usize| {
                    for _ in 0..more {
                        let mut group = meeting.join(&context, rank);
                        let part = Part::in_ring(&group, 50);
                        let mut halo = part.plan(&mut group, &HaloOptions::new());
                        part.round(&mut halo, kept.len(), 8).unwrap();
                        assert_eq!(sum(&mut group, rank), 3);
                        kept.push((group, halo));
                    }
                    // The ranks take turns, since a listing is itself a descriptor.
                    let turns = (0..3).filter_map(|turn| {
                        meeting.barrier.wait();
                        (turn == rank).then(|| std::fs::read_dir("/proc/self/fd").unwrap().count())
                    });
                    let count: usize = turns.sum();
                    meeting.barrier.wait();
                    count
                };
                // The first blocks of mappable memory have a file each, and later ones share.
                let few = descriptors_after(12);
                assert_eq!(descriptors_after(30), few, "{layout:?}");
            });
        }
    });
}

/// Rank 0 has had a group that the others lack, and the second group numbers them backwards.
#[test]
fn groups_with_other_members_and_numbers_keep_their_traffic_apart() {
    isolated(|_| {
        for layout in LAYOUTS {
            threads(3, |rank, meeting| {
                let context = layout.context(rank);
                let alone = |mine: &[u8], all: &mut [u8]| {
                    all.copy_from_slice(mine);
                    Ok(())
                };
                let _own = (rank == 0).then(|| Group::new(&context, 0, 1, alone).unwrap());
                let mut groups = [rank, 2 - rank].map(|place| meeting.join(&context, place));
                let parts = [0, 1].map(|nth| Part::in_ring(&groups[nth], 10 + 9000 * nth));
                let mut halos =
                    [0, 1].map(|nth| parts[nth].plan(&mut groups[nth], &HaloOptions::new()));
                for round in 0..6 {
                    for nth in [0, 1] {
                        parts[nth]
                            .start(&mut halos[nth], 2 * round + nth, 4 + round)
                            .unwrap();
                        assert_eq!(sum(&mut groups[nth], round + nth), 3 * (round + nth));
                    }
                    for nth in [1, 0] {
                        halos[nth].wait().unwrap();
                        parts[nth].verify(&halos[nth], 2 * round + nth, 4 + round);
                    }
                }
            });
        }
    });
}

#[test]
fn a_rank_that_leaves_one_group_fails_that_group_and_no_other() {
    isolated(|_| {
        for layout in [Layout::OneNode, Layout::Apart] {
            threads(2, |rank, meeting| {
                let context = layout.context(rank);
                let [mut left, mut kept] = [(); 2].map(|()| meeting.join(&context, rank));
                left.barrier().unwrap();
                if rank == 0 {
                    drop(left);
                } else {
                    fails(left.barrier(), ErrorKind::PeerFailed);
                }
                assert_eq!(sum(&mut kept, rank + 1), 3);
            });
        }
    });
}
