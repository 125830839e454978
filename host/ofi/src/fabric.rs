//! The fabric, and its event queues. Every control call here completes at once and there are no
//! connections to accept, so an event queue stays empty.

use std::ffi::c_char;
use std::sync::Arc;
use std::time::Duration;

use crate::error::{Code, Result, given, only, place, require, status};
use crate::sys::*;

#[repr(C)]
pub struct Fabric {
    pub fid: fid_fabric,
    /// Each domain and event queue holds a clone.
    pub users: Arc<()>,
    process: u32,
}

#[repr(C)]
struct EventQueue {
    fid: fid_eq,
    _fabric: Arc<()>,
}

pub unsafe extern "C" fn open(
    _: *const fi_fabric_attr,
    out: *mut *mut Fabric,
    context: usize,
) -> isize {
    status(|| {
        // SAFETY: libfabric's contract.
        let out = unsafe { place(out) }?;
        let ops = table!(fi_ops { close: close });
        *out = Box::into_raw(Box::new(Fabric {
            fid: fid_fabric {
                fid: fid {
                    fclass: FI_CLASS_FABRIC,
                    context,
                    ops,
                },
                ops: table!(fi_ops_fabric {
                    domain: crate::domain::open,
                    eq_open: open_events
                }),
                // libfabric fills it in.
                api_version: 0,
            },
            users: Arc::new(()),
            process: std::process::id(),
        }));
        Ok(())
    })
}

unsafe extern "C" fn close(fabric: *mut Fabric) -> isize {
    // SAFETY: it came from `open`, and the application is done with it.
    status(|| unsafe {
        // A forked child's closes leave its parent's domains open.
        if (*fabric).process != std::process::id() {
            return Ok(());
        }
        require(Arc::strong_count(&(*fabric).users) == 1, FI_EBUSY)?;
        drop(Box::from_raw(fabric));
        Ok(())
    })
}

unsafe extern "C" fn open_events(
    fabric: &Fabric,
    attr: *const fi_eq_attr,
    out: *mut *mut EventQueue,
    context: usize,
) -> isize {
    status(|| {
        // SAFETY: libfabric's contract.
        let (attr, out) = unsafe { (given(attr)?, place(out)?) };
        only(attr.flags, FI_AFFINITY)?;
        crate::wait::check_kind(attr.wait_obj)?;
        let ops = table!(fi_ops {
            close: close_events
        });
        *out = Box::into_raw(Box::new(EventQueue {
            fid: fid_eq {
                fid: fid {
                    fclass: FI_CLASS_EQ,
                    context,
                    ops,
                },
                ops: table!(fi_ops_eq {
                    read: no_event,
                    readerr: no_event,
                    sread: wait_for_event,
                    strerror: describe,
                }),
            },
            _fabric: fabric.users.clone(),
        }));
        Ok(())
    })
}

unsafe extern "C" fn close_events(queue: *mut EventQueue) -> isize {
    // SAFETY: it came from `open_events`, and the application is done with it.
    drop(unsafe { Box::from_raw(queue) });
    0
}

extern "C" fn no_event() -> isize {
    -FI_EAGAIN as isize
}

extern "C" fn wait_for_event(_: usize, _: usize, _: usize, _: usize, timeout: i32) -> isize {
    status(|| -> Result<()> {
        std::thread::sleep(crate::wait::limit(timeout).unwrap_or(Duration::MAX));
        Err(Code(FI_EAGAIN))
    })
}

extern "C" fn describe() -> *const c_char {
    c"the provider raises no events".as_ptr()
}
