//! Runs tests and commands on the model of a ConnectX NIC in `nic/`, which is loaded in place of
//! `libibverbs.so.1` and `libmlx5.so.1`. It is a test double, and its speed says nothing.
//!
//! Mark a test that uses it `#[ignore = "rig: verbs, mlx5-commands"]`, for the headers.

use std::ffi::{CString, OsString, c_char, c_long};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs, thread};

use tempfile::TempDir;

/// An InfiniBand port with an MTU of 4096.
pub const INFINIBAND: &str = "mlx5_0:1";
/// A RoCE port with an MTU of 1024. It matches no tags.
pub const ROCE: &str = "mlx5_1:1";

/// In a child of `isolate`: the name of the NIC that it is for.
const ROLE: &str = "ISOLATED_NIC";

/// A machine with both ports. Dropping it panics if any of its processes has misused the NIC.
pub struct Nic {
    folder: TempDir,
    variables: Vec<(&'static str, OsString)>,
}

impl Nic {
    /// A NIC that has every feature.
    #[allow(
        clippy::new_without_default,
        reason = "it compiles the model and makes files"
    )]
    pub fn new() -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let sysfs = folder.path().join("sys");
        for (device, layer, gid) in [
            (
                "mlx5_0",
                "InfiniBand",
                "fe80:0000:0000:0000:0000:0000:0000:0007",
            ),
            (
                "mlx5_1",
                "Ethernet",
                "0000:0000:0000:0000:0000:ffff:7f00:0001",
            ),
        ] {
            for (file, text) in [
                ("node_type", "1: CA"),
                ("hca_type", "Emulated ConnectX"),
                ("ports/1/state", "4: ACTIVE"),
                ("ports/1/link_layer", layer),
                ("ports/1/rate", "200 Gb/sec (4X HDR)"),
                ("ports/1/pkeys/0", "0xffff"),
                ("ports/1/gids/0", gid),
                ("ports/1/gid_attrs/types/0", "RoCE v2"),
                ("ports/1/gid_attrs/ndevs/0", "lo"),
            ] {
                let path = sysfs.join("class/infiniband").join(device).join(file);
                fs::create_dir_all(path.parent().expect("a folder")).expect("our own folder");
                fs::write(path, text).expect("our own folder");
            }
        }
        let variables = vec![
            ("LD_LIBRARY_PATH", libraries().into()),
            ("SYSFS_PATH", sysfs.into()),
            ("MLX5_MODEL_FABRIC", folder.path().into()),
        ];
        Self { folder, variables }
    }

    /// Takes away some of `direct`, `blueflame`, `dc`, `memory`, `tags`, `strides` and `firmware`.
    /// Without `fork`, its kernel is one before 5.12, which needs the library's fork protection.
    pub fn lacks(self, features: &str) -> Self {
        self.env("MLX5_MODEL_LACKS", features)
    }

    /// Keeps advertising some of `direct`, `dc`, `memory` and `tags`, but gets them wrong.
    pub fn breaks(self, features: &str) -> Self {
        self.env("MLX5_MODEL_BREAKS", features)
    }

    /// Adds to its environment.
    pub fn env(mut self, name: &'static str, value: &str) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    /// The variables that put a program on this machine.
    pub fn environment(&self) -> Vec<(&'static str, OsString)> {
        self.variables.clone()
    }

    /// What its processes have done wrong, a line each, since this was last called.
    pub fn take_misuse(&self) -> String {
        let path = self.folder.path().join("misuse");
        let text = fs::read_to_string(&path).unwrap_or_default();
        let _ = fs::remove_file(path);
        text
    }

    /// Runs `part` in a new process on this machine, by starting the calling test again. A test can
    /// do this with several NICs, if their settings differ.
    #[track_caller]
    pub fn isolate(self, part: impl FnOnce()) {
        const FINISHED: &str = "the isolated part finished";
        let name = format!("{:?}", &self.variables[3..]);
        match env::var(ROLE) {
            Ok(role) if role == name => {
                part();
                assert_eq!(count("contexts"), 0, "a device was left open");
                println!("{FINISHED}");
            }
            Ok(_) => {}
            Err(_) => {
                let output = Command::new("timeout")
                    .args(["--kill-after=5", "240"])
                    .arg(env::current_exe().expect("this program's path"))
                    .args(["--include-ignored", "--nocapture", "--exact"])
                    .arg(thread::current().name().expect("a test's own thread"))
                    .envs(self.environment())
                    .env(ROLE, &name)
                    .output()
                    .expect("`timeout`");
                let text =
                    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
                assert!(
                    output.status.success() && text.contains(FINISHED),
                    "with {name}: {text}"
                );
                eprint!("{text}");
            }
        }
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        let misuse = self.take_misuse();
        assert!(
            misuse.is_empty() || thread::panicking(),
            "the NIC was misused: {misuse}"
        );
    }
}

/// One of the model's own functions, whose type is `F`.
///
/// # Safety
/// That is its type.
unsafe fn function<F: Copy>(name: &str) -> F {
    // SAFETY: the library is the model, which is never unloaded.
    unsafe {
        let library = libloading::Library::new("libibverbs.so.1").expect("the model");
        *library.get::<F>(name.as_bytes()).expect("the model")
    }
}

/// One of the model's counts for this process: its live `contexts`, `queue pairs`, `address handles`,
/// `regions`, `locked bytes`, `relaxed bytes` and `readable bytes`, or its `registrations`,
/// `library requests`, `direct requests`, `on-NIC atomics`, `matches`,
/// `fillers` and `nic rendezvous`.
pub fn count(name: &str) -> i64 {
    let name = CString::new(name).expect("a name");
    // SAFETY: the type is that in `device.c`.
    unsafe { function::<extern "C" fn(*const c_char) -> c_long>("mlx5_model_count")(name.as_ptr()) }
}

/// Has this process's newest dynamically connected target leave all requests waiting, or no longer.
pub fn silence(silent: bool) {
    // SAFETY: the type is that in `responder.c`.
    unsafe { function::<extern "C" fn(bool)>("mlx5_model_silence")(silent) }
}

/// Has this process's connections find no receive buffer, so that messages to it wait; or no longer.
pub fn starve(starves: bool) {
    // SAFETY: the type is that in `responder.c`.
    unsafe { function::<extern "C" fn(bool)>("mlx5_model_starve")(starves) }
}

/// Drops that many in a hundred of the datagrams to this process. `MLX5_MODEL_LOSS` is the first value.
pub fn lose(percent: i32) {
    // SAFETY: the type is that in `responder.c`.
    unsafe { function::<extern "C" fn(i32)>("mlx5_model_lose")(percent) }
}

/// Has that many of the next calls that resolve an address time out.
pub fn delay_resolution(calls: i32) {
    // SAFETY: the type is that in `device.c`.
    unsafe { function::<extern "C" fn(i32)>("mlx5_model_delay_resolution")(calls) }
}

/// Lets this process make only that many more queue pairs.
pub fn allow_pairs(number: u32) {
    // SAFETY: the type is that in `pairs.c`.
    unsafe { function::<extern "C" fn(u32)>("mlx5_model_allow_pairs")(number) }
}

/// From now on, what peers write into this process stays invisible until a later read or message on
/// the same port pushes it. `gpu` stands for a GPU's memory, where only a read of that does.
pub fn hold_writes(gpu: &[u8]) {
    // SAFETY: the type is that in `posted.c`.
    unsafe {
        function::<extern "C" fn(*const u8, usize)>("mlx5_model_hold_writes")(
            gpu.as_ptr(),
            gpu.len(),
        );
    }
}

/// `cc`, with the vendor's headers.
pub fn compiler() -> Command {
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Wextra", "-Werror", "-g", "-O1"]);
    for rig in ["TEST_RIG_VERBS", "TEST_RIG_MLX5_COMMANDS"] {
        let rig = env::var_os(rig).expect("run this with `cargo xtask test`");
        cc.arg("-isystem").arg(Path::new(&rig).join("include"));
    }
    cc
}

/// The folder that has the model under both names. It is compiled once for each build folder.
pub fn libraries() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let listing =
            fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/nic")).expect("the model's source");
        let mut sources: Vec<_> = listing.map(|entry| entry.expect("a file").path()).collect();
        sources.sort();
        let mut hasher = DefaultHasher::new();
        sources
            .iter()
            .for_each(|source| fs::read(source).ok().hash(&mut hasher));
        let parent = env::current_exe()
            .expect("this program's path")
            .with_file_name("emulated");
        let folder = parent.join(format!("mlx5-{:016x}", hasher.finish()));
        if folder.exists() {
            return folder;
        }
        fs::create_dir_all(&parent).expect("a writable build folder");
        let draft = tempfile::tempdir_in(parent).expect("a writable build folder");
        sources.retain(|source| source.extension().is_some_and(|extension| extension == "c"));
        let output = compiler()
            .args([
                "-shared",
                "-fPIC",
                "-pthread",
                "-Wl,-soname,libibverbs.so.1,-z,nodelete,-z,defs,-Bsymbolic",
                "-o",
            ])
            .arg(draft.path().join("libibverbs.so.1"))
            .args(sources)
            .output()
            .expect("`cc`");
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        // The loader sees that both names are one file, and maps it once.
        symlink("libibverbs.so.1", draft.path().join("libmlx5.so.1")).expect("our own folder");
        // Whoever renames first wins; the other's draft is dropped.
        let renamed = fs::rename(&draft, &folder);
        assert!(folder.exists(), "cannot create {folder:?}: {renamed:?}");
        folder
    })
}
