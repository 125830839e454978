//! libfabric's constants.

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub(super) const VALUES: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

/// Set by the utility providers, such as `ofi_rxm`, when they look for one to run on. It is not in
/// the public headers.
pub const OFI_CORE_PROV_ONLY: u64 = 1 << 59;

constants! {
    // Capabilities and flags.
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_TAGGED: u64 = 1 << 3;
    FI_ATOMIC: u64 = 1 << 4;
    FI_READ: u64 = 1 << 8;
    FI_WRITE: u64 = 1 << 9;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_READ: u64 = 1 << 12;
    FI_REMOTE_WRITE: u64 = 1 << 13;
    FI_MULTI_RECV: u64 = 1 << 16;
    FI_REMOTE_CQ_DATA: u64 = 1 << 17;
    FI_MORE: u64 = 1 << 18;
    FI_PEEK: u64 = 1 << 19;
    FI_COMPLETION: u64 = 1 << 24;
    FI_INJECT: u64 = 1 << 25;
    FI_INJECT_COMPLETE: u64 = 1 << 26;
    FI_TRANSMIT_COMPLETE: u64 = 1 << 27;
    FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    FI_AFFINITY: u64 = 1 << 29;
    FI_MATCH_COMPLETE: u64 = 1 << 31;
    FI_HMEM: u64 = 1 << 47;
    FI_LOCAL_COMM: u64 = 1 << 51;
    FI_REMOTE_COMM: u64 = 1 << 52;
    FI_DIRECTED_RECV: u64 = 1 << 59;
    FI_CLAIM: u64 = 1 << 59;
    FI_DISCARD: u64 = 1 << 58;
    FI_SELECTIVE_COMPLETION: u64 = 1 << 59;
    FI_SYMMETRIC: u64 = 1 << 59;
    FI_SYNC_ERR: u64 = 1 << 58;
    FI_FETCH_ATOMIC: u64 = 1 << 58;
    FI_COMPARE_ATOMIC: u64 = 1 << 59;
    FI_HMEM_HOST_ALLOC: u64 = 1 << 45;
    FI_HMEM_DEVICE_ONLY: u64 = 1 << 46;

    // Orders.
    FI_ORDER_SAS: u64 = 1 << 8;
    FI_ORDER_ATOMIC_RAR: u64 = 1 << 36;
    FI_ORDER_ATOMIC_RAW: u64 = 1 << 37;
    FI_ORDER_ATOMIC_WAR: u64 = 1 << 38;
    FI_ORDER_ATOMIC_WAW: u64 = 1 << 39;

    // Registration modes.
    FI_MR_VIRT_ADDR: i32 = 1 << 4;
    FI_MR_ALLOCATED: i32 = 1 << 5;
    FI_MR_PROV_KEY: i32 = 1 << 6;
    FI_MR_ENDPOINT: i32 = 1 << 9;

    // Special addresses and keys.
    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_ADDR_NOTAVAIL: u64 = u64::MAX;
    FI_KEY_NOTAVAIL: u64 = u64::MAX;

    // Classes of objects, and the room that applications leave for a name.
    FI_CLASS_FABRIC: usize = 1;
    FI_CLASS_DOMAIN: usize = 2;
    FI_CLASS_EP: usize = 3;
    FI_CLASS_AV: usize = 11;
    FI_CLASS_MR: usize = 12;
    FI_CLASS_EQ: usize = 13;
    FI_CLASS_CQ: usize = 14;
    FI_CLASS_CNTR: usize = 15;
    FI_NAME_MAX: usize = 64;

    // Attributes.
    FI_EP_RDM: i32 = 3;
    FI_AV_TABLE: i32 = 2;
    FI_PROGRESS_AUTO: i32 = 1;
    FI_PROGRESS_MANUAL: i32 = 2;
    FI_THREAD_SAFE: i32 = 1;
    FI_THREAD_DOMAIN: i32 = 3;
    FI_RM_ENABLED: i32 = 2;
    FI_HMEM_SYSTEM: i32 = 0;
    FI_HMEM_CUDA: i32 = 1;
    FI_HMEM_ROCR: i32 = 2;
    FI_WAIT_NONE: i32 = 0;
    FI_WAIT_UNSPEC: i32 = 1;
    FI_WAIT_YIELD: i32 = 5;
    FI_CQ_FORMAT_UNSPEC: i32 = 0;
    FI_CQ_FORMAT_CONTEXT: i32 = 1;
    FI_CQ_FORMAT_MSG: i32 = 2;
    FI_CQ_FORMAT_DATA: i32 = 3;
    FI_CQ_FORMAT_TAGGED: i32 = 4;
    FI_CNTR_EVENTS_COMP: i32 = 0;

    // Commands and options.
    FI_GETOPSFLAG: i32 = 2;
    FI_SETOPSFLAG: i32 = 3;
    FI_ENABLE: i32 = 6;
    FI_OPT_ENDPOINT: i32 = 0;
    FI_OPT_MIN_MULTI_RECV: i32 = 0;
    FI_OPT_FI_HMEM_P2P: i32 = 8;
    FI_OPT_CUDA_API_PERMITTED: i32 = 10;
    FI_HMEM_P2P_ENABLED: i32 = 0;
    FI_HMEM_P2P_PREFERRED: i32 = 2;

    // Atomics.
    FI_INT32: i32 = 4;
    FI_UINT32: i32 = 5;
    FI_INT64: i32 = 6;
    FI_UINT64: i32 = 7;
    FI_FLOAT: i32 = 8;
    FI_DOUBLE: i32 = 9;
    FI_MIN: i32 = 0;
    FI_MAX: i32 = 1;
    FI_SUM: i32 = 2;
    FI_LOR: i32 = 4;
    FI_LAND: i32 = 5;
    FI_LXOR: i32 = 8;
    FI_BOR: i32 = 6;
    FI_BAND: i32 = 7;
    FI_BXOR: i32 = 9;
    FI_ATOMIC_READ: i32 = 10;
    FI_ATOMIC_WRITE: i32 = 11;
    FI_CSWAP: i32 = 12;

    // Errors.
    FI_EACCES: i32 = libc::EACCES;
    FI_EAGAIN: i32 = libc::EAGAIN;
    FI_EBUSY: i32 = libc::EBUSY;
    FI_ECANCELED: i32 = libc::ECANCELED;
    FI_ECONNRESET: i32 = libc::ECONNRESET;
    FI_EHOSTUNREACH: i32 = libc::EHOSTUNREACH;
    FI_EINVAL: i32 = libc::EINVAL;
    FI_EIO: i32 = libc::EIO;
    FI_EMSGSIZE: i32 = libc::EMSGSIZE;
    FI_ENODATA: i32 = libc::ENODATA;
    FI_ENOMEM: i32 = libc::ENOMEM;
    FI_ENOMSG: i32 = libc::ENOMSG;
    FI_ENOPROTOOPT: i32 = libc::ENOPROTOOPT;
    FI_ENOSPC: i32 = libc::ENOSPC;
    FI_ENOSYS: i32 = libc::ENOSYS;
    FI_EOPNOTSUPP: i32 = libc::EOPNOTSUPP;
    FI_ETIMEDOUT: i32 = libc::ETIMEDOUT;
    FI_EOTHER: i32 = 256;
    FI_ETOOSMALL: i32 = 257;
    FI_EOPBADSTATE: i32 = 258;
    FI_EAVAIL: i32 = 259;
    FI_EBADFLAGS: i32 = 260;
    FI_EDOMAIN: i32 = 262;
    FI_ENOCQ: i32 = 263;
    FI_ETRUNC: i32 = 265;
    FI_ENOAV: i32 = 267;
}
