//! `cargo xtask test`: every lint and test, in timed stages. A failed stage does not hide the later
//! ones, and nothing is left out silently.

mod suite;

use std::env;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{rigs, workspace};
use suite::Suite;

#[derive(clap::Args)]
pub struct Args {
    /// Only build and run this package's tests, with their rigs; no lints.
    #[arg(short, long)]
    package: Vec<String>,
    /// Only run the tests whose names contain this; no lints.
    filter: Option<String>,
}

pub fn run(args: Args) -> Result<()> {
    let sh = &workspace::shell()?;
    let everything = args.package.is_empty() && args.filter.is_none();
    let mut stages = Stages::default();
    // Downloads overlap with the compilers.
    let downloads = everything.then(|| thread::spawn(rigs::set_up_ahead));

    if everything {
        stages.run("format", || Ok(cmd!(sh, "cargo fmt --all --check").run()?));
        stages.run("clippy", || {
            Ok(cmd!(sh, "cargo clippy --workspace --all-targets -- -D warnings").run()?)
        });
        // Unlike the stages around it, this one goes without the features that tests switch on.
        stages.run("check", || Ok(cmd!(sh, "cargo check --workspace").run()?));
        stages.run("python", || lint_python(sh));
    }
    if let Some(mut suite) = stages.run("build", || Suite::build(sh, &args.package, args.filter)) {
        stages.run("rigs", || {
            _ = downloads.map(JoinHandle::join);
            suite.set_up_rigs()
        });
        stages.run("tests", || suite.run());
        stages.run("rdma guest", || suite.run_in_guest());
        stages.run("skips", || suite.report_skips(in_ci()));
    }
    if everything {
        stages.run("doc tests", || {
            Ok(cmd!(sh, "cargo test --workspace --doc --no-fail-fast").run()?)
        });
        stages.run("loom", || loom(sh));
    }
    stages.report()
}

fn in_ci() -> bool {
    env::var("CI").is_ok_and(|value| value == "true" || value == "1")
}

fn lint_python(sh: &Shell) -> Result<()> {
    let files = cmd!(sh, "find . -name target -prune -o -name '*.py' -print").read()?;
    let files: &Vec<_> = &files.lines().collect();
    if files.is_empty() {
        return Ok(());
    }
    let linters = match rigs::set_up("python-linters") {
        Err(error) if !in_ci() => {
            eprintln!("skipped ruff and mypy: {error:#}");
            return Ok(());
        }
        linters => linters?,
    };
    cmd!(sh, "{linters}/bin/ruff check --no-cache {files...}").run()?;
    let cache = workspace::target_dir()?.join("mypy");
    let mypy = cmd!(
        sh,
        "python3 -m mypy --ignore-missing-imports --cache-dir {cache} {files...}"
    );
    Ok(mypy.env("PYTHONPATH", linters).run()?)
}

/// Runs the `loom_` tests of each package that depends on loom, in a build folder of their own.
fn loom(sh: &Shell) -> Result<()> {
    let metadata = workspace::metadata()?;
    let target = workspace::target_dir()?.join("loom");
    for package in metadata["packages"].as_array().into_iter().flatten() {
        let mut dependencies = package["dependencies"].as_array().into_iter().flatten();
        if !dependencies.any(|dependency| dependency["name"] == "loom") {
            continue;
        }
        let name = package["name"].as_str().unwrap_or_default();
        let output = cmd!(
            sh,
            "cargo test -p {name} --tests --target-dir {target} loom_"
        )
        .env("RUSTFLAGS", "--cfg loom")
        .ignore_status();
        let (status, report) = suite::capture(output)?;
        print!("{report}");
        ensure!(status.success(), "{name} failed");
        ensure!(
            report.contains("loom_"),
            "{name} depends on loom but has no `loom_` test"
        );
    }
    Ok(())
}

#[derive(Default)]
struct Stages(Vec<(&'static str, Duration, Option<anyhow::Error>)>);

impl Stages {
    fn run<T>(&mut self, name: &'static str, stage: impl FnOnce() -> Result<T>) -> Option<T> {
        eprintln!("\n== {name}");
        let start = Instant::now();
        let (value, error) = match stage() {
            Ok(value) => (Some(value), None),
            Err(error) => (None, Some(error)),
        };
        self.0.push((name, start.elapsed(), error));
        value
    }

    fn report(self) -> Result<()> {
        eprintln!();
        for (name, time, error) in &self.0 {
            let outcome = error
                .as_ref()
                .map_or("ok".into(), |error| format!("FAILED: {error:#}"));
            eprintln!("{name:10} {:7.1} s  {outcome}", time.as_secs_f64());
        }
        let total: Duration = self.0.iter().map(|stage| stage.1).sum();
        eprintln!("{:10} {:7.1} s", "total", total.as_secs_f64());
        let failed = self.0.iter().filter(|stage| stage.2.is_some()).count();
        ensure!(failed == 0, "{failed} of {} stages failed", self.0.len());
        Ok(())
    }
}
