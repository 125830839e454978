//! The rows of programs that do not know Memlane. The same binary runs on UCX and under `memlane run`.

use super::{
    KIB, Lane, Library, MIB, Row, Run, Test, Transport, Unit, beside_mpi, shm, size_name, tcp,
};

fn perftest(test: Test, wanted: impl Into<Option<f64>>) -> Row {
    let unit = match test.size {
        _ if !test.name.ends_with("_bw") => Unit::Time,
        ..KIB => Unit::MessageRate,
        size => Unit::Bandwidth(size),
    };
    let lane = if test.lane == Lane::Tcp { "tcp_" } else { "" };
    let name = format!("{lane}{}_{}", test.name, size_name(test.size));
    let on = |library| Run::Perftest(library, test);
    Row::new(name, unit, on(Library::DropIn)).against("UCX", on(Library::Ucx), wanted)
}

/// UCX against itself, which shows how far a ratio strays by chance.
fn control(test: Test) -> Row {
    let row = perftest(test, None);
    Row {
        name: format!("control_{}", row.name),
        run: Run::Perftest(Library::Ucx, test),
        ..row
    }
}

fn mpi(workload: &'static str, unit: Unit, number: u64, wanted: f64) -> Row {
    let (name, ours) = (
        format!("mpi_{workload}"),
        Run::Mpi(Transport::Memlane, "mpi", workload, number),
    );
    beside_mpi(&name, unit, ours, workload, Some(wanted))
}

fn by_provider(workload: &'static str, unit: Unit, size: u64) -> Row {
    let (name, ours) = (
        format!("provider_mpi_{workload}"),
        Run::Mpi(Transport::Provider, "mpi", workload, size),
    );
    beside_mpi(&name, unit, ours, workload, None)
}

fn nixl(wanted: f64) -> Row {
    let on = |library| Run::Nixl(library, 4096);
    let row = Row::new("nixl_read_4096", Unit::Time, on(Library::DropIn));
    row.against("UCX", on(Library::Ucx), wanted)
}

/// The rows whose messages are long enough for a single copy, without one.
fn without_single_copy() -> impl Iterator<Item = Row> {
    let rows = [
        mpi("latency", Unit::Time, 64 * KIB, 0.95),
        mpi("stream", Unit::Bandwidth(MIB), MIB, 0.95),
        mpi("exchange", Unit::Time, 32 * KIB, 0.95),
        mpi("exchange", Unit::Time, MIB, 0.95),
        perftest(shm("tag_lat", 64 * KIB), 0.95),
        perftest(shm("tag_bw", MIB), 0.95),
        nixl(0.95),
    ];
    rows.into_iter().map(|row| Row {
        name: format!("denied_{}", row.name),
        single_copy: false,
        ..row
    })
}

pub fn all() -> Vec<Row> {
    let mut rows = vec![
        mpi("latency", Unit::Time, 8, 1.0),
        mpi("latency", Unit::Time, 4 * KIB, 1.0),
        mpi("latency", Unit::Time, 64 * KIB, 1.0),
        mpi("stream", Unit::MessageRate, 8, 1.0),
        mpi("reversed", Unit::Time, 8, 0.95),
        mpi("stream", Unit::Bandwidth(MIB), MIB, 1.8),
        mpi("exchange", Unit::Time, 32 * KIB, 1.5),
        mpi("exchange", Unit::Time, MIB, 0.95),
        perftest(shm("tag_lat", 8), 1.1),
        perftest(shm("tag_bw", 8), 1.3),
        perftest(shm("ucp_am_lat", 8), 1.0),
        perftest(shm("tag_lat", 64 * KIB), 2.0),
        perftest(shm("tag_bw", MIB), 2.0).limit("mapped", MIB, None),
        perftest(shm("ucp_put_lat", 8), 0.95),
        perftest(shm("ucp_put_bw", 8), 0.95),
        perftest(shm("ucp_put_bw", MIB), 0.95),
        perftest(shm("ucp_fadd", 8), 0.95),
        perftest(tcp("tag_lat", 8), 1.2).limit("tcp-latency", 8, None),
        perftest(tcp("tag_bw", 8), 2.0),
        perftest(tcp("tag_bw", MIB), 3.0).limit("tcp-stream", MIB, None),
        nixl(3.0),
        control(shm("tag_lat", 8)),
        control(shm("tag_bw", MIB)),
    ];
    rows.extend(without_single_copy());
    rows.push(by_provider("latency", Unit::Time, 8));
    rows.push(by_provider("stream", Unit::Bandwidth(MIB), MIB));
    rows
}

/// Latency and bandwidth at each power of two up to 64 MiB, and halfway between.
pub fn sweep() -> Vec<Row> {
    let sizes = (0..=26).flat_map(|power| [1 << power, 3 << power >> 1]);
    let mut sizes: Vec<u64> = sizes.filter(|&size| size <= 64 * MIB).collect();
    sizes.dedup();
    let row = |test: Test| {
        let row = perftest(test, 0.95);
        Row {
            name: format!("sweep_{}", row.name),
            ..row
        }
    };
    let tests = ["tag_lat", "tag_bw"]
        .into_iter()
        .flat_map(|name| sizes.iter().map(move |&size| shm(name, size)));
    tests.map(row).collect()
}
