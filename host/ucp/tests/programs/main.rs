//! An installed `libucp.so.0` under its clients, started by `memlane run`. Each test that moves data
//! reads from Memlane's counters that Memlane moved it.

mod cases;
mod clients;
#[allow(dead_code, reason = "the provider's tests use the rest")]
#[path = "../../../ofi/tests/programs/job.rs"]
mod job;
mod launch;
mod mpi;
#[path = "../../../capi/tests/installed/staging.rs"]
mod staging;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use job::{Mpi, succeed, unselected};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests");

/// The guest has no Cargo, and finds the tree that the host's tests have installed.
static PREFIX: LazyLock<PathBuf> =
    LazyLock::new(
        || match std::path::Path::new("/sys/class/infiniband/rxe0").exists() {
            true => staging::prefix(),
            false => staging::install(succeed),
        },
    );

fn library() -> PathBuf {
    PREFIX.join("lib/memlane/ucp/libucp.so.0")
}

/// `memlane run`, behind the words of `before`.
fn run_behind(before: &[&str], seconds: u32) -> Command {
    let memlane = PREFIX.join("bin/memlane");
    let mut words = Vec::from_iter(before.iter().map(OsStr::new));
    words.extend([memlane.as_os_str(), "run".as_ref()]);
    let mut command = unselected(words[0], seconds);
    command.args(&words[1..]).env("OMPI_MCA_btl", "self,sm");
    command
}

fn on_memlane(program: impl AsRef<OsStr>, seconds: u32) -> Command {
    let mut command = run_behind(&[], seconds);
    command.arg("--").arg(program);
    command
}

/// MPICH takes each rank for a node, and so uses its UCX layer.
fn job(mpi: Mpi, ranks: usize, seconds: u32) -> Command {
    let words = mpi.launcher(ranks);
    let mut command = on_memlane(&words[0], seconds);
    command.args(&words[1..]).env("MPIR_CVAR_NOLOCAL", "1");
    command
}
