//! `cargo xtask install`: builds the command, the libraries and the plugins, and lays them out in
//! a tree that can be moved. No plugin is linked into anything here.

use std::fs::{self, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{self, Path, PathBuf};
use std::{env, process};

use anyhow::{Context, Result};
use xshell::cmd;

use crate::workspace;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub struct Args {
    /// The top of the tree. `DESTDIR` is put in front of it.
    #[arg(long)]
    prefix: PathBuf,
    /// Cargo's profile; `dev` builds sooner and runs slower.
    #[arg(long, default_value = "release")]
    profile: String,
}

pub fn run(args: Args) -> Result<()> {
    let mut prefix = path::absolute(args.prefix)?;
    if let Some(staging) = env::var_os("DESTDIR").filter(|folder| !folder.is_empty()) {
        prefix = path::absolute(staging)?.join(prefix.strip_prefix("/")?);
    }
    install(&prefix, &args.profile)?;
    eprintln!("installed in {}", prefix.display());
    Ok(())
}

pub fn install(prefix: &Path, profile: &str) -> Result<()> {
    let (root, plugins) = (workspace::root(), plugins()?);
    let packages = ["cli"]
        .into_iter()
        .chain(plugins.iter().map(String::as_str));
    let packages: Vec<_> = packages
        .map(|name| format!("--package=memlane-{name}"))
        .collect();
    let sh = workspace::shell()?;
    cmd!(
        sh,
        "cargo build --profile {profile} --no-default-features --features memlane-cli/layout {packages...}"
    )
    .quiet()
    .run()?;
    let built = workspace::target_dir()?.join(if profile == "dev" { "debug" } else { profile });

    let tree = Tree(prefix);
    tree.copy(&built.join("memlane"), "bin/memlane")?;
    for name in plugins {
        let file = format!("libmemlane_{name}.so");
        tree.copy(&built.join(&file), &format!("lib/memlane/{file}"))?;
    }
    tree.copy(
        &root.join("plugin-api/include/memlane_plugin.h"),
        "include/memlane_plugin.h",
    )?;
    for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
        tree.copy(&root.join(licence), &format!("share/doc/memlane/{licence}"))?;
    }
    rust_sdk(&tree)
}

/// The folders of `plugins/`, each of which holds the crate `memlane-NAME`.
fn plugins() -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(workspace::root().join("plugins"))? {
        let entry = entry?;
        if entry.path().join("Cargo.toml").exists() {
            names.push(entry.file_name().to_string_lossy().into_owned());
        }
    }
    names.sort();
    Ok(names)
}

/// The source of `plugin-api`, as a crate that needs no workspace.
fn rust_sdk(tree: &Tree) -> Result<()> {
    const FOLDER: &str = "share/memlane/plugin-api";
    let source = workspace::root().join("plugin-api");
    let read = |folder: &Path| -> Result<toml::Table> {
        Ok(fs::read_to_string(folder.join("Cargo.toml"))?.parse()?)
    };
    let (mut manifest, top) = (read(&source)?, read(workspace::root())?);
    manifest.retain(|key, _| !["dev-dependencies", "test", "lints"].contains(&key));
    // What the manifest inherits comes from a workspace of its own.
    let mut inherited = toml::Table::new();
    inherited.insert("package".into(), top["workspace"]["package"].clone());
    let mut versions = top["workspace"]["dependencies"]
        .as_table()
        .cloned()
        .unwrap_or_default();
    versions.retain(|name, _| manifest["dependencies"].get(name).is_some());
    inherited.insert("dependencies".into(), versions.into());
    manifest.insert("workspace".into(), inherited.into());
    let text = format!("# The Rust SDK of Memlane {VERSION}.\n{manifest}");
    tree.write(&format!("{FOLDER}/Cargo.toml"), text.as_bytes(), 0o644)?;
    for part in ["build.rs", "src", "include"] {
        tree.copy(&source.join(part), &format!("{FOLDER}/{part}"))?;
    }
    Ok(())
}

/// Files go in whole and by renaming, so that running programs keep the old ones. Their modes do
/// not depend on the umask, since the runtime rejects plugins that others can write.
struct Tree<'a>(&'a Path);

impl Tree<'_> {
    fn copy(&self, from: &Path, to: &str) -> Result<()> {
        let unreadable = || format!("cannot read {}", from.display());
        let metadata = fs::metadata(from).with_context(unreadable)?;
        if metadata.is_dir() {
            for entry in fs::read_dir(from)? {
                let entry = entry?;
                self.copy(
                    &entry.path(),
                    &format!("{to}/{}", entry.file_name().display()),
                )?;
            }
            return Ok(());
        }
        let mode = if metadata.permissions().mode() & 0o100 != 0 {
            0o755
        } else {
            0o644
        };
        self.write(to, &fs::read(from).with_context(unreadable)?, mode)
    }

    fn write(&self, to: &str, bytes: &[u8], mode: u32) -> Result<()> {
        // An unchanged plugin keeps the verdict of its trial load.
        if fs::read(self.0.join(to)).is_ok_and(|old| old == bytes) {
            return Ok(());
        }
        self.replace(to, |new| {
            fs::write(new, bytes)?;
            fs::set_permissions(new, Permissions::from_mode(mode))
        })
    }

    fn replace(&self, to: &str, make: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
        let path = self.0.join(to);
        let new = path.with_file_name(format!(".memlane-{}", process::id()));
        let folder = path.parent().unwrap_or(self.0);
        (fs::DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(folder))
        .and_then(|()| make(&new))
        .and_then(|()| fs::rename(&new, &path))
        .with_context(|| format!("cannot write {}", path.display()))
    }
}
