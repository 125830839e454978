//! The C entries of a [`Transport`].

use std::ffi::c_void;
use std::io::IoSlice;
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::guard::{guard, guard_void, input, output_bytes, panicked, report};
use super::plugin::{Instance, bytes, offered};
use super::transport::{Atomic, Events, Polled, Transfer, Transport, TransportOffers};
use crate::abi::*;
use crate::{Error, Host, Plugin, Result};

/// What a `transport` pointer points to.
struct Opened<T> {
    transport: T,
    host: Host,
    /// A call has panicked; the next `progress` reports it.
    is_broken: bool,
}

impl<T> Opened<T> {
    /// Runs a call on a transport that is not broken.
    #[inline]
    fn guarded(&mut self, body: impl FnOnce(&mut T) -> Result<Status>) -> Status {
        match catch_unwind(AssertUnwindSafe(|| body(&mut self.transport))) {
            Ok(Ok(status)) => status,
            Ok(Err(error)) => self.report(error),
            Err(payload) => self.report(panicked(payload)),
        }
    }

    #[cold]
    #[inline(never)]
    fn report(&mut self, error: Error) -> Status {
        let status = report(&self.host, error);
        self.is_broken |= status == Status::BROKEN;
        status
    }

    /// `extern "C"` cannot unwind, so callers jump here and need no stack frame for it.
    #[cold]
    #[inline(never)]
    extern "C" fn refuse(&mut self) -> Status {
        self.report(Error::new(Status::BROKEN, "the plugin panicked"))
    }
}

/// The table for `T`.
pub const fn table<P: Plugin, T: Transport<Plugin = P>>() -> TransportTable {
    let offers = T::OFFERS;
    let reserves = offers.contains(TransportOffers::RESERVE);
    let wakes = offers.contains(TransportOffers::WAKEUP);
    let registers = offers.intersects(
        TransportOffers::GET
            .union(TransportOffers::PUT)
            .union(TransportOffers::ATOMIC),
    );
    TransportTable {
        open: Some(open::<T>),
        close: Some(close::<T>),
        address: Some(address::<T>),
        reach: Some(reach::<T>),
        connect: Some(connect::<T>),
        disconnect: Some(disconnect::<T>),
        send: Some(send::<T>),
        progress: Some(progress::<T>),
        reserve: offered(reserves, reserve::<T>),
        commit: offered(reserves, commit::<T>),
        wakeup_fd: offered(wakes, wakeup_fd::<T>),
        arm: offered(wakes, arm::<T>),
        register_memory: offered(registers, register::<T>),
        deregister_memory: offered(registers, deregister::<T>),
        get: offered(offers.contains(TransportOffers::GET), transfer::<T, false>),
        put: offered(offers.contains(TransportOffers::PUT), transfer::<T, true>),
        atomic: offered(offers.contains(TransportOffers::ATOMIC), atomic::<T>),
        allocate_memory: offered(offers.contains(TransportOffers::ALLOCATE), allocate::<T>),
        shutdown: offered(offers.contains(TransportOffers::SHUTDOWN), shutdown::<T>),
        next_message: offered(
            offers.contains(TransportOffers::NEXT_MESSAGE),
            next_message::<T>,
        ),
        ..TransportTable::EMPTY
    }
}

/// Runs a guarded call on an open transport.
///
/// # Safety
/// `transport` came from `open::<T>`, and no other call on it is running.
#[inline]
pub(super) unsafe fn call<T>(
    transport: *mut c_void,
    body: impl FnOnce(&mut T) -> Result<Status>,
) -> Status {
    // SAFETY: the caller's promise.
    let opened = unsafe { &mut *transport.cast::<Opened<T>>() };
    if opened.is_broken {
        return opened.refuse();
    }
    opened.guarded(body)
}

#[inline]
pub(super) fn known_flags(flags: u32, known: u32) -> Result<()> {
    if flags & !known == 0 {
        Ok(())
    } else {
        Err(Error::unsupported("a flag of a newer ABI"))
    }
}

unsafe extern "C" fn open<T: Transport>(
    instance: *mut c_void,
    index: u32,
    out: *mut *mut c_void,
    info: *mut TransportInfo,
) -> Status {
    // SAFETY: the host passes an open instance and writable outputs.
    unsafe {
        let this = Instance::<T::Plugin>::from_raw(instance);
        guard(&this.host, || {
            let Some(transport) = T::open(&this.plugin, index)? else {
                return Ok(Status::NOT_FOUND);
            };
            transport.info().write_output(info);
            out.write(
                Box::into_raw(Box::new(Opened {
                    transport,
                    host: this.host.clone(),
                    is_broken: false,
                }))
                .cast(),
            );
            Ok(Status::OK)
        })
    }
}

unsafe extern "C" fn close<T: Transport>(transport: *mut c_void) {
    // SAFETY: `open` made this box, and the host closes it once.
    let Opened {
        transport, host, ..
    } = *unsafe { Box::from_raw(transport.cast::<Opened<T>>()) };
    guard_void(&host, || drop(transport));
}

unsafe extern "C" fn address<T: Transport>(
    transport: *mut c_void,
    out: *mut u8,
    length: *mut usize,
) -> Status {
    // SAFETY: the host passes its own transport and a buffer of the agreed size.
    unsafe {
        call(transport, |this: &mut T| {
            output_bytes(&this.address(), MAX_TRANSPORT_ADDRESS, out, length).map(|()| Status::OK)
        })
    }
}

unsafe extern "C" fn reach<T: Transport>(
    transport: *mut c_void,
    address: *const u8,
    length: usize,
) -> Status {
    // SAFETY: the host passes its own transport and `length` readable bytes.
    unsafe {
        call(transport, |this: &mut T| {
            this.reach(bytes(address, length)).map(|()| Status::OK)
        })
    }
}

unsafe extern "C" fn connect<T: Transport>(
    transport: *mut c_void,
    address: *const u8,
    length: usize,
    cookie: Cookie,
    out: *mut Connection,
) -> Status {
    // SAFETY: the host passes its own transport, `length` readable bytes and a writable output.
    unsafe {
        call(transport, |this: &mut T| {
            out.write(this.connect(bytes(address, length), cookie)?);
            Ok(Status::OK)
        })
    }
}

unsafe extern "C" fn disconnect<T: Transport>(transport: *mut c_void, connection: Connection) {
    // SAFETY: the host passes its own transport.
    unsafe {
        call(transport, |this: &mut T| {
            this.disconnect(connection);
            Ok(Status::OK)
        });
    }
}

unsafe extern "C" fn shutdown<T: Transport>(transport: *mut c_void, connection: Connection) {
    // SAFETY: the host passes its own transport.
    unsafe {
        call(transport, |this: &mut T| {
            this.shutdown(connection);
            Ok(Status::OK)
        });
    }
}

unsafe extern "C" fn send<T: Transport>(
    transport: *mut c_void,
    connection: Connection,
    pieces: *const IoVec,
    count: usize,
    flags: u32,
    token: Token,
) -> Status {
    // SAFETY: the host passes its own transport and `count` readable pieces. `IoSlice` is
    // guaranteed to have the layout of `struct iovec`, as `IoVec` has.
    unsafe {
        call(transport, |this: &mut T| {
            known_flags(flags, SEND_DEFERRABLE)?;
            let pieces = std::slice::from_raw_parts(pieces.cast::<IoSlice<'_>>(), count);
            this.send(connection, pieces, flags & SEND_DEFERRABLE != 0, token)
                .map(Status::from)
        })
    }
}

unsafe extern "C" fn progress<T: Transport>(
    transport: *mut c_void,
    flags: u32,
    events: *const EventTable,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the host passes its own transport, and events that live through this call.
    unsafe {
        call(transport, |this: &mut T| {
            known_flags(flags, PROGRESS_HOUSEKEEPING)?;
            let events = &mut Events::new(events, context);
            this.progress(flags & PROGRESS_HOUSEKEEPING != 0, events)
                .map(as_status)
        })
        .0
    }
}

unsafe extern "C" fn next_message<T: Transport>(
    transport: *mut c_void,
    cookie_out: *mut Cookie,
    message: *mut IoVec,
) -> Status {
    // SAFETY: the host passes its own transport and writable outputs. The message borrows the
    // transport, and the host's loan ends before its next call on that.
    unsafe {
        call(transport, |this: &mut T| {
            Ok(match this.next_message() {
                Polled::Message {
                    cookie,
                    data,
                    is_last,
                } => {
                    let (base, length) = (data.as_ptr(), data.len());
                    cookie_out.write(cookie);
                    message.write(IoVec { base, length });
                    if is_last { Status::OK } else { Status::PENDING }
                }
                Polled::Nothing => Status::NOT_FOUND,
                Polled::NeedsProgress => Status::BUSY,
            })
        })
    }
}

/// A count must never read as an error.
#[inline]
fn as_status(count: u32) -> Status {
    Status(count as i32 & i32::MAX)
}

unsafe extern "C" fn reserve<T: Transport>(
    transport: *mut c_void,
    connection: Connection,
    length: usize,
) -> *mut u8 {
    let mut room = std::ptr::null_mut();
    // SAFETY: the host passes its own transport.
    unsafe {
        call(transport, |this: &mut T| {
            if let Some(reserved) = this
                .reserve(connection, length)
                .filter(|reserved| reserved.len() >= length)
            {
                room = reserved.as_mut_ptr();
            }
            Ok(Status::OK)
        });
    }
    room
}

unsafe extern "C" fn commit<T: Transport>(
    transport: *mut c_void,
    connection: Connection,
    length: usize,
) -> Status {
    // SAFETY: the host passes its own transport.
    let opened = unsafe { &mut *transport.cast::<Opened<T>>() };
    // It is not broken: the call before was a `reserve` that gave room.
    opened.guarded(|this| this.commit(connection, length).map(|()| Status::OK))
}

unsafe extern "C" fn wakeup_fd<T: Transport>(transport: *mut c_void) -> i32 {
    let mut fd = -1;
    // SAFETY: the host passes its own transport.
    unsafe {
        call(transport, |this: &mut T| {
            fd = this.wakeup_fd().map_or(-1, |fd| fd.as_raw_fd());
            Ok(Status::OK)
        });
    }
    fd
}

unsafe extern "C" fn arm<T: Transport>(transport: *mut c_void) -> Status {
    // SAFETY: the host passes its own transport.
    unsafe {
        call(transport, |this: &mut T| {
            Ok(if this.arm()? {
                Status::OK
            } else {
                Status::BUSY
            })
        })
    }
}

unsafe extern "C" fn register<T: Transport>(
    transport: *mut c_void,
    region: *const Region,
    access: u32,
    id: *mut u64,
    key: *mut u8,
    key_length: *mut usize,
) -> Status {
    // SAFETY: the host passes its own transport, a region that it keeps valid, and writable
    // outputs of the agreed sizes.
    unsafe {
        call(transport, |this: &mut T| {
            known_flags(
                access,
                ACCESS_REMOTE_READ
                    | ACCESS_REMOTE_WRITE
                    | ACCESS_REMOTE_ATOMIC
                    | ACCESS_LOCAL_WRITE
                    | ACCESS_RENDEZVOUS,
            )?;
            // Every rendezvous registers, and a region is long, so it is copied only if its size differs.
            let region = match region.cast::<u64>().read() == size_of::<Region>() as u64 {
                true => &*region,
                false => &Region::read_known(region),
            };
            let registration = this.register(region, access)?;
            id.write(registration.id);
            output_bytes(registration.key(), MAX_KEY, key, key_length).map(|()| Status::OK)
        })
    }
}

unsafe extern "C" fn allocate<T: Transport>(
    transport: *mut c_void,
    length: u64,
    address: *mut u64,
    id: *mut u64,
    key: *mut u8,
    key_length: *mut usize,
) -> Status {
    // SAFETY: the host passes its own transport, and writable outputs of the agreed sizes.
    unsafe {
        call(transport, |this: &mut T| {
            let (base, registration) = this.allocate(length)?;
            address.write(base);
            id.write(registration.id);
            output_bytes(registration.key(), MAX_KEY, key, key_length).map(|()| Status::OK)
        })
    }
}

unsafe extern "C" fn deregister<T: Transport>(transport: *mut c_void, registration: u64) {
    // SAFETY: the host passes its own transport.
    unsafe {
        call(transport, |this: &mut T| {
            this.deregister(registration);
            Ok(Status::OK)
        });
    }
}

unsafe extern "C" fn transfer<T: Transport, const PUT: bool>(
    transport: *mut c_void,
    connection: Connection,
    params: *const TransferParams,
) -> Status {
    // SAFETY: the host passes its own transport and readable parameters, and keeps the local
    // buffer valid until the completion.
    unsafe {
        call(transport, |this: &mut T| {
            let params = input(params)?;
            let transfer = Transfer {
                local: params.local,
                local_registration: params.local_registration,
                length: params.length as usize,
                remote: params.remote,
                key: bytes(params.key, params.key_length as usize),
                token: params.token,
                flags: params.flags,
            };
            if params.flags & !(TRANSFER_SINGLE_COPY | TRANSFER_OPTIONAL) != 0 {
                return Err(crate::Error::unsupported("an unknown flag of a put or get"));
            }
            if PUT {
                this.put(connection, &transfer)
            } else {
                this.get(connection, &transfer)
            }
            .map(Status::from)
        })
    }
}

unsafe extern "C" fn atomic<T: Transport>(
    transport: *mut c_void,
    connection: Connection,
    params: *const AtomicParams,
) -> Status {
    // SAFETY: the host passes its own transport and readable parameters.
    unsafe {
        call(transport, |this: &mut T| {
            let AtomicParams {
                op,
                width,
                operand,
                compare,
                remote,
                key,
                key_length,
                token,
                ..
            } = input(params)?;
            let key = bytes(key, key_length as usize);
            this.atomic(
                connection,
                &Atomic {
                    op,
                    width,
                    operand,
                    compare,
                    remote,
                    key,
                    token,
                },
            )
            .map(Status::from)
        })
    }
}
