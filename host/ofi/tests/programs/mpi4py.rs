//! mpi4py's own test suite, on two ranks. `docs/provider.md` gives the cause of each exclusion.

use crate::job::{Mpi, mpi4py};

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
    mpi4py(
        mpi.job(2, seconds),
        mpi,
        modules,
        exclusions(mpi),
        least_tests,
    );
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
