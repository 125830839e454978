//! `memlane info`: what was loaded, what was not, and why. It starts no GPU driver.

use std::io::{self, Write};

use anyhow::Result;
use memlane::{Context, PluginState, RouteReport, SettingInfo, Worker};
use serde_json::{Value, json};

use crate::text::{self, printable, size, table};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    /// Also show every setting, its value and where that comes from.
    #[arg(long)]
    config: bool,
    /// Also show the lane and protocol of each size and kind, to another worker on this machine.
    #[arg(long)]
    routes: bool,
}

pub fn run(args: Args) -> Result<()> {
    let context = Context::new()?;
    // The plugins are worth showing most of all when no worker can be made.
    let mut worker = context.worker();
    let routes = (worker.as_mut().ok().filter(|_| args.routes))
        .map(routes)
        .transpose();
    let facts = Facts {
        context: &context,
        worker: worker.as_ref().ok(),
        settings: args.config.then(|| context.settings()),
        routes: routes.as_ref().ok().and_then(Option::as_ref),
    };
    let mut out = io::stdout().lock();
    if args.json {
        writeln!(out, "{}", text::json(&format!("{:#}", facts.to_json())))?;
    } else {
        facts.write(&mut out)?;
    }
    worker?;
    routes?;
    Ok(())
}

fn routes(worker: &mut Worker) -> memlane::Result<RouteReport> {
    let other = worker.context().worker()?;
    let endpoint = worker.connect(other.address())?;
    let report = worker.routes(endpoint)?;
    // Nobody serves `other`, so a graceful end would wait for it in vain.
    let closing = worker.force_close(endpoint)?;
    worker.wait(closing)?;
    Ok(report)
}

struct Facts<'a> {
    context: &'a Context,
    worker: Option<&'a Worker>,
    settings: Option<Vec<SettingInfo>>,
    routes: Option<&'a RouteReport>,
}

impl Facts<'_> {
    fn to_json(&self) -> Value {
        let plugins = self.context.plugins().iter().map(|plugin| {
            let facts = self.context.plugin_facts(&plugin.name).into_iter();
            json!({
                "name": plugin.name,
                "path": plugin.path.as_ref().map(|path| path.to_string_lossy()),
                "state": plugin.state.name(),
                "reason": plugin.reason,
                "version": plugin.version,
                "lanes": plugin.lanes,
                "facts": Value::from_iter(facts.map(|(key, value)| json!({"key": key, "value": value}))),
            })
        });
        let lanes = self.worker.into_iter().flat_map(Worker::lanes).map(|lane| {
            json!({
                "name": lane.name,
                "device": lane.device,
                "model": lane.model,
                "latency_us": lane.latency.as_nanos() as f64 / 1e3,
                "bytes_per_s": lane.bytes_per_s,
                "note": lane.note,
            })
        });
        let mut all = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "plugins": Value::from_iter(plugins),
            "lanes": Value::from_iter(lanes),
            "memory_kinds": self.context.memory_kinds(),
        });
        if let Some(settings) = &self.settings {
            all["settings"] = Value::from_iter(settings.iter().map(|setting| {
                json!({
                    "name": setting.name,
                    "variable": setting.variable,
                    "type": setting.kind,
                    "value": setting.value,
                    "default": setting.default,
                    "source": setting.source.to_string(),
                    "help": setting.help,
                })
            }));
        }
        if let Some(report) = self.routes {
            all["routes"] = Value::from_iter(report.routes.iter().map(|route| {
                json!({
                    "kind": route.kind,
                    "min_size": route.min_size,
                    "max_size": route.max_size,
                    "protocol": route.protocol.name(),
                    "lanes": route.lanes,
                })
            }));
            all["route_notes"] = self.route_notes(report).into();
        }
        all
    }

    /// The runtime's own notes, and the lanes that it never saw.
    fn route_notes(&self, report: &RouteReport) -> Vec<String> {
        let absent = (self.context.plugins().iter())
            .filter(|plugin| plugin.state != PluginState::Loaded && !plugin.lanes.is_empty())
            .map(|plugin| format!("{}: {plugin}", plugin.lanes.join(", ")));
        report.notes.iter().cloned().chain(absent).collect()
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "Memlane {}\n", env!("CARGO_PKG_VERSION"))?;
        self.write_plugins(out)?;
        if let Some(worker) = self.worker {
            let rows = worker.lanes().into_iter().map(|lane| {
                let latency = format!("{:?}", lane.latency);
                let bandwidth = format!("{:.1} GB/s", lane.bytes_per_s as f64 / 1e9);
                [
                    lane.name,
                    lane.device,
                    format!("{latency}, {bandwidth}"),
                    lane.note,
                ]
            });
            writeln!(out)?;
            table(out, ["Lane", "Device", "Estimate", "Note"], rows)?;
        }
        let kinds = printable(&self.context.memory_kinds().join(", "));
        writeln!(out, "\nMemory kinds: {kinds}")?;
        if let Some(settings) = &self.settings {
            let rows = settings.iter().cloned().map(|setting| {
                [
                    setting.variable,
                    setting.value,
                    setting.source.to_string(),
                    setting.help,
                ]
            });
            writeln!(out)?;
            table(out, ["Setting", "Value", "Source", "Meaning"], rows)?;
        }
        if let Some(report) = self.routes {
            let rows = report.routes.iter().map(|route| {
                let sizes = match route.max_size {
                    Some(max) => format!("{} to {}", size(route.min_size), size(max)),
                    None => format!("from {}", size(route.min_size)),
                };
                [
                    route.kind.clone(),
                    sizes,
                    route.protocol.name().into(),
                    route.lanes.join(", "),
                ]
            });
            writeln!(out)?;
            table(out, ["Memory", "Sizes", "Protocol", "Lanes"], rows)?;
            for note in self.route_notes(report) {
                writeln!(out, "- {}", printable(&note))?;
            }
        }
        Ok(())
    }

    fn write_plugins(&self, out: &mut impl Write) -> io::Result<()> {
        let mut rows = Vec::new();
        for plugin in self.context.plugins() {
            let place = (plugin.path.as_ref())
                .map_or("linked in".into(), |path| path.display().to_string());
            let facts = self.context.plugin_facts(&plugin.name).into_iter();
            let facts = facts.map(|(key, value)| format!("{key}: {value}"));
            let mut lines = [plugin.reason.clone(), place].into_iter().chain(facts);
            let first = lines.find(|line| !line.is_empty()).unwrap_or_default();
            rows.push([plugin.name.clone(), plugin.state.to_string(), first]);
            rows.extend(lines.map(|line| [String::new(), String::new(), line]));
        }
        if rows.is_empty() {
            return writeln!(out, "No plugins were found; see MEMLANE_PLUGIN_PATH.");
        }
        table(out, ["Plugin", "State", "Details"], rows)
    }
}
