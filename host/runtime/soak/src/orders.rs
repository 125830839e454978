//! What the supervisor and a rank tell each other, as lines of JSON on the rank's standard streams.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::usage::Usage;

pub type Counts = BTreeMap<String, u64>;

/// A fault that a rank commits on purpose.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Sabotage {
    /// Send a wrong bit in each long payload.
    Byte,
    /// Overlook numbered messages.
    Loss,
    /// Take them in the wrong order.
    Order,
    /// Never answer one exchange.
    Hang,
    /// Close endpoints that must stay open.
    Disconnect,
    /// Leak heap memory.
    Heap,
    /// Leak mapped memory.
    Mapping,
    /// Leak device memory.
    Device,
    /// Leak descriptors.
    Descriptor,
    /// Leak a request.
    Request,
}

/// What a rank may do to its endpoint for a peer.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Closing {
    /// Nothing, so that only a kill explains its failure.
    Never,
    Forced,
    /// Only one side of a pair closes gracefully: two would wait for each other's receives.
    Either,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    /// The rank in this slot has a new address.
    Connect {
        slot: usize,
        pid: u32,
        address: Vec<u8>,
        closing: Closing,
    },
    Work,
    /// Start nothing more, and answer `Idle` when all that was started has ended.
    Finish,
    /// Close every endpoint, and answer `Rested` when all that they took has been given back.
    Rest,
    /// End the worker and the context, check that nothing is left, and exit.
    Leave,
    /// Send to every peer, and exit without any clean-up.
    Exit,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Born(Vec<u8>),
    /// All counts since its start. A rank that stops sending these has hung.
    Counts {
        counts: Counts,
        longest_ms: u64,
    },
    /// The endpoint for this address has failed.
    Lost {
        address: Vec<u8>,
        cause: String,
    },
    /// Those since its last report: see `deliveries`.
    Numbers {
        completed: Vec<(u32, u64)>,
        received: Vec<u64>,
    },
    Idle,
    Rested(Usage),
    Fault(String),
}

pub fn write(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

/// It ends with the stream, which a kill may cut in the middle of a line.
pub fn read<T: DeserializeOwned>(from: impl Read) -> impl Iterator<Item = T> {
    (BufReader::new(from).lines()).map_while(|line| serde_json::from_str(&line.ok()?).ok())
}

impl Report {
    pub fn send(&self) {
        if write(io::stdout(), self).is_err() {
            // The supervisor is gone.
            std::process::exit(1);
        }
    }
}
