//! The sweep as a picture: Memlane and UCX against the size.

use anyhow::Result;
use memlane_plot::Series;

use super::report::Outcome;
use super::rows::Run;

/// `None` unless sizes of the sweep were measured.
pub fn svg(title: &str, outcomes: &[Outcome<'_>]) -> Result<Option<String>> {
    let lines = |name: &str| {
        let series = |(index, label): (usize, &str)| {
            let point = |outcome: &Outcome<'_>| match outcome.row.run {
                Run::Perftest(_, test)
                    if test.name == name && outcome.row.name.starts_with("sweep") =>
                {
                    Some((test.size, outcome.median(index)))
                }
                _ => None,
            };
            Series {
                name: label.into(),
                points: outcomes.iter().filter_map(point).collect(),
            }
        };
        Vec::from_iter(["Memlane", "UCX 1.22"].into_iter().enumerate().map(series))
    };
    let (latency, bandwidth) = (lines("tag_lat"), lines("tag_bw"));
    let charts = match (latency[0].points.is_empty(), bandwidth[0].points.is_empty()) {
        (true, true) => return Ok(None),
        (false, false) => (&latency, &bandwidth),
        (false, true) => (&latency, &latency),
        (true, false) => (&bandwidth, &bandwidth),
    };
    memlane_plot::svg(title, charts.0, charts.1).map(Some)
}
