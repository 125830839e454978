//! The plugin's settings, checked once.

use std::ops::RangeInclusive;
use std::time::Duration;

use memlane_plugin_api::{Error, Host, Result, Status};

/// A longer linger could overflow an `Instant`.
const A_YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

pub struct Settings {
    /// The allowed interfaces; all of them if empty.
    pub devices: Vec<String>,
    /// `0..=0` leaves the choice to the kernel.
    pub ports: RangeInclusive<u16>,
    pub peer_timeout: Duration,
    pub linger: Duration,
}

impl Settings {
    pub fn read(host: &Host) -> Result<Self> {
        Ok(Self {
            devices: host.list("net_devices")?,
            ports: port_range(&host.text("port_range")?)?,
            peer_timeout: host.timeout("peer_timeout")?,
            linger: host.duration("linger")?.min(A_YEAR),
        })
    }
}

fn port_range(text: &str) -> Result<RangeInclusive<u16>> {
    if matches!(text.trim(), "" | "0") {
        return Ok(0..=0);
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if 0 < first && first <= last => Ok(first..=last),
        _ => Err(Error::new(
            Status::BAD_SETTING,
            format!(
                "MEMLANE_TCP_PORT_RANGE is `{text}`; give one port or a range such as 40000-40999"
            ),
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::port_range;

    #[test]
    fn port_ranges_are_parsed_or_refused() {
        assert_eq!(port_range(" 4000 - 4010 ").unwrap(), 4000..=4010);
        assert_eq!(port_range("4000").unwrap(), 4000..=4000);
        assert_eq!(port_range("").unwrap(), 0..=0);
        for bad in ["9-3", "0-5", "1-70000", "http", "-", "1-2-3"] {
            assert!(port_range(bad).is_err(), "{bad}");
        }
    }
}
