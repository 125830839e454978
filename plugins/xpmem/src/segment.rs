//! Opens the whole address space of a process to its user.

use std::sync::Arc;
use std::{io, process};

use memlane_plugin_api::{Error, Result, Status};

use crate::sys::{Functions, XPMEM_PERMIT_MODE};

pub struct Segment {
    pub id: i64,
    owner: u32,
    functions: Arc<Functions>,
}

impl Segment {
    pub fn new(functions: &Arc<Functions>) -> Result<Arc<Self>> {
        // SAFETY: it touches no memory.
        let id = unsafe { (functions.xpmem_make)(0, usize::MAX, XPMEM_PERMIT_MODE, 0o600) };
        if id == -1 {
            let (cause, remedy) = (io::Error::last_os_error(), "load the xpmem kernel module");
            let message = format!("/dev/xpmem cannot be used: {cause}; {remedy}");
            return Err(Error::new(Status::NOT_FOUND, message));
        }
        let (owner, functions) = (process::id(), functions.clone());
        Ok(Arc::new(Self {
            id,
            owner,
            functions,
        }))
    }

    /// This one, or a new one in a forked child, where this one would lead peers to the parent.
    pub fn for_this_process(self: &Arc<Self>) -> Result<Arc<Self>> {
        match self.owner == process::id() {
            true => Ok(self.clone()),
            false => Self::new(&self.functions),
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: it touches no memory. The module refuses a process that is not the owner.
        unsafe { (self.functions.xpmem_remove)(self.id) };
    }
}
