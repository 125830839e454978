//! Work on memory: copies and fills. Addresses are checked and translated at the call; the
//! bytes move when the engine gets there.

use std::ptr;
use std::sync::Arc;

use super::backing::{self, Backing};
use super::engine::Action;
use super::memory::Kind;
use super::{Gpu, Handle, State, context};
use crate::control::rocm_version;
use crate::error::{Error, Result};

/// `CU_CTX_SYNC_MEMOPS`.
const SYNC_MEMOPS: u32 = 0x80;

/// What the caller says a pointer is.
#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    Host,
    Device,
    Any,
}

/// One end of a copy.
#[derive(Clone, Copy)]
pub struct End {
    pub address: usize,
    pub pitch: usize,
    pub claim: Claim,
}

impl Claim {
    pub fn at(self, address: usize) -> End {
        self.rows(address, usize::MAX)
    }

    pub fn rows(self, address: usize, pitch: usize) -> End {
        End {
            address,
            pitch,
            claim: self,
        }
    }
}

/// A stretch of a range that lies in one region, or in pageable memory.
#[derive(Clone)]
struct Span {
    host: usize,
    size: usize,
    region: Option<u64>,
    /// Keeps `host` mapped. Without it, the memory is the application's.
    backing: Option<Arc<Backing>>,
}

/// A range, translated.
#[derive(Clone, Default)]
pub(super) struct Place {
    spans: Vec<Span>,
    pitch: usize,
    /// `None` for pageable memory.
    pub kind: Option<Kind>,
    imported: bool,
    sync_memops: bool,
}

impl Place {
    /// Where the emulator reaches the first byte.
    pub fn host(&self) -> usize {
        self.spans[0].host
    }

    fn is_device(&self) -> bool {
        !matches!(self.kind, None | Some(Kind::Pinned | Kind::Registered))
    }

    pub fn uses(&self, region: u64) -> bool {
        self.spans.iter().any(|span| span.region == Some(region))
    }

    pub fn is_mapped(&self) -> bool {
        (self.spans.iter()).all(|s| s.backing.is_some() || backing::is_mapped(s.host, s.size))
    }

    /// Calls `visit` with the address, size and column of each stretch of a row.
    fn row(&self, row: usize, width: usize, mut visit: impl FnMut(*mut u8, usize, usize)) {
        let (mut offset, mut column) = (row * self.pitch, 0);
        for span in &self.spans {
            let size = span.size.saturating_sub(offset).min(width - column);
            if size > 0 {
                visit((span.host + offset) as *mut u8, size, column);
            }
            (offset, column) = (offset.saturating_sub(span.size), column + size);
        }
    }

    /// Copies part of a row, from `column` on, to `target`.
    ///
    /// # Safety
    /// `target` takes `size` bytes, and the place is still mapped.
    unsafe fn read(&self, row: usize, column: usize, target: *mut u8, size: usize) {
        self.row(row, column + size, |source, length, at| {
            let skip = column.saturating_sub(at).min(length);
            if skip < length {
                // SAFETY: the stretch lies in the place, and ends by `column + size`.
                unsafe {
                    ptr::copy(
                        source.add(skip),
                        target.add(at + skip - column),
                        length - skip,
                    )
                };
            }
        });
    }
}

enum Source {
    Place(Place),
    /// Pageable memory as it was at the call, with its rows packed.
    Snapshot(Vec<u8>),
    Pattern(Vec<u8>),
}

pub struct Transfer {
    target: Place,
    source: Source,
    width: usize,
    height: usize,
}

impl Transfer {
    pub(super) fn uses(&self, region: u64) -> bool {
        self.target.uses(region) || matches!(&self.source, Source::Place(p) if p.uses(region))
    }

    pub(super) fn is_mapped(&self) -> bool {
        self.target.is_mapped() && !matches!(&self.source, Source::Place(p) if !p.is_mapped())
    }

    pub(super) fn run(&self) {
        for row in 0..self.height {
            // SAFETY: both ends were checked against their regions, whose backings they hold. The
            // application's own memory is valid until the work is done, by the vendors' contracts.
            self.target
                .row(row, self.width, |target, size, column| unsafe {
                    match &self.source {
                        Source::Place(place) => place.read(row, column, target, size),
                        Source::Snapshot(bytes) => {
                            target.copy_from(bytes[row * self.width + column..].as_ptr(), size)
                        }
                        Source::Pattern(pattern) => {
                            target.copy_from(pattern.as_ptr(), pattern.len());
                            let mut done = pattern.len();
                            while done < size {
                                target.add(done).copy_from(target, done.min(size - done));
                                done *= 2;
                            }
                        }
                    }
                });
        }
    }
}

impl State {
    pub(super) fn place(
        &mut self,
        end: End,
        width: usize,
        height: usize,
        write: bool,
    ) -> Result<Place> {
        Error::INVALID_VALUE.unless(end.address != 0 && end.pitch >= width)?;
        let extent = (height - 1)
            .checked_mul(end.pitch)
            .and_then(|n| n.checked_add(width));
        let stop = extent.and_then(|size| size.checked_add(end.address));
        let place = self.translate(end, stop.ok_or(Error::INVALID_VALUE)?, write);
        place
            .map_err(|what| self.misuse(Error::INVALID_VALUE, format!("{:#x} {what}", end.address)))
    }

    fn translate(&self, end: End, stop: usize, write: bool) -> Result<Place, &'static str> {
        let End {
            mut address,
            pitch,
            claim,
        } = end;
        let Ok(first) = self.region(address) else {
            if self.space.contains(address) || claim == Claim::Device {
                return Err("is not allocated device memory");
            }
            let span = Span {
                host: address,
                size: stop - address,
                region: None,
                backing: None,
            };
            let place = Place {
                spans: vec![span],
                pitch,
                ..Place::default()
            };
            return Some(place).filter(Place::is_mapped).ok_or("is not mapped");
        };
        if claim == Claim::Host && !first.is_host() && first.kind != Kind::Managed {
            return Err("is device memory, where host memory belongs");
        }
        // Only mappings in one reservation join up.
        let limit = self
            .reservation(address)
            .map_or(first.end(), |range| range.end);
        let mut spans = Vec::new();
        while address < stop {
            let region = self.region(address).ok().filter(|_| stop <= limit);
            let region = region.ok_or("starts a range that runs past its allocation")?;
            let needed = if write { 3 } else { 1 };
            let allows = |&device| {
                self.access(address, device)
                    .is_ok_and(|flags| flags >= needed)
            };
            // CUDA works on the current context's device. HIP picks one that has access.
            let allowed = match context::top().filter(|_| rocm_version().is_none()) {
                Some(context) => allows(&self.context_device(context)),
                None => self.visible.iter().any(allows),
            };
            if !allowed {
                return Err("is memory to which the device has not been given that access");
            }
            let backing = region.backing.clone();
            let host = backing
                .as_ref()
                .map_or(address, |b| b.host() + address - region.base);
            let size = stop.min(region.end()) - address;
            spans.push(Span {
                host,
                size,
                region: Some(region.id),
                backing,
            });
            address += size;
        }
        Ok(Place {
            spans,
            pitch,
            kind: Some(first.kind),
            imported: first.imports > 0,
            sync_memops: first.sync_memops,
        })
    }
}

impl Gpu {
    /// Without a stream, the copy is synchronous, though it may return early. Pageable memory is done
    /// with on return, as on the real drivers: a source is read at once, and a target makes the call
    /// wait for the stream.
    pub fn copy(
        &mut self,
        target: End,
        source: End,
        width: usize,
        height: usize,
        stream: Option<Handle>,
    ) -> Result {
        let queue = self.working_stream(stream.unwrap_or(0))?;
        if width == 0 || height == 0 {
            return Ok(());
        }
        let target = self.place(target, width, height, true)?;
        let source = self.place(source, width, height, false)?;
        let direction = match (source.is_device(), target.is_device()) {
            (false, false) => "host_to_host_bytes",
            (false, true) => "host_to_device_bytes",
            (true, false) => "device_to_host_bytes",
            (true, true) => "device_to_device_bytes",
        };
        self.ledger.add("copies", 1);
        self.ledger.add(direction, width * height);
        if source.imported || target.imported {
            self.ledger.add("ipc_bytes", width * height);
        }
        if source.kind.is_none() || target.kind.is_none() {
            self.ledger.add("pageable_copies", 1);
        }
        let may_be_early = match rocm_version() {
            Some(_) => source.is_device() && source.kind != Some(Kind::Managed),
            None => (source.is_device() || source.kind.is_none()) && !source.sync_memops,
        };
        let early = stream.is_none() && may_be_early && self.returns_early(queue, &target);
        let wait = stream.is_none() && !early
            || target.kind.is_none()
            || direction == "host_to_host_bytes";
        let source = if source.kind.is_none() && !wait {
            let mut bytes = vec![0; width * height];
            for (row, bytes) in bytes.chunks_mut(width).enumerate() {
                // SAFETY: the chunk takes a row, and the caller's memory is valid during its call.
                unsafe { source.read(row, 0, bytes.as_mut_ptr(), width) };
            }
            Source::Snapshot(bytes)
        } else {
            Source::Place(source)
        };
        self.submit(
            queue,
            Transfer {
                target,
                source,
                width,
                height,
            },
            wait,
            early,
        )
    }

    /// Writes `pattern` `count` times.
    pub fn fill(
        &mut self,
        address: usize,
        pattern: &[u8],
        count: usize,
        stream: Option<Handle>,
    ) -> Result {
        let queue = self.working_stream(stream.unwrap_or(0))?;
        Error::INVALID_VALUE.unless(address.is_multiple_of(pattern.len()))?;
        if count == 0 {
            return Ok(());
        }
        let width = count.saturating_mul(pattern.len());
        let target = self.place(Claim::Device.at(address), width, 1, true)?;
        let source = Source::Pattern(pattern.into());
        let early = stream.is_none() && self.returns_early(queue, &target);
        self.submit(
            queue,
            Transfer {
                target,
                source,
                width,
                height: 1,
            },
            stream.is_none() && !early,
            early,
        )
    }

    /// Whether the driver lets a synchronous write to `target` return before it has ended.
    fn returns_early(&self, stream: Handle, target: &Place) -> bool {
        let flags = self.contexts[&self.streams[&stream].context].flags;
        match rocm_version() {
            Some(_) => target.is_device() && target.kind != Some(Kind::Managed),
            None => target.is_device() && !target.sync_memops && flags & SYNC_MEMOPS == 0,
        }
    }

    fn submit(&mut self, stream: Handle, transfer: Transfer, wait: bool, early: bool) -> Result {
        let mark = self.enqueue(stream, Action::Transfer(Arc::new(transfer)), None);
        if early {
            self.unfinished.retain(|older| older.stream != stream);
            self.unfinished.push(mark);
        }
        if wait { self.finish_at(mark) } else { Ok(()) }
    }

    /// Waits for the context's synchronous copies and fills that returned early.
    pub fn finish_memops(&mut self, context: Handle) {
        let mut marks = self.unfinished.clone();
        marks.retain(|&mark| {
            !self.has_reached(mark) && self.streams[&mark.stream].context == context
        });
        if !marks.is_empty() {
            self.wait_for(&marks);
        }
    }
}
