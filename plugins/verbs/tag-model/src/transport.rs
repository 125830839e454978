//! The Transport table, and the loop that moves the NIC's queues in a seeded order.

use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use memlane_plugin_api::abi::TRANSPORT_REGISTER_LOCAL;
use memlane_plugin_api::{
    Connection, Cookie, Error, Events, Name, Outcome, Region, Registration, Result, Status,
    TagPiece, Token, Transfer, Transport, TransportInfo, TransportOffers,
};

use crate::Settings;
use crate::nic::{Nic, peer_failed};
use crate::reads::Reader;
use crate::report::Event;
use crate::wire::{ADDRESS, Head, LISTENER, MAX_BODY, Port, Remote};

/// The most steps of one `progress`.
const STEPS: u32 = 24;

impl Nic {
    /// `Done` or `Busy`.
    pub fn transmit(
        &mut self,
        to: Connection,
        head: Head,
        body: &[IoSlice<'_>],
    ) -> Result<Outcome> {
        let cable = self.links[&to.0].cable.as_ref().ok_or_else(peer_failed)?;
        match self.port.send(cable, to.0, &head, body) {
            Ok(true) => Ok(Outcome::Done),
            Ok(false) => Ok(Outcome::Busy),
            Err(_) => Err(peer_failed()),
        }
    }

    /// Like `transmit`, but some messages that have left are called pending.
    pub fn transmit_for(
        &mut self,
        to: Connection,
        head: Head,
        body: &[IoSlice<'_>],
        token: Token,
    ) -> Result<Outcome> {
        let outcome = self.transmit(to, head, body)?;
        if outcome == Outcome::Busy || self.random.u8(..4) > 0 {
            return Ok(outcome);
        }
        self.events.push_back(Event::Completed(token, Ok(())));
        Ok(Outcome::Pending)
    }

    fn has_work(&self) -> bool {
        let mut links = self.links.values();
        !self.events.is_empty()
            || !self.list.operations.is_empty()
            || links.any(|link| link.train.is_some() || !link.duties.is_empty() && !link.is_full)
    }

    fn move_list(&mut self) -> bool {
        let has_work = !self.list.operations.is_empty();
        let removed = self.list.step(self.settings.has("never_dormant"));
        self.events.extend(removed.map(Event::Removed));
        has_work
    }

    /// Moves one of the links, and forgets those that have nothing to move.
    fn move_link(&mut self, links: &mut Vec<u64>) -> bool {
        while !links.is_empty() {
            let place = self.random.usize(..links.len());
            if self.do_duty(links[place]) | self.take_packet(links[place]) {
                return true;
            }
            links.swap_remove(place);
        }
        false
    }
}

impl Transport for Nic {
    type Plugin = Settings;
    const OFFERS: TransportOffers = TransportOffers::WAKEUP
        .union(TransportOffers::GET)
        .union(TransportOffers::SHUTDOWN);

    fn open(settings: &Arc<Settings>, index: u32) -> Result<Option<Self>> {
        let has_two = settings.has("dead_port");
        let port = (index <= has_two.into()).then(Port::open).transpose();
        let port = port.map_err(|error| Error::system("listen", error))?;
        Ok(port.map(|port| Self::new(settings.clone(), port, has_two && index == 0)))
    }

    /// Costs that make it the choice before TCP, with a threshold of a few packets.
    fn info(&self) -> TransportInfo {
        TransportInfo {
            flags: TRANSPORT_REGISTER_LOCAL,
            lane: Name::new("tagmodel"),
            model: Name::new("Emulated tag-matching NIC"),
            latency_ns: 1000,
            overhead_ns: 100,
            bandwidth: 1_000_000_000,
            transfer_bandwidth: 2_000_000_000,
            max_message: MAX_BODY as u64,
            ..Default::default()
        }
    }

    fn address(&self) -> Vec<u8> {
        self.port.address.into()
    }

    fn reach(&mut self, address: &[u8]) -> Result<()> {
        match address.len() {
            ADDRESS => Ok(()),
            _ => Err(Error::new(
                Status::INVALID,
                "this is no address of the model",
            )),
        }
    }

    fn connect(&mut self, address: &[u8], cookie: Cookie) -> Result<Connection> {
        self.reach(address)?;
        let id = self.number();
        let cable = self.port.dial(address, id).map_err(|_| peer_failed())?;
        self.add_link(id, cable, cookie);
        if self.is_dead {
            self.fail(id);
        }
        Ok(Connection(id))
    }

    fn disconnect(&mut self, connection: Connection) {
        self.end_traffic(connection.0);
        self.links.remove(&connection.0);
    }

    fn shutdown(&mut self, connection: Connection) {
        if let Some(cable) = &self.links[&connection.0].cable {
            cable.shut_down();
        }
    }

    fn send(
        &mut self,
        to: Connection,
        pieces: &[IoSlice<'_>],
        _: bool,
        token: Token,
    ) -> Result<Outcome> {
        self.transmit_for(to, Head::Untagged, pieces, token)
    }

    fn progress(&mut self, _housekeeping: bool, events: &mut Events<'_>) -> Result<u32> {
        let links = self.links.iter();
        let busy = links.filter(|(_, link)| link.train.is_some() || !link.duties.is_empty());
        let (mut links, mut count): (Vec<u64>, u32) = (busy.map(|(&id, _)| id).collect(), 0);
        for (id, has_room) in self.port.ready() {
            if id == LISTENER {
                let id = self.number();
                if let Ok(cable) = self.port.accept(id) {
                    self.add_link(id, cable, events.accepted(Connection(id)));
                    count += 1;
                }
            } else if let Some(link) = self.links.get_mut(&id) {
                if let Some(cable) = link.cable.as_ref().filter(|_| has_room) {
                    self.port.has_room_again(cable, id);
                    link.is_full = false;
                }
                links.push(id);
            }
        }
        if links.is_empty() && !self.has_work() {
            return Ok(count);
        }
        // In each call one queue may run well ahead of the others, and another stand still.
        let [list, packets, reports] = [(); 3].map(|()| self.random.u32(..4).pow(2));
        for _ in 0..self.random.u32(1..=STEPS) {
            let pick = self.random.u32(..=list + packets + reports);
            count += u32::from(match pick {
                _ if pick < list => self.move_list(),
                _ if pick < list + packets => self.move_link(&mut links),
                _ => self.report(events),
            });
        }
        if count == 0 {
            count =
                u32::from(self.report(events) || self.move_link(&mut links) || self.move_list());
        }
        Ok(count)
    }

    fn wakeup_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.port.fd())
    }

    fn arm(&mut self) -> Result<bool> {
        Ok(!self.has_work())
    }

    unsafe fn register(&mut self, region: &Region, access: u32) -> Result<Registration> {
        if region.length > self.settings.register_limit {
            return Err(Error::new(
                Status::LIMIT,
                "the range is longer than the model's limit",
            ));
        }
        let id = self.number();
        self.regions
            .insert(id, (region.base..region.base + region.length, access));
        Ok(Registration::new(id, &id.to_ne_bytes()))
    }

    fn deregister(&mut self, registration: u64) {
        self.regions
            .remove(&registration)
            .expect("it is registered");
    }

    unsafe fn get(&mut self, from: Connection, transfer: &Transfer<'_>) -> Result<Outcome> {
        let key = transfer.key.try_into();
        let key = key.map_err(|_| Error::new(Status::INVALID, "this is no key of the model"))?;
        self.links[&from.0].cable.as_ref().ok_or_else(peer_failed)?;
        let length = transfer.length as u64;
        let remote = Remote {
            key: u64::from_ne_bytes(key),
            address: transfer.remote,
            length,
        };
        let piece = TagPiece {
            base: transfer.local,
            length,
            registration: transfer.local_registration,
        };
        self.start_read(from.0, remote, vec![piece], Reader::Get(transfer.token));
        Ok(Outcome::Pending)
    }
}
