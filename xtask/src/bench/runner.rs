//! Turns a `Run` into processes, and their output into a figure. Programs and rigs are made on
//! first use.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use memlane_emulator::Emulator;
use serde_json::Value;

use super::client::Client;
use super::mpi;
use super::process::{isolated, limit, limited, stdout};
use super::rows::{Lane, Library, Run, Test, Transport};
use crate::{emulate, rigs, workspace};

/// Both sides of `ucx_perftest`. Its arguments are the two CPUs, and then the client's own.
const PERFTEST_PAIR: &str = r#"
"$0" -p 13337 -c "$2" >/dev/null &
until grep -q ':3419 00000000:0000 0A' /proc/net/tcp; do sleep 0.002; done
cpu=$1; shift 2
"$0" 127.0.0.1 -p 13337 -f -v -c "$cpu" "$@" && wait $!
"#;

pub struct Runner {
    /// The installed tree.
    prefix: PathBuf,
    folder: PathBuf,
    cpus: [usize; 2],
    /// Roughly how long to measure in one run.
    seconds: f64,
    built: BTreeSet<&'static str>,
    cuda: Option<BTreeMap<OsString, OsString>>,
    rigs: BTreeMap<&'static str, PathBuf>,
}

/// The least of the numbers that the lines start with.
fn best(output: &str) -> Result<f64> {
    let figures = output
        .lines()
        .filter_map(|line| line.split(' ').next()?.parse::<f64>().ok());
    figures
        .min_by(f64::total_cmp)
        .with_context(|| format!("there is no figure in {output:?}"))
}

/// The overall time for a message, from the last line of `ucx_perftest -f -v`.
fn ucx_seconds(output: &str) -> Option<f64> {
    let fields = output
        .lines()
        .next_back()?
        .split(',')
        .map(|field| field.trim().parse().ok());
    let [_, _, _, microseconds, _, _, _, per_second] = fields.collect::<Option<Vec<f64>>>()?[..]
    else {
        return None;
    };
    // Whichever was printed with more digits.
    Some(if microseconds > 30.0 {
        microseconds / 1e6
    } else {
        1.0 / per_second
    })
}

fn probes() -> PathBuf {
    workspace::root().join("xtask/src/bench/probes")
}

impl Runner {
    pub fn new(prefix: PathBuf, folder: PathBuf, cpus: [usize; 2], seconds: f64) -> Self {
        Self {
            prefix,
            folder,
            cpus,
            seconds,
            built: BTreeSet::new(),
            cuda: None,
            rigs: BTreeMap::new(),
        }
    }

    /// Builds what `run` needs, so that no compiler runs between two measurements.
    pub fn prepare(&mut self, run: Run) -> Result<()> {
        match run {
            Run::Perf(..) => {}
            Run::PerfBesideCuda(_) => _ = self.cuda()?,
            Run::Perftest(..) => _ = (self.rig("ucx")?, self.rig("network-tools")?),
            Run::Nixl(..) => _ = (self.rig("ucx-python")?, self.rig("network-tools")?),
            _ => _ = self.probe(run)?,
        }
        Ok(())
    }

    /// The seconds that a cache line takes between the two CPUs, where they are now.
    pub fn line_time(&mut self) -> Result<f64> {
        let mut command = limited(self.probe(Run::Limit("line", 8))?);
        best(&stdout(command.args([
            &self.cpu_list(),
            "0.002",
            "line",
            "8",
        ]))?)
    }

    pub fn measure(&mut self, run: Run, single_copy: bool) -> Result<f64> {
        let words =
            |what: &str, number: u64| [self.seconds.to_string(), what.into(), number.to_string()];
        match run {
            Run::Perf(test, more) => self.perf(test, more, BTreeMap::new()),
            Run::PerfBesideCuda(test) => self.cuda().and_then(|cuda| self.perf(test, &[], cuda)),
            Run::Instructions(library, style, size) => {
                let program = self.probe(run)?;
                self.instructions(&program, library, style, size)
            }
            Run::Perftest(library, test) => {
                let mut client = self.isolated_client(library, test.lane, single_copy)?;
                client.command.args(["sh", "-c", PERFTEST_PAIR]);
                (client
                    .command
                    .arg(self.rig("ucx")?.join("bin/ucx_perftest")))
                .args(self.cpus.map(|cpu| cpu.to_string()))
                .args(self.test_arguments(test));
                let output = client.output()?;
                ucx_seconds(&output).with_context(|| format!("there is no figure in {output:?}"))
            }
            Run::Nixl(library, blocks) => {
                let mut client = self.isolated_client(library, Lane::Shm, single_copy)?;
                (client.command.args(["python3", "-B"]))
                    .arg(probes().join("nixl_read.py"))
                    .args([
                        self.cpu_list(),
                        self.seconds.to_string(),
                        blocks.to_string(),
                    ])
                    .env("PYTHONPATH", self.rig("ucx-python")?);
                best(&client.output()?)
            }
            Run::Mpi(transport, _, what, number) => {
                let (words, program) = (words(what, number), self.probe(run)?);
                let via = match transport {
                    Transport::Memlane => Some("ucp"),
                    Transport::Provider => Some("libfabric"),
                    Transport::Ucx | Transport::OwnSharedMemory => None,
                };
                let mut client = Client::new(limit(), &self.prefix, via, Lane::Shm, single_copy);
                client.command.arg(self.rig("openmpi")?.join("bin/mpirun"));
                mpi::launch(&mut client.command, transport, self.cpus, &program, &words);
                best(&client.output()?)
            }
            Run::Workload(_, what, number) | Run::Limit(what, number) => {
                let (words, mut command) = (words(what, number), limited(self.probe(run)?));
                command.arg(self.cpu_list()).args(words);
                if let Run::Workload(Library::LaneOnProvider | Library::Provider, ..) = run {
                    command.env("LD_LIBRARY_PATH", self.rig("mpich")?.join("lib"));
                    command.envs([("FI_PROVIDER", "tcp"), ("FI_TCP_IFACE", "lo")]);
                    command.env("MEMLANE_TRANSPORTS", "libfabric");
                    command.env("MEMLANE_LIBFABRIC_PROVIDER", "tcp");
                } else {
                    command.env("FI_PROVIDER_PATH", self.prefix.join("lib/libfabric"));
                    command.env("FI_PROVIDER", "memlane");
                }
                best(&stdout(&mut command)?)
            }
        }
    }

    fn isolated_client(
        &mut self,
        library: Library,
        lane: Lane,
        single_copy: bool,
    ) -> Result<Client> {
        let command = isolated(&self.rig("network-tools")?.join("bin/ip"));
        let via = (library == Library::DropIn).then_some("ucp");
        Ok(Client::new(command, &self.prefix, via, lane, single_copy))
    }

    fn cpu_list(&self) -> String {
        format!("{},{}", self.cpus[0], self.cpus[1])
    }

    /// What both tools are told. The count comes from a rough cost, so that it is the same for both.
    fn test_arguments(&self, test: Test) -> Vec<String> {
        let (overhead, bandwidth) = match (test.lane, test.is_round_trip()) {
            (Lane::Shm, true) => (250e-9, 4e9),
            (Lane::Shm, false) => (40e-9, 10e9),
            (Lane::Tcp, true) => (10e-6, 1e9),
            (Lane::Tcp, false) => (2e-6, 2e9),
        };
        let count = ((self.seconds / (overhead + test.size as f64 / bandwidth)) as u64).max(40);
        let words = format!(
            "-t {} -s {} -n {count} -w {}",
            test.name,
            test.size,
            count / 10
        );
        words.split(' ').map(String::from).collect()
    }

    fn perf(
        &self,
        test: Test,
        more: &[&str],
        environment: BTreeMap<OsString, OsString>,
    ) -> Result<f64> {
        let mut command = limited(self.prefix.join("bin/memlane"));
        command.args(["perf", "--pair", "--json", "-c", &self.cpu_list()]);
        command
            .args(self.test_arguments(test))
            .args(more)
            .envs(environment);
        let lane = test.lane.name();
        let row: Value = serde_json::from_str(&stdout(&mut command)?)?;
        let is_right = |used: &Value| used.as_str().is_some_and(|used| used.starts_with(lane));
        let lanes = row["lanes"].as_array().filter(|lanes| !lanes.is_empty());
        ensure!(
            lanes.is_some_and(|lanes| lanes.iter().all(is_right)),
            "the traffic did not take {lane}: {row}"
        );
        Ok(1.0
            / row["messages_per_s"]
                .as_f64()
                .context("`memlane perf` gave no rate")?)
    }

    /// The environment in which the CUDA plugin loads.
    fn cuda(&mut self) -> Result<BTreeMap<OsString, OsString>> {
        if let Some(environment) = &self.cuda {
            return Ok(environment.clone());
        }
        let environment = emulate::build(Emulator::cuda())?.environment();
        let info = stdout(
            limited(self.prefix.join("bin/memlane"))
                .args(["info", "--json"])
                .envs(&environment),
        )?;
        let info: Value = serde_json::from_str(&info)?;
        let has_cuda = info["memory_kinds"]
            .as_array()
            .is_some_and(|kinds| kinds.contains(&"cuda".into()));
        ensure!(
            has_cuda,
            "the CUDA plugin did not load: {}",
            info["plugins"]
        );
        Ok(self.cuda.insert(environment).clone())
    }

    fn rig(&mut self, name: &'static str) -> Result<PathBuf> {
        let folder = self
            .rigs
            .remove(name)
            .map_or_else(|| rigs::set_up(name), Ok)?;
        Ok(self.rigs.entry(name).or_insert(folder).clone())
    }

    fn instructions(
        &mut self,
        program: &Path,
        library: Library,
        style: &str,
        size: u64,
    ) -> Result<f64> {
        const MESSAGES: u32 = 20_000;
        let is_drop_in = matches!(library, Library::DropIn);
        let way = if is_drop_in { "drop-in." } else { "" };
        let file = program.with_extension(format!("{way}{style}.{size}.callgrind"));
        // Debian's is a script that looks for the program beside itself.
        let mut valgrind = limited(self.rig("valgrind")?.join("bin/valgrind").canonicalize()?);
        valgrind.args(["--quiet", "--tool=callgrind", "--toggle-collect=counted"]);
        valgrind.arg(format!("--callgrind-out-file={}", file.display()));
        let drop_in = self.prefix.join("lib/memlane/ucp/libucp.so.0");
        valgrind.envs(is_drop_in.then_some(("LD_PRELOAD", drop_in)));
        stdout(
            valgrind
                .arg(program)
                .args([style, &size.to_string(), &MESSAGES.to_string()]),
        )?;
        let counts = fs::read_to_string(&file)?;
        ensure!(
            counts.contains("libmemlane_shm.so") != matches!(library, Library::Ucx),
            "the wrong library carried the messages: see {}",
            file.display()
        );
        let total = counts
            .lines()
            .find_map(|line| line.strip_prefix("summary: ")?.parse::<f64>().ok());
        Ok(total
            .filter(|&total| total > 0.0)
            .context("callgrind counted nothing")?
            / f64::from(MESSAGES))
    }

    /// The program in `probes` that a run needs, built once.
    fn probe(&mut self, run: Run) -> Result<PathBuf> {
        let memlane = (self.prefix.clone(), "memlane");
        let (name, source, libraries) = match run {
            Run::Workload(Library::Memlane | Library::LaneOnProvider, ..) => {
                ("with_memlane", "workloads", vec![memlane])
            }
            Run::Workload(Library::Fabric | Library::Provider, ..) => (
                "with_fabric",
                "workloads",
                vec![(self.rig("libfabric1")?, "fabric")],
            ),
            Run::Workload(Library::Ucx, ..) => (
                "with_ucx",
                "workloads",
                vec![(self.rig("ucx")?, "ucp"), (self.rig("ucx")?, "ucs")],
            ),
            Run::Mpi(_, "mpi", ..) => ("mpi", "mpi", vec![(self.rig("openmpi")?, "mpi")]),
            Run::Mpi(_, name, ..) => (name, name, vec![(self.rig("openmpi")?, "mpi"), memlane]),
            Run::Instructions(Library::Ucx | Library::DropIn, ..) => (
                "steps_ucx",
                "steps",
                vec![(self.rig("ucx")?, "ucp"), (self.rig("ucx")?, "ucs")],
            ),
            Run::Instructions(..) => ("steps_memlane", "steps", vec![memlane]),
            _ => ("limits", "limits", Vec::new()),
        };
        let program = self.folder.join(name);
        if self.built.insert(name) {
            let mut cc = Command::new("cc");
            cc.current_dir(probes());
            cc.args(["-O2", "-Wall", "-Wextra", "-Werror", "-o"])
                .arg(&program);
            cc.args([format!("{source}.c"), format!("-DLIBRARY=\"{name}.h\"")]);
            for (tree, library) in libraries {
                cc.arg("-isystem")
                    .arg(tree.join("include"))
                    .arg("-L")
                    .arg(tree.join("lib"));
                cc.args([&format!("-l{library}"), "-Xlinker", "-rpath", "-Xlinker"])
                    .arg(tree.join("lib"));
            }
            stdout(&mut cc)?;
        }
        Ok(program)
    }
}
