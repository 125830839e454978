//! A node of a test's own: its processes, its loopback and its name. Its processes end with it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{env, thread};

use serde_json::Value;
use tempfile::TempDir;

use crate::job::{rig, succeed, unselected};
use crate::{RING, memlane};

const SECONDS: u32 = 180;
pub const HOST: &str = "testnode";

pub struct Node {
    first: Child,
    started: Vec<Child>,
    folder: TempDir,
    /// Ranks that poll crawl when they outnumber the cores.
    _turn: MutexGuard<'static, ()>,
}

impl Node {
    pub fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let ip = rig("network-tools").join("bin/ip");
        let script = format!("hostname {HOST}; \"$0\" link set lo up; echo; exec cat");
        let mut unshare = Command::new("unshare");
        unshare.args("--net --uts --pid --fork --mount-proc --kill-child sh -ec".split(' '));
        unshare.arg(script).arg(ip);
        // It ends with its input, and so with this process.
        let mut first = (unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()).unwrap();
        let ready = BufReader::new(first.stdout.as_mut().unwrap()).read_line(&mut String::new());
        assert_eq!(ready.unwrap(), 1);
        Self {
            first,
            started: Vec::new(),
            folder: tempfile::tempdir().unwrap(),
            _turn,
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let (pid, mut command) = (self.first.id(), unselected("nsenter", SECONDS));
        command.args(["--mount", "--net", "--uts", "--target", &pid.to_string()]);
        command.arg(format!("--pid=/proc/{pid}/ns/pid_for_children"));
        command.arg(program).env_remove("MEMLANE_STATS");
        command.env("OMPI_MCA_btl", "self,sm");
        command
    }

    /// The installed command, with `first` at the start of its path.
    pub fn memlane(&self, words: &str, first: &Path) -> Command {
        let mut command = self.command(memlane());
        let path = format!("{}:{}", first.display(), env::var("PATH").unwrap());
        command.args(words.split(' ')).env("PATH", path);
        command
    }

    /// What it prints goes to the node's log.
    pub fn start(&mut self, command: &mut Command) {
        let log = File::options()
            .append(true)
            .create(true)
            .open(self.path("log"));
        let log = log.unwrap();
        command
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap());
        self.started.push(command.stderr(log).spawn().unwrap());
    }

    /// A rank of `ring.c` for each part. Words before a part's name are a command to run it with.
    pub fn start_ring(&mut self, parts: &[&str], variables: &[(&str, &str)]) {
        for (rank, part) in parts.iter().enumerate() {
            let (before, part) = part.rsplit_once(' ').unwrap_or(("", part));
            let mut command = self.command("env");
            command.args(before.split_whitespace());
            command.arg(&*RING).arg(self.folder.path()).arg(part);
            command
                .env("PMI_RANK", rank.to_string())
                .env("SLURM_JOB_ID", "1");
            command.env("PMI_SIZE", parts.len().to_string());
            self.start(command.envs(variables.iter().copied()));
        }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    pub fn inspect(&self, words: &str) -> String {
        succeed(
            self.command(memlane())
                .arg("inspect")
                .args(words.split_whitespace()),
        )
        .text
    }

    /// Takes samples until one is as wanted.
    #[track_caller]
    pub fn wait_for<T: std::fmt::Display>(
        &self,
        take: impl Fn() -> T,
        is_it: impl Fn(&T) -> bool,
    ) -> T {
        let deadline = Instant::now() + Duration::from_secs(SECONDS as u64 / 2);
        loop {
            let sample = take();
            if is_it(&sample) {
                return sample;
            }
            assert!(Instant::now() < deadline, "{sample:#}\n{}", self.log());
            thread::sleep(Duration::from_millis(100));
        }
    }

    #[track_caller]
    pub fn report_when(&self, is_it: impl Fn(&Value) -> bool) -> Value {
        self.wait_for(
            || serde_json::from_str(&self.inspect("--json --wait 1")).unwrap(),
            is_it,
        )
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        drop(self.first.stdin.take());
        for child in self.started.iter_mut().chain([&mut self.first]) {
            _ = child.wait();
        }
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    // Columns are as wide as their contents.
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    for part in parts {
        assert!(words.contains(part), "{part:?} is not in:\n{text}");
    }
}
