//! Reliability over datagrams: sequence numbers, cumulative acknowledgements and go-back-N. It does
//! no I/O and reads no clock.
//!
//! Messages that go over a link take sequence numbers too, without carrying them. A sender uses a
//! link only while all its datagrams are acknowledged, and a datagram that overtakes the link finds a
//! gap. So order holds across each change.

use std::collections::VecDeque;
use std::time::Duration;

use memlane_plugin_api::Token;

use super::packet::Kind;

const FIRST_WINDOW: u8 = 16;
const LARGEST_WINDOW: u8 = 32;
const FIRST_PAUSE: Duration = Duration::from_millis(10);
/// The pause doubles this often, to about a second.
const DOUBLINGS: u8 = 7;

pub struct Packet {
    pub kind: Kind,
    pub body: Box<[u8]>,
    /// Completes when the packet is acknowledged.
    pub token: Token,
}

pub struct Stream {
    /// The oldest has the number `first`.
    unacknowledged: VecDeque<Packet>,
    first: u32,
    /// How many of them are on their way, and how many may be.
    flying: u8,
    window: u8,
    /// Time-outs since the last acknowledgement.
    timeouts: u8,
    expected: u32,
    /// The peer has been told of the gap at `expected`.
    has_told_gap: bool,
    /// `Ack` or `Gap`.
    owed: Option<Kind>,
}

/// How long to wait after that many time-outs. Senders that collided once must not do so again, so
/// `random` moves it by up to half.
pub fn pause(timeouts: u8, random: u8) -> Duration {
    FIRST_PAUSE * (1 << timeouts.min(DOUBLINGS)) * (128 + u32::from(random)) / 256
}

impl Stream {
    pub fn new() -> Self {
        Self {
            unacknowledged: VecDeque::new(),
            first: 0,
            flying: 0,
            window: FIRST_WINDOW,
            timeouts: 0,
            expected: 0,
            has_told_gap: false,
            owed: None,
        }
    }

    /// The packets that are not acknowledged.
    #[inline]
    pub fn backlog(&self) -> usize {
        self.unacknowledged.len()
    }

    pub fn has_messages(&self) -> bool {
        (self.unacknowledged.iter()).any(|packet| packet.kind == Kind::Message)
    }

    pub fn is_waiting(&self) -> bool {
        self.flying > 0
    }

    pub fn timeouts(&self) -> u8 {
        self.timeouts
    }

    pub fn expected(&self) -> u32 {
        self.expected
    }

    /// Returns the acknowledgement that will cover it.
    pub fn push(&mut self, packet: Packet) -> u32 {
        self.unacknowledged.push_back(packet);
        self.first.wrapping_add(self.backlog() as u32)
    }

    /// Counts a message that has left by a link. There is no backlog.
    #[inline]
    pub fn sent_by_link(&mut self) {
        self.first = self.first.wrapping_add(1);
    }

    pub fn arrived_by_link(&mut self, count: u32) {
        self.expected = self.expected.wrapping_add(count);
        self.has_told_gap &= count == 0;
    }

    /// The next datagram to send, with its number and body. `transmitted` must follow if it leaves.
    /// Without `has_room`, it is at most an acknowledgement.
    pub fn next(&self, has_room: bool) -> Option<(Kind, u32, &[u8])> {
        let packet = (self.unacknowledged.get(self.flying.into()))
            .filter(|_| has_room && self.flying < self.window && self.owed != Some(Kind::Gap));
        match packet {
            Some(Packet { kind, body, .. }) => {
                Some((*kind, self.first.wrapping_add(self.flying.into()), body))
            }
            None => Some((self.owed?, 0, &[])),
        }
    }

    pub fn transmitted(&mut self, kind: Kind) {
        self.flying += u8::from(kind < Kind::Ack);
        self.owed = None;
    }

    /// Takes out the oldest packet, if `ack` covers it.
    pub fn acknowledge(&mut self, ack: u32) -> Option<Packet> {
        if !(1..=self.backlog()).contains(&(ack.wrapping_sub(self.first) as usize)) {
            return None;
        }
        (self.flying, self.timeouts) = (self.flying.saturating_sub(1), 0);
        self.window = LARGEST_WINDOW.min(self.window + 1);
        self.give_up()
    }

    /// Takes out the oldest packet.
    pub fn give_up(&mut self) -> Option<Packet> {
        let packet = self.unacknowledged.pop_front()?;
        self.first = self.first.wrapping_add(1);
        if self.unacknowledged.is_empty() {
            // Most of a hundred thousand peers are idle.
            (self.unacknowledged, self.flying) = (VecDeque::new(), 0);
        }
        Some(packet)
    }

    /// The peer has seen a gap. Returns how many packets are sent again.
    pub fn go_back(&mut self) -> usize {
        self.window = (self.window / 2).max(2);
        std::mem::take(&mut self.flying).into()
    }

    /// The peer may only be busy, so one packet is enough to ask.
    pub fn time_out(&mut self) {
        (self.flying, self.window) = (0, 1);
        self.timeouts = self.timeouts.saturating_add(1);
    }

    pub fn owe_ack(&mut self) {
        self.owed.get_or_insert(Kind::Ack);
    }

    /// Whether a numbered packet is the next, and so to be used.
    pub fn receive(&mut self, sequence: u32) -> bool {
        let ahead = sequence.wrapping_sub(self.expected) as i32;
        if ahead == 0 {
            self.arrived_by_link(1);
            self.owed = Some(Kind::Ack);
        } else if ahead < 0 {
            self.owe_ack();
        } else if !std::mem::replace(&mut self.has_told_gap, true) {
            self.owed = Some(Kind::Gap);
        }
        ahead == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The network drops, repeats and reorders datagrams, and the link is slower than it.
    #[test]
    fn every_message_arrives_once_and_in_order_across_the_wrap_and_changes_of_carrier() {
        const COUNT: u32 = 3000;
        for mut seed in 1..20_u64 {
            let mut random = |below: usize| {
                seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                (seed >> 33) as usize % below
            };
            let [mut sender, mut receiver] = [(); 2].map(|()| Stream::new());
            (sender.first, receiver.expected) = (u32::MAX - 500, u32::MAX - 500);
            let (mut out, mut back, mut link) = (Vec::new(), Vec::new(), VecDeque::new());
            let (mut sent, mut arrived, mut by_link) = (0, 0, 0);
            while arrived < COUNT || sender.backlog() > 0 {
                match random(9) {
                    0 if sent < COUNT && sent / 20 % 2 == 0 => {
                        sender.push(Packet {
                            kind: Kind::Message,
                            body: sent.to_le_bytes().into(),
                            token: Token(sent.into()),
                        });
                        sent += 1;
                    }
                    0 if sent < COUNT && sender.backlog() == 0 => {
                        sender.sent_by_link();
                        link.push_back(sent);
                        (sent, by_link) = (sent + 1, by_link + 1);
                    }
                    1 => {
                        if let Some((kind, number, body)) = sender.next(random(4) > 0) {
                            let copies = [0, 2, 1, 1, 1][random(5)];
                            out.extend(vec![(number, body.to_vec()); copies]);
                            sender.transmitted(kind);
                        }
                    }
                    2 | 3 if !out.is_empty() => {
                        let (number, body) = out.remove(random(out.len().min(3)));
                        if receiver.receive(number) {
                            assert_eq!(body, arrived.to_le_bytes());
                            arrived += 1;
                        }
                    }
                    4 => {
                        if let Some((kind, ..)) = receiver.next(false) {
                            back.extend((random(5) > 0).then_some((kind, receiver.expected())));
                            receiver.transmitted(kind);
                        }
                    }
                    5 if !back.is_empty() => {
                        let (kind, ack) = back.remove(random(back.len()));
                        while let Some(packet) = sender.acknowledge(ack) {
                            assert!(packet.token.0 < arrived.into());
                        }
                        _ = (kind == Kind::Gap).then(|| sender.go_back());
                    }
                    6 if random(3) == 0 && !link.is_empty() => {
                        assert_eq!(link.pop_front(), Some(arrived));
                        receiver.arrived_by_link(1);
                        arrived += 1;
                    }
                    7 if random(20) == 0 && sender.is_waiting() => sender.time_out(),
                    _ => {}
                }
            }
            assert_eq!(by_link, COUNT / 2);
        }
    }
}
