//! Lists: plugins, settings, counters, devices, lanes and routes. Each is handed to a visitor entry
//! by entry, so that no memory changes hands, and with no lock held.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use memlane::Result;

use crate::access::{access, memlane_worker_t};
use crate::argument::{Growable, c_string, growable, required, text};
use crate::context::{context_of, memlane_context_t};
use crate::endpoint::{endpoint_of, memlane_endpoint_t};
use crate::status::{guard, memlane_status_t};

/// A plugin that was found.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_plugin_report_t {
    pub size: u64,
    pub name: *const c_char,
    /// Its file; null if it is linked in.
    pub path: *const c_char,
    /// "loaded", "skipped" or "rejected".
    pub state: *const c_char,
    /// Why it is not loaded. May be empty.
    pub reason: *const c_char,
    pub version: *const c_char,
    /// The lanes that it names, separated by commas.
    pub lanes: *const c_char,
}

/// A setting and its value.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_setting_info_t {
    pub size: u64,
    /// Such as "eager_limit".
    pub name: *const c_char,
    /// Such as "MEMLANE_EAGER_LIMIT".
    pub variable: *const c_char,
    /// Its type, such as "size".
    pub kind: *const c_char,
    pub value: *const c_char,
    pub default_value: *const c_char,
    /// "default", "api", "environment", or the path of the settings file.
    pub source: *const c_char,
    pub help: *const c_char,
}

/// A device that has memory.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_device_info_t {
    pub size: u64,
    pub index: u64,
    pub name: *const c_char,
    pub pci_address: *const c_char,
    /// The same in every process, whatever its visibility mask.
    pub uuid: [u8; 16],
}

/// One opened device of a transport.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_lane_info_t {
    pub size: u64,
    pub name: *const c_char,
    /// Empty unless the lane has several.
    pub device: *const c_char,
    /// The device's model. May be empty.
    pub model: *const c_char,
    /// What to know about it. May be empty.
    pub note: *const c_char,
    /// The estimated one-way time of a small message.
    pub latency_ns: u64,
    /// The estimated speed of a large one.
    pub bytes_per_s: u64,
}

/// The first choice for a range of sizes, between contiguous buffers of one kind.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_route_info_t {
    pub size: u64,
    pub kind: *const c_char,
    pub min_size: usize,
    /// SIZE_MAX if there is no limit.
    pub max_size: usize,
    /// Such as "eager" or "rendezvous_get".
    pub protocol: *const c_char,
    /// The lanes that carry the payload, separated by commas.
    pub lanes: *const c_char,
}
growable!(
    memlane_plugin_report_t,
    memlane_setting_info_t,
    memlane_device_info_t,
    memlane_lane_info_t,
    memlane_route_info_t
);

/// Keeps the strings of a list until it has been visited.
#[derive(Default)]
pub struct Strings(Vec<CString>);

impl Strings {
    pub fn add(&mut self, text: impl AsRef<[u8]>) -> *const c_char {
        self.0.push(c_string(text));
        self.0[self.0.len() - 1].as_ptr()
    }
}

/// # Safety
/// `visit` and `argument` are the application's own.
pub unsafe fn visit_each<Entry, Info>(
    entries: impl IntoIterator<Item = Entry>,
    visit: Option<unsafe extern "C" fn(*const Info, *mut c_void)>,
    argument: *mut c_void,
    describe: impl Fn(Entry, &mut Strings) -> Info,
) -> Result<()> {
    let visit = required(visit, "visit")?;
    let mut strings = Strings::default();
    for entry in entries {
        // SAFETY: the caller's promise.
        unsafe { visit(&describe(entry, &mut strings), argument) };
    }
    Ok(())
}

/// Visits every plugin that was found.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_context_plugins(
    context: *mut memlane_context_t,
    visit: Option<
        unsafe extern "C" fn(plugin: *const memlane_plugin_report_t, argument: *mut c_void),
    >,
    argument: *mut c_void,
) -> memlane_status_t {
    // SAFETY: the application's own function and argument.
    guard(|| unsafe {
        visit_each(
            context_of(context)?.clone().plugins(),
            visit,
            argument,
            |plugin, strings| memlane_plugin_report_t {
                name: strings.add(&plugin.name),
                path: (plugin.path.as_ref())
                    .map_or(ptr::null(), |path| strings.add(path.as_os_str().as_bytes())),
                state: strings.add(plugin.state.name()),
                reason: strings.add(&plugin.reason),
                version: strings.add(&plugin.version),
                lanes: strings.add(plugin.lanes.join(",")),
                ..Growable::EMPTY
            },
        )
    })
}

/// Visits what a loaded plugin says about itself. Keys may repeat.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_context_plugin_facts(
    context: *mut memlane_context_t,
    plugin: *const c_char,
    visit: Option<
        unsafe extern "C" fn(key: *const c_char, value: *const c_char, argument: *mut c_void),
    >,
    argument: *mut c_void,
) -> memlane_status_t {
    // SAFETY: the application's own string, function and argument.
    guard(|| unsafe {
        let visit = required(visit, "visit")?;
        for (key, value) in context_of(context)?.plugin_facts(text(plugin, "plugin")?) {
            visit(c_string(key).as_ptr(), c_string(value).as_ptr(), argument);
        }
        Ok(())
    })
}

/// Visits every setting.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_context_settings(
    context: *mut memlane_context_t,
    visit: Option<
        unsafe extern "C" fn(setting: *const memlane_setting_info_t, argument: *mut c_void),
    >,
    argument: *mut c_void,
) -> memlane_status_t {
    // SAFETY: the application's own function and argument.
    guard(|| unsafe {
        visit_each(
            context_of(context)?.settings(),
            visit,
            argument,
            |setting, strings| memlane_setting_info_t {
                name: strings.add(setting.name),
                variable: strings.add(setting.variable),
                kind: strings.add(setting.kind),
                value: strings.add(setting.value),
                default_value: strings.add(setting.default),
                source: strings.add(setting.source.to_string()),
                help: strings.add(setting.help),
                ..Growable::EMPTY
            },
        )
    })
}

/// Visits the kinds of memory that the loaded plugins know, "host" first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_context_memory_kinds(
    context: *mut memlane_context_t,
    visit: Option<unsafe extern "C" fn(kind: *const c_char, argument: *mut c_void)>,
    argument: *mut c_void,
) -> memlane_status_t {
    // SAFETY: the application's own function and argument.
    guard(|| unsafe {
        let visit = required(visit, "visit")?;
        for kind in context_of(context)?.memory_kinds() {
            visit(c_string(kind).as_ptr(), argument);
        }
        Ok(())
    })
}

/// Visits the devices on which `kind` can be allocated. This starts their driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_context_devices(
    context: *mut memlane_context_t,
    kind: *const c_char,
    visit: Option<
        unsafe extern "C" fn(device: *const memlane_device_info_t, argument: *mut c_void),
    >,
    argument: *mut c_void,
) -> memlane_status_t {
    // SAFETY: the application's own string, function and argument.
    guard(|| unsafe {
        visit_each(
            context_of(context)?.devices(text(kind, "kind")?)?,
            visit,
            argument,
            |device, strings| memlane_device_info_t {
                index: device.index.into(),
                name: strings.add(device.name),
                pci_address: strings.add(device.pci_address),
                uuid: device.uuid,
                ..Growable::EMPTY
            },
        )
    })
}

/// Is given each counter, in the order of their names.
pub type memlane_counter_visitor_t =
    Option<unsafe extern "C" fn(name: *const c_char, value: u64, argument: *mut c_void)>;

/// # Safety
/// `visit` and `argument` are the application's own.
unsafe fn visit_counters(
    counters: BTreeMap<String, u64>,
    visit: memlane_counter_visitor_t,
    argument: *mut c_void,
) -> Result<()> {
    let visit = required(visit, "visit")?;
    for (name, value) in counters {
        // SAFETY: the caller's promise.
        unsafe { visit(c_string(name).as_ptr(), value, argument) };
    }
    Ok(())
}

/// Visits the counters of the plugins and of all workers. A worker adds its counts every few
/// milliseconds of progress, and when it ends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_context_counters(
    context: *mut memlane_context_t,
    visit: memlane_counter_visitor_t,
    argument: *mut c_void,
) -> memlane_status_t {
    // SAFETY: the application's own function and argument.
    guard(|| unsafe { visit_counters(context_of(context)?.counters(), visit, argument) })
}

/// Visits the counters of the worker's context, with everything that the worker has counted so far.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_worker_counters(
    worker: *mut memlane_worker_t,
    visit: memlane_counter_visitor_t,
    argument: *mut c_void,
) -> memlane_status_t {
    guard(|| {
        let counters = access(worker)?.worker().counters();
        // SAFETY: the application's own function and argument.
        unsafe { visit_counters(counters, visit, argument) }
    })
}

/// Visits the worker's transports.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_worker_lanes(
    worker: *mut memlane_worker_t,
    visit: Option<unsafe extern "C" fn(lane: *const memlane_lane_info_t, argument: *mut c_void)>,
    argument: *mut c_void,
) -> memlane_status_t {
    // SAFETY: the application's own function and argument.
    guard(|| unsafe {
        let lanes = access(worker)?.worker().lanes();
        visit_each(lanes, visit, argument, |lane, strings| {
            memlane_lane_info_t {
                name: strings.add(lane.name),
                device: strings.add(lane.device),
                model: strings.add(lane.model),
                note: strings.add(lane.note),
                latency_ns: lane.latency.as_nanos() as u64,
                bytes_per_s: lane.bytes_per_s,
                ..Growable::EMPTY
            }
        })
    })
}

/// Visits the routes to a peer, by kind and then by size. `visit_note` may be null; it is told why
/// other lanes and methods are not used. This connects.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_endpoint_routes(
    worker: *mut memlane_worker_t,
    endpoint: memlane_endpoint_t,
    visit: Option<unsafe extern "C" fn(route: *const memlane_route_info_t, argument: *mut c_void)>,
    visit_note: Option<unsafe extern "C" fn(note: *const c_char, argument: *mut c_void)>,
    argument: *mut c_void,
) -> memlane_status_t {
    // SAFETY: the application's own functions and argument.
    guard(|| unsafe {
        let report = access(worker)?.worker().routes(endpoint_of(endpoint)?)?;
        visit_each(report.routes, visit, argument, |route, strings| {
            memlane_route_info_t {
                kind: strings.add(route.kind),
                min_size: route.min_size,
                max_size: route.max_size.unwrap_or(usize::MAX),
                protocol: strings.add(route.protocol.name()),
                lanes: strings.add(route.lanes.join(",")),
                ..Growable::EMPTY
            }
        })?;
        if let Some(visit_note) = visit_note {
            for note in report.notes {
                visit_note(c_string(note).as_ptr(), argument);
            }
        }
        Ok(())
    })
}
