//! The sender's side of a rendezvous: its offer, and the `Finish` that ends it.

use memlane_plugin_api::abi::ACCESS_REMOTE_READ;
use slotmap::KeyData;

use super::engine::Engine;
use super::peer::{PeerId, violation};
use super::send::{Phase, Send, SendId};
use super::tally::Fallback;
use crate::Result;
use crate::wire::control::{Fault, Method};
use crate::wire::key::{Offer, RailKey};

impl Engine {
    pub(super) fn make_offer(&mut self, id: SendId, is_small: bool) -> Offer {
        let send = &self.sends[id];
        let (peer, region, device) = (send.peer, send.region, send.buffer.device().cloned());
        let mut offer = Offer {
            length: send.buffer.length as u64,
            ..Offer::default()
        };
        if is_small {
            self.tally.fall_back(Fallback::Window);
        }
        if is_small || !send.buffer.is_contiguous() || send.buffer.is_empty() {
            return offer;
        }
        offer.address = send.buffer.address;
        let room = self.offer_room(send);
        if self.peers[peer].same_node {
            offer.share = self.share(region, device.as_deref());
        }
        let rails = self.rails_near(peer, device.as_deref(), |_| true);
        for (known, rail) in (0..).zip(rails.iter().take(Offer::keys_that_fit(room))) {
            let lane = rail.lane;
            // Each further registration has to pay for itself with its share of the message.
            if self.offer_registers(region)
                && device.is_none()
                && !self.lanes[lane].registering_pays(offer.length / (known + 1))
            {
                break;
            }
            // SAFETY: the lease is returned before the send ends.
            let lease = unsafe {
                self.lease(
                    lane,
                    offer.address,
                    offer.length,
                    region,
                    device.as_ref(),
                    ACCESS_REMOTE_READ,
                )
            };
            if let Some(lease) = lease {
                offer.keys.push(RailKey {
                    entry: lane as u16,
                    key: lease.registration.key.clone(),
                });
                self.sends[id].leases.push(lease);
            }
        }
        offer
    }

    /// The send that a frame from `peer` names, which must be waiting for it.
    pub(super) fn offered(&mut self, peer: PeerId, ticket: u64) -> Result<(SendId, &mut Send)> {
        let id = SendId::from(KeyData::from_ffi(ticket));
        let send = self
            .sends
            .get_mut(id)
            .filter(|send| send.peer == peer && send.phase == Phase::Offered);
        Ok((
            id,
            send.ok_or_else(|| violation("it named a message that was not offered"))?,
        ))
    }

    pub(super) fn finished(
        &mut self,
        peer: PeerId,
        ticket: u64,
        result: std::result::Result<Method, Fault>,
    ) -> Result<()> {
        let (id, send) = self.offered(peer, ticket)?;
        send.phase = Phase::Ending;
        match result {
            Ok(Method::Eager) => {}
            Ok(method) => self.count_rendezvous(id, method),
            Err(fault) => _ = send.error.get_or_insert(fault.into()),
        }
        if let Some((lane, token)) = self.sends[id].rendezvous.take() {
            self.transports[lane].cancel_rendezvous(token);
        }
        self.settle_send(id);
        Ok(())
    }

    pub(super) fn count_rendezvous(&mut self, id: SendId, method: Method) {
        let send = &self.sends[id];
        let length = send.buffer.length;
        self.tally.sent[method as usize].add(length);
        match (
            method,
            send.buffer
                .device()
                .and_then(|device| device.sharing.as_ref()),
        ) {
            (Method::Mapped, Some(sharing)) => self.tally.add_to_lane(sharing.lane(), length),
            (Method::Rails, _) if !send.leases.is_empty() => send
                .leases
                .iter()
                .for_each(|lease| self.tally.lanes[lease.lane].add(length / send.leases.len())),
            _ => self.tally.lanes[self.peers[send.peer].lane].add(length),
        }
    }
}
