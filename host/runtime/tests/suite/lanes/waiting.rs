//! Waits, time-outs, the wake-up descriptor, callbacks and the completion queue.

use std::sync::mpsc::channel;
use std::thread;
use std::time::{Duration, Instant};

use memlane::{Endpoint, ErrorKind, Filter, SendOptions};

use crate::harness::counting::cpu_time;
use crate::harness::process::readable;
use crate::harness::*;

on_every_lane! {
    a_wait_that_times_out_leaves_its_request_pending: HOST,
    callbacks_run_once_and_only_in_progress: EVERY_MEMORY,
    the_queue_yields_each_result_with_its_context: HOST,
    a_callback_that_panics_harms_no_other: HOST.with(&[("MEMLANE_LOG", "off")]),
}

between_processes! {
    a_long_wait_sleeps_and_is_woken_by_its_message: HOST,
    the_descriptor_wakes_an_event_loop_for_everything: EVERY_MEMORY,
    a_waker_ends_a_sleep_and_is_never_lost: HOST,
    a_receive_that_is_posted_with_its_callback_ends_there_in_every_way: EVERY_MEMORY,
}

on_lanes! { [shm tcp]
    a_brief_poll_delivers_unless_it_would_enter_the_kernel: HOST,
}

on_lanes! { [shm]
    a_closed_peer_does_not_use_up_another_peers_wake_up: HOST,
    a_handler_whose_drop_panics_does_not_end_a_blocking_call: HOST.with(&[("MEMLANE_LOG", "off")]),
}

fn a_brief_poll_delivers_unless_it_would_enter_the_kernel(rank: &mut Rank, peer: Endpoint) {
    rank.settle(peer);
    rank.quiet_barrier();
    if rank.index == 0 {
        rank.pass(peer, 1, 8);
        return rank.quiet_barrier();
    }
    let (request, room) = rank.receiving(Filter::tag(1), 8);
    rank.quiet_barrier();
    while rank.poll_briefly() > 0 {}
    assert_eq!(rank.is_pending(request), rank.lane == Lane::Tcp);
    assert_eq!(rank.succeeds(request).length, 8);
    room.holds(&pattern(1, 8));
}

fn a_receive_that_is_posted_with_its_callback_ends_there_in_every_way(
    rank: &mut Rank,
    peer: Endpoint,
) {
    const SIZE: usize = 40;
    let [unexpected, expected, truncated, cancelled] = [1, 2, 3, 4];
    rank.settle(peer);
    // The first round leaves the second its slots.
    for _ in 0..2 {
        if rank.index == 0 {
            rank.pass(peer, unexpected, SIZE);
            rank.barrier();
            rank.pass(peer, expected, SIZE);
            rank.pass(peer, truncated, SIZE + 1);
            rank.barrier();
            continue;
        }
        while rank.probe(Filter::tag(unexpected)).unwrap().is_none() {
            rank.progress();
        }
        let (sender, results) = channel();
        let posted = [unexpected, expected, truncated, cancelled].map(|tag| {
            let (room, sender) = (rank.block(SIZE), sender.clone());
            let callback = move |_: &mut memlane::Worker, result: memlane::Result<_>| {
                sender.send((tag, result)).unwrap()
            };
            let filter = Filter::tag(tag);
            let request =
                unsafe { rank.post_receive_with_callback(filter, room.buffer(), callback) };
            (request.unwrap(), room)
        });
        assert!(rank.cancel(posted[3].0).unwrap());
        assert!(results.try_recv().is_err(), "one ran outside progress");
        rank.barrier();
        let mut ended = Vec::new();
        rank.until(|_| {
            ended.extend(results.try_iter());
            ended.len() == posted.len()
        });
        for (tag, result) in ended {
            match result.map_err(|error| error.kind()) {
                Ok(done) => {
                    assert!(tag <= expected);
                    assert_eq!(
                        (done.tag, done.length, done.source),
                        (tag, SIZE, Some(peer))
                    );
                    posted[tag as usize - 1].1.holds(&pattern(tag, SIZE));
                }
                Err(ErrorKind::Truncated) => assert_eq!(tag, truncated),
                Err(kind) => assert_eq!((tag, kind), (cancelled, ErrorKind::Cancelled)),
            }
        }
        fails(rank.wait(posted[1].0), ErrorKind::InvalidArgument);
        rank.barrier();
    }
}

fn a_closed_peer_does_not_use_up_another_peers_wake_up(rank: &mut Rank, peer: Endpoint) {
    rank.settle(peer);
    if rank.index == 1 {
        return rank.send(peer, 1, b"carried").unwrap();
    }
    rank.receive(Filter::tag(1), &mut [0; 8]).unwrap();
    let [mut sleeper, mut closed, mut other] = [(); 3].map(|()| rank.context().worker().unwrap());
    let to_closed = sleeper.connect(closed.address()).unwrap();
    let to_sleeper = other.connect(sleeper.address()).unwrap();
    other.send(to_sleeper, 1, b"").unwrap();
    sleeper.receive(Filter::ANY, &mut []).unwrap();
    let sleep = |worker: &mut memlane::Worker| {
        while worker.progress() > 0
            || !worker.arm()
            || readable([worker.wakeup_fd()], Some(Duration::from_millis(20)))
        {}
    };
    // It goes to sleep waiting for room in the ring, and then gives that peer up.
    let _sends: Vec<_> = (0..100)
        .map(|_| sleeper.start_send(to_closed, 1, vec![0; 1000], SendOptions::new()))
        .collect();
    sleep(&mut sleeper);
    closed.wait_for_activity(None);
    sleep(&mut sleeper);
    sleeper.force_close(to_closed).unwrap();
    sleep(&mut sleeper);
    while closed.progress() > 0 {}
    other.send(to_sleeper, 2, b"").unwrap();
    assert!(readable(
        [sleeper.wakeup_fd()],
        Some(Duration::from_secs(10))
    ));
}

fn a_handler_whose_drop_panics_does_not_end_a_blocking_call(rank: &mut Rank, peer: Endpoint) {
    struct Grudge;
    impl Drop for Grudge {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    if rank.index == 0 {
        rank.send_active(peer, 3, b"", b"").unwrap();
        rank.receive(Filter::tag(1), &mut []).unwrap();
        return rank.send(peer, 2, &[7; 8]).unwrap();
    }
    let grudge = Grudge;
    rank.set_active_handler(3, move |worker, message| {
        let _ = &grudge;
        worker.clear_active_handler(3);
        worker.send(message.source(), 1, b"").unwrap();
    });
    assert_eq!(rank.receive(Filter::tag(2), &mut [0; 8]).unwrap().length, 8);
}

fn a_wait_that_times_out_leaves_its_request_pending(rank: &mut Rank, peer: Endpoint) {
    if rank.index == 0 {
        rank.barrier();
        return rank.pass(peer, 1, 8);
    }
    let receive = rank.receiving(Filter::tag(1), 8);
    for timeout in [0, 100, 20_000].map(Duration::from_micros) {
        let started = Instant::now();
        fails(rank.wait_timeout(receive.0, timeout), ErrorKind::TimedOut);
        assert!(started.elapsed() >= timeout);
        assert!(rank.is_pending(receive.0) && rank.test(receive.0).is_none());
    }
    rank.barrier();
    rank.until(|worker| !worker.is_pending(receive.0));
    assert_eq!(
        rank.wait_timeout(receive.0, Duration::MAX).unwrap().length,
        8
    );
    receive.1.holds(&pattern(1, 8));
}

fn a_long_wait_sleeps_and_is_woken_by_its_message(rank: &mut Rank, peer: Endpoint) {
    const PAUSE: Duration = Duration::from_millis(300);
    rank.settle(peer);
    if rank.index == 0 {
        thread::sleep(PAUSE);
        return rank.send(peer, 1, b"late").unwrap();
    }
    let (before, mut room) = (cpu_time(), [0; 4]);
    rank.receive(Filter::ANY, &mut room).unwrap();
    assert_eq!(room, *b"late");
    assert!(
        cpu_time() - before < PAUSE / 2,
        "it used {:?}",
        cpu_time() - before
    );
}

fn the_descriptor_wakes_an_event_loop_for_everything(rank: &mut Rank, peer: Endpoint) {
    // The connection is made inside the loop too, and the small messages fill the lane.
    let sizes = [8, 3 << 20].into_iter().chain([1500; 200]);
    let posted = sizes.map(|size| match rank.index {
        0 => (rank.sending(peer, 1, size), None),
        _ => {
            let (request, block) = rank.receiving(Filter::tag(1), size);
            (request, Some(block))
        }
    });
    for (request, block) in posted.collect::<Vec<_>>() {
        while rank.is_pending(request) {
            if rank.arm() {
                readable([rank.wakeup_fd()], None);
            }
            rank.progress();
        }
        rank.test(request).unwrap().unwrap();
        block.inspect(|block| block.holds(&pattern(1, block.length)));
    }
}

fn a_waker_ends_a_sleep_and_is_never_lost(rank: &mut Rank, peer: Endpoint) {
    rank.pass(peer, 1, 8);
    rank.barrier();
    let (waker, short) = (rank.waker().unwrap(), Some(Duration::from_millis(20)));
    while rank.wait_for_activity(short) {}

    waker.wake();
    assert!(rank.wait_for_activity(None));
    assert!(!rank.wait_for_activity(short), "a wake ends one wait");
    waker.wake();
    assert!(!rank.arm());

    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(20));
            waker.wake();
        });
        assert!(rank.wait_for_activity(None));
    });
    rank.quiet_barrier();
}

fn callbacks_run_once_and_only_in_progress(rank: &mut Rank, peer: Endpoint) {
    let (sender, results) = channel();
    let mut blocks = Vec::new();
    let sizes = rank.sizes(peer);
    for (tag, &size) in (0..).zip(&sizes) {
        let request = if rank.index == 0 {
            rank.sending(peer, tag, size)
        } else {
            let (request, block) = rank.receiving(Filter::tag(tag), size);
            blocks.push(block);
            request
        };
        let sender = sender.clone();
        let callback = move |_: &mut _, result| sender.send((tag, result)).unwrap();
        rank.on_complete(request, callback).unwrap();
    }
    assert!(results.try_recv().is_err());
    let mut ended = Vec::new();
    rank.until(|_| {
        ended.extend(results.try_iter());
        ended.len() >= sizes.len()
    });
    ended.sort_by_key(|(tag, _)| *tag);
    for ((tag, result), (expected, &size)) in ended.into_iter().zip((0..).zip(&sizes)) {
        assert_eq!((tag, result.unwrap().length), (expected, size * rank.index));
        blocks
            .get(tag as usize)
            .inspect(|block| block.holds(&pattern(tag, size)));
    }
}

fn the_queue_yields_each_result_with_its_context(rank: &mut Rank, peer: Endpoint) {
    let sizes = rank.sizes(peer);
    if rank.index == 0 {
        for (tag, size) in (0..).zip(sizes) {
            let send = rank.sending(peer, tag, size);
            rank.detach(send).unwrap();
        }
        return rank.barrier();
    }
    let mut blocks = Vec::new();
    for (tag, &size) in (0..).zip(&sizes) {
        let (request, block) = rank.receiving(Filter::tag(tag), size);
        rank.queue_completion(request, 100 + tag).unwrap();
        fails(
            rank.queue_completion(request, 0),
            ErrorKind::InvalidArgument,
        );
        blocks.push(Some(block));
    }
    rank.until(|worker| {
        while let Some((context, result)) = worker.next_completion() {
            let message = result.unwrap();
            assert_eq!(context, 100 + message.tag);
            let block = blocks[message.tag as usize]
                .take()
                .expect("one result each");
            block.holds(&pattern(message.tag, block.length));
        }
        blocks.iter().all(Option::is_none)
    });
    rank.barrier();
    assert!(rank.next_completion().is_none());
}

fn a_callback_that_panics_harms_no_other(rank: &mut Rank, peer: Endpoint) {
    if rank.index == 1 {
        return (0..2).for_each(|tag| rank.pass(peer, tag, 8));
    }
    let sends = [0, 1].map(|tag| rank.sending_with(peer, tag, 8, SendOptions::new().synchronous()));
    let (sender, results) = channel();
    // This way of panicking skips the harness's hook, which would end the process.
    rank.on_complete(sends[0], |_, _| std::panic::resume_unwind(Box::new(())))
        .unwrap();
    rank.on_complete(sends[1], move |_, result| {
        sender.send(result.is_ok()).unwrap()
    })
    .unwrap();
    let mut succeeded = false;
    rank.until(|_| {
        succeeded |= results.try_recv() == Ok(true);
        succeeded
    });
}
