//! The queue of events, and their report to the host.

use memlane_plugin_api::{
    Cookie, Error, Events, Loan, Result, Status, TagFragment, TagReceived, TagRemote,
    TagRendezvous, Token,
};

use crate::list::Serial;
use crate::nic::{Nic, peer_failed};
use crate::wire::Remote;

pub const MAX_HELD: usize = 48;

#[derive(Clone, Copy)]
pub struct Filled {
    pub serial: Serial,
    pub cookie: Cookie,
    pub tag: u64,
    pub immediate: Option<u64>,
    pub length: usize,
    pub rendezvous: bool,
}

/// Those that name a link are dropped once the host has disconnected it, unless they end a receive.
pub enum Event {
    Message(u64, Vec<u8>),
    Completed(Token, Result<()>),
    Failed(u64),
    Consumed(Serial),
    Filled(Filled),
    Removed(Serial),
    Ended(Serial, Error),
    Fragment {
        link: u64,
        tag: u64,
        immediate: Option<u64>,
        first: bool,
        more: bool,
        bytes: Vec<u8>,
    },
    Rendezvous {
        link: u64,
        cookie: Cookie,
        receive: Option<Serial>,
        tag: u64,
        header: Vec<u8>,
        remote: Option<Remote>,
    },
}

fn cancelled() -> Error {
    Error::new(Status::CANCELLED, "the receive was cancelled")
}

impl Nic {
    /// Reports the oldest event. False if there is none.
    pub fn report(&mut self, events: &mut Events<'_>) -> bool {
        let Some(event) = self.events.pop_front() else {
            return false;
        };
        match event {
            Event::Message(link, bytes) => {
                if let Some(link) = self.links.get(&link) {
                    events.message(link.cookie, &bytes);
                }
            }
            Event::Completed(token, result) => events.completed(token, result.as_ref().map(|()| 0)),
            Event::Failed(link) => {
                if let Some(link) = self.links.get(&link) {
                    events.failed(link.cookie, &peer_failed());
                }
            }
            Event::Consumed(serial) => {
                let is_silent = self.has("no_consumed");
                let is_excused = self.has("force_ignored");
                match self.named.get_mut(&serial) {
                    Some(named) if !is_silent => {
                        named.is_consumed = true;
                        events.tag_consumed(named.token);
                    }
                    named => assert!(
                        named.is_some() || is_excused,
                        "the host forced the cancel of a consumed receive"
                    ),
                }
            }
            Event::Filled(Filled { serial, .. })
                if self.has("cancel_always_wins") && self.named[&serial].is_cancelled =>
            {
                self.end(serial, Err(&cancelled()), events)
            }
            Event::Filled(Filled {
                serial,
                cookie,
                tag,
                immediate,
                length,
                rendezvous,
            }) => {
                match rendezvous {
                    true => self.counters.expected_rendezvous += 1,
                    false => self.counters.expected_eager += 1,
                }
                let mut received = TagReceived::new(cookie, tag, length);
                (received.immediate, received.rendezvous) = (immediate, rendezvous);
                self.end(serial, Ok(received), events);
            }
            Event::Removed(_) if self.has("silent_cancel") => {}
            Event::Removed(serial) => self.end(serial, Err(&cancelled()), events),
            Event::Ended(serial, error) => self.end(serial, Err(&error), events),
            Event::Fragment {
                link,
                tag,
                immediate,
                first,
                more,
                bytes,
            } => {
                self.reported += u64::from(first);
                let Some(cookie) = self.links.get(&link).map(|link| link.cookie) else {
                    return true;
                };
                self.counters.unexpected_eager += u64::from(first || self.has("counts_fragments"));
                let keeper = if self.has("one_note") {
                    *self.links.keys().next().unwrap_or(&link)
                } else {
                    link
                };
                let mut note = if first { 0 } else { self.links[&keeper].note };
                self.lend(bytes, |data, loan| {
                    let mut fragment = TagFragment::new(cookie, tag, data);
                    (fragment.immediate, fragment.first, fragment.more) = (immediate, first, more);
                    events.tag_eager(&fragment, &mut note, loan)
                });
                self.links.get_mut(&keeper).expect("it was found").note = note;
            }
            Event::Rendezvous {
                link,
                cookie,
                receive,
                tag,
                mut header,
                remote,
            } => {
                if self.has("short_header") {
                    header.truncate(24);
                }
                let key = remote
                    .map_or(0, |remote| remote.key + u64::from(self.has("wrong_key")))
                    .to_ne_bytes();
                let remote =
                    remote.map(|remote| TagRemote::new(remote.address, remote.length, &key));
                let mut tell = |receive, header: &[u8], loan| {
                    events.tag_rendezvous(
                        receive,
                        &TagRendezvous::new(cookie, tag, header, remote),
                        loan,
                    )
                };
                if let Some(named) = receive.and_then(|serial| self.named.remove(&serial)) {
                    self.counters.expected_rendezvous += 1;
                    tell(named.token, &header, Loan::NONE);
                } else if receive.is_none() {
                    self.reported += 1;
                    if self.links.contains_key(&link) {
                        self.counters.unexpected_rendezvous += 1;
                        self.lend(header, |header, loan| tell(Token::NONE, header, loan));
                    }
                }
            }
        }
        true
    }

    /// A receive whose cancel was forced has no name any more, and ends in silence.
    fn end(
        &mut self,
        serial: Serial,
        result: std::result::Result<TagReceived, &Error>,
        events: &mut Events<'_>,
    ) {
        if let Some(named) = self.named.remove(&serial) {
            events.tag_completed(named.token, result);
        }
    }

    /// Shows bytes to the host, and spoils them unless it keeps them.
    fn lend(&mut self, mut bytes: Vec<u8>, show: impl FnOnce(&[u8], Loan) -> bool) {
        let descriptor = self.number();
        let loan = match self.held.len() < MAX_HELD {
            // SAFETY: kept bytes go into `held`, which does not move them, until their release.
            true => unsafe { Loan::new(descriptor) },
            false => Loan::NONE,
        };
        let is_kept = show(&bytes, loan);
        if !is_kept || self.has("spoils_held") {
            bytes.fill(0xee);
        }
        if is_kept {
            self.held.insert(descriptor, bytes);
        }
    }
}
