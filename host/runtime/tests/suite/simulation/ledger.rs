//! The record of a scenario's operations, and what must hold when each completes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use memlane::{Buffer, Completion, Endpoint, ErrorKind, MemoryHandle, Request, Result};

use super::network::NETWORK;
use crate::harness::{pattern, same};

const GUARD: usize = 16;
const BLANK: u8 = 0xa5;
/// What a buffer is filled with once it is the application's again.
const POISON: u8 = 0xdd;
/// An area starts with a counter, and this many bytes that are only read.
pub const READABLE: usize = 200_000;
const AREA: usize = READABLE + 400_000;

/// Bytes between guards.
pub struct Memory(Vec<u8>);

impl Memory {
    pub fn new(bytes: &[u8]) -> Self {
        Self([&[BLANK; GUARD], bytes, &[BLANK; GUARD]].concat())
    }

    pub fn blank(length: usize) -> Self {
        Self(vec![BLANK; length + 2 * GUARD])
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0[GUARD..self.0.len() - GUARD]
    }

    pub fn range(&self) -> Range<usize> {
        let range = self.bytes().as_ptr_range();
        range.start as usize..range.end as usize
    }

    /// With a `cut`, it is an iovec.
    pub fn buffer(&mut self, cut: Option<usize>) -> Buffer {
        let (start, length) = (
            self.0.as_mut_ptr().wrapping_add(GUARD).cast_const(),
            self.bytes().len(),
        );
        match cut.map(|cut| cut % (length + 1)) {
            Some(cut) => {
                Buffer::iovec([(start, cut), (start.wrapping_add(cut), length - cut)]).unwrap()
            }
            None => Buffer::new(start, length),
        }
    }

    fn word(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(*self.bytes()[offset..].first_chunk().unwrap())
    }

    fn take_back(&mut self) {
        same(
            &[&self.0[..GUARD], &self.0[self.0.len() - GUARD..]].concat(),
            &[BLANK; 2 * GUARD],
        );
        assert!(
            !NETWORK.with_borrow(|network| network.reaches(&self.range())),
            "a lane can still reach it"
        );
        self.0.fill(POISON);
    }

    fn check_untouched(&self) {
        same(&self.0, &vec![POISON; self.0.len()]);
    }
}

/// Registered memory. After its readable part, each put has a word for its signal and its own room.
pub struct Area {
    pub node: usize,
    pub memory: Memory,
    pub handle: MemoryHandle,
    pub key: Vec<u8>,
    pub used: usize,
    pub is_closing: bool,
    pub is_gone: bool,
    pub puts: Vec<usize>,
    pub additions: u64,
    pub fetched: BTreeSet<u64>,
}

impl Area {
    pub fn contents() -> Memory {
        Memory::new(
            &[
                &[0; 8][..],
                &pattern(0, READABLE),
                &vec![0; AREA - READABLE - 8],
            ]
            .concat(),
        )
    }

    /// The offset of room for a put.
    pub fn room(&mut self, length: usize) -> Option<usize> {
        let (offset, end) = (self.used + 8, self.used + 8 + length.next_multiple_of(8));
        (end <= AREA).then(|| (self.used = end, offset).1)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    /// Its tag is its number, then a byte with its class. `source` is its offset in an area.
    Send {
        to: usize,
        class: u64,
        length: usize,
        source: Option<usize>,
    },
    /// It may know beforehand which send it takes.
    Receive {
        of: Option<usize>,
    },
    Put {
        area: usize,
        offset: usize,
        length: usize,
        signals: bool,
    },
    Get {
        offset: usize,
    },
    Add {
        area: usize,
        fetches: bool,
    },
    Flush {
        of: Vec<usize>,
    },
    Deregister {
        area: usize,
    },
    Close,
}

pub struct Operation {
    pub node: usize,
    pub endpoint: Option<Endpoint>,
    pub kind: Kind,
    pub memory: Memory,
    pub request: Option<Request>,
    pub result: Option<Result<Completion>>,
    pub is_cancelled: bool,
    /// For a send, when the receive that took it was posted. For others, that a flush vouched for it.
    pub witness: Option<usize>,
}

#[derive(Default)]
pub struct Ledger {
    pub operations: Vec<Operation>,
    pub areas: Vec<Area>,
    /// Frames are damaged, so that only the buffers' bounds and lifetimes can be checked.
    pub is_garbled: bool,
}

impl Ledger {
    /// The bytes that a send or put carries.
    pub fn payload(&self, number: usize) -> Vec<u8> {
        match self.operations[number].kind {
            Kind::Send {
                length,
                source: Some(offset),
                ..
            } => pattern(0, offset + length).split_off(offset),
            Kind::Send { length, .. } | Kind::Put { length, .. } => pattern(number as u64, length),
            ref other => panic!("{other:?} has no payload"),
        }
    }

    /// Notes that a receiver has the envelope of a send.
    pub fn witness(&mut self, send: usize, node: usize, when: usize) {
        let send = &mut self.operations[send];
        assert!(matches!(send.kind, Kind::Send { to, .. } if to == node) && !send.is_cancelled);
        assert_eq!(
            send.witness.replace(when),
            None,
            "{:?} arrived twice",
            send.kind
        );
    }

    pub fn complete(&mut self, number: usize, result: Result<Completion>) {
        let operation = &mut self.operations[number];
        assert!(
            operation.result.replace(result.clone()).is_none(),
            "{:?} completed twice",
            operation.kind
        );
        if operation.is_cancelled {
            assert_eq!(result.as_ref().unwrap_err().kind(), ErrorKind::Cancelled);
        }
        if !self.is_garbled {
            self.check_result(number, result);
        }
        if let Kind::Deregister { area } = self.operations[number].kind {
            self.areas[area].is_gone = true;
            self.areas[area].memory.take_back();
        }
        self.operations[number].memory.take_back();
    }

    fn check_result(&mut self, number: usize, result: Result<Completion>) {
        let Operation {
            node, kind, memory, ..
        } = &self.operations[number];
        let (node, found) = (*node, memory.bytes());
        match (kind.clone(), &result) {
            (Kind::Receive { of }, _) => {
                let Some(message) = result
                    .as_ref()
                    .map_or_else(|error| error.completion(), Some)
                else {
                    return same(found, &vec![BLANK; found.len()]);
                };
                let send = of.unwrap_or(message.tag as usize >> 8);
                let mut expected = self.payload(send);
                let is_cut = result
                    .as_ref()
                    .is_err_and(|error| error.kind() == ErrorKind::Truncated);
                if result.is_ok() || is_cut {
                    assert_eq!(
                        (message.length, is_cut),
                        (expected.len(), expected.len() > found.len())
                    );
                    expected.resize(found.len(), BLANK);
                    same(found, &expected);
                }
                if of.is_none() {
                    self.witness(send, node, number);
                }
            }
            (Kind::Get { offset }, Ok(_)) => {
                same(found, &pattern(0, offset + found.len())[offset..])
            }
            (
                Kind::Add {
                    area,
                    fetches: true,
                },
                Ok(completion),
            ) => {
                let area = &mut self.areas[area];
                assert!(completion.value < area.additions && area.fetched.insert(completion.value));
            }
            (Kind::Flush { of }, Ok(_)) => {
                for earlier in of {
                    self.operations[earlier].witness = Some(number);
                    if let Kind::Put { area, .. } = self.operations[earlier].kind {
                        self.check_area(area);
                    }
                }
            }
            (Kind::Deregister { area }, result) => {
                assert!(result.is_ok());
                self.check_area(area);
            }
            _ => {}
        }
    }

    /// What was signalled or flushed is there, and nothing was applied twice.
    pub fn check_area(&self, index: usize) {
        let area = &self.areas[index];
        if area.is_gone || self.is_garbled {
            return;
        }
        let is_vouched_for = |operation: &Operation| {
            operation.witness.is_some() && matches!(operation.result, Some(Ok(_)))
        };
        for &number in &area.puts {
            let put = &self.operations[number];
            let Kind::Put {
                offset,
                length,
                signals,
                ..
            } = put.kind
            else {
                unreachable!()
            };
            let signal = area.memory.word(offset - 8);
            assert!(signal == u64::from(signals) || signal == 0 && !is_vouched_for(put));
            if signal == 1 || is_vouched_for(put) {
                same(
                    &area.memory.bytes()[offset..][..length],
                    &self.payload(number),
                );
            }
        }
        let is_added = |add: &&Operation| {
            matches!(add.kind, Kind::Add { area, fetches } if area == index && !fetches)
                && is_vouched_for(add)
        };
        let certain = self.operations.iter().filter(is_added).count() + area.fetched.len();
        assert!((certain as u64..=area.additions).contains(&area.memory.word(0)));
    }

    /// When everything has completed.
    pub fn check_end(&self) {
        self.areas
            .iter()
            .for_each(|area| area.memory.check_untouched());
        let mut latest = BTreeMap::new();
        for operation in &self.operations {
            operation.memory.check_untouched();
            if let (Kind::Send { class, .. }, Some(when)) = (&operation.kind, operation.witness) {
                let earlier = latest.insert((operation.node, operation.endpoint, class), when);
                assert!(
                    earlier <= Some(when),
                    "{:?} overtook another",
                    operation.kind
                );
            }
        }
    }
}
