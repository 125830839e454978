//! Devices and visibility masks. A [`Device`] means the same in every process; an ordinal does not.

use std::env;

use super::{Phase, State};
use crate::control::rocm_version;
use crate::error::{Error, Result};
use crate::ledger;

/// A device's position in the machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device(pub u8);

impl Device {
    pub fn name(self) -> &'static str {
        rocm_version().map_or("Emulated NVIDIA GPU", |_| "Emulated AMD GPU")
    }

    pub fn uuid(self) -> [u8; 16] {
        // HIP's UUID is the text of a 64-bit number.
        let mut uuid = match rocm_version() {
            Some(_) => *b"00e0c0ffee5a17ed",
            None => 0x00e0_c0ff_ee5a_47ed_8000_0123_4567_89ab_u128.to_be_bytes(),
        };
        match rocm_version() {
            Some(_) => uuid[..2].copy_from_slice(format!("{:02x}", self.0 + 16).as_bytes()),
            None => uuid[0] = self.0 + 16,
        }
        uuid
    }

    /// The UUID as visibility masks spell it.
    pub fn uuid_text(self) -> String {
        if rocm_version().is_some() {
            return format!("GPU-{}", String::from_utf8_lossy(&self.uuid()));
        }
        let mut text = format!("GPU-{:032x}", u128::from_be_bytes(self.uuid()));
        for position in [24, 20, 16, 12] {
            text.insert(position, '-');
        }
        text
    }

    pub fn pci_bus(self) -> u8 {
        0x81 + self.0
    }

    pub fn pci_address(self) -> String {
        format!("0000:{:02x}:00.0", self.pci_bus())
    }
}

/// Applies the first of these masks that is set. A mask ends at its first wrong entry.
fn mask(devices: Vec<Device>, variables: &[&str]) -> Vec<Device> {
    let Some(mask) = variables.iter().find_map(|name| env::var(name).ok()) else {
        return devices;
    };
    let by_uuid = |entry: &str| {
        let mut matching = devices.iter().filter(|d| d.uuid_text().starts_with(entry));
        matching.next().filter(|_| entry.len() > 4)
    };
    let find = |entry: &str| match entry.trim().parse::<usize>() {
        Ok(index) => devices.get(index).copied(),
        Err(_) => by_uuid(entry.trim()).copied(),
    };
    mask.split(',').map_while(find).collect()
}

impl State {
    /// Every device of the machine, whatever the masks say.
    pub fn installed(&self) -> Vec<Device> {
        (0..self.settings.devices as u8).map(Device).collect()
    }

    /// The devices that HSA shows, and from which HIP's mask chooses.
    pub fn agents(&self) -> Vec<Device> {
        mask(self.installed(), &["ROCR_VISIBLE_DEVICES"])
    }

    /// Starts the driver. The masks are read now, once.
    pub fn start(&mut self) -> Result {
        if self.phase == Phase::Loaded {
            self.visible = match rocm_version() {
                Some(_) => mask(
                    self.agents(),
                    &["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"],
                ),
                None => mask(self.installed(), &["CUDA_VISIBLE_DEVICES"]),
            };
            Error::NO_DEVICE.unless(!self.visible.is_empty())?;
            self.space.claim()?;
            self.phase = Phase::Started;
            ledger::watch_started_driver();
        }
        self.started()
    }

    pub fn started(&self) -> Result {
        match self.phase {
            Phase::Loaded => Err(Error::NOT_INITIALIZED),
            Phase::Started => Ok(()),
            Phase::ShutDown => Err(Error::DEINITIALIZED),
        }
    }

    pub fn device(&self, ordinal: i32) -> Result<Device> {
        let device = self.visible.get(ordinal as usize);
        device.copied().ok_or(Error::INVALID_DEVICE)
    }

    /// -2, the vendors' "invalid device", if a mask hides it.
    pub fn ordinal(&self, device: Device) -> i32 {
        let position = self.visible.iter().position(|&other| other == device);
        position.map_or(-2, |position| position as i32)
    }

    pub fn ordinal_at(&self, pci_address: &str) -> Result<i32> {
        let wanted = pci_address.to_lowercase();
        let is_there = |device: &&Device| wanted.contains(&device.pci_address()[5..10]);
        let device = self.visible.iter().find(is_there);
        Ok(self.ordinal(*device.ok_or(Error::INVALID_DEVICE)?))
    }

    pub fn can_reach(&self, from: Device, to: Device) -> bool {
        from == to || self.settings.peer_access
    }

    /// What the vendors' "can access peer" calls answer: no device is its own peer.
    pub fn are_peers(&self, from: i32, to: i32) -> Result<bool> {
        let (from, to) = (self.device(from)?, self.device(to)?);
        Ok(from != to && self.can_reach(from, to))
    }
}
