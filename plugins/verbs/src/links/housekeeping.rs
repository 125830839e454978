//! What depends on the clock or on rare events: keepalives, incidents and time-outs.

use std::time::{Duration, Instant};

use memlane_plugin_api::{Error, Result, Status};

use super::ending::{STALL, closed};
use super::initiators::dynamic;
use super::link::{SETTLING, State};
use super::{Links, polling};
use crate::credits::Notice;
use crate::report::Report;
use crate::sys::*;

impl Links {
    pub(super) fn check_by(&mut self, when: Instant) {
        self.next_check = Some(self.next_check.map_or(when, |next| next.min(when)));
    }

    pub(super) fn slots(&self) -> Vec<usize> {
        self.links.iter().map(|(slot, _)| slot).collect()
    }

    pub fn next_check(&self) -> Option<Instant> {
        self.next_check
    }

    pub fn port_is_active(&self) -> bool {
        let port = self.device.port(self.paths.port);
        port.is_ok_and(|port| port.state == IBV_PORT_ACTIVE)
    }

    /// The NIC has stopped a queue pair.
    pub fn take_incident(&mut self, number: u32, is_for_access: bool) {
        let cause = match is_for_access {
            true => "the peer used a key that is no longer valid",
            false => "the NIC stopped the connection",
        };
        if let Some(&slot) = self.by_number.get(&number) {
            self.fail(slot, Error::new(Status::PEER_FAILED, cause));
        }
    }

    /// Handles whatever is in the completion queue now.
    pub fn drain(&mut self, events: &mut impl Report) -> Result<u32> {
        let mut count = 0;
        for _ in 0..2 * self.most_completions / polling::AT_ONCE {
            match self.poll(events)? {
                0 => break,
                handled => count += handled,
            }
        }
        Ok(count)
    }

    /// Does what is due. Call `drain` first, and after `now` was read.
    pub fn check(&mut self, now: Instant, events: &mut impl Report) -> Result<u32> {
        if self.next_check.take_if(|next| *next <= now).is_none() {
            return Ok(0);
        }
        let (mut count, live) = (0, self.links.len());
        let keepalive = self.next_keepalive <= now;
        if keepalive {
            self.next_keepalive = now
                + (self.plugin.settings.peer_timeout / 8).clamp(SETTLING, Duration::from_secs(4));
        }
        for slot in self.slots() {
            count += self.check_link(slot, now, keepalive, events);
        }
        if self.links.len() < live && self.mlx5.is_some() {
            // The library leaves a dead queue pair's entries in a ring, and its number can be reused.
            count += self.drain(events)?;
            dynamic(&mut self.mlx5).map_or(Ok(()), |dynamic| dynamic.recover())?;
        }
        self.send_notices();
        if !self.links.is_empty() {
            self.check_by(self.next_keepalive);
        }
        Ok(count + self.report_owed(events))
    }

    fn check_link(
        &mut self,
        slot: usize,
        now: Instant,
        keepalive: bool,
        events: &mut impl Report,
    ) -> u32 {
        let link = &self.links[slot];
        // With both sides' last heard, only an acknowledgement can be missing.
        let given_up = link.said_last.filter(|_| link.heard_last);
        match (&link.state, given_up.map(|said| said + STALL)) {
            (State::Ending(when, error), _) if *when <= now => {
                self.bury(slot, error.clone(), events);
                return 1;
            }
            (&State::Closing { deadline, .. }, _) if deadline <= now => {
                return self.check_closing(slot, now);
            }
            (State::Open, Some(deadline)) if deadline <= now => self.fail(slot, closed()),
            (&State::Closing { deadline, .. } | &State::Ending(deadline, _), _)
            | (State::Open, Some(deadline)) => self.check_by(deadline),
            (State::Open, None) if keepalive => match self.queue_keepalive(slot) {
                true => {}
                false => self.keep_alive(slot),
            },
            _ => {}
        }
        0
    }

    pub(super) fn keep_alive(&mut self, slot: usize) {
        if !self.admits_notice(slot) {
            return;
        }
        let link = &mut self.links[slot];
        let returned = link.credits.surplus(&self.pool);
        if !std::mem::take(&mut link.busy) && returned > 0 && !link.is_retiring {
            link.credits.available -= returned;
            self.send_notice(Notice {
                returned,
                ..Notice::default()
            });
        } else if link.work.len() <= link.unsignalled as usize {
            // Nothing else is waiting for an acknowledgement that this side would hear of.
            self.send_keepalive();
        }
    }
}
