//! `memlane perf`.

use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use memlane_emulator::Emulator;
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde_json::Value;

use crate::{assert_fails, json_lines, memlane, stdout, untimed};

const LANES: [&str; 2] = ["shm", "tcp"];
const COPIES: [&str; 9] = [
    "tag_lat",
    "tag_bw",
    "tag_sync_lat",
    "tag_sync_bw",
    "ucp_put_lat",
    "ucp_put_bw",
    "ucp_get",
    "ucp_am_lat",
    "ucp_am_bw",
];
const ATOMICS: [&str; 4] = ["ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"];

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn every_test_runs_on_every_lane_with_both_sides_on_one_core() {
    let allowed = sched_getaffinity(None).unwrap();
    let cpu = (0..CpuSet::MAX_CPU)
        .find(|&cpu| allowed.is_set(cpu))
        .unwrap();
    let tests = COPIES
        .map(|test| (test, [9, 300_001]))
        .into_iter()
        .chain(ATOMICS.map(|test| (test, [4, 8])));
    for (test, sizes @ [small, large]) in tests {
        for (lane, verify) in LANES
            .into_iter()
            .flat_map(|lane| [(lane, ""), (lane, "--verify")])
        {
            let mut perf = memlane(&format!(
                "perf --pair -t {test} -s {small},{large} -n 11 -O 4 -c {cpu} --json {verify}"
            ));
            let rows = json_lines(perf.env("MEMLANE_TRANSPORTS", lane));
            assert_eq!(rows.len(), 2);
            for (row, size) in rows.iter().zip(sizes) {
                assert!(
                    row["test"] == test && row["size"] == size && row["emulated"] == false,
                    "{row}"
                );
                assert!(
                    row["lanes"][0]
                        .as_str()
                        .is_some_and(|used| used.starts_with(lane)),
                    "{row}"
                );
                assert_ne!(row["protocol"], "", "{row}");
                let (latency, rate) = (&row["latency_us"], number(&row["messages_per_s"]));
                assert!(number(&latency["p50"]) <= number(&latency["p99"]), "{row}");
                assert!(
                    (number(&latency["mean"]) * rate / 1e6 - 1.0).abs() < 1e-6,
                    "{row}"
                );
                assert!(
                    (number(&row["bytes_per_s"]) / rate / size as f64 - 1.0).abs() < 1e-6,
                    "{row}"
                );
            }
        }
    }
}

#[test]
fn halo_rounds_are_timed_on_every_lane_and_kind_of_memory() {
    for (kind, lanes, carrier) in [
        ("host", "shm", "shm"),
        ("host", "tcp", "tcp/lo"),
        ("cuda", "shm,cuda", "cuda_ipc"),
        ("cuda", "tcp,cuda", "cuda_copy"),
    ] {
        for verify in ["", "--verify"] {
            let mut perf = memlane(&format!(
                "perf --pair -t halo -s 0,65,300001 -n 5 -m {kind} --json {verify}"
            ));
            perf.env("MEMLANE_TRANSPORTS", lanes);
            let rows = json_lines(perf.envs(Emulator::cuda().environment()));
            assert_eq!(rows.len(), 3);
            for row in &rows[1..] {
                assert!(row["test"] == "halo" && row["lanes"][0] == carrier, "{row}");
                assert_eq!(
                    row["protocol"] == "halo_mapped",
                    lanes.contains("shm"),
                    "{row}"
                );
                assert_eq!(row["emulated"], kind != "host");
                assert!(number(&row["latency_us"]["p50"]) > 0.0, "{row}");
            }
        }
    }
}

#[test]
fn the_protocol_follows_the_threshold() {
    let mut perf = memlane("perf --pair -s 0,1k,1025 -n 3 --json");
    let rows = json_lines(
        perf.env("MEMLANE_EAGER_LIMIT", "1k")
            .env("MEMLANE_TRANSPORTS", "tcp"),
    );
    let protocols: Vec<_> = rows
        .iter()
        .map(|row| row["protocol"].as_str().unwrap())
        .collect();
    assert!(
        protocols[..2] == ["eager"; 2] && protocols[2].starts_with("rendezvous"),
        "{protocols:?}"
    );
}

#[test]
fn figures_from_an_emulated_device_are_marked() {
    for (emulator, kinds) in [
        (Emulator::cuda(), "cuda"),
        (Emulator::rocm(6), "host,rocm:1"),
    ] {
        for test in ["tag_bw", "ucp_put_lat", "ucp_get", "ucp_am_lat"] {
            let mut perf = memlane(&format!(
                "perf --pair -t {test} -s 8,300001 -n 3 -m {kinds} --verify --json"
            ));
            for row in json_lines(perf.envs(emulator.environment())) {
                assert_eq!(row["emulated"], true, "{row}");
            }
        }
    }
    let mut perf = memlane("perf --pair -s 8 -n 3 -m cuda");
    assert!(stdout(perf.envs(Emulator::cuda().environment())).contains("(emulated)"));
}

#[test]
fn without_a_size_it_sweeps() {
    let table = stdout(&mut memlane("perf --pair -n 1 -w 0"));
    assert!(
        table.lines().count() == 2 + 25 && table.contains(" 16 MiB "),
        "{table}"
    );
}

#[test]
fn bad_arguments_name_their_cause() {
    for (words, code, cause) in [
        ("-t ucp_add -s 3", 2, "4 or 8"),
        ("-t ucp_put_lat -s 0", 2, "at least one"),
        ("-t halo -O 2", 2, "one round"),
        ("-c 0,99999", 2, "99999"),
        ("-s 8 -m tape", 1, "tape"),
    ] {
        assert_fails(
            memlane(&format!("perf --pair {words}")).output().unwrap(),
            code,
            cause,
        );
    }
}

/// A server on loopback, and its port.
fn server(command: fn(&str) -> Command, lane: &str) -> (Child, String) {
    let mut server = command("perf --bind 127.0.0.1 -p 0");
    let mut server = server
        .env("MEMLANE_TRANSPORTS", lane)
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut line = String::new();
    BufReader::new(server.stderr.as_mut().unwrap())
        .read_line(&mut line)
        .unwrap();
    (server, line.trim().rsplit(':').next().unwrap().into())
}

#[test]
fn a_server_takes_its_test_from_the_client() {
    let (mut server, port) = server(memlane, "tcp");
    let rows = json_lines(&mut memlane(&format!(
        "perf 127.0.0.1 -p {port} -t tag_bw -s 1k -n 5 -f --json"
    )));
    assert!(rows[0]["size"] == 1024 && rows[0]["iterations"] == 5);
    assert!(server.wait().unwrap().success());
}

#[test]
fn a_killed_server_ends_the_client_with_one_line() {
    for lane in LANES {
        for test in [
            "tag_lat",
            "tag_bw",
            "ucp_put_lat",
            "ucp_put_bw",
            "ucp_am_lat",
            "ucp_fadd",
            "halo",
        ] {
            let (mut server, port) = server(untimed, lane);
            let mut client = memlane(&format!(
                "perf 127.0.0.1 -p {port} -t {test} -s 8 -n 1000000000000 -w 0"
            ));
            let client = client.stderr(Stdio::piped()).spawn().unwrap();
            std::thread::sleep(Duration::from_millis(200));
            server.kill().unwrap();
            server.wait().unwrap();
            assert_fails(client.wait_with_output().unwrap(), 1, "memlane: ");
        }
    }
}

#[test]
fn a_killed_client_ends_the_server_with_one_line() {
    // The first size's figures show that the run is under way, and the others keep it going.
    let sizes = ["8"; 600].join(",");
    for lane in LANES {
        for test in ["tag_lat", "tag_bw", "ucp_put_lat", "ucp_put_bw"] {
            let (server, port) = server(memlane, lane);
            let words = format!("perf 127.0.0.1 -p {port} -t {test} -s {sizes} --json");
            let mut client = memlane(&words).stdout(Stdio::piped()).spawn().unwrap();
            let mut line = String::new();
            BufReader::new(client.stdout.as_mut().unwrap())
                .read_line(&mut line)
                .unwrap();
            // `timeout` leads a group of its own.
            kill_process_group(Pid::from_child(&client), Signal::KILL).unwrap();
            client.wait().unwrap();
            assert_fails(server.wait_with_output().unwrap(), 1, "memlane: ");
            assert!(line.contains(test), "{line}");
        }
    }
}

/// Closing a socket with unread input resets its connection.
fn reset_once_it_speaks(stream: TcpStream) {
    stream.peek(&mut [0]).unwrap();
}

#[test]
fn a_reset_connection_ends_either_side_with_one_line() {
    let (server, port) = server(memlane, "tcp");
    reset_once_it_speaks(TcpStream::connect(format!("127.0.0.1:{port}")).unwrap());
    assert_fails(server.wait_with_output().unwrap(), 1, "reset");

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let rude = std::thread::spawn(move || reset_once_it_speaks(listener.accept().unwrap().0));
    let output = memlane(&format!("perf 127.0.0.1 -p {port} -s 8")).output();
    assert_fails(output.unwrap(), 1, "reset");
    rude.join().unwrap();
}

#[test]
fn a_sweep_is_drawn_and_a_bad_file_is_refused_first() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("sweep.svg");
    stdout(memlane("perf --pair -t tag_bw -s 0,8,1k,32k -n 20 --plot").arg(&file));
    let picture = std::fs::read_to_string(file).unwrap();
    assert!(
        ["<svg", "tag_bw, host to host", "32 KiB", "polyline"]
            .iter()
            .all(|part| picture.contains(part)),
        "{picture}"
    );
    let output = memlane("perf --pair -s 8 --plot")
        .arg(folder.path().join("absent/sweep.svg"))
        .output()
        .unwrap();
    assert!(output.stdout.is_empty());
    assert_fails(output, 1, "absent/sweep.svg");
}
