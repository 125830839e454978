//! Idle peers cost nothing to poll, and a sleeping worker misses nothing.
//!
//! A ring that has been quiet is *parked*: it is no longer polled, and its producer is asked to
//! ring the worker's bell. A worker parks every ring before it sleeps.
//!
//! The producer looks at that request after each record without a fence. So a record that is
//! published at the very moment of parking may come without a bell, while it is still in the
//! producer's store buffer. That lasts microseconds at most. Housekeeping looks at every parked
//! ring, and a worker that has just parked one sets a timer to look once more.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use rustix::time::{Itimerspec, TimerfdTimerFlags, Timespec, timerfd_settime};

use crate::bulk::views;
use crate::layout::{BELL_SHIFT, PARKED};
use crate::link::{Link, Stage};
use crate::transport::ShmTransport;

/// Far longer than a store can take to become visible.
const GRACE: Duration = Duration::from_millis(1);
/// A parked ring is polled again after this many bells without a sleep.
const BELLS_TO_UNPARK: u8 = 4;
/// Polling this many rings costs less than their bells would.
const ALWAYS_POLLED: usize = 2;

#[derive(Default)]
pub struct Parking {
    pub is_parked: bool,
    /// It had a record since the last look for quiet rings.
    pub was_active: bool,
    bells: u8,
}

fn park(link: &mut Link, index: usize) {
    link.parking = Parking {
        is_parked: true,
        ..Parking::default()
    };
    link.incoming()
        .attention
        .0
        .fetch_or(PARKED | (index as u32 % u64::BITS) << BELL_SHIFT, SeqCst);
}

impl ShmTransport {
    #[inline]
    pub fn unpark(&mut self, index: usize) {
        let link = &mut self.links[index];
        if std::mem::take(&mut link.parking.is_parked) && link.stage.is_read() {
            link.incoming().attention.0.fetch_and(!PARKED, Relaxed);
            link.parking.was_active = true;
            self.polled.push(index);
        }
    }

    /// Polls the parked rings whose bit is in `bits`.
    #[inline(never)]
    pub fn poll_parked(
        &mut self,
        mut bits: u64,
        events: &mut memlane_plugin_api::Events<'_>,
    ) -> u32 {
        let mut count = 0;
        while bits != 0 {
            for index in
                (bits.trailing_zeros() as usize..self.links.capacity()).step_by(u64::BITS as usize)
            {
                if !self.links.get(index).is_some_and(|link| {
                    link.parking.is_parked && link.stage.is_read() && link.has_record()
                }) {
                    continue;
                }
                count += self.drain(index, events);
                let link = &mut self.links[index];
                link.parking.bells = link.parking.bells.saturating_add(1);
                if link.parking.bells >= BELLS_TO_UNPARK || link.has_record() {
                    self.unpark(index);
                }
            }
            bits &= bits - 1;
        }
        count
    }

    pub fn park_quiet_rings(&mut self) {
        if self.polled.len() <= ALWAYS_POLLED || self.last_parking.elapsed() < GRACE {
            return;
        }
        self.last_parking = Instant::now();
        self.polled.retain(|&index| {
            let link = &mut self.links[index];
            let stays =
                std::mem::take(&mut link.parking.was_active) || self.working.contains(&index);
            if !stays {
                park(link, index);
            }
            stays
        });
    }

    /// True if the worker may sleep.
    pub fn prepare_to_sleep(&mut self) -> bool {
        let has_work = |link: &Link| {
            link.has_record()
                || link.stage == Stage::Open && link.gets.can_advance()
                || link.trouble.is_some()
        };
        if self
            .polled
            .iter()
            .chain(&self.working)
            .any(|&index| self.links[index].stage.is_read() && has_work(&self.links[index]))
        {
            return false;
        }
        // Measured before the rings are looked at, so that the last look comes after the grace.
        let mut needs_timer =
            self.is_starved || !self.polled.is_empty() || self.last_parking.elapsed() < GRACE;
        if !self.polled.is_empty() {
            self.polled
                .drain(..)
                .for_each(|index| park(&mut self.links[index], index));
            self.last_parking = Instant::now();
        }
        self.sleeps += 1;
        self.hub.sleeping.0.store(self.sleeps, SeqCst);
        for (_, link) in self
            .links
            .iter()
            .filter(|(_, link)| link.waiting_at.is_some())
        {
            link.outgoing().wants_room.0.store(1, SeqCst);
        }
        // Pairs with the bell in `Link::ring_bell` and the fence in `Link::publish`.
        fence(SeqCst);
        let mut has_news = self.hub.bell.0.load(Relaxed) != 0;
        for (_, link) in &mut self.links {
            link.parking.bells = 0;
            if link.stage != Stage::Open {
                needs_timer |= !link.gets.is_empty();
                has_news |= link.stage.is_read() && has_work(link);
                continue;
            }
            if link.waiting_at.is_some() {
                link.refresh();
            }
            let has_room = link
                .waiting_at
                .take_if(|at| *at != link.producer.consumed())
                .is_some();
            has_news |= has_room || has_work(link) || link.serving.can_advance();
            needs_timer |= link.greeting.is_some();
        }
        if (needs_timer || !self.bulk.views.is_empty()) && !has_news {
            let after = if needs_timer { GRACE } else { views::AGE };
            let once = Itimerspec {
                it_interval: Timespec::default(),
                it_value: Timespec {
                    tv_sec: after.as_secs() as _,
                    tv_nsec: after.subsec_nanos() as _,
                },
            };
            return timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once).is_ok();
        }
        !has_news
    }
}
