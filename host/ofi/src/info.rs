//! `fi_getinfo`: what the provider does, and whether that meets the application's hints.
//!
//! It answers only when it is asked for by name, so that installing it changes nobody's default.

use std::ffi::{CStr, c_char};

use crate::NAME;
use crate::error::{Code, Result, place, require, status};
use crate::sys::*;

pub const INJECT_SIZE: usize = 1024;
pub const IOV_LIMIT: usize = 1024;
pub const MAX_ERR_DATA: usize = 512;
pub const ONE_SIDED: u64 = FI_RMA | FI_ATOMIC;
pub const TX_FLAGS: u64 = FI_COMPLETION
    | FI_INJECT
    | FI_INJECT_COMPLETE
    | FI_TRANSMIT_COMPLETE
    | FI_DELIVERY_COMPLETE
    | FI_MATCH_COMPLETE;
pub const RX_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;

const TWO_SIDED: u64 = FI_MSG | FI_TAGGED;
const MESSAGE_WAYS: u64 = FI_SEND | FI_RECV;
const ACCESS_WAYS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const RX_ONLY: u64 = FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_DIRECTED_RECV | FI_MULTI_RECV;
const TX_ONLY: u64 = FI_SEND | FI_READ | FI_WRITE;
const CAPS: u64 = TWO_SIDED | ONE_SIDED | RX_ONLY | TX_ONLY | REACH | FI_HMEM;
const ORDER: u64 = FI_ORDER_SAS
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;
/// A key is a memory handle of one worker.
const MR_MODE: i32 = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
/// What is reported of things that only memory limits.
const MANY: usize = 1 << 16;

/// The attributes of an `fi_info`. Zero means "any" in hints, and so does a missing struct.
#[derive(Default)]
pub struct Info {
    pub caps: u64,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub domain: fi_domain_attr,
    fabric: fi_fabric_attr,
    has_address: bool,
}

impl Info {
    /// # Safety
    /// The pointers in `info` are null or valid.
    pub unsafe fn read(info: &fi_info) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            Self {
                caps: info.caps,
                tx: info.tx_attr.as_ref().copied().unwrap_or_default(),
                rx: info.rx_attr.as_ref().copied().unwrap_or_default(),
                ep: info.ep_attr.as_ref().copied().unwrap_or_default(),
                domain: info.domain_attr.as_ref().copied().unwrap_or_default(),
                fabric: info.fabric_attr.as_ref().copied().unwrap_or_default(),
                has_address: info.addr_format != 0 || info.src_addr | info.dest_addr != 0,
            }
        }
    }

    /// Whether nothing in it is beyond the provider.
    pub fn is_possible(&self) -> bool {
        let Self {
            tx, rx, ep, domain, ..
        } = self;
        (self.caps | tx.caps | rx.caps | domain.caps) & !CAPS == 0
            && !self.has_address
            && [0, FI_EP_RDM].contains(&ep.r#type)
            && ep.protocol == 0
            && ep.max_msg_size <= isize::MAX as usize
            && ep.auth_key_size | domain.auth_key_size == 0
            && ep.tx_ctx_cnt.max(ep.rx_ctx_cnt) <= 1
            && domain.max_ep_tx_ctx.max(domain.max_ep_rx_ctx) <= 1
            && domain.max_ep_stx_ctx | domain.max_ep_srx_ctx == 0
            && domain.data_progress != FI_PROGRESS_AUTO
            && domain.cq_data_size <= 8
            && domain.mr_iov_limit <= 1
            && (tx.msg_order | rx.msg_order) & !ORDER == 0
            && tx.comp_order | rx.comp_order == 0
            && tx.op_flags & !TX_FLAGS == 0
            && rx.op_flags & !RX_FLAGS == 0
            && tx.inject_size <= INJECT_SIZE
            && tx.iov_limit.max(rx.iov_limit) <= IOV_LIMIT
            && tx.rma_iov_limit <= 1
    }

    /// The capabilities that these hints get: the primary ones that they name, or else all.
    fn granted(&self, can_register: bool) -> u64 {
        let mut caps = match self.caps {
            0 if can_register => CAPS,
            0 => CAPS & !(ONE_SIDED | ACCESS_WAYS),
            caps if caps & (TWO_SIDED | ONE_SIDED) == 0 => caps | TWO_SIDED,
            caps => caps,
        };
        for (kinds, ways) in [(TWO_SIDED, MESSAGE_WAYS), (ONE_SIDED, ACCESS_WAYS)] {
            if caps & kinds != 0 && caps & ways == 0 {
                caps |= ways;
            }
        }
        caps | REACH | if caps & FI_MSG != 0 { FI_MULTI_RECV } else { 0 }
    }
}

/// What the provider offers to an application with these hints, or with none.
fn supported(hints: Option<&Info>) -> Option<Info> {
    let can_register = hints.is_none_or(|hints| hints.domain.mr_mode & MR_MODE == MR_MODE);
    let any = Info::default();
    let hints = hints.unwrap_or(&any);
    let caps = hints.granted(can_register);
    let is_one_sided = caps & ONE_SIDED != 0;
    let or = |asked, otherwise| if asked == 0 { otherwise } else { asked };
    let ordered = if caps & FI_ATOMIC != 0 {
        crate::atomic::MAX_COUNT * 8
    } else {
        0
    };
    let order_sizes = [
        hints.ep.max_order_raw_size,
        hints.ep.max_order_war_size,
        hints.ep.max_order_waw_size,
    ];
    let is_met = hints.is_possible()
        && (can_register || !is_one_sided)
        && order_sizes.iter().all(|&size| size <= ordered);
    is_met.then(|| Info {
        caps,
        tx: fi_tx_attr {
            caps: caps & !(RX_ONLY | REACH),
            op_flags: hints.tx.op_flags,
            msg_order: ORDER,
            inject_size: INJECT_SIZE,
            size: hints.tx.size.max(MANY),
            iov_limit: IOV_LIMIT,
            rma_iov_limit: 1,
            ..any.tx
        },
        rx: fi_rx_attr {
            caps: caps & !(TX_ONLY | REACH),
            op_flags: hints.rx.op_flags,
            msg_order: ORDER,
            size: hints.rx.size.max(MANY),
            iov_limit: IOV_LIMIT,
            ..any.rx
        },
        ep: fi_ep_attr {
            r#type: FI_EP_RDM,
            max_msg_size: isize::MAX as usize,
            max_order_raw_size: ordered,
            max_order_war_size: ordered,
            max_order_waw_size: ordered,
            // Without a wish, 64 fields of one bit: any mask will do.
            mem_tag_format: match hints.ep.mem_tag_format {
                0 => 0xaaaa_aaaa_aaaa_aaaa,
                format => format,
            },
            tx_ctx_cnt: 1,
            rx_ctx_cnt: 1,
            ..any.ep
        },
        domain: fi_domain_attr {
            // A program that does not ask may not look at the answer either.
            threading: or(hints.domain.threading, FI_THREAD_SAFE),
            control_progress: or(hints.domain.control_progress, FI_PROGRESS_AUTO),
            data_progress: FI_PROGRESS_MANUAL,
            resource_mgmt: FI_RM_ENABLED,
            av_type: or(hints.domain.av_type, FI_AV_TABLE),
            mr_mode: if is_one_sided { MR_MODE } else { 0 },
            mr_key_size: 8,
            cq_data_size: 8,
            cq_cnt: MANY,
            ep_cnt: MANY,
            tx_ctx_cnt: MANY,
            rx_ctx_cnt: MANY,
            max_ep_tx_ctx: 1,
            max_ep_rx_ctx: 1,
            cntr_cnt: MANY,
            mr_iov_limit: 1,
            caps: REACH,
            max_err_data: MAX_ERR_DATA,
            mr_cnt: MANY,
            ..any.domain
        },
        ..Info::default()
    })
}

/// Whether a value of `FI_PROVIDER` names this provider. A leading `^` excludes the whole list.
fn is_listed(list: &str) -> bool {
    let is_ours = |name: &str| name.as_bytes().eq_ignore_ascii_case(NAME.to_bytes());
    !list.starts_with('^') && list.split([',', ';']).any(is_ours)
}

pub unsafe extern "C" fn get(
    api_version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> isize {
    // SAFETY: libfabric passes valid pointers, and `fi_dupinfo(NULL)` makes every attribute struct.
    // Ours are the starts of those. `fi_freeinfo` frees the names.
    status(|| unsafe {
        let hints = hints.as_ref().map(|hints| Info::read(hints));
        let text = |name: usize| (name != 0).then(|| CStr::from_ptr(name as *const c_char));
        let (fabric, domain) = hints
            .as_ref()
            .map(|hints| (hints.fabric, hints.domain))
            .unwrap_or_default();
        let is_named = text(fabric.prov_name)
            .is_some_and(|list| is_listed(&list.to_string_lossy()))
            || std::env::var("FI_PROVIDER").is_ok_and(|list| is_listed(&list));
        let is_ours = |name| text(name).is_none_or(|name| name == NAME);
        require(
            is_named
                && flags & OFI_CORE_PROV_ONLY == 0
                && api_version >= version(1, 5)
                && node.is_null()
                && service.is_null()
                && is_ours(fabric.name)
                && is_ours(domain.name),
            FI_ENODATA,
        )?;
        let found = supported(hints.as_ref()).ok_or(Code(FI_ENODATA))?;
        let (out, info) = (place(out)?, allocate()?);
        (*info).caps = found.caps;
        *(*info).tx_attr = found.tx;
        *(*info).rx_attr = found.rx;
        *(*info).ep_attr = found.ep;
        *(*info).domain_attr = found.domain;
        (*(*info).domain_attr).name = libc::strdup(NAME.as_ptr()) as usize;
        (*(*info).fabric_attr).name = libc::strdup(NAME.as_ptr()) as usize;
        *out = info;
        Ok(())
    })
}

/// A zeroed `fi_info` of the running release's size.
fn allocate() -> Result<*mut fi_info> {
    // SAFETY: null asks for a new one.
    let info = Library::get().map(|library| unsafe { (library.dupinfo)(std::ptr::null()) });
    info.filter(|info| !info.is_null()).ok_or(Code(FI_ENOMEM))
}
