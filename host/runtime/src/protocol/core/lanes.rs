//! The opened transports, and the operations that are pending on them.

use std::io::IoSlice;
use std::ops::{Deref, DerefMut};

use memlane_plugin_api::abi::SEND_DEFERRABLE;
use memlane_plugin_api::{Outcome, Status, Token};

use super::{Core, LinkId, PeerId, Task, Waiter};
use crate::inspect::{Kind, Wait};
use crate::plugin::transport::Transport;
use crate::protocol::survey::{Sighting, Visitor};
use crate::table::Table;
use crate::{Error, ErrorKind, Result};

/// A set of lanes is one word.
pub const MAX_LANES: usize = 64;

crate::handle::key!(TokenId);

/// Whoever has this may call a lane.
pub struct Lanes(pub Vec<Transport>);

impl Deref for Lanes {
    type Target = [Transport];

    #[inline]
    fn deref(&self) -> &[Transport] {
        &self.0
    }
}

impl DerefMut for Lanes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Transport] {
        &mut self.0
    }
}

/// The lanes' pending operations, each with its lane.
#[derive(Default)]
pub struct Tokens(Table<TokenId, (usize, Waiter)>);

impl Tokens {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The sends that are known only by the frame that their lane has.
    pub fn visit(&self, visit: Visitor<'_, '_>) {
        for &(_, waiter) in self.0.values() {
            if let Waiter::Frame(peer, request) = waiter {
                visit(Sighting::new(request, Kind::Send, peer, Wait::Lane));
            }
        }
    }

    /// Runs a lane's operation with a token that resumes `waiter` if it is pending.
    #[inline]
    pub fn with(
        &mut self,
        lane: usize,
        waiter: Waiter,
        call: impl FnOnce(Token) -> Result<Outcome>,
    ) -> Result<Outcome> {
        let token = (!matches!(waiter, Waiter::Nobody)).then(|| self.0.insert((lane, waiter)));
        let outcome = call(token.map_or(Token::NONE, |token| Token(token.to_raw())));
        if let Some(token) = token.filter(|_| !matches!(outcome, Ok(Outcome::Pending))) {
            self.0.delete(token);
        }
        outcome
    }

    #[inline]
    pub fn take(&mut self, token: Token) -> Option<Waiter> {
        let (_, waiter) = self.0.remove(TokenId::from_raw(token.0))?;
        Some(waiter)
    }
}

impl Core {
    /// Hands one frame to the lane. `waiter` is resumed only if that is pending. A failed
    /// connection counts as busy; its failure then ends whatever is queued.
    #[inline]
    pub(in crate::protocol) fn transmit(
        &mut self,
        lanes: &mut Lanes,
        id: LinkId,
        pieces: &[IoSlice<'_>],
        deferrable: bool,
        waiter: Waiter,
    ) -> Outcome {
        let flags = u32::from(deferrable) * SEND_DEFERRABLE;
        self.call_link(lanes, id, waiter, |transport, connection, token| {
            transport.send(connection, pieces, flags, token)
        })
    }

    /// `transmit`, for any call that sends on a connection.
    #[inline]
    pub(in crate::protocol) fn call_link(
        &mut self,
        lanes: &mut Lanes,
        id: LinkId,
        waiter: Waiter,
        call: impl FnOnce(&mut Transport, memlane_plugin_api::Connection, Token) -> Result<Outcome>,
    ) -> Outcome {
        let link = &self.links[id];
        if link.is_broken {
            return Outcome::Busy;
        }
        let (lane, connection) = (link.path.lane, link.connection);
        let outcome = (self.tokens).with(lane, waiter, |token| {
            call(&mut lanes[lane], connection, token)
        });
        outcome.unwrap_or_else(|error| {
            self.call_failed(id, error);
            Outcome::Busy
        })
    }

    /// Handles the error of a write in place.
    #[cold]
    pub(in crate::protocol) fn write_failed(&mut self, lanes: &Lanes, id: PeerId, status: Status) {
        let route = &self.peers[id].route;
        if let Some(link) = route.link {
            self.call_failed(link, lanes[route.lane].error(status));
        }
    }

    /// Lets nothing more be sent on a connection, not even in place.
    pub(in crate::protocol) fn break_link(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        link.is_broken = true;
        if let Some(peer) = link.peer.and_then(|peer| self.peers.get_mut(peer)) {
            peer.set_clear(false);
        }
    }

    /// Handles the error of a call on a connection.
    #[cold]
    pub(in crate::protocol) fn call_failed(&mut self, id: LinkId, error: Error) {
        self.break_link(id);
        // A lane reports a failed peer itself, after the peer's last messages. A broken plugin
        // reports that in its next progress.
        self.tasks.wants_housekeeping = true;
        if error.kind() != ErrorKind::PeerFailed {
            self.tasks.push(Task::LinkFailed(id, error));
        }
    }

    /// Ends the pending operations of a lane that was closed.
    pub(in crate::protocol) fn fail_tokens(&mut self, lane: usize, error: &Error) {
        let tokens = self.tokens.0.iter();
        let ended = tokens.filter(|(_, (owner, _))| *owner == lane);
        for (token, waiter) in Vec::from_iter(ended.map(|(token, &(_, waiter))| (token, waiter))) {
            self.tokens.0.delete(token);
            self.tasks.push(Task::Ended(waiter, Err(error.clone())));
        }
    }
}
