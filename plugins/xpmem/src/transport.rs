//! Connections, registrations and gets.
//!
//! A registration is a random number in its owner's memory, which the key names. A get reads it
//! after the bytes, so it succeeds only if the buffer was still registered in a living process.

use std::hash::{BuildHasher, RandomState};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst, fence};
use std::time::{Duration, Instant};

use memlane_plugin_api::abi::{ACCESS_REMOTE_READ, TRANSPORT_PAYLOAD_RAIL};
use memlane_plugin_api::peer::Process;
use memlane_plugin_api::{
    Connection, Cookie, Error, Events, Name, Outcome, Region, Registration, Result, Status, Token,
    Transfer, Transport, TransportInfo, TransportOffers,
};
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::Shutdown;
use slab::Slab;
use zerocopy::{FromBytes, IntoBytes};

use crate::attachments::{Attachments, Owner, Span, kernel_copy};
use crate::job::{self, CLOSED, OPEN, Page};
use crate::segment::Segment;
use crate::{Xpmem, faults, socket};

const VERSION: u64 = 1;
const MAX_MESSAGE: usize = 32 << 10;
/// The most that is copied between two polls, in which the worker serves nobody else.
const MAX_GET: usize = 16 << 20;
/// How many polls after their last use the sockets are left to housekeeping.
const ATTENTION: u32 = 4096;
/// How long gets wait for a connection to be accepted. Then the host takes another way.
const PATIENCE: Duration = Duration::from_secs(2);
/// In an epoll event, beside a link's index.
const LISTENER: u64 = 1 << 33;
const PIDFD: u64 = 1 << 32;

/// The version, the socket's name, two words of secret and the segment. A `Process` follows it.
type Address = [u64; 5];
/// A registration's start and length, and the address and value of its random number.
type Key = [u64; 4];

struct Peer {
    owner: Owner,
    page: Page,
    is_caller: bool,
    pidfd: Option<OwnedFd>,
}

/// A get whose other pieces the owner is copying.
struct Get {
    token: Token,
    whole: Span,
    key: Key,
    taken: usize,
    is_intact: bool,
}

struct Link {
    socket: OwnedFd,
    made_at: Instant,
    /// Once its hello has come.
    peer: Option<Peer>,
    cookie: Option<Cookie>,
    get: Option<Get>,
    is_released: bool,
    is_dead: bool,
}

pub struct XpmemTransport {
    attachments: Attachments,
    _segment: Arc<Segment>,
    address: Address,
    process: Process,
    listener: OwnedFd,
    poller: OwnedFd,
    links: Slab<Link>,
    /// The start and length of each, and its random number.
    regions: Slab<(u64, u64, Box<AtomicU64>)>,
    /// The links that have a get.
    waiting: Vec<usize>,
    attention: u32,
    buffer: Vec<u8>,
}

/// Unguessable: the standard library keys its hashers from the kernel's generator.
fn random() -> u64 {
    RandomState::new().hash_one(()) | 1
}

fn gone() -> Error {
    Error::new(Status::PEER_FAILED, "the peer has disconnected or died")
}

impl XpmemTransport {
    fn parse(&self, bytes: &[u8]) -> Result<(Address, Process)> {
        let parsed = Address::read_from_prefix(bytes).ok();
        let parsed = parsed.and_then(|(words, rest)| Some((words, Process::from_prefix(rest)?.0)));
        let (own, refusal) = (&self.process, "xpmem needs the same node and namespaces");
        parsed
            .filter(|(words, peer)| {
                words[0] == VERSION && own.shares_pids_with(peer) && own.shares_network_with(peer)
            })
            .ok_or_else(|| Error::new(Status::UNREACHABLE, refusal))
    }

    fn watch(&self, fd: &OwnedFd, data: u64) -> rustix::io::Result<()> {
        epoll::add(
            &self.poller,
            fd,
            epoll::EventData::new_u64(data),
            epoll::EventFlags::IN,
        )
    }

    fn add_link(&mut self, socket: OwnedFd) -> rustix::io::Result<usize> {
        self.watch(&socket, self.links.vacant_key() as u64)?;
        self.attention = ATTENTION;
        let (peer, cookie, get, is_released, is_dead) = Default::default();
        Ok(self.links.insert(Link {
            socket,
            made_at: Instant::now(),
            peer,
            cookie,
            get,
            is_released,
            is_dead,
        }))
    }

    fn meet(
        &mut self,
        index: usize,
        address: &[u8],
        file: &OwnedFd,
        is_caller: bool,
    ) -> Result<()> {
        let (words, process) = self.parse(address)?;
        let page = Page::map(file).map_err(|error| Error::system("map a page", error))?;
        let pidfd = match self.process.watch(&process) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => None,
            pidfd => pidfd.map_err(|error| Error::system("watch a peer", error))?,
        };
        match &pidfd {
            Some(pidfd) => (self.watch(pidfd, PIDFD | index as u64))
                .map_err(|error| Error::system("watch a peer", error))?,
            None => self.bury(index),
        }
        page.job(is_caller).state.store(OPEN, SeqCst);
        let owner = self.attachments.admit(process.pid, words[4] as i64);
        self.links[index].peer = Some(Peer {
            owner,
            page,
            is_caller,
            pidfd,
        });
        Ok(())
    }

    /// Makes the socket end after its last message, even if a forked child holds the other side.
    fn bury(&mut self, index: usize) {
        self.links[index].is_dead = true;
        let _ = rustix::net::shutdown(&self.links[index].socket, Shutdown::Both);
    }

    /// Frees a released link once the peer cannot be writing to a buffer of this side.
    fn retire(&mut self, index: usize) {
        if self.links[index].is_released && self.links[index].get.is_none() {
            let link = self.links.remove(index);
            // A forked child's copies of the descriptors would keep them in the set.
            let pidfd = link.peer.iter().flat_map(|peer| &peer.pidfd);
            (pidfd.chain([&link.socket])).for_each(|fd| _ = epoll::delete(&self.poller, fd));
            (link.peer.iter()).for_each(|peer| self.attachments.forget(peer.owner));
        }
    }

    /// Reads a link's socket, and returns how many things happened.
    fn read(&mut self, index: usize, events: &mut Events<'_>) -> u32 {
        for count in 0..16 {
            let link = &mut self.links[index];
            match (socket::receive(&link.socket, &mut self.buffer), link.cookie) {
                (Err(Errno::AGAIN), _) => return count,
                // It comes before the messages of a peer that left some of ours unread.
                (Err(Errno::CONNRESET | Errno::INTR), _) => {}
                (Ok((length @ 1.., _)), Some(cookie)) => {
                    events.message(cookie, &self.buffer[..length])
                }
                (Ok((length @ 16.., Some(file))), None) if link.peer.is_none() => {
                    let (hello, secret) = (
                        self.buffer[..length].to_vec(),
                        self.address[2..4].as_bytes(),
                    );
                    if hello[..16] != *secret
                        || self.meet(index, &hello[16..], &file, false).is_err()
                    {
                        self.disconnect(Connection(index as u64));
                        return 1;
                    }
                    self.links[index].cookie = Some(events.accepted(Connection(index as u64)));
                }
                _ => {
                    let _ = epoll::delete(&self.poller, &link.socket);
                    link.cookie
                        .take()
                        .inspect(|&cookie| events.failed(cookie, &gone()));
                    if link.peer.is_none() {
                        self.disconnect(Connection(index as u64));
                    }
                    return count + 1;
                }
            }
        }
        16
    }

    fn poll_sockets(&mut self, mut events: Option<&mut Events<'_>>) -> u32 {
        let (mut room, mut count) = ([MaybeUninit::uninit(); 32], 0);
        let ready = epoll::wait(&self.poller, &mut room, Some(&Timespec::default()));
        for event in ready.map_or(&[][..], |(ready, _)| ready) {
            let data = { event.data }.u64();
            let index = data as u32 as usize;
            match &mut events {
                Some(_) if data == LISTENER => {
                    let accepted = socket::accept(&self.listener);
                    count += u32::from(accepted.and_then(|socket| self.add_link(socket)).is_ok());
                }
                _ if data == LISTENER || !self.links.contains(index) => {}
                _ if data & PIDFD != 0 => {
                    let pidfd = self.links[index].peer.iter().flat_map(|peer| &peer.pidfd);
                    pidfd.for_each(|fd| _ = epoll::delete(&self.poller, fd));
                    self.bury(index);
                }
                Some(events) => count += self.read(index, events),
                None => {}
            }
        }
        count
    }

    /// Copies pieces of the peers' gets from this side's registered memory.
    fn help(&mut self) -> u32 {
        let mut count = 0;
        let open = self
            .links
            .iter()
            .filter(|(_, link)| link.cookie.is_some() && !link.is_dead);
        for peer in open.flat_map(|(_, link)| &link.peer) {
            let (job, mut is_able) = (peer.page.job(!peer.is_caller), None);
            for _ in 0..job::MOST_PIECES {
                if !job.has_pieces() || !*is_able.get_or_insert_with(faults::are_caught) {
                    break;
                }
                let Some(number) = job.claim(true) else { break };
                let whole = job.range_for_owner();
                let holds = |(_, &(base, length, _)): (_, &(u64, u64, _))| {
                    Region::host(base, length).contains(whole.local as u64, whole.length as u64)
                };
                let is_valid = whole.length <= MAX_GET && self.regions.iter().any(holds);
                // SAFETY: the local range is registered for reading, and the rest was just checked.
                let is_copied = is_valid
                    && unsafe {
                        self.attachments
                            .copy(peer.owner, whole, job::piece(whole, number), true)
                    };
                job.report(is_copied);
                (count, is_able) = (count + 1, Some(is_copied));
            }
        }
        count
    }

    /// The result of a link's get, once the owner no longer writes to its buffer.
    fn finish(&mut self, index: usize) -> Option<(Token, Result<()>)> {
        let link = &mut self.links[index];
        let (peer, get) = (link.peer.as_ref()?, link.get.as_ref()?);
        let outcome = peer.page.job(peer.is_caller).outcome(get.whole, get.taken);
        let is_copied = outcome.or(link.is_dead.then_some(false))? && get.is_intact;
        let (
            Get {
                token, whole, key, ..
            },
            plugin,
        ) = (link.get.take()?, &self.attachments.plugin);
        if link.is_dead || link.is_released {
            return Some((token, Err(gone())));
        }
        let counter = if is_copied {
            &plugin.attached_bytes
        } else {
            &plugin.kernel_bytes
        };
        counter.add(whole.length as u64);
        let copied = if is_copied {
            Ok(())
        } else {
            // SAFETY: the host lends the buffer until the completion.
            unsafe { kernel_copy(peer.owner, whole) }
        };
        // Pairs with `deregister` and `disconnect`: the bytes are read before either's mark is.
        fence(SeqCst);
        let mut value = 0_u64;
        let (local, remote) = ((&raw mut value).expose_provenance(), key[2] as usize);
        let word = Span {
            local,
            remote,
            length: 8,
        };
        // SAFETY: the local range is `value`.
        let checked = copied.and_then(|()| unsafe {
            match is_copied
                && faults::are_caught()
                && self.attachments.copy(peer.owner, word, word, false)
            {
                true => Ok(()),
                false => kernel_copy(peer.owner, word),
            }
        });
        let result = match checked {
            _ if peer.page.job(!peer.is_caller).state.load(SeqCst) != OPEN => Err(gone()),
            Ok(()) if value != key[3] => Err(Error::new(Status::ACCESS, "the key is stale")),
            checked => checked,
        };
        Some((token, result))
    }
}

impl Transport for XpmemTransport {
    type Plugin = Xpmem;

    const OFFERS: TransportOffers = TransportOffers::GET;

    fn open(plugin: &Arc<Xpmem>, index: u32) -> Result<Option<Self>> {
        if index > 0 {
            return Ok(None);
        }
        let segment = plugin.segment.for_this_process()?;
        let address = [VERSION, random(), random(), random(), segment.id as u64];
        let failure = |error| Error::system("listen", error);
        let this = Self {
            attachments: Attachments::new(plugin.clone()),
            _segment: segment,
            address,
            process: Process::own(),
            listener: socket::listen(address[1]).map_err(failure)?,
            poller: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failure)?,
            links: Slab::new(),
            regions: Slab::new(),
            waiting: Vec::new(),
            attention: 0,
            buffer: vec![0; MAX_MESSAGE],
        };
        this.watch(&this.listener, LISTENER).map_err(failure)?;
        faults::install();
        Ok(Some(this))
    }

    fn info(&self) -> TransportInfo {
        TransportInfo {
            lane: Name::new("xpmem"),
            flags: TRANSPORT_PAYLOAD_RAIL,
            // Its messages may wait for housekeeping, so any other lane should carry them.
            latency_ns: 20_000,
            bandwidth: 1_000_000_000,
            transfer_bandwidth: 60_000_000_000,
            max_message: MAX_MESSAGE as u64,
            max_transfer: MAX_GET as u64,
            ..TransportInfo::default()
        }
    }

    fn address(&self) -> Vec<u8> {
        [self.address.as_bytes(), &self.process.to_bytes()].concat()
    }

    fn reach(&mut self, address: &[u8]) -> Result<()> {
        self.parse(address).map(drop)
    }

    fn connect(&mut self, address: &[u8], cookie: Cookie) -> Result<Connection> {
        let (words, own) = (self.parse(address)?.0, self.address());
        let failure = |error| match error {
            Errno::CONNREFUSED | Errno::ACCESS | Errno::PIPE => {
                Error::new(Status::UNREACHABLE, "the peer is gone, or has another user")
            }
            _ => Error::system("connect", error),
        };
        let file = Page::new_file().map_err(failure)?;
        let index = socket::connect(words[1]).and_then(|socket| self.add_link(socket));
        let connection = Connection(index.map_err(failure)? as u64);
        let (index, hello) = (
            connection.0 as usize,
            [words[2..4].as_bytes(), &own].map(IoSlice::new),
        );
        (self.meet(index, address, &file, true))
            .and_then(|()| {
                socket::send(&self.links[index].socket, &hello, Some(&file)).map_err(failure)
            })
            .inspect_err(|_| self.disconnect(connection))?;
        self.links[index].cookie = Some(cookie);
        Ok(connection)
    }

    fn disconnect(&mut self, connection: Connection) {
        let link = &mut self.links[connection.0 as usize];
        (link.is_released, link.cookie) = (true, None);
        // Pairs with the fence in `finish`.
        link.peer
            .as_ref()
            .inspect(|peer| peer.page.job(peer.is_caller).state.store(CLOSED, SeqCst));
        fence(SeqCst);
        let _ = rustix::net::shutdown(&link.socket, Shutdown::Both);
        self.retire(connection.0 as usize);
    }

    fn send(
        &mut self,
        connection: Connection,
        pieces: &[IoSlice<'_>],
        _: bool,
        _: Token,
    ) -> Result<Outcome> {
        self.attention = ATTENTION;
        match socket::send(&self.links[connection.0 as usize].socket, pieces, None) {
            Ok(()) => Ok(Outcome::Done),
            Err(Errno::AGAIN | Errno::INTR) => Ok(Outcome::Busy),
            Err(Errno::PIPE | Errno::CONNRESET) => Err(gone()),
            Err(error) => Err(Error::system("send", error)),
        }
    }

    fn progress(&mut self, housekeeping: bool, events: &mut Events<'_>) -> Result<u32> {
        let mut count = if self.regions.is_empty() {
            0
        } else {
            self.help()
        };
        if housekeeping || self.attention > 0 {
            let news = self.poll_sockets(Some(events));
            self.attention = if news > 0 {
                ATTENTION
            } else {
                self.attention.saturating_sub(1)
            };
            count += news;
        }
        for place in (0..self.waiting.len()).rev() {
            if let Some((token, result)) = self.finish(self.waiting[place]) {
                events.completed(token, result.as_ref().map(|()| 0));
                let index = self.waiting.swap_remove(place);
                self.retire(index);
                count += 1;
            }
        }
        Ok(count)
    }

    unsafe fn register(&mut self, region: &Region, access: u32) -> Result<Registration> {
        let length = region.length * u64::from(access & ACCESS_REMOTE_READ != 0);
        let (value, word) = (random(), Box::new(AtomicU64::new(0)));
        word.store(value, SeqCst);
        let key: Key = [region.base, length, word.as_ptr() as u64, value];
        let id = self.regions.insert((region.base, length, word));
        Ok(Registration::new(id as u64, key.as_bytes()))
    }

    fn deregister(&mut self, registration: u64) {
        if let Some((.., word)) = self.regions.try_remove(registration as usize) {
            // Only peers read it, so the compiler must not take the store for dead.
            std::hint::black_box(&*word).store(0, SeqCst);
            // Pairs with the fence in `finish`.
            fence(SeqCst);
        }
    }

    unsafe fn get(&mut self, connection: Connection, wish: &Transfer<'_>) -> Result<Outcome> {
        let covers =
            |key: &Key| Region::host(key[0], key[1]).contains(wish.remote, wish.length as u64);
        let key = Key::read_from_bytes(wish.key).ok().filter(covers);
        let key =
            key.ok_or_else(|| Error::new(Status::ACCESS, "the key does not cover the range"))?;
        let (index, link) = (
            connection.0 as usize,
            &mut self.links[connection.0 as usize],
        );
        let peer = link
            .peer
            .as_ref()
            .filter(|_| link.cookie.is_some())
            .ok_or_else(gone)?;
        let state = peer.page.job(!peer.is_caller).state.load(SeqCst);
        if state == 0 && link.made_at.elapsed() > PATIENCE {
            let message =
                "the peer is too busy, or too short of descriptors, to accept a connection";
            return Err(Error::new(Status::UNREACHABLE, message));
        }
        if link.get.is_some() || state != OPEN {
            self.attention = self.attention.max(u32::from(link.get.is_none()));
            return Ok(Outcome::Busy);
        }
        let (local, remote) = (wish.local.expose_provenance(), wish.remote as usize);
        let (whole, job) = (
            Span {
                local,
                remote,
                length: wish.length,
            },
            peer.page.job(peer.is_caller),
        );
        let (mut taken, mut is_intact) = (0, faults::are_caught());
        job.post(whole);
        while taken < job::MOST_PIECES && job.claim(false).is_some() {
            let piece = job::piece(whole, taken);
            // SAFETY: the caller lends the buffer, and the host asks for no more than `MAX_GET`.
            is_intact =
                is_intact && unsafe { self.attachments.copy(peer.owner, whole, piece, false) };
            taken += 1;
        }
        let token = wish.token;
        link.get = Some(Get {
            token,
            whole,
            key,
            taken,
            is_intact,
        });
        // The host would follow a get of the greatest length with the next at once.
        let finished = (whole.length < MAX_GET).then(|| self.finish(index));
        let Some((_, result)) = finished.flatten() else {
            self.waiting.push(index);
            return Ok(Outcome::Pending);
        };
        result.map(|()| Outcome::Done)
    }
}

impl Drop for XpmemTransport {
    fn drop(&mut self) {
        for index in Vec::from_iter(self.links.iter().map(|(index, _)| index)) {
            self.disconnect(Connection(index as u64));
        }
        while let Some(&index) = self.waiting.last() {
            if self.finish(index).is_some() {
                self.waiting.pop();
                self.retire(index);
            } else {
                self.poll_sockets(None);
                std::thread::sleep(Duration::from_micros(50));
            }
        }
        (Vec::from_iter(self.regions.iter().map(|(id, _)| id as u64)).into_iter())
            .for_each(|id| self.deregister(id));
    }
}
