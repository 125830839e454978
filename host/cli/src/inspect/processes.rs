//! Finds this user's Memlane processes in `/proc`, and asks their workers for reports. It reads nothing
//! there that could wait for a process that does not answer.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use memlane::inspect::{FILE, Identity, Report};

const POLL: Duration = Duration::from_millis(5);
/// How long a process's other workers get once one has answered. Some are seldom used.
const GRACE: Duration = Duration::from_millis(150);
const LONGEST_REPORT: u64 = 64 << 20;

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// A worker has answered.
    Inside,
    Outside,
    Stopped,
    Ended,
}

pub struct Worker {
    /// Its file is opened for each read, since a node may have more workers than this has descriptors.
    path: PathBuf,
    pub report: Report,
    /// The report is the answer to the last question.
    pub has_answered: bool,
}

pub struct Process {
    pub pid: u32,
    pub command: String,
    /// There is at least one.
    pub workers: Vec<Worker>,
}

fn folder(pid: u32) -> PathBuf {
    format!("/proc/{pid}").into()
}

fn status(pid: u32, field: &str) -> Option<String> {
    let text = fs::read(folder(pid).join("status")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let value = (text.lines()).find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(value.trim().into())
}

fn is_report(path: &Path) -> bool {
    fs::read_link(path).is_ok_and(|name| name == Path::new(&format!("/memfd:{FILE} (deleted)")))
}

/// Opens a process's descriptor if it `is_it`, which is asked of the very file, before that is opened for
/// use. The number may have passed to a file or a device of the application.
fn open(path: &Path, is_for_writing: bool, is_it: impl Fn(&Path) -> bool) -> Option<File> {
    use std::os::fd::AsRawFd;
    let mut options = File::options();
    let place = options
        .read(true)
        .custom_flags(libc::O_PATH)
        .open(path)
        .ok()?;
    let held = PathBuf::from(format!("/proc/self/fd/{}", place.as_raw_fd()));
    (options.read(!is_for_writing).write(is_for_writing)).custom_flags(libc::O_NONBLOCK);
    is_it(&held).then(|| options.open(&held).ok())?
}

fn read(path: &Path) -> Result<Report> {
    let file = open(path, false, is_report).ok_or(anyhow!("its worker has ended"))?;
    let mut bytes = vec![0; file.metadata()?.len().min(LONGEST_REPORT) as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(Report::from_bytes(&bytes)?)
}

impl Process {
    /// Reads the reports that are there, and so disturbs nothing.
    pub fn find(pid: u32) -> Result<Self> {
        let descriptors = fs::read_dir(folder(pid).join("fd"));
        let paths = match descriptors.as_ref().map_err(io::Error::kind) {
            Err(io::ErrorKind::NotFound) => bail!("there is no process {pid}"),
            Err(io::ErrorKind::PermissionDenied) => bail!(
                "process {pid} belongs to another user, or does not let itself be debugged; ask as its user"
            ),
            _ => descriptors?.flatten().map(|entry| entry.path()),
        };
        let own_pid = status(pid, "NSpid").and_then(|all| all.rsplit('\t').next()?.parse().ok());
        let (mut workers, mut failure) = (Vec::new(), None);
        for path in paths.filter(|path| is_report(path)) {
            // It may be being rewritten.
            let report = read(&path).or_else(|_| {
                thread::sleep(4 * POLL);
                read(&path)
            });
            match report {
                Ok(report) if report.process.pid() == own_pid.unwrap_or(pid) => {
                    workers.push(Worker {
                        path,
                        report,
                        has_answered: false,
                    })
                }
                // A forked child has its parent's.
                Ok(_) => {}
                Err(error) => failure = Some(error),
            }
        }
        if let Some(error) = failure.filter(|_| workers.is_empty()) {
            return Err(error.context(format!("cannot inspect process {pid}")));
        }
        ensure!(
            !workers.is_empty(),
            "process {pid} has no Memlane worker that can be inspected; `memlane inspect` lists those that have"
        );
        let command = status(pid, "Name").unwrap_or_default();
        Ok(Self {
            pid,
            command,
            workers,
        })
    }

    /// By job and rank.
    pub fn find_all() -> Result<Vec<Self>> {
        let user = rustix::process::geteuid().as_raw();
        let entries = fs::read_dir("/proc")?.flatten();
        let mut all: Vec<_> = entries
            .filter(|entry| entry.metadata().is_ok_and(|it| it.uid() == user))
            .filter_map(|entry| Self::find(entry.file_name().to_str()?.parse().ok()?).ok())
            .collect();
        all.sort_by_key(|process| (process.job(), process.identity().rank(), process.pid));
        Ok(all)
    }

    pub fn identity(&self) -> &Identity {
        &self.workers[0].report.process
    }

    pub fn job(&self) -> Option<u64> {
        self.workers[0].report.job
    }

    pub fn name(&self) -> String {
        match self.identity().rank() {
            Some(rank) => format!("rank {rank} (pid {})", self.pid),
            None => format!("pid {}", self.pid),
        }
    }

    pub fn network_namespace(&self) -> Option<PathBuf> {
        fs::read_link(folder(self.pid).join("ns/net")).ok()
    }

    /// Its libraries, among other things. This may wait, so it is for a process that has answered.
    pub fn mappings(&self) -> String {
        String::from_utf8_lossy(&fs::read(folder(self.pid).join("maps")).unwrap_or_default()).into()
    }

    pub fn answers(&self) -> impl Iterator<Item = &Report> {
        let answered = self.workers.iter().filter(|worker| worker.has_answered);
        answered.map(|worker| &worker.report)
    }

    pub fn state(&self) -> State {
        if self.answers().next().is_some() {
            return State::Inside;
        }
        match status(self.pid, "State").and_then(|state| state.chars().next()) {
            Some('T' | 't') => State::Stopped,
            None | Some('Z' | 'X') => State::Ended,
            _ => State::Outside,
        }
    }
}

impl Worker {
    fn ask(&mut self, pid: u32) {
        self.has_answered = false;
        self.refresh();
        let (number, inode) = self.report.doorbell;
        let name = PathBuf::from(format!("pipe:[{inode}]"));
        let is_it = |path: &Path| fs::read_link(path).is_ok_and(|it| it == name);
        if let Some(mut doorbell) = open(&folder(pid).join(format!("fd/{number}")), true, is_it) {
            // A pipe that is full asks too.
            let _ = doorbell.write(&[0]);
        }
    }

    /// Whether there was a newer report.
    fn refresh(&mut self) -> bool {
        let is_newer =
            |new: &Report| new.worker == self.report.worker && new.serial > self.report.serial;
        let newer = read(&self.path).ok().filter(is_newer);
        newer.map(|report| self.report = report).is_some()
    }
}

/// Asks them all at once, and waits at most `patience` for their answers.
pub fn ask<'a>(processes: impl IntoIterator<Item = &'a mut Process>, patience: Duration) {
    let start = Instant::now();
    let mut waiting = Vec::from_iter(processes.into_iter().map(|process| (process, patience)));
    for (process, _) in &mut waiting {
        (process.workers.iter_mut()).for_each(|worker| worker.ask(process.pid));
    }
    while !waiting.is_empty() {
        thread::sleep(POLL);
        let passed = start.elapsed();
        waiting.retain_mut(|(process, limit)| {
            for worker in process.workers.iter_mut().filter(|it| !it.has_answered) {
                worker.has_answered = worker.refresh();
            }
            match process.state() {
                State::Inside => *limit = (*limit).min(passed + GRACE),
                State::Outside => {}
                State::Stopped | State::Ended => return false,
            }
            passed < *limit && process.answers().count() < process.workers.len()
        });
    }
}
