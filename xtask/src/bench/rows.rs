//! The table of what is measured. A row is one figure of Memlane's, and what it is compared with.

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

#[derive(Clone, Copy)]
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
    Memlane,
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
    UcxPerftest(Test),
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
}

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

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

/// `memlane perf` against `ucx_perftest`.
fn perf(test: Test, wanted: f64) -> Row {
    let unit = match test.size {
        _ if !test.name.ends_with("_bw") => Unit::Time,
        ..KIB => Unit::MessageRate,
        size => Unit::Bandwidth(size),
    };
    let lane = if test.lane == Lane::Tcp { "tcp_" } else { "" };
    let name = format!("{lane}{}_{}", test.name, size_name(test.size));
    Row::new(name, unit, Run::Perf(test, &[])).against("UCX", Run::UcxPerftest(test), wanted)
}

/// A stream between buffers from `memlane_mem_alloc`.
fn mapped(size: u64) -> Row {
    let run = Run::Perf(shm("tag_bw", size), &["--buffers", "memlane"]);
    Row::new(
        format!("mapped_tag_bw_{}", size_name(size)),
        Unit::Bandwidth(size),
        run,
    )
    .limit("mapped", size, 0.85)
}

fn ours(workload: &'static str, number: u64) -> Run {
    Run::Workload(Library::Memlane, workload, number)
}

/// The same C program on both libraries.
fn workload(
    name: &str,
    unit: Unit,
    workload: &'static str,
    number: u64,
    wanted: Option<f64>,
) -> Row {
    Row::new(name, unit, ours(workload, number)).against(
        "UCX",
        Run::Workload(Library::Ucx, workload, number),
        wanted,
    )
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

/// Halo plans, and an unchanged MPI program over the provider.
fn with_mpi() -> Vec<Row> {
    let native = |name, [ours, theirs]: [&'static str; 2], size, wanted| {
        beside_mpi(
            name,
            Unit::Time,
            Run::Mpi(Transport::OwnSharedMemory, "halo", ours, size),
            theirs,
            Some(wanted),
        )
    };
    let provided = |workload: &'static str, unit, size, wanted| {
        beside_mpi(
            &format!("mpi_{workload}"),
            unit,
            Run::Mpi(Transport::Memlane, "mpi", workload, size),
            workload,
            wanted,
        )
    };
    let provider = |name, workload, number| {
        Row::new(
            name,
            Unit::Time,
            Run::Workload(Library::Fabric, workload, number),
        )
        .on_top_of("C API", ours(workload, number), 25e-9)
    };
    vec![
        native("halo", ["halo-memlane", "halo-mpi"], 32 * KIB, 1.5),
        native("halo", ["halo-memlane", "halo-mpi"], MIB, 2.0),
        native("allreduce", ["allreduce-memlane", "allreduce-mpi"], 8, 1.0),
        provided("latency", Unit::Time, 8, None),
        provided("stream", Unit::Bandwidth(MIB), MIB, Some(1.4)),
        provided("exchange", Unit::Time, 32 * KIB, Some(1.0)),
        provided("exchange", Unit::Time, MIB, Some(1.0)),
        provider("provider_tag_lat_8", "latency", 0),
        provider("provider_tag_bw_8", "stream", 8),
    ]
}

/// What the `libfabric` lane adds to its provider.
fn over_libfabric() -> [Row; 2] {
    let row = |name, unit, workload, size, wanted| {
        let run = |library| Run::Workload(library, workload, size);
        let row = Row::new(name, unit, run(Library::LaneOnProvider));
        row.against("plain calls", run(Library::Provider), wanted)
    };
    [
        row("libfabric_lat_8", Unit::Time, "ping-pong", 8, 1.0 / 1.1),
        row("libfabric_bw_1m", Unit::Bandwidth(MIB), "stream", MIB, 0.9),
    ]
}

/// How costs grow with the job.
fn growth() -> Vec<Row> {
    let jobs = [
        ("connect", Unit::Time),
        ("all-to-all", Unit::Time),
        ("known-peer", Unit::Bytes),
        ("talking-peer", Unit::Bytes),
    ];
    let jobs = jobs
        .into_iter()
        .flat_map(|(workload, unit)| [2, 16, 64].map(|ranks| (workload, unit, ranks)));
    let queues = [10, 1000, 100_000].map(|pending| ("match-exact", Unit::Time, pending));
    let row = |(workload, unit, number): (&'static str, _, _)| {
        Row::new(
            format!("growth_{}_{number}", workload.replace('-', "_")),
            unit,
            ours(workload, number),
        )
    };
    jobs.chain(queues).map(row).collect()
}

/// The whole path of one message, through the C API and through the drop-in. The sizes lie on both sides
/// of where either library changes its way of copying. The tests hold each style to its bound at 8 bytes:
/// the C API's leaves a few percent for other releases of the compilers, and the drop-in's is its aim.
fn instructions() -> Vec<Row> {
    let row = |(style, bound): (&'static str, Option<f64>), size| {
        let (prefix, library, wanted) = match bound {
            Some(_) => ("", Library::Memlane, 1.0),
            None => ("ucp_", Library::DropIn, 1.0 / 1.1),
        };
        let run = |library| Run::Instructions(library, style, size);
        let name = format!("instructions_{prefix}{style}_{}", size_name(size));
        let row = Row::new(name, Unit::Instructions, run(library));
        Row {
            at_most: bound.filter(|_| size == 8),
            ..row.against("UCX", run(Library::Ucx), wanted)
        }
    };
    let own = [
        ("polled", 590.0),
        ("callback", 640.0),
        ("unexpected", 630.0),
        ("second", 600.0),
        ("active", 500.0),
    ];
    let drop_in = ["polled", "callback", "unexpected"].map(|style| (style, None));
    (own.map(|(style, bound)| (style, Some(bound))).into_iter())
        .chain(drop_in)
        .flat_map(|style| [8, 64, 80, KIB].map(|size| row(style, size)))
        .collect()
}

pub fn standard() -> Vec<Row> {
    [
        transfers(),
        with_mpi(),
        over_libfabric().into(),
        growth(),
        instructions(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn transfers() -> Vec<Row> {
    let rust = |name| Run::Perf(shm(name, 8), &[]);
    vec![
        perf(shm("tag_lat", 8), 1.0).limit("line", 8, None),
        perf(shm("tag_bw", 8), 1.5),
        perf(shm("tag_lat", 64 * KIB), 1.5).limit("private", 64 * KIB, None),
        perf(shm("tag_bw", MIB), 1.8).limit("private", MIB, 0.85),
        perf(shm("tag_bw", 16 * MIB), 1.7).limit("private", 16 * MIB, 0.85),
        mapped(MIB),
        mapped(16 * MIB),
        // The perf tools start their buffers on a page. These lie wherever `malloc` put them.
        workload("malloc_lat_64k", Unit::Time, "ping-pong", 64 * KIB, None),
        workload("malloc_bw_1m", Unit::Bandwidth(MIB), "stream", MIB, None),
        workload("touched_64k", Unit::Time, "touched", 64 * KIB, None).limit(
            "touched",
            64 * KIB,
            None,
        ),
        workload("touched_1m", Unit::Time, "touched", MIB, None).limit("touched", MIB, None),
        perf(shm("ucp_put_lat", 8), 0.95),
        perf(shm("ucp_put_bw", 8), 0.95),
        perf(shm("ucp_put_bw", MIB), 0.95),
        perf(shm("ucp_fadd", 8), 0.95),
        perf(shm("ucp_am_lat", 8), 0.95),
        perf(tcp("tag_lat", 8), 1.0).limit("tcp-latency", 8, None),
        perf(tcp("tag_bw", 8), 2.0),
        perf(tcp("tag_bw", MIB), 2.0).limit("tcp-stream", MIB, None),
        workload("match_exact_4096", Unit::Time, "match-exact", 4096, None).against(
            "one posted",
            ours("match-exact", 1),
            0.5,
        ),
        workload("match_masked_4096", Unit::Time, "match-masked", 4096, None).against(
            "one posted",
            ours("match-masked", 1),
            0.5,
        ),
        Row::new("idle_peers_62", Unit::Time, ours("latency", 62)).against(
            "no idle peers",
            ours("latency", 0),
            1.0 / 1.1,
        ),
        Row {
            at_most: Some(8.0 * MIB as f64),
            ..workload("shared_memory_64", Unit::Bytes, "memory", 64, None)
        },
        Row::new(
            "cuda_loaded_tag_lat_8",
            Unit::Time,
            Run::PerfBesideCuda(shm("tag_lat", 8)),
        )
        .against("not loaded", rust("tag_lat"), 1.0 / 1.05),
        workload("start_up", Unit::Time, "start-up", 7, Some(1.0)),
        Row::new("c_tag_lat_8", Unit::Time, ours("latency", 0)).against(
            "Rust API",
            rust("tag_lat"),
            1.0 / 1.05,
        ),
        Row::new("c_tag_bw_8", Unit::MessageRate, ours("stream", 8)).against(
            "Rust API",
            rust("tag_bw"),
            1.0 / 1.05,
        ),
    ]
}

/// Latency and bandwidth at each power of two up to 64 MiB, and halfway between.
pub fn sweep() -> Vec<Row> {
    let sizes = (0..=26).flat_map(|power| [1 << power, 3 << power >> 1]);
    let mut sizes: Vec<u64> = sizes.filter(|&size| size <= 64 * MIB).collect();
    sizes.dedup();
    let row = |test: Test| {
        let row = perf(test, 0.95);
        let row = Row {
            name: format!("sweep_{}", row.name),
            ..row
        };
        // The probe's methods are for large messages.
        if test.size < 16 * KIB {
            row
        } else {
            row.limit("private", test.size, None)
        }
    };
    let tests = ["tag_lat", "tag_bw"]
        .into_iter()
        .flat_map(|name| sizes.iter().map(move |&size| shm(name, size)));
    tests.map(row).collect()
}
