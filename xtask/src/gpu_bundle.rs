//! `cargo xtask gpu-bundle`: the installed tree, the GPU tests and the script that runs them, in one
//! archive for a machine that has a GPU driver and nothing else.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::cmd;

use crate::{install, rigs, workspace};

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

/// What `ucx_perftest -m cuda` needs of the rig on one node.
const UCX_FILES: &[&str] = &[
    "bin/ucx_perftest",
    "lib/libgcc_s.so.1",
    "lib/libgomp.so.1",
    "lib/libstdc++.so.6",
    "lib/libucm.so.0",
    "lib/libucp.so.0",
    "lib/libucs.so.0",
    "lib/libuct.so.0",
    "lib/ucx/libucm_cuda.so.0",
    "lib/ucx/libuct_cma.so.0",
    "lib/ucx/libuct_cuda.so.0",
    "lib/ucx/libucx_perftest_cuda.so.0",
];

const NAME: &str = "memlane-gpu-bundle";
const MAX_BYTES: u64 = 60 << 20;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> Result<()> {
    let (sh, target) = (workspace::shell()?, workspace::target_dir()?);
    let tree = target.join(NAME);
    sh.remove_path(&tree)?;
    cmd!(sh, "cp -R gpu-tests/bundle {tree}").quiet().run()?;
    install::install(&tree, "release", &Default::default())?;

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
    pack_ucx(&tree.join("ucx"))?;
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

fn pack_ucx(folder: &Path) -> Result<()> {
    let (sh, ucx) = (workspace::shell()?, rigs::set_up("ucx")?);
    for file in UCX_FILES {
        sh.create_dir(folder.join(file).with_file_name(""))?;
        sh.copy_file(ucx.join(file), folder.join(file))?;
    }
    let runtime = rigs::set_up("cuda13-headers")?.join("nvidia/cu13/lib/libcudart.so.13");
    Ok(sh.copy_file(runtime, folder.join("lib"))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "rig: ucx, cuda13-headers"]
    fn the_packed_ucx_lacks_only_the_gpu_driver() {
        let sh = workspace::shell().unwrap();
        let folder = sh.create_temp_dir().unwrap();
        pack_ucx(folder.path()).unwrap();
        let files = UCX_FILES.iter().map(|file| folder.path().join(file));
        let needs = cmd!(sh, "ldd {files...}").env_remove("LD_LIBRARY_PATH");
        let needs = needs.read().unwrap();
        assert!(needs.contains("libcudart.so.13 => /"), "{needs}");
        for line in needs.lines().filter(|line| line.contains("not found")) {
            let driver = ["libcuda.so.1", "libnvidia-ml.so.1"];
            assert!(driver.iter().any(|name| line.contains(name)), "{line}");
        }
    }
}
