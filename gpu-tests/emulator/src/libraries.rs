//! Makes the vendors' libraries. Each has its real file name, SONAME and symbols, and every symbol
//! is one jump into the driver's library, which holds all the state.

use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

pub const DRIVER: &str = "libgpu_emulator.so";
const HSA: &str = "libhsa-runtime64.so.1";

/// Symbols that came with a later ROCm than the oldest, and their first major versions.
const ADDED: [(&str, u32); 10] = [
    ("hipLaunchHostFunc", 6),
    ("hipPointerSetAttribute", 6),
    ("hipStreamGetDevice", 6),
    ("hipStreamBatchMemOp", 7),
    ("hsa_amd_portable_export_dmabuf", 6),
    ("hsa_amd_portable_close_dmabuf", 6),
    ("hsa_amd_vmem_retain_alloc_handle", 6),
    ("hsa_amd_vmem_export_shareable_handle", 6),
    ("hsa_amd_vmem_handle_release", 6),
    ("hipMemGetHandleForAddressRange", 7),
];

#[derive(Clone, Debug, Default, Hash)]
pub struct Selection {
    pub rocm_version: Option<u32>,
    pub gdrcopy: bool,
    pub hidden: Vec<String>,
    pub driver: Option<PathBuf>,
}

impl Selection {
    pub fn vendor(&self) -> String {
        self.rocm_version
            .map_or("cuda".into(), |version| format!("rocm{version}"))
    }

    /// File names, each with the prefix of its symbols, dependencies first.
    fn files(&self) -> Vec<(String, &'static str)> {
        let mut files = match self.rocm_version {
            None => vec![
                ("libcuda.so.1".into(), "cu"),
                ("libnvidia-ml.so.1".into(), "nvml"),
            ],
            Some(major) => vec![
                (HSA.into(), "hsa_"),
                (format!("libamdhip64.so.{major}"), "hip"),
            ],
        };
        files.extend(self.gdrcopy.then(|| ("libgdrapi.so.2".into(), "gdr_")));
        files
    }

    fn shows(&self, symbol: &str) -> bool {
        let too_new =
            |&(name, since): &(&str, u32)| name == symbol && self.rocm_version < Some(since);
        !ADDED.iter().any(too_new) && !self.hidden.iter().any(|hidden| hidden == symbol)
    }

    pub fn lay_out(&self) -> PathBuf {
        let driver = self.driver.clone().unwrap_or_else(find_driver);
        let mut hasher = DefaultHasher::new();
        let built = fs::metadata(&driver).and_then(|file| file.modified());
        (self, &driver, built.expect("the driver's library")).hash(&mut hasher);
        let parent = driver.with_file_name("emulated");
        let folder = parent.join(format!("{}-{:016x}", self.vendor(), hasher.finish()));
        if folder.exists() {
            return folder;
        }

        fs::create_dir_all(&parent).expect("a writable build folder");
        let draft = tempfile::tempdir_in(parent).expect("a writable build folder");
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o755)).expect("our own folder");
        symlink(&driver, draft.path().join(DRIVER)).expect("our own folder");
        let listing = output(
            Command::new("nm")
                .args(["-D", "--defined-only"])
                .arg(&driver),
        );
        let symbols = listing
            .lines()
            .filter_map(|line| Some(line.split_once(" emulated_")?.1));
        let symbols: Vec<_> = symbols.collect();
        for hidden in &self.hidden {
            assert!(
                symbols.contains(&hidden.as_str()),
                "there is no {hidden} to hide"
            );
        }
        for (file, prefix) in self.files() {
            let own = symbols
                .iter()
                .filter(|s| s.starts_with(prefix) && self.shows(s));
            link(draft.path(), &folder, &file, &self.source(own));
        }
        // Whoever renames first wins; the other's draft is dropped.
        let renamed = fs::rename(&draft, &folder);
        assert!(folder.exists(), "cannot create {folder:?}: {renamed:?}");
        folder
    }

    fn source<'a>(&self, symbols: impl Iterator<Item = &'a &'a str>) -> String {
        let mut source = format!(
            "void gpu_emulator_identify(unsigned);\n\
             __attribute__((constructor)) static void identify(void) {{ gpu_emulator_identify({}); }}\n",
            self.rocm_version.unwrap_or(0)
        );
        let (jump, table) = if cfg!(target_arch = "x86_64") {
            ("jmp", "@PLT")
        } else {
            ("b", "")
        };
        for name in symbols {
            let _ = writeln!(
                source,
                r#"__asm__(".text; .balign 16; .globl {name}; .type {name}, %function; {name}: {jump} emulated_{name}{table}");"#
            );
        }
        source
    }
}

/// Links `file` in `draft`, to be used from `folder`.
fn link(draft: &Path, folder: &Path, file: &str, source: &str) {
    let path = draft.join("source.c");
    fs::write(&path, source).expect("our own folder");
    let mut cc = Command::new("cc");
    cc.current_dir(draft)
        .args([
            "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "source.c", "-o", file,
        ])
        .args([
            &format!("-Wl,-soname,{file},-z,nodelete,--no-as-needed"),
            "-L.",
            "-lgpu_emulator",
        ])
        .args(["-Xlinker", "-rpath", "-Xlinker"])
        .arg(folder);
    if file.starts_with("libamdhip64") {
        cc.arg(format!("-l:{HSA}"));
    }
    output(&mut cc);
    fs::remove_file(path).expect("our own file");
}

fn output(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {errors}");
    String::from_utf8_lossy(&output.stdout).into()
}

/// Cargo leaves the library in `deps`, which holds test programs and lies beside commands.
fn find_driver() -> PathBuf {
    let program = env::current_exe().expect("this program's path");
    (program.ancestors().skip(1).take(2))
        .map(|folder| folder.join("deps").join(DRIVER))
        .find(|library| library.exists())
        .unwrap_or_else(|| panic!("no {DRIVER}; run `cargo build -p memlane-emulator-driver`"))
}
