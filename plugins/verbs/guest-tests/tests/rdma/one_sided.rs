//! Puts, gets and atomics that the NIC carries out alone.

use memlane::{Atomic, AtomicOp, ErrorKind, Request, Signal, Worker};

use crate::pair::{Pair, count, host, pattern, ports, room, until, worker};

/// Waits without any progress of the peer.
fn alone(worker: &mut Worker, request: Request) -> memlane::Result<u64> {
    worker
        .wait_timeout(request, std::time::Duration::from_secs(60))
        .map(|completion| completion.value)
}

#[test]
#[ignore = "rig: rdma-vm"]
fn puts_gets_signals_and_atomics_need_no_progress_of_the_target() {
    let mut pair = Pair::with(&[("atomics32", "off")]);
    let (mut target, mut word) = (vec![0; 1 << 20], 5_u64);
    let (key, flag) = (
        pair.expose(target.as_mut_ptr(), target.len()),
        pair.expose((&raw mut word).cast(), 8),
    );
    let a = &mut pair.a;
    for (round, length) in (0..).zip([8, 5000, 100_000, 1 << 20]) {
        let (bytes, mut back) = (pattern(length, length), vec![0; length]);
        let signal = Signal {
            key: &flag,
            address: flag.address(),
            atomic: Atomic::u64(AtomicOp::Add, 1),
        };
        let put = unsafe { a.post_put_signal(&key, key.address(), host(&bytes), signal) }.unwrap();
        alone(a, put).unwrap();
        let get = unsafe { a.post_get(&key, key.address(), room(&mut back)) }.unwrap();
        alone(a, get).unwrap();
        assert!(back == bytes && target[..length] == bytes);
        let fetch = a
            .post_fetch_atomic(&flag, flag.address(), Atomic::u64(AtomicOp::Or, 0))
            .unwrap();
        assert_eq!(alone(a, fetch).unwrap(), 6 + round);
    }
    // The bounce buffer, and each of the three longer buffers once each way.
    assert_eq!(count(a, "verbs.registrations"), 7);

    // More than the send queue or the bounce buffer holds.
    let bytes = pattern(0, 400);
    for (offset, byte) in (0..).zip(bytes.chunks(1)) {
        let put = unsafe { a.post_put(&key, key.address() + offset, host(byte)) }.unwrap();
        let add = a
            .post_atomic(&flag, flag.address(), Atomic::u64(AtomicOp::Add, 1))
            .unwrap();
        a.detach(put).and(a.detach(add)).unwrap();
    }
    let flush = a.post_flush(pair.to_b).unwrap();
    alone(a, flush).unwrap();
    assert!(target[..400] == bytes && unsafe { (&raw const word).read_volatile() } == 409);
}

#[test]
#[ignore = "rig: rdma-vm"]
fn the_nic_does_all_atomics_on_a_key_even_for_a_peer_on_tcp_or_else_none() {
    let (narrow, wide) = (Atomic::u32(AtomicOp::Add, 1), Atomic::u64(AtomicOp::Add, 1));
    for (nic, atomics32, atomic, nic_atomics) in [
        ("on", "off", wide, true),
        ("off", "off", wide, false),
        ("on", "on", wide, false),
        ("on", "on", narrow, false),
    ] {
        let settings = [("nic_atomics", nic), ("atomics32", atomics32)];
        let [near, far] = ports();
        let mut owner = worker(&format!("{far},lo"), &settings).unwrap();
        let mut word = 0_u64;
        let handle = unsafe { owner.register((&raw mut word).cast(), 8) }.unwrap();
        let packed = owner.pack_key(handle).unwrap();
        let mut peers = [&near, "lo"].map(|device| {
            let mut peer = worker(device, &[]).unwrap();
            let endpoint = peer.connect(owner.address()).unwrap();
            let key = peer.unpack_key(endpoint, &packed).unwrap();
            let add = |_| peer.post_fetch_atomic(&key, key.address(), atomic).unwrap();
            let requests: Vec<_> = (0..12).map(add).collect();
            (peer, requests)
        });
        let mut seen = Vec::new();
        until(|| {
            owner.progress();
            for (peer, requests) in &mut peers {
                peer.progress();
                requests.retain(|&request| {
                    peer.test(request)
                        .map(|done| seen.push(done.unwrap().value))
                        .is_none()
                });
            }
            (seen.len() == 24).then_some(())
        });
        seen.sort();
        assert_eq!(seen, Vec::from_iter(0..24));
        let by_nic = [
            count(&mut peers[0].0, "verbs.atomics"),
            count(&mut owner, "verbs.atomics"),
        ];
        assert_eq!(by_nic, [12 * u64::from(nic_atomics); 2]);
    }
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_stale_key_is_an_error_and_the_target_is_untouched() {
    let (mut pair, mut target) = (Pair::new(), vec![0; 100]);
    let handle = unsafe { pair.b.register(target.as_mut_ptr(), 100) }.unwrap();
    let key = pair
        .a
        .unpack_key(pair.to_b, &pair.b.pack_key(handle).unwrap())
        .unwrap();
    let ended = pair.b.deregister(handle).unwrap();
    pair.b.wait(ended).unwrap();
    let put = unsafe { pair.a.post_put(&key, key.address(), host(&[1; 100])) }.unwrap();
    assert_eq!(pair.wait(put).unwrap_err().kind(), ErrorKind::Access);
    assert!(!target.contains(&1));
}
