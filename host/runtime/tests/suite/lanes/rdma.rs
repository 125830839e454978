//! What a NIC does to the memory of the peer, seen on the model of the NIC.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use memlane::{
    Atomic, AtomicOp, Buffer, Config, Context, Endpoint, ErrorKind, Filter, RemoteAccess,
    RemoteKey, SendOptions, Signal, Worker,
};
use memlane_mlx5_model::{INFINIBAND, Nic, ROCE, count, hold_writes, lose};

use super::all_to_all::AllToAll;
use super::nic::wait;
use crate::harness::{fails, pattern, same};

const PATIENCE: Duration = Duration::from_secs(60);

/// Two connected workers on these ports, and the first one's endpoint.
fn pair(ports: &str, settings: &[(&str, &str)]) -> (Worker, Worker, Endpoint) {
    let mut config = Config::new();
    config.set("transports", "verbs").set("net_devices", ports);
    for (name, value) in settings {
        config.set(name, value);
    }
    let [mut a, mut b] = [(); 2].map(|()| Context::with_config(&config).unwrap().worker().unwrap());
    let peer = a.connect(b.address()).unwrap();
    let sent = unsafe { a.post_send(peer, 0, Buffer::new(b"".as_ptr(), 0), SendOptions::new()) };
    wait(&mut a, &mut b, sent).unwrap();
    (a, b, peer)
}

fn expose<T>(a: &mut Worker, b: &mut Worker, peer: Endpoint, memory: &[T]) -> RemoteKey {
    let handle = unsafe { b.register(memory.as_ptr().cast_mut().cast(), size_of_val(memory)) };
    let packed = b.pack_key(handle.unwrap()).unwrap();
    a.unpack_key(peer, &packed).unwrap()
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_signal_and_a_flush_wait_for_the_bytes_of_every_rail() {
    const SIZE: usize = 1 << 20;
    Nic::new().isolate(|| {
        // The second has the NIC give the signal.
        for settings in [&[][..], &[("atomics32", "off")]] {
            let (target, flag) = (vec![0_u8; SIZE], vec![0_u64]);
            let (mut a, mut b, peer) = pair(&format!("{INFINIBAND},{ROCE}"), settings);
            let key = expose(&mut a, &mut b, peer, &target);
            let flag_key = expose(&mut a, &mut b, peer, &flag);
            for (round, is_signalled) in (0..).zip([false, false, true]) {
                // The first round connects the second rail.
                if round == 1 {
                    hold_writes(&[]);
                }
                let bytes = pattern(round, SIZE);
                let buffer = Buffer::new(bytes.as_ptr(), SIZE);
                let signal = Signal {
                    key: &flag_key,
                    address: flag_key.address(),
                    atomic: Atomic::u64(AtomicOp::Add, 1),
                };
                if is_signalled {
                    unsafe { a.post_put_signal(&key, key.address(), buffer, signal) }.unwrap();
                    let start = Instant::now();
                    while unsafe { flag.as_ptr().read_volatile() } == 0 {
                        _ = a.progress() + b.progress();
                        assert!(start.elapsed() < PATIENCE, "the signal never shows");
                        std::thread::yield_now();
                    }
                } else {
                    unsafe { a.post_put(&key, key.address(), buffer) }.unwrap();
                    let flush = a.post_flush(peer);
                    wait(&mut a, &mut b, flush).unwrap();
                }
                same(&target, &bytes);
            }
            let counters = a.counters();
            for port in [INFINIBAND, ROCE] {
                assert!(counters[&format!("lane.verbs/{port}.bytes")] >= SIZE as u64 / 2);
            }
        }
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn an_atomic_on_32_bits_undoes_no_store_to_the_other_half_of_the_word() {
    #[repr(align(8))]
    struct Word([AtomicU32; 2]);

    Nic::new().isolate(|| {
        let (Word(halves), is_done) = (&Word(Default::default()), AtomicBool::new(false));
        let (mut a, mut b, peer) = pair(INFINIBAND, &[]);
        let key = expose(&mut a, &mut b, peer, halves);
        hold_writes(&[]);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for stored in (0..).take_while(|_| !is_done.load(Relaxed)) {
                    assert_eq!(halves[0].swap(stored + 1, Relaxed), stored);
                    std::thread::yield_now();
                }
            });
            let olds = (0..100).map(|_| {
                let add =
                    a.post_fetch_atomic(&key, key.address() + 4, Atomic::u32(AtomicOp::Add, 1));
                wait(&mut a, &mut b, add).ok()
            });
            let is_exact = olds.eq((0..100).map(Some));
            is_done.store(true, Relaxed);
            assert!(is_exact);
        });
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn without_32_bit_atomics_the_nic_does_the_others_alone() {
    Nic::new().isolate(|| {
        let word = vec![7_u64];
        let (mut a, mut b, peer) = pair(INFINIBAND, &[("atomics32", "off")]);
        let key = expose(&mut a, &mut b, peer, &word);
        let mut add = |atomic| {
            let request = a.post_fetch_atomic(&key, key.address(), atomic)?;
            a.wait_timeout(request, PATIENCE)
        };
        assert_eq!(add(Atomic::u64(AtomicOp::Add, 1)).unwrap().value, 7);
        let refusal = fails(add(Atomic::u32(AtomicOp::Add, 1)), ErrorKind::Unsupported);
        assert!(refusal.to_string().contains("MEMLANE_ATOMICS32"));
        assert_eq!(add(Atomic::u64(AtomicOp::Add, 1)).unwrap().value, 8);
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn an_offer_opens_only_its_message_unless_peers_may_read_the_handle() {
    const SIZE: usize = 1 << 20;
    let by_nic = [
        ("verbs.mlx5", "tags"),
        ("tag_offload", "on"),
        ("tag_offload_min_size", "0"),
    ];
    Nic::new().isolate(|| {
        for settings in [&[][..], &by_nic] {
            let (memory, mut room) = (pattern(1, 3 * SIZE), vec![0; SIZE]);
            let (mut a, mut b, peer) = pair(INFINIBAND, settings);
            // The peer invites to its NIC in the meantime.
            for _ in 0..10 {
                let options = SendOptions::new();
                let sent = unsafe { a.post_send(peer, 0, Buffer::new(b"".as_ptr(), 0), options) };
                wait(&mut a, &mut b, sent).unwrap();
            }
            for (access, during, after) in [
                (RemoteAccess::Write, SIZE, 0),
                (RemoteAccess::None, SIZE, 0),
                (RemoteAccess::Read, 3 * SIZE, 3 * SIZE),
            ] {
                let before = count("readable bytes");
                let opened = || (count("readable bytes") - before) as usize;
                let start = memory.as_ptr().cast_mut();
                let handle = unsafe { a.register_restricted(start, 3 * SIZE, access) }.unwrap();
                let message = Buffer::new(&memory[SIZE], SIZE).with_handle(handle);
                let sent = unsafe { a.post_send(peer, 1, message, SendOptions::new()) };
                assert_eq!(opened(), during, "{access:?}");
                let room_buffer = Buffer::new(room.as_mut_ptr(), SIZE);
                let received = unsafe { b.post_receive(Filter::tag(1), room_buffer) };
                wait(&mut b, &mut a, received).unwrap();
                wait(&mut a, &mut b, sent).unwrap();
                same(&room, &memory[SIZE..2 * SIZE]);
                assert_eq!(opened(), after, "{access:?}");
            }
        }
    });
}

/// `TEST_WORKERS` sets their number, and `TEST_LOSS` the loss in per cent. The figures are printed.
#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn an_all_to_all_that_loses_datagrams_keeps_to_the_cap_of_queue_pairs() {
    const CAP: i64 = 4;
    Nic::new().isolate(|| {
        let loss = std::env::var("TEST_LOSS").map_or(2, |text| text.parse().unwrap());
        lose(loss);
        let mut config = Config::new();
        config
            .set("transports", "verbs")
            .set("net_devices", INFINIBAND);
        config.set("verbs.connections", &CAP.to_string());
        config.set("verbs.receive_buffers", "128");
        let mut all = AllToAll::new(&[config], 40);
        let (workers, mut most) = (all.workers.len() as i64, [0; 2]);
        let before = crate::harness::counting::heap();
        // The second is a rendezvous, which most peers must do without a link.
        for size in [8, 9000] {
            let start = Instant::now();
            all.exchange(size, || {
                most = [
                    most[0].max(count("queue pairs")),
                    most[1].max(count("locked bytes")),
                ];
            });
            eprintln!(
                "{size} bytes: {:.1?}, {most:?} for {workers} workers; {:?}; heap {before:?} to {:?}",
                start.elapsed(),
                ["verbs.messages", "verbs.datagrams", "verbs.retransmissions"].map(|name| all.count(name)),
                crate::harness::counting::heap()
            );
        }
        assert!(most[0] <= workers * (CAP + 1) + 1, "{most:?}");
        // Only the application's own buffers come on top.
        assert!(
            most[1] <= workers * ((4 << 20) + 2 * workers * 9000),
            "{most:?}"
        );
        assert!(count("address handles") <= workers + 1);
        assert!(loss == 0 || all.count("verbs.retransmissions") > 0);
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_reused_buffer_is_registered_once_and_read_without_its_senders_progress() {
    Nic::new().isolate(|| {
        let (mut a, mut b, peer) = pair(INFINIBAND, &[("registration_cache_size", "1MiB")]);
        let strict = count("locked bytes") - count("relaxed bytes");
        let (start, buffers) = (
            count("locked bytes"),
            [9000, 170_000].map(|size| pattern(1, size)),
        );
        let mut room = vec![0; 170_000];
        let mut carry = |bytes: &[u8]| {
            let (before, room) = (count("registrations"), &mut room[..bytes.len()]);
            let message = Buffer::new(bytes.as_ptr(), bytes.len());
            let sent = unsafe { a.post_send(peer, 1, message, SendOptions::new()) };
            let received = unsafe {
                b.post_receive(Filter::tag(1), Buffer::new(room.as_mut_ptr(), room.len()))
            };
            b.wait_timeout(received.unwrap(), PATIENCE).unwrap();
            wait(&mut a, &mut b, sent).unwrap();
            same(room, bytes);
            count("registrations") - before
        };
        assert_eq!(
            [1, 1, 0, 0, 1].map(|at| carry(&buffers[at])),
            [2, 0, 1, 0, 0]
        );
        assert_eq!(carry(&buffers[1][5..20_000]), 0);
        // The cache keeps to its size, and to the buffers that were used last.
        let others = Vec::from_iter((0..12).map(|seed| pattern(seed, 170_000)));
        for other in &others {
            assert_eq!([carry(other), carry(&buffers[0])], [1, 0]);
            assert!(count("locked bytes") - start <= (1 << 20) + 170_000);
        }
        assert_eq!(count("locked bytes") - count("relaxed bytes"), strict);
        // Memory that peers write keeps the order of their writes.
        expose(&mut a, &mut b, peer, &room);
        assert_eq!(
            count("locked bytes") - count("relaxed bytes"),
            strict + 170_000
        );
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn peers_on_the_node_take_at_most_four_descriptors_and_those_on_the_nic_none() {
    let open = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    Nic::new().isolate(|| {
        // Both ends are in this process.
        for (lane, most) in [("shm", 2 * 4), ("verbs", 0)] {
            let mut config = Config::new();
            config
                .set("transports", lane)
                .set("verbs.receive_buffers", "32");
            if lane == "verbs" {
                config.set("net_devices", INFINIBAND);
            }
            let mut all = AllToAll::of(&[config], 9);
            let before = open();
            all.exchange(8, || {});
            // The model has two for this process.
            assert!(
                open() <= before + 36 * most + 2,
                "{lane}: {before}, {}",
                open()
            );
        }
    });
}

/// The payload that the worker has sent or fetched by the NIC.
fn on_nic(worker: &mut Worker) -> u64 {
    worker.counters()[&format!("lane.verbs/{INFINIBAND}.bytes")]
}

/// Sends `bytes` from `a`, and checks what `b` receives.
fn carry(a: &mut Worker, b: &mut Worker, peer: Endpoint, bytes: &[u8]) {
    let (mut room, message) = (
        vec![0; bytes.len()],
        Buffer::new(bytes.as_ptr(), bytes.len()),
    );
    let sent = unsafe { a.post_send(peer, 1, message, SendOptions::new()) };
    let received =
        unsafe { b.post_receive(Filter::tag(1), Buffer::new(room.as_mut_ptr(), room.len())) };
    wait(b, a, received).unwrap();
    wait(a, b, sent).unwrap();
    same(&room, bytes);
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_send_that_fails_leaves_its_buffer_closed_to_peers() {
    const SIZE: usize = 1 << 20;
    Nic::new().isolate(|| {
        let (mut a, mut b, peer) = pair(INFINIBAND, &[]);
        let (bytes, before) = (pattern(1, SIZE), count("readable bytes"));
        carry(&mut a, &mut b, peer, &bytes);
        assert_eq!(
            count("readable bytes"),
            before + SIZE as i64,
            "none is kept"
        );
        // The peer gets the key, and never receives.
        let message = Buffer::new(bytes.as_ptr(), SIZE);
        let sent = unsafe { a.post_send(peer, 2, message, SendOptions::new()) };
        carry(&mut a, &mut b, peer, b"behind it");
        a.force_close(peer).unwrap();
        fails(wait(&mut a, &mut b, sent), ErrorKind::Cancelled);
        assert_eq!(count("readable bytes"), before);
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_child_has_the_pages_of_a_sent_buffer_also_under_fork_protection() {
    const SIZE: usize = 1 << 20;
    for nic in [Nic::new(), Nic::new().lacks("fork")] {
        nic.isolate(|| {
            let (mut a, mut b, peer) = pair(INFINIBAND, &[]);
            let (bytes, copy, mut status) = (pattern(1, SIZE), pattern(1, SIZE), -1);
            carry(&mut a, &mut b, peer, &bytes);
            assert_eq!(on_nic(&mut b), SIZE as u64);
            // SAFETY: the child only reads memory and exits.
            unsafe {
                match libc::fork() {
                    0 => libc::_exit((bytes != copy).into()),
                    child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
                }
            }
            assert_eq!(status, 0, "the child's wait status");
        });
    }
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn after_a_fall_to_tcp_the_nic_gets_the_payload_back_and_the_next_endpoints_envelopes() {
    Nic::new().isolate(|| {
        lose(100);
        let settings = [
            ("transports", "verbs,tcp"),
            ("verbs.connect_timeout", "400ms"),
        ];
        let (mut a, mut b, peer) = pair(&format!("{INFINIBAND},lo"), &settings);
        let (bytes, start) = (pattern(1, 1 << 20), Instant::now());
        carry(&mut a, &mut b, peer, &bytes);
        assert_eq!(on_nic(&mut b), 0);
        lose(0);
        while on_nic(&mut b) == 0 {
            carry(&mut a, &mut b, peer, &bytes);
            assert!(start.elapsed() < PATIENCE, "the NIC is not tried again");
        }
        let by_nic = |a: &mut Worker, b: &mut Worker, peer| {
            let before = on_nic(a);
            carry(a, b, peer, &bytes[..3000]);
            on_nic(a) - before >= 3000
        };
        // One lane for all of an endpoint's envelopes is what keeps them in order.
        assert!(!by_nic(&mut a, &mut b, peer));
        let closed = a.close(peer);
        wait(&mut a, &mut b, closed).unwrap();
        let peer = a.connect(b.address()).unwrap();
        assert!(by_nic(&mut a, &mut b, peer));
    });
}
