//! `memlane run` itself.

use std::os::unix::process::ExitStatusExt;

use crate::job::{APART, Mpi, rig, run, scratch, succeed};
use crate::{job, on_memlane, run_behind};

#[test]
#[ignore = "rig: ucx"]
fn the_commands_exit_code_and_signal_are_passed_on() {
    let shell = |script: &str| on_memlane("sh", 60).args(["-c", script]).status().unwrap();
    assert_eq!(shell("exit 7").code(), Some(7));
    assert_eq!(shell("kill -USR1 $$").signal(), Some(libc::SIGUSR1));
    let outcome = run(&mut on_memlane("/no/such/program", 60));
    assert!(outcome.code == Some(127) && outcome.text.contains("cannot run /no/such/program"));
}

#[test]
#[ignore = "rig: ucx"]
fn a_shell_that_has_the_library_loaded_has_started_nothing() {
    let script = "grep -c libucp.so.0 /proc/$$/maps >/dev/null && ! grep -e memfd -e libmemlane_ /proc/$$/maps && ls /proc/$$/task | wc -l && ! ls -l /proc/$$/fd | grep anon_inode";
    let mut command = on_memlane("sh", 60);
    assert_eq!(
        succeed(command.args(["-c", script]).env("PMI_RANK", "0")).text,
        "1\n"
    );
}

#[test]
#[ignore = "rig: openmpi"]
fn a_job_that_has_passed_memlane_by_is_told_why_once() {
    for (name, value, cause) in [
        (
            "OMPI_MCA_pml",
            "ob1",
            "OMPI_MCA_pml=ob1 keeps the MPI from its UCX layer",
        ),
        (
            "MEMLANE_EAGER_LIMIT",
            "soon",
            "it could not start: cannot use MEMLANE_EAGER_LIMIT=soon",
        ),
    ] {
        let mut job = job(Mpi::Open, 2, 120);
        let text = succeed(job.arg(Mpi::Open.program()).arg("node").env(name, value)).text;
        let warning = format!("this MPI job ran without Memlane: {cause}");
        assert_eq!(text.matches(&warning).count(), 1, "{text}");
    }
}

/// An MPI that was built without UCX, as far as its launcher and its tool tell.
#[test]
#[ignore = "rig: openmpi"]
fn an_mpi_that_has_only_libfabric_gets_the_provider() {
    use std::os::unix::fs::PermissionsExt;
    let folder = scratch("only-libfabric");
    std::fs::create_dir_all(&folder).unwrap();
    let write = |name: &str, script: &str| {
        std::fs::write(folder.join(name), format!("#!/bin/sh\n{script}\n")).unwrap();
        std::fs::set_permissions(folder.join(name), PermissionsExt::from_mode(0o755)).unwrap();
    };
    write("mpirun", "echo $OMPI_MCA_pml $FI_PROVIDER");
    for (components, wanted) in [
        ("mca:mtl:ofi", "cm memlane\n"),
        ("mca:mtl:ofi mca:pml:ucx", "^cm\n"),
    ] {
        write("ompi_info", &format!("echo {components}"));
        assert_eq!(
            succeed(&mut on_memlane(folder.join("mpirun"), 60)).text,
            wanted
        );
    }
    let mut job = run_behind(&[], 120);
    job.args(["--via", "libfabric", "--"])
        .args(Mpi::Open.launcher(2));
    let outcome = succeed(
        job.arg(Mpi::Open.program())
            .arg("all-pairs")
            .env("UCX_TLS", "tcp"),
    );
    outcome.assert_each(2, "lane.shm.bytes", 300_001);
}

/// Like `ssh`, it starts its command with none of its own variables. The host picks the namespace.
pub const AGENT: &str = r#"#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
exec ip netns exec "rank${host#10.1.0.1}" unshare --uts sh -c 'hostname "$0" && exec env -i PATH="$PATH" HOME=/ sh -c "$1"' "$host" "$*"
"#;

/// `memlane run` in one namespace, whose launcher starts a rank in another through `AGENT`.
pub fn across_nodes(before: &[&str]) -> std::process::Command {
    use std::os::unix::fs::PermissionsExt;
    let agent = scratch("agent");
    std::fs::write(&agent, AGENT).unwrap();
    std::fs::set_permissions(&agent, PermissionsExt::from_mode(0o755)).unwrap();
    // The launchers' own traffic needs a route that works.
    let script = APART.replace(
        "ip -n rank$rank route add",
        "ip -n rank$rank link set lo up #",
    );
    let enter = [
        "unshare", "--net", "--mount", "sh", "-c", &script, "sh", "ip", "netns", "exec", "rank0",
    ];
    let mut job = run_behind(&[&enter, before].concat(), 120);
    let path = format!(
        "{}:{}",
        rig("network-tools").join("bin").display(),
        std::env::var("PATH").unwrap()
    );
    job.env("PATH", path)
        .env_remove("MEMLANE_NET_DEVICES")
        .envs([
            ("UCX_NET_DEVICES", "net0"),
            ("PRTE_MCA_if_include", "net0"),
            ("OMPI_MCA_oob_tcp_if_include", "net0"),
            ("OMPI_MCA_btl", "self"),
        ]);
    job.env("PRTE_MCA_plm_ssh_agent", &agent)
        .env("OMPI_MCA_plm_rsh_agent", &agent);
    job.env("HYDRA_LAUNCHER_EXEC", &agent).arg("--");
    job
}

#[test]
#[ignore = "rig: openmpi, mpich, network-tools, root"]
fn ranks_on_another_node_get_the_library_and_the_settings() {
    for (mpi, options) in [
        (
            Mpi::Open,
            "--bind-to none -x HOME --host 10.1.0.10,10.1.0.11",
        ),
        (
            Mpi::Mpich,
            "-launcher ssh -iface net0 -hosts 10.1.0.10,10.1.0.11",
        ),
    ] {
        let mut job = across_nodes(&[]);
        job.arg(mpi.rig().join("bin/mpiexec"))
            .args(options.split(' '))
            .args(["-n", "2"]);
        let outcome = succeed(job.arg(mpi.program()).args(["all-pairs", "windows"]));
        outcome.assert_each(2, "lane.tcp.bytes", 300_001);
    }
}
