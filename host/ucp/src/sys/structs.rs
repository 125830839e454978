//! UCX's structs. A `usize` may stand for a pointer that the library only hands back.

use std::ffi::{c_char, c_int};

use libc::{sockaddr, sockaddr_storage, socklen_t};

use super::{Text, UCP_ENTITY_NAME_MAX};
use crate::endpoint::Endpoint;
use crate::listener::ConnectionRequest;
use crate::memory::{Key, Memory};
use crate::status::Status;

pub type Name = [u8; UCP_ENTITY_NAME_MAX];
/// A request's callback, whose real type depends on the operation.
pub type AnyCallback = unsafe extern "C" fn();
pub type SlotCallback = unsafe extern "C" fn(*mut u8);
pub type ErrorCallback = unsafe extern "C" fn(usize, *const Endpoint, Status);
pub type AcceptCallback = unsafe extern "C" fn(*const Endpoint, usize);
pub type ConnectCallback = unsafe extern "C" fn(*mut ConnectionRequest, usize);
pub type ActiveCallback =
    unsafe extern "C" fn(usize, *const u8, usize, *const u8, usize, &ucp_am_recv_param_t) -> Status;
pub type OldActiveCallback =
    unsafe extern "C" fn(usize, *const u8, usize, *const Endpoint, u32) -> Status;

/// Declares C structs, and for the tests lists each with its size and its fields' extents.
macro_rules! c_structs {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(#[repr(C)] #[derive(Clone, Copy)] pub struct $name { $(pub $field: $type),* })*

        #[cfg(test)]
        pub(super) const LAYOUTS: &[super::tests::Layout] = &[$((
            stringify!($name),
            size_of::<$name>(),
            &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        )),*];
    };
}

c_structs! {
    ucp_params_t {
        field_mask: u64, features: u64, request_size: usize, request_init: Option<SlotCallback>,
        request_cleanup: Option<SlotCallback>, tag_sender_mask: u64, mt_workers_shared: c_int,
        estimated_num_eps: usize, estimated_num_ppn: usize, name: Text, node_local_id: usize,
    }
    ucp_lib_attr_t { field_mask: u64, max_thread_level: u32 }
    ucp_context_attr_t {
        field_mask: u64, request_size: usize, thread_mode: u32, memory_types: u64, name: Name,
        device_counter_size: usize,
    }

    ucp_worker_params_t {
        field_mask: u64, thread_mode: u32, cpu_mask: [u64; 16], events: u32, user_data: usize,
        event_fd: c_int, flags: u64, name: Text, am_alignment: usize, client_id: u64,
    }
    ucp_worker_attr_t {
        field_mask: u64, thread_mode: u32, address_flags: u32, address: *mut u8,
        address_length: usize, max_am_header: usize, name: Name, max_debug_string: usize,
    }
    ucp_worker_address_attr_t { field_mask: u64, worker_uid: u64 }

    ucs_sock_addr_t { addr: *const sockaddr, addrlen: socklen_t }
    ucp_err_handler_t { cb: Option<ErrorCallback>, arg: usize }
    ucp_ep_params_t {
        field_mask: u64, address: *const u8, err_mode: u32, err_handler: ucp_err_handler_t,
        user_data: usize, flags: u32, sockaddr: ucs_sock_addr_t,
        conn_request: *mut ConnectionRequest, name: Text, local_sockaddr: ucs_sock_addr_t,
    }
    ucp_transport_entry_t { transport_name: *const c_char, device_name: *const c_char }
    ucp_transports_t { entries: *mut u8, num_entries: u32, entry_size: usize }
    ucp_ep_attr_t {
        field_mask: u64, name: Name, local_sockaddr: sockaddr_storage,
        remote_sockaddr: sockaddr_storage, transports: ucp_transports_t, user_data: usize,
    }
    ucp_ep_evaluate_perf_param_t { field_mask: u64, message_size: usize }
    ucp_ep_evaluate_perf_attr_t { field_mask: u64, estimated_time: f64 }

    ucp_listener_accept_handler_t { cb: Option<AcceptCallback>, arg: usize }
    ucp_listener_conn_handler_t { cb: Option<ConnectCallback>, arg: usize }
    ucp_listener_params_t {
        field_mask: u64, sockaddr: ucs_sock_addr_t, accept_handler: ucp_listener_accept_handler_t,
        conn_handler: ucp_listener_conn_handler_t,
    }
    ucp_listener_attr_t { field_mask: u64, sockaddr: sockaddr_storage }
    ucp_conn_request_attr_t { field_mask: u64, client_address: sockaddr_storage, client_id: u64 }

    ucp_mem_map_params_t {
        field_mask: u64, address: *mut u8, length: usize, flags: u32, prot: u32, memory_type: u32,
        exported_memh_buffer: usize,
    }
    ucp_mem_attr_t { field_mask: u64, address: *mut u8, length: usize, mem_type: u32 }
    ucp_memh_pack_params_t { field_mask: u64, flags: u64 }

    ucp_request_param_t {
        op_attr_mask: u32, flags: u32, request: *mut u8, cb: Option<AnyCallback>, datatype: u64,
        user_data: usize, reply_buffer: *mut u8, memory_type: u32, recv_info: *mut u8,
        memh: *const Memory, remote_datatype: u64, remote: *mut ucp_dt_remote_sgl_t,
        remote_count: usize,
    }
    ucp_request_attr_t {
        field_mask: u64, debug_string: *mut u8, debug_string_size: usize, status: Status,
        mem_type: u32,
    }
    ucp_tag_recv_info_t { sender_tag: u64, length: usize }

    ucp_dt_iov_t { buffer: *const u8, length: usize }
    ucp_dt_local_sgl_t {
        field_mask: u64, buffers: *const *const u8, lengths: *const usize, memhs: usize,
        counts: usize, strides: usize,
    }
    ucp_dt_remote_sgl_t {
        field_mask: u64, remote_addrs: *const u64, lengths: *const usize, rkeys: *const *const Key,
    }
    ucp_generic_dt_ops_t {
        start_pack: Option<unsafe extern "C" fn(usize, *const u8, usize) -> usize>,
        start_unpack: Option<unsafe extern "C" fn(usize, *const u8, usize) -> usize>,
        packed_size: Option<unsafe extern "C" fn(usize) -> usize>,
        pack: Option<unsafe extern "C" fn(usize, usize, *mut u8, usize) -> usize>,
        unpack: Option<unsafe extern "C" fn(usize, usize, *const u8, usize) -> Status>,
        finish: Option<unsafe extern "C" fn(usize)>,
    }
    ucp_datatype_attr_t { field_mask: u64, packed_size: usize, buffer: *const u8, count: usize }

    ucp_am_handler_param_t {
        field_mask: u64, id: u32, flags: u32, cb: Option<ActiveCallback>, arg: usize,
    }
    ucp_am_recv_param_t { recv_attr: u64, reply_ep: *const Endpoint }
    ucp_stream_poll_ep_t { ep: *const Endpoint, user_data: usize, flags: u32, reserved: [u8; 16] }
}
