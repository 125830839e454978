//! One unreliable queue pair, with its buffers and address handles. It repeats nothing.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memlane_plugin_api::{Error, Result};

use crate::buffers::Buffers;
use crate::nic::{AddressHandle, Completions, Device, QueuePair};
use crate::paths::{self, PathName, Paths};
use crate::sys::*;

/// The most bytes in a datagram, if the MTU allows. Larger buffers would mostly stay empty.
pub const LARGEST: usize = 2048;
/// The buffers of each kind that it starts with.
pub const FIRST_BUFFERS: usize = 32;
const SENDS: usize = 128;
const AT_ONCE: usize = 32;
/// Every received datagram starts with room for a global route header.
const ROUTE_HEADER: usize = 40;
const QUEUE_KEY: u32 = 0x4d65_6d6c;
/// How long a send waits for the NIC to free a buffer, which takes no peer.
const BUFFER_WAIT: Duration = Duration::from_micros(200);
/// Resolving an address can block for seconds, so its failure stands for this long.
const UNRESOLVED: Duration = Duration::from_secs(10);

/// The way to one port, which all the workers behind it share.
pub struct Route {
    pub path: ibv_ah_attr,
    handle: AddressHandle,
}

#[derive(Clone)]
pub struct Target {
    pub route: Arc<Route>,
    pub queue_pair: u32,
}

/// The queue pair comes first, so that it is destroyed before the memory that it uses.
pub struct Datagrams {
    pair: QueuePair,
    received: Arc<Completions>,
    sent: Arc<Completions>,
    receive_buffers: Buffers,
    send_buffers: Buffers,
    free: Vec<u32>,
    /// The sends that have not completed, oldest first.
    sending: VecDeque<(u32, Arc<Route>)>,
    routes: HashMap<PathName, std::result::Result<Arc<Route>, (Instant, Error)>>,
    /// The size at which unused routes are dropped.
    most_routes: usize,
    /// Completions of receives, and those of them that are still to be read.
    entries: Box<[ibv_wc; AT_ONCE]>,
    polled: Range<usize>,
    most_receives: usize,
    size: usize,
    device: Arc<Device>,
    attributes: ibv_qp_attr,
    /// Counts restarts, to tell older completions apart.
    epoch: u32,
    pub broken: bool,
}

impl Datagrams {
    /// Each datagram has at most `size` bytes, and it can grow to `receives` buffers for them.
    pub fn new(device: &Arc<Device>, paths: &Paths, size: usize, receives: usize) -> Result<Self> {
        let most_receives = (receives.min(device.limits.max_qp_wr as usize)).max(FIRST_BUFFERS);
        let cap = ibv_qp_cap {
            max_send_wr: SENDS as u32,
            max_recv_wr: most_receives as u32,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        // Some drivers leave the entries of a queue pair that is reset.
        let received = Completions::new(device, 2 * most_receives)?;
        let sent = Completions::unwatched(device, 2 * SENDS)?;
        let mut datagrams = Self {
            pair: QueuePair::new(&sent, &received, None, cap)?,
            received,
            sent,
            receive_buffers: Buffers::new(device, ROUTE_HEADER + size, FIRST_BUFFERS)?,
            send_buffers: Buffers::new(device, size, FIRST_BUFFERS)?,
            free: Vec::from_iter(0..FIRST_BUFFERS as u32),
            sending: VecDeque::new(),
            routes: HashMap::new(),
            most_routes: 1024,
            entries: Box::new([ibv_wc::ZERO; AT_ONCE]),
            polled: 0..0,
            most_receives,
            size,
            device: device.clone(),
            attributes: ibv_qp_attr {
                port_num: paths.port,
                pkey_index: paths.partition_index,
                qkey: QUEUE_KEY,
                ..ibv_qp_attr::ZERO
            },
            epoch: 0,
            broken: false,
        };
        datagrams.restart()?;
        Ok(datagrams)
    }

    pub fn number(&self) -> u32 {
        self.pair.number
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// How many datagrams can wait for this side.
    pub fn receives(&self) -> usize {
        self.receive_buffers.count()
    }

    /// Adds the buffers that it should have in use, within `bytes` and as far as they can be locked.
    pub fn grow(&mut self, bytes: usize) {
        let allowed = bytes / (ROUTE_HEADER + self.size);
        let added = (self.send_buffers).grow_towards(&self.device, SENDS.min(allowed / 4));
        self.free.extend(added);
        let receives = self.most_receives.min(allowed / 4 * 3);
        for index in self.receive_buffers.grow_towards(&self.device, receives) {
            self.broken |= self.post_receive(index).is_err();
        }
    }

    /// A send that fails stops the queue pair. This revives it under the same number.
    pub fn restart(&mut self) -> Result<()> {
        self.epoch = self.epoch.wrapping_add(1);
        self.pair.modify(IBV_QPS_RESET, 0, &self.attributes)?;
        self.free.extend(self.sending.drain(..).map(|send| send.0));
        for queue in [&self.sent, &self.received] {
            while queue.poll(&mut [ibv_wc::ZERO; AT_ONCE])? > 0 {}
        }
        let place = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
        self.pair.modify(IBV_QPS_INIT, place, &self.attributes)?;
        (0..self.receive_buffers.count() as u32).try_for_each(|index| self.post_receive(index))?;
        self.pair.modify(IBV_QPS_RTR, 0, &self.attributes)?;
        (self.pair).modify(IBV_QPS_RTS, IBV_QP_SQ_PSN, &self.attributes)?;
        self.broken = false;
        Ok(())
    }

    fn identifier(&self, index: u32) -> u64 {
        u64::from(self.epoch) << 32 | u64::from(index)
    }

    fn post_receive(&mut self, index: u32) -> Result<()> {
        let mut entry = self.receive_buffers.entry(index, usize::MAX);
        // SAFETY: the buffer is free, and outlives the queue pair.
        unsafe {
            self.pair.receive(&mut ibv_recv_wr {
                wr_id: self.identifier(index),
                sg_list: &mut entry,
                num_sge: 1,
                ..ibv_recv_wr::ZERO
            })
        }
    }

    pub fn route(&mut self, path: ibv_ah_attr) -> Result<Arc<Route>> {
        let name = paths::name_of(&path);
        match self.routes.get(&name) {
            Some(Ok(route)) => return Ok(route.clone()),
            Some(Err((when, error))) if when.elapsed() < UNRESOLVED => return Err(error.clone()),
            _ => {}
        }
        if self.routes.len() >= self.most_routes {
            let is_used = |route: &Arc<Route>| Arc::strong_count(route) > 1;
            (self.routes).retain(|_, route| route.as_ref().is_ok_and(is_used));
            self.most_routes = self.most_routes.max(2 * self.routes.len());
        }
        let start = Instant::now();
        let made =
            (self.device.address_handle(path)).map(|handle| Arc::new(Route { path, handle }));
        if made.is_ok() || start.elapsed() > UNRESOLVED / 100 {
            let kept = made.clone().map_err(|error| (Instant::now(), error));
            self.routes.insert(name, kept);
        }
        made
    }

    /// The next contact resolves the address again: the port may have been replaced.
    pub fn forget(&mut self, route: &Route) {
        self.routes.remove(&paths::name_of(&route.path));
    }

    /// Frees the buffers of the sends that have completed. Returns whether any are left.
    pub fn reap(&mut self) -> bool {
        let mut entries = [ibv_wc::ZERO; AT_ONCE];
        while !self.sending.is_empty() && !self.broken {
            let polled = self.sent.poll(&mut entries);
            self.broken = polled.is_err();
            let Ok(count @ 1..) = polled else { break };
            for entry in &entries[..count] {
                if entry.wr_id >> 32 == u64::from(self.epoch) {
                    self.broken |= entry.status != IBV_WC_SUCCESS;
                    self.free.extend(self.sending.pop_front().map(|one| one.0));
                }
            }
        }
        !self.sending.is_empty() && !self.broken
    }

    /// False if there is no room just now.
    pub fn send(&mut self, target: &Target, header: &[u8], body: &[u8]) -> bool {
        if self.free.is_empty() && self.reap() {
            let start = Instant::now();
            while self.free.is_empty() && self.reap() && start.elapsed() < BUFFER_WAIT {}
        }
        let Some(index) = self.free.pop_if(|_| !self.broken) else {
            return false;
        };
        let mut entry = self.send_buffers.entry(index, header.len() + body.len());
        let mut request = ibv_send_wr {
            wr_id: self.identifier(index),
            sg_list: &mut entry,
            num_sge: 1,
            opcode: IBV_WR_SEND,
            send_flags: IBV_SEND_SIGNALED,
            wr: crate::sys::Target {
                ud: Datagram {
                    ah: target.route.handle.raw(),
                    remote_qpn: target.queue_pair & 0xff_ffff,
                    remote_qkey: QUEUE_KEY,
                },
            },
            ..ibv_send_wr::ZERO
        };
        // SAFETY: the buffer is free. It and the handle are kept until this send completes.
        unsafe {
            let (start, rest) = self.send_buffers.bytes(index).split_at_mut(header.len());
            start.copy_from_slice(header);
            rest[..body.len()].copy_from_slice(body);
            self.broken = self.pair.send(&mut request).is_err();
        }
        self.sending.push_back((index, target.route.clone()));
        true
    }

    /// Fetches a helping of arrivals for `next`, unless it has some left. Returns how many.
    #[inline]
    pub fn poll(&mut self) -> Result<usize> {
        if self.polled.is_empty() {
            self.polled = 0..self.received.poll(&mut self.entries[..])?;
        }
        Ok(self.polled.len())
    }

    /// Copies the next datagram that was polled to `room`, and gives its buffer back. False if there
    /// is none.
    pub fn next(&mut self, room: &mut Vec<u8>) -> bool {
        let Some(entry) = self.polled.next().map(|at| self.entries[at]) else {
            return false;
        };
        room.clear();
        if entry.wr_id >> 32 == u64::from(self.epoch) && entry.status == IBV_WC_SUCCESS {
            let (index, length) = (entry.wr_id as u32, entry.byte_len as usize);
            // SAFETY: the completion has returned the buffer, which is posted again only after this.
            let bytes = unsafe { &*self.receive_buffers.start(index, length) };
            room.extend_from_slice(bytes.get(ROUTE_HEADER..).unwrap_or_default());
            self.broken |= self.post_receive(index).is_err();
        } else {
            self.broken |= entry.wr_id >> 32 == u64::from(self.epoch);
        }
        true
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.received.fd()
    }

    /// Makes the next arrival wake the descriptor. False if there is one already.
    pub fn arm(&mut self) -> Result<bool> {
        self.received.arm()?;
        Ok(self.poll()? == 0)
    }

    pub fn acknowledge(&self) {
        self.received.acknowledge();
    }
}
