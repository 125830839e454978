//! The samples of a row, as a line of the table and as JSON. A ratio is the median of the ratios
//! within each round, since the machine changes between rounds by more than the rivals differ.

use serde_json::{Value, json};

use super::rows::{Row, Unit};

pub struct Outcome<'a> {
    pub row: &'a Row,
    /// Memlane's samples, then each rival's; one for each round.
    pub samples: Vec<Vec<f64>>,
    /// For each round, the seconds that a cache line took before and after each run.
    pub line_times: Vec<Vec<f64>>,
}

/// Cores that take longer than this for a cache line share no cache.
pub const FAR: f64 = 140e-9;

#[derive(Clone, Copy, PartialEq)]
enum Placement {
    Near,
    Far,
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

impl Unit {
    fn name(self) -> &'static str {
        match self {
            Self::Time => "us",
            Self::MessageRate => "messages_per_s",
            Self::Bandwidth(_) => "bytes_per_s",
            Self::Bytes => "bytes",
            Self::Instructions => "instructions",
        }
    }

    fn convert(self, figure: f64) -> f64 {
        match self {
            Self::Time => figure * 1e6,
            Self::MessageRate => 1.0 / figure,
            Self::Bandwidth(size) => size as f64 / figure,
            Self::Bytes | Self::Instructions => figure,
        }
    }

    fn show(self, figure: f64) -> String {
        let value = self.convert(figure);
        match self {
            Self::Time if value < 1.0 => format!("{:.1} ns", value * 1e3),
            Self::Time if value < 1e3 => format!("{value:.2} us"),
            Self::Time => format!("{:.2} ms", value / 1e3),
            Self::MessageRate => format!("{:.2} M/s", value / 1e6),
            Self::Bandwidth(_) => format!("{:.2} GB/s", value / 1e9),
            Self::Instructions => format!("{value:.0}"),
            Self::Bytes if value < 1e6 => format!("{:.1} KiB", value / 1024.0),
            Self::Bytes => format!("{:.2} MiB", value / f64::from(1 << 20)),
        }
    }
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

pub fn heading() -> String {
    format!(
        "{:28}{:>12}  {:14}{:>12}{:>8}  {:14}{:12}{:12}Wanted",
        "Row", "Memlane", "Against", "", "Ratio", "Range", "Near", "Far"
    )
}

impl Outcome<'_> {
    pub fn median(&self, index: usize) -> f64 {
        median(self.samples[index].iter().copied())
    }

    /// How many times as good Memlane was as the rival, in each round.
    fn ratios(&self, rival: usize) -> impl Iterator<Item = f64> {
        self.samples[1 + rival]
            .iter()
            .zip(&self.samples[0])
            .map(|(theirs, ours)| theirs / ours)
    }

    /// The median ratio of the rounds that kept to one placement, and their number.
    fn placed(&self, rival: usize, placement: Placement) -> Option<(f64, usize)> {
        let fits = |&time: &f64| (time > FAR) == (placement == Placement::Far);
        let rounds = self.ratios(rival).zip(&self.line_times);
        let kept = rounds.filter(|(_, times)| !times.is_empty() && times.iter().all(fits));
        let ratios = Vec::from_iter(kept.map(|(ratio, _)| ratio));
        (!ratios.is_empty()).then(|| (median(ratios.iter().copied()), ratios.len()))
    }

    /// The median of what Memlane's figure exceeded the rival's by, in each round.
    fn added(&self, rival: usize) -> f64 {
        let pairs = self.samples[0].iter().zip(&self.samples[1 + rival]);
        median(pairs.map(|(ours, theirs)| ours - theirs))
    }

    fn is_met(&self, rival: usize) -> Option<bool> {
        let aim = &self.row.rivals[rival];
        let by_ratio = aim
            .wanted
            .map(|wanted| median(self.ratios(rival)) >= wanted);
        by_ratio.or(aim.may_add.map(|most| self.added(rival) <= most))
    }

    pub fn lines(&self) -> String {
        let Row {
            name,
            unit,
            rivals,
            at_most,
            ..
        } = self.row;
        let mut lines = Vec::new();
        for (index, rival) in rivals.iter().enumerate() {
            let ratio = median(self.ratios(index));
            let (low, high) = self.ratios(index).fold((ratio, ratio), |(low, high), one| {
                (one.min(low), one.max(high))
            });
            let added = |most| {
                format!(
                    "adds {} of {}",
                    unit.show(self.added(index)),
                    unit.show(most)
                )
            };
            let aim =
                (rival.wanted.map(|wanted| format!("{wanted:.2}"))).or(rival.may_add.map(added));
            let wanted = aim
                .zip(self.is_met(index))
                .map(|(aim, is_met)| format!("{aim} {}", verdict(is_met)));
            let (theirs, range) = (
                unit.show(self.median(1 + index)),
                format!("{low:.2}-{high:.2}"),
            );
            let [near, far] = [Placement::Near, Placement::Far].map(|placement| {
                let placed = self.placed(index, placement);
                placed.map_or(String::new(), |(ratio, rounds)| {
                    format!("{ratio:.2} ({rounds})")
                })
            });
            lines.push(format!(
                "{:14}{theirs:>12}{ratio:8.2}  {range:14}{near:12}{far:12}{}",
                rival.label,
                wanted.unwrap_or_default()
            ));
        }
        lines.extend(at_most.map(|most| {
            format!(
                "{:14}{:>12}{:48}{}",
                "at most",
                unit.show(most),
                "",
                verdict(self.median(0) <= most)
            )
        }));
        let lines: Vec<_> = lines.iter().map(|line| line.trim_end()).collect();
        format!(
            "{name:28}{:>12}  {}",
            unit.show(self.median(0)),
            lines.join(&format!("\n{:42}", ""))
        )
    }

    pub fn to_json(&self) -> Value {
        let Row {
            name,
            unit,
            rivals,
            at_most,
            ..
        } = self.row;
        let samples = |index: usize| {
            Value::from_iter(
                self.samples[index]
                    .iter()
                    .map(|&sample| unit.convert(sample)),
            )
        };
        let against = rivals.iter().enumerate().map(|(index, rival)| {
            let ratio = median(self.ratios(index));
            let placed = |placement| {
                let placed = self.placed(index, placement);
                placed.map(|(ratio, rounds)| json!({"ratio": ratio, "rounds": rounds}))
            };
            json!({
                "name": rival.label,
                "median": unit.convert(self.median(1 + index)),
                "samples": samples(1 + index),
                "ratio": ratio,
                "near": placed(Placement::Near),
                "far": placed(Placement::Far),
                "wanted": rival.wanted,
                "added": rival.may_add.map(|_| unit.convert(self.added(index))),
                "may_add": rival.may_add.map(|most| unit.convert(most)),
                "met": self.is_met(index),
            })
        });
        json!({
            "name": name,
            "unit": unit.name(),
            "median": unit.convert(self.median(0)),
            "samples": samples(0),
            "cache_line_seconds": self.line_times,
            "at_most": at_most.map(|most| unit.convert(most)),
            "against": Value::from_iter(against),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ratio_is_the_median_of_each_rounds_own_and_placements_are_kept_apart() {
        let mut row = super::super::rows::standard().remove(0);
        row.rivals.truncate(1);
        row.rivals[0].wanted = Some(1.0);
        // The ratio of the medians would be 0.75.
        let outcome = Outcome {
            row: &row,
            samples: vec![vec![1.0, 4.0, 5.0], vec![2.0, 3.0, 10.0]],
            line_times: [[70e-9, 80e-9], [220e-9, 210e-9], [220e-9, 70e-9]]
                .map(Vec::from)
                .into(),
        };
        let rival = &outcome.to_json()["against"][0];
        assert!(rival["ratio"] == 2.0 && rival["met"] == true, "{rival}");
        assert_eq!(rival["near"], json!({"ratio": 2.0, "rounds": 1}));
        assert_eq!(rival["far"], json!({"ratio": 0.75, "rounds": 1}));
    }

    #[test]
    fn what_a_layer_adds_is_the_median_of_each_rounds_difference() {
        let mut rows = super::super::rows::standard().into_iter();
        let row = rows.find(|row| row.name == "provider_tag_lat_8").unwrap();
        // The medians differ by 10 ns, and then by 40.
        for (ours, wanted) in [
            ([180.0, 210.0, 330.0], "adds 30.0 ns of 25.0 ns MISSED"),
            ([155.0, 240.0, 320.0], "adds 20.0 ns of 25.0 ns met"),
        ] {
            let samples = [ours, [150.0, 200.0, 300.0]].map(|ns| ns.map(|ns| ns * 1e-9).to_vec());
            let outcome = Outcome {
                row: &row,
                samples: samples.to_vec(),
                line_times: Vec::new(),
            };
            assert!(outcome.lines().ends_with(wanted), "{}", outcome.lines());
        }
    }
}
