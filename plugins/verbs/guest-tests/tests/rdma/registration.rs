//! When host memory is registered, copied or paged on demand.

use memlane::Buffer;

use crate::pair::{Pair, host, pattern, room, worker};
use crate::wrapper::{Restore, nic};

const LARGE: usize = 1 << 20;

#[test]
#[ignore = "rig: rdma-vm"]
fn a_large_message_between_registered_buffers_is_never_copied() {
    let mut pair = Pair::new();
    let (mut source, mut target) = (pattern(1, LARGE), vec![0; LARGE]);
    unsafe {
        pair.a.register(source.as_mut_ptr(), LARGE).unwrap();
        pair.b.register(target.as_mut_ptr(), LARGE).unwrap();
    }
    for length in [LARGE, 20_000, LARGE] {
        pair.carry(host(&source[..length]), room(&mut target[..length]));
    }
    assert!(source == target);
    assert_eq!(
        pair.counts("verbs.rdma_bytes"),
        [0, 2 * LARGE as u64 + 20_000]
    );
    // One registration on each side also rules out the bounce buffer.
    assert_eq!(pair.counts("verbs.registrations"), [1, 1]);
    assert!(
        pair.counts("verbs.copied_bytes")
            .iter()
            .all(|&bytes| bytes < 1000)
    );
}

#[test]
#[ignore = "rig: rdma-vm"]
fn other_host_memory_is_copied_or_registered_once_whichever_is_cheaper() {
    let mut pair = Pair::new();
    let before = pair.counts("verbs.messages")[0];
    for length in [0, 8, 4000] {
        pair.check(2, length);
    }
    assert_eq!(pair.counts("verbs.messages")[0], before + 3);
    pair.check(3, 50_000);
    assert_eq!(pair.counts("verbs.registrations"), [0, 0]);
    pair.check(4, LARGE);
    assert_eq!(pair.counts("verbs.registrations"), [1, 1]);
    assert_eq!(pair.counts("verbs.rdma_bytes"), [0, LARGE as u64]);
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_buffer_mapped_again_at_the_same_address_carries_its_new_bytes() {
    let map = |at: *mut u8| unsafe {
        let flags = libc::MAP_PRIVATE
            | libc::MAP_ANONYMOUS
            | if at.is_null() { 0 } else { libc::MAP_FIXED };
        libc::mmap(
            at.cast(),
            2 * LARGE,
            libc::PROT_READ | libc::PROT_WRITE,
            flags,
            -1,
            0,
        )
        .cast::<u8>()
    };
    let (mut pair, base) = (Pair::new(), map(std::ptr::null_mut()));
    for seed in 0..3 {
        assert_eq!(map(base), base);
        let (source, target) =
            unsafe { std::slice::from_raw_parts_mut(base, 2 * LARGE) }.split_at_mut(LARGE);
        source.copy_from_slice(&pattern(seed, LARGE));
        pair.carry(Buffer::new(base, LARGE), room(target));
        assert!(source == target);
    }
    assert_eq!(pair.counts("verbs.rdma_bytes")[1], 3 * LARGE as u64);
}

#[test]
#[ignore = "rig: rdma-vm"]
fn messages_beyond_the_ports_largest_are_cut() {
    let _restore = Restore;
    nic().max_message = Some(100_000);
    let mut pair = Pair::new();
    let before = pair.counts("verbs.signalled")[1];
    pair.check(1, LARGE);
    assert_eq!(pair.counts("verbs.rdma_bytes")[1], LARGE as u64);
    assert!(pair.counts("verbs.signalled")[1] >= before + 11);
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_nic_that_pages_on_demand_does_so_when_told_or_when_pinning_fails() {
    let _restore = Restore;
    for (paging, length, expected) in [
        ("auto", LARGE, 0),
        ("auto", 3 * LARGE, 2),
        ("always", LARGE, 2),
        ("never", 3 * LARGE, 0),
    ] {
        nic().paging = true;
        nic().pin_limit = 2 * LARGE;
        Pair::with(&[("verbs.on_demand_paging", paging)]).check(1, length);
        assert_eq!(
            std::mem::take(&mut nic().log),
            vec!["on demand"; expected],
            "{paging}"
        );
    }
}

/// Runs `part` in a child, as an ordinary user who may lock `bytes`.
fn with_locked_memory(bytes: u64, part: fn()) {
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let limit = libc::rlimit {
                rlim_cur: bytes,
                rlim_max: bytes,
            };
            let is_ordinary =
                libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) == 0 && libc::setuid(65534) == 0;
            libc::alarm(100);
            std::panic::set_hook(Box::new(|panic| {
                _ = std::io::Write::write_all(&mut std::io::stderr(), panic.to_string().as_bytes())
            }));
            libc::_exit(i32::from(
                !is_ordinary || std::panic::catch_unwind(part).is_err(),
            ));
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        assert_eq!(status, 0);
    }
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_low_memlock_limit_degrades_to_copying_or_is_named() {
    with_locked_memory(3 << 20, || {
        let mut pair = Pair::new();
        pair.check(1, 4 * LARGE);
        assert_eq!(pair.counts("fallback.register")[0], 1);
        let (bytes, mut target) = (pattern(2, 4 * LARGE), vec![0; 4 * LARGE]);
        let key = pair.expose(target.as_mut_ptr(), target.len());
        let put = unsafe { pair.a.post_put(&key, key.address(), host(&bytes)) }.unwrap();
        let flush = pair.a.post_flush(pair.to_b).unwrap();
        pair.wait(put).and(pair.wait(flush)).unwrap();
        assert!(target == bytes);
    });
    with_locked_memory(64 << 10, || {
        let error = worker("rxe0:1", &[]).err().unwrap().to_string();
        assert!(
            error.contains("RLIMIT_MEMLOCK is 64 KiB and this needs 129 KiB more"),
            "{error}"
        );
    });
}
