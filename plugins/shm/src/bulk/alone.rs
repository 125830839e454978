//! A split get that has its connection to itself. The owner's half lands about when the getter's
//! does, so the getter waits a moment for it, and the get ends within its call.

use zerocopy::IntoBytes;

use super::records::{Job, Piece, WROTE};
use crate::clock::{self, MICROSECOND, Nanos};
use crate::layout::Channel;
use crate::link::Link;

/// The halves rarely end further apart. An owner that is away costs the call this much.
const MOMENT: Nanos = 2 * MICROSECOND;

impl Link {
    /// Consumes the next record if it says that the first `length` bytes of `job` are written, and
    /// returns about when it came. It gives up at any other, or a moment after `since`.
    #[inline(always)]
    pub(super) fn await_front(&mut self, job: Job, length: usize, since: Nanos) -> Option<Nanos> {
        let mut now = since;
        while !self.has_record() {
            if now > since + MOMENT {
                return None;
            }
            now = clock::now();
        }
        let record = self.peek().ok()??;
        let whole = Piece {
            job,
            offset: 0,
            length: length as u64,
            slot: 0,
        };
        // SAFETY: the record is consumed only after this.
        if record.kind != WROTE || unsafe { self.incoming().bytes(record) } != whole.as_bytes() {
            return None;
        }
        self.producer.take_next(self.channels.outgoing());
        self.consumer.advance(record);
        (self.burst, self.parking.was_active) = (0, true);
        if self.consumer.should_publish::<Channel>() {
            self.publish();
        }
        Some(now)
    }
}
