//! Memory regions. A region becomes a memory handle of each worker that uses it, and its key is
//! that of the one endpoint that it is bound to.

use libc::iovec;
use memlane::{Endpoint as Peer, Error, ErrorKind, MemoryHandle, RemoteAccess, RemoteKey};

use crate::domain::{Domain, Resources, State};
use crate::endpoint::Endpoint;
use crate::error::{Code, Result, given, only, require, status};
use crate::object::Object;
use crate::sys::*;

type Handle = Object<fid_mr>;

/// Bits of a key that no handle has: the top of its index.
const NO_READS: u64 = 1 << 31;
const NO_WRITES: u64 = 1 << 30;

pub struct Region {
    address: usize,
    length: usize,
    access: u64,
}

pub const OPS: &fi_ops_mr = table!(fi_ops_mr {
    reg: register,
    regv: register_pieces,
    regattr: register_with
});

/// The key for an access of `FI_REMOTE_READ`, `FI_REMOTE_WRITE` or both. The target checks it too;
/// here it can fail at once, and alone.
pub fn remote_key(peer: Peer, key: u64, access: u64) -> memlane::Result<RemoteKey> {
    if key & restrictions(!access) != 0 {
        let text = "the remote key does not allow this kind of access; register its region with \
                    FI_REMOTE_READ or FI_REMOTE_WRITE";
        return Err(Error::new(ErrorKind::Access, text));
    }
    Ok(RemoteKey::from_handle(peer, key & !(NO_READS | NO_WRITES)))
}

fn restrictions(access: u64) -> u64 {
    let unless = |right, bit| if access & right == 0 { bit } else { 0 };
    unless(FI_REMOTE_READ, NO_READS) | unless(FI_REMOTE_WRITE, NO_WRITES)
}

impl Endpoint {
    fn handle(&mut self, index: usize, region: &Region) -> Result<MemoryHandle> {
        self.handles.resize(self.handles.len().max(index + 1), None);
        if let Some(handle) = self.handles[index] {
            return Ok(handle);
        }
        let access = match region.access & (FI_REMOTE_READ | FI_REMOTE_WRITE) {
            0 => RemoteAccess::None,
            FI_REMOTE_READ => RemoteAccess::Read,
            FI_REMOTE_WRITE => RemoteAccess::Write,
            _ => RemoteAccess::ReadWrite,
        };
        let (address, length) = (region.address as *mut u8, region.length);
        // SAFETY: the application keeps the memory until it closes the region, which ends this.
        let handle = unsafe { self.worker.register_restricted(address, length, access) }?;
        Ok(*self.handles[index].insert(handle))
    }

    /// The handle behind a descriptor, if the range lies in it. Descriptors are optional, so one
    /// that does not fit only costs the pointer query.
    #[inline(never)]
    pub fn handle_around(
        &mut self,
        resources: &Resources,
        descriptor: usize,
        address: usize,
        length: usize,
    ) -> Result<Option<MemoryHandle>> {
        let holds = |region: &&Region| {
            let offset = address.checked_sub(region.address);
            offset.is_some_and(|offset| offset.saturating_add(length) <= region.length)
        };
        let region = resources.regions.get(descriptor - 1).filter(holds);
        region
            .map(|region| self.handle(descriptor - 1, region))
            .transpose()
    }
}

unsafe extern "C" fn register(
    domain: *const Domain,
    iov_base: *mut libc::c_void,
    iov_len: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: *mut *mut Handle,
    context: usize,
) -> isize {
    let piece = iovec { iov_base, iov_len };
    // SAFETY: libfabric's contract.
    unsafe {
        register_pieces(
            domain,
            &piece,
            1,
            access,
            offset,
            requested_key,
            flags,
            out,
            context,
        )
    }
}

unsafe extern "C" fn register_pieces(
    domain: *const Domain,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: *mut *mut Handle,
    context: usize,
) -> isize {
    let attr = fi_mr_attr {
        mr_iov,
        iov_count,
        access,
        offset,
        requested_key,
        context,
        auth_key_size: 0,
        auth_key: 0,
        iface: FI_HMEM_SYSTEM,
    };
    // SAFETY: libfabric's contract.
    unsafe { register_with(domain, &attr, flags, out) }
}

/// Without its plugin, device memory would be taken for host memory.
fn check_kind(domain: &Domain, interface: i32) -> Result<()> {
    let kind = match interface {
        FI_HMEM_SYSTEM => return Ok(()),
        FI_HMEM_CUDA => "cuda",
        FI_HMEM_ROCR => "rocm",
        _ => return Err(Code(FI_EOPNOTSUPP)),
    };
    if domain.has_memory(kind) {
        return Ok(());
    }
    let text =
        format!("cannot register {kind} memory: its plugin is not loaded; `memlane info` says why");
    Err(Error::new(ErrorKind::Unsupported, text).into())
}

unsafe extern "C" fn register_with(
    domain: *const Domain,
    attr: *const fi_mr_attr,
    flags: u64,
    out: *mut *mut Handle,
) -> isize {
    // SAFETY: libfabric's contract. The struct has had `iface` since release 1.10.
    unsafe {
        Object::open(domain, out, |domain, state| {
            only(flags, FI_HMEM_DEVICE_ONLY | FI_HMEM_HOST_ALLOC)?;
            require(!attr.is_null(), FI_EINVAL)?;
            require(
                (*attr).iov_count == 1 && (*attr).offset == 0 && (*attr).auth_key_size == 0,
                FI_EINVAL,
            )?;
            if domain.api_version >= version(1, 10) {
                check_kind(domain, (*attr).iface)?;
            }
            let piece = given((*attr).mr_iov)?;
            require(!piece.iov_base.is_null() || piece.iov_len == 0, FI_EINVAL)?;
            let index = state.resources.regions.insert(Region {
                address: piece.iov_base as usize,
                length: piece.iov_len,
                access: (*attr).access,
            });
            let ops = table!(fi_ops {
                close: close,
                bind: bind,
                control: control
            });
            let region = fid_mr {
                fid: fid {
                    fclass: FI_CLASS_MR,
                    context: (*attr).context,
                    ops,
                },
                mem_desc: index + 1,
                key: if domain.makes_keys {
                    FI_KEY_NOTAVAIL
                } else {
                    (*attr).requested_key
                },
            };
            Ok((region, index))
        })
    }
}

unsafe extern "C" fn bind(region: &mut Handle, other: *const fid, flags: u64) -> isize {
    status(|| {
        // SAFETY: libfabric's contract, and the class tells the type.
        let endpoint = unsafe {
            require(given(other)?.fclass == FI_CLASS_EP, FI_ENOSYS)?;
            region.sibling::<fid_ep>(other)?
        };
        only(flags, 0)?;
        if !region.domain().makes_keys {
            return Ok(());
        }
        require(region.fid.key == FI_KEY_NOTAVAIL, FI_EINVAL)?;
        region.fid.key = {
            let state = &mut *region.control();
            let memory = &state.resources.regions[region.index];
            let key = state.endpoints[endpoint]
                .handle(region.index, memory)?
                .to_raw();
            require(key & (NO_READS | NO_WRITES) == 0, FI_ENOSPC)?;
            key | restrictions(memory.access)
        };
        Ok(())
    })
}

/// A region works from when it is bound.
extern "C" fn control(_: &Handle, command: i32) -> isize {
    status(|| require(command == FI_ENABLE, FI_ENOSYS))
}

unsafe extern "C" fn close(region: *mut Handle) -> isize {
    // The application may free the memory next, so this waits for what uses it.
    let is_unused = |state: &mut State, index| {
        let mut is_unused = true;
        for (_, endpoint) in &mut state.endpoints {
            if endpoint.deferred.has_send_from(index) {
                is_unused = false;
                continue;
            }
            let Endpoint {
                worker,
                handles,
                deregistering,
                ..
            } = &mut **endpoint;
            let handle = handles.get_mut(index).and_then(Option::take);
            let request = handle.and_then(|handle| worker.deregister(handle).ok());
            deregistering.extend(request.map(|request| (index, request)));
            deregistering.retain(|&(_, request)| worker.test(request).is_none());
            is_unused &= deregistering.iter().all(|&(region, _)| region != index);
        }
        is_unused
    };
    // SAFETY: libfabric's contract.
    unsafe {
        Object::close_when(region, is_unused, |state, index| {
            state.resources.regions.remove(index);
            Ok(())
        })
    }
}
