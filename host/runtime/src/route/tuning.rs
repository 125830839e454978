//! Measured costs that take the place of the lanes' own estimates. They are used only on the kind
//! of machine that they were measured on.

use std::fs::File;
use std::io::Read;
use std::sync::Once;

use memlane_plugin_api::loader::SettingType;

use super::Lane;
use crate::Result;
use crate::config::{Settings, suggestion};
use crate::log::log;

const SETTING: &str = "tuned_lanes";
const KEYS: [(&str, SettingType); 3] = [
    ("latency", SettingType::Duration),
    ("bandwidth", SettingType::Size),
    ("eager_limit", SettingType::Size),
];

/// For each lane's name or label, the values of `KEYS`.
#[derive(Default)]
pub struct Tuning(Vec<(String, [Option<u64>; KEYS.len()])>);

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
    pub fn new(settings: &Settings) -> Result<Self> {
        let tuning =
            Self::parse(settings.text(SETTING)).map_err(|why| settings.refuse(SETTING, &why))?;
        let there = settings.text("tuned_machine");
        if there.is_empty() || there == machine_kind() {
            return Ok(tuning);
        }
        static WARNING: Once = Once::new();
        WARNING.call_once(|| {
            log!(WARN, "the tuning is ignored: it was measured on {there:?}, and this is {:?}; run `memlane tune` here", machine_kind());
        });
        Ok(Self::default())
    }

    fn parse(text: &str) -> std::result::Result<Self, String> {
        let mut lanes = Vec::new();
        for mut words in text.split(',').map(str::split_whitespace) {
            let Some(lane) = words.next() else { continue };
            if lane.contains('=') {
                return Err(format!("expected a lane before {lane:?}"));
            }
            let mut values = [None; KEYS.len()];
            for word in words {
                let (key, value) = word
                    .split_once('=')
                    .ok_or_else(|| format!("expected KEY=VALUE, not {word:?}"))?;
                let index = KEYS
                    .iter()
                    .position(|known| known.0.eq_ignore_ascii_case(key));
                let index = index.ok_or_else(|| {
                    format!(
                        "{key:?} is not a cost{}",
                        suggestion(key, KEYS.map(|known| known.0))
                    )
                })?;
                let number = KEYS[index]
                    .1
                    .normalise(value)
                    .map_err(|why| format!("{key}: {why}"))?;
                values[index] = number.parse().ok();
            }
            lanes.push((lane.to_ascii_lowercase(), values));
        }
        Ok(Self(lanes))
    }

    pub fn apply(&self, mut lane: Lane) -> Lane {
        for (name, [latency, bandwidth, eager_limit]) in &self.0 {
            if name == lane.name() || name.eq_ignore_ascii_case(&lane.label()) {
                let info = &mut lane.info;
                info.latency_ns = latency.unwrap_or(info.latency_ns);
                info.transfer_bandwidth = bandwidth.unwrap_or(info.transfer_bandwidth).max(1);
                lane.eager_limit = eager_limit.or(lane.eager_limit);
            }
        }
        lane
    }
}
