//! How links begin: the choice of a path, and both sides of the handshake.

use std::collections::VecDeque;
use std::net::Ipv6Addr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use memlane_plugin_api::{Cookie, Error, LogLevel, Result, Status};
use rustix::io::Errno;
use rustix::process::{Resource, geteuid, getrlimit};
use zerocopy::FromZeros;

use super::{FIRST_BUFFERS, MAX_MESSAGE, SEND_BUFFERS, VerbsTransport, random};
use crate::address::{Address, Mailbox};
use crate::buffers::Buffers;
use crate::counters::Count;
use crate::credits::{Credits, Notice};
use crate::gids;
use crate::handshake::{ACCEPT, Packet, REFUSE, REQUEST, Terms};
use crate::link::{DEPTH, Dial, Link, State};
use crate::nic::QueuePair;
use crate::ports::{Gid, Kind};
use crate::sys::*;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

fn link_name(slot: usize, serial: u32) -> u64 {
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

    fn path(&self, gid: &Gid, peer_gid: Ipv6Addr, peer: &Mailbox) -> ibv_ah_attr {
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

    /// Adds the buffers that a port in use should have, or as many as can be locked. Under a limit
    /// they take a quarter of it at most, and leave the rest to the application's own.
    fn add_buffers(&mut self) -> Result<()> {
        let Some(wanted) = self.wanted_buffers.take() else {
            return Ok(());
        };
        let limit = getrlimit(Resource::Memlock)
            .current
            .filter(|_| !geteuid().is_root());
        let allowed = limit.map_or(usize::MAX, |bytes| bytes as usize / 4 / MAX_MESSAGE);
        let grow = |buffers: &mut Buffers, total: usize| {
            let mut count = total.saturating_sub(FIRST_BUFFERS);
            while count > 0 && buffers.grow(&self.device, count).is_err() {
                count /= 4;
            }
            FIRST_BUFFERS as u32..buffers.count() as u32
        };
        self.free_buffers
            .extend(grow(&mut self.send_buffers, SEND_BUFFERS.min(allowed / 4)));
        let added = grow(&mut self.receive_buffers, wanted.min(allowed / 4 * 3));
        if self.receive_buffers.count() < wanted {
            let (port, count) = (self.port.name(), added.end);
            let message = format_args!(
                "{port} has {count} of {wanted} receive buffers, because RLIMIT_MEMLOCK is low"
            );
            self.plugin.host.log(LogLevel::INFO, message);
        }
        self.post_receives(&Vec::from_iter(added))
    }

    fn new_pair(&mut self) -> Result<QueuePair> {
        loop {
            let cap = ibv_qp_cap {
                max_send_wr: DEPTH as u32,
                max_send_sge: 1,
                max_inline_data: self.max_inline as u32,
                ..ibv_qp_cap::ZERO
            };
            match QueuePair::new(&self.completions, Some(&self.receive_queue), cap) {
                // No query tells how much a card can inline.
                Err(error)
                    if error.status() == Status::SYSTEM
                        && self.max_inline > 0
                        && self.next_serial == 0 =>
                {
                    self.max_inline /= 2
                }
                result => return result,
            }
        }
    }

    fn new_link(&mut self, path: ibv_ah_attr, peer: &Mailbox, state: State) -> Result<usize> {
        let process = match self.address.mailbox.process.watch(&peer.process) {
            Err(Errno::SRCH) => {
                return Err(Error::new(
                    Status::PEER_FAILED,
                    "the peer's process has ended",
                ));
            }
            // Without it, keepalives still find the death.
            watched => watched.unwrap_or_default(),
        };
        let pair = self.new_pair()?;
        self.add_buffers()?;
        let atomics = if self.device.limits.atomic_cap == IBV_ATOMIC_NONE {
            0
        } else {
            IBV_ACCESS_REMOTE_ATOMIC
        };
        let attributes = ibv_qp_attr {
            port_num: self.port.number,
            pkey_index: self.partition_index,
            qp_access_flags: IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomics,
            ..ibv_qp_attr::ZERO
        };
        pair.modify(
            IBV_QPS_INIT,
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
            &attributes,
        )?;
        let first_packet = u32::from_ne_bytes(random()?) >> 8;
        let slot = self.links.vacant_key();
        if let Some(process) = &process {
            self.poller.add(process.as_fd(), slot as u64)?;
        }
        self.by_number.insert(pair.number, slot);
        self.pool
            .resize(self.receive_buffers.count(), self.by_number.len());
        self.next_serial = self.next_serial.wrapping_add(1);
        let mut credits = Credits::default();
        self.links.insert(Link {
            terms: Terms {
                queue_pair: pair.number.into(),
                first_packet: first_packet.into(),
                mtu: self.port_attributes.active_mtu as u8,
                reads: self.device.limits.max_qp_rd_atom.min(16) as u8,
                credits: (credits.grant(&mut self.pool) as u16).into(),
            },
            pair: Some(pair),
            state,
            cookie: None,
            unconfirmed: false,
            serial: self.next_serial,
            path,
            peer_tag: peer.tag.get(),
            dialer_link: None,
            process,
            credits,
            work: VecDeque::with_capacity(DEPTH),
            retired: 0,
            transfers: 0,
            long_gets: 0,
            packet_size: 0,
            unsignalled: 0,
            culprit: None,
            burst: (0, 0),
            busy: false,
            listed: false,
        });
        self.counters.add(Count::Connections, 1);
        self.check_by(Instant::now() + FIRST_PAUSE);
        Ok(slot)
    }

    fn join(&mut self, slot: usize, peer: &Terms) -> Result<()> {
        let reads = self.device.limits.max_qp_init_rd_atom.min(16) as u8;
        self.links[slot].join(peer, reads, &self.plugin.settings)
    }

    pub(super) fn dial(&mut self, peer: &Address, cookie: Cookie) -> Result<usize> {
        let (gid, peer_gid) = self.choose_gids(peer)?;
        if let Some(error) = &self.outage {
            return Err(error.clone());
        }
        let now = Instant::now();
        let deadline = now + self.plugin.settings.connect_timeout;
        let slot = self.new_link(
            self.path(&gid, peer_gid, &peer.mailbox),
            &peer.mailbox,
            State::Answered(deadline),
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
            link: link_name(slot, link.serial).into(),
            sender: self.address.mailbox,
            terms: link.terms,
            gid_kind: gid.kind as u8,
            source: gid.value.octets(),
            destination: peer_gid.octets(),
            ..Packet::new_zeroed()
        };
        link.cookie = Some(cookie);
        link.state = State::Dialing(Box::new(Dial {
            packet: packet.signed(&peer.secret),
            secret: peer.secret,
            mailbox: peer.mailbox.queue_pair.get(),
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
            match self
                .datagrams
                .send(&self.device, link.path, dial.mailbox, &dial.packet)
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
            Some(packet) if packet.purpose != REQUEST => self.take_answer(&packet),
            Some(packet) if listening && packet.is_signed_with(&self.address.secret) => {
                self.answer(&packet)
            }
            _ => {}
        }
        if self.datagrams.broken {
            self.check_by(Instant::now() + FIRST_PAUSE);
        }
    }

    fn answer(&mut self, request: &Packet) {
        let addressed = |gid: &&Gid| {
            gid.value.octets() == request.destination && gid.kind as u8 == request.gid_kind
        };
        let Some(gid) = self.gids.iter().find(addressed) else {
            return;
        };
        let path = self.path(gid, request.source.into(), &request.sender);
        let (purpose, terms) = match self.accept(request, path) {
            Ok(slot) => (ACCEPT, self.links[slot].terms),
            Err(error) => {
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
        let slot = self.new_link(path, &request.sender, State::Answered(deadline))?;
        self.join(slot, &request.terms)
            .inspect_err(|error| self.fail(slot, error.clone()))?;
        (self.links[slot].dialer_link, self.links[slot].unconfirmed) = (Some(name.1), true);
        self.answered.insert(name, slot);
        Ok(slot)
    }

    /// Starts over, because the peer may have given up waiting for the confirmation. The new name
    /// gets a new queue pair from it, and voids the old answers that are still to be polled.
    fn dial_afresh(&mut self, slot: usize, now: Instant) {
        if let State::Dialing(dial) = &mut self.links[slot].state {
            self.next_serial = self.next_serial.wrapping_add(1);
            dial.packet.link = link_name(slot, self.next_serial).into();
            dial.packet = dial.packet.signed(&dial.secret);
            (dial.next_try, dial.pause) = (now, FIRST_PAUSE);
            dial.deadline = now + self.plugin.settings.connect_timeout;
            self.redial(slot, now);
        }
    }

    fn take_answer(&mut self, answer: &Packet) {
        let slot = (answer.link.get() >> 32) as usize;
        let Some(Link {
            state: State::Dialing(dial),
            ..
        }) = self.links.get(slot)
        else {
            return;
        };
        if dial.packet.link != answer.link || !answer.is_signed_with(&dial.secret) {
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
        // Any message confirms the connection, so if there is no room, a later one does.
        if self.admits_notice(slot) {
            self.send_notice(Notice::default());
        }
    }
}
