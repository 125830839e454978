//! Callers that do not hold a worker's address. The handshakes of TCP and verbs are tested with
//! their plugins.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

use memlane::{Address, Endpoint, ErrorKind, Filter, Worker};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, sockopt};

use crate::harness::counting::{heap, take_largest_allocation};
use crate::harness::*;

on_lanes! { [shm]
    a_rank_of_another_job_is_dropped: HOST.with(&[("MEMLANE_TRANSPORTS", "shm")]),
    scanners_get_nothing_from_a_listener_and_cost_it_little: HOST,
    scanners_of_the_lanes_sockets_are_dropped_and_size_no_allocation: HOST,
}

fn a_rank_of_another_job_is_dropped(rank: &mut Rank, peer: Endpoint) {
    if rank.index == 1 {
        rank.on_endpoint_event(|_, event| {
            assert!(!matches!(event, memlane::EndpointEvent::Connected(_)))
        });
        rank.barrier();
        assert_eq!(rank.probe(Filter::ANY).unwrap(), None);
    } else {
        // The lane's secret comes last, before the checksum.
        let mut bytes = rank.peer_address.as_bytes().to_vec();
        bytes.truncate(bytes.len() - 4);
        *bytes.last_mut().unwrap() ^= 1;
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        let mut stranger = rank.context().worker().unwrap();
        let target = stranger
            .connect(&Address::from_bytes(&bytes).unwrap())
            .unwrap();
        let _ = stranger.send(target, 1, b"");
        fails(
            stranger.receive(Filter::ANY.source(target), &mut []),
            ErrorKind::PeerFailed,
        );
        rank.barrier();
    }
    rank.barrier();
    rank.pass(peer, 1, 8);
}

fn scanners_get_nothing_from_a_listener_and_cost_it_little(rank: &mut Rank, peer: Endpoint) {
    if rank.index == 1 {
        let listener = rank.listen("127.0.0.1:0", b"sesame").unwrap();
        let (port, before) = (rank.listener_address(listener).unwrap().port(), heap());
        rank.tell_number(port.into());
        rank.barrier();
        assert!(
            heap() - before < 128 << 10,
            "they took {} bytes",
            heap() - before
        );
        assert!(std::fs::read_dir("/proc/self/fd").unwrap().count() < 120);
    } else {
        let server = ("127.0.0.1", rank.hear_number() as u16);
        let mut silent = Vec::new();
        for noise in [
            &b"GET / HTTP/1.0\r\n\r\n"[..],
            &[0xff; 128],
            &[0; 100_000],
            b"",
        ]
        .repeat(8)
        {
            silent.extend((0..6).map(|_| TcpStream::connect(server).unwrap()));
            let (mut scanner, mut answer) = (TcpStream::connect(server).unwrap(), Vec::new());
            let _ = scanner.write_all(noise);
            let _ = scanner.shutdown(std::net::Shutdown::Write);
            let _ = scanner.read_to_end(&mut answer);
            assert_eq!(answer, b"");
        }
        assert_eq!(
            rank.connect_to(server, b"sesame", Duration::from_secs(60))
                .unwrap(),
            peer
        );
        rank.barrier();
    }
    rank.pass(peer, 1, 8);
}

/// This process's listening sockets.
fn listeners() -> Vec<RawFd> {
    let listens = |&fd: &RawFd| sockopt::socket_acceptconn(unsafe { BorrowedFd::borrow_raw(fd) });
    (0..1024).filter(|fd| listens(fd) == Ok(true)).collect()
}

/// Sends noise to one of the worker's sockets, which must hang up without a word.
fn scan(worker: &mut Worker, listener: BorrowedFd<'_>, noise: &[u8]) {
    let place = net::getsockname(listener).unwrap();
    let kind = sockopt::socket_type(listener).unwrap();
    let scanner = net::socket_with(place.address_family(), kind, SocketFlags::CLOEXEC, None);
    let (scanner, mut room) = (scanner.unwrap(), [0_u8; 1]);
    net::connect(&scanner, &place).unwrap();
    net::send(&scanner, noise, SendFlags::NOSIGNAL).unwrap();
    loop {
        match net::recv(&scanner, &mut room, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => _ = worker.wait_for_activity(Some(Duration::from_millis(1))),
            Ok((0, _)) | Err(Errno::CONNRESET) => return,
            answer => panic!("{answer:?}"),
        }
    }
}

fn scanners_of_the_lanes_sockets_are_dropped_and_size_no_allocation(
    rank: &mut Rank,
    peer: Endpoint,
) {
    /// Wherever a lane might look for a length, the noise has one.
    const LENGTH: u32 = 16 << 20;
    if rank.index == 1 {
        let address = Address::from_bytes(&rank.hear()).unwrap();
        let scanned = rank.connect(&address).unwrap();
        rank.send(scanned, 1, b"real").unwrap();
        return rank.pass(peer, 1, 8);
    }
    let noises = [
        b"GET / HTTP/1.0\r\n\r\n".repeat(16),
        vec![0xff; 256],
        LENGTH.to_le_bytes().repeat(64),
        LENGTH.to_be_bytes().repeat(64),
        u64::from(LENGTH).to_le_bytes().repeat(32),
    ];
    let (others, mut families) = (listeners(), Vec::new());
    let mut worker = rank.context().worker().unwrap();
    take_largest_allocation();
    for fd in listeners().into_iter().filter(|fd| !others.contains(fd)) {
        let listener = unsafe { BorrowedFd::borrow_raw(fd) };
        families.push(net::getsockname(listener).unwrap().address_family());
        for noise in &noises {
            scan(&mut worker, listener, noise);
        }
    }
    let largest = take_largest_allocation();
    assert!(largest < 1 << 20, "{largest} bytes were allocated");
    assert!(families.contains(&AddressFamily::UNIX) && families.contains(&AddressFamily::INET));
    assert!(!format!("{worker:?}").contains("endpoints"), "{worker:?}");
    rank.tell(worker.address().as_bytes());
    assert_eq!(worker.receive(Filter::ANY, &mut [0; 8]).unwrap().length, 4);
    rank.pass(peer, 1, 8);
}
