//! Time means nothing on soft-RoCE, so these tests count.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use memlane_plugin_api::Status;

use crate::harness::{Node, join, run};
use crate::{connected, far_node};

struct Counting;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn quiet() -> Node {
    Node::open(None, &[("peer_timeout", "600000000000")]).unwrap()
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_burst_is_one_work_request_a_message_few_posts_and_one_completion_a_post() {
    let (mut a, mut b) = (quiet(), far_node());
    let (out, _) = join(&mut a, &mut b);
    // The first keepalive is out of the way after this.
    run(&mut a, &mut b, |a, _| a.count("signalled") > 0);
    let names = ["work_requests", "signalled", "posts", "registrations"];
    let (before, allocations) = (names.map(|name| a.count(name)), ALLOCATIONS.get());
    for token in 1..=96 {
        assert_eq!(a.send(out, &[7; 8], token), Status::PENDING);
    }
    assert_eq!(ALLOCATIONS.get(), allocations);
    a.progress();
    let grown: Vec<_> = names
        .iter()
        .zip(before)
        .map(|(name, before)| a.count(name) - before)
        .collect();
    assert_eq!(grown, [96, 10, 10, 0]);
    a.sleep_until(|seen| seen.completed.len() == 96);
    b.sleep_until(|seen| seen.messages.len() == 96);
}

fn not_ready_errors() -> String {
    // The kernel caches these counters for 10 ms.
    std::thread::sleep(std::time::Duration::from_millis(20));
    std::fs::read_to_string("/sys/class/infiniband/rxe1/ports/1/hw_counters/send_rnr_err").unwrap()
}

fn pinned_memory() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status
        .lines()
        .find(|line| line.starts_with("VmPin"))
        .unwrap()
        .into()
}

#[test]
#[ignore = "rig: rdma-vm"]
fn credits_hold_many_senders_back_and_receive_memory_stays_the_same() {
    let (mut a, mut b, first, _) = connected();
    let (errors, pinned) = (not_ready_errors(), pinned_memory());
    let mut connections = vec![first];
    connections.extend((0..15).map(|_| join(&mut a, &mut b).0));
    assert_eq!(pinned_memory(), pinned);
    let mut sent = 0;
    // How many credits are back in time for a round depends on the machine's load.
    for round in 0..20 {
        if round >= 3 && sent > 256 {
            break;
        }
        // The receiver is away while the senders use up all that they may.
        for &connection in &connections {
            sent += (0..)
                .take_while(|_| a.send(connection, b"flood", 0) != Status::BUSY)
                .count();
        }
        a.progress();
        std::thread::sleep(std::time::Duration::from_millis(200));
        run(&mut a, &mut b, |_, b| b.seen.messages.len() == sent);
    }
    assert!(sent > 256, "{sent}");
    assert_eq!(not_ready_errors(), errors);
}
