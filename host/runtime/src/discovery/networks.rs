//! Notices that the node has a fast network and that no lane can use it.

use std::os::fd::IntoRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Once;

use super::find::Candidate;
use super::{PluginReport, PluginState};
use crate::config::Settings;
use crate::log::log;

/// A plugin whose manifest names a kind of network device that this node has.
pub(crate) struct Network {
    pub(crate) plugin: String,
    device: String,
    /// Why the plugin is not loaded.
    reason: Option<String>,
}

impl Network {
    pub(super) fn of(candidate: &Candidate, report: &PluginReport) -> Option<Self> {
        let folders = &candidate.manifest.as_ref().ok()?.networks;
        let devices = folders
            .iter()
            .flat_map(std::fs::read_dir)
            .flatten()
            .flatten();
        Some(Self {
            plugin: report.name.clone(),
            device: devices
                .map(|one| one.file_name())
                .min()?
                .display()
                .to_string(),
            reason: (report.state != PluginState::Loaded).then(|| report.to_string()),
        })
    }
}

/// The warning for a worker that has no lane of any of these plugins. `failures` are the errors of its
/// devices, each after its plugin's name. Ports that are merely down, or left out, give none.
pub(crate) fn unused(
    networks: &[Network],
    failures: &[String],
    settings: &Settings,
) -> Option<String> {
    let choices = ["transports", "plugins", "net_devices"];
    if !choices
        .iter()
        .all(|name| ["", "all"].contains(&settings.text(name)))
    {
        return None;
    }
    let reasons = Vec::from_iter(networks.iter().filter_map(|network| {
        let prefix = format!("{}: ", network.plugin);
        let failure = failures.iter().find(|one| one.starts_with(&prefix));
        network.reason.as_deref().or(failure.map(String::as_str))
    }));
    let is_explained = reasons.len() == networks.len() || !failures.is_empty();
    let device = &networks
        .first()
        .filter(|_| is_explained && !reasons.is_empty())?
        .device;
    Some(format!(
        "this node's fast network ({device}) cannot be used, so other nodes are reached more slowly: {}",
        reasons.join("; ")
    ))
}

/// Shows the warning unless another running process of this user on this node has.
pub(crate) fn warn_once(warning: &str) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let name = format!(
            "memlane-unused-network-{}",
            rustix::process::geteuid().as_raw()
        );
        let taken =
            SocketAddr::from_abstract_name(name).and_then(|at| UnixDatagram::bind_addr(&at));
        match taken {
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => return,
            // The name is kept for the life of the process, and takes no data.
            Ok(socket) => {
                _ = (
                    socket.shutdown(std::net::Shutdown::Read),
                    socket.into_raw_fd(),
                )
            }
            Err(_) => {}
        }
        log!(WARN, "{warning}");
    });
}
