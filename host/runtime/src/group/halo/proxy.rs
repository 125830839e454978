//! The thread behind a stream-ordered plan. It sends what the stream has staged, opens the gate
//! when the puts are done, and releases the stream when the plan fails. It never calls a driver, so
//! nothing that the application waits for can stop it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::links::Links;
use super::puts::Puts;
use super::round::Round;
use crate::group::waiting::Pace;
use crate::{Error, ErrorKind, Result};

/// With only mapped neighbours the streams need no help, and it looks for failures this often.
const WATCH: Duration = Duration::from_millis(10);
/// How often the flags of a failed plan are raised again.
const RELEASE: Duration = Duration::from_micros(500);

struct State {
    links: Arc<Links>,
    /// The last rounds whose start and whose wait are in the stream, or about to be. `unpark`
    /// orders the stores before the thread's loads.
    started: AtomicU32,
    awaited: AtomicU32,
    is_stopping: AtomicBool,
    /// Rounds whose puts are not posted yet.
    unsent: Mutex<VecDeque<Round>>,
}

pub struct Proxy {
    state: Arc<State>,
    thread: Option<JoinHandle<()>>,
}

impl Proxy {
    pub fn new(links: &Arc<Links>) -> Result<Self> {
        let state = Arc::new(State {
            links: links.clone(),
            started: AtomicU32::new(0),
            awaited: AtomicU32::new(0),
            is_stopping: AtomicBool::new(false),
            unsent: Mutex::new(VecDeque::with_capacity(256)),
        });
        links.team.comm.note_thread();
        let served = state.clone();
        let thread = crate::thread::spawn("memlane-halo", move || served.serve())
            .map_err(|error| Error::system("start a thread", error))?;
        Ok(Self {
            state,
            thread: Some(thread),
        })
    }

    pub fn started(&self, round: Round) {
        if self.state.links.puts.is_some() {
            self.state.unsent().push_back(round);
        }
        self.state.started.store(round.number, Ordering::Relaxed);
        self.wake_thread();
    }

    /// Comes before the waits are enqueued, so that none is ever left unreleased.
    pub fn awaiting(&self, round: Round) {
        self.state.awaited.store(round.number, Ordering::Relaxed);
        self.wake_thread();
    }

    pub fn wake_thread(&self) {
        (self.thread.iter()).for_each(|thread| thread.thread().unpark());
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.is_stopping.store(true, Ordering::Relaxed);
        self.wake_thread();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl State {
    fn unsent(&self) -> MutexGuard<'_, VecDeque<Round>> {
        self.unsent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self) {
        let links = &*self.links;
        while !self.is_stopping.load(Ordering::Relaxed) {
            // It only tells whether the stream is through, and so orders nothing.
            let finished = links.header.finished.0.load(Ordering::Relaxed);
            if let Err(error) = links.team.health() {
                // The application's thread may be the one that failed, and not have got this far.
                links.fail(error);
                links.release();
                match finished < self.awaited.load(Ordering::Relaxed) {
                    true => thread::sleep(RELEASE),
                    false => thread::park(),
                }
            } else if finished >= self.started.load(Ordering::Relaxed) {
                thread::park();
            } else if let Err(error) = self.step()
                && !self.is_stopping.load(Ordering::Relaxed)
            {
                links.fail(error);
            }
        }
    }

    fn step(&self) -> Result<()> {
        let round = self.unsent().pop_front();
        match (&self.links.puts, round) {
            (Some(puts), Some(round)) => return self.carry(puts, round),
            (Some(_), None) => thread::park_timeout(WATCH),
            // Unlike parking, this spares each `start` a system call.
            (None, _) => thread::sleep(WATCH),
        }
        self.links.team.comm.lock().progress();
        self.watch()
    }

    fn watch(&self) -> Result<()> {
        if self.is_stopping.load(Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::Cancelled, "the plan was destroyed"));
        }
        self.links.team.health()?;
        self.links.watch(self.started.load(Ordering::Relaxed))
    }

    fn carry(&self, puts: &Puts, round: Round) -> Result<()> {
        let (comm, header) = (&self.links.team.comm, &self.links.header);
        let pace = Pace {
            is_silent: true,
            ..Pace::default()
        };
        let until = |is_done: &dyn Fn() -> Result<bool>| {
            comm.wait(
                pace,
                &mut || Ok(is_done()? || self.watch().map(|()| false)?),
            )
        };
        // Pairs with the stream's store, which follows its copies.
        until(&|| Ok(header.staged.0.load(Ordering::Acquire) >= round.number))?;
        // After a failure the stream runs on, and stages what must not be sent.
        self.links.team.health()?;
        for link in &self.links.mapped {
            self.links.audit_link(link, round)?;
        }
        puts.post(round)?;
        until(&|| puts.is_done(round))?;
        // Pairs with the stream's wait, after which it copies what has arrived.
        header.gate.0.store(round.number, Ordering::Release);
        Ok(())
    }
}
