//! What `libmlx5` adds to the library's objects: their rings, the dynamically connected transport
//! and NIC memory. Call `check_connectx` before anything else here.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use memlane_plugin_api::{Error, Result, Status};

use super::{Completions, Device, MemoryRegion, Owned, QueuePair, SharedQueue, done, made};
use crate::sys::mlx5::{self, *};
use crate::sys::*;

impl Device {
    pub fn check_connectx(&self) -> Result<()> {
        // SAFETY: the context's device lives as long as it does.
        if unsafe { (mlx5::library()?.mlx5dv_is_supported)(self.operations().device) } {
            return Ok(());
        }
        Err(Error::new(Status::UNSUPPORTED, "it is not a ConnectX NIC"))
    }

    /// Older libraries have no query for the transport, but a NIC without it refuses an initiator.
    pub fn check_dynamic(self: &Arc<Self>) -> Result<()> {
        let cap = ibv_qp_cap {
            max_send_wr: 1,
            max_send_sge: 1,
            ..ibv_qp_cap::ZERO
        };
        QueuePair::dynamic(&Completions::new(self, 1)?, None, cap).map(drop)
    }

    pub(super) fn domain_number(&self) -> Result<u32> {
        // SAFETY: the domain is alive, and goes with that struct.
        unsafe { expose(MLX5DV_OBJ_PD, self.domain, mlx5dv_pd::ZERO) }.map(|domain| domain.pdn)
    }

    /// The path in the form in which a work request carries it.
    pub fn address_vector(self: &Arc<Self>, path: ibv_ah_attr) -> Result<mlx5_wqe_av> {
        let handle = self.address_handle(path)?;
        // SAFETY: the handle is alive, and so is the vector that it holds.
        unsafe { Ok(*expose(MLX5DV_OBJ_AH, handle.raw(), mlx5dv_ah::ZERO)?.av) }
    }

    /// Allocates zeroed memory on the NIC. Work requests address it from zero.
    pub fn allocate(self: &Arc<Self>, length: usize, access: u32) -> Result<NicMemory> {
        let extended = self.extended().filter(|_| self.nic_memory > 0);
        let calls =
            extended.and_then(|calls| Some((calls.alloc_dm?, calls.free_dm?, calls.reg_dm_mr?)));
        let (allocate, free, register) = calls
            .ok_or_else(|| Error::new(Status::UNSUPPORTED, "the NIC has no memory of its own"))?;
        let full = || {
            let message = format!(
                "the NIC has no room for {length} bytes; all its users share {} KiB",
                self.nic_memory >> 10
            );
            Error::new(Status::LIMIT, message)
        };
        if length as u64 > self.nic_memory {
            return Err(full());
        }
        let mut wanted = ibv_alloc_dm_attr {
            length,
            log_align_req: 3,
            comp_mask: 0,
        };
        // SAFETY: the context and the domain are alive, the memory outlives its registration, and
        // the zeroes are as long as it is.
        unsafe {
            let raw = allocate(self.context, &mut wanted);
            if raw.is_null() && std::io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM)
            {
                return Err(full());
            }
            let memory = self.own(made(raw, "allocate NIC memory")?, free);
            let zeroes = vec![0_u32; length.div_ceil(4)];
            let clear = |copy: CopyToNic| copy(raw, 0, zeroes.as_ptr().cast(), length);
            done(
                (*raw).memcpy_to_dm.map_or(libc::ENOSYS, clear),
                "clear NIC memory",
            )?;
            let region = register(self.domain, raw, 0, length, access | IBV_ACCESS_ZERO_BASED);
            Ok(NicMemory {
                region: (self.region(region))
                    .map_err(|error| Error::system("register NIC memory", error))?,
                address: expose(MLX5DV_OBJ_DM, raw.cast(), mlx5dv_dm::ZERO)?.buf as u64,
                _memory: memory,
            })
        }
    }
}

pub struct NicMemory {
    pub region: MemoryRegion,
    /// Where the CPU sees it.
    pub address: u64,
    _memory: Owned<ibv_dm>,
}

/// # Safety
/// `object` is alive and of that kind, whose description is a `T`.
unsafe fn expose<T>(kind: u64, object: *mut c_void, mut description: T) -> Result<T> {
    let both = [object, (&raw mut description).cast()];
    let mut objects = mlx5dv_obj {
        qp: both,
        cq: both,
        srq: both,
        rwq: both,
        dm: both,
        ah: both,
        pd: both,
    };
    // SAFETY: the caller's promise; the library reads only the pair that `kind` names.
    let code = unsafe { (mlx5::library()?.mlx5dv_init_obj)(&mut objects, kind) };
    done(code, "reach the NIC's queues").map(|()| description)
}

impl Completions {
    /// After this the library must neither poll nor arm the queue.
    pub fn expose(&self) -> Result<mlx5dv_cq> {
        // SAFETY: the queue is alive, and goes with that struct.
        unsafe { expose(MLX5DV_OBJ_CQ, self.queue.raw, mlx5dv_cq::ZERO) }
    }
}

impl SharedQueue {
    pub fn expose(&self) -> Result<mlx5dv_srq> {
        // SAFETY: the queue is alive, and goes with that struct.
        unsafe { expose(MLX5DV_OBJ_SRQ, self.0.raw, mlx5dv_srq::ZERO) }
    }
}

impl QueuePair {
    pub fn expose(&self) -> Result<mlx5dv_qp> {
        // SAFETY: the pair is alive, and goes with that struct.
        unsafe { expose(MLX5DV_OBJ_QP, self.pair.raw.cast(), mlx5dv_qp::ZERO) }
    }

    /// A target if it is given a shared queue and a key, and otherwise an initiator.
    pub fn dynamic(
        completions: &Arc<Completions>,
        target: Option<(&Arc<SharedQueue>, u64)>,
        cap: ibv_qp_cap,
    ) -> Result<Self> {
        let device = &completions.queue.device;
        let mut attributes = ibv_qp_init_attr_ex {
            send_cq: completions.queue.raw,
            recv_cq: completions.queue.raw,
            srq: target.map_or(null_mut(), |(shared, _)| shared.0.raw),
            cap,
            qp_type: IBV_QPT_DRIVER,
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd: device.domain,
            ..ibv_qp_init_attr_ex::ZERO
        };
        let mut special = mlx5dv_qp_init_attr {
            comp_mask: MLX5DV_QP_INIT_ATTR_MASK_DC,
            dc_type: target.map_or(MLX5DV_DCTYPE_DCI, |_| MLX5DV_DCTYPE_DCT),
            dct_access_key: target.map_or(0, |(_, key)| key),
            ..mlx5dv_qp_init_attr::ZERO
        };
        let create = mlx5::library()?.mlx5dv_create_qp;
        // SAFETY: the domain is alive, and the result keeps the queues alive.
        let raw = unsafe { create(device.context, &mut attributes, &mut special) };
        let mut pair = Self {
            pair: device.own(
                made(raw, "make a dynamically connected pair")?,
                device.functions.ibv_destroy_qp,
            ),
            _queues: (
                [completions.clone(), completions.clone()],
                target.map(|(shared, _)| shared.clone()),
            ),
            number: 0,
        };
        pair.read_number();
        Ok(pair)
    }

    /// A target has its number only once it is ready to receive.
    pub fn read_number(&mut self) {
        // SAFETY: the pair is alive.
        self.number = unsafe { (*self.pair.raw).qp_num };
    }
}
