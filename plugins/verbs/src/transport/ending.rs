//! How links end: by the host's wish, by the peer's, or by a failure.

use std::time::{Duration, Instant};

use memlane_plugin_api::{Error, Events, Status};
use zerocopy::FromZeros;

use super::VerbsTransport;
use super::initiators::dynamic;
use crate::handshake::{ABORT, Packet};
use crate::link::{SETTLING, State, Work};
use crate::report::Report;
use crate::sys::*;
use crate::wire::Wire;

/// A closing link is aborted when it has stalled for this long, since the host waits for its
/// completions. That fails only what has not succeeded yet.
const STALL: Duration = Duration::from_secs(1);
/// The longest that a closing transport waits for its links, and then for its datagrams.
const LINGER: Duration = Duration::from_secs(10);
const DATAGRAM_LINGER: Duration = Duration::from_secs(1);

fn closed_by_peer() -> Error {
    Error::new(Status::PEER_FAILED, "the peer closed the connection")
}

impl VerbsTransport {
    /// Stops a link's queue pair, and begins its end.
    #[cold]
    pub(super) fn fail(&mut self, slot: usize, error: Error) {
        if !self.wind_down(slot, error) {
            return;
        }
        // If this fails, the device is lost and has stopped anyway.
        let _ = match (&self.links[slot].wire, dynamic(&mut self.mlx5)) {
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
    fn wind_down(&mut self, slot: usize, error: Error) -> bool {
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

    /// The host sends no more on a link. It still gets what arrives until the link is buried.
    pub(super) fn shut_down(&mut self, slot: usize) {
        self.flush();
        let Some(link) = self.links.get_mut(slot) else {
            return;
        };
        match link.state {
            State::Open => {
                let deadline = Instant::now() + STALL;
                link.state = State::Closing {
                    deadline,
                    retired: link.retired,
                    said_farewell: false,
                };
                self.check_by(deadline);
                self.close_door(slot, false);
                self.list_for_notice(slot);
                self.send_notices();
                if let Err(error) = self.links[slot].wire.refuse_reads() {
                    self.fail(slot, error);
                }
            }
            State::Dialing(_) | State::Answered(_) => self.abort(slot),
            State::Closing { .. } | State::Ending(..) | State::Failed(_) => {}
        }
    }

    /// The host is done with a link.
    pub(super) fn hang_up(&mut self, slot: usize) {
        self.shut_down(slot);
        let Some(link) = self.links.get_mut(slot) else {
            return;
        };
        (link.cookie, link.unconfirmed) = (None, false);
        if matches!(link.state, State::Failed(_)) {
            self.links.remove(slot);
        }
    }

    /// Judges a closing link whose deadline has passed. Returns how many things happened.
    pub(super) fn check_closing(&mut self, slot: usize, now: Instant) -> u32 {
        let link = &mut self.links[slot];
        // Without work, it waits its turn for the farewell.
        let (is_waiting, is_transferring) = (link.work.is_empty(), link.is_transferring());
        if let State::Closing {
            deadline, retired, ..
        } = &mut link.state
            && (is_waiting || *retired != link.retired && !is_transferring)
        {
            (*deadline, *retired) = (now + STALL, link.retired);
            self.check_by(now + STALL);
            return 0;
        }
        self.abort(slot);
        1
    }

    /// Ends a link without a farewell. If the datagram that says so is lost, the peer's keepalives
    /// find out.
    fn abort(&mut self, slot: usize) {
        // The peer has no link that its host knows of, and may not be there to be told.
        let is_dialing = matches!(self.links[slot].state, State::Dialing(_));
        self.fail(
            slot,
            Error::new(Status::CANCELLED, "the connection was closed"),
        );
        if is_dialing {
            return;
        }
        let link = &self.links[slot];
        let packet = Packet {
            purpose: ABORT,
            link: link.name.into(),
            sender: self.address.mailbox,
            ..Packet::new_zeroed()
        };
        let packet = packet.signed(&link.secret);
        let _ = (self.datagrams).send(&self.device, link.path, link.peer_mailbox, &packet);
    }

    /// Either side may be the dialer, and on a connection to itself this transport is both.
    pub(super) fn take_abort(&mut self, packet: &Packet) {
        let (tag, name) = (packet.sender.tag.get(), packet.link.get());
        let answered = self.answered.get(&(tag, name)).copied();
        let dialled = Some((name >> 32) as usize).filter(|&slot| {
            (self.links.get(slot))
                .is_some_and(|link| !link.is_answered && (link.peer_tag, link.name) == (tag, name))
        });
        for slot in answered.into_iter().chain(dialled) {
            if packet.is_signed_with(&self.links[slot].secret) {
                self.fail(slot, closed_by_peer());
            }
        }
    }

    /// The queue pair is not stopped, since the NIC may not have acknowledged the farewell yet.
    pub(super) fn take_farewell(&mut self, slot: usize) {
        self.wind_down(slot, closed_by_peer());
    }

    /// Destroys the queue pair of a link that has settled, and only then fails its work.
    pub(super) fn bury(&mut self, slot: usize, error: Error, events: &mut impl Report) {
        let link = &mut self.links[slot];
        let wire = std::mem::replace(&mut link.wire, Wire::Gone);
        for number in wire.numbers().into_iter().flatten() {
            self.by_number.remove(&number);
        }
        if let (Wire::Dynamic(route), Some(dynamic)) = (&wire, dynamic(&mut self.mlx5)) {
            route
                .initiator
                .into_iter()
                .for_each(|held| dynamic.take_back(held));
        }
        drop(wire);
        if link.is_answered {
            self.answered.remove(&(link.peer_tag, link.name));
        }
        link.state = State::Failed(error.clone());
        link.credits.release(u32::MAX, &mut self.pool);
        let (cookie, culprit) = (link.cookie, link.culprit);
        self.live -= 1;
        self.share_credits();
        self.listed.retain(|&other| other != slot);
        self.end_tagged(slot, &error, events);
        while !self.links[slot].work.is_empty() {
            let link = &self.links[slot];
            // These end with the read that follows them.
            let is_behind = matches!(link.work[0], Work::Put(_) | Work::Atomic(..));
            let number = link.retired.wrapping_sub(is_behind.into());
            let refused = culprit == Some((number, IBV_WC_REM_ACCESS_ERR));
            let refusal = refused.then(|| Error::new(Status::ACCESS, error.message()));
            self.retire(slot, refusal.as_ref().or(Some(&error)), Some(events));
        }
        match cookie {
            Some(cookie) => {
                events.failed(cookie, &Error::new(Status::PEER_FAILED, error.message()))
            }
            None => drop(self.links.remove(slot)),
        }
    }

    /// Closes every link, refuses the requests for new ones that have come, and waits a bounded time
    /// for the peers' NICs to have the messages that are still pending.
    pub(super) fn linger(&mut self) {
        self.slots().into_iter().for_each(|slot| self.hang_up(slot));
        let is_closing = |state: &State| matches!(state, State::Closing { .. });
        self.poll_while(LINGER, |this| {
            this.links.iter().any(|(_, link)| is_closing(&link.state))
        });
        for slot in self.slots() {
            if is_closing(&self.links[slot].state) {
                self.abort(slot);
            }
        }
        self.poll_while(DATAGRAM_LINGER, |this| this.datagrams.is_sending());
    }

    /// Polls without a host, until nothing has come and `waits` no longer holds.
    fn poll_while(&mut self, limit: Duration, waits: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + limit;
        while Instant::now() < deadline {
            (self.round, self.datagrams_due) = (self.round + 1, true);
            match self
                .take_events()
                .and_then(|()| self.poll_into(None::<&mut Events<'_>>))
            {
                Ok(0) if waits(self) => {
                    self.reclaim_initiators();
                    std::thread::sleep(Duration::from_micros(200));
                }
                Ok(0) | Err(_) => return,
                Ok(_) => {}
            }
        }
    }
}
