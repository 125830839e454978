//! Memlane moves bytes between processes, wherever the bytes live.
//!
//! A context loads the plugins. A worker sends and receives, and two of them meet by exchanging
//! addresses. An operation yields a request, whose result is taken exactly once: by a test, a
//! wait, a callback or the completion queue. Its buffer stays valid until then.
//!
//! Rules that hold throughout:
//! - A negative status is an error, and memlane_last_error() has its cause in words. An operation
//!   whose call fails has not started.
//! - A struct that starts with `size` grows only at its end. Set `size` to its sizeof, for outputs
//!   too. Zero means default, and so does a null pointer to parameters or options. Unknown flags,
//!   and unknown fields that are not zero, give MEMLANE_ERROR_UNSUPPORTED.
//! - A null or stale handle gives MEMLANE_ERROR_INVALID_ARGUMENT. Memory handles and remote keys
//!   serve every worker of their context. Other handles that are integers mean something only to the
//!   worker that made them.
//! - One thread at a time uses a worker, unless it was made thread-safe; the same goes for a group
//!   and for a halo plan. Contexts and allocations are thread-safe. Nothing is destroyed while a
//!   call is using it.
//! - Callbacks run only while their worker makes progress, and never inside one another. They may
//!   call anything but memlane_worker_destroy() on it, and must return: no exception, no longjmp.
//!   What they are given is valid until then.
//! - A process may fork at any time, and goes on unharmed. The child may use an inherited context,
//!   and make workers of its own. It may destroy an inherited worker, allocation, group or halo
//!   plan, which only ends its handle; any other call on one, or on a worker's listener, endpoint,
//!   request or memory, gives MEMLANE_ERROR_INVALID_ARGUMENT. Memory from memlane_mem_alloc() and
//!   a plan's buffers may still be the parent's, so the child must not write to them.
//! - Time-outs are in nanoseconds. A negative one, such as MEMLANE_FOREVER, sets no limit.
#![allow(non_camel_case_types)]

// The header keeps this order.
mod status;

mod context;

mod worker;

mod endpoint;

mod listener;

mod options;

mod packer;

mod request;

mod tagged;

mod active;

mod memory;

mod one_sided;

mod allocation;

mod group;

mod halo;

mod report;

mod access;
mod argument;
mod handle;
mod keys;

#[global_allocator]
static ALLOCATOR: memlane::ReserveAllocator = memlane::ReserveAllocator;
