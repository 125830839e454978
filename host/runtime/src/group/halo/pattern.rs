//! Who sends how many items to whom, and where they lie in the two buffers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Consecutive items of a halo buffer that go to one rank, or come from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HaloSegment {
    /// The neighbour.
    pub rank: usize,
    /// How many items. It may be zero.
    pub count: usize,
}

impl HaloSegment {
    /// `count` items for or from `rank`.
    pub const fn new(rank: usize, count: usize) -> Self {
        Self { rank, count }
    }
}

/// A segment's place in its buffer, in items.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Span {
    pub offset: usize,
    pub count: usize,
}

/// Items that one copy or put moves from a send buffer to a receive buffer.
#[derive(Clone, Copy)]
pub struct Move {
    pub from: usize,
    pub to: usize,
    pub count: usize,
}

/// The segments that concern one rank, in order.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Spans {
    pub sends: Vec<Span>,
    pub receives: Vec<Span>,
}

pub struct Pattern {
    /// By ascending rank.
    pub neighbours: Vec<(usize, Spans)>,
    /// For each received segment: its neighbour, and its place among that one's.
    pub receives: Vec<(usize, usize)>,
    pub send_items: usize,
    pub receive_items: usize,
}

impl Pattern {
    pub fn new(size: usize, sends: &[HaloSegment], receives: &[HaloSegment]) -> Result<Self> {
        let mut neighbours = BTreeMap::<usize, Spans>::new();
        let (mut totals, mut places) = ([0usize; 2], Vec::new());
        for (way, segments) in [sends, receives].into_iter().enumerate() {
            for &HaloSegment { rank, count } in segments {
                if rank >= size {
                    return Err(Error::invalid(format!(
                        "the plan names rank {rank}, and the group has {size} ranks"
                    )));
                }
                let (spans, offset) = (neighbours.entry(rank).or_default(), totals[way]);
                totals[way] = offset.checked_add(count).ok_or_else(too_large)?;
                if way == 0 {
                    spans.sends.push(Span { offset, count });
                } else {
                    places.push((rank, spans.receives.len()));
                    spans.receives.push(Span { offset, count });
                }
            }
        }
        let neighbours = Vec::from_iter(neighbours);
        let index = |rank| neighbours.partition_point(|(other, _)| *other < rank);
        Ok(Self {
            receives: Vec::from_iter(places.into_iter().map(|(rank, nth)| (index(rank), nth))),
            neighbours,
            send_items: totals[0],
            receive_items: totals[1],
        })
    }
}

/// Pairs what one rank sends with what another receives. The error is the same on both.
pub fn moves(sender: (usize, &[Span]), receiver: (usize, &[Span])) -> Result<Vec<Move>> {
    let counts = |spans: &[Span]| Vec::from_iter(spans.iter().map(|span| span.count));
    let (sent, expected) = (counts(sender.1), counts(receiver.1));
    if sent != expected {
        return Err(Error::invalid(format!(
            "rank {} sends segments of {sent:?} items to rank {}, which expects {expected:?}",
            sender.0, receiver.0
        )));
    }
    let pair = |(from, to): (&Span, &Span)| Move {
        from: from.offset,
        to: to.offset,
        count: from.count,
    };
    Ok(sender.1.iter().zip(receiver.1).map(pair).collect())
}

/// Whether all spans lie within `bytes`, at items of `capacity` bytes.
pub fn fit(spans: &[Span], capacity: usize, bytes: usize) -> bool {
    let end = |span: &Span| span.offset.checked_add(span.count)?.checked_mul(capacity);
    (spans.iter()).all(|span| end(span).is_some_and(|end| end <= bytes))
}

/// The bytes of one turn's buffer. The two turns share no page.
pub fn half(items: usize, capacity: usize) -> Result<usize> {
    let bytes = items.checked_mul(capacity);
    let bytes = bytes.filter(|&bytes| bytes < isize::MAX as usize / 4);
    Ok(bytes.ok_or_else(too_large)?.max(1).next_multiple_of(4096))
}

#[cold]
fn too_large() -> Error {
    Error::invalid("the halo's buffers would be larger than the address space")
}
