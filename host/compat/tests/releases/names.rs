//! Each public surface as a list of lines, which are so worded that a compatible change only adds
//! lines.

use std::collections::BTreeSet;
use std::process::Command;
use std::{env, fs};

use crate::{HEADERS, PREFIX, RELEASES, c_names, command_names, frozen, source, stdout, write};

pub type Lines = BTreeSet<String>;
type List = (&'static str, fn() -> Lines);

const SYMBOLS: List = ("symbols", symbols);
const COMMAND: List = ("command", command_names::list);

fn symbols() -> Lines {
    let mut lines = Lines::new();
    for library in ["libmemlane.so.1", "libfabric/libmemlane-fi.so"] {
        let mut nm = Command::new("nm");
        nm.args(["--dynamic", "--defined-only"])
            .arg(PREFIX.join("lib").join(library));
        for line in stdout(&mut nm).lines() {
            // A symbol may stop being the default of its name. Linked-in plugins add their own.
            if let Some((_, symbol)) = line.split_once(" T ")
                && !symbol.starts_with("memlane_plugin_")
            {
                lines.insert(format!("{library} {}", symbol.replace("@@", "@")));
            }
        }
    }
    lines
}

#[track_caller]
pub fn assert_kept(released: &Lines, today: &Lines) {
    assert!(released.len() > 50, "the release lists only {released:?}");
    let lost = String::from_iter(released.difference(today).flat_map(|line| ["\n  ", line]));
    assert!(
        lost.is_empty(),
        "a release had these, and today's build has not:{lost}"
    );
}

/// Checks one list against each release's, and returns today's with those.
#[track_caller]
fn keeps((name, list): List) -> (Lines, Vec<Lines>) {
    let released = Vec::from_iter(RELEASES.iter().map(|release| {
        let text = fs::read_to_string(frozen(release).join(format!("names/{name}.txt"))).unwrap();
        Lines::from_iter(text.lines().map(String::from))
    }));
    let today = list();
    for released in &released {
        assert_kept(released, &today);
    }
    (today, released)
}

/// With `FREEZE` set, this writes the lists that the commit of a new release must hold.
#[test]
#[ignore = "rig: releases"]
fn this_version_is_frozen() {
    let version = concat!(
        env!("CARGO_PKG_VERSION_MAJOR"),
        ".",
        env!("CARGO_PKG_VERSION_MINOR")
    );
    let new = source("host/compat/releases").join(version);
    if env::var_os("FREEZE").is_some() {
        for (name, list) in [SYMBOLS, COMMAND] {
            let lines = String::from_iter(list().into_iter().map(|line| line + "\n"));
            write(&new.join(format!("names/{name}.txt")), &lines);
        }
    }
    let is_out = RELEASES.iter().any(|release| release.ends_with(version));
    assert!(is_out || new.join("names").exists() && new.join("programs").exists());
}

#[test]
#[ignore = "rig: releases"]
fn commands_flags_json_fields_settings_and_counters_only_grow() {
    keeps(COMMAND);
}

#[test]
#[ignore = "rig: releases"]
fn symbols_stay_and_new_ones_take_a_new_version() {
    let (today, released) = keeps(SYMBOLS);
    let version = |line: &str| line.split_once('@').map(|(_, version)| version.to_owned());
    for released in released {
        let closed = BTreeSet::from_iter(released.iter().filter_map(|line| version(line)));
        for new in today.difference(&released) {
            assert!(
                version(new).is_none_or(|version| !closed.contains(&version)),
                "{new} joins a released version; give it a new node in memlane.map"
            );
        }
    }
}

#[test]
#[ignore = "rig: releases"]
fn the_c_headers_only_grow() {
    for release in RELEASES.iter() {
        let both = |folder: &str, header: &str, list: fn(&str) -> Lines| {
            [release.join(folder), PREFIX.join("include")]
                .map(|folder| list(&fs::read_to_string(folder.join(header)).unwrap()))
        };
        for (folder, header) in HEADERS.into_iter().zip(["memlane.h", "memlane_plugin.h"]) {
            let [released, today] = both(folder, header, c_names::list);
            assert_kept(&released, &today);
        }
        // These are compiled into their users, so only their names count.
        for header in ["memlane_mpi.h", "memlane_occa.hpp"] {
            let [released, today] = both(HEADERS[0], header, c_names::inline_calls);
            let lost = Vec::from_iter(released.difference(&today));
            assert!(
                !released.is_empty() && lost.is_empty(),
                "{header} has lost {lost:?}"
            );
        }
    }
}
