//! Connecting by host and port.

use std::ffi::{CStr, c_char};
use std::time::Duration;

use memlane::{Listener, Result};

use crate::access::{access, memlane_worker_t};
use crate::argument::{required, text, timeout};
use crate::endpoint::memlane_endpoint_t;
use crate::handle::numbered;
use crate::status::{guard, memlane_status_t};

/// A TCP port on which a worker gives out its address. Never zero.
pub type memlane_listener_t = u64;

fn listener_of(listener: memlane_listener_t) -> Result<Listener> {
    numbered(listener, Listener::from_raw, "listener")
}

/// # Safety
/// `host` and `password` are null, or C strings that outlive the call.
unsafe fn strings<'call>(
    host: *const c_char,
    password: *const c_char,
) -> Result<(&'call str, &'call [u8])> {
    // SAFETY: the caller's promise.
    unsafe {
        let password = if password.is_null() {
            c""
        } else {
            CStr::from_ptr(password)
        };
        Ok((text(host, "host")?, password.to_bytes()))
    }
}

/// Listens on a host name or address, such as "::" for all; port 0 picks a port. Whoever reaches
/// it and knows `password`, which may be null and never travels, can connect. New peers
/// are reported as MEMLANE_ENDPOINT_CONNECTED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_listen(
    worker: *mut memlane_worker_t,
    host: *const c_char,
    port: u16,
    password: *const c_char,
    listener: Option<&mut memlane_listener_t>,
) -> memlane_status_t {
    guard(|| {
        // SAFETY: the caller passes C strings.
        let ((host, password), listener) = (
            unsafe { strings(host, password) }?,
            required(listener, "listener")?,
        );
        *listener = access(worker)?
            .worker()
            .listen((host, port), password)?
            .to_raw();
        Ok(())
    })
}

/// The port that a listener is bound to.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_listener_port(
    worker: *mut memlane_worker_t,
    listener: memlane_listener_t,
    port: Option<&mut u16>,
) -> memlane_status_t {
    guard(|| {
        *required(port, "port")? = access(worker)?
            .worker()
            .listener_address(listener_of(listener)?)?
            .port();
        Ok(())
    })
}

/// Stops a listener. Its peers stay connected.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_listener_close(
    worker: *mut memlane_worker_t,
    listener: memlane_listener_t,
) -> memlane_status_t {
    guard(|| {
        access(worker)?
            .worker()
            .close_listener(listener_of(listener)?)
    })
}

/// Connects to the worker that listens on a host and port. It makes progress while it waits, and
/// keeps other threads out of the worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_connect_to(
    worker: *mut memlane_worker_t,
    host: *const c_char,
    port: u16,
    password: *const c_char,
    timeout_ns: i64,
    endpoint: Option<&mut memlane_endpoint_t>,
) -> memlane_status_t {
    guard(|| {
        // SAFETY: the caller passes C strings.
        let ((host, password), endpoint) = (
            unsafe { strings(host, password) }?,
            required(endpoint, "endpoint")?,
        );
        let timeout = timeout(timeout_ns).unwrap_or(Duration::MAX);
        *endpoint = access(worker)?
            .worker()
            .connect_to((host, port), password, timeout)?
            .to_raw();
        Ok(())
    })
}
