//! UCX's own benchmark, NIXL and UCXX.

use std::process::Command;

use crate::job::{rig, succeed};
use crate::{SOURCES, run_behind};

/// These clients listen on every address, so they get a network namespace of their own.
fn alone(seconds: u32) -> Command {
    let ip = rig("network-tools").join("bin/ip").display().to_string();
    let up = r#""$0" link set lo up && exec "$@""#;
    let mut command = run_behind(&["unshare", "--net", "sh", "-c", up, &ip], seconds);
    command.arg("--");
    command
}

const PAIR: &str = r#"
"$0" -p 13337 &
until grep -q ':3419 00000000:0000 0A' /proc/net/tcp; do sleep 0.01; done
"$0" 127.0.0.1 -p 13337 "$@" && wait $!
"#;

#[test]
#[ignore = "rig: ucx, network-tools, root"]
fn ucx_perftest_runs_each_of_its_ucp_tests() {
    let perftest = rig("ucx").join("bin/ucx_perftest");
    let help = Command::new(&perftest).arg("-h").output().unwrap().stdout;
    let help = String::from_utf8_lossy(&help);
    let tests = Vec::from_iter(
        help.lines()
            .filter_map(|line| Some(line.split_once(" - UCP ")?.0.trim())),
    );
    assert!(tests.len() >= 15, "{help}");
    let variants = [
        "tag_bw -s 300000 -D iov,iov",
        "tag_lat -U -C -E sleep -e",
        "tag_bw -T 2",
        "ucp_am_bw -s 300000 -H 2000",
        "ucp_put_bw -s 65536 -o",
        "stream_bw -s 100000 -r recv_data",
    ];
    for test in tests.into_iter().chain(variants) {
        let mut command = alone(120);
        command
            .args(["sh", "-c", PAIR])
            .arg(&perftest)
            .args("-n 50 -w 5 -f -t".split(' '));
        let outcome = succeed(command.args(test.split(' ')));
        let bytes = outcome.counter("lane.shm.bytes");
        assert!(
            bytes.len() == 2 && bytes.iter().sum::<u64>() >= 50 * 8,
            "{test}\n{}",
            outcome.text
        );
    }
}

fn python(script: &str) -> Command {
    let mut command = alone(120);
    command
        .arg("python3")
        .arg(format!("{SOURCES}/python/{script}"));
    command
        .env("PYTHONPATH", rig("ucx-python"))
        .env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

#[test]
#[ignore = "rig: ucx-python, network-tools, root"]
fn nixl_reads_and_writes_thousands_of_blocks() {
    let outcome = succeed(&mut python("blocks.py"));
    let total = |name| outcome.counter(name).iter().sum::<u64>();
    assert_eq!(
        total("one_sided.single_copy.bytes"),
        2 * 4096 * 4096,
        "{}",
        outcome.text
    );
    assert!(
        total("one_sided.single_copy.batches") < 1024,
        "{}",
        outcome.text
    );
}

#[test]
#[ignore = "rig: ucx-python, network-tools, root"]
fn ucxx_echoes_tags_streams_and_active_messages_in_each_mode() {
    for mode in ["thread", "blocking", "polling"] {
        let outcome = succeed(python("echo.py").env("UCXPY_PROGRESS_MODE", mode));
        outcome.assert_each(2, "lane.shm.bytes", 3 << 20);
    }
}
