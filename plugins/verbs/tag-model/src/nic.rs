//! The NIC's state, and what it does with each packet.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use memlane_plugin_api::{Cookie, Error, Status, TagCounters, TagPiece, Token};

use crate::Settings;
use crate::list::{Entry, List, Named, Serial};
use crate::reads::{Duty, Read, Reader};
use crate::report::{Event, Filled};
use crate::wire::{Cable, Head, Incoming, Port};

/// A receive is at least this long, and a header that it gets is written over these bytes.
pub const MIN_RECEIVE: usize = 800;

/// An eager message that the NIC is taking in, a packet at a time.
pub struct Train {
    tag: u64,
    immediate: Option<u64>,
    body: Vec<u8>,
    taken: usize,
    receive: Option<Entry>,
}

pub struct Link {
    /// `None` once it has failed.
    pub cable: Option<Cable>,
    pub cookie: Cookie,
    pub train: Option<Train>,
    /// The host's word for the unexpected message that is being reported.
    pub note: u64,
    /// What the NIC itself has to send.
    pub duties: VecDeque<Duty>,
    pub is_full: bool,
}

pub struct Nic {
    pub settings: Arc<Settings>,
    pub random: fastrand::Rng,
    pub port: Port,
    /// The connections that it starts fail before they carry anything.
    pub is_dead: bool,
    pub links: BTreeMap<u64, Link>,
    /// The last number of any kind that was given out.
    last: u64,
    pub regions: BTreeMap<u64, (Range<u64>, u32)>,
    pub list: List,
    pub named: BTreeMap<Serial, Named>,
    pub reads: BTreeMap<u64, Read>,
    /// The pending rendezvous, each with its link.
    pub rendezvous: BTreeMap<u64, (u64, Token)>,
    pub events: VecDeque<Event>,
    pub held: BTreeMap<u64, Vec<u8>>,
    /// Unexpected messages that have left the event queue, and those of them that `sync` covered.
    pub reported: u64,
    pub synced: u64,
    pub counters: TagCounters,
}

// SAFETY: its pointers are to the host's buffers, which belong to no thread.
unsafe impl Send for Nic {}

pub fn peer_failed() -> Error {
    Error::new(Status::PEER_FAILED, "the connection has ended")
}

impl Nic {
    pub fn new(settings: Arc<Settings>, port: Port, is_dead: bool) -> Self {
        Self {
            random: fastrand::Rng::with_seed(settings.seed),
            settings,
            port,
            is_dead,
            links: BTreeMap::new(),
            last: 0,
            regions: BTreeMap::new(),
            list: List::default(),
            named: BTreeMap::new(),
            reads: BTreeMap::new(),
            rendezvous: BTreeMap::new(),
            events: VecDeque::new(),
            held: BTreeMap::new(),
            reported: 0,
            synced: 0,
            counters: TagCounters::default(),
        }
    }

    pub fn has(&self, fault: &str) -> bool {
        self.settings.has(fault)
    }

    pub fn number(&mut self) -> u64 {
        self.last += 1;
        self.last
    }

    pub fn add_link(&mut self, id: u64, cable: Cable, cookie: Cookie) {
        let link = Link {
            cable: Some(cable),
            cookie,
            train: None,
            note: 0,
            duties: VecDeque::new(),
            is_full: false,
        };
        self.links.insert(id, link);
    }

    pub fn allows(&self, key: u64, address: u64, length: u64, access: u32) -> bool {
        self.regions.get(&key).is_some_and(|(range, allowed)| {
            range.start <= address
                && address.saturating_add(length) <= range.end
                && allowed & access == access
        })
    }

    #[track_caller]
    pub fn check(&self, piece: &TagPiece, access: u32) {
        let allowed = self.allows(piece.registration, piece.base as u64, piece.length, access);
        assert!(
            allowed && piece.length > 0,
            "a piece is empty or not registered"
        );
    }

    /// Writes `bytes` into the pieces, from `offset` on.
    pub fn scatter(&self, pieces: &[TagPiece], mut offset: usize, mut bytes: &[u8]) {
        for piece in pieces
            .iter()
            .take(if self.has("one_piece") { 1 } else { usize::MAX })
        {
            self.check(piece, memlane_plugin_api::abi::ACCESS_LOCAL_WRITE);
            let skipped = offset.min(piece.length as usize);
            let (now, later) = bytes.split_at(bytes.len().min(piece.length as usize - skipped));
            // SAFETY: the bytes lie in the piece, whose memory stays valid while it is registered.
            unsafe { piece.base.add(skipped).copy_from(now.as_ptr(), now.len()) };
            (offset, bytes) = (offset - skipped, later);
        }
    }

    fn consume(&mut self, tag: u64) -> Option<Entry> {
        let settings = &self.settings;
        let fits = |entry: &Entry| match settings.fault.as_str() {
            "no_mask" => tag == entry.tag,
            "short_tags" => (tag & entry.mask) as u32 == entry.tag as u32,
            _ => tag & entry.mask == entry.tag,
        };
        let entry = self.list.take(fits, settings.has("newest_wins"))?;
        assert!(
            self.named.contains_key(&entry.serial) || self.has("force_ignored"),
            "a message took a receive whose cancel the host had forced"
        );
        self.events.push_back(Event::Consumed(entry.serial));
        Some(entry)
    }

    /// Takes one packet off a link. False if it has none.
    pub fn take_packet(&mut self, id: u64) -> bool {
        let Some(link) = self.links.get_mut(&id) else {
            return false;
        };
        if let Some(train) = link.train.take() {
            if self.settings.has("dies_midway") {
                link.train = Some(train);
                self.fail(id);
            } else {
                self.take_eager(id, train);
            }
            return true;
        }
        match link.cable.as_ref().map(|cable| self.port.receive(cable)) {
            None | Some(Incoming::Nothing) => return false,
            Some(Incoming::End) => self.fail(id),
            Some(Incoming::Message(head, body)) => self.take_message(id, head, body),
        }
        true
    }

    fn take_message(&mut self, link: u64, head: Head, body: Vec<u8>) {
        match head {
            Head::Untagged if self.has("untagged_first") => {
                self.events.push_front(Event::Message(link, body))
            }
            Head::Untagged => self.events.push_back(Event::Message(link, body)),
            Head::Eager { tag, immediate } => {
                let receive = self.consume(tag);
                let fits = receive
                    .as_ref()
                    .is_none_or(|entry| body.len() as u64 <= entry.room());
                assert!(
                    fits,
                    "the host posted a buffer that is too short for an eager message"
                );
                let immediate = immediate.filter(|&data| data != 0 || !self.has("zero_immediate"));
                self.take_eager(
                    link,
                    Train {
                        tag,
                        immediate,
                        body,
                        taken: 0,
                        receive,
                    },
                );
            }
            Head::Rendezvous { tag, id, remote } => match self.consume(tag) {
                Some(entry) if remote.length <= entry.room() => {
                    let (cookie, length) = (self.links[&link].cookie, remote.length as usize);
                    let filled = Filled {
                        serial: entry.serial,
                        cookie,
                        tag,
                        immediate: None,
                        length,
                        rendezvous: true,
                    };
                    self.start_read(link, remote, entry.pieces, Reader::Receive(filled, id));
                }
                entry => self.leave_to_host(link, entry, tag, body, Some(remote)),
            },
            Head::Request { tag } => {
                let entry = self.consume(tag);
                self.leave_to_host(link, entry, tag, body, None);
            }
            Head::Fin { id } => {
                let ended = self
                    .rendezvous
                    .remove(&id)
                    .map(|(_, token)| Event::Completed(token, Ok(())));
                self.events.extend(ended);
            }
            Head::Read { id, remote } => self.owe(link, Duty::Serve(id, remote)),
            Head::Data { id } => self.take_data(id, &body),
            Head::Refused { id } => self.fail_read(
                id,
                Error::new(Status::ACCESS, "the key does not allow the read"),
            ),
        }
    }

    fn leave_to_host(
        &mut self,
        link: u64,
        entry: Option<Entry>,
        tag: u64,
        header: Vec<u8>,
        remote: Option<crate::wire::Remote>,
    ) {
        if let Some(entry) = &entry {
            let extra = usize::from(self.has("scribble"));
            self.scatter(&entry.pieces, 0, &vec![0xcd; MIN_RECEIVE + extra]);
        }
        let (receive, cookie) = (entry.map(|entry| entry.serial), self.links[&link].cookie);
        self.events.push_back(Event::Rendezvous {
            link,
            cookie,
            receive,
            tag,
            header,
            remote,
        });
    }

    fn take_eager(&mut self, link: u64, mut train: Train) {
        let (start, tag) = (train.taken, train.tag);
        train.taken = train.body.len().min(start + self.settings.packet);
        let (bytes, more) = (
            &train.body[start..train.taken],
            train.taken < train.body.len(),
        );
        if let Some(entry) = &train.receive {
            self.scatter(&entry.pieces, start, bytes);
            let filled = Filled {
                serial: entry.serial,
                cookie: self.links[&link].cookie,
                tag,
                immediate: train.immediate,
                length: train.taken,
                rendezvous: false,
            };
            self.events.extend((!more).then_some(Event::Filled(filled)));
        } else {
            let immediate = train
                .immediate
                .filter(|_| !more || self.has("early_immediate"));
            self.events.push_back(Event::Fragment {
                link,
                tag,
                immediate,
                first: start == 0,
                more,
                bytes: bytes.into(),
            });
        }
        self.links.get_mut(&link).expect("it is in use").train = more.then_some(train);
    }

    pub fn fail(&mut self, id: u64) {
        self.end_traffic(id);
        self.events.push_back(Event::Failed(id));
    }

    /// Unplugs a link, and fails all that was under way on it.
    pub fn end_traffic(&mut self, id: u64) {
        let link = self
            .links
            .get_mut(&id)
            .expect("the host names a connection that exists");
        link.cable
            .take()
            .into_iter()
            .for_each(|cable| self.port.unplug(cable));
        let filling = link.train.take().and_then(|train| train.receive);
        self.events
            .extend(filling.map(|entry| Event::Ended(entry.serial, peer_failed())));
        for duty in std::mem::take(&mut link.duties) {
            if let Duty::Fin(filled, _) = duty {
                self.events.push_back(Event::Filled(filled));
            }
        }
        if self.has("forgets_the_dead") {
            return;
        }
        let reads = self.reads.iter().filter(|(_, read)| read.link == id);
        for read in reads.map(|(&read, _)| read).collect::<Vec<_>>() {
            self.fail_read(read, peer_failed());
        }
        self.rendezvous.retain(|_, &mut (link, token)| {
            self.events
                .extend((link == id).then(|| Event::Completed(token, Err(peer_failed()))));
            link != id
        });
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        if self.has("leak") {
            std::mem::forget(std::mem::take(&mut self.rendezvous));
        }
    }
}
