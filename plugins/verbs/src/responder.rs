//! Answers for a context's workers on one port while they are busy. A NIC acknowledges nothing on
//! an unreliable queue pair, so only this thread lets a peer without a link tell a busy worker from
//! a dead one. It sleeps unless it is asked, and touches nothing of the workers'.

use std::collections::{HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use memlane_plugin_api::{Error, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use zerocopy::{FromBytes, IntoBytes};

use crate::channels::packet::{Header, Kind, Ping};
use crate::datagrams::{Datagrams, Target};
use crate::nic::Device;
use crate::paths::Paths;

/// The smallest MTU.
const SIZE: usize = 256;
const RECEIVES: usize = 256;
/// How many destroyed workers it can still say that of.
const REMEMBERED: usize = 1024;

#[derive(Default)]
struct Workers {
    /// By their `Address::name`, whether they live.
    known: HashMap<u64, bool>,
    destroyed: VecDeque<u64>,
}

pub struct Responder {
    pub queue_pair: u32,
    workers: Arc<Mutex<Workers>>,
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
    owner: u32,
}

/// A worker lives until this is dropped.
pub struct Enrolment(Arc<Responder>, u64);

fn lock(workers: &Mutex<Workers>) -> MutexGuard<'_, Workers> {
    workers.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Responder {
    pub fn start(device: &str, paths: &Paths) -> Result<Arc<Self>> {
        let failed = |error: std::io::Error| Error::system("start the RDMA responder", error);
        // A device of its own keeps its events from the workers', and outlives them.
        let mut datagrams = Datagrams::new(&Device::open(device)?, paths, SIZE, RECEIVES)?;
        datagrams.grow(crate::buffers::allowance() / 16);
        let stop = eventfd(0, EventfdFlags::CLOEXEC).map_err(|error| failed(error.into()))?;
        let (stop, workers) = (Arc::new(stop), Arc::<Mutex<Workers>>::default());
        let (queue_pair, own) = (
            datagrams.number(),
            (paths.clone(), stop.clone(), workers.clone()),
        );
        let body = move || serve(datagrams, &own.0, &own.1, &own.2);
        let thread = memlane_plugin_api::process::thread::spawn("memlane-verbs", body);
        Ok(Arc::new(Self {
            queue_pair,
            workers,
            stop,
            thread: Some(thread.map_err(failed)?),
            owner: std::process::id(),
        }))
    }

    /// False in a forked child, which has neither the thread nor a usable lock.
    fn is_ours(&self) -> bool {
        self.owner == std::process::id()
    }

    pub fn enrol(self: &Arc<Self>, name: u64) -> Enrolment {
        lock(&self.workers).known.insert(name, true);
        Enrolment(self.clone(), name)
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        if self.0.is_ours() {
            let mut workers = lock(&self.0.workers);
            workers.known.insert(self.1, false);
            workers.destroyed.push_back(self.1);
            if workers.destroyed.len() > REMEMBERED
                && let Some(oldest) = workers.destroyed.pop_front()
            {
                workers.known.remove(&oldest);
            }
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.is_ours() && rustix::io::write(&self.stop, &1_u64.to_ne_bytes()).is_ok() {
            thread.map(JoinHandle::join);
        } else {
            std::mem::forget(thread);
        }
    }
}

fn serve(mut datagrams: Datagrams, paths: &Paths, stop: &OwnedFd, workers: &Mutex<Workers>) {
    let mut bytes = Vec::with_capacity(SIZE);
    loop {
        datagrams.acknowledge();
        let is_sending = datagrams.reap();
        let is_sound = !datagrams.broken || datagrams.restart().is_ok();
        let limit = match datagrams.arm() {
            Ok(false) => Some(Duration::ZERO),
            Ok(true) if is_sound && !is_sending => None,
            _ => Some(Duration::from_secs(1)),
        };
        let fd = datagrams.fd();
        let mut fds = [
            PollFd::new(stop, PollFlags::IN),
            PollFd::new(&fd, PollFlags::IN),
        ];
        let limit = limit.and_then(|limit| limit.try_into().ok());
        let _ = poll(&mut fds, limit.as_ref());
        // A descriptor that has failed would never let it sleep again.
        if !fds[0].revents().is_empty() || !(fds[1].revents() - PollFlags::IN).is_empty() {
            return;
        }
        while datagrams.next(&mut bytes) {
            answer(&mut datagrams, paths, workers, &bytes);
        }
    }
}

fn answer(
    datagrams: &mut Datagrams,
    paths: &Paths,
    workers: &Mutex<Workers>,
    bytes: &[u8],
) -> Option<()> {
    let (header, body) = Header::read_from_prefix(bytes).ok()?;
    let ping = Ping::read_from_bytes(body).ok()?;
    let lives = *lock(workers).known.get(&ping.worker.get())?;
    let target = Target {
        route: datagrams.route(paths.back_to(&ping.origin)?).ok()?,
        queue_pair: ping.origin.queue_pair.get(),
    };
    let kind = if lives { Kind::Alive } else { Kind::Destroyed };
    let answer = Header::new(header.channel.get(), kind, 0);
    datagrams.send(&target, answer.as_bytes(), &[]);
    Some(())
}
