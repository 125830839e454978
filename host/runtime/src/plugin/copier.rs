//! Safe faces for a Copier table, its queues and its attachments.

use std::ffi::c_void;
use std::sync::Arc;

use memlane_plugin_api::abi::*;

use super::instance::Instance;
use super::{not_offered, required};
use crate::Result;

pub struct CopierPlugin {
    pub info: CopierInfo,
    table: CopierTable,
    instance: Arc<Instance>,
}

impl CopierPlugin {
    pub fn new(instance: &Arc<Instance>) -> Result<Option<Self>> {
        if instance.table().copier.is_null() {
            return Ok(None);
        }
        // SAFETY: a loaded plugin's tables live for ever.
        let table = unsafe { CopierTable::read_known(instance.table().copier) };
        let mut info = CopierInfo::EMPTY;
        // SAFETY: the instance is open, and the output is writable.
        instance.check(unsafe { required(table.info)(instance.raw(), &mut info) })?;
        Ok(Some(Self {
            info,
            table,
            instance: instance.clone(),
        }))
    }

    pub fn plugin_name(&self) -> &str {
        self.instance.name()
    }

    pub fn needs_attachment(&self) -> bool {
        self.table.attach.is_some()
    }

    pub fn takes_batches(&self) -> bool {
        self.table.copy_batch.is_some()
    }

    pub fn accepts(&self, region: &Region) -> bool {
        // SAFETY: the instance is open, and the region outlives the call.
        unsafe { required(self.table.accepts)(self.instance.raw(), region) == Status::OK }
    }

    pub fn open(self: &Arc<Self>, region: &Region) -> Result<CopyQueue> {
        let mut raw = std::ptr::null_mut();
        self.instance
            // SAFETY: the instance is open, and the region and the output outlive the call.
            .check(unsafe { required(self.table.open)(self.instance.raw(), region, &mut raw) })?;
        Ok(CopyQueue {
            raw,
            copier: self.clone(),
        })
    }

    pub fn attach(self: &Arc<Self>, region: &Region) -> Result<Attachment> {
        let attach = self.table.attach.ok_or_else(|| not_offered("attaching"))?;
        let mut id = 0;
        self.instance
            // SAFETY: the instance is open, and the region and the output outlive the call.
            .check(unsafe { attach(self.instance.raw(), region, &mut id) })?;
        Ok(Attachment {
            id,
            copier: self.clone(),
        })
    }
}

/// An allocation that a copier has mapped.
pub struct Attachment {
    pub id: u64,
    copier: Arc<CopierPlugin>,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Some(detach) = self.copier.table.detach {
            // SAFETY: the instance is open, and this is the attachment's last use.
            unsafe { detach(self.copier.instance.raw(), self.id) }
        }
    }
}

/// Copies that end in order. Dropping it waits for them.
pub struct CopyQueue {
    raw: *mut c_void,
    copier: Arc<CopierPlugin>,
}

// SAFETY: the ABI lets a queue move between threads as long as its calls do not overlap, and they
// all take `&mut self`.
unsafe impl Send for CopyQueue {}

impl CopyQueue {
    /// True if the copy is already done.
    ///
    /// # Safety
    /// Both buffers stay valid until the copy has ended.
    pub unsafe fn copy(&mut self, params: &CopyParams) -> Result<bool> {
        // SAFETY: the queue is open, and the caller vouches for the buffers.
        match unsafe { required(self.copier.table.copy)(self.raw, params) } {
            Status::PENDING => Ok(false),
            status => self.copier.instance.check(status).map(|()| true),
        }
    }

    /// After an error, none of them runs any more.
    ///
    /// # Safety
    /// As for `copy`.
    pub unsafe fn copy_batch(&mut self, copies: &[CopyParams]) -> Result<()> {
        let batch = (self.copier.table.copy_batch).ok_or_else(|| not_offered("batches"))?;
        let (count, stride) = (copies.len() as u64, size_of::<CopyParams>() as u64);
        // SAFETY: the queue is open, and the caller vouches for the buffers.
        match unsafe { batch(self.raw, copies.as_ptr(), count, stride) } {
            Status::PENDING => Ok(()),
            status => self.copier.instance.check(status),
        }
    }

    /// How many copies have ended. An error ends them all.
    pub fn poll(&mut self) -> Result<u64> {
        let mut completed = 0;
        self.copier
            .instance
            // SAFETY: the queue is open, and the output is writable.
            .check(unsafe { required(self.copier.table.poll)(self.raw, &mut completed) })?;
        Ok(completed)
    }
}

impl Drop for CopyQueue {
    fn drop(&mut self) {
        // SAFETY: the queue is open, and this is its last use.
        unsafe { required(self.copier.table.close)(self.raw) }
    }
}
