//! Peers that die, stop or belong to another job, and links that go down.

use std::time::{Duration, Instant};

use memlane_plugin_api::Status;
use rustix::process::{Pid, Signal, kill_process};
use siphasher::sip::SipHasher13;

use crate::harness::{Node, Remote, join, run, until};
use crate::{connected, far_node, guest};

#[test]
#[ignore = "run by its parent"]
fn remote() {
    let Ok(role) = std::env::var("ROLE") else {
        return;
    };
    let hide = |path: &std::ffi::CStr| unsafe {
        assert_eq!(libc::unshare(libc::CLONE_NEWNS), 0);
        let (none, private) = (std::ptr::null(), libc::MS_REC | libc::MS_PRIVATE);
        libc::mount(none, c"/proc".as_ptr(), none, private, none.cast());
        assert_eq!(
            libc::mount(
                c"/dev/null".as_ptr(),
                path.as_ptr(),
                none,
                libc::MS_BIND,
                none.cast()
            ),
            0
        );
    };
    if role == "another node" {
        hide(c"/proc/sys/kernel/random/boot_id");
    }
    let mut node = far_node();
    eprintln!("{:?}", node.address());
    node.sleep_until(|seen| !seen.accepted.is_empty());
    unsafe {
        // This child lives until the test closes its standard input.
        if libc::fork() == 0 {
            libc::read(0, [0u8].as_mut_ptr().cast(), 1);
            libc::_exit(0);
        }
    }
    node.send(node.seen.accepted[0], b"after the fork", 0);
    std::thread::sleep(Duration::from_secs(60));
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_stopped_peer_is_alive_and_a_killed_one_is_noticed_although_its_child_lives() {
    for (role, cause) in [
        ("this node", "process has ended"),
        ("another node", "MEMLANE_PEER_TIMEOUT"),
    ] {
        let mut remote = Remote::start(role);
        let mut node = Node::open(None, &[("peer_timeout", "900000000")]).unwrap();
        node.connect(&remote.1);
        node.sleep_until(|seen| seen.messages == [b"after the fork"]);
        if role == "another node" {
            kill_process(Pid::from_child(&remote.0), Signal::STOP).unwrap();
            let start = Instant::now();
            until(|| node.progress() >= 0 && start.elapsed() > Duration::from_secs(2));
        }
        assert_eq!(node.seen.failed, [""; 0]);
        remote.0.kill().unwrap();
        node.sleep_until(|seen| !seen.failed.is_empty());
        assert!(
            node.seen.failed[0].contains(cause),
            "{:?}",
            node.seen.failed
        );
    }
}

/// Its process and its `Presence` are hidden, so only the responder can tell.
#[test]
#[ignore = "rig: rdma-vm"]
fn a_peer_without_a_link_on_another_node_may_be_busy_but_not_dead() {
    let mut remote = Remote::start("another node");
    let settings = [("connections", "1"), ("peer_timeout", "1000000000")];
    let mut node = Node::open(None, &settings).unwrap();
    let out = node.connect(&remote.1);
    node.sleep_until(|seen| seen.messages == [b"after the fork"]);
    assert_eq!(node.send(out, b"unread", 1), Status::PENDING);
    let start = Instant::now();
    until(|| node.progress() >= 0 && start.elapsed() > Duration::from_millis(2500));
    assert_eq!((node.seen.failed.len(), node.count("connections")), (0, 0));
    remote.0.kill().unwrap();
    node.sleep_until(|seen| !seen.failed.is_empty());
    assert_eq!(node.seen.completed, [(1, Status::PEER_FAILED)]);
    assert!(node.seen.failed[0].contains("MEMLANE_PEER_TIMEOUT"));
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_peer_without_a_link_on_this_node_may_be_stopped_beyond_the_peer_timeout() {
    let mut remote = Remote::start("this node");
    let settings = [("connections", "1"), ("peer_timeout", "400000000")];
    let mut node = Node::open(None, &settings).unwrap();
    node.connect(&remote.1);
    node.sleep_until(|seen| seen.messages == [b"after the fork"]);
    kill_process(Pid::from_child(&remote.0), Signal::STOP).unwrap();
    let start = Instant::now();
    until(|| node.progress() >= 0 && start.elapsed() > Duration::from_secs(2));
    assert_eq!((node.seen.failed.len(), node.count("connections")), (0, 0));
    remote.0.kill().unwrap();
    node.sleep_until(|seen| !seen.failed.is_empty());
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_port_that_goes_down_fails_its_connections_and_serves_again_when_it_is_back() {
    let (mut a, mut b, out, _) = connected();
    guest("ip link set veth0 down");
    a.send(out, b"lost", 0);
    a.sleep_until(|seen| !seen.failed.is_empty());
    b.sleep_until(|seen| !seen.failed.is_empty());
    guest("ip link set veth0 up");
    assert_eq!(a.seen.failed, ["the port rxe0:1 is down"]);
    assert_eq!(a.send(out, b"x", 0), Status::PEER_FAILED);
    let start = Instant::now();
    run(&mut a, &mut b, |_, _| {
        start.elapsed() > Duration::from_millis(1500)
    });
    a.seen.failed.clear();
    join(&mut a, &mut b);
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_worker_of_another_job_gets_no_answer() {
    let mut stranger = Node::open(None, &[("connect_timeout", "1000000000")]).unwrap();
    let mut node = far_node();
    // The secret follows the version, and the checksum comes last.
    let mut address = node.address();
    address.truncate(address.len() - 4);
    address[1] ^= 1;
    let checksum = SipHasher13::new().hash(&address) as u32;
    address.extend(checksum.to_le_bytes());
    stranger.connect(&address);
    run(&mut stranger, &mut node, |a, _| !a.seen.failed.is_empty());
    let failed = &stranger.seen.failed;
    assert!(failed[0].contains("CONNECT_TIMEOUT"), "{failed:?}");
    assert!(node.seen.accepted.is_empty() && node.seen.failed.is_empty());
    join(&mut Node::new(), &mut node);
}
