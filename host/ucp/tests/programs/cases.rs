//! The cases in `tests/c`, and the library's symbols.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::job::{STRICT, rig, run, scratch, succeed, unselected};
use crate::{SOURCES, library, on_memlane};

/// It is linked against the real UCX.
static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let (program, ucx) = (scratch("cases"), rig("ucx").display().to_string());
    succeed(
        Command::new("cc")
            .args(STRICT)
            .args([
                format!("{SOURCES}/c/cases.c"),
                format!("-isystem{ucx}/include"),
            ])
            .args([format!("-L{ucx}/lib"), format!("-Wl,-rpath,{ucx}/lib")])
            .args(["-lucp", "-pthread", "-o"])
            .arg(&program),
    );
    program
});

fn cases(kinds: &[&str]) -> Vec<String> {
    let text = succeed(&mut Command::new(&*PROGRAM)).text;
    let rows = text.lines().filter_map(|line| line.split_once(' '));
    let names = Vec::from_iter(
        rows.filter(|row| kinds.contains(&row.0))
            .map(|row| row.1.into()),
    );
    assert!(names.len() > 10, "{text}");
    names
}

fn case(name: &str) -> Command {
    let mut command = on_memlane(&*PROGRAM, 60);
    command.arg(name);
    command
}

#[test]
#[ignore = "rig: ucx"]
fn ucx_does_what_the_cases_expect() {
    for name in cases(&["both"]) {
        let outcome = succeed(unselected(&*PROGRAM, 60).arg(name));
        assert!(!outcome.text.contains("memlane["), "{}", outcome.text);
    }
}

#[test]
#[ignore = "rig: ucx"]
fn every_case_passes_on_shared_memory_and_on_tcp() {
    for (lane, kinds) in [
        ("shm", &["both", "lanes", "node"][..]),
        ("tcp", &["both", "lanes"]),
    ] {
        let mut bytes = 0;
        for name in cases(kinds) {
            let outcome = succeed(case(&name).env("MEMLANE_TRANSPORTS", lane));
            bytes += outcome
                .counter(&format!("lane.{lane}.bytes"))
                .iter()
                .sum::<u64>();
        }
        assert!(bytes > 100 << 20, "{bytes}");
    }
}

#[test]
#[ignore = "rig: ucx, valgrind"]
fn valgrind_finds_no_use_after_a_free_and_no_leak() {
    for name in [
        "requests_are_freed_released_cancelled_and_brought",
        "listeners_accept_on_any_worker_and_reject",
        "a_forced_close_takes_its_buffers_back",
    ] {
        let mut command = on_memlane(
            rig("valgrind").join("bin/valgrind").canonicalize().unwrap(),
            120,
        );
        command.args([
            "--quiet",
            "--error-exitcode=9",
            "--undef-value-errors=no",
            "--leak-check=full",
        ]);
        command.args([
            "--errors-for-leak-kinds=definite",
            "--show-leak-kinds=definite",
        ]);
        succeed(
            command
                .arg(&*PROGRAM)
                .arg(name)
                .env("MEMLANE_TRANSPORTS", "tcp"),
        );
    }
}

#[test]
#[ignore = "rig: ucx"]
fn small_puts_and_gets_share_system_calls() {
    let outcome = succeed(&mut case("a_target_on_the_node_needs_no_progress"));
    outcome.assert_each(1, "one_sided.single_copy.messages", 2 * 4096);
    let batches = outcome.counter("one_sided.single_copy.batches")[0];
    assert!((32..=40).contains(&batches), "{batches}");
}

#[test]
#[ignore = "rig: ucx"]
fn without_single_copies_puts_and_gets_go_as_frames() {
    let mut command = case("puts_gets_and_atomics_reach_every_kind_of_mapping");
    let outcome = succeed(command.env("MEMLANE_SHM_SINGLE_COPY", "off"));
    assert_eq!(outcome.counter("one_sided.single_copy.messages"), [0]);
}

#[test]
#[ignore = "rig: ucx"]
fn an_unsupported_call_is_named() {
    let text = succeed(&mut case("bad_input_and_missing_calls_are_errors")).text;
    assert!(
        text.contains("ucp_memh_pack for export is not supported"),
        "{text}"
    );
    assert!(text.contains("the address is not Memlane's"), "{text}");
}

#[test]
#[ignore = "rig: ucx"]
fn ucx_variables_hold_after_memlanes_own() {
    for (variables, wanted, code) in [
        (&[("UCX_TLS", "tcp,self")][..], "by tcp", 0),
        (&[("UCX_TLS", "^sm")], "by tcp", 0),
        (
            &[("UCX_TLS", "rc_x,dc,sm,cuda,knem,unheard_of")],
            "by shm",
            0,
        ),
        (
            &[("UCX_TLS", "tcp"), ("MEMLANE_TRANSPORTS", "shm")],
            "by shm",
            0,
        ),
        (
            &[("UCX_RNDV_THRESH", "8k")],
            "sent.rendezvous_get.bytes=20000",
            0,
        ),
        (
            &[("UCX_LOG_LEVEL", "info"), ("UCX_TLS", "rc,sm")],
            "info: UCX_TLS=rc,sm asks for verbs",
            0,
        ),
        (
            &[("UCX_ZCOPY_THRESH", "1k"), ("UCX_IB_GID_INDEX", "auto")],
            "by shm",
            0,
        ),
        (
            &[("UCX_NET_DEVICES", "lo,mlx5_9:1")],
            "in UCX_NET_DEVICES=lo,mlx5_9:1, no loaded",
            0,
        ),
        (
            &[("UCX_NET_DEVICES", "mlx5_9:1")],
            "in UCX_NET_DEVICES=mlx5_9:1, no loaded",
            0,
        ),
        (
            &[("UCX_RNDV_THRESH", "soon")],
            "cannot use UCX_RNDV_THRESH=soon",
            1,
        ),
    ] {
        // `UCX_NET_DEVICES` then keeps it on loopback.
        let outcome = run(case("transport")
            .env_remove("MEMLANE_NET_DEVICES")
            .envs(variables.iter().copied()));
        assert!(
            outcome.text.contains(wanted) && outcome.code == Some(code),
            "{variables:?}\n{}",
            outcome.text
        );
        assert!(
            wanted.contains("UCX_") || !outcome.text.contains("warn:"),
            "{variables:?}\n{}",
            outcome.text
        );
    }
}

/// The symbols of `libucp` that the files import, or with `--defined-only` export.
fn symbols(which: &str, files: &[PathBuf]) -> BTreeSet<String> {
    let text = succeed(Command::new("nm").args(["--dynamic", which]).args(files)).text;
    let names = text.lines().filter_map(|line| line.rsplit(' ').next());
    names
        .filter(|name| name.starts_with("ucp_"))
        .map(String::from)
        .collect()
}

fn find(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let found = succeed(
        Command::new("find")
            .arg(folder)
            .args(["-type", "f", "-name", pattern]),
    )
    .text;
    assert!(!found.is_empty(), "{pattern} in {folder:?}");
    found.lines().map(PathBuf::from).collect()
}

#[test]
#[ignore = "rig: ucx, openmpi, mpich, debian-mpi, ucx-python"]
fn every_symbol_that_a_client_imports_or_a_header_declares_is_there() {
    let clients = [
        ("openmpi", "libmpi.so*"),
        ("openmpi", "libopen-pal.so*"),
        ("openmpi", "liboshmem.so*"),
        ("openmpi", "libucc_tl_ucp.so*"),
        ("mpich", "libmpi.so*"),
        ("ucx", "ucx_perftest"),
        ("ucx", "ucx_info"),
        ("debian-mpi", "*_ucx.so*"),
        ("debian-mpi", "libmpich.so*"),
        ("ucx-python", "libplugin_UCX.so"),
        ("ucx-python", "libucxx*.so"),
    ];
    let files = Vec::from_iter(
        clients
            .iter()
            .flat_map(|(name, pattern)| find(&rig(name), pattern)),
    );
    let mut needed = symbols("--undefined-only", &files);
    assert!(needed.len() > 90, "{needed:?}");
    let headers = find(&rig("ucx").join("include/ucp/api"), "ucp*.h");
    let text = String::from_iter(
        headers
            .iter()
            .map(|it| std::fs::read_to_string(it).unwrap()),
    );
    let real = symbols("--defined-only", &[rig("ucx").join("lib/libucp.so.0")]);
    let declared = |name: &String| {
        text.lines()
            .any(|line| !line.starts_with(" *") && line.contains(&format!("{name}(")))
    };
    needed.extend(real.into_iter().filter(declared));
    let missing = &needed - &symbols("--defined-only", &[library()]);
    assert!(missing.is_empty(), "{missing:?}");
}
