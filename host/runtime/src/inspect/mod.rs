//! What a worker tells `memlane inspect`. It is no part of the stable API: both come from one release.
//!
//! Each worker has two descriptors, which the kernel lets only the same user open, through `/proc`: a
//! `memfd` that holds its last report, and a pipe. A byte in the pipe asks for a new report, which the
//! worker writes in its housekeeping. So nothing is parsed on its side, and nothing can make it wait.
//! A report holds no payload, header, address or key.

#![allow(missing_docs, reason = "it is hidden")]

mod mailbox;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub(crate) use self::mailbox::Mailbox;
use crate::Result;
pub use crate::identity::Identity;
use crate::wire::sealed;

/// The name of the `memfd`.
pub const FILE: &str = "memlane-inspect";
pub(crate) const MAGIC: &[u8; 4] = b"MLin";

#[derive(Serialize, Deserialize)]
pub struct Report {
    /// How many it has written before this one. The first, which nobody asked for, has no state.
    pub serial: u64,
    /// The descriptor of the pipe, and its inode.
    pub doorbell: (i32, u64),
    pub process: Identity,
    /// Equal for the ranks of a job on this node.
    pub job: Option<u64>,
    pub worker: String,
    /// Workers with the same number share their counters.
    pub context: u32,
    pub lanes: Vec<String>,
    pub counters: BTreeMap<String, u64>,
    /// Why it is slower than it could be, and its process's last warnings.
    pub notes: Vec<String>,
    pub state: State,
}

impl Report {
    /// Fails on one that is being rewritten.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(sealed::open(MAGIC, "report", bytes)?.0)
    }
}

/// Each list is cut short, and has its full length beside it.
#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// The oldest first.
    pub operations: Vec<Operation>,
    pub operation_count: usize,
    pub unexpected: Vec<Unexpected>,
    pub unexpected_count: usize,
    /// What all unreceived messages take of the budget.
    pub held_bytes: u64,
    /// Those that the other lists name come first.
    pub peers: Vec<Peer>,
    pub peer_count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Send,
    ActiveMessage,
    Receive,
    Put,
    Get,
    Atomic,
    Flush,
    Close,
}

/// What an operation waits for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wait {
    /// A message that fits the receive.
    Message,
    /// The rest of the message that it has matched.
    Payload,
    /// The peer, to receive it.
    Receive,
    /// The same, but only because the peer's window was full.
    Window,
    /// The peer's answer to a request for credit.
    Credit,
    /// The connection, to be made.
    Connection,
    /// The connection, to take or deliver it.
    Lane,
    /// The operations before it to the same peer.
    Turn,
    /// The peer's answer.
    Answer,
    /// The application's GPU stream.
    Stream,
    /// A copy from its device.
    Copy,
}

#[derive(Serialize, Deserialize)]
pub struct Operation {
    pub kind: Kind,
    /// Since it was first seen in housekeeping, so its age is at least this.
    pub age_ms: u64,
    /// `None` for a receive from any source.
    pub peer: Option<String>,
    pub tag: Option<u64>,
    /// Of a receive that has not matched.
    pub mask: Option<u64>,
    /// Or an active message's handler.
    pub channel: u16,
    /// A lane that has taken a whole send is all that knows its tag, size and memory.
    pub size: Option<usize>,
    pub memory: Option<String>,
    pub waits_for: Wait,
}

#[derive(Serialize, Deserialize)]
pub struct Unexpected {
    /// `None` once its endpoint is closed.
    pub peer: Option<String>,
    pub tag: u64,
    pub channel: u16,
    pub size: usize,
    /// Otherwise its sender still has the payload, and waits.
    pub has_payload: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Peer {
    /// Its `Report::worker`.
    pub worker: String,
    pub process: Identity,
    pub same_node: bool,
    /// `open`, `unused`, `closing`, or why it has failed.
    pub state: String,
    /// That of its messages, and then those that carry only payload.
    pub lanes: Vec<String>,
    /// Why the others are not used.
    pub refused: Vec<String>,
    /// Each eager message counts with its bookkeeping, as it does in a window.
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// What is left of its window for this side.
    pub credit_bytes: u64,
    /// Its window at this side, and what its unreceived messages take of that.
    pub window_bytes: u64,
    pub held_bytes: u64,
}
