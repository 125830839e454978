//! Two nodes, each a network namespace of this test, with veth pairs between them.

use std::fs::File;
use std::io::Write;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use memlane_plugin_api::Status;

use crate::endings::{Sender, shutdown};
use crate::harness::{Node, enter, fill, join, run, until};

fn tool(namespace: &File, program: &str, arguments: [&str; 2], script: &str) {
    enter(namespace);
    let rig = std::env::var("TEST_RIG_NETWORK_TOOLS").expect("run this with `cargo xtask test`");
    let mut child = Command::new(format!("{rig}/bin/{program}"))
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(script.as_bytes())
        .unwrap();
    assert!(child.wait().unwrap().success(), "{script}");
}

pub fn ip(namespace: &File, script: &str) {
    tool(namespace, "ip", ["-batch", "-"], script);
}

pub fn drop_input(namespace: &File, interface: &str) {
    let rules = format!(
        "table inet {interface} {{ chain input {{ type filter hook input priority 0; iifname {interface} drop; }}; }}\n"
    );
    tool(namespace, "nft", ["-f", "-"], &rules);
}

/// Each link is a name and the addresses of its two ends.
pub fn nodes(links: &[(&str, &str, &str)]) -> [File; 2] {
    let [a, b] = [(); 2].map(|()| {
        assert_eq!(
            unsafe { libc::unshare(libc::CLONE_NEWNET) },
            0,
            "this test needs root"
        );
        std::fs::write("/proc/sys/net/ipv6/conf/default/accept_dad", "0").unwrap();
        File::open("/proc/thread-self/ns/net").unwrap()
    });
    let nodes = [a, b];
    links.iter().for_each(|&link| cable(&nodes, link));
    nodes
}

pub fn cable([a, b]: &[File; 2], (name, left, right): (&str, &str, &str)) {
    let other = format!("/proc/{}/fd/{}", std::process::id(), b.as_raw_fd());
    ip(
        a,
        &format!("link add {name} type veth peer name {name} netns {other}\n"),
    );
    for (node, address) in [(a, left), (b, right)] {
        ip(
            node,
            &format!("link set lo up\naddr add {address} dev {name}\nlink set {name} up\n"),
        );
    }
    // Asking has the kernel notice the carrier now, and not up to a second later.
    for node in [a, b] {
        ip(node, &format!("link show {name}\n"));
    }
}

pub fn open(namespace: &File, devices: &str, timeout: Duration) -> Node {
    let timeout = timeout.as_nanos().to_string();
    let settings = [("net_devices", devices), ("peer_timeout", &timeout)];
    // A new IPv6 address cannot be bound for a moment.
    let mut node = None;
    until(|| {
        node = Node::open(
            Some(namespace),
            &[settings[0], settings[1], ("linger", "0")],
        )
        .ok();
        node.is_some()
    });
    node.unwrap()
}

pub const LONG: Duration = Duration::from_secs(60);
const ONE_LINK: [(&str, &str, &str); 1] = [("net0", "10.1.0.1/24", "10.1.0.2/24")];

#[test]
#[ignore = "rig: network-tools"]
fn the_one_working_link_is_found_among_docker_down_unrouted_and_silent_ones() {
    let [left, right] = nodes(&[
        ("docker0", "172.17.0.1/16", "172.17.0.1/16"),
        ("down0", "10.1.0.1/24", "10.1.0.2/24"),
        ("unrouted0", "10.2.0.1/24", "10.3.0.2/24"),
        ("silent0", "10.4.0.1/24", "10.4.0.2/24"),
        ("good0", "10.5.0.1/24", "10.5.0.2/24"),
    ]);
    ip(&left, "link set down0 down\n");
    drop_input(&right, "silent0");
    let (mut a, mut b) = (open(&left, "", LONG), open(&right, "", LONG));
    let (connection, _) = join(&mut a, &mut b);
    a.send(connection, b"found", 0);
    run(&mut a, &mut b, |_, b| b.seen.messages == [b"found"]);
    assert!(b.seen.accepted.is_empty());

    for devices in ["lo", "docker0", "unrouted0"] {
        let (a, b) = (open(&left, devices, LONG), open(&right, devices, LONG));
        let expected = if devices == "unrouted0" {
            "10.3.0.2"
        } else {
            "another node"
        };
        assert_eq!(a.reach(&b.address()), Status::UNREACHABLE, "{devices}");
        assert!(a.error().contains(expected), "{}", a.error());
    }
}

#[test]
#[ignore = "rig: network-tools"]
fn ipv6_alone_is_enough_even_if_link_local() {
    for (left, right) in [
        ("fd00:1::1/64", "fd00:1::2/64"),
        ("fe80::1/64", "fe80::2/64"),
    ] {
        let [left, right] = nodes(&[("net0", left, right)]);
        let (mut a, mut b) = (open(&left, "net0", LONG), open(&right, "net0", LONG));
        assert!(b.listener().is_ipv6());
        join(&mut a, &mut b);
    }
}

#[test]
#[ignore = "rig: network-tools"]
fn only_allowed_interfaces_listen_and_ports_come_from_the_range() {
    let [_, node] = nodes(&ONE_LINK);
    let open = || Node::open(Some(&node), &[("port_range", "5000-5001")]);
    let (first, second) = (open().unwrap(), open().unwrap());
    assert_eq!(
        [first.listener().port(), second.listener().port()],
        [5000, 5001]
    );
    assert!(open().is_err());
    assert!(TcpStream::connect("127.0.0.1:5000").is_ok());
    assert!(TcpStream::connect("10.1.0.2:5000").is_err());
}

#[test]
#[ignore = "rig: network-tools"]
fn a_silent_cut_fails_idle_sending_and_connecting_links() {
    let [left, right] = nodes(&ONE_LINK);
    let timeout = Duration::from_secs(1);
    let (mut a, mut b) = (open(&left, "net0", timeout), open(&right, "net0", LONG));
    join(&mut a, &mut b);
    let (sending, _) = join(&mut a, &mut b);
    drop_input(&right, "net0");
    let cut = Instant::now();
    a.send(sending, b"lost", 0);
    a.connect(&b.address());
    a.sleep_until(|seen| seen.failed.len() == 3);
    assert!(cut.elapsed() >= timeout);
    assert!(
        a.seen
            .failed
            .iter()
            .all(|cause| cause.contains("MEMLANE_PEER_TIMEOUT")),
        "{:?}",
        a.seen.failed
    );
}

#[test]
#[ignore = "rig: network-tools"]
fn a_silent_cut_fails_a_link_that_is_shut_down() {
    let [left, right] = nodes(&ONE_LINK);
    let timeout = Duration::from_secs(2);
    let (mut a, mut b) = (open(&left, "net0", timeout), open(&right, "net0", LONG));
    let (connection, _) = join(&mut a, &mut b);
    let start = Instant::now();
    until(|| a.progress() >= 0 && start.elapsed() > Duration::from_millis(300));
    drop_input(&right, "net0");
    shutdown(&a, connection);
    a.sleep_until(|seen| !seen.failed.is_empty());
    // The kernel by itself gives up after 14 s at the earliest.
    assert!(start.elapsed() < 5 * timeout);
}

#[test]
#[ignore = "rig: network-tools"]
fn a_completed_send_arrives_although_its_packet_is_lost_as_the_sender_ends() {
    for ending in ["exit", "close"] {
        let [left, right] = nodes(&ONE_LINK);
        let mut node = open(&right, "net0", LONG);
        enter(&left);
        let mut sender = Sender::start(&mut node, &format!("net0 1 {ending}"));
        drop_input(&right, "net0");
        assert_eq!(sender.send(), 1);
        std::thread::sleep(Duration::from_millis(100));
        tool(&right, "nft", ["-f", "-"], "flush ruleset\n");
        sender.expect(&mut node, 1);
    }
}

#[test]
#[ignore = "rig: network-tools"]
fn a_peer_that_does_not_read_is_alive_until_its_network_is_cut() {
    let [left, right] = nodes(&ONE_LINK);
    let timeout = Duration::from_millis(500);
    let (mut a, mut b) = (open(&left, "net0", timeout), open(&right, "net0", timeout));
    let (connection, _) = join(&mut a, &mut b);
    fill(&mut a, connection);
    a.connect(&b.address());
    let start = Instant::now();
    until(|| a.progress() >= 0 && start.elapsed() > 5 * timeout);
    assert_eq!(a.seen.failed, [""; 0]);
    drop_input(&right, "net0");
    a.sleep_until(|seen| seen.failed.len() == 2);
}
