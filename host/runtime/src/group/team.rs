//! The ranks that one plan involves here: how they agree on it, and how they leave it.
//!
//! A plan fails once and for good, and tells its neighbours why, which then fail in turn.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::hub::{Hub, Pace};
use super::office::{Office, Topic};
use crate::{Error, ErrorKind, Result};

/// How long the end of a plan waits for anything that it needs from others.
pub const LINGER: Duration = Duration::from_secs(2);

/// Starts the cause of a failure that came from another rank, so that it is passed on unchanged.
const PASSED_ON: &str = "a neighbour failed: ";

pub struct Team {
    pub hub: Arc<Hub>,
    pub number: u32,
    others: Vec<usize>,
    failure: OnceLock<Error>,
    /// Set once this rank has left, to whether the others were told.
    farewell: OnceLock<bool>,
}

/// A rank that takes no further part.
pub enum Departure {
    /// It failed, so what it has sent cannot be trusted.
    Failed(Error),
    /// It left or died. What it had sent before is good.
    Gone(Error),
}

impl Departure {
    pub fn into_error(self) -> Error {
        let (Self::Failed(error) | Self::Gone(error)) = self;
        error
    }
}

impl Team {
    pub fn new(hub: &Arc<Hub>, ranks: impl Iterator<Item = usize>) -> Self {
        let mut others = Vec::from_iter(ranks.filter(|&rank| rank != hub.rank && rank < hub.size));
        others.sort_unstable();
        others.dedup();
        hub.free_released();
        Self {
            number: hub.lock().open(others.clone()),
            hub: hub.clone(),
            others,
            failure: OnceLock::new(),
            farewell: OnceLock::new(),
        }
    }

    pub fn topic(&self, step: u32) -> Topic {
        Topic {
            plan: self.number,
            step,
        }
    }

    /// Sends each rank its note, and returns theirs in the same order.
    pub fn swap<T: Serialize + DeserializeOwned>(
        &self,
        step: u32,
        notes: impl IntoIterator<Item = (usize, T)>,
    ) -> Result<Vec<T>> {
        let (topic, mut ranks) = (self.topic(step), Vec::new());
        for (rank, note) in notes {
            let bytes = postcard::to_allocvec(&note).expect("plain data can be encoded");
            self.hub.lock().send(topic, rank, bytes)?;
            ranks.push(rank);
        }
        self.hub.wait(Pace::default(), &mut || {
            let (office, mut is_done) = (self.hub.lock(), true);
            for &rank in &ranks {
                if office.note(topic, rank).is_none() || office.is_sending(topic, rank) {
                    let departure = self.departure(&office, rank);
                    departure.map_or(Ok(()), |departure| Err(departure.into_error()))?;
                    is_done = false;
                }
            }
            Ok(is_done)
        })?;
        let mut office = self.hub.lock();
        let read = |rank| {
            let note = office.take_note(topic, rank).unwrap_or_default();
            postcard::from_bytes(&note).map_err(|_| malformed(rank))
        };
        ranks.into_iter().map(read).collect()
    }

    pub fn departure(&self, office: &Office, rank: usize) -> Option<Departure> {
        let error = |message| Error::new(ErrorKind::PeerFailed, message);
        Some(match office.note(Topic::farewell(self.number), rank) {
            None => Departure::Gone(office.death(rank)?),
            Some([]) => Departure::Gone(error(format!("rank {rank} has destroyed its side"))),
            Some(cause) => {
                let cause = String::from_utf8_lossy(cause);
                Departure::Failed(error(format!("{PASSED_ON}{cause}")))
            }
        })
    }

    /// Why a rank that is known to have left did so. Its farewell may still be on its way.
    #[cold]
    pub fn last_words(&self, rank: usize) -> Error {
        self.linger(&[rank], |office, rank| {
            self.departure(office, rank).is_some()
        });
        let departure = self.departure(&self.hub.lock(), rank);
        let unknown = || Error::new(ErrorKind::PeerFailed, format!("rank {rank} has failed"));
        departure.map_or_else(unknown, Departure::into_error)
    }

    #[inline(always)]
    pub fn health(&self) -> Result<()> {
        self.failure
            .get()
            .map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Ends the plan, unless it has failed before. Returns the first cause.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        let error = self.failure.get_or_init(|| error).clone();
        self.leave();
        error
    }

    /// Tells the others that this rank has left, and why if it has failed.
    pub fn leave(&self) {
        self.farewell.get_or_init(|| {
            let cause = self.failure.get().map_or(String::new(), |error| {
                let passed_on = error.message().strip_prefix(PASSED_ON);
                passed_on.map_or_else(|| format!("on rank {}, {error}", self.hub.rank), Into::into)
            });
            let mut office = self.hub.lock();
            for &rank in &self.others {
                let _ = office.send(Topic::farewell(self.number), rank, cause.clone().into());
            }
            drop(office);
            if !cause.is_empty() {
                self.hub.deliver(Topic::farewell(self.number), &self.others);
            }
            true
        });
    }

    /// Leaves without a word, for a plan on which no note was ever sent.
    pub fn slip_away(&self) {
        self.farewell.get_or_init(|| false);
    }

    /// Waits a short while for `is_done` to hold for each of the ranks.
    pub fn linger(&self, ranks: &[usize], is_done: impl Fn(&Office, usize) -> bool) {
        let pace = Pace {
            limit: Some(LINGER),
            ..Pace::default()
        };
        let _ = self.hub.wait(pace, &mut || {
            let office = self.hub.lock();
            Ok(ranks.iter().all(|&rank| is_done(&office, rank)))
        });
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if self.hub.is_inherited() {
            return;
        }
        self.leave();
        (self.hub.lock()).close(self.number, self.farewell.get() == Some(&true));
        let notes = [Topic::farewell(self.number), Topic::receipt(self.number)];
        self.linger(&self.others, |office, rank| {
            !office.keeps_exported(self.number)
                && !notes.iter().any(|&note| office.is_sending(note, rank))
        });
        self.hub.free_released();
    }
}

#[cold]
pub fn malformed(rank: usize) -> Error {
    let message = format!("rank {rank} broke the protocol: it sent a malformed note");
    Error::new(ErrorKind::PeerFailed, message)
}
