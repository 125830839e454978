//! Text from a plugin, a path or a peer stays text, wherever the command shows it.

use std::ffi::OsStr;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use crate::site::{Site, json, source, succeed, text};

/// It would clear the screen in two ways, add lines, and reverse what follows.
const NASTY: &str = "bad\x1b[2J\u{9b}2J\nforged\rforged\u{2028}\u{202e}\"\\";
/// The same in C.
const NASTY_IN_C: &str = r#""bad\033[2J\302\2332J\nforged\rforged\342\200\250\342\200\256\"\\""#;

/// The text was shown, and did none of that.
#[track_caller]
fn harmless(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    let shown = [&output.stdout[..], &output.stderr].concat();
    let shown = String::from_utf8(shown).unwrap();
    let steers = |c: char| c.is_control() && c != '\n' || matches!(c, '\u{2028}' | '\u{202e}');
    assert!(shown.contains("forged"), "{command:?}: {shown}");
    assert!(!shown.contains(steers), "{command:?}: {shown:?}");
    assert!(!shown.contains("\nforged"), "{command:?}: {shown}");
    output
}

/// Its name is not UTF-8 either.
fn nasty_folder(site: &Site) -> PathBuf {
    let folder = site.path("work");
    let folder = folder.join(OsStr::from_bytes(&[NASTY.as_bytes(), b"\xff"].concat()));
    fs::create_dir(&folder).unwrap();
    folder
}

#[test]
fn a_plugins_words_stay_text_in_tables_logs_errors_and_json() {
    let site = Site::new(&[]);
    let refuse = format!("ON_OPEN=host->set_error(host->host, {NASTY_IN_C}); return -1");
    let file = site.sample("sour", &[&refuse]);
    let say = format!("host->log(host->host, 1, {NASTY_IN_C})");
    let count = format!("++*host->counter(host->host, {NASTY_IN_C})");
    let help = r#"LINES="setting=x bool on \033[2J\n""#;
    site.sample("loud", &[&format!("ON_OPEN={say}; {count}"), help]);
    for trial in ["on", "off"] {
        let run = |words: &str| {
            let mut command = site.memlane(words);
            command
                .env("MEMLANE_TRIAL", trial)
                .env("MEMLANE_STATS", "on");
            command
        };
        harmless(&mut run("info --config --routes"));
        let refused = harmless(run("info").env("MEMLANE_TRANSPORTS", "sour"));
        assert_eq!(refused.status.code(), Some(1));
        let info = json(&harmless(&mut run("info --json --config")));
        let mut plugins = info["plugins"].as_array().unwrap().iter();
        let reason = &plugins.find(|plugin| plugin["name"] == "sour").unwrap()["reason"];
        assert!(reason.as_str().unwrap().contains(NASTY), "{reason}");
    }
    harmless(&mut site.memlane("doctor"));
    json(&harmless(&mut site.memlane("doctor --json")));
    harmless(site.memlane("plugin check").arg(&file));
    json(&harmless(site.memlane("plugin check --json").arg(&file)));
}

#[test]
fn an_installation_works_wherever_it_lies_and_its_path_stays_text() {
    let site = Site::new(&[]);
    site.sample("plain", &[]);
    let folder = nasty_folder(&site);
    for part in ["bin", "lib"] {
        fs::rename(site.path(part), folder.join(part)).unwrap();
    }
    let run = |words: &str| {
        let mut command = site.program(folder.join("bin/memlane"));
        command.args(words.split_whitespace());
        command
    };
    harmless(run("info").env("MEMLANE_LOG", "trace"));
    harmless(&mut run("doctor"));
    let info = json(&harmless(&mut run("info --json")));
    let mut plugins = info["plugins"].as_array().unwrap().iter();
    let plain = plugins.find(|plugin| plugin["name"] == "plain").unwrap();
    assert_eq!(plain["state"], "loaded");
    let path = plain["path"].as_str().unwrap();
    assert!(path.contains(&format!("{NASTY}\u{fffd}/lib")), "{path:?}");

    let file = folder.join("lib/memlane/libmemlane_plain.so");
    let checked = harmless(run("plugin check --json").arg(file));
    assert!(
        checked.status.success() && checked.stderr.is_empty(),
        "{}",
        text(&checked)
    );

    fs::create_dir(folder.join("include")).unwrap();
    fs::write(folder.join("include/memlane_plugin.h"), "").unwrap();
    let refused = harmless(&mut run("plugin new pigeon --lang c"));
    assert!(text(&refused).contains("move the installation"));
}

#[test]
fn a_new_plugins_makefile_takes_the_installations_path_as_a_path() {
    let site = Site::new(&[]);
    let folder = site.path(r#"a "b" $(c) `d` #e \f 'g"#);
    fs::create_dir_all(folder.join("include")).unwrap();
    fs::rename(site.path("bin"), folder.join("bin")).unwrap();
    let header = source("plugin-api/include/memlane_plugin.h");
    fs::copy(header, folder.join("include/memlane_plugin.h")).unwrap();
    let mut new = site.program(folder.join("bin/memlane"));
    succeed(new.args(["plugin", "new", "pigeon", "--lang", "c"]));
    succeed(site.program("make").args(["-C", "pigeon", "CFLAGS="]));
}

#[test]
fn files_and_values_that_the_user_names_stay_text() {
    let site = Site::new(&[]);
    let folder = nasty_folder(&site);
    let (file, absent) = (folder.join("settings.toml"), folder.join("absent/file"));
    fs::write(&file, "stats = false\n\"\\u001b[2J\" = 1\n").unwrap();
    for words in ["info --config", "info --config --json"] {
        let output = harmless(site.memlane(words).env("MEMLANE_CONFIG", &file));
        assert!(output.status.success());
    }
    harmless(site.memlane("info").env("MEMLANE_CONFIG", &absent));
    for variable in ["MEMLANE_LOG", "MEMLANE_PLUGIN_PATH", "MEMLANE_NET_DEVICES"] {
        harmless(site.memlane("info").env(variable, NASTY));
    }
    harmless(site.memlane("info").env(format!("MEMLANE_{NASTY}"), "1"));
    for words in [
        "info",
        "tune -o",
        "plugin check --json",
        "perf --pair --plot",
        "perf -s",
    ] {
        harmless(site.memlane(words).arg(&absent).env("LC_ALL", "C"));
    }
    harmless(site.memlane("info").arg(NASTY));
}

#[test]
fn a_peers_last_words_stay_text() {
    let (site, server) = (Site::new(&[]), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = server.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let mut socket = server.accept().unwrap().0;
        writeln!(socket, "{}", serde_json::json!({ "failed": NASTY })).unwrap();
        socket.read_to_end(&mut Vec::new())
    });
    let mut client = site.memlane(&format!("perf 127.0.0.1 -p {port} -t tag_lat -s 8"));
    let output = harmless(client.stdin(Stdio::null()));
    assert_eq!(text(&output).lines().count(), 1);
}
