//! Device memory whose plugin is not in use is refused with the reason, and host memory still moves.

use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::sync::mpsc::channel;
use std::time::Duration;
use std::{fs, thread};

use memlane::{Buffer, ErrorKind, PluginState};

use crate::gpu::{Kind, Memory};
use crate::link::{LARGE, Link};
use crate::rank::{Rank, emulator};

cases! {
    memory_of_an_excluded_plugin_is_refused: 1,
    memory_of_an_excluded_plugin_is_refused_when_the_driver_loads_later: 1,
    host_messages_ask_the_loader_nothing_until_the_driver_loads: 1,
    memory_of_a_truncated_plugin_is_refused: 1,
    memory_of_a_plugin_without_a_manifest_is_refused: 1,
}

/// Every call that takes a pointer says `reason`. A real AMD GPU may let the CPU reach its memory.
fn assert_refused(rank: &Rank, link: &mut Link, reason: &str) {
    if rank.either(false, true) {
        emulator();
    }
    let gpu = rank.gpu();
    let (device, host) = (gpu.allocate(Kind::Device, LARGE), Memory::host(LARGE));
    let strided = Buffer::strided(device.pointer(1), 8, 100, 50).unwrap();
    let results = [
        link.start_send(device.part(3, 1)).map(drop),
        link.start_send(device.whole()).map(drop),
        link.start_send(strided).map(drop),
        link.start_receive(device.part(0, 64)).map(drop),
        // SAFETY: the memory outlives the worker's use of it.
        unsafe { link.register(device.pointer(0), LARGE) }.map(drop),
        link.context().query_memory(device.pointer(0), 8).map(drop),
    ];
    for result in results {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        for part in [&format!("plugin {}", rank.vendor.name()), reason] {
            assert!(error.message().contains(part), "{error}");
        }
    }
    for kind in [Kind::Host, Kind::Pinned] {
        link.pass_locally(&gpu.allocate(kind, 8), &host, 1);
        link.pass_locally(&host, &gpu.allocate(kind, LARGE), 2);
    }
}

fn without_the_plugin(rank: &Rank) -> Link {
    Link::to_itself(&[("plugins", &format!("^{}", rank.vendor.name()))])
}

fn memory_of_an_excluded_plugin_is_refused(rank: &mut Rank) {
    rank.gpu();
    assert_refused(rank, &mut without_the_plugin(rank), "excluded by");
}

/// Until then no pointer is examined, so even one that leads nowhere passes for host memory.
fn assert_unexamined(link: &Link) {
    let nowhere = std::ptr::without_provenance(8);
    let found = link.context().query_memory(nowhere, 8).unwrap();
    assert_eq!(found.kind, "host");
}

fn memory_of_an_excluded_plugin_is_refused_when_the_driver_loads_later(rank: &mut Rank) {
    let mut link = without_the_plugin(rank);
    link.pass_locally(&Memory::host(8), &Memory::host(8), 1);
    assert_unexamined(&link);
    assert_refused(rank, &mut link, "excluded by");
}

/// Runs `work` while it holds the lock that any question to the loader takes.
fn holding_the_loader(mut work: &mut dyn FnMut()) {
    unsafe extern "C" fn run(_: *mut libc::dl_phdr_info, _: usize, work: *mut c_void) -> c_int {
        // SAFETY: it is the argument below.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() };
        1
    }
    // SAFETY: the callback goes with its argument, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(run), (&raw mut work).cast()) };
}

fn host_messages_ask_the_loader_nothing_until_the_driver_loads(rank: &mut Rank) {
    let mut link = without_the_plugin(rank);
    let [from, to] = [(); 2].map(|()| Memory::host(8));
    link.pass_locally(&from, &to, 1);
    let ((held, is_held), (done, is_done)) = (channel(), channel());
    let holder = thread::spawn(move || {
        let mut is_in_time = false;
        holding_the_loader(&mut || {
            _ = held.send(());
            is_in_time = is_done.recv_timeout(Duration::from_secs(10)).is_ok();
        });
        is_in_time
    });
    is_held.recv().unwrap();
    link.pass_locally(&from, &to, 2);
    _ = done.send(());
    assert!(holder.join().unwrap(), "a message waited for the loader");
}

/// A worker that finds only the first `length` bytes of the vendor's plugin.
fn with_cut_plugin(rank: &Rank, length: usize) -> Link {
    let name = rank.vendor.name();
    let file = |link: &Link| -> (PathBuf, PluginState) {
        let mut plugins = link.context().plugins().iter();
        let plugin = plugins.find(|plugin| plugin.name == name).unwrap();
        (plugin.path.clone().unwrap(), plugin.state)
    };
    let (whole, folder) = (
        file(&without_the_plugin(rank)).0,
        tempfile::tempdir().unwrap(),
    );
    let cut = folder.path().join(whole.file_name().unwrap());
    fs::write(cut, &fs::read(whole).unwrap()[..length]).unwrap();
    let path = folder.path().to_str().unwrap();
    let link = Link::to_itself(&[("plugin_path", path), ("log", "error")]);
    assert_eq!(file(&link).1, PluginState::Rejected);
    link
}

fn memory_of_a_truncated_plugin_is_refused(rank: &mut Rank) {
    let mut link = with_cut_plugin(rank, 64 << 10);
    assert_unexamined(&link);
    assert_refused(rank, &mut link, "truncated");
}

fn memory_of_a_plugin_without_a_manifest_is_refused(rank: &mut Rank) {
    assert_refused(rank, &mut with_cut_plugin(rank, 0), "rejected");
}
