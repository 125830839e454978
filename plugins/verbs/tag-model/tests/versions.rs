//! Each side works when the other's tables are shorter, as those of an older release would be.

// Every unsafe block in here makes a call as the ABI documents it.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::mem::offset_of;
use std::ptr;

use memlane_plugin_api::abi::*;
use memlane_plugin_api::loader::{Manifest, Tables, read_tables};
use memlane_tagmodel::LINKED;

/// What a host makes of the model's tables after `change`.
fn load(change: impl FnOnce(&mut PluginTable)) -> Result<Tables, String> {
    thread_local!(static TABLE: Cell<PluginTable> = const { Cell::new(PluginTable::EMPTY) });
    extern "C" fn entry() -> *const PluginTable {
        TABLE.with(Cell::as_ptr)
    }
    let mut table = unsafe { *LINKED.entry()() };
    change(&mut table);
    TABLE.set(table);
    unsafe { read_tables(entry, &Manifest::parse(LINKED.manifest()).unwrap()) }
}

#[test]
fn a_table_that_ends_before_tag_offload_loads_without_it() {
    assert!(load(|_| {}).unwrap().tag_offload.is_some());
    let old = load(|table| table.size = offset_of!(PluginTable, tag_offload) as u64).unwrap();
    assert!(old.transport.is_some() && old.tag_offload.is_none());
}

#[test]
fn a_table_that_a_host_could_not_call_is_refused() {
    let whole = load(|_| {}).unwrap();
    let tags = TagOffloadTable {
        sync: None,
        ..whole.tag_offload.unwrap()
    };
    let transport = TransportTable {
        get: None,
        ..whole.transport.unwrap()
    };
    for (loaded, cause) in [
        (
            load(|table| table.tag_offload = &tags),
            "lacks the required entry `sync`",
        ),
        (
            load(|table| table.transport = &transport),
            "no Transport table with `get`",
        ),
        (
            load(|table| table.transport = ptr::null()),
            "no Transport table with `get`",
        ),
    ] {
        assert!(loaded.err().unwrap().contains(cause), "{cause}");
    }
}

#[test]
fn events_past_the_end_of_a_hosts_table_are_not_called() {
    extern "C" fn setting(_: *mut c_void, name: *const c_char) -> *const c_char {
        if unsafe { CStr::from_ptr(name) } == c"fault" {
            c"none"
        } else {
            c"64"
        }
        .as_ptr()
    }
    extern "C" fn accepted(_: *mut c_void, _: Connection) -> Cookie {
        Cookie(2)
    }
    extern "C" fn eager(calls: *mut c_void, _: *const TagMessage, _: *mut u64) -> u32 {
        unsafe { *calls.cast::<u32>() += 1 };
        0
    }
    let tables = load(|_| {}).unwrap();
    let (table, tags) = (tables.transport.unwrap(), tables.tag_offload.unwrap());
    let host = HostTable {
        setting: Some(setting),
        ..HostTable::EMPTY
    };
    for (size, expected) in [
        (size_of::<EventTable>(), 1),
        (offset_of!(EventTable, tag_consumed), 0),
    ] {
        let events = EventTable {
            size: size as u64,
            accepted: Some(accepted),
            tag_eager: Some(eager),
            ..EventTable::EMPTY
        };
        let (mut instance, mut raw, mut connection) =
            (ptr::null_mut(), ptr::null_mut(), Connection(0));
        let (mut info, mut address, mut length) =
            (TransportInfo::EMPTY, [0; MAX_TRANSPORT_ADDRESS], 0);
        let (mut counters, mut calls) = (TagCounters::EMPTY, 0u32);
        unsafe {
            assert_eq!(
                tables.plugin.open.unwrap()(&host, &mut instance),
                Status::OK
            );
            assert_eq!(
                table.open.unwrap()(instance, 0, &mut raw, &mut info),
                Status::OK
            );
            table.address.unwrap()(raw, address.as_mut_ptr(), &mut length);
            table.connect.unwrap()(raw, address.as_ptr(), length, Cookie(1), &mut connection);
            tags.send_short.unwrap()(raw, connection, &TagSendParams::EMPTY);
            for _ in 0..100 {
                table.progress.unwrap()(raw, 0, &events, (&raw mut calls).cast());
            }
            tags.counters.unwrap()(raw, &mut counters);
            table.close.unwrap()(raw);
            tables.plugin.close.unwrap()(instance);
        }
        assert_eq!((counters.unexpected_eager, calls), (1, expected));
    }
}
