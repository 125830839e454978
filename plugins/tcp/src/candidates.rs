//! Which of a peer's listeners are worth trying, and in what order. Nothing here sends a packet.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use memlane_plugin_api::{Error, Result, Status};

use crate::address::{Address, Identity};
use crate::interfaces::{Interface, is_link_local};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Path {
    Loopback,
    Subnet,
    Routed,
    LinkLocal,
}

/// The address that the kernel would send from, if it has a route.
pub fn route(target: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr = match target {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(target).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// The peer's listeners that an allowed interface leads to, best first; never none.
pub fn choose(
    own: &Identity,
    interfaces: &[Interface],
    peer: &Address,
    route: impl Fn(SocketAddr) -> Option<IpAddr>,
) -> Result<Vec<SocketAddr>> {
    let usable = || interfaces.iter().filter(|interface| interface.usable());
    let elsewhere = own.other_network(&peer.identity);
    let mut found = Vec::new();
    for &listener in &peer.listeners {
        let ip = listener.ip();
        // Such as `docker0`, which has the same address on every node: it would lead back here.
        let leads_here = ip.is_loopback() || interfaces.iter().any(|ours| ours.ip == ip);
        if leads_here && elsewhere {
            continue;
        }
        if let (SocketAddr::V6(mut listener), true) = (listener, is_link_local(ip)) {
            for ours in usable().filter(|ours| is_link_local(ours.ip)) {
                listener.set_scope_id(ours.scope);
                if !leads_here || ours.ip == ip {
                    found.push((Path::LinkLocal, ours, listener.into()));
                }
            }
        } else if let Some(ours) = usable().find(|ours| ours.on_subnet(ip)) {
            let path = if ip.is_loopback() {
                Path::Loopback
            } else {
                Path::Subnet
            };
            found.push((path, ours, listener));
        } else if let Some(source) = route(listener) {
            let ours = usable().find(|ours| ours.ip == source);
            found.extend(ours.map(|ours| (Path::Routed, ours, listener)));
        }
    }
    if own.same_network(&peer.identity) {
        // They all end in the same kernel, so if one fails, all do.
        found.sort_by_key(|&(path, ..)| path);
        found.truncate(1);
    }
    found.sort_by_cached_key(|&(path, ours, _)| (path, Reverse(ours.speed())));
    if found.is_empty() {
        let theirs: Vec<_> = peer
            .listeners
            .iter()
            .map(|at| at.ip().to_string())
            .collect();
        let ours: Vec<_> = usable().map(Interface::to_string).collect();
        return Err(Error::new(
            Status::UNREACHABLE,
            format!(
                "none of the interfaces here ({}) leads to the peer's addresses ({}){}; check \
                 MEMLANE_NET_DEVICES and the routes",
                ours.join(", "),
                theirs.join(", "),
                if elsewhere {
                    " on another node or network namespace"
                } else {
                    ""
                },
            ),
        ));
    }
    Ok(found.into_iter().map(|(.., listener)| listener).collect())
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

    /// Only 10.9/16 has a route: through `fast0`.
    fn chosen(peer: Identity, listeners: &[&str], excluded: &str) -> Result<Vec<String>> {
        let interfaces = [
            ("lo", "127.0.0.1", 8, true),
            ("docker0", "172.17.0.1", 16, true),
            ("down0", "10.1.0.1", 24, false),
            ("fast0", "10.2.0.1", 24, true),
            ("fast0", "fd00:2::1", 64, true),
        ]
        .map(|(name, ip, prefix, up)| Interface {
            name: name.into(),
            ip: ip.parse().unwrap(),
            prefix,
            scope: 0,
            up,
            allowed: name != excluded,
        });
        let peer = Address {
            secret: Secret([0; 16]),
            identity: peer,
            listeners: (listeners.iter())
                .map(|ip| SocketAddr::new(ip.parse().unwrap(), 1))
                .collect(),
        };
        let route = |to: SocketAddr| {
            to.to_string()
                .starts_with("10.9.")
                .then_some(interfaces[3].ip)
        };
        let found = choose(&HERE, &interfaces, &peer, route)?;
        Ok(found.iter().map(|at| at.ip().to_string()).collect())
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
