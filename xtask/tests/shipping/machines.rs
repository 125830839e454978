//! The packages on the oldest system that they serve, and on the other architecture.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::builds::{NAME, shell, shipped};
use crate::{gcc, output, rig, run};

const OLDEST_GLIBC: [u32; 2] = [2, 28];

/// The tarball's tree, and beside it the Debian package's.
fn unpack(architecture: &str, debian: &str, into: &Path) -> PathBuf {
    let (dist, name) = (
        shipped().home.join("dist"),
        format!("{NAME}-{architecture}-linux"),
    );
    let script = format!(
        r#"tar -xf "$DIST/{name}.tar.gz"; ar x "$DIST"/memlane_*_{debian}.deb; tar -xf data.tar.gz; tar -xf control.tar.gz"#
    );
    output(shell(into, &script).env("DIST", dist));
    into.join(name)
}

/// No file asks for a newer glibc, or for a folder of the machine that built it.
fn check_symbols(folder: &Path) {
    let script = r"find . -type f \( -path '*/bin/*' -o -name '*.so*' \) -exec readelf --dynamic --version-info --wide {} +";
    let listing = output(&mut shell(folder, script));
    let versions = (listing.split_whitespace()).filter_map(|word| word.strip_prefix("GLIBC_"));
    let numbers = |version: &str| Vec::from_iter(version.split('.').map(|it| it.parse().unwrap()));
    let newest = BTreeSet::<Vec<u32>>::from_iter(versions.map(numbers)).pop_last();
    assert!(
        newest.as_ref().unwrap()[..] <= OLDEST_GLIBC[..],
        "{newest:?}"
    );
    assert!(
        listing.matches("\nFile: ").count() >= 24 && !listing.contains("PATH)"),
        "{listing}"
    );
    let control = std::fs::read_to_string(folder.join("control")).unwrap();
    assert!(control.contains("libc6 (>= 2.28)"), "{control}");
}

/// The command on an emulated CPU, with glibc 2.28 itself.
fn emulated(architecture: &str, prefix: &Path, lane: &str) -> Command {
    let system = gcc(architecture).ancestors().nth(2).unwrap().to_owned();
    let system = system.join(format!("{architecture}-conda-linux-gnu"));
    let mut qemu = run(rig("qemu-user", &format!("qemu-{architecture}")));
    let libgcc = output(run(gcc(architecture)).arg("-print-file-name=libgcc_s.so.1"));
    let folders = [
        system.join("sysroot/lib64"),
        Path::new(&libgcc).with_file_name(""),
    ];
    let libraries = format!(
        "LD_LIBRARY_PATH={}",
        std::env::join_paths(folders).unwrap().display()
    );
    qemu.arg("-L")
        .arg(system.join("sysroot"))
        .args(["-E", &libraries]);
    qemu.arg(prefix.join("bin/memlane"))
        .env("MEMLANE_TRANSPORTS", lane);
    qemu
}

fn works_with_the_oldest_glibc(architecture: &str, debian: &str) {
    let folder = tempfile::tempdir().unwrap();
    let prefix = unpack(architecture, debian, folder.path());
    check_symbols(folder.path());
    for lane in ["shm", "tcp"] {
        // An emulated program cannot start another, as `--pair` would.
        let mut server = emulated(architecture, &prefix, lane);
        server.args("perf --bind 127.0.0.1 -p 0".split(' '));
        let mut server = server.stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(server.stderr.take().unwrap()).lines();
        let first = lines.next().unwrap().unwrap();
        let mut numbers = first.rsplit(|c: char| !c.is_ascii_digit());
        let port = numbers.find(|it| !it.is_empty()).expect(&first);
        let mut client = emulated(architecture, &prefix, lane);
        client.args("perf 127.0.0.1 -t tag_bw -s 8,1M -n 8 -w 0 --verify --json -p".split(' '));
        let sent = client.arg(port).output().unwrap();
        if !sent.status.success() {
            let server = rustix::process::Pid::from_child(&server);
            _ = rustix::process::kill_process(server, rustix::process::Signal::TERM);
        }
        assert!(
            server.wait().unwrap().success() && sent.status.success(),
            "{first}: {sent:?}"
        );
        let rows = serde_json::Deserializer::from_slice(&sent.stdout).into_iter();
        let is_good = |row: &serde_json::Value| {
            row["verified"] == true && row["lanes"].to_string().contains(lane)
        };
        assert_eq!(
            rows.map(Result::unwrap).filter(is_good).count(),
            2,
            "{sent:?}"
        );
    }
}

#[test]
#[ignore = "rig: git, gcc-x86-64, qemu-user"]
fn the_x86_64_packages_work_with_the_oldest_glibc() {
    works_with_the_oldest_glibc("x86_64", "amd64");
}

#[test]
#[ignore = "rig: git, gcc-aarch64, qemu-user, oldest-rust"]
fn the_aarch64_packages_work_with_the_oldest_glibc() {
    works_with_the_oldest_glibc("aarch64", "arm64");
}
