//! Memory that runs out under `RLIMIT_AS` or `RLIMIT_DATA`, in a program with an allocator of its own.

use std::time::Duration;

use memlane::{Buffer, Endpoint, ErrorKind, Filter, Request, Result, SendOptions};
use rustix::process::Resource;

use super::limits::limit;
use crate::harness::*;

use self::{
    flood as senders_wait_for_a_receiver_without_memory, flood as senders_of_envelopes_wait_too,
    flood as frames_stay_in_the_lane_if_credit_does_not_stop_them,
};

const QUIET: (&str, &str) = ("MEMLANE_LOG", "off");
const PATIENT: (&str, &str) = ("TEST_TIME_LIMIT", "400");
const FLOOD: cases::Case = HOST.with(&[QUIET, PATIENT]);

on_lanes! { [shm tcp]
    every_kind_of_call_is_refused_and_what_was_admitted_completes: HOST,
    senders_wait_for_a_receiver_without_memory: FLOOD,
    a_message_that_has_come_is_received_when_other_receives_are_refused: HOST,
    envelopes_go_on_when_little_of_a_large_limit_is_free: FLOOD,
    senders_of_envelopes_wait_too: FLOOD.with(&[("MEMLANE_UNEXPECTED_BUDGET", "0"), QUIET, PATIENT]),
    frames_stay_in_the_lane_if_credit_does_not_stop_them:
        FLOOD.with(&[("MEMLANE_UNEXPECTED_LIMIT", "1GiB"), QUIET, PATIENT]),
}

/// Leaves the process so many MiB, and returns the limit's name.
fn leave(resource: Resource, mebibytes: u64) -> &'static str {
    let (field, name) = match resource {
        Resource::As => ("VmSize:", "RLIMIT_AS"),
        _ => ("VmData:", "RLIMIT_DATA"),
    };
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field));
    let used: u64 = line.unwrap().trim_end_matches("kB").trim().parse().unwrap();
    limit(resource, Some((used << 10) + (mebibytes << 20)));
    name
}

/// Repeats `call` under a limit until it is refused, and returns what it yielded until then.
#[track_caller]
fn until_refused<T>(resource: Resource, mut call: impl FnMut(u64) -> Result<T>) -> Vec<T> {
    let mut made = Vec::with_capacity(4 << 20);
    let name = leave(resource, 32);
    let error = loop {
        match call(made.len() as u64) {
            Ok(one) => made.push(one),
            Err(error) => break error,
        }
    };
    limit(resource, None);
    assert_eq!(error.kind(), ErrorKind::NoMemory, "{error}");
    assert!(
        error.message().contains(name) && made.len() > 1000,
        "{} times, then {error}",
        made.len()
    );
    made
}

fn every_kind_of_call_is_refused_and_what_was_admitted_completes(rank: &mut Rank, peer: Endpoint) {
    static WORD: u64 = 7;
    let (word, nothing) = (
        || Buffer::new((&raw const WORD).cast(), 8),
        || Buffer::new([].as_ptr(), 0),
    );
    rank.settle(peer);
    let (_, exposed) = rank.expose(8);
    let key = rank.key(peer);
    if rank.index == 1 {
        // It makes no progress meanwhile, so the other's operations pile up.
        let sends = u64::from_ne_bytes(rank.line.hear().try_into().unwrap());
        for tag in 0..sends {
            assert_eq!(rank.receive(Filter::ANY, &mut [0; 8]).unwrap().tag, tag);
        }
        rank.barrier();
        rank.quiet_barrier();
        rank.barrier();
        return same(&exposed.read(), &WORD.to_ne_bytes());
    }
    let finish = |rank: &mut Rank, requests: Vec<Request>| {
        requests
            .into_iter()
            .for_each(|request| _ = rank.succeeds(request));
    };
    let receives = until_refused(Resource::As, |tag| unsafe {
        rank.post_receive(Filter::tag(tag), nothing())
    });
    for request in receives.into_iter().rev() {
        assert!(rank.cancel(request).unwrap());
        fails(rank.result(request), ErrorKind::Cancelled);
    }
    let sends = until_refused(Resource::Data, |tag| unsafe {
        rank.post_send(peer, tag, word(), SendOptions::new())
    });
    rank.tell_number(sends.len() as u64);
    finish(rank, sends);
    rank.barrier();
    let puts = until_refused(Resource::As, |_| unsafe {
        rank.post_put(&key, key.address(), word())
    });
    rank.quiet_barrier();
    finish(rank, puts);
    rank.flushed(peer).unwrap();
    rank.barrier();

    let queued = until_refused(Resource::Data, |number| {
        rank.queue_completion(Request::done(), number)
    });
    let contexts = std::iter::from_fn(|| Some(rank.next_completion()?.0));
    assert!(contexts.eq(0..queued.len() as u64));
    // The result of a request that was admitted is never refused.
    let unread = until_refused(Resource::Data, |number| {
        let request = unsafe { rank.post_receive(Filter::ANY, nothing()) }?;
        rank.queue_completion(request, number).unwrap();
        rank.cancel(request)
    });
    assert_eq!(
        std::iter::from_fn(|| rank.next_completion()).count(),
        unread.len()
    );
    let callbacks = until_refused(Resource::As, |_| {
        rank.on_complete(Request::done(), |_, _| {})
    });
    assert!(rank.progress() >= callbacks.len());
    until_refused(Resource::Data, |_| unsafe {
        rank.register(exposed.start, 8)
    });
}

/// Rank 0 posts more sends than rank 1 has memory for. Rank 1 waits until no more come, and
/// then receives them all.
fn flood(rank: &mut Rank, peer: Endpoint) {
    const MESSAGES: u64 = 300_000;
    const BATCH: usize = 100;
    rank.settle(peer);
    if rank.index == 0 {
        let words = Vec::from_iter(0..MESSAGES);
        rank.barrier();
        let sends = Vec::from_iter(words.iter().map(|word| {
            let buffer = Buffer::new(std::ptr::from_ref(word).cast(), 8);
            unsafe { rank.post_send(peer, *word, buffer, SendOptions::new()) }.unwrap()
        }));
        return sends.into_iter().for_each(|send| _ = rank.succeeds(send));
    }
    leave(Resource::Data, 24);
    rank.barrier();
    let mut arrived = 0;
    while arrived < 10_000 || rank.counter("received.unexpected.messages") > arrived {
        arrived = rank.counter("received.unexpected.messages");
        rank.wait_until(Some(Duration::from_millis(500)), |_| false);
    }
    assert!(arrived < MESSAGES);
    for batch in (0..MESSAGES).step_by(BATCH) {
        let receives = [(); BATCH].map(|()| rank.start_receive(Filter::ANY, vec![0; 8]));
        for (number, receive) in (batch..).zip(receives) {
            let (result, word) = rank.finish(receive);
            assert_eq!(
                (result.unwrap().tag, word),
                (number, number.to_ne_bytes().into())
            );
        }
    }
}

fn a_message_that_has_come_is_received_when_other_receives_are_refused(
    rank: &mut Rank,
    peer: Endpoint,
) {
    if rank.index == 1 {
        return rank.send(peer, 1, b"frees").unwrap();
    }
    rank.until(|worker| worker.probe(Filter::tag(1)).unwrap().is_some());
    let mut room = [0; 5];
    leave(Resource::Data, 32);
    while unsafe { rank.post_receive(Filter::tag(2), Buffer::new([].as_ptr(), 0)) }.is_ok() {}
    let result = rank.receive(Filter::tag(1), &mut room);
    limit(Resource::Data, None);
    assert_eq!((result.unwrap().length, &room), (5, b"frees"));
}

fn envelopes_go_on_when_little_of_a_large_limit_is_free(rank: &mut Rank, peer: Endpoint) {
    const MESSAGES: u64 = 40_000;
    let mut bytes = vec![0; 4000];
    rank.settle(peer);
    if rank.index == 0 {
        rank.barrier();
        let sends = Vec::from_iter((0..MESSAGES).map(|tag| {
            let buffer = Buffer::new(bytes.as_ptr(), bytes.len());
            unsafe { rank.post_send(peer, tag, buffer, SendOptions::new()) }.unwrap()
        }));
        return sends.into_iter().for_each(|send| _ = rank.succeeds(send));
    }
    let _untouched = std::hint::black_box(Vec::<u8>::with_capacity(2 << 30));
    leave(Resource::Data, 120);
    rank.barrier();
    for tag in (0..MESSAGES).rev() {
        rank.receive(Filter::tag(tag), &mut bytes).unwrap();
    }
}
