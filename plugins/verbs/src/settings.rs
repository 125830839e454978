//! The plugin's settings, checked once.

use std::ops::RangeInclusive;
use std::time::Duration;

use memlane_plugin_api::{Error, Host, Result, Status};

use crate::mlx5::Features;
use crate::ports::Port;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Paging {
    #[default]
    Auto,
    Always,
    Never,
}

#[derive(Default)]
pub struct Settings {
    /// The allowed ports; all of them if empty.
    pub devices: Vec<String>,
    pub gid_index: Option<u8>,
    pub service_level: u8,
    pub traffic_class: Option<u8>,
    pub partition_key: Option<u16>,
    pub receive_buffers: usize,
    pub connections: usize,
    pub paging: Paging,
    pub peer_timeout: Duration,
    pub connect_timeout: Duration,
    pub mlx5: Features,
    pub initiators: usize,
}

impl Settings {
    pub fn read(host: &Host) -> Result<Self> {
        let optional = |name, range| number(name, &host.text(name)?, range);
        let required = |name, range| optional(name, range).map(Option::unwrap_or_default);
        Ok(Self {
            devices: host.list("net_devices")?,
            gid_index: optional("gid_index", 0..=255)?.map(|index| index as u8),
            service_level: required("service_level", 0..=15)? as u8,
            traffic_class: match host.text("traffic_class")?.as_str() {
                "-1" => None,
                text => number("traffic_class", text, 0..=255)?.map(|class| class as u8),
            },
            partition_key: optional("partition_key", 1..=0xffff)?.map(|key| key as u16),
            receive_buffers: required("receive_buffers", 32..=32768)? as usize,
            connections: required("connections", 1..=4096)? as usize,
            paging: match host.text("on_demand_paging")?.as_str() {
                "always" => Paging::Always,
                "never" => Paging::Never,
                _ => Paging::Auto,
            },
            peer_timeout: host.timeout("peer_timeout")?,
            connect_timeout: host.timeout("connect_timeout")?,
            mlx5: Features::parse(&host.list("mlx5")?)?,
            initiators: required("dc_initiators", 1..=256)? as usize,
        })
    }

    pub fn allows(&self, port: &Port) -> bool {
        self.devices.is_empty() || self.devices.contains(&port.name())
    }
}

/// A decimal or hexadecimal number, or nothing.
fn number(name: &str, text: &str, range: RangeInclusive<u32>) -> Result<Option<u32>> {
    let text = text.trim().to_lowercase();
    if matches!(text.as_str(), "" | "auto") {
        return Ok(None);
    }
    let value = text
        .strip_prefix("0x")
        .map_or_else(|| text.parse(), |hex| u32::from_str_radix(hex, 16));
    match value {
        Ok(value) if range.contains(&value) => Ok(Some(value)),
        _ => Err(Error::new(
            Status::BAD_SETTING,
            format!(
                "MEMLANE_VERBS_{} is `{text}`; give a number from {} to {}",
                name.to_uppercase(),
                range.start(),
                range.end()
            ),
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::number;

    #[test]
    fn numbers_are_decimal_or_hexadecimal_and_in_range() {
        let read = |text| number("partition_key", text, 1..=0xffff);
        assert_eq!(read(" 0X8001 ").unwrap(), Some(0x8001));
        assert_eq!(read("7").unwrap(), Some(7));
        assert_eq!(read("").unwrap(), None);
        for bad in ["0", "0x10000", "-1", "blue"] {
            assert!(
                read(bad)
                    .unwrap_err()
                    .message()
                    .contains("MEMLANE_VERBS_PARTITION_KEY")
            );
        }
    }
}
