//! An installed tree made of this build's files, and the ways in which tests use it.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use serde_json::Value;
use tempfile::TempDir;

const COMMAND: &str = env!("CARGO_BIN_EXE_memlane");

pub struct Site(TempDir);

/// A path in the repository.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

/// One of Memlane's own plugins, which Cargo leaves beside this test.
pub fn built(name: &str) -> PathBuf {
    env::current_exe()
        .unwrap()
        .with_file_name(format!("libmemlane_{name}.so"))
}

/// Another process writes the copy, so that no thread's child inherits it open, which would make
/// running it fail.
fn link_or_copy(from: &Path, to: &Path) {
    if fs::hard_link(from, to).is_err() {
        succeed(Command::new("cp").args([from, to]));
    }
}

pub fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

#[track_caller]
pub fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{command:?}: {}\n{}",
        output.status,
        text(&output)
    );
    output
}

pub fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into()
}

#[track_caller]
pub fn json(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", text(output)))
}

/// The plugin must have this state in the output of `info --json`, and `reason` in its reason.
#[track_caller]
pub fn expect(info: &Output, name: &str, state: &str, reason: &str) -> Value {
    let all = json(info);
    let plugin = all["plugins"]
        .as_array()
        .unwrap()
        .iter()
        .find(|p| p["name"] == name);
    let plugin = plugin.unwrap_or_else(|| panic!("no {name} in {all}"));
    let given = plugin["reason"].as_str().unwrap_or_default();
    assert!(
        plugin["state"] == state && given.contains(reason),
        "{plugin}"
    );
    assert!(!reason.is_empty() || given.is_empty(), "{plugin}");
    plugin.clone()
}

impl Site {
    /// `bin/memlane`, and these of Memlane's own plugins in `lib/memlane`.
    pub fn new(plugins: &[&str]) -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        chmod(site.0.path(), 0o755);
        for folder in ["bin", "lib/memlane", "work"] {
            fs::create_dir_all(site.path(folder)).unwrap();
        }
        link_or_copy(Path::new(COMMAND), &site.path("bin/memlane"));
        for name in plugins {
            link_or_copy(&built(name), &site.plugin(name));
        }
        site
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    pub fn plugin(&self, name: &str) -> PathBuf {
        self.path(&format!("lib/memlane/libmemlane_{name}.so"))
    }

    /// Compiles a C file of the repository into the plugin folder.
    pub fn compile(&self, name: &str, file: &str, macros: &[&str]) -> PathBuf {
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-I"]);
        cc.args([source("plugin-api/include"), source(file)]);
        cc.args(macros.iter().map(|text| format!("-D{text}")));
        succeed(cc.arg("-o").arg(self.plugin(name)));
        self.plugin(name)
    }

    /// The runtime's sample plugin, broken by `macros`.
    pub fn sample(&self, name: &str, macros: &[&str]) -> PathBuf {
        let name_macro = format!("NAME={name:?}");
        self.compile(
            name,
            "host/runtime/tests/plugins/sample.c",
            &[macros, &[&name_macro]].concat(),
        )
    }

    /// `program` under a time limit, on loopback, with no settings but the test's own.
    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new("timeout");
        command
            .args(["--kill-after=5", "300"])
            .arg(program.as_ref());
        self.prepare(&mut command);
        command
    }

    pub fn prepare(&self, command: &mut Command) {
        for (name, _) in
            env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"MEMLANE_"))
        {
            command.env_remove(name);
        }
        command
            .current_dir(self.path("work"))
            .env("MEMLANE_NET_DEVICES", "lo");
        command.env("MEMLANE_TRIAL_CACHE", self.path("cache"));
    }

    /// The command, with these words as its arguments.
    pub fn memlane(&self, words: &str) -> Command {
        let mut command = self.program(self.path("bin/memlane"));
        command.args(words.split_whitespace());
        command
    }

    pub fn info(&self) -> Command {
        self.memlane("info --json")
    }

    /// Verified messages of this size must cross between two processes, over `lane`.
    #[track_caller]
    pub fn transfer(&self, lane: &str, options: &str, variables: &[(&str, &str)]) {
        let mut perf = self.memlane(&format!(
            "perf --pair -t tag_bw -n 8 -w 1 --verify --json {options}"
        ));
        let row = json(&succeed(perf.envs(variables.iter().copied())));
        assert!(row["lanes"].to_string().contains(lane), "{row}");
    }
}
