//! `cargo xtask bench`: the installed Memlane beside UCX and the machine's limit, in alternating
//! rounds on two pinned cores. A missed target is shown, and is not an error; a failed run is.

mod client;
mod mpi;
mod plot;
mod process;
mod report;
mod rows;
mod runner;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Result, anyhow, bail, ensure};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde_json::json;

use crate::{install, workspace};
use report::Outcome;
use rows::{Row, Run, Unit};
use runner::Runner;

#[derive(clap::Args)]
pub struct Args {
    /// The rows to run. `*` at either end of a name stands for anything. [default: all but the sweep]
    rows: Vec<String>,
    /// Also run every size from 1 B to 64 MiB: the rows `sweep_*`.
    #[arg(long)]
    sweep: bool,
    /// Print the names of the rows, and run nothing.
    #[arg(long)]
    list: bool,
    /// How often each program runs in each row.
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Roughly how long each run measures.
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    milliseconds: u32,
    /// The two CPUs [default: the first two that are allowed and share no core]
    #[arg(long, value_name = "CPU,CPU", value_delimiter = ',')]
    cpus: Vec<usize>,
    /// Where the results go. The picture of a sweep goes beside them. [default: target/bench/results.json]
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Cargo's profile.
    #[arg(long, default_value = "release")]
    profile: String,
}

fn matches(pattern: &str, name: &str) -> bool {
    let middle = pattern.trim_matches('*');
    match (pattern.starts_with('*'), pattern.ends_with('*')) {
        (true, true) => name.contains(middle),
        (true, false) => name.ends_with(middle),
        (false, true) => name.starts_with(middle),
        (false, false) => name == middle,
    }
}

fn select(args: &Args) -> Result<Vec<Row>> {
    let is_named = |row: &Row| args.rows.iter().any(|pattern| matches(pattern, &row.name));
    let names_sweep = args.rows.iter().any(|pattern| pattern.starts_with("sweep"));
    let standard = rows::standard()
        .into_iter()
        .filter(|row| args.rows.is_empty() || is_named(row));
    let sweep = rows::sweep()
        .into_iter()
        .filter(|row| args.sweep || names_sweep && is_named(row));
    let rows: Vec<_> = standard.chain(sweep).collect();
    for pattern in &args.rows {
        ensure!(
            rows.iter().any(|row| matches(pattern, &row.name)),
            "no row is named {pattern}; see --list"
        );
    }
    Ok(rows)
}

fn cpus(given: &[usize]) -> Result<[usize; 2]> {
    if !given.is_empty() {
        return given
            .try_into()
            .map_err(|_| anyhow!("--cpus takes two CPUs"));
    }
    let allowed = sched_getaffinity(None)?;
    let allowed: Vec<_> = (0..CpuSet::MAX_CPU)
        .filter(|&cpu| allowed.is_set(cpu))
        .collect();
    let [first, second, ..] = allowed[..] else {
        bail!("the benchmark needs two CPUs");
    };
    let core = |cpu| {
        fs::read(format!(
            "/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings"
        ))
        .ok()
    };
    Ok([
        first,
        allowed
            .into_iter()
            .find(|&cpu| core(cpu) != core(first))
            .unwrap_or(second),
    ])
}

fn cpu_model() -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    model.map_or(env::consts::ARCH, |(_, model)| model).into()
}

/// Runs the row's programs in turn, in the opposite order each round.
fn measure<'a>(runner: &mut Runner, row: &'a Row, rounds: u32) -> Result<Outcome<'a>> {
    let rivals = row.rivals.iter().map(|rival| rival.run);
    let mut runs: Vec<_> = [row.run].into_iter().chain(rivals).enumerate().collect();
    let mut samples = vec![Vec::new(); runs.len()];
    // Memory and instructions do not vary.
    let is_timed = !matches!(row.unit, Unit::Bytes | Unit::Instructions);
    let mut line_times = Vec::new();
    for _ in 0..if is_timed { rounds } else { 1 } {
        let mut times = Vec::new();
        for &(index, run) in &runs {
            times.extend(is_timed.then(|| runner.line_time()).transpose()?);
            samples[index].push(runner.measure(run, row.single_copy)?);
        }
        times.extend(is_timed.then(|| runner.line_time()).transpose()?);
        line_times.push(times);
        runs.reverse();
    }
    Ok(Outcome {
        row,
        samples,
        line_times,
    })
}

pub fn run(args: Args) -> Result<()> {
    let rows = select(&args)?;
    if args.list {
        rows.iter().for_each(|row| println!("{}", row.name));
        return Ok(());
    }
    let (cpus, folder) = (cpus(&args.cpus)?, workspace::target_dir()?.join("bench"));
    fs::create_dir_all(&folder)?;
    let file = args.json.unwrap_or(folder.join("results.json"));
    let only_counts = (rows.iter()).all(|row| matches!(row.unit, Unit::Instructions));
    let prefix = match only_counts {
        true => install::library_locally(&args.profile),
        false => install::locally(&args.profile),
    };
    let mut runner = Runner::new(prefix?, folder, cpus, f64::from(args.milliseconds) / 1e3);
    runner.prepare(Run::Limit("line", 8))?;
    for row in &rows {
        runner.prepare(row.run)?;
        row.rivals
            .iter()
            .try_for_each(|rival| runner.prepare(rival.run))?;
    }

    // Settings in the environment are passed on, to try them out, so the record names them.
    let variables = env::vars_os()
        .map(|(name, value)| (name.display().to_string(), value.display().to_string()));
    let settings: BTreeMap<_, _> = variables
        .filter(|(name, _)| name.starts_with("MEMLANE_") || name.starts_with("UCX_"))
        .collect();
    println!(
        "{}, CPUs {cpus:?}, {} build, medians of {} rounds",
        cpu_model(),
        args.profile,
        args.rounds
    );
    settings
        .iter()
        .for_each(|(name, value)| println!("{name}={value}"));
    println!(
        "A ratio over 1 is in Memlane's favour. Near and far are the rounds in which a cache line \
         always took less, or always more, than {:.0} ns.\n\n{}",
        report::FAR * 1e9,
        report::heading()
    );
    let (mut results, mut failed) = (Vec::new(), Vec::new());
    for row in &rows {
        match measure(&mut runner, row, args.rounds) {
            Ok(outcome) => {
                println!("{}", outcome.lines());
                results.push(outcome);
            }
            Err(error) => {
                println!("{:28}failed: {error:#}", row.name);
                failed.push(row.name.as_str());
            }
        }
    }
    let all = json!({
        "cpu_model": cpu_model(),
        "cpus": cpus,
        "kernel": rustix::system::uname().release().to_string_lossy(),
        "profile": args.profile,
        "settings": settings,
        "rows": Vec::from_iter(results.iter().map(Outcome::to_json)),
        "failed": failed,
    });
    fs::write(&file, format!("{all:#}\n"))?;
    println!("\nWrote {}", file.display());
    if let Some(picture) = plot::svg(
        &format!("Tagged messages over shared memory, {}", cpu_model()),
        &results,
    )? {
        let file = file.with_extension("svg");
        fs::write(&file, picture)?;
        println!("Wrote {}", file.display());
    }
    ensure!(
        failed.is_empty(),
        "these rows failed: {}",
        failed.join(", ")
    );
    Ok(())
}
