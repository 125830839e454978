//! Building and running programs, on loopback and under a time limit. The tests of the drop-in for UCX
//! use it too.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};
use std::{env, fs};

pub const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../ofi/tests/c");
pub const STRICT: [&str; 4] = ["-O1", "-Wall", "-Wextra", "-Werror"];

pub fn rig(name: &str) -> PathBuf {
    let folder = env::var_os(format!(
        "TEST_RIG_{}",
        name.to_uppercase().replace('-', "_")
    ));
    folder.expect("run this with `cargo xtask test`").into()
}

pub fn scratch(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(env!("CARGO_PKG_NAME"));
    fs::create_dir_all(&folder).unwrap();
    folder.join(name)
}

/// A folder with the provider that was built beside this program, under libfabric's name for it.
static PROVIDER_PATH: LazyLock<PathBuf> = LazyLock::new(|| {
    let built = env::current_exe()
        .unwrap()
        .with_file_name("libmemlane_fi.so");
    assert!(built.exists(), "run `cargo build -p memlane-ofi` first");
    provider_folder("built", &built)
});

pub fn provider_folder(name: &str, provider: &Path) -> PathBuf {
    let folder = scratch(name);
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir(&folder).unwrap();
    std::os::unix::fs::symlink(provider, folder.join("libmemlane-fi.so")).unwrap();
    folder
}

/// A program with nothing that selects a transport.
pub fn unselected(program: impl AsRef<OsStr>, seconds: u32) -> Command {
    let mut command = Command::new("timeout");
    let prefixes = ["MEMLANE_", "FI_", "OMPI_", "MPIR_", "UCX_", "TEST_RIG_"];
    for (name, _) in
        env::vars().filter(|(name, _)| prefixes.iter().any(|start| name.starts_with(start)))
    {
        command.env_remove(name);
    }
    command
        .args(["--kill-after=5", &seconds.to_string()])
        .arg(program);
    command.envs([
        ("MEMLANE_STATS", "1"),
        ("MEMLANE_NET_DEVICES", "lo"),
        ("UCX_NET_DEVICES", "lo"),
        ("FI_TCP_IFACE", "lo"),
        ("PRTE_MCA_if_include", "lo"),
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_btl", "self,ofi"),
        ("OMPI_MCA_mpi_yield_when_idle", "1"),
    ]);
    command.env("MEMLANE_TRIAL_CACHE", scratch("trials"));
    command
}

/// The same with the variables of `memlane env`. MPICH takes each rank for a node, and so uses them.
pub fn selected(program: impl AsRef<OsStr>, seconds: u32) -> Command {
    let mut command = unselected(program, seconds);
    command.env("FI_PROVIDER_PATH", &*PROVIDER_PATH).envs([
        ("FI_PROVIDER", "memlane"),
        ("OMPI_MCA_pml", "cm"),
        ("OMPI_MCA_mtl", "ofi"),
        ("OMPI_MCA_osc", "^ucx"),
        ("OMPI_MCA_osc_rdma_acc_use_amo", "0"),
        ("MPIR_CVAR_CH4_NETMOD", "ofi"),
        ("MPIR_CVAR_NOLOCAL", "1"),
    ]);
    command
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mpi {
    Open,
    Mpich,
}

impl Mpi {
    pub fn rig(self) -> PathBuf {
        rig(if self == Self::Open {
            "openmpi"
        } else {
            "mpich"
        })
    }

    /// The words that come before a program.
    pub fn launcher(self, ranks: usize) -> Vec<String> {
        let options = match self {
            Self::Open => "--oversubscribe --bind-to none",
            Self::Mpich => "-iface lo -localhost 127.0.0.1",
        };
        let mut words = vec![self.rig().join("bin/mpiexec").display().to_string()];
        words.extend(format!("{options} -n {ranks}").split(' ').map(String::from));
        words
    }

    pub fn job(self, ranks: usize, seconds: u32) -> Command {
        let words = self.launcher(ranks);
        let mut command = selected(&words[0], seconds);
        command.args(&words[1..]);
        command
    }

    /// `mpi.c`, built with this MPI.
    pub fn program(self) -> &'static Path {
        static PROGRAMS: [OnceLock<PathBuf>; 2] = [const { OnceLock::new() }; 2];
        PROGRAMS[self as usize].get_or_init(|| {
            let program = scratch(&format!("mpi-{self:?}"));
            succeed(
                Command::new(self.rig().join("bin/mpicc"))
                    .envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")])
                    .args(STRICT)
                    .arg(format!("{SOURCES}/mpi.c"))
                    .arg(format!("-Wl,-rpath,{}/lib", self.rig().display()))
                    .args(["-pthread", "-ldl", "-o"])
                    .arg(&program),
            );
            program
        })
    }
}

pub struct Outcome {
    pub code: Option<i32>,
    /// Standard output, then standard error.
    pub text: String,
}

/// One at a time: ranks that poll crawl when they outnumber the cores.
pub fn run(command: &mut Command) -> Outcome {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into();
    Outcome {
        code: output.status.code(),
        text,
    }
}

#[track_caller]
pub fn succeed(command: &mut Command) -> Outcome {
    let outcome = run(command);
    assert_eq!(outcome.code, Some(0), "{command:?}\n{}", outcome.text);
    outcome
}

impl Outcome {
    /// One counter of each process that has printed its counters. A lane's devices count as one.
    pub fn counter(&self, name: &str) -> Vec<u64> {
        let mut totals = BTreeMap::<&str, u64>::new();
        let lines = self
            .text
            .split("memlane[")
            .filter_map(|rest| rest.lines().next());
        for (process, counters) in lines.filter_map(|line| line.split_once("] stats:")) {
            let total = totals.entry(process).or_default();
            for (counter, value) in counters.split(' ').filter_map(|pair| pair.split_once('=')) {
                let lane = counter
                    .split_once('/')
                    .map(|(lane, _)| format!("{lane}.bytes"));
                if lane.as_deref().unwrap_or(counter) == name {
                    *total += value.parse::<u64>().unwrap();
                }
            }
        }
        totals.into_values().collect()
    }

    /// There were this many processes, and each counted at least `least`.
    #[track_caller]
    pub fn assert_each(&self, processes: usize, name: &str, least: u64) -> &Self {
        let counts = self.counter(name);
        let is_met = counts.len() == processes && counts.iter().all(|&count| count >= least);
        assert!(is_met, "{name} is {counts:?}\n{}", self.text);
        self
    }
}

/// Two namespaces with a link between them, and routes that prefer a dead end. MPICH's ranks keep
/// their launcher's descriptor.
pub const APART: &str = r#"
set -e
mount -t tmpfs tmpfs /run
ip link set lo up
ip netns add rank0
ip netns add rank1
ip link add net0 netns rank0 type veth peer name net0 netns rank1
for rank in 0 1; do
    ip -n rank$rank address add 10.1.0.1$rank/24 dev net0
    ip -n rank$rank link set net0 up
    ip -n rank$rank link add excluded type veth peer name nowhere
    ip -n rank$rank address add 10.2.0.1$rank/24 dev excluded
    ip -n rank$rank link set excluded up
    ip -n rank$rank link set nowhere up
    ip -n rank$rank route add 10.1.0.1$((1 - rank))/32 dev excluded
done
for rank in 0 1; do
    until ip -n rank$rank link show net0 | grep -q 'state UP'; do sleep 0.05; done
done
exec "$@"
"#;

/// NetPIPE's integrity mode, up to `longest` bytes. `job` launches one rank of Open MPI, and `ranks`
/// holds each rank's own variable.
pub fn netpipe(mut job: Command, ranks: [&str; 2], longest: u64, lane: &str) {
    for (rank, variable) in ranks.iter().enumerate() {
        job.args(if rank == 0 {
            &[][..]
        } else {
            &[":", "-n", "1"]
        });
        job.args(["env", variable])
            .arg(rig("netpipe").join("bin/NPopenmpi"));
        job.args([
            "-i",
            "-n",
            "2",
            "-o",
            "/dev/null",
            "-u",
            &longest.to_string(),
        ]);
    }
    job.env("LD_LIBRARY_PATH", Mpi::Open.rig().join("lib"))
        .env("MEMLANE_TRANSPORTS", lane)
        .env("OMPI_MCA_btl", "self");
    let outcome = succeed(&mut job);
    let verdicts: Vec<_> = outcome
        .text
        .lines()
        .filter(|line| line.contains("Integrity"))
        .collect();
    let passed = verdicts
        .iter()
        .filter(|line| line.ends_with("check passed"))
        .count();
    assert!(passed == verdicts.len() && passed > 20, "{}", outcome.text);
    outcome.assert_each(2, &format!("lane.{lane}.bytes"), 2 * longest);
}

/// Runs modules of mpi4py's suite. `job` launches two ranks.
pub fn mpi4py(mut job: Command, mpi: Mpi, modules: &str, excluded: &[&str], least_tests: usize) {
    let folder = rig("mpi4py");
    job.arg("python3")
        .arg(folder.join("source/test/main.py"))
        .args([
            "--no-builddir",
            "--no-numpy",
            "--quiet",
            "--failfast",
            "-i",
            modules,
        ])
        .args(excluded.iter().flat_map(|pattern| ["-x", pattern]))
        .env("PYTHONPATH", &folder)
        .env("PYTHONDONTWRITEBYTECODE", "1")
        .env("LD_LIBRARY_PATH", mpi.rig().join("lib"));
    let outcome = succeed(&mut job);
    println!("{}", outcome.text);
    let count = |rest: &str| rest.split_once(" tests in ")?.0.parse::<usize>().ok();
    let counts: Vec<_> = outcome.text.split("Ran ").filter_map(count).collect();
    assert!(counts.len() == 2 && counts[0] >= least_tests, "{counts:?}");
    let mut messages = outcome.counter("sent.eager.messages");
    messages.retain(|&count| count > 10_000);
    assert_eq!(messages.len(), 2);
}
