//! The NIC's list of receives, the operations that are on their way to it, and the two counts of
//! unexpected messages that keep new receives dormant.

use std::collections::VecDeque;

use memlane_plugin_api::{TagPiece, Token};

/// `post` is busy while this many operations wait.
pub const MAX_OPERATIONS: usize = 4;

/// A token may be used again at once after a forced cancel, so the NIC numbers its receives.
pub type Serial = u64;

pub struct Entry {
    pub serial: Serial,
    pub tag: u64,
    pub mask: u64,
    pub pieces: Vec<TagPiece>,
}

impl Entry {
    pub fn room(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.length).sum()
    }
}

pub enum Operation {
    Add(Entry),
    Remove(Serial),
    /// The host has dealt with this many unexpected messages.
    Sync(u64),
}

/// What the host knows of a receive that has not ended.
pub struct Named {
    pub token: Token,
    pub is_consumed: bool,
    pub is_cancelled: bool,
}

#[derive(Default)]
pub struct List {
    pub operations: VecDeque<Operation>,
    entries: Vec<Entry>,
    /// This many of the first entries are live.
    live: usize,
    taken: u64,
    covered: u64,
}

impl List {
    /// Carries out the oldest operation. Returns the receive that it removed.
    pub fn step(&mut self, never_dormant: bool) -> Option<Serial> {
        let mut removed = None;
        match self.operations.pop_front()? {
            Operation::Add(entry) => self.entries.push(entry),
            Operation::Remove(serial) => {
                let place = self.entries.iter().position(|entry| entry.serial == serial);
                removed = place.map(|place| self.remove(place).serial);
            }
            Operation::Sync(count) => self.covered = count,
        }
        if self.covered == self.taken || never_dormant {
            self.live = self.entries.len();
        }
        removed
    }

    /// Takes the oldest live receive that `fits`, or else counts an unexpected message.
    pub fn take(&mut self, fits: impl Fn(&Entry) -> bool, newest: bool) -> Option<Entry> {
        let mut live = self.entries[..self.live].iter();
        let place = if newest {
            live.rposition(fits)
        } else {
            live.position(fits)
        };
        self.taken += u64::from(place.is_none());
        place.map(|place| self.remove(place))
    }

    fn remove(&mut self, place: usize) -> Entry {
        self.live -= usize::from(place < self.live);
        self.entries.remove(place)
    }
}
