//! Strangers, impostors, and peers that die or run out of descriptors.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::time::Duration;

use memlane_plugin_api::Status;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::harness::{Node, Remote, join, run, until};

#[test]
fn strangers_are_dropped_and_hold_neither_descriptors_nor_real_peers() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let mut talker = TcpStream::connect(b.listener()).unwrap();
    talker.write_all(&[0xff; 100]).unwrap();
    until(|| b.progress() >= 0 && b.count("strangers") == 1);
    assert!(matches!(talker.read(&mut [0; 1]), Ok(0) | Err(_)));

    let _silent: Vec<_> = (0..100)
        .map(|_| TcpStream::connect(b.listener()).unwrap())
        .collect();
    let (connection, _) = join(&mut a, &mut b);
    assert!(b.count("strangers") > 100 - 32, "{}", b.count("strangers"));
    a.send(connection, b"real", 0);
    run(&mut a, &mut b, |_, b| b.seen.messages == [b"real"]);
    assert!(b.seen.accepted.is_empty() && b.seen.failed.is_empty());
}

#[test]
fn a_worker_of_another_job_on_the_same_port_is_not_connected() {
    let mut a = Node::new();
    let ended = Node::new();
    let (address, port) = (ended.address(), ended.listener().port().to_string());
    drop(ended);
    let mut other = Node::open(None, &[("port_range", &port)]).unwrap();
    let connection = a.connect(&address);
    run(&mut a, &mut other, |a, _| !a.seen.failed.is_empty());
    assert!(other.seen.accepted.is_empty());
    assert_eq!(other.count("strangers"), 1);
    assert_eq!(a.send(connection, b"x", 0), Status::PEER_FAILED);

    let error = Node::open(None, &[("port_range", &port)]).err().unwrap();
    assert!(error.contains("MEMLANE_TCP_PORT_RANGE"), "{error}");
}

#[test]
fn a_listener_without_the_secret_is_not_trusted() {
    let (mut a, ended) = (Node::new(), Node::new());
    let (address, place) = (ended.address(), ended.listener());
    drop(ended);
    let impostor = TcpListener::bind(place).unwrap();
    a.connect(&address);
    let (mut socket, _) = impostor.accept().unwrap();
    socket
        .write_all(&[&b"welcome\0"[..], &[0; 32]].concat())
        .unwrap();
    a.sleep_until(|seen| !seen.failed.is_empty());
    assert!(a.seen.failed[0].contains("secret"), "{:?}", a.seen.failed);
}

#[test]
#[ignore = "run by its parent"]
fn remote() {
    let Ok(role) = std::env::var("ROLE") else {
        return;
    };
    if let Some(ending) = role.strip_prefix("sender ") {
        crate::endings::send_and_end(ending);
    }
    let mut node = Node::new();
    let address = node.address();
    let fork = || unsafe {
        // Unlike `fork`, the bare system call runs no handlers, so the child keeps the sockets.
        let child = if role == "another node" {
            libc::fork().into()
        } else {
            libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0)
        };
        if child == 0 {
            libc::read(0, [0u8].as_mut_ptr().cast(), 1);
            libc::_exit(0);
        }
    };
    let mut files = Vec::new();
    match role.as_str() {
        "deaf" => fork(),
        "full" => {
            setrlimit(
                Resource::Nofile,
                Rlimit {
                    current: Some(32),
                    maximum: Some(32),
                },
            )
            .unwrap();
            files.extend(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
        }
        _ => {}
    }
    eprintln!("{address:?}");
    if role != "deaf" {
        node.sleep_until(|seen| !seen.accepted.is_empty());
        fork();
        node.send(node.seen.accepted[0], b"first", 0);
        node.progress();
        node.send(node.seen.accepted[0], b"last", 0);
    }
    std::thread::sleep(Duration::from_secs(60));
}

#[test]
fn a_killed_peer_is_noticed_although_its_child_keeps_the_socket() {
    let (mut node, mut remote) = (Node::new(), Remote::start("talk"));
    let connection = node.connect(&remote.1);
    node.sleep_until(|seen| seen.messages.len() == 2);
    let mut target = [0; 8];
    let (_, key) = node.register(&target);
    node.get(connection, &mut target, std::ptr::null(), &key, 1);
    remote.0.kill().unwrap();
    node.sleep_until(|seen| !seen.failed.is_empty());
    assert_eq!(node.seen.failed, ["the peer's process has ended"]);
    assert_eq!(node.seen.completed, [(1, Status::PEER_FAILED)]);
}

#[test]
fn a_forked_child_does_not_keep_its_parents_sockets() {
    let (mut node, mut remote) = (Node::new(), Remote::start("another node"));
    node.connect(&remote.1);
    node.sleep_until(|seen| seen.messages.len() == 2);
    remote.0.kill().unwrap();
    // A dying process has closed its sockets by the time that it can be reaped.
    until(|| remote.0.try_wait().unwrap().is_some());
    node.sleep_until(|seen| !seen.failed.is_empty());
    assert_eq!(
        node.seen.failed,
        ["the peer closed the connection or ended"]
    );
}

#[test]
fn a_peer_killed_while_connecting_is_noticed_although_its_child_keeps_the_listener() {
    let (mut node, mut remote) = (Node::new(), Remote::start("deaf"));
    node.connect(&remote.1);
    node.progress();
    remote.0.kill().unwrap();
    node.sleep_until(|seen| !seen.failed.is_empty());
    assert_eq!(node.seen.failed, ["the peer's process has ended"]);
}

#[test]
fn a_peer_without_descriptors_says_so_before_any_send_is_taken() {
    let (mut node, remote) = (Node::new(), Remote::start("full"));
    let connection = node.connect(&remote.1);
    until(|| {
        assert_eq!(node.send(connection, b"early", 1), Status::BUSY);
        node.progress();
        !node.seen.failed.is_empty()
    });
    assert!(
        node.seen.failed[0].contains("RLIMIT_NOFILE"),
        "{:?}",
        node.seen.failed
    );
}

#[test]
fn no_descriptor_survives_exec() {
    let (mut a, mut b) = (Node::new(), Node::new());
    join(&mut a, &mut b);
    let output = Command::new("ls")
        .args(["-l", "/proc/self/fd/"])
        .stdin(Stdio::null())
        .output()
        .unwrap();
    let listing = String::from_utf8(output.stdout).unwrap();
    assert!(listing.contains("pipe:"), "{listing}");
    assert!(
        !listing.contains("socket:") && !listing.contains("anon_inode:"),
        "{listing}"
    );
}
