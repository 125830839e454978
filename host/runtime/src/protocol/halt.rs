//! An engine that can no longer be trusted: after a panic, or in a forked child. Its worker swaps it
//! for one that has no lanes and admits nothing, so that every call fails without a check of its own.

use std::sync::Arc;

use super::engine::Engine;
use super::requests::State;
use crate::memory::copies::Copies;
use crate::memory::devices::Devices;
use crate::route::Tuning;
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy)]
pub enum Halt {
    Forked,
    Panicked,
}

impl Halt {
    #[cold]
    pub fn error(self) -> Error {
        match self {
            Self::Forked => crate::fork::inherited("worker"),
            Self::Panicked => Error::new(
                ErrorKind::Cancelled,
                "the worker was stopped by a panic in one of its calls; make a new one",
            ),
        }
    }
}

impl Engine {
    /// The engine that takes this one's place. `devices` has no plugins.
    pub fn stand_in(&self, devices: &Arc<Devices>, tuning: &Tuning) -> Result<Self> {
        let contents = self.address.contents();
        let mut engine = Self::new(Vec::new(), contents.worker, contents.node, devices, tuning)?;
        engine.address = self.address.clone();
        engine.limits.admit_nothing();
        Ok(engine)
    }

    /// Why this engine has taken another's place, if it has.
    #[inline]
    pub fn halt(&self) -> Option<Halt> {
        self.limits.halt
    }

    /// Trades places with the stand-in. It only moves bytes.
    pub fn give_way_to(&mut self, stand_in: &mut Self, cause: Halt) {
        if self.halt().is_none() {
            std::mem::swap(self, stand_in);
        }
        self.limits.halt = Some(cause);
    }

    /// Stops all that `old` does to buffers, and fails its requests here. Its memory stays.
    pub fn wind_up(&mut self, old: &mut Self, cause: &Error) {
        for transport in &mut old.transports {
            transport.close(cause.clone());
        }
        old.copies = Copies::new(old.devices.clone(), true);
        std::mem::swap(&mut self.requests, &mut old.requests);
        let slots = (&self.requests.slots).into_iter();
        let pending = slots.filter(|(_, slot)| !matches!(slot.state, State::Done(_)));
        for id in Vec::from_iter(pending.map(|(id, _)| id)) {
            self.requests.complete(id, Err(cause.clone()));
        }
    }
}
