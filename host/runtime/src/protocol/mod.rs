//! The protocols, written once above all lanes. They do no I/O of their own, and read no clock but
//! to give up on a card that has hung.
//!
//! Tagged messages, active messages, puts and the answers to gets are all *messages*: an envelope
//! with either the payload (eager) or an offer (rendezvous). The receiver of an offer chooses how
//! to fetch it, and ends it with `Finish`. A put between host buffers needs no offer, and is pushed.
//!
//! | Module | Job |
//! |---|---|
//! | `engine` | The state, and the loop that drives it |
//! | `peer`, `connect`, `closing` | Peers, their connections, and how they end |
//! | `epochs` | Order across reconnects |
//! | `budget`, `headers` | Flow control: windows and credits, and the headers that wait for their handler |
//! | `outbox`, `send`, `offers`, `serve` | What goes out: frames in order, messages, their offers, pulled ranges |
//! | `requests`, `slots`, `pending` | Requests, their table, and each peer's operations |
//! | `direct`, `fetch` | The short cuts for small host messages, and for long ones |
//! | `inbound`, `arrival`, `receive` | What comes in, and its matching |
//! | `delivery`, `parts`, `rails` | Moving a matched payload into its buffer |
//! | `handles`, `keys`, `initiator`, `target`, `atomic`, `nic_atomics` | One-sided operations |
//! | `offload` | Mirroring receives into a card that matches tags, and sending to such a card |
//! | `leases` | Memory that is registered with a lane |
//!
//! Two rules hold throughout. Code that runs inside a lane's callback never calls a lane; it
//! queues a task. And an operation counts its `holds`, the things that may still touch its
//! buffer, and completes only when there are none.

mod arrival;
mod atomic;
mod budget;
mod closing;
mod connect;
mod delivery;
mod direct;
mod engine;
mod epochs;
mod fetch;
mod halt;
mod handles;
mod headers;
mod headroom;
mod inbound;
mod initiator;
mod keys;
mod leases;
mod limits;
mod nic_atomics;
mod offers;
mod offload;
mod outbox;
mod parts;
mod peer;
mod pending;
mod rails;
mod receive;
mod requests;
mod send;
mod serve;
mod slots;
mod tally;
mod target;

pub use arrival::Arrival;
pub use atomic::{Atomic, AtomicOp};
pub use engine::{Engine, Notice};
pub use halt::Halt;
pub use keys::RemoteKey;
pub use peer::{Endpoint, EndpointEvent};
pub use receive::{Filter, Message};
pub use requests::{Completion, Notify, Request};
