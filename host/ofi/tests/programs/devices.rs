//! Device memory, on the emulated drivers.

use memlane_emulator::{Emulator, Reports};

use crate::fabric::cases_on_libfabric_1;
use crate::job::{Mpi, selected, succeed};

#[test]
#[ignore = "rig: libfabric1"]
fn cuda_and_rocm_memory_works_unannounced() {
    for emulator in [Emulator::cuda(), Emulator::rocm(6)] {
        let reports = Reports::default();
        let mut command = selected(cases_on_libfabric_1(), 120);
        let outcome = succeed(
            command
                .arg("devices")
                .envs(emulator.reports(&reports).environment()),
        );
        let received = ["get", "mapped", "stream"]
            .map(|way| outcome.counter(&format!("received.rendezvous_{way}.bytes"))[0]);
        assert_eq!(received.iter().sum::<u64>(), 3 << 20, "{}", outcome.text);
        assert_eq!(reports.misuse(), [""; 0]);
    }
}

#[test]
#[ignore = "rig: libfabric1"]
fn a_descriptor_saves_the_pointer_query() {
    const REPEATS: u64 = 200;
    let [with, without] = ["repeat_with_", "repeat_without_"].map(|case| {
        let reports = Reports::default();
        let environment = Emulator::cuda().reports(&reports).environment();
        succeed(
            selected(cases_on_libfabric_1(), 120)
                .arg(case)
                .envs(environment),
        )
        .assert_each(1, "sent.eager.messages", REPEATS);
        let reports = reports.read();
        reports
            .values()
            .map(|report| report.calls("cuPointerGet*"))
            .sum::<u64>()
    });
    assert!(with < 20 && without >= 2 * REPEATS, "{with}, {without}");
}

#[test]
#[ignore = "rig: libfabric1"]
fn an_atomic_read_writes_nothing_back_to_the_device() {
    let reports = Reports::default();
    let environment = Emulator::cuda().reports(&reports).environment();
    succeed(
        selected(cases_on_libfabric_1(), 120)
            .arg("loads")
            .envs(environment),
    )
    .assert_each(1, "one_sided.atomic.messages", 1);
    let written: u64 = reports
        .read()
        .values()
        .map(|report| report.host_to_device_bytes)
        .sum();
    assert_eq!(written, 8, "only the first value");
}

#[test]
#[ignore = "rig: libfabric1"]
fn injecting_device_memory_without_its_plugin_is_an_error() {
    for (emulator, plugin) in [(Emulator::cuda(), "cuda"), (Emulator::rocm(6), "rocm")] {
        let mut command = selected(cases_on_libfabric_1(), 120);
        command.arg("excluded").envs(emulator.environment());
        let text = succeed(command.env("MEMLANE_PLUGINS", "shm")).text;
        let names_it = |line: &str| line.contains(plugin) && line.contains("MEMLANE_PLUGINS");
        assert!(text.lines().any(names_it), "{text}");
    }
}

#[test]
#[ignore = "rig: openmpi"]
fn open_mpi_moves_device_buffers_by_ipc_whether_or_not_it_knows_them() {
    const LARGE: u64 = (6 << 20) + 1;
    for (is_aware, parts, bytes) in [
        ("1", &["devices", "device-window"][..], LARGE + (1 << 20)),
        ("0", &["devices"], LARGE),
    ] {
        let reports = Reports::default();
        let mut job = Mpi::Open.job(2, 120);
        job.arg(Mpi::Open.program()).args(parts);
        job.envs(Emulator::cuda().reports(&reports).environment());
        succeed(job.env("OMPI_MCA_opal_cuda_support", is_aware)).assert_each(
            2,
            "lane.cuda_ipc.bytes",
            bytes,
        );
        let by_ipc: u64 = reports.read().values().map(|report| report.ipc_bytes).sum();
        assert_eq!(by_ipc, 2 * bytes);
        assert_eq!(reports.misuse(), [""; 0]);
    }
}
