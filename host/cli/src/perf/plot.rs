//! `--plot`: a sweep as a picture.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use memlane_plot::Series;

use super::plan::Plan;
use super::report::Measurement;
use crate::Usage;

pub struct Plot {
    file: PathBuf,
    title: String,
    is_emulated: bool,
    points: Vec<(u64, f64)>,
}

fn unwritable(file: &Path) -> String {
    format!("cannot write {}", file.display())
}

impl Plot {
    /// Fails now, rather than after the sweep. An earlier picture stays until there is a new one.
    pub fn new(file: &Path, plans: &[Plan]) -> Result<Self> {
        ensure!(
            plans.iter().any(|plan| plan.size > 0),
            Usage("--plot needs a size above zero".into())
        );
        File::options()
            .append(true)
            .create(true)
            .open(file)
            .with_context(|| unwritable(file))?;
        let plan = &plans[0];
        Ok(Self {
            file: file.into(),
            title: format!(
                "{}, {} to {}",
                plan.test.name(),
                plan.send_memory.kind,
                plan.receive_memory.kind
            ),
            is_emulated: false,
            points: Vec::new(),
        })
    }

    pub fn add(&mut self, measurement: &Measurement) {
        self.is_emulated |= measurement.emulated;
        self.points
            .push((measurement.size as u64, 1.0 / measurement.messages_per_s));
    }

    pub fn write(mut self) -> Result<()> {
        self.points.sort_by_key(|point| point.0);
        let name = if self.is_emulated {
            "Memlane (emulated)"
        } else {
            "Memlane"
        };
        let lines = [Series {
            name: name.into(),
            points: self.points,
        }];
        fs::write(&self.file, memlane_plot::svg(&self.title, &lines, &lines)?)
            .with_context(|| unwritable(&self.file))
    }
}
