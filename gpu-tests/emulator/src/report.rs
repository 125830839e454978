//! What the emulator has seen in one process.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use tempfile::TempDir;

macro_rules! report {
    ($($(#[$doc:meta])* $total:ident,)*) => {
        /// Counts since the process began, and the levels at the time of the report.
        #[derive(Clone, Debug, Default)]
        pub struct Report {
            /// Calls by function. Names have no `_v2`.
            pub calls: BTreeMap<String, u64>,
            /// One line for each misuse.
            pub misuse: Vec<String>,
            $($(#[$doc])* pub $total: u64,)*
        }

        impl Report {
            fn total(&mut self, name: &str) -> &mut u64 {
                match name {
                    $(stringify!($total) => &mut self.$total,)*
                    _ => panic!("the driver reports an unknown total, {name}"),
                }
            }
        }
    };
}

report! {
    /// 1 once the driver has been initialised.
    started,
    /// Contexts that were ever made.
    contexts_created,
    /// Contexts that exist now. HIP has one for each device that it has used.
    live_contexts,
    /// Streams that exist now, apart from null streams.
    live_streams,
    /// Events that exist now.
    live_events,
    /// Operations that are queued now.
    pending_operations,
    /// Device and managed memory that this process has allocated now.
    allocated_bytes,
    /// Other processes' memory that imports keep alive now.
    imported_bytes,
    /// The highest that `imported_bytes` has been.
    peak_imported_bytes,
    /// Host memory that is pinned or registered now.
    pinned_bytes,
    /// Pins that gdrcopy holds now.
    gdrcopy_pins,
    /// Copies of any kind that were accepted, apart from gdrcopy's.
    copies,
    /// Those with pageable memory at either end.
    pageable_copies,
    /// Bytes copied within host memory.
    host_to_host_bytes,
    /// Bytes copied to device or managed memory from the host.
    host_to_device_bytes,
    /// Bytes copied from device or managed memory to the host.
    device_to_host_bytes,
    /// Bytes copied within device or managed memory.
    device_to_device_bytes,
    /// Bytes copied from or to imported memory.
    ipc_bytes,
    /// Calls that make the host wait for a stream, whether or not there was work to wait for.
    blocking_calls,
    /// Those that wait for a whole device, frees among them.
    device_synchronisations,
    /// Uses of the null stream, synchronous copies among them.
    null_stream_uses,
    /// Operations that went into a graph, and so never ran.
    captured_operations,
    /// Calls that failed on request.
    injected_failures,
}

impl Report {
    pub(crate) fn parse(text: &str) -> Self {
        let mut report = Self::default();
        for (kind, rest) in text.lines().filter_map(|line| line.split_once(' ')) {
            if kind == "misuse" {
                report.misuse.push(rest.into());
                continue;
            }
            let (name, value) = rest.split_once(' ').expect("a name and a number");
            let slot = match kind {
                "calls" => report.calls.entry(name.into()).or_default(),
                _ => report.total(name),
            };
            *slot = value.parse().expect("a number");
        }
        report
    }

    /// Calls of one function, or with a final `*`, of all whose names begin so.
    pub fn calls(&self, function: &str) -> u64 {
        let matches = |name: &str| match function.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => name == function.trim_end_matches("_v2"),
        };
        let calls = self.calls.iter().filter(|(name, _)| matches(name));
        calls.map(|(_, count)| count).sum()
    }
}

/// A temporary folder in which processes leave their reports, at exit and at each misuse.
#[derive(Debug)]
pub struct Reports(TempDir);

impl Default for Reports {
    fn default() -> Self {
        Self(tempfile::tempdir().expect("a temporary folder"))
    }
}

impl Reports {
    pub(crate) fn folder(&self) -> &Path {
        self.0.path()
    }

    /// The reports so far, by process id. A process that never called the emulator leaves none.
    pub fn read(&self) -> BTreeMap<u32, Report> {
        let report = |entry: fs::DirEntry| {
            let process = entry.file_name().to_str()?.parse().ok()?;
            Some((
                process,
                Report::parse(&fs::read_to_string(entry.path()).ok()?),
            ))
        };
        let entries = fs::read_dir(self.folder()).expect("our own folder");
        entries.flatten().filter_map(report).collect()
    }

    /// Every process's misuse.
    pub fn misuse(&self) -> Vec<String> {
        self.read()
            .into_values()
            .flat_map(|report| report.misuse)
            .collect()
    }
}
