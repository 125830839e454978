//! Charts of latency and bandwidth against message size, for `memlane perf` and the benchmarks.

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::prelude::*;

/// They stay apart in grey, and for readers who do not see red and green.
const COLOURS: [RGBColor; 3] = [
    RGBColor(0, 90, 181),
    RGBColor(230, 130, 0),
    RGBColor(150, 150, 150),
];
const FONT: &str = "sans-serif";

/// One line of a chart.
pub struct Series {
    /// Its name in the legend.
    pub name: String,
    /// Sizes in bytes, each with the seconds that one message took.
    pub points: Vec<(u64, f64)>,
}

/// A size in the largest unit that holds it exactly.
pub fn size_text(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let fits = |&(shift, _): &(u32, _)| bytes != 0 && bytes.trailing_zeros() >= shift;
    let (shift, unit) = units.into_iter().find(fits).unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}

/// An SVG picture of two charts on logarithmic axes, which leave out a size of zero.
pub fn svg(title: &str, latency: &[Series], bandwidth: &[Series]) -> Result<String> {
    let mut text = String::new();
    {
        let picture = SVGBackend::with_string(&mut text, (1000, 420)).into_drawing_area();
        picture.fill(&WHITE)?;
        let (left, right) = picture
            .titled(&legible(title), (FONT, 19))?
            .split_horizontally(500);
        chart(
            &left,
            "Time, µs (less is better)",
            latency,
            |_, seconds| seconds * 1e6,
        )?;
        chart(
            &right,
            "Bandwidth, GB/s (more is better)",
            bandwidth,
            |size, seconds| size / seconds / 1e9,
        )?;
        picture.present()?;
    }
    Ok(text)
}

/// `plotters` escapes markup, but not the characters that XML has no place for.
fn legible(text: &str) -> String {
    text.replace(
        |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'),
        "",
    )
}

fn chart(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    caption: &str,
    all: &[Series],
    value: fn(f64, f64) -> f64,
) -> Result<()> {
    let points = |series: &Series| -> Vec<(f64, f64)> {
        let points = series
            .points
            .iter()
            .filter(|&&(size, seconds)| size > 0 && seconds.is_normal());
        points
            .map(|&(size, seconds)| ((size as f64).log2(), value(size as f64, seconds)))
            .collect()
    };
    let bounds = |of: fn((f64, f64)) -> f64| {
        let values = all.iter().flat_map(points).map(of);
        values.clone().reduce(f64::min).zip(values.reduce(f64::max))
    };
    let ((first, last), (low, high)) = bounds(|point| point.0)
        .zip(bounds(|point| point.1))
        .context("there is no size above zero to draw")?;
    let ticks = (first.floor() as u32..=last.ceil() as u32)
        .filter(|power| last - first < 9.0 || power % 5 == 0);
    let sizes = (first - 0.5..last + 0.5).with_key_points(ticks.map(f64::from).collect());
    let mut chart = ChartBuilder::on(area)
        .caption(caption, (FONT, 16))
        .margin(10)
        .x_label_area_size(26)
        .y_label_area_size(52)
        .build_cartesian_2d(Sizes(sizes), (low / 3.2..high * 3.2).log_scale())?;
    chart
        .configure_mesh()
        .label_style((FONT, 15))
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .y_label_formatter(&|value| format!("{}", *value as f32))
        .draw()?;
    for (series, colour) in all
        .iter()
        .zip(COLOURS.into_iter().cycle())
        .collect::<Vec<_>>()
    {
        let line = LineSeries::new(points(series), colour.filled().stroke_width(2));
        let line = if series.points.len() < 30 {
            line.point_size(2)
        } else {
            line
        };
        chart
            .draw_series(line)?
            .label(legible(&series.name))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font((FONT, 15))
        .background_style(WHITE)
        .draw()?;
    Ok(())
}

/// An axis of the logarithms of sizes.
struct Sizes<R>(R);

impl<R: Ranged<ValueType = f64>> Ranged for Sizes<R> {
    type FormatOption = plotters::coord::ranged1d::NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, limit: (i32, i32)) -> i32 {
        self.0.map(value, limit)
    }

    fn key_points<Hint: plotters::coord::ranged1d::KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        self.0.key_points(hint)
    }

    fn range(&self) -> std::ops::Range<f64> {
        self.0.range()
    }
}

impl<R> plotters::coord::ranged1d::ValueFormatter<f64> for Sizes<R> {
    fn format(power: &f64) -> String {
        size_text(power.exp2().round() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_never_rounded() {
        assert_eq!(
            [0, 1025, 3 << 10, 1 << 30].map(size_text),
            ["0 B", "1025 B", "3 KiB", "1 GiB"]
        );
    }

    #[test]
    fn names_stay_text() {
        let lines = [Series {
            name: "<scr\0ipt\u{ffff}>\n".into(),
            points: vec![(0, 1e-7), (8, 1e-7), (1 << 20, 1e-4)],
        }];
        let text = svg("a & b\x1b\u{fffe}", &lines, &lines).unwrap();
        assert!(
            text.contains("&lt;script&gt;")
                && text.contains("a &amp; b\n")
                && text.contains("1 MiB"),
            "{text}"
        );
    }
}
