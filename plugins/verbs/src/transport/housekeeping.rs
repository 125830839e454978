//! What depends on the clock or on rare events: keepalives, incidents, and how links end.

use std::time::{Duration, Instant};

use memlane_plugin_api::{Error, Events, LogLevel, Result, Status};

use super::turns::dynamic;
use super::{VerbsTransport, polling};
use crate::credits::Notice;
use crate::link::{SETTLING, State};
use crate::nic::Incident;
use crate::poller::{COMPLETIONS, INCIDENTS, RING, TIMER};
use crate::report::Report;
use crate::sys::*;
use crate::wire::Wire;

/// The longest wait for the acknowledgement of a closed connection's last messages.
const LINGER: Duration = Duration::from_secs(10);

impl VerbsTransport {
    pub(super) fn check_by(&mut self, when: Instant) {
        self.next_check = Some(self.next_check.map_or(when, |next| next.min(when)));
    }

    /// Stops a link's queue pair, and begins its end.
    #[cold]
    pub(super) fn fail(&mut self, slot: usize, error: Error) {
        if !self.wind_down(slot, error) {
            return;
        }
        // If this fails, the device is lost and has stopped anyway.
        let _ = match (&self.links[slot].wire, dynamic(&mut self.card)) {
            (Wire::Dynamic(route), Some(dynamic)) => route.initiator.map_or(Ok(()), |held| {
                dynamic.initiators[held]
                    .pair
                    .modify(IBV_QPS_ERR, 0, &ibv_qp_attr::ZERO)
            }),
            (wire, _) => wire.modify(IBV_QPS_ERR, 0, &ibv_qp_attr::ZERO),
        };
    }

    /// False if the link was ending already.
    #[cold]
    pub(super) fn wind_down(&mut self, slot: usize, error: Error) -> bool {
        if self.batch.link == slot {
            self.flush();
        }
        let link = &mut self.links[slot];
        if matches!(link.state, State::Ending(..) | State::Failed(_)) {
            return false;
        }
        if let Some(process) = link.process.take() {
            self.poller.remove(&process);
        }
        let when = Instant::now() + SETTLING;
        link.state = State::Ending(when, error);
        self.close_door(slot, true);
        self.spare_initiator(slot);
        self.check_by(when);
        true
    }

    /// The host is done with a link.
    pub(super) fn hang_up(&mut self, slot: usize) {
        self.flush();
        let Some(link) = self.links.get_mut(slot) else {
            return;
        };
        (link.cookie, link.unconfirmed) = (None, false);
        match link.state {
            State::Open => {
                link.state = State::Closing {
                    deadline: Instant::now() + LINGER,
                    said_farewell: false,
                };
                self.close_door(slot, false);
                self.list_for_notice(slot);
                self.send_notices();
                if let Err(error) = self.links[slot].wire.refuse_reads() {
                    self.fail(slot, error);
                }
            }
            State::Dialing(_) | State::Answered(_) => self.fail(
                slot,
                Error::new(Status::CANCELLED, "the connection was closed"),
            ),
            State::Failed(_) => drop(self.links.remove(slot)),
            State::Closing { .. } | State::Ending(..) => {}
        }
    }

    /// Destroys the queue pair of a link that has settled, and only then fails its work.
    fn bury(&mut self, slot: usize, error: Error, events: &mut impl Report) {
        let link = &mut self.links[slot];
        let wire = std::mem::replace(&mut link.wire, Wire::Gone);
        for number in wire.numbers().into_iter().flatten() {
            self.by_number.remove(&number);
        }
        if let (Wire::Dynamic(route), Some(dynamic)) = (&wire, dynamic(&mut self.card)) {
            route
                .initiator
                .into_iter()
                .for_each(|held| dynamic.take_back(held));
        }
        drop(wire);
        if let Some(name) = link.dialer_link {
            self.answered.remove(&(link.peer_tag, name));
        }
        link.state = State::Failed(error.clone());
        link.credits.release(u32::MAX, &mut self.pool);
        let (cookie, culprit) = (link.cookie, link.culprit);
        self.live -= 1;
        self.share_credits();
        self.listed.retain(|&other| other != slot);
        self.end_tagged(slot, &error, events);
        while !self.links[slot].work.is_empty() {
            let refused = culprit == Some((self.links[slot].retired, IBV_WC_REM_ACCESS_ERR));
            let refusal = refused.then(|| Error::new(Status::ACCESS, error.message()));
            self.retire(slot, refusal.as_ref().or(Some(&error)), Some(events));
        }
        match cookie {
            Some(cookie) => events.failed(cookie, &error),
            None => drop(self.links.remove(slot)),
        }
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

    fn take_events(&mut self) -> Result<()> {
        for source in self.poller.ready() {
            match source {
                COMPLETIONS => drop(self.completions.acknowledge()),
                RING => {
                    if let Some(card) = &mut self.card {
                        card.ring.events = card
                            .ring
                            .events
                            .wrapping_add(card.completions.acknowledge());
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
            return if self.card.is_some() {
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
        if self.live < live && self.card.is_some() {
            // The library leaves a dead queue pair's entries in a ring, and its number can be reused.
            count += self.drain(events)?;
            dynamic(&mut self.card).map_or(Ok(()), |dynamic| dynamic.recover())?;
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
        let cause = match self.links[slot].state {
            State::Closing { .. } => {
                "the peer did not acknowledge the closed connection's last requests"
            }
            _ => {
                "the peer did not answer within MEMLANE_VERBS_CONNECT_TIMEOUT; it has ended, made no progress, or is on another fabric"
            }
        };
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

    /// Closes every link, and waits a bounded time for the peers' NICs to have all messages.
    pub(super) fn linger(&mut self) {
        self.slots().into_iter().for_each(|slot| self.hang_up(slot));
        let deadline = Instant::now() + LINGER;
        let closing = |this: &Self| {
            this.links
                .iter()
                .any(|(_, link)| matches!(link.state, State::Closing { .. }))
        };
        while closing(self) && Instant::now() < deadline {
            self.round += 1;
            match self
                .take_events()
                .and_then(|()| self.poll_into(None::<&mut Events<'_>>))
            {
                Ok(0) => {
                    self.reclaim_initiators();
                    std::thread::sleep(Duration::from_micros(200));
                }
                Ok(_) => {}
                Err(_) => return,
            }
        }
    }
}
