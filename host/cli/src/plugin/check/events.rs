//! Records a transport's callbacks, and holds each against the rules that apply in every case.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_char, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use memlane_plugin_api::abi::{Connection, Cookie, EventTable, Growable, Status, Token};

use super::case::Stop;
use super::loaded::text;
use super::tag_events::{self, TagRecord};

const INSIDE: &str = "callbacks run only inside `progress`, and never re-enter the host";
const ONCE: &str =
    "each operation that returned `PENDING` completes exactly once, and no other does";
const LIFE: &str = "a connection has events only from its start until `failed` or `disconnect`";

/// A process checks one transport. A callback that comes too late, or on another thread, must
/// still find this.
static RECORD: Mutex<Record> = Mutex::new(Record::new());

pub struct Record {
    /// The thread that is inside `progress`.
    pub progressing: Option<ThreadId>,
    pub links: Vec<Link>,
    pub pending: BTreeSet<u64>,
    /// The status, value and cause of each token.
    pub completed: BTreeMap<u64, (Status, u64, String)>,
    pub tags: TagRecord,
    pub violation: Option<Stop>,
}

pub struct Link {
    pub connection: Connection,
    pub messages: Vec<Vec<u8>>,
    /// The cause, once `failed` has come.
    pub failure: Option<String>,
    pub disconnected: bool,
}

pub fn record() -> MutexGuard<'static, Record> {
    RECORD.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Cookies do not fit 32 bits, and are never equal to a small connection number.
const FIRST_COOKIE: u64 = 7 << 40;

pub fn link_of(cookie: Cookie) -> usize {
    cookie.0.wrapping_sub(FIRST_COOKIE) as usize
}

impl Record {
    pub const fn new() -> Self {
        Self {
            progressing: None,
            links: Vec::new(),
            pending: BTreeSet::new(),
            completed: BTreeMap::new(),
            tags: TagRecord::new(),
            violation: None,
        }
    }

    /// Adds a link at the end of `links`.
    pub fn add_link(&mut self, connection: Connection) -> Cookie {
        self.links.push(Link {
            connection,
            messages: Vec::new(),
            failure: None,
            disconnected: false,
        });
        Cookie(FIRST_COOKIE + self.links.len() as u64 - 1)
    }

    pub fn violate(&mut self, rule: &'static str, detail: String) {
        self.violation
            .get_or_insert(Stop::Broken(Some(rule), detail));
    }

    pub fn live_link(&mut self, event: &str, cookie: Cookie) -> Option<&mut Link> {
        let index = link_of(cookie);
        let fault = match self.links.get(index) {
            None => "with a cookie that the host never gave",
            Some(link) if link.disconnected => "after `disconnect`",
            Some(link) if link.failure.is_some() => "after `failed`",
            Some(_) => return self.links.get_mut(index),
        };
        self.violate(LIFE, format!("`{event}` came {fault}"));
        None
    }
}

pub fn enter(event: &str) -> MutexGuard<'static, Record> {
    let mut record = record();
    if record.progressing != Some(thread::current().id()) {
        record.violate(
            INSIDE,
            format!("`{event}` was called from outside `progress`"),
        );
    }
    record
}

pub static EVENTS: EventTable = EventTable {
    accepted: Some(accepted),
    message: Some(message),
    completed: Some(completed),
    failed: Some(failed),
    tag_consumed: Some(tag_events::consumed),
    tag_completed: Some(tag_events::completed),
    tag_eager: Some(tag_events::eager),
    tag_rendezvous: Some(tag_events::rendezvous),
    ..EventTable::EMPTY
};

extern "C" fn accepted(_: *mut c_void, connection: Connection) -> Cookie {
    enter("accepted").add_link(connection)
}

unsafe extern "C" fn message(_: *mut c_void, cookie: Cookie, data: *const u8, length: usize) {
    if let Some(link) = enter("message").live_link("message", cookie) {
        // SAFETY: the plugin lends `length` bytes for the call.
        let data = (length > 0).then(|| unsafe { std::slice::from_raw_parts(data, length) });
        link.messages.push(data.unwrap_or_default().into());
    }
}

unsafe extern "C" fn completed(
    _: *mut c_void,
    token: Token,
    status: Status,
    value: u64,
    cause: *const c_char,
) {
    let mut record = enter("completed");
    if !record.pending.remove(&token.0) {
        let fault = match record.completed.contains_key(&token.0) {
            true => "an operation was completed twice",
            false => "an operation that was not pending was completed",
        };
        record.violate(ONCE, fault.into());
    }
    // SAFETY: the plugin passes null or a C string.
    record
        .completed
        .insert(token.0, (status, value, unsafe { text(cause) }));
}

unsafe extern "C" fn failed(_: *mut c_void, cookie: Cookie, status: Status, cause: *const c_char) {
    let mut record = enter("failed");
    if status.0 >= 0 {
        record.violate(
            "`failed` carries an error",
            format!("it came with status {}", status.0),
        );
    }
    if let Some(link) = record.live_link("failed", cookie) {
        // SAFETY: the plugin passes null or a C string.
        link.failure = Some(unsafe { text(cause) });
    }
}
