//! The source archive, which holds every crate of the lock file, and a Spack repository for it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::archive;
use crate::install::VERSION;

pub fn pack(sh: &Shell, scratch: &Path, dist: &Path) -> Result<[PathBuf; 2]> {
    let name = format!("memlane-{VERSION}");
    let top = sh.create_dir(scratch.join(&name))?;
    let files = files(sh)?;
    cmd!(sh, "cp --parents --no-dereference --preserve=mode,timestamps --target-directory {top} -- {files...}")
        .quiet()
        .run()?;
    // It reads the crates from wherever this checkout's own builds do.
    let vendor = top.join("vendor");
    cmd!(
        sh,
        "cargo vendor --quiet --locked --respect-source-config {vendor}"
    )
    .quiet()
    .run()?;
    let mut config: toml::Table = sh.read_file(".cargo/config.toml")?.parse()?;
    config.extend(toml::toml! {
        [source.crates-io]
        replace-with = "vendored"
        [source.vendored]
        directory = "vendor"
    });
    sh.write_file(top.join(".cargo/config.toml"), config.to_string())?;
    let tarball = dist.join(format!("{name}-source.tar.gz"));
    archive(sh, scratch, &name, &tarball)?;

    let sum = cmd!(sh, "sha256sum")
        .stdin(sh.read_binary_file(&tarball)?)
        .read()?;
    let recipe = (sh.read_file("xtask/packaging/spack/package.py")?)
        .replace("@VERSION@", VERSION)
        .replace("@SHA256@", sum.split(' ').next().context("no checksum")?);
    let repository = dist.join("spack_repo/memlane");
    sh.write_file(repository.join("packages/memlane/package.py"), recipe)?;
    sh.copy_file("xtask/packaging/spack/repo.yaml", &repository)?;
    Ok([tarball, repository])
}

/// The files that git does not ignore; without git, all but what builds have left.
fn files(sh: &Shell) -> Result<Vec<String>> {
    let listing = match sh.path_exists(".git") {
        true => cmd!(sh, "git ls-files -z --cached --others --exclude-standard"),
        false => cmd!(
            sh,
            "find . ( -name target -o -path ./vendor ) -prune -o ! -type d -print0"
        ),
    };
    let listing = listing.read()?;
    let files = listing
        .split_terminator('\0')
        .filter(|file| sh.path_exists(file));
    Ok(files.map(String::from).collect())
}
