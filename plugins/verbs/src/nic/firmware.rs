//! Objects that are made by firmware commands, because no verb makes a tag-matching queue with
//! multi-packet receives, or a queue pair that uses one. Their rings are in memory of our own.

use std::ffi::{c_int, c_void};
use std::io;
use std::sync::Arc;

use memlane_plugin_api::{Error, Result, Status};

use super::{Device, Owned, made};
use crate::buffers::Mapping;
use crate::sys::commands::*;
use crate::sys::mlx5::{self, *};
use crate::sys::*;

/// Passes a command to `call`, and returns the answer.
fn run(
    command: &Command,
    action: &str,
    call: impl FnOnce(*const u8, usize, *mut u8, usize) -> io::Result<()>,
) -> Result<Command> {
    let mut answer = Command(vec![0; sizes(command.get(OPCODE) as u16).1]);
    match call(
        command.0.as_ptr(),
        command.0.len(),
        answer.0.as_mut_ptr(),
        answer.0.len(),
    ) {
        Ok(()) => Ok(answer),
        Err(error) if answer.get(STATUS) == 0 => Err(Error::system(action, error)),
        Err(_) => {
            let (status, syndrome) = (answer.get(STATUS), answer.get(SYNDROME));
            let message = format!(
                "cannot {action}: the firmware gives the status {status:#x} and the syndrome {syndrome:#x}"
            );
            Err(Error::new(Status::DEVICE, message))
        }
    }
}

fn outcome(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

impl Device {
    /// The NIC's current general capabilities.
    pub fn capabilities(&self) -> Result<Command> {
        const CURRENT: u8 = 1;
        let ask = mlx5::library()?.mlx5dv_devx_general_cmd;
        let command = Command::new(MLX5_CMD_OP_QUERY_HCA_CAP).with(MODIFIER, CURRENT);
        run(&command, "query the firmware", |from, length, to, room| {
            // SAFETY: the context is open, and both buffers have those lengths.
            outcome(unsafe { ask(self.context, from, length, to, room) })
        })
    }

    fn create(
        self: &Arc<Self>,
        command: &Command,
        action: &str,
    ) -> Result<(Owned<c_void>, Command)> {
        let (functions, mut object) = (mlx5::library()?, std::ptr::null_mut());
        let answer = run(command, action, |from, length, to, room| {
            // SAFETY: as in `capabilities`.
            object =
                unsafe { (functions.mlx5dv_devx_obj_create)(self.context, from, length, to, room) };
            if object.is_null() {
                Err(io::Error::last_os_error())
            } else {
                Ok(())
            }
        })?;
        Ok((self.own(object, functions.mlx5dv_devx_obj_destroy), answer))
    }
}

/// A ring with its doorbell record behind it, which the NIC may read.
struct RingMemory {
    registration: Owned<mlx5dv_devx_umem>,
    mapping: Mapping,
    ring_bytes: usize,
}

impl RingMemory {
    fn new(device: &Arc<Device>, ring_bytes: usize) -> Result<Self> {
        let (functions, length) = (mlx5::library()?, ring_bytes + MLX5_SEND_WQE_BB);
        let mapping = Mapping::new(length)?;
        // SAFETY: the mapping has that length, and outlives its registration.
        let raw = unsafe {
            (functions.mlx5dv_devx_umem_reg)(device.context, mapping.base().cast(), length, 0)
        };
        Ok(Self {
            registration: device.own(
                made(raw, "register a ring")?,
                functions.mlx5dv_devx_umem_dereg,
            ),
            mapping,
            ring_bytes,
        })
    }

    fn number(&self) -> u32 {
        // SAFETY: the registration is alive.
        unsafe { (*self.registration.raw).umem_id }
    }

    fn record(&self) -> *mut u32 {
        self.mapping.base().wrapping_add(self.ring_bytes).cast()
    }
}

/// A page of doorbell registers.
struct Doorbell {
    page: Owned<mlx5dv_devx_uar>,
    /// The bytes of a request that can be written to it.
    size: u32,
}

impl Doorbell {
    fn new(device: &Arc<Device>) -> Result<Self> {
        unsafe extern "C" fn free(page: *mut mlx5dv_devx_uar) -> c_int {
            // SAFETY: `Owned` passes the live page, once.
            mlx5::library().map_or(0, |functions| unsafe {
                (functions.mlx5dv_devx_free_uar)(page);
                0
            })
        }
        let allocate = mlx5::library()?.mlx5dv_devx_alloc_uar;
        // SAFETY: the context is open.
        let page = |kind| made(unsafe { allocate(device.context, kind) }, "map a doorbell");
        // Virtual machines may have no write-combining pages.
        let (page, size) = (page(MLX5DV_UAR_ALLOC_TYPE_BF).map(|page| (page, 256)))
            .or_else(|_| page(MLX5DV_UAR_ALLOC_TYPE_NC).map(|page| (page, 0)))?;
        Ok(Self {
            page: device.own(page, free),
            size,
        })
    }

    fn page(&self) -> mlx5dv_devx_uar {
        // SAFETY: the page is alive.
        unsafe { *self.page.raw }
    }
}

/// The sizes of a tag-matching queue, each a power of two.
pub struct TagQueueShape {
    pub tags: usize,
    pub entries: usize,
    pub entry_size: usize,
    pub strides: usize,
    pub stride_size: usize,
}

/// A tag-matching shared receive queue, with what its pairs share.
pub struct TagQueue {
    queue: Owned<c_void>,
    memory: RingMemory,
    doorbell: Doorbell,
    number: u32,
    domain: u32,
    completions: u32,
}

impl TagQueue {
    /// The queue reports to the completion queue of that number, which must outlive it.
    pub fn new(device: &Arc<Device>, completions: u32, shape: &TagQueueShape) -> Result<Arc<Self>> {
        let memory = RingMemory::new(device, shape.entries * shape.entry_size)?;
        let (doorbell, domain) = (Doorbell::new(device)?, device.domain_number()?);
        let command = Command::new(MLX5_CMD_OP_CREATE_XRQ)
            .with(QUEUE_TOPOLOGY, MLX5_XRQC_TOPOLOGY_TAG_MATCHING)
            .with(QUEUE_OFFLOAD, MLX5_XRQC_OFFLOAD_RNDV)
            .with(QUEUE_COMPLETIONS, completions)
            .with(QUEUE_LOG_TAGS, shape.tags.ilog2())
            .with(RING_TYPE, MLX5_WQ_TYPE_LINKED_LIST_STRIDING_RQ)
            .with(RING_DOMAIN, domain)
            .with(RING_LOG_ENTRIES, shape.entries.ilog2())
            .with(RING_LOG_ENTRY_SIZE, shape.entry_size.ilog2())
            // The first is counted from 512 and has a sign; the second is counted from 64.
            .with(
                RING_LOG_STRIDES,
                shape.strides.ilog2().wrapping_sub(9) & 0xf,
            )
            .with(RING_LOG_STRIDE_SIZE, shape.stride_size.ilog2() - 6)
            .with(RING_MEMORY, memory.number())
            .with(RING_RECORD_MEMORY, memory.number())
            .with(RING_RECORD, memory.ring_bytes as u64);
        let (queue, answer) = device.create(&command, "make a tag-matching queue")?;
        let number = answer.get(NEW_QUEUE);
        Ok(Arc::new(Self {
            queue,
            memory,
            doorbell,
            number,
            domain,
            completions,
        }))
    }

    /// Its zeroed ring, and its record.
    pub fn ring(&self) -> (*mut u8, *mut u32) {
        (self.memory.mapping.base(), self.memory.record())
    }
}

/// A reliable queue pair on a [`TagQueue`].
pub struct TagPair {
    pair: Owned<c_void>,
    memory: RingMemory,
    queue: Arc<TagQueue>,
    pub number: u32,
}

impl TagPair {
    /// With a ring of no blocks, its send side is the NIC's own, for rendezvous.
    pub fn new(queue: &Arc<TagQueue>, blocks: usize) -> Result<Self> {
        const SHARED_QUEUE: u8 = 1;
        let device = &queue.queue.device;
        let memory = RingMemory::new(device, blocks * MLX5_SEND_WQE_BB)?;
        let command = Command::new(MLX5_CMD_OP_CREATE_QP)
            .with(PAIR_MIGRATION, MLX5_QPC_PM_STATE_MIGRATED)
            .with(PAIR_CLOCK, MLX5_TIMESTAMP_FORMAT_DEFAULT)
            .with(PAIR_DOMAIN, queue.domain)
            .with(PAIR_DOORBELL, queue.doorbell.page().page_id)
            .with(PAIR_QUEUE_TYPE, SHARED_QUEUE)
            .with(PAIR_QUEUE, queue.number)
            .with(PAIR_SEND_COMPLETIONS, queue.completions)
            .with(PAIR_RECEIVE_COMPLETIONS, queue.completions)
            .with(PAIR_RING_MEMORY, memory.number())
            .with(PAIR_RECORD_MEMORY, memory.number())
            .with(PAIR_RECORD, memory.ring_bytes as u64);
        let command = match blocks.checked_ilog2() {
            Some(log) => command.with(PAIR_LOG_BLOCKS, log),
            None => command
                .with(PAIR_NO_RING, true)
                .with(PAIR_OFFLOAD, MLX5_QPC_OFFLOAD_TYPE_RNDV),
        };
        let (pair, answer) = device.create(&command, "make a tag-matching queue pair")?;
        Ok(Self {
            pair,
            memory,
            queue: queue.clone(),
            number: answer.get(NEW_PAIR),
        })
    }

    pub fn expose(&self) -> mlx5dv_qp {
        mlx5dv_qp {
            dbrec: self.memory.record(),
            buf: self.memory.mapping.base(),
            wqe_cnt: (self.memory.ring_bytes / MLX5_SEND_WQE_BB) as u32,
            stride: MLX5_SEND_WQE_BB as u32,
            reg: self.queue.doorbell.page().reg_addr,
            size: self.queue.doorbell.size,
            ..mlx5dv_qp::ZERO
        }
    }

    /// As `QueuePair::modify`, for the steps that a link takes on InfiniBand.
    pub fn modify(&self, state: u32, mask: u32, attributes: &ibv_qp_attr) -> Result<()> {
        let log = |count: u8| count.max(1).ilog2();
        let path = &attributes.ah_attr;
        let command = match state {
            IBV_QPS_INIT => Command::new(MLX5_CMD_OP_RST2INIT_QP)
                .with(PAIR_MIGRATION, MLX5_QPC_PM_STATE_MIGRATED)
                .with(PATH_PORT, attributes.port_num)
                .with(PATH_PARTITION, attributes.pkey_index),
            IBV_QPS_RTR => {
                let command = with_access(MLX5_CMD_OP_INIT2RTR_QP, attributes.qp_access_flags)
                    .with(PAIR_MTU, attributes.path_mtu)
                    .with(PAIR_LOG_MESSAGE, 30_u8)
                    .with(PAIR_PEER, attributes.dest_qp_num)
                    .with(PAIR_RECEIVE_PSN, attributes.rq_psn)
                    .with(PAIR_LOG_PEER_READS, log(attributes.max_dest_rd_atomic))
                    .with(PAIR_RNR_TIMER, attributes.min_rnr_timer)
                    .with(PATH_PORT, path.port_num)
                    .with(PATH_LID, path.dlid)
                    .with(PATH_LEVEL, path.sl);
                match path.is_global {
                    0 => command,
                    _ => command
                        .with(PATH_GLOBAL, true)
                        .with(PATH_GID_INDEX, path.sgid_index)
                        .with(PATH_GID, u128::from_be_bytes(path.dgid))
                        .with(PATH_HOPS, path.hop_limit)
                        .with(PATH_CLASS, path.traffic_class),
                }
            }
            IBV_QPS_RTS if mask == IBV_QP_ACCESS_FLAGS => {
                with_access(MLX5_CMD_OP_RTS2RTS_QP, attributes.qp_access_flags)
            }
            IBV_QPS_RTS => Command::new(MLX5_CMD_OP_RTR2RTS_QP)
                .with(PAIR_SEND_PSN, attributes.sq_psn)
                .with(PAIR_LOG_OWN_READS, log(attributes.max_rd_atomic))
                .with(PAIR_LOG_ACK_EVERY, 8_u8)
                .with(PAIR_RETRIES, attributes.retry_cnt)
                .with(PAIR_RNR_RETRIES, attributes.rnr_retry)
                .with(PATH_TIMEOUT, attributes.timeout),
            _ => Command::new(MLX5_CMD_OP_2ERR_QP),
        };
        let modify = mlx5::library()?.mlx5dv_devx_obj_modify;
        let command = command.with(PAIR_NUMBER, self.number);
        run(&command, "set up a queue pair", |from, length, to, room| {
            // SAFETY: the pair is alive, and both buffers have those lengths.
            outcome(unsafe { modify(self.pair.raw, from, length, to, room) })
        })
        .map(drop)
    }
}

/// A command that sets what the peer may do.
fn with_access(opcode: u16, access: u32) -> Command {
    const READS_ATOMICS_AND_WRITES: u8 = 0b1110;
    let atomics = access & IBV_ACCESS_REMOTE_ATOMIC != 0;
    Command::new(opcode)
        .with(PAIR_OPTIONS, READS_ATOMICS_AND_WRITES)
        .with(PAIR_READS, access & IBV_ACCESS_REMOTE_READ != 0)
        .with(PAIR_WRITES, access & IBV_ACCESS_REMOTE_WRITE != 0)
        .with(PAIR_ATOMICS, atomics)
        // Mode 1 has the atomics of the InfiniBand standard.
        .with(PAIR_ATOMIC_MODE, atomics)
}
