//! gdrcopy's pins and mappings.

use memlane_emulator::Emulator;

use crate::calls::{invoke, pattern};
use crate::cuda::{download, start, upload};

const PAGE: usize = 64 << 10;

fn pin(session: usize, address: usize) -> Result<usize, i32> {
    let mut handle = 0_usize;
    match call!(gdr_pin_buffer(session, address, 100, 0, 0, &raw mut handle)) {
        0 => Ok(handle),
        code => Err(code),
    }
}

#[test]
fn a_mapping_reaches_device_memory_until_that_is_freed() {
    Emulator::cuda().gdrcopy().isolate(|control| {
        start(0);
        let (session, bytes) = (invoke("gdr_open", &[]), pattern(2 * PAGE, 0));
        let device = upload(&bytes);
        let (handle, mut mapped) = (pin(session, device + PAGE).unwrap(), 0_usize);
        ok!(gdr_map(session, handle, &raw mut mapped, PAGE));
        let mut info = [0_usize; 6];
        ok!(gdr_get_info_v2(session, handle, info.as_mut_ptr()));
        assert_eq!(
            [info[0], info[1], info[4] >> 32],
            [device + PAGE, PAGE, 0b11]
        );

        let mut read = [0_u8; 8];
        ok!(gdr_copy_from_mapping(
            handle,
            read.as_mut_ptr(),
            mapped + 3,
            8
        ));
        assert_eq!(read, bytes[PAGE + 3..][..8]);
        ok!(gdr_copy_to_mapping(handle, mapped, [9_u8; 8].as_ptr(), 8));
        assert_eq!(download(device + PAGE, 8), [9; 8]);

        ok!(cuMemFree_v2(device));
        assert_eq!(upload(&bytes), device);
        ok!(gdr_copy_to_mapping(handle, mapped, [9_u8; 8].as_ptr(), 8));
        assert!(control.take_misuse()[0].contains("freed"));
        assert!(download(device, 2 * PAGE) == bytes);
        assert_eq!(control.report().gdrcopy_pins, 1);
        ok!(gdr_close(session));
        assert_eq!(control.report().gdrcopy_pins, 0);
    });
}

#[test]
fn managed_memory_unaligned_pins_and_a_missing_module_are_refused() {
    Emulator::cuda().gdrcopy().isolate(|control| {
        start(0);
        let (session, mut mapped) = (invoke("gdr_open", &[]), 0_usize);
        assert_eq!(
            pin(session, get!(cuMemAllocManaged(PAGE, 1))),
            Err(libc::EINVAL)
        );
        let unaligned = pin(session, get!(cuMemAlloc_v2(PAGE)) + 8).unwrap();
        assert_eq!(
            call!(gdr_map(session, unaligned, &raw mut mapped, 100)),
            libc::EINVAL
        );
        control.set("GDRDRV", 0);
        assert_eq!(invoke("gdr_open", &[]), 0);
    });
}
