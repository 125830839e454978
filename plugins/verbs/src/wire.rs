//! What carries a link's work requests.

use memlane_plugin_api::Result;

use crate::links::link::Terms;
use crate::mlx5::dynamic::Route;
use crate::mlx5::send_ring::SendRing;
use crate::mlx5::tags::Partial;
use crate::nic::{QueuePair, TagPair};
use crate::sys::*;

/// The attributes with which a queue pair becomes ready to receive, and to send.
const RECEIVING: u32 = IBV_QP_AV
    | IBV_QP_PATH_MTU
    | IBV_QP_DEST_QPN
    | IBV_QP_RQ_PSN
    | IBV_QP_MAX_DEST_RD_ATOMIC
    | IBV_QP_MIN_RNR_TIMER;
pub const SENDING: u32 =
    IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

pub enum Wire {
    /// A reliable queue pair, to which the library posts.
    Library(QueuePair),
    /// The same, posted to directly.
    Direct(QueuePair, Box<SendRing>),
    /// The port's shared initiators and target.
    Dynamic(Box<Route>),
    Matched(Box<Matched>),
    /// The link has failed.
    Gone,
}

/// Queue pairs on a tag-matching queue. The NIC carries out rendezvous only on a pair whose send
/// side is its own, so each side sends from one pair to the peer's other.
pub struct Matched {
    pub ring: Box<SendRing>,
    pub sender: TagPair,
    /// None if the peer matches no tags.
    pub receiver: Option<TagPair>,
    pub partial: Partial,
    pub gathered: Vec<u8>,
}

impl Wire {
    /// The numbers of its own queue pairs: the one that sends, and any other.
    pub fn numbers(&self) -> [Option<u32>; 2] {
        match self {
            Self::Library(pair) | Self::Direct(pair, _) => [Some(pair.number), None],
            Self::Matched(pairs) => [
                Some(pairs.sender.number),
                pairs.receiver.as_ref().map(|pair| pair.number),
            ],
            Self::Dynamic(_) | Self::Gone => [None; 2],
        }
    }

    /// Changes all its own queue pairs.
    pub fn modify(&self, state: u32, mask: u32, attributes: &ibv_qp_attr) -> Result<()> {
        match self {
            Self::Library(pair) | Self::Direct(pair, _) => pair.modify(state, mask, attributes),
            Self::Matched(pairs) => {
                let first = pairs.sender.modify(state, mask, attributes);
                pairs
                    .receiver
                    .iter()
                    .try_for_each(|pair| pair.modify(state, mask, attributes))
                    .and(first)
            }
            Self::Dynamic(_) | Self::Gone => Ok(()),
        }
    }

    pub fn join(&mut self, peer: &Terms, attributes: &ibv_qp_attr) -> Result<()> {
        if let Self::Dynamic(route) = self {
            route.join(peer);
        } else if let Self::Matched(pairs) = self
            && let Some(receiver) = &pairs.receiver
        {
            let crossed = ibv_qp_attr {
                dest_qp_num: peer.receiver.get() & 0xff_ffff,
                ..*attributes
            };
            pairs.sender.modify(IBV_QPS_RTR, RECEIVING, &crossed)?;
            receiver.modify(IBV_QPS_RTR, RECEIVING, attributes)?;
        } else {
            self.modify(IBV_QPS_RTR, RECEIVING, attributes)?;
        }
        self.modify(IBV_QPS_RTS, SENDING, attributes)
    }

    /// Sets what the peer may do to memory from now on. What this side has posted still goes out.
    pub fn allow(&self, access: u32) -> Result<()> {
        let attributes = ibv_qp_attr {
            qp_access_flags: access,
            ..ibv_qp_attr::ZERO
        };
        match self {
            // The other pair serves only rendezvous, which stay pending until it is destroyed.
            Self::Matched(pairs) => (pairs.receiver.as_ref().unwrap_or(&pairs.sender)).modify(
                IBV_QPS_RTS,
                IBV_QP_ACCESS_FLAGS,
                &attributes,
            ),
            _ => self.modify(IBV_QPS_RTS, IBV_QP_ACCESS_FLAGS, &attributes),
        }
    }
}
