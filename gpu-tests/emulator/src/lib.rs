//! Emulated CUDA, ROCm and gdrcopy libraries for tests. `gpu-tests/README.md` describes the model.
//!
//! An [`Emulator`] describes a machine and starts processes on it. Inside such a process, a
//! [`Control`] reads counts and injects failures. This is test support: it panics on failure.

mod control;
mod isolate;
mod libraries;
mod report;

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

pub use control::Control;
pub use report::{Report, Reports};

/// Names the emulated vendor in the environment of a process that runs on the emulator.
const MARKER: &str = "GPU_EMULATOR";

/// A machine with emulated GPUs: two, unless `DEVICES` is set.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Emulator {
    libraries: libraries::Selection,
    variables: BTreeMap<OsString, OsString>,
}

impl Emulator {
    /// `libcuda.so.1` and `libnvidia-ml.so.1`.
    pub fn cuda() -> Self {
        Self::default()
    }

    /// `libamdhip64.so.VERSION` and `libhsa-runtime64.so.1`, for ROCm 5, 6 or 7.
    pub fn rocm(version: u32) -> Self {
        assert!((5..=7).contains(&version), "ROCm {version} is not emulated");
        let mut emulator = Self::default();
        emulator.libraries.rocm_version = Some(version);
        emulator
    }

    /// Adds `libgdrapi.so.2`.
    pub fn gdrcopy(mut self) -> Self {
        self.libraries.gdrcopy = true;
        self
    }

    /// Leaves a symbol out, as an older driver would. Give its whole name, with any `_v2`.
    pub fn hide(mut self, symbol: &str) -> Self {
        self.libraries.hidden.push(symbol.into());
        self
    }

    /// Uses this build of `libgpu_emulator.so` instead of the one beside the running program.
    pub fn driver(mut self, library: PathBuf) -> Self {
        self.libraries.driver = Some(library);
        self
    }

    /// Gives one of the emulator's settings, such as `DEVICES`, a value.
    pub fn set(self, setting: &str, value: impl ToString) -> Self {
        self.env(format!("{MARKER}_{setting}"), value.to_string())
    }

    /// Has each process leave its report in `reports`.
    pub fn reports(self, reports: &Reports) -> Self {
        self.env(format!("{MARKER}_REPORTS"), reports.folder())
    }

    /// Adds any other variable, such as `CUDA_VISIBLE_DEVICES`.
    pub fn env(mut self, variable: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.insert(variable.into(), value.into());
        self
    }

    /// The folder that holds the libraries under their vendors' names. It is made on first use.
    pub fn folder(&self) -> PathBuf {
        self.libraries.lay_out()
    }

    /// The variables that put a child process on this machine: `command.envs(emulator.environment())`.
    pub fn environment(&self) -> BTreeMap<OsString, OsString> {
        let mut variables = self.variables.clone();
        let mut path = self.folder().into_os_string();
        let given = variables.remove(&OsString::from("LD_LIBRARY_PATH"));
        let rest = given.or_else(|| env::var_os("LD_LIBRARY_PATH"));
        if let Some(rest) = rest.filter(|rest| !rest.is_empty()) {
            path.extend([":".into(), rest]);
        }
        variables.insert("LD_LIBRARY_PATH".into(), path);
        // Other settings make another machine, for which the verdicts of trial loads do not hold.
        let mut machine = DefaultHasher::new();
        self.variables.hash(&mut machine);
        let trials = self
            .folder()
            .join(format!("trials-{:016x}", machine.finish()));
        (variables.entry("MEMLANE_TRIAL_CACHE".into())).or_insert(trials.into());
        variables.insert(MARKER.into(), self.libraries.vendor().into());
        variables
    }
}
