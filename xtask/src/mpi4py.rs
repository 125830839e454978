//! `cargo xtask mpi4py`: the whole of mpi4py's test suite, of which `cargo xtask test` runs a part.

use anyhow::Result;
use xshell::cmd;

use crate::{rigs, workspace};

#[derive(clap::Args)]
pub struct Args {
    /// Without one, each in turn.
    #[arg(value_parser = ["openmpi", "mpich"])]
    mpi: Option<String>,
}

pub fn run(args: Args) -> Result<()> {
    let sh = workspace::shell()?;
    let mpis = args
        .mpi
        .as_deref()
        .map_or(vec!["openmpi", "mpich"], |mpi| vec![mpi]);
    for name in mpis.iter().chain(&["mpi4py"]) {
        sh.set_var(rigs::variable(name), rigs::set_up(name)?);
    }
    let tests = mpis
        .iter()
        .map(|mpi| format!("mpi4py::the_whole_suite_passes_under_{mpi}"));
    // `cargo test` alone does not build the provider.
    cmd!(sh, "cargo build --package memlane-ofi").run()?;
    Ok(cmd!(
        sh,
        "cargo test --package memlane-ofi --test programs -- --ignored --nocapture --test-threads 1 --exact {tests...}"
    )
    .run()?)
}
