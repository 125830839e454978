//! The Debian package. It is made with `tar` and `ar`, so the machine need not be a Debian.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::Result;
use xshell::{Shell, cmd};

use super::archive;
use crate::install::{MAJOR, VERSION};

const DESCRIPTION: &str = "GPU-aware transport runtime
 Memlane moves bytes between processes, in host memory or on NVIDIA or AMD GPUs,
 through shared memory, TCP or RDMA. This package has the command, the C library
 and its headers, the plugins, a drop-in for UCX, and a libfabric provider.";

/// Packs the tree at `prefix`, which it takes apart, to be installed as `/usr`.
pub fn pack(
    sh: &Shell,
    prefix: &Path,
    (architecture, glibc): (&str, &str),
    scratch: &Path,
    dist: &Path,
) -> Result<PathBuf> {
    let architecture = match architecture {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let data = sh.create_dir(scratch.join("data"))?;
    let _in_data = sh.push_dir(&data);
    fs::rename(prefix, data.join("usr"))?;
    // Debian's zsh looks here.
    let zsh = data.join("usr/share/zsh");
    fs::rename(zsh.join("site-functions"), zsh.join("vendor-completions"))?;
    let licence = sh.read_file("usr/share/doc/memlane/LICENSE-MIT")?;
    let choice = "Memlane is under the licence below, or at your choice under LICENSE-APACHE.";
    sh.write_file(
        "usr/share/doc/memlane/copyright",
        format!("{choice}\n\n{licence}"),
    )?;

    let listing = cmd!(sh, "find usr -type f").read()?;
    let mut files: Vec<_> = listing.lines().collect();
    files.sort_unstable();
    let mut kibibytes = 0;
    for file in &files {
        kibibytes += fs::metadata(data.join(file))?.len().div_ceil(1024);
    }
    let control = format!(
        "Package: memlane\nVersion: {VERSION}\nArchitecture: {architecture}\nMaintainer: {}\n\
         Installed-Size: {kibibytes}\nDepends: libc6 (>= {glibc}), libgcc-s1 | libgcc1\n\
         Suggests: libibverbs1, ibverbs-providers, libfabric1\nSection: net\nPriority: optional\n\
         Description: {DESCRIPTION}",
        maintainer(),
    );
    for (name, text) in [
        ("control", control),
        ("md5sums", cmd!(sh, "md5sum {files...}").read()?),
        (
            "shlibs",
            format!("libmemlane {MAJOR} memlane (>= {VERSION})"),
        ),
        ("triggers", "activate-noawait ldconfig".into()),
    ] {
        sh.write_file(scratch.join("control").join(name), text + "\n")?;
    }

    let _in_scratch = sh.push_dir(scratch);
    sh.write_file("debian-binary", "2.0\n")?;
    for part in ["control", "data"] {
        archive(
            sh,
            &scratch.join(part),
            ".",
            &scratch.join(format!("{part}.tar.gz")),
        )?;
    }
    let package = dist.join(format!("memlane_{VERSION}_{architecture}.deb"));
    sh.remove_path(&package)?;
    cmd!(
        sh,
        "ar rcD {package} debian-binary control.tar.gz data.tar.gz"
    )
    .quiet()
    .run()?;
    Ok(package)
}

/// Whoever builds the package, by Debian's usual variables.
fn maintainer() -> String {
    let line = |name| Some(env::var(name).ok()?.lines().next()?.to_owned());
    let name = line("DEBFULLNAME").unwrap_or("Memlane".into());
    line("DEBEMAIL").map_or(name.clone(), |address| format!("{name} <{address}>"))
}
