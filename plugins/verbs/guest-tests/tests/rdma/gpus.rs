//! Emulated GPU memory over verbs: staged on plain soft-RoCE, and direct through the wrapper.

use std::sync::mpsc::channel;

use memlane::{Allocation, Buffer, Context, Group, HaloMethod, HaloOptions, HaloSegment};
use memlane::{RemoteAccess, Worker};
use memlane_emulator::Emulator;

use crate::pair::{Pair, host, pattern, ports, room, worker};
use crate::wrapper::nic;

const LANES: (&str, &str) = ("transports", "verbs,cuda_copy");
const LARGE: usize = (1 << 20) + 3;

fn on_gpu(worker: &Worker, kind: &str, bytes: &[u8]) -> Allocation {
    let mut allocation = worker.context().allocate(kind, None, bytes.len()).unwrap();
    allocation.write(0, bytes).unwrap();
    allocation
}

fn contents(allocation: &Allocation) -> Vec<u8> {
    let mut bytes = vec![0; allocation.len()];
    allocation.read(0, &mut bytes).unwrap();
    bytes
}

/// Sends between two new allocations, and frees them.
fn check(pair: &mut Pair, kind: &str, seed: usize, length: usize) {
    let bytes = pattern(seed, length);
    let (source, target) = (
        on_gpu(&pair.a, kind, &bytes),
        on_gpu(&pair.b, kind, &vec![0; length]),
    );
    pair.carry(source.buffer(), target.buffer());
    assert!(contents(&target) == bytes, "{length} bytes of {kind}");
}

/// Puts from one allocation into the peer's, and gets that back into a third.
fn put_and_get(pair: &mut Pair, target: *mut u8) {
    let bytes = pattern(9, LARGE);
    let (source, back) = (
        on_gpu(&pair.a, "cuda", &bytes),
        on_gpu(&pair.a, "cuda", &vec![0; LARGE]),
    );
    let key = pair.expose(target, LARGE);
    let put = unsafe { pair.a.post_put(&key, key.address(), source.buffer()) }.unwrap();
    pair.a.fence(pair.to_b).unwrap();
    let get = unsafe { pair.a.post_get(&key, key.address(), back.buffer()) }.unwrap();
    pair.wait(put).and(pair.wait(get)).unwrap();
    assert!(contents(&back) == bytes);
}

#[test]
#[ignore = "rig: rdma-vm"]
fn gpu_buffers_are_staged_where_the_nic_cannot_register_them() {
    Emulator::cuda().isolate(|_| {
        let mut pair = Pair::with(&[LANES]);
        for (kind, length) in [
            ("cuda", 8),
            ("cuda", 20_000),
            ("cuda", LARGE),
            ("cuda-managed", LARGE),
        ] {
            check(&mut pair, kind, length, length);
        }
        assert!(pair.counts("fallback.register")[0] > 0);

        // From the host, the NIC reads into staging memory, which is registered once.
        let (bytes, mut back) = (pattern(5, LARGE), vec![0; LARGE]);
        let target = on_gpu(&pair.b, "cuda", &back);
        let before = pair.counts("verbs.registrations")[1];
        pair.carry(host(&bytes), target.buffer());
        pair.carry(host(&bytes), target.buffer());
        assert_eq!(pair.counts("verbs.registrations")[1], before + 1);
        assert_eq!(pair.counts("verbs.rdma_bytes")[1], 2 * LARGE as u64);
        pair.carry(Buffer::new(target.as_ptr(), LARGE), room(&mut back));
        assert!(back == bytes);

        put_and_get(&mut pair, target.as_ptr());
        put_and_get(&mut pair, back.as_mut_ptr());
    });
}

#[test]
#[ignore = "rig: rdma-vm"]
fn gpudirect_takes_dmabuf_then_peer_memory_and_never_a_stale_key() {
    // The emulated GPU does not order the NIC's writes itself, so it needs a flush.
    Emulator::cuda().isolate(|control| {
        let mut pair = Pair::with(&[LANES, ("strict_routes", "true")]);
        nic().peer_memory = true;
        for (seed, way) in [(1, "dma-buf"), (2, "dma-buf"), (3, "peer memory")] {
            nic().dmabuf = way == "dma-buf";
            // Each round's allocations have the addresses of the last round's.
            let bytes = pattern(seed, LARGE);
            let (source, target) = (
                on_gpu(&pair.a, "cuda", &bytes),
                on_gpu(&pair.b, "cuda", &vec![0; LARGE]),
            );
            let before = control.report();
            for _ in 0..2 {
                pair.carry(source.buffer(), target.buffer());
            }
            let after = control.report();
            assert_eq!(after.copies, before.copies);
            assert_eq!(
                after.calls("cuFlushGPUDirectRDMAWrites")
                    - before.calls("cuFlushGPUDirectRDMAWrites"),
                2
            );
            assert_eq!(std::mem::take(&mut nic().log), [way; 2]);
            assert!(contents(&target) == bytes);
        }
        nic().dmabuf = true;
        let target = on_gpu(&pair.b, "cuda", &vec![0; LARGE]);
        put_and_get(&mut pair, target.as_ptr());
        assert_eq!(
            pair.counts("verbs.rdma_bytes"),
            [2 * LARGE as u64, 6 * LARGE as u64]
        );
    });
}

#[test]
#[ignore = "rig: rdma-vm"]
fn an_offer_of_restricted_gpu_memory_opens_only_its_message_to_the_nic() {
    const PART: usize = 100_001;
    Emulator::cuda().isolate(|_| {
        let mut pair = Pair::with(&[LANES, ("strict_routes", "true")]);
        nic().dmabuf = true;
        let bytes = pattern(1, LARGE);
        let (source, target) = (
            on_gpu(&pair.a, "cuda", &bytes),
            on_gpu(&pair.b, "cuda", &vec![0; PART]),
        );
        let part = |offset| Buffer::new(source.as_ptr().wrapping_add(offset), PART);
        let opens = |pair: &mut Pair, buffer, offset: usize| {
            pair.carry(buffer, target.buffer());
            assert!(contents(&target) == bytes[offset..][..PART]);
            std::mem::take(&mut nic().readable)
        };
        assert_eq!(opens(&mut pair, part(5), 5).len(), 1);
        assert_eq!(
            opens(&mut pair, part(7), 7),
            [],
            "one registration serves all parts"
        );
        let handle = unsafe {
            pair.a
                .register_restricted(source.as_ptr(), LARGE, RemoteAccess::Write)
        };
        let handle = handle.unwrap();
        for buffer in [part(9).with_handle(handle), part(9), part(9)] {
            assert_eq!(opens(&mut pair, buffer, 9), [PART]);
        }
    });
}

/// Calls the emulated driver, as an application's kernels and copies would.
fn driver<F>(name: &std::ffi::CStr) -> F {
    unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        std::mem::transmute_copy(&libc::dlsym(library, name.as_ptr()))
    }
}

/// One rank's rounds with the other, whose items grow. Returns the method, and whether it blocks.
fn exchange(context: &Context, mut group: Group) -> (HaloMethod, bool) {
    const COUNTS: [usize; 2] = [3, 5000];
    type Copy = unsafe extern "C" fn(*const u8, *const u8, usize) -> i32;
    let (me, items) = (group.rank(), COUNTS.iter().sum::<usize>());
    let _current = context.allocate("cuda", None, 1).unwrap();
    unsafe {
        let mut primary = 0;
        driver::<unsafe extern "C" fn(*mut usize, i32) -> i32>(c"cuDevicePrimaryCtxRetain")(
            &mut primary,
            0,
        );
        assert_eq!(
            driver::<unsafe extern "C" fn(usize) -> i32>(c"cuCtxSetCurrent")(primary),
            0
        );
    }
    let segments = COUNTS.map(|count| HaloSegment::new(1 - me, count));
    let options = HaloOptions::new().memory("cuda", None);
    let mut halo = group.halo(&segments, &segments, &options).unwrap();
    for (round, size) in [8, 8, 3, 40, 40].into_iter().enumerate() {
        let (packed, mut got) = (pattern(2 * round + me, items * size), vec![0; items * size]);
        unsafe {
            let send = halo.send_buffer(size).unwrap();
            assert_eq!(
                driver::<Copy>(c"cuMemcpyHtoD_v2")(send, packed.as_ptr(), packed.len()),
                0
            );
            halo.start_on(size, std::ptr::null_mut()).unwrap();
            // The ranks share the null stream, where no wait may get ahead of the other's start.
            group.barrier().unwrap();
            halo.wait_on(std::ptr::null_mut()).unwrap();
            let received = halo.receive_buffer().unwrap();
            assert_eq!(
                driver::<Copy>(c"cuMemcpyDtoH_v2")(got.as_mut_ptr(), received, got.len()),
                0
            );
        }
        halo.check().unwrap();
        assert!(got == pattern(2 * round + 1 - me, got.len()), "{round}");
    }
    let report = halo.routes().unwrap();
    (report.routes[0].method, report.blocking.is_some())
}

#[test]
#[ignore = "rig: rdma-vm"]
fn device_halos_are_put_by_the_nic_where_it_has_their_buffers_and_its_writes_are_seen() {
    let cases = [
        (true, false, HaloMethod::Put),
        (false, false, HaloMethod::Staged),
        (true, true, HaloMethod::Staged),
    ];
    check_halos(false, &cases);
}

#[test]
#[ignore = "rig: rdma-vm"]
fn device_halos_on_streams_are_put_by_the_nic_if_the_gpu_orders_its_writes() {
    check_halos(true, &[(true, true, HaloMethod::Put)]);
}

/// A process asks a GPU only once whether it orders a NIC's writes.
fn check_halos(is_ordered: bool, cases: &[(bool, bool, HaloMethod)]) {
    Emulator::cuda().isolate(|control| {
        for &(dmabuf, on_streams, expected) in cases {
            nic().dmabuf = dmabuf;
            control.set("RDMA_ORDERING", u8::from(is_ordered));
            let streams = on_streams.to_string();
            let contexts = ports().map(|port| {
                let worker = worker(&port, &[LANES, ("halo_streams", &streams)]);
                worker.unwrap().context().clone()
            });
            let [(to_0, at_0), (to_1, at_1)] = [(); 2].map(|()| channel::<Vec<u8>>());
            let before = control.report();
            std::thread::scope(|scope| {
                for (rank, (tell, hear)) in [(to_1, at_0), (to_0, at_1)].into_iter().enumerate() {
                    let context = &contexts[rank];
                    let allgather = move |mine: &[u8], all: &mut [u8]| {
                        tell.send(mine.into()).unwrap();
                        let mut parts = [mine.into(), hear.recv().unwrap()];
                        parts.rotate_left(rank);
                        all.copy_from_slice(&parts.concat());
                        Ok(())
                    };
                    scope.spawn(move || {
                        let group = Group::new(context, rank, 2, allgather).unwrap();
                        assert_eq!(exchange(context, group), (expected, !on_streams));
                    });
                }
            });
            let after = control.report();
            if expected == HaloMethod::Put {
                let flushes =
                    |report: &memlane_emulator::Report| report.calls("cuFlushGPUDirectRDMAWrites");
                assert_eq!(flushes(&after) > flushes(&before), !is_ordered);
                // Only the test's own: two on each rank in each round.
                assert_eq!(after.copies - before.copies, 20);
            }
        }
    });
}
