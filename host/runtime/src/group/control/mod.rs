//! The control plane of a context's groups: their worker, and the control messages by which plans are
//! set up and ended.
//!
//! Every control message is received at once, so none stays in the worker. One for a plan that does
//! not expect its sender is answered with a leave message, so that nobody waits for ever.

mod ending;
mod groups;

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use slab::Slab;

use self::ending::{Endings, Kept};
pub use self::groups::{Directory, GroupId, label};
use self::groups::{GONE, Members};
use crate::{
    Allocation, Buffer, Completion, Endpoint, EndpointEvent, Error, Filter, MemoryHandle, Message,
    Request, Result, SendOptions, Worker,
};

const CONTROL: u16 = 0xff00;
/// The channel of allreduce's operands.
pub const OPERANDS: u16 = 0xff01;

/// Far more than the longest pattern needs.
const LONGEST_MESSAGE: usize = 1 << 30;

/// A group's plans have the same number on every rank.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PlanId {
    pub group: GroupId,
    number: u32,
}

/// What a message is about.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Topic {
    pub plan: PlanId,
    pub step: u32,
}

impl Topic {
    /// Wakes a rank that sleeps while it waits for a flag.
    const fn wakeup(group: GroupId) -> Self {
        let number = u32::MAX;
        Self::leave(PlanId { group, number })
    }

    /// The sender will not touch the receiver's memory of the plan again. The message is empty,
    /// unless it answers an acknowledgement that was not expected.
    pub const fn acknowledgement(plan: PlanId) -> Self {
        Self {
            plan,
            step: u32::MAX - 1,
        }
    }

    /// The sender has left the plan. The message is the cause, or empty if it left in good order.
    pub const fn leave(plan: PlanId) -> Self {
        Self {
            plan,
            step: u32::MAX,
        }
    }
}

/// The endpoints that have failed. One is added only after all that its peer had sent was received.
#[derive(Default)]
struct Failures {
    causes: Mutex<HashMap<Endpoint, Error>>,
    /// Some rank has gone since the endings last looked. The worker's lock orders it.
    has_news: AtomicBool,
}

impl Failures {
    fn lock(&self) -> MutexGuard<'_, HashMap<Endpoint, Error>> {
        self.causes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note_news(&self) {
        self.has_news.store(true, Ordering::Relaxed);
    }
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
    Unwatched,
}

/// Fields drop in order: the worker stops before the messages that it may use are freed.
pub struct ControlPlane {
    pub worker: Worker,
    groups: HashMap<GroupId, Members>,
    next_group: u32,
    /// Those that have ended and are not forgotten yet, and whether that was announced.
    closed: Vec<(GroupId, bool)>,
    failures: Arc<Failures>,
    received: BTreeMap<(Topic, usize), Vec<u8>>,
    pending: Slab<Pending>,
    /// How many of those are messages of each topic to each rank.
    leaving: HashMap<(Topic, usize), usize>,
    /// The other ranks of each open plan, in ascending order.
    plans: HashMap<PlanId, Vec<usize>>,
    /// Counts the requests of plans that have ended. Memory in `retired` is freed once there are
    /// none.
    orphans: usize,
    retired: Vec<MemoryHandle>,
    endings: Endings,
    kept: HashMap<PlanId, Kept>,
    /// Device memory that an application's thread is to free, outside the worker's lock.
    pub released: Vec<Arc<Allocation>>,
}

impl ControlPlane {
    pub fn new(mut worker: Worker) -> Self {
        let failures = Arc::<Failures>::default();
        let record = failures.clone();
        worker.on_endpoint_event(move |_, event| {
            if let EndpointEvent::Failed(endpoint, error) = event {
                record.lock().insert(endpoint, error);
                record.note_news();
            }
        });
        Self {
            worker,
            groups: HashMap::default(),
            next_group: 0,
            closed: Vec::new(),
            failures,
            received: BTreeMap::new(),
            pending: Slab::new(),
            leaving: HashMap::default(),
            plans: HashMap::default(),
            orphans: 0,
            retired: Vec::new(),
            endings: Endings::default(),
            kept: HashMap::default(),
            released: Vec::new(),
        }
    }

    /// Numbers the next plan of an open group.
    pub fn open(&mut self, group: GroupId, others: Vec<usize>) -> PlanId {
        let next = self.members(group).next_plan.get_or_insert(0);
        let plan = PlanId {
            group,
            number: *next,
        };
        *next += 1;
        self.plans.insert(plan, others);
        self.refile_messages(|other| other == plan);
        plan
    }

    /// A message that cannot be delivered is dropped: its sender learns of that from `death`.
    pub fn send(&mut self, topic: Topic, rank: usize, message: Vec<u8>) -> Result<()> {
        let PlanId { group, number } = topic.plan;
        let (to, tag) = (
            self.endpoint(group, rank)?,
            u64::from(number) << 32 | u64::from(topic.step),
        );
        let options = SendOptions::new()
            .channel(CONTROL)
            .immediate(self.label_for(group, rank));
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

    pub fn send_wakeup(&mut self, group: GroupId, rank: usize) {
        let _ = self.send(Topic::wakeup(group), rank, Vec::new());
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
            if !self.receive(probed, about) {
                _ = self.worker.release_message(probed);
            }
        }
        while let Some((key, result)) = self.worker.next_completion() {
            self.ended(key as usize, result.is_ok());
            count += 1;
        }
        self.reap_retired();
        self.advance_endings();
        if !self.closed.is_empty() {
            self.advance_closed_groups();
        }
        count
    }

    /// Starts to receive a control message. False if it is not wanted.
    fn receive(&mut self, message: Message, about: Completion) -> bool {
        let (Some(label), Some(source)) = (about.immediate, about.source) else {
            return false;
        };
        if about.tag == GONE {
            self.gone_arrived(source, GroupId(label as u32));
            return false;
        }
        let (group, rank) = (GroupId((label >> 32) as u32), label as u32 as usize);
        let (number, step) = ((about.tag >> 32) as u32, about.tag as u32);
        let plan = PlanId { group, number };
        let Some(members) = self.groups.get(&group) else {
            self.send_gone(group, source);
            return false;
        };
        if rank >= members.size
            || plan == Topic::wakeup(group).plan
            || about.length > LONGEST_MESSAGE
        {
            return false;
        }
        let mut room = vec![0; about.length];
        let buffer = Buffer::new(room.as_mut_ptr(), room.len()).in_host_memory();
        // SAFETY: the room is kept until the request has ended.
        let posted = unsafe { self.worker.post_receive_message(message, buffer) };
        let arriving = Pending::Arriving(Topic { plan, step }, rank, room);
        posted.map(|request| self.follow(request, arriving)).is_ok()
    }

    fn ended(&mut self, key: usize, is_success: bool) {
        match self.pending.remove(key) {
            Pending::Arriving(topic, rank, message) if is_success => {
                // Of two leave messages, the first has the better cause.
                self.received.entry((topic, rank)).or_insert(message);
                self.file_message(topic, rank);
            }
            Pending::Arriving(..) | Pending::Unwatched => {}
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

    /// Looks again at the messages of plans that have opened or closed.
    fn refile_messages(&mut self, is_changed: impl Fn(PlanId) -> bool) {
        let changed = self
            .received
            .keys()
            .filter(|(topic, _)| is_changed(topic.plan));
        for (topic, rank) in Vec::from_iter(changed.copied()) {
            self.file_message(topic, rank);
        }
    }

    /// Keeps a received message if its plan may yet want it. Otherwise it is counted or refused.
    fn file_message(&mut self, topic: Topic, rank: usize) {
        let Some(members) = self.groups.get(&topic.plan.group) else {
            return drop(self.take_message(topic, rank));
        };
        let (others, me) = (self.plans.get(&topic.plan), members.rank);
        if members
            .next_plan
            .is_some_and(|next| topic.plan.number >= next)
            || others.is_some_and(|others| others.binary_search(&rank).is_ok())
        {
            return;
        }
        let message = self.take_message(topic, rank).unwrap_or_default();
        let leave = Topic::leave(topic.plan);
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
