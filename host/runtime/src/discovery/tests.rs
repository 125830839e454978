//! Discovery on really broken files and libraries. What needs a process of its own, such as an
//! environment or a user id, is tested through the `memlane` command.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use memlane_plugin_api::loader::{SOURCE_FOLDER, read_note};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use super::PluginState::{Loaded, Rejected, Skipped};
use super::*;

/// A folder of plugins, with a trial cache of its own.
struct Site {
    root: tempfile::TempDir,
    config: Config,
}

impl Site {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let mut config = Config::new();
        config.set("plugin_path", root.path().to_str().unwrap());
        config.set("trial_cache", root.path().join("cache").to_str().unwrap());
        config.set("net_devices", "").set("transports", "all");
        Self { root, config }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn compile(&self, source: &Path, output: &str, flags: &[String]) -> PathBuf {
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]);
        cc.arg(format!("-I{SOURCE_FOLDER}/include"))
            .args(flags)
            .arg(source);
        assert!(
            cc.arg("-o")
                .arg(self.path(output))
                .status()
                .unwrap()
                .success()
        );
        self.path(output)
    }

    /// Builds `sample.c` with these macros.
    fn plugin(&self, name: &str, macros: &[&str]) -> PathBuf {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/plugins/sample.c");
        let mut flags: Vec<_> = macros.iter().map(|text| format!("-D{text}")).collect();
        flags.push(format!("-DNAME={name:?}"));
        flags.push(format!("-DLOG={:?}", self.path(&format!("{name}.log"))));
        self.compile(&source, &format!("libmemlane_{name}.so"), &flags)
    }

    fn vendor(&self, file: &str, body: &str) -> PathBuf {
        let source = self.path("vendor.c");
        fs::write(&source, format!("int vendor_start(void) {{ {body}; }}")).unwrap();
        self.compile(&source, file, &[format!("-Wl,-soname,{file}")])
    }

    fn trials(&self, name: &str) -> usize {
        let log = fs::read_to_string(self.path(&format!("{name}.log")));
        log.unwrap_or_default().lines().count()
    }

    #[track_caller]
    fn expect(&self, name: &str, state: PluginState, reason: &str) -> Discovery {
        let found = discover(&self.config).unwrap();
        let report = found
            .reports
            .iter()
            .find(|report| report.name == name)
            .unwrap();
        assert!(
            report.state == state && report.reason.contains(reason),
            "{report}"
        );
        assert!(
            state != Loaded || !reason.is_empty() || report.reason.is_empty(),
            "{report}"
        );
        assert_eq!(
            found.instances.iter().any(|i| i.name() == name),
            state == Loaded
        );
        found
    }

    fn error(&self) -> Error {
        discover(&self.config).err().expect("an error")
    }
}

fn is_mapped(path: &Path) -> bool {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.contains(path.to_str().unwrap())
}

fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[test]
fn a_sound_plugin_loads_and_gets_its_settings_and_counters() {
    let mut site = Site::new();
    let path = site.plugin("good", &[]);
    site.config.set("good.level", "2 KiB");
    let found = site.expect("good", Loaded, "");
    let plugin = found.instances.iter().find(|i| i.name() == "good").unwrap();
    assert!(plugin.facts().contains(&("level".into(), "2048".into())));
    assert_eq!(found.counters.snapshot()["good.described"], 1);
    assert!(is_mapped(&path));
}

#[test]
fn a_plugin_without_its_driver_or_device_is_skipped_and_never_mapped() {
    let site = Site::new();
    let lines = r#"LINES="library=libabsent.so.1\ndevice=/dev/absent\n""#;
    let absent = site.plugin("absent", &[lines, "ON_LOAD=abort()"]);
    let idle = site.plugin("idle", &["ON_PROBE=return MEMLANE_PLUGIN_NOT_FOUND"]);
    site.expect("absent", Skipped, "no libabsent.so.1 or /dev/absent");
    site.expect("idle", Skipped, "no device");
    assert!(!is_mapped(&absent) && !is_mapped(&idle));
}

#[test]
fn a_plugin_that_crashes_or_exits_is_rejected_and_the_others_load() {
    let site = Site::new();
    site.plugin("good", &[]);
    let cases = [
        (
            "segv",
            "ON_LOAD=*(volatile int *)0 = 1",
            "SIGSEGV (Segmentation fault) while being loaded",
        ),
        (
            "quits",
            "ON_LOAD=exit(0)",
            "exited with status 0 while being loaded",
        ),
        (
            "aborts",
            "ON_OPEN=abort()",
            "SIGABRT (Aborted) while being opened",
        ),
        (
            "group",
            "ON_LOAD=only_in_trial(); kill(0, SIGTERM)",
            "SIGTERM",
        ),
        (
            "parent",
            "ON_LOAD=only_in_trial(); kill(getppid(), SIGKILL); pause()",
            "without a verdict",
        ),
        ("closes", "ON_CLOSE=abort()", "while being closed"),
        (
            "wild",
            "TABLE=.copier = (void *)8",
            "while its tables were read",
        ),
        (
            "unlinked",
            "ON_OPEN=void missing(void); missing()",
            "undefined symbol: missing",
        ),
        (
            "fails",
            r#"ON_PROBE=host->set_error(host->host, "too old"); return -10"#,
            "too old",
        ),
    ];
    let paths = cases.map(|(name, fault, _)| site.plugin(name, &[fault]));
    for (name, _, reason) in cases {
        site.expect(name, Rejected, reason);
    }
    site.expect("good", Loaded, "");
    assert!(!paths.iter().any(|path| is_mapped(path)));
}

#[test]
fn a_plugin_that_hangs_is_rejected_in_bounded_time() {
    let mut site = Site::new();
    site.plugin(
        "hangs",
        &["ON_LOAD=signal(SIGTERM, SIG_IGN); fork(); for (;;) pause()"],
    );
    site.config.set("trial_timeout", "300ms");
    let start = Instant::now();
    site.expect("hangs", Rejected, "no answer in 300 ms");
    assert!(start.elapsed() < Duration::from_secs(10));
}

#[test]
fn a_vendor_library_that_crashes_is_named_with_the_signal() {
    let site = Site::new();
    let library = site.vendor("libsample.so.5", "return *(volatile int *)0");
    let lines = format!(r#"LINES="library={}\n""#, library.display());
    site.plugin("gpu", &[&lines, &format!("VENDOR={library:?}")]);
    let reason = format!(
        "SIGSEGV (Segmentation fault) while starting {}",
        library.display()
    );
    site.expect("gpu", Rejected, &reason);
    // A repaired library is tried again at once.
    site.vendor("libsample.so.5", "return 0");
    site.expect("gpu", Loaded, "");
}

#[test]
fn the_trial_starts_the_applications_copy_of_the_vendor_library() {
    let site = Site::new();
    let library = site.vendor("libprivate.so.1", "return 0");
    site.plugin(
        "gpu",
        &[
            r#"LINES="library=libprivate.so.1\n""#,
            r#"VENDOR="libprivate.so.1""#,
        ],
    );
    site.expect("gpu", Skipped, "driver is absent");
    // SAFETY: the library has no constructor.
    let _loaded = unsafe { Library::new(&library) }.unwrap();
    site.expect("gpu", Loaded, "");
}

#[test]
fn a_plugin_for_a_newer_cpu_is_rejected_by_feature_or_signal() {
    let site = Site::new();
    site.plugin("declares", &[r#"LINES="cpu=avx1024\n""#, "ON_LOAD=abort()"]);
    site.plugin("hides", &[r#"ON_LOAD=__asm__(".long 0xffff0b0f")"#]);
    site.expect("declares", Rejected, "CPU feature avx1024");
    site.expect("hides", Rejected, "SIGILL");
}

#[test]
fn a_file_cut_short_anywhere_is_rejected_as_truncated() {
    let site = Site::new();
    let path = site.plugin("cut", &[]);
    let whole = fs::read(&path).unwrap();
    for length in (0..whole.len())
        .step_by(61)
        .chain([1, 3, 63, 64, whole.len() - 1])
    {
        fs::write(&path, &whole[..length]).unwrap();
        assert!(
            read_note(&path).unwrap_err().contains("truncated"),
            "{length}"
        );
    }
    site.expect("cut", Rejected, "the file is truncated");
}

#[test]
fn foreign_files_are_rejected_under_their_own_names() {
    let site = Site::new();
    let file = |name: &str| site.path(&format!("libmemlane_{name}.so"));
    let mut bytes = fs::read(site.plugin("good", &[])).unwrap();
    fs::write(file("copy"), &bytes).unwrap();
    bytes[18] = 21;
    fs::write(file("power"), &bytes).unwrap();
    fs::write(file("script"), "INPUT(-lc)").unwrap();
    site.vendor("libmemlane_plain.so", "return 0");
    fs::create_dir(file("folder")).unwrap();
    symlink("nowhere", file("dangling")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, file("fifo"), 0o600.into()).unwrap();
    site.plugin("setting", &[r#"LINES="setting=x size big Help\n""#]);
    for (name, reason) in [
        ("copy", "name the file libmemlane_good.so"),
        ("power", "another architecture"),
        ("script", "not an ELF"),
        ("plain", "no manifest"),
        ("folder", "not a regular file"),
        ("fifo", "not a regular file"),
        ("dangling", "cannot be read"),
        ("setting", "expected a size"),
    ] {
        site.expect(name, Rejected, reason);
    }
}

#[test]
fn a_corrupt_file_yields_a_reason_or_a_manifest_with_valid_names() {
    let site = Site::new();
    let path = site.plugin("noise", &[]);
    let whole = fs::read(&path).unwrap();
    let text = whole
        .windows(10)
        .position(|bytes| bytes == b"name=noise")
        .unwrap();
    let changes = prop::collection::vec(
        (prop_oneof![0..700_usize, text - 20..text + 90], any::<u8>()),
        1..8,
    );
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    let run = TestRunner::new(config).run(&changes, |changes| {
        let mut bytes = whole.clone();
        changes.iter().for_each(|&(at, byte)| bytes[at] = byte);
        fs::write(&path, bytes).unwrap();
        match read_note(&path).and_then(|text| Manifest::parse(&text)) {
            Ok(manifest) => prop_assert!(Manifest::check_name(&manifest.name).is_ok()),
            Err(why) => prop_assert!(!why.is_empty()),
        }
        Ok(())
    });
    run.unwrap();
}

#[test]
fn shorter_and_longer_tables_load_and_another_major_version_does_not() {
    let site = Site::new();
    // Past its size, the older table holds entries that would crash.
    let old = [
        "SIZE=16",
        "TABLE=.memory = (void *)8",
        "ON_PROBE=abort()",
        "ON_CLOSE=abort()",
    ];
    site.plugin("older", &old);
    site.plugin(
        "newer",
        &[r#"ABI="1.9""#, "SIZE=sizeof(memlane_plugin_table_t) + 32"],
    );
    site.plugin("next", &[r#"ABI="2.3""#, "ON_LOAD=abort()"]);
    site.plugin("last", &[r#"ABI="0.7""#, "ON_LOAD=abort()"]);
    let found = site.expect("older", Loaded, "");
    let facts = |name| {
        found
            .instances
            .iter()
            .find(|i| i.name() == name)
            .unwrap()
            .facts()
    };
    assert_eq!((facts("older").len(), facts("newer").len()), (0, 2));
    site.expect("next", Rejected, "ABI 2.3, and this Memlane has ABI 1.");
    site.expect("last", Rejected, "ABI 0.7, and this Memlane has ABI 1.");
}

#[test]
fn tables_that_could_not_be_called_are_rejected() {
    let site = Site::new();
    let table = |kind: &str, entries: &[&str]| {
        let entries: String = entries
            .iter()
            .map(|e| format!(".{e} = (void *)probe, "))
            .collect();
        let name = format!("memlane_plugin_{kind}_table_t");
        format!("TABLE=.{kind} = &(const {name}){{.size = sizeof({name}), {entries}}}")
    };
    site.plugin("lacks", &[&table("transport", &["open", "close"])]);
    site.plugin(
        "unpaired",
        &[&table("memory", &["kind", "classify", "describe", "pin"])],
    );
    site.plugin(
        "unsaid",
        &[&table("memory", &["kind", "classify", "describe"])],
    );
    site.expect(
        "lacks",
        Rejected,
        "Transport table lacks the required entry `address`",
    );
    site.expect("unpaired", Rejected, "`pin` without `unpin`");
    site.expect("unsaid", Rejected, "`table=memory`");
}

#[test]
fn a_transport_asked_for_by_name_that_cannot_load_is_an_error_with_the_reason() {
    let mut site = Site::new();
    site.plugin("bad", &["ON_LOAD=abort()"]);
    site.plugin("good", &[]);
    site.plugin("absent", &[r#"LINES="library=libabsent.so.1\n""#]);
    fs::write(site.path("libmemlane_cut.so"), b"\x7fELF").unwrap();
    for (list, reason) in [
        ("good,bad", "SIGABRT"),
        ("bad_lane", "SIGABRT"),
        ("cut", "truncated"),
        ("good,absent", "no libabsent.so.1"),
    ] {
        site.config.set("transports", list);
        assert!(site.error().message().contains(reason), "{}", site.error());
    }
    site.config.set("transports", "good");
    site.expect("bad", Skipped, "MEMLANE_TRANSPORTS");
}

#[test]
fn unknown_lanes_plugins_and_devices_are_errors_with_the_nearest_name() {
    let mut site = Site::new();
    site.plugin("good", &[]);
    for (setting, wrong, right) in [
        ("transports", "god_lane", "good_lane"),
        ("transports", "^goood", "good"),
        ("plugins", "goo", "good"),
        ("net_devices", "sampel0", "sample0"),
    ] {
        site.config.set(setting, wrong);
        let error = site.error();
        assert_eq!(error.kind(), ErrorKind::BadSetting);
        assert!(
            error
                .message()
                .ends_with(&format!("did you mean `{right}`?")),
            "{error}"
        );
        site.config.set(setting, right);
        site.expect("good", Loaded, "");
    }
}

#[test]
fn a_real_device_whose_plugin_is_not_loaded_may_be_named_beside_a_usable_one() {
    let mut site = Site::new();
    site.plugin("good", &[]);
    site.config
        .set("transports", "good")
        .set("net_devices", "sample0,lo");
    site.expect("good", Loaded, "");
    for wrong in ["lo", "sample0,l0"] {
        site.config.set("net_devices", wrong);
        assert_eq!(site.error().kind(), ErrorKind::BadSetting);
    }
}

#[test]
fn excluding_lanes_keeps_a_memory_plugin_and_excluding_the_plugin_does_not() {
    let mut site = Site::new();
    site.plugin("gpu", &[r#"LINES="table=memory\n""#]);
    site.config.set("transports", "self");
    site.expect("gpu", Loaded, "");
    site.config.set("plugins", "^gpu");
    site.expect("gpu", Skipped, "MEMLANE_PLUGINS");
}

#[test]
fn the_first_of_a_name_wins_and_a_file_beats_a_linked_plugin() {
    extern "C" fn no_table() -> *const memlane_plugin_api::abi::PluginTable {
        std::ptr::null()
    }
    let (mut first, second) = (Site::new(), Site::new());
    let manifest = "name=twin\nversion=1\nabi=1.0\nentry=none\n";
    // SAFETY: the host refuses an entry point that gives no table.
    let linked = unsafe { crate::Linked::new(manifest, no_table) };
    first.config.link(linked);
    first.expect("twin", Rejected, "no table");
    first.plugin("twin", &[]);
    second.plugin("twin", &["ON_LOAD=abort()"]);
    let path = format!(
        ":{}::{}",
        first.path("").display(),
        second.path("").display()
    );
    first.config.set("plugin_path", &path);
    first.expect("twin", Loaded, "");
}

#[test]
fn a_file_that_anyone_could_write_or_replace_is_rejected_unless_allowed() {
    let (mut site, other) = (Site::new(), Site::new());
    let path = site.plugin("open", &[]);
    symlink(other.plugin("link", &[]), site.path("libmemlane_link.so")).unwrap();
    for (name, target) in [
        ("open", &*path),
        ("open", site.root.path()),
        ("link", other.root.path()),
    ] {
        chmod(target, 0o777);
        site.expect(
            name,
            Rejected,
            &format!("{} is writable by anyone", target.display()),
        );
        chmod(target, 0o775);
        site.expect(name, Loaded, "");
    }
    chmod(site.root.path(), 0o1777);
    site.expect("open", Loaded, "");
    chmod(&path, 0o777);
    site.config.set("allow_writable_plugins", "yes");
    site.expect("open", Loaded, "");
}

#[test]
fn a_verdict_is_remembered_until_the_file_changes_or_the_record_is_damaged() {
    let site = Site::new();
    site.plugin("once", &["ON_PROBE=abort()"]);
    site.expect("once", Rejected, "SIGABRT");
    site.expect("once", Rejected, "SIGABRT");
    assert_eq!(site.trials("once"), 1);
    site.plugin("once", &[]);
    site.expect("once", Loaded, "");
    site.expect("once", Loaded, "");
    assert_eq!(site.trials("once"), 2);
    for record in fs::read_dir(site.path("cache")).unwrap() {
        fs::write(record.unwrap().path(), "0 Rcut sho").unwrap();
    }
    site.expect("once", Loaded, "");
    assert_eq!(site.trials("once"), 3);
}

#[test]
fn the_cache_is_private_and_is_not_believed_once_others_can_write_to_it() {
    let site = Site::new();
    site.plugin("good", &[]);
    site.expect("good", Loaded, "");
    let cache = site.path("cache");
    let records = fs::read_dir(&cache)
        .unwrap()
        .map(|record| record.unwrap().path());
    for path in records.chain([cache.clone()]) {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0);
    }
    chmod(&cache, 0o777);
    site.expect("good", Loaded, "");
    assert_eq!(site.trials("good"), 2);
}

#[test]
fn threads_share_one_trial_while_another_thread_holds_the_allocator_and_loader_busy() {
    let site = Site::new();
    site.plugin("slow", &["ON_PROBE=usleep(100000)"]);
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                // SAFETY: the C library's maths has no constructor that matters.
                drop((vec![1_u8; 1 << 16], unsafe { Library::new("libm.so.6") }));
            }
        });
        let start = |_| scope.spawn(|| drop(site.expect("slow", Loaded, "")));
        let results = [(); 8].map(start).map(|thread| thread.join());
        done.store(true, Ordering::Relaxed);
        assert!(results.iter().all(|result| result.is_ok()));
    });
    assert_eq!(site.trials("slow"), 1);
}

#[test]
fn a_refusal_to_open_is_no_pass_in_other_circumstances() {
    let mut site = Site::new();
    let switch = site.path("switch");
    let refuse = format!("ON_OPEN=if (access({switch:?}, F_OK)) return MEMLANE_PLUGIN_NOT_FOUND");
    site.plugin("shy", &[&refuse, "ON_PROBE=abort()"]);
    site.expect("shy", Skipped, "");
    fs::write(switch, "").unwrap();
    site.config.set("trial_timeout", "77s");
    site.expect("shy", Rejected, "SIGABRT");
}
