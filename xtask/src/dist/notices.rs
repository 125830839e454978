//! The licences of the crates that are compiled into the tree, which must travel with it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::install;

pub fn collect(sh: &Shell) -> Result<String> {
    let selection = install::selection()?;
    let used = cmd!(
        sh,
        "cargo tree --locked {selection...} --edges normal,no-proc-macro --prefix none"
    )
    .read()?;
    let used: BTreeSet<_> = (used.lines())
        .map(|line| Vec::from_iter(line.split(' ').take(2)).join(" "))
        .collect();
    let compiler = cmd!(sh, "rustc -vV").read()?;
    let host = compiler
        .lines()
        .find_map(|line| line.strip_prefix("host: "));
    let host = host.context("rustc names no host")?;
    let metadata = cmd!(
        sh,
        "cargo metadata --locked --format-version 1 --filter-platform {host}"
    )
    .read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;

    let mut list = String::new();
    let mut texts = BTreeMap::<String, Vec<String>>::new();
    for package in metadata["packages"].as_array().into_iter().flatten() {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        if package["source"].is_null() || !used.contains(&name) {
            continue;
        }
        list += &format!("{name}: {}\n", field("license"));
        for file in sh.read_dir(Path::new(field("manifest_path")).with_file_name(""))? {
            let title = file
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .to_uppercase();
            let is_notice = ["LICEN", "COPYING", "NOTICE"]
                .iter()
                .any(|start| title.starts_with(start));
            if is_notice && file.is_file() {
                let text = String::from_utf8_lossy(&sh.read_binary_file(&file)?).into_owned();
                texts.entry(text).or_default().push(name.clone());
            }
        }
    }
    let mut notices = format!(
        "Memlane contains Rust's standard library (MIT OR Apache-2.0) and these crates.\n\n{list}"
    );
    for (text, names) in texts {
        notices += &format!("\n======== {}\n\n{text}", names.join(", "));
    }
    Ok(notices)
}
