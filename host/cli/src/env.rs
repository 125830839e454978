//! `memlane env`: the variables that make an MPI use this installation's libfabric provider.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Mpi {
    Openmpi,
    Mpich,
}

#[derive(clap::Args)]
pub struct Args {
    /// Without one, the variables of both. Neither MPI minds the other's.
    mpi: Option<Mpi>,
}

const VARIABLES: &[(Option<Mpi>, &str, &str)] = &[
    (None, "FI_PROVIDER", "memlane"),
    (Some(Mpi::Openmpi), "OMPI_MCA_pml", "cm"),
    (Some(Mpi::Openmpi), "OMPI_MCA_mtl", "ofi"),
    // Windows would otherwise go to UCX wherever that is installed.
    (Some(Mpi::Openmpi), "OMPI_MCA_osc", "^ucx"),
    // Open MPI hands libfabric every integer as unsigned, so MPI_MIN and MPI_MAX would be wrong.
    (Some(Mpi::Openmpi), "OMPI_MCA_osc_rdma_acc_use_amo", "0"),
    (Some(Mpi::Mpich), "MPIR_CVAR_CH4_NETMOD", "ofi"),
];

fn provider_folder() -> Result<PathBuf> {
    // The kernel gives the real path, so a link to the command does no harm.
    let command = std::env::current_exe().context("cannot find this program's file")?;
    let prefix = command.ancestors().nth(2).unwrap_or(Path::new("/"));
    let folder = prefix.join("lib/libfabric");
    let provider = folder.join("libmemlane-fi.so");
    ensure!(
        provider.is_file(),
        "{} is missing; run the command that `cargo xtask install` has installed",
        provider.display()
    );
    ensure!(
        !(folder.to_string_lossy()).contains(|c: char| c == ':' || c.is_control()),
        "{} has a colon or a control character, so it cannot go in FI_PROVIDER_PATH; move the installation",
        folder.display()
    );
    Ok(folder)
}

/// In single quotes, a POSIX shell gives no byte a meaning but the quote itself.
fn export(name: &str, value: &[u8]) -> Vec<u8> {
    let pieces: Vec<_> = value.split(|&byte| byte == b'\'').collect();
    let quoted = pieces.join(&br"'\''"[..]);
    [b"export ", name.as_bytes(), b"='", &quoted, b"'\n"].concat()
}

pub fn run(args: Args) -> Result<()> {
    let folder = provider_folder()?;
    let mut text = export("FI_PROVIDER_PATH", folder.as_os_str().as_bytes());
    for &(mpi, name, value) in VARIABLES {
        if mpi.is_none() || args.mpi.is_none() || mpi == args.mpi {
            text.extend(export(name, value.as_bytes()));
        }
    }
    Ok(io::stdout().write_all(&text)?)
}
