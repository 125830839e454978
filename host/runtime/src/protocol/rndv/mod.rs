//! The rendezvous. An RTS lists every way to reach the sender's buffer, the receiver takes the first that
//! works for the two buffers at hand, and its FIN ends the send.
//!
//! | Module | Job |
//! |---|---|
//! | `send` | The RTS, and the FIN that answers it |
//! | `recall` | Sends that are taken back before their match |
//! | `serve` | Ranges that the receiver pulls, staged if they are on a device |
//! | `write` | Ranges that the sender's GPU writes into the receiver's memory |
//! | `delivery` | A matched payload's way into its buffer: a copy, a mapping, or parts |
//! | `mapped` | Copies from a mapping of the sender's allocation |
//! | `uncovered` | The ranges that no part covers yet |
//! | `plan` | The way of a delivery's next part, and where it lands |
//! | `parts` | Gets on the rails, and pulls |
//! | `landing` | Parts that the sender is asked to write |
//!
//! An eager message that needs more than a copy, and a put or get by a NIC, are deliveries too.

mod delivery;
mod landing;
mod mapped;
mod parts;
mod plan;
mod recall;
mod send;
mod serve;
mod uncovered;
mod write;

use std::collections::VecDeque;

use self::delivery::Delivery;
pub use self::delivery::Purpose;
use self::parts::Parts;
pub use self::recall::recall_arrived;
use self::send::Send;
pub use self::send::{Body, Rts};
use self::serve::{Chunk, Serve};
use self::write::Write;
use super::core::{Core, Lanes, PeerId, Pending};
use crate::memory::resident::Resident;
use crate::table::Table;
use crate::{Error, ErrorKind, Result};

/// The staged and written parts that one peer may have under way. The bound is for each peer, so that
/// one that makes no progress cannot starve the others.
const STAGED_PARTS: usize = 8;
/// A staged message is cut into at least this many chunks, so that its copies overlap...
const PIPELINE_DEPTH: usize = 4;
/// ...unless they would be so small that starting each costs more than that gains.
const SMALLEST_CHUNK: usize = 64 << 10;

crate::handle::key!(SendId);
crate::handle::key!(ChunkId);
crate::handle::key!(WriteId);
crate::handle::key!(DeliveryId);
crate::handle::key!(PartId);

#[derive(Default)]
pub struct Rndv {
    sends: Table<SendId, Send>,
    chunks: Table<ChunkId, Chunk>,
    writes: Table<WriteId, Write>,
    /// A GPU could not end a write by itself, so none goes straight into a peer's buffer.
    lacks_flags: bool,
    /// The sends that would have been eager if their peers had had room.
    held_by_windows: usize,
    deliveries: Table<DeliveryId, Delivery>,
    parts: Parts,
}

#[derive(Default)]
pub struct PeerState {
    sends: Pending<SendId>,
    /// Active messages whose header it has yet to ask for.
    withheld: usize,
    serves: VecDeque<Serve>,
    chunks: VecDeque<ChunkId>,
    deliveries: Pending<DeliveryId>,
    /// Deliveries that wait for a lane or for their turn at staging.
    stalled: VecDeque<DeliveryId>,
    staged_parts: usize,
    /// The process that it has named as a writer, and whether this one can see that.
    writer: Option<(u64, bool)>,
}

impl PeerState {
    pub fn withholds_headers(&self) -> bool {
        self.withheld > 0
    }

    /// Whether it has pulled data that has not left.
    pub fn has_data(&self) -> bool {
        !self.serves.is_empty() || !self.chunks.is_empty()
    }
}

impl Rndv {
    /// The numbers of sends, deliveries and their parts.
    pub fn census(&self) -> [usize; 3] {
        let parts = self.parts.len() + self.chunks.len() + self.writes.len();
        [self.sends.len(), self.deliveries.len(), parts]
    }

    pub fn held_by_windows(&self) -> usize {
        self.held_by_windows
    }

    /// Fails what still needs a peer that has failed.
    pub fn fail(&mut self, core: &mut Core, lanes: &mut Lanes, peer: PeerId, cause: &Error) {
        core.peers[peer].rndv.stalled.clear();
        self.drop_serves(core, lanes, peer);
        self.fail_sends(core, lanes, peer, cause);
        self.fail_deliveries(core, peer, cause);
    }
}

/// The size of the pieces in which a message of `length` bytes is staged.
fn chunk_size(core: &Core, length: usize) -> usize {
    (length.div_ceil(PIPELINE_DEPTH).max(SMALLEST_CHUNK)).min(core.limits.staging)
}

/// Refuses to stage a large message if the settings are strict.
fn check_staging(core: &Core, peer: PeerId, device: &Resident, length: usize) -> Result<()> {
    if core.limits.strict && length >= core.peers[peer].route.thresholds.whole_end {
        let message = format!(
            "{length} bytes of {} memory have no direct route, and MEMLANE_STRICT_ROUTES forbids staging them through the host",
            device.kind()
        );
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok(())
}
