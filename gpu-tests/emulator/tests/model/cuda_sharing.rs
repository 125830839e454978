//! Memory that crosses between real processes.

use std::fs::File;
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::process;

use memlane_emulator::Emulator;

use crate::calls::{IpcHandle, MIB, eventually, meet, open_handle, pattern, peek, swap};
use crate::cuda::{download, start, upload, uuid};

/// The properties of a pinned allocation or pool on device 0.
fn properties(handle_types: u32) -> [u32; 22] {
    let mut properties = [0; 22];
    properties[..3].copy_from_slice(&[1, handle_types, 1]);
    properties
}

fn export(address: usize) -> Result<IpcHandle, i32> {
    let mut handle = IpcHandle([0; 64]);
    match call!(cuIpcGetMemHandle(&raw mut handle, address)) {
        0 => Ok(handle),
        code => Err(code),
    }
}

fn open(handle: IpcHandle) -> Result<usize, i32> {
    open_handle("cuIpcOpenMemHandle_v2", handle, 1)
}

fn swap_descriptors(peer: &UnixStream, fd: usize) -> i32 {
    let mine = format!("{:32}", format!("/proc/{}/fd/{fd}", process::id()));
    let theirs = swap::<32>(peer, mine.as_bytes().try_into().unwrap());
    let file = File::open(str::from_utf8(&theirs).unwrap().trim());
    meet(peer);
    file.unwrap().into_raw_fd()
}

#[test]
fn an_import_keeps_the_old_bytes_after_its_address_is_reused() {
    let seeing = |mask| Emulator::cuda().env("CUDA_VISIBLE_DEVICES", mask);
    seeing("0").isolate_pair(&seeing("1"), |control, rank, peer| {
        start(0);
        assert_ne!(swap(&peer, uuid(0)), uuid(0));
        let mine = upload(&pattern(MIB, rank as u8));
        let handle = export(mine + 100).unwrap();
        assert_eq!(open(handle), Err(201));
        assert_eq!(control.take_misuse().len(), 1);

        let handle = IpcHandle(swap(&peer, handle.0));
        control.set("PEER_ACCESS", 0);
        assert_eq!(open(handle), Err(217));
        control.set("PEER_ACCESS", 1);
        let theirs = open(handle).unwrap();
        meet(&peer);
        ok!(cuMemFree_v2(mine));
        assert_eq!(upload(&vec![0; MIB]), mine);
        meet(&peer);

        assert!(download(theirs, MIB) == pattern(MIB, 1 - rank as u8));
        let report = control.report();
        assert_eq!([report.imported_bytes, report.ipc_bytes], [MIB as u64; 2]);
        ok!(cuIpcCloseMemHandle(theirs));
        assert_eq!(control.report().imported_bytes, 0);
        assert_eq!(open(handle), Err(1));
        meet(&peer);
    });
}

#[test]
fn another_process_releases_a_stream_through_device_memory() {
    Emulator::cuda().isolate_pair(&Emulator::cuda(), |_, _, peer| {
        start(0);
        let (flag, done) = (upload(&[0; 8]), get!(cuMemHostAlloc(8, 2)));
        let [waiting, writing] = [(); 2].map(|()| get!(cuStreamCreate(1)));
        ok!(cuStreamWaitValue64_v2(waiting, flag, 1_u64 << 40, 0));
        ok!(cuStreamWriteValue32_v2(waiting, done, 1, 0));
        let theirs = open(IpcHandle(swap(&peer, export(flag).unwrap().0))).unwrap();
        assert_ne!(peek(done), 1);
        meet(&peer);
        ok!(cuStreamWriteValue64_v2(writing, theirs, 1_u64 << 40, 0));
        eventually(|| peek(done) == 1);
        meet(&peer);
    });
}

#[test]
fn only_memory_made_for_it_can_be_exported() {
    Emulator::cuda().isolate(|_| {
        start(0);
        assert_eq!(export(get!(cuMemAllocManaged(8, 1))), Err(1));
        let pooled = get!(cuMemAllocAsync(8, 0));
        assert_eq!(export(pooled), Err(1));
        let mut out = [0_u8; 64];
        assert_eq!(call!(cuMemPoolExportPointer(out.as_mut_ptr(), pooled)), 1);
        let private = get!(cuMemCreate(2 * MIB, properties(0).as_ptr(), 0));
        assert_eq!(
            call!(cuMemExportToShareableHandle(
                out.as_mut_ptr(),
                private,
                1,
                0
            )),
            1
        );
    });
}

#[test]
fn one_range_spans_a_local_and_an_imported_allocation() {
    Emulator::cuda().isolate_pair(&Emulator::cuda(), |control, rank, peer| {
        start(0);
        let mine = get!(cuMemCreate(2 * MIB, properties(1).as_ptr(), 0));
        let fd = swap_descriptors(&peer, get!(cuMemExportToShareableHandle(mine, 1, 0)));
        let mut handles = [mine, get!(cuMemImportFromShareableHandle(fd, 1))];
        handles.rotate_left(rank);
        let base = get!(cuMemAddressReserve(8 * MIB, 0, 0, 0));
        for (index, handle) in handles.into_iter().enumerate() {
            ok!(cuMemMap(base + index * 2 * MIB, 2 * MIB, 0, handle, 0));
            ok!(cuMemRelease(handle));
        }
        assert_eq!(call!(cuMemsetD8_v2(base, 0, 1)), 1);
        assert!(control.take_misuse()[0].contains("access"));
        ok!(cuMemSetAccess(base, 4 * MIB, [1_u32, 0, 3].as_ptr(), 1));
        assert_eq!(get!(cuPointerGetAttribute(12, base)), 8 * MIB);
        assert_eq!(
            get!(cuPointerGetAttribute(19, base + 3 * MIB)),
            base + 2 * MIB
        );

        let bytes = pattern(2 * MIB, 5);
        if rank == 0 {
            ok!(cuMemcpyHtoD_v2(base + MIB, bytes.as_ptr(), 2 * MIB));
            ok!(cuStreamSynchronize(0));
        }
        meet(&peer);
        assert!(download(base + MIB, 2 * MIB) == bytes);
        assert_eq!(control.report().imported_bytes, 2 * MIB as u64);
        ok!(cuMemUnmap(base, 4 * MIB));
        ok!(cuMemAddressFree(base, 8 * MIB));
        let report = control.report();
        assert_eq!((report.imported_bytes, report.allocated_bytes), (0, 0));
    });
}

#[test]
fn an_exportable_pool_shares_its_pointers() {
    Emulator::cuda().isolate_pair(&Emulator::cuda(), |control, rank, peer| {
        start(0);
        let pool = get!(cuMemPoolCreate(properties(1).as_ptr()));
        let mine = get!(cuMemAllocFromPoolAsync(12, pool, 0));
        ok!(cuMemsetD32_v2(mine, 0x0101_0101 * (rank + 1), 3));
        ok!(cuStreamSynchronize(0));
        let mut data = [0_u8; 64];
        ok!(cuMemPoolExportPointer(data.as_mut_ptr(), mine));
        let fd = swap_descriptors(&peer, get!(cuMemPoolExportToShareableHandle(pool, 1, 0)));
        let imported = get!(cuMemPoolImportFromShareableHandle(fd, 1, 0));
        let theirs = get!(cuMemPoolImportPointer(imported, swap(&peer, data).as_ptr()));
        assert_eq!(download(theirs, 12), [2 - rank as u8; 12]);
        ok!(cuMemFreeAsync(theirs, 0));
        assert_eq!(control.report().imported_bytes, 0);
        meet(&peer);
    });
}
