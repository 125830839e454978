//! Endpoints and their events.

use std::ffi::c_void;

use memlane::{Address, Endpoint, EndpointEvent, Result};

use crate::access::{Caller, access, memlane_worker_t};
use crate::argument::{Argument, Growable, array, growable, known_flags, required};
use crate::handle::numbered;
use crate::request::{memlane_request_t, start};
use crate::status::{MEMLANE_OK, guard, memlane_status_t, report};

/// A peer, as one worker sees it. Never zero.
pub type memlane_endpoint_t = u64;

/// Close flag: do not wait for the peer, and cancel every request that names it.
pub const MEMLANE_CLOSE_FORCE: u64 = 1;

/// Endpoint event: a peer for which there was no endpoint has connected.
pub const MEMLANE_ENDPOINT_CONNECTED: u32 = 1;
/// Endpoint event: the peer died or closed its side. Messages that had arrived can still be
/// received. Close the endpoint to free it.
pub const MEMLANE_ENDPOINT_FAILED: u32 = 2;

/// News about an endpoint.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_endpoint_event_t {
    pub size: u64,
    pub endpoint: memlane_endpoint_t,
    /// One of MEMLANE_ENDPOINT_*. Ignore those that you do not know.
    pub kind: u32,
    /// Why it failed; memlane_last_error() has the words.
    pub status: memlane_status_t,
}
growable!(memlane_endpoint_event_t);

/// Hears of peers that connect or fail.
pub type memlane_endpoint_callback_t = Option<
    unsafe extern "C" fn(
        worker: *mut memlane_worker_t,
        event: *const memlane_endpoint_event_t,
        argument: *mut c_void,
    ),
>;

#[inline(always)]
pub fn endpoint_of(endpoint: memlane_endpoint_t) -> Result<Endpoint> {
    numbered(endpoint, Endpoint::from_raw, "endpoint")
}

/// The endpoint for a worker's address, which may be this worker's. Asking again gives the same
/// one until it is closed. The connection is made at first use. Padding after the address is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_connect(
    worker: *mut memlane_worker_t,
    address: *const c_void,
    length: usize,
    endpoint: Option<&mut memlane_endpoint_t>,
) -> memlane_status_t {
    guard(|| {
        let endpoint = required(endpoint, "endpoint")?;
        // SAFETY: the caller passes that many bytes.
        let address = Address::from_bytes(unsafe { array(address, length, "address") }?)?;
        *endpoint = access(worker)?.worker().connect(&address)?.to_raw();
        Ok(())
    })
}

/// Connects now if nothing has yet, so that the peer hears of it and its death is noticed.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_endpoint_establish(
    worker: *mut memlane_worker_t,
    endpoint: memlane_endpoint_t,
) -> memlane_status_t {
    guard(|| access(worker)?.worker().establish(endpoint_of(endpoint)?))
}

/// Why nothing can be sent to the endpoint, or MEMLANE_OK.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_endpoint_status(
    worker: *mut memlane_worker_t,
    endpoint: memlane_endpoint_t,
) -> memlane_status_t {
    guard(|| {
        access(worker)?
            .worker()
            .endpoint_status(endpoint_of(endpoint)?)
    })
}

/// The address of the endpoint's peer, valid until the endpoint is closed.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_endpoint_address(
    worker: *mut memlane_worker_t,
    endpoint: memlane_endpoint_t,
    address: Option<&mut *const c_void>,
    length: Option<&mut usize>,
) -> memlane_status_t {
    guard(|| {
        let (address, length) = (required(address, "address")?, required(length, "length")?);
        let mut access = access(worker)?;
        let bytes = access
            .worker()
            .endpoint_address(endpoint_of(endpoint)?)?
            .as_bytes();
        (*address, *length) = (bytes.as_ptr().cast(), bytes.len());
        Ok(())
    })
}

/// Closes an endpoint once its sends, matched receives and one-sided operations have ended.
/// Receives that still wait for it are cancelled, and the peer sees its own endpoint fail. A close
/// with MEMLANE_CLOSE_FORCE may follow one without. Either completes when no buffer is in use.
/// The peer's sends that complete meanwhile still arrive, for receives from any source.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_endpoint_close(
    worker: *mut memlane_worker_t,
    endpoint: memlane_endpoint_t,
    flags: u64,
    request: Option<&mut memlane_request_t>,
) -> memlane_status_t {
    start(worker, request, |access| {
        known_flags(flags, MEMLANE_CLOSE_FORCE)?;
        let (worker, endpoint) = (access.worker(), endpoint_of(endpoint)?);
        if flags == 0 {
            worker.close(endpoint)
        } else {
            worker.force_close(endpoint)
        }
    })
}

/// Sets the worker's callback for endpoint events; null removes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_worker_on_endpoint_event(
    worker: *mut memlane_worker_t,
    callback: memlane_endpoint_callback_t,
    argument: *mut c_void,
) -> memlane_status_t {
    guard(|| {
        let (caller, argument) = (Caller::<true>(worker), Argument(argument));
        access(worker)?.worker().on_endpoint_event(move |_, event| {
            let Some(callback) = callback else { return };
            let (endpoint, kind, status) = match event {
                EndpointEvent::Connected(endpoint) => {
                    (endpoint, MEMLANE_ENDPOINT_CONNECTED, MEMLANE_OK)
                }
                EndpointEvent::Failed(endpoint, error) => {
                    (endpoint, MEMLANE_ENDPOINT_FAILED, report(&error))
                }
                _ => return,
            };
            let event = memlane_endpoint_event_t {
                endpoint: endpoint.to_raw(),
                kind,
                status,
                ..Growable::EMPTY
            };
            // SAFETY: the application's own function and argument.
            caller.run(|worker| unsafe { callback(worker, &event, argument.get()) });
        });
        Ok(())
    })
}
