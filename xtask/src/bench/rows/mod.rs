//! The table of what is measured. A row is one figure of Memlane's, and what it is compared with.

mod native;
mod unchanged;

pub use unchanged::sweep;

/// The lane that a run must use.
#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    Shm,
    Tcp,
}

/// A test that both `memlane perf` and `ucx_perftest` have.
#[derive(Clone, Copy)]
pub struct Test {
    pub lane: Lane,
    pub name: &'static str,
    pub size: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Library {
    Memlane,
    Ucx,
    /// The program that was built for UCX, on Memlane's `libucp`.
    DropIn,
    /// Memlane as a libfabric provider.
    Fabric,
    /// Memlane's `libfabric` lane on the `tcp` provider, and plain calls on that provider.
    LaneOnProvider,
    Provider,
}

/// What carries Open MPI's messages.
#[derive(Clone, Copy)]
pub enum Transport {
    /// What `memlane run` chooses.
    Memlane,
    Provider,
    Ucx,
    OwnSharedMemory,
}

/// Something that yields one figure, of which less is better: seconds for each message, or bytes.
#[derive(Clone, Copy)]
pub enum Run {
    /// `memlane perf`, with more arguments.
    Perf(Test, &'static [&'static str]),
    /// The same with the CUDA plugin loaded, on the emulated driver.
    PerfBesideCuda(Test),
    /// `ucx_perftest`, on UCX or on the drop-in.
    Perftest(Library, Test),
    /// NIXL reading this many blocks, on UCX or on the drop-in.
    Nixl(Library, u64),
    /// A workload of `probes/workloads.c`, and its number.
    Workload(Library, &'static str, u64),
    /// The best method in a group of `probes/limits.c`, at a size.
    Limit(&'static str, u64),
    /// A program in `probes` on two MPI ranks, its workload and a size.
    Mpi(Transport, &'static str, &'static str, u64),
    /// The instructions for one message of a style and a size, by `probes/steps.c`.
    Instructions(Library, &'static str, u64),
}

/// How a row's figures are shown.
#[derive(Clone, Copy)]
pub enum Unit {
    Time,
    MessageRate,
    /// For messages of this size.
    Bandwidth(u64),
    Bytes,
    Instructions,
}

pub struct Rival {
    pub label: &'static str,
    pub run: Run,
    /// Memlane should be at least this many times as fast.
    pub wanted: Option<f64>,
    /// Or its figure should exceed the rival's by at most this.
    pub may_add: Option<f64>,
}

pub struct Row {
    pub name: String,
    pub unit: Unit,
    pub run: Run,
    pub rivals: Vec<Rival>,
    /// Memlane's own figure should not exceed this.
    pub at_most: Option<f64>,
    /// Whether the programs may have the kernel copy between their processes.
    pub single_copy: bool,
}

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

impl Lane {
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Tcp => "tcp",
        }
    }
}

impl Test {
    pub fn is_round_trip(&self) -> bool {
        self.name.ends_with("_lat")
    }
}

impl Row {
    fn new(name: impl Into<String>, unit: Unit, run: Run) -> Self {
        Self {
            name: name.into(),
            unit,
            run,
            rivals: Vec::new(),
            at_most: None,
            single_copy: true,
        }
    }

    fn against(mut self, label: &'static str, run: Run, wanted: impl Into<Option<f64>>) -> Self {
        self.rivals.push(Rival {
            label,
            run,
            wanted: wanted.into(),
            may_add: None,
        });
        self
    }

    fn on_top_of(mut self, label: &'static str, run: Run, may_add: f64) -> Self {
        self.rivals.push(Rival {
            label,
            run,
            wanted: None,
            may_add: Some(may_add),
        });
        self
    }

    fn limit(self, group: &'static str, size: u64, wanted: impl Into<Option<f64>>) -> Self {
        self.against("limit", Run::Limit(group, size), wanted)
    }
}

fn size_name(size: u64) -> String {
    match size {
        _ if size.is_multiple_of(MIB) => format!("{}m", size / MIB),
        _ if size.is_multiple_of(KIB) => format!("{}k", size / KIB),
        _ => size.to_string(),
    }
}

fn shm(name: &'static str, size: u64) -> Test {
    Test {
        lane: Lane::Shm,
        name,
        size,
    }
}

fn tcp(name: &'static str, size: u64) -> Test {
    Test {
        lane: Lane::Tcp,
        name,
        size,
    }
}

/// One figure of Memlane's against an MPI workload on both of Open MPI's usual transports.
fn beside_mpi(
    name: &str,
    unit: Unit,
    ours: Run,
    workload: &'static str,
    wanted: Option<f64>,
) -> Row {
    let Run::Mpi(_, program, _, size) = ours else {
        unreachable!("it is an MPI run")
    };
    let theirs = |transport| Run::Mpi(transport, program, workload, size);
    Row::new(format!("{name}_{}", size_name(size)), unit, ours)
        .against("MPI, UCX", theirs(Transport::Ucx), wanted)
        .against("MPI, own sm", theirs(Transport::OwnSharedMemory), wanted)
}

pub fn standard() -> Vec<Row> {
    let mut rows = unchanged::all();
    rows.extend(native::all());
    rows
}
