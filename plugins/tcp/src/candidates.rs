//! Which of a peer's IP addresses are worth trying, from where, and in what order. Nothing here
//! sends a packet.
//!
//! A socket is bound to its interface's address, which is what routing rules look at. It is bound to
//! the device as well only where its route would leave by another: it then cannot hear answers that
//! come in by a different device.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use memlane_plugin_api::routes::{Egress, Routes};
use memlane_plugin_api::{Error, Result, Status};

use crate::address::{Address, Identity};
use crate::interfaces::{self, Interface, is_link_local};

/// Once there is a candidate, no more than about this many pairs of addresses are looked up.
const PAIRS: usize = 1024;
const MAX_CANDIDATES: usize = 4096;

#[derive(Clone, Debug)]
pub struct Candidate {
    pub target: SocketAddr,
    /// The address to bind to, unless the target leaves no choice.
    pub source: Option<IpAddr>,
    /// The device to bind to.
    pub device: Option<String>,
}

impl fmt::Display for Candidate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.target)?;
        (self.device.iter()).try_for_each(|device| write!(formatter, " by {device}"))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Path {
    Loopback,
    Subnet,
    /// By the route of an unbound socket.
    Routed,
    /// By a route that depends on the source address or device.
    PolicyRouted,
    LinkLocal,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Binding {
    Nothing,
    Address,
    Device,
}

/// The ways to one of the peer's addresses, at most one for each interface.
struct Ways<'a> {
    target: IpAddr,
    found: Vec<(Path, Binding, &'a Interface)>,
}

impl<'a> Ways<'a> {
    fn uses(&self, ours: &Interface) -> bool {
        (self.found.iter()).any(|(.., known)| known.index == ours.index)
    }

    fn follows_routes(&self) -> bool {
        (self.found.iter()).any(|&(_, binding, _)| binding != Binding::Device)
    }

    fn add_subnets(&mut self, ours: &[&'a Interface], routes: &mut impl Routes) {
        for &ours in ours {
            if ours.on_subnet(self.target) && !self.uses(ours) {
                let binding = match routes.egress(self.target, ours.ip, None) {
                    Some(Egress::Device(index)) if index == ours.index => Binding::Address,
                    _ => Binding::Device,
                };
                self.found.push((Path::Subnet, binding, ours));
            }
        }
    }

    fn add_default_route(&mut self, interfaces: &'a [Interface], routes: &mut impl Routes) {
        let source = routes.source(self.target);
        let is_source = |ours: &&Interface| ours.usable() && Some(ours.ip) == source;
        if let Some(ours) = interfaces.iter().find(is_source) {
            let egress = routes.egress(self.target, ours.ip, None);
            if interfaces::permits(interfaces, egress.unwrap_or(Egress::Multipath)) {
                self.found.push((Path::Routed, Binding::Address, ours));
            }
        }
    }

    fn add_policy_route(&mut self, ours: &'a Interface, routes: &mut impl Routes) {
        if ours.ip.is_ipv4() != self.target.is_ipv4() || self.uses(ours) {
            return;
        }
        let own = Some(Egress::Device(ours.index));
        let mut egress = |device| routes.egress(self.target, ours.ip, device);
        let binding = if egress(None) == own {
            Binding::Address
        } else if [own, Some(Egress::Multipath)].contains(&egress(Some(ours.index))) {
            Binding::Device
        } else {
            return;
        };
        self.found.push((Path::PolicyRouted, binding, ours));
    }
}

/// The ways to the peer by allowed interfaces, best first; never none.
pub fn choose(
    own: &Identity,
    interfaces: &[Interface],
    peer: &Address,
    routes: &mut impl Routes,
) -> Result<Vec<Candidate>> {
    let usable: Vec<_> = interfaces.iter().filter(|ours| ours.usable()).collect();
    let here = own.same_network(&peer.identity);
    let (mut all, mut beyond) = (Vec::new(), Vec::new());
    for &target in &peer.ips {
        let found = Vec::new();
        let mut ways = Ways { target, found };
        // Such as `docker0`, which has the same address on every node: it would lead back here.
        let leads_here = target.is_loopback() || interfaces.iter().any(|ours| ours.ip == target);
        if leads_here && own.other_network(&peer.identity) {
            continue;
        }
        if is_link_local(target) {
            let links = (usable.iter().copied())
                .filter(|ours| is_link_local(ours.ip) && (!leads_here || ours.ip == target));
            (ways.found).extend(links.map(|ours| (Path::LinkLocal, Binding::Nothing, ours)));
        } else if leads_here || here {
            let path = if target.is_loopback() {
                Path::Loopback
            } else {
                Path::Subnet
            };
            let ours = usable.iter().find(|ours| ours.on_subnet(target));
            (ways.found).extend(ours.map(|&ours| (path, Binding::Nothing, ours)));
        } else {
            ways.add_subnets(&usable, routes);
            if !ways.follows_routes() {
                ways.add_default_route(interfaces, routes);
                beyond.push(all.len());
            }
        }
        all.push(ways);
    }
    let mut sources = if beyond.is_empty() {
        Vec::new()
    } else {
        interfaces::ranked(interfaces)
    };
    sources.retain(|ours| !ours.ip.is_loopback() && !is_link_local(ours.ip));
    for (tried, ours) in sources.into_iter().enumerate() {
        if tried * beyond.len() >= PAIRS && all.iter().any(|ways| !ways.found.is_empty()) {
            break;
        }
        for &index in &beyond {
            all[index].add_policy_route(ours, routes);
        }
    }

    let mut found: Vec<_> = (all.iter())
        .flat_map(|ways| ways.found.iter().map(|&way| (ways.target, way)))
        .collect();
    if found.is_empty() {
        return Err(unreachable(own, interfaces, peer));
    }
    found.sort_by_key(|&(target, (path, binding, ours))| {
        let (speed, by_device) = (Reverse(ours.speed), binding == Binding::Device);
        (path, by_device, speed, target.is_ipv6(), ours.index)
    });
    // In one namespace they all end in the same kernel, so if one fails, all do.
    found.truncate(if here { 1 } else { MAX_CANDIDATES });
    let candidate =
        |(target, (_, binding, ours)): (IpAddr, (Path, Binding, &Interface))| Candidate {
            target: match target {
                IpAddr::V6(ip) if is_link_local(target) => {
                    SocketAddrV6::new(ip, peer.port, 0, ours.index).into()
                }
                ip => SocketAddr::new(ip, peer.port),
            },
            source: (binding != Binding::Nothing).then_some(ours.ip),
            device: (binding == Binding::Device).then(|| ours.name.clone()),
        };
    Ok(found.into_iter().map(candidate).collect())
}

/// The first few items, and how many more there are.
pub fn abridged(items: &[impl ToString], separator: &str) -> String {
    let shown: Vec<_> = items.iter().take(4).map(ToString::to_string).collect();
    match items.len() - shown.len() {
        0 => shown.join(separator),
        more => format!("{}{separator}{more} more", shown.join(separator)),
    }
}

fn unreachable(own: &Identity, interfaces: &[Interface], peer: &Address) -> Error {
    let place = if own.other_network(&peer.identity) {
        " on another node or network namespace"
    } else {
        ""
    };
    let remedy = if peer.is_partial {
        "the peer has more addresses than it can give out, so name the right interface in its \
         MEMLANE_NET_DEVICES"
    } else {
        "check MEMLANE_NET_DEVICES and the routes"
    };
    let message = format!(
        "none of the interfaces here ({}) leads to the peer's addresses ({}){place}; {remedy}",
        abridged(&interfaces::ranked(interfaces), ", "),
        abridged(&peer.ips, ", "),
    );
    Error::new(Status::UNREACHABLE, message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::handshake::Secret;

    const HERE: Identity = Identity {
        boot: 1,
        network: 1,
        pid_namespace: 1,
        pid: 1,
    };
    const THERE: Identity = Identity { boot: 2, ..HERE };

    const INTERFACES: [(&str, &str, u32, bool); 5] = [
        ("lo", "127.0.0.1", 8, true),
        ("docker0", "172.17.0.1", 16, true),
        ("down0", "10.1.0.1", 24, false),
        ("fast0", "10.2.0.1", 24, true),
        ("fast0", "fd00:2::1", 64, true),
    ];
    const FAST: u32 = 3;

    /// `fast0` leads to its subnets and to 10.9/16.
    struct Table;

    impl Routes for Table {
        fn source(&mut self, target: IpAddr) -> Option<IpAddr> {
            let source = INTERFACES[FAST as usize].1.parse().unwrap();
            target.to_string().starts_with("10.9.").then_some(source)
        }

        fn egress(&mut self, target: IpAddr, _: IpAddr, device: Option<u32>) -> Option<Egress> {
            let covers = |prefix: &&str| target.to_string().starts_with(prefix);
            (["10.2.", "fd00:2:", "10.9."].iter().any(covers) && device.unwrap_or(FAST) == FAST)
                .then_some(Egress::Device(FAST))
        }
    }

    fn chosen(peer: Identity, ips: &[&str], excluded: &str) -> Result<Vec<String>> {
        let interfaces = INTERFACES.map(|(name, ip, prefix, up)| Interface {
            name: name.into(),
            label: name.into(),
            index: INTERFACES.iter().position(|known| known.0 == name).unwrap() as u32,
            ip: ip.parse().unwrap(),
            prefix,
            up,
            allowed: name != excluded,
            speed: 0,
            received: 0,
        });
        let peer = Address {
            secret: Secret([0; 16]),
            identity: peer,
            port: 1,
            is_partial: false,
            ips: ips.iter().map(|ip| ip.parse().unwrap()).collect(),
        };
        let found = choose(&HERE, &interfaces, &peer, &mut Table)?;
        Ok(found
            .iter()
            .map(|way| way.target.ip().to_string())
            .collect())
    }

    #[test]
    fn only_reachable_pairs_are_tried_and_subnets_come_before_routes() {
        let all = [
            "127.0.0.1",
            "172.17.0.1",
            "10.1.0.2",
            "10.8.0.2",
            "10.9.0.2",
            "10.2.0.2",
            "fd00:2::2",
        ];
        assert_eq!(
            chosen(THERE, &all, "").unwrap(),
            ["10.2.0.2", "fd00:2::2", "10.9.0.2"]
        );
        let error = chosen(THERE, &all, "fast0").unwrap_err();
        assert_eq!(error.status(), Status::UNREACHABLE);
        assert!(error.message().contains("MEMLANE_NET_DEVICES"));
    }

    #[test]
    fn a_peer_in_this_namespace_is_reached_by_loopback_if_that_is_allowed() {
        let both = ["10.2.0.1", "127.0.0.1"];
        assert_eq!(chosen(HERE, &both, "").unwrap(), ["127.0.0.1"]);
        assert_eq!(chosen(HERE, &both, "lo").unwrap(), ["10.2.0.1"]);
    }
}
