//! What scripts depend on: commands, flags, their choices, JSON fields, settings and counters.

use memlane::{Config, Context};
use serde_json::Value;

use crate::names::Lines;
use crate::{PREFIX, memlane, stdout};

pub fn list() -> Lines {
    let mut lines = Lines::new();
    commands("", &mut lines);
    let json = |words: &str, file: Option<&str>| {
        // `doctor` fails on a machine with a problem, and says so in the same form.
        let output = memlane(words)
            .args(file.map(|file| PREFIX.join(file)))
            .output()
            .unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        serde_json::from_slice::<Value>(&output.stdout)
            .unwrap_or_else(|_| panic!("{words}: {errors}"))
    };
    let info = json("info --json --config --routes", None);
    let check = json(
        "plugin check --json --case transport/info",
        Some("lib/memlane/libmemlane_shm.so"),
    );
    fields("json info ", &info, &mut lines);
    fields("json plugin check ", &check, &mut lines);
    fields(
        "json perf ",
        &json("perf --pair -s 8 -n 10 --json", None),
        &mut lines,
    );
    fields("json doctor ", &json("doctor --json", None), &mut lines);
    for setting in info["settings"].as_array().unwrap() {
        let [name, variable, kind] =
            ["name", "variable", "type"].map(|key| setting[key].as_str().unwrap());
        let kinds = kind
            .trim_start_matches("choice:")
            .split([',', '|'])
            .map(str::trim);
        lines.extend(kinds.map(|kind| format!("setting {name} {variable} {kind}")));
    }
    lines.extend(counters());
    lines
}

fn commands(path: &str, lines: &mut Lines) {
    let help = stdout(memlane(path).arg("-h"));
    let mut section = "";
    for line in help.lines().filter(|line| !line.is_empty()) {
        let Some(entry) = line.strip_prefix("  ") else {
            section = line;
            continue;
        };
        let usage = entry.trim_start().split("  ").next().unwrap();
        let name = usage.split(" <").next().unwrap();
        match section {
            "Commands:" if name != "help" => commands(&format!("{path} {name}"), lines),
            "Arguments:" | "Options:" => {
                let value = if usage.contains(" <") { " VALUE" } else { "" };
                lines.extend(
                    name.split(", ")
                        .map(|name| format!("memlane{path} {name}{value}")),
                );
                let choices = entry.split_once("[possible values: ").map(|(_, list)| list);
                for choice in choices
                    .iter()
                    .flat_map(|list| list.trim_end_matches(']').split(", "))
                {
                    lines.insert(format!("memlane{path} {name} {choice}"));
                }
            }
            _ => {}
        }
    }
}

/// Fields that are null on some machines count without their type.
fn fields(path: &str, value: &Value, lines: &mut Lines) {
    let kind = match value {
        Value::Object(object) => {
            return (object.iter())
                .for_each(|(key, value)| fields(&format!("{path}.{key}"), value, lines));
        }
        Value::Array(items) => {
            (items.iter()).for_each(|item| fields(&format!("{path}[]"), item, lines));
            "list"
        }
        _ if path.ends_with(".remedy") => "optional",
        Value::Null => "null",
        Value::Bool(_) => "bool",
        Value::Number(_) => "number",
        Value::String(_) => "string",
    };
    lines.insert(format!("{path}: {kind}"));
}

/// The runtime's own, which every worker has.
fn counters() -> Vec<String> {
    let mut config = Config::new();
    config
        .set("plugins", "shm")
        .set("transports", "shm")
        .set("net_devices", "");
    let mut worker = Context::with_config(&config).unwrap().worker().unwrap();
    let names = worker
        .counters()
        .into_keys()
        .filter(|name| !name.starts_with("shm."));
    names.map(|name| format!("counter {name}")).collect()
}
