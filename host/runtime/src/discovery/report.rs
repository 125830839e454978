//! What became of each plugin, and why.

use std::fmt;
use std::path::PathBuf;

use memlane_plugin_api::loader::printable;

use super::find::{Candidate, Origin};

/// What became of a plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PluginState {
    /// It is in use.
    Loaded,
    /// It is not wanted, or has nothing to do on this machine.
    Skipped,
    /// Something is wrong with it or with its vendor library.
    Rejected,
}

impl PluginState {
    /// `loaded`, `skipped` or `rejected`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Loaded => "loaded",
            Self::Skipped => "skipped",
            Self::Rejected => "rejected",
        }
    }
}

impl fmt::Display for PluginState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// A plugin that was found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PluginReport {
    /// `NAME` in `libmemlane_NAME.so`.
    pub name: String,
    /// Its file, or `None` if it is linked into the program.
    pub path: Option<PathBuf>,
    /// What became of it.
    pub state: PluginState,
    /// Why it is not loaded. For a loaded one: empty, or why it was loaded without a trial.
    pub reason: String,
    /// Its own version; empty if its manifest cannot be read.
    pub version: String,
    /// The lanes that its manifest names.
    pub lanes: Vec<String>,
    /// Whether it is wanted, and a vendor library or device file that it names is present.
    pub has_driver: bool,
}

impl PluginReport {
    pub(super) fn new(candidate: &Candidate) -> Self {
        let manifest = candidate.manifest.clone().unwrap_or_default();
        Self {
            name: candidate.name.clone(),
            path: match &candidate.origin {
                Origin::File { path, .. } => Some(path.clone()),
                Origin::Linked(_) => None,
            },
            state: PluginState::Loaded,
            reason: String::new(),
            version: manifest.version,
            lanes: manifest.lanes,
            has_driver: false,
        }
    }
}

impl fmt::Display for PluginReport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = format!("the plugin {}", self.name);
        if let Some(path) = &self.path {
            line += &format!(" ({})", path.display());
        }
        line += &format!(" is {}", self.state);
        if !self.reason.is_empty() {
            line += &format!(": {}", self.reason);
        }
        formatter.write_str(&printable(&line))
    }
}

/// Why a plugin is not loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    Skipped(String),
    Rejected(String),
    /// The user's mistake, which fails the whole context.
    BadSetting(String),
}
