//! One port of one worker: what it holds, and the Transport table's calls.

mod connecting;
mod housekeeping;
mod polling;
mod posting;

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use memlane_plugin_api::abi::{
    TRANSPORT_DEVICE_MEMORY, TRANSPORT_ONE_SIDED, TRANSPORT_REGISTER_LOCAL,
};
use memlane_plugin_api::{
    Atomic, Connection, Cookie, Error, Events, Name, Outcome, Region, Registration, Result, Status,
    Token, Transfer, Transport, TransportInfo, TransportOffers,
};
use rustix::rand::{GetRandomFlags, getrandom};
use slab::Slab;

use crate::address::{Address, Mailbox, Process};
use crate::atomics::{self, Update};
use crate::batch::{Batch, MAX_INLINE};
use crate::buffers::Buffers;
use crate::counters::{Count, Counters};
use crate::credits::Pool;
use crate::datagrams::{self, Datagrams};
use crate::link::Link;
use crate::memory::Registrations;
use crate::nic::{Completions, Device, SharedQueue};
use crate::poller::{self, Poller};
use crate::ports::{Gid, Port};
use crate::sys::*;
use crate::{Verbs, gids};

const MAX_MESSAGE: usize = 8192;
/// The buffers of each kind that a port starts with. The rest come with its first connection.
const FIRST_BUFFERS: usize = 16;
const SEND_BUFFERS: usize = 256;
/// The send buffer that takes the bytes that nobody wants. It is never free.
const SINK: u32 = 0;
/// The work requests that all links together may have outstanding. When links fail, each one
/// becomes a completion, so this bounds the completion queue.
const WORK_BUDGET: usize = 2048;
/// What notices and keepalives may add to that.
const NOTICE_BUDGET: usize = 512;

/// Queue pairs come first, so that they are destroyed before the memory that they use.
pub struct VerbsTransport {
    links: Slab<Link>,
    datagrams: Datagrams,
    receive_queue: Arc<SharedQueue>,
    completions: Arc<Completions>,
    receive_buffers: Buffers,
    send_buffers: Buffers,
    registrations: Registrations,
    device: Arc<Device>,

    plugin: Arc<Verbs>,
    port: Port,
    port_attributes: ibv_port_attr,
    gids: Vec<Gid>,
    partition_index: u16,
    address: Address,
    max_inline: usize,
    /// How many receive buffers there should be, until the first connection has added them.
    wanted_buffers: Option<usize>,

    /// The slot of each queue pair's link.
    by_number: BTreeMap<u32, usize>,
    /// The slot that answered each request, by the dialer's tag and its name for the link.
    answered: BTreeMap<(u64, u64), usize>,
    next_serial: u32,
    pool: Pool,
    free_buffers: Vec<u32>,
    /// The sum of the links' unfinished work.
    outstanding: usize,
    updates: Slab<Update>,
    batch: Box<Batch>,
    /// The tokens of the sends in the batch.
    deferred: Vec<Token>,
    /// Deferred sends that have been posted since, or could not be.
    owed: Vec<(Token, Option<Error>)>,
    /// The links that owe their peer a notice.
    listed: Vec<usize>,
    /// Completions that are polled and not yet handled.
    polled: Box<[ibv_wc; polling::AT_ONCE]>,
    polled_count: usize,
    /// Counts calls of `progress`.
    round: u64,

    poller: Poller,
    next_check: Option<Instant>,
    next_keepalive: Instant,
    /// Why no connection can be made now.
    outage: Option<Error>,
    counters: Counters,
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty()))
        .map_err(|error| Error::system("get random bytes", error))?;
    Ok(bytes)
}

impl VerbsTransport {
    fn new(plugin: &Arc<Verbs>, port: &Port) -> Result<Self> {
        let (settings, name) = (&plugin.settings, port.name());
        let lacks = |what: &str| {
            Error::new(
                Status::BAD_SETTING,
                format!("{name} has no {what}; see `memlane info`"),
            )
        };
        let gids = gids::offered(port, settings);
        if gids.is_empty() {
            return Err(match settings.gid_index {
                Some(_) => lacks("GID at MEMLANE_VERBS_GID_INDEX"),
                None => Error::new(
                    Status::UNREACHABLE,
                    format!("{name} has no GID in this network namespace"),
                ),
            });
        }
        // The top bit only says whether the membership is full.
        let wanted = |&&(key, _): &&(u16, u16)| {
            settings
                .partition_key
                .is_none_or(|wanted| (wanted ^ key) & 0x7fff == 0)
        };
        let &(partition, partition_index) = (port.partitions.iter().find(wanted))
            .ok_or_else(|| lacks("partition key that matches MEMLANE_VERBS_PARTITION_KEY"))?;

        let device = Device::open(&port.device)?;
        if device.limits.max_srq == 0 {
            return Err(Error::unsupported(&format!(
                "{name}, which has no shared receive queue,"
            )));
        }
        let port_attributes = device.port(port.number)?;
        let receives = settings
            .receive_buffers
            .min(device.limits.max_srq_wr as usize);
        let completions = Completions::new(
            &device,
            receives + WORK_BUDGET + NOTICE_BUDGET + 2 * datagrams::ENTRIES,
        )?;
        let datagrams = Datagrams::new(&device, &completions, port.number, partition_index)?;
        let poller = Poller::new()?;
        poller.add(completions.fd(), poller::COMPLETIONS)?;
        poller.add(device.incident_fd(), poller::INCIDENTS)?;
        let tag = u64::from_ne_bytes(random()?);
        let mut transport = Self {
            address: Address {
                secret: random()?,
                mailbox: Mailbox {
                    tag: tag.into(),
                    queue_pair: datagrams.pair.number.into(),
                    lid: port_attributes.lid.into(),
                    partition: partition.into(),
                    global: port_attributes.flags & IBV_QPF_GRH_REQUIRED,
                    process: Process::own(),
                },
                gids: gids.iter().map(|gid| (gid.value, gid.kind)).collect(),
            },
            links: Slab::new(),
            datagrams,
            receive_queue: SharedQueue::new(&device, receives)?,
            completions,
            receive_buffers: Buffers::new(&device, MAX_MESSAGE, FIRST_BUFFERS)?,
            send_buffers: Buffers::new(&device, MAX_MESSAGE, FIRST_BUFFERS)?,
            registrations: Registrations::new(device.clone(), settings.paging, tag),
            device,
            plugin: plugin.clone(),
            port: port.clone(),
            port_attributes,
            gids,
            partition_index,
            max_inline: MAX_INLINE,
            wanted_buffers: Some(receives),
            by_number: BTreeMap::new(),
            answered: BTreeMap::new(),
            next_serial: 0,
            pool: Pool::default(),
            free_buffers: (SINK + 1..FIRST_BUFFERS as u32).collect(),
            outstanding: 0,
            updates: Slab::new(),
            batch: Batch::new(),
            deferred: Vec::with_capacity(crate::batch::BATCH),
            owed: Vec::with_capacity(crate::link::DEPTH),
            listed: Vec::with_capacity(polling::AT_ONCE),
            polled: Box::new([ibv_wc::ZERO; polling::AT_ONCE]),
            polled_count: 0,
            round: 1,
            poller,
            next_check: None,
            next_keepalive: Instant::now(),
            outage: None,
            counters: Counters::new(&plugin.host, &name),
        };
        transport.post_receives(&Vec::from_iter(0..FIRST_BUFFERS as u32))?;
        transport.look_at_port();
        Ok(transport)
    }
}

impl Transport for VerbsTransport {
    type Plugin = Verbs;

    const OFFERS: TransportOffers = TransportOffers::WAKEUP
        .union(TransportOffers::GET)
        .union(TransportOffers::PUT)
        .union(TransportOffers::ATOMIC);

    fn open(plugin: &Arc<Verbs>, index: u32) -> Result<Option<Self>> {
        let mut ports =
            (plugin.ports.iter()).filter(|port| port.active && plugin.settings.allows(port));
        ports
            .nth(index as usize)
            .map(|port| Self::new(plugin, port))
            .transpose()
    }

    fn info(&self) -> TransportInfo {
        // Headers take about a twentieth of the line rate.
        let wire = (self.port.gigabits * 1e9 / 8.0 * 0.95) as u64;
        let atomics = if self.device.limits.atomic_cap == IBV_ATOMIC_NONE {
            0
        } else {
            atomics::ALL
        };
        let gid = &self.gids[0];
        TransportInfo {
            flags: TRANSPORT_ONE_SIDED | TRANSPORT_REGISTER_LOCAL | TRANSPORT_DEVICE_MEMORY,
            lane: Name::new("verbs"),
            device: Name::new(&self.port.name()),
            pci_address: Name::new(&self.port.pci_address),
            latency_ns: if self.port.ethernet { 1600 } else { 1000 },
            overhead_ns: 100,
            // Messages are copied on both sides.
            bandwidth: wire.min(6_000_000_000),
            transfer_bandwidth: wire,
            register_ns: 20_000,
            max_message: MAX_MESSAGE as u64,
            max_transfer: self.port_attributes.max_msg_sz.min(1 << 30).into(),
            atomics32: atomics,
            atomics64: atomics,
            note: Name::new(&format!("GID {gid}")),
            ..TransportInfo::default()
        }
    }

    fn address(&self) -> Vec<u8> {
        self.address.encode()
    }

    fn reach(&mut self, address: &[u8]) -> Result<()> {
        self.choose_gids(&Address::decode(address)?).map(drop)
    }

    fn connect(&mut self, address: &[u8], cookie: Cookie) -> Result<Connection> {
        self.dial(&Address::decode(address)?, cookie)
            .map(|slot| Connection(slot as u64))
    }

    fn disconnect(&mut self, connection: Connection) {
        self.hang_up(connection.0 as usize);
    }

    #[inline]
    fn send(
        &mut self,
        connection: Connection,
        pieces: &[IoSlice<'_>],
        deferrable: bool,
        token: Token,
    ) -> Result<Outcome> {
        self.send_message(connection.0 as usize, pieces, deferrable, token)
    }

    #[inline]
    fn progress(&mut self, housekeeping: bool, events: &mut Events<'_>) -> Result<u32> {
        self.round += 1;
        self.flush();
        let mut count = self.report_owed(events) + self.poll(events)?;
        if housekeeping {
            count += self.keep_house(events)?;
        }
        Ok(count)
    }

    fn wakeup_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.fd())
    }

    fn arm(&mut self) -> Result<bool> {
        if self.batch.count > 0 || !self.owed.is_empty() || self.polled_count > 0 {
            return Ok(false);
        }
        self.completions.arm()?;
        // What completed before the queue was armed wakes nobody.
        self.polled_count = self.completions.poll(&mut self.polled[..])?;
        if let Some(when) = self.next_check {
            self.poller.set_alarm(when)?;
        }
        Ok(self.polled_count == 0)
    }

    unsafe fn register(&mut self, region: &Region, access: u32) -> Result<Registration> {
        // SAFETY: the caller keeps the region valid until `deregister`, which removes it.
        let registration = unsafe { self.registrations.insert(region, access) }?;
        self.counters.add(Count::Registrations, 1);
        Ok(registration)
    }

    fn deregister(&mut self, registration: u64) {
        self.registrations.remove(registration);
    }

    unsafe fn get(&mut self, connection: Connection, transfer: &Transfer<'_>) -> Result<Outcome> {
        // SAFETY: the caller keeps the buffer writable until the completion.
        unsafe { self.transfer(connection.0 as usize, IBV_WR_RDMA_READ, transfer) }
    }

    unsafe fn put(&mut self, connection: Connection, transfer: &Transfer<'_>) -> Result<Outcome> {
        // SAFETY: the caller keeps the buffer readable until the completion.
        unsafe { self.transfer(connection.0 as usize, IBV_WR_RDMA_WRITE, transfer) }
    }

    fn atomic(&mut self, connection: Connection, atomic: &Atomic<'_>) -> Result<Outcome> {
        self.start_atomic(connection.0 as usize, atomic)
    }
}

impl Drop for VerbsTransport {
    fn drop(&mut self) {
        if self.device.is_ours() {
            self.linger();
            self.counters.publish();
        }
    }
}
