//! The real libraries have every symbol, and do not disturb host traffic where there is no GPU.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use memlane_cuda::sys::Api;
use memlane_plugin_api::vendor::Function;
use memlane_rocm::sys::{HipApi, HsaApi};

use crate::rig;

/// Optional functions that came after ROCm 5.2.
pub const NOT_IN_ROCM_5: &[&str] = &[
    "hsa_amd_portable_export_dmabuf",
    "hsa_amd_vmem_retain_alloc_handle",
    "hsa_amd_vmem_export_shareable_handle",
    "hsa_amd_vmem_handle_release",
];

/// Those of `functions` that a rig's library does not export.
fn missing(rig_name: &str, library: &str, functions: &[Function]) -> Vec<&'static str> {
    let path = rig(rig_name).join("lib").join(library);
    let mut nm = Command::new("nm");
    let output = nm
        .args(["--dynamic", "--defined-only"])
        .arg(path)
        .output()
        .expect("nm");
    assert!(output.status.success(), "{output:?}");
    let listing = String::from_utf8(output.stdout).unwrap();
    let exported: Vec<_> = listing.split([' ', '@', '\n']).collect();
    let names = functions.iter().map(|function| function.name);
    names.filter(|name| !exported.contains(name)).collect()
}

#[test]
#[ignore = "rig: cuda-driver"]
fn the_cuda_driver_has_every_symbol() {
    assert_eq!(
        missing("cuda-driver", "libcuda.so.1", Api::FUNCTIONS),
        [""; 0]
    );
}

#[test]
#[ignore = "rig: hip5, hip6"]
fn rocm_has_every_symbol() {
    let hsa = "libhsa-runtime64.so.1";
    assert_eq!(
        missing("hip5", "libamdhip64.so.5", HipApi::FUNCTIONS),
        [""; 0]
    );
    assert_eq!(missing("hip5", hsa, HsaApi::FUNCTIONS), NOT_IN_ROCM_5);
    assert_eq!(
        missing("hip6", "libamdhip64.so.6", HipApi::FUNCTIONS),
        [""; 0]
    );
    assert_eq!(missing("hip6", hsa, HsaApi::FUNCTIONS), [""; 0]);
}

fn host_data_moves(vendor: &str, libraries: &Path) {
    // Run by root, NVIDIA's driver makes its device file, and the machine then seems to have a GPU.
    const CAP_MKNOD: libc::c_ulong = 27;
    let has_device_file = || Path::new("/dev/nvidiactl").exists();
    let before = has_device_file();
    // SAFETY: it only limits the programs that this thread starts. Other users lack it anyway.
    unsafe { libc::prctl(libc::PR_CAPBSET_DROP, CAP_MKNOD, 0, 0, 0) };
    let report = crate::run_suite(
        &[vendor, "whether_or_not_the_driver"],
        [("LD_LIBRARY_PATH", libraries)],
    );
    assert!(report.contains("1 passed"));
    assert_eq!(has_device_file(), before);
}

#[test]
#[ignore = "rig: cuda-driver"]
fn host_data_moves_silently_beside_the_real_cuda_driver() {
    host_data_moves("cuda", &rig("cuda-driver").join("lib"));
}

#[test]
#[ignore = "rig: cuda-stub"]
fn host_data_moves_silently_beside_the_cuda_stub() {
    let folder = tempfile::tempdir().unwrap();
    symlink(
        rig("cuda-stub").join("lib/libcuda.so"),
        folder.path().join("libcuda.so.1"),
    )
    .unwrap();
    host_data_moves("cuda", folder.path());
}

#[test]
#[ignore = "rig: hip5, hip6"]
fn host_data_moves_silently_beside_real_rocm() {
    host_data_moves("rocm", &rig("hip5").join("lib"));
    host_data_moves("rocm", &rig("hip6").join("lib"));
}
