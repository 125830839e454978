//! Groups of two processes, on each lane.

use std::time::Duration;

use memlane::{Endpoint, ErrorKind, HaloOptions, ReduceOp};
use rustix::process::Signal;

use super::*;
use crate::harness::{HOST, Rank, counting, fails};

const SLEEPY: cases::Case = HOST.with(&[("MEMLANE_YIELD_TIME", "0"), ("MEMLANE_SPIN_TIME", "0")]);

between_processes! {
    small_and_large_halos_arrive_and_values_are_reduced: HOST,
}

on_lanes! { [shm tcp]
    a_waiting_rank_sleeps_and_is_woken: SLEEPY,
    a_killed_neighbour_fails_the_wait_and_the_allreduce: HOST,
    a_forked_child_that_drops_everything_leaves_the_plan_alone: HOST,
}

fn join(rank: &mut Rank) -> Group {
    let allgather = |mine: &[u8], all: &mut [u8]| {
        rank.tell(mine);
        let mut parts = [mine.into(), rank.line.hear()];
        parts.rotate_left(rank.index);
        all.copy_from_slice(&parts.concat());
        Ok(())
    };
    Group::new(rank.context(), rank.index, 2, allgather).unwrap()
}

fn small_and_large_halos_arrive_and_values_are_reduced(rank: &mut Rank, _: Endpoint) {
    let mut group = join(rank);
    let part = Part::of(rank.index, &[(0, 1, 1), (0, 1, 5000), (1, 0, 2000)]);
    let mut halo = part.plan(&mut group, &HaloOptions::new());
    for (round, item_size) in [1, 8, 0, 100, 100, 100, 2].into_iter().enumerate() {
        part.round(&mut halo, round, item_size).unwrap();
        let mut sum = [round + rank.index].map(|value| value as u64);
        group.allreduce(&mut sum, ReduceOp::Sum).unwrap();
        assert_eq!(sum, [2 * round as u64 + 1]);
    }
}

/// A lost wake-up costs a tenth of a second, so losing them all would run out of time.
fn a_waiting_rank_sleeps_and_is_woken(rank: &mut Rank, _: Endpoint) {
    let mut group = join(rank);
    let part = Part::in_ring(&group, 1);
    let mut halo = part.plan(&mut group, &HaloOptions::new());
    for round in 0..4000 {
        part.round(&mut halo, round, 8).unwrap();
    }
    (0..4000).for_each(|_| group.barrier().unwrap());
    let before = counting::cpu_time();
    if rank.index == 1 {
        std::thread::sleep(Duration::from_millis(400));
    }
    part.round(&mut halo, 0, 8).unwrap();
    assert!(counting::cpu_time() - before < Duration::from_millis(100));
}

fn a_killed_neighbour_fails_the_wait_and_the_allreduce(rank: &mut Rank, _: Endpoint) {
    let mut group = join(rank);
    let part = Part::in_ring(&group, 50_000);
    let mut halo = part.plan(&mut group, &HaloOptions::new().in_place());
    group.barrier().unwrap();
    part.round(&mut halo, 0, 8).unwrap();
    rank.quiet_barrier();
    let Some(mut child) = rank.child.take() else {
        return drop(rank.line.hear());
    };
    child.signal(Signal::KILL);
    child.reap();
    part.verify(&halo, 0, 8);
    let errors = [part.round(&mut halo, 1, 8), group.barrier(), halo.check()];
    for result in errors {
        let error = fails(result, ErrorKind::PeerFailed);
        assert!(error.message().contains("rank 1"), "{error}");
    }
}

fn a_forked_child_that_drops_everything_leaves_the_plan_alone(rank: &mut Rank, _: Endpoint) {
    let mut group = join(rank);
    let part = Part::in_ring(&group, 10);
    let mut halo = part.plan(&mut group, &HaloOptions::new());
    group.barrier().unwrap();
    part.start(&mut halo, 0, 8).unwrap();
    crate::harness::process::forked(|| {
        for result in [halo.wait(), halo.synchronize(), group.barrier()] {
            fails(result, ErrorKind::InvalidArgument);
        }
        drop(unsafe { (std::ptr::read(&halo), std::ptr::read(&group)) });
    });
    halo.wait().unwrap();
    part.round(&mut halo, 1, 100).unwrap();
    group.barrier().unwrap();
}
