//! Memlane moves bytes between processes, wherever the bytes live.

#[allow(dead_code)]
mod config;
#[allow(dead_code)]
mod counters;
#[allow(dead_code)]
mod discovery;
mod error;
mod log;
#[allow(dead_code)]
mod plugin;

pub use config::{Config, SettingInfo, SettingSource};
pub use discovery::{PluginReport, PluginState};
pub use error::{Error, ErrorKind, Result};
pub use memlane_plugin_api::manifest::Linked;
