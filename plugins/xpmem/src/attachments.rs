//! Copies to and from peers' memory. A range is attached once and kept, since the module follows its
//! owner's mappings; the one that was used longest ago gives way.

use std::io;
use std::sync::Arc;

use memlane_plugin_api::{Error, Result, Status};

use crate::Xpmem;
use crate::faults::{self, UNIT};
use crate::sys::{XPMEM_PERMIT_MODE, XPMEM_RDWR, xpmem_addr};

/// A peer's process, and the permit for its memory or else -1.
#[derive(Clone, Copy)]
pub struct Owner {
    pub pid: u32,
    permit: i64,
}

/// The same number of bytes here and in a peer.
#[derive(Clone, Copy)]
pub struct Span {
    pub local: usize,
    pub remote: usize,
    pub length: usize,
}

struct Attachment {
    permit: i64,
    remote: usize,
    length: usize,
    start: usize,
}

pub struct Attachments {
    pub plugin: Arc<Xpmem>,
    /// The most recently used last.
    known: Vec<Attachment>,
}

impl Attachments {
    pub fn new(plugin: Arc<Xpmem>) -> Self {
        let known = Vec::new();
        Self { plugin, known }
    }

    pub fn admit(&self, pid: u32, segment: i64) -> Owner {
        let permit = match pid == std::process::id() {
            true => -1,
            // SAFETY: it touches no memory.
            false => unsafe {
                (self.plugin.functions.xpmem_get)(segment, XPMEM_RDWR, XPMEM_PERMIT_MODE, 0)
            },
        };
        Owner { pid, permit }
    }

    pub fn forget(&mut self, Owner { permit, .. }: Owner) {
        let functions = &self.plugin.functions;
        // SAFETY: nothing is being copied, and the attachments leave the list.
        unsafe {
            let own = self.known.extract_if(.., |known| known.permit == permit);
            own.for_each(|known| _ = (functions.xpmem_detach)(known.start));
            (permit != -1).then(|| (functions.xpmem_release)(permit));
        }
    }

    /// Makes the attachment that covers a range the last in the list.
    fn attach(&mut self, permit: i64, span: Span) -> Option<&Attachment> {
        let (functions, end) = (
            &self.plugin.functions,
            span.remote.checked_add(span.length)?,
        );
        let covers = |known: &Attachment| {
            known.permit == permit
                && known.remote <= span.remote
                && end <= known.remote + known.length
        };
        if let Some(place) = self.known.iter().rposition(covers) {
            self.known[place..].rotate_left(1);
            return self.known.last();
        }
        let remote = span.remote / UNIT * UNIT;
        let length = end.checked_next_multiple_of(UNIT)? - remote;
        let (apid, offset) = (permit, i64::try_from(remote).ok()?);
        // SAFETY: the module chooses an unused address. The one that gives way is not in use.
        let start = unsafe {
            if self.known.len() >= self.plugin.max_attachments {
                (functions.xpmem_detach)(self.known.remove(0).start);
            }
            (functions.xpmem_attach)(xpmem_addr { apid, offset }, length, 0)
        };
        (start != usize::MAX).then_some(())?;
        self.plugin.attachments.add(1);
        self.known.push(Attachment {
            permit,
            remote,
            length,
            start,
        });
        self.known.last()
    }

    /// Copies `piece`, which lies in `whole`, with plain loads and stores. False if that did not work.
    ///
    /// # Safety
    /// Faults are caught, `whole` has at most 1 GiB, and the piece's local range is valid.
    pub unsafe fn copy(&mut self, owner: Owner, whole: Span, piece: Span, is_write: bool) -> bool {
        let known = (owner.permit != -1).then(|| self.attach(owner.permit, whole));
        let Some(&Attachment {
            remote,
            length,
            start,
            ..
        }) = known.flatten()
        else {
            return false;
        };
        let (here, there) = (piece.local, start + (piece.remote - remote));
        let (from, to) = if is_write {
            (here, there)
        } else {
            (there, here)
        };
        // SAFETY: the caller's promise, and the attachment covers the piece.
        unsafe { faults::copy(to, from, piece.length, (start, length)) }
    }
}

/// Has the kernel read a peer's memory, which cannot fault.
///
/// # Safety
/// The local range is writable.
pub unsafe fn kernel_copy(owner: Owner, span: Span) -> Result<()> {
    let [local, remote] = [span.local, span.remote].map(|start| libc::iovec {
        iov_base: start as _,
        iov_len: span.length,
    });
    // SAFETY: the caller's promise; the kernel checks the remote range.
    let cause = match unsafe { libc::process_vm_readv(owner.pid as _, &local, 1, &remote, 1, 0) } {
        -1 => io::Error::last_os_error(),
        copied if copied as usize == span.length => return Ok(()),
        _ => io::Error::from_raw_os_error(libc::EFAULT),
    };
    Err(Error::new(
        Status::ACCESS,
        format!("cannot read the peer's buffer: {cause}"),
    ))
}
