//! The part of `verbs.h` that the plugin uses, under the header's own names. A test holds every
//! item against the real header and library.

#![allow(non_camel_case_types)]

pub mod commands;
pub mod mlx5;
mod structs;
#[cfg(test)]
pub mod tests;

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use memlane_plugin_api::vendor::Library;
use memlane_plugin_api::{Error, Result, vendor_functions};

pub use constants::*;
pub use structs::*;

/// An object whose fields the plugin never reads.
pub type Opaque = *mut c_void;

#[allow(dead_code, reason = "only tests read the list of constants")]
mod constants {
    memlane_plugin_api::vendor_constants! {
        IBV_PORT_ACTIVE: u32 = 4;
        IBV_QPF_GRH_REQUIRED: u8 = 1;
        IBV_MTU_1024: u32 = 3;
        IBV_TM_CAP_RC: u32 = 1;
        IBV_ATOMIC_NONE: u32 = 0;
        IBV_FORK_UNNEEDED: i32 = 2;
        IBV_ODP_SUPPORT: u64 = 1;
        IBV_ODP_SUPPORT_WRITE: u32 = 4;
        IBV_ODP_SUPPORT_READ: u32 = 8;
        IBV_ODP_SUPPORT_ATOMIC: u32 = 16;

        IBV_ACCESS_LOCAL_WRITE: u32 = 1;
        IBV_ACCESS_REMOTE_WRITE: u32 = 2;
        IBV_ACCESS_REMOTE_READ: u32 = 4;
        IBV_ACCESS_REMOTE_ATOMIC: u32 = 8;
        IBV_ACCESS_ZERO_BASED: u32 = 32;
        IBV_ACCESS_ON_DEMAND: u32 = 64;
        IBV_ACCESS_RELAXED_ORDERING: u32 = 1 << 20;

        IBV_QPT_RC: u32 = 2;
        IBV_QPT_UD: u32 = 4;
        IBV_QPT_DRIVER: u32 = 0xff;
        IBV_QP_INIT_ATTR_PD: u32 = 1;
        IBV_QPS_RESET: u32 = 0;
        IBV_QPS_INIT: u32 = 1;
        IBV_QPS_RTR: u32 = 2;
        IBV_QPS_RTS: u32 = 3;
        IBV_QPS_ERR: u32 = 6;

        IBV_QP_STATE: u32 = 1;
        IBV_QP_ACCESS_FLAGS: u32 = 1 << 3;
        IBV_QP_PKEY_INDEX: u32 = 1 << 4;
        IBV_QP_PORT: u32 = 1 << 5;
        IBV_QP_QKEY: u32 = 1 << 6;
        IBV_QP_AV: u32 = 1 << 7;
        IBV_QP_PATH_MTU: u32 = 1 << 8;
        IBV_QP_TIMEOUT: u32 = 1 << 9;
        IBV_QP_RETRY_CNT: u32 = 1 << 10;
        IBV_QP_RNR_RETRY: u32 = 1 << 11;
        IBV_QP_RQ_PSN: u32 = 1 << 12;
        IBV_QP_MAX_QP_RD_ATOMIC: u32 = 1 << 13;
        IBV_QP_MIN_RNR_TIMER: u32 = 1 << 15;
        IBV_QP_SQ_PSN: u32 = 1 << 16;
        IBV_QP_MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
        IBV_QP_DEST_QPN: u32 = 1 << 20;

        IBV_WR_RDMA_WRITE: u32 = 0;
        IBV_WR_SEND: u32 = 2;
        IBV_WR_SEND_WITH_IMM: u32 = 3;
        IBV_WR_RDMA_READ: u32 = 4;
        IBV_WR_ATOMIC_CMP_AND_SWP: u32 = 5;
        IBV_WR_ATOMIC_FETCH_AND_ADD: u32 = 6;
        IBV_SEND_SIGNALED: u32 = 2;
        IBV_SEND_INLINE: u32 = 8;

        IBV_WC_SUCCESS: u32 = 0;
        IBV_WC_RECV: u32 = 128;
        IBV_WC_LOC_LEN_ERR: u32 = 1;
        IBV_WC_LOC_PROT_ERR: u32 = 4;
        IBV_WC_WR_FLUSH_ERR: u32 = 5;
        IBV_WC_REM_INV_REQ_ERR: u32 = 9;
        IBV_WC_REM_ACCESS_ERR: u32 = 10;
        IBV_WC_RETRY_EXC_ERR: u32 = 12;
        IBV_WC_GENERAL_ERR: u32 = 21;
        IBV_WC_WITH_IMM: u32 = 2;

        IBV_EVENT_CQ_ERR: u32 = 0;
        IBV_EVENT_QP_FATAL: u32 = 1;
        IBV_EVENT_QP_REQ_ERR: u32 = 2;
        IBV_EVENT_QP_ACCESS_ERR: u32 = 3;
        IBV_EVENT_DEVICE_FATAL: u32 = 8;
        IBV_EVENT_PORT_ACTIVE: u32 = 9;
        IBV_EVENT_PORT_ERR: u32 = 10;
        IBV_EVENT_SRQ_ERR: u32 = 14;
    }
}

vendor_functions! {
    pub struct Functions {
        required {
            fn ibv_get_device_list(*mut c_int) -> *mut Opaque;
            fn ibv_free_device_list(*mut Opaque) -> ();
            fn ibv_get_device_name(Opaque) -> *const c_char;
            fn ibv_open_device(Opaque) -> *mut ibv_context;
            fn ibv_close_device(*mut ibv_context) -> c_int;
            fn ibv_fork_init() -> c_int;
            fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
            fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
            fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
            fn ibv_ack_async_event(*mut ibv_async_event) -> ();
            fn ibv_alloc_pd(*mut ibv_context) -> Opaque;
            fn ibv_dealloc_pd(Opaque) -> c_int;
            fn ibv_reg_mr(Opaque, *mut c_void, usize, u32) -> *mut ibv_mr;
            fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
            fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
            fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
            fn ibv_create_cq(*mut ibv_context, c_int, Opaque, *mut ibv_comp_channel, c_int) -> Opaque;
            fn ibv_destroy_cq(Opaque) -> c_int;
            fn ibv_get_cq_event(*mut ibv_comp_channel, *mut Opaque, *mut Opaque) -> c_int;
            fn ibv_ack_cq_events(Opaque, u32) -> ();
            fn ibv_create_srq(Opaque, *mut ibv_srq_init_attr) -> Opaque;
            fn ibv_destroy_srq(Opaque) -> c_int;
            fn ibv_create_qp(Opaque, *mut ibv_qp_init_attr) -> *mut ibv_qp;
            fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, u32) -> c_int;
            fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
            fn ibv_create_ah(Opaque, *mut ibv_ah_attr) -> Opaque;
            fn ibv_destroy_ah(Opaque) -> c_int;
            fn ibv_wc_status_str(u32) -> *const c_char;
        }
        optional {
            fn ibv_reg_dmabuf_mr(Opaque, u64, usize, u64, c_int, u32) -> *mut ibv_mr, "GPUDirect by dma-buf";
            fn ibv_is_fork_initialized() -> c_int, "registration without fork protection's system calls";
        }
    }
}

/// The library, which is loaded on first use.
pub fn functions() -> Result<&'static Functions> {
    static FUNCTIONS: OnceLock<Result<Functions>> = OnceLock::new();
    let load = || Functions::look_up(Library::load(&[c"libibverbs.so.1"])?);
    FUNCTIONS.get_or_init(load).as_ref().map_err(Error::clone)
}
