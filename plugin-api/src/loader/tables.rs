//! Copies a plugin's tables at this version's size, and refuses those that a host could not call.

use super::Manifest;
use crate::abi::*;

/// A plugin's tables. Every required entry is set, and so is the partner of every optional one.
#[derive(Clone, Copy)]
pub struct Tables {
    pub plugin: PluginTable,
    pub transport: Option<TransportTable>,
    pub memory: Option<MemoryTable>,
    pub copier: Option<CopierTable>,
    pub sharing: Option<SharingTable>,
    pub tag_offload: Option<TagOffloadTable>,
}

macro_rules! check {
    ($label:literal, $table:expr, required: $($entry:ident)*; $($one:ident needs $other:ident),*) => {
        if let Some(table) = &$table {
            $(if table.$entry.is_none() {
                return Err(concat!(
                    "its ", $label, " table lacks the required entry `", stringify!($entry), "`"
                ).into());
            })*
            $(if table.$one.is_some() && table.$other.is_none() {
                return Err(concat!(
                    "its ", $label, " table has `", stringify!($one), "` without `",
                    stringify!($other), "`"
                ).into());
            })*
        }
    };
}

/// Calls the entry point and checks what it returns.
///
/// # Safety
/// `entry` keeps the contract of [`Entry`].
pub unsafe fn read_tables(entry: Entry, manifest: &Manifest) -> Result<Tables, String> {
    // SAFETY: the caller's promise covers the call, and every table that it leads to.
    let tables = unsafe {
        let plugin = read(entry()).ok_or("its entry point returned no table")?;
        Tables {
            plugin,
            transport: read(plugin.transport),
            memory: read(plugin.memory),
            copier: read(plugin.copier),
            sharing: read(plugin.sharing),
            tag_offload: read(plugin.tag_offload),
        }
    };
    check!("Plugin", Some(tables.plugin), required: open;);
    check!("Transport", tables.transport,
        required: open close address reach connect disconnect send progress;
        reserve needs commit, commit needs reserve, wakeup_fd needs arm, arm needs wakeup_fd,
        register_memory needs deregister_memory, deregister_memory needs register_memory,
        get needs register_memory, put needs register_memory, atomic needs register_memory);
    check!("Memory", tables.memory, required: kind classify describe;
        allocate needs free, free needs allocate, pin needs unpin, unpin needs pin,
        enter needs leave, leave needs enter, mark needs poll_mark, mark needs release_mark,
        poll_mark needs mark, release_mark needs mark);
    check!("Copier", tables.copier, required: info accepts open close copy poll;
        attach needs detach, detach needs attach);
    check!("Sharing", tables.sharing, required: info export_region import_region close_import;
        allocate needs free, free needs allocate);
    check!("Tag offload", tables.tag_offload,
        required: info send_short send_packed send_zero_copy send_rendezvous send_request
            cancel_rendezvous post cancel sync release counters;);
    if tables.tag_offload.is_some() && tables.transport.is_none_or(|table| table.get.is_none()) {
        return Err("it has a Tag offload table, but no Transport table with `get`".into());
    }
    if tables.memory.is_some() && !manifest.has_memory {
        return Err("it has a Memory table, but its manifest lacks `table=memory`".into());
    }
    Ok(tables)
}

/// # Safety
/// `table` is null, or points to as many bytes as its `size` says.
unsafe fn read<T: Growable>(table: *const T) -> Option<T> {
    // SAFETY: the caller's promise.
    (!table.is_null()).then(|| unsafe { T::read_known(table) })
}
