//! One process of one case. It prints a single [`Answer`], and no other output gets in its way.

use std::ffi::CString;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::ptr;
use std::sync::OnceLock;
use std::time::Duration;

use memlane_plugin_api::abi::{Growable, Status, TransportInfo};
use rustix::process::{Resource, Rlimit, Signal, getpid, kill_process, setrlimit};
use serde::{Deserialize, Serialize};

use super::case::{Checked, Stage, Stop, broken, require};
use super::cases;
use super::loaded::{Loaded, call, cause};
use super::partner::Partner;
use crate::plugin::layout;

/// The case that loads the plugin and lists the others.
pub const SURVEY: &str = "plugin/load";

static OUTPUT: OnceLock<File> = OnceLock::new();

/// What a child is to do.
#[derive(Clone, Deserialize, Serialize)]
pub struct Order {
    /// Unlike a `PathBuf`, these need not be UTF-8 to be written as JSON.
    pub file: OsString,
    pub memory_plugins: Vec<OsString>,
    pub settings: Vec<(String, String)>,
    pub patience: Duration,
    pub case: String,
    pub device: u32,
    pub first: bool,
}

#[derive(Deserialize, Serialize)]
pub enum Answer {
    Passed,
    /// It is about to kill itself, as its case demands.
    Dying,
    Surveyed(Vec<Planned>),
    Broken {
        rule: Option<String>,
        detail: String,
    },
    Skipped(String),
    PartnerLeft,
    /// It ended with this status and no answer. Only the runner says so.
    Crashed(String),
}

/// A case that applies, and for a transport's, the index and name of a device to run it on.
#[derive(Deserialize, Serialize)]
pub struct Planned {
    pub case: String,
    pub device: Option<(u32, String)>,
}

pub fn run(order: &str) -> anyhow::Result<()> {
    let order: Order = serde_json::from_str(order)?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    setrlimit(
        Resource::Core,
        Rlimit {
            current: Some(0),
            maximum: Some(0),
        },
    )?;
    let output = rustix::io::fcntl_dupfd_cloexec(std::io::stdout(), 3)?;
    OUTPUT.get_or_init(|| output.into());
    // SAFETY: both are standard descriptors, which stay open.
    unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) };
    let stop = match obey(order, Partner::from_stdin()?) {
        Ok(passed) => {
            answer(&passed);
            return Ok(());
        }
        Err(stop) => stop,
    };
    answer(&match stop {
        Stop::Broken(rule, detail) => Answer::Broken {
            rule: rule.map(Into::into),
            detail,
        },
        Stop::Skip(why) => Answer::Skipped(why),
        Stop::PartnerLeft => Answer::PartnerLeft,
    });
    // The runner ends this process. Its exit would look like a second fault to the partner.
    loop {
        std::thread::park();
    }
}

fn answer(answer: &Answer) {
    if let (Some(mut output), Ok(text)) = (OUTPUT.get(), serde_json::to_vec(answer)) {
        // The runner treats a missing answer as a failure.
        let _ = output.write_all(&text);
    }
}

/// Ends this process as a crash would, with nothing closed first.
pub fn die() -> ! {
    answer(&Answer::Dying);
    let _ = kill_process(getpid(), Signal::KILL);
    std::process::abort()
}

fn obey(order: Order, partner: Partner) -> Checked<Answer> {
    let pair = |(name, value)| (name, CString::new(value).unwrap_or_default());
    let settings = order.settings.into_iter().map(pair).collect();
    let Some(case) = cases::all().find(|case| case.name == order.case) else {
        layout::compare(order.file.as_ref()).map_err(broken)?;
        return survey(Loaded::open(order.file.as_ref(), &settings)?).map(Answer::Surveyed);
    };
    let stage = Stage {
        plugin: Loaded::open(order.file.as_ref(), &settings)?,
        memory_plugins: order.memory_plugins.iter().map(PathBuf::from).collect(),
        device: order.device,
        first: order.first,
        partner,
        patience: order.patience,
    };
    (case.run)(&stage)?;
    stage.plugin.close();
    Ok(Answer::Passed)
}

fn survey(plugin: &Loaded) -> Checked<Vec<Planned>> {
    plugin.probe()?;
    let devices = devices(plugin)?;
    let mut plan = Vec::new();
    for case in cases::all().filter(|case| (case.applies)(plugin)) {
        let planned = |device| Planned {
            case: case.name.into(),
            device,
        };
        match case.name.starts_with("transport/") {
            true => plan.extend(devices.iter().cloned().map(Some).map(planned)),
            false => plan.push(planned(None)),
        }
    }
    plugin.close();
    if plan.is_empty() {
        return Err(Stop::Skip(
            "it offers no table, or its transport has no device here".into(),
        ));
    }
    Ok(plan)
}

/// The transport's devices that open.
fn devices(plugin: &Loaded) -> Checked<Vec<(u32, String)>> {
    let Some(table) = plugin.tables.transport else {
        return Ok(Vec::new());
    };
    let (mut devices, mut refusal) = (Vec::new(), None);
    for index in 0.. {
        require!(
            index < 256,
            "the transport's `open` never returns `NOT_FOUND`"
        );
        let (mut raw, mut info) = (ptr::null_mut(), TransportInfo::EMPTY);
        match call!(table.open, plugin.instance, index, &mut raw, &mut info) {
            Status::NOT_FOUND => break,
            Status::OK => {
                devices.push((index, info.device.as_str().into()));
                call!(table.close, raw);
            }
            _ => refusal = Some(cause().unwrap_or_default()),
        }
    }
    match refusal.filter(|_| devices.is_empty()) {
        Some(cause) => Err(broken(format!("no device of its transport opens: {cause}"))),
        None => Ok(devices),
    }
}
