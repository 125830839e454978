//! Memory that is deregistered while a peer has it mapped. Rank 0 owns it, and watches its pages
//! through a mapping of its own that outlasts the handle.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use memlane::{Atomic, AtomicOp, Endpoint, ErrorKind, MemoryHandle, RemoteKey, Request};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::{Signal, WaitId, WaitIdOptions, waitid};
use rustix::thread::{MembarrierCommand, membarrier_query};

use crate::harness::*;

on_lanes! { [shm]
    it_waits_for_a_peer_that_is_stopped_inside_a_put: HOST,
    it_completes_when_a_peer_is_killed_inside_a_put: HOST,
    it_does_not_wait_for_a_peer_that_is_idle_or_stopped_between_puts: HOST,
    no_atomic_lands_after_it: HOST,
    no_atomic_lands_after_it_without_membarrier: HOST.after(seccomp::deny_membarrier),
    it_waits_for_the_peer_to_notice_if_membarrier_is_denied_after_the_allocation: HOST,
    a_key_that_is_opened_again_and_again_stays_mapped: HOST,
}

const SIZE: usize = 4 << 20;
/// A whole number of pages on any machine.
const TRAP: usize = 64 << 10;

/// Allocates, gives the key to the peer, and returns the watching key too.
fn share(rank: &mut Rank, length: usize) -> (MemoryHandle, RemoteKey) {
    let (handle, _) = rank.allocate("host", None, length).unwrap();
    let (packed, address) = (rank.pack_key(handle).unwrap(), rank.address().clone());
    let myself = rank.connect(&address).unwrap();
    rank.tell(&packed);
    (handle, rank.unpack_key(myself, &packed).unwrap())
}

fn contents(watch: &RemoteKey) -> Vec<u8> {
    unsafe { std::slice::from_raw_parts(watch.local_pointer().unwrap(), SIZE) }.into()
}

/// The pattern, with a page in its middle on which a reader stops until it gets SIGCONT.
fn source_with_a_trap() -> &'static [u8] {
    static PAGE: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn stop(_: libc::c_int) {
        unsafe {
            libc::raise(libc::SIGSTOP);
            libc::mprotect(PAGE.load(SeqCst) as _, TRAP, libc::PROT_READ);
        }
    }
    unsafe {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let start = mmap_anonymous(std::ptr::null_mut(), SIZE, access, MapFlags::PRIVATE).unwrap();
        let source = std::slice::from_raw_parts_mut(start.cast(), SIZE);
        source.copy_from_slice(&pattern(1, SIZE));
        PAGE.store(start as usize + SIZE / 2, SeqCst);
        libc::signal(libc::SIGSEGV, stop as *const () as usize);
        assert_eq!(
            libc::mprotect(PAGE.load(SeqCst) as _, TRAP, libc::PROT_NONE),
            0
        );
        source
    }
}

fn await_stop(rank: &Rank) {
    let pid = rank.child.as_ref().unwrap().pid();
    let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    assert!(
        waitid(WaitId::Pid(pid), options)
            .unwrap()
            .unwrap()
            .stopped()
    );
}

fn put_through_the_trap(rank: &mut Rank, peer: Endpoint) {
    let key = rank.key(peer);
    rank.quiet_barrier();
    rank.put(&key, key.address(), source_with_a_trap()).unwrap();
    fails(
        rank.put(&key, key.address(), b"too late"),
        ErrorKind::Access,
    );
    rank.quiet_barrier();
}

/// Returns once the deregistration has waited for a while, with the put half done.
fn deregister_in_mid_put(rank: &mut Rank) -> (Request, RemoteKey) {
    let (handle, watch) = share(rank, SIZE);
    rank.barrier();
    await_stop(rank);
    let found = contents(&watch);
    assert!(found != pattern(1, SIZE) && found != vec![0; SIZE]);
    let request = rank.deregister(handle).unwrap();
    let waited = rank.wait_timeout(request, Duration::from_millis(200));
    fails(waited, ErrorKind::TimedOut);
    // Nothing new begins meanwhile.
    fails(
        rank.put(&watch, watch.address(), b"too late"),
        ErrorKind::Access,
    );
    (request, watch)
}

fn it_waits_for_a_peer_that_is_stopped_inside_a_put(rank: &mut Rank, peer: Endpoint) {
    rank.settle(peer);
    if rank.index == 1 {
        return put_through_the_trap(rank, peer);
    }
    let (request, watch) = deregister_in_mid_put(rank);
    rank.child.as_ref().unwrap().signal(Signal::CONT);
    rank.succeeds(request);
    same(&contents(&watch), &pattern(1, SIZE));
    rank.barrier();
    same(&contents(&watch), &pattern(1, SIZE));
}

fn it_completes_when_a_peer_is_killed_inside_a_put(rank: &mut Rank, peer: Endpoint) {
    rank.settle(peer);
    if rank.index == 1 {
        return put_through_the_trap(rank, peer);
    }
    let (request, _watch) = deregister_in_mid_put(rank);
    // The end of the endpoint is not that of the put.
    let closing = rank.force_close(peer).unwrap();
    rank.succeeds(closing);
    let waited = rank.wait_timeout(request, Duration::from_millis(50));
    fails(waited, ErrorKind::TimedOut);
    let mut child = rank.child.take().unwrap();
    child.signal(Signal::KILL);
    rank.succeeds(request);
    child.reap();
}

fn it_does_not_wait_for_a_peer_that_is_idle_or_stopped_between_puts(
    rank: &mut Rank,
    peer: Endpoint,
) {
    rank.settle(peer);
    for is_stopped in [false, true] {
        if rank.index == 1 {
            let key = rank.key(peer);
            rank.put(&key, key.address(), &pattern(1, SIZE)).unwrap();
            rank.quiet_barrier();
            rank.quiet_barrier();
            fails(
                rank.put(&key, key.address(), b"too late"),
                ErrorKind::Access,
            );
            fails(rank.get(&key, key.address(), &mut [0]), ErrorKind::Access);
            rank.quiet_barrier();
            continue;
        }
        let (handle, watch) = share(rank, SIZE);
        rank.barrier();
        if is_stopped {
            rank.child.as_ref().unwrap().signal(Signal::STOP);
            await_stop(rank);
        }
        let request = rank.deregister(handle).unwrap();
        rank.test(request).expect("it is done at once").unwrap();
        rank.child.as_ref().unwrap().signal(Signal::CONT);
        rank.barrier();
        rank.barrier();
        same(&contents(&watch), &pattern(1, SIZE));
    }
}

/// The peer adds until it is refused. The sum at the completion must be all that it ever added.
fn no_atomic_lands_after_it(rank: &mut Rank, peer: Endpoint) {
    rank.settle(peer);
    for _ in 0..200 {
        if rank.index == 1 {
            let (key, mut added) = (rank.key(peer), 0);
            let refusal = loop {
                match rank.post_atomic(&key, key.address(), Atomic::u64(AtomicOp::Add, 1)) {
                    Ok(_) => added += 1,
                    refusal => break refusal,
                }
            };
            fails(refusal, ErrorKind::Access);
            rank.tell_number(added);
            continue;
        }
        let (handle, watch) = share(rank, 8);
        let sum = unsafe { AtomicU64::from_ptr(watch.local_pointer().unwrap().cast()) };
        while sum.load(SeqCst) == 0 {
            std::thread::sleep(Duration::from_micros(50));
        }
        let request = rank.deregister(handle).unwrap();
        rank.succeeds(request);
        assert_eq!(sum.load(SeqCst), rank.hear_number());
    }
}

fn no_atomic_lands_after_it_without_membarrier(rank: &mut Rank, peer: Endpoint) {
    no_atomic_lands_after_it(rank, peer);
}

/// The peer runs no fence of its own, and the owner can no longer run one for it.
fn it_waits_for_the_peer_to_notice_if_membarrier_is_denied_after_the_allocation(
    rank: &mut Rank,
    peer: Endpoint,
) {
    rank.settle(peer);
    if rank.index == 1 {
        let key = rank.key(peer);
        rank.put(&key, key.address(), &pattern(1, SIZE)).unwrap();
        rank.quiet_barrier();
        rank.quiet_barrier();
        return rank.barrier();
    }
    let has_barrier = membarrier_query().contains_command(MembarrierCommand::GlobalExpedited);
    let (handle, watch) = share(rank, SIZE);
    rank.barrier();
    seccomp::deny_membarrier();
    let request = rank.deregister(handle).unwrap();
    rank.wait_until(Some(Duration::from_millis(50)), |_| false);
    assert_eq!(rank.is_pending(request), has_barrier);
    rank.barrier();
    rank.succeeds(request);
    rank.barrier();
    same(&contents(&watch), &pattern(1, SIZE));
}

/// More keys than an allocation has hazard slots: all at once, and then one after another.
fn a_key_that_is_opened_again_and_again_stays_mapped(rank: &mut Rank, peer: Endpoint) {
    const KEYS: usize = 600;
    rank.settle(peer);
    if rank.index == 0 {
        share(rank, 8);
        return rank.barrier();
    }
    let (packed, mut kept) = (rank.hear(), Vec::new());
    for index in 0..2 * KEYS {
        let key = rank.unpack_key(peer, &packed).unwrap();
        rank.put(&key, key.address(), b"!").unwrap();
        kept.push(key);
        if index >= KEYS {
            kept.clear();
        }
    }
    assert_eq!(rank.counter("one_sided.mapped.bytes"), 2 * KEYS as u64);
    rank.barrier();
}
