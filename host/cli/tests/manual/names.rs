//! What the pages mention outside their samples exists: pages, headings, commands, flags, C names,
//! variables, and UCX's names.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use crate::page::{Page, pages};
use crate::{PREFIX, assert_none, read, rig, source, stdout};

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
}

fn words_in(folder: &Path) -> BTreeSet<String> {
    let files = fs::read_dir(folder).unwrap();
    let texts = files.filter_map(|file| fs::read_to_string(file.unwrap().path()).ok());
    words(&String::from_iter(texts)).map(String::from).collect()
}

/// The words in spans that start with one of `prefixes` and are not `known`. One that ends in `_`,
/// as before a `*`, need only start a known word.
fn unknown(prefixes: &[&str], known: &BTreeSet<String>) -> Vec<String> {
    let mut mistakes = Vec::new();
    for page in pages() {
        for word in page.spans.iter().flat_map(|span| words(span)) {
            let is_known = known.contains(word)
                || word.ends_with('_') && known.iter().any(|known| known.starts_with(word));
            if !is_known && prefixes.iter().any(|prefix| word.starts_with(prefix)) {
                mistakes.push(format!("{}: there is no {word}", page.path));
            }
        }
    }
    mistakes
}

#[test]
fn every_link_leads_somewhere_and_the_readme_lists_every_page() {
    let (readme, mut mistakes) = (Page::read("README.md"), Vec::new());
    for page in pages() {
        if page.path != readme.path && !readme.links.contains(&page.path) {
            mistakes.push(format!("README.md does not list {}", page.path));
        }
        for link in page.links.iter().filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let mut target = source(&page.path);
            if !file.is_empty() {
                target.set_file_name(file);
            }
            let has_anchor = || {
                Page::read(target.to_str().unwrap())
                    .anchors
                    .contains(&anchor.into())
            };
            if !target.exists() || !anchor.is_empty() && !has_anchor() {
                mistakes.push(format!("{}: {link} leads nowhere", page.path));
            }
        }
    }
    assert_none(mistakes);
}

#[test]
fn every_c_name_and_variable_exists() {
    let mut known = words_in(&PREFIX.join("include"));
    let mut info = Command::new(PREFIX.join("bin/memlane"));
    info.args(["info", "--config"])
        .env("MEMLANE_NET_DEVICES", "lo");
    known.extend(words(&stdout(&mut info)).map(String::from));
    // The rest of that page is generated.
    let settings = read("docs/settings.md");
    known.extend(words(settings.split_once("<!--").unwrap().1).map(String::from));
    known.extend(words(&read("xtask/packaging/libmemlane/memlane.map")).map(String::from));
    let others = [
        "MEMLANE_CONFIG",
        "memlane_1",
        "memlane_mpi",
        "memlane_occa",
        "memlane_plugin",
        "memlane_pigeon",
        "memlane_static",
    ];
    known.extend(others.map(String::from));
    assert_none(unknown(&["memlane_", "MEMLANE_"], &known));
}

#[test]
#[ignore = "rig: ucx"]
fn every_name_of_ucx_exists() {
    let ucx = rig("ucx");
    let mut known = words_in(&ucx.join("include/ucp/api"));
    let programs = fs::read_dir(ucx.join("bin")).unwrap();
    known.extend(programs.map(|file| file.unwrap().file_name().display().to_string()));
    for (program, flag) in [("ucx_info", "-fa"), ("ucx_perftest", "-h")] {
        let mut command = Command::new(ucx.join("bin").join(program));
        let output = command
            .arg(flag)
            .env("UCX_NET_DEVICES", "lo")
            .output()
            .unwrap();
        known.extend(words(&String::from_utf8_lossy(&output.stdout)).map(String::from));
    }
    assert_none(unknown(&["ucp_", "UCP_", "ucx_", "UCX_"], &known));
}

/// Follows the words of a span down the subcommands, and finds its flags in the last one's help.
fn check_command(program: &Path, arguments: &str) -> Result<(), String> {
    let mut path = Vec::new();
    let help = |path: &[&str]| stdout(Command::new(program).args(path).arg("--help"));
    let mut text = help(&path);
    let arguments = arguments.split(" -- ").next().unwrap();
    for word in arguments
        .split([' ', '[', ']', '|'])
        .filter(|word| !word.is_empty())
    {
        let has = |text: &str| text.split([' ', ',', '\n']).any(|known| known == word);
        if word.starts_with('-') && !has(&text) {
            return Err(format!("there is no flag {word}"));
        }
        if !word.starts_with('-') && text.contains("\nCommands:") {
            if !text.contains(&format!("\n  {word} ")) {
                return Err(format!("there is no command {word}"));
            }
            path.push(word);
            text = help(&path);
        }
    }
    Ok(())
}

#[test]
fn every_command_and_flag_exists() {
    // Installing the tree builds `xtask`.
    let memlane = PREFIX.join("bin/memlane");
    let xtask = Path::new(env!("CARGO_BIN_EXE_memlane")).with_file_name("xtask");
    let mut checked = BTreeSet::new();
    let mut mistakes = Vec::new();
    for page in pages() {
        for span in page
            .spans
            .iter()
            .filter(|&span| checked.insert(span.clone()))
        {
            for (start, program) in [("memlane ", &memlane), ("cargo xtask ", &xtask)] {
                let arguments = span
                    .strip_prefix(start)
                    .filter(|rest| !rest.starts_with('='));
                if let Some(Err(why)) = arguments.map(|arguments| check_command(program, arguments))
                {
                    mistakes.push(format!("{}: `{span}`: {why}", page.path));
                }
            }
        }
    }
    assert_none(mistakes);
}
