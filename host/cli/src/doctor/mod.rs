//! `memlane doctor`: looks for what users usually get wrong, and gives a remedy for each finding.

mod jobs;
mod limits;
mod mpi;
mod plugins;
mod rank;
mod transfers;

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use memlane::{Context, ErrorKind};
use serde::Serialize;

use crate::text::{json, printable};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object instead of a line for each finding.
    #[arg(long)]
    json: bool,
    /// Do not launch the MPI that is on the path.
    #[arg(long)]
    no_mpi: bool,
    /// Be a rank of the job that checks this MPI library.
    #[arg(long, hide = true)]
    rank_of: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Memlane works, but more slowly or in smaller jobs than it could.
    Warning,
    /// Something that is installed does not work.
    Problem,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    status: Status,
    detail: String,
    /// Absent only when all is well.
    remedy: Option<String>,
}

#[derive(Default, Serialize)]
struct Findings {
    findings: Vec<Finding>,
}

impl Findings {
    fn add(&mut self, check: &str, status: Status, detail: &str, remedy: Option<&str>) {
        let (check, detail, remedy) = (check.into(), detail.into(), remedy.map(Into::into));
        self.findings.push(Finding {
            check,
            status,
            detail,
            remedy,
        });
    }

    fn ok(&mut self, check: &str, detail: &str) {
        self.add(check, Status::Ok, detail, None);
    }

    fn warn(&mut self, check: &str, detail: &str, remedy: &str) {
        self.add(check, Status::Warning, detail, Some(remedy));
    }

    fn problem(&mut self, check: &str, detail: &str, remedy: &str) {
        self.add(check, Status::Problem, detail, Some(remedy));
    }

    fn count(&self, status: Status) -> usize {
        self.findings
            .iter()
            .filter(|finding| finding.status == status)
            .count()
    }

    fn print(&self) -> Result<()> {
        let mut out = stdout().lock();
        for Finding {
            check,
            status,
            detail,
            remedy,
        } in &self.findings
        {
            let status = match status {
                Status::Ok => "ok",
                Status::Warning => "warning",
                Status::Problem => "problem",
            };
            writeln!(out, "{status:9}{}: {}", printable(check), printable(detail))?;
            if let Some(remedy) = remedy {
                writeln!(out, "         remedy: {}", printable(remedy))?;
            }
        }
        let (problems, warnings) = (self.count(Status::Problem), self.count(Status::Warning));
        Ok(writeln!(
            out,
            "\nproblems: {problems}, warnings: {warnings}"
        )?)
    }
}

/// Fails if it found a problem; warnings do not count.
pub fn run(args: Args) -> Result<ExitCode> {
    if let Some(library) = args.rank_of {
        return rank::run(&library).map(|()| ExitCode::SUCCESS);
    }
    let mut findings = Findings::default();
    match Context::new() {
        Ok(context) => {
            transfers::check(&context, &mut findings);
            plugins::check(&context, &mut findings);
            limits::check(&context, &mut findings);
            jobs::check(&mut findings);
            if !args.no_mpi {
                mpi::check(&mut findings);
            }
        }
        Err(error) if error.kind() == ErrorKind::BadSetting => return Err(error.into()),
        Err(error) => findings.problem(
            "start-up",
            error.message(),
            "mend that plugin, or take it out of MEMLANE_TRANSPORTS",
        ),
    }
    if args.json {
        writeln!(stdout(), "{}", json(&serde_json::to_string(&findings)?))?;
    } else {
        findings.print()?;
    }
    Ok(ExitCode::from(u8::from(
        findings.count(Status::Problem) > 0,
    )))
}
