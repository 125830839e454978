//! A node on which samples run as they stand: an installed Memlane, both MPIs, a home folder, and
//! an `eth0` that leads nowhere. It has its own network and processes, so nothing gets out or
//! outlives it. The scripts in `stand-ins/` come first on its path, and each says what it changes.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use memlane_emulator::Emulator;
use memlane_mlx5_model::Nic;
use rustix::thread::{CpuSet, sched_getaffinity};
use tempfile::TempDir;

use crate::{PREFIX, rig, source};

const SECONDS: &str = "600";
const START: &str = "exec 2>&1
ip link set lo up
ip link add eth0 type veth peer name far0
ip address add 192.0.2.1/24 dev eth0
ip link set far0 up
ip link set eth0 up
";

pub struct Node {
    home: TempDir,
    variables: BTreeMap<OsString, OsString>,
    _nic: Option<Nic>,
}

impl Node {
    /// It has an emulated GPU or ConnectX NIC if the script speaks of one.
    pub fn for_script(script: &str) -> Self {
        let home = tempfile::tempdir().unwrap();
        let stand_ins = source("host/cli/tests/manual/stand-ins");
        symlink(source("examples"), home.path().join("examples")).unwrap();
        symlink(stand_ins.join("program"), home.path().join("program")).unwrap();

        let nic = script.contains("mlx5").then(Nic::new);
        let mut variables = BTreeMap::<OsString, OsString>::new();
        let mut libraries = vec![PREFIX.join("lib")];
        if script.contains("cuda") || script.contains("gpu") {
            variables.extend(Emulator::cuda().env("LD_LIBRARY_PATH", "").environment());
            libraries.extend(
                variables
                    .remove(&OsString::from("LD_LIBRARY_PATH"))
                    .map(PathBuf::from),
            );
        }
        for (name, value) in nic.iter().flat_map(Nic::environment) {
            match name {
                "LD_LIBRARY_PATH" => libraries.push(value.into()),
                _ => drop(variables.insert(name.into(), value)),
            }
        }

        let inherited = |name: &str| env::var_os(name).unwrap_or_default();
        let mut path = vec![stand_ins, rig("network-tools").join("bin")];
        path.extend(env::split_paths(&inherited("PATH")));
        let allowed = sched_getaffinity(None).unwrap();
        let cpus = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)));
        let built = Path::new(env!("CARGO_BIN_EXE_memlane")).parent().unwrap();
        let more: [(&str, OsString); 15] = [
            ("HOME", home.path().into()),
            ("TMPDIR", home.path().into()),
            ("PATH", env::join_paths(path).unwrap()),
            ("LD_LIBRARY_PATH", env::join_paths(libraries).unwrap()),
            ("PKG_CONFIG_PATH", PREFIX.join("lib/pkgconfig").into()),
            ("MEMLANE_TRIAL_CACHE", home.path().join("trials").into()),
            // For the stand-ins.
            ("NODE_CARGO", env!("CARGO").into()),
            ("NODE_CHECKOUT", source("").into()),
            ("NODE_BUILT", built.into()),
            ("NODE_PREFIX", PREFIX.clone().into()),
            (
                "NODE_CPUS",
                format!("{},{}", cpus[0], cpus[cpus.len() - 1]).into(),
            ),
            ("NODE_OPENMPI", rig("openmpi").into()),
            ("NODE_MPICH", rig("mpich").into()),
            ("NODE_REAL_HOME", inherited("HOME")),
            ("NODE_REAL_PATH", inherited("PATH")),
        ];
        variables.extend(more.map(|(name, value)| (name.into(), value)));
        Self {
            home,
            variables,
            _nic: nic,
        }
    }

    /// What the script has printed, as an error if one of its commands failed.
    pub fn run(&self, script: &str) -> Result<String, String> {
        let is_for_cargo = |name: &str| {
            let kept = [
                "CARGO_HOME",
                "CARGO_TARGET_DIR",
                "CARGO_INCREMENTAL",
                "RUSTFLAGS",
                "CC",
                "CFLAGS",
            ];
            kept.contains(&name)
                || name.starts_with("RUSTUP_")
                || name.starts_with("CARGO_PROFILE_")
        };
        let output = Command::new("timeout")
            .args(["--signal=KILL", SECONDS])
            .args("unshare --net --pid --fork --mount-proc --kill-child".split(' '))
            .args([
                "bash",
                "-e",
                "-o",
                "pipefail",
                "-c",
                &format!("{START}{script}"),
            ])
            .current_dir(&self.home)
            .env_clear()
            .envs(env::vars().filter(|(name, _)| is_for_cargo(name)))
            .envs(&self.variables)
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        match output.status.success() {
            true => Ok(text),
            false => Err(format!("{text}{}", output.status)),
        }
    }
}
