//! A lane between the workers of one thread. Its frames wait in [`Network::in_flight`], where they
//! can be damaged, until they are let through.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::IoSlice;
use std::sync::Arc;

use memlane_plugin_api::abi::{ACCESS_REMOTE_READ, ACCESS_REMOTE_WRITE, Growable, MIN_MESSAGE};
use memlane_plugin_api::*;
use slab::Slab;

thread_local! {
    pub static NETWORK: RefCell<Network> = RefCell::default();
}

#[derive(Default)]
pub struct Network {
    /// Without it, memory cannot be registered and everything goes in frames.
    pub has_rdma: bool,
    /// For which end each frame is. `None` ends the connection.
    pub in_flight: VecDeque<(usize, Option<Vec<u8>>)>,
    /// The two ends of a connection are neighbours.
    pub ends: Vec<End>,
    devices: u8,
    registrations: Slab<(Region, u32)>,
}

#[derive(Default)]
pub struct End {
    pub inbox: VecDeque<Option<Vec<u8>>>,
    device: u8,
    cookie: Option<Cookie>,
    is_over: bool,
}

pub struct Bench;

impl Plugin for Bench {
    fn open(_: Host) -> Result<Self> {
        Ok(Self)
    }
}

pub struct Device(u8);

/// Where the transfer's remote range is, if its key allows `access` to it.
fn remote(transfer: &Transfer<'_>, access: u32) -> Result<*mut u8> {
    let key = transfer.key.try_into().map(usize::from_le_bytes).ok();
    let found = NETWORK.with_borrow(|network| network.registrations.get(key?).copied());
    match found {
        Some((region, allowed))
            if allowed & access != 0
                && region.contains(transfer.remote, transfer.length as u64) =>
        {
            Ok(transfer.remote as *mut u8)
        }
        _ => Err(Error::new(Status::ACCESS, "the key is refused")),
    }
}

impl Transport for Device {
    type Plugin = Bench;
    const OFFERS: TransportOffers = TransportOffers::GET.union(TransportOffers::PUT);

    fn open(_: &Arc<Bench>, index: u32) -> Result<Option<Self>> {
        Ok((index == 0).then(|| {
            NETWORK.with_borrow_mut(|network| {
                network.devices += 1;
                Self(network.devices)
            })
        }))
    }

    fn info(&self) -> TransportInfo {
        TransportInfo {
            lane: Name::new("bench"),
            latency_ns: 1000,
            bandwidth: 1_000_000_000,
            transfer_bandwidth: 20_000_000_000,
            max_message: MIN_MESSAGE as u64,
            ..TransportInfo::EMPTY
        }
    }

    fn address(&self) -> Vec<u8> {
        vec![self.0]
    }

    fn reach(&mut self, address: &[u8]) -> Result<()> {
        match address {
            [1 | 2] => Ok(()),
            _ => Err(Error::new(Status::UNREACHABLE, "there is no such device")),
        }
    }

    fn connect(&mut self, address: &[u8], cookie: Cookie) -> Result<Connection> {
        self.reach(address)?;
        NETWORK.with_borrow_mut(|network| {
            for (device, cookie) in [(self.0, Some(cookie)), (address[0], None)] {
                network.ends.push(End {
                    device,
                    cookie,
                    ..End::default()
                });
            }
            Ok(Connection(network.ends.len() as u64 - 2))
        })
    }

    fn disconnect(&mut self, connection: Connection) {
        let end = connection.0 as usize;
        NETWORK.with_borrow_mut(|network| {
            network.ends[end].is_over = true;
            network.in_flight.push_back((end ^ 1, None));
        });
    }

    fn send(
        &mut self,
        connection: Connection,
        pieces: &[IoSlice<'_>],
        _: bool,
        _: Token,
    ) -> Result<Outcome> {
        let pieces: Vec<&[u8]> = pieces.iter().map(|piece| &**piece).collect();
        let (end, frame) = (connection.0 as usize ^ 1, pieces.concat());
        assert!((1..=MIN_MESSAGE).contains(&frame.len()));
        NETWORK.with_borrow_mut(|network| network.in_flight.push_back((end, Some(frame))));
        Ok(Outcome::Done)
    }

    fn progress(&mut self, _: bool, events: &mut Events<'_>) -> Result<u32> {
        let mut count = 0;
        NETWORK.with_borrow_mut(|network| {
            for (number, end) in (0..).zip(&mut network.ends) {
                while end.device == self.0
                    && !end.is_over
                    && let Some(frame) = end.inbox.pop_front()
                {
                    let accept = || events.accepted(Connection(number));
                    let cookie = *end.cookie.get_or_insert_with(accept);
                    match &frame {
                        Some(frame) => events.message(cookie, frame),
                        None => events.failed(cookie, &Error::new(Status::PEER_FAILED, "it left")),
                    }
                    (count, end.is_over) = (count + 1, frame.is_none());
                }
            }
        });
        Ok(count)
    }

    unsafe fn register(&mut self, region: &Region, access: u32) -> Result<Registration> {
        NETWORK.with_borrow_mut(|network| {
            if !network.has_rdma {
                return Err(Error::unsupported("registration"));
            }
            let key = network.registrations.insert((*region, access));
            Ok(Registration::new(key as u64, &key.to_le_bytes()))
        })
    }

    fn deregister(&mut self, registration: u64) {
        NETWORK.with_borrow_mut(|network| network.registrations.remove(registration as usize));
    }

    unsafe fn get(&mut self, _: Connection, transfer: &Transfer<'_>) -> Result<Outcome> {
        let remote = remote(transfer, ACCESS_REMOTE_READ)?;
        // SAFETY: one range is registered, and the caller vouches for the other.
        unsafe { transfer.local.copy_from(remote, transfer.length) };
        Ok(Outcome::Done)
    }

    unsafe fn put(&mut self, _: Connection, transfer: &Transfer<'_>) -> Result<Outcome> {
        let remote = remote(transfer, ACCESS_REMOTE_WRITE)?;
        // SAFETY: as in `get`.
        unsafe { transfer.local.copy_to(remote, transfer.length) };
        Ok(Outcome::Done)
    }
}

export_plugin! {
    name: "bench",
    manifest: ["lane=bench"],
    plugin: Bench,
    transport: Device,
}
