//! `memlane tune`: measures each lane between two processes here, and writes what routing needs.

use std::fs::{self, File};
use std::io::{Write, stdout};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use memlane::{Config, Context, LaneInfo, Protocol};

use crate::{Usage, pair, text};

const FIRST_LINE: &str = "# Written by `memlane tune`. Name this file in MEMLANE_CONFIG.";
/// The bytes that a run moves, and its most messages.
const VOLUME: usize = 16 << 20;
const MOST_MESSAGES: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    /// The file to write. One that holds more than tuning is left alone.
    #[arg(short, long, value_name = "FILE", default_value = "memlane.toml")]
    output: PathBuf,
    /// The two CPUs to measure between. Choose them as your jobs' ranks are placed.
    #[arg(short, long, value_name = "CPU,CPU")]
    cpu: Option<String>,
    /// How often each figure is measured. The median counts.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

struct Costs {
    latency: Duration,
    bandwidth: u64,
    eager_limit: usize,
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The longest eager message to this node, with `eager_limit` as that setting.
fn longest_eager(lane: &str, eager_limit: &str) -> Result<usize> {
    let mut config = untuned();
    let context = Context::with_config(
        config
            .set("transports", lane)
            .set("eager_limit", eager_limit),
    )?;
    let (mut worker, other) = (context.worker()?, context.worker()?);
    let peer = worker.connect(other.address())?;
    let mut routes = worker.routes(peer)?.routes.into_iter();
    Ok(routes
        .find(|route| route.protocol == Protocol::Eager)
        .and_then(|route| route.max_size)
        .unwrap_or(0))
}

fn untuned() -> Config {
    let mut config = Config::new();
    config.set("tuned_lanes", "").set("tuned_machine", "");
    config
}

impl Args {
    /// The seconds for one message.
    fn time(&self, lane: &str, test: &str, size: usize, eager_limit: usize) -> Result<f64> {
        let mut perf = pair::command(Some(lane))?;
        perf.env("MEMLANE_EAGER_LIMIT", eager_limit.to_string());
        perf.args([
            "-t",
            test,
            &format!("-s{size}"),
            &format!("-n{}", (VOLUME / size).clamp(32, MOST_MESSAGES)),
        ]);
        let rows = pair::rows(perf.args(self.cpu.iter().flat_map(|cpu| ["-c", cpu])))?;
        let rate = rows.first().and_then(|row| row["messages_per_s"].as_f64());
        Ok(1.0 / rate.context("`memlane perf` gave no rate")?)
    }

    fn median(&self, figure: impl Fn() -> Result<f64>) -> Result<f64> {
        (0..self.rounds)
            .map(|_| figure())
            .collect::<Result<_>>()
            .map(median)
    }

    fn measure(&self, lane: &LaneInfo) -> Result<Costs> {
        let name = &lane.name;
        let longest = longest_eager(name, "1GiB")?;
        // Halved until eager is the quicker. The two alternate, since the machine drifts.
        let mut eager_limit = longest;
        while eager_limit > 256
            && self.median(|| {
                Ok(self.time(name, "tag_lat", eager_limit, longest)?
                    / self.time(name, "tag_lat", eager_limit, 0)?)
            })? > 1.0
        {
            eager_limit = eager_limit.next_power_of_two() / 2;
        }
        let mut costs = Costs {
            latency: Duration::from_secs_f64(
                self.median(|| self.time(name, "tag_lat", 8, longest))?,
            ),
            bandwidth: (f64::from(1 << 20)
                / self.median(|| self.time(name, "tag_bw", 1 << 20, eager_limit))?)
                as u64,
            eager_limit,
        };
        // A network lane was measured without its network, which can only add to a message's time
        // and to the worth of sparing it a rendezvous.
        if name != "shm" {
            costs.latency = costs.latency.max(lane.latency);
            costs.bandwidth = costs.bandwidth.min(lane.bytes_per_s);
            costs.eager_limit = eager_limit.max(longest_eager(name, "auto")?);
        }
        Ok(costs)
    }
}

pub fn run(args: Args) -> Result<()> {
    let path = args.output.display();
    let unwritable = || format!("cannot write {path}");
    let old = fs::read(&args.output).unwrap_or_default();
    let starts = [FIRST_LINE, "format = ", "tuned_", "    \"", "]"];
    let is_ours = |text: &str| {
        let mut lines = text.trim_start_matches('\u{feff}').lines();
        lines.all(|line| {
            line.trim().is_empty() || starts.iter().any(|start| line.starts_with(start))
        })
    };
    ensure!(
        str::from_utf8(&old).is_ok_and(is_ours),
        Usage(format!(
            "{path} holds more than tuning, which would be lost; name another file with --output"
        ))
    );
    File::options()
        .append(true)
        .create(true)
        .open(&args.output)
        .with_context(unwritable)?;

    let lanes = Context::with_config(&untuned())?.worker()?.lanes();
    let (mut entries, mut rows) = (String::new(), Vec::new());
    for (index, lane) in lanes.iter().enumerate() {
        if lane.name == "self" || lanes[..index].iter().any(|other| other.name == lane.name) {
            continue;
        }
        let costs = args.measure(lane).with_context(|| {
            format!(
                "cannot measure {0}; leave it out with MEMLANE_TRANSPORTS=^{0}",
                lane.name
            )
        })?;
        let (nanoseconds, limit) = (costs.latency.as_nanos(), costs.eager_limit);
        // Several devices were measured as one, so each keeps its own rate.
        let is_alone = lanes.iter().filter(|other| other.name == lane.name).count() == 1;
        let bandwidth = if is_alone {
            format!(" bandwidth={}", costs.bandwidth)
        } else {
            String::new()
        };
        entries += &format!(
            "    {},\n",
            quoted(&format!(
                "{} latency={nanoseconds}ns{bandwidth} eager_limit={limit}",
                lane.name
            ))
        );
        rows.push([
            lane.name.clone(),
            format!("{:.2} us", nanoseconds as f64 / 1e3),
            format!("{:.1} GB/s", costs.bandwidth as f64 / 1e9),
            text::size(limit),
        ]);
    }
    ensure!(
        !rows.is_empty(),
        "no lane reaches another process; see `memlane doctor`"
    );
    let machine = quoted(&memlane::machine_kind());
    let file = format!(
        "{FIRST_LINE}\nformat = 1\ntuned_machine = {machine}\ntuned_lanes = [\n{entries}]\n"
    );
    fs::write(&args.output, file).with_context(unwritable)?;
    text::table(
        &mut stdout(),
        ["Lane", "Latency", "Bandwidth", "Eager up to"],
        rows,
    )?;
    Ok(writeln!(
        stdout(),
        "\nWrote {}. Name it in MEMLANE_CONFIG.",
        text::printable(&path.to_string())
    )?)
}

/// TOML reads JSON's strings.
fn quoted(text: &str) -> serde_json::Value {
    text.into()
}
