//! Measured costs that take the place of the lanes' own estimates. They are used only on the kind
//! of machine that they were measured on.

use std::fs::File;
use std::io::Read;
use std::sync::Once;

use super::Lane;
use crate::config::{Costs, Settings};
use crate::log::log;

#[derive(Default)]
pub struct Tuning(Vec<Costs>);

/// The kind of machine that this is: its CPU's model, and how many CPUs it has. The setting
/// `tuned_machine` is compared with it.
pub fn machine_kind() -> String {
    let mut start = Vec::new();
    // The kernel makes up the text as it is read, which for every CPU would take milliseconds.
    let _ = File::open("/proc/cpuinfo").and_then(|file| file.take(512).read_to_end(&mut start));
    let text = String::from_utf8_lossy(&start);
    let field = |name: &str| {
        let mut fields = text.lines().filter_map(|line| line.split_once(':'));
        fields.find_map(|(key, value)| (key.trim() == name).then(|| value.trim()))
    };
    let model = ["cpu family", "model", "CPU implementer", "CPU part"].map(field);
    let model: Vec<_> = model.into_iter().flatten().collect();
    // SAFETY: it has no preconditions.
    let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) };
    let name = field("model name").unwrap_or(std::env::consts::ARCH);
    format!("{name} ({}), {cpus} CPUs", model.join("/"))
}

impl Tuning {
    pub fn new(settings: &Settings) -> Self {
        let there = settings.text("tuned_machine");
        if there.is_empty() || there == machine_kind() {
            return Self(settings.costs().to_vec());
        }
        static WARNING: Once = Once::new();
        WARNING.call_once(|| {
            log!(WARN, "the tuning is ignored: it was measured on {there:?}, and this is {:?}; run `memlane tune` here", machine_kind());
        });
        Self::default()
    }

    pub fn apply(&self, mut lane: Lane) -> Lane {
        for costs in &self.0 {
            if costs.lane == lane.name() || costs.lane.eq_ignore_ascii_case(&lane.label()) {
                let info = &mut lane.info;
                info.latency_ns = costs.latency_ns.unwrap_or(info.latency_ns);
                info.transfer_bandwidth = costs.bandwidth.unwrap_or(info.transfer_bandwidth).max(1);
                lane.eager_limit = costs.eager_limit.or(lane.eager_limit);
            }
        }
        lane
    }
}
