//! Two workers at the ends of the guest's links.

use std::time::{Duration, Instant};

use memlane::{
    Buffer, Completion, Config, Context, Endpoint, Filter, RemoteKey, Request, Result, SendOptions,
    Worker,
};

/// Two ports that reach each other. On real NICs, `TEST_RDMA_PORTS` names them.
pub fn ports() -> [String; 2] {
    let names = std::env::var("TEST_RDMA_PORTS").unwrap_or("rxe0:1,rxe1:1".into());
    let (near, far) = names.split_once(',').unwrap_or((&names, &names));
    [near.into(), far.into()]
}

pub fn worker(devices: &str, settings: &[(&str, &str)]) -> Result<Worker> {
    let mut config = Config::new();
    config
        .set("net_devices", devices)
        .set("transports", "verbs,tcp");
    config
        .set("peer_timeout", "3s")
        .set("verbs.receive_buffers", "128");
    for (name, value) in settings {
        config.set(name, value);
    }
    Context::with_config(&config)?.worker()
}

/// Runs a command of the guest.
pub fn guest(line: &str) {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    assert_eq!(host.trim(), "rdma-vm", "run this with `cargo xtask test`");
    let words: Vec<_> = line.split(' ').collect();
    let status = std::process::Command::new(words[0])
        .args(&words[1..])
        .status();
    assert!(status.unwrap().success(), "{line}");
}

/// Runs a command of the guest when it is dropped, so that a failed test leaves the links whole.
pub struct Afterwards(pub &'static str);

impl Drop for Afterwards {
    fn drop(&mut self) {
        guest(self.0);
    }
}

pub fn pattern(seed: usize, length: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|at| (at * 7 + seed) as u8).collect();
    let mut bytes = period.repeat(length / 251 + 1);
    bytes.truncate(length);
    bytes
}

pub fn host(bytes: &[u8]) -> Buffer {
    Buffer::new(bytes.as_ptr(), bytes.len())
}

pub fn room(bytes: &mut [u8]) -> Buffer {
    Buffer::new(bytes.as_mut_ptr(), bytes.len())
}

pub fn count(worker: &mut Worker, name: &str) -> u64 {
    // Plugins pass their counts on during housekeeping.
    std::thread::sleep(Duration::from_millis(10));
    worker.wait_for_activity(Some(Duration::from_millis(10)));
    worker.counters().get(name).copied().unwrap_or(0)
}

/// Calls `step` until it has a result. Two pollers that never rest would starve the driver.
#[track_caller]
pub fn until<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(result) = step() {
            return result;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "timed out");
        std::thread::sleep(Duration::from_micros(100));
    }
}

pub struct Pair {
    pub a: Worker,
    pub b: Worker,
    pub to_b: Endpoint,
}

impl Pair {
    pub fn new() -> Self {
        Self::with(&[])
    }

    pub fn with(settings: &[(&str, &str)]) -> Self {
        let [near, far] = ports();
        Self::on(&near, &far, settings)
    }

    pub fn on(left: &str, right: &str, settings: &[(&str, &str)]) -> Self {
        let (mut a, b) = (
            worker(left, settings).unwrap(),
            worker(right, settings).unwrap(),
        );
        let to_b = a.connect(b.address()).unwrap();
        let mut pair = Self { a, b, to_b };
        pair.check(1, 8);
        pair
    }

    pub fn progress(&mut self) {
        self.a.progress();
        self.b.progress();
    }

    /// Waits for a request of `a`.
    #[track_caller]
    pub fn wait(&mut self, request: Request) -> Result<Completion> {
        until(|| {
            self.progress();
            self.a.test(request)
        })
    }

    /// Starts a message from `a` to `b`.
    pub fn start(&mut self, source: Buffer, target: Buffer) -> (Request, Request) {
        unsafe {
            let send = self
                .a
                .post_send(self.to_b, 1, source, SendOptions::default());
            (
                send.unwrap(),
                self.b.post_receive(Filter::tag(1), target).unwrap(),
            )
        }
    }

    #[track_caller]
    pub fn finish(&mut self, (send, receive): (Request, Request)) -> [Result<Completion>; 2] {
        let sent = self.wait(send);
        let received = until(|| {
            self.progress();
            self.b.test(receive)
        });
        [sent, received]
    }

    #[track_caller]
    pub fn carry(&mut self, source: Buffer, target: Buffer) {
        let requests = self.start(source, target);
        for result in self.finish(requests) {
            result.unwrap();
        }
    }

    /// Sends between new host buffers, and compares them.
    #[track_caller]
    pub fn check(&mut self, seed: usize, length: usize) {
        let (source, mut target) = (pattern(seed, length), vec![0; length]);
        self.carry(host(&source), room(&mut target));
        assert!(source == target, "{length} bytes");
    }

    /// Registers memory of `b`, and returns its key for `a`.
    pub fn expose(&mut self, address: *mut u8, length: usize) -> RemoteKey {
        let handle = unsafe { self.b.register(address, length) }.unwrap();
        self.a
            .unpack_key(self.to_b, &self.b.pack_key(handle).unwrap())
            .unwrap()
    }

    /// A counter of `a` and of `b`.
    pub fn counts(&mut self, name: &str) -> [u64; 2] {
        [count(&mut self.a, name), count(&mut self.b, name)]
    }
}
