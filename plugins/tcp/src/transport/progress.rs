//! One round of progress, with as few system calls as the traffic allows: a connection that has
//! been the only one to speak is read directly, and the epoll set is asked only now and then.

use std::time::{Duration, Instant};

use memlane_plugin_api::{Connection, Error, Events};
use rustix::event::epoll::EventFlags;

use super::TcpTransport;
use crate::link::{Link, State};
use crate::poller::Source;
use crate::stream::Stream;

/// After this many reads in a row from one link, it is read without asking epoll.
const DIRECT: u32 = 4;
/// After this many, it leaves the epoll set until the worker sleeps or another link speaks.
const UNWATCHED: u32 = 64;
/// With a link in focus, the others are looked at once in this many rounds.
const OTHERS_EVERY: u64 = 8;
/// The time between checks while a link is connecting, closing or dying.
const SOON: Duration = Duration::from_millis(10);

/// The link that spoke last.
#[derive(Default)]
pub struct Focus {
    slot: usize,
    streak: u32,
}

impl TcpTransport {
    #[inline]
    pub(super) fn run(&mut self, housekeeping: bool, events: &mut Events<'_>) -> u32 {
        self.round += 1;
        let mut count = self.serve_listed(events);
        let mut ask_epoll = true;
        if self.focus.streak >= DIRECT {
            let slot = self.focus.slot;
            count += self.receive(slot, events);
            let waiting = self
                .links
                .get_mut(slot)
                .and_then(Link::stream)
                .is_none_or(|stream| stream.outbox.is_waiting());
            ask_epoll =
                waiting || (self.links.len() > 1 && self.round.is_multiple_of(OTHERS_EVERY));
        }
        if ask_epoll || housekeeping {
            count += self.poll(events);
        }
        if housekeeping {
            count += self.keep_house(events);
        }
        count + self.serve_listed(events)
    }

    fn poll(&mut self, events: &mut Events<'_>) -> u32 {
        self.shared.poller.poll(&mut self.ready);
        let mut count = 0;
        while let Some(event) = self.ready.pop() {
            count += 1;
            match Source::of(&event) {
                Source::Link(slot) => {
                    let flags = event.flags;
                    if flags.contains(EventFlags::OUT)
                        && let Some(stream) = self.links.get_mut(slot).and_then(Link::stream)
                    {
                        stream.outbox.resume(&stream.socket);
                        self.list(slot);
                    }
                    if flags != EventFlags::OUT || self.is_dialing(slot) {
                        self.receive(slot, events);
                    }
                }
                Source::Process(slot) => {
                    if let Some(link) = self.links.get_mut(slot) {
                        link.notice_death(&self.shared.poller);
                        self.check_soon();
                    }
                }
                Source::Listener(index) => self.acceptor.accept(index, &self.shared.poller),
                Source::Visitor(slot) => self.acceptor.hear(slot, &self.shared.poller),
                Source::Timer => count -= 1,
            }
        }
        while let Some((socket, peer)) = self.acceptor.admitted.pop() {
            let slot = self.links.vacant_key();
            let loopback = self.address.identity.same_network(&peer);
            let stream = Stream::new(socket, slot, loopback, &self.shared.poller);
            self.adopt(
                events.accepted(Connection(slot as u64)),
                State::Open(stream),
                &peer,
            );
            self.receive(slot, events);
        }
        count
    }

    fn is_dialing(&self, slot: usize) -> bool {
        self.links
            .get(slot)
            .is_some_and(|link| matches!(link.state, State::Dialing(_)))
    }

    #[inline]
    fn receive(&mut self, slot: usize, events: &mut Events<'_>) -> u32 {
        let Some(link) = self.links.get_mut(slot) else {
            return 0;
        };
        match link.receive(&mut self.shared, events) {
            Ok(false) => return 0,
            Ok(true) => {
                if link.stream().is_some_and(|stream| stream.has_work()) {
                    self.list(slot);
                }
                if self.focus.slot != slot {
                    self.lose_focus();
                    self.focus.slot = slot;
                }
                self.focus.streak = self.focus.streak.saturating_add(1);
                if self.focus.streak == UNWATCHED {
                    self.list(slot);
                }
            }
            Err(error) => self.end(slot, error, events),
        }
        1
    }

    /// Puts the link in focus back into the epoll set.
    pub(super) fn lose_focus(&mut self) {
        let slot = self.focus.slot;
        if std::mem::take(&mut self.focus.streak) >= UNWATCHED
            && let Some(stream) = self.links.get_mut(slot).and_then(Link::stream)
        {
            stream.watch(slot, true, &self.shared.poller);
            if stream.has_work() {
                self.list(slot);
            }
        }
    }

    #[cold]
    fn end(&mut self, slot: usize, error: Error, events: &mut Events<'_>) {
        self.links[slot].end(error, &self.shared.poller, events);
        if self.focus.slot == slot {
            self.focus.streak = 0;
        }
        self.list(slot);
    }

    #[inline]
    pub(super) fn list(&mut self, slot: usize) {
        if !std::mem::replace(&mut self.links[slot].listed, true) {
            self.listed.push(slot);
        }
    }

    #[inline]
    fn serve_listed(&mut self, events: &mut Events<'_>) -> u32 {
        let (mut count, due) = (0, self.listed.len());
        if due > 0 {
            for index in 0..due {
                count += self.serve(self.listed[index], events);
            }
            self.listed.drain(..due);
        }
        count
    }

    /// Writes for a link and reports its completions. Only this frees a slot, so none in the list
    /// is ever stale.
    fn serve(&mut self, slot: usize, events: &mut Events<'_>) -> u32 {
        let link = &mut self.links[slot];
        link.listed = false;
        let open = matches!(link.state, State::Open(_));
        let Some(stream) = link.stream() else {
            match link.state {
                State::Closed => drop(self.links.remove(slot)),
                State::Dialing(_) => return self.receive(slot, events),
                _ => {}
            }
            return 0;
        };
        let mut count = stream.outbox.flush(&stream.socket, &self.shared.regions);
        count += stream.outbox.complete(&stream.socket, events);
        if stream.outbox.borrowed().is_some() && !self.lenders.contains(&slot) {
            self.lenders.push(slot);
        }
        let unwatched = open && self.focus.slot == slot && self.focus.streak >= UNWATCHED;
        stream.watch(slot, !unwatched, &self.shared.poller);
        let (broken, more) = (stream.outbox.broken.is_some(), stream.has_work());
        if !open {
            stream.outbox.shut_down(&stream.socket);
        }
        if broken || !open {
            count += self.receive(slot, events);
        }
        if more {
            self.list(slot);
        }
        count
    }

    pub(super) fn check_soon(&mut self) {
        let soon = Instant::now() + SOON;
        self.next_check = Some(self.next_check.map_or(soon, |next| next.min(soon)));
    }

    fn keep_house(&mut self, events: &mut Events<'_>) -> u32 {
        let now = Instant::now();
        self.acceptor.expire(now, &self.shared.poller);
        if self.next_check.is_none_or(|next| now < next) {
            return 0;
        }
        let mut count = 0;
        let mut pause =
            (self.plugin.settings.peer_timeout / 10).clamp(SOON, Duration::from_secs(1));
        for slot in 0..self.links.capacity() {
            let Some(link) = self.links.get_mut(slot) else {
                continue;
            };
            match link.check(&self.plugin, now, &mut self.shared, events) {
                Ok(happened) => {
                    if link.in_transition() {
                        pause = SOON;
                    }
                    if happened {
                        self.list(slot);
                        count += 1;
                    }
                }
                Err(error) => {
                    self.end(slot, error, events);
                    count += 1;
                }
            }
        }
        self.next_check = (!self.links.is_empty()).then(|| now + pause);
        count
    }
}
