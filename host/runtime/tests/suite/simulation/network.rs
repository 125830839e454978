//! The simulated network: every device and connection of one thread, and the dice that decide what
//! is late, busy or broken. It checks that the runtime keeps its side of the Transport contract.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use memlane_plugin_api::{AtomicOp, Connection, Cookie, Error, Events, Status, Token};

thread_local! {
    pub static NETWORK: RefCell<Network> = RefCell::default();
}

/// SplitMix64.
#[derive(Default)]
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) as usize % bound
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        odds != 0 && self.below(odds) == 0
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }
}

/// What the lane offers, and how it misbehaves. Odds of zero mean never.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conditions {
    pub rails: u32,
    pub flags: u64,
    pub has_atomics: bool,
    pub register_ns: u64,
    pub has_shutdown: bool,
    /// The odds that a registration or transfer is refused, which other routes make up for.
    pub refusals: usize,
    /// The odds that a step breaks its connection or, more rarely, its device.
    pub breaks: usize,
    /// The number of one step that does so.
    pub break_at: Option<usize>,
    /// The odds that a frame is damaged, lost or repeated.
    pub damage: usize,
}

impl Conditions {
    /// Whether no connection breaks.
    pub fn is_reliable(&self) -> bool {
        self.breaks == 0 && self.break_at.is_none() && self.damage == 0
    }
}

#[derive(Default)]
pub struct Device {
    pub is_open: bool,
    pub is_dead: bool,
    pub owed: VecDeque<(Token, Result<u64, Error>)>,
    pub transfers: Vec<Transfer>,
}

#[derive(Default)]
pub struct End {
    pub device: usize,
    /// `None` until it is accepted.
    pub cookie: Option<Cookie>,
    pub inbox: VecDeque<Vec<u8>>,
    /// Sends that are pending.
    pub unsent: VecDeque<(Vec<u8>, Token)>,
    /// Nothing more will come.
    pub is_cut: bool,
    /// It sends no more, but still receives.
    pub is_shut: bool,
    pub has_failed: bool,
    pub is_disconnected: bool,
    has_delivered: bool,
}

pub enum Action {
    Get,
    Put,
    Atomic(AtomicOp, u64),
}

pub struct Transfer {
    pub end: usize,
    pub action: Action,
    pub local: Range<usize>,
    pub remote: Range<usize>,
    pub key: Vec<u8>,
    pub token: Token,
}

pub struct Registered {
    pub device: usize,
    pub range: Range<usize>,
    pub access: u32,
}

#[derive(Default)]
pub struct Network {
    pub dice: Dice,
    pub conditions: Conditions,
    pub steps: usize,
    /// The polls for housekeeping, which looks at every connection.
    pub full_polls: usize,
    pub devices: Vec<Device>,
    /// The two ends of a connection are neighbours.
    pub ends: Vec<End>,
    pub registrations: BTreeMap<u64, Registered>,
    pub serial: u64,
}

pub fn broken() -> Error {
    Error::new(Status::PEER_FAILED, "the simulated connection is broken")
}

pub fn covers(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

impl Network {
    /// Counts one step, and says whether it is to fail.
    pub fn step_fails(&mut self) -> bool {
        self.steps += 1;
        self.dice.one_in(self.conditions.breaks) || self.conditions.break_at == Some(self.steps)
    }

    pub fn refuses(&mut self) -> bool {
        self.dice.one_in(self.conditions.refusals)
    }

    /// One step on a connection. False if that is broken, now or already.
    pub fn step(&mut self, end: usize) -> bool {
        if self.step_fails() {
            if self.dice.one_in(8) {
                self.devices[self.ends[end].device].is_dead = true;
            }
            for side in [end, end ^ 1] {
                let side = &mut self.ends[side];
                side.is_cut = true;
                side.inbox.truncate(self.dice.below(side.inbox.len() + 1));
            }
        }
        !self.ends[end].is_cut
    }

    pub fn carry(&mut self, from: usize, mut frame: Vec<u8>) {
        if self.ends[from ^ 1].is_disconnected {
            return;
        }
        let (dice, inbox) = (&mut self.dice, &mut self.ends[from ^ 1].inbox);
        // Nothing can make up for the one byte that ends a connection on a lane without `shutdown`.
        if frame.len() > 1 && dice.one_in(self.conditions.damage) {
            // The fields that matter are at the front.
            let reach = dice.pick(&[4, 16, 48]);
            let at = dice.below(frame.len().min(reach));
            match dice.below(8) {
                0 => return,
                1 => inbox.push_back(frame.clone()),
                2 => frame.truncate(at),
                3 => frame.extend([0xff; 40]),
                4 => frame[at..].fill_with(|| dice.below(256) as u8),
                5 => _ = frame.splice(at..=at, [0xff; 9].into_iter().chain([1])),
                6 => frame[at] = dice.below(9) as u8,
                _ => frame[at] ^= 1 << dice.below(8),
            }
        }
        inbox.push_back(frame);
    }

    /// Lets the oldest pending send go. False if there is none.
    fn release(&mut self, end: usize) -> bool {
        let Some((frame, token)) = self.ends[end].unsent.pop_front() else {
            return false;
        };
        let result = if self.step(end) { Ok(0) } else { Err(broken()) };
        if result.is_ok() {
            self.carry(end, frame);
        }
        self.devices[self.ends[end].device]
            .owed
            .push_back((token, result));
        true
    }

    /// The pending sends go or fail at once. The other end may send until it has noticed.
    pub fn shutdown(&mut self, end: usize) {
        while self.dice.below(4) != 0 && self.release(end) {}
        let end = &mut self.ends[end];
        end.is_shut = true;
        let failed = end
            .unsent
            .drain(..)
            .map(|(_, token)| (token, Err(broken())));
        self.devices[end.device].owed.extend(failed);
    }

    pub fn disconnect(&mut self, end: usize) {
        self.shutdown(end);
        self.ends[end].is_disconnected = true;
        (self.ends[end].inbox, self.ends[end].unsent) = Default::default();
        self.ends[end].is_cut = true;
        self.ends[end ^ 1].is_cut = true;
    }

    pub fn perform(&mut self, transfer: &Transfer) -> Result<u64, Error> {
        use memlane_plugin_api::abi::*;
        let (local, remote) = (
            transfer.local.start as *mut u8,
            transfer.remote.start as *mut u8,
        );
        let length = transfer.local.len();
        let access = match transfer.action {
            Action::Get => {
                // Until its completion, even a get that fails may write anything.
                unsafe { local.write_bytes(0xee, length) };
                ACCESS_REMOTE_READ
            }
            Action::Put => ACCESS_REMOTE_WRITE,
            Action::Atomic(..) => ACCESS_REMOTE_ATOMIC,
        };
        let is_shut = self.ends[transfer.end].is_shut || self.ends[transfer.end ^ 1].is_shut;
        if !self.step(transfer.end) || is_shut {
            return Err(broken());
        }
        if self.refuses() {
            return Err(Error::new(Status::SYSTEM, "the simulated transfer failed"));
        }
        let key = transfer.key[..].try_into().map(u64::from_le_bytes);
        let allows = |target: &&Registered| {
            target.device == self.ends[transfer.end ^ 1].device
                && target.access & access != 0
                && covers(&target.range, &transfer.remote)
        };
        if key
            .ok()
            .and_then(|key| self.registrations.get(&key).filter(allows))
            .is_none()
        {
            return Err(Error::new(Status::ACCESS, "the simulated key is refused"));
        }
        match transfer.action {
            Action::Get => unsafe { local.copy_from(remote, length) },
            Action::Put => unsafe { local.copy_to(remote, length) },
            // The scenarios only add to 64 bits; anything else comes from a damaged frame.
            Action::Atomic(AtomicOp::ADD, operand) if transfer.remote.len() == 8 => {
                let old = unsafe { remote.cast::<u64>().read() };
                unsafe { remote.cast::<u64>().write(old.wrapping_add(operand)) };
                return Ok(old);
            }
            Action::Atomic(..) => return Err(Error::unsupported("this atomic")),
        }
        Ok(0)
    }

    /// Does a random part of what is due on a device, and returns how many things happened.
    pub fn progress(&mut self, device: usize, events: &mut Events<'_>) -> u32 {
        let (mut count, mut is_first_in_line) = (0, true);
        for index in 0..self.ends.len() {
            if self.ends[index].device != device || self.ends[index].is_disconnected {
                continue;
            }
            while self.dice.below(3) != 0 && self.release(index) {}
            let has_ended = self.ends[index].is_cut || self.ends[index ^ 1].is_shut;
            let end = &mut self.ends[index];
            // Like a listening socket, it starts on connections in the order in which they came.
            let is_new = index % 2 == 1 && !end.has_delivered;
            if self.dice.below(3) != 0 && (is_first_in_line || !is_new) {
                let cookie = *end
                    .cookie
                    .get_or_insert_with(|| events.accepted(Connection(index as u64)));
                for frame in end.inbox.drain(..self.dice.below(6).min(end.inbox.len())) {
                    events.message(cookie, &frame);
                    (count, end.has_delivered) = (count + 1, true);
                }
                if has_ended
                    && end.inbox.is_empty()
                    && !std::mem::replace(&mut end.has_failed, true)
                {
                    events.failed(cookie, &broken());
                    count += 1;
                }
            }
            is_first_in_line &= !is_new || end.inbox.is_empty();
        }
        while !self.devices[device].transfers.is_empty() && self.dice.one_in(2) {
            let transfers = &mut self.devices[device].transfers;
            let transfer = transfers.swap_remove(self.dice.below(transfers.len()));
            let result = self.perform(&transfer);
            self.devices[device]
                .owed
                .push_back((transfer.token, result));
        }
        while self.dice.below(4) != 0
            && let Some((token, result)) = self.devices[device].owed.pop_front()
        {
            events.completed(token, result.as_ref().copied());
            count += 1;
        }
        count
    }

    /// Whether any device could still read or write a part of the range.
    pub fn reaches(&self, range: &Range<usize>) -> bool {
        let transfers = self.devices.iter().flat_map(|device| &device.transfers);
        let registered = self
            .registrations
            .values()
            .map(|registered| &registered.range);
        let mut ranges = transfers.map(|transfer| &transfer.local).chain(registered);
        ranges.any(|other| other.start < range.end && range.start < other.end)
    }

    /// Whether nothing is under way.
    pub fn is_quiet(&self) -> bool {
        let is_quiet = |(index, end): (usize, &End)| {
            end.is_disconnected
                || !self.devices[end.device].is_open
                || end.inbox.is_empty()
                    && end.unsent.is_empty()
                    && !end.is_cut
                    && !self.ends[index ^ 1].is_shut
        };
        let is_idle = |device: &Device| {
            !device.is_open
                || !device.is_dead && device.owed.is_empty() && device.transfers.is_empty()
        };
        self.ends.iter().enumerate().all(is_quiet) && self.devices.iter().all(is_idle)
    }

    /// The connections that either side has not ended, as the device that made each and the other.
    pub fn connections(&self) -> Vec<(usize, usize)> {
        let is_open = |end: &End| !end.is_disconnected && self.devices[end.device].is_open;
        let live = self.ends.chunks(2).filter(|pair| pair.iter().any(is_open));
        live.map(|pair| (pair[0].device, pair[1].device)).collect()
    }
}
