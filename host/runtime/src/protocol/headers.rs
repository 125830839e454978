//! Active messages whose sender had no credit for their header. It is fetched only when a handler is
//! ready to run, so messages that wait for a handler hold nothing but their envelopes. The sender's
//! later active messages queue behind one that lacks its header.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::arrival::Arrival;
use super::engine::{Engine, Notice, Waiter};
use super::peer::{Endpoint, Health, PeerId, violation};
use super::send::SendId;
use crate::Result;
use crate::wire::control::Control;
use crate::wire::frame::MessageFrame;

/// The headers of so many of a peer's messages are asked for at once.
const AHEAD: usize = 32;

/// Every message in it has a handler.
#[derive(Default)]
pub struct Headers(HashMap<PeerId, Queue>);

#[derive(Default)]
struct Queue {
    arrivals: VecDeque<Arrival>,
    /// The headers of so many at the front have been asked for, if they need that.
    asked: usize,
}

#[inline(always)]
fn lacks_header(arrival: &Arrival) -> bool {
    arrival.envelope.withheld_header().is_some() && arrival.header().is_empty()
}

impl Engine {
    /// Whether an active message must go to `queue_for_header`, and not yet to its handler.
    #[inline(always)]
    pub fn waits_for_header(&self, arrival: &Arrival) -> bool {
        lacks_header(arrival)
            || !self.headers.0.is_empty() && self.headers.0.contains_key(&arrival.peer)
    }

    #[cold]
    pub fn queue_for_header(&mut self, arrival: Arrival) {
        let id = arrival.peer;
        self.headers
            .0
            .entry(id)
            .or_default()
            .arrivals
            .push_back(arrival);
        self.ask_for_headers(id);
        if self.has_failed(id) {
            self.give_up_headers(id);
        }
    }

    fn has_failed(&self, id: PeerId) -> bool {
        (self.peers.get(id)).is_none_or(|peer| matches!(peer.health, Health::Failed(_)))
    }

    fn ask_for_headers(&mut self, id: PeerId) {
        while let Some(queue) = self
            .headers
            .0
            .get_mut(&id)
            .filter(|queue| queue.asked < AHEAD)
            && let Some(arrival) = queue.arrivals.get(queue.asked)
        {
            queue.asked += 1;
            if let Some(ticket) = arrival.envelope.ticket.filter(|_| lacks_header(arrival)) {
                self.queue_control(id, Control::AskHeader { ticket }, Waiter::Nobody);
            }
        }
    }

    /// The peer's next message that can run its handler. One whose header can no longer come is
    /// dropped: its send has failed.
    pub fn next_with_header(&mut self, from: Endpoint) -> Option<Arrival> {
        let has_failed = self.has_failed(from.0);
        loop {
            let queue = self.headers.0.get_mut(&from.0)?;
            let is_ready =
                (queue.arrivals.front()).is_some_and(|first| has_failed || !lacks_header(first));
            let arrival = is_ready.then(|| queue.arrivals.pop_front()).flatten();
            queue.asked = queue.asked.saturating_sub(arrival.is_some().into());
            if queue.arrivals.is_empty() {
                self.headers.0.remove(&from.0);
            }
            self.ask_for_headers(from.0);
            match arrival? {
                arrival if lacks_header(&arrival) => self.discard(arrival),
                arrival => return Some(arrival),
            }
        }
    }

    /// Takes back the messages for a handler that is removed.
    pub fn unqueue_for_header(&mut self, handler: u16) -> Vec<Arrival> {
        let mut taken = Vec::new();
        for (&id, queue) in &mut self.headers.0 {
            let all = std::mem::take(queue).arrivals.into_iter();
            let (its, others): (VecDeque<_>, _) =
                all.partition(|arrival| arrival.channel() == handler);
            taken.extend(its);
            queue.arrivals = others;
            self.notices.push_back(Notice::Headers(Endpoint(id)));
        }
        taken
    }

    /// Lets what waits behind a failed peer's missing headers go on.
    pub(super) fn give_up_headers(&mut self, id: PeerId) {
        if self.headers.0.contains_key(&id) {
            self.notices.push_back(Notice::Headers(Endpoint(id)));
        }
    }

    pub(super) fn header_asked(&mut self, id: PeerId, ticket: u64) -> Result<()> {
        let (send, offered) = self.offered(id, ticket)?;
        let header = offered.header.clone();
        self.stop_withholding(send);
        self.queue_control(id, Control::Header { ticket, header }, Waiter::Nobody);
        Ok(())
    }

    pub(super) fn stop_withholding(&mut self, id: SendId) {
        let send = &mut self.sends[id];
        if std::mem::take(&mut send.withholds) {
            let peer = send.peer;
            self.peers[peer].withheld -= 1;
            self.wake_peer(peer);
        }
    }

    /// One that is no longer awaited is ignored, and asked for again when it is.
    pub(super) fn header_arrived(&mut self, id: PeerId, ticket: u64, header: &[u8]) -> Result<()> {
        let Some(queue) = self.headers.0.get_mut(&id) else {
            return Ok(());
        };
        let awaits_it =
            |arrival: &Arrival| arrival.envelope.ticket == Some(ticket) && lacks_header(arrival);
        let Some(place) = queue.arrivals.iter().take(AHEAD).position(awaits_it) else {
            return Ok(());
        };
        if queue.arrivals[place].envelope.withheld_header() != Some(header.len() as u64) {
            return Err(violation("a header of the wrong length"));
        }
        let mut queue = std::mem::take(queue);
        if let Some(bare) = queue.arrivals.remove(place) {
            queue.arrivals.insert(place, self.with_header(bare, header));
        }
        self.headers.0.insert(id, queue);
        self.notices.push_back(Notice::Headers(Endpoint(id)));
        Ok(())
    }

    /// A header that was fetched is charged to no window, and nobody can read a held message's.
    pub(super) fn without_fetched_header(&mut self, arrival: Arrival) -> Arrival {
        match arrival.envelope.withheld_header() {
            Some(_) => self.with_header(arrival, &[]),
            None => arrival,
        }
    }

    fn with_header(&mut self, old: Arrival, header: &[u8]) -> Arrival {
        let frame = MessageFrame {
            header,
            ..old.frame()
        };
        let new = self.keep_checked(old.peer, &frame, old.length);
        self.discard(old);
        new
    }
}
