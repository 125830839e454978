//! Runs the stages of `cargo xtask test`, and keeps their times and outcomes.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

struct Stage {
    name: &'static str,
    time: Duration,
    error: Option<anyhow::Error>,
}

pub struct Stages {
    start: Instant,
    ended: Vec<Stage>,
}

impl Stages {
    pub fn new() -> Self {
        let (start, ended) = (Instant::now(), Vec::new());
        Self { start, ended }
    }

    pub fn run<T>(&mut self, name: &'static str, stage: impl FnOnce() -> Result<T>) -> Option<T> {
        eprintln!("\n== {name}");
        let start = Instant::now();
        let (value, error) = match stage() {
            Ok(value) => (Some(value), None),
            Err(error) => (None, Some(error)),
        };
        let time = start.elapsed();
        self.ended.push(Stage { name, time, error });
        value
    }

    /// Runs two series at once. The second gets only the CPU time that the first leaves idle, so it
    /// must judge no time. The first must not yield the CPU, which would lose it a whole time slice.
    pub fn overlap(
        &mut self,
        first: impl FnOnce(&mut Self),
        second: impl FnOnce(&mut Self) + Send,
    ) {
        let mut behind = Self::new();
        thread::scope(|scope| {
            scope.spawn(|| {
                // Linux lowers only this thread, and the processes that it starts.
                _ = rustix::process::nice(19);
                second(&mut behind);
            });
            first(self);
        });
        self.ended.extend(behind.ended);
    }

    pub fn report(self) -> Result<()> {
        eprintln!();
        for Stage { name, time, error } in &self.ended {
            let outcome =
                (error.as_ref()).map_or("ok".into(), |error| format!("FAILED: {error:#}"));
            eprintln!("{name:12} {:7.1} s  {outcome}", time.as_secs_f64());
        }
        eprintln!(
            "{:12} {:7.1} s",
            "elapsed",
            self.start.elapsed().as_secs_f64()
        );
        let failed = self
            .ended
            .iter()
            .filter(|stage| stage.error.is_some())
            .count();
        ensure!(
            failed == 0,
            "{failed} of {} stages failed",
            self.ended.len()
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rustix::process::getpriority_process;

    use super::*;

    #[test]
    fn a_stage_in_the_background_gives_way_and_its_failure_counts() {
        let (mut stages, before) = (Stages::new(), getpriority_process(None).unwrap());
        let mut behind = 0;
        stages.overlap(
            |stages| _ = stages.run("first", || Ok(())),
            |stages| {
                behind = getpriority_process(None).unwrap();
                stages.run::<()>("second", || anyhow::bail!("it broke"));
            },
        );
        assert_eq!((getpriority_process(None).unwrap(), behind), (before, 19));
        assert_eq!(
            stages.report().unwrap_err().to_string(),
            "1 of 2 stages failed"
        );
    }
}
