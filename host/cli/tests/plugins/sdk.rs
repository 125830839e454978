//! What a stranger starts from: the templates, the manual's commands and the example.

use std::{env, fs};

use crate::check::{check, passes};
use crate::site::{Site, source, succeed, text};

/// Runs the manual's shell sample that contains `words`, outside the checkout.
fn follow_manual(site: &Site, words: &str) {
    let manual = fs::read_to_string(source("docs/plugins.md")).unwrap();
    let sample = manual
        .split("```")
        .find(|part| part.starts_with("sh\n") && part.contains(words));
    let path = format!(
        "{}:{}",
        site.path("bin").display(),
        env::var("PATH").unwrap()
    );
    let mut shell = site.program("sh");
    shell.args(["-ec", &sample.unwrap()[3..]]).env("PATH", path);
    let output = text(&succeed(
        shell
            .env("CARGO_NET_OFFLINE", "true")
            .env_remove("CARGO_TARGET_DIR"),
    ));
    assert!(
        output.contains("15 passed, 0 failed, 0 skipped"),
        "{output}"
    );
}

fn read_small(site: &Site, file: &str) -> String {
    let text = fs::read_to_string(site.path(file)).unwrap();
    assert!(text.lines().count() <= 300 && !text.contains("skeleton"));
    text
}

#[test]
fn the_rust_template_builds_passes_and_carries_messages_without_unsafe() {
    let site = Site::new(&[]);
    follow_manual(&site, "--lang rust");
    assert!(!read_small(&site, "work/pigeon/src/lib.rs").contains("unsafe"));
}

#[test]
fn the_c_template_builds_passes_and_carries_messages_and_links_nothing_of_ours() {
    let site = Site::new(&[]);
    fs::create_dir(site.path("include")).unwrap();
    fs::copy(
        source("plugin-api/include/memlane_plugin.h"),
        site.path("include/memlane_plugin.h"),
    )
    .unwrap();
    follow_manual(&site, "--lang c");
    read_small(&site, "work/pigeon/pigeon.c");
    assert!(
        read_small(&site, "work/pigeon/Makefile").contains(site.path("include").to_str().unwrap())
    );
    let mut nm = site.program("nm");
    let needed = text(&succeed(nm.args(["-Du", "pigeon/libmemlane_pigeon.so"])));
    assert!(
        needed.contains("sendmsg") && !needed.contains("memlane"),
        "{needed}"
    );
    // With only the required calls, a lane still carries messages far longer than its own.
    let folder = site.path("work/pigeon");
    let variables = [
        ("MEMLANE_PLUGIN_PATH", folder.to_str().unwrap()),
        ("MEMLANE_TRANSPORTS", "pigeon"),
    ];
    site.transfer("pigeon", "-s 3000000", &variables);
}

#[test]
fn new_refuses_bad_names_and_overwrites_nothing() {
    let site = Site::new(&[]);
    for name in ["../up", "Upper", "has-dash", "9lives", "self"] {
        let output = site.memlane("plugin new").arg(name).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{name}");
    }
    fs::create_dir(site.path("work/mine")).unwrap();
    fs::write(site.path("work/mine/Makefile"), "precious").unwrap();
    let output = site.memlane("plugin new mine --lang c").output().unwrap();
    assert!(output.status.code() == Some(1) && text(&output).contains("exists"));
    assert_eq!(
        fs::read_to_string(site.path("work/mine/Makefile")).unwrap(),
        "precious"
    );
    assert_eq!(fs::read_dir(site.path("work")).unwrap().count(), 1);
}

#[test]
fn the_example_memory_kind_passes_and_crosses_shm_and_tcp() {
    let site = Site::new(&["shm", "tcp"]);
    site.compile("vault", "examples/plugins/vault.c", &[]);
    passes(
        &mut check(&site, "vault"),
        &["memory/classify", "copier/copies"],
    );
    for lane in ["shm", "tcp"] {
        let transports = format!("{lane},vault");
        for options in [
            "-s 8 -m vault",
            "-s 1500000 -m vault",
            "-s 70000 -m host,vault",
            "-s 70000 -m vault,host",
        ] {
            site.transfer(lane, options, &[("MEMLANE_TRANSPORTS", &transports)]);
        }
    }
}

/// A plugin built from an SDK in which one field had another name.
#[test]
#[cfg(feature = "layout")]
fn a_plugin_with_another_layout_fails_the_check_and_its_trial() {
    let site = Site::new(&[]);
    let mut bytes = fs::read(crate::site::built("tcp")).unwrap();
    let (old, new) = (b"transfer_bandwidth", b"transfer_bandwIdth");
    let places: Vec<_> = (0..bytes.len())
        .filter(|&at| bytes[at] == b't' && bytes[at..].starts_with(old))
        .collect();
    for at in places {
        bytes[at..at + old.len()].copy_from_slice(new);
    }
    fs::write(site.plugin("tcp"), bytes).unwrap();
    let reason = "`TransportInfo` differs from this release's at `transfer_bandwidth`";
    let output = check(&site, "tcp").output().unwrap();
    assert!(
        !output.status.success() && text(&output).contains(reason),
        "{}",
        text(&output)
    );
    crate::site::expect(&succeed(&mut site.info()), "tcp", "rejected", reason);
}
