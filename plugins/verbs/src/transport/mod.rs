//! One port of one worker, and what it holds.

mod calls;
mod connecting;
mod direct;
mod ending;
mod housekeeping;
mod initiators;
mod one_sided;
mod polling;
mod posting;
mod resources;
mod selftest;
mod tag_calls;
mod tag_events;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use memlane_plugin_api::{Error, Result, Status, Token};
use rustix::rand::{GetRandomFlags, getrandom};
use slab::Slab;

use crate::address::{Address, Mailbox, Process};
use crate::atomics::Update;
use crate::batch::{Batch, MAX_INLINE};
use crate::buffers::Buffers;
use crate::counters::Counters;
use crate::credits::Pool;
use crate::datagrams::{self, Datagrams};
use crate::link::Link;
use crate::memory::Registrations;
use crate::mlx5::{Features, Mlx5};
use crate::nic::{Completions, Device, SharedQueue};
use crate::poller::{self, Poller};
use crate::ports::{Gid, Port};
use crate::presence::Presence;
use crate::report::Report;
use crate::sys::*;
use crate::{Verbs, gids};
pub use selftest::Verdict;

const MAX_MESSAGE: usize = 8192;
/// A buffer also has room for a label or a tag header.
const BUFFER: usize = MAX_MESSAGE + 64;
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
    /// With it, `completions` has only those of datagrams.
    mlx5: Option<Box<Mlx5>>,
    datagrams: Datagrams,
    receive_queue: Arc<SharedQueue>,
    completions: Arc<Completions>,
    receive_buffers: Buffers,
    send_buffers: Buffers,
    /// The status word of every link that has a queue pair of its own. Its value means nothing.
    status_word: Buffers,
    registrations: Registrations,
    device: Arc<Device>,

    plugin: Arc<Verbs>,
    port: Port,
    port_attributes: ibv_port_attr,
    gids: Vec<Gid>,
    partition_index: u16,
    address: Address,
    presence: Option<Presence>,
    max_inline: usize,
    features: Features,
    refusals: Vec<(Features, Error)>,
    /// The most entries that links can have in a completion queue.
    most_completions: usize,
    /// How many receive buffers there should be, until the first connection has added them.
    wanted_buffers: Option<usize>,

    /// The slot of each queue pair's link.
    by_number: BTreeMap<u32, usize>,
    /// The links that have not failed.
    live: usize,
    /// The slot that answered each request, by the dialer's tag and its name for the link.
    answered: BTreeMap<(u64, u64), usize>,
    next_serial: u32,
    pool: Pool,
    free_buffers: Vec<u32>,
    /// The sum of the links' unfinished work.
    outstanding: usize,
    updates: Slab<Update>,
    batch: Box<Batch>,
    /// The completions of cancelled rendezvous.
    owed: Vec<(Token, Error)>,
    /// The links that owe their peer a notice.
    listed: Vec<usize>,
    /// Completions that are polled and not yet handled.
    polled: Box<[ibv_wc; polling::AT_ONCE]>,
    polled_count: usize,
    datagrams_due: bool,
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
    fn new(plugin: &Arc<Verbs>, port: &Port, verdict: Verdict, receives: usize) -> Result<Self> {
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
        let receives = receives.min(device.limits.max_srq_wr as usize);
        let (direct, matches) = (
            verdict.features.contains(Features::DIRECT),
            verdict.features.contains(Features::TAGS),
        );
        let most_completions = if direct {
            0
        } else {
            receives + WORK_BUDGET + NOTICE_BUDGET
        };
        let completions = Completions::new(&device, most_completions + 2 * datagrams::ENTRIES)?;
        let datagrams = Datagrams::new(&device, &completions, port.number, partition_index)?;
        let poller = Poller::new()?;
        poller.add(completions.fd(), poller::COMPLETIONS)?;
        poller.add(device.incident_fd(), poller::INCIDENTS)?;
        let tag = u64::from_ne_bytes(random()?);
        let presence = Presence::announce(tag);
        let mut transport = Self {
            address: Address {
                secret: random()?,
                mailbox: Mailbox {
                    tag: tag.into(),
                    queue_pair: datagrams.pair.number.into(),
                    lid: port_attributes.lid.into(),
                    partition: partition.into(),
                    global: port_attributes.flags & IBV_QPF_GRH_REQUIRED,
                    features: verdict.features.bits(),
                    mtu: port_attributes.active_mtu as u8,
                    process: Process::own(presence.as_ref().map_or(0, |own| own.namespace)),
                },
                gids: gids.iter().map(|gid| (gid.value, gid.kind)).collect(),
            },
            presence,
            links: Slab::new(),
            mlx5: None,
            datagrams,
            receive_queue: SharedQueue::new(&device, receives)?,
            completions,
            receive_buffers: Buffers::new(&device, BUFFER, FIRST_BUFFERS)?,
            send_buffers: Buffers::new(&device, BUFFER, FIRST_BUFFERS)?,
            status_word: Buffers::readable(&device, 8, 1)?,
            registrations: Registrations::new(device.clone(), settings.paging, tag),
            device,
            plugin: plugin.clone(),
            port: port.clone(),
            port_attributes,
            gids,
            partition_index,
            max_inline: MAX_INLINE,
            features: verdict.features,
            refusals: verdict.refusals,
            most_completions,
            // A tag-matching queue has buffers of its own.
            wanted_buffers: Some(if matches { 0 } else { receives }),
            by_number: BTreeMap::new(),
            live: 0,
            answered: BTreeMap::new(),
            next_serial: 0,
            pool: Pool::default(),
            free_buffers: (SINK + 1..FIRST_BUFFERS as u32).collect(),
            outstanding: 0,
            updates: Slab::new(),
            batch: Batch::new(),
            owed: Vec::new(),
            listed: Vec::with_capacity(polling::AT_ONCE),
            polled: Box::new([ibv_wc::ZERO; polling::AT_ONCE]),
            polled_count: 0,
            datagrams_due: false,
            round: 1,
            poller,
            next_check: None,
            next_keepalive: Instant::now(),
            outage: None,
            counters: Counters::new(&plugin.host, &name),
        };
        if direct {
            transport.take_over(receives)?;
        }
        transport.post_receives(&Vec::from_iter(0..FIRST_BUFFERS as u32))?;
        transport.look_at_port();
        Ok(transport)
    }

    fn max_transfer(&self) -> usize {
        self.port_attributes.max_msg_sz.min(1 << 30) as usize
    }

    /// Why a feature is off.
    fn why_not(&self, feature: Features) -> Error {
        let refusal = self.refusals.iter().find(|refusal| refusal.0 == feature);
        refusal.map(|refusal| refusal.1.clone()).unwrap_or_else(|| {
            Error::new(
                Status::UNSUPPORTED,
                format!("MEMLANE_VERBS_MLX5 does not ask for `{feature}`"),
            )
        })
    }

    #[inline]
    fn advance(&mut self, housekeeping: bool, events: &mut impl Report) -> Result<u32> {
        self.round += 1;
        self.flush();
        let mut count = self.report_owed(events) + self.poll(events)?;
        if housekeeping {
            count += self.keep_house(events)?;
        }
        Ok(count)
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
