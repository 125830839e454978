//! Open MPI's UCX layer never names the source of a receive: it puts the rank into the tag. This reads it
//! from there, for `MPI_COMM_WORLD`.

use memlane::inspect::{Kind, Operation, Peer, Report};

use super::processes::{Process, State};

/// From the lowest bits up: the communicator, the sender's rank in it, and the MPI tag.
const FIELD_BITS: u32 = 20;
const FIELD: u64 = (1 << FIELD_BITS) - 1;

#[derive(Clone, Copy)]
pub struct Tags {
    is_open_mpi: bool,
}

impl Tags {
    pub fn of(process: &Process) -> Self {
        let has_both =
            |all: String| all.contains("/libmpi.so.40") && all.contains("/ucp/libucp.so");
        Self {
            is_open_mpi: process.state() == State::Inside && has_both(process.mappings()),
        }
    }

    fn is_of_the_world(self, tag: u64, mask: u64) -> bool {
        self.is_open_mpi && mask & FIELD == FIELD && tag & FIELD == 0
    }

    /// The tag as the MPI program knows it. Those of collectives are negative.
    pub fn mpi_tag(self, tag: u64, mask: u64) -> Option<i64> {
        let names_tag = !mask >> (2 * FIELD_BITS) == 0;
        (self.is_of_the_world(tag, mask) && names_tag).then_some(tag as i64 >> (2 * FIELD_BITS))
    }

    /// The rank whose message a receive that names no peer is for.
    pub fn source(self, operation: &Operation) -> Option<u32> {
        let (tag, mask) = (operation.tag?, operation.mask?);
        let names_rank = operation.kind == Kind::Receive && (mask >> FIELD_BITS) & FIELD == FIELD;
        (self.is_of_the_world(tag, mask) && names_rank)
            .then_some(((tag >> FIELD_BITS) & FIELD) as u32)
    }

    pub fn peer<'a>(self, report: &'a Report, operation: &Operation) -> Option<&'a Peer> {
        let mut peers = report.state.peers.iter();
        match &operation.peer {
            Some(name) => peers.find(|peer| peer.worker == *name),
            None => {
                let rank = self.source(operation)?;
                peers.find(|peer| peer.process.rank() == Some(rank))
            }
        }
    }
}
