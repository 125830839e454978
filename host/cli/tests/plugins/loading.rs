//! Start-up in the processes and installs that really occur. The runtime's own tests have the many
//! kinds of broken file.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::{chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use memlane_emulator::Emulator;

use crate::site::{Site, chmod, expect, json, succeed, text};

const NOBODY: u32 = 65534;

#[test]
fn gpu_plugins_without_a_gpu_are_skipped_silently_and_never_mapped() {
    let site = Site::new(&["tcp", "cuda"]);
    let emulator = Emulator::cuda().set("DEVICES", 0);
    let mut info = site.info();
    info.envs(emulator.environment())
        .env("MEMLANE_TRIAL_CACHE", site.path("cache"));
    let output = succeed(&mut info);
    expect(&output, "cuda", "skipped", "device");
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    // The helper's own loader output goes nowhere.
    let loads = text(&succeed(info.env("LD_DEBUG", "files")));
    let mapped =
        |name: &str| loads.contains(&format!("calling init: {}", site.plugin(name).display()));
    assert!(mapped("tcp") && !mapped("cuda"));
}

#[test]
fn host_transports_work_beside_plugins_that_crash() {
    let site = Site::new(&["tcp"]);
    site.sample("crashes", &["ON_PROBE=raise(SIGSEGV)"]);
    fs::write(
        site.plugin("cut"),
        &fs::read(site.plugin("tcp")).unwrap()[..20_000],
    )
    .unwrap();
    let output = succeed(&mut site.info());
    expect(&output, "crashes", "rejected", "SIGSEGV");
    expect(&output, "cut", "rejected", "truncated");
    site.transfer(
        "tcp",
        "-s 100000",
        &[("MEMLANE_PLUGINS", "tcp,crashes,cut")],
    );

    let asked = site
        .memlane("perf --pair -t tag_lat -s 8")
        .env("MEMLANE_TRANSPORTS", "crashes,tcp")
        .output()
        .unwrap();
    assert!(
        !asked.status.success() && text(&asked).contains("SIGSEGV"),
        "{}",
        text(&asked)
    );
}

#[test]
fn a_symbol_that_an_older_driver_lacks_turns_off_one_capability_which_info_names() {
    let site = Site::new(&["cuda"]);
    let emulator = Emulator::cuda().hide("cuIpcGetMemHandle");
    // The second run has only the remembered verdict to go by.
    for _ in 0..2 {
        let output = succeed(site.info().envs(emulator.environment()));
        let cuda = expect(&output, "cuda", "loaded", "");
        assert!(
            cuda.to_string().contains("lacks cuIpcGetMemHandle"),
            "{cuda}"
        );
    }
    let mut perf =
        site.memlane("perf --pair -t tag_bw -s 1000000 -n 2 -w 0 -m cuda --verify --json");
    let row = json(&succeed(perf.envs(emulator.environment())));
    assert!(row["lanes"].to_string().contains("cuda_copy"), "{row}");
}

#[test]
fn the_trial_sees_every_device_whatever_this_rank_may_see() {
    let site = Site::new(&[]);
    site.sample(
        "gpu",
        &[r#"ON_PROBE=if (getenv("CUDA_VISIBLE_DEVICES")) return MEMLANE_PLUGIN_NOT_FOUND"#],
    );
    expect(
        &succeed(site.info().env("CUDA_VISIBLE_DEVICES", "")),
        "gpu",
        "loaded",
        "",
    );
}

#[test]
fn a_moved_or_linked_tree_finds_its_plugins_and_the_current_directory_is_not_searched() {
    let (site, elsewhere) = (Site::new(&["tcp"]), Site::new(&[]));
    let moved = elsewhere.path("moved tree");
    fs::create_dir(&moved).unwrap();
    for folder in ["bin", "lib"] {
        fs::rename(site.path(folder), moved.join(folder)).unwrap();
    }
    symlink(moved.join("bin/memlane"), site.path("link")).unwrap();
    fs::write(site.path("work/libmemlane_here.so"), "").unwrap();
    let mut info = site.program(site.path("link"));
    let output = succeed(
        info.args(["info", "--json"])
            .env("MEMLANE_PLUGIN_PATH", ":"),
    );
    let path = moved
        .canonicalize()
        .unwrap()
        .join("lib/memlane/libmemlane_tcp.so");
    assert_eq!(
        expect(&output, "tcp", "loaded", "")["path"],
        path.to_str().unwrap()
    );
    assert!(!text(&output).contains("libmemlane_here"));
}

#[test]
fn sixty_four_processes_that_start_together_cause_one_trial() {
    let site = Site::new(&[]);
    let log = site.path("trials");
    site.sample(
        "slow",
        &[&format!("LOG={log:?}"), "ON_PROBE=usleep(300000)"],
    );
    let start = |rank: usize| {
        let mut info = site.info();
        info.env("RANK", rank.to_string())
            .env("CUDA_VISIBLE_DEVICES", rank.to_string());
        info.env("MEMLANE_PLUGINS", "slow")
            .env_remove("MEMLANE_NET_DEVICES");
        info.stdout(Stdio::piped()).spawn().unwrap()
    };
    let ranks: Vec<_> = (0..64).map(start).collect();
    for rank in ranks {
        expect(&rank.wait_with_output().unwrap(), "slow", "loaded", "");
    }
    assert_eq!(fs::read_to_string(log).unwrap(), "probed\n");
}

fn site_with_a_good_and_a_bad_plugin() -> Site {
    let site = Site::new(&[]);
    site.sample("good", &[]);
    site.sample("bad", &["ON_LOAD=abort()"]);
    site
}

#[track_caller]
fn expect_both_were_tried(command: &mut Command) {
    let output = succeed(
        command
            .env("MEMLANE_PLUGINS", "good,bad")
            .env_remove("MEMLANE_NET_DEVICES"),
    );
    expect(&output, "good", "loaded", "");
    expect(&output, "bad", "rejected", "SIGABRT");
}

#[test]
fn trials_work_when_the_application_ignores_or_blocks_sigchld() {
    for option in ["--ignore-signal=CHLD", "--block-signal=CHLD"] {
        let site = site_with_a_good_and_a_bad_plugin();
        let mut command = site.program("env");
        expect_both_were_tried(
            command
                .arg(option)
                .arg(site.path("bin/memlane"))
                .args(["info", "--json"]),
        );
    }
}

#[test]
fn trials_work_when_a_preloaded_library_prints() {
    let site = site_with_a_good_and_a_bad_plugin();
    let print = r#"ON_LOAD=if (!strcmp(program_invocation_name, "memlane-trial")) { puts("Ready"); fflush(stdout); puts("Set"); }"#;
    let banner = site.path("banner.so");
    fs::rename(site.sample("banner", &[print]), &banner).unwrap();
    expect_both_were_tried(site.info().env("LD_PRELOAD", banner));
}

#[test]
fn trials_work_without_a_writable_folder() {
    let site = site_with_a_good_and_a_bad_plugin();
    // Not even root can make a folder there.
    expect_both_were_tried(site.info().env("MEMLANE_TRIAL_CACHE", "/proc/memlane"));
}

#[test]
fn the_default_cache_is_a_private_folder_and_a_planted_link_is_not_followed() {
    let site = site_with_a_good_and_a_bad_plugin();
    let name = format!("memlane-{}", rustix::process::geteuid().as_raw());
    for folder in ["runtime", "bait", "temporary"] {
        fs::create_dir(site.path(folder)).unwrap();
    }
    symlink(site.path("bait"), site.path("runtime").join(&name)).unwrap();
    let mut info = site.info();
    info.env_remove("MEMLANE_TRIAL_CACHE")
        .env("XDG_RUNTIME_DIR", site.path("runtime"));
    expect_both_were_tried(info.env("TMPDIR", site.path("temporary")));
    let count = |folder: PathBuf| fs::read_dir(folder).unwrap().count();
    assert_eq!(
        (
            count(site.path("bait")),
            count(site.path("temporary").join(name))
        ),
        (0, 2)
    );
}

#[test]
fn where_no_helper_can_run_the_plugin_is_loaded_directly_and_info_says_so() {
    let site = Site::new(&["tcp"]);
    // The helper's anonymous file cannot be written under this limit.
    let mut command = site.program("prlimit");
    command
        .arg("--fsize=0")
        .arg(site.path("bin/memlane"))
        .args(["info", "--json"]);
    command.env("MEMLANE_TRANSPORTS", "tcp");
    expect(&succeed(&mut command), "tcp", "loaded", "no helper can run");
}

#[test]
#[ignore = "rig: root"]
fn another_accounts_install_loads_but_not_its_file_in_a_folder_like_tmp() {
    let site = site_with_a_good_and_a_bad_plugin();
    for path in [
        site.path(""),
        site.path("lib"),
        site.path("lib/memlane"),
        site.plugin("good"),
    ] {
        chown(path, Some(4242), Some(4242)).unwrap();
    }
    let as_nobody = || {
        let mut info = site.info();
        info.uid(NOBODY)
            .gid(NOBODY)
            .env("MEMLANE_PLUGIN_PATH", site.path("lib/memlane"));
        info
    };
    expect_both_were_tried(&mut as_nobody());
    chmod(&site.path("lib/memlane"), 0o1777);
    expect(&succeed(&mut as_nobody()), "good", "rejected", "user 4242");
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "rig: qemu-user"]
fn the_tree_runs_on_a_first_generation_x86_64_and_keeps_an_avx512_plugin_out() {
    let site = Site::new(&["shm", "tcp"]);
    site.sample(
        "wide",
        &[
            r#"LINES="cpu=avx512f\n""#,
            r#"ON_LOAD=__asm__("vpxord %zmm0, %zmm0, %zmm0")"#,
        ],
    );
    let qemu = PathBuf::from(env::var_os("TEST_RIG_QEMU_USER").unwrap()).join("bin/qemu-x86_64");
    let old = |words: &str| {
        let mut command = site.program(&qemu);
        command
            .args(["-cpu", "Opteron_G1"])
            .arg(site.path("bin/memlane"))
            .args(words.split(' '));
        command
    };
    let output = succeed(&mut old("info --json"));
    expect(&output, "wide", "rejected", "CPU feature avx512f");
    for lane in ["shm", "tcp"] {
        expect(&output, lane, "loaded", "");
        // With `--pair`, the second process would escape the emulator.
        let mut server = old("perf --bind 127.0.0.1 -p 0");
        let mut server = server
            .env("MEMLANE_TRANSPORTS", lane)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(server.stderr.take().unwrap())
            .lines()
            .map(Result::unwrap);
        let port = lines
            .find_map(|line| Some(line.split_once("127.0.0.1:")?.1.to_owned()))
            .unwrap();
        let mut client = old(&format!(
            "perf 127.0.0.1 -p {port} -t tag_bw -s 8,5000,300000 -n 2 -w 0 -O 2 --verify --json"
        ));
        let rows = text(&succeed(client.env("MEMLANE_TRANSPORTS", lane)));
        assert_eq!(
            rows.matches(&format!("\"lanes\":[\"{lane}")).count(),
            3,
            "{rows}"
        );
        assert!(server.wait().unwrap().success());
    }
}
