//! One reliable connection: its queue pair, its state and the work that the NIC has not finished.
//!
//! A link never ends at once. Its queue pair is stopped, the completion queue is drained of what
//! had arrived, and only after the queue pair is destroyed does unfinished work fail. So no buffer
//! is returned while the NIC could still touch it.
//!
//! A send succeeds only when the peer's NIC has acknowledged it, and so has put it in the peer's
//! completion queue. Hence no end of a link, on either side, loses a send that succeeded.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use memlane_plugin_api::{Cookie, Error, Result, Token};

use crate::credits::Credits;
use crate::handshake::{Packet, Terms};
use crate::settings::Settings;
use crate::sys::*;
use crate::wire::Wire;

/// The entries of a send queue.
pub const DEPTH: usize = 256;
/// The bytes with which a peer can ask each message to start.
pub const LABEL: usize = 8;
/// How long a stopped queue pair is given for its last completions and acknowledgements.
pub const SETTLING: Duration = Duration::from_millis(10);
/// Seven would mean for ever to some drivers.
const RETRIES: u8 = 6;

/// A request that is repeated until it is answered.
pub struct Dial {
    pub packet: Packet,
    /// The peer's `Presence` can be seen from here.
    pub is_near: bool,
    pub next_try: Instant,
    pub pause: Duration,
    pub deadline: Instant,
}

pub enum State {
    Dialing(Box<Dial>),
    /// A request is answered; the dialer has until then to confirm.
    Answered(Instant),
    Open,
    /// The host has disconnected or shut it down. It ends when the peer acknowledges the farewell.
    Closing {
        deadline: Instant,
        /// The link's `retired` when the deadline was set.
        retired: u16,
        said_farewell: bool,
    },
    /// It is destroyed at that time.
    Ending(Instant, Error),
    /// The host has been told, and has yet to disconnect.
    Failed(Error),
}

/// What a work request holds until it completes.
pub enum Work {
    Nothing,
    /// With its buffer, unless it is inline or the host's.
    Message(Token, Option<u32>),
    /// The read behind a put's write, which pushes the bytes into the peer's memory.
    Put(Token),
    /// A read that the peer's NIC checks and serves in one step.
    Get(Token),
    /// A read that the peer's NIC may go on serving after its host has disconnected and reused the
    /// memory. It counts only if the NIC still grants another read afterwards.
    UnconfirmedGet {
        token: Token,
        source: Rdma,
        /// It takes several packets.
        long: bool,
    },
    /// A read of the peer's status word, which confirms that get or else is a keepalive.
    StatusRead(Option<Token>),
    /// A read of the peer's status word, which tells whether the messages before it found their link.
    Receipt,
    /// As `Put`, behind an atomic: the update's slot, and the buffer for the old value.
    Atomic(u32, u32),
    Farewell,
}

pub struct Link {
    pub wire: Wire,
    /// What the peer has asked each message to start with.
    pub label: Option<u64>,
    pub state: State,
    /// Set while the host knows the connection and wants its events.
    pub cookie: Option<Cookie>,
    /// This side answered, and the host has not heard of it. Its first message changes that, even
    /// if the link is ending by then.
    pub unconfirmed: bool,
    /// Tells it from earlier links in the same slot.
    pub serial: u32,
    pub path: ibv_ah_attr,
    pub terms: Terms,
    pub peer_tag: u64,
    /// The number of the peer's datagram queue pair.
    pub peer_mailbox: u32,
    pub peer_status: Rdma,
    /// The dialer's name for it, and the listener's secret.
    pub name: u64,
    pub secret: [u8; 16],
    /// This side is the listener.
    pub is_answered: bool,
    pub process: Option<OwnedFd>,
    pub credits: Credits,
    /// Oldest first; the oldest has the number `retired`.
    pub work: VecDeque<Work>,
    pub retired: u16,
    /// Messages that a shared target has acknowledged, until their `Receipt`.
    pub acknowledged: Vec<Token>,
    /// The gets of several packets in `work`.
    pub long_gets: u32,
    /// The most bytes in one packet.
    pub packet_size: u32,
    /// Requests since the last one that asked for a completion.
    pub unsignalled: u32,
    /// The number and status of the first request that failed.
    pub culprit: Option<(u16, u32)>,
    /// The round of progress in which it last sent, and how many messages it did.
    pub burst: (u64, u32),
    /// Whether it sent a message since the last keepalive.
    pub busy: bool,
    /// It is in the list of links that owe their peer a notice.
    pub listed: bool,
    /// What it owes besides credits: its first message, and a keepalive.
    pub owes_greeting: bool,
    pub owes_keepalive: bool,
}

impl Link {
    /// Joins the queue pair to the peer's. `port` has the attributes that all links share.
    pub fn join(&mut self, peer: &Terms, own_reads: u8, port: ibv_qp_attr) -> Result<()> {
        let attributes = ibv_qp_attr {
            ah_attr: self.path,
            path_mtu: self.terms.mtu.min(peer.mtu).into(),
            dest_qp_num: peer.queue_pair.get() & 0xff_ffff,
            rq_psn: peer.first_packet.get() & 0xff_ffff,
            sq_psn: self.terms.first_packet.get(),
            max_dest_rd_atomic: self.terms.reads,
            max_rd_atomic: own_reads.min(peer.reads),
            ..port
        };
        self.wire.join(peer, &attributes)?;
        self.label = (peer.labelled != 0).then_some(peer.label.get());
        self.peer_status = Rdma {
            remote_addr: peer.status_word.get(),
            rkey: peer.status_key.get(),
        };
        self.packet_size = 128 << attributes.path_mtu;
        self.credits.available = peer.credits.get().into();
        Ok(())
    }

    /// Why it is ending, if it is.
    pub fn ending(&self) -> Option<&Error> {
        match &self.state {
            State::Ending(_, error) => Some(error),
            _ => None,
        }
    }

    /// Whether a put or a get is under way, each of which may take long.
    pub fn is_transferring(&self) -> bool {
        self.work.iter().any(|work| {
            matches!(
                work,
                Work::Put(_) | Work::Get(_) | Work::UnconfirmedGet { .. }
            )
        })
    }

    pub fn is_sending(&self) -> bool {
        matches!(
            self.state,
            State::Open
                | State::Closing {
                    said_farewell: false,
                    ..
                }
        )
    }
}

/// How a reliable queue pair retries.
pub fn common_attributes(settings: &Settings) -> ibv_qp_attr {
    ibv_qp_attr {
        // 0.64 ms, and for ever: a peer that is not receiving is not dead.
        min_rnr_timer: 12,
        rnr_retry: 7,
        timeout: ack_timeout(settings.peer_timeout),
        retry_cnt: RETRIES,
        ..ibv_qp_attr::ZERO
    }
}

/// The NIC waits 4.096 µs times two to this power for each acknowledgement. It is the smallest with
/// which all tries last `peer_timeout`.
fn ack_timeout(peer_timeout: Duration) -> u8 {
    let total = |power: &u8| Duration::from_nanos(4096 << power) * u32::from(RETRIES + 1);
    (8..31)
        .find(|power| total(power) >= peer_timeout)
        .unwrap_or(31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nic_gives_up_no_sooner_than_the_timeout() {
        assert_eq!(ack_timeout(Duration::from_secs(30)), 20);
        assert_eq!(ack_timeout(Duration::from_secs(31)), 21);
        assert_eq!(ack_timeout(Duration::from_secs(1 << 30)), 31);
    }
}
