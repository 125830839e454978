//! The tag-offload table. Each call first holds the host to the limits.

use std::io::IoSlice;

use memlane_plugin_api::abi::{ACCESS_LOCAL_WRITE, ACCESS_REMOTE_READ, MIN_TAG_REQUEST};
use memlane_plugin_api::{
    Connection, Error, Outcome, Packer, Result, Status, TagCounters, TagInfo, TagOffload, TagPiece,
    TagReceive, TagSend, Token,
};

use crate::list::{Entry, MAX_OPERATIONS, Named, Operation};
use crate::nic::{MIN_RECEIVE, Nic};
use crate::report::{Event, MAX_HELD};
use crate::wire::{Head, Remote};

const MAX_PIECES: usize = 3;
const MAX_SHORT: usize = 100;
const MAX_EAGER: usize = 8 << 10;
const MAX_RENDEZVOUS: u64 = 2 << 20;
const MAX_HEADER: usize = 32;
const MAX_PENDING: usize = 12;

impl Nic {
    fn send_eager(
        &mut self,
        to: Connection,
        send: &TagSend,
        body: &[IoSlice<'_>],
    ) -> Result<Outcome> {
        assert!(body.iter().map(|piece| piece.len()).sum::<usize>() <= MAX_EAGER);
        let kept = if self.has("forges_number") {
            u64::MAX >> 16
        } else {
            u64::MAX
        };
        let head = Head::Eager {
            tag: send.tag & kept,
            immediate: send.immediate,
        };
        self.transmit_for(to, head, body, send.token)
    }
}

impl TagOffload for Nic {
    fn tag_info(&self) -> Result<TagInfo> {
        if self.has("off") {
            return Err(Error::new(
                Status::UNSUPPORTED,
                "the model's matching is off",
            ));
        }
        Ok(TagInfo {
            max_receives: self.settings.receives as u64,
            max_pieces: MAX_PIECES as u64,
            min_receive: MIN_RECEIVE as u64,
            max_short: MAX_SHORT as u64,
            max_eager: MAX_EAGER as u64,
            max_fragment: self.settings.packet as u64,
            max_rendezvous: MAX_RENDEZVOUS,
            max_header: MAX_HEADER as u64,
            max_request: MIN_TAG_REQUEST as u64 - u64::from(self.has("small_request")),
            max_pending_rendezvous: MAX_PENDING as u64,
            max_held: MAX_HELD as u64,
            ..Default::default()
        })
    }

    fn send_short(&mut self, to: Connection, send: &TagSend, payload: &[u8]) -> Result<Outcome> {
        assert!(payload.len() <= MAX_SHORT);
        self.send_eager(to, send, &[IoSlice::new(payload)])
    }

    fn send_packed(
        &mut self,
        to: Connection,
        send: &TagSend,
        packer: Packer<'_>,
    ) -> Result<Outcome> {
        let mut payload = vec![0; packer.length()];
        if !self.has("no_pack") {
            packer.pack(&mut payload);
        }
        self.send_eager(to, send, &[IoSlice::new(&payload)])
    }

    unsafe fn send_zero_copy(
        &mut self,
        to: Connection,
        send: &TagSend,
        pieces: &[TagPiece],
    ) -> Result<Outcome> {
        assert!(pieces.len() <= MAX_PIECES);
        let bytes = |piece: &TagPiece| {
            self.check(piece, 0);
            // SAFETY: the caller's promise.
            IoSlice::new(unsafe { std::slice::from_raw_parts(piece.base, piece.length as usize) })
        };
        let mut body: Vec<_> = pieces.iter().map(bytes).collect();
        if self.has("reversed_pieces") {
            body.reverse();
        }
        self.send_eager(to, send, &body)
    }

    unsafe fn send_rendezvous(
        &mut self,
        to: Connection,
        send: &TagSend,
        header: &[u8],
        payload: &TagPiece,
    ) -> Result<Outcome> {
        assert!(header.len() <= MAX_HEADER && payload.length <= MAX_RENDEZVOUS);
        assert!(
            send.token != Token::NONE
                && self
                    .rendezvous
                    .values()
                    .all(|pending| pending.1 != send.token)
        );
        self.check(payload, ACCESS_REMOTE_READ);
        if self.rendezvous.len() >= MAX_PENDING && !self.has("never_busy") {
            return Ok(Outcome::Busy);
        }
        let id = self.number();
        let remote = Remote {
            key: payload.registration,
            address: payload.base as u64,
            length: payload.length,
        };
        let head = Head::Rendezvous {
            tag: send.tag,
            id,
            remote,
        };
        if self.transmit(to, head, &[IoSlice::new(header)])? == Outcome::Busy {
            return Ok(Outcome::Busy);
        }
        self.rendezvous.insert(id, (to.0, send.token));
        Ok(Outcome::Pending)
    }

    fn send_request(&mut self, to: Connection, send: &TagSend, header: &[u8]) -> Result<Outcome> {
        assert!((1..=MIN_TAG_REQUEST).contains(&header.len()));
        self.transmit_for(
            to,
            Head::Request { tag: send.tag },
            &[IoSlice::new(header)],
            send.token,
        )
    }

    fn cancel_rendezvous(&mut self, token: Token) {
        let found = self
            .rendezvous
            .iter()
            .find(|(_, pending)| pending.1 == token);
        if let Some((&id, _)) = found {
            self.rendezvous.remove(&id);
            let cancelled = Error::new(Status::CANCELLED, "the rendezvous was cancelled");
            let result = if self.has("cancel_succeeds") {
                Ok(())
            } else {
                Err(cancelled)
            };
            self.events.push_back(Event::Completed(token, result));
        }
    }

    unsafe fn post(&mut self, receive: &TagReceive<'_>) -> Result<Outcome> {
        let &TagReceive {
            receive: token,
            tag,
            mask,
            pieces,
            ..
        } = receive;
        let entry = Entry {
            serial: self.number(),
            tag,
            mask,
            pieces: pieces.into(),
        };
        assert!(token != Token::NONE && tag & !mask == 0 && pieces.len() <= MAX_PIECES);
        assert!((MIN_RECEIVE as u64..=MAX_RENDEZVOUS).contains(&entry.room()));
        pieces
            .iter()
            .for_each(|piece| self.check(piece, ACCESS_LOCAL_WRITE));
        if self.named.values().any(|named| named.token == token) && !self.has("posts_twice") {
            return Err(Error::new(Status::INVALID, "the receive is posted already"));
        }
        let lost = if self.has("loses_places") {
            self.counters.removals as usize
        } else {
            0
        };
        if self.named.len() + lost >= self.settings.receives && !self.has("no_limit") {
            return Err(Error::new(Status::LIMIT, "the list is full"));
        }
        if self.list.operations.len() >= MAX_OPERATIONS {
            return Ok(Outcome::Busy);
        }
        self.named.insert(
            entry.serial,
            Named {
                token,
                is_consumed: false,
                is_cancelled: false,
            },
        );
        self.list.operations.push_back(Operation::Add(entry));
        self.counters.additions += 1;
        Ok(Outcome::Pending)
    }

    fn cancel(&mut self, receive: Token, force: bool) -> Result<()> {
        let found = self
            .named
            .iter_mut()
            .find(|(_, named)| named.token == receive);
        let (&serial, named) =
            found.ok_or_else(|| Error::new(Status::NOT_FOUND, "the receive has ended"))?;
        assert!(
            !(force && named.is_consumed),
            "the host forced the cancel of a consumed receive"
        );
        let is_first = !std::mem::replace(&mut named.is_cancelled, true) && !named.is_consumed;
        if is_first && !(force && self.has("force_ignored")) {
            self.list.operations.push_back(Operation::Remove(serial));
            self.counters.removals += 1;
        }
        if force && !self.has("force_completes") {
            self.named.remove(&serial);
        }
        Ok(())
    }

    fn sync(&mut self) -> Result<()> {
        if self.synced != self.reported {
            self.synced = self.reported;
            self.list.operations.push_back(Operation::Sync(self.synced));
            self.counters.syncs += 1;
        }
        Ok(())
    }

    fn release(&mut self, descriptor: u64) {
        self.held.remove(&descriptor).expect("the host holds it");
    }

    fn tag_counters(&self) -> TagCounters {
        self.counters
    }
}
