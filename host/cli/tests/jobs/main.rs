//! Whole jobs, as their operator sees them: from an installed tree, each in namespaces of its own.

mod doctor;
mod inspect;
#[allow(dead_code, reason = "the provider's tests use the rest")]
#[path = "../../../ofi/tests/programs/job.rs"]
mod job;
mod node;
mod slurm;
#[path = "../../../capi/tests/installed/staging.rs"]
mod staging;
mod warnings;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, OnceLock};

use job::{Mpi, STRICT, scratch, succeed};

static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| staging::install(succeed));

fn memlane() -> PathBuf {
    PREFIX.join("bin/memlane")
}

/// Compiles a file of this folder against the libraries under `prefix`.
fn compile(mut cc: Command, source: &str, prefix: &Path, name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/jobs");
    let prefix = prefix.display();
    cc.args(STRICT).arg(folder.join(source));
    cc.arg(format!("-Wl,-rpath,{prefix}/lib"));
    succeed(cc.args(["-ldl", "-o"]).arg(scratch(name)));
    scratch(name)
}

static RING: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut cc = Command::new("cc");
    cc.arg("-I").arg(PREFIX.join("include"));
    cc.arg("-Wl,--no-as-needed")
        .arg(PREFIX.join("lib/libmemlane.so"));
    compile(cc, "ring.c", &PREFIX, "ring")
});

fn mpi_program(mpi: Mpi) -> &'static Path {
    static PROGRAMS: [OnceLock<PathBuf>; 2] = [const { OnceLock::new() }; 2];
    PROGRAMS[mpi as usize].get_or_init(|| {
        let mut cc = Command::new(mpi.rig().join("bin/mpicc"));
        cc.envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")]);
        compile(cc, "mpi.c", &mpi.rig(), &format!("job-{mpi:?}"))
    })
}
