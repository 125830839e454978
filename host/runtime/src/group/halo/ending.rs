//! How a wiring ends, when its plan grows or is destroyed. The stream must be through with it first,
//! and should no longer be copying from it in any neighbour.

use std::time::Duration;

use super::Halo;
use super::device::Device;
use super::pattern::half;
use super::round::Round;
use super::routes::Meter;
use super::wiring::Wiring;
use crate::group::team::LINGER;
use crate::log::log;
use crate::{Error, ErrorKind, Result};

/// How often the end of a plan looks at what its stream is waiting for.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

impl Wiring {
    /// Ends the plan, and has its stream released. Returns the first cause.
    #[cold]
    pub(super) fn fail(&self, error: Error) -> Error {
        let error = self.links.fail(error);
        self.device.iter().for_each(|device| device.wake_thread());
        error
    }

    /// Waits until no stream uses it.
    pub(super) fn settle(&mut self) -> Result<()> {
        let (comm, device) = (&self.links.team.comm, self.device.as_mut());
        device.map_or(Ok(()), |device| device.settle(comm, None).map(drop))
    }

    /// Frees it. A stream that a neighbour keeps waiting for a short while is released.
    fn destroy(mut self: Box<Self>) {
        let (links, team) = (self.links.clone(), self.links.team.clone());
        let Some(device) = &mut self.device else {
            return;
        };
        // The round at which the stream is held, and for how long that has been so.
        let mut held = (None, Duration::ZERO);
        let settled = loop {
            match device.settle(&team.comm, Some(CHECK_INTERVAL)) {
                Ok(false) if device.is_ordered() && team.health().is_ok() => {}
                Ok(false) => continue,
                settled => break settled,
            }
            held = match links.held_round() {
                Some(round) if held.0 == Some(round) => (held.0, held.1 + CHECK_INTERVAL),
                round => (round, CHECK_INTERVAL),
            };
            if held.1 >= LINGER {
                let message = "a halo plan was destroyed before its stream had finished with it";
                log!(WARN, "{message}, so the stream goes on without the data");
                links.fail(Error::new(ErrorKind::Cancelled, message));
                device.wake_thread();
            }
        };
        if let Err(error) = settled {
            links.fail(error);
        } else if device.is_lost {
            // The stream may use it for ever, and the thread stays to keep releasing that.
            Box::leak(self);
            return;
        }
        // The device unpins the links' memory, so it goes first.
        let exported = self.device.take().and_then(Device::into_exported);
        if let Some(allocation) = exported {
            team.comm.lock().keep_exported(team.plan, allocation);
        }
    }
}

impl Halo {
    #[cold]
    pub(super) fn grow(&mut self, item_size: usize) -> Result<()> {
        let pattern = &self.plan.pattern;
        half(pattern.send_items.max(pattern.receive_items), item_size)?;
        // Doubling bounds how often sizes that creep upwards can make the plan grow.
        self.wire(item_size.max(self.wiring()?.capacity.saturating_mul(2)))
    }

    /// Makes the plan's buffers and routes, in place of any that it has.
    #[cold]
    pub(super) fn wire(&mut self, capacity: usize) -> Result<()> {
        let mut generation = 0;
        if self.wiring.is_some() {
            self.synchronize()?;
        }
        if let Some(old) = &mut self.wiring {
            generation = old.generation + 1;
            if let Some(device) = &mut old.device {
                self.plan.refusal = device.refusal().map(Into::into);
                device.stop();
                device.imports.clear();
            }
        }
        let wiring = Wiring::new(&self.plan, generation, capacity);
        let wiring = wiring.map_err(|error| self.plan.team.fail(error))?;
        if let (Some(device), None) = (&wiring.device, self.plan.device) {
            // Later buffers go on the same device, whichever is current then.
            let devices = self.plan.team.comm.context.devices(&self.plan.kind);
            let is_it = |known: &crate::DeviceInfo| known.uuid == device.resident.region.device;
            let found = devices.into_iter().flatten().find(is_it);
            self.plan.device = found.map(|device| device.index);
        }
        (self.meter, self.round) = (Meter::new(&self.plan, &wiring), Round::default());
        self.wiring = Some(Box::new(wiring));
        // The neighbours had finished with the old one before they sent their exports.
        self.plan.team.comm.lock().release(self.plan.team.plan);
        self.plan.team.comm.free_released();
        Ok(())
    }
}

impl Drop for Halo {
    fn drop(&mut self) {
        let Some(wiring) = self.wiring.take() else {
            return;
        };
        if self.plan.team.comm.is_inherited() {
            // Its memory and its thread are the parent's.
            Box::leak(wiring);
            return;
        }
        if self.is_open {
            let message = "the plan was destroyed during a round";
            wiring.fail(Error::new(ErrorKind::Cancelled, message));
        }
        wiring.destroy();
    }
}

#[cfg(all(test, feature = "shm"))]
mod tests {
    use std::sync::{Barrier, Mutex};

    use super::super::round::LAST_ROUND;
    use crate::{Config, Context, Group, HaloOptions, HaloSegment};

    #[test]
    fn a_plan_goes_on_past_the_last_value_of_its_flags() {
        let context = Context::with_config(Config::new().set("transports", "shm")).unwrap();
        let (table, barrier) = (Mutex::new([Vec::new(), Vec::new()]), Barrier::new(2));
        let run = |rank: usize| {
            let allgather = |mine: &[u8], all: &mut [u8]| {
                table.lock().unwrap()[rank] = mine.into();
                barrier.wait();
                all.copy_from_slice(&table.lock().unwrap().concat());
                barrier.wait();
                Ok(())
            };
            let mut group = Group::new(&context, rank, 2, allgather).unwrap();
            let other = [HaloSegment::new(1 - rank, 1)];
            let mut halo = group.halo(&other, &other, &HaloOptions::new()).unwrap();
            halo.round.number = LAST_ROUND - 3;
            for value in 0..8 {
                halo.send_slice(2).unwrap().fill(2 * value + rank as u8);
                halo.start(2).and_then(|()| halo.wait()).unwrap();
                let expected = 2 * value + 1 - rank as u8;
                assert_eq!(halo.received_slice(0).unwrap(), [expected; 2]);
            }
            assert_eq!(halo.round.number, 5);
        };
        std::thread::scope(|scope| {
            scope.spawn(|| run(0));
            run(1);
        });
    }
}
