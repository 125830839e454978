//! Devices, contexts, memory, misuse and injected failures.

use std::thread;

use memlane_emulator::Emulator;

use crate::calls::{MIB, pattern, peek, poke, symbol};

pub const BUFFER_ID: u32 = 7;

/// Makes a device's primary context current.
pub fn start(ordinal: i32) -> usize {
    ok!(cuInit(0));
    let context = get!(cuDevicePrimaryCtxRetain(ordinal));
    ok!(cuCtxSetCurrent(context));
    context
}

pub fn upload(bytes: &[u8]) -> usize {
    let address = get!(cuMemAlloc_v2(bytes.len()));
    ok!(cuMemcpyHtoD_v2(address, bytes.as_ptr(), bytes.len()));
    ok!(cuStreamSynchronize(0));
    address
}

pub fn download(address: usize, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    ok!(cuMemcpyDtoH_v2(bytes.as_mut_ptr(), address, size));
    bytes
}

pub fn uuid(ordinal: i32) -> [u8; 16] {
    let mut uuid = [0; 16];
    ok!(cuDeviceGetUuid_v2(uuid.as_mut_ptr(), ordinal));
    uuid
}

#[test]
fn the_cpu_faults_on_a_device_address() {
    let failure = Emulator::cuda().try_isolate(|_| {
        start(0);
        peek(get!(cuMemAlloc_v2(64)));
    });
    assert!(failure.unwrap_err().contains("SIGSEGV"));
}

#[test]
fn a_freed_address_is_reused_at_once_under_a_new_id() {
    Emulator::cuda().isolate(|_| {
        start(0);
        let first = upload(&[1; 4096]);
        let id = get!(cuPointerGetAttribute(BUFFER_ID, first + 9));
        ok!(cuMemFree_v2(first));

        start(1);
        assert_eq!(get!(cuMemAlloc_v2(MIB)), first);
        assert_ne!(get!(cuPointerGetAttribute(BUFFER_ID, first)), id);
        assert_eq!(get!(cuPointerGetAttribute(9, first)), 1);
        assert_ne!(download(first, 4096), [1; 4096]);
        ok!(cuMemFree_v2(first));

        assert_eq!(get!(cuMemAllocManaged(64, 1)), first);
        poke(first, 0x0707_0707);
        assert_eq!(download(first, 4), [7; 4]);
    });
}

#[test]
fn pointer_queries_tell_the_kinds_apart() {
    Emulator::cuda().isolate(|_| {
        let query = |address: usize| {
            let mut values = [0_usize; 4];
            let outs = values.each_mut().map(|value| value as *mut usize);
            let type_managed_start_size = [2_u32, 8, 11, 12];
            let code = call!(cuPointerGetAttributes(
                4,
                type_managed_start_size.as_ptr(),
                outs.as_ptr(),
                address
            ));
            (code, values)
        };
        let mut heap = vec![0_u8; 100];
        let host = heap.as_mut_ptr() as usize;
        assert_eq!(query(host).0, 3);
        start(0);
        assert_eq!(query(host), (0, [0; 4]));
        ok!(cuMemHostRegister_v2(host, 100, 0));
        assert_eq!(call!(cuMemHostRegister_v2(host + 99, 1, 0)), 712);
        for (base, memory_type, managed) in [
            (host, 1, 0),
            (get!(cuMemHostAlloc(100, 0)), 1, 0),
            (get!(cuMemAlloc_v2(100)), 2, 0),
            (get!(cuMemAllocManaged(100, 1)), 2, 1),
            (get!(cuMemAllocAsync(100, 0)), 2, 0),
        ] {
            assert_eq!(query(base + 99), (0, [memory_type, managed, base, 100]));
            assert_eq!(query(base + 100), (0, [0; 4]));
        }
    });
}

#[test]
fn masks_choose_and_order_the_devices() {
    let machine = Emulator::cuda().set("DEVICES", 4);
    machine
        .env("CUDA_VISIBLE_DEVICES", "3,GPU-11e0,9,0")
        .isolate(|control| {
            start(0);
            assert_eq!(get!(cuDeviceGetCount()), 2);
            assert_eq!([uuid(0)[0], uuid(1)[0]], [0x13, 0x11]);
            assert_eq!(get!(cuDeviceGetByPCIBusId(c"0000:82:00.0".as_ptr())), 1);
            assert_eq!(get!(cuDeviceCanAccessPeer(0, 1)), 1);
            control.set("PEER_ACCESS", 0);
            assert_eq!(get!(cuDeviceCanAccessPeer(0, 1)), 0);
        });
    let none = Emulator::cuda().env("CUDA_VISIBLE_DEVICES", "");
    none.isolate(|_| assert_eq!(call!(cuInit(0)), 100));
}

#[test]
fn contexts_belong_to_threads_and_own_their_memory() {
    Emulator::cuda().isolate(|control| {
        start(0);
        let address = get!(cuMemAlloc_v2(64));
        let elsewhere = thread::spawn(move || call!(cuMemFree_v2(address)));
        assert_eq!(elsewhere.join().unwrap(), 201);
        assert_eq!(
            control.take_misuse(),
            ["cuMemFree: this thread has no context"]
        );

        let report = control.report();
        assert_eq!((report.live_contexts, report.allocated_bytes), (1, 64));
        ok!(cuDevicePrimaryCtxRelease_v2(0));
        let report = control.report();
        assert_eq!((report.live_contexts, report.allocated_bytes), (0, 0));
    });
}

#[test]
fn two_dimensional_copies_leave_the_gaps_alone() {
    Emulator::cuda().isolate(|_| {
        start(0);
        let (host, device) = (pattern(40, 0), upload(&[255; 18]));
        let from = [1, 1, 1, host.as_ptr() as usize, 0, 0, 10];
        let to = [2, 0, 2, 0, device, 0, 6];
        let copy = [&from[..], &to, &[2, 3]].concat();
        ok!(cuMemcpy2DAsync_v2(copy.as_ptr(), 0));
        let rows = [11, 21, 31].map(|first| [255, 255, first, first + 1, 255, 255]);
        assert_eq!(download(device, 18), rows.concat());
    });
}

#[test]
fn misuse_is_recorded() {
    Emulator::cuda().isolate(|control| {
        let recorded = |text: &str| {
            let misuse = control.take_misuse();
            assert!(misuse.len() == 1 && misuse[0].contains(text), "{misuse:?}");
        };
        start(1);
        let foreign = get!(cuStreamCreate(1));
        start(0);
        let stream = get!(cuStreamCreate(1));
        let (device, pinned) = (get!(cuMemAlloc_v2(64)), get!(cuMemHostAlloc(64, 0)));

        assert_eq!(call!(cuMemcpyAsync(device, pinned, 8, foreign)), 201);
        recorded("another context's");
        assert_eq!(call!(cuMemcpyAsync(device + 1, pinned, 64, stream)), 1);
        recorded("runs past");
        assert_eq!(call!(cuMemcpyHtoD_v2(device, device, 8)), 1);
        recorded("where host memory belongs");
        control.set("FORBID_NULL_STREAM", 1);
        download(device, 8);
        recorded("null stream");
        control.set("PAUSED", 1);
        ok!(cuMemcpyAsync(device, pinned, 8, stream));
        ok!(cuMemFreeHost(pinned));
        recorded("queued work still uses");
        ok!(cuMemFree_v2(device));
        assert_eq!(call!(cuMemFree_v2(device)), 1);
        recorded("released twice");
    });
}

#[test]
fn misuse_that_nobody_takes_fails_the_process() {
    let failure = Emulator::cuda().try_isolate(|_| {
        start(0);
        call!(cuStreamDestroy_v2(77));
    });
    let failure = failure.unwrap_err();
    assert!(failure.contains("exit status: 86") && failure.contains("misuse: cuStreamDestroy"));
}

#[test]
fn any_call_can_be_made_to_fail_and_is_counted() {
    Emulator::cuda()
        .set("FAIL", "cuInit:999:0:1")
        .isolate(|control| {
            assert_eq!(call!(cuInit(0)), 999);
            assert_eq!(control.report().started, 0);
            start(0);
            control.fail_once("cuMemAlloc", 2, 1);
            let mut address = 0_usize;
            let codes = [(); 3].map(|()| call!(cuMemAlloc_v2(&raw mut address, 8)));
            assert_eq!(codes, [0, 2, 0]);
            assert_eq!(control.report().calls("cuMemAlloc"), 3);
            control.shut_down();
            assert_eq!(call!(cuMemFree_v2(address)), 4);
        });
}

#[test]
fn a_hidden_symbol_cannot_be_found_either_way() {
    Emulator::cuda().hide("cuMemCreate").isolate(|_| {
        let look_up = |name: &std::ffi::CStr| {
            let mut address = 1_usize;
            ok!(cuGetProcAddress_v2(
                name.as_ptr(),
                &raw mut address,
                12000,
                0,
                0
            ));
            address
        };
        assert_eq!((symbol("cuMemCreate"), look_up(c"cuMemCreate")), (0, 0));
        assert_eq!(look_up(c"cuMemAlloc"), symbol("cuMemAlloc_v2"));
    });
}

#[test]
fn a_synchronous_copy_returns_early_until_sync_memops_is_set() {
    Emulator::cuda().set("PAUSED", 1).isolate(|control| {
        ok!(cuInit(0));
        ok!(cuCtxSetCurrent(get!(cuDevicePrimaryCtxRetain(0))));
        let [first, second] = [8; 2].map(|size| get!(cuMemAlloc_v2(size)));
        let pending = || control.report().pending_operations;
        let (bytes, on) = ([7_u8; 8], 1_u32);
        ok!(cuMemcpyHtoD_v2(first, bytes.as_ptr(), 8));
        assert_eq!(pending(), 1);
        ok!(cuPointerSetAttribute(&raw const on, 6, first));
        assert_eq!(pending(), 0);
        ok!(cuMemsetD8_v2(first, 1, 8));
        assert_eq!(pending(), 0);

        ok!(cuMemsetD8_v2(second, 1, 8));
        ok!(cuCtxSetFlags(0x80));
        assert_eq!(pending(), 1);
        ok!(cuMemsetD8_v2(second, 2, 8));
        assert_eq!(pending(), 0);
    });
}
