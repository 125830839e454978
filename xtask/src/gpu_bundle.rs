//! `cargo xtask gpu-bundle`: the installed tree, the GPU tests and the script that runs them, in one
//! archive for a machine that has a GPU driver and nothing else.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::cmd;

use crate::{install, workspace};

/// Programs beyond the installed ones, each with its package. To run one, add a script to
/// `gpu-tests/bundle/steps`.
const PROGRAMS: &[(&str, &str)] = &[
    ("memlane-gpu-suite", "gpu-suite"),
    ("memlane-gpu-suite", "gpu-baseline"),
];

/// Test programs, each with its package, its target and its name in the bundle. They measure
/// nothing, so they are built as `cargo xtask test` builds them.
const TESTS: &[(&str, &str, &str)] = &[
    ("memlane", "suite", "lane-suite"),
    ("memlane-rdma-tests", "rdma", "rdma-suite"),
    ("memlane-mlx5-model", "model", "mlx5-suite"),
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
    for (package, test, name) in TESTS {
        let messages = cmd!(sh, "cargo test --no-run -p {package} --test {test} --message-format json-render-diagnostics").read()?;
        let mut messages = messages
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let built = messages
            .rfind(|message| message["target"]["name"] == *test)
            .unwrap_or_default();
        let program = built["executable"]
            .as_str()
            .context("cargo names no test program")?;
        cmd!(sh, "strip -o {tree}/bin/{name} {program}")
            .quiet()
            .run()?;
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
