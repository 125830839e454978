//! The part of `mlx5dv.h` and `tm_types.h` that the plugin uses, under the headers' own names.
//! Fields of work and completion entries are big-endian.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use memlane_plugin_api::vendor::Library;
use memlane_plugin_api::{Error, Result, vendor_functions};

use super::structs::structs;
use super::{Opaque, ibv_context, ibv_qp, ibv_qp_init_attr_ex};

pub use constants::*;

#[allow(dead_code, reason = "only tests read the list of constants")]
mod constants {
    memlane_plugin_api::vendor_constants! {
        MLX5DV_QP_INIT_ATTR_MASK_DC: u64 = 2;
        MLX5DV_DCTYPE_DCT: u32 = 1;
        MLX5DV_DCTYPE_DCI: u32 = 2;
        MLX5DV_UAR_ALLOC_TYPE_BF: u32 = 0;
        MLX5DV_UAR_ALLOC_TYPE_NC: u32 = 1;

        MLX5DV_OBJ_QP: u64 = 1;
        MLX5DV_OBJ_CQ: u64 = 2;
        MLX5DV_OBJ_SRQ: u64 = 4;
        MLX5DV_OBJ_DM: u64 = 16;
        MLX5DV_OBJ_AH: u64 = 32;
        MLX5DV_OBJ_PD: u64 = 64;

        MLX5_SEND_WQE_BB: usize = 64;
        MLX5_SND_DBR: usize = 1;
        MLX5_INLINE_SEG: u32 = 1 << 31;
        MLX5_EXTENDED_UD_AV: u32 = 1 << 31;
        MLX5_WQE_CTRL_CQ_UPDATE: u8 = 8;
        MLX5_OPCODE_RDMA_WRITE: u8 = 0x08;
        MLX5_OPCODE_SEND: u8 = 0x0a;
        MLX5_OPCODE_SEND_IMM: u8 = 0x0b;
        MLX5_OPCODE_RDMA_READ: u8 = 0x10;
        MLX5_OPCODE_ATOMIC_CS: u8 = 0x11;
        MLX5_OPCODE_ATOMIC_FA: u8 = 0x12;
        MLX5_OPCODE_TAG_MATCHING: u8 = 0x28;

        MLX5_CQ_DOORBELL: usize = 0x20;
        MLX5_CQ_DB_REQ_NOT: u32 = 0;
        MLX5_CQE_OWNER_MASK: u8 = 1;
        MLX5_INLINE_SCATTER_32: u8 = 4;
        MLX5_INLINE_SCATTER_64: u8 = 8;
        MLX5_CQE_REQ: u8 = 0;
        MLX5_CQE_RESP_SEND: u8 = 2;
        MLX5_CQE_RESP_SEND_IMM: u8 = 3;
        MLX5_CQE_NO_PACKET: u8 = 6;
        MLX5_CQE_REQ_ERR: u8 = 13;
        MLX5_CQE_RESP_ERR: u8 = 14;
        MLX5_CQE_INVALID: u8 = 15;
        MLX5_TMC_SUCCESS: u32 = 1 << 31;
        MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR: u8 = 0x01;
        MLX5_CQE_SYNDROME_LOCAL_PROT_ERR: u8 = 0x04;
        MLX5_CQE_SYNDROME_WR_FLUSH_ERR: u8 = 0x05;
        MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR: u8 = 0x12;
        MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR: u8 = 0x13;
        MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR: u8 = 0x15;

        IBV_TMH_NO_TAG: u8 = 0;
        IBV_TMH_RNDV: u8 = 1;
        IBV_TMH_FIN: u8 = 2;
        IBV_TMH_EAGER: u8 = 3;
    }
}

structs! {
    whole mlx5dv_qp_init_attr {
        pub comp_mask: u64,
        pub create_flags: u32,
        pub _padding: u32,
        pub dc_type as "dc_init_attr.dc_type": u32,
        pub dct_access_key as "dc_init_attr.dct_access_key": u64,
        pub send_ops_flags: u64,
    }
    start mlx5dv_obj {
        pub qp: [Opaque; 2],
        pub cq: [Opaque; 2],
        pub srq: [Opaque; 2],
        pub rwq: [Opaque; 2],
        pub dm: [Opaque; 2],
        pub ah: [Opaque; 2],
        pub pd: [Opaque; 2],
    }
    whole mlx5dv_qp {
        pub dbrec: *mut u32,
        pub buf as "sq.buf": *mut u8,
        pub wqe_cnt as "sq.wqe_cnt": u32,
        pub stride as "sq.stride": u32,
        pub _rq: [u64; 2],
        pub reg as "bf.reg": *mut u8,
        pub size as "bf.size": u32,
        pub comp_mask: u64,
        pub _rest: [u64; 4],
    }
    whole mlx5dv_cq {
        pub buf: *mut u8,
        pub dbrec: *mut u32,
        pub cqe_cnt: u32,
        pub cqe_size: u32,
        pub cq_uar: *mut u8,
        pub cqn: u32,
        pub comp_mask: u64,
    }
    whole mlx5dv_srq {
        pub buf: *mut u8,
        pub dbrec: *mut u32,
        pub stride: u32,
        pub head: u32,
        pub tail: u32,
        pub comp_mask: u64,
        pub srqn: u32,
    }
    whole mlx5dv_dm {
        pub buf: *mut u8,
        pub length: u64,
        pub comp_mask: u64,
        pub remote_va: u64,
    }
    whole mlx5dv_ah {
        pub av: *const mlx5_wqe_av,
        pub comp_mask: u64,
    }
    whole mlx5dv_pd {
        pub pdn: u32,
        pub comp_mask: u64,
    }
    whole mlx5dv_devx_umem {
        pub umem_id: u32,
    }
    start mlx5dv_devx_uar {
        pub reg_addr: *mut u8,
        pub base_addr: *mut u8,
        pub page_id: u32,
    }
    whole mlx5_wqe_av {
        pub dc_key as "key.dc_key": u64,
        pub dqp_dct: u32,
        pub _path: [u8; 36],
    }
    whole mlx5_wqe_srq_next_seg {
        pub _reserved: u16,
        pub next_wqe_index: u16,
        pub _rest: [u8; 12],
    }
    whole mlx5_cqe64 {
        pub tmh: [u8; 16],
        pub _source: [u8; 4],
        pub _stride_index: u16,
        pub _rest_of_source: [u8; 10],
        pub srqn_uidx: u32,
        pub imm_inval_pkey: u32,
        pub app: u8,
        pub app_op: u8,
        pub app_info: u16,
        pub byte_cnt: u32,
        pub timestamp: u64,
        pub sop_drop_qpn: u32,
        pub wqe_counter: u16,
        pub signature: u8,
        pub op_own: u8,
    }
    whole mlx5_err_cqe {
        pub _before: [u8; 54],
        pub vendor_err_synd: u8,
        pub syndrome: u8,
        pub _after: [u32; 2],
    }
}

vendor_functions! {
    pub struct Functions {
        required {
            fn mlx5dv_is_supported(Opaque) -> bool;
            fn mlx5dv_init_obj(*mut mlx5dv_obj, u64) -> c_int;
            fn mlx5dv_create_qp(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut mlx5dv_qp_init_attr) -> *mut ibv_qp;
            fn mlx5dv_devx_general_cmd(*mut ibv_context, *const u8, usize, *mut u8, usize) -> c_int;
            fn mlx5dv_devx_obj_create(*mut ibv_context, *const u8, usize, *mut u8, usize) -> Opaque;
            fn mlx5dv_devx_obj_modify(Opaque, *const u8, usize, *mut u8, usize) -> c_int;
            fn mlx5dv_devx_obj_destroy(Opaque) -> c_int;
            fn mlx5dv_devx_umem_reg(*mut ibv_context, *mut c_void, usize, u32) -> *mut mlx5dv_devx_umem;
            fn mlx5dv_devx_umem_dereg(*mut mlx5dv_devx_umem) -> c_int;
            fn mlx5dv_devx_alloc_uar(*mut ibv_context, u32) -> *mut mlx5dv_devx_uar;
            fn mlx5dv_devx_free_uar(*mut mlx5dv_devx_uar) -> ();
        }
        optional {}
    }
}

/// The library, which is loaded on first use.
pub fn library() -> Result<&'static Functions> {
    static FUNCTIONS: OnceLock<Result<Functions>> = OnceLock::new();
    let load = || Functions::look_up(Library::load(&[c"libmlx5.so.1"])?);
    FUNCTIONS.get_or_init(load).as_ref().map_err(Error::clone)
}
