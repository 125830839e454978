//! One endpoint's own name, and its way from a row of its address vector to a Memlane endpoint.
//!
//! A peer whose name does not hold its address is found by a look-up, or by its own connection,
//! whichever comes first. Nothing here waits for either.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use memlane::{Address, Endpoint as Peer, EndpointEvent, Error, ErrorKind, Worker};

use crate::directory::Directory;
use crate::domain::Resources;
use crate::error::{Code, Result, require};
use crate::lookup::Resolver;
use crate::name::{self, Body, Digest, Name};
use crate::sys::*;
use crate::vector::Row;

/// A peer whose directory has gone may have sent its messages and ended. Its connection is waited
/// for this long, and for at least this many rounds of progress.
const LAST_LOOK: (Duration, u64) = (Duration::from_millis(100), 8);

enum News {
    Connected(Peer),
    Fetched(memlane::Result<Address>),
}

/// A look-up that has failed, and when.
struct Miss {
    digest: Digest,
    error: Error,
    time: Instant,
    round: u64,
}

pub struct Peers {
    /// By row. Empty until the endpoint is enabled.
    rows: Vec<Option<Peer>>,
    pub vector: Option<usize>,
    pub is_enabled: bool,
    own: Digest,
    /// Those that have connected or were looked up.
    settled: HashMap<Digest, memlane::Result<Peer>>,
    /// Those that are being looked up.
    sought: HashSet<Digest>,
    /// Those whose look-up a call is being repeated for.
    pub polled: HashSet<Digest>,
    misses: VecDeque<Miss>,
    /// Rounds of progress during look-ups.
    pub rounds: u64,
    news: Receiver<(Digest, News)>,
    resolver: Resolver,
    /// Started for the first name that cannot hold the address.
    directory: Option<Directory>,
}

impl Peers {
    pub fn new(worker: &mut Worker) -> Self {
        let (fetched, news) = channel();
        let connected = fetched.clone();
        worker.on_endpoint_event(move |worker, event| {
            if let EndpointEvent::Connected(peer) = event
                && let Ok(address) = worker.endpoint_address(peer)
            {
                let _ = connected.send((Digest::of(address), News::Connected(peer)));
            }
        });
        let report = move |digest, address| _ = fetched.send((digest, News::Fetched(address)));
        Self {
            rows: Vec::new(),
            vector: None,
            is_enabled: false,
            own: Digest::of(worker.address()),
            settled: HashMap::new(),
            sought: HashSet::new(),
            polled: HashSet::new(),
            misses: VecDeque::new(),
            rounds: 0,
            news,
            resolver: Resolver::new(worker.context(), Box::new(report)),
            directory: None,
        }
    }

    /// The longest name that fits in `room` bytes. If none does, the one to make room for.
    pub fn own_name(&mut self, worker: &Worker, room: usize) -> Result<Vec<u8>> {
        let length = match room {
            name::SHORT..name::LONG => name::SHORT,
            _ => name::LONG,
        };
        let body = Body::Address(worker.address().as_bytes().into());
        if let Some(bytes) = (Name { body, length }).to_bytes() {
            return Ok(bytes);
        }
        let directory = match &mut self.directory {
            Some(directory) => directory,
            none => none.insert(Directory::start(worker.context(), worker.address())?),
        };
        let body = directory.body.clone();
        Name { body, length }.to_bytes().ok_or(Code(FI_EOTHER))
    }

    /// The peer of a row that has been used before.
    #[inline]
    pub fn cached(&self, address: u64) -> Option<Peer> {
        *self.rows.get(address as usize)?
    }

    pub fn row<'a>(&self, resources: &'a Resources, address: u64) -> Result<&'a Row> {
        require(self.is_enabled, FI_EOPBADSTATE)?;
        resources.vectors[self.vector.ok_or(Code(FI_ENOAV))?].row(address)
    }

    /// The peer of any row. `None` while its address is being looked up, which this starts.
    pub fn connect(
        &mut self,
        worker: &mut Worker,
        resources: &Resources,
        address: u64,
    ) -> Result<Option<Peer>> {
        let row = self.row(resources, address)?;
        // A failure of this side's own may have passed, so once it has been reported it is retried.
        let outcome = self.outcome(row.digest).filter(|outcome| {
            self.polled.remove(&row.digest)
                || !matches!(outcome, Err(error) if error.kind() != ErrorKind::Unreachable)
        });
        let peer = match (&row.name.body, outcome) {
            (_, Some(outcome)) => outcome?,
            (Body::Address(bytes), _) => worker.connect(&Address::from_bytes(bytes)?)?,
            _ if row.digest == self.own => worker.connect(&worker.address().clone())?,
            (Body::Directory(_, ports), _) => {
                if !self.sought.contains(&row.digest) {
                    self.resolver.ask(row.digest, ports)?;
                    self.settled.remove(&row.digest);
                    self.sought.insert(row.digest);
                }
                return Ok(None);
            }
        };
        let index = address as usize;
        self.rows.resize(self.rows.len().max(index + 1), None);
        self.rows[index] = Some(peer);
        Ok(Some(peer))
    }

    pub fn is_seeking(&self) -> bool {
        !self.sought.is_empty()
    }

    /// What has become of a look-up, if it has ended.
    pub fn outcome(&self, digest: Digest) -> Option<memlane::Result<Peer>> {
        self.settled.get(&digest).cloned()
    }

    /// Takes in the news up to the next look-up that has ended, and returns that.
    pub fn next_outcome(&mut self, worker: &mut Worker) -> Option<(Digest, memlane::Result<Peer>)> {
        loop {
            let (digest, outcome) = match self.news.try_recv() {
                Ok((digest, News::Connected(peer))) => (digest, Ok(peer)),
                Ok((digest, _)) if !self.sought.contains(&digest) => continue,
                Ok((digest, News::Fetched(Ok(address)))) => (digest, worker.connect(&address)),
                Ok((digest, News::Fetched(Err(error)))) => {
                    let (time, round) = (Instant::now(), self.rounds);
                    self.misses.push_back(Miss {
                        digest,
                        error,
                        time,
                        round,
                    });
                    continue;
                }
                Err(_) => {
                    self.misses.front().filter(|miss| {
                        self.rounds - miss.round >= LAST_LOOK.1
                            && miss.time.elapsed() >= LAST_LOOK.0
                    })?;
                    let Miss { digest, error, .. } = self.misses.pop_front()?;
                    if !self.sought.contains(&digest) {
                        continue;
                    }
                    (digest, Err(error))
                }
            };
            self.settled.insert(digest, outcome.clone());
            if self.sought.remove(&digest) {
                return Some((digest, outcome));
            }
        }
    }

    /// A row of a vector was freed. The connection stays, with the messages that came on it.
    pub fn forget(&mut self, vector: usize, address: u64) {
        if self.vector == Some(vector)
            && let Some(row) = self.rows.get_mut(address as usize)
        {
            *row = None;
        }
    }
}
