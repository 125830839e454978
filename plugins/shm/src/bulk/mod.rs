//! Gets, which carry the large messages.
//!
//! The getter asks the owner of the memory for help, and the two then share the range by work
//! stealing: the owner takes pieces from the front, the getter from the back. The owner either copies
//! its pieces into its slots, from which the getter copies them on, or writes them with one kernel
//! copy. The getter reads its own pieces with one kernel copy. Between two shared allocations, plain
//! copies through `views` take the place of the kernel's.
//!
//! So both cores work while both make progress, the getter finishes alone if the owner is away,
//! and the owner does it all if the kernel forbids single copies.

mod copy;
pub mod cross;
pub mod get;
mod keys;
pub mod method;
mod read;
mod records;
pub mod serve;
mod slots;
mod start;
pub mod steal;
pub mod views;

use memlane_plugin_api::{Error, Events, LogLevel, Outcome, Result, Transfer};
use rustix::io::Errno;
use zerocopy::FromBytes;

use self::keys::Keys;
pub use self::keys::MappedKey;
use self::slots::FreeSlots;
use self::views::Views;

use self::records::{ASK, CHUNK, REFUSED, WROTE, parse};
use crate::Shm;
use crate::link::{Stage, violation};
use crate::ring::Record;
use crate::sharing::Window;
use crate::transport::ShmTransport;

/// What the links of one transport share.
pub struct Bulk {
    pub keys: Keys,
    pub views: Views,
    free_slots: FreeSlots,
    mapped_bytes: u64,
    pipelined_bytes: u64,
    single_copy_bytes: u64,
    /// The last peer that could not be read, until that is logged.
    denial: Option<(i32, Errno)>,
}

impl Bulk {
    pub fn new() -> Self {
        Self {
            keys: Keys::default(),
            free_slots: FreeSlots::new(),
            views: Views::default(),
            mapped_bytes: 0,
            pipelined_bytes: 0,
            single_copy_bytes: 0,
            denial: None,
        }
    }

    fn count_single_copy(&mut self, bytes: u64, is_mapped: bool) {
        if is_mapped {
            self.mapped_bytes += bytes
        } else {
            self.single_copy_bytes += bytes
        }
    }

    pub fn publish_counts(&mut self, plugin: &Shm) {
        if let Some((pid, error)) = self.denial.take() {
            let message = format_args!(
                "single copy from process {pid} is denied ({error}), so its large messages are copied twice; \
                 run both in one user namespace, with kernel.yama.ptrace_scope=0"
            );
            plugin.host.log(LogLevel::INFO, message);
        }
        for (count, counter) in [
            (&mut self.mapped_bytes, &plugin.mapped_bytes),
            (&mut self.pipelined_bytes, &plugin.pipelined_bytes),
            (&mut self.single_copy_bytes, &plugin.single_copy_bytes),
        ] {
            if *count != 0 {
                counter.add(std::mem::take(count));
            }
        }
    }
}

impl ShmTransport {
    fn start_working(&mut self, index: usize) {
        if !self.working.contains(&index) {
            self.working.push(index);
        }
        self.unpark(index);
    }

    /// # Safety
    /// The local buffer stays writable until the completion.
    pub unsafe fn start_get(&mut self, index: usize, transfer: &Transfer<'_>) -> Result<Outcome> {
        self.unpark(index);
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            self.links[index].start_get(transfer, &self.plugin.allocations, &mut self.bulk)
        }?;
        if outcome != Outcome::Done {
            self.start_working(index);
        }
        Ok(outcome)
    }

    /// Handles and consumes a record that is not a message.
    #[inline(never)]
    pub fn bulk_record(
        &mut self,
        index: usize,
        record: Record,
        events: &mut Events<'_>,
    ) -> Result<()> {
        let link = &mut self.links[index];
        if link.stage == Stage::Draining {
            link.consumer.advance(record);
            return Ok(());
        }
        // SAFETY: the record is consumed only after its last use.
        let payload = unsafe { link.incoming().bytes(record) };
        match record.kind {
            ASK => {
                let (ask, rest) = parse(payload)?;
                link.asked(ask, Window::read_from_bytes(rest).ok())?;
                link.serve(&self.control, &mut self.bulk);
            }
            CHUNK => parse(payload)
                .and_then(|(piece, inline)| link.chunk_arrived(piece, inline, &mut self.bulk))?,
            WROTE => link.piece_written(parse(payload)?.0, &mut self.bulk)?,
            REFUSED => link.refused(parse(payload)?.0),
            _ => return Err(violation("a record of an unknown kind")),
        }
        link.consumer.advance(record);
        if record.kind == ASK {
            if !link.serving.is_empty() {
                self.start_working(index);
            }
        } else {
            let has_ended = link.complete_gets(events) > 0;
            link.free_slots(has_ended);
        }
        Ok(())
    }

    /// Returns how many things happened.
    #[inline(never)]
    pub fn advance_bulk(&mut self, events: &mut Events<'_>) -> u32 {
        let mut count = 0;
        self.working.retain(|&index| {
            let link = &mut self.links[index];
            let is_open = link.stage == Stage::Open;
            if is_open && !link.serving.is_empty() {
                count += link.serve(&self.control, &mut self.bulk);
            }
            if !link.gets.is_idle() {
                if is_open {
                    count += link.advance_gets(&mut self.bulk);
                }
                count += link.complete_gets(events);
            }
            let stays = !link.gets.is_empty() || !link.serving.is_empty();
            if !stays && link.stage == Stage::Disconnected {
                self.links.remove(index);
            }
            stays
        });
        count
    }

    /// Ends the work of a link that has just been closed.
    pub fn stop_bulk(&mut self, index: usize, cause: Error) {
        let link = &mut self.links[index];
        link.serving.stop(&mut self.bulk);
        link.fail_gets(&cause);
    }
}
