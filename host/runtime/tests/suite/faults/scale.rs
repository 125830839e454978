//! Very large messages, very many of them, and cores that are too few.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use memlane::{Buffer, Endpoint, Filter, SendOptions};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::harness::counting::{cpu_time, heap};
use crate::harness::process::readable;
use crate::harness::*;

const MILLION: u64 = 1_000_000;
/// They take seconds on idle cores. On busy ones, each yield would cost a whole time slice.
const SLOW: cases::Case = HOST.with(&[("TEST_TIME_LIMIT", "600"), ("MEMLANE_YIELD_TIME", "0")]);
const WITH_A_LIMIT: cases::Case = HOST.with(&[
    ("TEST_TIME_LIMIT", "600"),
    ("MEMLANE_YIELD_TIME", "0"),
    ("MEMLANE_UNEXPECTED_LIMIT", "1MiB"),
]);

on_lanes! { [shm]
    a_blocking_sender_of_a_million_messages_waits_for_its_receiver: WITH_A_LIMIT,
    a_million_pending_sends_are_received_last_first: WITH_A_LIMIT,
    two_ranks_on_one_core_hand_it_over_quickly: HOST.after(take_one_core),
}

on_lanes! { [shm tcp]
    no_wake_up_is_lost: SLOW,
}

/// One test for all lanes, so that only one receiver holds its gigabytes at a time.
#[test]
fn messages_beyond_two_and_four_gibibytes_arrive() {
    for lane in [Lane::Shm, Lane::ShmDenied, Lane::Tcp] {
        SLOW.run(lane, |line| rank::play(line, gibibytes));
    }
}

fn gibibytes(rank: &mut Rank, peer: Endpoint) {
    /// An odd number of large pages, so that no power of two is a whole number of periods.
    const PERIOD: usize = 129 << 16;
    const ROOM: usize = ((5 << 30) / PERIOD + 2) * PERIOD;
    let (period, access) = (pattern(1, PERIOD), ProtFlags::READ | ProtFlags::WRITE);
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    let start = unsafe { mmap_anonymous(std::ptr::null_mut(), ROOM, access, flags) }.unwrap();
    if rank.index == 0 {
        // The sender maps one period over and over.
        let file = rustix::fs::memfd_create("period", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        assert_eq!(rustix::io::write(&file, &period), Ok(PERIOD));
        for at in (0..ROOM).step_by(PERIOD) {
            let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::POPULATE;
            unsafe { mmap(start.byte_add(at), PERIOD, ProtFlags::READ, flags, &file, 0) }.unwrap();
        }
    } else {
        let _ = unsafe { madvise(start, ROOM, Advice::LinuxHugepage) };
    }
    let memory = start.cast::<u8>();
    for (shift, size) in [(0, 0), (1, (2 << 30) + 1), (2, 5 << 30)] {
        if rank.index == 0 {
            let data = unsafe { std::slice::from_raw_parts(memory.add(shift), size) };
            rank.send(peer, 1, data).unwrap();
            continue;
        }
        let room = unsafe { std::slice::from_raw_parts_mut(memory, size + 8) };
        assert_eq!(rank.receive(Filter::ANY, room).unwrap().length, size);
        let expected = [&period[shift..], &period[..shift]].concat();
        room[..size]
            .chunks(PERIOD)
            .for_each(|chunk| same(chunk, &expected[..chunk.len()]));
        same(&room[size..], &[0; 8]);
    }
}

fn numbered(number: u64) -> [u8; 64] {
    unsafe { std::mem::transmute([!number; 8]) }
}

fn a_blocking_sender_of_a_million_messages_waits_for_its_receiver(rank: &mut Rank, peer: Endpoint) {
    if rank.index == 0 {
        return (0..MILLION).for_each(|number| rank.send(peer, number, &numbered(number)).unwrap());
    }
    // The sender stops at its first message that has to wait for its match.
    let (before, mut arrived) = (heap(), 0);
    loop {
        rank.until(|worker| worker.probe(Filter::tag(arrived)).unwrap().is_some());
        arrived += 1;
        let next =
            |worker: &mut memlane::Worker| worker.probe(Filter::tag(arrived)).unwrap().is_some();
        if !rank.wait_until(Some(Duration::from_millis(300)), next) {
            break;
        }
    }
    assert!(arrived * 64 <= 1 << 20, "{arrived} messages are held");
    assert!(
        heap() - before < 8 << 20,
        "they take {} bytes",
        heap() - before
    );
    for number in 0..MILLION {
        let mut room = [0; 64];
        assert_eq!(rank.receive(Filter::ANY, &mut room).unwrap().tag, number);
        assert!(room == numbered(number));
    }
}

fn a_million_pending_sends_are_received_last_first(rank: &mut Rank, peer: Endpoint) {
    let mut messages: Vec<_> = (0..MILLION)
        .map(|number| numbered(number << rank.index))
        .collect();
    let start = messages.as_mut_ptr();
    let buffer = |number: u64| Buffer::new(start.wrapping_add(number as usize).cast(), 64);
    let requests: Vec<_> = if rank.index == 0 {
        let post =
            |number| unsafe { rank.post_send(peer, number, buffer(number), SendOptions::new()) };
        (0..MILLION).map(post).collect()
    } else {
        rank.until(|worker| worker.probe(Filter::tag(MILLION - 1)).unwrap().is_some());
        let post = |number| unsafe { rank.post_receive(Filter::tag(number), buffer(number)) };
        (0..MILLION).rev().map(post).collect()
    };
    for request in requests {
        rank.wait(request.unwrap()).unwrap();
    }
    assert!(
        (0..)
            .zip(messages)
            .all(|(number, message)| message == numbered(number))
    );
    assert!(rank.index == 1 || rank.counter("sent.eager.bytes") <= 1 << 20);
}

fn take_one_core() {
    let (allowed, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    one.set(
        (0..CpuSet::MAX_CPU)
            .find(|&cpu| allowed.is_set(cpu))
            .unwrap(),
    );
    sched_setaffinity(None, &one).unwrap();
}

/// On an otherwise idle core, the time of a round trip is the CPU time of both ranks, so each
/// rank's share is the time of one message.
fn two_ranks_on_one_core_hand_it_over_quickly(rank: &mut Rank, peer: Endpoint) {
    const TRIPS: u32 = 20;
    let mut best = Duration::MAX;
    for _ in 0..25 {
        let before = cpu_time();
        for step in 0..2 * TRIPS {
            let mut word = [0; 4];
            if step as usize % 2 == rank.index {
                rank.send(peer, 0, &step.to_ne_bytes()).unwrap();
            } else {
                rank.receive(Filter::ANY, &mut word).unwrap();
                assert_eq!(word, step.to_ne_bytes());
            }
        }
        best = best.min((cpu_time() - before) / TRIPS);
    }
    assert!(best < Duration::from_micros(20), "a message takes {best:?}");
}

/// Each message races its receiver's arming. A wake-up that is lost hangs the test.
fn no_wake_up_is_lost(rank: &mut Rank, peer: Endpoint) {
    let tries = if rank.lane.is_shm() { MILLION } else { 40_000 };
    let (mut state, spun, mut sleeps) = (rank.index as u64 + 1, AtomicU64::new(0), 0);
    let mut dawdle = || {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (0..state >> 56).for_each(|_| _ = spun.fetch_add(1, Relaxed));
    };
    for step in 0..tries {
        dawdle();
        if step as usize % 2 == rank.index {
            rank.send(peer, step, b"!").unwrap();
            continue;
        }
        let mut room = 0;
        let request =
            unsafe { rank.post_receive(Filter::tag(step), Buffer::new(&raw mut room, 1)) }.unwrap();
        while rank.is_pending(request) {
            if rank.arm() {
                sleeps += 1;
                readable([rank.wakeup_fd()], None);
            }
            rank.progress();
        }
        rank.wait(request).unwrap();
        assert_eq!(room, b'!');
    }
    assert!(sleeps > 0);
}
