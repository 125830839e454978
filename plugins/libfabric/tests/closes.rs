//! The plugin on `verbs;ofi_rxm`, through its C table, when that provider closes a connection whose
//! frames it has not read yet.

// Every unsafe block in here is a call of the table with the arguments that it asks for.
#![allow(clippy::undocumented_unsafe_blocks)]

#[path = "../../tcp/tests/table/harness.rs"]
#[allow(dead_code, reason = "some of it serves only other plugins")]
mod harness;
#[path = "../double/rig.rs"]
#[allow(dead_code, reason = "some of it serves only other providers")]
mod rig;

use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use memlane_libfabric::LINKED as PLUGIN;
use memlane_plugin_api::abi::Status;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use harness::{Node, join, pattern, run, until};

const DEFAULTS: &[(&str, &str)] = &[
    ("provider", "verbs;ofi_rxm"),
    ("net_devices", "rxe0"),
    ("peer_timeout", "60000000000"),
    ("silence_timeout", "60000000000"),
];

/// Runs the calling test again in a process that can load libfabric, and there runs `body`.
fn on_soft_roce(variables: &[(&str, &str)], body: fn()) {
    if env::var_os("TEST_IS_INSIDE").is_some() {
        return body();
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--ignored", "--exact", thread::current().name().unwrap()])
        .envs(rig::soft_roce())
        .envs([("TEST_IS_INSIDE", "1"), ("MALLOC_PERTURB_", "165")])
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains(" 1 passed"), "{}: {text}", output.status);
}

/// A receiver, whose peer sends `count` messages and ends without its making any progress.
/// `before` runs first, and `after` last.
fn outlives_a_sender(count: usize, before: impl Fn(&Node), after: impl Fn(&Node)) {
    let (mut sender, mut receiver) = (Node::new(), Node::new());
    let (connection, _) = join(&mut sender, &mut receiver);
    let messages = Vec::from_iter((0..=count).map(|seed| pattern(seed, 100)));
    run(&mut sender, &mut receiver, |sender, _| {
        sender.send(connection, &messages[0], 1) == Status::PENDING
    });
    run(&mut sender, &mut receiver, |_, to| {
        to.seen.messages.len() == 1
    });
    before(&receiver);
    for message in &messages[1..] {
        assert_eq!(sender.send(connection, message, 1), Status::PENDING);
    }
    until(|| {
        sender.progress();
        sender.seen.completed == vec![(1, Status::OK); messages.len()]
    });
    drop(sender);
    // The kernel tells the receiver's provider of the end.
    thread::sleep(Duration::from_millis(500));
    after(&receiver);
    until(|| {
        receiver.progress();
        !receiver.seen.failed.is_empty()
    });
    assert_eq!(receiver.seen.messages, messages);
}

/// While it connects, the provider looks for ended connections after every 32 completions.
#[test]
#[ignore = "rig: rdma-vm, mpich"]
fn the_messages_of_an_ended_peer_arrive_while_another_is_being_called() {
    on_soft_roce(&[], || {
        let other = Node::new();
        outlives_a_sender(48, |to| _ = to.connect(&other.address()), |_| {});
    });
}

/// As on iWARP. To start a connection, the provider looks for ended ones, and reads no completion.
#[test]
#[ignore = "rig: rdma-vm, mpich"]
fn without_a_shared_receive_queue_a_call_spares_the_messages_of_an_ended_peer() {
    on_soft_roce(&[("FI_OFI_RXM_USE_SRX", "0")], || {
        let other = Node::new();
        outlives_a_sender(48, |_| {}, |to| _ = to.connect(&other.address()));
    });
}

/// The provider has freed a part of such an endpoint, and would do so again if it were closed.
#[test]
#[ignore = "rig: rdma-vm, mpich"]
fn too_little_lockable_memory_for_the_shared_receive_queue_is_an_error() {
    on_soft_roce(&[], || {
        let (current, maximum) = (Some(8 << 20), Some(8 << 20));
        setrlimit(Resource::Memlock, Rlimit { current, maximum }).unwrap();
        let mut rights = capabilities(None).unwrap();
        rights.effective -= CapabilitySet::IPC_LOCK;
        set_capabilities(None, rights).unwrap();
        let error = Node::open(None, &[]).err().unwrap();
        assert!(
            error.contains("fi_enable") && error.contains("ulimit -l"),
            "{error}"
        );
    });
}
