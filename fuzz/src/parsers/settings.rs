//! The settings file, variables, and the value of each type.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use memlane_plugin_api::loader::{Manifest, SettingType};

use super::is_plain;
use crate::input::{Input, file};

const FILES: [&str; 2] = [
    include_str!("../../../host/runtime/tests/stored/1.0/settings.toml"),
    include_str!("../../../host/runtime/tests/stored/1.0/tuning.toml"),
];

/// Variables, each with its type and a value.
const VALUES: [(&str, &str, &str); 9] = [
    ("LOG", "choice:warn|info", "Info"),
    ("STATS", "bool", "on"),
    ("REQUEST_LIMIT", "integer", "0x40"),
    ("STAGING_SIZE", "size", "1.5 MiB"),
    ("EAGER_LIMIT", "size|auto", "auto"),
    ("PEER_TIMEOUT", "duration", "2.5min"),
    ("TRANSPORTS", "list", " SM, ^tcp"),
    ("PLUGIN_PATH", "text", "/a:/b"),
    (
        "TUNED_LANES",
        "text",
        "shm latency=1us, tcp/lo bandwidth = 1 G",
    ),
];

/// See [`parsers`](super).
pub fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let Some(&(name, kind, _)) = VALUES.get(usize::from(input.byte() % 32)) else {
        let (_file, path) = file(input.0);
        return resolve("CONFIG", path.into(), input.0.len() < 100);
    };
    let kind = SettingType::parse(kind).unwrap();
    if let Ok(normal) = kind.normalise(&String::from_utf8_lossy(input.0)) {
        let unit = if kind == SettingType::Duration {
            "ns"
        } else {
            ""
        };
        assert_eq!(kind.normalise(&format!("{normal}{unit}")), Ok(normal));
    }
    resolve(name, OsStr::from_bytes(input.0).into(), true)
}

/// See [`parsers`](super).
pub fn seeds() -> Vec<Vec<u8>> {
    let untidy =
        "\u{feff}stats = 1\r\n\r\na.b = 1\n[demo]\nring = 0x10\nlist = ['a', 2, 1.5, true]";
    let files = FILES.into_iter().chain([untidy]).map(|text| (31, text));
    let values = (0..).zip(VALUES.map(|row| row.2));
    (files.chain(values))
        .map(|(parser, text)| [&[parser], text.as_bytes()].concat())
        .collect()
}

/// Nothing acts on the settings here.
fn resolve(name: &str, value: OsString, is_short: bool) -> bool {
    let plugin =
        "name=demo\nversion=1\nabi=1.0\nentry=e\nsetting=ring size 1k\nsetting=list list -";
    let variable = (format!("MEMLANE_{name}").into(), value);
    // Each search for the nearest name takes longer than all the rest, so long inputs get none.
    let resolved =
        memlane::fuzzing::variable(variable, &Manifest::parse(plugin).unwrap(), is_short);
    resolved.map_err(|error| is_plain(error.message())).is_ok()
}
