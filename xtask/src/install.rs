//! `cargo xtask install`: builds the command, the libraries and the plugins, and lays them out in
//! a tree that can be moved. No plugin is linked into anything here.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

use crate::toolchain::Toolchain;
use crate::tree::Tree;
use crate::workspace;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const MAJOR: &str = env!("CARGO_PKG_VERSION_MAJOR");
/// What Rust's standard library needs, besides the compiler's own libraries.
const SYSTEM_LIBRARIES: &str = "-lutil -lrt -lpthread -lm -ldl";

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
    install(&prefix, &args.profile, &Toolchain::default())?;
    eprintln!("installed in {}", prefix.display());
    Ok(())
}

/// Installs in the build folder, for other commands to run, and returns the prefix.
pub fn locally(profile: &str) -> Result<PathBuf> {
    let prefix = workspace::target_dir()?.join("installed").join(profile);
    install(&prefix, profile, &Toolchain::default())?;
    Ok(prefix)
}

/// The same for only the C library, the drop-in for UCX and the lanes that every machine has, which is far quicker.
pub fn library_locally(profile: &str) -> Result<PathBuf> {
    const LANES: [&str; 2] = ["shm", "tcp"];
    let prefix = workspace::target_dir()?.join(format!("installed/{profile}-library"));
    let packages = ["capi", "ucp"].iter().chain(&LANES);
    let selection = packages.map(|name| format!("--package=memlane-{name}"));
    let selection: Vec<_> = selection.chain(["--no-default-features".into()]).collect();
    let toolchain = &Toolchain::default();
    let (tree, built) = (Tree(&prefix), build(profile, &selection, toolchain)?);
    c_library(&tree, &built, toolchain)?;
    drop_in(&tree, &built, toolchain)?;
    for name in LANES {
        plugin(&tree, &built, name)?;
    }
    Ok(prefix)
}

/// Cargo's arguments for the packages of the tree, with their features.
pub fn selection() -> Result<Vec<String>> {
    let packages = ["cli", "capi", "ofi", "ucp"]
        .map(String::from)
        .into_iter()
        .chain(plugins()?);
    let features = [
        "--no-default-features",
        "--features=memlane-cli/layout,memlane-plugin-api/allocator",
    ]
    .map(String::from);
    Ok((packages.map(|name| format!("--package=memlane-{name}")))
        .chain(features)
        .collect())
}

/// Returns the folder of the built files.
fn build(profile: &str, selection: &[String], toolchain: &Toolchain) -> Result<PathBuf> {
    // Tests run the files in `target/debug`, which have other features and must stay as they are.
    let (target, folder) = match profile {
        "dev" => (workspace::target_dir()?.join("unlinked"), "debug"),
        _ => (workspace::target_dir()?, profile),
    };
    let sh = workspace::shell()?;
    (toolchain.cargo_build(&sh))
        .args(["--locked", "--profile", profile, "--target-dir"])
        .arg(&target)
        .args(selection)
        .quiet()
        .run()?;
    Ok((target.join(toolchain.other_target().unwrap_or_default())).join(folder))
}

fn plugin(tree: &Tree, built: &Path, name: &str) -> Result<()> {
    let file = format!("libmemlane_{name}.so");
    tree.copy(&built.join(&file), &format!("lib/memlane/{file}"))
}

pub fn install(prefix: &Path, profile: &str, toolchain: &Toolchain) -> Result<()> {
    let (root, built) = (workspace::root(), build(profile, &selection()?, toolchain)?);
    let tree = Tree(prefix);
    tree.copy(&built.join("memlane"), "bin/memlane")?;
    manual(&tree, &built.join("memlane"), toolchain)?;
    c_library(&tree, &built, toolchain)?;
    drop_in(&tree, &built, toolchain)?;
    tree.copy(
        &built.join("libmemlane_fi.so"),
        "lib/libfabric/libmemlane-fi.so",
    )?;
    for name in plugins()? {
        plugin(&tree, &built, &name)?;
    }
    tree.copy(
        &root.join("plugin-api/include/memlane_plugin.h"),
        "include/memlane_plugin.h",
    )?;
    for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
        tree.copy(&root.join(licence), &format!("share/doc/memlane/{licence}"))?;
    }
    tree.copy(
        &root.join("xtask/packaging/modulefile"),
        &format!("share/modulefiles/memlane/{VERSION}"),
    )?;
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

/// The manual pages and the completion scripts, which the command generates.
fn manual(tree: &Tree, memlane: &Path, toolchain: &Toolchain) -> Result<()> {
    let sh = workspace::shell()?;
    let scratch = sh.create_temp_dir()?;
    let pages = scratch.path();
    let memlane = || toolchain.program(&sh, memlane).quiet();
    memlane().arg("manual").arg(pages).run()?;
    tree.copy(pages, "share/man/man1")?;
    for (shell, file) in [
        ("bash", "share/bash-completion/completions/memlane"),
        ("fish", "share/fish/vendor_completions.d/memlane.fish"),
        ("zsh", "share/zsh/site-functions/_memlane"),
    ] {
        let script = memlane().args(["completions", shell]).output()?.stdout;
        tree.write(file, &script, 0o644)?;
    }
    Ok(())
}

struct SharedLibrary<'a> {
    soname: &'a str,
    /// The linker's list of what it exports.
    versions: PathBuf,
    /// Each pulls what it needs out of an archive.
    functions: BTreeSet<String>,
    inputs: Vec<OsString>,
}

impl SharedLibrary<'_> {
    fn link(self, tree: &Tree, toolchain: &Toolchain, file: &str) -> Result<()> {
        let Self {
            soname, versions, ..
        } = self;
        let sh = workspace::shell()?;
        let scratch = sh.create_temp_dir()?;
        let linked = scratch.path().join(soname);
        // `nodelete`: exit handlers and plugins hold pointers into it.
        toolchain.cc(&sh)
            .args(["-shared", &format!("-Wl,-soname,{soname}"), "-o"])
            .arg(&linked)
            .args(["-Xlinker", "--version-script", "-Xlinker"])
            .arg(versions)
            .arg("-Wl,--gc-sections,--as-needed,--strip-debug,-z,defs,-z,relro,-z,now,-z,nodelete,-z,noexecstack")
            .args(self.functions.iter().map(|name| format!("-Wl,--undefined={name}")))
            .args(self.inputs)
            .args(SYSTEM_LIBRARIES.split(' '))
            .quiet()
            .run()
            .with_context(|| format!("cannot link {soname}"))?;
        tree.copy(&linked, file)
    }
}

/// `libucp.so.0`, in a folder where no loader looks by itself.
fn drop_in(tree: &Tree, built: &Path, toolchain: &Toolchain) -> Result<()> {
    let source = workspace::root().join("host/ucp/src");
    // It is preloaded, so it must not bring an older libgcc_s than the program's own.
    let flags = [
        "-O2",
        "-fPIC",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-static-libgcc",
    ]
    .map(OsString::from);
    let whole = [
        "-Wl,--whole-archive".into(),
        built.join("libmemlane_ucp.a"),
        "-Wl,--no-whole-archive".into(),
    ];
    let files = [source.join("ucs.c")]
        .into_iter()
        .chain(whole)
        .map(OsString::from);
    let library = SharedLibrary {
        soname: "libucp.so.0",
        versions: workspace::root().join("xtask/packaging/libucp.map"),
        functions: BTreeSet::new(),
        inputs: flags.into_iter().chain(files).collect(),
    };
    library.link(tree, toolchain, "lib/memlane/ucp/libucp.so.0")
}

/// `memlane.h`, both libraries, and the files by which build systems find them.
fn c_library(tree: &Tree, built: &Path, toolchain: &Toolchain) -> Result<()> {
    let source = workspace::root().join("host/capi");
    let packaging = workspace::root().join("xtask/packaging/libmemlane");
    let archive = built.join("libmemlane_capi.a");
    let (soname, file) = (
        format!("libmemlane.so.{MAJOR}"),
        format!("libmemlane.so.{VERSION}"),
    );
    // Each function of the header pulls what it needs out of the archive.
    let header = fs::read_to_string(source.join("include/memlane.h"))?;
    let words = header.split_inclusive(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let functions = words.filter_map(|word| word.strip_prefix("memlane_")?.strip_suffix('('));
    let functions = functions.map(|name| format!("memlane_{name}")).collect();
    let library = SharedLibrary {
        soname: &soname,
        versions: packaging.join("memlane.map"),
        functions,
        inputs: vec![archive.clone().into()],
    };
    library.link(tree, toolchain, &format!("lib/{file}"))?;
    tree.replace(&format!("lib/{soname}"), |new| symlink(&file, new))?;
    tree.replace("lib/libmemlane.so", |new| symlink(&soname, new))?;
    tree.copy(&archive, "lib/libmemlane.a")?;
    tree.copy(&source.join("include"), "include")?;
    for (folder, name) in [
        ("pkgconfig", "memlane.pc"),
        ("pkgconfig", "memlane-static.pc"),
        ("cmake/Memlane", "MemlaneConfig.cmake"),
        ("cmake/Memlane", "MemlaneConfigVersion.cmake"),
    ] {
        let text = fs::read_to_string(packaging.join(name))?
            .replace("@VERSION@", VERSION)
            .replace("@MAJOR@", MAJOR)
            .replace("@SYSTEM_LIBRARIES@", SYSTEM_LIBRARIES);
        tree.write(&format!("lib/{folder}/{name}"), text.as_bytes(), 0o644)?;
    }
    Ok(())
}

/// The source of `plugin-api` and of its crate for GPU plugins, as a workspace of their own.
fn rust_sdk(tree: &Tree) -> Result<()> {
    const FOLDER: &str = "share/memlane/plugin-api";
    let source = workspace::root().join("plugin-api");
    let read = |folder: &Path| -> Result<toml::Table> {
        Ok(fs::read_to_string(folder.join("Cargo.toml"))?.parse()?)
    };
    let (mut manifest, top) = (read(&source)?, read(workspace::root())?);
    manifest.retain(|key, _| !["dev-dependencies", "test", "lints"].contains(&key));
    let gpu = read(&source.join("gpu"))?;
    let mut inherited = toml::toml! { members = ["gpu"] };
    inherited.insert("lints".into(), top["workspace"]["lints"].clone());
    inherited.insert("package".into(), top["workspace"]["package"].clone());
    let mut versions = top["workspace"]["dependencies"]
        .as_table()
        .cloned()
        .unwrap_or_default();
    versions.retain(|name, _| {
        [&manifest, &gpu]
            .iter()
            .any(|user| user["dependencies"].get(name).is_some())
    });
    versions["memlane-plugin-api"]["path"] = ".".into();
    inherited.insert("dependencies".into(), versions.into());
    manifest.insert("workspace".into(), inherited.into());
    let text = format!("# The Rust SDK of Memlane {VERSION}.\n{manifest}");
    tree.write(&format!("{FOLDER}/Cargo.toml"), text.as_bytes(), 0o644)?;
    for part in ["build.rs", "src", "include", "gpu/Cargo.toml", "gpu/src"] {
        tree.copy(&source.join(part), &format!("{FOLDER}/{part}"))?;
    }
    Ok(())
}
