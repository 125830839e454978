//! What a client asks about endpoints and transports, and the calls that are not supported.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char};

use libc::FILE;
use parking_lot::Mutex;

use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::listener::socket_storage;
use crate::status::{Result, Status, guard, invalid, status, unsupported};
use crate::sys::*;
use crate::worker::Worker;

const TITLE: &str = concat!("# UCP on Memlane ", env!("CARGO_PKG_VERSION"), "\n");

pub fn print(stream: *mut FILE, text: &str) {
    // SAFETY: it is the client's open stream.
    unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream) };
}

/// A client keeps these pointers, and there are only as many as lanes and devices.
fn lasting(text: &str) -> *const c_char {
    static KNOWN: Mutex<BTreeSet<&'static CStr>> = Mutex::new(BTreeSet::new());
    let (text, mut known) = (CString::new(text).unwrap_or_default(), KNOWN.lock());
    let found = known.get(text.as_c_str()).copied();
    let kept = found.unwrap_or_else(|| Box::leak(text.into_boxed_c_str()));
    known.insert(kept);
    kept.as_ptr()
}

impl Endpoint {
    fn routes(&self) -> Result<Vec<memlane::Route>> {
        let peer = self.connected()?;
        Ok(self.worker.core(|core| core.routes(peer))?.routes)
    }

    /// The lanes for host memory, as `LANE` or `LANE/DEVICE`, that of small messages first.
    fn lanes(&self) -> Result<Vec<String>> {
        let mut lanes = Vec::new();
        let routes = self
            .routes()?
            .into_iter()
            .filter(|route| route.kind == "host");
        for lane in routes.flat_map(|route| route.lanes) {
            if !lanes.contains(&lane) {
                lanes.push(lane);
            }
        }
        Ok(lanes)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_context_print_info(context: &Context, stream: *mut FILE) {
    guard(|| {
        print(stream, TITLE);
        for plugin in context.core.plugins() {
            print(stream, &format!("#   {plugin}\n"));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_print_info(worker: &Worker, stream: *mut FILE) {
    guard(|| {
        let _entered = worker.enter_quietly();
        print(stream, TITLE);
        for lane in worker.core(|core| core.lanes()) {
            print(stream, &format!("#   lane {} {}\n", lane.name, lane.device));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_print_info(endpoint: &Endpoint, stream: *mut FILE) {
    guard(|| {
        let _entered = endpoint.worker.enter();
        print(stream, TITLE);
        for route in endpoint.routes()? {
            let (kind, from, lanes) = (route.kind, route.min_size, route.lanes.join(", "));
            print(
                stream,
                &format!(
                    "#   {kind} from {from} bytes: {} on {lanes}\n",
                    route.protocol.name()
                ),
            );
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_query(endpoint: &Endpoint, attr: Masked<ucp_ep_attr_t>) -> Status {
    status(|| {
        let _entered = endpoint.worker.enter();
        let socket = |side: usize| {
            let sockets = endpoint.sockets.get().ok_or(Status(UCS_ERR_NOT_CONNECTED));
            sockets.map(|sockets| socket_storage(sockets[side]))
        };
        answer!(attr.name, UCP_EP_ATTR_FIELD_NAME, endpoint.name.get());
        answer!(
            attr.user_data,
            UCP_EP_ATTR_FIELD_USER_DATA,
            endpoint.user_data.get()
        );
        answer!(
            attr.local_sockaddr,
            UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR,
            socket(0)?
        );
        answer!(
            attr.remote_sockaddr,
            UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR,
            socket(1)?
        );
        let Some(list) = field!(attr.transports, UCP_EP_ATTR_FIELD_TRANSPORTS) else {
            return Ok(());
        };
        let mut lanes = endpoint.lanes()?;
        lanes.truncate(list.num_entries as usize);
        for (at, lane) in lanes.iter().enumerate() {
            let (name, device) = lane.split_once('/').unwrap_or((lane, "memlane"));
            let entry = ucp_transport_entry_t {
                transport_name: lasting(name),
                device_name: lasting(device),
            };
            let size = list.entry_size.min(size_of_val(&entry));
            // SAFETY: the client has room for that many entries of that size.
            unsafe {
                (list.entries.add(at * list.entry_size)).copy_from((&raw const entry).cast(), size)
            };
        }
        answer!(
            attr.transports.num_entries,
            UCP_EP_ATTR_FIELD_TRANSPORTS,
            lanes.len() as u32
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_evaluate_perf(
    endpoint: &Endpoint,
    param: Masked<ucp_ep_evaluate_perf_param_t>,
    attr: Masked<ucp_ep_evaluate_perf_attr_t>,
) -> Status {
    status(|| {
        let _entered = endpoint.worker.enter();
        let size = field!(param.message_size, UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE);
        let size = size.ok_or_else(|| invalid("an estimate needs a message size"))?;
        let (used, mut lanes) = (endpoint.lanes()?, endpoint.worker.core(|core| core.lanes()));
        lanes.retain(|lane| {
            used.contains(&lane.name) || used.contains(&format!("{}/{}", lane.name, lane.device))
        });
        let latency = lanes
            .iter()
            .map(|lane| lane.latency)
            .min()
            .unwrap_or_default();
        let speed = lanes
            .iter()
            .map(|lane| lane.bytes_per_s)
            .sum::<u64>()
            .max(1);
        let time = latency.as_secs_f64() + size as f64 / speed as f64;
        answer!(
            attr.estimated_time,
            UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME,
            time
        );
        Ok(())
    })
}

/// Each logs its name, and returns its error or else zero. C's conventions let a function leave its
/// arguments unread.
macro_rules! not_supported {
    ($($name:ident -> $result:ty;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $result {
            guard(|| Err(unsupported(stringify!($name))))
        }
    )*};
}

// All but the first serve operations that a GPU's kernel starts.
not_supported! {
    ucp_mem_print_info -> ();
    ucp_device_local_mem_list_create -> Status;
    ucp_device_remote_mem_list_create -> Status;
    ucp_device_get_mem_list_length -> u32;
    ucp_device_mem_list_release -> ();
    ucp_device_counter_init -> Status;
    ucp_device_counter_read -> u64;
}
