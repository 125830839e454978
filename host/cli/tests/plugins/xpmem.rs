//! The xpmem plugin as a file: its conformance, and when it loads.

#[path = "../../../../plugins/xpmem/double/rig.rs"]
mod rig;

use crate::check::{check, passes};
use crate::site::{Site, expect, succeed, text};

#[test]
#[ignore = "rig: xpmem"]
fn xpmem_passes_and_takes_the_payload_of_shm() {
    let site = Site::new(&["xpmem", "shm"]);
    let variables = rig::environment(&site.path("work"));
    let cases = ["transport/messages", "transport/dead-peer", "transport/get"];
    passes(check(&site, "xpmem").envs(variables.clone()), &cases);
    let doctor = succeed(site.memlane("doctor").envs(variables.clone()));
    assert!(text(&doctor).contains("arrived intact over xpmem"));
    let variables = Vec::from_iter(variables.iter().map(|(name, value)| (*name, &**value)));
    site.transfer("xpmem", "-s 1048576", &variables);
    site.transfer("shm", "-s 8", &variables);
}

#[test]
#[ignore = "rig: xpmem"]
fn without_its_module_xpmem_is_skipped_with_the_reason() {
    let site = Site::new(&["xpmem", "shm"]);
    let mut info = site.info();
    info.env("LD_LIBRARY_PATH", rig::folder() + "/lib");
    expect(
        &succeed(&mut info),
        "xpmem",
        "skipped",
        "there is no /dev/xpmem",
    );
    info.env("MEMLANE_XPMEM_CATCH_FAULTS", "on");
    expect(
        &succeed(&mut info),
        "xpmem",
        "skipped",
        "load the xpmem kernel module",
    );
}
