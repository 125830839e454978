//! Which pair of GIDs joins two ports. Nothing here sends a packet.

use std::ffi::CString;
use std::net::Ipv6Addr;

use memlane_plugin_api::routes::{Egress, Kernel, Routes};

use crate::ports::{Gid, Kind, Port, as_gid};
use crate::settings::Settings;

/// More would not fit in an address.
pub const MAX_OFFERED: usize = 16;

/// The GIDs that this side may use, best first: RoCE v2 before v1, and IPv4 before IPv6. Link-local
/// ones are a last resort, since nothing tells whether two of them are on one link.
pub fn offered(port: &Port, settings: &Settings) -> Vec<Gid> {
    let mut gids = port.gids.clone();
    if let Some(index) = settings.gid_index {
        gids.retain(|gid| gid.index == index);
    } else if !port.ethernet {
        gids.truncate(1);
    } else if gids.iter().any(|gid| !gid.value.is_unicast_link_local()) {
        gids.retain(|gid| !gid.value.is_unicast_link_local());
    }
    gids.sort_by_key(|gid| (gid.kind != Kind::RoceV2, !is_ipv4(gid.value)));
    gids.truncate(MAX_OFFERED);
    gids
}

fn is_ipv4(gid: Ipv6Addr) -> bool {
    gid.to_ipv4_mapped().is_some()
}

/// Whether the kernel has a route to `target` for packets from this GID, also by `ip rule`.
pub fn has_route(gid: &Gid, target: Ipv6Addr) -> bool {
    let (mut kernel, target) = (Kernel::default(), target.to_canonical());
    if kernel.source(target).map(as_gid) == Some(gid.value) {
        return true;
    }
    let name = CString::new(gid.interface.as_str()).unwrap_or_default();
    // SAFETY: the name is a C string.
    let index = unsafe { libc::if_nametoindex(name.as_ptr()) };
    // The kernel resolves a RoCE path as for a socket that is bound to both.
    let egress = kernel.egress(target, gid.value.to_canonical(), Some(index));
    index != 0 && [Some(Egress::Device(index)), Some(Egress::Multipath)].contains(&egress)
}

/// Our GID and the peer's. With `trusted`, the user has named the GID and vouches for a route.
pub fn choose<'a>(
    ours: &'a [Gid],
    theirs: &[(Ipv6Addr, Kind)],
    trusted: bool,
    has_route: impl Fn(&Gid, Ipv6Addr) -> bool,
) -> Option<(&'a Gid, Ipv6Addr)> {
    let pairs = ours.iter().flat_map(|gid| {
        let alike = move |&&(value, kind): &&(Ipv6Addr, Kind)| {
            kind == gid.kind && is_ipv4(value) == is_ipv4(gid.value)
        };
        theirs
            .iter()
            .filter(alike)
            .map(move |&(value, _)| (gid, value))
    });
    let near = |&(gid, peer): &(&Gid, Ipv6Addr)| {
        (gid.value.to_bits() ^ peer.to_bits()).leading_zeros() >= gid.prefix
    };
    let v2 = pairs.clone().filter(|(gid, _)| gid.kind == Kind::RoceV2);
    (v2.clone().find(near))
        .or_else(|| v2.clone().find(|&(gid, peer)| has_route(gid, peer)))
        .or_else(|| pairs.clone().find(near))
        .or_else(|| pairs.clone().next().filter(|_| trusted))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::ports::scan;

    fn ip(text: &str) -> Ipv6Addr {
        as_gid(text.parse().unwrap())
    }

    /// A node with four RoCE ports on the subnets 10.0 to 10.3, of which the last is down, and an
    /// iWARP NIC. Each table has v1 and v2, link-local and IPv4 GIDs, with holes between them.
    fn node(host: u8) -> Vec<Port> {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        let mut subnets = Vec::new();
        write("class/infiniband/irdma0/node_type".into(), "4: RNIC");
        write("class/infiniband/irdma0/ports/1/state".into(), "4: ACTIVE");
        write(
            "class/infiniband/mlx5_1/tc/1/traffic_class".into(),
            "Global tclass=106",
        );
        for nic in [1, 2] {
            write(
                format!("kernel/config/rdma_cm/mlx5_{nic}/ports/1/default_roce_tos"),
                "96",
            );
        }
        for nic in 0..4 {
            let port = format!("class/infiniband/mlx5_{nic}/ports/1");
            write(format!("class/infiniband/mlx5_{nic}/node_type"), "1: CA");
            write(format!("pci0000:00/0000:{nic}b:00.0/numa_node"), "0");
            symlink(
                format!("../../../pci0000:00/0000:{nic}b:00.0"),
                root.path()
                    .join(format!("class/infiniband/mlx5_{nic}/device")),
            )
            .unwrap();
            write(
                format!("{port}/state"),
                if nic == 3 { "1: DOWN" } else { "4: ACTIVE" },
            );
            write(format!("{port}/link_layer"), "Ethernet");
            write(format!("{port}/rate"), "200 Gb/sec (4X HDR)");
            for (index, key) in ["0x7fff", "0x0012", "0x8012", "0x8020"].iter().enumerate() {
                write(format!("{port}/pkeys/{index}"), key);
            }
            let (local, ipv4) = (
                ip(&format!("fe80::{nic}:{host}")),
                ip(&format!("10.{nic}.0.{host}")),
            );
            subnets.push((ipv4, 96 + 16));
            for index in 0..12 {
                let (value, kind) = match index {
                    0 => (local, "IB/RoCE v1"),
                    1 => (local, "RoCE v2"),
                    4 => (ipv4, "IB/RoCE v1"),
                    _ if index == 7 + nic => (ipv4, "RoCE v2"),
                    _ => (Ipv6Addr::UNSPECIFIED, ""),
                };
                write(
                    format!("{port}/gids/{index}"),
                    &value.segments().map(|part| format!("{part:04x}")).join(":"),
                );
                if !kind.is_empty() {
                    write(format!("{port}/gid_attrs/types/{index}"), kind);
                    write(
                        format!("{port}/gid_attrs/ndevs/{index}"),
                        &format!("eth{nic}"),
                    );
                }
            }
        }
        scan(&root.path().join("class/infiniband"), &subnets)
    }

    fn join(
        ours: &Port,
        theirs: &Port,
        settings: &Settings,
        source: Option<&str>,
    ) -> Option<(u8, Ipv6Addr)> {
        let theirs: Vec<_> = offered(theirs, settings)
            .iter()
            .map(|gid| (gid.value, gid.kind))
            .collect();
        let ours = offered(ours, settings);
        choose(&ours, &theirs, settings.gid_index.is_some(), |gid, _| {
            source.map(ip) == Some(gid.value)
        })
        .map(|(gid, peer)| (gid.index, peer))
    }

    #[test]
    fn ports_are_read_with_their_state_rate_and_place() {
        let ports = node(1);
        assert_eq!(ports.len(), 4);
        assert_eq!(
            ports[1].to_string(),
            "mlx5_1:1 Ethernet, 200 Gb/s, active, PCI 0000:1b:00.0"
        );
        assert!(!ports[3].active);
        assert_eq!(ports[1].gids[3].to_string(), "[8] 10.1.0.1 RoCE v2 on eth1");
        let settings = Settings {
            devices: vec!["mlx5_2:1".into(), "eth0".into()],
            ..Settings::default()
        };
        assert_eq!(
            ports
                .iter()
                .map(|port| settings.allows(port))
                .collect::<Vec<_>>(),
            [false, false, true, false]
        );
    }

    #[test]
    fn a_port_takes_its_first_full_partition_and_the_sites_traffic_class() {
        let ports = node(1);
        assert_eq!(ports[0].partition(None), Some((0x8012, 2)));
        assert_eq!(ports[0].partition(Some(0x12)), Some((0x8012, 2)));
        assert_eq!(ports[0].partition(Some(0xffff)), Some((0x7fff, 0)));
        assert_eq!(ports[0].partition(Some(0x13)), None);
        let classes = ports.iter().map(|port| port.traffic_class);
        assert!(classes.eq([0, 106, 96, 0]));
    }

    #[test]
    fn ports_pair_only_by_a_v2_gid_on_the_same_subnet() {
        let (here, there) = (node(1), node(2));
        for (a, ours) in here.iter().enumerate() {
            for (b, theirs) in there.iter().enumerate() {
                let expected = (a == b).then(|| (7 + a as u8, ip(&format!("10.{b}.0.2"))));
                assert_eq!(
                    join(ours, theirs, &Settings::default(), Some("192.0.2.9")),
                    expected
                );
            }
        }
    }

    #[test]
    fn another_subnet_needs_a_route_from_this_port_or_a_named_gid() {
        let (here, there) = (node(1), node(2));
        let routed = join(&here[0], &there[1], &Settings::default(), Some("10.0.0.1"));
        assert_eq!(routed, Some((7, ip("10.1.0.2"))));
        let named = Settings {
            gid_index: Some(4),
            ..Settings::default()
        };
        assert_eq!(
            join(&here[0], &there[1], &named, None),
            Some((4, ip("10.1.0.2")))
        );
    }

    #[test]
    fn v1_and_link_local_gids_serve_when_there_is_nothing_better() {
        let (mut here, mut there) = (node(1), node(2));
        there[0].gids.retain(|gid| gid.kind == Kind::RoceV1);
        assert_eq!(
            join(&here[0], &there[0], &Settings::default(), None),
            Some((4, ip("10.0.0.2")))
        );
        here[1].gids.truncate(2);
        there[1].gids.truncate(2);
        assert_eq!(
            join(&here[1], &there[1], &Settings::default(), None),
            Some((1, ip("fe80::1:2")))
        );
    }
}
