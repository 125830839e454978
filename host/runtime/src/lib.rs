//! Memlane moves bytes between processes, wherever the bytes live. Hand it a pointer: it finds out
//! what memory that is, picks the fastest lane that its plugins offer, and completes the operation
//! or says why it could not.
//!
//! A [`Context`] loads the plugins. A [`Worker`] sends and receives; two of them meet by exchanging
//! an [`Address`]. Each operation comes in three forms:
//!
//! | Form | Buffer | Example |
//! |---|---|---|
//! | Blocking | A borrowed slice | [`Worker::send`] |
//! | `start_*` | Owned by the worker until [`Worker::finish`] | [`Worker::start_send`] |
//! | `post_*`, unsafe | Any pointer, of any kind and shape | [`Worker::post_send`] |
//!
//! A call that returns a [`Request`] has only started its work: [`Worker::wait`] ends it.
//!
//! ```
//! use memlane::{Context, Filter};
//!
//! # let mut config = memlane::Config::new();
//! # config.set("net_devices", "lo").set("transports", "self");
//! let mut worker = Context::with_config(&config)?.worker()?;
//! let myself = worker.connect(&worker.address().clone())?;
//! worker.send(myself, 7, b"hello")?;
//!
//! let mut room = [0; 16];
//! let message = worker.receive(Filter::tag(7), &mut room)?;
//! assert_eq!(&room[..message.length], b"hello");
//! # Ok::<(), memlane::Error>(())
//! ```

mod api;
mod callback;
mod clock;
mod config;
mod counters;
mod discovery;
mod error;
mod fork;
#[cfg(any(fuzzing, test))]
pub mod fuzzing;
mod group;
mod handle;
mod identity;
#[doc(hidden)]
pub mod inspect;
mod log;
mod matching;
mod memory;
mod plugin;
mod protocol;
mod queue;
mod raw_box;
mod route;
mod table;
mod wire;

use memlane_plugin_api::process::thread;

pub use api::{
    ActiveMessage, Context, Deregistration, DeviceInfo, LaneInfo, Listener, MemoryInfo,
    OwnedBuffer, SendOptions, SharedWorker, Signal, Transfer, Waker, Worker, WorkerGuard,
};
pub use config::{Config, SettingInfo, SettingSource};
pub use discovery::{PluginReport, PluginState};
pub use error::{Error, ErrorKind, Result};
pub use group::{
    Group, Halo, HaloMethod, HaloOptions, HaloReport, HaloRoute, HaloSegment, ReduceOp, Reducible,
};
pub use memlane_plugin_api::manifest::Linked;
pub use memory::allocation::Allocation;
pub use memory::buffer::Buffer;
pub use memory::handles::{MemoryHandle, RemoteAccess};
pub use memory::packed::Packer;
pub use memory::reserve::ReserveAllocator;
#[doc(hidden)]
pub use memory::reserve::check_memory;
pub use protocol::{
    Atomic, AtomicOp, Completion, Endpoint, EndpointEvent, Filter, Message, RemoteKey, Request,
};
pub use route::{Protocol, Route, RouteReport, machine_kind};
pub use wire::address::Address;
