//! How links begin: the choice of a path, and both sides of the handshake.

use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use memlane_plugin_api::{Cookie, Error, LogLevel, Result, Status};
use zerocopy::FromZeros;

use super::VerbsTransport;
use crate::address::{Address, Mailbox};
use crate::gids;
use crate::handshake::{ABORT, ACCEPT, Packet, REFUSE, REQUEST, Terms};
use crate::link::{Dial, Link, State};
use crate::mlx5::Features;
use crate::ports::{Gid, Kind};
use crate::sys::*;

pub const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub fn link_name(slot: usize, serial: u32) -> u64 {
    (slot as u64) << 32 | u64::from(serial)
}

impl VerbsTransport {
    pub(super) fn choose_gids(&self, peer: &Address) -> Result<(Gid, Ipv6Addr)> {
        let unreachable =
            |cause| Error::new(Status::UNREACHABLE, format!("{} {cause}", self.port.name()));
        let (ours, theirs) = (
            self.address.mailbox.partition.get(),
            peer.mailbox.partition.get(),
        );
        if (ours ^ theirs) & 0x7fff != 0 {
            return Err(unreachable(format!(
                "is in partition {ours:#x}, and the peer in {theirs:#x}; set MEMLANE_VERBS_PARTITION_KEY"
            )));
        }
        let trusted = self.plugin.settings.gid_index.is_some();
        let (gid, peer) = gids::choose(&self.gids, &peer.gids, trusted, gids::route).ok_or_else(|| {
            let theirs: Vec<_> = peer.gids.iter().map(|gid| gid.0.to_canonical().to_string()).collect();
            unreachable(format!(
                "has no GID with a subnet or route that leads to {}; if one does, set MEMLANE_VERBS_GID_INDEX",
                theirs.join(" or ")
            ))
        })?;
        Ok((gid.clone(), peer))
    }

    pub(super) fn path(&self, gid: &Gid, peer_gid: Ipv6Addr, peer: &Mailbox) -> ibv_ah_attr {
        let settings = &self.plugin.settings;
        let global = gid.kind != Kind::InfiniBand
            || settings.gid_index.is_some()
            || peer.global | self.address.mailbox.global != 0;
        ibv_ah_attr {
            dgid: peer_gid.octets(),
            sgid_index: gid.index,
            hop_limit: 255,
            traffic_class: settings.traffic_class,
            dlid: peer.lid.get(),
            sl: settings.service_level,
            is_global: global.into(),
            port_num: self.port.number,
            ..ibv_ah_attr::ZERO
        }
    }

    fn join(&mut self, slot: usize, peer: &Terms) -> Result<()> {
        let reads = self.device.limits.max_qp_init_rd_atom.min(16) as u8;
        let attributes = self.attributes();
        self.links[slot].join(peer, reads, attributes)
    }

    pub(super) fn dial(&mut self, peer: &Address, cookie: Cookie) -> Result<usize> {
        let (gid, peer_gid) = self.choose_gids(peer)?;
        if let Some(error) = &self.outage {
            return Err(error.clone());
        }
        let now = Instant::now();
        let deadline = now + self.plugin.settings.connect_timeout;
        // A target has one MTU, and answers from one GID.
        let by_initiators = self
            .features
            .intersection(Features::from_bits_truncate(peer.mailbox.features))
            .contains(Features::DC)
            && peer.mailbox.mtu == self.address.mailbox.mtu
            && gid.index == self.gids[0].index
            && peer.gids[0] == (peer_gid, gid.kind);
        let path = self.path(&gid, peer_gid, &peer.mailbox);
        let slot = self.new_link(
            path,
            &peer.mailbox,
            State::Answered(deadline),
            by_initiators,
        )?;
        let message = format_args!(
            "{} connects from GID {gid} to {}",
            self.port.name(),
            peer_gid.to_canonical()
        );
        self.plugin.host.log(LogLevel::DEBUG, message);
        let link = &mut self.links[slot];
        let packet = Packet {
            purpose: REQUEST,
            link: link.name.into(),
            sender: self.address.mailbox,
            terms: link.terms,
            gid_kind: gid.kind as u8,
            source: gid.value.octets(),
            destination: peer_gid.octets(),
            ..Packet::new_zeroed()
        };
        (link.cookie, link.secret) = (Some(cookie), peer.secret);
        link.state = State::Dialing(Box::new(Dial {
            packet: packet.signed(&peer.secret),
            is_near: (self.address.mailbox.process).shares_network_with(&peer.mailbox.process),
            next_try: now,
            pause: FIRST_PAUSE,
            deadline,
        }));
        self.redial(slot, now);
        Ok(slot)
    }

    /// Sends a link's request if it is time to.
    pub(super) fn redial(&mut self, slot: usize, now: Instant) {
        let link = &mut self.links[slot];
        let State::Dialing(dial) = &mut link.state else {
            return;
        };
        if dial.next_try <= now {
            if dial.is_near && (self.presence.as_ref()).is_some_and(|own| own.misses(link.peer_tag))
            {
                let cause = "the peer's worker has been destroyed";
                return self.fail(slot, Error::new(Status::PEER_FAILED, cause));
            }
            match self
                .datagrams
                .send(&self.device, link.path, link.peer_mailbox, &dial.packet)
            {
                Ok(true) => {
                    dial.next_try = now + dial.pause;
                    dial.pause = LONGEST_PAUSE.min(dial.pause * 2);
                }
                Ok(false) => dial.next_try = now + Duration::from_millis(1),
                Err(error) => {
                    return self.fail(slot, Error::new(Status::PEER_FAILED, error.message()));
                }
            }
        }
        let next = dial.next_try;
        self.check_by(next);
    }

    pub(super) fn datagram(&mut self, completion: &ibv_wc, listening: bool) {
        match self.datagrams.complete(completion) {
            Some(packet) if packet.purpose == ABORT => self.take_abort(&packet),
            Some(packet) if packet.purpose != REQUEST => self.take_answer(&packet),
            Some(packet) if packet.is_signed_with(&self.address.secret) => {
                self.answer(&packet, listening)
            }
            _ => {}
        }
        if self.datagrams.broken {
            self.check_by(Instant::now() + FIRST_PAUSE);
        }
    }

    fn answer(&mut self, request: &Packet, listening: bool) {
        let addressed = |gid: &&Gid| {
            gid.value.octets() == request.destination && gid.kind as u8 == request.gid_kind
        };
        let Some(gid) = self.gids.iter().find(addressed) else {
            return;
        };
        let path = self.path(gid, request.source.into(), &request.sender);
        let (purpose, terms) = match listening.then(|| self.accept(request, path)) {
            None => (ABORT, Terms::new_zeroed()),
            Some(Ok(slot)) => (ACCEPT, self.links[slot].terms),
            Some(Err(error)) => {
                let level = if error.status() == Status::PEER_FAILED {
                    LogLevel::DEBUG
                } else {
                    LogLevel::WARN
                };
                self.plugin.host.log(
                    level,
                    format_args!("{} refuses a connection: {error}", self.port.name()),
                );
                (REFUSE, Terms::new_zeroed())
            }
        };
        let answer = Packet {
            purpose,
            terms,
            sender: self.address.mailbox,
            ..*request
        }
        .signed(&self.address.secret);
        // If this does not get there, the dialer asks again.
        let _ = self
            .datagrams
            .send(&self.device, path, request.sender.queue_pair.get(), &answer);
    }

    /// The link for a request, which may be a repetition.
    fn accept(&mut self, request: &Packet, path: ibv_ah_attr) -> Result<usize> {
        let name = (request.sender.tag.get(), request.link.get());
        if let Some(&slot) = self.answered.get(&name) {
            return Ok(slot);
        }
        let deadline = Instant::now() + self.plugin.settings.connect_timeout;
        let by_initiators = request.terms.dynamic != 0 && self.features.contains(Features::DC);
        let slot = self.new_link(
            path,
            &request.sender,
            State::Answered(deadline),
            by_initiators,
        )?;
        self.join(slot, &request.terms)
            .inspect_err(|error| self.fail(slot, error.clone()))?;
        let link = &mut self.links[slot];
        (link.name, link.is_answered, link.unconfirmed) = (name.1, true, true);
        self.answered.insert(name, slot);
        Ok(slot)
    }

    /// Starts over, because the peer may have given up waiting for the confirmation. The new name
    /// gets a new queue pair from it, and voids the old answers that are still to be polled.
    fn dial_afresh(&mut self, slot: usize, now: Instant) {
        let link = &mut self.links[slot];
        if let State::Dialing(dial) = &mut link.state {
            self.next_serial = self.next_serial.wrapping_add(1);
            link.name = link_name(slot, self.next_serial);
            dial.packet.link = link.name.into();
            dial.packet = dial.packet.signed(&link.secret);
            (dial.next_try, dial.pause) = (now, FIRST_PAUSE);
            dial.deadline = now + self.plugin.settings.connect_timeout;
            self.redial(slot, now);
        }
    }

    fn take_answer(&mut self, answer: &Packet) {
        let slot = (answer.link.get() >> 32) as usize;
        let Some(Link {
            state: State::Dialing(dial),
            secret,
            ..
        }) = self.links.get(slot)
        else {
            return;
        };
        if dial.packet.link != answer.link || !answer.is_signed_with(secret) {
            return;
        }
        let (now, timeout) = (Instant::now(), self.plugin.settings.connect_timeout);
        if answer.purpose == ACCEPT && now + timeout / 8 >= dial.deadline {
            return self.dial_afresh(slot, now);
        }
        let joined = match answer.purpose {
            ACCEPT => self.join(slot, &answer.terms),
            _ => Err(Error::new(
                Status::PEER_FAILED,
                "the peer could not make a queue pair; its log says why",
            )),
        };
        if let Err(error) = joined {
            return self.fail(slot, Error::new(Status::PEER_FAILED, error.message()));
        }
        self.links[slot].state = State::Open;
        // Any message confirms the connection.
        self.links[slot].owes_greeting = true;
        self.list_for_notice(slot);
    }
}
