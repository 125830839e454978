//! Neighbours that are not mapped. Each segment is put into the neighbour's receive buffer, with a
//! signal that stores the round's stamp. One that is sent no segment still gets the signal.
//!
//! Between two device plans whose NICs reach both sides' buffers, the puts are direct. All others leave
//! from host memory and land in it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use super::nic::NicBuffers;
use super::pattern::{Move, Spans, fit};
use super::round::{Round, conflict, sizes_differ};
use crate::group::block::{Block, Place, Shared, open_key};
use crate::group::control::ControlPlane;
use crate::group::progress::Background;
use crate::group::team::{Team, malformed};
use crate::{Atomic, AtomicOp, Error, RemoteKey, Request, Result, Signal};

/// A segment's stamp for each turn.
#[repr(C)]
struct Stamps([AtomicU64; 2]);

// SAFETY: it holds only atomic integers.
unsafe impl Shared for Stamps {}

/// Where a neighbour is to put.
#[derive(Serialize, Deserialize)]
struct PutAddresses {
    key: Vec<u8>,
    half: usize,
    /// The same two for its receive buffer on a device, if a NIC has that.
    on_device: Option<(Vec<u8>, usize)>,
    /// The signals go by handle, so that the CPU applies them and a sleeper wakes.
    stamps_handle: u64,
    stamps_address: u64,
}

/// What was agreed with a neighbour before its route was chosen.
pub struct Agreement {
    pub rank: usize,
    pub theirs: Spans,
    pub outgoing: Vec<Move>,
    pub incoming: Vec<Move>,
}

pub struct Target {
    pub agreement: Agreement,
    pub is_direct: bool,
    data: RemoteKey,
    half: usize,
    signals: RemoteKey,
    their_stamps: u64,
    stamps: Vec<Place<Stamps>>,
}

/// A block with a half for each turn.
pub struct Halves {
    pub block: Arc<Block>,
    pub half: usize,
}

impl Halves {
    #[inline]
    pub fn address(&self, turn: usize) -> u64 {
        self.block.extent.address + (turn * self.half) as u64
    }
}

pub struct Puts {
    pub targets: Vec<Target>,
    pub outgoing: Halves,
    pub incoming: Halves,
    /// Set if any target is direct.
    nic: Option<NicBuffers>,
    /// The requests of the round that was posted last, each with its target.
    pending: Mutex<Vec<(usize, Request)>>,
    background: Mutex<Background>,
    _stamps: Block,
    team: Arc<Team>,
}

impl Puts {
    /// It takes the steps `step` and the next.
    pub fn new(
        team: &Arc<Team>,
        step: u32,
        capacity: usize,
        ([outgoing, incoming], nic): ([Halves; 2], Option<NicBuffers>),
        agreements: Vec<Agreement>,
    ) -> Result<Self> {
        let (mut total, mut offsets) = (0, Vec::new());
        for agreement in &agreements {
            let first = total;
            total += agreement.incoming.len().max(1) * size_of::<Stamps>();
            offsets.push(first..total);
        }
        let (stamps, key) = (Block::for_puts(team, total)?, incoming.block.key()?);
        let on_device = nic
            .as_ref()
            .map(|nic| nic.receive.key().map(|key| (key, nic.receive.half)));
        let on_device = on_device.transpose()?;
        let describe = |(agreement, offsets): (&Agreement, &std::ops::Range<usize>)| {
            let addresses = PutAddresses {
                key: key.clone(),
                half: incoming.half,
                on_device: on_device.clone(),
                stamps_handle: stamps.handle.to_raw(),
                stamps_address: stamps.extent.address + offsets.start as u64,
            };
            (agreement.rank, addresses)
        };
        let all_addresses = team.exchange(step, agreements.iter().zip(&offsets).map(describe))?;
        let (mut targets, mut offers) = (Vec::new(), Vec::new());
        for ((agreement, theirs), offsets) in agreements.into_iter().zip(all_addresses).zip(offsets)
        {
            let open = |key: &[u8], half: usize| {
                let key = open_key(&team.comm, agreement.rank, key)?;
                let is_sound = half as u64 <= key.length() / 2
                    && theirs.stamps_address <= i64::MAX as u64
                    && fit(&agreement.theirs.receives, capacity, half);
                is_sound
                    .then_some(key)
                    .ok_or_else(|| malformed(agreement.rank))
            };
            let data = open(&theirs.key, theirs.half)?.pushing();
            if let (Some(nic), Some((key, half))) = (&nic, &theirs.on_device) {
                let key = open(key, *half)?;
                offers.push((targets.len(), nic.send.reaches(&key), key, *half));
            }
            let offsets = offsets.step_by(size_of::<Stamps>());
            targets.push(Target {
                agreement,
                is_direct: false,
                signals: RemoteKey::from_handle(data.endpoint(), theirs.stamps_handle),
                data,
                half: theirs.half,
                their_stamps: theirs.stamps_address,
                stamps: offsets.map(|offset| stamps.place(offset)).collect(),
            });
        }
        let verdicts =
            (offers.iter()).map(|&(at, reaches, ..)| (targets[at].agreement.rank, reaches));
        let verdicts = team.exchange(step + 1, verdicts)?;
        for ((at, reaches, key, half), is_reached) in offers.into_iter().zip(verdicts) {
            if reaches && is_reached {
                let target = &mut targets[at];
                (target.is_direct, target.data, target.half) = (true, key, half);
            }
        }
        Ok(Self {
            nic: nic.filter(|_| targets.iter().any(|target| target.is_direct)),
            targets,
            outgoing,
            incoming,
            pending: Mutex::default(),
            background: Mutex::default(),
            _stamps: stamps,
            team: team.clone(),
        })
    }

    pub fn has_direct_targets(&self) -> bool {
        self.nic.is_some()
    }

    /// What was agreed with the targets that go through host memory.
    pub fn on_host(&self) -> impl Iterator<Item = &Agreement> {
        let targets = self.targets.iter().filter(|target| !target.is_direct);
        targets.map(|target| &target.agreement)
    }

    fn pending(&self) -> MutexGuard<'_, Vec<(usize, Request)>> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For rounds that the host starts. Those on a stream have their plan's own thread.
    pub fn background(&self) -> MutexGuard<'_, Background> {
        self.background
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends a round, once the one before it is done.
    pub fn post(&self, round: Round) -> Result<()> {
        let (turn, size) = (round.turn(), round.item_size);
        let atomic = Atomic::u64(AtomicOp::Swap, round.stamp());
        let (mut control, mut pending) = (self.team.comm.lock(), self.pending());
        for (index, target) in self.targets.iter().enumerate() {
            let moves = &target.agreement.outgoing;
            for nth in 0..moves.len().max(1) {
                let (key, worker) = (&target.signals, &mut control.worker);
                let address = target.their_stamps + (nth * size_of::<Stamps>() + 8 * turn) as u64;
                let posted = match moves.get(nth).filter(|part| part.count * size > 0) {
                    None => worker.post_atomic(key, address, atomic),
                    Some(part) => {
                        let from = turn * self.outgoing.half + part.from * size;
                        let to = turn * target.half + part.to * size;
                        let to = target.data.address() + to as u64;
                        let buffer = match self.nic.as_ref().filter(|_| target.is_direct) {
                            Some(nic) => nic.send.buffer(from, part.count * size),
                            None => self.outgoing.block.buffer(from, part.count * size),
                        };
                        let signal = Signal {
                            key,
                            address,
                            atomic,
                        };
                        // SAFETY: the memory is not freed while the request is pending here or is an
                        // orphan, and this half is not packed again before the request has ended.
                        unsafe { worker.post_put_signal(&target.data, to, buffer, signal) }
                    }
                };
                match posted {
                    Ok(request) if request.is_immediate() => {}
                    Ok(request) => pending.push((index, request)),
                    Err(error) => target.ignore_if_gone(&control, error)?,
                }
            }
        }
        Ok(())
    }

    /// Whether all of the round has left, and all of it has arrived.
    pub fn is_done(&self, round: Round) -> Result<bool> {
        let (mut control, mut pending) = (self.team.comm.lock(), self.pending());
        while let Some(&(index, request)) = pending.last() {
            let Some(result) = control.worker.test(request) else {
                return Ok(false);
            };
            pending.pop();
            if let Err(error) = result {
                self.targets[index].ignore_if_gone(&control, error)?;
            }
        }
        for target in &self.targets {
            if !target.has_arrived(round.number) {
                return Ok(false);
            }
            let stamp = target.stamps[0].0[round.turn()].load(Ordering::Relaxed);
            if conflict(round.stamp(), stamp) {
                return Err(sizes_differ(self.team.comm.rank, target.agreement.rank));
            }
        }
        Ok(true)
    }
}

impl Target {
    /// The worker's lock must be held: that orders this after the worker's stores.
    pub fn has_arrived(&self, number: u32) -> bool {
        let turn = number as usize % 2;
        // They mostly come in order, so a poll in vain looks at only the last.
        (self.stamps.iter().rev())
            .all(|stamps| stamps.0[turn].load(Ordering::Relaxed) as u32 >= number)
    }

    /// A neighbour that has gone needs nothing more. If it owes something, the wait for that fails.
    fn ignore_if_gone(&self, control: &ControlPlane, error: Error) -> Result<()> {
        match control.worker.endpoint_status(self.data.endpoint()) {
            Ok(()) => Err(error),
            Err(_) => Ok(()),
        }
    }
}

impl Drop for Puts {
    fn drop(&mut self) {
        let pending = std::mem::take(&mut *self.pending());
        let mut control = self.team.comm.lock();
        (pending.into_iter()).for_each(|(_, request)| control.adopt(request));
    }
}
