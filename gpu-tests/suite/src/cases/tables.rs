//! The promises of the plugins' tables that messages alone do not reach.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use memlane_cuda::Cuda;
use memlane_emulator::Control;
use memlane_plugin_api::abi::{Direction, Growable, HostTable};
use memlane_plugin_api::{CopyParams, Host, Memory as _, Name, Plugin, Region, Sharing};
use memlane_plugin_gpu::{self as gpu, Driver};
use memlane_rocm::Hip;

use crate::gpu::{Kind, Memory, Vendor};
use crate::pattern::{assert_same, pattern};
use crate::rank::Rank;
use crate::runner::NOTE;

const LENGTH: usize = 4 << 20;

/// Makes a case of each function that is generic over the driver.
macro_rules! for_either_driver {
    ($($name:ident: $processes:literal,)*) => {
        pub const CASES: &[super::Case] = &[$(super::Case {
            name: stringify!($name),
            processes: $processes,
            run: |rank| match rank.vendor {
                Vendor::Cuda => $name::<Cuda>(rank, &open()),
                Vendor::Rocm => $name::<Hip>(rank, &open()),
            },
        },)*];
    };
}

for_either_driver! {
    an_allocation_is_opened_once_however_often_it_is_imported: 2,
    a_reused_address_is_imported_while_the_old_import_is_open: 2,
    closing_an_import_leaves_its_neighbours_and_successors: 2,
    an_old_import_that_is_in_the_way_is_closed: 2,
    a_recreated_context_has_a_new_name: 1,
    pins_are_counted_and_leave_the_applications_alone: 1,
    entering_a_context_is_undone_by_leaving: 1,
    device_memory_is_prepared_for_a_nic: 1,
    streams_of_two_processes_hand_data_over_by_flags: 2,
}

fn open<D: Driver>() -> gpu::Gpu<D> {
    // SAFETY: an empty table offers nothing, so it cannot break a promise.
    Plugin::open(unsafe { Host::from_raw(&HostTable::EMPTY) }).unwrap()
}

fn region<D: Driver>(plugin: &gpu::Gpu<D>, memory: &Memory) -> Region {
    let found = plugin
        .classify(memory.address, memory.length as u64)
        .unwrap()
        .unwrap();
    let mut region = Region {
        flags: found.flags.into(),
        base: found.base,
        length: found.length,
        identity: found.identity,
        kind: Name::new(D::KINDS[found.kind as usize]),
        ..Region::EMPTY
    };
    plugin.describe_region(&mut region).unwrap();
    region
}

fn exportable(rank: &Rank) -> &'static [Kind] {
    match rank.vendor {
        Vendor::Cuda => &[Kind::Device, Kind::SharedVirtual, Kind::SharedPool],
        Vendor::Rocm => &[Kind::Device],
    }
}

fn an_allocation_is_opened_once_however_often_it_is_imported<D: Driver>(
    rank: &mut Rank,
    plugin: &gpu::Gpu<D>,
) {
    let gpu = rank.gpu();
    for &kind in exportable(rank) {
        let (memory, copy) = (
            gpu.allocate(kind, LENGTH),
            gpu.allocate(Kind::Device, LENGTH),
        );
        memory.write(0, &pattern(rank.index as u64, LENGTH));
        let export = plugin.export(&region(plugin, &memory)).unwrap();
        let (handle, near) = (rank.swap(&export.handle), region(plugin, &copy));
        let (first, second) = (
            plugin.import(&handle, &near).unwrap(),
            open::<D>().import(&handle, &near).unwrap(),
        );
        assert_eq!(first.base, second.base);
        assert_eq!(
            plugin.import(&export.handle, &near).unwrap().base,
            memory.address
        );
        // SAFETY: it is not used again.
        unsafe { plugin.close_import(&first) };
        gpu.start_copy(copy.address, second.base, LENGTH);
        assert_same(
            &copy.read(0, LENGTH),
            &pattern(1 - rank.index as u64, LENGTH),
            kind,
        );
        // SAFETY: as above.
        unsafe { plugin.close_import(&second) };
        rank.swap(&[]);
        plugin.release_export(export.id);
        drop(memory);
        assert!(
            plugin.import(&export.handle, &near).is_err(),
            "{kind:?} was freed"
        );
    }
    if let Some(report) = Control::current().map(|control| control.report()) {
        assert_eq!(
            report.calls("cuIpcOpenMemHandle") + report.calls("hipIpcOpenMemHandle"),
            1
        );
        assert_eq!(report.imported_bytes, 0);
    }
}

fn a_reused_address_is_imported_while_the_old_import_is_open<D: Driver>(
    rank: &mut Rank,
    plugin: &gpu::Gpu<D>,
) {
    let gpu = rank.gpu();
    let copy = gpu.allocate(Kind::Device, LENGTH);
    for &kind in exportable(rank) {
        let mut imports = Vec::new();
        for (seed, length) in (0..).zip([LENGTH, LENGTH, 1000, 1000, 3000, LENGTH]) {
            if rank.index == 0 {
                let memory = gpu.allocate(kind, length);
                memory.write(0, &pattern(seed, length));
                rank.swap(&plugin.export(&region(plugin, &memory)).unwrap().handle);
            } else {
                imports.push(plugin.import(&rank.hear(), &region(plugin, &copy)).unwrap());
                gpu.start_copy(copy.address, imports[seed as usize].base, length);
                assert_same(&copy.read(0, length), &pattern(seed, length), (kind, seed));
                rank.tell(&[]);
            }
        }
        // SAFETY: they are not used again.
        imports
            .iter()
            .for_each(|import| unsafe { plugin.close_import(import) });
    }
    rank.swap(&[]);
}

/// Some drivers refuse a handle while a mapping of the same addresses in its exporter is open.
/// Each import is read after the one before it was closed.
fn closing_an_import_leaves_its_neighbours_and_successors<D: Driver>(
    rank: &mut Rank,
    plugin: &gpu::Gpu<D>,
) {
    let gpu = rank.gpu();
    let copy = gpu.allocate(Kind::Device, LENGTH);
    for &kind in exportable(rank) {
        let (mut kept, mut previous) = (Vec::new(), None);
        for (seed, length) in (0..).zip([1000, 1000, LENGTH, LENGTH, 1000, LENGTH, 3000]) {
            if rank.index == 0 {
                let memory = gpu.allocate(kind, length);
                memory.write(0, &pattern(seed, length));
                rank.swap(&plugin.export(&region(plugin, &memory)).unwrap().handle);
                kept.extend((seed >= 3).then_some(memory));
            } else {
                let import = plugin.import(&rank.hear(), &region(plugin, &copy)).unwrap();
                if let Some(old) = previous.replace(import) {
                    // SAFETY: it is not used again.
                    unsafe { plugin.close_import(&old) };
                }
                gpu.start_copy(copy.address, import.base, length);
                assert_same(&copy.read(0, length), &pattern(seed, length), (kind, seed));
                rank.tell(&[]);
            }
        }
        // SAFETY: as above.
        previous.inspect(|last| unsafe { plugin.close_import(last) });
        rank.swap(&[]);
    }
}

fn an_old_import_that_is_in_the_way_is_closed<D: Driver>(rank: &mut Rank, plugin: &gpu::Gpu<D>) {
    const ALREADY_MAPPED: i32 = 208;
    let (control, gpu) = (crate::rank::emulator(), rank.gpu());
    let copy = gpu.allocate(Kind::Device, LENGTH);
    let near = region(plugin, &copy);
    let mut import = |seed| {
        let memory = gpu.allocate(Kind::Device, LENGTH);
        memory.write(0, &pattern(seed, LENGTH));
        let handle = rank.swap(&plugin.export(&region(plugin, &memory)).unwrap().handle);
        if seed == 2 {
            control.fail_once(
                rank.either("cuIpcOpenMemHandle", "hipIpcOpenMemHandle"),
                ALREADY_MAPPED,
                0,
            );
        }
        let import = plugin.import(&handle, &near).unwrap();
        rank.swap(&[]);
        (handle, import)
    };
    let ((old_handle, old), (_, new)) = (import(1), import(2));
    assert_eq!(control.report().imported_bytes, LENGTH as u64);
    assert!(
        plugin.import(&old_handle, &near).is_err(),
        "its memory was freed"
    );
    // SAFETY: it is not used again.
    unsafe { plugin.close_import(&old) };
    gpu.start_copy(copy.address, new.base, LENGTH);
    assert_same(&copy.read(0, LENGTH), &pattern(2, LENGTH), "the new import");
}

fn a_recreated_context_has_a_new_name<D: Driver>(rank: &mut Rank, plugin: &gpu::Gpu<D>) {
    let (gpu, pages) = (rank.gpu(), Memory::host(LENGTH));
    let doomed = std::mem::ManuallyDrop::new(gpu.allocate(Kind::Device, LENGTH));
    let old = region(plugin, &doomed);
    // SAFETY: the pages outlive the pins, and nothing uses them.
    unsafe {
        plugin
            .pin(old.context, pages.address, LENGTH as u64)
            .unwrap();
        let memory = gpu.reset().allocate(Kind::Device, LENGTH);
        let new = region(plugin, &memory);
        assert_ne!(new.context, old.context);
        assert_ne!(new.identity, old.identity);
        plugin
            .pin(new.context, pages.address, LENGTH as u64)
            .unwrap();
        plugin.unpin(old.context, pages.address).unwrap();
        assert!(plugin.classify(pages.address, 1).unwrap().is_some());
        plugin.unpin(new.context, pages.address).unwrap();
    }
}

fn pins_are_counted_and_leave_the_applications_alone<D: Driver>(
    rank: &mut Rank,
    plugin: &gpu::Gpu<D>,
) {
    let (gpu, pages) = (rank.gpu(), Memory::host(2 * LENGTH));
    let context = region(plugin, &gpu.allocate(Kind::Device, 1)).context;
    let (address, length) = (pages.address, LENGTH as u64);
    let is_pinned = |length| plugin.classify(address, length).unwrap().is_some();
    // SAFETY: the pages outlive the pins, and nothing uses them.
    unsafe {
        (0..2).for_each(|_| _ = plugin.pin(context, address, length).unwrap());
        assert!(
            !is_pinned(length + 1),
            "a range that goes on in ordinary pages is ordinary"
        );
        for still_pinned in [true, false] {
            plugin.unpin(context, address).unwrap();
            assert_eq!(is_pinned(length), still_pinned);
        }
        assert!(plugin.unpin(context, address).is_err());
    }
    crate::call!(
        gpu,
        cuMemHostRegister_v2(address, LENGTH, 3),
        hipHostRegister(address, LENGTH, 3)
    );
    // SAFETY: as above.
    unsafe {
        plugin.pin(context, address, length).unwrap();
        plugin.unpin(context, address).unwrap();
    }
    crate::call!(
        gpu,
        cuMemHostUnregister(address),
        hipHostUnregister(address)
    );
}

fn entering_a_context_is_undone_by_leaving<D: Driver>(rank: &mut Rank, plugin: &gpu::Gpu<D>) {
    let gpu = crate::gpu::Gpu::open(rank.vendor, crate::gpu::Gpu::count(rank.vendor) - 1);
    let (context, inside) = (
        region(plugin, &gpu.allocate(Kind::Device, 1)).context,
        gpu.current(),
    );
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let outside = gpu.current();
            plugin.enter(context).unwrap();
            assert_eq!(gpu.current(), inside);
            plugin.leave(context).unwrap();
            assert_eq!(gpu.current(), outside);
            assert!(plugin.leave(context).is_err() && plugin.enter(context + 100).is_err());
        });
    });
}

fn device_memory_is_prepared_for_a_nic<D: Driver>(rank: &mut Rank, plugin: &gpu::Gpu<D>) {
    let gpu = rank.gpu();
    let (memory, managed) = (
        gpu.allocate(Kind::Device, LENGTH),
        gpu.allocate(Kind::Managed, LENGTH),
    );
    let device = region(plugin, &memory);
    match plugin.prepare_dma(&device).unwrap() {
        Some((descriptor, offset)) => {
            // SAFETY: the descriptor is open.
            let flags = unsafe { libc::fcntl(descriptor.as_raw_fd(), libc::F_GETFD) };
            assert_eq!(flags, libc::FD_CLOEXEC);
            assert!(File::from(descriptor).metadata().unwrap().len() >= offset + LENGTH as u64);
        }
        None if Control::current().is_some() => assert_eq!(rank.vendor, Vendor::Rocm),
        None => println!("{NOTE}this driver exports no dma-buf"),
    }
    plugin.flush_dma(device.context).unwrap();
    if plugin.classify(managed.address, 1).unwrap().is_some() {
        assert!(
            plugin
                .prepare_dma(&region(plugin, &managed))
                .unwrap()
                .is_none()
        );
    }
}

/// A page that both ranks map.
fn shared_page(rank: &mut Rank) -> u64 {
    // SAFETY: the name is a C string, and the new descriptor is ours.
    let own =
        unsafe { File::from_raw_fd(libc::memfd_create(c"flags".as_ptr(), libc::MFD_CLOEXEC)) };
    own.set_len(4096).unwrap();
    let path = format!("/proc/{}/fd/{}", std::process::id(), own.as_raw_fd());
    let paths = [
        path.clone(),
        String::from_utf8(rank.swap(path.as_bytes())).unwrap(),
    ];
    let file = File::options()
        .read(true)
        .write(true)
        .open(&paths[rank.index])
        .unwrap();
    rank.swap(&[]);
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: it maps new pages.
    let page = unsafe {
        libc::mmap(
            std::ptr::null_mut(),
            4096,
            access,
            libc::MAP_SHARED,
            file.as_raw_fd(),
            0,
        )
    };
    assert_ne!(page, libc::MAP_FAILED);
    page as u64
}

/// What a stream-ordered exchange does: all rounds are enqueued up front, and neither host helps.
fn streams_of_two_processes_hand_data_over_by_flags<D: Driver>(
    rank: &mut Rank,
    plugin: &gpu::Gpu<D>,
) {
    const ROUNDS: u32 = 32;
    const PIECE: u64 = LENGTH as u64 / ROUNDS as u64;
    let (gpu, page) = (rank.gpu(), shared_page(rank));
    let (memory, mailbox) = (
        gpu.allocate(Kind::Device, LENGTH),
        gpu.allocate(Kind::Device, PIECE as usize),
    );
    memory.write(0, &pattern(rank.index as u64, LENGTH));
    let near = region(plugin, &mailbox);
    let theirs = plugin
        .import(&rank.swap(&plugin.export(&near).unwrap().handle), &near)
        .unwrap();
    let (context, stream) = (near.context, gpu.stream as *mut _);
    // SAFETY: all the memory outlives the stream's work, and the page is never unmapped.
    unsafe {
        let flags = plugin.pin(context, page, 4096).unwrap();
        let (start, full, empty) = (flags, flags + 64, flags + 128);
        let copy = |destination, source| {
            let direction = Direction::ON_DEVICE;
            let params = CopyParams {
                direction,
                destination,
                source,
                width: PIECE,
                ..CopyParams::EMPTY
            };
            plugin.stream_copy(context, stream, &params).unwrap();
        };
        plugin.stream_wait(context, stream, start, 1).unwrap();
        for round in 0..ROUNDS {
            let piece = memory.address + u64::from(round) * PIECE;
            if rank.index == 0 {
                plugin.stream_wait(context, stream, empty, round).unwrap();
                copy(theirs.base, piece);
                plugin
                    .stream_write(context, stream, full, round + 1)
                    .unwrap();
            } else {
                plugin
                    .stream_wait(context, stream, full, round + 1)
                    .unwrap();
                copy(piece, mailbox.address);
                plugin
                    .stream_write(context, stream, empty, round + 1)
                    .unwrap();
            }
        }
        let mark = plugin.mark(context, stream).unwrap();
        sleep(Duration::from_millis(20));
        assert!(
            !plugin.poll_mark(context, mark).unwrap(),
            "the stream is held"
        );
        rank.swap(&[]);
        let began = Instant::now();
        AtomicU32::from_ptr(page as *mut u32).store(1, Ordering::SeqCst);
        while !plugin.poll_mark(context, mark).unwrap() {
            std::thread::yield_now();
        }
        if rank.index == 1 && Control::current().is_none() {
            println!("{NOTE}a round takes {:.1?}", began.elapsed() / ROUNDS);
        }
        plugin.release_mark(context, mark);
        plugin.close_import(&theirs);
        rank.swap(&[]);
        plugin.unpin(context, page).unwrap();
    }
    assert_same(&memory.read(0, LENGTH), &pattern(0, LENGTH), "handed over");
}
