//! The public items of the two crates, against each release's. What is hidden from the documentation
//! or behind the feature `unstable` is not among them.
//!
//! `cargo-semver-checks` knows the rules of what may be removed or added, but compares no types. So
//! each item's signature, as `public-api` prints it, must stay as well.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use crate::names::{Lines, assert_kept};
use crate::{RELEASES, cargo, rig, scratch, source, stdout};

const CRATES: [&str; 2] = ["memlane", "memlane_plugin_api"];
const STANDARD: [&str; 3] = ["core", "alloc", "std"];
/// Traits that come and go with the compiler.
const IGNORED: [&str; 3] = ["::Freeze ", "::UnsafeUnpin ", "::StructuralPartialEq "];

/// One version of one crate.
struct Api {
    /// rustdoc's JSON of every item, which `cargo-semver-checks` wants.
    whole: PathBuf,
    /// Its signatures and features.
    lines: Lines,
}

static TODAY: LazyLock<[Api; 2]> = LazyLock::new(|| document(&source(""), None));
static RELEASED: LazyLock<Vec<[Api; 2]>> = LazyLock::new(|| {
    let one = |release: &PathBuf| document(release, Some(&scratch(release).join("docs")));
    RELEASES.iter().map(one).collect()
});

/// A release needs its own build folder, or Cargo takes today's crates for its own.
fn document(top: &Path, target: Option<&Path>) -> [Api; 2] {
    let cargo = |words: &str| {
        let mut cargo = cargo(top, words);
        cargo.envs(target.map(|folder| ("CARGO_TARGET_DIR", folder)));
        cargo
    };
    let metadata = stdout(&mut cargo("metadata --format-version 1 --no-deps"));
    let metadata: Value = serde_json::from_str(&metadata).unwrap();
    let folder = Path::new(metadata["target_directory"].as_str().unwrap()).join("doc");
    let json = |ending: &str, flags: &str| {
        let mut doc =
            cargo("doc --locked --no-deps --no-default-features -p memlane -p memlane-plugin-api");
        doc.env("RUSTDOC", source("host/compat/tests/releases/rustdoc-json"));
        stdout(doc.env("ALSO_DOCUMENT", flags));
        CRATES.map(|name| {
            let file = folder.join(name).with_extension(ending);
            fs::rename(file.with_extension("json"), &file).unwrap();
            file
        })
    };
    let public = json("public", "");
    let whole = json("whole", "--document-private-items --document-hidden-items");
    [0, 1].map(|at| {
        let mut packages = metadata["packages"].as_array().unwrap().iter();
        let package = packages.find(|package| package["name"] == CRATES[at].replace('_', "-"));
        let features = package.unwrap()["features"].as_object().unwrap().keys();
        let mut lines = signatures(&public[at]);
        lines.extend(features.map(|name| format!("feature {name} of {}", CRATES[at])));
        let whole = whole[at].clone();
        Api { whole, lines }
    })
}

/// Without the words that a compatible change may add or take away.
fn signatures(json: &Path) -> Lines {
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true);
    let api = api.build().unwrap();
    let is_promise =
        |line: &String| !line.contains(" !") && !IGNORED.iter().any(|name| line.contains(name));
    let lines = api.items().map(ToString::to_string).filter(is_promise);
    lines
        .map(|line| {
            line.replace("const fn ", "fn ")
                .replace("const unsafe fn ", "unsafe fn ")
        })
        .map(|line| line.replace("#[non_exhaustive] ", ""))
        .collect()
}

#[test]
#[ignore = "rig: releases"]
fn signatures_and_features_stay() {
    for released in RELEASED.iter() {
        for (released, today) in released.iter().zip(&*TODAY) {
            assert_kept(&released.lines, &today.lines);
        }
    }
}

#[test]
fn the_api_has_no_type_of_another_crate() {
    for line in TODAY.iter().flat_map(|api| &api.lines) {
        let paths = line.split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':');
        for (first, _) in paths.filter_map(|path| path.split_once("::")) {
            let is_crate = first.starts_with(char::is_lowercase);
            assert!(
                !is_crate || STANDARD.contains(&first) || CRATES.contains(&first),
                "the API has a type of {first}: {line}"
            );
        }
    }
}

#[test]
#[ignore = "rig: releases, semver-checks"]
fn no_change_needs_a_major_version() {
    for released in RELEASED.iter() {
        for (released, today) in released.iter().zip(&*TODAY) {
            let mut checks = Command::new(rig("SEMVER_CHECKS").join("bin/cargo-semver-checks"));
            checks.args("semver-checks --color never --release-type minor".split(' '));
            checks.arg("--baseline-rustdoc").arg(&released.whole);
            checks.arg("--current-rustdoc").arg(&today.whole);
            let output = checks.output().unwrap();
            let [report, log] =
                [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
            let failures = Vec::from_iter(report.split("--- failure ").skip(1));
            assert_eq!(output.status.success(), failures.is_empty(), "{log}");
            let is_allowed = |failure: &&str| only_grows_sized_structs(failure, &released.lines);
            assert!(failures.iter().all(is_allowed), "{report}{log}");
        }
    }
}

/// A struct that starts with `size` may gain fields, since its literals must end with a default.
fn only_grows_sized_structs(failure: &str, released: &Lines) -> bool {
    let has_size = |place: &str| {
        let name = place
            .strip_prefix("  field ")
            .and_then(|rest| rest.split_once('.'));
        let field = name.map(|(name, _)| format!("pub memlane_plugin_api::abi::{name}::size: u64"));
        field.is_some_and(|field| released.contains(&field))
    };
    let places = failure.split_once("Failed in:\n").map(|(_, places)| places);
    failure.starts_with("constructible_struct_adds_field:")
        && places.is_some_and(|places| places.trim_end().lines().all(has_size))
}
