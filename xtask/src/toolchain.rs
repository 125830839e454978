//! The compilers that build the tree: the machine's own, or those for the oldest glibc that the packages serve.

use std::env::{self, consts::ARCH};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

use crate::rigs;

/// That of RHEL 8.
pub const OLDEST_GLIBC: &str = "2.28";
pub const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];

/// The default is the machine's own.
#[derive(Default)]
pub struct Toolchain {
    /// A C compiler that has the oldest glibc, with its architecture.
    gcc: Option<(PathBuf, String)>,
    /// Where a Rust for another architecture is, if the machine's lacks that.
    rust: Option<PathBuf>,
    /// What runs that architecture's programs here.
    emulator: Vec<OsString>,
}

fn triple(architecture: &str) -> String {
    format!("{architecture}-unknown-linux-gnu")
}

impl Toolchain {
    pub fn portable(sh: &Shell, architecture: &str) -> Result<Self> {
        let rig = rigs::set_up(&format!("gcc-{}", architecture.replace('_', "-")))?;
        let name = format!("{architecture}-conda-linux-gnu");
        let mut toolchain = Self {
            gcc: Some((rig.join(format!("bin/{name}-gcc")), architecture.into())),
            ..Self::default()
        };
        if let Some(target) = toolchain.other_target() {
            let libraries = cmd!(sh, "rustc --print target-libdir --target {target}").read()?;
            if !Path::new(&libraries).exists() {
                toolchain.rust = Some(rigs::set_up("oldest-rust")?);
            }
            let libgcc = toolchain
                .cc(sh)
                .arg("-print-file-name=libgcc_s.so.1")
                .read()?;
            let mut path = OsString::from("LD_LIBRARY_PATH=");
            path.push(Path::new(&libgcc).with_file_name(""));
            toolchain.emulator = vec![
                (rigs::set_up("qemu-user")?.join(format!("bin/qemu-{architecture}"))).into(),
                "-L".into(),
                rig.join(&name).join("sysroot").into(),
                "-E".into(),
                path,
            ];
        }
        Ok(toolchain)
    }

    pub fn is_portable(&self) -> bool {
        self.gcc.is_some()
    }

    pub fn architecture(&self) -> &str {
        self.gcc.as_ref().map_or(ARCH, |gcc| &gcc.1)
    }

    /// Rust's name for the architecture, unless that is this machine's.
    pub fn other_target(&self) -> Option<String> {
        (self.architecture() != ARCH).then(|| triple(self.architecture()))
    }

    pub fn cargo_build<'a>(&self, sh: &'a Shell) -> Cmd<'a> {
        let mut cargo = match &self.rust {
            Some(rust) => cmd!(sh, "{rust}/bin/cargo build").env("RUSTC", rust.join("bin/rustc")),
            None => cmd!(sh, "cargo build"),
        };
        if let Some((gcc, architecture)) = &self.gcc {
            let name = triple(architecture).replace('-', "_");
            let linker = format!("CARGO_TARGET_{}_LINKER", name.to_uppercase());
            cargo = cargo.env(linker, gcc).env(format!("CC_{name}"), gcc);
        }
        cargo.args(self.other_target().map(|it| format!("--target={it}")))
    }

    pub fn cc<'a>(&self, sh: &'a Shell) -> Cmd<'a> {
        if let Some((gcc, _)) = &self.gcc {
            return sh.cmd(gcc);
        }
        let words = env::var("CC").unwrap_or_default();
        let mut words = words.split_whitespace();
        sh.cmd(words.next().unwrap_or("cc")).args(words)
    }

    /// A program that it has built.
    pub fn program<'a>(&self, sh: &'a Shell, program: &Path) -> Cmd<'a> {
        match self.emulator.split_first() {
            Some((emulator, options)) => sh.cmd(emulator).args(options).arg(program),
            None => sh.cmd(program),
        }
    }
}
