//! What a forked child may do with what it has inherited.

use std::io::Read;
use std::net::TcpStream;
use std::time::Duration;

use memlane::{Endpoint, ErrorKind, Filter, SendOptions, SharedWorker, Worker};

use crate::harness::*;

on_lanes! { [shm tcp]
    a_child_is_refused_and_its_parent_goes_on: HOST_AND_ALLOCATED,
    a_child_waits_for_no_thread_or_lock_of_its_parent: HOST,
}

on_lanes! { [tcp]
    a_living_child_keeps_no_socket_of_a_listener_open: HOST,
    a_child_may_return_from_the_handler_that_forked: HOST,
}

fn a_living_child_keeps_no_socket_of_a_listener_open(rank: &mut Rank, peer: Endpoint) {
    let listener = rank.listen("127.0.0.1:0", b"").unwrap();
    let port = rank.listener_address(listener).unwrap();
    let mut client = TcpStream::connect(port).unwrap();
    rank.wait_until(Some(Duration::from_millis(50)), |_| false);
    let child = unsafe { libc::fork() };
    if child == 0 {
        unsafe { libc::_exit(libc::sleep(30) as i32) }
    }
    rank.close_listener(listener).unwrap();
    rank.wait_until(Some(Duration::from_millis(50)), |_| false);
    client
        .set_read_timeout(Some(Duration::from_secs(5)))
        .unwrap();
    let (end, second) = (client.read(&mut [0]), TcpStream::connect(port));
    unsafe { libc::kill(child, libc::SIGKILL) };
    assert!(
        matches!(end, Ok(0)) && second.is_err(),
        "{end:?} {second:?}"
    );
    rank.pass(peer, 1, 8);
}

fn refuses_everything(worker: &mut Worker, peer: Endpoint) {
    let address = worker.address().clone();
    let results = [
        worker.send(peer, 1, b"from the child"),
        worker.receive(Filter::ANY, &mut [0; 8]).map(drop),
        worker.connect(&address).map(drop),
        worker.allocate("host", None, 8).map(drop),
        worker.listen("127.0.0.1:0", b"").map(drop),
        worker.waker().map(drop),
    ];
    for result in results {
        let error = fails(result, ErrorKind::InvalidArgument);
        assert!(error.message().contains("forked"), "{error}");
    }
    assert!(worker.close(peer).is_err() && worker.flush(peer).is_err());
    assert_eq!(worker.progress(), 0);
    assert!(!worker.wait_until(None, |_| false) && !worker.wait_for_activity(None));
}

fn a_child_is_refused_and_its_parent_goes_on(rank: &mut Rank, peer: Endpoint) {
    rank.settle(peer);
    let (_, exposed) = rank.expose(8);
    let key = rank.key(peer);
    let listener = rank.listen("127.0.0.1:0", b"").unwrap();
    let allocation = rank.context().allocate("host", None, 8).unwrap();
    let receive = rank.receiving(Filter::tag(1), 100);
    rank.quiet_barrier();
    let send = rank.sending(peer, 1, 100);
    rank.quiet_barrier();
    process::forked(|| {
        refuses_everything(rank, peer);
        assert!(rank.put(&key, key.address(), b"mistaken").is_err());
        assert!(rank.wait(receive.0).is_err() && rank.close_listener(listener).is_err());
        let mut own = rank.context().worker().unwrap();
        let itself = own.connect(&own.address().clone()).unwrap();
        own.send(itself, 0, b"own").unwrap();
        assert_eq!(own.receive(Filter::ANY, &mut [0; 8]).unwrap().length, 3);
        process::forked(|| refuses_everything(&mut own, itself));
        rank.worker = None;
        drop(unsafe { (std::ptr::read(&key), std::ptr::read(&allocation)) });
    });
    rank.succeeds(send);
    rank.receives(receive, 1, 100);
    TcpStream::connect(rank.listener_address(listener).unwrap()).unwrap();
    rank.exercise(peer);
    assert!(rank.probe(Filter::tag(1)).unwrap().is_none());
    assert_ne!(exposed.read(), b"mistaken");
}

fn a_child_waits_for_no_thread_or_lock_of_its_parent(rank: &mut Rank, peer: Endpoint) {
    rank.pass(peer, 1, 8);
    let shared = SharedWorker::new(cases::context().worker().unwrap()).unwrap();
    shared.start_progress_thread().unwrap();
    let address = shared.lock().address().clone();
    let itself = shared.lock().connect(&address).unwrap();
    let receive = shared.lock().start_receive(Filter::tag(1), vec![0; 3]);
    let in_child = || {
        refuses_everything(&mut shared.lock(), itself);
        assert!(shared.wait(receive.request()).is_err() && !shared.wait_until(None, |_| false));
        assert!(shared.start_progress_thread().is_err());
        drop(unsafe { std::ptr::read(&shared) });
    };
    // The progress thread is asleep by then.
    std::thread::sleep(Duration::from_millis(50));
    process::forked(in_child);
    let turn = std::sync::Barrier::new(2);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _guard = shared.lock();
            turn.wait();
            turn.wait();
        });
        turn.wait();
        process::forked(in_child);
        turn.wait();
    });
    let send = (shared.lock()).start_send(itself, 1, b"yes".to_vec(), SendOptions::new());
    shared.wait_until(None, |worker| !worker.is_pending(receive.request()));
    assert_eq!(shared.lock().finish(receive).1, b"yes");
    shared.lock().finish(send).0.unwrap();
}

fn a_child_may_return_from_the_handler_that_forked(rank: &mut Rank, peer: Endpoint) {
    if rank.index == 1 {
        return rank.send_active(peer, 0, b"", &[0; 1 << 20]).unwrap();
    }
    let (sender, forks) = std::sync::mpsc::channel();
    rank.set_active_handler(0, move |_, _| sender.send(unsafe { libc::fork() }).unwrap());
    let (mut child, mut status) = (None, -1);
    while child.is_none() {
        rank.wait_for_activity(None);
        child = forks.try_recv().ok();
    }
    match child.unwrap() {
        0 => unsafe { libc::_exit(0) },
        child => _ = unsafe { libc::waitpid(child, &mut status, 0) },
    }
    assert_eq!(status, 0);
    rank.send(peer, 0, b"moved").unwrap();
}
