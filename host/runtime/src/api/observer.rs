//! The part of housekeeping that serves the operator: it answers `memlane inspect`, notes how long requests
//! have been pending, and warns of a send that is held. No message passes through any of it.

use std::time::Duration;

use super::worker::{Inner, Worker};
use crate::clock::coarse_now;
use crate::config::Settings;
use crate::identity::Launch;
use crate::inspect::{Mailbox, Report, State};
use crate::log::{self, log};
use crate::memory::reserve::check_memory;
use crate::protocol::Stalls;

/// How often a worker looks for a question. One that was woken by it polls until then.
const LOOK_INTERVAL: Duration = Duration::from_millis(25);
/// The time between two reviews of its requests. It grows with their number, which keeps the cost
/// below a hundredth of the time.
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);
const PER_ENTRY: Duration = Duration::from_micros(2);
/// So few requests are reviewed before every sleep.
const FEW: usize = 64;
/// A report of the greatest size fits in this.
const REPORT_MEMORY: usize = 8 << 20;

pub(super) struct Observer {
    mailbox: Option<Mailbox>,
    stalls: Stalls,
    next_look: Duration,
    next_review: Duration,
    next_review_before_sleep: Duration,
}

impl Observer {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            mailbox: None,
            stalls: Stalls::new(settings.duration("stall_warning")),
            next_look: Duration::ZERO,
            next_review: Duration::ZERO,
            next_review_before_sleep: Duration::ZERO,
        }
    }
}

impl Worker {
    /// A worker that cannot have a mailbox goes without.
    pub(super) fn open_mailbox(&mut self) {
        let inner = &mut **self.0;
        match Mailbox::new() {
            Ok(mut mailbox) if inner.sleep.watch(mailbox.doorbell()).is_ok() => {
                mailbox.write(inner.report(State::default()));
                inner.observer.mailbox = Some(mailbox);
            }
            Ok(_) => {}
            Err(error) => log!(INFO, "a worker cannot be inspected: {error}"),
        }
    }
}

impl Inner {
    #[inline]
    pub(super) fn observe(&mut self, now: Duration) {
        if now >= self.observer.next_look {
            self.look(now);
        }
    }

    #[cold]
    #[inline(never)]
    fn look(&mut self, now: Duration) {
        self.observer.next_look = now + LOOK_INTERVAL;
        // The descriptors are the parent's.
        if self.origin.is_forked() {
            return;
        }
        if now >= self.observer.next_review {
            let interval = self.review_interval();
            self.observer.next_review = now + interval;
            self.engine.core_mut().requests.note_ages(now);
            self.observer.stalls.review(&mut self.engine, now, interval);
        }
        let mailbox = self.observer.mailbox.as_mut();
        if mailbox.is_some_and(Mailbox::was_asked) && check_memory(REPORT_MEMORY, "report").is_ok()
        {
            self.engine.core_mut().requests.note_ages(now);
            let report = self.report(self.engine.survey(now));
            if let Some(mailbox) = &mut self.observer.mailbox {
                mailbox.write(report);
            }
        }
    }

    fn review_interval(&self) -> Duration {
        let entries = self.engine.core().table_sizes();
        REVIEW_INTERVAL + PER_ENTRY * entries.try_into().unwrap_or(u32::MAX)
    }

    /// Notes the requests that the worker sleeps on, and returns how long it may sleep.
    pub(super) fn observe_before_sleep(&mut self) -> Option<Duration> {
        let (now, interval) = (coarse_now(), self.review_interval());
        let (observer, requests) = (&mut self.observer, &mut self.engine.core_mut().requests);
        let mut longest = None;
        if requests.len() == 0 {
            return None;
        } else if requests.peak() <= FEW || now >= observer.next_review_before_sleep {
            observer.next_review_before_sleep = now + interval;
            requests.note_ages(now);
        } else {
            longest = Some(interval);
        }
        longest.or(observer
            .stalls
            .needs_reviews(&self.engine)
            .then_some(interval))
    }

    fn report(&self, state: State) -> Report {
        let core = self.engine.core();
        let (address, mut counters) = (core.address.contents(), self.context.counters());
        counters.retain(|_, &mut count| count != 0);
        let mut notes = self.unavailable.clone();
        if core.is_short_of_memory() {
            notes.push("it is short of memory, so its senders get no credit".into());
        }
        for lane in (core.lane_info.iter()).filter(|lane| !lane.info.note.as_str().is_empty()) {
            notes.push(format!("{}: {}", lane.label(), lane.info.note.as_str()));
        }
        for (count, text) in log::recent() {
            match count {
                _ if self.unavailable.contains(&text) => {}
                1 => notes.push(text),
                _ => notes.push(format!("{text} (the last of {count} like it)")),
            }
        }
        Report {
            serial: 0,
            doorbell: (0, 0),
            process: address.process.clone(),
            job: Launch::get().map(|launch| launch.job),
            worker: core.address.worker_name(),
            context: crc32fast::hash(&address.context),
            lanes: core.lane_info.iter().map(|lane| lane.label()).collect(),
            counters,
            notes,
            state,
        }
    }
}
