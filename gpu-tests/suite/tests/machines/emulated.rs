//! The suite on each emulated machine, and on drivers that lack functions.

use std::{env, fs};

use memlane::{Config, Context};
use memlane_emulator::Emulator;

/// What the emulators cannot give.
const HARDWARE: &str = "a real GPU with 15 GiB free";

/// Runs the cases whose names contain one of `parts`, or else those in `GPU_SUITE_CASES`, or else
/// all. A case may be skipped only because it needs one of `absent`.
fn run(vendor: &str, machine: Emulator, parts: &[&str], absent: &[&str]) {
    let chosen = env::var("GPU_SUITE_CASES").unwrap_or_default();
    let mut arguments = [&[vendor], parts].concat();
    arguments.extend(chosen.split_whitespace().filter(|_| parts.is_empty()));
    let machine = machine.set("FORBID_NULL_STREAM", 1).set("DELAY_US", 50);
    let report = crate::run_suite(&arguments, machine.environment());
    for line in report.lines().filter(|line| line.starts_with("skipped")) {
        let needed = line.split_once(": needs ").map_or("", |(_, needed)| needed);
        assert!(needed == HARDWARE || absent.contains(&needed), "{line}");
    }
}

#[test]
fn the_suite_passes_on_cuda() {
    run("cuda", Emulator::cuda(), &[], &["gdrcopy"]);
}

#[test]
fn the_suite_passes_on_cuda_with_gdrcopy() {
    run("cuda", Emulator::cuda().gdrcopy(), &[], &[]);
}

#[test]
fn the_suite_passes_on_rocm_5() {
    run("rocm", Emulator::rocm(5), &[], &["CUDA", "gdrcopy"]);
}

#[test]
fn the_suite_passes_on_rocm_6() {
    run("rocm", Emulator::rocm(6), &[], &["CUDA", "gdrcopy"]);
}

#[test]
fn rocm_7_is_served_by_the_same_plugin() {
    run(
        "rocm",
        Emulator::rocm(7),
        &["reused_address", "goes_by_ipc", "every_kind", "for_a_nic"],
        &[],
    );
}

#[test]
fn no_way_to_exit_leaves_a_file() {
    let folder = tempfile::tempdir().unwrap();
    for (vendor, mut machine) in [("cuda", Emulator::cuda()), ("rocm", Emulator::rocm(6))] {
        for place in ["TMPDIR", "HOME", "XDG_RUNTIME_DIR", "XDG_CACHE_HOME"] {
            machine = machine.env(place, folder.path());
        }
        run(vendor, machine, &["cleaning_up"], &[]);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }
}

#[test]
fn gdrcopy_without_its_kernel_module_is_left_out() {
    let machine = Emulator::cuda().gdrcopy().set("GDRDRV", 0);
    run(
        "cuda",
        machine,
        &["gdrcopy", "reused_address"],
        &["gdrcopy"],
    );
}

#[test]
fn a_driver_without_the_optional_functions_still_delivers() {
    let hidden = [
        "cuCtxGetId",
        "cuThreadExchangeStreamCaptureMode",
        "cuMemcpy2DAsync_v2",
        "cuIpcOpenMemHandle_v2",
        "cuMemPoolExportPointer",
    ];
    let machine = hidden.into_iter().fold(Emulator::cuda(), Emulator::hide);
    run(
        "cuda",
        machine,
        &[
            "recreated_context",
            "keep_their_gaps",
            "reused_address_delivers",
        ],
        &[],
    );
}

#[test]
fn a_missing_function_turns_off_only_its_capability_and_is_named() {
    let machines = [
        (
            Emulator::cuda(),
            memlane_cuda::LINKED,
            "cuda",
            "cuIpcGetMemHandle",
        ),
        (
            Emulator::rocm(6),
            memlane_rocm::LINKED,
            "rocm",
            "hipIpcGetMemHandle",
        ),
    ];
    for (machine, plugin, name, function) in machines {
        machine.hide(function).isolate(|_| {
            let context = Context::with_config(Config::new().set("plugins", name).link(plugin)).unwrap();
            context.allocate(name, None, 8).unwrap().write(0, b"contents").unwrap();
            let mut facts = context.plugin_facts(name);
            facts.retain(|(key, _)| key == "limitation");
            assert!(matches!(&facts[..], [(_, fact)] if fact.starts_with("IPC") && fact.contains(function)), "{facts:?}");
        });
    }
}
