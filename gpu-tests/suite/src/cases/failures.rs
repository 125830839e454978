//! When the driver, a kernel or a peer fails, every request ends: with its bytes, or with the cause.

use memlane::ErrorKind;
use memlane_emulator::Control;

use crate::call;
use crate::gpu::{Kind, Memory};
use crate::link::{LARGE, Link};
use crate::pattern::{assert_same, pattern};
use crate::rank::{Rank, emulator};

cases! {
    a_kernel_fault_in_the_sender_fails_both_sides: 2,
    a_kernel_fault_in_the_receiver_fails_both_sides: 2,
    a_kernel_fault_fails_copies_that_are_running: 1,
    a_kernel_fault_fails_a_send_that_waits_for_its_stream: 1,
    every_sticky_error_of_cudas_is_called_asynchronous: 1,
    a_request_does_not_fail_while_its_copy_runs: 1,
    failed_exports_imports_and_pins_fall_back: 2,
    any_failing_driver_call_gives_right_bytes_or_an_error: 1,
    the_death_of_a_peer_fails_device_requests: 2,
}

const ILLEGAL_ADDRESS: i32 = 700;
const UNKNOWN: i32 = 999;

fn assert_asynchronous(error: &memlane::Error) {
    assert!(error.message().contains("asynchronous"), "{error}");
    assert!(error.message().contains("(700)"), "{error}");
}

/// The host side is the other rank's, so that the faulted device has to copy.
fn kernel_fault(rank: &mut Rank, faulty: usize) {
    if Control::current().is_none() {
        rank.needs_cuda();
    }
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let memory = gpu.allocate(
        if rank.index == faulty {
            Kind::Device
        } else {
            Kind::Host
        },
        LARGE,
    );
    link.pass_whole(&memory, 1);
    let start = |link: &mut Link| link.start(memory.whole()).unwrap();
    let pending = (rank.index == faulty).then(|| start(&mut link));
    match Control::current() {
        _ if rank.index != faulty => {}
        Some(control) => control.fault(0, ILLEGAL_ADDRESS),
        None => gpu.run_faulting_kernel(),
    }
    link.meet();
    let request = pending.unwrap_or_else(|| start(&mut link));
    assert_asynchronous(&link.wait(request).unwrap_err());
    link.pass_whole(&Memory::host(LARGE), 2);
    link.meet();
    std::mem::forget(memory);
}

fn a_kernel_fault_in_the_sender_fails_both_sides(rank: &mut Rank) {
    kernel_fault(rank, 0);
}

fn a_kernel_fault_in_the_receiver_fails_both_sides(rank: &mut Rank) {
    kernel_fault(rank, 1);
}

fn a_kernel_fault_fails_copies_that_are_running(rank: &mut Rank) {
    let control = emulator();
    let (gpu, mut link) = (rank.gpu(), Link::to_itself(&[]));
    let [from, to] = [LARGE; 2].map(|size| gpu.allocate(Kind::Device, size));
    control.set("PAUSED", 1);
    let requests = [
        link.start_receive(to.whole()),
        link.start_send(from.whole()),
    ];
    while control.report().pending_operations == 0 {
        link.progress();
    }
    control.fault(0, ILLEGAL_ADDRESS);
    for request in requests {
        assert_asynchronous(&link.wait(request.unwrap()).unwrap_err());
    }
    std::mem::forget([from, to]);
}

/// The stream never writes its word, and only Memlane asks the driver why.
fn a_kernel_fault_fails_a_send_that_waits_for_its_stream(rank: &mut Rank) {
    let control = Control::current();
    if control.is_none() {
        rank.needs_cuda();
    }
    let (gpu, mut link) = (rank.gpu(), Link::to_itself(&[]));
    let memory = gpu.allocate(Kind::Device, 8);
    link.pass_locally(&memory, &Memory::host(8), 1);
    match control {
        Some(control) => control.set("PAUSED", 1),
        None => gpu.launch_faulting_kernel(),
    }
    let send = link.start_send(memory.whole().after_stream(gpu.stream as _));
    control.inspect(|control| control.fault(0, ILLEGAL_ADDRESS));
    assert_asynchronous(&send.and_then(|send| link.wait(send)).unwrap_err());
    std::mem::forget(memory);
}

fn every_sticky_error_of_cudas_is_called_asynchronous(rank: &mut Rank) {
    rank.needs_cuda();
    let (control, mut gpu) = (emulator(), rank.gpu());
    for code in [214, 226, 719, 721] {
        let (memory, mut link) = (gpu.allocate(Kind::Device, 8), Link::to_itself(&[]));
        link.pass_locally(&memory, &Memory::host(8), 1);
        control.fault(0, code);
        let error = link.transfer(memory.whole()).unwrap_err();
        assert!(error.message().contains("asynchronous"), "{code}: {error}");
        std::mem::forget(memory);
        gpu = gpu.reset();
    }
}

/// A refused poll fails the copy, and a refused wait does not show that the stream has stopped.
fn a_request_does_not_fail_while_its_copy_runs(rank: &mut Rank) {
    const CAPTURE_UNSUPPORTED: i32 = 900;
    let control = emulator();
    let (gpu, mut link) = (rank.gpu(), Link::to_itself(&[]));
    let [from, to] = [LARGE; 2].map(|size| gpu.allocate(Kind::Device, size));
    let refusals = rank.either(
        [
            ["cuEventQuery", "cuStreamSynchronize"],
            ["cuCtxPushCurrent"; 2],
        ],
        [
            ["hipEventQuery", "hipStreamSynchronize"],
            ["hipGetDevice"; 2],
        ],
    );
    // Memlane enters only a context that is not current.
    call!(gpu, cuCtxSetCurrent(0usize), hipSetDevice(0));
    control.set("DELAY_US", 2_000_000);
    for functions in refusals {
        let copies = control.report().copies;
        let requests = [
            link.start_receive(to.whole()),
            link.start_send(from.whole()),
        ];
        while control.report().copies == copies {
            link.progress();
        }
        for function in functions {
            control.fail(function, CAPTURE_UNSUPPORTED);
        }
        for request in requests {
            let error = link.wait(request.unwrap()).unwrap_err();
            assert_eq!(control.report().pending_operations, 0, "{error}");
        }
        control.stop_failing();
    }
}

fn failed_exports_imports_and_pins_fall_back(rank: &mut Rank) {
    let control = emulator();
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    control.fail(rank.either("cuMemHostRegister", "hipHostRegister"), UNKNOWN);
    link.pass_whole(&gpu.allocate(Kind::Managed, LARGE), 1);
    let failures = [
        (
            rank.either("cuIpcGetMemHandle", "hipIpcGetMemHandle"),
            "fallback.export",
            0,
        ),
        (
            rank.either("cuIpcOpenMemHandle", "hipIpcOpenMemHandle"),
            "fallback.import",
            1,
        ),
    ];
    for (function, counter, side) in failures {
        control.fail(function, UNKNOWN);
        let (memory, before) = (gpu.allocate(Kind::Device, LARGE), link.counter(counter));
        (0..2).for_each(|seed| link.pass_whole(&memory, seed));
        control.stop_failing();
        assert_eq!(
            link.counter(counter) - before,
            if rank.index == side { 2 } else { 0 }
        );
    }
    assert_eq!(
        control
            .report()
            .calls(rank.either("cuIpcOpenMemHandle", "hipIpcOpenMemHandle")),
        rank.index as u64
    );
    link.pass_whole(&gpu.allocate(Kind::Device, LARGE), 3);
    assert_eq!(link.counter(&rank.lane_bytes("ipc")), LARGE as u64);
    link.meet();
}

/// Fails the first, second, … call of each function that a new worker's first messages make.
fn any_failing_driver_call_gives_right_bytes_or_an_error(rank: &mut Rank) {
    const SIZE: usize = 200_000;
    let (control, gpu) = (emulator(), rank.gpu());
    let memories = [Kind::Device, Kind::Device, Kind::Managed].map(|kind| gpu.allocate(kind, SIZE));
    let attempt = |failure: Option<(&str, u64)>| {
        let mut link = Link::to_itself(&[]);
        for (from, size) in [(1, 8), (1, SIZE), (2, SIZE)] {
            let (from, to) = (&memories[from], &memories[0]);
            from.write(0, &pattern(size as u64, size));
            to.write(0, &vec![0; size]);
            failure.inspect(|&(function, skip)| control.fail_once(function, UNKNOWN, skip));
            let received = link.start_send(from.part(0, size)).and_then(|send| {
                let receive = link.start_receive(to.part(0, size));
                // A receive that is refused leaves the message for the next.
                let receive = receive
                    .or_else(|_| link.start_receive(to.part(0, size)))
                    .unwrap();
                _ = link.wait(send);
                link.wait(receive)
            });
            control.stop_failing();
            match received {
                Ok(_) => assert_same(&to.read(0, size), &pattern(size as u64, size), failure),
                Err(error) => assert!(
                    failure.is_some() && error.message().contains("999"),
                    "{failure:?}: {error}"
                ),
            }
        }
        link.pass_locally(&memories[2], &memories[1], 1);
    };
    let before = control.report();
    attempt(None);
    // The library's state is lost if leaving a context fails, and the rest cannot fail.
    let exempt = [
        "cuCtxPopCurrent",
        "cuGetErrorName",
        "hipGetErrorName",
        "hipGetLastError",
        "cuStreamSynchronize",
        "hipStreamSynchronize",
    ];
    let used =
        control.report().calls.into_iter().filter(|(name, count)| {
            *count > before.calls(name) && !exempt.contains(&name.as_str())
        });
    for (function, _) in used {
        (0..3).for_each(|skip| attempt(Some((&function, skip))));
    }
    assert!(control.report().injected_failures > 20);
}

fn the_death_of_a_peer_fails_device_requests(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let memory = gpu.allocate(Kind::Device, 2 * LARGE);
    link.pass(&memory, 0, LARGE, 1);
    let requests = (!link.sends).then(|| {
        [
            link.start_send(memory.part(0, LARGE)),
            link.start_receive(memory.part(LARGE, LARGE)),
        ]
    });
    link.meet();
    let Some(requests) = requests else {
        // SAFETY: it only ends the process, without any clean-up.
        unsafe { libc::_exit(0) }
    };
    for request in requests {
        assert_eq!(
            link.wait(request.unwrap()).unwrap_err().kind(),
            ErrorKind::PeerFailed
        );
    }
    assert_same(&memory.read(0, LARGE), &pattern(1, LARGE), "the buffer");
}
