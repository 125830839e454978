//! Two ranks with one host name, each in a network namespace of this test, joined by a veth pair.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use memlane::{Endpoint, ErrorKind, Filter, SendOptions};
use rustix::thread::move_into_link_name_space;

use super::containers::unshare;
use crate::harness::*;

const TIMEOUT: Duration = Duration::from_secs(1);
const APART: cases::Case = HOST.after(separate).with(&[
    ("MEMLANE_TRANSPORTS", "shm,tcp"),
    ("MEMLANE_NET_DEVICES", "net0"),
    ("MEMLANE_PEER_TIMEOUT", "1s"),
    ("MEMLANE_TCP_LINGER", "0"),
]);

on_lanes! { [tcp_between_namespaces]
    another_network_namespace_is_reached_by_tcp: APART,
    a_silent_cut_fails_every_request_after_the_time_out: APART,
}

fn tool(program: &str, arguments: [&str; 2], script: &str) {
    let rig = std::env::var("TEST_RIG_NETWORK_TOOLS").expect("run this with `cargo xtask test`");
    let mut command = Command::new(format!("{rig}/bin/{program}"));
    let mut child = command
        .args(arguments)
        .stdin(Stdio::piped())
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

fn separate() {
    let enter = |namespace: &File| move_into_link_name_space(namespace.as_fd(), None).unwrap();
    if rank::is_second() {
        return enter(&File::open(std::env::var("NAMESPACE").unwrap()).unwrap());
    }
    let [far, near] = [(); 2].map(|()| {
        unshare(libc::CLONE_NEWNET);
        File::open("/proc/thread-self/ns/net").unwrap()
    });
    let path = format!("/proc/{}/fd/{}", std::process::id(), far.as_raw_fd());
    tool(
        "ip",
        ["-batch", "-"],
        &format!("link add net0 type veth peer name net0 netns {path}\n"),
    );
    for (namespace, host) in [(&far, 2), (&near, 1)] {
        enter(namespace);
        tool(
            "ip",
            ["-batch", "-"],
            &format!("addr add 10.1.0.{host}/24 dev net0\nlink set net0 up\n"),
        );
    }
    // A link counts as running only a moment after both its ends are up.
    for namespace in [&far, &near] {
        enter(namespace);
        while cases::context().worker().is_err() {
            std::thread::sleep(Duration::from_millis(20));
        }
    }
    unsafe { std::env::set_var("TEST_RANK1_NAMESPACE", path) };
    std::mem::forget(far);
}

fn another_network_namespace_is_reached_by_tcp(rank: &mut Rank, peer: Endpoint) {
    rank.exercise(peer);
    let notes = rank.routes(peer).unwrap().notes;
    assert!(
        notes.iter().any(|note| note.contains("network namespace")),
        "{notes:?}"
    );
}

fn a_silent_cut_fails_every_request_after_the_time_out(rank: &mut Rank, peer: Endpoint) {
    rank.pass(peer, 1, 100_000);
    rank.settle(peer);
    // Each side drops what comes in, so neither gets an error from its own kernel.
    let cut = Instant::now();
    let rules = "table inet cut { chain input { type filter hook input priority 0; drop; }; }\n";
    tool("nft", ["-f", "-"], rules);
    rank.quiet_barrier();
    let mut requests = vec![rank.receiving(Filter::ANY.source(peer), 8).0];
    // Rank 1 stays idle.
    if rank.index == 0 {
        requests.push(rank.sending(peer, 2, 1 << 20));
        requests.push(rank.sending_with(peer, 3, 8, SendOptions::new().synchronous()));
    }
    for request in requests {
        let error = fails(rank.result(request), ErrorKind::PeerFailed);
        assert!(error.message().contains("MEMLANE_PEER_TIMEOUT"), "{error}");
    }
    assert!(
        (TIMEOUT / 2..20 * TIMEOUT).contains(&cut.elapsed()),
        "{:?}",
        cut.elapsed()
    );
}
