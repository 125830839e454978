//! `cargo xtask dist`: the installed tree as a relocatable tarball and as a Debian package, or the
//! source with all the crates that it needs.

mod debian;
mod notices;
mod source;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::install::{self, VERSION};
use crate::tree::Tree;
use crate::workspace;

#[derive(clap::Args)]
pub struct Args {
    /// Pack the source instead, for builds without a network, and a Spack repository for it.
    #[arg(long)]
    source: bool,
    /// Cargo's profile; `dev` builds sooner and runs slower.
    #[arg(long, default_value = "release", conflicts_with = "source")]
    profile: String,
}

pub fn run(args: Args) -> Result<()> {
    let sh = workspace::shell()?;
    let dist = sh.create_dir(workspace::target_dir()?.join("dist"))?;
    let scratch = sh.create_temp_dir()?;
    let made = match args.source {
        true => source::pack(&sh, scratch.path(), &dist)?,
        false => binaries(&sh, scratch.path(), &dist, &args.profile)?,
    };
    made.iter().for_each(|path| println!("{}", path.display()));
    Ok(())
}

fn binaries(sh: &Shell, scratch: &Path, dist: &Path, profile: &str) -> Result<[PathBuf; 2]> {
    let name = format!("memlane-{VERSION}-{}-linux", env::consts::ARCH);
    let prefix = scratch.join(&name);
    install::install(&prefix, profile)?;
    let notices = notices::collect(sh)?;
    Tree(&prefix).write("share/doc/memlane/THIRD-PARTY", notices.as_bytes(), 0o644)?;
    let tarball = dist.join(format!("{name}.tar.gz"));
    archive(sh, scratch, &name, &tarball)?;
    Ok([tarball, debian::pack(sh, &prefix, scratch, dist)?])
}

/// Packs `member` of `folder`. The result does not depend on the user, the umask or the order of
/// the files on disk; nor on their times, if `SOURCE_DATE_EPOCH` is set.
fn archive(sh: &Shell, folder: &Path, member: &str, to: &Path) -> Result<()> {
    let time = env::var("SOURCE_DATE_EPOCH").map(|seconds| format!("--mtime=@{seconds}"));
    cmd!(sh, "tar --create --gzip --file {to} --directory {folder}")
        .args(["--format=gnu", "--sort=name", "--mode=u+w,go=u,go-w,a-s"])
        .args(["--owner=root:0", "--group=root:0"])
        .args(time)
        .arg(member)
        .quiet()
        .run()?;
    Ok(())
}
