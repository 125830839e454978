//! The firmware's commands that `libmlx5` passes on unread. Linux's `mlx5_ifc.h` describes them,
//! and a test holds every field here against it.

/// A run of bits, counted from the top of the first byte.
#[derive(Clone, Copy)]
pub struct Field {
    offset: usize,
    width: usize,
}

macro_rules! fields {
    ($($name:ident = $command:ident $($path:ident).+ @ $offset:expr, $width:expr;)*) => {
        $(pub const $name: Field = Field { offset: $offset, width: $width };)*
        /// The struct, the path in it, the offset and the width of each.
        #[cfg(test)]
        pub const FIELDS: &[(&str, &str, usize, usize)] =
            &[$((stringify!($command), stringify!($($path).+), $offset, $width)),*];
    };
}

const CAPABILITIES: usize = 0x80;
const PAIR: usize = 0xc0;
const PATH: usize = PAIR + 0xc0;
const QUEUE: usize = 0x80;
const RING: usize = QUEUE + 0x400;

fields! {
    OPCODE = create_qp_in opcode @ 0, 16;
    MODIFIER = query_hca_cap_in op_mod @ 0x30, 16;
    STATUS = create_qp_out status @ 0, 8;
    SYNDROME = create_qp_out syndrome @ 0x20, 32;
    NEW_PAIR = create_qp_out qpn @ 0x48, 24;
    NEW_QUEUE = create_xrq_out xrqn @ 0x48, 24;

    HAS_FEW_STRIDES = query_hca_cap_out capability.cmd_hca_cap.ext_stride_num_range @ CAPABILITIES + 0x3a0, 1;
    HAS_RENDEZVOUS = query_hca_cap_out capability.cmd_hca_cap.rndv_offload_rc @ CAPABILITIES + 0x5f1, 1;

    PAIR_NUMBER = rst2init_qp_in qpn @ 0x48, 24;
    PAIR_OPTIONS = rst2init_qp_in opt_param_mask @ 0x80, 32;
    PAIR_MIGRATION = rst2init_qp_in qpc.pm_state @ PAIR + 0x13, 2;
    PAIR_OFFLOAD = create_qp_in qpc.offload_type @ PAIR + 0x18, 4;
    PAIR_DOMAIN = create_qp_in qpc.pd @ PAIR + 0x28, 24;
    PAIR_MTU = init2rtr_qp_in qpc.mtu @ PAIR + 0x40, 3;
    PAIR_LOG_MESSAGE = init2rtr_qp_in qpc.log_msg_max @ PAIR + 0x43, 5;
    PAIR_NO_RING = create_qp_in qpc.no_sq @ PAIR + 0x50, 1;
    PAIR_LOG_BLOCKS = create_qp_in qpc.log_sq_size @ PAIR + 0x51, 4;
    PAIR_CLOCK = create_qp_in qpc.ts_format @ PAIR + 0x58, 2;
    PAIR_DOORBELL = create_qp_in qpc.uar_page @ PAIR + 0x68, 24;
    PAIR_PEER = init2rtr_qp_in qpc.remote_qpn @ PAIR + 0xa8, 24;
    PAIR_LOG_ACK_EVERY = rtr2rts_qp_in qpc.log_ack_req_freq @ PAIR + 0x380, 4;
    PAIR_LOG_OWN_READS = rtr2rts_qp_in qpc.log_sra_max @ PAIR + 0x388, 3;
    PAIR_RETRIES = rtr2rts_qp_in qpc.retry_count @ PAIR + 0x38d, 3;
    PAIR_RNR_RETRIES = rtr2rts_qp_in qpc.rnr_retry @ PAIR + 0x390, 3;
    PAIR_SEND_PSN = rtr2rts_qp_in qpc.next_send_psn @ PAIR + 0x3c8, 24;
    PAIR_SEND_COMPLETIONS = create_qp_in qpc.cqn_snd @ PAIR + 0x3e8, 24;
    PAIR_LOG_PEER_READS = init2rtr_qp_in qpc.log_rra_max @ PAIR + 0x488, 3;
    PAIR_ATOMIC_MODE = init2rtr_qp_in qpc.atomic_mode @ PAIR + 0x48c, 4;
    PAIR_READS = init2rtr_qp_in qpc.rre @ PAIR + 0x490, 1;
    PAIR_WRITES = init2rtr_qp_in qpc.rwe @ PAIR + 0x491, 1;
    PAIR_ATOMICS = init2rtr_qp_in qpc.rae @ PAIR + 0x492, 1;
    PAIR_RNR_TIMER = init2rtr_qp_in qpc.min_rnr_nak @ PAIR + 0x4a3, 5;
    PAIR_RECEIVE_PSN = init2rtr_qp_in qpc.next_rcv_psn @ PAIR + 0x4a8, 24;
    PAIR_RECEIVE_COMPLETIONS = create_qp_in qpc.cqn_rcv @ PAIR + 0x4e8, 24;
    PAIR_RECORD = create_qp_in qpc.dbr_addr @ PAIR + 0x500, 64;
    PAIR_QUEUE_TYPE = create_qp_in qpc.rq_type @ PAIR + 0x565, 3;
    PAIR_QUEUE = create_qp_in qpc.srqn_rmpn_xrqn @ PAIR + 0x568, 24;
    PAIR_RING_MEMORY = create_qp_in wq_umem_id @ 0x840, 32;

    PATH_PARTITION = rst2init_qp_in qpc.primary_address_path.pkey_index @ PATH + 0x10, 16;
    PATH_GLOBAL = init2rtr_qp_in qpc.primary_address_path.grh @ PATH + 0x28, 1;
    PATH_LID = init2rtr_qp_in qpc.primary_address_path.rlid @ PATH + 0x30, 16;
    PATH_TIMEOUT = rtr2rts_qp_in qpc.primary_address_path.ack_timeout @ PATH + 0x40, 5;
    PATH_GID_INDEX = init2rtr_qp_in qpc.primary_address_path.src_addr_index @ PATH + 0x48, 8;
    PATH_HOPS = init2rtr_qp_in qpc.primary_address_path.hop_limit @ PATH + 0x58, 8;
    PATH_CLASS = init2rtr_qp_in qpc.primary_address_path.tclass @ PATH + 0x64, 8;
    PATH_GID = init2rtr_qp_in qpc.primary_address_path.rgid_rip @ PATH + 0x80, 128;
    PATH_LEVEL = init2rtr_qp_in qpc.primary_address_path.sl @ PATH + 0x124, 4;
    PATH_PORT = rst2init_qp_in qpc.primary_address_path.vhca_port_num @ PATH + 0x128, 8;

    QUEUE_TOPOLOGY = create_xrq_in xrq_context.topology @ QUEUE + 0x14, 4;
    QUEUE_OFFLOAD = create_xrq_in xrq_context.offload @ QUEUE + 0x1c, 4;
    QUEUE_COMPLETIONS = create_xrq_in xrq_context.cqn @ QUEUE + 0x48, 24;
    QUEUE_LOG_TAGS = create_xrq_in xrq_context.tag_matching_topology_context.log_matching_list_sz @ QUEUE + 0x100, 4;
    RING_TYPE = create_xrq_in xrq_context.wq.wq_type @ RING, 4;
    RING_DOMAIN = create_xrq_in xrq_context.wq.pd @ RING + 0x48, 24;
    RING_RECORD = create_xrq_in xrq_context.wq.dbr_addr @ RING + 0x80, 64;
    RING_LOG_ENTRY_SIZE = create_xrq_in xrq_context.wq.log_wq_stride @ RING + 0x10c, 4;
    RING_LOG_ENTRIES = create_xrq_in xrq_context.wq.log_wq_sz @ RING + 0x11b, 5;
    RING_LOG_STRIDES = create_xrq_in xrq_context.wq.log_wqe_num_of_strides @ RING + 0x134, 4;
    RING_LOG_STRIDE_SIZE = create_xrq_in xrq_context.wq.log_wqe_stride_size @ RING + 0x13d, 3;
    RING_RECORD_MEMORY = create_xrq_in xrq_context.wq.dbr_umem_id @ RING + 0x140, 32;
    RING_MEMORY = create_xrq_in xrq_context.wq.wq_umem_id @ RING + 0x160, 32;
}

/// The last word of a pair's context. The kernel has no use for it, so only the library names it.
pub const PAIR_RECORD_MEMORY: Field = Field {
    offset: PAIR + 0x720,
    width: 32,
};

pub use constants::*;

#[allow(dead_code, reason = "only tests read the list of constants")]
mod constants {
    memlane_plugin_api::vendor_constants! {
        MLX5_CMD_OP_QUERY_HCA_CAP: u16 = 0x100;
        MLX5_CMD_OP_CREATE_QP: u16 = 0x500;
        MLX5_CMD_OP_RST2INIT_QP: u16 = 0x502;
        MLX5_CMD_OP_INIT2RTR_QP: u16 = 0x503;
        MLX5_CMD_OP_RTR2RTS_QP: u16 = 0x504;
        MLX5_CMD_OP_RTS2RTS_QP: u16 = 0x505;
        MLX5_CMD_OP_2ERR_QP: u16 = 0x507;
        MLX5_CMD_OP_CREATE_XRQ: u16 = 0x717;
        MLX5_QPC_PM_STATE_MIGRATED: u8 = 3;
        MLX5_QPC_OFFLOAD_TYPE_RNDV: u8 = 1;
        MLX5_TIMESTAMP_FORMAT_DEFAULT: u8 = 1;
        MLX5_XRQC_TOPOLOGY_TAG_MATCHING: u8 = 1;
        MLX5_XRQC_OFFLOAD_RNDV: u8 = 1;
        MLX5_WQ_TYPE_LINKED_LIST_STRIDING_RQ: u8 = 2;
    }
}

/// The bytes of each command and answer that has more than the 16 of a bare one.
pub fn sizes(opcode: u16) -> (usize, usize) {
    match opcode {
        MLX5_CMD_OP_QUERY_HCA_CAP => (0x10, 0x1010),
        MLX5_CMD_OP_CREATE_XRQ => (0x150, 0x10),
        MLX5_CMD_OP_2ERR_QP => (0x10, 0x10),
        _ => (0x110, 0x10),
    }
}

/// A command or its answer.
pub struct Command(pub Vec<u8>);

impl Command {
    pub fn new(opcode: u16) -> Self {
        Self(vec![0; sizes(opcode).0]).with(OPCODE, opcode)
    }

    /// Sets a field that is still zero.
    pub fn with(mut self, field: Field, value: impl Into<u128>) -> Self {
        let value = value.into();
        debug_assert!(field.width == 128 || value >> field.width == 0);
        for (place, bit) in (field.offset..field.offset + field.width).rev().enumerate() {
            self.0[bit / 8] |= ((value >> place & 1) as u8) << (7 - bit % 8);
        }
        self
    }

    pub fn get(&self, field: Field) -> u32 {
        (field.offset..field.offset + field.width).fold(0, |value, bit| {
            value << 1 | u32::from(self.0[bit / 8] >> (7 - bit % 8) & 1)
        })
    }
}
