//! The emulator against what others wrote: NVIDIA's Python bindings, Open MPI over UCX, and the
//! vendors' real libraries.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use memlane_emulator::{Emulator, Reports};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients");

fn rig(name: &str) -> PathBuf {
    let folder = env::var_os(format!("TEST_RIG_{name}"));
    folder.expect("run this with `cargo xtask test`").into()
}

fn limited(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "120"]).arg(program);
    command
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success(),
        "{command:?}: {}\n{text}",
        output.status
    );
    text
}

#[test]
#[ignore = "rig: cuda-bindings"]
fn nvidias_python_bindings_run_on_it() {
    let reports = Reports::default();
    run(limited("python3")
        .arg(format!("{SOURCES}/bindings.py"))
        .env("PYTHONPATH", rig("CUDA_BINDINGS"))
        .envs(Emulator::cuda().reports(&reports).environment()));
    let (_, report) = reports.read().pop_first().unwrap();
    assert_eq!(report.host_to_device_bytes, (16 << 20) + 6);
    assert_eq!((report.contexts_created, report.live_contexts), (1, 0));
}

#[test]
#[ignore = "rig: openmpi, cuda12-headers"]
fn open_mpi_over_ucx_moves_device_buffers_by_ipc() {
    const SMALL: u64 = 8;
    const LARGE: [u64; 3] = [1 << 20, 1 << 20, (4 << 20) + 1];
    let (mpi, folder) = (rig("OPENMPI"), tempfile::tempdir().unwrap());
    let program = folder.path().join("exchange");
    let reports = Reports::default();
    let emulator = Emulator::cuda().reports(&reports);
    run(Command::new(mpi.join("bin/mpicc"))
        .env("OMPI_CC", "cc")
        .args(["-O1", "-Wall", "-Wextra", "-Werror", "-o"])
        .args([&program, &Path::new(SOURCES).join("exchange.c")])
        .args(["-isystem".into(), rig("CUDA12_HEADERS").join("include")])
        .arg(emulator.folder().join("libcuda.so.1")));

    run(limited(mpi.join("bin/mpirun"))
        .args(["-np", "2", "--oversubscribe", "--bind-to", "none"])
        .arg(&program)
        .args([SMALL].iter().chain(&LARGE).map(u64::to_string))
        .envs(emulator.environment())
        .envs([
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("PRTE_MCA_if_include", "lo"),
            ("OMPI_MCA_btl", "self"),
            ("OMPI_MCA_pml", "ucx"),
            ("OMPI_MCA_pml_ucx_tls", "any"),
            ("OMPI_MCA_pml_ucx_devices", "any"),
            ("OMPI_MCA_opal_cuda_support", "1"),
            ("UCX_NET_DEVICES", "lo"),
            ("UCX_TLS", "sm,self,cuda_copy,cuda_ipc"),
            // These caches learn of a free from hooks in the CUDA runtime library, which cannot
            // run on an emulator. Without them, UCX sends a reused address's old bytes.
            ("UCX_MEMTYPE_CACHE", "n"),
            ("UCX_RCACHE_ENABLE", "n"),
        ]));

    let mut ranks = reports.read();
    ranks.retain(|_, report| report.contexts_created > 0);
    assert_eq!(ranks.len(), 2);
    let by_ipc: u64 = ranks.values().map(|report| report.ipc_bytes).sum();
    assert_eq!(by_ipc, 2 * LARGE.iter().sum::<u64>(), "{ranks:#?}");
}

fn symbols(library: &Path) -> BTreeSet<String> {
    let listing = run(Command::new("nm")
        .args(["-D", "--defined-only", "--format=posix"])
        .arg(library));
    let names = listing
        .lines()
        .filter_map(|line| line.split([' ', '@']).next());
    names.map(String::from).collect()
}

#[test]
#[ignore = "rig: cuda-driver, hip5, hip6"]
fn it_has_no_symbol_that_the_real_libraries_lack() {
    for (emulator, name, file) in [
        (Emulator::cuda(), "CUDA_DRIVER", "libcuda.so.1"),
        (Emulator::rocm(5), "HIP5", "libamdhip64.so.5"),
        (Emulator::rocm(5), "HIP5", "libhsa-runtime64.so.1"),
        (Emulator::rocm(6), "HIP6", "libamdhip64.so.6"),
        (Emulator::rocm(6), "HIP6", "libhsa-runtime64.so.1"),
    ] {
        let ours = symbols(&emulator.folder().join(file));
        let real = symbols(&rig(name).join("lib").join(file));
        let invented: Vec<_> = ours.difference(&real).collect();
        assert!(
            ours.len() > 5 && invented.is_empty(),
            "{name} {file}: {invented:?}"
        );
    }
}
