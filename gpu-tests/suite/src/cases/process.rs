//! The application's process stays its own: its driver, its contexts and its exit.

use std::cell::RefCell;
use std::fmt::Debug;
use std::process::Command;
use std::{fs, mem, ptr, thread};

use memlane::PluginState;
use memlane_emulator::Control;

use crate::gpu::{Gpu, Kind, Memory, Vendor};
use crate::link::{LARGE, Link};
use crate::rank::{Rank, emulator};
use crate::{call, try_call};

cases! {
    host_traffic_neither_loads_nor_starts_the_driver: 2,
    host_data_moves_whether_or_not_the_driver_finds_a_device: 2,
    a_host_receiver_of_device_memory_starts_no_driver: 2,
    only_the_chosen_device_gets_a_context: 2,
    any_thread_can_call_and_keeps_its_context: 2,
    an_applications_own_context_is_used: 2,
    child_processes_do_not_disturb_traffic: 2,
    device_traffic_touches_no_signal: 2,
    device_traffic_leaves_no_descriptor_open_on_exec: 2,
    device_traffic_raises_no_floating_point_trap: 2,
    exit_without_cleaning_up_is_silent: 2,
    cleaning_up_in_a_late_exit_handler_is_silent: 2,
    cleaning_up_after_the_driver_has_shut_down_is_silent: 2,
    everything_is_returned_to_the_driver: 2,
}

fn driver_is_mapped() -> bool {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    [
        "/libcuda.so",
        "/libamdhip64.so",
        "/libhsa-runtime64.so",
        "/libgdrapi.so",
    ]
    .iter()
    .any(|name| maps.contains(name))
}

/// Uses the eager, IPC and staged routes, so that there is something of each to clean up.
fn use_every_route(link: &mut Link, gpu: Gpu) -> [Memory; 2] {
    let memories = [Kind::Device, Kind::Managed].map(|kind| gpu.allocate(kind, LARGE));
    for memory in &memories {
        (0..8).for_each(|seed| link.pass(memory, 0, 8, seed));
        link.pass_whole(memory, 9);
    }
    link.meet();
    memories
}

fn host_traffic_neither_loads_nor_starts_the_driver(rank: &mut Rank) {
    let (mut link, host, name) = (
        Link::new(rank, &[]),
        Memory::host(LARGE),
        rank.vendor.name(),
    );
    let mut plugins = link.context().plugins().iter();
    assert!(plugins.any(|plugin| plugin.name == name && plugin.state == PluginState::Loaded));
    let work = |link: &mut Link| {
        link.pass(&host, 0, 8, 1);
        link.pass_whole(&host, 2);
        link.context().plugin_facts(name);
        link.eager_limits();
    };
    work(&mut link);
    assert!(!driver_is_mapped());
    let gpu = Gpu::load(rank.vendor).unwrap();
    work(&mut link);
    assert!(driver_is_mapped());
    assert!(Control::current().is_none_or(|control| control.report().started == 0));
    if rank.vendor == Vendor::Cuda {
        const NOT_INITIALISED: i32 = 3;
        assert_eq!(try_call!(gpu, cuDeviceGetCount(&mut 0i32)), NOT_INITIALISED);
    }
    link.meet();
}

/// Without a device, the trial skips the plugin. Without a trial, the plugin meets the library.
fn host_data_moves_whether_or_not_the_driver_finds_a_device(rank: &mut Rank) {
    let mut links = [Link::new(rank, &[]), Link::new(rank, &[("trial", "no")])];
    let (host, name) = (Memory::host(LARGE), rank.vendor.name());
    let mut work = || links.iter_mut().for_each(|link| link.pass_whole(&host, 1));
    work();
    let gpu = Gpu::load(rank.vendor).unwrap();
    work();
    let started = match rank.vendor {
        Vendor::Cuda => try_call!(gpu, cuInit(0)) == 0,
        Vendor::Rocm => try_call!(gpu, hipInit(0)) == 0,
    };
    work();
    for (link, is_loaded) in links.iter_mut().zip([started, true]) {
        let report = link
            .context()
            .plugins()
            .iter()
            .find(|plugin| plugin.name == name)
            .unwrap();
        assert_eq!(
            report.state,
            if is_loaded {
                PluginState::Loaded
            } else {
                PluginState::Skipped
            },
            "{report}"
        );
        assert_eq!(link.context().devices(name).unwrap().is_empty(), !started);
        link.meet();
    }
}

fn a_host_receiver_of_device_memory_starts_no_driver(rank: &mut Rank) {
    let mut link = Link::new(rank, &[]);
    let memory = if link.sends {
        rank.gpu().allocate(Kind::Device, LARGE)
    } else {
        Memory::host(LARGE)
    };
    link.pass(&memory, 0, 8, 1);
    link.pass_whole(&memory, 2);
    assert_eq!(driver_is_mapped(), link.sends);
    link.meet();
}

fn only_the_chosen_device_gets_a_context(rank: &mut Rank) {
    let mut link = Link::new(rank, &[]);
    let last = Gpu::count(rank.vendor) - 1;
    link.pass_whole(&Memory::host(LARGE), 1);
    let library = Gpu::load(rank.vendor).unwrap();
    let has_context = |device: i32| {
        let mut active = 0i32;
        call!(
            library,
            cuDevicePrimaryCtxGetState(device, &mut 0u32, &raw mut active)
        );
        active != 0
    };
    assert!(rank.vendor != Vendor::Cuda || !(0..=last).any(has_context));
    let gpu = Gpu::open(rank.vendor, last);
    for &kind in rank.device_kinds() {
        link.pass_whole(&gpu.allocate(kind, LARGE), 2);
    }
    assert!(rank.vendor != Vendor::Cuda || !(0..last).any(has_context));
    assert!(Control::current().is_none_or(|control| control.report().contexts_created == 1));
    link.meet();
}

/// A new thread has no context; then it has another device's, if there is one.
fn any_thread_can_call_and_keeps_its_context(rank: &mut Rank) {
    let (first, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let gpu = Gpu::open(rank.vendor, Gpu::count(rank.vendor) - 1);
    for &kind in rank.device_kinds() {
        for (size, other) in [
            (8, None),
            (LARGE, None),
            (8, Some(first)),
            (LARGE, Some(first)),
        ] {
            let (memory, bytes) = (
                gpu.allocate(kind, size),
                crate::pattern::pattern(size as u64, size),
            );
            memory.write(
                0,
                &if link.sends {
                    bytes.clone()
                } else {
                    vec![0; size]
                },
            );
            thread::scope(|scope| {
                scope.spawn(|| {
                    other.inspect(Gpu::select);
                    let before = gpu.current();
                    link.transfer(memory.whole()).unwrap();
                    assert_eq!(gpu.current(), before);
                });
            });
            crate::pattern::assert_same(&memory.read(0, size), &bytes, kind);
        }
    }
    link.meet();
}

fn an_applications_own_context_is_used(rank: &mut Rank) {
    rank.needs_cuda();
    let mut link = Link::new(rank, &[]);
    for seed in [10, 20] {
        let gpu = Gpu::in_new_context();
        for kind in [Kind::Device, Kind::SharedVirtual] {
            let memory = gpu.allocate(kind, LARGE);
            link.pass(&memory, 0, 8, seed);
            link.pass_whole(&memory, seed + 1);
        }
        let mut primary_is_active = 0i32;
        call!(
            gpu,
            cuDevicePrimaryCtxGetState(0, &mut 0u32, &raw mut primary_is_active)
        );
        assert_eq!(primary_is_active, 0);
        link.meet();
        call!(gpu, cuCtxDestroy_v2(gpu.current()));
    }
}

fn child_processes_do_not_disturb_traffic(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    for memory in use_every_route(&mut link, gpu) {
        assert!(Command::new("true").status().unwrap().success());
        let mut status = -1;
        // SAFETY: the child only exits.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(0),
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        assert_eq!(status, 0);
        link.pass(&memory, 0, 8, 20);
        link.pass_whole(&memory, 21);
    }
    link.meet();
}

/// Starts Memlane and sends every kind of device memory. Whatever that has opened is open for as
/// long as the result lives.
fn use_every_kind(rank: &mut Rank, gpu: Gpu) -> (Link, Vec<Memory>) {
    let (mut link, mut memories) = (Link::new(rank, &[]), Vec::new());
    for &kind in rank.device_kinds() {
        let memory = gpu.allocate(kind, LARGE);
        (0..8).for_each(|seed| link.pass(&memory, 0, 8, seed));
        link.pass_whole(&memory, 9);
        memories.push(memory);
    }
    link.eager_limits();
    link.meet();
    (link, memories)
}

/// What `look` sees is the same before Memlane starts and while it has every route in use. A real
/// driver would make changes of its own.
fn stays_the_same<T: Debug + PartialEq>(rank: &mut Rank, look: fn() -> T) {
    emulator();
    let gpu = rank.gpu();
    let before = look();
    let (mut link, _memories) = use_every_kind(rank, gpu);
    assert_eq!(look(), before);
    link.meet();
}

fn device_traffic_touches_no_signal(rank: &mut Rank) {
    stays_the_same(rank, || {
        let handler = |signal| {
            // SAFETY: it only reads the action, into a struct for which zero is valid.
            unsafe {
                let mut action: libc::sigaction = mem::zeroed();
                libc::sigaction(signal, ptr::null(), &mut action);
                action.sa_sigaction
            }
        };
        let status = fs::read_to_string("/proc/thread-self/status").unwrap();
        let blocked = status.lines().find(|line| line.starts_with("SigBlk"));
        let handlers: Vec<_> = (1..=libc::SIGRTMAX()).map(handler).collect();
        (handlers, blocked.unwrap().to_owned())
    });
}

fn device_traffic_leaves_no_descriptor_open_on_exec(rank: &mut Rank) {
    stays_the_same(rank, || {
        let survives = |&fd: &i32| {
            // SAFETY: it only reads the flags of a descriptor, if there is one.
            let flags = unsafe { libc::fcntl(fd, libc::F_GETFD) };
            flags == 0
        };
        (0..1024).filter(survives).collect::<Vec<_>>()
    });
}

fn device_traffic_raises_no_floating_point_trap(rank: &mut Rank) {
    #[link(name = "m")]
    unsafe extern "C" {
        safe fn feenableexcept(exceptions: libc::c_int) -> libc::c_int;
    }
    emulator();
    let gpu = rank.gpu();
    // Invalid operations, divisions by zero and overflows. Most Arm cores cannot trap.
    let is_x86 = cfg!(target_arch = "x86_64");
    assert!(feenableexcept(if is_x86 { 0b1101 } else { 0b111 }) >= 0 || !is_x86);
    use_every_kind(rank, gpu);
}

fn exit_without_cleaning_up_is_silent(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let memories = use_every_route(&mut link, gpu);
    link.start_send(memories[0].whole()).unwrap();
    link.start_send(memories[0].part(0, 8)).unwrap();
    rank.swap(&[]);
    std::process::exit(0);
}

/// The handler is older than the driver's, so it runs after them, as a C++ static's destructor does.
fn cleaning_up_in_a_late_exit_handler_is_silent(rank: &mut Rank) {
    thread_local! {
        static LEFT: mem::ManuallyDrop<RefCell<Option<(Link, memlane::Allocation)>>> = const { mem::ManuallyDrop::new(RefCell::new(None)) };
    }
    extern "C" fn clean_up() {
        LEFT.with(|left| drop(left.take().expect("the case left it")));
    }
    // SAFETY: the function lives as long as the program.
    unsafe { libc::atexit(clean_up) };
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    mem::forget(use_every_route(&mut link, gpu));
    let allocation = link
        .context()
        .allocate(rank.vendor.name(), None, 100)
        .unwrap();
    LEFT.with(|left| left.replace(Some((link, allocation))));
}

fn cleaning_up_after_the_driver_has_shut_down_is_silent(rank: &mut Rank) {
    let control = emulator();
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    mem::forget(use_every_route(&mut link, gpu));
    control.shut_down();
    link.pass_whole(&Memory::host(LARGE), 1);
    link.meet();
}

fn everything_is_returned_to_the_driver(rank: &mut Rank) {
    let control = emulator();
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let levels = || {
        let now = control.report();
        [
            now.live_streams,
            now.live_events,
            now.pinned_bytes,
            now.imported_bytes,
        ]
    };
    let before = levels();
    use_every_route(&mut link, gpu);
    assert_ne!(levels(), before);
    drop(link);
    assert_eq!(levels(), before);
    let report = control.report();
    assert_eq!(
        report.calls("gdr_pin_buffer"),
        report.calls("gdr_unpin_buffer")
    );
}
