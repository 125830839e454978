//! Launches the MPI that is on the path on two ranks of this node, through `memlane run`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;

use super::Findings;
use super::jobs::ONE_NETWORK;
use super::rank::{MARK, SIZE};
use crate::child;
use crate::run::detect::locate;

const CHECK: &str = "mpi";

#[derive(Clone, Copy, PartialEq)]
enum Family {
    OpenMpi,
    Mpich,
}

struct Mpi {
    launcher: PathBuf,
    family: Family,
    library: PathBuf,
}

fn stdout(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output();
    output.map_or(String::new(), |it| {
        String::from_utf8_lossy(&it.stdout).into()
    })
}

impl Mpi {
    /// The library is that of the tool which was installed with the launcher.
    fn of(launcher: &Path) -> Option<Self> {
        let version = stdout(Command::new(launcher).arg("--version"));
        let (family, tool) = match version.contains("HYDRA") {
            true => (Family::Mpich, "mpichversion"),
            false if version.contains("Open") => (Family::OpenMpi, "ompi_info"),
            false => return None,
        };
        let beside = launcher.canonicalize().ok()?.with_file_name(tool);
        let tool = locate(beside.as_os_str()).or_else(|| locate(tool.as_ref()))?;
        let libraries = stdout(Command::new("ldd").arg(tool.canonicalize().ok()?));
        let library = libraries.lines().find_map(|line| {
            let (name, rest) = line.trim().split_once(" => ")?;
            let is_mpi = name.starts_with("libmpi.so") || name.starts_with("libmpich.so");
            Some(rest.rsplit_once(" (").filter(|_| is_mpi)?.0.into())
        })?;
        Some(Self {
            launcher: launcher.into(),
            family,
            library,
        })
    }

    fn launch(&self, variables: &[(&str, &str)]) -> Result<Outcome> {
        let here = match self.family {
            Family::OpenMpi => {
                "--allow-run-as-root --oversubscribe --bind-to none --host localhost:2"
            }
            Family::Mpich => "-launcher fork -hosts localhost",
        };
        let mut job = child::command()?;
        job.args(["run", "--"]).arg(&self.launcher);
        job.args(here.split(' ')).args(["-n", "2"]);
        job.arg(std::env::current_exe()?)
            .args(["doctor", "--rank-of"]);
        job.arg(&self.library).envs(variables.iter().copied());
        // In an allocation, the launchers would otherwise start their helpers on all its nodes.
        for (name, _) in std::env::vars_os() {
            if ["SLURM_", "PBS_", "LSB_"]
                .iter()
                .any(|it| name.to_string_lossy().starts_with(it))
            {
                job.env_remove(name);
            }
        }
        let (status, output, errors) = child::finish(job.env("MEMLANE_STATS", "on"))?;
        let ending = status.map_or("it did not end".into(), |status| status.to_string());
        let is_done = status.is_some_and(|status| status.success());
        Ok(Outcome {
            failure: (!is_done).then_some(ending),
            text: output + &errors,
        })
    }
}

struct Outcome {
    failure: Option<String>,
    text: String,
}

impl Outcome {
    fn told(&self, key: &str) -> Vec<&str> {
        let start = format!("{MARK}{key} ");
        let values = self
            .text
            .lines()
            .filter_map(|line| Some(line.split_once(&start)?.1));
        values.collect()
    }

    /// The lanes that have carried the long messages.
    fn lanes(&self) -> BTreeSet<&str> {
        let lines = self
            .text
            .lines()
            .filter_map(|line| Some(line.split_once("] stats:")?.1));
        let counters = lines.flat_map(|line| line.split(' '));
        let lane = |counter| {
            let (lane, bytes) = str::strip_prefix(counter, "lane.")?.split_once(".bytes=")?;
            (bytes.parse::<usize>().ok()? >= SIZE / 8).then_some(lane)
        };
        counters.filter_map(lane).collect()
    }

    /// Memlane's own words if there are any, and else the first of the MPI's.
    fn complaint(&self) -> String {
        let lines = self.text.lines().map(str::trim).filter(|line| {
            line.contains(char::is_alphabetic) && !line.contains(MARK) && !line.contains("] stats:")
        });
        let ours = lines.clone().find(|line| line.starts_with("memlane"));
        ours.map_or_else(|| Vec::from_iter(lines.take(3)).join(" "), String::from)
    }

    /// Reports it, if the job has failed.
    fn has_failed(&self, name: &str, findings: &mut Findings) -> bool {
        let unfinished = (self.told("done").len() != 2).then(|| "a rank did not finish".into());
        let Some(ending) = self.failure.clone().or(unfinished) else {
            return false;
        };
        let detail = format!(
            "two ranks under {name} failed ({ending}): {}",
            self.complaint()
        );
        let remedy = "if they start without `memlane run`, run them with it and MEMLANE_LOG=info; if not, mend the MPI";
        findings.problem(CHECK, &detail, remedy);
        true
    }
}

pub fn check(findings: &mut Findings) {
    let Some(launcher) = locate("mpiexec".as_ref()).or_else(|| locate("mpirun".as_ref())) else {
        return findings.ok(CHECK, "skipped: there is no mpiexec or mpirun on the path");
    };
    let name = &launcher.display().to_string();
    if let Err(error) = crate::env::installed("lib/memlane/ucp/libucp.so.0") {
        return findings.ok(CHECK, &format!("skipped: {error}"));
    }
    let Some(mpi) = Mpi::of(&launcher) else {
        let detail = format!(
            "{name} was not tried: it is neither Open MPI's nor MPICH's, or its library cannot be found"
        );
        let remedy = "start a program of yours with `memlane run` and MEMLANE_STATS=on, and look for its counters";
        return findings.warn(CHECK, &detail, remedy);
    };
    if let Err(error) = try_out(&mpi, name, findings) {
        let detail = format!("cannot start {name}: {error:#}");
        findings.problem(CHECK, &detail, "see the limits above");
    }
}

fn try_out(mpi: &Mpi, name: &str, findings: &mut Findings) -> Result<()> {
    let mut outcome = mpi.launch(&[])?;
    if BTreeSet::from_iter(outcome.told("network")).len() > 1 {
        let detail = format!(
            "{name} puts its ranks in different network namespaces, between which there is no shared memory"
        );
        findings.warn("shared memory", &detail, ONE_NETWORK);
    }
    for denial in outcome.told("denied") {
        findings.warn(
            "single copy",
            &format!("under {name}, {denial}, so large messages between them are copied twice, or fail in the MPI"),
            "run the ranks of a node in one user and PID namespace, with kernel.yama.ptrace_scope=0",
        );
    }
    if outcome.has_failed(name, findings) {
        return Ok(());
    }
    match outcome.told("node").into_iter().find(|&size| size != "2") {
        None => findings.ok("mpi node", "both ranks know that they share a node"),
        Some(size) => findings.problem(
            "mpi node",
            &format!("two ranks share this node, but MPI_COMM_TYPE_SHARED has {size}, so programs may pick the same GPU"),
            "unset MPIR_CVAR_NOLOCAL and MPIR_CVAR_NUM_CLIQUES, and give the ranks of a node one host name",
        ),
    }
    let mut scope = "";
    if mpi.family == Family::Mpich && outcome.lanes().is_empty() {
        scope = " as between two nodes; within one, MPICH uses its own shared memory";
        outcome = mpi.launch(&[("MPIR_CVAR_NOLOCAL", "1")])?;
        if outcome.has_failed(name, findings) {
            return Ok(());
        }
    }
    match Vec::from_iter(outcome.lanes()).join(", ") {
        lanes if lanes.is_empty() => findings.problem(
            CHECK,
            format!("two ranks under {name} ran, but Memlane did not carry their messages. {}", outcome.complaint()).trim(),
            "unset the variables that choose the MPI's transport, or try `memlane run --via libfabric`",
        ),
        lanes => findings.ok(CHECK, &format!("under {name}, Memlane carried 1 MiB intact over {lanes}{scope}")),
    }
    Ok(())
}
