//! A safe face for one opened device of a Transport table.

use std::any::Any;
use std::ffi::{CStr, c_char, c_void};
use std::io::IoSlice;
use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;
use std::sync::Arc;

use memlane_plugin_api::Outcome;
use memlane_plugin_api::abi::*;
use smallvec::SmallVec;

use super::instance::Instance;
use super::offload::TagEvents;
use super::port::Port;
use super::{not_offered, required};
use crate::{Error, ErrorKind, Result};

/// The host never asks for a longer put or get.
const MAX_TRANSFER: u64 = 1 << 30;

/// Takes the events of [`Transport::progress`].
pub trait Events: TagEvents {
    fn accepted(&mut self, connection: Connection) -> Cookie;
    fn message(&mut self, cookie: Cookie, frame: &[u8]);
    fn completed(&mut self, token: Token, result: Result<u64>);
    fn failed(&mut self, cookie: Cookie, error: Error);
    /// Where a panic in one of these waits until the plugin has returned.
    fn panic(&mut self) -> &mut Option<Box<dyn Any + Send>>;
}

/// Memory that is registered with one transport.
#[derive(Clone, Debug)]
pub struct Registration {
    pub id: u64,
    pub key: SmallVec<[u8; 16]>,
}

pub struct Transport {
    /// Once it is closed, every call gives the cause.
    raw: Result<*mut c_void>,
    pub port: Port,
    table: TransportTable,
    pub(super) instance: Arc<Instance>,
    pub(super) tag_table: Option<Box<TagOffloadTable>>,
}

// SAFETY: the ABI lets a transport move between threads as long as its calls do not overlap, and
// they all take `&mut self`.
unsafe impl Send for Transport {}

impl Transport {
    /// Opens a device. `None` past the last one, or if the plugin has no Transport table.
    pub fn open(instance: &Arc<Instance>, index: u32) -> Result<Option<(Self, TransportInfo)>> {
        if instance.table().transport.is_null() {
            return Ok(None);
        }
        // SAFETY: a loaded plugin's tables live for ever.
        let table = unsafe { TransportTable::read_known(instance.table().transport) };
        let (mut raw, mut info) = (ptr::null_mut(), TransportInfo::EMPTY);
        // SAFETY: the instance is open, and both outputs are writable.
        match unsafe { required(table.open)(instance.raw(), index, &mut raw, &mut info) } {
            Status::OK => {}
            Status::NOT_FOUND => return Ok(None),
            status => return Err(instance.error(status)),
        }
        let tag_table = instance.table().tag_offload;
        let transport = Self {
            // SAFETY: as for the other table.
            tag_table: (!tag_table.is_null())
                .then(|| Box::new(unsafe { TagOffloadTable::read_known(tag_table) })),
            raw: Ok(raw),
            port: Port::open(raw, &table),
            table,
            instance: instance.clone(),
        };
        if info.max_message < MIN_MESSAGE as u64 {
            let message = format!(
                "its messages hold {} bytes, and at least {MIN_MESSAGE} are needed",
                info.max_message
            );
            return Err(Error::new(ErrorKind::Plugin, message));
        }
        info.max_message = info.max_message.min(1 << 20);
        info.max_transfer = if info.max_transfer == 0 {
            MAX_TRANSFER
        } else {
            info.max_transfer.min(MAX_TRANSFER)
        };
        info.bandwidth = info.bandwidth.max(1);
        if info.transfer_bandwidth == 0 {
            info.transfer_bandwidth = info.bandwidth;
        }
        Ok(Some((transport, info)))
    }

    pub fn can_get(&self) -> bool {
        self.table.get.is_some() && self.table.register_memory.is_some()
    }

    pub fn can_put(&self) -> bool {
        self.table.put.is_some() && self.table.register_memory.is_some()
    }

    pub fn can_shut_down(&self) -> bool {
        self.table.shutdown.is_some()
    }

    pub fn can_write_in_place(&self) -> bool {
        self.table.reserve.and(self.table.commit).is_some()
    }

    /// Whether a sleeping worker can rely on `arm`.
    pub fn can_wake(&self) -> bool {
        self.table.arm.is_some()
    }

    pub fn is_open(&self) -> bool {
        self.raw.is_ok()
    }

    /// Closes the device after it failed. Nothing touches the buffers of its operations any more.
    pub fn close(&mut self, cause: Error) {
        if let Ok(raw) = self.raw {
            self.raw = Err(cause);
            self.port.close();
            // SAFETY: the handle is open, and is forgotten above.
            unsafe { required(self.table.close)(raw) }
        }
    }

    #[inline]
    pub(super) fn raw(&self) -> Result<*mut c_void> {
        self.raw.clone()
    }

    #[inline]
    pub(super) fn outcome(&self, status: Status) -> Result<Outcome> {
        match status {
            Status::OK => Ok(Outcome::Done),
            Status::PENDING => Ok(Outcome::Pending),
            Status::BUSY => Ok(Outcome::Busy),
            _ => Err(self.error(status)),
        }
    }

    /// The cause of the status that its last call gave.
    pub fn error(&self, status: Status) -> Error {
        self.instance.error(status)
    }

    pub fn address(&mut self) -> Result<Vec<u8>> {
        let (mut address, mut length) = (vec![0; MAX_TRANSPORT_ADDRESS], 0);
        // SAFETY: the handle is open, and the buffer has the agreed size.
        self.instance.check(unsafe {
            required(self.table.address)(self.raw()?, address.as_mut_ptr(), &mut length)
        })?;
        address.truncate(length);
        Ok(address)
    }

    pub fn reach(&mut self, address: &[u8]) -> Result<()> {
        // SAFETY: the handle is open, and the slice outlives the call.
        self.instance.check(unsafe {
            required(self.table.reach)(self.raw()?, address.as_ptr(), address.len())
        })
    }

    pub fn connect(&mut self, address: &[u8], cookie: Cookie) -> Result<Connection> {
        let mut connection = Connection(0);
        // SAFETY: the handle is open, and the slice and the output outlive the call.
        let status = unsafe {
            required(self.table.connect)(
                self.raw()?,
                address.as_ptr(),
                address.len(),
                cookie,
                &mut connection,
            )
        };
        self.instance.check(status).map(|()| connection)
    }

    /// `connection` is not used again; the same holds for the calls below while it is in use.
    pub fn disconnect(&mut self, connection: Connection) {
        if let Ok(raw) = self.raw() {
            // SAFETY: the handle is open, and the engine forgets a link when it disconnects it.
            unsafe { required(self.table.disconnect)(raw, connection) }
        }
    }

    /// Only `disconnect` follows it.
    pub fn shutdown(&mut self, connection: Connection) {
        if let (Ok(raw), Some(shutdown)) = (self.raw(), self.table.shutdown) {
            // SAFETY: the handle is open, and the engine sends nothing more on the connection.
            unsafe { shutdown(raw, connection) }
        }
    }

    #[inline]
    pub fn send(
        &mut self,
        connection: Connection,
        pieces: &[IoSlice<'_>],
        flags: u32,
        token: Token,
    ) -> Result<Outcome> {
        // SAFETY: the handle is open, the pieces outlive the call, and `IoSlice` has the layout
        // of `struct iovec`, as `IoVec` has.
        self.outcome(unsafe {
            required(self.table.send)(
                self.raw()?,
                connection,
                pieces.as_ptr().cast(),
                pieces.len(),
                flags,
                token,
            )
        })
    }

    /// Returns how many things happened. An error means that the whole device has failed.
    #[inline(always)]
    pub fn progress<E: Events>(&mut self, housekeeping: bool, events: &mut E) -> Result<u32> {
        let flags = u32::from(housekeeping) * PROGRESS_HOUSEKEEPING;
        let (&Ok(raw), context) = (&self.raw, ptr::from_mut(events).cast()) else {
            return Ok(0);
        };
        // SAFETY: the handle is open, and the table's callbacks expect exactly this context.
        let count =
            unsafe { required(self.table.progress)(raw, flags, &Sink::<E>::TABLE, context) };
        match (u32::try_from(count), events.panic()) {
            (Ok(count), None) => Ok(count),
            (_, panic) => Err(self.progress_failed(count, panic)),
        }
    }

    #[cold]
    fn progress_failed(&self, status: i32, panic: &mut Option<Box<dyn Any + Send>>) -> Error {
        match panic.take() {
            Some(panic) => resume_unwind(panic),
            None => self.instance.error(Status(status)),
        }
    }

    pub fn wakeup_fd(&self) -> Option<BorrowedFd<'_>> {
        self.table.arm?;
        // SAFETY: the handle is open, and its descriptor lives as long as it does.
        unsafe {
            let fd = self.table.wakeup_fd?(self.raw().ok()?);
            (fd >= 0).then(|| BorrowedFd::borrow_raw(fd))
        }
    }

    /// Whether the worker may sleep. After a failure it may not: `progress` reports the cause.
    pub fn arm(&mut self) -> bool {
        let (Some(arm), Ok(raw)) = (self.table.arm, self.raw()) else {
            return true;
        };
        // SAFETY: the handle is open.
        unsafe { arm(raw) == Status::OK }
    }

    /// # Safety
    /// The region stays valid until it is deregistered or the transport is closed.
    #[inline(always)]
    pub unsafe fn register(&mut self, region: &Region, access: u32) -> Result<Registration> {
        let register = self
            .table
            .register_memory
            .ok_or_else(|| not_offered("registration"))?;
        let (mut id, mut key, mut length) = (0, [0; MAX_KEY], 0);
        // SAFETY: the handle is open, the outputs have the agreed sizes, and the caller vouches
        // for the memory.
        self.instance.check(unsafe {
            register(
                self.raw()?,
                region,
                access,
                &mut id,
                key.as_mut_ptr(),
                &mut length,
            )
        })?;
        let key = SmallVec::from_slice(&key[..length.min(MAX_KEY)]);
        Ok(Registration { id, key })
    }

    /// Memory on the device, and its address. `None` if the plugin has no such call.
    pub fn allocate(&mut self, bytes: u64) -> Option<Result<(u64, Registration)>> {
        let (allocate, raw) = (self.table.allocate_memory?, self.raw().ok()?);
        let (mut address, mut id, mut key, mut length) = (0, 0, [0; MAX_KEY], 0);
        // SAFETY: the handle is open, and the outputs have the agreed sizes.
        let status = unsafe {
            allocate(
                raw,
                bytes,
                &mut address,
                &mut id,
                key.as_mut_ptr(),
                &mut length,
            )
        };
        let key = SmallVec::from_slice(&key[..length.min(MAX_KEY)]);
        Some(
            self.instance
                .check(status)
                .map(|()| (address, Registration { id, key })),
        )
    }

    pub fn deregister(&mut self, id: u64) {
        if let (Some(deregister), Ok(raw)) = (self.table.deregister_memory, self.raw()) {
            // SAFETY: the handle is open, and the registration is its own.
            unsafe { deregister(raw, id) }
        }
    }

    /// # Safety
    /// The key is readable.
    pub unsafe fn atomic(
        &mut self,
        connection: Connection,
        params: &AtomicParams,
    ) -> Result<Outcome> {
        let atomic = self.table.atomic.ok_or_else(|| not_offered("atomics"))?;
        // SAFETY: the handle is open, and the caller vouches for the key.
        self.outcome(unsafe { atomic(self.raw()?, connection, params) })
    }

    /// A put if `write`, otherwise a get.
    ///
    /// # Safety
    /// The key is readable, and the local buffer stays valid until the completion.
    pub unsafe fn transfer(
        &mut self,
        connection: Connection,
        write: bool,
        params: &TransferParams,
    ) -> Result<Outcome> {
        let transfer = if write {
            self.table.put
        } else {
            self.table.get
        }
        .ok_or_else(|| not_offered("put and get"))?;
        // SAFETY: the handle is open, and the caller vouches for the rest.
        self.outcome(unsafe { transfer(self.raw()?, connection, params) })
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        self.close(Error::new(ErrorKind::Cancelled, "the worker has ended"));
    }
}

/// The callbacks whose context is an `E`.
pub(super) struct Sink<E>(PhantomData<E>);

impl<E: Events> Sink<E> {
    const TABLE: EventTable = EventTable {
        accepted: Some(Self::accepted),
        message: Some(Self::message),
        completed: Some(Self::completed),
        failed: Some(Self::failed),
        tag_consumed: Some(Self::tag_consumed),
        tag_completed: Some(Self::tag_completed),
        tag_eager: Some(Self::tag_eager),
        tag_rendezvous: Some(Self::tag_rendezvous),
        ..EventTable::EMPTY
    };

    /// # Safety
    /// `context` is that of the running `progress`.
    #[inline(always)]
    pub(super) unsafe fn run(context: *mut c_void, event: impl FnOnce(&mut E)) {
        // SAFETY: the caller's promise; callbacks run one at a time.
        let events = unsafe { &mut *context.cast::<E>() };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(
            #[inline(always)]
            || event(events),
        )) {
            *events.panic() = Some(panic);
        }
    }

    unsafe extern "C" fn accepted(context: *mut c_void, connection: Connection) -> Cookie {
        let mut cookie = Cookie(0);
        // SAFETY: the plugin passes the context back.
        unsafe { Self::run(context, |events| cookie = events.accepted(connection)) };
        cookie
    }

    unsafe extern "C" fn message(
        context: *mut c_void,
        cookie: Cookie,
        data: *const u8,
        length: usize,
    ) {
        // SAFETY: the plugin passes the context back, and lends `length` bytes.
        unsafe {
            if data.is_null() {
                return Self::empty_message(context, cookie);
            }
            let frame = std::slice::from_raw_parts(data, length);
            Self::run(
                context,
                #[inline(always)]
                |events| events.message(cookie, frame),
            )
        }
    }

    #[cold]
    unsafe extern "C" fn empty_message(context: *mut c_void, cookie: Cookie) {
        // SAFETY: `message` passes the context on, and no byte is read.
        unsafe { Self::message(context, cookie, std::hint::black_box(ptr::dangling()), 0) }
    }

    unsafe extern "C" fn completed(
        context: *mut c_void,
        token: Token,
        status: Status,
        value: u64,
        cause: *const c_char,
    ) {
        // SAFETY: the plugin passes the context back, and lends a C string or null.
        unsafe {
            Self::run(context, |events| {
                events.completed(
                    token,
                    if status == Status::OK {
                        Ok(value)
                    } else {
                        Err(error(status, cause))
                    },
                )
            })
        }
    }

    unsafe extern "C" fn failed(
        context: *mut c_void,
        cookie: Cookie,
        status: Status,
        cause: *const c_char,
    ) {
        // SAFETY: as in `completed`.
        unsafe {
            Self::run(context, |events| {
                events.failed(cookie, error(status, cause))
            })
        }
    }
}

/// # Safety
/// `cause` is a C string or null.
#[cold]
pub(super) unsafe fn error(status: Status, cause: *const c_char) -> Error {
    if cause.is_null() {
        return Error::from_status(status, format!("the lane reported status {}", status.0));
    }
    // SAFETY: the caller's promise.
    Error::from_status(status, unsafe { CStr::from_ptr(cause) }.to_string_lossy())
}
