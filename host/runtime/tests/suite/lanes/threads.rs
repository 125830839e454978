//! The thread-safe worker and its progress thread.

use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use memlane::{Endpoint, ErrorKind, Filter, SendOptions, SharedWorker};

use crate::harness::counting::cpu_time;
use crate::harness::*;

between_processes! {
    threads_exchange_messages_on_one_worker: HOST,
    threads_work_beside_the_progress_thread: HOST.with(&[("MEMLANE_YIELD_TIME", "0")]),
    the_progress_thread_serves_peers_and_runs_callbacks: HOST,
    waiting_threads_and_the_progress_thread_all_sleep: HOST,
}

on_lanes! { [shm]
    the_progress_thread_may_drop_the_last_reference: HOST,
}

fn the_progress_thread_may_drop_the_last_reference(rank: &mut Rank, peer: Endpoint) {
    if rank.index == 1 {
        rank.quiet_barrier();
        rank.send(peer, 1, b"last").unwrap();
        return rank.until(|worker| worker.endpoint_status(peer).is_err());
    }
    let context = rank.context().clone();
    let shared = std::sync::Arc::new(SharedWorker::new(rank.worker.take().unwrap()).unwrap());
    rank.worker = Some(context.worker().unwrap());
    shared.start_progress_thread().unwrap();
    let receive = shared.lock().start_receive(Filter::tag(1), vec![0; 4]);
    let last = shared.clone();
    shared
        .lock()
        .on_complete(receive.request(), move |_, _| drop(last))
        .unwrap();
    drop(shared);
    rank.quiet_barrier();
}

/// Runs `part` on a thread-safe worker. Since that cannot be unwrapped, the rank is left with a
/// new worker, and both ranks have finished by then.
fn sharing(rank: &mut Rank, has_thread: bool, part: impl FnOnce(&SharedWorker, &Rank)) {
    let context = rank.context().clone();
    let shared = SharedWorker::new(rank.worker.take().unwrap()).unwrap();
    if has_thread {
        shared.start_progress_thread().unwrap();
    }
    part(&shared, rank);
    rank.quiet_barrier();
    drop(shared);
    rank.worker = Some(context.worker().unwrap());
}

fn ping_pong(shared: &SharedWorker, index: usize, peer: Endpoint) {
    let play = |thread: u64| {
        for round in 0..60 {
            let (size, seed) = (
                [8, 3000, 100_000][round / 2 % 3],
                thread * 100 + round as u64,
            );
            let transfer = match round % 2 == index {
                true => {
                    shared
                        .lock()
                        .start_send(peer, thread, pattern(seed, size), SendOptions::new())
                }
                false => shared
                    .lock()
                    .start_receive(Filter::tag(thread), vec![0; size]),
            };
            shared.wait_until(None, |worker| !worker.is_pending(transfer.request()));
            let (result, buffer) = shared.lock().finish(transfer);
            result.unwrap();
            same(&buffer, &pattern(seed, size));
        }
    };
    thread::scope(|scope| (0..4).for_each(|thread| _ = scope.spawn(move || play(thread))));
}

fn threads_exchange_messages_on_one_worker(rank: &mut Rank, peer: Endpoint) {
    sharing(rank, false, |shared, rank| {
        ping_pong(shared, rank.index, peer)
    });
}

fn threads_work_beside_the_progress_thread(rank: &mut Rank, peer: Endpoint) {
    sharing(rank, true, |shared, rank| {
        ping_pong(shared, rank.index, peer)
    });
}

fn the_progress_thread_serves_peers_and_runs_callbacks(rank: &mut Rank, peer: Endpoint) {
    const SIZE: usize = 1 << 20;
    if rank.index == 0 {
        let key = rank.key(peer);
        rank.put(&key, key.address(), &pattern(2, SIZE)).unwrap();
        rank.flushed(peer).unwrap();
        rank.pass(peer, 1, SIZE);
        return rank.barrier();
    }
    let ((_, target), (request, room)) = (rank.expose(SIZE), rank.receiving(Filter::ANY, SIZE));
    sharing(rank, true, |shared, _| {
        let (sender, result) = channel();
        let callback = move |_: &mut _, result| sender.send(result).unwrap();
        shared.lock().on_complete(request, callback).unwrap();
        assert_eq!(result.recv().unwrap().unwrap().length, SIZE);
        room.holds(&pattern(1, SIZE));
        target.holds(&pattern(2, SIZE));
    });
}

fn waiting_threads_and_the_progress_thread_all_sleep(rank: &mut Rank, peer: Endpoint) {
    const PAUSE: Duration = Duration::from_millis(400);
    rank.pass(peer, 1, 8);
    rank.barrier();
    if rank.index == 0 {
        return rank.barrier();
    }
    let requests = [2, 3].map(|tag| rank.receiving(Filter::tag(tag), 8).0);
    let sleeps = || {
        let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
        unsafe { libc::getrusage(libc::RUSAGE_SELF, &mut usage) };
        usage.ru_nvcsw
    };
    sharing(rank, true, |shared, rank| {
        let before = (cpu_time(), sleeps());
        thread::scope(|scope| {
            for request in requests {
                scope
                    .spawn(move || fails(shared.wait_timeout(request, PAUSE), ErrorKind::TimedOut));
            }
        });
        assert!(
            cpu_time() - before.0 < PAUSE / 2,
            "it used {:?}",
            cpu_time() - before.0
        );
        // A lane without a wake-up descriptor is polled on a timer.
        let woken = sleeps() - before.1;
        assert!(
            !rank.lane.is_shm() || woken < 200,
            "they were woken {woken} times"
        );
    });
}
