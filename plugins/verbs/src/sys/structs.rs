//! The structs of `verbs.h`. Runs of fields that the plugin leaves alone are padding, named with `_`.

use std::ffi::{c_int, c_void};

use super::Opaque;

/// Declares structs, and for tests lists their layout. `whole` mirrors all of the C struct, and
/// `start` and `end` only that part. `as` gives the C path of a field that is nested there.
macro_rules! structs {
    ($($part:ident $name:ident { $(pub $field:ident $(as $path:literal)?: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $type,)* }

            impl $name {
                // SAFETY: every field is an integer, a raw pointer or an optional function.
                #[allow(dead_code)]
                pub const ZERO: Self = unsafe { std::mem::zeroed() };
            }
        )*

        #[cfg(test)]
        pub const LAYOUTS: &[super::tests::Layout] = &[$(super::tests::Layout {
            name: stringify!($name),
            part: stringify!($part),
            size: size_of::<$name>(),
            fields: &[$((
                [$($path,)? stringify!($field)][0],
                std::mem::offset_of!($name, $field),
                size_of::<$type>(),
            )),*],
        }),*];
    };
}

pub(super) use structs;

type PollCq = unsafe extern "C" fn(Opaque, c_int, *mut ibv_wc) -> c_int;
type Notify = unsafe extern "C" fn(Opaque, c_int) -> c_int;
pub type Post<Queue, Request> =
    unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int;
type QueryDevice =
    unsafe extern "C" fn(*mut ibv_context, Opaque, *mut ibv_device_attr_ex, usize) -> c_int;

pub type CopyToNic = unsafe extern "C" fn(*mut ibv_dm, u64, *const c_void, usize) -> c_int;
type AllocateOnNic = unsafe extern "C" fn(*mut ibv_context, *mut ibv_alloc_dm_attr) -> *mut ibv_dm;
type RegisterOnNic = unsafe extern "C" fn(Opaque, *mut ibv_dm, u64, usize, u32) -> *mut ibv_mr;

/// The union `ibv_send_wr.wr`.
#[repr(C)]
#[derive(Clone, Copy)]
pub union Target {
    pub rdma: Rdma,
    pub atomic: Atomic,
    pub ud: Datagram,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Rdma {
    pub remote_addr: u64,
    pub rkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Atomic {
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Datagram {
    pub ah: Opaque,
    pub remote_qpn: u32,
    pub remote_qkey: u32,
}

structs! {
    whole ibv_device_attr {
        pub _identity: [u64; 12],
        pub _vendor: [u32; 3],
        pub max_qp: i32,
        pub max_qp_wr: i32,
        pub _flags_and_sges: [u32; 4],
        pub max_cqe: i32,
        pub _objects: [u32; 2],
        pub max_qp_rd_atom: i32,
        pub _reads: [u32; 2],
        pub max_qp_init_rd_atom: i32,
        pub _ee: u32,
        pub atomic_cap: u32,
        pub _others: [u32; 11],
        pub max_srq: i32,
        pub max_srq_wr: i32,
        pub _rest: [u32; 2],
    }
    start ibv_device_attr_ex {
        pub orig_attr: ibv_device_attr,
        pub comp_mask: u32,
        pub general_caps as "odp_caps.general_caps": u64,
        pub rc_odp_caps as "odp_caps.per_transport_caps.rc_odp_caps": u32,
        pub _other_capabilities: [u32; 24],
        pub tm_caps: ibv_tm_caps,
        pub _moderation: u32,
        pub max_dm_size: u64,
    }
    whole ibv_tm_caps {
        pub max_rndv_hdr_size: u32,
        pub max_num_tags: u32,
        pub flags: u32,
        pub max_ops: u32,
        pub max_sge: u32,
    }
    whole ibv_alloc_dm_attr {
        pub length: usize,
        pub log_align_req: u32,
        pub comp_mask: u32,
    }
    start ibv_dm {
        pub context: Opaque,
        pub memcpy_to_dm: Option<CopyToNic>,
    }
    start ibv_port_attr {
        pub state: u32,
        pub max_mtu: u32,
        pub active_mtu: u32,
        pub _gids_and_flags: [u32; 2],
        pub max_msg_sz: u32,
        pub _counters: [u16; 5],
        pub lid: u16,
        pub _link: [u8; 11],
        pub flags: u8,
        pub _rest: u16,
    }
    whole ibv_async_event {
        pub qp as "element.qp": *mut ibv_qp,
        pub event_type: u32,
    }
    whole ibv_wc {
        pub wr_id: u64,
        pub status: u32,
        pub opcode: u32,
        pub vendor_err: u32,
        pub byte_len: u32,
        pub imm_data: u32,
        pub qp_num: u32,
        pub src_qp: u32,
        pub wc_flags: u32,
        pub _source: [u16; 3],
    }
    whole ibv_mr {
        pub _owner_and_range: [usize; 4],
        pub handle: u32,
        pub lkey: u32,
        pub rkey: u32,
    }
    whole ibv_ah_attr {
        pub dgid as "grh.dgid": [u8; 16],
        pub flow_label as "grh.flow_label": u32,
        pub sgid_index as "grh.sgid_index": u8,
        pub hop_limit as "grh.hop_limit": u8,
        pub traffic_class as "grh.traffic_class": u8,
        pub _padding: u8,
        pub dlid: u16,
        pub sl: u8,
        pub src_path_bits: u8,
        pub static_rate: u8,
        pub is_global: u8,
        pub port_num: u8,
        pub _alignment: [u64; 0],
    }
    whole ibv_srq_init_attr {
        pub srq_context: Opaque,
        pub max_wr as "attr.max_wr": u32,
        pub max_sge as "attr.max_sge": u32,
        pub srq_limit as "attr.srq_limit": u32,
    }
    whole ibv_qp_cap {
        pub max_send_wr: u32,
        pub max_recv_wr: u32,
        pub max_send_sge: u32,
        pub max_recv_sge: u32,
        pub max_inline_data: u32,
    }
    whole ibv_qp_init_attr {
        pub qp_context: Opaque,
        pub send_cq: Opaque,
        pub recv_cq: Opaque,
        pub srq: Opaque,
        pub cap: ibv_qp_cap,
        pub qp_type: u32,
        pub sq_sig_all: i32,
    }
    whole ibv_qp_init_attr_ex {
        pub qp_context: Opaque,
        pub send_cq: Opaque,
        pub recv_cq: Opaque,
        pub srq: Opaque,
        pub cap: ibv_qp_cap,
        pub qp_type: u32,
        pub sq_sig_all: i32,
        pub comp_mask: u32,
        pub pd: Opaque,
        pub _rest: [u64; 8],
    }
    whole ibv_qp_attr {
        pub qp_state: u32,
        pub cur_qp_state: u32,
        pub path_mtu: u32,
        pub path_mig_state: u32,
        pub qkey: u32,
        pub rq_psn: u32,
        pub sq_psn: u32,
        pub dest_qp_num: u32,
        pub qp_access_flags: u32,
        pub cap: ibv_qp_cap,
        pub ah_attr: ibv_ah_attr,
        pub alt_ah_attr: ibv_ah_attr,
        pub pkey_index: u16,
        pub _alternate_and_drain: [u8; 4],
        pub max_rd_atomic: u8,
        pub max_dest_rd_atomic: u8,
        pub min_rnr_timer: u8,
        pub port_num: u8,
        pub timeout: u8,
        pub retry_cnt: u8,
        pub rnr_retry: u8,
        pub _alternate: [u8; 2],
        pub rate_limit: u32,
    }
    whole ibv_sge {
        pub addr: u64,
        pub length: u32,
        pub lkey: u32,
    }
    whole ibv_send_wr {
        pub wr_id: u64,
        pub next: *mut ibv_send_wr,
        pub sg_list: *mut ibv_sge,
        pub num_sge: i32,
        pub opcode: u32,
        pub send_flags: u32,
        pub imm_data: u32,
        pub wr: Target,
        pub _rest: [u64; 7],
    }
    whole ibv_recv_wr {
        pub wr_id: u64,
        pub next: *mut ibv_recv_wr,
        pub sg_list: *mut ibv_sge,
        pub num_sge: i32,
    }
    start ibv_qp {
        pub _owners: [usize; 6],
        pub handle: u32,
        pub qp_num: u32,
    }
    whole ibv_comp_channel {
        pub context: Opaque,
        pub fd: i32,
        pub refcnt: i32,
    }
    whole ibv_context {
        pub device: Opaque,
        pub _before_polling: [usize; 11],
        pub poll_cq as "ops.poll_cq": Option<PollCq>,
        pub req_notify_cq as "ops.req_notify_cq": Option<Notify>,
        pub _before_receiving: [usize; 7],
        pub post_srq_recv as "ops.post_srq_recv": Option<Post<c_void, ibv_recv_wr>>,
        pub _before_sending: [usize; 4],
        pub post_send as "ops.post_send": Option<Post<ibv_qp, ibv_send_wr>>,
        pub post_recv as "ops.post_recv": Option<Post<ibv_qp, ibv_recv_wr>>,
        pub _other_ops: [usize; 5],
        pub cmd_fd: i32,
        pub async_fd: i32,
        pub num_comp_vectors: i32,
        pub mutex: libc::pthread_mutex_t,
        pub abi_compat: usize,
    }
    end verbs_context {
        pub reg_dm_mr: Option<RegisterOnNic>,
        pub alloc_dm: Option<AllocateOnNic>,
        pub free_dm: Option<unsafe extern "C" fn(*mut ibv_dm) -> c_int>,
        pub _newer_ops: [usize; 17],
        pub query_device_ex: Option<QueryDevice>,
        pub _older_ops: [usize; 10],
        pub _placeholder: u64,
        pub sz: usize,
        pub context: ibv_context,
    }
}
