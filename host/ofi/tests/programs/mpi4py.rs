//! mpi4py's own test suite, on two ranks. `docs/mpi.md` gives the cause of each exclusion.

use crate::job::{Mpi, rig, succeed};

const POINT_TO_POINT_COLLECTIVE_AND_ONE_SIDED: &str = "test_(p2p|cco|rma|win)";

fn exclusions(mpi: Mpi) -> &'static [&'static str] {
    match mpi {
        Mpi::Open => &["test_spawn.*", "*.testRevoke"],
        Mpi::Mpich => &[
            "test_spawn.*",
            "*.testGetFortranInfo",
            "*.testDistgraphcomm",
        ],
    }
}

fn passes(mpi: Mpi, modules: &str, least_tests: usize, seconds: u32) {
    let folder = rig("mpi4py");
    let mut job = mpi.job(2, seconds);
    job.arg("python3")
        .arg(folder.join("source/test/main.py"))
        .args([
            "--no-builddir",
            "--no-numpy",
            "--quiet",
            "--failfast",
            "-i",
            modules,
        ])
        .args(exclusions(mpi).iter().flat_map(|pattern| ["-x", pattern]))
        .env("PYTHONPATH", &folder)
        .env("PYTHONDONTWRITEBYTECODE", "1")
        .env("LD_LIBRARY_PATH", mpi.rig().join("lib"));
    let outcome = succeed(&mut job);
    println!("{}", outcome.text);
    let count = |rest: &str| rest.split_once(" tests in ")?.0.parse::<usize>().ok();
    let counts: Vec<_> = outcome.text.split("Ran ").filter_map(count).collect();
    assert!(counts.len() == 2 && counts[0] >= least_tests, "{counts:?}");
    let mut messages = outcome.counter("sent.eager.messages");
    messages.retain(|&count| count > 10_000);
    assert_eq!(messages.len(), 2);
}

#[test]
#[ignore = "rig: openmpi, mpi4py"]
fn the_communication_tests_pass_under_openmpi() {
    passes(Mpi::Open, POINT_TO_POINT_COLLECTIVE_AND_ONE_SIDED, 850, 600);
}

#[test]
#[ignore = "rig: mpich, mpi4py"]
fn the_communication_tests_pass_under_mpich() {
    passes(
        Mpi::Mpich,
        POINT_TO_POINT_COLLECTIVE_AND_ONE_SIDED,
        850,
        600,
    );
}

#[test]
#[ignore = "run by `cargo xtask mpi4py`"]
fn the_whole_suite_passes_under_openmpi() {
    passes(Mpi::Open, "test_", 2000, 1800);
}

#[test]
#[ignore = "run by `cargo xtask mpi4py`"]
fn the_whole_suite_passes_under_mpich() {
    passes(Mpi::Mpich, "test_", 2000, 1800);
}
