//! Frames: what one message of a transport holds. The first byte gives the kind.
//!
//! A message frame is laid out by hand, in little-endian order, because it is the hot path:
//!
//! | Bytes | Field |
//! |---|---|
//! | 1, 1, 2 | kind, class, flags |
//! | 2, 2 | channel, length of the header |
//! | 8 | word |
//! | 8, 8 | extra and ticket, each only if its flag is set |
//! | … | header, then the payload, offer or fault |

use serde::Serialize;

use super::control::{Control, Fault, Method};
use super::key::Offer;

/// The longest header of an active message.
pub const MAX_HEADER: usize = 1024;
/// The most that a message frame holds before its header.
pub const MAX_PREFIX: usize = 32;
/// What a data frame holds before its bytes.
pub const DATA_PREFIX: usize = 16;

/// The channel of a put's frame that is copied into place on arrival, outside the window.
pub const PUSHED_CHANNEL: u16 = 1;

const EAGER: u8 = 1;
const OFFER: u8 = 2;
const LOST: u8 = 3;
const DATA: u8 = 4;
const CONTROL: u8 = 5;
const HELLO: u8 = 6;
const READ: u8 = 7;
const GOODBYE: u8 = 8;

const HAS_EXTRA: u16 = 1;
const HAS_TICKET: u16 = 2;
const ENDS_ON_ARRIVAL: u16 = 4;

/// What a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// `word` is the tag, and `extra` the immediate data.
    Tagged,
    /// `channel` names the handler, and `extra` is the length of a header that is withheld.
    Active,
    /// `word` is the region, and `extra` the address.
    Put,
    /// Answers a get; `word` is its request.
    Reply,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub class: Class,
    pub channel: u16,
    pub word: u64,
    pub extra: Option<u64>,
    /// The sender waits for `Finish` with this.
    pub ticket: Option<u64>,
    /// It gets its `Finish` even if it finds no receive. Only for an eager message with a ticket.
    pub ends_on_arrival: bool,
}

/// What follows the header of a message frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BodyKind {
    Eager = EAGER as isize,
    Offer = OFFER as isize,
    /// The sender could not read its buffer.
    Lost = LOST as isize,
}

/// The first word of an eager frame that has neither a header nor a ticket.
#[derive(Clone, Copy)]
pub struct Head(u64);

impl Head {
    #[inline(always)]
    pub fn new(class: Class, channel: u16, has_extra: bool) -> Self {
        Self(first_word(
            BodyKind::Eager,
            class,
            if has_extra { HAS_EXTRA } else { 0 },
            channel,
            0,
        ))
    }

    #[inline(always)]
    fn has_extra(self) -> bool {
        (self.0 >> 16) as u16 & HAS_EXTRA != 0
    }

    #[inline(always)]
    pub fn prefix_length(self) -> usize {
        if self.has_extra() { 24 } else { 16 }
    }

    /// # Safety
    /// `out` has room for [`prefix_length`](Self::prefix_length) bytes.
    #[inline(always)]
    pub unsafe fn write_prefix(self, word: u64, extra: u64, out: *mut u8) {
        let out = out.cast::<u64>();
        // SAFETY: the caller's promise.
        unsafe {
            out.write_unaligned(self.0.to_le());
            out.add(1).write_unaligned(word.to_le());
            if self.has_extra() {
                out.add(2).write_unaligned(extra.to_le());
            }
        }
    }
}

#[inline(always)]
fn first_word(kind: BodyKind, class: Class, flags: u16, channel: u16, header_length: usize) -> u64 {
    kind as u64
        | (class as u64) << 8
        | u64::from(flags) << 16
        | u64::from(channel) << 32
        | (header_length as u64) << 48
}

impl Envelope {
    #[inline(always)]
    pub fn new(class: Class, word: u64) -> Self {
        Self {
            class,
            channel: 0,
            word,
            extra: None,
            ticket: None,
            ends_on_arrival: false,
        }
    }

    /// The length of an active message's header, if that stays with the sender until it is asked for.
    #[inline(always)]
    pub fn withheld_header(&self) -> Option<u64> {
        self.extra
            .filter(|_| self.class == Class::Active && self.ticket.is_some())
    }

    pub fn withhold_header(&mut self, length: usize) {
        self.extra = Some(length as u64);
    }

    /// Reads the words that follow the first one.
    #[inline(always)]
    fn take(bytes: &mut &[u8], class: Class, flags: u16, channel: u16) -> Option<Self> {
        let word = take_u64(bytes)?;
        let mut optional = |flag| match flags & flag {
            0 => Some(None),
            _ => take_u64(bytes).map(Some),
        };
        Some(Self {
            class,
            channel,
            word,
            extra: optional(HAS_EXTRA)?,
            ticket: optional(HAS_TICKET)?,
            ends_on_arrival: flags & ENDS_ON_ARRIVAL != 0,
        })
    }

    #[inline(always)]
    pub fn prefix_length(&self) -> usize {
        16 + 8 * (usize::from(self.extra.is_some()) + usize::from(self.ticket.is_some()))
    }

    /// Fills the first [`prefix_length`](Self::prefix_length) bytes of `out`.
    #[inline(always)]
    pub fn write_prefix(&self, kind: BodyKind, header_length: usize, out: &mut [u8]) {
        let flags = self.extra.map_or(0, |_| HAS_EXTRA)
            | self.ticket.map_or(0, |_| HAS_TICKET)
            | (ENDS_ON_ARRIVAL * u16::from(self.ends_on_arrival));
        let head = first_word(kind, self.class, flags, self.channel, header_length);
        out[..8].copy_from_slice(&head.to_le_bytes());
        out[8..16].copy_from_slice(&self.word.to_le_bytes());
        if let Some(extra) = self.extra {
            out[16..24].copy_from_slice(&extra.to_le_bytes());
        }
        if let Some(ticket) = self.ticket {
            let end = self.prefix_length();
            out[end - 8..end].copy_from_slice(&ticket.to_le_bytes());
        }
    }
}

/// A message frame whose body is not yet looked at.
#[derive(Debug)]
pub struct MessageFrame<'a> {
    pub envelope: Envelope,
    pub kind: BodyKind,
    pub header: &'a [u8],
    pub body: &'a [u8],
}

#[inline(always)]
fn take_u64(bytes: &mut &[u8]) -> Option<u64> {
    let (word, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(u64::from_le_bytes(*word))
}

impl<'a> MessageFrame<'a> {
    /// Only the most common frames: eager ones of `class`, without header or ticket.
    #[inline(always)]
    pub fn parse_small(bytes: &'a [u8], class: Class) -> Option<Self> {
        Self::parse_headless(bytes, BodyKind::Eager, class, 0)
    }

    /// Only a tagged offer without a header.
    #[inline(always)]
    pub fn parse_offer(bytes: &'a [u8]) -> Option<Self> {
        Self::parse_headless(bytes, BodyKind::Offer, Class::Tagged, HAS_TICKET)
    }

    /// One comparison checks the whole first word. `ticket` is `HAS_TICKET` or zero.
    #[inline(always)]
    fn parse_headless(
        mut bytes: &'a [u8],
        kind: BodyKind,
        class: Class,
        ticket: u16,
    ) -> Option<Self> {
        let head = take_u64(&mut bytes)?;
        let (flags, channel) = (
            (head >> 16) as u16 & HAS_EXTRA | ticket,
            (head >> 32) as u16,
        );
        if head != first_word(kind, class, flags, channel, 0) {
            return None;
        }
        Some(Self {
            envelope: Envelope::take(&mut bytes, class, flags, channel)?,
            kind,
            header: &[],
            body: bytes,
        })
    }

    /// `None` for other frames, and for malformed ones.
    #[inline(always)]
    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        let head = take_u64(&mut bytes)?;
        let kind = match head as u8 {
            EAGER => BodyKind::Eager,
            OFFER => BodyKind::Offer,
            LOST => BodyKind::Lost,
            _ => return None,
        };
        let class = *[Class::Tagged, Class::Active, Class::Put, Class::Reply]
            .get((head >> 8) as u8 as usize)?;
        let (flags, channel, header_length) = (
            (head >> 16) as u16,
            (head >> 32) as u16,
            (head >> 48) as usize,
        );
        let may_end_on_arrival = kind == BodyKind::Eager && flags & HAS_TICKET != 0;
        let known = HAS_EXTRA | HAS_TICKET | (ENDS_ON_ARRIVAL * u16::from(may_end_on_arrival));
        if flags & !known != 0 || header_length > MAX_HEADER {
            return None;
        }
        let envelope = Envelope::take(&mut bytes, class, flags, channel)?;
        let (header, body) = bytes.split_at_checked(header_length)?;
        Some(Self {
            envelope,
            kind,
            header,
            body,
        })
    }

    pub fn offer(&self) -> Option<Offer> {
        self.envelope.ticket.and_then(|_| Offer::decode(self.body))
    }

    pub fn fault(&self) -> Option<Fault> {
        postcard::from_bytes(self.body).ok()
    }
}

/// A frame that is not a message.
#[derive(Debug)]
pub enum Frame<'a> {
    /// The next bytes of a part that was pulled.
    Data {
        part: u64,
        bytes: &'a [u8],
    },
    Control(Control),
    /// Ends a connection whose lane cannot shut down one direction.
    Goodbye,
    /// The next bytes of the connection's `Hello`.
    Hello {
        last: bool,
        bytes: &'a [u8],
    },
}

impl<'a> Frame<'a> {
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        match frame {
            [DATA, _, _, _, _, _, _, _, rest @ ..] => {
                let mut bytes = rest;
                Some(Self::Data {
                    part: take_u64(&mut bytes)?,
                    bytes,
                })
            }
            [CONTROL, rest @ ..] => postcard::from_bytes(rest).ok().map(Self::Control),
            [GOODBYE] => Some(Self::Goodbye),
            [HELLO, super::VERSION, last, bytes @ ..] => Some(Self::Hello {
                last: *last != 0,
                bytes,
            }),
            _ => parse_read(frame).map(|ticket| {
                let result = Ok(Method::Rails);
                Self::Control(Control::Finish { ticket, result })
            }),
        }
    }
}

/// The most common `Finish`, that of a message which the receiver has read by gets, in a form that
/// takes no time to read.
#[inline(always)]
pub fn read_frame(ticket: u64) -> [u8; 16] {
    (u128::from(READ) | u128::from(ticket) << 64).to_le_bytes()
}

/// The ticket of such a frame.
#[inline(always)]
pub fn parse_read(frame: &[u8]) -> Option<u64> {
    let frame = u128::from_le_bytes(frame.try_into().ok()?);
    (frame as u64 == u64::from(READ)).then_some((frame >> 64) as u64)
}

pub fn data_prefix(part: u64) -> [u8; DATA_PREFIX] {
    (u128::from(DATA) | u128::from(part) << 64).to_le_bytes()
}

pub fn hello_prefix(last: bool) -> [u8; 3] {
    [HELLO, super::VERSION, last.into()]
}

pub const CONTROL_PREFIX: [u8; 1] = [CONTROL];
pub const GOODBYE_FRAME: [u8; 1] = [GOODBYE];

/// Replaces the contents of `out` by `value`.
pub fn encode(value: &impl Serialize, out: &mut Vec<u8>) {
    out.clear();
    *out = postcard::to_extend(value, std::mem::take(out)).expect("plain data can be encoded");
}
