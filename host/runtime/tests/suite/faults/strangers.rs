//! Callers that do not hold a worker's address. The TCP plugin's own port is tested with the plugin.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use memlane::{Address, Endpoint, ErrorKind, Filter};

use crate::harness::counting::heap;
use crate::harness::*;

on_lanes! { [shm]
    a_rank_of_another_job_is_dropped: HOST.with(&[("MEMLANE_TRANSPORTS", "shm")]),
    scanners_get_nothing_from_a_listener_and_cost_it_little: HOST,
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
