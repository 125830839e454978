//! The plugin through which workers use the simulated network.

use std::io::IoSlice;
use std::sync::Arc;

use memlane::Config;
use memlane_plugin_api::abi::{
    ACCESS_LOCAL_WRITE, Growable, MIN_MESSAGE, TRANSPORT_REGISTER_LOCAL,
};
use memlane_plugin_api::*;

use super::network::{
    self, Action, Conditions, Device, Dice, End, NETWORK, Network, Registered, broken, covers,
};

const MAX_TRANSFER: usize = 30_000;

pub struct Simulated;

impl Plugin for Simulated {
    fn open(_host: Host) -> Result<Self> {
        Ok(Self)
    }
}

pub struct Rail<const HAS_SHUTDOWN: bool> {
    device: usize,
    index: u32,
    reserved: Vec<u8>,
}

/// The plugin's guard would turn a panic into a failed lane, which the tests put up with.
#[track_caller]
fn require(promise: bool, what: &str) {
    if !promise {
        eprintln!("the runtime broke the Transport contract: {what}");
        std::process::abort();
    }
}

impl<const HAS_SHUTDOWN: bool> Rail<HAS_SHUTDOWN> {
    fn on<T>(&self, connection: Connection, call: impl FnOnce(&mut Network, usize) -> T) -> T {
        NETWORK.with_borrow_mut(|network| {
            let end = network.ends.get(connection.0 as usize);
            let is_valid = end.is_some_and(|end| {
                end.device == self.device && !end.is_disconnected && !end.is_shut
            });
            require(
                is_valid,
                "a connection is used after its end, or on another device",
            );
            call(network, connection.0 as usize)
        })
    }

    fn start(&self, connection: Connection, mut transfer: network::Transfer) -> Result<Outcome> {
        self.on(connection, |network, end| {
            transfer.end = end;
            if network.dice.one_in(5) {
                Ok(Outcome::Busy)
            } else if !network.step(end) {
                Err(broken())
            } else if !transfer.local.is_empty() && network.dice.one_in(5) {
                network.perform(&transfer).map(|_| Outcome::Done)
            } else {
                network.devices[self.device].transfers.push(transfer);
                Ok(Outcome::Pending)
            }
        })
    }

    fn transfer(
        &self,
        connection: Connection,
        asked: &Transfer<'_>,
        action: Action,
    ) -> Result<Outcome> {
        let range = |start: usize| start..start.saturating_add(asked.length);
        let local = range(asked.local as usize);
        require(
            (1..=MAX_TRANSFER).contains(&asked.length),
            "a transfer's length",
        );
        NETWORK.with_borrow(|network| {
            let is_covered = |registered: &Registered| {
                registered.device == self.device
                    && covers(&registered.range, &local)
                    && (registered.access & ACCESS_LOCAL_WRITE != 0
                        || matches!(action, Action::Put))
            };
            let registration = network.registrations.get(&asked.local_registration);
            let is_needed = network.conditions.flags & TRANSPORT_REGISTER_LOCAL != 0;
            require(
                !is_needed || registration.is_some_and(is_covered),
                "a local buffer is not registered",
            );
        });
        let transfer = network::Transfer {
            end: 0,
            action,
            local,
            remote: range(asked.remote as usize),
            key: asked.key.into(),
            token: asked.token,
        };
        self.start(connection, transfer)
    }
}

impl<const HAS_SHUTDOWN: bool> Transport for Rail<HAS_SHUTDOWN> {
    type Plugin = Simulated;
    const OFFERS: TransportOffers = TransportOffers::RESERVE
        .union(TransportOffers::GET)
        .union(TransportOffers::PUT)
        .union(TransportOffers::ATOMIC)
        .union(if HAS_SHUTDOWN {
            TransportOffers::SHUTDOWN
        } else {
            TransportOffers::empty()
        });

    fn open(_plugin: &Arc<Simulated>, index: u32) -> Result<Option<Self>> {
        NETWORK.with_borrow_mut(|network| {
            Ok((index < network.conditions.rails).then(|| {
                network.devices.push(Device {
                    is_open: true,
                    ..Device::default()
                });
                Self {
                    device: network.devices.len() - 1,
                    index,
                    reserved: Vec::new(),
                }
            }))
        })
    }

    fn info(&self) -> TransportInfo {
        let conditions = NETWORK.with_borrow(|network| network.conditions);
        let atomics = if conditions.has_atomics { 0x3f } else { 0 };
        TransportInfo {
            lane: Name::new("simulated"),
            device: Name::new(&self.index.to_string()),
            flags: conditions.flags,
            latency_ns: 1000,
            register_ns: conditions.register_ns,
            bandwidth: 10_000_000_000,
            transfer_bandwidth: 20_000_000_000 + 5_000_000_000 * u64::from(self.index),
            max_message: MIN_MESSAGE as u64,
            max_transfer: MAX_TRANSFER as u64,
            atomics32: atomics,
            atomics64: atomics,
            ..TransportInfo::EMPTY
        }
    }

    fn address(&self) -> Vec<u8> {
        vec![self.device as u8]
    }

    fn reach(&mut self, _address: &[u8]) -> Result<()> {
        Ok(())
    }

    fn connect(&mut self, address: &[u8], cookie: Cookie) -> Result<Connection> {
        NETWORK.with_borrow_mut(|network| {
            if network.step_fails() {
                return Err(Error::new(
                    Status::UNREACHABLE,
                    "the simulated connect failed",
                ));
            }
            let far = usize::from(address[0]);
            for (device, cookie) in [(self.device, Some(cookie)), (far, None)] {
                let mut end = End::default();
                (end.device, end.cookie, end.is_cut) =
                    (device, cookie, !network.devices[far].is_open);
                network.ends.push(end);
            }
            Ok(Connection(network.ends.len() as u64 - 2))
        })
    }

    fn disconnect(&mut self, connection: Connection) {
        NETWORK.with_borrow_mut(|network| network.ends[connection.0 as usize].is_shut = false);
        self.on(connection, Network::disconnect);
    }

    fn shutdown(&mut self, connection: Connection) {
        self.on(connection, Network::shutdown);
    }

    fn send(
        &mut self,
        connection: Connection,
        pieces: &[IoSlice<'_>],
        _: bool,
        token: Token,
    ) -> Result<Outcome> {
        let frame = pieces
            .iter()
            .map(|piece| &**piece)
            .collect::<Vec<_>>()
            .concat();
        require(
            (1..=MIN_MESSAGE).contains(&frame.len()),
            "a message's length",
        );
        self.on(connection, |network, end| {
            if network.dice.one_in(4) || network.ends[end ^ 1].inbox.len() > 24 {
                return Ok(Outcome::Busy);
            }
            if !network.step(end) {
                return Err(broken());
            }
            if network.dice.one_in(4) || !network.ends[end].unsent.is_empty() {
                network.ends[end].unsent.push_back((frame, token));
                return Ok(Outcome::Pending);
            }
            network.carry(end, frame);
            Ok(Outcome::Done)
        })
    }

    fn reserve(&mut self, connection: Connection, length: usize) -> Option<&mut [u8]> {
        require((1..=MIN_MESSAGE).contains(&length), "a message's length");
        let has_room = self.on(connection, |network, end| {
            network.dice.one_in(2) && network.ends[end].unsent.is_empty()
        });
        self.reserved = vec![0xcc; length];
        has_room.then_some(&mut self.reserved)
    }

    fn commit(&mut self, connection: Connection, _length: usize) -> Result<()> {
        let frame = std::mem::take(&mut self.reserved);
        self.on(connection, |network, end| {
            network
                .step(end)
                .then(|| network.carry(end, frame))
                .ok_or_else(broken)
        })
    }

    fn progress(&mut self, housekeeping: bool, events: &mut Events<'_>) -> Result<u32> {
        NETWORK.with_borrow_mut(|network| network.full_polls += usize::from(housekeeping));
        NETWORK.with_borrow_mut(|network| match network.devices[self.device].is_dead {
            true => Err(Error::new(Status::DEVICE, "the simulated device is dead")),
            false => Ok(network.progress(self.device, events)),
        })
    }

    unsafe fn register(&mut self, region: &Region, access: u32) -> Result<Registration> {
        NETWORK.with_borrow_mut(|network| {
            if network.refuses() || network.step_fails() {
                return Err(Error::new(
                    Status::LIMIT,
                    "the simulated registration failed",
                ));
            }
            network.serial += 1;
            let registered = Registered {
                device: self.device,
                range: region.base as usize..(region.base + region.length) as usize,
                access,
            };
            network.registrations.insert(network.serial, registered);
            Ok(Registration::new(
                network.serial,
                &network.serial.to_le_bytes(),
            ))
        })
    }

    fn deregister(&mut self, registration: u64) {
        let gone = NETWORK.with_borrow_mut(|network| network.registrations.remove(&registration));
        require(
            gone.is_some_and(|gone| gone.device == self.device),
            "a second deregistration",
        );
    }

    unsafe fn get(&mut self, connection: Connection, transfer: &Transfer<'_>) -> Result<Outcome> {
        self.transfer(connection, transfer, Action::Get)
    }

    unsafe fn put(&mut self, connection: Connection, transfer: &Transfer<'_>) -> Result<Outcome> {
        self.transfer(connection, transfer, Action::Put)
    }

    fn atomic(&mut self, connection: Connection, atomic: &Atomic<'_>) -> Result<Outcome> {
        let transfer = network::Transfer {
            end: 0,
            action: Action::Atomic(atomic.op, atomic.operand),
            local: 0..0,
            remote: atomic.remote as usize..atomic.remote as usize + atomic.width as usize,
            key: atomic.key.into(),
            token: atomic.token,
        };
        self.start(connection, transfer)
    }
}

impl<const HAS_SHUTDOWN: bool> Drop for Rail<HAS_SHUTDOWN> {
    fn drop(&mut self) {
        NETWORK.with_borrow_mut(|network| {
            for end in 0..network.ends.len() {
                if network.ends[end].device == self.device && !network.ends[end].is_disconnected {
                    network.disconnect(end);
                }
            }
            network.devices[self.device] = Device::default();
            network
                .registrations
                .retain(|_, registered| registered.device != self.device);
        });
    }
}

export_plugin! {
    name: "simulated",
    manifest: ["lane=simulated"],
    plugin: Simulated,
    transport: Rail<true>,
}

mod basic {
    memlane_plugin_api::export_plugin! {
        name: "basic",
        manifest: ["lane=simulated"],
        plugin: super::Simulated,
        transport: super::Rail<false>,
    }
}

/// Lays out a new network for this thread, and returns the settings of its workers.
pub fn network(seed: u64, conditions: Conditions) -> Config {
    NETWORK.set(Network {
        dice: Dice(!seed),
        conditions,
        ..Network::default()
    });
    let (plugin, name) = match conditions.has_shutdown {
        true => (LINKED, "simulated"),
        false => (basic::LINKED, "basic"),
    };
    let mut config = Config::new();
    config
        .link(plugin)
        .set("plugins", name)
        .set("transports", name)
        .set("net_devices", "");
    config
}
