//! The course of a soak: rounds of work with kills, each followed by a rest. No process is killed
//! in a rest, so that nothing can end a hang there.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;

use crate::Args;
use crate::crew::{Crew, SURVIVORS};
use crate::exchange::Operation;
use crate::orders::{Counts, Order};

const LONGEST_ROUND: Duration = Duration::from_secs(15);
/// The longest time between two kills.
const KILL_INTERVAL_MS: u64 = 2000;

/// What a soak has not done yet, and must have to count.
fn missing(counts: &Counts, processes: u16) -> Vec<String> {
    let mut needed = vec![
        "kills",
        "exits",
        "deliveries",
        "done.close",
        "done.forced_close",
        "done.withdrawn",
        "failed_with_their_endpoint",
        "memory.host",
        "memory.allocated",
        "memory.cuda",
        "memory.rocm",
        "lane.shm.bytes",
        "lane.tcp/lo.bytes",
    ];
    if processes >= 16 {
        needed.extend(["lane.cuda_ipc.bytes", "lane.rocm_ipc.bytes"]);
    }
    let needed =
        (needed.into_iter().map(String::from)).chain(Operation::ALL.map(Operation::counter));
    needed
        .filter(|name| counts.get(name).is_none_or(|&count| count == 0))
        .collect()
}

pub fn run(args: &Args, seed: u64) -> Result<()> {
    let (slots, length) = (
        usize::from(args.processes),
        Duration::from_secs(args.seconds),
    );
    println!("{slots} processes for {length:?}, with seed {seed}; their GPUs are emulated");
    let (mut crew, mut random) = (Crew::new(args), Rng::with_seed(seed));
    for slot in 0..slots {
        crew.start(slot, random.u64(..))?;
    }
    crew.await_answers()?;

    let start = Instant::now();
    loop {
        round(&mut crew, &mut random, slots, LONGEST_ROUND.min(length / 3))?;
        let (time, counts) = (start.elapsed(), crew.counts());
        let done = Operation::ALL.map(|operation| counts.get(&operation.counter()).copied());
        let (done, kills): (u64, _) = (done.into_iter().flatten().sum(), counts["kills"]);
        println!(
            "{time:>4.0?}: {done} exchanges of at most {:.1?}, {kills} kills; at rest, at most {}",
            crew.longest, crew.growth
        );
        let missing = missing(&counts, args.processes);
        if time >= length && missing.is_empty() {
            break;
        }
        // A busy machine may need longer to get to everything.
        ensure!(
            time < length + 2 * args.patience(),
            "it never got to {missing:?}"
        );
    }
    crew.order(Order::Leave);
    crew.await_answers()?;

    for (name, count) in crew.counts() {
        println!("{name:28} {count:14}");
    }
    println!("No wrong byte, loss, hang or leak.");
    Ok(())
}

fn round(crew: &mut Crew, random: &mut Rng, slots: usize, length: Duration) -> Result<()> {
    crew.order(Order::Work);
    // The pauses are added up, not timed, so that the seed alone decides the kills.
    let mut left = length;
    loop {
        let pause = Duration::from_millis(random.u64(..KILL_INTERVAL_MS)).min(left);
        crew.watch(pause)?;
        left -= pause;
        let slot = random.usize(SURVIVORS..slots);
        crew.start(slot, random.u64(..))?;
        // Some die again while they start or first connect.
        if random.u8(..4) == 0 {
            crew.watch(Duration::from_millis(random.u64(..100)))?;
            crew.start(slot, random.u64(..))?;
        }
        if left.is_zero() {
            break;
        }
    }
    for order in [Order::Finish, Order::Rest] {
        crew.order(order);
        crew.await_answers()?;
    }
    crew.await_deliveries()
}
