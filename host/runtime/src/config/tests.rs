//! Settings as people really type and save them.

use std::time::Duration;

use memlane_plugin_api::loader::{Manifest, SettingType};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{ErrorKind, Result};

const PLUGIN: &str = "name=demo\nversion=1\nabi=1.0\nentry=e\nsetting=ring_size size 1k Help\n";

/// The settings and the warnings.
fn resolve(config: &Config, variables: &[(&str, &str)]) -> Result<(Settings, Vec<String>)> {
    let variables = variables
        .iter()
        .map(|&(key, value)| (key.into(), value.into()));
    let sources = Sources::with_environment(config, variables)?;
    let mut settings = Settings::resolve(&sources)?;
    settings.add_plugin(&Manifest::parse(PLUGIN).unwrap(), &sources)?;
    let warnings = settings.unknown_names(&sources)?;
    Ok((settings, warnings))
}

fn with(variable: &str, value: &str) -> Settings {
    resolve(&Config::new(), &[(variable, value)]).unwrap().0
}

fn with_file(text: &[u8]) -> Result<(Settings, Vec<String>)> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    resolve(
        &Config::new(),
        &[("MEMLANE_CONFIG", file.path().to_str().unwrap())],
    )
}

fn refusal<T>(result: Result<T>) -> String {
    let error = result.err().expect("a refusal");
    assert_eq!(error.kind(), ErrorKind::BadSetting);
    error.to_string()
}

#[test]
fn api_beats_environment_beats_file_beats_default() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = "format = 1\nspin_time = '1us'\nyield_time = '1us'\n[demo]\nring_size = 0x10\n";
    std::fs::write(&file, text).unwrap();
    let variables = [
        ("MEMLANE_CONFIG", file.path().to_str().unwrap()),
        ("MEMLANE_SPIN_TIME", "2us"),
        ("MEMLANE_YIELD_TIME", "2us"),
        ("MEMLANE_PEER_TIMEOUT", " "),
    ];
    let mut config = Config::new();
    config.set("spin_time", "9us").set("spin_time", "4us");
    let (settings, warnings) = resolve(&config, &variables).unwrap();
    assert_eq!(warnings, [""; 0]);
    assert_eq!(settings.duration("spin_time"), Duration::from_micros(4));
    assert_eq!(settings.duration("yield_time"), Duration::from_micros(2));
    assert_eq!(settings.duration("peer_timeout"), Duration::from_secs(30));
    assert_eq!(settings.for_plugin("demo", "ring_size"), Some(c"16"));
    assert_eq!(settings.for_plugin("demo", "spin_time"), Some(c"4000"));
    assert_eq!(settings.for_plugin("other", "demo.ring_size"), None);
    let last = settings.list().pop().unwrap();
    assert_eq!(last.variable, "MEMLANE_DEMO_RING_SIZE");
    assert_eq!(last.source, SettingSource::File(file.path().into()));
}

#[test]
fn untidy_spellings_mean_the_same_as_clean_ones() {
    for size in ["65536", "64k", "64KB", "64 KiB", " 64K ", "0.0625M"] {
        assert_eq!(
            with("MEMLANE_DEMO_RING_SIZE", size).size("demo.ring_size"),
            65536
        );
        assert_eq!(
            with("MEMLANE_EAGER_LIMIT", size).optional_size("eager_limit"),
            Some(65536)
        );
    }
    assert_eq!(
        with("MEMLANE_EAGER_LIMIT", "Auto").optional_size("eager_limit"),
        None
    );
    for (on, off) in [("y", "n"), ("on", "OFF"), ("1", "0"), ("True", "false")] {
        assert!(with("MEMLANE_STATS", on).flag("stats"));
        assert!(!with("MEMLANE_TRIAL", off).flag("trial"));
    }
    for time in ["1.5s", "1500 ms", "1500000US"] {
        assert_eq!(
            with("MEMLANE_PEER_TIMEOUT", time).text("peer_timeout"),
            "1500000000"
        );
    }
    assert_eq!(with("MEMLANE_LOG", "Debug").text("log"), "debug");
    assert_eq!(with("MEMLANE_NET_DEVICES", "all").text("net_devices"), "");
}

#[test]
fn transports_allow_or_exclude_lanes_and_plugins() {
    let lanes = [
        ("shm", "shm"),
        ("tcp", "tcp"),
        ("cuda", "cuda_ipc"),
        ("cuda", "cuda_copy"),
    ];
    for (list, expected) in [
        (" SHM, tcp ", "shm tcp"),
        ("self,sm,cuda", "shm cuda_ipc cuda_copy"),
        ("self", ""),
        ("^tcp,cuda_ipc", "shm cuda_copy"),
        ("^ cuda", "shm tcp"),
        ("cuda,^cuda_ipc", "cuda_copy"),
        ("all", "shm tcp cuda_ipc cuda_copy"),
    ] {
        let settings = with("MEMLANE_TRANSPORTS", list);
        let allowed = lanes
            .iter()
            .filter(|(plugin, lane)| settings.allows_lane(plugin, lane));
        assert_eq!(
            allowed.map(|pair| pair.1).collect::<Vec<_>>().join(" "),
            expected,
            "{list}"
        );
        assert!(settings.allows_lane("", "self"));
    }
    assert_eq!(
        with("MEMLANE_TRANSPORTS", "shm").describe_transports(),
        "MEMLANE_TRANSPORTS=shm"
    );
}

#[test]
fn bad_values_are_refused_by_name() {
    for (variable, value, expected) in [
        ("MEMLANE_STAGING_SIZE", "64 potatoes", "a size"),
        ("MEMLANE_STAGING_SIZE", "-1", "a size"),
        ("MEMLANE_STAGING_SIZE", "1.2.3k", "a size"),
        ("MEMLANE_STAGING_SIZE", "16777216T", "a size"),
        ("MEMLANE_STAGING_SIZE", "65.536", "a size"),
        ("MEMLANE_STAGING_SIZE", "1,5G", "a size"),
        ("MEMLANE_REQUEST_LIMIT", "1,000", "without separators"),
        ("MEMLANE_PLUGIN_PATH", "/opt:~/plugins", "whole path"),
        ("MEMLANE_TUNED_LANES", "shm", "LANE KEY=VALUE"),
        (
            "MEMLANE_TUNED_LANES",
            "shm latency=1us tcp latency=2us",
            "1us tcp",
        ),
        ("MEMLANE_PEER_TIMEOUT", "30", "its unit"),
        ("MEMLANE_STATS", "maybe", "true or false"),
        ("MEMLANE_LOG", "warning", "did you mean `warn`?"),
        ("MEMLANE_ALLOCATION_CACHE_ENTRIES", "-4", "zero or more"),
        ("MEMLANE_DEMO_RING_SIZE", "auto", "a size"),
    ] {
        let message = refusal(resolve(&Config::new(), &[(variable, value)]));
        assert!(
            message.contains(&format!("{variable}={value}")),
            "{message}"
        );
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn unknown_names_get_the_nearest_valid_one() {
    let (_, warnings) = resolve(
        &Config::new(),
        &[("MEMLANE_TRANSPORT", "x"), ("OTHER", "x")],
    )
    .unwrap();
    assert_eq!(warnings.len(), 1);
    assert!(warnings[0].ends_with("did you mean `MEMLANE_TRANSPORTS`?"));
    let (_, warnings) = with_file(b"demo.ringsize = 1").unwrap();
    assert!(warnings[0].ends_with("did you mean `demo.ring_size`?"));
    let (_, warnings) = with_file(b"MEMLANE_LOG = 'info'\n[demo]\nstats = true").unwrap();
    assert!(warnings[0].ends_with("did you mean `log`?"));
    assert!(warnings[1].ends_with("move it above the first [table]"));
    let message = refusal(resolve(Config::new().set("stast", "1"), &[]));
    assert!(message.ends_with("did you mean `stats`?"));
}

#[test]
fn a_bom_crlf_and_blank_lines_change_nothing() {
    let values = |text: &str| {
        let list = with_file(text.as_bytes()).unwrap().0.list();
        list.into_iter().map(|info| info.value).collect::<Vec<_>>()
    };
    let clean = "transports = ['shm', 'tcp']\nstats = true\n[demo]\nring_size = '64k'\n";
    let untidy = format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n"));
    assert_eq!(values(&untidy), values(clean));
    assert!(values(clean).contains(&"shm,tcp".into()));
}

#[test]
fn a_script_with_crlf_line_ends_still_names_the_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "stats = true").unwrap();
    assert!(with("MEMLANE_CONFIG", &format!("{}\r", file.path().display())).flag("stats"));
}

#[test]
fn costs_may_be_spaced_like_other_values() {
    let costs = |text| with("MEMLANE_TUNED_LANES", text).costs().to_vec();
    let clean = costs("shm latency=2000ns eager_limit=8192,tcp/lo bandwidth=1024");
    assert_eq!(
        (clean[0].eager_limit, clean[1].bandwidth),
        (Some(8192), Some(1024))
    );
    let untidy = " SHM  Latency = 2 us\teager_limit=8\u{a0}KiB ,, tcp/lo bandwidth= 1k,";
    assert_eq!(costs(untidy), clean);
}

#[test]
fn bad_files_are_refused_with_the_cause() {
    for (text, expected) in [
        (&b"stats = true\nlog = = 3\n"[..], "line 2"),
        (b"format = 2\n", "reads format 1"),
        (b"a = 1979-05-27\nFormat = 2\n", "reads format 1"),
        (b"log = 'info'\nLOG = 'off'\n", "twice"),
        (b"\npeer_timeout = 10s\n", r#"line 2, "peer_timeout = 10s""#),
        (b"export MEMLANE_LOG=info\n", r#"name = "value""#),
        ("log\u{a0}= 'info'".as_bytes(), r"log\u{a0}="),
        ("log = “info”".as_bytes(), "straight quotes"),
        (b"stats = true\rlog = 'info'\r", "LF or CRLF"),
        (b"stats = true\n# caf\xe9\n", "line 2 is not UTF-8"),
        (b"l\0o\0g\0", "save the file as UTF-8"),
        (b"\xff\xfel\0o\0g\0", "UTF-8"),
        (b"log = 1979-05-27\n", "must be text"),
        (b"plugin_path = \"a\\u0000\"\n", "NUL"),
        (&vec![b'\n'; (1 << 20) + 1], "at most 1 MiB"),
    ] {
        let message = refusal(with_file(text));
        assert!(message.contains(expected), "{message}");
    }
    with_file(&vec![b'\n'; 1 << 20]).unwrap();
    let deep = format!("{}a = 1", "a.".repeat(100_000));
    assert!(with_file(deep.as_bytes()).is_err());
    let message = refusal(resolve(
        &Config::new(),
        &[("MEMLANE_CONFIG", "/no/such/file")],
    ));
    assert!(
        message.contains("MEMLANE_CONFIG=/no/such/file"),
        "{message}"
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn normal_sizes_are_stable(text in "[0-9. ]{0,44}[kKmMtiB ]{0,3}|\\PC*") {
        if let Ok(normal) = SettingType::Size.normalise(&text) {
            prop_assert!(normal.parse::<u64>().is_ok());
            prop_assert_eq!(SettingType::Size.normalise(&normal), Ok(normal));
        }
    }

    #[test]
    fn a_syntax_error_points_into_the_file(text in "[a-c\\[\\]=.'\",0-9{}\r\né ]{0,40}") {
        if let Some(rest) = file::parse(&text).err().as_deref().and_then(|e| e.strip_prefix("line ")) {
            let line: usize = rest.split(',').next().unwrap().parse().unwrap();
            prop_assert!(line <= text.split('\n').count());
        }
    }
}
