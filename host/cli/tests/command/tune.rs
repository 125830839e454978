//! `memlane tune`, and what routing makes of its file.

use std::fs;
use std::path::Path;

use super::*;

/// The latency and the longest eager message of shared memory, and the warnings.
fn routing(file: &Path) -> (f64, u64, String) {
    let output = memlane("info --json --routes")
        .env("MEMLANE_CONFIG", file)
        // On busy cores, what was measured could make another lane look quicker.
        .env("MEMLANE_TRANSPORTS", "shm")
        .output()
        .unwrap();
    let info: Value = serde_json::from_slice(&output.stdout).unwrap();
    let lanes = info["lanes"].as_array().unwrap();
    let shm = lanes.iter().find(|lane| lane["name"] == "shm").unwrap();
    (
        shm["latency_us"].as_f64().unwrap(),
        info["routes"][0]["max_size"].as_u64().unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn routing_uses_what_was_measured_but_not_on_another_machine() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("tuned.toml");
    let tune = || {
        stdout(
            memlane("tune --rounds 1 -o")
                .arg(&file)
                .env("MEMLANE_TRANSPORTS", "shm"),
        )
    };
    fs::write(&file, "").unwrap();
    let estimates = routing(&file);
    tune();
    tune();
    let text = fs::read_to_string(&file).unwrap();
    let number = |key: &str| -> u64 {
        let rest = text.split_once(key).unwrap().1;
        rest[..rest.find(|c: char| !c.is_ascii_digit()).unwrap()]
            .parse()
            .unwrap()
    };
    let (latency, limit, warnings) = routing(&file);
    assert_eq!(
        ((latency * 1e3).round() as u64, limit, &*warnings),
        (number("latency="), number("eager_limit="), "")
    );

    fs::write(&file, text.replace(" CPUs", "0 CPUs")).unwrap();
    let (latency, limit, warnings) = routing(&file);
    assert_eq!((latency, limit), (estimates.0, estimates.1));
    assert!(
        warnings.lines().count() == 1 && warnings.contains("run `memlane tune` here"),
        "{warnings}"
    );
}

#[test]
fn a_file_of_format_1_is_read_whole() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let lanes = "\"tcp latency=9us\",\n\"shm latency=250ns bandwidth=1000 eager_limit=1KiB\",";
    fs::write(&file, format!("format = 1\ntuned_lanes = [\n{lanes}\n]\n")).unwrap();
    assert_eq!(routing(file.path()), (0.25, 1024, String::new()));
    fs::write(&file, "tuned_lanes = 'shn latency=1s, shm latency=250ns'").unwrap();
    let (latency, _, warnings) = routing(file.path());
    assert!(latency == 0.25 && warnings.contains("did you mean `shm`?"));
}

#[test]
fn a_wrong_cost_is_named() {
    for (value, cause) in [
        ("shm latancy=1us", "latency"),
        ("shm latency=soon", "latency: expected"),
        ("latency=1us", "expected a lane"),
    ] {
        assert_fails(
            memlane("info")
                .env("MEMLANE_TUNED_LANES", value)
                .output()
                .unwrap(),
            2,
            cause,
        );
    }
}

#[test]
fn other_settings_are_never_overwritten() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let first = "# Written by `memlane tune`. Name this file in MEMLANE_CONFIG.\n";
    for text in [
        "log = \"info\"\n".into(),
        format!("{first}log=\"info\"\n"),
        format!("{first}# Mine\n"),
    ] {
        fs::write(&file, &text).unwrap();
        assert_fails(
            memlane("tune -o").arg(file.path()).output().unwrap(),
            2,
            "would be lost",
        );
        assert_eq!(fs::read_to_string(&file).unwrap(), text);
    }
}
