//! Control frames: everything that is neither a message nor its payload.

use serde::{Deserialize, Serialize};

use super::key::Share;
use crate::{Error, ErrorKind};

/// A cause is cut to this many bytes, so that every control frame fits the smallest lane.
const MAX_CAUSE: usize = 512;

#[derive(Debug, Serialize, Deserialize)]
pub enum Control {
    /// The sender may have this much more on its way.
    Credit(u64),
    /// The receiver is done with the send that `request_id` names.
    Fin {
        request_id: u64,
        result: Result<Method, Fault>,
    },
    /// Asks for a range of a rendezvous's payload, as data frames.
    Pull {
        request_id: u64,
        part: u64,
        offset: u64,
        length: u64,
    },
    /// The sender cannot deliver a part.
    Abort {
        part: u64,
        fault: Fault,
    },
    /// Asks for a range of a region, as a message of the class `Reply`.
    Get {
        request: u64,
        region: u64,
        address: u64,
        length: u64,
    },
    Atomic(AtomicFrame),
    /// Answers an atomic that fetches.
    Fetched {
        request: u64,
        result: Result<u64, Fault>,
    },
    /// Asks for `Flushed` once every earlier put and atomic is applied.
    Flush,
    /// Carries the first failure of a put or atomic since the last flush.
    Flushed(Option<Fault>),
    Offload(OffloadStep),
    /// Ends a pushed put, whose bytes all came before it.
    Pushed {
        region: u64,
        address: u64,
        length: u64,
        signal: Option<AtomicFrame>,
    },
    /// A side's first frame. What follows comes `after` its frames of that epoch.
    Start {
        after: Option<u32>,
        /// The part of the window that it starts with.
        credit: u64,
    },
    /// Asks for `Credit` or `NoCredit`.
    AskCredit,
    NoCredit,
    /// Asks for the `Header` that an RTS came without.
    AskHeader {
        request_id: u64,
    },
    Header {
        request_id: u64,
        header: Box<[u8]>,
    },
    Write(Box<WriteFrame>),
    /// Answers `Write`. A part that is not done must come another way.
    Written {
        part: u64,
        is_done: bool,
    },
    /// A device allocation that was shared is gone, so its mappings should close.
    Freed {
        base: u64,
        identity: u64,
    },
    /// Asks for a failed `Fin` for each of these sends that no receive has matched.
    Recall(Box<[u64]>),
}

/// Asks the sender's GPU to write a range of a rendezvous's payload into the receiver's memory.
#[derive(Debug, Serialize, Deserialize)]
pub struct WriteFrame {
    pub request_id: u64,
    pub part: u64,
    pub offset: u64,
    pub length: u64,
    pub target: Share,
    pub address: u64,
    /// The target is the application's buffer, and not a staging buffer.
    pub is_direct: bool,
    pub permit: PermitKey,
}

/// Names the word by which a write begins, or is revoked.
#[derive(Debug, Serialize, Deserialize)]
pub struct PermitKey {
    pub page: Share,
    pub slot: u16,
    pub serial: u32,
}

/// How a sender comes to use its peer's tag-matching NIC.
#[derive(Debug, Serialize, Deserialize)]
pub enum OffloadStep {
    /// The sender's device can send tagged messages.
    Ask,
    Invite(Invitation),
    /// From here on, the sender gives the NIC all the messages that are for it.
    Switched,
}

/// The terms on which a NIC takes a sender's messages.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Invitation {
    /// What the sender puts in the top bits of each tag.
    pub number: u16,
    pub max_eager: u64,
    pub max_request: u64,
    pub max_rendezvous: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AtomicFrame {
    /// Who wants the old value.
    pub request: Option<u64>,
    pub region: u64,
    pub address: u64,
    pub op: u32,
    pub wide: bool,
    pub operand: u64,
    pub compare: u64,
    /// It signals a put, so it is skipped if that failed.
    pub signal: bool,
}

impl AtomicFrame {
    /// In bytes.
    #[inline(always)]
    pub fn width(&self) -> usize {
        if self.wide { 8 } else { 4 }
    }
}

/// How a receiver moved a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Method {
    /// It came with the envelope, or was not wanted.
    Eager,
    /// Copied through a mapping of one side's buffer in the other.
    Mapped,
    /// Read by the lanes' `get`.
    Rails,
    /// Sent as data frames, or written into shared staging buffers.
    Stream,
}

impl Method {
    /// In the order of their numbers.
    pub const ALL: [Self; 4] = [Self::Eager, Self::Mapped, Self::Rails, Self::Stream];
}

/// An error on its way to the peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    class: FaultClass,
    cause: Box<str>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum FaultClass {
    Access,
    Device,
    Unsupported,
    Other,
}

impl From<&Error> for Fault {
    fn from(error: &Error) -> Self {
        let class = match error.kind() {
            ErrorKind::Access => FaultClass::Access,
            ErrorKind::Device => FaultClass::Device,
            ErrorKind::Unsupported => FaultClass::Unsupported,
            _ => FaultClass::Other,
        };
        let message = error.message();
        let end = (0..=message.len().min(MAX_CAUSE))
            .rfind(|&end| message.is_char_boundary(end))
            .unwrap_or(0);
        Self {
            class,
            cause: message[..end].into(),
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        let kind = match fault.class {
            FaultClass::Access => ErrorKind::Access,
            FaultClass::Device => ErrorKind::Device,
            FaultClass::Unsupported => ErrorKind::Unsupported,
            FaultClass::Other => ErrorKind::PeerFailed,
        };
        Error::new(
            kind,
            format!(
                "at the peer: {}",
                fault.cause.replace(char::is_control, " ")
            ),
        )
    }
}

/// The first thing on a connection, from the side that made it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub to: super::address::WorkerId,
    /// How often the two have started over, so that a new endpoint is not taken for a closed one.
    pub epoch: u32,
    /// The connection's device, by its place in `address`.
    pub entry: u16,
    /// It carries envelopes, and not only payload.
    pub envelopes: bool,
    /// The dialer's address, masked by that of `to`.
    pub address: Vec<u8>,
}
