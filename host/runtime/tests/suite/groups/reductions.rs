//! Allreduce and barrier.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use memlane::{ReduceOp, Reducible};

use super::*;

/// Checks all three operations against the values that every rank must have had.
fn reduces<T: Reducible + PartialOrd + std::fmt::Debug>(
    group: &mut Group,
    count: usize,
    value: fn(usize) -> T,
    add: fn(T, T) -> T,
) {
    let of = |rank| (0..count).map(move |index| value(random(rank, index, 1 << 31)));
    let operations: [(_, &dyn Fn(T, T) -> T); 3] = [
        (ReduceOp::Sum, &add),
        (ReduceOp::Min, &|a, b| if a < b { a } else { b }),
        (ReduceOp::Max, &|a, b| if a > b { a } else { b }),
    ];
    for (op, combine) in operations {
        let mut values = Vec::from_iter(of(group.rank()));
        group.allreduce(&mut values, op).unwrap();
        let fold = |all: Vec<T>, rank| {
            Vec::from_iter(all.into_iter().zip(of(rank)).map(|(a, b)| combine(a, b)))
        };
        assert_eq!(
            values,
            (1..group.size()).fold(of(0).collect(), fold),
            "{op:?}"
        );
    }
}

#[test]
fn every_type_operation_and_count_is_right_for_every_size() {
    isolated(|_| {
        for size in [1, 2, 3, 4, 7] {
            ranks(size, Layout::Mixed, |mut group| {
                for count in [0, 1, 7, 510, 1021] {
                    let group = &mut group;
                    reduces(group, count, |n| (2 * n) as i32, i32::wrapping_add);
                    reduces(group, count, |n| (2 * n) as u32, u32::wrapping_add);
                    reduces(group, count, |n| (n << 33) as i64, i64::wrapping_add);
                    reduces(group, count, |n| (n << 33) as u64, u64::wrapping_add);
                    // These sums are exact in any order.
                    reduces(group, count, |n| (n % 999) as f32 - 500.5, |a, b| a + b);
                    reduces(group, count, |n| n as f64 - 1e9, |a, b| a + b);
                }
            });
        }
    });
}

#[test]
fn inexact_sums_and_nans_give_the_same_bits_on_every_rank_run_and_lane() {
    isolated(|_| {
        let of = |rank: usize| {
            let scale = |index| 10f64.powi(random(rank + 50, index, 30) as i32 - 15);
            let value = |index| (random(rank, index, 2001) as f64 - 1000.0) * scale(index);
            let mut values = Vec::from_iter((0..64).map(value));
            values[0] = if rank.is_multiple_of(2) { 0.0 } else { -0.0 };
            values[1] = f64::from_bits(f64::NAN.to_bits() + rank as u64);
            values[2] = if rank == 4 { f64::NAN } else { 1.0 };
            values
        };
        let run = |(seed, layout)| {
            ranks(6, layout, |mut group| {
                [ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max].map(|op| {
                    let delay = random(seed, group.rank() + 8 * op as usize, 3000);
                    std::thread::sleep(Duration::from_micros(delay as u64));
                    let mut values = of(group.rank());
                    group.allreduce(&mut values, op).unwrap();
                    assert!(values[2].is_nan());
                    Vec::from_iter(values.into_iter().map(f64::to_bits))
                })
            })
        };
        let results = Vec::from_iter(LAYOUTS.into_iter().enumerate().flat_map(run));
        assert!(results.iter().all(|result| *result == results[0]));
        // The order does matter for these values.
        let in_order = |index| (0..6).map(|rank| of(rank)[index]).sum::<f64>().to_bits();
        assert!((3..64).any(|index| in_order(index) != results[0][0][index]));
    });
}

#[test]
fn nobody_leaves_a_barrier_before_everybody_has_come() {
    isolated(|_| {
        for layout in LAYOUTS {
            let arrivals = AtomicUsize::new(0);
            ranks(5, layout, |mut group| {
                for round in 1..=200 {
                    if round <= 5 && round - 1 == group.rank() {
                        std::thread::sleep(Duration::from_millis(10));
                    }
                    arrivals.fetch_add(1, Ordering::SeqCst);
                    group.barrier().unwrap();
                    assert!(arrivals.load(Ordering::SeqCst) >= 5 * round);
                }
            });
        }
    });
}
