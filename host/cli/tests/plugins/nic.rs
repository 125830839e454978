//! The verbs plugin between processes on the model of a ConnectX NIC, with each of its features.

use std::fs;
use std::path::Path;

use memlane_mlx5_model::{INFINIBAND, Nic, ROCE};

use crate::check::{check, passes};
use crate::site::{Site, json, succeed, text};

const TRANSPORT: &[&str] = &[
    "transport/messages",
    "transport/wakeup",
    "transport/dead-peer",
    "transport/get",
    "transport/put",
    "transport/atomics",
];

/// Runs checked traffic, and returns what it has printed about features and what it has counted.
fn traffic(site: &Site, nic: Option<&Nic>, port: &str, features: &str) -> String {
    let mut perf = site.memlane("perf --pair -t tag_bw -s 20000 -n 20 -w 0 --verify");
    perf.envs(nic.iter().flat_map(|nic| nic.environment()))
        .env("MEMLANE_TRANSPORTS", "verbs")
        .env("MEMLANE_NET_DEVICES", port)
        .env("MEMLANE_VERBS_MLX5", features);
    String::from_utf8(succeed(&mut perf).stderr).unwrap()
}

fn conforms(nic: Nic, port: &str, features: &str, cases: &[&str]) {
    let site = Site::new(&["verbs"]);
    assert_eq!(
        traffic(&site, Some(&nic), port, features),
        "",
        "a feature is off"
    );
    let mut check = check(&site, "verbs");
    check
        .envs(nic.environment())
        .env("MEMLANE_NET_DEVICES", port);
    passes(
        check.env("MEMLANE_VERBS_MLX5", features),
        &[TRANSPORT, cases].concat(),
    );
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn figures_are_marked_as_emulated_if_the_model_carried_them() {
    let (site, nic) = (Site::new(&["verbs", "shm"]), Nic::new());
    for (lanes, emulated) in [("verbs", true), ("verbs,shm", false)] {
        let mut perf = site.memlane("perf --pair -s 8 -n 10 --json");
        perf.envs(nic.environment())
            .env("MEMLANE_TRANSPORTS", lanes)
            .env("MEMLANE_NET_DEVICES", INFINIBAND);
        let row = json(&succeed(&mut perf));
        assert_eq!(row["emulated"], emulated, "{row}");
    }
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn info_shows_which_gid_of_a_roce_port_is_chosen() {
    const LOCAL: &str = "fe80:0000:0000:0000:0000:0000:0000:0001";
    const IPV4: &str = "0000:0000:0000:0000:0000:ffff:7f00:0001";
    let (site, nic) = (Site::new(&["verbs"]), Nic::new());
    let mut variables = nic.environment().into_iter();
    let (_, sysfs) = variables.find(|(name, _)| *name == "SYSFS_PATH").unwrap();
    let port = Path::new(&sysfs).join("class/infiniband/mlx5_1/ports/1");
    for (index, gid, kind) in [
        (0, LOCAL, "IB/RoCE v1"),
        (1, LOCAL, "RoCE v2"),
        (3, IPV4, "IB/RoCE v1"),
        (6, IPV4, "RoCE v2"),
    ] {
        fs::write(port.join(format!("gids/{index}")), gid).unwrap();
        fs::write(port.join(format!("gid_attrs/types/{index}")), kind).unwrap();
        fs::write(port.join(format!("gid_attrs/ndevs/{index}")), "lo").unwrap();
    }
    let mut info = site.info();
    info.envs(nic.environment())
        .env("MEMLANE_TRANSPORTS", "verbs")
        .env("MEMLANE_NET_DEVICES", INFINIBAND);
    let shown = text(&succeed(&mut info));
    for gid in [
        "[0] fe80::1 RoCE v1 on lo, not used",
        "[1] fe80::1 RoCE v2 on lo, not used",
        "[3] 127.0.0.1 RoCE v1 on lo\"",
        "[6] 127.0.0.1 RoCE v2 on lo, chosen",
    ] {
        assert!(shown.contains(&format!("{ROCE} {gid}")), "{gid}: {shown}");
    }
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn the_portable_path_conforms() {
    conforms(Nic::new(), INFINIBAND, "", &[]);
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn direct_posting_conforms() {
    conforms(
        Nic::new().env("MLX5_CQE_SIZE", "128"),
        INFINIBAND,
        "direct,memory",
        &[],
    );
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn the_dynamic_transport_conforms() {
    conforms(
        Nic::new().env("MEMLANE_VERBS_DC_INITIATORS", "1"),
        ROCE,
        "dc",
        &[],
    );
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn tag_matching_conforms() {
    let cases = [
        "transport/tag_offload_rendezvous_expected",
        "transport/tag_offload_fragments_interleaved",
        "transport/tag_offload_held_fragments",
        "transport/tag_offload_counters",
    ];
    conforms(Nic::new(), INFINIBAND, "tags", &cases);
}

/// Exactly these features must be off, each for its reason.
#[track_caller]
fn expect_reasons(printed: &str, port: &str, reasons: &[(&str, &str)]) {
    for feature in ["direct", "dc", "memory", "tags"] {
        let start = format!("the mlx5 feature `{feature}` is off on {port}: ");
        let given = printed.split_once(&start).map(|(_, rest)| rest);
        let reason = reasons.iter().find(|reason| reason.0 == feature);
        let same = given
            .zip(reason)
            .is_some_and(|(given, reason)| given.starts_with(reason.1));
        assert!(
            same || (given, reason) == (None, None),
            "{feature}: {printed}"
        );
    }
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_feature_that_the_nic_lacks_or_gets_wrong_is_off_and_messages_still_arrive() {
    let site = Site::new(&["verbs"]);
    let case = |nic: Nic, port, features, reasons: &[_]| {
        expect_reasons(&traffic(&site, Some(&nic), port, features), port, reasons);
    };
    let lacking = [
        ("dc", "cannot make a dynamically connected pair"),
        ("memory", "the NIC has no memory"),
        ("tags", "the NIC does not match tags"),
    ];
    case(
        Nic::new().lacks("dc,memory,tags"),
        INFINIBAND,
        "dc,memory,tags",
        &lacking,
    );
    case(
        Nic::new().lacks("strides"),
        INFINIBAND,
        "tags",
        &[("tags", "the firmware has no multi-packet")],
    );
    case(
        Nic::new().lacks("firmware"),
        INFINIBAND,
        "tags",
        &[("tags", "cannot query the firmware")],
    );
    case(
        Nic::new(),
        ROCE,
        "dc,tags",
        &[("tags", "NICs match tags only on InfiniBand")],
    );
    case(
        Nic::new().lacks("blueflame"),
        INFINIBAND,
        "dc,tags",
        &[("dc", "it does not go with `tags`")],
    );
    let wrong = [
        ("dc", "its self-test failed"),
        ("memory", "its self-test failed: an atomic went wrong"),
        (
            "tags",
            "its self-test failed: an expected message went wrong",
        ),
    ];
    case(
        Nic::new().breaks("dc,memory,tags"),
        INFINIBAND,
        "dc,memory,tags",
        &wrong,
    );
    let wrong = [
        ("direct", "its self-test failed: a send went wrong"),
        ("dc", "it needs `direct`"),
    ];
    case(Nic::new().breaks("direct"), INFINIBAND, "dc,memory", &wrong);
}

#[test]
#[ignore = "rig: rdma-vm"]
fn on_soft_roce_every_feature_is_off_with_its_reason() {
    let printed = traffic(
        &Site::new(&["verbs"]),
        None,
        "rxe0:1",
        "direct,dc,memory,tags",
    );
    let reasons =
        ["direct", "dc", "memory", "tags"].map(|feature| (feature, "it is not a ConnectX NIC"));
    expect_reasons(&printed, "rxe0:1", &reasons);
}
