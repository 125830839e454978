//! `cargo xtask gpu-bundle`: the installed tree, the GPU tests and the script that runs them, in one
//! archive for a machine that has a GPU driver and nothing else.

use std::fs;

use anyhow::{Result, ensure};
use xshell::cmd;

use crate::{install, workspace};

/// Programs beyond the installed ones, each with its package. To run one, add a script to
/// `gpu-tests/bundle/steps`.
const PROGRAMS: &[(&str, &str)] = &[
    ("memlane-gpu-suite", "gpu-suite"),
    ("memlane-gpu-suite", "gpu-baseline"),
];

const NAME: &str = "memlane-gpu-bundle";
const MAX_BYTES: u64 = 50 << 20;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> Result<()> {
    let (sh, target) = (workspace::shell()?, workspace::target_dir()?);
    let tree = target.join(NAME);
    sh.remove_path(&tree)?;
    cmd!(sh, "cp -R gpu-tests/bundle {tree}").quiet().run()?;
    install::install(&tree, "release")?;

    let selection = PROGRAMS
        .iter()
        .flat_map(|&(package, program)| ["--package", package, "--bin", program]);
    cmd!(sh, "cargo build --release {selection...}")
        .quiet()
        .run()?;
    for (_, program) in PROGRAMS {
        sh.copy_file(target.join("release").join(program), tree.join("bin"))?;
    }
    cmd!(sh, "find {tree}/lib -name *.a -delete")
        .quiet()
        .run()?;
    cmd!(sh, "chmod -R go-w {tree}").quiet().run()?;

    // A source archive has no history.
    let commit = cmd!(sh, "git describe --always --dirty")
        .ignore_stderr()
        .read();
    let version = format!(
        "Memlane {} {}",
        env!("CARGO_PKG_VERSION"),
        commit.unwrap_or_default()
    );
    sh.write_file(tree.join("VERSION"), format!("{}\n", version.trim_end()))?;

    let archive = target.join(format!("{NAME}.tar.gz"));
    cmd!(
        sh,
        "tar --create --gzip --owner=0 --group=0 --file {archive} -C {target} {NAME}"
    )
    .quiet()
    .run()?;
    let bytes = fs::metadata(&archive)?.len();
    ensure!(
        bytes < MAX_BYTES,
        "the bundle has {bytes} bytes, and at most {MAX_BYTES} are allowed"
    );
    eprintln!(
        "{} KiB; unpack it on the GPU machine and run {NAME}/run",
        bytes >> 10
    );
    println!("{}", archive.display());
    Ok(())
}
