//! Holds the plugins, lanes and devices that the settings name against those that exist. A name
//! is never ignored silently, unless it was meant for another library.

use super::find::Candidate;
use super::{Discovery, PluginState};
use crate::config::{Settings, suggestion};
use crate::log::log;
use crate::{Error, ErrorKind, Result};

/// Why the settings keep this plugin out, if they do. One that knows a kind of memory stays even
/// without lanes, or its buffers would be taken for host memory.
pub(super) fn exclusion(settings: &Settings, candidate: &Candidate) -> Option<String> {
    let name = &candidate.name;
    if !settings.selection("plugins").allows(&[name]) {
        return Some(format!(
            "it is excluded by {}",
            settings.describe("plugins")
        ));
    }
    let manifest = candidate.manifest.as_ref().ok()?;
    let wanted = manifest.has_memory
        || manifest.lanes.is_empty()
        || (manifest.lanes.iter()).any(|lane| settings.allows_lane(name, lane));
    (!wanted).then(|| format!("it is excluded by {}", settings.describe_transports()))
}

/// Every name in `plugins` and `transports` is one that was found.
pub(super) fn check_names(settings: &Settings, candidates: &[Candidate]) -> Result<()> {
    let check = |setting: &str, what: &str, known: &[&str]| {
        let selection = settings.selection(setting);
        let unknown = selection.names().find(|name| !known.contains(name));
        let Some(name) = unknown.filter(|_| !settings.is_fallback(setting)) else {
            return Ok(());
        };
        let why = format!("no {what} is named {name:?}{}", suggestion(name, known));
        Err(settings.refuse(setting, &why))
    };
    let mut known: Vec<_> = candidates.iter().map(|found| found.name.as_str()).collect();
    check("plugins", "plugin", &known)?;
    let manifests = candidates.iter().flat_map(|found| &found.manifest);
    known.extend(
        manifests
            .flat_map(|manifest| &manifest.lanes)
            .map(String::as_str),
    );
    known.push("self");
    // A stored tuning must still open when one of its plugins has gone.
    for costs in settings.costs() {
        let lane = costs.lane.split('/').next().unwrap_or_default();
        if !known.contains(&lane) {
            let hint = suggestion(lane, &known);
            log!(
                WARN,
                "the tuning of {lane:?} is ignored: no lane has that name{hint}"
            );
        }
    }
    check("transports", "lane or plugin", &known)
}

/// Every transport that was asked for by name has loaded.
pub(super) fn check_transports(discovery: &Discovery) -> Result<()> {
    let settings = &discovery.settings;
    for name in &settings.selection("transports").allowed {
        let offers = || {
            let reports = discovery.reports.iter();
            reports.filter(|report| report.name == *name || report.lanes.contains(name))
        };
        if offers().all(|report| report.state != PluginState::Loaded)
            && let Some(report) = offers().next()
        {
            let asked = settings.describe_transports();
            let message = format!("{asked} asks for {name}, but {report}");
            if !settings.is_fallback("transports") {
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            // One name of the other library may stand for several lanes, of which few nodes have all.
            log!(INFO, "{message}");
        }
    }
    Ok(())
}

/// Every name in `net_devices` is one that a loaded plugin knows.
pub(super) fn check_net_devices(discovery: &Discovery) -> Result<()> {
    let settings = &discovery.settings;
    let names = settings.text("net_devices");
    if names.is_empty() {
        return Ok(());
    }
    let facts = discovery.instances.iter().flat_map(|plugin| plugin.facts());
    let known: Vec<_> = facts
        .filter(|fact| fact.0 == "net_device")
        .map(|fact| fact.1)
        .collect();
    if known.is_empty() {
        // No lane that uses a network is loaded, so the setting has nothing to choose from.
        return Ok(());
    }
    let is_known = |name: &str| known.iter().any(|device| device == name);
    let any_known = names.split(',').any(is_known);
    for name in names.split(',').filter(|name| !is_known(name)) {
        let why = format!("no loaded plugin has a device {name:?}");
        // A real device whose plugin is excluded or skipped is no mistake, if another is left.
        if settings.is_fallback("net_devices") && !kernel_has_device(name) {
            log!(WARN, "in {}, {why}", settings.describe("net_devices"));
            continue;
        }
        if !(settings.is_fallback("net_devices") || any_known && kernel_has_device(name)) {
            return Err(settings.refuse("net_devices", &(why + &suggestion(name, &known))));
        }
        log!(INFO, "in {}, {why}", settings.describe("net_devices"));
    }
    Ok(())
}

/// Whether there is a device of any class that is named like `DEVICE` or `DEVICE:PORT`.
fn kernel_has_device(name: &str) -> bool {
    let device = name.split(':').next().unwrap_or(name);
    let mut classes = std::fs::read_dir("/sys/class")
        .into_iter()
        .flatten()
        .flatten();
    classes.any(|class| class.path().join(device).is_symlink())
}
