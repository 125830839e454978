//! Allreduce and barrier, by recursive doubling. Ranks beyond the largest power of two hand their
//! values to a lower rank first, and get the result from it. The lower rank's operand always comes
//! first, so the bits depend only on the size of the group.
//!
//! A rank writes its operand into a slot of its own board, where a partner on the node reads it;
//! other partners are sent the slot. Each step has two slots that take turns, and one is written
//! again only after the partner has answered the one between.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::block::{Block, Extent, Place, Shared, View};
use super::element::{Element, NAMES, ReduceOp};
use super::hub::{Hub, Pace};
use super::office::OPERANDS;
use super::team::{Team, malformed};
use crate::memory::buffer::copy_bytes;
use crate::{Endpoint, Error, Filter, Request, Result, SendOptions, Worker};

const WORDS: usize = 510;
/// The bytes that one pass reduces.
const CHUNK: usize = 8 * WORDS;

/// Up to 48 bytes share a cache line with their flag.
#[repr(C, align(128))]
struct Slot {
    pass: AtomicU64,
    /// What the writer was asked to do. A message starts here.
    call: AtomicU64,
    operand: [AtomicU64; WORDS],
}

#[repr(C)]
struct Board {
    alarm: AtomicU32,
    /// Where messages are received.
    landing: Slot,
}

// SAFETY: both hold only atomic integers.
unsafe impl Shared for Slot {}
// SAFETY: as above.
unsafe impl Shared for Board {}

/// The slots of a step follow the board. Step 0 is for the ranks beyond the power of two.
fn slot_offset(step: usize, turn: usize) -> usize {
    size_of::<Board>() + (2 * step + turn) * size_of::<Slot>()
}

fn slots(board: Extent, step: usize) -> Option<[Place<Slot>; 2]> {
    let slot = |turn| board.place(slot_offset(step, turn));
    Some([slot(0)?, slot(1)?])
}

enum Route {
    Mapped {
        theirs: [Place<Slot>; 2],
        board: Place<Board>,
        _view: View,
    },
    Messages(Endpoint),
}

struct Partner {
    rank: usize,
    step: usize,
    ours: [Place<Slot>; 2],
    route: Route,
}

struct Wiring {
    /// In the order of their steps.
    partners: Vec<Partner>,
    board: Place<Board>,
    block: Block,
}

pub struct Reducer {
    /// Made by the first call.
    wiring: Option<Wiring>,
    team: Team,
    passes: u64,
}

/// Each partner's step and rank.
fn partners(rank: usize, size: usize) -> Vec<(usize, usize)> {
    let power = 1 << size.ilog2();
    let outer = Some((0, rank ^ power)).filter(|&(_, other)| other < size);
    let inner = (0..size.ilog2() as usize).map(|bit| (bit + 1, rank ^ 1 << bit));
    outer
        .into_iter()
        .chain(inner.filter(|_| rank < power))
        .collect()
}

const BARRIER: u64 = u64::MAX;

fn describe(call: u64) -> String {
    let name = NAMES.get((call >> 2) as usize % 8);
    match (["sum", "min", "max"].get(call as usize % 4), name) {
        (Some(op), Some(name)) => format!("the {op} of {} {name}", call >> 5),
        _ => "a barrier".into(),
    }
}

impl Reducer {
    pub fn new(hub: &Arc<Hub>) -> Self {
        let others = partners(hub.rank, hub.size).into_iter();
        Self {
            wiring: None,
            team: Team::new(hub, others.map(|(_, rank)| rank)),
            passes: 0,
        }
    }

    #[inline]
    pub fn allreduce<T: Element>(&mut self, values: &mut [T], op: ReduceOp) -> Result<()> {
        let call = (values.len() as u64) << 5 | u64::from(T::CODE) << 2 | op as u64;
        if size_of_val(values) <= CHUNK {
            return self.pass(values, op, call);
        }
        (values.chunks_mut(CHUNK / size_of::<T>())).try_for_each(|part| self.pass(part, op, call))
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.pass::<u64>(&mut [], ReduceOp::Sum, BARRIER)
    }

    fn pass<T: Element>(&mut self, values: &mut [T], op: ReduceOp, call: u64) -> Result<()> {
        let team = &self.team;
        team.health()?;
        let wiring = match &mut self.wiring {
            Some(wiring) => wiring,
            none => none.insert(Wiring::new(team).map_err(|error| team.fail(error))?),
        };
        self.passes += 1;
        let pass = Pass {
            team,
            wiring,
            number: self.passes,
            call,
        };
        pass.run(values, op).map_err(|error| team.fail(error))
    }
}

impl Drop for Reducer {
    fn drop(&mut self) {
        if self.wiring.is_none() {
            self.team.slip_away();
        }
    }
}

impl Wiring {
    #[cold]
    fn new(team: &Team) -> Result<Self> {
        let hub = &team.hub;
        let partners = partners(hub.rank, hub.size);
        let block = Block::new(hub, slot_offset(hub.size.ilog2() as usize + 1, 0))?;
        let (key, ranks) = (block.key()?, partners.iter().map(|&(_, rank)| rank));
        let keys = team.swap(0, ranks.clone().map(|rank| (rank, key.clone())))?;
        let views = (ranks.clone().zip(keys)).map(|(rank, key)| View::open(hub, rank, &key));
        let views = views.collect::<Result<Vec<_>>>()?;
        let agreed = team.swap(1, ranks.zip(views.iter().map(Option::is_some)))?;
        let partner = |((step, rank), (view, agreed)): (_, (Option<View>, bool))| {
            let route = match view.filter(|_| agreed) {
                Some(view) => Route::Mapped {
                    theirs: slots(view.extent, step).ok_or_else(|| malformed(rank))?,
                    board: view.extent.place(0).ok_or_else(|| malformed(rank))?,
                    _view: view,
                },
                None => Route::Messages(hub.lock().endpoint(rank)?),
            };
            Ok(Partner {
                rank,
                step,
                ours: [0, 1].map(|turn| block.place(slot_offset(step, turn))),
                route,
            })
        };
        let partners = partners.iter().copied().zip(views.into_iter().zip(agreed));
        Ok(Self {
            partners: partners.map(partner).collect::<Result<_>>()?,
            board: block.place(0),
            block,
        })
    }
}

/// The reduction of one chunk.
struct Pass<'a> {
    team: &'a Team,
    wiring: &'a Wiring,
    number: u64,
    call: u64,
}

impl Pass<'_> {
    #[inline(always)]
    fn run<T: Element>(&self, values: &mut [T], op: ReduceOp) -> Result<()> {
        let me = self.team.hub.rank;
        let mut served = None;
        for partner in &self.wiring.partners {
            let (is_outer, is_lower) = (partner.step == 0, partner.rank < me);
            let gives = !is_outer || is_lower;
            if !gives {
                served = Some(partner);
            }
            let slot = self.exchange(partner, gives.then_some(&*values), true)?;
            let call = slot.call.load(Ordering::Relaxed);
            if call != self.call {
                return Err(self.disagreement(partner, call));
            }
            let operand = slot.operand.as_ptr().cast::<T>();
            for (index, value) in values.iter_mut().enumerate() {
                // SAFETY: a chunk fits in a slot, which its writer leaves alone until this rank's
                // next answer. Any bits are a `T`.
                let theirs = unsafe { operand.add(index).read() };
                *value = match is_lower {
                    true if is_outer => theirs,
                    true => theirs.combine(*value, op),
                    false => value.combine(theirs, op),
                };
            }
        }
        served.map_or(Ok(()), |partner| {
            self.exchange(partner, Some(&*values), false).map(drop)
        })
    }

    /// Gives the partner `values`. With `takes` it waits for the partner's, and returns their slot.
    #[inline(always)]
    fn exchange<'a, T: Element>(
        &'a self,
        partner: &'a Partner,
        values: Option<&[T]>,
        takes: bool,
    ) -> Result<&'a Slot> {
        let (hub, turn) = (&self.team.hub, self.number as usize % 2);
        let length = values.map(size_of_val);
        if let Some(values) = values {
            let slot = &partner.ours[turn];
            let operand = slot.operand.as_ptr().cast_mut().cast();
            // SAFETY: a chunk fits in a slot, and the partner has finished with this one.
            unsafe { copy_bytes(values.as_ptr().cast(), operand, size_of_val(values)) };
            slot.call.store(self.call, Ordering::Relaxed);
            // Pairs with the partner's load below.
            slot.pass.store(self.number, Ordering::Release);
        }
        let (theirs, board) = match &partner.route {
            Route::Mapped { theirs, board, .. } => (&*theirs[turn], board),
            &Route::Messages(endpoint) => {
                self.by_messages(partner, endpoint, length, takes)?;
                return Ok(&self.wiring.board.landing);
            }
        };
        // Pairs with the partner's store above.
        let has_come = || !takes || theirs.pass.load(Ordering::Acquire) == self.number;
        // Waking has a fence, which costs least once the store has left.
        let came = hub.spin(has_come);
        hub.wake(length.map(|_| (partner.rank, &board.alarm)));
        if !came {
            self.wait(partner, &mut || Ok(has_come()))?;
        }
        Ok(theirs)
    }

    fn wait(&self, partner: &Partner, is_done: &mut dyn FnMut() -> Result<bool>) -> Result<()> {
        let hub = &self.team.hub;
        let pace = Pace {
            alarm: Some(&self.wiring.board.alarm),
            ..Pace::default()
        };
        let mut step = || {
            // It is looked for first, since a partner may do its part and then leave.
            let departure = self.team.departure(&hub.lock(), partner.rank);
            match (is_done()?, departure) {
                (false, Some(departure)) => Err(departure.into_error()),
                (is_done, _) => Ok(is_done),
            }
        };
        hub.wait(pace, &mut step).map(drop)
    }

    #[inline(never)]
    fn by_messages(
        &self,
        partner: &Partner,
        endpoint: Endpoint,
        length: Option<usize>,
        takes: bool,
    ) -> Result<()> {
        let (hub, block) = (&self.team.hub, &self.wiring.block);
        let message = |slot: usize, length| block.buffer(slot + 8, 8 + length);
        let mut pending: [Option<Request>; 2] = [None; 2];
        // SAFETY: the block is not freed while a request on it is pending here, or is an orphan.
        let mut post = |worker: &mut Worker| unsafe {
            if takes {
                let room = message(std::mem::offset_of!(Board, landing), CHUNK);
                let filter = Filter::tag(0).channel(OPERANDS).source(endpoint);
                pending[0] = Some(worker.post_receive(filter, room)?);
            }
            if let Some(length) = length {
                let slot = slot_offset(partner.step, self.number as usize % 2);
                let options = SendOptions::new().channel(OPERANDS);
                pending[1] = Some(worker.post_send(endpoint, 0, message(slot, length), options)?);
            }
            Ok(())
        };
        let posted = post(&mut hub.lock().worker);
        let result = posted.and_then(|()| {
            self.wait(partner, &mut || {
                let mut office = hub.lock();
                for request in &mut pending {
                    if let Some(result) = request.and_then(|request| office.worker.test(request)) {
                        *request = None;
                        result?;
                    }
                }
                Ok(pending == [None; 2])
            })
        });
        result.map_err(|error| {
            let mut office = hub.lock();
            for request in pending.into_iter().flatten() {
                let _ = office.worker.cancel(request);
                office.adopt(request);
            }
            let has_gone = office.worker.endpoint_status(endpoint).is_err();
            drop(office);
            let cause = has_gone.then(|| self.team.last_words(partner.rank));
            cause.unwrap_or(error)
        })
    }

    #[cold]
    fn disagreement(&self, partner: &Partner, call: u64) -> Error {
        Error::invalid(format!(
            "rank {} asked for {}, and rank {} for {}; every rank must make the same calls",
            self.team.hub.rank,
            describe(self.call),
            partner.rank,
            describe(call),
        ))
    }
}
