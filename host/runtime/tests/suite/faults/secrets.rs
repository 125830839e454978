//! What a reader of the traffic learns, and how fast a password can be guessed.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::BorrowedFd;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use memlane::{Endpoint, ErrorKind, Filter};
use rustix::net::{self, RecvFlags};

use crate::harness::*;

const PASSWORD: &[u8] = b"a long and unlikely password";
const LONG: Duration = Duration::from_secs(60);

on_lanes! { [tcp]
    a_worker_that_connects_does_not_show_its_address: HOST,
    neither_the_password_nor_the_listeners_address_travels_in_the_clear: HOST,
    guessing_is_slow_and_a_client_on_the_same_host_still_gets_in: HOST,
    a_crowd_with_the_right_password_gets_in: HOST,
}

fn shows(traffic: &[u8], secret: &[u8], length: usize) -> bool {
    (secret.windows(length)).any(|part| traffic.windows(length).any(|seen| seen == part))
}

/// What waits to be read in this process's sockets.
fn unread() -> Vec<u8> {
    let peek = |fd| {
        let (socket, mut room) = (unsafe { BorrowedFd::borrow_raw(fd) }, [0; 4096]);
        let peeked = net::recv(socket, &mut room, RecvFlags::PEEK | RecvFlags::DONTWAIT);
        room[..peeked.map_or(0, |(count, _)| count)].to_vec()
    };
    (3..256).flat_map(peek).collect()
}

fn a_worker_that_connects_does_not_show_its_address(rank: &mut Rank, peer: Endpoint) {
    rank.pass(peer, 1, 8);
    let [mut dialer, mut target] = [(); 2].map(|()| rank.context().worker().unwrap());
    let endpoint = dialer.connect(target.address()).unwrap();
    let send = dialer.start_send(endpoint, 1, b"in the clear".to_vec(), Default::default());
    let mut traffic = Vec::new();
    while dialer.is_pending(send.request()) {
        target.progress();
        dialer.progress();
        traffic.extend(unread());
    }
    target.receive(Filter::ANY, &mut [0; 12]).unwrap();
    assert!(shows(&traffic, b"in the clear", 12));
    // The lane's handshake shows the 36 bytes that say where a process runs.
    assert!(!shows(&traffic, dialer.address().as_bytes(), 44));
}

/// Rank 1 listens until the next barrier. Rank 0 gets the place.
fn listener(rank: &mut Rank, peer: Endpoint) -> Option<SocketAddr> {
    rank.pass(peer, 1, 8);
    if rank.index == 0 {
        return Some(([127, 0, 0, 1], rank.hear_number() as u16).into());
    }
    let listener = rank.listen("127.0.0.1:0", PASSWORD).unwrap();
    let port = rank.listener_address(listener).unwrap().port();
    rank.tell_number(port.into());
    rank.barrier();
    None
}

/// Passes one direction on, and returns what it was.
fn relay(mut from: &TcpStream, mut to: &TcpStream) -> Vec<u8> {
    let (mut traffic, mut room) = (Vec::new(), [0; 4096]);
    while let Ok(count @ 1..) = from.read(&mut room) {
        to.write_all(&room[..count]).unwrap();
        traffic.extend(&room[..count]);
    }
    let _ = to.shutdown(Shutdown::Write);
    traffic
}

fn neither_the_password_nor_the_listeners_address_travels_in_the_clear(
    rank: &mut Rank,
    peer: Endpoint,
) {
    let Some(server) = listener(rank, peer) else {
        return;
    };
    let tap = TcpListener::bind("127.0.0.1:0").unwrap();
    let place = tap.local_addr().unwrap();
    let recorder = thread::spawn(move || {
        let (near, far) = (tap.accept().unwrap().0, TcpStream::connect(server).unwrap());
        thread::scope(|scope| {
            let asked = scope.spawn(|| relay(&near, &far));
            (relay(&far, &near), asked.join().unwrap())
        })
    });
    assert_eq!(rank.connect_to(place, PASSWORD, LONG).unwrap(), peer);
    let (answered, asked) = recorder.join().unwrap();
    let address = rank.peer_address.as_bytes();
    assert!(answered.len() >= address.len());
    let traffic = [&asked[..], &answered].concat();
    assert!(!shows(&traffic, PASSWORD, 8) && !shows(&traffic, address, 8));

    let (mut replay, mut answer) = (TcpStream::connect(server).unwrap(), Vec::new());
    replay.write_all(&asked).unwrap();
    replay.read_to_end(&mut answer).unwrap();
    assert!(answer.len() < address.len());
    rank.barrier();
}

fn guessing_is_slow_and_a_client_on_the_same_host_still_gets_in(rank: &mut Rank, peer: Endpoint) {
    let Some(server) = listener(rank, peer) else {
        return;
    };
    let (context, started) = (rank.context().clone(), Instant::now());
    let (guesses, is_over) = (AtomicU32::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let mut guesser = context.worker().unwrap();
                while !is_over.load(Relaxed) {
                    fails(guesser.connect_to(server, b"1234", LONG), ErrorKind::Access);
                    guesses.fetch_add(1, Relaxed);
                }
            });
        }
        thread::sleep(Duration::from_secs(1));
        let admitted = rank.connect_to(server, PASSWORD, Duration::from_secs(15));
        is_over.store(true, Relaxed);
        assert_eq!(admitted.unwrap(), peer);
    });
    let (guesses, seconds) = (guesses.into_inner(), started.elapsed().as_secs_f64());
    assert!(
        f64::from(guesses) <= 6.0 + 4.0 * seconds,
        "{guesses} guesses in {seconds} s"
    );
    rank.barrier();
}

/// There are more of them than the listener has places.
fn a_crowd_with_the_right_password_gets_in(rank: &mut Rank, peer: Endpoint) {
    const CROWD: usize = 100;
    let Some(server) = listener(rank, peer) else {
        return;
    };
    let (context, ready) = (rank.context().clone(), Barrier::new(CROWD));
    thread::scope(|scope| {
        for _ in 0..CROWD {
            scope.spawn(|| {
                let mut client = context.worker().unwrap();
                ready.wait();
                client.connect_to(server, PASSWORD, LONG).unwrap();
            });
        }
    });
    rank.barrier();
}
