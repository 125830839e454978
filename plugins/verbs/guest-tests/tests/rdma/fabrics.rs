//! Many peers, routed networks, and fabrics that cannot be used.

use std::io::{Read, Seek};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use memlane::{Config, Context};

use crate::all_to_all::AllToAll;
use crate::pair::{Afterwards, Pair, guest, until, worker};

/// What `part` logs.
fn logged(part: impl FnOnce()) -> String {
    let mut options = std::fs::File::options();
    let options = options.create(true).truncate(true).read(true).write(true);
    let (mut file, mut text) = (options.open("/dev/shm/log").unwrap(), String::new());
    unsafe {
        let before = libc::dup(2);
        libc::dup2(file.as_raw_fd(), 2);
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(part));
        libc::dup2(before, 2);
        libc::close(before);
        file.rewind().and(file.read_to_string(&mut text)).unwrap();
        assert!(result.is_ok(), "{text}");
    }
    text
}

/// What `make` makes takes itself to be on another node.
fn elsewhere<T>(make: impl FnOnce() -> T) -> T {
    std::fs::write("/dev/shm/boot_id", "1234").unwrap();
    guest("mount --bind /dev/shm/boot_id /proc/sys/kernel/random/boot_id");
    let _back = Afterwards("umount /proc/sys/kernel/random/boot_id");
    make()
}

/// `TEST_WORKERS` sets their number.
#[test]
#[ignore = "rig: rdma-vm"]
fn an_all_to_all_finishes_on_two_queue_pairs_each_when_two_packets_in_a_hundred_are_lost() {
    // Packets between two workers on one port would not pass the link.
    guest("tc qdisc add dev veth0 root netem loss 2% limit 100000");
    guest("tc qdisc add dev veth1 root netem loss 2% limit 100000");
    let _whole = [
        Afterwards("tc qdisc del dev veth0 root"),
        Afterwards("tc qdisc del dev veth1 root"),
    ];
    let configs = ["rxe0:1", "rxe1:1"].map(|port| {
        let mut config = Config::new();
        config.set("transports", "verbs").set("net_devices", port);
        config
            .set("verbs.connections", "2")
            .set("peer_timeout", "3s");
        config.set("verbs.receive_buffers", "64");
        config
    });
    let mut all = AllToAll::new(&configs, 16);
    all.exchange(8, || {});
    assert!(all.count("verbs.connections") <= 2 * all.workers.len() as u64);
    assert!(all.count("verbs.retransmissions") > 0);
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_busy_peer_is_no_reason_for_tcp_and_a_dead_fabric_is_named_and_tried_again() {
    let settings = [("verbs.connect_timeout", "1s")];
    let make = || {
        let mut a = worker("rxe0:1,lo", &settings).unwrap();
        let b = worker("rxe1:1,lo", &settings).unwrap();
        let to_b = a.connect(b.address()).unwrap();
        Pair { a, b, to_b }
    };
    let log = logged(|| {
        let (mut pair, start) = (make(), Instant::now());
        pair.a.routes(pair.to_b).unwrap();
        while start.elapsed() < Duration::from_millis(2500) {
            pair.a.wait_for_activity(Some(Duration::from_millis(50)));
        }
        pair.check(1, 100_000);
        assert_eq!(pair.counts("verbs.rdma_bytes")[1], 100_000);
    });
    assert_eq!(log, "");
    let log = logged(|| {
        guest("tc qdisc add dev veth0 root netem loss 100%");
        let (whole, mut pair) = (Afterwards("tc qdisc del dev veth0 root"), make());
        pair.check(1, 1 << 20);
        assert_eq!(pair.counts("verbs.rdma_bytes")[1], 0);
        drop(whole);
        until(|| {
            pair.check(2, 1 << 20);
            (pair.counts("verbs.rdma_bytes")[1] > 0).then_some(())
        });
    });
    assert_eq!(log.lines().count(), 1, "{log}");
    assert!(
        log.contains("by tcp") && log.contains("CONNECT_TIMEOUT"),
        "{log}"
    );
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_first_contact_with_a_destroyed_worker_on_another_node_fails() {
    let mut config = Config::new();
    config
        .set("transports", "verbs")
        .set("net_devices", "rxe1:1");
    let context = Context::with_config(&config).unwrap();
    let address = elsewhere(|| context.worker().unwrap().address().clone());
    let mut sender = worker("rxe0:1", &[]).unwrap();
    let peer = sender.connect(&address).unwrap();
    let error = sender.send(peer, 1, b"nobody").unwrap_err();
    assert!(error.message().contains("has been destroyed"), "{error}");
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_route_that_only_a_rule_for_the_ports_address_finds_is_taken() {
    let mut near = worker("rxe0:1", &[]).unwrap();
    // The peer's only GID is on another subnet, and on no interface by the time that it is looked up.
    guest("ip address add 203.0.113.1/24 dev veth3");
    let removed = Afterwards("ip address del 203.0.113.1/24 dev veth3");
    let gid = |index: u8| {
        std::fs::read_to_string(format!("/sys/class/infiniband/rxe3/ports/1/gids/{index}"))
    };
    let index =
        until(|| (0..8).find(|&index| gid(index).is_ok_and(|gid| gid.contains("cb00:7101"))));
    let far = worker("rxe3:1", &[("verbs.gid_index", &index.to_string())]).unwrap();
    drop(removed);
    assert!(near.connect(far.address()).is_err());
    guest("ip route add 203.0.113.0/24 via 192.0.2.254 dev veth0 table 50");
    guest("ip rule add from 192.0.2.1 lookup 50");
    let _gone = [
        Afterwards("ip rule del from 192.0.2.1 lookup 50"),
        Afterwards("ip route flush table 50"),
    ];
    near.connect(far.address()).unwrap();
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_node_whose_nics_cannot_be_opened_says_so_once_when_it_meets_another() {
    guest("mount -t tmpfs none /dev/infiniband");
    let _back = Afterwards("umount /dev/infiniband");
    let make = || Context::new().unwrap().worker().unwrap();
    let (mut workers, far) = ([make(), make()], elsewhere(make));
    let near = workers[1].address().clone();
    assert_eq!(logged(|| _ = workers[0].connect(&near).unwrap()), "");
    let log = logged(|| (workers.iter_mut()).for_each(|one| _ = one.connect(far.address())));
    assert_eq!(log.lines().count(), 1, "{log}");
    assert!(log.contains("fast network (rxe0) cannot be used"), "{log}");
}
