//! What a new link gets: its queue pairs, its credits, and for a port's first, the buffers.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::time::Instant;

use memlane_plugin_api::{Error, LogLevel, Result, Status};
use rustix::io::Errno;
use rustix::process::{Resource, geteuid, getrlimit};
use zerocopy::FromZeros;

use super::connecting::{FIRST_PAUSE, link_name};
use super::initiators::dynamic;
use super::tag_calls::tags;
use super::{BUFFER, FIRST_BUFFERS, SEND_BUFFERS, VerbsTransport, random};
use crate::address::Mailbox;
use crate::buffers::Buffers;
use crate::counters::Count;
use crate::credits::Credits;
use crate::handshake::Terms;
use crate::link::{DEPTH, Link, State};
use crate::mlx5::Features;
use crate::mlx5::dynamic::Route;
use crate::mlx5::send_ring::{LINK_BLOCKS, SendRing};
use crate::nic::QueuePair;
use crate::sys::*;
use crate::wire::Wire;

impl VerbsTransport {
    /// Adds the buffers that a port in use should have, or as many as can be locked. Under a limit
    /// they take a quarter of it at most, and leave the rest to the application's own.
    fn add_buffers(&mut self) -> Result<()> {
        let Some(wanted) = self.wanted_buffers.take() else {
            return Ok(());
        };
        let limit = getrlimit(Resource::Memlock)
            .current
            .filter(|_| !geteuid().is_root());
        let allowed = limit.map_or(usize::MAX, |bytes| bytes as usize / 4 / BUFFER);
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
            let completions = self
                .mlx5
                .as_ref()
                .map_or(&self.completions, |mlx5| &mlx5.completions);
            match QueuePair::new(completions, Some(&self.receive_queue), cap) {
                // No query tells how much a NIC can inline.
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

    fn new_wire(&mut self, path: ibv_ah_attr, peer: &Mailbox, dynamic: bool) -> Result<Wire> {
        if dynamic {
            return Route::new(&self.device, path).map(Wire::Dynamic);
        }
        if let Some(wire) = self.matched_wire(Features::from_bits_truncate(peer.features))? {
            return Ok(wire);
        }
        let pair = self.new_pair()?;
        let Some(mlx5) = &mut self.mlx5 else {
            return Ok(Wire::Library(pair));
        };
        // SAFETY: the pair is new, and is kept beside its ring.
        let ring = unsafe {
            SendRing::new(
                pair.expose()?,
                pair.number,
                LINK_BLOCKS,
                &mut mlx5.registers,
            )
        }?;
        Ok(Wire::Direct(pair, ring))
    }

    /// Shares the receive queue out among the links.
    pub(super) fn share_credits(&mut self) {
        let capacity =
            tags(&mut self.mlx5).map_or(self.receive_buffers.count(), |tags| tags.capacity(BUFFER));
        self.pool.resize(capacity, self.live);
    }

    /// With `by_initiators`, it has no queue pair of its own.
    pub(super) fn new_link(
        &mut self,
        path: ibv_ah_attr,
        peer: &Mailbox,
        state: State,
        by_initiators: bool,
    ) -> Result<usize> {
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
        let wire = self.new_wire(path, peer, by_initiators)?;
        self.add_buffers()?;
        let initial = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        wire.modify(IBV_QPS_INIT, initial, &self.attributes())?;
        let (slot, numbers) = (self.links.vacant_key(), wire.numbers());
        self.next_serial = self.next_serial.wrapping_add(1).max(1);
        let mut terms = Terms {
            queue_pair: numbers[0].unwrap_or(0).into(),
            receiver: numbers[1].unwrap_or(0).into(),
            first_packet: (u32::from_ne_bytes(random()?) >> 8).into(),
            mtu: self.port_attributes.active_mtu as u8,
            reads: self.device.limits.max_qp_rd_atom.min(16) as u8,
            // To a tag-matching queue, a label of zeroes says that a message has no tag.
            labelled: matches!(wire, Wire::Dynamic(_) | Wire::Matched(_)).into(),
            status_word: self.status_word.entry(0, 8).addr.into(),
            status_key: self.status_word.remote_key(0).into(),
            ..Terms::new_zeroed()
        };
        if let Some(dynamic) = dynamic(&mut self.mlx5).filter(|_| by_initiators) {
            (terms.dynamic, terms.label) = (1, link_name(slot, self.next_serial).into());
            dynamic.admit(&self.device, slot, &mut terms)?;
        }
        if let Some(process) = &process {
            self.poller.add(process.as_fd(), slot as u64)?;
        }
        self.by_number
            .extend(numbers.into_iter().flatten().map(|number| (number, slot)));
        self.live += 1;
        self.share_credits();
        let mut credits = Credits::default();
        terms.credits = (credits.grant(&mut self.pool) as u16).into();
        self.links.insert(Link {
            terms,
            wire,
            label: None,
            state,
            cookie: None,
            unconfirmed: false,
            serial: self.next_serial,
            path,
            peer_tag: peer.tag.get(),
            peer_mailbox: peer.queue_pair.get(),
            peer_status: Rdma {
                remote_addr: 0,
                rkey: 0,
            },
            name: link_name(slot, self.next_serial),
            secret: self.address.secret,
            is_answered: false,
            process,
            credits,
            // Most of thousands of peers never have much outstanding.
            work: VecDeque::with_capacity(if by_initiators { 0 } else { DEPTH }),
            retired: 0,
            acknowledged: Vec::new(),
            long_gets: 0,
            packet_size: 0,
            unsignalled: 0,
            culprit: None,
            burst: (0, 0),
            busy: false,
            listed: false,
            owes_greeting: false,
            owes_keepalive: false,
        });
        self.counters.add(Count::Connections, 1);
        self.check_by(Instant::now() + FIRST_PAUSE);
        Ok(slot)
    }
}
