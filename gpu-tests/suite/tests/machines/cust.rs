//! The example that allocates with `cust`, linked against NVIDIA's stub and run on the emulator.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use memlane_emulator::{Emulator, Reports};

#[test]
#[ignore = "rig: cuda-stub"]
fn the_cust_example_moves_its_buffer_by_one_device_copy() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cust");
    std::fs::create_dir_all(&folder).unwrap();
    let _ = std::fs::remove_file(folder.join("lib64"));
    symlink(crate::rig("cuda-stub").join("lib"), folder.join("lib64")).unwrap();
    let built = Command::new(env!("CARGO"))
        .args(["build", "--quiet", "--target-dir"])
        .arg(&folder)
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/cust"))
        .env("CUDA_LIBRARY_PATH", &folder)
        .envs([("CARGO_PROFILE_DEV_DEBUG", "0"), ("CARGO_INCREMENTAL", "0")])
        .status();
    assert!(built.unwrap().success());

    let reports = Reports::default();
    let output = Command::new("timeout")
        .arg("60")
        .arg(folder.join("debug/memlane-cust-example"))
        .envs(Emulator::cuda().reports(&reports).environment())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(output.stdout, b"262144 numbers arrived\n");
    // The example itself fills two buffers and reads one.
    assert_eq!(reports.read().pop_first().unwrap().1.copies, 4);
}
