//! The [`Sharing`] trait and its table. The contract of each method is on its entry in
//! [`SharingTable`].

use std::ffi::c_void;

use super::guard::{found, guard, guard_void, output_bytes};
use super::memory::entries;
use super::plugin::{Instance, bytes, offered};
use crate::abi::*;
use crate::{Error, Plugin, Result};

/// An exported allocation.
#[derive(Clone, Debug)]
pub struct Export {
    /// Names whatever the export holds, for [`Sharing::release_export`].
    pub id: u64,
    /// What an importer needs; at most [`MAX_SHARING_HANDLE`] bytes.
    pub handle: Vec<u8>,
}

/// Maps allocations in other processes on the node.
///
/// # Safety
/// The host reads and writes the regions that `import` and `allocate_shared` return, so they must
/// be valid until they are closed or freed.
pub unsafe trait Sharing: Plugin {
    /// Whether it implements `allocate_shared` and `free_shared`.
    const ALLOCATES: bool = false;
    /// Whether it implements `copy_process`.
    const COPIES: bool = false;

    /// See [`SharingTable::info`].
    fn sharing_info(&self) -> SharingInfo;

    /// See [`SharingTable::export_region`].
    fn export(&self, region: &Region) -> Result<Export>;

    /// See [`SharingTable::release_export`].
    fn release_export(&self, _id: u64) {}

    /// See [`SharingTable::import_region`].
    fn import(&self, handle: &[u8], near: &Region) -> Result<Region>;

    /// See [`SharingTable::close_import`].
    ///
    /// # Safety
    /// `mapped` came from `import` and is no longer used.
    unsafe fn close_import(&self, mapped: &Region);

    /// See [`SharingTable::retire_import`].
    ///
    /// # Safety
    /// As for `close_import`.
    unsafe fn retire_import(&self, mapped: &Region) {
        // SAFETY: the caller's promise.
        unsafe { self.close_import(mapped) }
    }

    /// See [`SharingTable::allocate`].
    fn allocate_shared(&self, _length: u64) -> Result<Region> {
        Err(Error::unsupported("allocation"))
    }

    /// See [`SharingTable::free`].
    ///
    /// # Safety
    /// `region` came from `allocate_shared` and is no longer used.
    unsafe fn free_shared(&self, _region: &Region) {}

    /// See [`SharingTable::copy_process`].
    ///
    /// # Safety
    /// The local ranges are valid, and the side that is written expects that.
    unsafe fn copy_process(
        &self,
        _handle: &[u8],
        _local: &[IoVec],
        _remote: &[IoVec],
        _write: bool,
    ) -> Result<()> {
        Err(Error::unsupported("copies between processes"))
    }
}

/// The table for `S`, which is the plugin type itself.
pub const fn table<P: Sharing, S: Plugin + std::borrow::Borrow<P>>() -> SharingTable {
    SharingTable {
        info: Some(info::<P>),
        export_region: Some(export::<P>),
        release_export: Some(release_export::<P>),
        import_region: Some(import::<P>),
        close_import: Some(close_import::<P>),
        allocate: offered(P::ALLOCATES, allocate::<P>),
        free: offered(P::ALLOCATES, free::<P>),
        retire_import: Some(retire_import::<P>),
        copy_process: offered(P::COPIES, copy_process::<P>),
        ..SharingTable::EMPTY
    }
}

entries! { Sharing:
    fn info(this, info: *mut SharingInfo) {
        found(Some(this.sharing_info()), info)
    }
    fn export(this, region: *const Region, id: *mut u64, handle: *mut u8, length: *mut usize) {
        let export = this.export(&Region::read_known(region))?;
        output_bytes(&export.handle, MAX_SHARING_HANDLE, handle, length).inspect_err(|_| this.release_export(export.id))?;
        id.write(export.id);
        Status::OK
    }
    fn import(this, handle: *const u8, length: usize, near: *const Region, mapped: *mut Region) {
        found(Some(this.import(bytes(handle, length), &Region::read_known(near))?), mapped)
    }
    fn allocate(this, length: u64, region: *mut Region) {
        found(Some(this.allocate_shared(length)?), region)
    }
    fn copy_process(this, handle: *const u8, length: usize, local: *const IoVec, remote: *const IoVec, count: usize, write: u32) {
        let [local, remote] = [local, remote].map(|first| std::slice::from_raw_parts(first, count));
        this.copy_process(bytes(handle, length), local, remote, write != 0)?;
        Status::OK
    }
}

unsafe extern "C" fn release_export<P: Sharing>(instance: *mut c_void, id: u64) {
    // SAFETY: the host passes an open instance.
    let this = unsafe { Instance::<P>::from_raw(instance) };
    guard_void(&this.host, || this.plugin.release_export(id));
}

unsafe extern "C" fn close_import<P: Sharing>(instance: *mut c_void, mapped: *const Region) {
    // SAFETY: the host passes an open instance and an import that it closes once.
    unsafe {
        let this = Instance::<P>::from_raw(instance);
        guard_void(&this.host, || {
            this.plugin.close_import(&Region::read_known(mapped))
        });
    }
}

unsafe extern "C" fn retire_import<P: Sharing>(instance: *mut c_void, mapped: *const Region) {
    // SAFETY: the host passes an open instance and an import that it closes once.
    unsafe {
        let this = Instance::<P>::from_raw(instance);
        guard_void(&this.host, || {
            this.plugin.retire_import(&Region::read_known(mapped))
        });
    }
}

unsafe extern "C" fn free<P: Sharing>(instance: *mut c_void, region: *const Region) {
    // SAFETY: the host passes an open instance and an allocation that it frees once.
    unsafe {
        let this = Instance::<P>::from_raw(instance);
        guard_void(&this.host, || {
            this.plugin.free_shared(&Region::read_known(region))
        });
    }
}
