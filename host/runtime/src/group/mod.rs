//! Groups: numbered processes that exchange halos and reduce values. A context's groups have one
//! worker of their own, for wireup, to detect failures, and for neighbours that they cannot map.
//!
//! | Module | Job |
//! |---|---|
//! | `control` | The control plane: the worker, its endpoints by rank, and control messages |
//! | `waiting` | The lock around that, and how to wait for a flag or a message |
//! | `communicator` | One group's place on it |
//! | `progress` | The thread that moves puts while the application is elsewhere |
//! | `team` | The ranks of one plan: how they agree, fail and leave |
//! | `block` | Host memory that neighbours map |
//! | `reduce`, `element` | Allreduce and barrier |
//! | `halo` | Halo plans |
//!
//! No driver is called under the worker's lock, so that a thread can always release a stream.

mod block;
mod communicator;
mod control;
mod element;
mod halo;
mod progress;
mod reduce;
mod team;
mod waiting;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::communicator::Communicator;
use self::control::Directory;
pub use self::element::{ReduceOp, Reducible};
pub use self::halo::{Halo, HaloMethod, HaloOptions, HaloReport, HaloRoute, HaloSegment};
use self::reduce::Reducer;
use crate::{Address, Context, Error, ErrorKind, Result};

/// Processes that are numbered from zero, such as those of an MPI communicator. Every rank makes
/// the same calls on it in the same order. Two ranks connect when they first need each other, and
/// all groups of one context share their connections.
///
/// ```
/// use memlane::{Context, Group, HaloOptions, HaloSegment, ReduceOp};
///
/// # let mut config = memlane::Config::new();
/// # config.set("net_devices", "lo").set("transports", "self");
/// let alone = |mine: &[u8], all: &mut [u8]| Ok(all.copy_from_slice(mine));
/// let mut group = Group::new(&Context::with_config(&config)?, 0, 1, alone)?;
///
/// let myself = [HaloSegment::new(0, 2)];
/// let mut halo = group.halo(&myself, &myself, &HaloOptions::new())?;
/// halo.send_slice(3)?.copy_from_slice(b"abcdef");
/// halo.start(3)?;
/// halo.wait()?;
/// assert_eq!(halo.received_slice(0)?, b"abcdef");
///
/// let mut norm = [1.5];
/// group.allreduce(&mut norm, ReduceOp::Sum)?;
/// # Ok::<(), memlane::Error>(())
/// ```
pub struct Group {
    reducer: Reducer,
    comm: Arc<Communicator>,
}

impl Group {
    /// Forms a group. `allgather(mine, all)` fills `all` with every rank's `mine`, in the order of
    /// the ranks; all are equally long. It is called twice, and only during this call.
    pub fn new(
        context: &Context,
        rank: usize,
        size: usize,
        mut allgather: impl FnMut(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        if rank >= size || size > i32::MAX as usize {
            return Err(Error::invalid(format!(
                "there is no rank {rank} in a group of {size}"
            )));
        }
        // A rank without a worker still takes part, so that the others fail too and do not hang.
        let comm = Communicator::new(context, rank, size);
        let address = (comm.as_ref()).map_or(Vec::new(), |comm| {
            comm.lock().worker.address().as_bytes().to_vec()
        });
        let mine = [rank, size, address.len()].map(|number| (number as u32).to_le_bytes());
        let mut all = vec![0; size * size_of_val(&mine)];
        allgather(mine.as_flattened(), &mut all)?;
        let comm = comm?;

        let longest = longest_address(&all, size)?.max(address.len());
        let mine = Directory::entry(&address, longest, comm.group);
        let (mut entries, stride) = (vec![0; size * mine.len()], mine.len());
        allgather(&mine, &mut entries)?;
        comm.lock()
            .set_directory(comm.group, Directory { entries, stride });
        Ok(Self {
            reducer: Reducer::new(&comm),
            comm,
        })
    }

    /// This process's number.
    pub fn rank(&self) -> usize {
        self.comm.rank
    }

    /// How many processes there are.
    pub fn size(&self) -> usize {
        self.comm.size
    }

    /// The context's counters, with everything that this group has counted so far.
    pub fn counters(&self) -> BTreeMap<String, u64> {
        if self.comm.is_inherited() {
            return self.comm.context.counters();
        }
        self.comm.lock().worker.counters()
    }

    /// Makes a halo plan. `sends` and `receives` list the segments of the two buffers in order.
    /// Either may be empty, and may name a rank several times or name this one: a rank's n-th
    /// segment for another is the other's n-th from it.
    ///
    /// Every rank calls this, but it waits only for the ranks that it lists. The plan may outlive
    /// the group.
    pub fn halo(
        &mut self,
        sends: &[HaloSegment],
        receives: &[HaloSegment],
        options: &HaloOptions,
    ) -> Result<Halo> {
        self.comm.origin.check("group")?;
        Halo::new(&self.comm, sends, receives, options)
    }

    /// Takes the place of [`halo`](Self::halo) on a rank that cannot make its plan, so that later
    /// plans still match. The call fails with `cause` on the ranks among `neighbours`.
    pub fn decline_halo(&mut self, neighbours: &[usize], cause: &Error) {
        if !self.comm.is_inherited() {
            team::Team::new(&self.comm, neighbours.iter().copied()).fail(cause.clone());
        }
    }

    /// Replaces each value by its reduction over all ranks. The order of the operations depends
    /// only on the group's size, so every rank and every run gets the same bits.
    ///
    /// Once it has failed, it and [`barrier`](Self::barrier) keep failing.
    #[inline]
    pub fn allreduce<T: Reducible>(&mut self, values: &mut [T], op: ReduceOp) -> Result<()> {
        self.comm.origin.check("group")?;
        let detector = self.comm.context.detector();
        if detector.detects()
            && let Some(device) =
                detector.device_holding(values.as_ptr() as u64, size_of_val(values))?
        {
            return Err(Error::invalid(format!(
                "allreduce takes host memory, and this is {} memory",
                device.kind()
            )));
        }
        self.reducer.allreduce(values, op)
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.comm.origin.check("group")?;
        self.reducer.barrier()
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Group(rank {} of {})", self.rank(), self.size())
    }
}

/// Checks what the first allgather brought: each rank's number, group size and address length.
fn longest_address(all: &[u8], size: usize) -> Result<usize> {
    let numbers = all.as_chunks().0.iter();
    let numbers: Vec<_> = numbers
        .map(|&bytes| u32::from_le_bytes(bytes) as usize)
        .collect();
    let mut longest = 0;
    for (place, &[rank, their_size, length]) in numbers.as_chunks().0.iter().enumerate() {
        if (rank, their_size) != (place, size) || length > Address::MAX_LENGTH {
            return Err(Error::invalid(format!(
                "the allgather gave rank {rank} of {their_size} in place {place} of {size}; \
                 it must list every rank, in order"
            )));
        }
        if length == 0 {
            let message = format!("rank {rank} cannot join the group: it has no worker");
            return Err(Error::new(ErrorKind::PeerFailed, message));
        }
        longest = longest.max(length);
    }
    Ok(longest)
}
