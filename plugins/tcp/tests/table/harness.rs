//! A host that drives the plugin through its C table and records the events. The verbs plugin's
//! tests use it too; each names its plugin and settings in `crate::PLUGIN` and `crate::DEFAULTS`.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::{Child, Command, Stdio};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use memlane_plugin_api::abi::*;
use rustix::event::{PollFd, PollFlags, poll};

#[derive(Default)]
struct Services {
    settings: HashMap<String, CString>,
    error: Mutex<String>,
    counters: Mutex<HashMap<String, Box<AtomicU64>>>,
}

#[derive(Default)]
pub struct Seen {
    pub accepted: Vec<Connection>,
    pub messages: Vec<Vec<u8>>,
    pub completed: Vec<(u64, Status)>,
    /// The value of the last completion.
    pub value: u64,
    pub failed: Vec<String>,
}

unsafe fn text(text: *const c_char) -> String {
    unsafe { CStr::from_ptr(text) }.to_str().unwrap().into()
}

unsafe extern "C" fn set_error(host: *mut c_void, message: *const c_char) {
    unsafe { *(*host.cast::<Services>()).error.lock().unwrap() = text(message) };
}

unsafe extern "C" fn setting(host: *mut c_void, name: *const c_char) -> *const c_char {
    unsafe { (&*host.cast::<Services>()).settings[&text(name)].as_ptr() }
}

unsafe extern "C" fn counter(host: *mut c_void, name: *const c_char) -> *mut u64 {
    let (services, name) = unsafe { (&*host.cast::<Services>(), text(name)) };
    services
        .counters
        .lock()
        .unwrap()
        .entry(name)
        .or_default()
        .as_ptr()
}

unsafe extern "C" fn accepted(seen: *mut c_void, connection: Connection) -> Cookie {
    unsafe { (*seen.cast::<Seen>()).accepted.push(connection) };
    Cookie(1)
}

unsafe extern "C" fn message(seen: *mut c_void, _: Cookie, data: *const u8, length: usize) {
    unsafe {
        (*seen.cast::<Seen>())
            .messages
            .push(std::slice::from_raw_parts(data, length).into())
    };
}

unsafe extern "C" fn completed(
    seen: *mut c_void,
    token: Token,
    status: Status,
    value: u64,
    _: *const c_char,
) {
    let seen = unsafe { &mut *seen.cast::<Seen>() };
    seen.completed.push((token.0, status));
    seen.value = value;
}

unsafe extern "C" fn failed(seen: *mut c_void, _: Cookie, _: Status, cause: *const c_char) {
    unsafe { (*seen.cast::<Seen>()).failed.push(text(cause)) };
}

pub struct Node {
    services: Box<Services>,
    instance: *mut c_void,
    transport: *mut c_void,
    namespace: Option<File>,
    pub seen: Seen,
}

unsafe impl Send for Node {}

fn plugin() -> &'static PluginTable {
    unsafe { &*crate::PLUGIN.entry()() }
}

pub fn table() -> &'static TransportTable {
    unsafe { &*plugin().transport }
}

pub fn enter(namespace: &File) {
    rustix::thread::move_into_link_name_space(namespace.as_fd(), None).unwrap();
}

impl Node {
    pub fn new() -> Self {
        Self::open(None, &[]).unwrap()
    }

    pub fn open(namespace: Option<&File>, settings: &[(&str, &str)]) -> Result<Self, String> {
        let settings = (crate::DEFAULTS.iter().chain(settings))
            .map(|&(name, value)| (name.into(), CString::new(value).unwrap()))
            .collect();
        let mut node = Self {
            services: Box::new(Services {
                settings,
                ..Services::default()
            }),
            instance: null_mut(),
            transport: null_mut(),
            namespace: namespace.map(|file| file.try_clone().unwrap()),
            seen: Seen::default(),
        };
        let host = HostTable {
            host: (&raw const *node.services).cast_mut().cast(),
            set_error: Some(set_error),
            setting: Some(setting),
            counter: Some(counter),
            ..HostTable::EMPTY
        };
        node.handle();
        let mut info = TransportInfo::EMPTY;
        let opened = unsafe {
            plugin().open.unwrap()(&host, &mut node.instance) == Status::OK
                && table().open.unwrap()(node.instance, 0, &mut node.transport, &mut info)
                    == Status::OK
        };
        if opened { Ok(node) } else { Err(node.error()) }
    }

    pub fn handle(&self) -> *mut c_void {
        self.namespace.iter().for_each(enter);
        self.transport
    }

    pub fn error(&self) -> String {
        self.services.error.lock().unwrap().clone()
    }

    pub fn count(&self, name: &str) -> u64 {
        self.services.counters.lock().unwrap()[name].load(Ordering::Relaxed)
    }

    pub fn address(&self) -> Vec<u8> {
        let (mut bytes, mut length) = ([0; MAX_TRANSPORT_ADDRESS], 0);
        let status =
            unsafe { table().address.unwrap()(self.handle(), bytes.as_mut_ptr(), &mut length) };
        assert_eq!(status, Status::OK);
        bytes[..length].into()
    }

    pub fn reach(&self, address: &[u8]) -> Status {
        unsafe { table().reach.unwrap()(self.handle(), address.as_ptr(), address.len()) }
    }

    pub fn connect(&self, address: &[u8]) -> Connection {
        let mut connection = Connection(0);
        let status = unsafe {
            table().connect.unwrap()(
                self.handle(),
                address.as_ptr(),
                address.len(),
                Cookie(2),
                &mut connection,
            )
        };
        assert_eq!(status, Status::OK, "{}", self.error());
        connection
    }

    pub fn disconnect(&self, connection: Connection) {
        unsafe { table().disconnect.unwrap()(self.handle(), connection) }
    }

    /// A deferrable send, in two pieces.
    pub fn send(&self, connection: Connection, bytes: &[u8], token: u64) -> Status {
        let (first, second) = bytes.split_at(bytes.len() / 3);
        let pieces = [first, second].map(|piece| IoVec {
            base: piece.as_ptr(),
            length: piece.len(),
        });
        unsafe {
            table().send.unwrap()(
                self.handle(),
                connection,
                pieces.as_ptr(),
                2,
                SEND_DEFERRABLE,
                Token(token),
            )
        }
    }

    pub fn register(&self, bytes: &[u8]) -> (u64, Vec<u8>) {
        let region = Region::host(bytes.as_ptr() as u64, bytes.len() as u64);
        let (mut id, mut key, mut length) = (0, [0; MAX_KEY], 0);
        let status = unsafe {
            table().register_memory.unwrap()(
                self.handle(),
                &region,
                ACCESS_REMOTE_READ
                    | ACCESS_REMOTE_WRITE
                    | ACCESS_REMOTE_ATOMIC
                    | ACCESS_LOCAL_WRITE,
                &mut id,
                key.as_mut_ptr(),
                &mut length,
            )
        };
        assert_eq!(status, Status::OK);
        (id, key[..length].into())
    }

    pub fn deregister(&self, registration: u64) {
        unsafe { table().deregister_memory.unwrap()(self.handle(), registration) }
    }

    pub fn get(
        &self,
        connection: Connection,
        local: &mut [u8],
        remote: *const u8,
        key: &[u8],
        token: u64,
    ) -> Status {
        let params = TransferParams {
            local: local.as_mut_ptr(),
            length: local.len() as u64,
            remote: remote as u64,
            key: key.as_ptr(),
            key_length: key.len() as u64,
            token: Token(token),
            ..TransferParams::EMPTY
        };
        unsafe { table().get.unwrap()(self.handle(), connection, &params) }
    }

    pub fn progress(&mut self) -> i32 {
        let events = EventTable {
            accepted: Some(accepted),
            message: Some(message),
            completed: Some(completed),
            failed: Some(failed),
            ..EventTable::EMPTY
        };
        let count = unsafe {
            table().progress.unwrap()(
                self.handle(),
                PROGRESS_HOUSEKEEPING,
                &events,
                (&raw mut self.seen).cast(),
            )
        };
        assert!(count >= 0, "{}", self.error());
        count
    }

    /// Makes progress until `done`, and sleeps on the descriptor in between.
    pub fn sleep_until(&mut self, done: impl Fn(&Seen) -> bool) {
        while !done(&self.seen) {
            if unsafe { table().arm.unwrap()(self.handle()) } == Status::OK {
                let fd =
                    unsafe { BorrowedFd::borrow_raw(table().wakeup_fd.unwrap()(self.handle())) };
                let limit = Duration::from_secs(20).try_into().unwrap();
                let ready = poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&limit));
                assert_ne!(ready, Ok(0), "a wake-up was lost");
            }
            self.progress();
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if !self.transport.is_null() {
            unsafe { table().close.unwrap()(self.handle()) };
        }
        if !self.instance.is_null() {
            unsafe { plugin().close.unwrap()(self.instance) };
        }
    }
}

/// Calls `step` until it returns true.
#[track_caller]
pub fn until(mut step: impl FnMut() -> bool) {
    let start = Instant::now();
    while !step() {
        assert!(start.elapsed() < Duration::from_secs(30), "timed out");
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// Makes progress on both until `done`.
#[track_caller]
pub fn run(a: &mut Node, b: &mut Node, mut done: impl FnMut(&Node, &Node) -> bool) {
    until(|| {
        a.progress();
        b.progress();
        done(a, b)
    });
}

/// Connects `a` to `b`, and returns the connection's names on both sides.
#[track_caller]
pub fn join(a: &mut Node, b: &mut Node) -> (Connection, Connection) {
    let connection = a.connect(&b.address());
    run(a, b, |a, b| {
        assert_eq!(a.seen.failed, [""; 0]);
        !b.seen.accepted.is_empty()
    });
    (connection, b.seen.accepted.remove(0))
}

pub fn pattern(seed: usize, length: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|at| (at * 7 + seed) as u8).collect();
    let mut bytes = period.repeat(length / 251 + 1);
    bytes.truncate(length);
    bytes
}

/// Sends until the peer's window, the kernel's buffer and the plugin's are full. Returns the
/// number of messages, which are `pattern(index, 60_000)`.
pub fn fill(node: &mut Node, connection: Connection) -> usize {
    let mut count = 0;
    while node.send(connection, &pattern(count, 60_000), 0) != Status::BUSY {
        count += 1;
        assert!(count < 2000, "the buffer has no bound");
    }
    count
}

/// The test `peers::remote` in another process, and the address that it prints.
pub struct Remote(pub Child, pub Vec<u8>);

impl Remote {
    pub fn start(role: &str) -> Self {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["--ignored", "--exact", "--nocapture", "peers::remote"])
            .env("ROLE", role)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut line = String::new();
        BufReader::new(child.stderr.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        let address = line.trim_matches(['[', ']', '\n']).split(", ");
        let address = address.map(|byte| byte.parse().expect(&line)).collect();
        Self(child, address)
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
