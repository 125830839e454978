//! Keeps the tables in `docs/settings.md` equal to the declarations.

use std::fmt::Write;
use std::{env, fs};

use memlane_plugin_api::loader::Manifest;

use super::{Settings, Sources};
use crate::discovery::linked::every_first_party;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
const MARKER: &str =
    "<!-- The rest is generated: UPDATE=1 cargo test -p memlane --lib settings_page -->\n";

fn tables() -> String {
    let mut settings = Settings::resolve(&Sources::default()).unwrap();
    for plugin in every_first_party() {
        let manifest = Manifest::parse(plugin.manifest()).unwrap();
        settings.add_plugin(&manifest, &Sources::default()).unwrap();
    }
    let (mut text, mut heading) = (String::new(), String::new());
    for info in settings.list() {
        let owner = match info.name.split_once('.') {
            Some((plugin, _)) => format!("The `{plugin}` plugin"),
            None => "The runtime".into(),
        };
        if owner != heading {
            text += &format!("\n## {owner}\n\n| Name and variable | Type | Default | Meaning |\n");
            text += "|---|---|---|---|\n";
            heading = owner;
        }
        let kind = info.kind.trim_start_matches("choice:").replace('|', ", ");
        let default = match &*info.default {
            "" => String::new(),
            default => format!("`{default}`"),
        };
        let help = info.help.trim_end_matches('.').replace('|', "\\|");
        let (name, variable) = (info.name, info.variable);
        writeln!(
            text,
            "| `{name}`<br>`{variable}` | {kind} | {default} | {help}. |"
        )
        .unwrap();
    }
    text
}

#[test]
fn the_settings_page_is_current() {
    let page = fs::read_to_string(PAGE).unwrap();
    let (written, generated) = page.split_once(MARKER).unwrap();
    if env::var_os("UPDATE").is_some() {
        return fs::write(PAGE, [written, MARKER, &tables()].concat()).unwrap();
    }
    assert!(generated == tables(), "docs/settings.md is stale. {MARKER}");
}

#[test]
fn the_sample_on_the_settings_page_is_valid() {
    let page = fs::read_to_string(PAGE).unwrap();
    let sample = page
        .split("```")
        .nth(1)
        .unwrap()
        .strip_prefix("toml")
        .unwrap();
    for (name, _) in super::file::parse(sample).unwrap() {
        assert!(tables().contains(&format!("| `{name}`<br>")), "{name}");
    }
}
