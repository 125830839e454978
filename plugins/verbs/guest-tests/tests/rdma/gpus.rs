//! Emulated GPU memory over verbs: staged on plain soft-RoCE, and direct through the wrapper.

use memlane::{Allocation, Buffer, RemoteAccess, Worker};
use memlane_emulator::Emulator;

use crate::pair::{Pair, host, pattern, room};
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
