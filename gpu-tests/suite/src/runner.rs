//! Runs each case in fresh processes of this program, under a time limit. A case passes only if all
//! its processes exit with zero and print nothing but the suite's own notes.

use std::io::{Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use crate::cases::{self, Case};
use crate::gpu::Vendor;
use crate::rank::Rank;

/// The exit code of a process whose case cannot run here. What it printed is the reason.
pub const SKIPPED: i32 = 77;
/// Starts a line that a case prints on purpose.
pub const NOTE: &str = "note: ";

/// In a case's process: `CASE RANK`.
const ROLE: &str = "GPU_SUITE_ROLE";
const USAGE: &str =
    "usage: gpu-suite cuda|rocm [--jobs N] [--time-limit SECONDS] [PART_OF_NAME...]";

struct Options {
    vendor: Vendor,
    jobs: usize,
    time_limit: Duration,
    filters: Vec<String>,
}

impl Options {
    fn parse(mut arguments: impl Iterator<Item = String>) -> Option<Self> {
        let mut options = Self {
            vendor: Vendor::named(&arguments.next()?)?,
            jobs: 1,
            time_limit: Duration::from_secs(240),
            filters: Vec::new(),
        };
        while let Some(argument) = arguments.next() {
            let mut number = || arguments.next()?.parse().ok().filter(|&number| number > 0);
            match argument.as_str() {
                "--jobs" => options.jobs = number()?,
                "--time-limit" => options.time_limit = Duration::from_secs(number()? as u64),
                flag if flag.starts_with('-') => return None,
                _ => options.filters.push(argument),
            }
        }
        Some(options)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Passed,
    Skipped,
    Failed,
}

/// The whole program.
pub fn main() -> ExitCode {
    let Some(options) = Options::parse(env::args().skip(1)) else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    if let Ok(role) = env::var(ROLE) {
        let (name, index) = role.split_once(' ').expect("a case and a rank");
        let case = cases::all().find(|case| case.name == name).expect("a case");
        (case.run)(&mut Rank::new(
            options.vendor,
            index.parse().expect("a rank"),
        ));
        return ExitCode::SUCCESS;
    }
    let filters = &options.filters;
    let wanted =
        |case: &&Case| filters.is_empty() || filters.iter().any(|part| case.name.contains(part));
    let waiting = Mutex::new(cases::all().filter(wanted));
    let verdicts = Mutex::new(Vec::new());
    let next = || waiting.lock().expect("no runner panics").next();
    thread::scope(|scope| {
        for _ in 0..options.jobs {
            scope.spawn(|| {
                while let Some(case) = next() {
                    let verdict = run(case, &options);
                    verdicts.lock().expect("no runner panics").push(verdict);
                }
            });
        }
    });
    let verdicts = verdicts.into_inner().expect("no runner panics");
    let [passed, skipped, failed] = [Verdict::Passed, Verdict::Skipped, Verdict::Failed]
        .map(|kind| verdicts.iter().filter(|&&verdict| verdict == kind).count());
    println!("{passed} passed, {skipped} skipped, {failed} failed");
    ExitCode::from(u8::from(failed > 0 || verdicts.is_empty()))
}

fn run(case: &Case, options: &Options) -> Verdict {
    let start = Instant::now();
    let sockets: [UnixStream; 2] = UnixStream::pair().expect("a socket pair").into();
    let spawn = |(index, socket): (usize, UnixStream)| {
        let output = tempfile::tempfile().expect("a temporary file");
        let writer = || Stdio::from(output.try_clone().expect("a descriptor"));
        let child = Command::new(env::current_exe().expect("this program's path"))
            .arg(options.vendor.name())
            .env(ROLE, format!("{} {index}", case.name))
            .stdin(OwnedFd::from(socket))
            .stdout(writer())
            .stderr(writer())
            .spawn();
        (child.expect("this program"), output)
    };
    let ranks = sockets.into_iter().take(case.processes).enumerate();
    let (mut children, outputs): (Vec<_>, Vec<_>) = ranks.map(spawn).unzip();
    let statuses = wait(&mut children, start + options.time_limit);
    let outputs: Vec<_> = outputs.into_iter().map(contents).collect();

    let skipper = statuses
        .iter()
        .position(|status| status.is_some_and(|status| status.code() == Some(SKIPPED)));
    if let Some(index) = skipper {
        println!("skipped {}: {}", case.name, outputs[index].trim());
        return Verdict::Skipped;
    }
    let mut lines = outputs.iter().flat_map(|output| output.lines());
    let passed = statuses
        .iter()
        .all(|status| status.is_some_and(|status| status.success()))
        && lines.all(|line| line.starts_with(NOTE));
    let word = if passed { "ok     " } else { "FAILED " };
    let mut report = format!("{word} {} ({:.1?})\n", case.name, start.elapsed());
    for (index, (status, output)) in statuses.iter().zip(&outputs).enumerate() {
        if !passed {
            let end = status.map_or("was stopped".into(), |status| {
                format!("ended with {status}")
            });
            report += &format!("  rank {index} {end}\n");
        }
        report.extend(
            output
                .lines()
                .filter(|line| !line.is_empty())
                .map(|line| format!("    {line}\n")),
        );
    }
    print!("{report}");
    if passed {
        Verdict::Passed
    } else {
        Verdict::Failed
    }
}

/// How each child ended; `None` for one that was stopped, at the deadline or after another failed.
fn wait(children: &mut [Child], mut deadline: Instant) -> Vec<Option<ExitStatus>> {
    loop {
        let poll = |child: &mut Child| child.try_wait().expect("our own child");
        let statuses: Vec<_> = children.iter_mut().map(poll).collect();
        if statuses.iter().flatten().any(|status| !status.success()) {
            deadline = deadline.min(Instant::now() + Duration::from_secs(1));
        }
        if statuses.iter().all(Option::is_some) || Instant::now() > deadline {
            for child in children {
                _ = child.kill();
                _ = child.wait();
            }
            return statuses;
        }
        thread::sleep(Duration::from_millis(5));
    }
}

fn contents(mut file: fs::File) -> String {
    let mut bytes = Vec::new();
    file.rewind()
        .and_then(|()| file.read_to_end(&mut bytes))
        .expect("our own file");
    String::from_utf8_lossy(&bytes).into_owned()
}
