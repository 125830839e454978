//! The [`Transport`] trait. The contract of each method is on its entry in [`TransportTable`].

use std::ffi::c_void;
use std::io::IoSlice;
use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;

use super::host::c_text;
pub use super::offers::TransportOffers;
pub use super::transport_shims::table;
#[cfg(doc)]
use crate::abi::TransportTable;
use crate::abi::{
    AtomicOp, Connection, Cookie, EventTable, Growable, MAX_KEY, Region, Status, Token,
    TransportInfo,
};
use crate::{Error, Plugin, Result};

/// What became of an operation that did not fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It is done, and no completion follows.
    Done,
    /// It has started, and its completion follows.
    Pending,
    /// Nothing happened; the host tries again after progress.
    Busy,
}

impl From<Outcome> for Status {
    #[inline]
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Done => Status::OK,
            Outcome::Pending => Status::PENDING,
            Outcome::Busy => Status::BUSY,
        }
    }
}

/// What [`Transport::next_message`] finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled<'a> {
    /// A whole message.
    Message {
        /// Its connection's.
        cookie: Cookie,
        /// Its bytes.
        data: &'a [u8],
        /// The round ends with it.
        is_last: bool,
    },
    /// The round ends without another message, and nothing else is due.
    Nothing,
    /// Something that only [`Transport::progress`] can do or report.
    NeedsProgress,
}

/// A put or a get.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transfer<'a> {
    /// The local buffer.
    pub local: *mut u8,
    /// Its registration, if the transport asked for one.
    pub local_registration: u64,
    /// The number of bytes; never zero.
    pub length: usize,
    /// The address in the peer's process.
    pub remote: u64,
    /// The peer's key, unchecked.
    pub key: &'a [u8],
    /// Names the completion.
    pub token: Token,
    /// `TRANSFER_*` flags.
    pub flags: u64,
}

/// An atomic operation.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Atomic<'a> {
    /// What to do.
    pub op: AtomicOp,
    /// 4 or 8 bytes.
    pub width: u32,
    /// The operand.
    pub operand: u64,
    /// What a compare-swap expects.
    pub compare: u64,
    /// The address in the peer's process.
    pub remote: u64,
    /// The peer's key, unchecked.
    pub key: &'a [u8],
    /// Names the completion.
    pub token: Token,
}

/// Registered memory.
#[derive(Clone, Copy, Debug)]
pub struct Registration {
    pub(super) id: u64,
    key: [u8; MAX_KEY],
    key_length: usize,
}

impl Registration {
    /// `id` names it to this transport, and `key` to peers.
    ///
    /// # Panics
    /// If `key` is longer than [`MAX_KEY`].
    #[inline]
    pub fn new(id: u64, key: &[u8]) -> Self {
        let mut registration = Self {
            id,
            key: [0; MAX_KEY],
            key_length: key.len(),
        };
        registration.key[..key.len()].copy_from_slice(key);
        registration
    }

    #[inline]
    pub(super) fn key(&self) -> &[u8] {
        &self.key[..self.key_length]
    }
}

/// Reports events to the host during [`Transport::progress`]. See [`EventTable`].
pub struct Events<'a> {
    table: *const EventTable,
    context: *mut c_void,
    call: PhantomData<&'a mut ()>,
}

impl Events<'_> {
    /// # Safety
    /// Both arguments come from the `progress` call that is running, which the result does not
    /// outlive.
    #[inline]
    pub(super) unsafe fn new(table: *const EventTable, context: *mut c_void) -> Self {
        Self {
            table,
            context,
            call: PhantomData,
        }
    }

    /// The table as far as the host has it, and the context of its entries.
    #[inline]
    pub(super) fn known(&self) -> (EventTable, *mut c_void) {
        // SAFETY: `new` was promised a live table.
        (unsafe { EventTable::read_known(self.table) }, self.context)
    }

    /// A peer has connected. Later events name the connection by the returned cookie.
    pub fn accepted(&mut self, connection: Connection) -> Cookie {
        // SAFETY: `new` was promised a live table and context, and this entry is not null.
        unsafe { (*self.table).accepted.unwrap_unchecked()(self.context, connection) }
    }

    /// A whole message has arrived.
    #[inline]
    pub fn message(&mut self, cookie: Cookie, data: &[u8]) {
        // SAFETY: as in `accepted`; `data` outlives the call.
        unsafe {
            (*self.table).message.unwrap_unchecked()(
                self.context,
                cookie,
                data.as_ptr(),
                data.len(),
            )
        }
    }

    /// A pending operation has ended. Success carries an atomic's old value, and otherwise zero.
    pub fn completed(&mut self, token: Token, result: std::result::Result<u64, &Error>) {
        if token == Token::NONE {
            return;
        }
        let (status, value, cause) = match result {
            Ok(value) => (Status::OK, value, None),
            Err(error) => (error.status(), 0, Some(c_text(error.message()))),
        };
        let cause = cause.as_ref().map_or(ptr::null(), |cause| cause.as_ptr());
        // SAFETY: as in `accepted`; the cause outlives the call.
        unsafe {
            (*self.table).completed.unwrap_unchecked()(self.context, token, status, value, cause)
        }
    }

    /// The peer has died or disconnected.
    pub fn failed(&mut self, cookie: Cookie, error: &Error) {
        let cause = c_text(error.message());
        // SAFETY: as in `accepted`; the cause outlives the call.
        unsafe {
            (*self.table).failed.unwrap_unchecked()(
                self.context,
                cookie,
                error.status(),
                cause.as_ptr(),
            )
        }
    }
}

/// One opened device of a transport plugin. Dropping it is [`TransportTable::close`].
pub trait Transport: Sized + Send + 'static {
    /// The plugin that it belongs to.
    type Plugin: Plugin;

    /// The optional methods that it implements.
    const OFFERS: TransportOffers = TransportOffers::empty();

    /// See [`TransportTable::open`]. `None` past the last device.
    fn open(plugin: &Arc<Self::Plugin>, index: u32) -> Result<Option<Self>>;

    /// Its capabilities and costs.
    fn info(&self) -> TransportInfo;

    /// See [`TransportTable::address`].
    fn address(&self) -> Vec<u8>;

    /// See [`TransportTable::reach`].
    fn reach(&mut self, address: &[u8]) -> Result<()>;

    /// See [`TransportTable::connect`].
    fn connect(&mut self, address: &[u8], cookie: Cookie) -> Result<Connection>;

    /// See [`TransportTable::disconnect`].
    fn disconnect(&mut self, connection: Connection);

    /// See [`TransportTable::send`].
    fn send(
        &mut self,
        connection: Connection,
        pieces: &[IoSlice<'_>],
        deferrable: bool,
        token: Token,
    ) -> Result<Outcome>;

    /// See [`TransportTable::progress`]. Returns how many things happened.
    fn progress(&mut self, housekeeping: bool, events: &mut Events<'_>) -> Result<u32>;

    /// See [`TransportTable::reserve`]. The slice has exactly `length` bytes.
    fn reserve(&mut self, _connection: Connection, _length: usize) -> Option<&mut [u8]> {
        None
    }

    /// See [`TransportTable::commit`].
    fn commit(&mut self, _connection: Connection, _length: usize) -> Result<()> {
        Err(Error::unsupported("commit"))
    }

    /// See [`TransportTable::wakeup_fd`].
    fn wakeup_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// See [`TransportTable::arm`]. True if the worker may sleep.
    fn arm(&mut self) -> Result<bool> {
        Err(Error::unsupported("arm"))
    }

    /// See [`TransportTable::register_memory`].
    ///
    /// # Safety
    /// The region stays valid until `deregister` or the end of the transport.
    unsafe fn register(&mut self, _region: &Region, _access: u32) -> Result<Registration> {
        Err(Error::unsupported("registration"))
    }

    /// See [`TransportTable::deregister_memory`].
    fn deregister(&mut self, _registration: u64) {}

    /// See [`TransportTable::get`].
    ///
    /// # Safety
    /// The local buffer stays writable until the completion or the end of the transport.
    unsafe fn get(&mut self, _connection: Connection, _transfer: &Transfer<'_>) -> Result<Outcome> {
        Err(Error::unsupported("get"))
    }

    /// See [`TransportTable::put`].
    ///
    /// # Safety
    /// The local buffer stays readable until the completion or the end of the transport.
    unsafe fn put(&mut self, _connection: Connection, _transfer: &Transfer<'_>) -> Result<Outcome> {
        Err(Error::unsupported("put"))
    }

    /// See [`TransportTable::atomic`].
    fn atomic(&mut self, _connection: Connection, _atomic: &Atomic<'_>) -> Result<Outcome> {
        Err(Error::unsupported("atomic"))
    }

    /// See [`TransportTable::allocate_memory`]. Returns the address too.
    fn allocate(&mut self, _length: u64) -> Result<(u64, Registration)> {
        Err(Error::unsupported("memory on the device"))
    }

    /// See [`TransportTable::shutdown`].
    fn shutdown(&mut self, _connection: Connection) {}

    /// See [`TransportTable::next_message`].
    fn next_message(&mut self) -> Polled<'_> {
        Polled::NeedsProgress
    }
}
