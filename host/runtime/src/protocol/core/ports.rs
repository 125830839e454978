//! The lanes' ports, and which of them are polled.

use crate::plugin::port::Port;

pub struct Ports {
    by_lane: Vec<Port>,
    closed: Port,
    /// That of the lowest busy lane.
    first_busy: Port,
    /// A bit for each lane that has connections or did something at the last housekeeping: without the
    /// lowest, and with it.
    busy: [u64; 2],
}

impl Ports {
    pub fn new(by_lane: Vec<Port>) -> Self {
        let closed = Port::default();
        Self {
            by_lane,
            first_busy: closed.clone(),
            closed,
            busy: [0; 2],
        }
    }

    /// A closed one, if there is no such lane.
    #[inline]
    pub fn of(&self, lane: usize) -> &Port {
        self.by_lane.get(lane).unwrap_or(&self.closed)
    }

    pub fn closed(&self) -> &Port {
        &self.closed
    }

    #[inline]
    pub fn first_busy(&self) -> &Port {
        &self.first_busy
    }

    #[inline]
    pub fn busy(&self, with_first: bool) -> u64 {
        self.busy[usize::from(with_first)]
    }

    pub fn set_busy(&mut self, lanes: u64) {
        self.busy = [lanes & lanes.wrapping_sub(1), lanes];
        self.first_busy = self.of(lanes.trailing_zeros() as usize).clone();
    }

    pub fn add_busy(&mut self, lane: usize) {
        self.set_busy(self.busy(true) | 1 << lane);
    }
}
