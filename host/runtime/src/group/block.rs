//! Host memory of a group's worker, and a neighbour's as it is mapped here.

use std::sync::Arc;

use super::communicator::Communicator;
use super::control::PlanId;
use super::team::{Team, malformed};
use crate::memory::allocation::HOST_KIND;
use crate::memory::pages::whole_pages;
use crate::{Buffer, MemoryHandle, RemoteKey, Result};

/// A type that can lie in memory that other processes and devices write.
///
/// # Safety
/// Every bit pattern is valid, all of it is atomic, and its alignment is at most a page.
pub unsafe trait Shared: Sync {}

/// Whole pages that stay mapped while their `Block` or `View` lives.
#[derive(Clone, Copy)]
pub struct Extent {
    pub address: u64,
    pub length: usize,
}

impl Extent {
    /// The `T` that starts `offset` bytes in, if it is aligned and fits.
    pub fn place<T: Shared>(self, offset: usize) -> Option<Place<T>> {
        let fits = offset.checked_add(size_of::<T>())? <= self.length;
        (fits && offset.is_multiple_of(align_of::<T>()))
            .then(|| Place((self.address + offset as u64) as *const T))
    }
}

/// A pointer into an extent. Whoever holds one also holds the extent's `Block` or `View`.
pub struct Place<T>(*const T);

// SAFETY: it acts as a shared reference, and `T` is `Sync`.
unsafe impl<T: Shared> Send for Place<T> {}
// SAFETY: as above.
unsafe impl<T: Shared> Sync for Place<T> {}

impl<T: Shared> std::ops::Deref for Place<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `place` checked the range, its holder keeps that mapped, and `Shared` vouches for
        // the contents.
        unsafe { &*self.0 }
    }
}

/// Zeroed memory that neighbours can map or put to. Dropping it takes the communicator's lock.
pub struct Block {
    pub extent: Extent,
    pub handle: MemoryHandle,
    /// The plan whose neighbours put to it, and which so keeps it beyond this drop.
    keeper: Option<PlanId>,
    comm: Arc<Communicator>,
}

impl Block {
    pub fn new(comm: &Arc<Communicator>, length: usize) -> Result<Self> {
        let length = whole_pages(length)?;
        let (handle, address) = comm.lock().worker.allocate(HOST_KIND, None, length)?;
        Ok(Self {
            extent: Extent {
                address: address as u64,
                length,
            },
            handle,
            keeper: None,
            comm: comm.clone(),
        })
    }

    /// A block that the team's other ranks put to.
    pub fn for_puts(team: &Team, length: usize) -> Result<Self> {
        let mut block = Self::new(&team.comm, length)?;
        block.keeper = Some(team.plan);
        Ok(block)
    }

    /// The `T` at an offset that the block was made long enough for.
    pub fn place<T: Shared>(&self, offset: usize) -> Place<T> {
        let place = self.extent.place(offset);
        place.expect("a block holds its own layout")
    }

    pub fn key(&self) -> Result<Vec<u8>> {
        self.comm.lock().worker.pack_key(self.handle)
    }

    /// Describes a part to the worker, which then needs no query and no new registration.
    pub fn buffer(&self, offset: usize, length: usize) -> Buffer {
        Buffer::new((self.extent.address as usize + offset) as *const u8, length)
            .with_handle(self.handle)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        match self.keeper {
            _ if self.comm.is_inherited() => {}
            Some(plan) => self.comm.lock().keep(plan, self.handle),
            None => self.comm.lock().retire(self.handle),
        }
    }
}

/// Opens the key of a neighbour's block.
pub fn open_key(comm: &Communicator, rank: usize, key: &[u8]) -> Result<RemoteKey> {
    let mut control = comm.lock();
    let endpoint = control.endpoint(comm.group, rank)?;
    control.worker.unpack_key(endpoint, key)
}

/// A neighbour's block. It stays mapped even after the neighbour has freed it or died.
pub struct View {
    pub extent: Extent,
    _key: RemoteKey,
}

impl View {
    /// `None` if the block cannot be mapped here.
    pub fn open(comm: &Communicator, rank: usize, key: &[u8]) -> Result<Option<Self>> {
        let key = open_key(comm, rank, key)?;
        let Some(address) = key.local_pointer() else {
            return Ok(None);
        };
        let (address, length) = (address as usize, key.length() as usize);
        if !(address | length).is_multiple_of(rustix::param::page_size()) {
            return Err(malformed(rank));
        }
        let extent = Extent {
            address: address as u64,
            length,
        };
        Ok(Some(Self { extent, _key: key }))
    }
}
