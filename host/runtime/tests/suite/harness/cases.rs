//! Turns a function of two ranks into one test for each lane.

use std::env;
use std::process::Command;

use memlane::{Config, Context, Endpoint, Worker};
use memlane_emulator::Emulator;

use super::Memory::{self, Allocated, Cuda, Host};
use super::process::{self, Line};

/// `name: case, ...` gives each function `name` a module of tests, on every lane.
macro_rules! on_every_lane {
    ($($cases:tt)*) => { on_lanes!([myself shm shm_denied tcp minimal offload verbs chosen] $($cases)*); };
}

/// The same without the lane `self`, on which the two ranks share one worker.
macro_rules! between_processes {
    ($($cases:tt)*) => { on_lanes!([shm shm_denied tcp minimal offload verbs chosen] $($cases)*); };
}

macro_rules! on_lanes {
    ($lanes:tt $($name:ident: $case:expr),* $(,)?) => { $(on_lanes!(@case $name $case, $lanes);)* };
    (@case $name:ident $case:expr, [$($lane:ident)*]) => {
        mod $name {
            use super::*;
            $(on_lanes!(@test $lane $name $case);)*
        }
    };
    (@test chosen $name:ident $case:expr) => {
        on_lanes!(@fn #[ignore = "it takes its lane from MEMLANE_TRANSPORTS"] chosen $name $case);
    };
    (@test verbs $name:ident $case:expr) => {
        on_lanes!(@fn #[ignore = "rig: rdma-vm"] verbs $name $case);
    };
    (@test shm_as_root $name:ident $case:expr) => {
        on_lanes!(@fn #[ignore = "rig: root"] shm $name $case);
    };
    (@test tcp_as_root $name:ident $case:expr) => {
        on_lanes!(@fn #[ignore = "rig: root"] tcp $name $case);
    };
    (@test tcp_between_namespaces $name:ident $case:expr) => {
        on_lanes!(@fn #[ignore = "rig: root, network-tools"] tcp $name $case);
    };
    (@test $lane:ident $name:ident $case:expr) => { on_lanes!(@fn $lane $name $case); };
    (@fn $(#[$attribute:meta])* $lane:ident $name:ident $case:expr) => {
        #[test]
        $(#[$attribute])*
        fn $lane() {
            let lane = $crate::harness::Lane::named(stringify!($lane));
            $case.run(lane, |line| {
                ($case.before)();
                $crate::harness::rank::play_test(line, super::$name, module_path!())
            });
        }
    };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    Myself,
    Shm,
    /// The kernel refuses `process_vm_readv` and `process_vm_writev`.
    ShmDenied,
    Tcp,
    /// A transport with only the required calls.
    Minimal,
    /// The software model of a NIC, with tag offload on.
    Offload,
    /// The two soft-RoCE devices of the RDMA guest.
    Verbs,
    Chosen,
}

impl Lane {
    const NAMES: [(Self, &str); 8] = [
        (Self::Myself, "myself"),
        (Self::Shm, "shm"),
        (Self::ShmDenied, "shm_denied"),
        (Self::Tcp, "tcp"),
        (Self::Minimal, "minimal"),
        (Self::Offload, "offload"),
        (Self::Verbs, "verbs"),
        (Self::Chosen, "chosen"),
    ];

    pub fn named(name: &str) -> Self {
        Self::NAMES.iter().find(|row| row.1 == name).unwrap().0
    }

    /// The lane of this process's test.
    pub fn current() -> Self {
        Self::current_if_any().unwrap()
    }

    fn current_if_any() -> Option<Self> {
        env::var("TEST_LANE").ok().map(|name| Self::named(&name))
    }

    pub fn is_shm(self) -> bool {
        matches!(self, Self::Shm | Self::ShmDenied)
    }

    /// Its name in counters.
    pub fn carrier(self) -> String {
        match self {
            Self::Myself => "self".into(),
            _ => self.transports().split(',').next().unwrap().into(),
        }
    }

    /// A slower lane is allowed too, so that the choice between them is tested.
    pub fn transports(self) -> String {
        match self {
            Self::Myself | Self::Shm | Self::ShmDenied => "shm,tcp".into(),
            Self::Tcp => "tcp".into(),
            Self::Minimal => "minimal".into(),
            Self::Offload => "tagmodel".into(),
            Self::Verbs => "verbs".into(),
            Self::Chosen => env::var("MEMLANE_TRANSPORTS").expect("MEMLANE_TRANSPORTS"),
        }
    }

    /// A command that runs `entry` with this lane's settings, and no others.
    pub fn command(self, entry: fn(Line)) -> Command {
        let mut command = process::command(entry);
        if self != Self::Chosen {
            let names = env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
            for name in names.filter(|name| name.starts_with("MEMLANE_") && name != "MEMLANE_LOG") {
                command.env_remove(name);
            }
        }
        let name = Self::NAMES.iter().find(|row| row.0 == self).unwrap().1;
        command.env("TEST_LANE", name);
        command.env("MEMLANE_TRANSPORTS", self.transports());
        if self == Self::Offload {
            command.env("MEMLANE_TAG_OFFLOAD", "on");
            command.env("MEMLANE_TAG_OFFLOAD_MIN_SIZE", "0");
        }
        if self == Self::Verbs {
            command.env("MEMLANE_NET_DEVICES", "rxe0:1");
            command.env("MEMLANE_VERBS_RECEIVE_BUFFERS", "128");
            command.env("TEST_RANK1_MEMLANE_NET_DEVICES", "rxe1:1");
        } else if self != Self::Chosen || env::var_os("MEMLANE_NET_DEVICES").is_none() {
            command.env("MEMLANE_NET_DEVICES", "lo");
        }
        command
    }
}

/// What a context for this process's test is made from.
pub fn config() -> Config {
    let mut config = Config::new();
    config.link(super::minimal::LINKED);
    if Lane::current_if_any() == Some(Lane::Offload) {
        config.link(memlane_tagmodel::LINKED);
    }
    if Lane::current_if_any() == Some(Lane::Chosen) {
        config.link(memlane_libfabric::LINKED);
    }
    config
}

/// Whether the peer's NIC gets this worker's messages yet. `None` if offload is not on.
pub fn uses_nic(worker: &mut Worker, peer: Endpoint) -> Option<bool> {
    let notes = worker.routes(peer).unwrap().notes;
    let says = |words| notes.iter().any(|note| note.contains(words));
    let is_on = worker.counters().contains_key("offload.additions") && !says("stays in software");
    is_on.then(|| says("the peer's device matches tags"))
}

pub fn context() -> Context {
    Context::with_config(&config()).unwrap()
}

/// The circumstances in which a function runs.
#[derive(Clone, Copy)]
pub struct Case {
    /// It runs once for each pair, which gives the memory of each rank.
    memories: &'static [[Memory; 2]],
    variables: &'static [(&'static str, &'static str)],
    /// Runs in each process before it has a context; rank 0's, before rank 1 is started.
    pub before: fn(),
}

pub const HOST: Case = Case {
    memories: &[[Host, Host]],
    variables: &[],
    before: || {},
};

pub const HOST_AND_ALLOCATED: Case = Case {
    memories: &[[Host, Host], [Allocated, Allocated]],
    ..HOST
};

pub const EVERY_MEMORY: Case = Case {
    memories: &[
        [Host, Host],
        [Allocated, Allocated],
        [Cuda, Cuda],
        [Allocated, Cuda],
        [Cuda, Host],
    ],
    ..HOST
};

impl Case {
    pub const fn with(self, variables: &'static [(&'static str, &'static str)]) -> Self {
        Self { variables, ..self }
    }

    pub const fn after(self, before: fn()) -> Self {
        Self { before, ..self }
    }

    pub fn run(self, lane: Lane, entry: fn(Line)) {
        let wanted = env::var("TEST_MEMORY").ok();
        let wanted = wanted.or((lane == Lane::Verbs).then(|| "host,allocated".into()));
        let is_wanted = |memory: &Memory| wanted.as_ref().is_none_or(|w| w.contains(memory.name()));
        let pairs = self.memories.iter();
        let pairs: Vec<_> = pairs.filter(|pair| pair.iter().all(is_wanted)).collect();
        assert!(!pairs.is_empty(), "TEST_MEMORY leaves nothing to run");
        for pair in pairs {
            let mut command = lane.command(entry);
            let names = pair.map(Memory::name).join(",");
            command.env("TEST_MEMORY", &names);
            if pair.contains(&Cuda) {
                let is_local = lane.is_shm() || lane == Lane::Myself;
                let copiers = if is_local { "cuda" } else { "cuda_copy" };
                let transports = format!("{},{copiers}", lane.transports());
                command.env("MEMLANE_TRANSPORTS", transports);
                command.envs(Emulator::cuda().set("DELAY_US", 20).environment());
            }
            command.envs(self.variables.iter().copied());
            process::run(&format!("{lane:?} with {names} memory"), command);
        }
    }
}

/// Two workers of one context, and the endpoint from the first to the second. A message has crossed.
pub fn two_workers() -> (memlane::Worker, memlane::Worker, memlane::Endpoint) {
    let context = context();
    let (mut from, mut to) = (context.worker().unwrap(), context.worker().unwrap());
    let peer = from.connect(to.address()).unwrap();
    let first = from.start_send(peer, 0, vec![0], memlane::SendOptions::new().synchronous());
    let _first = to.start_receive(memlane::Filter::tag(0), vec![0]);
    while from.is_pending(first.request()) {
        from.progress();
        to.progress();
    }
    (from, to, peer)
}
