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
fn without_the_cache_host_memory_is_copied_or_pinned_in_pieces_whichever_is_cheaper() {
    let mut pair = Pair::with(&[("registration_cache_size", "0")]);
    let before = pair.counts("verbs.messages")[0];
    for length in [0, 8, 4000] {
        pair.check(2, length);
    }
    assert_eq!(pair.counts("verbs.messages")[0], before + 3);
    pair.check(3, 50_000);
    assert_eq!(pair.counts("verbs.registrations"), [0, 0]);
    pair.check(4, 5 * LARGE);
    assert_eq!(pair.counts("verbs.registrations"), [1, 3]);
    assert_eq!(pair.counts("verbs.rdma_bytes"), [0, 5 * LARGE as u64]);
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_buffer_is_registered_once_and_never_shows_pages_that_it_has_lost() {
    const SIZE: usize = 128 << 10;
    const ACCESS: i32 = libc::PROT_READ | libc::PROT_WRITE;
    fn map(at: *mut u8, flags: i32, fd: i32) -> *mut u8 {
        let fixed = if at.is_null() { 0 } else { libc::MAP_FIXED };
        unsafe { libc::mmap(at.cast(), 2 * SIZE, ACCESS, flags | fixed, fd, 0) }.cast()
    }
    fn private(at: *mut u8) -> *mut u8 {
        map(at, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)
    }
    let (mut pair, mut seed) = (Pair::new(), 0);
    // Returns how many registrations two messages within the range took.
    let mut carry = |base: *mut u8| {
        let before = pair.counts("verbs.registrations");
        for _ in 0..2 {
            seed += 1;
            let (source, target) =
                unsafe { std::slice::from_raw_parts_mut(base, 2 * SIZE) }.split_at_mut(SIZE);
            source.copy_from_slice(&pattern(seed, SIZE));
            target.fill(0);
            pair.carry(Buffer::new(base, SIZE), room(target));
            assert!(source == target, "message {seed}");
        }
        let after = pair.counts("verbs.registrations");
        [after[0] - before[0], after[1] - before[1]]
    };
    let base = private(std::ptr::null_mut());
    assert_eq!(carry(base), [1, 1]);
    unsafe {
        assert_eq!(carry(private(base)), [1, 1]);
        libc::munmap(base.cast(), 2 * SIZE);
        assert_eq!(carry(private(base)), [1, 1]);
        libc::madvise(base.add(SIZE - 4096).cast(), 4096, libc::MADV_DONTNEED);
        assert_eq!(carry(base), [1, 0]);
        let (other, moving) = (
            private(std::ptr::null_mut()),
            libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED,
        );
        let leaving = moving | libc::MREMAP_DONTUNMAP;
        assert_eq!(
            libc::mremap(base.cast(), 2 * SIZE, 2 * SIZE, leaving, other),
            other.cast()
        );
        assert_eq!(carry(base), [1, 1]);
        assert_eq!(
            libc::mremap(other.cast(), 2 * SIZE, 2 * SIZE, moving, base),
            base.cast()
        );
        assert_eq!(carry(base), [1, 1]);

        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::pause();
        }
        let forked = carry(base);
        libc::kill(child, libc::SIGKILL);
        libc::waitpid(child, std::ptr::null_mut(), 0);
        assert_eq!(forked, [0, 0]);

        // This thread's `malloc` has an arena of its own.
        libc::sbrk(4096 - libc::sbrk(0) as isize % 4096);
        for _ in 0..2 {
            assert_eq!(carry(libc::sbrk(2 * SIZE as isize).cast()), [1, 1]);
            libc::sbrk(-2 * SIZE as isize);
        }

        // A file loses its pages without any event.
        let file = libc::memfd_create(c"buffer".as_ptr(), libc::MFD_CLOEXEC);
        let shared = map(base, libc::MAP_SHARED, file);
        for _ in 0..2 {
            libc::ftruncate(file, 0);
            libc::ftruncate(file, 2 * SIZE as i64);
            assert_eq!(carry(shared), [0, 0]);
        }
        libc::close(file);
    }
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
