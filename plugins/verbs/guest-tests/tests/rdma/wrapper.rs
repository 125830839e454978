//! A thin wrapper over `libibverbs` that lends soft-RoCE what it lacks: dma-buf, peer memory,
//! on-demand paging and a small largest message. It is a test double; the bytes still travel
//! through the real driver. The plugin gets its functions from this program's `dlsym`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

type Pointer = *mut c_void;

const REMOTE_READ: u32 = 4;
const ON_DEMAND: u32 = 64;

pub struct Nic {
    pub dmabuf: bool,
    pub peer_memory: bool,
    pub paging: bool,
    /// Pinning more than this fails as if locked memory had run out.
    pub pin_limit: usize,
    pub max_message: Option<u32>,
    /// How each registration of device or unpinned memory was made.
    pub log: Vec<&'static str>,
    /// The lengths of the dma-bufs that were opened to remote reads.
    pub readable: Vec<usize>,
    /// The device address and the host's view of the last dma-buf that was offered.
    offered: (u64, usize),
}

const PLAIN: Nic = Nic {
    dmabuf: false,
    peer_memory: false,
    paging: false,
    pin_limit: usize::MAX,
    max_message: None,
    log: Vec::new(),
    readable: Vec::new(),
    offered: (0, 0),
};
static NIC: Mutex<Nic> = Mutex::new(PLAIN);
static LIBRARY: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

pub fn nic() -> MutexGuard<'static, Nic> {
    NIC.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// Makes the NIC plain again when it is dropped.
pub struct Restore;

impl Drop for Restore {
    fn drop(&mut self) {
        *nic() = PLAIN;
    }
}

unsafe fn real_dlsym(library: Pointer, name: &CStr) -> Pointer {
    unsafe {
        let versions = [c"GLIBC_2.34", c"GLIBC_2.2.5", c"GLIBC_2.17"];
        let found = versions
            .iter()
            .map(|version| libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), version.as_ptr()))
            .find(|found| !found.is_null());
        std::mem::transmute::<Pointer, unsafe extern "C" fn(Pointer, *const c_char) -> Pointer>(
            found.unwrap(),
        )(library, name.as_ptr())
    }
}

unsafe fn real<F>(name: &CStr) -> F {
    unsafe { std::mem::transmute_copy(&real_dlsym(LIBRARY.load(Relaxed), name)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(library: Pointer, name: *const c_char) -> Pointer {
    let name = unsafe { CStr::from_ptr(name) };
    let wrapped = match name.to_bytes() {
        b"ibv_open_device" => open_device as Pointer,
        b"ibv_query_port" => query_port as Pointer,
        b"ibv_reg_mr" => register as Pointer,
        b"ibv_reg_dmabuf_mr" => register_dmabuf as Pointer,
        _ => return unsafe { real_dlsym(library, name) },
    };
    LIBRARY.store(library, Relaxed);
    wrapped
}

unsafe extern "C" fn open_device(device: Pointer) -> Pointer {
    /// Sets `odp_caps` of `ibv_device_attr_ex`.
    unsafe extern "C" fn query(_: Pointer, _: Pointer, attributes: Pointer, _: usize) -> c_int {
        unsafe {
            attributes
                .byte_add(240)
                .cast::<[u32; 3]>()
                .write([1, 0, 0x3f])
        };
        0
    }
    unsafe {
        let context = real::<unsafe extern "C" fn(Pointer) -> Pointer>(c"ibv_open_device")(device);
        if nic().paging && !context.is_null() {
            // `verbs_context.query_device_ex`.
            context.cast::<Pointer>().sub(13).write(query as Pointer);
        }
        context
    }
}

unsafe extern "C" fn query_port(context: Pointer, port: u8, attributes: *mut u32) -> c_int {
    unsafe {
        let status = real::<unsafe extern "C" fn(Pointer, u8, *mut u32) -> c_int>(
            c"ibv_query_port",
        )(context, port, attributes);
        if let Some(size) = nic().max_message {
            // `ibv_port_attr.max_msg_sz`.
            attributes.add(5).write(size);
        }
        status
    }
}

unsafe fn register_as(
    domain: Pointer,
    view: usize,
    length: usize,
    address: u64,
    access: u32,
) -> Pointer {
    unsafe {
        real::<unsafe extern "C" fn(Pointer, usize, usize, u64, u32) -> Pointer>(
            c"ibv_reg_mr_iova2",
        )(domain, view, length, address, access)
    }
}

fn refuse(error: c_int) -> Pointer {
    unsafe { libc::__errno_location().write(error) };
    null_mut()
}

unsafe extern "C" fn register(
    domain: Pointer,
    address: usize,
    length: usize,
    access: u32,
) -> Pointer {
    let mut nic = nic();
    let mut view = address;
    if nic.peer_memory && nic.offered.0 == address as u64 {
        nic.log.push("peer memory");
        view = nic.offered.1;
    } else if nic.paging && access & ON_DEMAND != 0 {
        nic.log.push("on demand");
    } else if length > nic.pin_limit {
        return refuse(libc::ENOMEM);
    }
    let access = if nic.paging {
        access & !ON_DEMAND
    } else {
        access
    };
    unsafe { register_as(domain, view, length, address as u64, access) }
}

/// The emulator's dma-buf is a memory file that is positioned at the range.
unsafe extern "C" fn register_dmabuf(
    domain: Pointer,
    offset: u64,
    length: usize,
    address: u64,
    fd: c_int,
    access: u32,
) -> Pointer {
    let mut nic = nic();
    unsafe {
        // The kernel demands this too.
        if offset % 4096 != address % 4096 {
            return refuse(libc::EINVAL);
        }
        let (start, protection) = (
            libc::lseek(fd, 0, libc::SEEK_CUR),
            libc::PROT_READ | libc::PROT_WRITE,
        );
        let view = libc::mmap(
            null_mut(),
            offset as usize + length,
            protection,
            libc::MAP_SHARED,
            fd,
            start,
        );
        assert_ne!(view, libc::MAP_FAILED);
        nic.offered = (address, view as usize + offset as usize);
        if !nic.dmabuf {
            return refuse(libc::EOPNOTSUPP);
        }
        nic.log.push("dma-buf");
        nic.readable
            .extend((access & REMOTE_READ != 0).then_some(length));
        register_as(domain, nic.offered.1, length, address, access)
    }
}
