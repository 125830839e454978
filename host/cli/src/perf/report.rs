//! The figures of one size, and their two printed forms. Lanes and protocol come from the counters
//! that moved, never from what the routing table promises.

use std::collections::BTreeMap;

use serde::Serialize;

use super::clock::Timing;
use super::plan::{Plan, Test};
use crate::text::{printable, size};

#[derive(Serialize)]
pub struct Measurement {
    test: Test,
    pub size: usize,
    pub lanes: Vec<String>,
    protocol: String,
    latency_us: Latency,
    bytes_per_s: f64,
    pub messages_per_s: f64,
    pub emulated: bool,
    iterations: u64,
    verified: bool,
}

#[derive(Serialize)]
struct Latency {
    p50: f64,
    p99: f64,
    mean: f64,
}

/// The protocol that carried most bytes, or else most messages.
fn protocol(moved: &BTreeMap<String, u64>) -> String {
    let busiest = |unit: &str| {
        let protocols = moved.iter().filter_map(|(name, &amount)| {
            let (way, protocol) = name.strip_suffix(unit)?.split_once('.')?;
            let is_traffic =
                ["sent", "received", "one_sided"].contains(&way) && protocol != "unexpected";
            is_traffic.then_some((amount, protocol))
        });
        protocols.max().map(|(_, protocol)| protocol.to_owned())
    };
    busiest(".bytes")
        .or_else(|| busiest(".messages"))
        .unwrap_or_default()
}

impl Measurement {
    pub fn new(
        plan: &Plan,
        iterations: u64,
        timing: &Timing,
        moved: &BTreeMap<String, u64>,
        emulated: bool,
    ) -> Self {
        let messages_each = if plan.test.is_round_trip() { 2.0 } else { 1.0 };
        let messages_per_s = iterations as f64 * messages_each / timing.total.as_secs_f64();
        let lanes = moved
            .keys()
            .filter_map(|name| name.strip_prefix("lane.")?.strip_suffix(".bytes"));
        Self {
            test: plan.test,
            size: plan.size,
            lanes: lanes.map(String::from).collect(),
            protocol: protocol(moved),
            latency_us: Latency {
                p50: timing.p50_s * 1e6 / messages_each,
                p99: timing.p99_s * 1e6 / messages_each,
                mean: 1e6 / messages_per_s,
            },
            bytes_per_s: messages_per_s * plan.size as f64,
            messages_per_s,
            emulated,
            iterations,
            verified: plan.verify,
        }
    }

    pub fn heading(plan: &Plan) -> String {
        let unit = if plan.test.is_round_trip() {
            "half a round trip"
        } else if plan.test == Test::Halo {
            "one round"
        } else {
            "one operation"
        };
        let verified = if plan.verify {
            ", every byte rewritten and checked"
        } else {
            ""
        };
        format!(
            "{}, {} to {}{verified}; times are for {unit}\n{:>10} {:>10} {:>10} {:>10} {:>10} {:>11}  {:18} Lanes",
            plan.test.name(),
            printable(&plan.send_memory.kind),
            printable(&plan.receive_memory.kind),
            "Size",
            "p50 us",
            "p99 us",
            "Mean us",
            "MB/s",
            "Messages/s",
            "Protocol",
        )
    }

    pub fn row(&self) -> String {
        let Latency { p50, p99, mean } = self.latency_us;
        format!(
            "{:>10} {p50:10.3} {p99:10.3} {mean:10.3} {:10.1} {:11.0}  {:18} {}{}",
            size(self.size),
            self.bytes_per_s / 1e6,
            self.messages_per_s,
            printable(&self.protocol),
            printable(&self.lanes.join(", ")),
            if self.emulated { "  (emulated)" } else { "" },
        )
    }
}
