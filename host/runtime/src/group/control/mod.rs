//! A group's control plane: its worker, its endpoints by rank, and the control messages by which
//! plans are set up and ended.
//!
//! Every control message is received at once, so none stays in the worker. One for a plan that does
//! not expect its sender is answered with a leave message, so that nobody waits for ever.

mod ending;

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;
use slab::Slab;

use self::ending::{Endings, Kept};
use crate::{
    Address, Allocation, Buffer, Endpoint, EndpointEvent, Error, ErrorKind, Filter, MemoryHandle,
    Request, Result, SendOptions, Worker,
};

const CONTROL: u16 = 0xff00;
/// The channel of allreduce's operands.
pub const OPERANDS: u16 = 0xff01;

/// Far more than the longest pattern needs.
const LONGEST_MESSAGE: usize = 1 << 30;

/// What a message is about. Plans have the same number on every rank.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Topic {
    pub plan: u32,
    pub step: u32,
}

impl Topic {
    /// Wakes a rank that sleeps while it waits for a flag.
    const WAKEUP: Self = Self::leave(u32::MAX);

    /// The sender will not touch the receiver's memory of the plan again. The message is empty,
    /// unless it answers an acknowledgement that was not expected.
    pub const fn acknowledgement(plan: u32) -> Self {
        Self {
            plan,
            step: u32::MAX - 1,
        }
    }

    /// The sender has left the plan. The message is the cause, or empty if it left in good order.
    pub const fn leave(plan: u32) -> Self {
        Self {
            plan,
            step: u32::MAX,
        }
    }
}

/// Every rank's address, each padded to `stride`.
pub struct Directory {
    pub addresses: Vec<u8>,
    pub stride: usize,
}

/// What a request in the worker's completion queue stands for.
enum Pending {
    Arriving(Topic, usize, Vec<u8>),
    Leaving {
        topic: Topic,
        rank: usize,
        _message: Vec<u8>,
    },
    Orphan,
}

/// Fields drop in order: the worker stops before the messages that it may use are freed.
pub struct ControlPlane {
    pub worker: Worker,
    pub rank: usize,
    directory: Directory,
    endpoints: HashMap<usize, Endpoint>,
    /// An endpoint is added only after all that its peer had sent was received.
    failures: Arc<Mutex<HashMap<Endpoint, Error>>>,
    /// One was added since the endings last looked. The communicator's lock orders it.
    has_new_failure: Arc<AtomicBool>,
    received: BTreeMap<(Topic, usize), Vec<u8>>,
    pending: Slab<Pending>,
    /// How many of those are messages of each topic to each rank.
    leaving: HashMap<(Topic, usize), usize>,
    /// The other ranks of each open plan, in ascending order.
    plans: HashMap<u32, Vec<usize>>,
    next_plan: u32,
    /// Counts the requests of plans that have ended. Memory in `retired` is freed once there are
    /// none.
    orphans: usize,
    retired: Vec<MemoryHandle>,
    endings: Endings,
    kept: HashMap<u32, Kept>,
    /// Device memory that an application's thread is to free, outside the communicator's lock.
    pub released: Vec<Allocation>,
}

impl ControlPlane {
    pub fn new(mut worker: Worker, rank: usize, directory: Directory) -> Self {
        let failures = Arc::<Mutex<HashMap<_, _>>>::default();
        let has_new_failure = Arc::<AtomicBool>::default();
        let (record, is_new) = (failures.clone(), has_new_failure.clone());
        worker.on_endpoint_event(move |_, event| {
            if let EndpointEvent::Failed(endpoint, error) = event {
                let mut failures = record.lock().unwrap_or_else(PoisonError::into_inner);
                failures.insert(endpoint, error);
                is_new.store(true, Ordering::Relaxed);
            }
        });
        Self {
            worker,
            rank,
            directory,
            endpoints: HashMap::default(),
            failures,
            has_new_failure,
            received: BTreeMap::new(),
            pending: Slab::new(),
            leaving: HashMap::default(),
            plans: HashMap::default(),
            next_plan: 0,
            orphans: 0,
            retired: Vec::new(),
            endings: Endings::default(),
            kept: HashMap::default(),
            released: Vec::new(),
        }
    }

    pub fn size(&self) -> usize {
        self.directory.addresses.len() / self.directory.stride
    }

    pub fn endpoint(&mut self, rank: usize) -> Result<Endpoint> {
        if let Some(&known) = self.endpoints.get(&rank) {
            return Ok(known);
        }
        let Directory { addresses, stride } = &self.directory;
        let endpoint = Address::from_bytes(&addresses[rank * stride..][..*stride])
            .and_then(|address| self.worker.connect(&address))
            .map_err(|error| Error::new(error.kind(), format!("rank {rank}: {error}")))?;
        self.endpoints.insert(rank, endpoint);
        Ok(endpoint)
    }

    /// Why the rank's process or group has gone, if it has.
    pub fn death(&self, rank: usize) -> Option<Error> {
        let endpoint = self.endpoints.get(&rank)?;
        self.worker.endpoint_status(*endpoint).err()?;
        let failures = self.failures.lock().unwrap_or_else(PoisonError::into_inner);
        let message = format!("rank {rank} has gone: {}", failures.get(endpoint)?);
        Some(Error::new(ErrorKind::PeerFailed, message))
    }

    /// Numbers the next plan.
    pub fn open(&mut self, others: Vec<usize>) -> u32 {
        let plan = self.next_plan;
        self.next_plan += 1;
        self.plans.insert(plan, others);
        self.refile_messages(plan);
        plan
    }

    /// A message that cannot be delivered is dropped: its sender learns of that from `death`.
    pub fn send(&mut self, topic: Topic, rank: usize, message: Vec<u8>) -> Result<()> {
        let (to, tag) = (
            self.endpoint(rank)?,
            u64::from(topic.plan) << 32 | u64::from(topic.step),
        );
        let options = SendOptions::new()
            .channel(CONTROL)
            .immediate(self.rank as u64);
        let buffer = Buffer::new(message.as_ptr(), message.len()).in_host_memory();
        // SAFETY: the message is kept until the request has ended.
        if let Ok(request) = unsafe { self.worker.post_send(to, tag, buffer, options) }
            && self.worker.test(request).is_none()
            && self.follow(
                request,
                Pending::Leaving {
                    topic,
                    rank,
                    _message: message,
                },
            )
        {
            *self.leaving.entry((topic, rank)).or_default() += 1;
        }
        Ok(())
    }

    /// False if the worker does not know the request, which so has ended.
    fn follow(&mut self, request: Request, pending: Pending) -> bool {
        let entry = self.pending.vacant_entry();
        let is_known = self
            .worker
            .queue_completion(request, entry.key() as u64)
            .is_ok();
        if is_known {
            entry.insert(pending);
        }
        is_known
    }

    /// Takes over a request whose plan has ended.
    pub fn adopt(&mut self, request: Request) {
        if self.worker.test(request).is_none() && self.follow(request, Pending::Orphan) {
            self.orphans += 1;
        }
    }

    pub fn send_wakeup(&mut self, rank: usize) {
        let _ = self.send(Topic::WAKEUP, rank, Vec::new());
    }

    pub fn is_sending(&self, topic: Topic, rank: usize) -> bool {
        self.leaving.contains_key(&(topic, rank))
    }

    pub fn message(&self, topic: Topic, rank: usize) -> Option<&[u8]> {
        self.received.get(&(topic, rank)).map(Vec::as_slice)
    }

    pub fn take_message(&mut self, topic: Topic, rank: usize) -> Option<Vec<u8>> {
        self.received.remove(&(topic, rank))
    }

    /// Frees memory of the worker's as soon as no request can be using it.
    pub fn retire(&mut self, handle: MemoryHandle) {
        self.retired.push(handle);
        self.reap_retired();
    }

    /// Makes progress, and returns how many things happened.
    pub fn progress(&mut self) -> usize {
        let mut count = self.worker.progress();
        while let Ok(Some((probed, about))) = self.worker.claim(Filter::ANY.channel(CONTROL)) {
            count += 1;
            let topic = Topic {
                plan: (about.tag >> 32) as u32,
                step: about.tag as u32,
            };
            let sender = about.immediate.filter(|&rank| rank < self.size() as u64);
            match sender {
                Some(rank) if topic != Topic::WAKEUP && about.length <= LONGEST_MESSAGE => {
                    let mut room = vec![0; about.length];
                    let buffer = Buffer::new(room.as_mut_ptr(), room.len()).in_host_memory();
                    // SAFETY: the room is kept until the request has ended.
                    match unsafe { self.worker.post_receive_message(probed, buffer) } {
                        Ok(request) => {
                            _ = self.follow(request, Pending::Arriving(topic, rank as usize, room))
                        }
                        Err(_) => drop(self.worker.release_message(probed)),
                    }
                }
                _ => drop(self.worker.release_message(probed)),
            }
        }
        while let Some((key, result)) = self.worker.next_completion() {
            self.ended(key as usize, result.is_ok());
            count += 1;
        }
        self.reap_retired();
        self.advance_endings();
        count
    }

    fn ended(&mut self, key: usize, is_success: bool) {
        match self.pending.remove(key) {
            Pending::Arriving(topic, rank, message) if is_success => {
                // Of two leave messages, the first has the better cause.
                self.received.entry((topic, rank)).or_insert(message);
                self.file_message(topic, rank);
            }
            Pending::Arriving(..) => {}
            Pending::Leaving { topic, rank, .. } => {
                if let Entry::Occupied(mut count) = self.leaving.entry((topic, rank)) {
                    *count.get_mut() -= 1;
                    if *count.get() == 0 {
                        count.remove();
                    }
                }
            }
            Pending::Orphan => self.orphans -= 1,
        }
    }

    fn reap_retired(&mut self) {
        while self.orphans == 0
            && let Some(handle) = self.retired.pop()
        {
            let _ = (self.worker.deregister(handle)).and_then(|ended| self.worker.detach(ended));
        }
    }

    /// Looks again at the messages of a plan that has opened or closed.
    fn refile_messages(&mut self, plan: u32) {
        let range = (Topic { plan, step: 0 }, 0)..=(Topic::leave(plan), usize::MAX);
        for (topic, rank) in Vec::from_iter(self.received.range(range).map(|(&key, _)| key)) {
            self.file_message(topic, rank);
        }
    }

    /// Keeps a received message if its plan may yet want it. Otherwise it is counted or refused.
    fn file_message(&mut self, topic: Topic, rank: usize) {
        let others = self.plans.get(&topic.plan);
        if topic.plan >= self.next_plan
            || others.is_some_and(|others| others.binary_search(&rank).is_ok())
        {
            return;
        }
        let message = self.take_message(topic, rank).unwrap_or_default();
        let (leave, me) = (Topic::leave(topic.plan), self.rank);
        if topic == Topic::acknowledgement(topic.plan) {
            if !self.stop_awaiting(topic.plan, rank) && message.is_empty() {
                let _ = self.send(topic, rank, vec![1]);
            }
        } else if topic != leave {
            let cause = match self.plans.contains_key(&topic.plan) {
                true => format!("rank {me} does not list rank {rank} as a neighbour"),
                false => format!("rank {me} has destroyed its plan, or could not make it"),
            };
            let _ = self.send(leave, rank, cause.into());
        }
    }
}
