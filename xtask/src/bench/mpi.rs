//! Two ranks of an MPI program under Open MPI, over one of its transports.

use std::path::Path;
use std::process::Command;

use super::rows::Transport;

/// The variables with which libfabric, and so Open MPI, takes the provider installed in `prefix`.
pub fn choose_provider(command: &mut Command, prefix: &Path) {
    command
        .env("FI_PROVIDER_PATH", prefix.join("lib/libfabric"))
        .env("FI_PROVIDER", "memlane");
}

/// Completes `mpirun`, so that each rank runs `words` on its CPU.
pub fn launch(
    mpirun: &mut Command,
    transport: Transport,
    prefix: &Path,
    cpus: [usize; 2],
    program: &Path,
    words: &[String],
) {
    for name in [
        "FI_TCP_IFACE",
        "PRTE_MCA_if_include",
        "OMPI_MCA_btl_tcp_if_include",
    ] {
        mpirun.env(name, "lo");
    }
    mpirun.envs([
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ]);
    let choice = match transport {
        Transport::Ucx => {
            "pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self -x UCX_TLS=sm,self"
        }
        Transport::OwnSharedMemory => "pml ob1 --mca btl sm,self",
        Transport::Memlane => {
            choose_provider(mpirun, prefix);
            "pml cm --mca mtl ofi --mca btl self"
        }
    };
    mpirun
        .args(["--bind-to", "none", "--mca"])
        .args(choice.split(' '));
    for (rank, cpu) in cpus.into_iter().enumerate() {
        mpirun.args((rank > 0).then_some(":"));
        mpirun
            .args(["-np", "1", "taskset", "-c", &cpu.to_string()])
            .arg(program)
            .args(words);
    }
}
