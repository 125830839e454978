//! What the lane has done. It is counted here without atomics, and passed on during housekeeping.

use memlane_plugin_api::{Counter, Host};

#[derive(Clone, Copy)]
pub enum Count {
    Messages,
    WorkRequests,
    Signalled,
    /// Calls that posted work requests.
    Posts,
    CopiedBytes,
    RdmaBytes,
    Atomics,
    Registrations,
    Connections,
    /// Links that this side has given up to make room.
    GivenUp,
    Datagrams,
    Retransmissions,
}

const NAMES: [&str; 12] = [
    "messages",
    "work_requests",
    "signalled",
    "posts",
    "copied_bytes",
    "rdma_bytes",
    "atomics",
    "registrations",
    "connections",
    "connections_given_up",
    "datagrams",
    "retransmissions",
];

pub struct Counters {
    recent: [u64; NAMES.len()],
    totals: [Counter; NAMES.len()],
    /// `rdma_bytes` of this port alone.
    port_bytes: Counter,
    muted: bool,
}

impl Counters {
    pub fn new(host: &Host, port: &str) -> Self {
        Self {
            recent: [0; NAMES.len()],
            totals: NAMES.map(|name| host.counter(name)),
            port_bytes: host.counter(&format!("rdma_bytes.{port}")),
            muted: false,
        }
    }

    #[inline]
    pub fn add(&mut self, count: Count, amount: usize) {
        self.recent[count as usize] += amount as u64;
    }

    /// For traffic that is not the application's.
    pub fn mute(&mut self) {
        self.muted = true;
    }

    pub fn publish(&mut self) {
        if self.muted {
            return;
        }
        if self.recent[Count::RdmaBytes as usize] > 0 {
            self.port_bytes.add(self.recent[Count::RdmaBytes as usize]);
        }
        for (recent, total) in self.recent.iter_mut().zip(&self.totals) {
            if *recent > 0 {
                total.add(std::mem::take(recent));
            }
        }
    }
}
