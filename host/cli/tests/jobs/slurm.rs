//! MPI jobs under a real Slurm, on two nodes of which one has a GPU driver.

use std::env;

use memlane_emulator::Emulator;

use crate::job::{Mpi, Outcome, rig, succeed, unselected};
use crate::node::{Node, assert_has};
use crate::{memlane, mpi_program};

/// Each line of it is a job, and ends its output with a line of `=`.
const JOBS: &str = r#"
for job in \
    "$MEMLANE run -- srun -N 2 --mpi=pmix $OPEN_MPI" \
    "srun -N 2 --mpi=pmix $MEMLANE run --via libfabric -- $OPEN_MPI" \
    "env LD_LIBRARY_PATH= srun -N 2 --mpi=pmi2 $MEMLANE run -- $MPICH"
do
    timeout 60 $job 2>&1
    echo =====
done
"#;

#[test]
#[ignore = "rig: root, network-tools, slurm, openmpi, mpich"]
fn srun_starts_mpi_on_two_nodes_of_which_one_has_no_gpu_driver() {
    let _alone = Node::new();
    let emulator = Emulator::cuda().env("LD_LIBRARY_PATH", "");
    let mut cluster = unselected("unshare", 200);
    cluster.args("--net --pid --fork --mount-proc --kill-child".split(' '));
    cluster.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/jobs/slurm.sh"));
    let tools = rig("network-tools").join("bin");
    let mut variables = emulator.environment();
    // The nodes share a home, and so the verdicts of trials.
    variables.retain(|name, _| name != "MEMLANE_TRIAL_CACHE");
    cluster.env(
        "DRIVER",
        &variables[std::ffi::OsStr::new("LD_LIBRARY_PATH")],
    );
    cluster.envs(variables).env("SLURM_RIG", rig("slurm"));
    cluster.env(
        "PATH",
        format!("{}:{}", tools.display(), env::var("PATH").unwrap()),
    );
    cluster.env("MEMLANE", memlane());
    cluster
        .env("OPEN_MPI", mpi_program(Mpi::Open))
        .env("MPICH", mpi_program(Mpi::Mpich));
    cluster.envs([
        ("MEMLANE_NET_DEVICES", "net0"),
        ("OMPI_MCA_btl", "self"),
        ("OMPI_MCA_opal_cuda_support", "1"),
    ]);
    let all = succeed(cluster.args(["sh", "-ec", JOBS])).text;
    let jobs = Vec::from_iter(all.split("=====\n").take(3));
    for (text, memory) in jobs.into_iter().zip(["device", "device", "host"]) {
        let first = format!("rank 0 has its message in {memory} memory");
        let names = [
            "memlane[node0:",
            " rank 0] stats:",
            "memlane[node1:",
            " rank 1] stats:",
        ];
        assert_has(text, &[&first, "rank 1 has its message in host memory"]);
        assert_has(text, &names);
        assert!(!text.contains("warn:"), "{text}");
        let (code, text) = (None, text.into());
        Outcome { code, text }.assert_each(2, "lane.tcp.bytes", 3 << 20);
    }
}
