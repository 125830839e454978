//! One budget bounds what a worker holds for all its peers, headers included.

use std::sync::mpsc::channel;
use std::time::Duration;

use memlane::{ActiveMessage, Buffer, Endpoint, Filter, Request, Worker};
use rustix::process::Resource;

use crate::faults::limits::limit;
use crate::harness::counting::heap;
use crate::harness::*;

const MIB: usize = 1 << 20;
const SMALL_BUDGET: cases::Case = HOST.with(&[
    ("MEMLANE_UNEXPECTED_BUDGET", "4MiB"),
    ("MEMLANE_LOG", "off"),
]);

on_lanes! { [shm tcp]
    both_ranks_may_send_128_mib_before_they_receive: HOST,
    peers_share_the_budget_and_get_it_back: SMALL_BUDGET,
    connecting_again_brings_no_whole_window: SMALL_BUDGET,
}

on_lanes! { [myself shm tcp minimal offload]
    headers_wait_with_their_senders_while_there_is_no_handler: SMALL_BUDGET,
    headers_arrive_in_order_without_a_window: HOST.with(&[("MEMLANE_UNEXPECTED_LIMIT", "0")]),
}

on_lanes! { [shm tcp]
    a_message_behind_a_withheld_header_completes_only_when_it_is_handled: HOST.with(&[("MEMLANE_UNEXPECTED_LIMIT", "1KiB")]),
}

fn both_ranks_may_send_128_mib_before_they_receive(rank: &mut Rank, peer: Endpoint) {
    const SIZE: usize = 2048;
    const COUNT: u64 = (128 * MIB / SIZE) as u64;
    let mut bytes = pattern(1, SIZE);
    (0..COUNT).for_each(|tag| rank.send(peer, tag, &bytes).unwrap());
    for tag in 0..COUNT {
        assert_eq!(rank.receive(Filter::ANY, &mut bytes).unwrap().tag, tag);
    }
    same(&bytes, &pattern(1, SIZE));
    assert_eq!(rank.counter("fallback.window"), 0);
    rank.barrier();
}

/// Sends 4,000 bytes at a time until one has to wait for its receive. Returns that one, and how many
/// went before it.
fn flood(worker: &mut Worker, peer: Endpoint) -> (Request, u64) {
    static BYTES: [u8; 4000] = [7; 4000];
    let before = worker.counters()["fallback.window"];
    for count in 0..100_000 {
        let buffer = Buffer::new(BYTES.as_ptr(), BYTES.len());
        let send = unsafe { worker.post_send(peer, 0, buffer, Default::default()) }.unwrap();
        worker.wait_until(None, |worker| {
            !worker.is_pending(send) || worker.counters()["fallback.window"] > before
        });
        match worker.test(send) {
            Some(result) => _ = result.unwrap(),
            None => return (send, count),
        }
    }
    panic!("nothing stops the sender");
}

fn receive_so_many(rank: &mut Rank) {
    for _ in 0..rank.hear_number() {
        rank.receive(Filter::ANY, &mut [0; 4000]).unwrap();
    }
}

fn peers_share_the_budget_and_get_it_back(rank: &mut Rank, peer: Endpoint) {
    if rank.index == 1 {
        receive_so_many(rank);
        rank.barrier();
        return receive_so_many(rank);
    }
    let mut other = rank.context().worker().unwrap();
    let far = other.connect(&rank.peer_address).unwrap();
    let (first, second) = (flood(rank, peer), flood(&mut other, far));
    assert!(
        (1000..1300).contains(&first.1) && second.1 < 260,
        "{first:?} {second:?}"
    );
    rank.tell_number(first.1 + second.1 + 2);
    while rank.is_pending(first.0) || other.is_pending(second.0) {
        _ = (
            rank.progress(),
            other.wait_for_activity(Some(Duration::from_millis(1))),
        );
    }
    rank.barrier();
    let (last, count) = flood(&mut other, far);
    assert!((1000..1300).contains(&count), "{count}");
    rank.tell_number(count + 1);
    other.wait(last).unwrap();
}

fn connecting_again_brings_no_whole_window(rank: &mut Rank, mut peer: Endpoint) {
    if rank.index == 1 {
        return drop(rank.hear());
    }
    let counts = [(); 5].map(|()| {
        let count = flood(rank, peer).1;
        let closing = rank.force_close(peer).unwrap();
        rank.succeeds(closing);
        peer = rank.reconnect();
        count
    });
    assert!(
        counts[0] >= 1000 && counts[1..].iter().all(|&count| count < 16),
        "{counts:?}"
    );
    rank.tell(b"");
}

#[test]
fn the_default_budget_follows_the_memory_limit_and_warns_once() {
    fn body(rank: &mut Rank, peer: Endpoint) {
        if rank.index == 1 {
            limit(Resource::Data, Some(128 << 20));
            rank.barrier();
            return receive_so_many(rank);
        }
        rank.barrier();
        let (first, count) = flood(rank, peer);
        assert!(
            (32 * MIB..34 * MIB).contains(&(count as usize * 4128)),
            "{count}"
        );
        let (second, more) = flood(rank, peer);
        rank.tell_number(count + more + 2);
        rank.succeeds(first);
        rank.succeeds(second);
    }
    let mut command = Lane::Shm.command(|line| rank::play(line, body));
    command.env_remove("MEMLANE_LOG");
    let (status, log) = process::try_run(command);
    assert!(status.success(), "{log}");
    assert_eq!(
        log.matches("a quarter of RLIMIT_DATA, 134217728 bytes")
            .count(),
        1,
        "{log}"
    );
}

fn header(number: u64) -> Vec<u8> {
    pattern(number, ActiveMessage::MAX_HEADER - number as usize % 3)
}

fn send_header(rank: &mut Rank, peer: Endpoint, id: u16, header: &[u8]) -> Request {
    unsafe { rank.post_active(peer, id, header, Buffer::new(std::ptr::null(), 0)) }.unwrap()
}

fn headers_wait_with_their_senders_while_there_is_no_handler(rank: &mut Rank, peer: Endpoint) {
    const COUNT: u64 = 20_000;
    let (sender, heard) = channel();
    if rank.index == 0 {
        let sends =
            Vec::from_iter((0..COUNT).map(|number| send_header(rank, peer, 1, &header(number))));
        // Neither another handler's message nor a tagged one waits behind them.
        let other = send_header(rank, peer, 2, &header(COUNT));
        rank.succeeds(other);
        rank.pass(peer, 1, 8);
        return sends.into_iter().for_each(|send| _ = rank.succeeds(send));
    }
    let (before, other) = (heap(), sender.clone());
    rank.set_active_handler(2, move |_, message| {
        other.send(message.header().to_vec()).unwrap()
    });
    rank.pass(peer, 1, 8);
    same(&heard.try_recv().unwrap(), &header(COUNT));
    let held = heap() - before;
    assert!(
        rank.lane == Lane::Myself || held < 12 * MIB as isize,
        "{held} bytes"
    );
    rank.set_active_handler(1, move |_, message| {
        sender.send(message.header().to_vec()).unwrap()
    });
    for number in 0..COUNT {
        rank.until(|_| {
            heard
                .try_recv()
                .map(|found| same(&found, &header(number)))
                .is_ok()
        });
    }
}

fn headers_arrive_in_order_without_a_window(rank: &mut Rank, peer: Endpoint) {
    const COUNT: u64 = 300;
    rank.pass(peer, 1, 8);
    // Every fifth has no header, and the two handlers take turns.
    let header = |number: u64| {
        if number.is_multiple_of(5) {
            Vec::new()
        } else {
            header(number)
        }
    };
    if rank.index == 0 {
        rank.barrier();
        let sends =
            (0..COUNT).map(|number| send_header(rank, peer, number as u16 % 2, &header(number)));
        return Vec::from_iter(sends)
            .into_iter()
            .for_each(|send| _ = rank.succeeds(send));
    }
    let (sender, heard) = channel();
    let handler = |id: u16| {
        let (sender, mut count) = (sender.clone(), 0);
        move |worker: &mut Worker, message: &mut ActiveMessage| {
            sender.send(message.header().to_vec()).unwrap();
            count += 1;
            if id == 1 && count == 100 {
                worker.clear_active_handler(id);
            }
        }
    };
    (0..2).for_each(|id| rank.set_active_handler(id, handler(id)));
    rank.barrier();
    let while_set = (0..COUNT).filter(|number| number % 2 == 0 || *number < 200);
    for number in while_set.chain((201..COUNT).step_by(2)) {
        if number == 201 {
            rank.set_active_handler(1, handler(1));
        }
        rank.until(|_| {
            heard
                .try_recv()
                .map(|found| same(&found, &header(number)))
                .is_ok()
        });
    }
}

fn a_message_behind_a_withheld_header_completes_only_when_it_is_handled(
    rank: &mut Rank,
    peer: Endpoint,
) {
    rank.settle(peer);
    if rank.index == 1 {
        rank.quiet_barrier();
        send_header(rank, peer, 0, &header(0));
        let small = send_header(rank, peer, 0, b"small");
        assert!(!rank.wait_until(Some(Duration::from_millis(50)), |worker| {
            !worker.is_pending(small)
        }));
        rank.quiet_barrier();
        rank.succeeds(small);
        unsafe { libc::_exit(0) }
    }
    let (sender, heard) = channel();
    rank.set_active_handler(0, move |_, message| {
        sender.send(message.header().to_vec()).unwrap()
    });
    rank.quiet_barrier();
    rank.quiet_barrier();
    for header in [header(0), b"small".into()] {
        rank.until(|_| heard.try_recv().map(|found| same(&found, &header)).is_ok());
    }
    assert!(rank.child.take().unwrap().reap().success());
}
