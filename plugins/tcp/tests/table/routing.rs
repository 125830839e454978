//! Which interface a connection takes, on nodes with routing rules, twin NICs, alias labels and
//! crowds of addresses.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{Ipv4Addr, Ipv6Addr};

use memlane_plugin_api::Status;

use crate::harness::{enter, join, run};
use crate::networks::{LONG, cable, drop_input, ip, nodes, open};

const MESSAGE: usize = 60_000;

fn bytes_sent(node: &File, interface: &str) -> usize {
    enter(node);
    let table = fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let prefix = format!("{interface}:");
    let row = (table.lines()).find_map(|row| row.trim().strip_prefix(&prefix));
    let column = row.unwrap().split_whitespace().nth(8);
    column.unwrap().parse().unwrap()
}

/// Connects each to the other, and sends both ways on each connection. All of it must leave by
/// `interface`.
#[track_caller]
fn talk(nodes: &[File; 2], devices: &str, interface: &str) {
    let before = nodes.each_ref().map(|node| bytes_sent(node, interface));
    let [mut a, mut b] = nodes.each_ref().map(|node| open(node, devices, LONG));
    let (first, second) = (join(&mut a, &mut b), join(&mut b, &mut a));
    for (node, connection) in [(&a, first.0), (&b, first.1), (&b, second.0), (&a, second.1)] {
        node.send(connection, &[1; MESSAGE], 0);
    }
    run(&mut a, &mut b, |a, b| {
        a.seen.messages.len() + b.seen.messages.len() == 4
    });
    for (node, before) in nodes.iter().zip(before) {
        let sent = bytes_sent(node, interface) - before;
        assert!(sent >= 2 * MESSAGE, "{interface} sent {sent} bytes");
    }
}

fn on_both(nodes: &[File; 2], script: impl Fn(usize, usize) -> String) {
    ip(&nodes[0], &script(1, 2));
    ip(&nodes[1], &script(2, 1));
}

#[test]
#[ignore = "rig: network-tools"]
fn a_route_that_depends_on_the_source_address_is_found() {
    for devices in ["data0", ""] {
        let nodes = nodes(&[("data0", "10.1.0.1/24", "10.2.0.1/24")]);
        on_both(&nodes, |own, other| {
            format!(
                "route add default via 10.{other}.0.1 dev data0 onlink table 50\n\
                 rule add from 10.{own}.0.1 lookup 50\n"
            )
        });
        talk(&nodes, devices, "data0");
    }
}

#[test]
#[ignore = "rig: network-tools"]
fn the_allowed_interface_is_taken_although_another_has_the_better_route() {
    for (management, data, everywhere) in [
        ("10.0.0.#/24", "10.#.0.1/24", "0.0.0.0/0"),
        ("fd00::#/64", "fd00:#::1/64", "::/0"),
    ] {
        let at = |pattern: &str, node: usize| pattern.replace('#', &node.to_string());
        let nodes = nodes(&[
            ("mgmt0", &at(management, 1), &at(management, 2)),
            ("data0", &at(data, 1), &at(data, 2)),
        ]);
        let add_default = |pattern: &str, device: &str, metric: u32| {
            on_both(&nodes, |_, other| {
                let gateway = at(pattern.split('/').next().unwrap(), other);
                format!(
                    "route add {everywhere} via {gateway} dev {device} onlink metric {metric}\n"
                )
            });
        };
        add_default(management, "mgmt0", 10);
        let [a, b] = nodes.each_ref().map(|node| open(node, "data0", LONG));
        assert_eq!(a.reach(&b.address()), Status::UNREACHABLE);
        add_default(data, "data0", 20);
        talk(&nodes, "data0", "data0");
    }
}

const TWINS: [(&str, &str, &str); 2] = [
    ("net0", "10.1.0.1/24", "10.1.0.2/24"),
    ("net1", "10.1.0.11/24", "10.1.0.12/24"),
];

#[test]
#[ignore = "rig: network-tools"]
fn of_two_nics_on_one_subnet_the_allowed_one_carries_the_bytes() {
    let twins_v6 = [
        ("net0", "fd00::1/64", "fd00::2/64"),
        ("net1", "fd00::11/64", "fd00::12/64"),
    ];
    for links in [TWINS, twins_v6] {
        let nodes = nodes(&links);
        for device in ["net0", "net1"] {
            talk(&nodes, device, device);
            // Two workers of one node.
            let [mut a, mut b] = [(); 2].map(|()| open(&nodes[0], device, LONG));
            join(&mut a, &mut b);
        }
    }
    let nodes = nodes(&TWINS);
    nodes.iter().for_each(|node| drop_input(node, "net0"));
    talk(&nodes, "net1", "net1");
}

#[test]
#[ignore = "rig: network-tools"]
fn the_allowed_nic_carries_the_bytes_although_its_twin_answered_the_peers_arp_request() {
    for (allowed, host, twin) in [("net0", 2, 1), ("net1", 12, 0)] {
        let [switch, node] = nodes(&TWINS);
        ip(
            &node,
            "link set net0 address 02:00:00:00:00:00\nlink set net1 address 02:00:00:00:00:01\n",
        );
        ip(
            &switch,
            &format!(
                "link add br0 address 02:00:00:00:00:09 type bridge\n\
                 addr flush dev net0\naddr flush dev net1\n\
                 link set net0 master br0\nlink set net1 master br0\n\
                 addr add 10.1.0.1/24 dev br0\nlink set br0 up\nlink show br0\n\
                 neigh add 10.1.0.{host} lladdr 02:00:00:00:00:0{twin} dev br0 nud reachable\n"
            ),
        );
        for device in ["net0", "net1"] {
            let entry = format!("10.1.0.1 lladdr 02:00:00:00:00:09 dev {device} nud stale");
            ip(&node, &format!("neigh add {entry}\n"));
        }
        let (mut a, mut b) = (open(&switch, "br0", LONG), open(&node, allowed, LONG));
        let (_, back) = join(&mut a, &mut b);
        b.send(back, &[1; MESSAGE], 0);
        run(&mut a, &mut b, |a, _| !a.seen.messages.is_empty());
        assert!(bytes_sent(&node, allowed) >= MESSAGE);
    }
}

#[test]
#[ignore = "rig: network-tools"]
fn an_interfaces_name_covers_its_alias_labels() {
    let nodes = nodes(&[("net0", "10.1.0.1/24", "10.2.0.1/24")]);
    on_both(&nodes, |own, _| {
        format!("addr add 10.3.0.{own}/24 dev net0 label net0:data\n")
    });
    for devices in ["net0", "net0:data"] {
        talk(&nodes, devices, "net0");
    }
}

fn scattered(seed: (usize, usize)) -> u64 {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    hasher.finish()
}

/// Gives each node 400 addresses that lead nowhere, on 40 interfaces.
fn crowd(nodes: &[File; 2], address: impl Fn(usize, usize) -> String) {
    on_both(nodes, |own, _| {
        let links = (0..20).map(|at| {
            let (left, right) = (2 * at, 2 * at + 1);
            format!(
                "link add vf{left} type veth peer name vf{right}\n\
                 link set vf{left} addrgenmode none up\nlink set vf{right} addrgenmode none up\n"
            )
        });
        let addresses =
            (0..400).map(|at| format!("addr add {} dev vf{}\n", address(own, at), at % 40));
        links.chain(addresses).collect()
    });
}

#[test]
#[ignore = "rig: network-tools"]
fn the_one_working_address_is_found_among_hundreds() {
    let regular = |own, at| format!("10.{}.{}.1/24", 10 * own + at / 256, at % 256);
    let v4 = |own, at| {
        format!(
            "{}/32",
            Ipv4Addr::from(11 << 24 | scattered((own, at)) as u32 >> 8)
        )
    };
    let v6 = |own, at| {
        let bits = 0xfd01 << 112 | u128::from(scattered((own, at)));
        format!("{}/128", Ipv6Addr::from(bits))
    };
    let kinds: [&dyn Fn(usize, usize) -> String; 3] = [&regular, &v4, &v6];
    for kind in kinds {
        let nodes = nodes(&[("first0", "10.1.0.1/24", "10.2.0.1/24")]);
        crowd(&nodes, kind);
        let [a, b] = nodes.each_ref().map(|node| open(node, "", LONG));
        assert_eq!(a.reach(&b.address()), Status::UNREACHABLE);
        assert!(a.error().len() < 600, "{}", a.error());

        cable(&nodes, ("last0", "10.200.0.1/24", "10.200.0.2/24"));
        talk(&nodes, "", "last0");
        let all: Vec<_> = (0..40).map(|at| format!("vf{at}")).collect();
        talk(&nodes, &format!("{},last0", all.join(",")), "last0");
    }
}

#[test]
#[ignore = "rig: network-tools"]
fn hundreds_of_silent_candidates_delay_a_connection_by_seconds_only() {
    let nodes = nodes(&[("first0", "10.1.0.1/24", "10.2.0.1/24")]);
    crowd(&nodes, |own, at| {
        format!("10.{}.{}.{own}/24", 10 + at / 256, at % 256)
    });
    cable(&nodes, ("last0", "10.200.0.1/24", "10.200.0.2/24"));
    let [mut a, mut b] = nodes.each_ref().map(|node| open(node, "", LONG));
    join(&mut a, &mut b);
}
