//! `memlane env`, from installations in awkward places.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{assert_fails, memlane, stdout};

/// The command is a hard link, so it must lie on the build folder's file system.
fn install(name: &[u8]) -> (TempDir, PathBuf) {
    let top = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let prefix = top.path().canonicalize().unwrap();
    let prefix = prefix.join(OsStr::from_bytes(name));
    for folder in ["bin", "lib/libfabric"] {
        fs::create_dir_all(prefix.join(folder)).unwrap();
    }
    fs::write(prefix.join("lib/libfabric/libmemlane-fi.so"), "").unwrap();
    fs::hard_link(env!("CARGO_BIN_EXE_memlane"), prefix.join("bin/memlane")).unwrap();
    (top, prefix)
}

fn env(prefix: &Path) -> Command {
    let mut command = Command::new(prefix.join("bin/memlane"));
    command.arg("env");
    command
}

#[test]
fn a_shell_gets_the_path_back_whatever_it_holds() {
    let (top, prefix) = install(b"it's \"a\"  $(echo b) `echo c`;*\\' \xff!");
    let link = top.path().join("link");
    std::os::unix::fs::symlink(prefix.join("bin/memlane"), &link).unwrap();
    let script = r#"eval "$("$0" env)" && exec printenv FI_PROVIDER_PATH"#;
    let output = Command::new("sh").args(["-c", script]).arg(link).output();
    let folder = prefix.join("lib/libfabric\n");
    assert_eq!(output.unwrap().stdout, folder.as_os_str().as_bytes());
}

#[test]
fn each_mpi_gets_its_own_variables() {
    let (_top, prefix) = install(b"plain");
    for (words, has) in [
        (&["openmpi"][..], [true, false]),
        (&["mpich"], [false, true]),
        (&[], [true, true]),
    ] {
        let text = stdout(env(&prefix).args(words));
        assert!(text.contains("export FI_PROVIDER='memlane'\n"), "{text}");
        assert_eq!(["OMPI_", "MPIR_"].map(|start| text.contains(start)), has);
    }
}

#[test]
fn a_path_that_cannot_work_is_refused_and_nothing_is_printed() {
    for name in [&b"a:b"[..], b"a\nb", b"a\x1b[2J"] {
        let (_top, prefix) = install(name);
        let output = env(&prefix).output().unwrap();
        assert_eq!(output.stdout, b"");
        assert_fails(output, 1, "move the installation");
    }
    let uninstalled = memlane("env").output().unwrap();
    assert_fails(uninstalled, 1, "libmemlane-fi.so is missing");
}
