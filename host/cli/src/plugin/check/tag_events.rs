//! Records the tag-offload callbacks, and holds each against the rules that apply in every case.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::{c_char, c_void};

use memlane_plugin_api::abi::*;

use super::events::{Record, enter, link_of};
use super::loaded::text;

const RECEIVES: &str = "a posted receive is consumed and then ends, or is cancelled, once; a forced cancel has no event";
const FRAGMENTS: &str = "fragments are marked first and more, carry their message's tag and note, \
     and have the immediate data on the last";

/// A message as the host got it.
#[derive(Clone, Debug, Default)]
pub struct Seen {
    pub link: usize,
    pub tag: u64,
    pub immediate: Option<u64>,
    /// An unexpected payload, or the header of a rendezvous that is left to the host.
    pub data: Vec<u8>,
    pub way: Way,
    /// How many untagged messages had come on link 0 when it was matched or reported.
    pub after: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Way {
    /// In a posted buffer.
    Placed { length: usize, rendezvous: bool },
    /// In these lengths of fragments.
    Fragments(Vec<usize>),
    Rts {
        address: u64,
        length: u64,
        key: Vec<u8>,
    },
    #[default]
    Requested,
}

/// Bytes that the host has kept, and what they were.
pub struct Held {
    pub descriptor: u64,
    pub address: usize,
    pub copy: Vec<u8>,
}

pub struct TagRecord {
    /// The receives that have not ended. Those that were consumed have their `Seen::after`.
    pub posted: BTreeMap<u64, Option<usize>>,
    pub ended: BTreeMap<u64, Result<Seen, (Status, String)>>,
    pub unexpected: VecDeque<Seen>,
    /// By link, the message whose fragments are coming, and its note.
    partial: BTreeMap<usize, (Seen, u64)>,
    notes: u64,
    /// How often a fragment came while another link was in the middle of a message.
    pub interleavings: usize,
    /// How many more descriptors to keep.
    pub to_hold: usize,
    pub held: Vec<Held>,
}

impl TagRecord {
    pub const fn new() -> Self {
        Self {
            posted: BTreeMap::new(),
            ended: BTreeMap::new(),
            unexpected: VecDeque::new(),
            partial: BTreeMap::new(),
            notes: 0,
            interleavings: 0,
            to_hold: 0,
            held: Vec::new(),
        }
    }
}

/// # Safety
/// `data` points to `length` bytes, unless there are none.
unsafe fn copy(data: *const u8, length: u64) -> Vec<u8> {
    if length == 0 {
        return Vec::new();
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(data, length as usize) }.into()
}

impl Record {
    fn untagged(&self) -> usize {
        self.links.first().map_or(0, |link| link.messages.len())
    }

    fn seen(&self, message: &TagMessage, data: Vec<u8>, way: Way) -> Seen {
        Seen {
            link: link_of(message.cookie),
            tag: message.tag,
            immediate: (message.flags & TAG_IMMEDIATE != 0).then_some(message.immediate),
            data,
            way,
            after: self.untagged(),
        }
    }

    fn end_receive(&mut self, receive: Token, mut end: Result<Seen, (Status, String)>) {
        let fault = match (self.tags.posted.remove(&receive.0), &mut end) {
            (None, _) => Some("a receive ended that was not posted, had ended, or was forced off"),
            (Some(None), Ok(_)) => Some("a receive got a message without `tag_consumed`"),
            (Some(Some(_)), Err((Status::CANCELLED, _))) => {
                Some("a consumed receive was cancelled")
            }
            (Some(Some(after)), Ok(seen)) => {
                seen.after = after;
                None
            }
            _ => None,
        };
        fault
            .into_iter()
            .for_each(|fault| self.violate(RECEIVES, fault.into()));
        self.tags.ended.insert(receive.0, end);
    }

    /// The answer to an unexpected message's event.
    fn hold(&mut self, message: &TagMessage, copy: &[u8]) -> u32 {
        if self.tags.to_hold == 0 {
            return 0;
        }
        if message.descriptor == 0 {
            let detail = format!("none was offered while {} were held", self.tags.held.len());
            self.violate(
                "an unexpected message offers a descriptor, up to `max_held`",
                detail,
            );
            return 0;
        }
        self.tags.to_hold -= 1;
        self.tags.held.push(Held {
            descriptor: message.descriptor,
            address: message.data as usize,
            copy: copy.into(),
        });
        1
    }
}

pub extern "C" fn consumed(_: *mut c_void, receive: Token) {
    let mut record = enter("tag_consumed");
    let after = record.untagged();
    match record.tags.posted.get_mut(&receive.0) {
        Some(state @ None) => *state = Some(after),
        _ => record.violate(
            RECEIVES,
            "a receive was consumed that was not on the list".into(),
        ),
    }
}

pub unsafe extern "C" fn completed(
    _: *mut c_void,
    receive: Token,
    status: Status,
    message: *const TagMessage,
    cause: *const c_char,
) {
    let mut record = enter("tag_completed");
    if status != Status::OK {
        // SAFETY: the plugin passes null or a C string.
        return record.end_receive(receive, Err((status, unsafe { text(cause) })));
    }
    // SAFETY: with `OK` the plugin passes a message.
    let message = unsafe { TagMessage::read_known(message) };
    let way = Way::Placed {
        length: message.length as usize,
        rendezvous: message.flags & TAG_RENDEZVOUS != 0,
    };
    let seen = record.seen(&message, Vec::new(), way);
    record.end_receive(receive, Ok(seen));
}

pub unsafe extern "C" fn eager(_: *mut c_void, message: *const TagMessage, note: *mut u64) -> u32 {
    let mut record = enter("tag_eager");
    // SAFETY: the plugin lends a message, its bytes and a note.
    let (message, bytes, note) = unsafe {
        let message = TagMessage::read_known(message);
        (message, copy(message.data, message.length), &mut *note)
    };
    if record.live_link("tag_eager", message.cookie).is_none() {
        return 0;
    }
    let now = record.seen(&message, Vec::new(), Way::Fragments(Vec::new()));
    let (first, more) = (
        message.flags & TAG_FIRST != 0,
        message.flags & TAG_MORE != 0,
    );
    let before = record.tags.partial.remove(&now.link);
    let fault = match &before {
        None if !first => Some("a message starts without `TAG_FIRST`"),
        Some(_) if first => Some("a message starts before the last has ended"),
        Some((seen, _)) if seen.tag != now.tag => Some("a fragment has another tag"),
        _ if *note != before.as_ref().map_or(0, |(_, note)| *note) => {
            Some("a fragment has another message's note")
        }
        _ if more && now.immediate.is_some() => {
            Some("immediate data came before the last fragment")
        }
        _ => None,
    };
    fault
        .into_iter()
        .for_each(|fault| record.violate(FRAGMENTS, fault.into()));
    let tags = &mut record.tags;
    tags.interleavings += usize::from(!tags.partial.is_empty());
    let immediate = now.immediate;
    let mut seen = before.map_or(now, |(seen, _)| seen);
    seen.immediate = immediate;
    seen.data.extend_from_slice(&bytes);
    if let Way::Fragments(lengths) = &mut seen.way {
        lengths.push(bytes.len());
    }
    tags.notes += 1;
    *note = tags.notes << 33;
    if more {
        tags.partial.insert(seen.link, (seen, *note));
    } else {
        tags.unexpected.push_back(seen);
    }
    record.hold(&message, &bytes)
}

pub unsafe extern "C" fn rendezvous(
    _: *mut c_void,
    receive: Token,
    message: *const TagMessage,
) -> u32 {
    let mut record = enter("tag_rendezvous");
    // SAFETY: the plugin lends a message, its header and its key.
    let (message, header, key) = unsafe {
        let message = TagMessage::read_known(message);
        (
            message,
            copy(message.data, message.length),
            copy(message.key, message.key_length),
        )
    };
    let way = match message.flags & TAG_RENDEZVOUS {
        0 => Way::Requested,
        _ => Way::Rts {
            address: message.remote,
            length: message.remote_length,
            key,
        },
    };
    let seen = record.seen(&message, header.clone(), way);
    if receive != Token::NONE {
        record.end_receive(receive, Ok(seen));
        return 0;
    }
    record.live_link("tag_rendezvous", message.cookie);
    record.tags.unexpected.push_back(seen);
    record.hold(&message, &header)
}
