//! Frames: what one message of a transport holds. The first byte gives the kind.
//!
//! A message frame is laid out by hand, in little-endian order, because it is the hot path:
//!
//! | Bytes | Field |
//! |---|---|
//! | 1, 1, 2 | kind, class, flags |
//! | 2, 2 | channel, length of the header |
//! | 8, 8 | word, extra |
//! | 8 | request id, only if its flag is set |
//! | … | header, then the body |

use serde::Serialize;

use super::control::{Control, Fault, Method};

/// The longest header of an active message.
pub const MAX_HEADER: usize = 1024;
/// The longest eager message.
pub const MAX_EAGER: u64 = 1 << 20;
/// What a message frame holds before its header, without a request id and with one.
pub const PREFIX: usize = 24;
pub const MAX_PREFIX: usize = PREFIX + 8;
/// What a data frame holds before its bytes.
pub const DATA_PREFIX: usize = 16;

/// The channel of a put's frame that is copied into place on arrival, outside the window.
pub const PUSHED_CHANNEL: u16 = 1;

const DATA: u8 = 5;
const CONTROL: u8 = 6;
const HELLO: u8 = 7;
const GOODBYE: u8 = 8;
const FRAGMENT: u8 = 9;
const FIN: u8 = 10;

// The fields of a message frame's first word.
const KIND: u64 = 0xff;
const CLASS: u64 = 3 << 8;
const HAS_EXTRA: u64 = 1 << 16;
const HAS_REQUEST_ID: u64 = 1 << 17;
const FIN_ON_ARRIVAL: u64 = 1 << 18;
const CHANNEL: u64 = 0xffff << CHANNEL_SHIFT;
const HEADER: u64 = 0xffff << HEADER_SHIFT;
const CHANNEL_SHIFT: u32 = 32;
const HEADER_SHIFT: u32 = 48;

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

/// What follows the header of a message frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BodyKind {
    /// The payload.
    Eager = 1,
    /// A [`RemoteBuffer`](super::key::RemoteBuffer).
    Rts = 2,
    /// A [`Fault`]: the sender could not read its buffer.
    Lost = 3,
    /// The payload's length in eight bytes, and then its first bytes. `Frame::Fragment` has the rest.
    First = 4,
}

/// A message frame's prefix, in the words in which it travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// Without the length of the header. With narrower fields, a copy's loads would wait for their stores.
    head: u64,
    pub word: u64,
    extra: u64,
    request_id: u64,
}

impl Envelope {
    /// Of an eager message.
    #[inline]
    pub fn new(class: Class, channel: u16, word: u64, extra: Option<u64>) -> Self {
        Self {
            head: BodyKind::Eager as u64
                | (class as u64) << 8
                | extra.map_or(0, |_| HAS_EXTRA)
                | u64::from(channel) << CHANNEL_SHIFT,
            word,
            extra: extra.unwrap_or(0),
            request_id: 0,
        }
    }

    /// The same envelope, moved field by field, so that the original can stay in registers.
    #[inline(always)]
    pub fn rebuilt(self) -> Self {
        Self {
            head: self.head,
            word: self.word,
            extra: self.extra,
            request_id: self.request_id,
        }
    }

    #[inline]
    fn has(&self, flag: u64) -> bool {
        self.head & flag != 0
    }

    #[inline]
    pub fn channel(&self) -> u16 {
        (self.head >> CHANNEL_SHIFT) as u16
    }

    #[inline]
    pub fn class(&self) -> Class {
        match self.head >> 8 & 3 {
            0 => Class::Tagged,
            1 => Class::Active,
            2 => Class::Put,
            _ => Class::Reply,
        }
    }

    #[inline]
    pub fn kind(&self) -> BodyKind {
        match self.head as u8 {
            1 => BodyKind::Eager,
            2 => BodyKind::Rts,
            3 => BodyKind::Lost,
            _ => BodyKind::First,
        }
    }

    /// Only an eager message gets its FIN on arrival.
    #[inline]
    pub fn with_kind(mut self, kind: BodyKind) -> Self {
        let dropped = KIND | (FIN_ON_ARRIVAL * u64::from(kind != BodyKind::Eager));
        self.head = self.head & !dropped | kind as u64;
        self
    }

    /// Whether the payload is in the frame, and the sender waits for no FIN.
    #[inline]
    pub fn is_self_contained(&self) -> bool {
        self.head & (KIND | HAS_REQUEST_ID) == BodyKind::Eager as u64
    }

    #[inline]
    pub fn extra(&self) -> Option<u64> {
        self.has(HAS_EXTRA).then_some(self.extra)
    }

    /// The sender waits for a FIN with this.
    #[inline]
    pub fn request_id(&self) -> Option<u64> {
        self.has(HAS_REQUEST_ID).then_some(self.request_id)
    }

    #[inline]
    pub fn with_request_id(mut self, id: Option<u64>) -> Self {
        match id {
            Some(id) => (self.head, self.request_id) = (self.head | HAS_REQUEST_ID, id),
            None => self.head &= !(HAS_REQUEST_ID | FIN_ON_ARRIVAL),
        }
        self
    }

    /// Asks for a FIN: after the match, or with `on_arrival` even if the message finds no receive. The
    /// request id is filled in when the message leaves.
    #[inline]
    pub fn with_fin(mut self, on_arrival: bool) -> Self {
        self.head |= HAS_REQUEST_ID | (FIN_ON_ARRIVAL * u64::from(on_arrival));
        self
    }

    #[inline]
    pub fn wants_fin_on_arrival(&self) -> bool {
        self.has(FIN_ON_ARRIVAL)
    }

    /// The length of an active message's header, if that stays with the sender until it is asked for.
    #[inline]
    pub fn withheld_header(&self) -> Option<u64> {
        self.extra()
            .filter(|_| self.class() == Class::Active && self.has(HAS_REQUEST_ID))
    }

    pub fn withhold_header(&mut self, length: usize) {
        (self.head, self.extra) = (self.head | HAS_EXTRA, length as u64);
    }

    #[inline]
    pub fn prefix_length(&self) -> usize {
        PREFIX + 8 * usize::from(self.has(HAS_REQUEST_ID))
    }

    /// The first [`prefix_length`](Self::prefix_length) bytes count.
    #[inline]
    pub fn prefix(&self, header_length: usize) -> [[u8; 8]; MAX_PREFIX / 8] {
        let first = self.head | (header_length as u64) << HEADER_SHIFT;
        [
            first.to_le_bytes(),
            self.word.to_le_bytes(),
            self.extra.to_le_bytes(),
            self.request_id.to_le_bytes(),
        ]
    }
}

/// A message frame whose body is not yet looked at.
#[derive(Clone, Copy, Debug)]
pub struct MessageFrame<'a> {
    pub envelope: Envelope,
    pub header: &'a [u8],
    pub body: &'a [u8],
}

#[inline]
fn take_u64(bytes: &mut &[u8]) -> Option<u64> {
    let (word, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(u64::from_le_bytes(*word))
}

impl<'a> MessageFrame<'a> {
    /// `None` for other frames, and for malformed ones.
    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        let first = take_u64(&mut bytes)?;
        let head = first & !HEADER;
        let mut envelope = Envelope {
            head,
            word: take_u64(&mut bytes)?,
            extra: take_u64(&mut bytes)?,
            request_id: 0,
        };
        let mut known = KIND | CLASS | HAS_EXTRA | CHANNEL;
        match (head as u8, envelope.has(HAS_REQUEST_ID)) {
            (1 | 3 | 4, false) => {}
            (kind @ (1 | 2), true) => {
                known |= HAS_REQUEST_ID | (FIN_ON_ARRIVAL * u64::from(kind == 1));
                envelope.request_id = take_u64(&mut bytes)?;
            }
            _ => return None,
        }
        let header_length = (first >> HEADER_SHIFT) as usize;
        let longest = match envelope.class() {
            Class::Active => MAX_HEADER,
            _ => 0,
        };
        if envelope.head & !known != 0 || header_length > longest {
            return None;
        }
        let (header, body) = bytes.split_at_checked(header_length)?;
        Some(Self {
            envelope,
            header,
            body,
        })
    }

    /// The bytes of its header and body.
    #[inline]
    pub fn size(&self) -> usize {
        self.header.len() + self.body.len()
    }

    pub fn fault(&self) -> Option<Fault> {
        postcard::from_bytes(self.body).ok()
    }

    /// The length of the whole payload and its first bytes, if this is a first fragment.
    pub fn first_fragment(&self) -> Option<(u64, &'a [u8])> {
        let mut bytes = self.body;
        let length = take_u64(&mut bytes).filter(|&length| length > bytes.len() as u64)?;
        (self.envelope.kind() == BodyKind::First).then_some((length, bytes))
    }
}

/// A self-contained message frame whose class is known where it is used, so that the compiler leaves the
/// other cases out. Only its first word has been read, so it takes few registers.
#[derive(Clone, Copy)]
pub struct SelfContained<'a> {
    head: u64,
    header_length: usize,
    prefix: &'a [u8; PREFIX],
    contents: &'a [u8],
}

impl<'a> SelfContained<'a> {
    /// It accepts what `MessageFrame::parse` does, if that is self-contained and of this class, but for a
    /// header of `MAX_HEADER`: the others have a mask.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8], class: Class) -> Option<Self> {
        let (prefix, contents) = bytes.split_first_chunk::<PREFIX>()?;
        let found = take_u64(&mut &prefix[..])?;
        let bare = Envelope::new(class, 0, 0, None).head;
        const _: () = assert!(MAX_HEADER.is_power_of_two());
        let header = ((MAX_HEADER as u64 - 1) << HEADER_SHIFT) * u64::from(class == Class::Active);
        if found & !(HAS_EXTRA | CHANNEL | header) != bare {
            return None;
        }
        let header_length = (found >> HEADER_SHIFT) as usize * usize::from(class == Class::Active);
        (header_length <= contents.len()).then_some(Self {
            head: bare | found & (HAS_EXTRA | CHANNEL),
            header_length,
            prefix,
            contents,
        })
    }

    /// The header, then the payload.
    #[inline]
    pub fn contents(&self) -> &'a [u8] {
        self.contents
    }

    #[inline(always)]
    pub fn frame(&self) -> MessageFrame<'a> {
        let (words, _) = self.prefix.as_chunks();
        let (header, body) = self.contents.split_at(self.header_length);
        MessageFrame {
            envelope: Envelope {
                head: self.head,
                word: u64::from_le_bytes(words[1]),
                extra: u64::from_le_bytes(words[2]),
                request_id: 0,
            },
            header,
            body,
        }
    }
}

/// A frame that does not start a message.
#[derive(Debug)]
pub enum Frame<'a> {
    /// The next bytes of an eager message.
    Fragment(&'a [u8]),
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
    #[inline]
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        match frame {
            [FRAGMENT, _, _, _, _, _, _, _, bytes @ ..] => Some(Self::Fragment(bytes)),
            [DATA, _, _, _, _, _, _, _, rest @ ..] => {
                let mut bytes = rest;
                Some(Self::Data {
                    part: take_u64(&mut bytes)?,
                    bytes,
                })
            }
            [FIN, method, _, _, _, _, _, _, id @ ..] => Some(Self::Control(Control::Fin {
                request_id: u64::from_le_bytes(id.try_into().ok()?),
                result: Ok(*Method::ALL.get(usize::from(*method))?),
            })),
            [CONTROL, rest @ ..] => decode_control(rest).map(Self::Control),
            [GOODBYE] => Some(Self::Goodbye),
            [HELLO, super::VERSION, last, bytes @ ..] => Some(Self::Hello {
                last: *last != 0,
                bytes,
            }),
            _ => None,
        }
    }
}

#[inline(never)]
fn decode_control(bytes: &[u8]) -> Option<Control> {
    postcard::from_bytes(bytes).ok()
}

pub type FixedFrame = [u8; 16];

impl Control {
    /// The frame of a FIN without a fault. Every rendezvous waits for one, so it is laid out by hand too.
    #[inline]
    pub fn fixed(&self) -> Option<FixedFrame> {
        match *self {
            Self::Fin {
                request_id,
                result: Ok(method),
            } => Some(
                (u128::from(FIN) | (method as u128) << 8 | u128::from(request_id) << 64)
                    .to_le_bytes(),
            ),
            _ => None,
        }
    }
}

pub fn data_prefix(part: u64) -> [u8; DATA_PREFIX] {
    (u128::from(DATA) | u128::from(part) << 64).to_le_bytes()
}

pub fn hello_prefix(last: bool) -> [u8; 3] {
    [HELLO, super::VERSION, last.into()]
}

pub const FRAGMENT_PREFIX: [u8; 8] = (FRAGMENT as u64).to_le_bytes();
pub const CONTROL_PREFIX: [u8; 1] = [CONTROL];
pub const GOODBYE_FRAME: [u8; 1] = [GOODBYE];

/// Replaces the contents of `out` by `value`.
pub fn encode(value: &impl Serialize, out: &mut Vec<u8>) {
    out.clear();
    *out = postcard::to_extend(value, std::mem::take(out)).expect("plain data can be encoded");
}
