//! The runtime over the verbs plugin's ConnectX features, on the model of the NIC.

use std::process::Command;
use std::time::{Duration, Instant};

use memlane::{Atomic, AtomicOp, Buffer, Config, Context, ErrorKind, Request, Result, Worker};
use memlane_mlx5_model::{INFINIBAND, Nic, count};

/// Runs this program's cases that have one of `filters` in their names, on the model.
fn suite_passes(features: &str, filters: &[&str]) {
    suite_passes_with(features, &[], filters);
}

fn suite_passes_with(features: &str, variables: &[(&str, &str)], filters: &[&str]) {
    let (nic, program) = (Nic::new(), std::env::current_exe().unwrap());
    let listing = Command::new(&program)
        .args(["--list", "--ignored"])
        .args(filters)
        .output()
        .unwrap();
    let listing = String::from_utf8(listing.stdout).unwrap();
    let names = listing
        .lines()
        .filter_map(|line| line.strip_suffix(": test"));
    let fits = |name: &&str| name.ends_with("::chosen");
    let names: Vec<_> = names.filter(fits).collect();
    assert!(names.len() >= filters.len());
    let output = Command::new(&program)
        .args(["--ignored", "--test-threads", "1", "--exact"])
        .args(names)
        .envs(nic.environment())
        .env("TEST_MEMORY", "host,allocated")
        .env("MEMLANE_TRANSPORTS", "verbs")
        .env("MEMLANE_NET_DEVICES", INFINIBAND)
        .env("MEMLANE_VERBS_RECEIVE_BUFFERS", "128")
        .env("MEMLANE_VERBS_MLX5", features)
        .env("MEMLANE_TAG_OFFLOAD", (features == "tags").to_string())
        .env("MEMLANE_TAG_OFFLOAD_MIN_SIZE", "0")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stdout)
    );
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn endpoints_and_one_sided_operations_work_over_the_dynamic_transport() {
    suite_passes("dc", &["lanes::endpoints::", "lanes::one_sided::"]);
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn completed_sends_arrive_over_the_rings_and_the_dynamic_transport() {
    for features in ["direct", "dc"] {
        suite_passes(features, &["lanes::deliveries::"]);
    }
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn tagged_messages_work_with_tags_matched_in_the_nic() {
    suite_passes("tags", &["lanes::tagged::"]);
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn races_with_the_nics_list_give_the_matches_of_software() {
    suite_passes("tags", &["offload::races::"]);
}

/// With one link at most, none is spare for a first contact.
#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn active_messages_work_over_datagrams_of_which_some_are_lost() {
    let variables = [("MEMLANE_VERBS_CONNECTIONS", "1"), ("MLX5_MODEL_LOSS", "2")];
    suite_passes_with("", &variables, &["lanes::active::"]);
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn every_request_fails_when_its_peer_is_killed() {
    suite_passes("", &["faults::deaths::"]);
}

fn worker(transports: &str, features: &str) -> Worker {
    let port = std::env::var("TEST_MLX5_PORT").unwrap_or(INFINIBAND.into());
    let devices = match transports {
        "verbs" => port,
        "tcp" => "lo".into(),
        _ => format!("{port},lo"),
    };
    let mut config = Config::new();
    config
        .set("transports", transports)
        .set("net_devices", &devices)
        .set("verbs.mlx5", features);
    Context::with_config(&config).unwrap().worker().unwrap()
}

/// Waits for a request of `own`, and returns its value.
pub fn wait(own: &mut Worker, other: &mut Worker, request: Result<Request>) -> Result<u64> {
    let (request, start) = (request?, Instant::now());
    loop {
        if let Some(result) = own.test(request) {
            return result.map(|completion| completion.value);
        }
        own.progress();
        other.progress();
        assert!(start.elapsed() < Duration::from_secs(60), "timed out");
        std::thread::yield_now();
    }
}

fn use_nic_memory() {
    let mut owner = worker("verbs,tcp", "memory");
    let (handle, base) = owner.allocate("nic", None, 64).unwrap();
    let packed = owner.pack_key(handle).unwrap();
    let mut total = 0;
    // The second peer's atomics come as frames, and the owner passes them on to its NIC.
    for lane in ["verbs", "tcp"] {
        let mut peer = worker(lane, "");
        let endpoint = peer.connect(owner.address()).unwrap();
        let key = peer.unpack_key(endpoint, &packed).unwrap();
        let word = key.address() + 56;
        for _ in 0..10 {
            let add = peer.post_fetch_atomic(&key, word, Atomic::u64(AtomicOp::Add, 3));
            assert_eq!(wait(&mut peer, &mut owner, add).unwrap(), total);
            total += 3;
        }
        let mut bytes = [9_u8; 8];
        // SAFETY: the bytes outlive the wait.
        let get = unsafe { peer.post_get(&key, word, Buffer::new(bytes.as_mut_ptr(), 8)) };
        match wait(&mut peer, &mut owner, get) {
            Ok(_) => assert_eq!((lane, u64::from_ne_bytes(bytes)), ("verbs", total)),
            Err(error) => assert!(
                lane == "tcp" && error.to_string().contains("use atomics"),
                "{error}"
            ),
        }
    }
    // SAFETY: the word is aligned, and lies in the allocation.
    assert_eq!(unsafe { base.add(56).cast::<u64>().read_volatile() }, 60);

    let mut other = worker("verbs", "");
    let refusal = other.allocate("nic", None, 8).unwrap_err();
    assert!(
        refusal.to_string().contains("MEMLANE_VERBS_MLX5"),
        "{refusal}"
    );
    assert_eq!(
        owner.allocate("nic", None, 1 << 30).unwrap_err().kind(),
        ErrorKind::Limit
    );
    assert_eq!(
        owner.allocate("nic", Some(1), 8).unwrap_err().kind(),
        ErrorKind::Unsupported
    );
    // More than a NIC has, unless each is freed.
    for _ in 0..100 {
        let (handle, _) = owner.allocate("nic", Some(0), 32 << 10).unwrap();
        let freed = owner.deregister(handle);
        wait(&mut owner, &mut other, freed).unwrap();
    }
}

/// With `TEST_MLX5_PORT`, it runs on that port of a real NIC.
#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn memory_on_the_nic_takes_atomics_from_every_lane() {
    if std::env::var_os("TEST_MLX5_PORT").is_some() {
        return use_nic_memory();
    }
    Nic::new().isolate(|| {
        use_nic_memory();
        // The self-test makes three.
        assert_eq!(count("on-NIC atomics"), 3 + 20);
    });
}
