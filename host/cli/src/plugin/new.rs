//! `memlane plugin new`: writes a small working transport, and never overwrites anything.

use std::fs;
use std::io::{Write, stdout};
use std::path::Path;

use anyhow::{Context, Result};
use memlane_plugin_api::loader::{Manifest, SOURCE_FOLDER};

/// The plugin's name in the templates, which work as they stand.
const PLACEHOLDER: &str = "skeleton";

#[derive(clap::Args)]
pub struct Args {
    /// The name of the plugin, its lane and the new folder.
    #[arg(value_parser = name)]
    name: String,
    /// The language to write it in.
    #[arg(long, value_enum, default_value_t = Language::Rust)]
    lang: Language,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Language {
    Rust,
    C,
}

fn name(text: &str) -> Result<String, String> {
    Manifest::check_name(text)?;
    if ["all", "self", "sm"].contains(&text) {
        return Err(format!(
            "`{text}` has another meaning in MEMLANE_TRANSPORTS"
        ));
    }
    Ok(text.into())
}

pub fn run(Args { name, lang }: Args) -> Result<()> {
    let named = |template: &str| template.replace(PLACEHOLDER, &name);
    let (files, build, output) = match lang {
        Language::Rust => {
            // A JSON string is a TOML string too.
            let sdk = serde_json::to_string(&sdk("share/memlane/plugin-api", "", "Cargo.toml")?)?;
            let manifest =
                named(include_str!("templates/rust/Cargo.toml.in")).replace("@SDK@", &sdk);
            let source = named(include_str!("templates/rust/lib.rs"));
            let files = [
                ("Cargo.toml".into(), manifest),
                ("src/lib.rs".into(), source),
            ];
            (files, "cargo build --release", "target/release")
        }
        Language::C => {
            let include = sdk("include", "include", "memlane_plugin.h")?;
            // Make reads it, and then a shell, between double quotes.
            let include = include
                .replace('\\', "\\\\")
                .replace('"', "\\\"")
                .replace('`', "\\`")
                .replace('$', "\\$$")
                .replace('#', "\\#");
            let makefile =
                named(include_str!("templates/c/Makefile")).replace("@INCLUDE@", &include);
            let source = named(include_str!("templates/c/skeleton.c"));
            (
                [("Makefile".into(), makefile), (format!("{name}.c"), source)],
                "make",
                ".",
            )
        }
    };
    fs::create_dir(&name).with_context(|| format!("cannot create the folder {name}"))?;
    for (file, text) in files {
        let path = Path::new(&name).join(file);
        let folder = fs::create_dir_all(path.parent().unwrap_or(&path));
        (folder.and_then(|()| fs::write(&path, text)))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    writeln!(
        stdout(),
        "Wrote {name}/. Next:\n\n  cd {name}\n  {build}\n  memlane plugin check {output}/libmemlane_{name}.so\n  \
         MEMLANE_PLUGIN_PATH={output} MEMLANE_TRANSPORTS={name} memlane perf --pair -t tag_lat -s 8"
    )?;
    Ok(())
}

/// The folder that holds `file`: in this command's installed tree, or else in the source that the
/// command was built from, as after `cargo install`.
fn sdk(installed: &str, in_source: &str, file: &str) -> Result<String> {
    let command = std::env::current_exe()?;
    let installed = command
        .ancestors()
        .nth(2)
        .unwrap_or(&command)
        .join(installed);
    let missing = format!(
        "the SDK is not installed: there is no {}",
        installed.join(file).display()
    );
    let folders = [installed, Path::new(SOURCE_FOLDER).join(in_source)];
    let folder = (folders.iter().find(|folder| folder.join(file).is_file())).context(missing)?;
    let text = folder
        .to_str()
        .filter(|text| !text.contains(char::is_control));
    text.map(String::from).with_context(|| {
        let folder = folder.display();
        format!("{folder} is not plain UTF-8 text, so a build file cannot name it; move the installation")
    })
}
