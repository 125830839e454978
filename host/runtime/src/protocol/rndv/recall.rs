//! Sends that are taken back after their envelopes have left. Only the receiver knows whether it has
//! matched one, so it decides, and either way its one FIN ends the send.

use std::collections::HashSet;

use super::Rndv;
use crate::protocol::core::{Core, PeerId, Request, Waiter};
use crate::protocol::tag::Tag;
use crate::wire::control::{Control, Fault};
use crate::{Error, ErrorKind};

/// So many fit a control frame.
const IDS_PER_FRAME: usize = 48;

/// What the send yields, and a receive that matches its RTS later.
pub(super) fn recalled() -> Error {
    Error::new(ErrorKind::PeerFailed, "the sender took the message back")
}

impl Rndv {
    pub fn recall(&self, core: &mut Core, peer: PeerId, requests: &[Request]) {
        let wanted = HashSet::<_>::from_iter(requests.iter().map(|request| request.0));
        let sends = self.sends.iter().filter(|(_, send)| {
            (send.awaits_fin && send.message.peer == peer)
                && send
                    .message
                    .request()
                    .is_some_and(|id| wanted.contains(&id))
        });
        for ids in Vec::from_iter(sends.map(|(id, _)| id.to_raw())).chunks(IDS_PER_FRAME) {
            core.queue_control(peer, Control::Recall(ids.into()), Waiter::Nobody);
        }
    }
}

/// The messages keep their places, without their request ids.
pub fn recall_arrived(core: &mut Core, tag: &mut Tag, peer: PeerId, ids: &[u64]) {
    let waiting = tag.all_unexpected().chain(core.all_held());
    let named = waiting.filter(|arrival| {
        arrival.peer == peer && (arrival.envelope.request_id()).is_some_and(|id| ids.contains(&id))
    });
    for request_id in Vec::from_iter(named.filter_map(|arrival| arrival.take_request_id())) {
        let result = Err(Fault::from(&recalled()));
        core.queue_control(peer, Control::Fin { request_id, result }, Waiter::Nobody);
    }
}
