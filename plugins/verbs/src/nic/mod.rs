//! The library's objects, each freed on drop. No other module calls the library.
//!
//! In a forked child they still belong to the parent, so there nothing is freed.

mod connectx;
mod firmware;
mod queues;

use std::ffi::CStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::{Arc, Once};

use memlane_plugin_api::{Error, Result, Status};
use rustix::process::{Resource, getrlimit};

use crate::fork;
use crate::sys::{self, *};
pub use connectx::NicMemory;
pub use firmware::{TagPair, TagQueue, TagQueueShape};
pub use queues::{Completions, QueuePair, SharedQueue};

/// The error of a call that pins `bytes` of memory, or an unknown amount.
pub fn failure(action: &str, bytes: Option<u64>, error: io::Error) -> Error {
    match (error.raw_os_error(), getrlimit(Resource::Memlock).current) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => {
            let need = bytes.map_or("more".into(), |bytes| {
                format!("{} KiB more", bytes.div_ceil(1024))
            });
            let message = format!(
                "cannot {action}: locked memory has run out; RLIMIT_MEMLOCK is {} KiB and this \
                 needs {need}; raise it with `ulimit -l unlimited`",
                limit / 1024
            );
            Error::new(Status::LIMIT, message)
        }
        _ => Error::system(action, error),
    }
}

fn made<T>(object: *mut T, action: &str) -> Result<*mut T> {
    if object.is_null() {
        return Err(failure(action, None, io::Error::last_os_error()));
    }
    Ok(object)
}

#[inline]
fn done(code: i32, action: &str) -> Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(Error::system(action, io::Error::last_os_error())),
        code => Err(Error::system(
            action,
            io::Error::from_raw_os_error(code.abs()),
        )),
    }
}

/// Repeats a call that resolves the peer's address. On RoCE the kernel gives ARP one second, which
/// a job that starts on many nodes at once can exceed.
fn resolving(mut call: impl FnMut() -> i32) -> i32 {
    const TRIES: u32 = 5;
    for _ in 1..TRIES {
        match call() {
            -1 if io::Error::last_os_error().raw_os_error() == Some(libc::ETIMEDOUT) => {}
            code if code.abs() == libc::ETIMEDOUT => {}
            code => return code,
        }
    }
    call()
}

fn never_block(fd: BorrowedFd<'_>) -> Result<()> {
    rustix::io::ioctl_fionbio(fd, true).map_err(|error| Error::system("set up RDMA events", error))
}

/// With that, a forked child has a hole wherever memory is registered.
pub fn needs_fork_protection() -> bool {
    let ask = sys::functions()
        .ok()
        .and_then(|it| it.ibv_is_fork_initialized);
    // SAFETY: it takes nothing.
    ask.is_none_or(|ask| unsafe { ask() } != IBV_FORK_UNNEEDED)
}

pub struct DeviceList(&'static Functions, *mut Opaque, usize);

impl DeviceList {
    /// The devices that the library has a driver for; at least one.
    pub fn new() -> Result<Self> {
        static FORK: Once = Once::new();
        let functions = sys::functions()?;
        let mut count = 0;
        // SAFETY: these calls take nothing but a place for the count.
        let list = unsafe {
            // Before Linux 5.12, a fork would take registered pages away from the parent.
            FORK.call_once(|| {
                if needs_fork_protection() {
                    (functions.ibv_fork_init)();
                }
            });
            (functions.ibv_get_device_list)(&mut count)
        };
        let list = (!list.is_null()).then(|| Self(functions, list, count as usize));
        list.filter(|list| list.2 > 0).ok_or_else(|| {
            let cause = "libibverbs finds no device; check its providers and /dev/infiniband";
            Error::new(Status::NOT_FOUND, cause)
        })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list is the library's, and is freed once.
        unsafe { (self.0.ibv_free_device_list)(self.1) }
    }
}

/// An open device with its protection domain.
pub struct Device {
    functions: &'static Functions,
    context: *mut ibv_context,
    domain: Opaque,
    owner: u32,
    pub limits: ibv_device_attr,
    /// The `IBV_ODP_SUPPORT_*` bits of reliable connections.
    pub paging: u32,
    pub tag_limits: ibv_tm_caps,
    /// The bytes of memory on the NIC.
    pub nic_memory: u64,
}

// SAFETY: the library's calls are thread-safe, and the fields never change.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// Something that happened to the device.
pub enum Incident {
    QueuePair { number: u32, access: bool },
    Port(u8),
    Fatal,
    Other,
}

impl Device {
    pub fn open(name: &str) -> Result<Arc<Self>> {
        // To the host, `NOT_FOUND` would mean that there are no more ports.
        let list =
            DeviceList::new().map_err(|error| Error::new(Status::DEVICE, error.message()))?;
        let functions = list.0;
        // SAFETY: the list holds that many named devices. The context is open from its check on.
        unsafe {
            let mut devices = std::slice::from_raw_parts(list.1, list.2).iter();
            let named = |&&found: &&Opaque| {
                CStr::from_ptr((functions.ibv_get_device_name)(found)).to_bytes() == name.as_bytes()
            };
            let found = devices.find(named).ok_or_else(|| {
                Error::new(
                    Status::DEVICE,
                    format!("libibverbs cannot use {name}; install its provider"),
                )
            })?;
            let context = made((functions.ibv_open_device)(*found), &format!("open {name}"))?;
            fork::withhold((*context).cmd_fd);
            let mut device = Self {
                functions,
                context,
                domain: null_mut(),
                owner: std::process::id(),
                limits: ibv_device_attr::ZERO,
                paging: 0,
                tag_limits: ibv_tm_caps::ZERO,
                nic_memory: 0,
            };
            device.domain = made(
                (functions.ibv_alloc_pd)(context),
                "make a protection domain",
            )?;
            done(
                (functions.ibv_query_device)(context, &mut device.limits),
                "query the device",
            )?;
            never_block(device.incident_fd())?;

            let mut attributes = ibv_device_attr_ex::ZERO;
            if let Some(query) = device.extended().and_then(|calls| calls.query_device_ex)
                && query(
                    context,
                    null_mut(),
                    &mut attributes,
                    size_of_val(&attributes),
                ) == 0
            {
                if attributes.general_caps & IBV_ODP_SUPPORT != 0 {
                    device.paging = attributes.rc_odp_caps;
                }
                (device.tag_limits, device.nic_memory) =
                    (attributes.tm_caps, attributes.max_dm_size);
            }
            Ok(Arc::new(device))
        }
    }

    /// False in a forked child.
    pub fn is_ours(&self) -> bool {
        self.owner == std::process::id()
    }

    /// The context's data calls, which the header inlines.
    #[inline]
    fn operations(&self) -> &ibv_context {
        // SAFETY: the context is open, and the fields that are read never change.
        unsafe { &*self.context }
    }

    /// The newer calls that the header inlines. Every library since 2018 has all that are declared.
    fn extended(&self) -> Option<&verbs_context> {
        let offset = std::mem::offset_of!(verbs_context, context);
        let extended = self
            .context
            .wrapping_byte_sub(offset)
            .cast::<verbs_context>();
        // SAFETY: `abi_compat` says whether the context is the end of a `verbs_context` of `sz` bytes.
        unsafe {
            (self.operations().abi_compat == usize::MAX
                && (*extended).sz >= size_of::<verbs_context>())
            .then(|| &*extended)
        }
    }

    pub fn port(&self, number: u8) -> Result<ibv_port_attr> {
        let mut port = ibv_port_attr::ZERO;
        // SAFETY: the context is open and the struct is as large as this symbol expects.
        let code = unsafe { (self.functions.ibv_query_port)(self.context, number, &mut port) };
        done(code, "query the port")?;
        Ok(port)
    }

    pub fn incident_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open as long as the context.
        unsafe { BorrowedFd::borrow_raw(self.operations().async_fd) }
    }

    pub fn next_incident(&self) -> Option<Incident> {
        let mut event = ibv_async_event::ZERO;
        // SAFETY: the event's type says what it names, which lives until it is acknowledged.
        unsafe {
            if (self.functions.ibv_get_async_event)(self.context, &mut event) != 0 {
                return None;
            }
            let incident = match event.event_type {
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                    Incident::QueuePair {
                        number: (*event.qp).qp_num,
                        access: event.event_type == IBV_EVENT_QP_ACCESS_ERR,
                    }
                }
                IBV_EVENT_PORT_ACTIVE | IBV_EVENT_PORT_ERR => {
                    Incident::Port((&raw const event.qp).cast::<i32>().read() as u8)
                }
                IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR | IBV_EVENT_DEVICE_FATAL => Incident::Fatal,
                _ => Incident::Other,
            };
            (self.functions.ibv_ack_async_event)(&mut event);
            Some(incident)
        }
    }

    pub fn status_text(&self, status: u32) -> String {
        // SAFETY: the library returns a static string for every value.
        unsafe { CStr::from_ptr((self.functions.ibv_wc_status_str)(status)) }
            .to_string_lossy()
            .into()
    }

    fn own<T>(
        self: &Arc<Self>,
        raw: *mut T,
        free: unsafe extern "C" fn(*mut T) -> i32,
    ) -> Owned<T> {
        Owned {
            device: self.clone(),
            raw,
            free,
        }
    }

    /// # Safety
    /// The range may be used as `access` says until the result is dropped.
    pub unsafe fn register(
        self: &Arc<Self>,
        base: u64,
        length: u64,
        access: u32,
    ) -> io::Result<MemoryRegion> {
        // SAFETY: the caller's promise.
        self.relaxed_if_known(access, |access| unsafe {
            (self.functions.ibv_reg_mr)(self.domain, base as _, length as usize, access)
        })
    }

    /// Registers a part of a dma-buf, to be addressed from `base`.
    ///
    /// # Safety
    /// As for `register`.
    pub unsafe fn register_dmabuf(
        self: &Arc<Self>,
        (fd, offset): (i32, u64),
        base: u64,
        length: u64,
        access: u32,
    ) -> io::Result<MemoryRegion> {
        let register = self
            .functions
            .ibv_reg_dmabuf_mr
            .ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the caller's promise.
        self.relaxed_if_known(access, |access| unsafe {
            register(self.domain, offset, length as usize, base, fd, access)
        })
    }

    /// Libraries from before 2020 refuse relaxed ordering, where newer ones drop it.
    fn relaxed_if_known(
        self: &Arc<Self>,
        access: u32,
        register: impl Fn(u32) -> *mut ibv_mr,
    ) -> io::Result<MemoryRegion> {
        let strict = access & !IBV_ACCESS_RELAXED_ORDERING;
        (self.region(register(access))).or_else(|error| match error.raw_os_error() {
            Some(libc::EINVAL) if strict != access => self.region(register(strict)),
            _ => Err(error),
        })
    }

    fn region(self: &Arc<Self>, raw: *mut ibv_mr) -> io::Result<MemoryRegion> {
        // SAFETY: the library has just returned it.
        let &ibv_mr { lkey, rkey, .. } =
            unsafe { raw.as_ref() }.ok_or_else(io::Error::last_os_error)?;
        Ok(MemoryRegion {
            _region: self.own(raw, self.functions.ibv_dereg_mr),
            lkey,
            rkey,
        })
    }

    pub fn address_handle(self: &Arc<Self>, mut path: ibv_ah_attr) -> Result<AddressHandle> {
        let mut raw = null_mut();
        let code = resolving(|| {
            // SAFETY: the domain is alive.
            raw = unsafe { (self.functions.ibv_create_ah)(self.domain, &mut path) };
            -i32::from(raw.is_null())
        });
        done(code, "find a path to the peer's port")?;
        Ok(AddressHandle(self.own(raw, self.functions.ibv_destroy_ah)))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.is_ours() {
            fork::forget(self.operations().cmd_fd);
            // SAFETY: everything made from the device held it alive, and so is gone.
            unsafe {
                if !self.domain.is_null() {
                    (self.functions.ibv_dealloc_pd)(self.domain);
                }
                (self.functions.ibv_close_device)(self.context);
            }
        }
    }
}

struct Owned<T> {
    device: Arc<Device>,
    raw: *mut T,
    free: unsafe extern "C" fn(*mut T) -> i32,
}

// SAFETY: the library's objects may be used from any thread, also at the same time.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.device.is_ours() {
            // SAFETY: `free` goes with the object, which is freed once.
            unsafe { (self.free)(self.raw) };
        }
    }
}

pub struct MemoryRegion {
    _region: Owned<ibv_mr>,
    pub lkey: u32,
    pub rkey: u32,
}

pub struct AddressHandle(Owned<std::ffi::c_void>);

impl AddressHandle {
    pub fn raw(&self) -> Opaque {
        self.0.raw
    }
}
