//! Memory of any kind that frees itself, so that safe code can own a device buffer.

use std::sync::{Arc, Mutex, PoisonError};

use super::buffer::Buffer;
use super::copies::{Copies, Flow};
use super::devices::Devices;
use super::pages::Pages;
use super::resident::Resident;
use crate::fork::Origin;
use crate::log::log;
use crate::{Error, ErrorKind, Result};

/// The name of ordinary memory.
pub const HOST_KIND: &str = "host";

/// Blocking copies go through a pinned buffer of at most this size.
const STEP: usize = 4 << 20;

/// Allocates for a context, and serves its allocations' blocking copies.
pub struct Allocator {
    devices: Arc<Devices>,
    copies: Mutex<Copies<()>>,
    origin: Origin,
}

enum Backing {
    Host { _pages: Pages },
    Plugin(Arc<Resident>),
}

/// Memory from [`Context::allocate`](crate::Context::allocate). Host memory starts zeroed; what
/// other kinds hold at first is up to their driver.
pub struct Allocation {
    address: u64,
    length: usize,
    backing: Backing,
    allocator: Arc<Allocator>,
}

impl Allocator {
    pub fn new(devices: &Arc<Devices>) -> Arc<Self> {
        Arc::new(Self {
            devices: devices.clone(),
            copies: Mutex::new(Copies::new(devices.clone(), false)),
            origin: Origin::here(),
        })
    }

    pub fn kinds(&self) -> Vec<String> {
        let offered = self
            .devices
            .memories
            .iter()
            .flat_map(|plugin| &plugin.kinds)
            .map(|kind| kind.name.as_str());
        [HOST_KIND]
            .into_iter()
            .chain(offered)
            .map(str::to_owned)
            .collect()
    }

    pub fn allocate(
        self: &Arc<Self>,
        kind: &str,
        device: Option<u32>,
        length: usize,
    ) -> Result<Allocation> {
        if kind == HOST_KIND {
            let pages = Pages::new(length)?;
            return Ok(Allocation {
                address: pages.address,
                length,
                backing: Backing::Host { _pages: pages },
                allocator: self.clone(),
            });
        }
        let found = self.devices.memories.iter().find_map(|plugin| {
            Some((
                plugin,
                plugin
                    .kinds
                    .iter()
                    .position(|known| known.name.as_str() == kind)?,
            ))
        });
        let Some((plugin, index)) = found else {
            let known = self.kinds().join(", ");
            let message = format!(
                "no loaded plugin has the memory kind {kind:?}, only {known}; `memlane info` says why plugins were skipped"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        let address = plugin.allocate(index as u32, device, length.max(1) as u64)?;
        let resident = self.devices.query(address, length.max(1))?;
        let resident = resident.ok_or_else(|| {
            Error::new(
                ErrorKind::Plugin,
                format!(
                    "the plugin {} does not know its own allocation",
                    plugin.name()
                ),
            )
        })?;
        Ok(Allocation {
            address,
            length,
            backing: Backing::Plugin(resident),
            allocator: self.clone(),
        })
    }
}

impl Allocation {
    /// Its first byte. The CPU can follow the pointer only for host kinds.
    pub fn as_ptr(&self) -> *mut u8 {
        self.address as *mut u8
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// The name of its kind.
    pub fn kind(&self) -> &str {
        match &self.backing {
            Backing::Host { .. } => HOST_KIND,
            Backing::Plugin(resident) => resident.kind(),
        }
    }

    /// Describes all of it to the workers of its own context, in a way that needs no driver query.
    pub fn buffer(&self) -> Buffer {
        let mut buffer = Buffer::new(self.as_ptr(), self.length);
        match self.device() {
            Some(resident) => buffer.detail_mut().resident = Some(resident.clone()),
            None => buffer = buffer.in_host_memory(),
        }
        buffer
    }

    pub(crate) fn device(&self) -> Option<&Arc<Resident>> {
        match &self.backing {
            Backing::Plugin(resident) if !resident.region.is_host_accessible() => Some(resident),
            _ => None,
        }
    }

    /// Copies `bytes` in at `offset`, and waits until they are there.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the slice is only read.
        unsafe {
            self.copy(
                offset,
                bytes.as_ptr().cast_mut(),
                bytes.len(),
                Flow::FromHost,
            )
        }
    }

    /// Fills `bytes` from `offset`.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the slice is writable.
        unsafe { self.copy(offset, bytes.as_mut_ptr(), bytes.len(), Flow::ToHost) }
    }

    /// # Safety
    /// `host` points to `length` bytes, which are writable for `Flow::ToHost`.
    unsafe fn copy(&self, offset: usize, host: *mut u8, length: usize, flow: Flow) -> Result<()> {
        if offset
            .checked_add(length)
            .is_none_or(|end| end > self.length)
        {
            return Err(Error::invalid(format!(
                "{length} bytes at offset {offset} run past an allocation of {}",
                self.length
            )));
        }
        let exchange = |here: u64, at: usize, length: usize| {
            // SAFETY: both ranges were checked, and `here` is host memory of this module's own.
            unsafe {
                let (here, there) = (here as *mut u8, host.add(at));
                if flow == Flow::ToHost {
                    there.copy_from(here, length)
                } else {
                    there.copy_to(here, length)
                }
            }
        };
        let Some(resident) = self.device() else {
            exchange(self.address + offset as u64, 0, length);
            return Ok(());
        };
        self.allocator.origin.check("allocation")?;
        if let Some(stream) = resident.implicit_stream() {
            // SAFETY: it is the plugin's own stream.
            let mark = unsafe { (resident.plugin).mark(resident.region.context, stream as _) }?;
            while !mark.is_reached()? {
                std::thread::yield_now();
            }
        }
        let (buffer, mut copies) = (
            self.buffer(),
            self.allocator
                .copies
                .lock()
                .unwrap_or_else(PoisonError::into_inner),
        );
        let staged = copies.staging.take(resident, length.min(STEP))?;
        let result = (0..length).step_by(STEP).try_for_each(|at| {
            let step = STEP.min(length - at);
            if flow == Flow::FromHost {
                exchange(staged.address, at, step);
            }
            // SAFETY: the allocation and the staging buffer outlive the wait below.
            unsafe {
                copies.start(
                    &buffer,
                    offset + at..offset + at + step,
                    flow.at(staged.address),
                    (),
                )
            };
            loop {
                copies.poll();
                match copies.finished.pop_front() {
                    Some(((), result)) => break result?,
                    None => std::thread::yield_now(),
                }
            }
            if flow == Flow::ToHost {
                exchange(staged.address, at, step);
            }
            Ok(())
        });
        copies.staging.give_back(Some(staged));
        result
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.allocator.origin.is_inherited() {
            // What the plugins hold is the parent's. Only the pages are this process's own copy.
            std::mem::forget(self.allocator.clone());
            if let Backing::Plugin(resident) = &self.backing {
                std::mem::forget(resident.clone());
            }
        } else if let Backing::Plugin(resident) = &self.backing {
            self.allocator.devices.forget(resident);
            // SAFETY: this owns the memory, and whatever used it borrowed or owned this.
            if let Err(error) = unsafe { resident.plugin.free(&resident.region) } {
                log!(DEBUG, "cannot free {} memory: {error}", resident.kind());
            }
        }
    }
}
