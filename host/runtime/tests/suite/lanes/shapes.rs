//! Contiguous, iovec and strided buffers, in any combination.

use memlane::{Buffer, Endpoint, ErrorKind, Filter, SendOptions};

use crate::harness::memory::BLANK;
use crate::harness::*;

on_every_lane! {
    any_shape_is_received_into_any_other: EVERY_MEMORY,
    puts_gather_and_gets_scatter: EVERY_MEMORY,
    the_pieces_of_an_iovec_may_differ_in_kind: EVERY_MEMORY,
}

#[derive(Clone, Copy)]
enum Shape {
    Contiguous,
    Iovec,
    Strided,
}

const SHAPES: [Shape; 3] = [Shape::Contiguous, Shape::Iovec, Shape::Strided];
/// Every size is a multiple of this.
const ROWS: usize = 21;

/// A message's pieces within a block, as offsets and lengths.
struct Layout {
    shape: Shape,
    block: Block,
    pieces: Vec<(usize, usize)>,
}

impl Layout {
    fn new(rank: &mut Rank, shape: Shape, size: usize) -> Self {
        let (width, third) = (size / ROWS, size / 3);
        let pieces = match shape {
            Shape::Contiguous => vec![(1, size)],
            // Out of order, uneven, and with an empty one.
            Shape::Iovec => vec![
                (size + 9, 1),
                (size - third + 4, third),
                (size, 0),
                (0, size - third - 1),
            ],
            Shape::Strided => (0..ROWS).map(|row| (row * (width + 3), width)).collect(),
        };
        let block = rank.block(size + 3 * ROWS);
        Self {
            shape,
            block,
            pieces,
        }
    }

    fn buffer(&self) -> Buffer {
        let piece =
            |&(offset, length)| (self.block.part(offset, length).start.cast_const(), length);
        let (first, width) = piece(&self.pieces[0]);
        match self.shape {
            Shape::Contiguous => Buffer::new(first, width),
            Shape::Iovec => Buffer::iovec(self.pieces.iter().map(piece)).unwrap(),
            Shape::Strided => Buffer::strided(first, width, width + 3, ROWS).unwrap(),
        }
    }

    /// The whole block when its pieces start with `message`.
    fn image(&self, mut message: &[u8]) -> Vec<u8> {
        let mut image = vec![BLANK; self.block.length];
        for &(offset, length) in &self.pieces {
            let piece = message.split_off(..length.min(message.len())).unwrap();
            image[offset..][..piece.len()].copy_from_slice(piece);
        }
        image
    }

    fn fill(&self, message: &[u8]) {
        self.block.write(0, &self.image(message));
    }
}

fn sizes(rank: &mut Rank, peer: Endpoint) -> [usize; 4] {
    let threshold = rank.thresholds(peer)[0];
    [2, (threshold - 1) / ROWS, threshold.div_ceil(ROWS), 15_013].map(|width| width * ROWS)
}

fn any_shape_is_received_into_any_other(rank: &mut Rank, peer: Endpoint) {
    for size in sizes(rank, peer) {
        for tag in 0..9 {
            // The buffer is in turn exact, too long and too short.
            let room = [size, size + ROWS, size - ROWS][(tag + tag / 3) % 3];
            let message = pattern(tag as u64, size);
            if rank.index == 0 {
                let from = Layout::new(rank, SHAPES[tag / 3], size);
                from.fill(&message);
                let send = unsafe { rank.post_send(peer, 1, from.buffer(), SendOptions::new()) };
                rank.succeeds(send.unwrap());
            } else {
                let into = Layout::new(rank, SHAPES[tag % 3], room);
                let request = unsafe { rank.post_receive(Filter::ANY, into.buffer()) };
                match rank.result(request.unwrap()) {
                    result if room < size => _ = fails(result, ErrorKind::Truncated),
                    result => assert_eq!(result.unwrap().length, size),
                }
                into.block.holds(&into.image(&message));
            }
        }
    }
}

fn puts_gather_and_gets_scatter(rank: &mut Rank, peer: Endpoint) {
    let sizes = sizes(rank, peer);
    let length = sizes.into_iter().max().unwrap();
    let block = (rank.index == 1).then(|| rank.expose(length).1);
    let key = (rank.index == 0).then(|| rank.key(peer));
    for (seed, (size, shape)) in
        (0..).zip(sizes.into_iter().flat_map(|size| [(size, 1), (size, 2)]))
    {
        let message = pattern(seed, size);
        if let Some(key) = &key {
            let [from, into] =
                [shape, 3 - shape].map(|shape| Layout::new(rank, SHAPES[shape], size));
            from.fill(&message);
            let put = unsafe { rank.post_put(key, key.address(), from.buffer()) };
            rank.fence(peer).unwrap();
            let get = unsafe { rank.post_get(key, key.address(), into.buffer()) };
            rank.succeeds(get.unwrap());
            rank.succeeds(put.unwrap());
            into.block.holds(&into.image(&message));
        }
        rank.barrier();
        block.inspect(|block| same(&block.part(0, size).read(), &message));
        rank.barrier();
    }
}

fn the_pieces_of_an_iovec_may_differ_in_kind(rank: &mut Rank, peer: Endpoint) {
    for size in sizes(rank, peer) {
        let (message, cut) = (pattern(1, size), size / (2 + rank.index));
        let (own, mut host) = (rank.block(cut), vec![0; size - cut]);
        let host = Block::on_host(host.as_mut_ptr(), host.len());
        let pieces = [[own, host], [host, own]][rank.index];
        let buffer =
            Buffer::iovec(pieces.map(|piece| (piece.start.cast_const(), piece.length))).unwrap();
        let request = if rank.index == 0 {
            own.write(0, &message[..cut]);
            host.write(0, &message[cut..]);
            unsafe { rank.post_send(peer, 1, buffer, SendOptions::new()) }
        } else {
            unsafe { rank.post_receive(Filter::ANY, buffer) }
        };
        rank.succeeds(request.unwrap());
        same(&pieces.map(Block::read).concat(), &message);
    }
}
