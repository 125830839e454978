//! What depends on the clock or on rare events: keepalives, incidents and time-outs.

use std::time::{Duration, Instant};

use memlane_plugin_api::{Error, LogLevel, Result, Status};

use super::initiators::dynamic;
use super::{VerbsTransport, polling};
use crate::credits::Notice;
use crate::link::{SETTLING, State};
use crate::nic::Incident;
use crate::poller::{COMPLETIONS, INCIDENTS, RING, TIMER};
use crate::report::Report;
use crate::sys::*;

impl VerbsTransport {
    pub(super) fn check_by(&mut self, when: Instant) {
        self.next_check = Some(self.next_check.map_or(when, |next| next.min(when)));
    }

    pub(super) fn slots(&self) -> Vec<usize> {
        self.links.iter().map(|(slot, _)| slot).collect()
    }

    pub(super) fn port_is_active(&self) -> bool {
        let port = self.device.port(self.port.number);
        port.is_ok_and(|port| port.state == IBV_PORT_ACTIVE)
    }

    pub(super) fn look_at_port(&mut self) {
        let active = self.port_is_active();
        // Events can come twice, so only the state counts.
        if active != self.outage.is_none() {
            let news = format!(
                "the port {} is {}",
                self.port.name(),
                if active { "up" } else { "down" }
            );
            self.plugin.host.log(LogLevel::INFO, &news);
            self.outage = (!active).then(|| Error::new(Status::PEER_FAILED, news));
        }
        if let Some(error) = self.outage.clone() {
            self.slots()
                .into_iter()
                .for_each(|slot| self.fail(slot, error.clone()));
        }
    }

    fn take_incidents(&mut self) -> Result<()> {
        while let Some(incident) = self.device.next_incident() {
            match incident {
                Incident::QueuePair { number, access } => {
                    let cause = if access {
                        "the peer used a key that is no longer valid"
                    } else {
                        "the NIC stopped the connection"
                    };
                    if let Some(&slot) = self.by_number.get(&number) {
                        self.fail(slot, Error::new(Status::PEER_FAILED, cause));
                    }
                    if number == self.datagrams.pair.number {
                        self.datagrams.broken = true;
                        self.check_by(Instant::now());
                    }
                }
                Incident::Port(number) if number == self.port.number => self.look_at_port(),
                Incident::Fatal => {
                    return Err(Error::new(
                        Status::DEVICE,
                        format!("the device {} has failed", self.port.device),
                    ));
                }
                Incident::Port(_) | Incident::Other => {}
            }
        }
        Ok(())
    }

    pub(super) fn take_events(&mut self) -> Result<()> {
        for source in self.poller.ready() {
            match source {
                COMPLETIONS => drop(self.completions.acknowledge()),
                RING => {
                    if let Some(mlx5) = &mut self.mlx5 {
                        mlx5.ring.events = mlx5
                            .ring
                            .events
                            .wrapping_add(mlx5.completions.acknowledge());
                    }
                }
                INCIDENTS => self.take_incidents()?,
                TIMER => {}
                slot => self.fail(
                    slot as usize,
                    Error::new(Status::PEER_FAILED, "the peer's process has ended"),
                ),
            }
        }
        Ok(())
    }

    /// Handles whatever is in the completion queues now.
    fn drain(&mut self, events: &mut impl Report) -> Result<u32> {
        let mut count = 0;
        self.datagrams_due = true;
        for _ in 0..2 * self.most_completions / polling::AT_ONCE {
            match self.poll(events)? {
                0 => break,
                handled => count += handled,
            }
        }
        Ok(count)
    }

    pub(super) fn keep_house(&mut self, events: &mut impl Report) -> Result<u32> {
        self.counters.publish();
        self.take_events()?;
        let now = Instant::now();
        if self.next_check.take_if(|next| *next <= now).is_none() {
            self.datagrams_due = true;
            return if self.mlx5.is_some() {
                self.poll(events)
            } else {
                Ok(0)
            };
        }
        // Whatever had arrived by now is handled before a link is judged or buried.
        let mut count = self.drain(events)?;
        let live = self.live;
        if self.datagrams.broken && self.datagrams.restart().is_err() {
            self.check_by(now + Duration::from_secs(1));
        }
        let keepalive = self.next_keepalive <= now;
        if keepalive {
            self.next_keepalive = now
                + (self.plugin.settings.peer_timeout / 8).clamp(SETTLING, Duration::from_secs(4));
        }
        for slot in self.slots() {
            count += self.check(slot, now, keepalive, events);
        }
        if self.live < live && self.mlx5.is_some() {
            // The library leaves a dead queue pair's entries in a ring, and its number can be reused.
            count += self.drain(events)?;
            dynamic(&mut self.mlx5).map_or(Ok(()), |dynamic| dynamic.recover())?;
        }
        if self.live > 0 {
            self.check_by(self.next_keepalive);
        }
        Ok(count + self.report_owed(events))
    }

    fn check(
        &mut self,
        slot: usize,
        now: Instant,
        keepalive: bool,
        events: &mut impl Report,
    ) -> u32 {
        let deadline = match &self.links[slot].state {
            State::Ending(when, error) if *when <= now => {
                self.bury(slot, error.clone(), events);
                return 1;
            }
            State::Open if keepalive => {
                if !self.queue_keepalive(slot) {
                    self.keep_alive(slot);
                }
                return 0;
            }
            State::Open | State::Failed(_) => return 0,
            State::Dialing(dial) => dial.deadline,
            &State::Answered(deadline)
            | &State::Closing { deadline, .. }
            | &State::Ending(deadline, _) => deadline,
        };
        if deadline > now {
            self.redial(slot, now);
            self.check_by(deadline);
            return 0;
        }
        if matches!(self.links[slot].state, State::Closing { .. }) {
            return self.check_closing(slot, now);
        }
        let cause = "the peer did not answer within MEMLANE_VERBS_CONNECT_TIMEOUT; it has ended, made no progress, or is on another fabric";
        self.fail(slot, Error::new(Status::PEER_FAILED, cause));
        1
    }

    pub(super) fn keep_alive(&mut self, slot: usize) {
        if !self.admits_notice(slot) {
            return;
        }
        let link = &mut self.links[slot];
        let returned = link.credits.surplus(&self.pool);
        if !std::mem::take(&mut link.busy) && returned > 0 {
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
