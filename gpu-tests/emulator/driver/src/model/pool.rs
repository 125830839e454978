//! Pools of the stream-ordered allocator. Their memory has no legacy IPC handle: a peer imports the
//! pool from a descriptor, if it was made for that, and then each pointer.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::backing::Backing;
use super::device::Device;
use super::engine::Action;
use super::ipc::IpcHandle;
use super::memory::{Access, Kind};
use super::virtual_memory::{DESCRIPTOR, Grant, Properties};
use super::{Handle, State};
use crate::error::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Default,
    Created,
    Imported,
    /// Its allocations outlive it.
    Destroyed,
}

pub struct Pool {
    pub device: Device,
    pub access: Access,
    /// The file that identifies an exportable pool.
    file: Option<Arc<Backing>>,
    origin: Origin,
    /// By each address that was imported through it: the pool's inode, and the exporter's address.
    imports: BTreeMap<usize, (u64, u64)>,
}

impl State {
    fn add_pool(&mut self, device: Device, origin: Origin, file: Option<Arc<Backing>>) -> Handle {
        let handle = self.new_handle();
        let access = Access::from([(device, 3)]);
        self.pools.insert(
            handle,
            Pool {
                device,
                access,
                file,
                origin,
                imports: BTreeMap::new(),
            },
        );
        handle
    }

    pub fn pool(&mut self, handle: Handle) -> Result<&mut Pool> {
        if self
            .pools
            .get(&handle)
            .is_none_or(|p| p.origin == Origin::Destroyed)
        {
            return Err(self.misuse(Error::INVALID_VALUE, "no such pool"));
        }
        Ok(self.pools.get_mut(&handle).expect("just seen"))
    }

    pub fn pool_handle_types(&self, handle: Handle) -> u32 {
        self.pools[&handle].file.as_ref().map_or(0, |_| DESCRIPTOR)
    }

    pub fn default_pool(&mut self, device: Device) -> Handle {
        let mut pools = self.pools.iter();
        match pools.find(|(_, pool)| pool.origin == Origin::Default && pool.device == device) {
            Some((&handle, _)) => handle,
            None => self.add_pool(device, Origin::Default, None),
        }
    }

    pub fn create_pool(&mut self, properties: Properties) -> Result<Handle> {
        let device = self.check(properties)?;
        let file = (properties.handle_types == DESCRIPTOR).then(|| Backing::new("pool", device, 1));
        Ok(self.add_pool(device, Origin::Created, file.transpose()?))
    }

    pub fn destroy_pool(&mut self, handle: Handle) -> Result {
        let pool = self.pool(handle)?;
        Error::INVALID_VALUE.unless(pool.origin != Origin::Default)?;
        (pool.origin, pool.file) = (Origin::Destroyed, None);
        Ok(())
    }

    pub fn set_pool_access(&mut self, handle: Handle, grants: &[Grant]) -> Result {
        let device = self.pool(handle)?.device;
        let access = self.grant(device, grants)?;
        self.pool(handle)?.access.extend(access);
        Ok(())
    }

    /// Allocates from `pool`, or else from the default pool of the stream's device.
    pub fn allocate_async(
        &mut self,
        size: usize,
        pool: Option<Handle>,
        stream: Handle,
    ) -> Result<usize> {
        let stream = self.working_stream(stream)?;
        let handle = pool.unwrap_or_else(|| self.default_pool(self.stream_device(stream)));
        let Pool { device, origin, .. } = *self.pool(handle)?;
        Error::INVALID_VALUE.unless(origin != Origin::Imported)?;
        self.allocate_on(device, None, Kind::Pool(handle), size)
    }

    /// The address is free at once; the bytes stay for the work that is queued.
    pub fn free_async(&mut self, base: usize, stream: Handle) -> Result {
        let stream = self.working_stream(stream)?;
        let freeable =
            |kind, imports| matches!((kind, imports), (Kind::Pool(_), _) | (Kind::Device, 0));
        let id = self.releasable(base, |r| freeable(r.kind, r.imports))?.id;
        self.remove_region(base);
        self.enqueue(stream, Action::Free(id), None);
        Ok(())
    }

    pub fn export_pool(&mut self, handle: Handle, handle_type: u32) -> Result<i32> {
        let file = self.pool(handle)?.file.as_ref();
        file.filter(|_| handle_type == DESCRIPTOR)
            .ok_or(Error::INVALID_VALUE)?
            .descriptor(0)
    }

    /// The caller keeps `fd`.
    pub fn import_pool(&mut self, fd: i32, handle_type: u32) -> Result<Handle> {
        Error::NOT_SUPPORTED.unless(handle_type == DESCRIPTOR)?;
        let file = Backing::open("pool", "self", fd)?;
        Ok(self.add_pool(file.device, Origin::Imported, Some(file)))
    }

    pub fn export_pointer(&self, address: usize) -> Result<IpcHandle> {
        let region = self.region(address)?;
        let Kind::Pool(pool) = region.kind else {
            return Err(Error::INVALID_VALUE);
        };
        let file = self.pools[&pool]
            .file
            .as_ref()
            .ok_or(Error::INVALID_VALUE)?;
        IpcHandle::new(region, file.inode)
    }

    /// While an import of the same address is open, even of an allocation that was freed since, it
    /// is the result, and one free ends both.
    pub fn import_pointer(&mut self, handle: Handle, data: IpcHandle) -> Result<usize> {
        let (ticket, pool) = (data.ticket()?, self.pool(handle)?);
        let same = pool
            .file
            .as_ref()
            .is_some_and(|file| file.inode == ticket.pool);
        Error::INVALID_VALUE.unless(same && pool.origin == Origin::Imported)?;
        let source = (ticket.pool, ticket.base);
        let open = self.regions.values().find(|region| {
            matches!(region.kind, Kind::Pool(pool)
                if self.pools[&pool].imports.get(&region.base) == Some(&source))
        });
        if let Some(region) = open {
            return Ok(region.base);
        }
        let backing = ticket.redeem()?;
        let base = self.add_import(&ticket, backing, Kind::Pool(handle))?.base;
        self.pool(handle)?.imports.insert(base, source);
        Ok(base)
    }
}
