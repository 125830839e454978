//! Memlane as it reaches its users: by each way of `docs/install.md`, with the source and the build
//! folder gone.
//!
//! Every test names a rig, so that all run in one process and share its builds.

mod builds;
mod cargo;
mod compilers;
mod machines;
mod packages;

use std::env;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn rig_folder(name: &str) -> Option<PathBuf> {
    let name = name.to_uppercase().replace('-', "_");
    env::var_os(format!("TEST_RIG_{name}")).map(PathBuf::from)
}

/// A program of a rig.
fn rig(name: &str, program: &str) -> PathBuf {
    let folder = rig_folder(name).expect("run this with `cargo xtask test`");
    folder.join("bin").join(program)
}

/// The compiler that has the oldest glibc.
fn gcc(architecture: &str) -> PathBuf {
    let program = format!("{architecture}-conda-linux-gnu-gcc");
    rig(&format!("gcc-{architecture}"), &program)
}

/// A program under a time limit, on loopback, and without what Cargo tells a test.
fn run(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("timeout");
    for (name, _) in env::vars_os() {
        let prefixes = [
            "MEMLANE_",
            "CARGO_PKG_",
            "CARGO_MANIFEST_",
            "OUT_DIR",
            "LD_LIBRARY_PATH",
            "DESTDIR",
            "GIT_",
        ];
        if prefixes
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            command.env_remove(name);
        }
    }
    command.args(["--kill-after=5", "3000"]).arg(program);
    let trials = Path::new(env!("CARGO_TARGET_TMPDIR")).join("trials");
    command
        .env("MEMLANE_NET_DEVICES", "lo")
        .env("MEMLANE_TRIAL_CACHE", trials);
    command
}

#[track_caller]
fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [text, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{text}{errors}",
        output.status
    );
    text.into()
}

/// Runs two of the example programs, and returns what the server heard.
#[track_caller]
fn greeting(server: &mut Command, client: &mut Command) -> String {
    let mut server = server.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let first = lines.next().expect("the server has not started");
    let sent = client.args(first.rsplit(' ').next()).output().unwrap();
    if !sent.status.success() {
        let server = rustix::process::Pid::from_child(&server);
        rustix::process::kill_process(server, rustix::process::Signal::TERM).unwrap();
    }
    let heard = lines.next();
    assert!(
        server.wait().unwrap().success() && sent.status.success(),
        "{client:?}: {sent:?}"
    );
    heard.unwrap()
}

/// Runs verified traffic between two processes, and checks which lane carried it.
#[track_caller]
fn carries(memlane: &mut Command, memory: &str, lane: &str) {
    memlane.args("perf --pair -t tag_bw -s 1M -n 8 -w 0 --verify --json -m".split(' '));
    let row: serde_json::Value = serde_json::from_str(&output(memlane.arg(memory))).unwrap();
    assert!(
        row["verified"] == true && row["lanes"].to_string().contains(lane),
        "{row}"
    );
}
