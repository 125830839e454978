//! The libfabric provider `memlane`. It translates calls and completions; matching, protocols and
//! memory detection are the runtime's. Each libfabric endpoint is one worker.
//!
//! | Module | Job |
//! |---|---|
//! | `sys`, `error` | libfabric's ABI and codes |
//! | `info` | What is offered, and to whom |
//! | `fabric`, `domain`, `object`, `lock` | Objects, and the one way into a domain's state |
//! | `name`, `vector`, `peers` | From an endpoint's name to a connection |
//! | `directory`, `lookup`, `interfaces` | Handing out and fetching the addresses that names cannot hold |
//! | `endpoint`, `operation` | An endpoint, and what is in flight on it |
//! | `send`, `receive`, `multi`, `rma`, `atomic`, `update` | The transfers |
//! | `deferred`, `cancel` | Transfers that the runtime does not have yet, and withdrawing any |
//! | `injection`, `background` | Injections that outlast their call, and the thread that drives them |
//! | `process` | The process's domains, and its exit |
//! | `entries`, `queue`, `counter`, `wait` | Completions |
//! | `region`, `buffer` | The application's memory |
//!
//! Six functions on a small message's path are `inline(always)`, which saves a fifth of its
//! instructions.
//!
//! Every `extern "C"` function has the contract of the libfabric call whose table entry it is.

mod atomic;
mod background;
mod buffer;
mod cancel;
mod counter;
mod deferred;
mod directory;
mod domain;
mod endpoint;
mod entries;
mod error;
mod fabric;
mod info;
mod injection;
mod interfaces;
mod lock;
mod lookup;
mod multi;
mod name;
mod object;
mod operation;
mod peers;
mod process;
mod queue;
mod receive;
mod region;
mod rma;
mod send;
mod sys;
mod update;
mod vector;
mod wait;

use std::ffi::{CStr, c_void};
use std::ptr;

use sys::{Call, fi_provider};

#[global_allocator]
static ALLOCATOR: memlane::ReserveAllocator = memlane::ReserveAllocator;

const NAME: &CStr = c"memlane";

/// What libfabric calls when it loads a provider. Null if its own functions cannot be found.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut c_void {
    let describe = || {
        let number = |text: &str| text.parse().unwrap_or(0);
        Some(Box::new(fi_provider {
            version: sys::version(
                number(env!("CARGO_PKG_VERSION_MAJOR")),
                number(env!("CARGO_PKG_VERSION_MINOR")),
            ),
            // libfabric passes over a provider that is older than what the application asks for.
            fi_version: sys::Library::get()?.version,
            context: [0; 4],
            name: NAME.as_ptr(),
            getinfo: Call(info::get as _),
            fabric: Call(fabric::open as _),
            cleanup: Call(ptr::null()),
        }))
    };
    // libfabric writes to it, and keeps it for the life of the process.
    match std::panic::catch_unwind(describe) {
        Ok(Some(provider)) => Box::into_raw(provider).cast(),
        _ => ptr::null_mut(),
    }
}
