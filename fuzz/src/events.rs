//! A host for pieces of a transport. `Events` exist only inside a call of `progress`, so this
//! makes such a call on a transport that does nothing else, and notes what is reported.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::io::IoSlice;
use std::ptr::null_mut;
use std::sync::Arc;

use memlane_plugin_api::__private::{plugin_table, transport_table};
use memlane_plugin_api::abi::{EventTable, Growable, HostTable, TransferParams};
use memlane_plugin_api::*;

#[derive(Debug, PartialEq)]
pub enum Event {
    Message(Vec<u8>),
    Completed(Token, Status),
    Failed,
}

type Script = fn(&[u8], &mut Events<'_>) -> bool;

thread_local! {
    static BLANK: Cell<Option<Transfer<'static>>> = const { Cell::new(None) };
    static CALL: Cell<Option<(Script, Vec<u8>)>> = const { Cell::new(None) };
}

/// A host without settings, counters or a log.
pub fn host() -> Host {
    // SAFETY: an empty table leads nowhere.
    unsafe { Host::from_raw(&HostTable::EMPTY) }
}

/// A transfer for a script to fill in. Only the SDK can make one.
pub fn blank_transfer<'a>() -> Transfer<'a> {
    BLANK.get().unwrap()
}

/// What `script` returns for `bytes`, and what it reported.
pub fn record(script: Script, bytes: &[u8]) -> (bool, Vec<Event>) {
    let (plugin, lane) = (plugin_table::<Stage>(), transport_table::<Stage, Stage>());
    let table = EventTable {
        message: Some(message),
        completed: Some(completed),
        failed: Some(failed),
        ..EventTable::EMPTY
    };
    let (mut instance, mut opened, mut seen) = (null_mut(), null_mut(), Vec::new());
    let mut info = TransportInfo::EMPTY;
    CALL.set(Some((script, bytes.to_vec())));
    // SAFETY: the calls come in the order that the ABI asks for, with live arguments.
    let result = unsafe {
        plugin.open.unwrap()(&HostTable::EMPTY, &mut instance);
        lane.open.unwrap()(instance, 0, &mut opened, &mut info);
        lane.get.unwrap()(opened, Connection(0), &TransferParams::EMPTY);
        let result = lane.progress.unwrap()(opened, 0, &table, (&raw mut seen).cast());
        lane.close.unwrap()(opened);
        plugin.close.unwrap()(instance);
        result
    };
    assert!(result >= 0, "the script panicked");
    (result == 1, seen)
}

/// # Safety
/// `context` is the one that `record` passed.
unsafe fn note(context: *mut c_void, event: Event) {
    // SAFETY: the caller's promise.
    unsafe { (*context.cast::<Vec<Event>>()).push(event) }
}

unsafe extern "C" fn message(context: *mut c_void, _: Cookie, data: *const u8, length: usize) {
    // SAFETY: the SDK passes the context back, with a slice's parts.
    unsafe {
        let bytes = std::slice::from_raw_parts(data, length);
        note(context, Event::Message(bytes.to_vec()));
    }
}

unsafe extern "C" fn completed(
    context: *mut c_void,
    token: Token,
    status: Status,
    _: u64,
    _: *const c_char,
) {
    // SAFETY: the SDK passes the context back.
    unsafe { note(context, Event::Completed(token, status)) }
}

unsafe extern "C" fn failed(context: *mut c_void, _: Cookie, _: Status, _: *const c_char) {
    // SAFETY: the SDK passes the context back.
    unsafe { note(context, Event::Failed) }
}

struct Stage;

impl Plugin for Stage {
    fn open(_: Host) -> Result<Self> {
        Ok(Self)
    }
}

impl Transport for Stage {
    type Plugin = Self;
    const OFFERS: TransportOffers = TransportOffers::GET;

    unsafe fn get(&mut self, _: Connection, transfer: &Transfer<'_>) -> Result<Outcome> {
        // SAFETY: it borrows only its key, which is empty.
        let blank = unsafe { std::mem::transmute::<Transfer<'_>, Transfer<'static>>(*transfer) };
        BLANK.set(Some(blank));
        Ok(Outcome::Done)
    }

    fn progress(&mut self, _: bool, events: &mut Events<'_>) -> Result<u32> {
        let (script, bytes) = CALL.take().unwrap();
        Ok(script(&bytes, events).into())
    }

    fn open(_: &Arc<Self>, _: u32) -> Result<Option<Self>> {
        Ok(Some(Self))
    }

    fn info(&self) -> TransportInfo {
        TransportInfo::EMPTY
    }

    fn address(&self) -> Vec<u8> {
        unreachable!()
    }

    fn reach(&mut self, _: &[u8]) -> Result<()> {
        unreachable!()
    }

    fn connect(&mut self, _: &[u8], _: Cookie) -> Result<Connection> {
        unreachable!()
    }

    fn disconnect(&mut self, _: Connection) {
        unreachable!()
    }

    fn send(&mut self, _: Connection, _: &[IoSlice<'_>], _: bool, _: Token) -> Result<Outcome> {
        unreachable!()
    }
}
