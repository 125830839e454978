//! libfabric's objects, attributes and messages. A `usize` may stand for a pointer that the
//! provider only hands back.

use std::ffi::{c_char, c_void};

use libc::iovec;

use super::tables::*;

super::c_structs! {
    fi_provider {
        version: u32, fi_version: u32, context: [usize; 4], name: *const c_char,
        getinfo: Call, fabric: Call, cleanup: Call,
    }

    fid { fclass: usize, context: usize, ops: &'static fi_ops }
    fid_fabric { fid: fid, ops: &'static fi_ops_fabric, api_version: u32 }
    fid_domain { fid: fid, ops: &'static fi_ops_domain, mr: &'static fi_ops_mr }
    fid_av { fid: fid, ops: &'static fi_ops_av }
    fid_eq { fid: fid, ops: &'static fi_ops_eq }
    fid_cq { fid: fid, ops: &'static fi_ops_cq }
    fid_cntr { fid: fid, ops: &'static fi_ops_cntr }
    fid_mr { fid: fid, mem_desc: usize, key: u64 }
    fid_ep {
        fid: fid, ops: &'static fi_ops_ep, cm: &'static fi_ops_cm, msg: &'static fi_ops_msg,
        rma: &'static fi_ops_rma, tagged: &'static fi_ops_tagged, atomic: &'static fi_ops_atomic,
        collective: &'static fi_ops_collective,
    }

    fi_info {
        next: usize, caps: u64, mode: u64, addr_format: u32, src_addrlen: usize,
        dest_addrlen: usize, src_addr: usize, dest_addr: usize, handle: usize,
        tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr, ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr, fabric_attr: *mut fi_fabric_attr,
    }
    #[derive(Clone, Copy, Default)]
    fi_tx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, inject_size: usize,
        size: usize, iov_limit: usize, rma_iov_limit: usize,
    }
    #[derive(Clone, Copy, Default)]
    fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        total_buffered_recv: usize, size: usize, iov_limit: usize,
    }
    #[derive(Clone, Copy, Default)]
    fi_ep_attr {
        r#type: i32, protocol: u32, protocol_version: u32, max_msg_size: usize,
        msg_prefix_size: usize, max_order_raw_size: usize, max_order_war_size: usize,
        max_order_waw_size: usize, mem_tag_format: u64, tx_ctx_cnt: usize, rx_ctx_cnt: usize,
        auth_key_size: usize,
    }
    #[derive(Clone, Copy, Default)]
    fi_domain_attr {
        domain: usize, name: usize, threading: i32, control_progress: i32, data_progress: i32,
        resource_mgmt: i32, av_type: i32, mr_mode: i32, mr_key_size: usize, cq_data_size: usize,
        cq_cnt: usize, ep_cnt: usize, tx_ctx_cnt: usize, rx_ctx_cnt: usize, max_ep_tx_ctx: usize,
        max_ep_rx_ctx: usize, max_ep_stx_ctx: usize, max_ep_srx_ctx: usize, cntr_cnt: usize,
        mr_iov_limit: usize, caps: u64, mode: u64, auth_key: usize, auth_key_size: usize,
        max_err_data: usize, mr_cnt: usize,
    }
    #[derive(Clone, Copy, Default)]
    fi_fabric_attr { fabric: usize, name: usize, prov_name: usize }

    fi_av_attr {
        r#type: i32, rx_ctx_bits: i32, count: usize, ep_per_node: usize, name: usize,
        map_addr: usize, flags: u64,
    }
    fi_eq_attr { size: usize, flags: u64, wait_obj: i32 }
    fi_cq_attr { size: usize, flags: u64, format: i32, wait_obj: i32 }
    fi_cntr_attr { events: i32, wait_obj: i32, wait_set: usize, flags: u64 }
    fi_atomic_attr { count: usize, size: usize }
    fi_mr_attr {
        mr_iov: *const iovec, iov_count: usize, access: u64, offset: u64, requested_key: u64,
        context: usize, auth_key_size: usize, auth_key: usize, iface: i32,
    }

    #[derive(Clone, Copy, Default)]
    fi_cq_tagged_entry { op_context: usize, flags: u64, len: usize, buf: usize, data: u64, tag: u64 }
    fi_cq_err_entry {
        op_context: usize, flags: u64, len: usize, buf: usize, data: u64, tag: u64, olen: usize,
        err: i32, prov_errno: i32, err_data: *mut c_char, err_data_size: usize,
    }

    fi_msg {
        msg_iov: *const iovec, desc: *const usize, iov_count: usize, addr: u64, context: usize,
        data: u64,
    }
    fi_msg_tagged {
        msg_iov: *const iovec, desc: *const usize, iov_count: usize, addr: u64, tag: u64,
        ignore: u64, context: usize, data: u64,
    }
    fi_rma_iov { addr: u64, len: usize, key: u64 }
    fi_msg_rma {
        msg_iov: *const iovec, desc: *const usize, iov_count: usize, addr: u64,
        rma_iov: *const fi_rma_iov, rma_iov_count: usize, context: usize, data: u64,
    }
    fi_ioc { addr: *mut c_void, count: usize }
    fi_rma_ioc { addr: u64, count: usize, key: u64 }
    fi_msg_atomic {
        msg_iov: *const fi_ioc, desc: *const usize, iov_count: usize, addr: u64,
        rma_iov: *const fi_rma_ioc, rma_iov_count: usize, datatype: i32, op: i32, context: usize,
        data: u64,
    }
}
