//! What HIP and HSA do differently from CUDA, and from one version to the next.

use memlane_emulator::Emulator;

use crate::calls::{IpcHandle, eventually, linger, meet, open_handle, peek, poke, swap, symbol};

const DEFAULT_DIRECTION: u32 = 4;

/// HSA's code, then the pointer's type, base and owner.
fn hsa_query(address: usize) -> (i32, [usize; 3]) {
    let mut info = [56_usize, 0, 0, 0, 0, 0, 0];
    let code = call!(hsa_amd_pointer_info(address, info.as_mut_ptr(), 0, 0, 0));
    (code, [info[0] >> 32, info[1], info[5]])
}

#[test]
fn a_hip_query_starts_the_driver_and_an_hsa_query_does_not() {
    Emulator::rocm(6)
        .env("HIP_VISIBLE_DEVICES", "1")
        .isolate(|control| {
            let mut host = [0_usize; 4];
            assert_eq!(get!(hipRuntimeGetVersion()) / 10_000_000, 6);
            assert_eq!(hsa_query(host.as_ptr() as usize).0, 0x100b);
            assert_eq!(control.report().started, 0);
            ok!(hipPointerGetAttributes(host.as_mut_ptr(), host.as_ptr()));
            assert_eq!(
                (control.report().started, control.report().live_contexts),
                (1, 0)
            );
            assert_eq!(hsa_query(host.as_ptr() as usize), (0, [0; 3]));

            let device = get!(hipMalloc(100));
            let (code, [kind, base, owner]) = hsa_query(device + 50);
            assert_eq!((code, kind, base), (0, 1, device));
            let (mut by_hsa, mut by_hip) = ([0_u8; 21], [0_u8; 16]);
            ok!(hsa_agent_get_info(owner, 0xa011, by_hsa.as_mut_ptr()));
            ok!(hipDeviceGetUuid(by_hip.as_mut_ptr(), 0));
            assert_eq!((&by_hsa[4..20], &by_hip[..2]), (&by_hip[..], &b"11"[..]));
        });
}

#[test]
fn versions_differ_in_their_numbers_and_symbols() {
    for (version, unknown, types) in [(5, 1, [0, 1, 0]), (6, 0, [1, 2, 3]), (7, 0, [1, 2, 3])] {
        Emulator::rocm(version).isolate(|_| {
            let query = |address: usize| {
                let mut attributes = [0_u32; 8];
                let code = call!(hipPointerGetAttributes(attributes.as_mut_ptr(), address));
                (code, attributes[0])
            };
            let memory = [
                get!(hipHostMalloc(8, 0)),
                get!(hipMalloc(8)),
                get!(hipMallocManaged(8, 1)),
            ];
            assert_eq!(memory.map(query), types.map(|memory_type| (0, memory_type)));
            assert_eq!(query(memory.as_ptr() as usize), (unknown, 0));
            assert_eq!(call!(hipGetLastError()), unknown);

            let mut id = usize::MAX;
            let (ask, outs) = ([7_u32], [&raw mut id]);
            ok!(hipDrvPointerGetAttributes(
                1,
                ask.as_ptr(),
                outs.as_ptr(),
                ask.as_ptr()
            ));
            assert_eq!(id, usize::MAX << 32);

            let huge = get!(hipMalloc((4_usize << 30) + 5));
            assert_eq!(get!(hipPointerGetAttribute(12, huge)), 5);
            assert_eq!(symbol("hsa_amd_portable_export_dmabuf") != 0, version >= 6);
            assert_eq!(symbol("hipMemGetHandleForAddressRange") != 0, version == 7);
        });
    }
}

#[test]
fn a_new_allocation_can_have_an_old_ipc_handle() {
    for (version, flag, newest) in [(5, 0, 2), (6, 1, 2), (7, 1, 1)] {
        let machine = Emulator::rocm(version);
        machine.isolate_pair(&machine, |control, rank, peer| {
            ok!(hipSetDevice(rank));
            let export = |value: u8| {
                let (address, mut handle) = (get!(hipMalloc(8)), IpcHandle([0; 64]));
                ok!(hipMemset(address, value, 8));
                ok!(hipDeviceSynchronize());
                assert_eq!(call!(hipIpcGetMemHandle(&raw mut handle, address + 1)), 1);
                ok!(hipIpcGetMemHandle(&raw mut handle, address));
                (address, IpcHandle(swap(&peer, handle.0)))
            };
            let (first, old_handle) = export(1);
            assert_eq!(
                open_handle("hipIpcOpenMemHandle", old_handle, 1 - flag),
                Err(1)
            );
            let old = open_handle("hipIpcOpenMemHandle", old_handle, flag).unwrap();
            meet(&peer);
            ok!(hipFree(first));
            let (_, new_handle) = export(2);
            assert_eq!(new_handle, old_handle);
            let new = open_handle("hipIpcOpenMemHandle", new_handle, flag).unwrap();
            for (address, value) in [(old, 1), (new, newest)] {
                let mut bytes = [0_u8; 8];
                ok!(hipMemcpy(bytes.as_mut_ptr(), address, 8, DEFAULT_DIRECTION));
                assert_eq!(bytes, [value; 8]);
            }
            let before = control.report().device_synchronisations;
            ok!(hipIpcCloseMemHandle(new));
            assert_eq!(control.report().device_synchronisations, before + 1);
            meet(&peer);
        });
    }
}

#[test]
fn a_masked_wait_holds_back_a_strided_copy() {
    Emulator::rocm(6).isolate(|control| {
        ok!(hipSetDevice(1));
        let stream = get!(hipStreamCreateWithFlags(1));
        let (device, words) = (get!(hipMalloc(8)), get!(hipHostMalloc(64, 0)));
        ok!(hipMemsetD32(device, 7, 2));
        ok!(hipMemset(words, 0, 64));
        // A stream carries its device, whichever is current.
        ok!(hipSetDevice(0));
        ok!(hipStreamWaitValue32(stream, words, 1, 1, 0xff));
        ok!(hipMemcpy2DAsync(
            words + 8,
            8,
            device,
            4,
            4,
            2,
            DEFAULT_DIRECTION,
            stream
        ));
        poke(words, 0x100);
        linger();
        assert_eq!(peek(words + 8), 0);
        poke(words, 0x101);
        eventually(|| peek(words + 16) == 7);
        assert_eq!([peek(words + 8), peek(words + 12)], [7, 0]);
        assert_eq!(control.report().live_contexts, 1);
        control.fault(1, 719);
        assert_eq!(call!(hipStreamSynchronize(stream)), 719);
    });
}

#[test]
fn an_unsafe_call_invalidates_a_capture_unless_the_thread_is_relaxed() {
    for (version, query) in [(6, 0), (7, 900)] {
        Emulator::rocm(version).isolate(|_| {
            let (stream, event) = (get!(hipStreamCreateWithFlags(1)), get!(hipEventCreate()));
            let (mut address, mut graph, mut mode) = (0_usize, 0_usize, 2_u32);
            for codes in [[900, query, 901], [0; 3]] {
                ok!(hipStreamBeginCapture(stream, 0));
                let results = [
                    call!(hipMalloc(&raw mut address, 8)),
                    call!(hipEventQuery(event)),
                    call!(hipStreamEndCapture(stream, &raw mut graph)),
                ];
                assert_eq!(results, codes);
                ok!(hipThreadExchangeStreamCaptureMode(&raw mut mode));
            }
        });
    }
}

#[test]
fn a_success_replaces_the_last_error_before_version_7() {
    for (version, last) in [(6, 0), (7, 101)] {
        Emulator::rocm(version).isolate(|_| {
            assert_eq!(call!(hipSetDevice(1000)), 101);
            ok!(hipSetDevice(0));
            assert_eq!(call!(hipGetLastError()), last);
        });
    }
}
