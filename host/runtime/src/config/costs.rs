//! The value of `tuned_lanes`: `LANE KEY=VALUE…`, with commas between lanes.

use memlane_plugin_api::loader::SettingType;

use super::suggestion;

const KEYS: [(&str, SettingType); 3] = [
    ("latency", SettingType::Duration),
    ("bandwidth", SettingType::Size),
    ("eager_limit", SettingType::Size),
];

/// What was measured of one lane.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Costs {
    /// A lane's name, or `NAME/DEVICE`, in lower case.
    pub(crate) lane: String,
    pub(crate) latency_ns: Option<u64>,
    pub(crate) bandwidth: Option<u64>,
    pub(crate) eager_limit: Option<u64>,
}

impl Costs {
    pub(super) fn parse_all(text: &str) -> Result<Vec<Self>, String> {
        let entries = text.split(',').map(str::trim);
        (entries.filter(|entry| !entry.is_empty()).map(Self::parse)).collect()
    }

    /// Spaces may stand around `=` and before a unit, so a key is the last word before an `=`.
    fn parse(entry: &str) -> Result<Self, String> {
        let mut parts = entry.split('=').map(str::trim).peekable();
        let (lane, mut key) = last_word(parts.next().unwrap_or_default());
        if parts.peek().is_none() {
            return Err(format!("expected LANE KEY=VALUE, not {entry:?}"));
        }
        if lane.is_empty() || lane.contains(char::is_whitespace) {
            return Err(format!("expected a lane before {key:?}, in {entry:?}"));
        }
        let mut values = [None; KEYS.len()];
        while let Some(part) = parts.next() {
            let (value, next_key) = parts.peek().map_or((part, ""), |_| last_word(part));
            let index = (KEYS.iter()).position(|known| known.0.eq_ignore_ascii_case(key));
            let index = index.ok_or_else(|| {
                let hint = suggestion(key, KEYS.map(|known| known.0));
                format!("{key:?} is not a cost{hint}")
            })?;
            let number = KEYS[index].1.normalise(value);
            let number = number.map_err(|why| format!("{key}: {why}, not {value:?}"))?;
            (values[index], key) = (number.parse().ok(), next_key);
        }
        let [latency_ns, bandwidth, eager_limit] = values;
        Ok(Self {
            lane: lane.to_ascii_lowercase(),
            latency_ns,
            bandwidth,
            eager_limit,
        })
    }
}

/// What comes before the last word, and that word.
fn last_word(text: &str) -> (&str, &str) {
    let (before, word) = text.rsplit_once(char::is_whitespace).unwrap_or(("", text));
    (before.trim_end(), word)
}
