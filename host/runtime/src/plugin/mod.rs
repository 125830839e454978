//! Safe wrappers over the plugins' tables. Each keeps its plugin's instance open while it lives.

pub(crate) mod copier;
pub(crate) mod instance;
mod loopback;
pub(crate) mod memory;
pub(crate) mod offload;
pub(crate) mod port;
pub(crate) mod sharing;
pub(crate) mod transport;

use std::sync::Arc;

use memlane_plugin_api::Status;
use memlane_plugin_api::loader::Manifest;

use self::instance::Instance;
use crate::config::Settings;
use crate::counters::Counters;
use crate::{Error, ErrorKind, Result};

/// The lane on which a worker sends to itself.
pub(crate) const SELF_LANE: &str = "self";

/// Opens the plugin of [`SELF_LANE`].
pub(crate) fn open_loopback(
    settings: &Arc<Settings>,
    counters: &Arc<Counters>,
) -> Result<Instance> {
    let manifest = Manifest::parse(loopback::LINKED.manifest())
        .map_err(|why| Error::new(ErrorKind::Plugin, why.to_string()))?;
    // SAFETY: the tables are this crate's own, made by the SDK.
    Ok(unsafe { Instance::open(loopback::LINKED.entry(), &manifest, settings, counters) }?)
}

impl Instance {
    #[inline(always)]
    fn check(&self, status: Status) -> Result<()> {
        if status == Status::OK {
            Ok(())
        } else {
            Err(self.error(status))
        }
    }
}

#[inline(always)]
fn required<F>(entry: Option<F>) -> F {
    entry.expect("a plugin that lacks a required entry is rejected")
}

#[cold]
fn not_offered(what: &str) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        format!("the plugin does not offer {what}"),
    )
}
