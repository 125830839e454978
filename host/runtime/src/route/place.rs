//! How far a NIC is from a GPU or from this process's memory, by the PCI tree in sysfs.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

/// Smaller is nearer.
pub type Distance = u8;

/// On one NUMA node, or of unknown place. Each shared bridge takes one off.
const SAME_NODE: Distance = 100;
const OTHER_NODE: Distance = 101;

#[derive(Default)]
pub struct Place {
    /// From the host bridge down to the device.
    ancestors: Vec<OsString>,
    node: Option<u32>,
}

impl Place {
    pub fn of_device(pci_address: &str) -> Self {
        Self::read(Path::new("/sys"), pci_address)
    }

    fn read(sysfs: &Path, pci_address: &str) -> Self {
        let link = sysfs
            .join("bus/pci/devices")
            .join(pci_address.to_lowercase());
        let Some(folder) = (!pci_address.is_empty())
            .then(|| fs::canonicalize(link).ok())
            .flatten()
        else {
            return Self::default();
        };
        let is_above = |name: &&std::ffi::OsStr| !name.as_encoded_bytes().starts_with(b"pci");
        let node = fs::read_to_string(folder.join("numa_node")).unwrap_or_default();
        Self {
            ancestors: folder.iter().skip_while(is_above).map(Into::into).collect(),
            node: node.trim().parse().ok(),
        }
    }

    /// The NUMA node on which the calling thread runs, and so where its new memory lies.
    pub fn of_thread() -> Self {
        let (mut cpu, mut node) = (0_u32, 0_u32);
        // SAFETY: both outputs are writable, and the third argument is unused.
        let status =
            unsafe { libc::syscall(libc::SYS_getcpu, &raw mut cpu, &raw mut node, 0_usize) };
        Self {
            ancestors: Vec::new(),
            node: (status == 0).then_some(node),
        }
    }

    pub fn distance(&self, other: &Self) -> Distance {
        let shared = self
            .ancestors
            .iter()
            .zip(&other.ancestors)
            .take_while(|(a, b)| a == b);
        match (shared.take(SAME_NODE.into()).count(), self.node, other.node) {
            (0, Some(ours), Some(theirs)) if ours != theirs => OTHER_NODE,
            (shared, ..) => SAME_NODE - shared as Distance,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use memlane_plugin_api::TransportInfo;

    use super::*;
    use crate::route::{Lane, Path as Rail, nearest_rails};

    fn gpu(index: usize) -> String {
        format!("0000:{}{}:00.0", index / 2, ["A", "B"][index % 2])
    }

    /// Two NUMA nodes with two switches each, and under every switch two GPUs and a NIC.
    fn node() -> (tempfile::TempDir, Vec<Lane>) {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("bus/pci/devices")).unwrap();
        let lanes = (0..4).map(|switch| {
            let nic = format!("0000:{switch}c:00.0");
            for (port, device) in [gpu(2 * switch), gpu(2 * switch + 1), nic.clone()].iter().enumerate() {
                let device = device.to_lowercase();
                let folder = root.path().join(format!(
                    "devices/pci0000:{switch}0/0000:{switch}0:01.0/0000:{switch}1:00.0/0000:{switch}2:0{port}.0/{device}"
                ));
                fs::create_dir_all(&folder).unwrap();
                fs::write(folder.join("numa_node"), format!("{}\n", switch / 2)).unwrap();
                symlink(folder, root.path().join("bus/pci/devices").join(device)).unwrap();
            }
            let info = TransportInfo { transfer_bandwidth: 25_000_000_000, ..TransportInfo::default() };
            Lane { place: Place::read(root.path(), &nic), ..Lane::new(info, true, true) }
        });
        let lanes = lanes.collect();
        (root, lanes)
    }

    /// Every NIC reaches each of the peer's four; like ones pair up first.
    fn chosen(lanes: &[Lane], from: &Place, usable: impl Fn(&Rail) -> bool) -> Vec<(usize, usize)> {
        let all = (0..16).map(|pair| Rail {
            lane: pair % 4,
            entry: (pair + pair / 4) % 4,
        });
        let rails = nearest_rails(lanes, all.filter(usable), |lane| {
            lanes[lane].place.distance(from)
        });
        rails.iter().map(|rail| (rail.lane, rail.entry)).collect()
    }

    #[test]
    fn each_of_eight_gpus_uses_the_nic_on_its_switch_and_then_its_numa_nodes() {
        let (root, lanes) = node();
        for index in 0..8 {
            let (place, own) = (Place::read(root.path(), &gpu(index)), index / 2);
            assert_eq!(chosen(&lanes, &place, |_| true), [(own, own)]);
            // The sender offers only the NIC near its own GPU.
            assert_eq!(chosen(&lanes, &place, |rail| rail.entry == 3), [(own, 3)]);
            assert_eq!(
                chosen(&lanes, &place, |rail| rail.lane != own),
                [(own ^ 1, own ^ 1)]
            );
        }
    }

    #[test]
    fn host_memory_is_striped_over_the_nics_of_its_numa_node_unless_they_are_slow() {
        let (root, mut lanes) = node();
        let second = Place {
            node: Some(1),
            ..Place::default()
        };
        assert_eq!(chosen(&lanes, &second, |_| true), [(2, 2), (3, 3)]);
        assert_eq!(
            chosen(&lanes, &Place::read(root.path(), "unknown"), |_| true).len(),
            4
        );
        for (divisor, used) in [(3, 4), (4, 2)] {
            for lane in &mut lanes[2..] {
                lane.info.transfer_bandwidth = 25_000_000_000 / divisor;
            }
            let rails = chosen(&lanes, &second, |_| true);
            assert!(rails.iter().map(|rail| rail.0).eq(0..used));
        }
    }
}
