//! `memlane env`: the variables that make an MPI use this installation's libfabric provider.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Mpi {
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

/// A file of this installation.
pub fn installed(file: &str) -> Result<PathBuf> {
    // The kernel gives the real path, so a link to the command does no harm.
    let command = std::env::current_exe().context("cannot find this program's file")?;
    let path = (command.ancestors().nth(2).unwrap_or(Path::new("/"))).join(file);
    ensure!(
        path.is_file(),
        "{} is missing; run the command that `cargo xtask install` has installed",
        path.display()
    );
    Ok(path)
}

fn provider_folder() -> Result<PathBuf> {
    let mut folder = installed("lib/libfabric/libmemlane-fi.so")?;
    folder.pop();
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

/// Without an MPI, those of both.
pub fn variables(wanted: Option<Mpi>) -> Result<Vec<(&'static str, OsString)>> {
    let is_wanted = |mpi: Option<Mpi>| mpi.is_none() || wanted.is_none() || mpi == wanted;
    let rows = VARIABLES.iter().filter(|row| is_wanted(row.0));
    let first = ("FI_PROVIDER_PATH", provider_folder()?.into());
    Ok(Vec::from_iter(
        [first]
            .into_iter()
            .chain(rows.map(|row| (row.1, row.2.into()))),
    ))
}

pub fn run(args: Args) -> Result<()> {
    let variables = variables(args.mpi)?;
    let lines = (variables.iter()).flat_map(|(name, value)| export(name, value.as_bytes()));
    Ok(io::stdout().write_all(&Vec::from_iter(lines))?)
}
