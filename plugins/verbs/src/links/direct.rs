//! A transport's use of a ConnectX NIC's own rings: setting them up, and polling them.

use memlane_plugin_api::{Error, Result, Status};

use super::link::{LABEL, common_attributes};
use super::{BUFFER, Links, MAX_MESSAGE, polling::AT_ONCE};
use crate::buffers::Class;
use crate::mlx5::completion_ring::{CompletionRing, Cqe};
use crate::mlx5::dynamic::{Dynamic, Use};
use crate::mlx5::receive_ring::ReceiveRing;
use crate::mlx5::send_ring::{LINK_BLOCKS, Registers, SendRing};
use crate::mlx5::tags::{self, Tags};
use crate::mlx5::{Features, Mlx5};
use crate::nic::TagPair;
use crate::random;
use crate::report::Report;
use crate::sys::mlx5::*;
use crate::sys::*;
use crate::wire::{Matched, Wire};

/// The most completions that `receives` buffers can give.
pub fn most_arrivals(matches_tags: bool, receives: usize) -> usize {
    match matches_tags {
        true => Tags::most_packets(receives * MAX_MESSAGE) + tags::COMPLETIONS,
        false => receives,
    }
}

impl Links {
    /// Takes the rings over. Nothing has been posted to the shared queue, which gets `receives`.
    pub(super) fn take_over(&mut self, receives: usize) -> Result<()> {
        let matches = self.features.contains(Features::TAGS);
        let completions = &self.completions;
        // SAFETY: both queues are unused, and the transport keeps them as long as their rings.
        let (ring, receive_ring) = unsafe {
            (
                CompletionRing::new(completions.expose()?)?,
                ReceiveRing::new(self.receive_queue.expose()?),
            )
        };
        let mut registers = Registers::default();
        let attributes = ibv_qp_attr {
            ah_attr: self.paths.to_itself(),
            path_mtu: self.paths.attributes.active_mtu,
            max_rd_atomic: 1,
            ..self.attributes()
        };
        let dynamic = self.features.contains(Features::DC).then(|| {
            Dynamic::new(
                &self.device,
                (completions, &self.receive_queue),
                &mut registers,
                ibv_qp_attr {
                    max_rd_atomic: self.device.limits.max_qp_init_rd_atom.min(16) as u8,
                    ..attributes
                },
                (
                    self.plugin.settings.initiators,
                    u64::from_ne_bytes(random()?),
                ),
            )
        });
        let tags = matches.then(|| {
            Tags::new(
                &self.device,
                ring.number(),
                &mut registers,
                attributes,
                receives * MAX_MESSAGE,
            )
        });
        self.mlx5 = Some(Box::new(Mlx5 {
            dynamic: dynamic.transpose()?,
            tags: tags.transpose()?,
            posted: vec![0; receive_ring.count()].into(),
            receives: receive_ring,
            ring,
            registers,
        }));
        Ok(())
    }

    /// What all of this port's connected queue pairs have in common.
    pub(super) fn attributes(&self) -> ibv_qp_attr {
        let atomics = match self.device.limits.atomic_cap {
            IBV_ATOMIC_NONE => 0,
            _ => IBV_ACCESS_REMOTE_ATOMIC,
        };
        ibv_qp_attr {
            port_num: self.paths.port,
            pkey_index: self.paths.partition_index,
            qp_access_flags: IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomics,
            ..common_attributes(&self.plugin.settings)
        }
    }

    /// Queue pairs on the tag-matching queue, if there is one.
    pub(super) fn matched_wire(&mut self, peer: Features) -> Result<Option<Wire>> {
        let Some(Mlx5 {
            tags: Some(tags),
            registers,
            ..
        }) = self.mlx5.as_deref_mut()
        else {
            return Ok(None);
        };
        let sender = TagPair::new(&tags.queue, LINK_BLOCKS)?;
        Ok(Some(Wire::Matched(Box::new(Matched {
            // SAFETY: the pair is new, and is kept beside its ring.
            ring: unsafe { SendRing::new(sender.expose(), sender.number, LINK_BLOCKS, registers) }?,
            sender,
            receiver: (peer
                .contains(Features::TAGS)
                .then(|| TagPair::new(&tags.queue, 0)))
            .transpose()?,
            partial: Default::default(),
            gathered: Vec::new(),
        }))))
    }

    pub(super) fn post_to_ring(&mut self, buffers: &[u32]) -> Result<()> {
        let Some(mlx5) = self.mlx5.as_deref_mut() else {
            return Ok(());
        };
        for &buffer in buffers {
            let vacant = mlx5.receives.vacant();
            mlx5.posted
                [vacant.ok_or_else(|| Error::new(Status::DEVICE, "the receive ring is full"))?] =
                buffer;
            // SAFETY: there is an entry, and the buffers outlive the queue pairs.
            unsafe {
                mlx5.receives
                    .fill([self.receive_buffers.entry(buffer, BUFFER)])
            };
        }
        mlx5.receives.publish();
        Ok(())
    }

    /// As `poll_into`.
    #[inline]
    pub(super) fn poll_mlx5(&mut self, mut events: Option<&mut impl Report>) -> Result<u32> {
        let mut count = 0;
        while count < AT_ONCE as u32
            && let Some(cqe) = self.mlx5.as_deref_mut().and_then(|mlx5| mlx5.ring.next())
        {
            count += 1;
            if matches!(cqe.kind(), MLX5_CQE_REQ | MLX5_CQE_REQ_ERR) {
                self.ring_sent(&cqe, events.as_deref_mut())?;
            } else if self.features.contains(Features::TAGS) {
                self.tag_event(&cqe, events.as_deref_mut())?;
            } else {
                self.ring_received(&cqe, events.as_deref_mut())?;
            }
        }
        if count > 0
            && let Some(mlx5) = self.mlx5.as_deref_mut()
        {
            mlx5.ring.release();
        }
        count += self.pass_initiators_on();
        if count > 0 {
            self.send_notices();
        }
        Ok(count)
    }

    #[inline]
    fn ring_sent(&mut self, cqe: &Cqe, events: Option<&mut impl Report>) -> Result<()> {
        let Some(mlx5) = self.mlx5.as_deref_mut() else {
            return Ok(());
        };
        let found = match self.by_number.get(&cqe.pair()) {
            Some(&slot) => match &mut self.links[slot].wire {
                Wire::Direct(_, ring) => Some((slot, ring)),
                Wire::Matched(pairs) if pairs.sender.number == cqe.pair() => {
                    Some((slot, &mut pairs.ring))
                }
                // A rendezvous of the NIC's own has failed.
                _ => {
                    self.fail_for(slot, &cqe.completion());
                    None
                }
            },
            None if mlx5
                .tags
                .as_ref()
                .is_some_and(|tags| tags.commander.number == cqe.pair()) =>
            {
                let message = format!(
                    "the NIC's tag list has failed (vendor code {:#x})",
                    cqe.completion().vendor_err
                );
                return Err(Error::new(Status::DEVICE, message));
            }
            None => (mlx5
                .dynamic
                .iter_mut()
                .flat_map(|dynamic| &mut dynamic.initiators))
            .find(|initiator| initiator.pair.number == cqe.pair())
            .and_then(|initiator| match initiator.usage {
                Use::Held { slot, .. } => Some((slot, &mut initiator.ring)),
                Use::Free | Use::Recovering => None,
            }),
        };
        if let Some((slot, identifier)) =
            found.and_then(|(slot, ring)| Some((slot, ring.complete(cqe.index())?)))
        {
            self.sent(slot, &cqe.completion(), Class::of(identifier).1, events);
        }
        Ok(())
    }

    #[inline]
    fn ring_received(&mut self, cqe: &Cqe, events: Option<&mut impl Report>) -> Result<()> {
        let Some(mlx5) = self.mlx5.as_deref_mut() else {
            return Ok(());
        };
        let buffer = mlx5.posted.get(usize::from(cqe.index())).copied();
        let buffer = buffer.ok_or_else(|| {
            Error::new(
                Status::DEVICE,
                "the NIC completed a receive that it was not given",
            )
        })?;
        mlx5.receives.recycle(cqe.index());
        let labelled = mlx5
            .dynamic
            .as_ref()
            .is_some_and(|dynamic| dynamic.target.number == cqe.pair());
        let slot = if labelled {
            None
        } else {
            self.by_number.get(&cqe.pair()).copied()
        };
        if matches!(cqe.kind(), MLX5_CQE_RESP_SEND | MLX5_CQE_RESP_SEND_IMM) {
            let bytes = cqe
                .scattered()
                .unwrap_or_else(|| self.receive_buffers.start(buffer, cqe.length() as usize));
            // SAFETY: the entry and the buffer are ours until they are given back, after this.
            let bytes = unsafe { &*bytes };
            if let Some(slot) = slot {
                self.arrived(slot, bytes, cqe.immediate(), events);
            } else if labelled
                && let Some((label, bytes)) = bytes.split_first_chunk::<LABEL>()
                && let Some(slot) = self.labelled_link(u64::from_le_bytes(*label))
            {
                self.arrived(slot, bytes, cqe.immediate(), events);
            }
        } else if let Some(slot) = slot {
            self.not_a_message(slot, &cqe.completion());
        }
        self.post_to_ring(&[buffer])
    }

    /// As `Transport::arm`.
    pub(super) fn arm_mlx5(&mut self) -> bool {
        !self.has_idle_initiator() && self.mlx5.as_deref_mut().is_none_or(|mlx5| mlx5.ring.arm())
    }
}
