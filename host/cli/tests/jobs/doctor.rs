//! `memlane doctor`, with an MPI on the path.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::job::{Mpi, run};
use crate::node::{Node, assert_has};

const QUICK: (&str, &str) = ("MEMLANE_TRANSPORTS", "shm");

#[track_caller]
fn assert_finds(doctor: &mut std::process::Command, code: i32, findings: &[&str]) {
    let outcome = run(doctor.env(QUICK.0, QUICK.1));
    assert_eq!(outcome.code, Some(code), "{}", outcome.text);
    assert_has(&outcome.text, findings);
}

#[test]
#[ignore = "rig: root, network-tools, openmpi, mpich"]
fn it_tells_whether_memlane_carried_the_traffic_and_the_node_is_whole() {
    let node = Node::new();
    let doctor = |mpi: Mpi| node.memlane("doctor", &mpi.rig().join("bin"));
    let (carried, whole) = (
        "Memlane carried 1 MiB intact over shm",
        "ok mpi node: both ranks know",
    );
    assert_finds(&mut doctor(Mpi::Open), 0, &[carried, whole]);
    assert_finds(
        &mut doctor(Mpi::Mpich),
        0,
        &[carried, whole, "as between two nodes"],
    );
    assert_finds(
        doctor(Mpi::Open).env("OMPI_MCA_pml", "ob1"),
        1,
        &["Memlane did not carry their messages", "OMPI_MCA_pml=ob1"],
    );
    assert_finds(
        doctor(Mpi::Open).env("OMPI_MCA_pml", "none"),
        1,
        &["problem mpi: two ranks under", "failed"],
    );
    assert_finds(
        doctor(Mpi::Mpich).env("MPIR_CVAR_NOLOCAL", "1"),
        1,
        &[carried, "MPI_COMM_TYPE_SHARED has 1"],
    );
}

#[test]
#[ignore = "rig: root, network-tools, mpich"]
fn it_sees_what_ranks_lose_in_namespaces_of_their_own() {
    let (node, real) = (Node::new(), Mpi::Mpich.rig().join("bin"));
    // A site's launcher, which puts each rank into a container.
    let launcher = format!(
        "#!/bin/bash\nexec {}/mpiexec \"${{@:1:6}}\" ${{7:+unshare $APART}} \"${{@:7}}\"\n",
        real.display()
    );
    fs::write(node.path("script"), launcher).unwrap();
    // Another process writes it, so that no thread's child has it open when it is run.
    run(std::process::Command::new("cp")
        .arg(node.path("script"))
        .arg(node.path("mpiexec")));
    fs::set_permissions(node.path("mpiexec"), PermissionsExt::from_mode(0o755)).unwrap();
    symlink(real.join("mpichversion"), node.path("mpichversion")).unwrap();
    let doctor = |apart| {
        let mut doctor = node.memlane("doctor", &node.path(""));
        // MPICH would abort at its own single copy.
        doctor.envs([("APART", apart), ("MPIR_CVAR_CH4_CMA_ENABLE", "0")]);
        doctor
    };
    assert_finds(
        &mut doctor("--map-root-user"),
        0,
        &[
            "warning single copy: under",
            "rank 0 may not read rank 1",
            "rank 1 may not read rank 0",
        ],
    );
    assert_finds(
        &mut doctor("--net"),
        1,
        &["warning shared memory:", "different network namespaces"],
    );
}
