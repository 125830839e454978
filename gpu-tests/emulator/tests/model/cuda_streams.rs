//! Late work, ordering, flags, host functions and faults.

use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

use memlane_emulator::Emulator;

use crate::calls::{eventually, linger, peek, poke};
use crate::cuda::{download, start, upload};

const NOT_READY: i32 = 600;

/// A stream, and zeroed pinned memory.
fn stream_and_words() -> (usize, usize) {
    start(0);
    let words = get!(cuMemHostAlloc(4096, 2));
    ok!(cuMemsetD8_v2(words, 0, 4096));
    (get!(cuStreamCreate(1)), words)
}

#[test]
fn copies_happen_late_and_read_their_source_then() {
    Emulator::cuda()
        .set("DELAY_US", 600_000_000)
        .isolate(|control| {
            let (stream, pinned) = stream_and_words();
            let (device, event) = (upload(&[0; 8]), get!(cuEventCreate(2)));
            let mut pageable = [3_u8; 4];
            ok!(cuMemcpyAsync(device, pinned, 4, stream));
            ok!(cuMemcpyAsync(device + 4, pageable.as_mut_ptr(), 4, stream));
            ok!(cuEventRecord(event, stream));
            poke(pinned, 0x0101_0101);
            pageable.fill(4);
            assert_eq!(call!(cuEventQuery(event)), NOT_READY);
            assert_eq!(download(device, 8), [0; 8]);

            let before = control.report().blocking_calls;
            ok!(cuMemcpyAsync(pageable.as_mut_ptr(), device + 4, 4, stream));
            assert_eq!(
                (pageable, control.report().blocking_calls),
                ([3; 4], before + 1)
            );
            ok!(cuEventQuery(event));
            assert_eq!(download(device, 4), [1; 4]);
        });
}

#[test]
fn a_flag_releases_a_stream_and_those_behind_it_without_a_call() {
    Emulator::cuda().isolate(|_| {
        let (first, words) = stream_and_words();
        let [second, free] = [(); 2].map(|()| get!(cuStreamCreate(1)));
        let event = get!(cuEventCreate(2));
        poke(words, u32::MAX);
        // The comparison is cyclic, so the largest value is not yet "at least 1".
        ok!(cuStreamWaitValue32_v2(first, words, 1, 0));
        ok!(cuEventRecord(event, first));
        ok!(cuStreamWaitEvent(second, event, 0));
        let write_then_wait = [[5, words + 8, 7, 0, 0, 0], [4, words + 8, 7, 1, 0, 0]];
        ok!(cuStreamBatchMemOp_v2(
            second,
            2,
            write_then_wait.as_ptr(),
            0
        ));
        ok!(cuStreamWriteValue32_v2(free, words + 16, 9, 0));
        eventually(|| peek(words + 16) == 9);
        linger();
        assert_eq!(peek(words + 8), 0);
        poke(words, 2);
        eventually(|| peek(words + 8) == 7);
        ok!(cuStreamSynchronize(second));
    });
}

#[test]
fn a_waiting_stream_holds_up_frees_the_null_stream_and_shared_queues() {
    Emulator::cuda().isolate(|control| {
        let (neighbour, words) = stream_and_words();
        let (blocking, device) = (get!(cuStreamCreate(0)), get!(cuMemAlloc_v2(8)));
        ok!(cuStreamWaitValue32_v2(blocking, words, 1, 1));
        assert_eq!(call!(cuStreamQuery(0)), NOT_READY);
        control.set("QUEUES", 1);
        ok!(cuStreamWriteValue32_v2(neighbour, words + 4, 1, 0));
        let free = thread::spawn(move || {
            start(0);
            ok!(cuMemFree_v2(device));
        });
        eventually(|| control.report().calls("cuMemFree") == 1);
        linger();
        assert!(!free.is_finished() && peek(words + 4) == 0);
        poke(words, 1);
        free.join().unwrap();
        assert_eq!(peek(words + 4), 1);
    });
}

#[test]
fn stream_memory_operations_can_be_switched_off() {
    Emulator::cuda().set("STREAM_MEMOPS", 0).isolate(|_| {
        let (stream, words) = stream_and_words();
        assert_eq!(get!(cuDeviceGetAttribute(122, 0)), 0);
        assert_eq!(call!(cuStreamWriteValue64_v2(stream, words, 1, 0)), 801);
    });
}

#[test]
fn host_functions_run_in_order_and_may_not_call_the_driver() {
    static CODE: AtomicI32 = AtomicI32::new(0);
    extern "C" fn function(words: usize) {
        CODE.store(call!(cuCtxSynchronize()), SeqCst);
        poke(words + 4, peek(words));
    }
    Emulator::cuda().isolate(|control| {
        let (stream, words) = stream_and_words();
        ok!(cuStreamWriteValue32_v2(stream, words, 5, 0));
        ok!(cuLaunchHostFunc(stream, function as *const (), words));
        ok!(cuMemcpyDtoDAsync_v2(
            get!(cuMemAlloc_v2(4)),
            words,
            4,
            stream
        ));
        eventually(|| peek(words + 4) == 5);
        assert_eq!((CODE.load(SeqCst), control.take_misuse().len()), (800, 1));
        ok!(cuStreamSynchronize(stream));
    });
}

#[test]
fn a_fault_drops_queued_work_and_sticks_to_its_device() {
    Emulator::cuda().set("PAUSED", 1).isolate(|control| {
        let (stream, words) = stream_and_words();
        let event = get!(cuEventCreate(2));
        ok!(cuStreamWriteValue32_v2(stream, words, 1, 0));
        ok!(cuEventRecord(event, stream));
        control.fault(0, 700);
        assert_eq!(
            [
                call!(cuEventQuery(event)),
                call!(cuStreamSynchronize(stream))
            ],
            [700; 2]
        );
        assert_eq!((call!(cuCtxSynchronize()), peek(words)), (700, 0));
        start(1);
        ok!(cuCtxSynchronize());
        ok!(cuDevicePrimaryCtxReset_v2(0));
        start(0);
        ok!(cuCtxSynchronize());
    });
}

#[test]
fn an_idle_or_blocked_emulator_uses_next_to_no_cpu() {
    let cpu_time = || {
        let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
        let ticks = threads.map(|thread| {
            let stat = fs::read_to_string(thread.path().join("stat")).unwrap();
            let fields = stat.rsplit(')').next().unwrap().split(' ').skip(12).take(2);
            fields
                .map(|field| field.parse::<u64>().unwrap())
                .sum::<u64>()
        });
        Duration::from_millis(10 * ticks.sum::<u64>())
    };
    Emulator::cuda().isolate(|_| {
        let (stream, words) = stream_and_words();
        for value in [0, 1] {
            ok!(cuStreamWaitValue32_v2(stream, words, value, 1));
            let before = cpu_time();
            thread::sleep(Duration::from_millis(400));
            assert!(cpu_time() - before <= Duration::from_millis(40));
        }
    });
}

#[test]
fn exchanging_the_capture_mode_returns_the_last_one() {
    Emulator::cuda().isolate(|_| {
        start(0);
        let previous = [2_u32, 0].map(|mut mode| {
            ok!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
            mode
        });
        assert_eq!(previous, [0, 2]);
    });
}

#[test]
fn captured_work_never_runs_and_a_blocking_capture_closes_the_null_stream() {
    Emulator::cuda().isolate(|control| {
        let (_, words) = stream_and_words();
        let (stream, mut status, mut graph) = (get!(cuStreamCreate(0)), 0_u32, 0_usize);
        ok!(cuStreamBeginCapture_v2(stream, 2));
        ok!(cuStreamWriteValue32_v2(stream, words, 1, 0));
        assert_eq!(call!(cuStreamIsCapturing(0, &raw mut status)), 906);
        ok!(cuStreamEndCapture(stream, &raw mut graph));
        ok!(cuStreamSynchronize(stream));
        assert_eq!((peek(words), control.report().captured_operations), (0, 1));
    });
}
