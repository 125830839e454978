//! What UCX's variables mean as Memlane's settings. They are the weakest source of those, and one
//! that has no meaning here is passed over. None turns an opt-in feature on.

use crate::config::Config;

/// `None` leaves the setting alone.
type Convert = fn(&str) -> Option<String>;

/// Each setting, the variables that give it with the strongest first, and their conversion.
const SETTINGS: &[(&str, &[&str], Convert)] = &[
    ("transports", &["TLS"], transports),
    ("net_devices", &["NET_DEVICES"], net_devices),
    ("log", &["LOG_LEVEL"], log_level),
    ("plugins", &["MODULES"], modules),
    ("eager_limit", &["RNDV_THRESH"], eager_limit),
    ("staging_size", &["RNDV_FRAG_SIZE"], staging_size),
    ("peer_timeout", &["KEEPALIVE_INTERVAL"], interval),
    ("nic_atomics", &["ATOMIC_MODE"], atomic_mode),
    ("tcp.port_range", &["TCP_PORT_RANGE"], port_range),
    (
        "verbs.gid_index",
        &["RC_VERBS_GID_INDEX", "IB_GID_INDEX"],
        plain,
    ),
    ("verbs.service_level", &["RC_VERBS_SL", "IB_SL"], plain),
    (
        "verbs.traffic_class",
        &["RC_VERBS_TRAFFIC_CLASS", "IB_TRAFFIC_CLASS"],
        plain,
    ),
    ("verbs.partition_key", &["RC_VERBS_PKEY", "IB_PKEY"], plain),
];

/// Each lane, the names that stand for all that UCX has of its kind, and those for a part.
const LANES: &[(&str, &[&str], &[&str])] = &[
    (
        "shm",
        &["sm", "shm", "mm"],
        &["posix", "sysv", "cma", "knem", "xpmem"],
    ),
    ("xpmem", &["sm", "shm", "mm", "xpmem"], &[]),
    ("tcp", &["tcp"], &[]),
    ("verbs", &["ib"], RDMA),
    ("libfabric", &["ib", "srd"], &["ugni"]),
    ("cuda_copy", &["cuda", "cuda_copy"], &[]),
    ("cuda_ipc", &["cuda", "cuda_ipc"], &[]),
    ("gdrcopy", &["cuda", "gdr_copy"], &[]),
    ("rocm_copy", &["rocm", "rocm_copy"], &[]),
    ("rocm_ipc", &["rocm", "rocm_ipc"], &[]),
];
const RDMA: &[&str] = &[
    "rc", "rc_v", "rc_x", "rc_verbs", "rc_mlx5", "ud", "ud_v", "ud_x", "ud_verbs", "ud_mlx5", "dc",
    "dc_x", "dc_mlx5",
];
/// The plugins that stand for UCX's optional modules.
const MODULES: [(&str, &str); 3] = [("ib", "verbs"), ("cuda", "cuda"), ("rocm", "rocm")];

pub fn settings(config: &Config) -> memlane::Config {
    let mut settings = memlane::Config::new();
    for (setting, names, convert) in SETTINGS {
        if let Some((name, value)) = names.iter().find_map(|&name| config.0.get_key_value(name))
            && let Some(converted) = convert(value)
        {
            settings.set_fallback(setting, &converted, &format!("UCX_{name}={value}"));
        }
    }
    settings
}

/// Whether the client counts on every active message to come with its payload.
pub fn forbids_rendezvous(config: &Config) -> bool {
    (config.0.get("RNDV_THRESH")).is_some_and(|value| value.eq_ignore_ascii_case("inf"))
}

/// Whether it is a list of exclusions, and its names. `None` for all.
fn list(value: &str) -> Option<(bool, Vec<String>)> {
    let value = value.to_ascii_lowercase();
    let names = value
        .split(',')
        .map(|name| name.trim().trim_start_matches(['^', '\\']));
    let names = Vec::from_iter(names.map(String::from));
    (names != ["all"]).then_some((value.starts_with('^'), names))
}

fn excluding<'a>(names: impl Iterator<Item = &'a str>) -> Option<String> {
    let names = Vec::from_iter(names);
    (!names.is_empty()).then(|| format!("^{}", names.join(",")))
}

fn transports(value: &str) -> Option<String> {
    let (is_exclusion, names) = list(value)?;
    let has = |known: &[&str]| names.iter().any(|name| known.contains(&name.as_str()));
    if is_exclusion {
        return excluding(LANES.iter().filter(|lane| has(lane.1)).map(|lane| lane.0));
    }
    let allowed = LANES.iter().filter(|lane| has(lane.1) || has(lane.2));
    Some(allowed.fold("self".into(), |all, lane| format!("{all},{}", lane.0)))
}

fn modules(value: &str) -> Option<String> {
    let (is_exclusion, names) = list(value)?;
    let is_out = |module: &str| names.iter().any(|name| name == module) == is_exclusion;
    excluding(MODULES.iter().filter(|row| is_out(row.0)).map(|row| row.1))
}

fn net_devices(value: &str) -> Option<String> {
    let Some(excluded) = value.strip_prefix('^') else {
        return Some(value.into());
    };
    let names = |folder: String| {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.path().is_dir())
            .filter_map(|it| it.file_name().into_string().ok())
    };
    let ports = names("/sys/class/infiniband".into()).flat_map(|nic| {
        let ports = names(format!("/sys/class/infiniband/{nic}/ports"));
        ports.map(move |port| format!("{nic}:{port}"))
    });
    let mut all = Vec::from_iter(names("/sys/class/net".into()).chain(ports));
    all.retain(|name| excluded.split(',').all(|out| out.trim() != name));
    // An empty list would mean every device.
    Some(if all.is_empty() {
        "none".into()
    } else {
        all.join(",")
    })
}

fn log_level(value: &str) -> Option<String> {
    let value = value.to_ascii_lowercase();
    let level = match value.as_str() {
        "fatal" => "off",
        "diag" => "warn",
        "req" | "data" | "async" | "func" | "poll" => "trace",
        same => same,
    };
    Some(level.into())
}

fn plain(value: &str) -> Option<String> {
    let is_word = |word| value.eq_ignore_ascii_case(word);
    (!is_word("auto") && !is_word("inf")).then(|| value.into())
}

/// The value for the first of `keys` in a list such as `host:512K,cuda:4M`, or else one without a key.
fn keyed<'a>(value: &'a str, keys: &[&str]) -> Option<&'a str> {
    let items = || value.split(',').map(str::trim);
    let under = |key: &&str| items().find_map(|item| item.strip_prefix(*key)?.strip_prefix(':'));
    (keys.iter().find_map(under)).or_else(|| items().find(|item| !item.contains(':')))
}

fn eager_limit(value: &str) -> Option<String> {
    match keyed(value, &["intra", "inter"])? {
        // The runtime cuts it to the most that it can do.
        value if value.eq_ignore_ascii_case("inf") => Some("1GiB".into()),
        value => plain(value),
    }
}

fn staging_size(value: &str) -> Option<String> {
    plain(keyed(value, &["host"])?)
}

fn interval(value: &str) -> Option<String> {
    plain(value).map(|value| match value.as_bytes().last() {
        Some(b'0'..=b'9') => value + "s",
        Some(b'm') => value + "in",
        _ => value,
    })
}

fn atomic_mode(value: &str) -> Option<String> {
    value.eq_ignore_ascii_case("cpu").then(|| "off".into())
}

fn port_range(value: &str) -> Option<String> {
    match value {
        "0" | "0-0" => None,
        range if range.contains('-') => Some(range.into()),
        port => Some(format!("{port}-{port}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_as_job_scripts_have_them_become_settings() {
        let rows: &[(Convert, &str, Option<&str>)] = &[
            (transports, "all", None),
            (transports, "rc_x, SM ,self", Some("self,shm,xpmem,verbs")),
            (
                transports,
                "dc,ud:aux,cuda_copy,gdr_copy",
                Some("self,verbs,cuda_copy,gdrcopy"),
            ),
            (transports, "posix,tcp,ud:aux", Some("self,shm,tcp")),
            (transports, "^tcp,cuda_ipc", Some("^tcp,cuda_ipc")),
            (transports, "^ud,dc,cma,gga", None),
            (modules, "^rdmacm,cuda", Some("^cuda")),
            (modules, "ib,cma", Some("^cuda,rocm")),
            (net_devices, "mlx5_0:1,eth0", Some("mlx5_0:1,eth0")),
            (log_level, "DIAG", Some("warn")),
            (eager_limit, "auto", None),
            (eager_limit, "inter:auto,intra:16k", Some("16k")),
            (staging_size, "cuda:4M", None),
            (staging_size, "cuda:4M,host:256K", Some("256K")),
            (interval, "20", Some("20s")),
            (interval, "2m", Some("2min")),
            (interval, "inf", None),
            (port_range, "7000", Some("7000-7000")),
        ];
        for (convert, value, wanted) in rows {
            assert_eq!(convert(value).as_deref(), *wanted, "{value}");
        }
    }

    #[test]
    fn excluding_devices_lists_the_others() {
        let lists_loopback = |value| net_devices(value).unwrap().split(',').any(|it| it == "lo");
        assert!(lists_loopback("^docker0") && !lists_loopback("^docker0, lo"));
    }
}
