//! A context, and the calls that reach all its workers.

use std::sync::{Arc, Weak};

use memlane::Deregistration;
use parking_lot::Mutex;

use crate::config::Config;
use crate::memory::KINDS;
use crate::request::{Header, Slots};
use crate::status::{Status, guard, status};
use crate::sys::*;
use crate::worker::Worker;
use crate::{bypass, variables};

pub struct Context {
    pub core: memlane::Context,
    pub slots: Slots,
    /// Other threads may use the context while a worker is in use.
    pub is_shared: bool,
    pub has_tags: bool,
    pub forbids_rendezvous: bool,
    pub workers: Mutex<Vec<Weak<Worker>>>,
    /// Those that wait for an operation of this process on their memory.
    pub deregistrations: Mutex<Vec<Deregistration>>,
    name: Name,
}

impl Context {
    /// Visits each worker, unless its thread keeps it for long: that may be waiting for this one.
    pub fn for_each_worker(&self, mut visit: impl FnMut(&Worker)) {
        let workers = Vec::from_iter(self.workers.lock().iter().filter_map(Weak::upgrade));
        for worker in workers {
            worker.visit(&mut visit);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_init_version(
    _major: u32,
    _minor: u32,
    params: Masked<ucp_params_t>,
    config: Option<&Config>,
    context: Out<*const Context>,
) -> Status {
    status(|| {
        let config = config.cloned().unwrap_or_else(|| Config::read(None));
        let features = field!(params.features, UCP_PARAM_FIELD_FEATURES).unwrap_or(0);
        let mut settings = variables::settings(&config);
        if features & UCP_FEATURE_AMO32 == 0 {
            settings.set_fallback("atomics32", "off", "the features given to ucp_init");
        }
        let core = memlane::Context::with_config(&settings);
        bypass::note_start(core.as_ref().err());
        let name = field!(params.name, UCP_PARAM_FIELD_NAME).and_then(Text::get);
        let is_shared = field!(params.mt_workers_shared, UCP_PARAM_FIELD_MT_WORKERS_SHARED);
        context.write(Arc::into_raw(Arc::new(Context {
            core: core?,
            slots: Slots {
                size: field!(params.request_size, UCP_PARAM_FIELD_REQUEST_SIZE).unwrap_or(0),
                init: field!(params.request_init, UCP_PARAM_FIELD_REQUEST_INIT).flatten(),
                cleanup: field!(params.request_cleanup, UCP_PARAM_FIELD_REQUEST_CLEANUP).flatten(),
            },
            is_shared: is_shared.is_some_and(|flag| flag != 0),
            has_tags: features & UCP_FEATURE_TAG != 0,
            forbids_rendezvous: variables::forbids_rendezvous(&config),
            workers: Mutex::default(),
            deregistrations: Mutex::default(),
            name: entity_name(name.as_deref().unwrap_or("memlane")),
        })));
        Ok(())
    })
}

/// One more reference to an object whose handle a client has passed.
///
/// # Safety
/// The handle came from `Arc::into_raw`, and the client still has that reference.
pub unsafe fn share<T>(handle: *const T) -> Arc<T> {
    // SAFETY: the caller's promise.
    unsafe {
        Arc::increment_strong_count(handle);
        Arc::from_raw(handle)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_cleanup(context: *const Context) {
    guard(|| {
        // SAFETY: the client gives its reference back.
        drop(unsafe { Arc::from_raw(context) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_context_query(context: &Context, attr: Masked<ucp_context_attr_t>) -> Status {
    status(|| {
        let mode = match context.is_shared {
            true => UCS_THREAD_MODE_MULTI,
            false => UCS_THREAD_MODE_SINGLE,
        };
        let kinds = context.core.memory_kinds();
        let known = KINDS
            .iter()
            .filter(|row| kinds.iter().any(|kind| kind == row.1));
        let types: u64 = known.map(|row| 1 << row.0).sum();
        answer!(
            attr.request_size,
            UCP_ATTR_FIELD_REQUEST_SIZE,
            size_of::<Header>()
        );
        answer!(attr.thread_mode, UCP_ATTR_FIELD_THREAD_MODE, mode);
        answer!(attr.memory_types, UCP_ATTR_FIELD_MEMORY_TYPES, types);
        answer!(attr.name, UCP_ATTR_FIELD_NAME, context.name);
        answer!(
            attr.device_counter_size,
            UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE,
            0
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_lib_query(attr: Masked<ucp_lib_attr_t>) -> Status {
    answer!(
        attr.max_thread_level,
        UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL,
        UCS_THREAD_MODE_MULTI
    );
    Status::OK
}

/// That of the interface. Clients choose their calls by it.
#[unsafe(no_mangle)]
extern "C" fn ucp_get_version(major: Out<u32>, minor: Out<u32>, release: Out<u32>) {
    major.write(UCP_API_MAJOR);
    minor.write(UCP_API_MINOR);
    release.write(0);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version_string() -> *const std::ffi::c_char {
    const _: () = assert!(UCP_API_MAJOR == 1 && UCP_API_MINOR == 22);
    c"1.22.0".as_ptr()
}
