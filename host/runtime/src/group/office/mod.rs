//! A group's worker, its endpoints by rank, and the notes by which plans are set up and ended.
//!
//! Every note is taken in at once, so none stays in the worker. One for a plan that does not expect
//! its sender is answered with a farewell, so that nobody waits for ever.

mod ending;

use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;

use self::ending::{Ending, Kept};
use crate::{
    Address, Allocation, Endpoint, EndpointEvent, Error, ErrorKind, Filter, MemoryHandle, Request,
    Result, SendOptions, Transfer, Worker,
};

const NOTES: u16 = 0xff00;
/// The channel of allreduce's operands.
pub const OPERANDS: u16 = 0xff01;

/// Far more than the longest pattern needs.
const LONGEST_NOTE: usize = 1 << 30;

/// What a note is about. Plans have the same number on every rank.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Topic {
    pub plan: u32,
    pub step: u32,
}

impl Topic {
    /// Wakes a rank that sleeps while it waits for a flag.
    const BELL: Self = Self::farewell(u32::MAX);

    /// The sender will not touch the receiver's memory of the plan again. The note is empty, unless
    /// it answers a receipt that was not expected.
    pub const fn receipt(plan: u32) -> Self {
        Self {
            plan,
            step: u32::MAX - 1,
        }
    }

    /// The sender has left the plan. The note is the cause, or empty if it left in good order.
    pub const fn farewell(plan: u32) -> Self {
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

type Letter = (Topic, usize, Transfer<Vec<u8>>);

pub struct Office {
    pub worker: Worker,
    pub rank: usize,
    directory: Directory,
    endpoints: HashMap<usize, Endpoint>,
    /// An endpoint is entered only after all that its peer had sent was taken in.
    failures: Arc<Mutex<HashMap<Endpoint, Error>>>,
    mail: HashMap<(Topic, usize), Vec<u8>>,
    arriving: Vec<Letter>,
    leaving: Vec<Letter>,
    /// The other ranks of each open plan.
    plans: HashMap<u32, Vec<usize>>,
    next_plan: u32,
    /// Requests of plans that have ended. Memory in `retired` is freed once there are none.
    pub orphans: Vec<Request>,
    retired: Vec<MemoryHandle>,
    endings: Vec<Ending>,
    kept: HashMap<u32, Kept>,
    /// Device memory that an application's thread is to free, outside the hub's lock.
    pub released: Vec<Allocation>,
}

impl Office {
    pub fn new(mut worker: Worker, rank: usize, directory: Directory) -> Self {
        let failures = Arc::<Mutex<HashMap<_, _>>>::default();
        let record = failures.clone();
        worker.on_endpoint_event(move |_, event| {
            if let EndpointEvent::Failed(endpoint, error) = event {
                let mut failures = record.lock().unwrap_or_else(PoisonError::into_inner);
                failures.insert(endpoint, error);
            }
        });
        Self {
            worker,
            rank,
            directory,
            endpoints: HashMap::default(),
            failures,
            mail: HashMap::default(),
            arriving: Vec::new(),
            leaving: Vec::new(),
            plans: HashMap::default(),
            next_plan: 0,
            orphans: Vec::new(),
            retired: Vec::new(),
            endings: Vec::new(),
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
        self.refuse_strays();
        plan
    }

    /// A note that cannot be delivered is dropped: its sender learns of that from `death`.
    pub fn send(&mut self, topic: Topic, rank: usize, note: Vec<u8>) -> Result<()> {
        let (to, tag) = (
            self.endpoint(rank)?,
            u64::from(topic.plan) << 32 | u64::from(topic.step),
        );
        let options = SendOptions::new()
            .channel(NOTES)
            .immediate(self.rank as u64);
        let transfer = self.worker.start_send(to, tag, note, options);
        self.leaving.push((topic, rank, transfer));
        self.reap_sent();
        Ok(())
    }

    pub fn ring(&mut self, rank: usize) {
        let _ = self.send(Topic::BELL, rank, Vec::new());
    }

    pub fn is_sending(&self, topic: Topic, rank: usize) -> bool {
        (self.leaving.iter()).any(|letter| (letter.0, letter.1) == (topic, rank))
    }

    pub fn note(&self, topic: Topic, rank: usize) -> Option<&[u8]> {
        self.mail.get(&(topic, rank)).map(Vec::as_slice)
    }

    pub fn take_note(&mut self, topic: Topic, rank: usize) -> Option<Vec<u8>> {
        self.mail.remove(&(topic, rank))
    }

    /// Frees memory of the worker's as soon as no request can be using it.
    pub fn retire(&mut self, handle: MemoryHandle) {
        self.retired.push(handle);
        self.reap_retired();
    }

    /// Makes progress, and returns how many things happened.
    pub fn pump(&mut self) -> usize {
        let mut count = self.worker.progress();
        while let Ok(Some((message, about))) = self.worker.claim(Filter::ANY.channel(NOTES)) {
            count += 1;
            let topic = Topic {
                plan: (about.tag >> 32) as u32,
                step: about.tag as u32,
            };
            let sender = about.immediate.filter(|&rank| rank < self.size() as u64);
            match sender {
                Some(rank) if topic != Topic::BELL && about.length <= LONGEST_NOTE => {
                    let room = vec![0; about.length];
                    let transfer = self.worker.start_receive_message(message, room);
                    self.arriving.push((topic, rank as usize, transfer));
                }
                _ => drop(self.worker.release_message(message)),
            }
        }
        if !self.arriving.is_empty() {
            self.reap_received();
        }
        self.reap_sent();
        self.reap_retired();
        if !self.endings.is_empty() {
            self.advance_endings();
        }
        count
    }

    fn reap_received(&mut self) {
        for (topic, rank, transfer) in std::mem::take(&mut self.arriving) {
            if self.worker.is_pending(transfer.request()) {
                self.arriving.push((topic, rank, transfer));
            } else if let (Ok(_), note) = self.worker.finish(transfer) {
                // Of two farewells, the first has the better cause.
                self.mail.entry((topic, rank)).or_insert(note);
            }
        }
        self.refuse_strays();
    }

    fn reap_sent(&mut self) {
        let has_ended = |worker: &Worker, letter: &Letter| !worker.is_pending(letter.2.request());
        while let Some(index) = (self.leaving.iter()).position(|one| has_ended(&self.worker, one)) {
            let _ = self.worker.finish(self.leaving.swap_remove(index).2);
        }
    }

    fn reap_retired(&mut self) {
        self.orphans
            .retain(|&request| self.worker.test(request).is_none());
        while self.orphans.is_empty()
            && let Some(handle) = self.retired.pop()
        {
            let _ = (self.worker.deregister(handle)).and_then(|ended| self.worker.detach(ended));
        }
    }

    fn refuse_strays(&mut self) {
        let is_stray = |&(topic, rank): &(Topic, usize)| {
            let awaits = |ending: &Ending| {
                topic == Topic::receipt(ending.plan) && ending.others.contains(&rank)
            };
            topic.plan < self.next_plan
                && !self.endings.iter().any(awaits)
                && (self.plans.get(&topic.plan)).is_none_or(|others| !others.contains(&rank))
        };
        for (topic, rank) in Vec::from_iter(self.mail.keys().copied().filter(is_stray)) {
            let note = self.take_note(topic, rank).unwrap_or_default();
            let (farewell, me) = (Topic::farewell(topic.plan), self.rank);
            if topic == Topic::receipt(topic.plan) {
                if note.is_empty() {
                    let _ = self.send(topic, rank, vec![1]);
                }
            } else if topic != farewell {
                let cause = match self.plans.contains_key(&topic.plan) {
                    true => format!("rank {me} does not list rank {rank} as a neighbour"),
                    false => format!("rank {me} has destroyed its plan, or could not make it"),
                };
                let _ = self.send(farewell, rank, cause.into());
            }
        }
    }
}
