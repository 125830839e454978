//! The owner's side of a get. It takes only as much as it can hand over at once, so that it never
//! leaves with a piece that the getter then has to wait for.

use std::collections::VecDeque;
use std::ops::Range;

use memlane_plugin_api::Result;

use super::get::{UNCACHED, split_piece};
use super::records::{Ask, CHUNK, INLINE, Piece, REFUSED, WROTE};
use super::steal::{GRAIN, MAX_LENGTH, Taken};
use super::{Bulk, copy, cross};
use crate::clock;
use crate::layout::{ControlSegment, JOBS, SLOT_BYTES};
use crate::link::{Link, violation};
use crate::ring::{CELL, HEADER};
use crate::sharing::Window;

/// The slots that one peer may hold, so that a peer that is away leaves some for the others.
const SLOTS_PER_LINK: usize = 8;
/// A get is cut into about this many chunks, so that the two copies overlap. Past the cache,
/// each chunk costs more, so there are half as many.
const CHUNKS: usize = 8;
/// Without a free slot, chunks of this size go through the ring.
const INLINE_CHUNK: usize = 2 * GRAIN;

struct Serve {
    ask: Ask,
    /// The allocation of the destination.
    window: Option<Window>,
    /// Taken, and not yet handed over.
    taken: Range<usize>,
}

pub struct Serving {
    jobs: VecDeque<Serve>,
    /// For each slot that the peer has yet to read: the ring position after its record, and the place
    /// and length of its chunk.
    slots: VecDeque<(u64, usize, usize)>,
    single_copy: bool,
    /// The last turn ended for lack of room or slots.
    is_stuck: bool,
}

impl Serving {
    pub fn new(single_copy: bool) -> Self {
        Self {
            jobs: VecDeque::new(),
            slots: VecDeque::new(),
            single_copy,
            is_stuck: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty() && self.slots.is_empty()
    }

    pub fn can_advance(&self) -> bool {
        !self.jobs.is_empty() && !self.is_stuck
    }

    /// The link is closed, so the peer discards whatever it still reads from the slots.
    pub fn stop(&mut self, bulk: &mut Bulk) {
        self.jobs.clear();
        for (_, place, length) in self.slots.drain(..) {
            bulk.free_slots.give_back(place, length);
        }
    }
}

enum Step {
    Sent,
    /// A kernel copy, after which other links get their turn.
    Written {
        is_last: bool,
    },
    JobEnded,
    Stuck,
}

impl Link {
    pub(super) fn asked(&mut self, ask: Ask, window: Option<Window>) -> Result<()> {
        if ask.job.index as usize >= JOBS || ask.length > MAX_LENGTH as u64 {
            return Err(violation("a get is out of range"));
        }
        let jobs = &mut self.serving.jobs;
        jobs.retain(|serve| serve.ask.job.index != ask.job.index || serve.ask.job == ask.job);
        if jobs.iter().all(|serve| serve.ask.job != ask.job) {
            jobs.push_back(Serve {
                ask,
                window,
                taken: 0..0,
            });
        }
        Ok(())
    }

    /// Returns how many pieces it handed over.
    pub(super) fn serve(&mut self, control: &ControlSegment, bulk: &mut Bulk) -> u32 {
        if !self.serving.slots.is_empty()
            && (self.serving.slots.len() >= SLOTS_PER_LINK
                || self.serving.jobs.is_empty()
                || bulk.free_slots.len() == 0)
        {
            self.refresh();
        }
        while let Some(&(_, place, length)) = self
            .serving
            .slots
            .front()
            .filter(|(end, ..)| *end <= self.producer.consumed())
        {
            bulk.free_slots.give_back(place, length);
            self.serving.slots.pop_front();
        }
        let mut count = 0;
        self.serving.is_stuck = false;
        while let Some(mut serve) = self.serving.jobs.pop_front() {
            let step = self.step(&mut serve, control, bulk);
            if !matches!(step, Step::JobEnded | Step::Written { is_last: true }) {
                self.serving.jobs.push_front(serve);
            }
            match step {
                Step::Sent => count += 1,
                Step::Written { .. } => return count + 1,
                Step::JobEnded => {}
                Step::Stuck => {
                    self.serving.is_stuck = true;
                    self.waiting_at.get_or_insert(self.producer.consumed());
                    break;
                }
            }
        }
        count
    }

    fn step(&mut self, serve: &mut Serve, control: &ControlSegment, bulk: &mut Bulk) -> Step {
        let ask = serve.ask;
        if !bulk.keys.covers(ask.key, ask.address, ask.length) {
            return if self.send_record(REFUSED, &ask.job, &[]) {
                Step::JobEnded
            } else {
                Step::Stuck
            };
        }
        if serve.taken.is_empty() && ask.destination != 0 {
            let view = serve.window.as_ref().and_then(|window| {
                bulk.views
                    .find(window, ask.destination, ask.length as usize)
            });
            if view.is_some() || self.serving.single_copy && self.process.pid != 0 {
                return self.write_piece(serve, view);
            }
        }
        let slots = bulk
            .free_slots
            .len()
            .min(SLOTS_PER_LINK - self.serving.slots.len());
        let (chunk, chunks, room) = match slots {
            0 if !self.serving.slots.is_empty() => return Step::Stuck,
            0 => (INLINE_CHUNK, 1, size_of::<Piece>() + INLINE_CHUNK),
            _ => (
                (ask.length as usize
                    / if ask.past_cache != 0 {
                        CHUNKS / 2
                    } else {
                        CHUNKS
                    })
                .next_multiple_of(GRAIN)
                .clamp(GRAIN, SLOT_BYTES),
                slots,
                slots * CELL - HEADER,
            ),
        };
        if self.reserve(room).is_null() {
            return Step::Stuck;
        }
        if serve.taken.is_empty() {
            let Some(taken) = ask.work(self.outgoing()).take_front(chunks * chunk) else {
                return Step::JobEnded;
            };
            serve.taken = taken.bytes;
        }
        let (offset, length) = (serve.taken.start, serve.taken.len().min(chunk));
        let source = (ask.address as usize + offset) as *const u8;
        let place = (slots > 0)
            .then(|| bulk.free_slots.take(length, control))
            .flatten();
        let piece = Piece {
            job: ask.job,
            offset: offset as u64,
            length: length as u64,
            place: place.map_or(INLINE, |place| place as u64),
        };
        // SAFETY: the range is registered, so it is valid, and a free slot is this side's alone.
        let inline = unsafe {
            match place {
                Some(place) => {
                    let target = control.slots.as_ptr().add(place);
                    copy::copy(source, target, length, ask.past_cache != 0);
                    &[]
                }
                None => std::slice::from_raw_parts(source, length),
            }
        };
        if !self.send_record(CHUNK, &piece, inline) {
            place.inspect(|&place| bulk.free_slots.give_back(place, length));
            return Step::Stuck;
        }
        let end = self.producer.position();
        (self.serving.slots).extend(place.map(|place| (end, place, length)));
        serve.taken.start += length;
        Step::Sent
    }

    /// Writes one piece into the getter's buffer. That is at `view`, or else the kernel
    /// does it. If that refuses, the piece stays taken and goes through the slots.
    fn write_piece(&mut self, serve: &mut Serve, view: Option<usize>) -> Step {
        let ask = serve.ask;
        if self.reserve(size_of::<Piece>()).is_null() {
            return Step::Stuck;
        }
        let is_there = view.is_some() || self.peer_was_just_there(clock::now());
        let (channel, pid) = (self.outgoing(), self.process.pid);
        let bytes = split_piece(ask.length as usize);
        let Some((taken, writing)) = ask.work(channel).take_to_write(bytes, &channel.writing)
        else {
            return Step::JobEnded;
        };
        let Taken {
            bytes: range,
            is_last,
        } = taken;
        let local = ask.address as usize + range.start;
        let remote = ask.destination.wrapping_add(range.start as u64);
        // SAFETY: the local range is registered, and the getter keeps its buffer until `writing` is
        // dropped. A view covers the whole get.
        let is_written = unsafe {
            match view {
                Some(view) => {
                    let target = (view + range.start) as *mut u8;
                    copy::copy(
                        local as *const u8,
                        target,
                        range.len(),
                        ask.length >= UNCACHED,
                    );
                    true
                }
                None => is_there && cross::copy(pid, true, local, remote, range.len()).is_ok(),
            }
        };
        drop(writing);
        if !is_written {
            (serve.taken, self.serving.single_copy) = (range, false);
            return Step::Sent;
        }
        // The room was reserved, so this fails only if the getter has gone.
        self.send_record(WROTE, &Piece::written(ask.job, &range), &[]);
        if view.is_none() && is_last {
            self.renew_trust(clock::now());
        }
        Step::Written { is_last }
    }
}
