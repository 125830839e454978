//! `memlane info`.

use serde_json::Value;

use crate::{assert_fails, memlane, stdout};

fn find<'a>(list: &'a Value, name: &str) -> &'a Value {
    let found = list
        .as_array()
        .unwrap()
        .iter()
        .find(|entry| entry["name"] == name);
    found.unwrap_or_else(|| panic!("no {name} in {list}"))
}

#[test]
fn json_has_plugins_settings_and_routes() {
    let mut info = memlane("info --json --config --routes");
    info.env("MEMLANE_PLUGINS", "tcp")
        .env("MEMLANE_EAGER_LIMIT", "1k");
    let all: Value = serde_json::from_str(&stdout(&mut info)).unwrap();
    assert_eq!(find(&all["plugins"], "tcp")["state"], "loaded");
    let cuda = find(&all["plugins"], "cuda");
    assert_eq!(cuda["state"], "skipped");
    assert!(cuda["reason"].as_str().unwrap().contains("MEMLANE_PLUGINS"));
    let limit = find(&all["settings"], "eager_limit");
    assert!(limit["value"] == "1k" && limit["source"] == "environment");
    let routes = &all["routes"];
    assert!(
        routes[0]["protocol"] == "eager" && routes[0]["max_size"] == 1024,
        "{routes}"
    );
    assert!(
        routes[1]["min_size"] == 1025 && routes[1]["max_size"].is_null(),
        "{routes}"
    );
    assert!(all["route_notes"].to_string().contains("cuda_ipc"));
}

#[test]
fn text_shows_only_the_parts_that_were_asked_for() {
    let plain = stdout(&mut memlane("info"));
    let full = stdout(&mut memlane("info --config --routes"));
    assert!(plain.contains("tcp") && plain.contains("Memory kinds: host"));
    for part in ["MEMLANE_SPIN_TIME", "rendezvous"] {
        assert!(full.contains(part) && !plain.contains(part), "{part}");
    }
}

#[test]
fn a_bad_setting_is_a_mistake_of_usage() {
    let output = memlane("info").env("MEMLANE_TRANSPORTS", "tpc").output();
    assert_fails(output.unwrap(), 2, "tpc");
}

#[test]
fn an_unknown_variable_is_one_warning_with_the_nearest_name() {
    let output = memlane("info").env("MEMLANE_TRANSPORT", "tcp").output();
    let output = output.unwrap();
    let warnings = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{warnings}");
    assert_eq!(warnings.lines().count(), 1, "{warnings}");
    assert!(warnings.contains("`MEMLANE_TRANSPORTS`?"), "{warnings}");
}
