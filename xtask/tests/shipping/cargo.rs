//! What Cargo builds from a git URL. It has no plugin files, so its plugins are linked in.

use std::process::Command;

use memlane_emulator::Emulator;
use memlane_mlx5_model::{INFINIBAND, Nic};
use serde_json::Value;

use crate::builds::shipped;
use crate::{carries, greeting, output, run};

fn memlane() -> Command {
    run(shipped().home.join("cargo/bin/memlane"))
}

#[test]
#[ignore = "rig: git"]
fn the_command_from_cargo_install_uses_every_lane_of_this_machine_and_emulated_gpus() {
    let info: Value = serde_json::from_str(&output(memlane().args(["info", "--json"]))).unwrap();
    let plugins = info["plugins"].as_array().unwrap();
    assert!(
        plugins.len() == 7 && plugins.iter().all(|plugin| plugin["path"].is_null()),
        "{info}"
    );
    carries(&mut memlane(), "host", "shm");
    carries(memlane().env("MEMLANE_TRANSPORTS", "tcp"), "host", "tcp");
    carries(
        memlane().envs(Emulator::cuda().environment()),
        "cuda",
        "cuda_ipc",
    );
    carries(
        memlane().envs(Emulator::rocm(6).environment()),
        "rocm",
        "rocm_ipc",
    );
}

#[test]
#[ignore = "rig: git, verbs, mlx5-commands"]
fn the_command_from_cargo_install_uses_the_model_of_a_nic() {
    let (nic, mut memlane) = (Nic::new(), memlane());
    memlane
        .envs(nic.environment())
        .env("MEMLANE_NET_DEVICES", INFINIBAND);
    carries(memlane.env("MEMLANE_TRANSPORTS", "verbs"), "host", "verbs");
}

#[test]
#[ignore = "rig: git"]
fn a_project_that_depends_on_the_git_url_sends_a_message() {
    let greeter = || run(shipped().home.join("greeter/greeter"));
    assert_eq!(greeting(&mut greeter(), &mut greeter()), "Hello from Rust");
}
