//! Two ranks of an MPI program under Open MPI, over one of its transports.

use std::path::Path;
use std::process::Command;

use super::rows::Transport;

/// Completes a command that ends in `mpirun`, so that each rank runs `words` on its CPU.
pub fn launch(
    mpirun: &mut Command,
    transport: Transport,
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
            "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self"
        }
        Transport::OwnSharedMemory => "--mca pml ob1 --mca btl sm,self",
        Transport::Memlane | Transport::Provider => "",
    };
    mpirun
        .args(["--bind-to", "none"])
        .args(choice.split_whitespace());
    for (rank, cpu) in cpus.into_iter().enumerate() {
        mpirun.args((rank > 0).then_some(":"));
        mpirun
            .args(["-np", "1", "taskset", "-c", &cpu.to_string()])
            .arg(program)
            .args(words);
    }
}
