//! Finds out whether a command's MPI has a UCX layer, or only one for libfabric.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::Via;

const LAUNCHERS: [&str; 4] = ["mpirun", "mpiexec", "oshrun", "orterun"];

fn is_program(path: &Path) -> bool {
    (path.metadata()).is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
}

pub fn locate(word: &OsStr) -> Option<PathBuf> {
    let folders = env::var_os("PATH").unwrap_or_default();
    // A launcher also looks in the current folder.
    let mut places = env::split_paths(&folders)
        .map(|folder| folder.join(word))
        .chain([Path::new(".").join(word)]);
    match word.as_encoded_bytes().contains(&b'/') {
        true => Some(word.into()).filter(|path: &PathBuf| is_program(path)),
        false => places.find(|path| is_program(path)),
    }
}

/// What a command's output says, by the first of two marks that it has.
fn verdict(command: &mut Command, [ucx, libfabric]: [&str; 2]) -> Option<Via> {
    let output = command
        .stdin(Stdio::null())
        .env_remove("LD_PRELOAD")
        .output()
        .ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    (text.contains(ucx).then_some(Via::Ucp)).or(text.contains(libfabric).then_some(Via::Libfabric))
}

/// `ldd` loads a program's libraries, and runs neither.
fn by_libraries(program: &Path) -> Option<Via> {
    verdict(
        Command::new("ldd").arg(program),
        ["libucp.so", "libfabric.so"],
    )
}

/// Asks the tool that was installed beside a launcher. Debian's have a suffix, such as `.mpich`.
fn by_launcher(launcher: &Path) -> Option<Via> {
    let real = launcher.canonicalize().ok()?;
    let name = real.file_name()?.to_string_lossy();
    match name.contains("hydra") || name.contains("mpich") {
        true => by_libraries(&real.with_file_name("mpichversion")),
        false => verdict(
            Command::new(real.with_file_name("ompi_info")).arg("--parsable"),
            ["mca:pml:ucx", "mca:mtl:ofi"],
        ),
    }
}

pub(super) fn way(command: &[OsString]) -> Via {
    let programs = Vec::from_iter(command.iter().filter_map(|word| locate(word)));
    let is_launcher = |path: &&PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        LAUNCHERS.iter().any(|launcher| name.starts_with(launcher))
    };
    // The programs know best. A script or an interpreter uses the MPI that starts it, or that on the path.
    (programs.iter().find_map(|program| by_libraries(program)))
        .or_else(|| {
            let named = programs.iter().find(is_launcher).cloned();
            by_launcher(&named.or_else(|| locate("mpiexec".as_ref()))?)
        })
        .unwrap_or(Via::Ucp)
}
