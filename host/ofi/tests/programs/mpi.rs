//! MPI jobs: many ranks, each lane, a death, and an installed tree.

use std::env;

use crate::job::{
    APART, Mpi, Outcome, netpipe, provider_folder, rig, run, selected, succeed, unselected,
};

/// What `all-pairs` sends to one peer.
const TO_EACH: u64 = 8 + 5000 + 300_001;

#[test]
#[ignore = "rig: openmpi, mpich"]
fn eight_ranks_exchange_messages_and_share_windows() {
    for mpi in [Mpi::Open, Mpi::Mpich] {
        let outcome = succeed(
            mpi.job(8, 240)
                .arg(mpi.program())
                .args(["all-pairs", "windows"]),
        );
        outcome.assert_each(8, "lane.shm.bytes", 2 * 7 * 300_001 + 100_000);
        let atomics: u64 = outcome.counter("one_sided.atomic.messages").iter().sum();
        assert!(atomics >= 7 * 6, "{mpi:?}\n{}", outcome.text);
    }
}

#[test]
#[ignore = "rig: openmpi, mpich"]
fn threads_of_one_rank_share_a_window_and_send_messages() {
    for mpi in [Mpi::Open, Mpi::Mpich] {
        let outcome = succeed(mpi.job(2, 120).arg(mpi.program()).arg("threads"));
        outcome.assert_each(2, "sent.eager.messages", 3 * 1000);
    }
}

#[test]
#[ignore = "rig: openmpi, mpich"]
fn sends_past_the_window_do_not_block_each_other() {
    for mpi in [Mpi::Open, Mpi::Mpich] {
        succeed(
            mpi.job(2, 120)
                .arg(mpi.program())
                .arg("flood")
                .env("MEMLANE_UNEXPECTED_LIMIT", "1MiB"),
        )
        .assert_each(2, "fallback.window", 1);
    }
}

#[test]
#[ignore = "rig: openmpi, mpich"]
fn both_ranks_send_128_mebibytes_before_they_receive() {
    for mpi in [Mpi::Open, Mpi::Mpich] {
        let outcome = succeed(mpi.job(2, 300).arg(mpi.program()).arg("send-first"));
        outcome.assert_each(2, "lane.shm.bytes", 2 * (128 << 20));
    }
}

#[test]
#[ignore = "rig: openmpi, mpich"]
fn a_killed_rank_ends_the_job() {
    // With these options the launcher does not end rank 0, so the provider has to tell it.
    for (mpi, leave_alone) in [
        (Mpi::Open, &["--runtime-options", "recoverable"][..]),
        (Mpi::Mpich, &["sh", "-c", r#""$@"; exec sleep 60"#, "sh"]),
    ] {
        for options in [&[], leave_alone] {
            let mut job = mpi.job(2, 60);
            let outcome = run(job
                .args(options)
                .arg(mpi.program())
                .args(["all-pairs", "death"]));
            let Outcome { code, text } = outcome;
            assert!(
                code != Some(124) && !text.contains("from the dead"),
                "{text}"
            );
            if options.is_empty() {
                assert_ne!(code, Some(0), "{text}");
            } else {
                assert!(text.contains("failed on shm"), "{mpi:?}\n{text}");
            }
        }
    }
}

#[test]
#[ignore = "rig: mpich, network-tools, root"]
fn ranks_in_separate_network_namespaces_use_tcp_on_the_given_interface_and_ports() {
    let tools = rig("network-tools").join("bin");
    let mut job = selected("unshare", 120);
    job.args(["--net", "--mount", "sh", "-c", APART, "sh"])
        .args(Mpi::Mpich.launcher(2))
        .args(["sh", "-c", r#"exec ip netns exec rank$PMI_RANK "$@""#, "sh"])
        .arg(Mpi::Mpich.program())
        .args(["listeners", "all-pairs", "windows"])
        .env("MEMLANE_NET_DEVICES", "net0")
        .env("MEMLANE_TCP_PORT_RANGE", "20000-20001")
        .env(
            "PATH",
            format!("{}:{}", tools.display(), env::var("PATH").unwrap()),
        );
    let outcome = succeed(&mut job);
    outcome.assert_each(2, "lane.tcp.bytes", TO_EACH + 100_000);
    assert_eq!(outcome.counter("lane.shm.bytes"), [0, 0]);
}

#[test]
#[ignore = "rig: openmpi, netpipe"]
fn netpipe_finds_every_byte_intact_over_shared_memory_and_tcp() {
    for lane in ["shm", "tcp"] {
        netpipe(
            Mpi::Open.job(1, 400),
            ["MEMLANE_NET_DEVICES=lo"; 2],
            4 << 20,
            lane,
        );
    }
}

#[test]
#[ignore = "rig: rdma-vm, openmpi, netpipe"]
fn netpipe_finds_every_byte_intact_over_verbs() {
    netpipe(
        Mpi::Open.job(1, 400),
        ["MEMLANE_NET_DEVICES=rxe0:1", "MEMLANE_NET_DEVICES=rxe1:1"],
        128 << 10,
        "verbs",
    );
}

#[test]
#[ignore = "rig: openmpi, mpich"]
fn memlane_env_selects_an_installed_provider_which_finds_its_plugins() {
    let prefix = crate::staging::install(succeed);
    let linked = provider_folder("linked", &prefix.join("lib/libfabric/libmemlane-fi.so"));
    for (mpi, name, elsewhere) in [
        (Mpi::Open, "openmpi", None),
        (Mpi::Mpich, "mpich", Some(linked)),
    ] {
        let script = format!(
            r#"eval "$("$0" env {name})" && FI_PROVIDER_PATH=${{ELSEWHERE:-$FI_PROVIDER_PATH}} exec "$@""#
        );
        let job = || {
            let mut job = unselected("sh", 120);
            job.args(["-c", &script]).arg(prefix.join("bin/memlane"));
            job.args(mpi.launcher(2)).arg(mpi.program());
            // Open MPI has its own choice for windows, apart from those that would leave loopback.
            job.env("OMPI_MCA_btl", "^tcp,uct");
            job
        };
        succeed(job().args(["node", "all-pairs"]));
        let mut job = job();
        job.args(["all-pairs", "windows"]);
        job.env("MPIR_CVAR_NOLOCAL", "1");
        let outcome = succeed(job.envs(elsewhere.map(|folder| ("ELSEWHERE", folder))));
        outcome.assert_each(2, "lane.shm.bytes", TO_EACH + 300_001 + 100_000);
    }
}
