//! `cargo xtask dist`: the installed tree as a relocatable tarball and as a Debian package, or the
//! source with all the crates that it needs.

mod debian;
mod notices;
mod source;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::install::{self, VERSION};
use crate::toolchain::{ARCHITECTURES, OLDEST_GLIBC, Toolchain};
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
    /// The architecture of the packages, if it is not this machine's.
    #[arg(long, value_parser = ARCHITECTURES, conflicts_with = "source")]
    arch: Option<String>,
}

pub fn run(args: Args) -> Result<()> {
    let sh = workspace::shell()?;
    let dist = sh.create_dir(workspace::target_dir()?.join("dist"))?;
    let scratch = sh.create_temp_dir()?;
    let made = match args.source {
        true => source::pack(&sh, scratch.path(), &dist)?,
        false => binaries(&sh, scratch.path(), &dist, &args)?,
    };
    made.iter().for_each(|path| println!("{}", path.display()));
    Ok(())
}

fn binaries(sh: &Shell, scratch: &Path, dist: &Path, args: &Args) -> Result<[PathBuf; 2]> {
    let architecture = args.arch.as_deref().unwrap_or(env::consts::ARCH);
    let toolchain = match Toolchain::portable(sh, architecture) {
        Err(error) if architecture == env::consts::ARCH => {
            eprintln!(
                "warning: the packages will need this machine's glibc, not {OLDEST_GLIBC}: {error:#}"
            );
            Toolchain::default()
        }
        toolchain => toolchain?,
    };
    let name = format!("memlane-{VERSION}-{architecture}-linux");
    let prefix = scratch.join(&name);
    install::install(&prefix, &args.profile, &toolchain)?;
    let glibc = needed_glibc(sh, &prefix)?;
    ensure!(
        !toolchain.is_portable() || numbers(&glibc) <= numbers(OLDEST_GLIBC),
        "the tree needs glibc {glibc}, not {OLDEST_GLIBC}; unset whatever gives Cargo another linker"
    );
    let notices = notices::collect(sh)?;
    Tree(&prefix).write("share/doc/memlane/THIRD-PARTY", notices.as_bytes(), 0o644)?;
    let tarball = dist.join(format!("{name}.tar.gz"));
    archive(sh, scratch, &name, &tarball)?;
    let package = debian::pack(sh, &prefix, (architecture, &glibc), scratch, dist)?;
    Ok([tarball, package])
}

fn numbers(version: &str) -> Option<Vec<u32>> {
    version.split('.').map(|it| it.parse().ok()).collect()
}

/// The newest version of glibc that any program or library asks for.
fn needed_glibc(sh: &Shell, prefix: &Path) -> Result<String> {
    let _in_tree = sh.push_dir(prefix);
    let needs = cmd!(
        sh,
        "find bin/memlane lib -type f ( -name memlane -o -name *.so* ) -exec readelf --version-info --wide '{}' +"
    )
    .read()?;
    let versions = (needs.split_whitespace()).filter_map(|word| word.strip_prefix("GLIBC_"));
    let newest = versions.max_by_key(|version| numbers(version));
    Ok(newest.context("the tree does not use glibc")?.into())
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
