//! Ten times the work costs about ten times as much, whichever end of a queue it starts from.

use std::time::Duration;

use memlane::{Address, Buffer, Endpoint, Filter, RemoteKey, Request, SendOptions, Worker};

use super::bounds::resealed;
use crate::harness::counting::cpu_time;
use crate::harness::*;

on_lanes! { [tcp]
    cancelling_queued_sends: HOST,
    closing_endpoints_while_many_operations_are_pending: HOST,
}

/// `work` gets the length and whether to start from the newest, and returns the CPU time that counts.
fn is_linear(length: usize, mut work: impl FnMut(usize, bool) -> Duration) {
    for newest_first in [false, true] {
        let [short, long] = [length, 10 * length]
            .map(|length| (0..3).map(|_| work(length, newest_first)).min().unwrap());
        assert!(long < 35 * short, "{short:?} and {long:?}, {newest_first}");
    }
}

fn timed<T>(mut items: Vec<T>, newest_first: bool, work: impl FnMut(T)) -> Duration {
    if newest_first {
        items.reverse();
    }
    let start = cpu_time();
    items.into_iter().for_each(work);
    cpu_time() - start
}

fn nothing() -> Buffer {
    Buffer::new(std::ptr::null(), 0)
}

fn send(worker: &mut Worker, to: Endpoint) -> Request {
    unsafe { worker.post_send(to, 0, nothing(), SendOptions::new()) }.unwrap()
}

fn cancelling_queued_sends(rank: &mut Rank, peer: Endpoint) {
    // It makes no progress, so no connection to it comes up.
    let idle = rank.context().worker().unwrap();
    if rank.index == 0 {
        is_linear(5000, |length, newest_first| {
            let mut worker = rank.context().worker().unwrap();
            let to = worker.connect(idle.address()).unwrap();
            let sends = Vec::from_iter((0..length).map(|_| send(&mut worker, to)));
            timed(sends, newest_first, |send| {
                assert!(worker.cancel(send).unwrap())
            })
        });
    }
    rank.pass(peer, 1, 8);
}

fn closing_endpoints_while_many_operations_are_pending(rank: &mut Rank, peer: Endpoint) {
    let idle = rank.context().worker().unwrap();
    if rank.index == 0 {
        is_linear(40, |length, newest_first| {
            let mut worker = rank.context().worker().unwrap();
            let endpoints = Vec::from_iter((0..length as u32).map(|number| {
                let rename = |body: &mut Vec<u8>| body[..4].copy_from_slice(&number.to_le_bytes());
                let address = Address::from_bytes(&resealed(idle.address(), rename));
                let to = worker.connect(&address.unwrap()).unwrap();
                let key = RemoteKey::from_handle(to, 1);
                let mut requests = vec![send(&mut worker, to)];
                requests.extend(unsafe { worker.post_get(&key, 8, Buffer::new(1 as _, 8)) });
                for tag in 0..200 {
                    unsafe { worker.post_receive(Filter::tag(tag), nothing()) }.unwrap();
                    send(&mut worker, to);
                }
                let named = unsafe { worker.post_receive(Filter::ANY.source(to), nothing()) };
                requests.push(named.unwrap());
                (to, requests)
            }));
            timed(endpoints, newest_first, |(to, requests)| {
                worker.force_close(to).unwrap();
                assert!(requests.iter().all(|&request| !worker.is_pending(request)));
            })
        });
    }
    rank.pass(peer, 1, 8);
}
