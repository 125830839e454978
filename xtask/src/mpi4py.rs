//! `cargo xtask mpi4py`: the whole of mpi4py's test suite, of which `cargo xtask test` runs a part.

use anyhow::Result;
use xshell::cmd;

use crate::{rigs, workspace};

#[derive(clap::Args)]
pub struct Args {
    /// Without one, each in turn.
    #[arg(value_parser = ["openmpi", "mpich"])]
    mpi: Option<String>,
    /// Without it, each in turn.
    #[arg(long, value_parser = ["ucp", "libfabric"])]
    via: Option<String>,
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
    let tests = &Vec::from_iter(
        mpis.iter()
            .map(|mpi| format!("the_whole_suite_passes_under_{mpi}")),
    );
    for (via, package) in [("ucp", "memlane-ucp"), ("libfabric", "memlane-ofi")] {
        if args.via.as_deref().is_none_or(|wanted| wanted == via) {
            // `cargo test` alone does not build the library.
            cmd!(sh, "cargo build --package {package}").run()?;
            let options = "--ignored --nocapture --test-threads 1".split(' ');
            cmd!(
                sh,
                "cargo test --package {package} --test programs -- {options...} {tests...}"
            )
            .run()?;
        }
    }
    Ok(())
}
