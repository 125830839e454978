//! `memlane perf`: the tests of `ucx_perftest`, with the same work, windows and way of counting.

mod clock;
mod control;
mod halo;
mod messages;
mod one_sided;
mod payload;
mod plan;
mod plot;
mod report;
mod round;
mod session;
mod window;
mod wireup;

use std::io::{Write, stdout};
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish};
use memlane::{Context, Worker};

use crate::Usage;
use control::Control;
use plan::{Buffers, Memory, Plan, Test};
use plot::Plot;
use report::Measurement;
use session::{Length, Session};
use wireup::Partner;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// The server. Without it or --pair, this is the server, and takes the test from its client.
    host: Option<String>,
    /// Start both sides on this machine.
    #[arg(long, conflicts_with_all = ["host", "bind"])]
    pair: bool,
    /// The test.
    #[arg(short, long, value_enum, default_value_t = Test::TagLat)]
    test: Test,
    /// Message sizes, such as 8 or 64k,1M [default: each power of two up to 16M]
    #[arg(short, long, value_delimiter = ',', value_parser = plan::parse_size, action = clap::ArgAction::Set)]
    size: Vec<usize>,
    /// Iterations [default: a million, or fewer if that would take long]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    iterations: Option<u64>,
    /// Iterations before the timed ones, at most a tenth of those [default: 10000]
    #[arg(short, long, value_name = "N")]
    warm_up: Option<u64>,
    /// Operations in flight [default: 32 for the `_bw` tests, else 1]
    #[arg(short = 'O', long, value_name = "N")]
    outstanding: Option<usize>,
    /// The CPUs to run on. With --pair: the client's, then the server's.
    #[arg(short, long, value_name = "CPU[,CPU]", value_delimiter = ',', action = clap::ArgAction::Set)]
    cpu: Vec<usize>,
    /// The memory of send buffers, then of receive buffers: host, cuda, cuda-managed, rocm,
    /// rocm-managed or a plugin's kind. `cuda:1` names a device.
    #[arg(short, long, value_name = "KIND[,KIND]", value_delimiter = ',', default_value = "host", action = clap::ArgAction::Set)]
    memory: Vec<Memory>,
    /// Where buffers come from [default: memlane for puts, gets and atomics, else malloc]
    #[arg(long, value_enum)]
    buffers: Option<Buffers>,
    /// The server's TCP port; 0 lets it pick one.
    #[arg(short, long, default_value_t = 13337)]
    port: u16,
    /// The address on which the server waits [default: all]
    #[arg(long, value_name = "ADDRESS", conflicts_with = "host")]
    bind: Option<IpAddr>,
    /// Rewrite and check every payload. The time for that is counted.
    #[arg(long)]
    verify: bool,
    /// Print one line of JSON for each size.
    #[arg(long)]
    json: bool,
    /// Also draw the figures against the size, as an SVG picture.
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// `ucx_perftest` flags that ask for what is always so: final figures only, peer failure
    /// handled, and either IP version.
    #[arg(short = 'f', short_aliases = ['e', '6'], hide = true)]
    _always: bool,
    /// Be the server of a --pair, which speaks on standard input.
    #[arg(long, hide = true)]
    partner: bool,
}

impl Args {
    fn plans(&self) -> Result<Vec<Plan>> {
        ensure!(
            self.memory.len() <= 2,
            Usage("-m takes one kind of memory, or two".into())
        );
        ensure!(
            !self.pair || self.cpu.len() <= 2,
            Usage("with --pair, -c takes one CPU, or two".into())
        );
        let test = self.test;
        let sizes = match &self.size[..] {
            [] if test.is_atomic() => vec![4, 8],
            [] => (0..=24).map(|power| 1 << power).collect(),
            sizes => sizes.to_vec(),
        };
        let usual = if test.is_one_sided() {
            Buffers::Memlane
        } else {
            Buffers::Malloc
        };
        let plan = |size| Plan {
            test,
            size,
            window: self
                .outstanding
                .filter(|&window| window > 0)
                .unwrap_or(test.default_window()),
            send_memory: self.memory[0].clone(),
            receive_memory: self.memory[self.memory.len() - 1].clone(),
            buffers: self.buffers.unwrap_or(usual),
            verify: self.verify,
        };
        sizes
            .into_iter()
            .map(plan)
            .map(|plan| plan.check().map(|()| plan))
            .collect()
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let plans = args.plans()?;
    if args.partner {
        // The client says what went wrong, once.
        let mut control = Partner::inherited()?;
        let worker = wireup::pin(&args.cpu).and_then(|()| Ok(wireup::local_context()?.worker()?));
        let served = worker
            .map_err(|error| control.share(error))
            .and_then(|mut worker| serve(&mut control, &mut worker));
        return Ok(if served.is_ok() {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        });
    }
    if args.pair {
        // Trying the server's CPU here makes a wrong one a mistake of usage.
        wireup::pin(&args.cpu[args.cpu.len().saturating_sub(1)..])?;
        wireup::pin(&args.cpu[..args.cpu.len().min(1)])?;
        let mut worker = wireup::local_context()?.worker()?;
        let (partner, mut control) = Partner::start(args.cpu.last().copied())?;
        lead(&mut control, &mut worker, plans, &args).map_err(|error| control.share(error))?;
        drop(worker);
        partner.finish()?;
    } else {
        wireup::pin(&args.cpu)?;
        let mut worker = Context::new()?.worker()?;
        if let Some(host) = &args.host {
            let mut control = wireup::connect(host, args.port)?;
            lead(&mut control, &mut worker, plans, &args).map_err(|error| control.share(error))?;
        } else {
            serve(&mut wireup::accept(args.bind, args.port)?, &mut worker)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn serve(control: &mut Control, worker: &mut Worker) -> Result<()> {
    let served = Session::open(control, worker, false).and_then(Session::serve);
    served.map_err(|error| control.share(error))
}

fn lead(control: &mut Control, worker: &mut Worker, plans: Vec<Plan>, args: &Args) -> Result<()> {
    let mut plot = args
        .plot
        .as_deref()
        .map(|file| Plot::new(file, &plans))
        .transpose()?;
    let mut session = Session::open(control, worker, true)?;
    let is_sweep = plans.len() > 1;
    let length = Length {
        iterations: args.iterations,
        warm_up: args.warm_up,
        time: Duration::from_millis(if is_sweep { 100 } else { 1000 }),
    };
    // It draws only on a terminal, and only between rounds.
    let bar = if is_sweep {
        ProgressBar::new(plans.len() as u64)
    } else {
        ProgressBar::hidden()
    };
    let bar = bar.with_finish(ProgressFinish::AndClear);
    for (index, plan) in plans.into_iter().enumerate() {
        let heading = Measurement::heading(&plan);
        let measurement = session.measure(plan, length)?;
        let line = match index {
            _ if args.json => crate::text::json(&serde_json::to_string(&measurement)?),
            0 => format!("{heading}\n{}", measurement.row()),
            _ => measurement.row(),
        };
        bar.suspend(|| writeln!(stdout(), "{line}"))?;
        bar.inc(1);
        if let Some(plot) = &mut plot {
            plot.add(&measurement);
        }
    }
    session.close()?;
    plot.map_or(Ok(()), Plot::write)
}
