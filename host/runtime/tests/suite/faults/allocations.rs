//! Thousands of allocations under the usual limit on descriptors.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use memlane::{Endpoint, RemoteKey};
use rustix::process::Resource;

use super::limits::limit;
use crate::harness::*;

const FEW_DESCRIPTORS: cases::Case = HOST.after(|| limit(Resource::Nofile, Some(1024)));

on_lanes! { [shm]
    thousands_of_allocations_are_mapped_and_take_few_descriptors: FEW_DESCRIPTORS,
    a_freed_allocation_stays_readable_until_its_peer_lets_go: FEW_DESCRIPTORS,
    allocations_leave_descriptors_when_files_must_be_small: HOST,
}

fn allocation_files() -> Vec<PathBuf> {
    let descriptors = fs::read_dir("/proc/self/fd").unwrap();
    let is_allocation = |path: &PathBuf| {
        fs::read_link(path).is_ok_and(|file| file.to_string_lossy().contains("memlane-allocation"))
    };
    let paths = descriptors.map(|entry| entry.unwrap().path());
    paths.filter(is_allocation).collect()
}

fn mapped<'a>(key: &RemoteKey) -> &'a mut [u8] {
    let start = key.local_pointer().expect("it is mapped");
    unsafe { std::slice::from_raw_parts_mut(start, key.length() as usize) }
}

fn thousands_of_allocations_are_mapped_and_take_few_descriptors(rank: &mut Rank, peer: Endpoint) {
    const COUNT: u64 = 3000;
    rank.settle(peer);
    if rank.index == 1 {
        for number in 0..COUNT {
            let key = rank.key(peer);
            same(mapped(&key), &pattern(number, 100));
            rank.put(&key, key.address(), &pattern(!number, 100))
                .unwrap();
        }
        // Each mapping is one allocation and its hazard slots, and shows nothing of any other.
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let sizes = maps
            .lines()
            .filter(|line| line.contains("memlane-allocation"))
            .map(|line| {
                let mut ends = line
                    .split(['-', ' '])
                    .map(|end| usize::from_str_radix(end, 16).unwrap());
                ends.next().unwrap().abs_diff(ends.next().unwrap())
            });
        let page = rustix::param::page_size();
        assert_eq!(sizes.max(), Some(page + page.max(32 << 10)));
        return rank.barrier();
    }
    let blocks = Vec::from_iter((0..COUNT).map(|number| {
        let (handle, start) = rank.allocate("host", None, 100).unwrap();
        same(unsafe { std::slice::from_raw_parts(start, 100) }, &[0; 100]);
        let block = Block::on_host(start, 100);
        block.write(0, &pattern(number, 100));
        let key = rank.pack_key(handle).unwrap();
        rank.tell(&key);
        (handle, block)
    }));
    assert!(allocation_files().len() < 24);
    rank.barrier();
    for (number, (handle, block)) in (0..COUNT).zip(blocks) {
        same(&block.read(), &pattern(!number, 100));
        let request = rank.deregister(handle).unwrap();
        rank.succeeds(request);
    }
    assert!(allocation_files().is_empty());
}

fn a_freed_allocation_stays_readable_until_its_peer_lets_go(rank: &mut Rank, peer: Endpoint) {
    const SIZE: usize = 1 << 20;
    rank.pass(peer, 1, 8);
    if rank.index == 1 {
        let packed = rank.hear();
        let key = rank.unpack_key(peer, &packed).unwrap();
        rank.barrier();
        rank.barrier();
        same(mapped(&key), &pattern(1, SIZE));
        mapped(&key).fill(0xff);
        drop(key);
        rank.wait_until(Some(std::time::Duration::from_millis(50)), |_| false);
        rank.barrier();
        rank.barrier();
        assert_eq!(
            rank.unpack_key(peer, &packed).unwrap().local_pointer(),
            None
        );
        return rank.barrier();
    }
    let allocate = |rank: &mut Rank| {
        let (handle, start) = rank.allocate("host", None, SIZE).unwrap();
        (handle, Block::on_host(start, SIZE))
    };
    let free = |rank: &mut Rank, handle| {
        let request = rank.deregister(handle).unwrap();
        rank.succeeds(request);
    };
    let in_use = || -> u64 {
        let files = allocation_files().into_iter();
        files
            .map(|file| fs::metadata(file).unwrap().blocks() * 512)
            .sum()
    };
    let kept = Vec::from_iter((0..40).map(|_| allocate(rank)));
    assert!(
        allocation_files().len() < kept.len(),
        "the next is in a pool"
    );
    let (before, (handle, block)) = (in_use(), allocate(rank));
    block.write(0, &pattern(1, SIZE));
    let key = rank.pack_key(handle).unwrap();
    rank.tell(&key);
    rank.barrier();
    free(rank, handle);
    let (next, start) = rank.allocate("host", None, SIZE).unwrap();
    rank.barrier();
    rank.barrier();
    same(
        unsafe { std::slice::from_raw_parts(start, SIZE) },
        &vec![0; SIZE],
    );
    // Progress alone gives the first one back. The check above has filled the second.
    while in_use() >= before + 3 * SIZE as u64 / 2 {
        rank.wait_for_activity(Some(std::time::Duration::from_millis(10)));
    }
    free(rank, next);
    assert!(in_use() < before + SIZE as u64 / 2);
    rank.barrier();
    rank.barrier();
}

fn allocations_leave_descriptors_when_files_must_be_small(rank: &mut Rank, peer: Endpoint) {
    rank.settle(peer);
    limit(Resource::Nofile, Some(256));
    limit(Resource::Fsize, Some(64 << 10));
    for _ in 0..1000 {
        rank.allocate("host", None, 100).unwrap();
    }
    assert!(allocation_files().len() <= 64);
    rank.pass(peer, 1, 100);
}
