//! The installed trees, the tarball, the Debian package, and the manual in them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use memlane_emulator::Emulator;

use crate::builds::{NAME, shell, shipped};
use crate::{carries, output, rig, run};

/// The tarball, unpacked and then moved, as the page says.
pub fn unpacked() -> &'static Path {
    static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
        let home = &shipped().home;
        let script = shipped()
            .unpacking
            .replace("x86_64", std::env::consts::ARCH);
        output(shell(&home.join("dist"), &script).env("HOME", home));
        home.join("memlane")
    });
    &PREFIX
}

/// Each file's mode, path and link.
fn listing(prefix: &Path) -> Vec<String> {
    let found = output(&mut shell(
        prefix,
        r"find . ! -type d -printf '%p %m %l\n' | sort",
    ));
    found.lines().map(String::from).collect()
}

fn works(prefix: &Path) {
    let memlane = || run(prefix.join("bin/memlane"));
    let plugin = prefix.join("lib/memlane/libmemlane_shm.so");
    let info = output(memlane().args(["info", "--json"]));
    assert!(info.contains(plugin.to_str().unwrap()), "{info}");
    carries(&mut memlane(), "host", "shm");
    carries(
        memlane().envs(Emulator::cuda().environment()),
        "cuda",
        "cuda_ipc",
    );
    let variables = output(memlane().arg("env"));
    assert!(variables.contains(prefix.join("lib/libfabric").to_str().unwrap()));
}

#[test]
#[ignore = "rig: git"]
fn an_offline_install_a_staged_one_and_the_moved_tarball_are_the_same_working_tree() {
    let home = &shipped().home;
    let mut packed = listing(unpacked());
    packed.retain(|file| !file.contains("THIRD-PARTY"));
    for prefix in [home.join(".local"), home.join("staging/usr")] {
        assert_eq!(listing(&prefix), packed);
        works(&prefix);
    }
    works(unpacked());
    let notices = fs::read_to_string(unpacked().join("share/doc/memlane/THIRD-PARTY")).unwrap();
    assert!(notices.contains("\nrustix v") && notices.contains("Permission is hereby granted"));
    assert!(
        !notices.contains("xshell"),
        "it names a crate that is not shipped"
    );
}

#[test]
#[ignore = "rig: git"]
fn a_plugin_is_started_from_the_unpacked_sdk() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#""$PREFIX/bin/memlane" plugin new pipe --lang c && make -C pipe"#;
    output(shell(folder.path(), script).env("PREFIX", unpacked()));
    let mut memlane = run(unpacked().join("bin/memlane"));
    memlane.env("MEMLANE_PLUGIN_PATH", folder.path().join("pipe"));
    carries(memlane.env("MEMLANE_TRANSPORTS", "pipe"), "host", "pipe");
}

#[test]
#[ignore = "rig: git, dpkg"]
fn dpkg_installs_verifies_and_removes_the_package() {
    let root = tempfile::tempdir().unwrap();
    let script = |script: &str| {
        let dpkg = r#"dpkg() { "$DPKG" --root="$ROOT" --log="$ROOT/log" --force-not-root,depends,bad-path "$@"; }"#;
        let mut sh = shell(&shipped().home.join("dist"), &format!("{dpkg}\n{script}"));
        let architecture = output(run(rig("dpkg", "dpkg")).arg("--print-architecture"));
        sh.env("PACKAGE", format!("memlane_*_{}.deb", architecture.trim()));
        output(sh.env("ROOT", root.path()).env("DPKG", rig("dpkg", "dpkg")))
    };
    // The private root holds no other package, so apt is asked whether this machine has what it needs.
    let plan = script("apt-get --simulate install ./$PACKAGE");
    assert!(plan.contains("\nInst memlane "), "{plan}");
    script(
        r#"mkdir -p "$ROOT/var/lib/dpkg/updates" "$ROOT/var/lib/dpkg/info"; dpkg --install $PACKAGE"#,
    );
    assert_eq!(script("dpkg --verify memlane"), "");
    assert!(script("dpkg --status memlane").contains("Depends: libc6 (>= 2."));
    let prefix = root.path().join("usr");
    works(&prefix);
    assert!(
        prefix
            .join("share/zsh/vendor-completions/_memlane")
            .exists()
    );

    fs::write(prefix.join("include/memlane.h"), "").unwrap();
    assert!(script("dpkg --verify memlane || true").contains("memlane.h"));
    script("dpkg --purge memlane");
    assert!(!prefix.exists());
}

#[test]
#[ignore = "rig: git, modules"]
fn the_module_file_finds_the_moved_tree_also_through_a_link() {
    let script = format!(
        r#"module() {{ eval "$("$TCLSH" "$MODULECMD" sh "$@")"; }}
        {}
        command -v memlane; pkg-config --variable=prefix memlane >/dev/null; echo "$MANPATH"
        module unload memlane; module unuse ~/memlane/share/modulefiles
        mkdir -p site/memlane; ln -s ~/memlane/share/modulefiles/memlane/* site/memlane
        module use "$PWD/site"; module load memlane; command -v memlane"#,
        shipped().module
    );
    let (prefix, folder) = (unpacked().display(), tempfile::tempdir().unwrap());
    let mut sh = shell(folder.path(), &script);
    sh.env("HOME", &shipped().home).env_remove("MANPATH");
    sh.env("TCLSH", rig("modules", "tclsh"));
    let text = output(sh.env("MODULECMD", rig("modules", "modulecmd.tcl")));
    let wanted = format!("{prefix}/bin/memlane\n{prefix}/share/man:\n{prefix}/bin/memlane\n");
    assert_eq!(text, wanted);
}

/// Spack is not among the rigs, so this is all that is checked of the recipe, besides its lints.
#[test]
#[ignore = "rig: git"]
fn the_spack_recipe_names_the_archive_beside_it() {
    let dist = shipped().home.join("dist");
    let recipe = dist.join("spack_repo/memlane/packages/memlane/package.py");
    let archive = recipe
        .ancestors()
        .nth(5)
        .unwrap()
        .join(format!("{NAME}-source.tar.gz"));
    let sum = output(run("sha256sum").arg(archive));
    let recipe = fs::read_to_string(recipe).unwrap();
    assert!(
        recipe.contains(&format!("sha256=\"{}\"", &sum[..64])),
        "{recipe}"
    );
    assert!(
        recipe.contains(&format!("/{NAME}-source.tar.gz\"")),
        "{recipe}"
    );
}

#[test]
#[ignore = "rig: git, groff"]
fn the_manual_has_a_page_for_each_command() {
    let page = |name: &str| {
        let mut groff = run(rig("groff", "groff"));
        groff.args(["-man", "-Tascii", "-P-cbou", "-rLL=200n", "-ww"]);
        let shown = groff
            .arg(unpacked().join(format!("share/man/man1/{name}.1")))
            .output()
            .unwrap();
        assert!(
            shown.status.success() && shown.stderr.is_empty(),
            "{shown:?}"
        );
        // A justified line has wider spaces.
        Vec::from_iter(String::from_utf8(shown.stdout).unwrap().split_whitespace()).join(" ")
    };
    let top = page("memlane");
    assert!(top.contains("MEMLANE_CONFIG"), "{top}");
    for command in ["info", "perf", "doctor", "inspect", "env", "tune", "plugin"] {
        assert!(top.contains(&format!("memlane-{command}(1)")), "{top}");
        assert!(page(&format!("memlane-{command}")).contains(&format!("memlane {command}")));
    }
    assert!(page("memlane-perf").contains("--verify"));
    assert!(page("memlane-plugin-new").contains("--lang"));
    assert!(!page("memlane-plugin").contains("layout"));
}

#[test]
#[ignore = "rig: git, shells"]
fn the_shells_complete_commands_flags_and_values() {
    let share = unpacked().join("share");
    let bash = |line: &str| {
        let script = r#"source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
            _memlane memlane "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; printf '%s\n' "${COMPREPLY[@]}""#;
        let file = share.join("bash-completion/completions/memlane");
        output(
            run("bash")
                .args(["-c", script])
                .arg(file)
                .args(line.split(' ')),
        )
    };
    let fish = |line: &str| {
        let script = "source $argv[1]; complete --do-complete $argv[2] | cut -f1";
        let mut fish = run(rig("shells", "fish"));
        fish.env("HOME", &shipped().home)
            .args(["--no-config", "-c", script]);
        output(
            fish.arg(share.join("fish/vendor_completions.d/memlane.fish"))
                .arg(line),
        )
    };
    for (line, offered) in [
        ("memlane doc", "doctor\n"),
        ("memlane perf --veri", "--verify\n"),
        ("memlane plugin c", "check\n"),
        ("memlane plugin new x --lang r", "rust\n"),
    ] {
        assert_eq!([bash(line), fish(line)], [offered; 2], "{line}");
    }
    // zsh completes only on a terminal, so it is asked only to find and parse its function.
    let script = "fpath=($1 $fpath); autoload -U compinit; compinit -uD; autoload +X $_comps[memlane]; functions _memlane";
    let mut zsh = run(rig("shells", "zsh"));
    zsh.args(["-fec", script, "zsh"])
        .arg(share.join("zsh/site-functions"));
    assert!(output(&mut zsh).contains("--verify"));
}
