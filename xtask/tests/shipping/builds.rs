//! Runs the commands of `docs/install.md`, once for all tests, and then takes away every folder that
//! they were built from or in.
//!
//! The builds share one build folder, and Cargo is set to leave out optimisation.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use crate::{checkout, gcc, output, rig_folder, run};

pub const NAME: &str = concat!("memlane-", env!("CARGO_PKG_VERSION"));

const QUICKLY: &str = r#"
[profile.release]
opt-level = 0
lto = "off"
codegen-units = 16
"#;

/// What a user is left with. It lies outside the checkout.
pub struct Shipped {
    /// The user's home: `.local`, `staging`, `dist`, `cargo/bin`, `examples` and `greeter`.
    pub home: PathBuf,
    /// The page's blocks that need no Rust: for the tarball, its module, pkg-config and CMake.
    pub unpacking: String,
    pub module: String,
    pub compiling: [String; 2],
}

pub fn shipped() -> &'static Shipped {
    static SHIPPED: LazyLock<Shipped> = LazyLock::new(build);
    &SHIPPED
}

/// A temporary folder, which the next run removes.
fn fresh_home() -> PathBuf {
    let link = Path::new(env!("CARGO_TARGET_TMPDIR")).join("shipped");
    if let Ok(last) = fs::read_link(&link) {
        _ = fs::remove_dir_all(last);
        fs::remove_file(&link).unwrap();
    }
    let home = tempfile::Builder::new()
        .prefix("memlane-shipped-")
        .tempdir();
    let home = home.unwrap().keep();
    std::os::unix::fs::symlink(&home, link).unwrap();
    home
}

fn blocks<const N: usize>() -> [String; N] {
    let page = fs::read_to_string(checkout().join("docs/install.md")).unwrap();
    let fenced = page.split("```").skip(1).step_by(2);
    let code = fenced.map(|block| block.strip_prefix("sh\n").unwrap().to_owned());
    (Vec::from_iter(code).try_into()).expect("each block of the page must be run here")
}

pub fn shell(folder: &Path, script: &str) -> Command {
    let mut sh = run("sh");
    sh.args(["-ec", script]).current_dir(folder);
    sh
}

fn build() -> Shipped {
    let [
        install,
        dist,
        other_dist,
        unpacking,
        module,
        source,
        offline,
        command,
        dependent,
        pkg_config,
        cmake,
    ] = blocks();
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let (builds, gone) = (scratch.join("builds"), scratch.join("builds-gone"));
    let home = fresh_home();
    _ = fs::rename(&gone, &builds);
    for stale in [NAME, "repository", "empty", "cargo", "target/dist"] {
        _ = fs::remove_dir_all(builds.join(stale));
    }
    // Cargo goes by the sources' times, which in an archive say nothing, and would keep an earlier run's code.
    let forget = "mkdir -p builds/target; find builds/target -path '*/.fingerprint/memlane*' -prune -exec rm -r {} +";
    assert!(shell(scratch, forget).status().unwrap().success());
    for (folder, replacement) in [("empty", ""), ("cargo", VENDORED)] {
        fs::create_dir_all(builds.join(folder)).unwrap();
        let config = format!("{QUICKLY}{}", replacement.replace("NAME", NAME));
        fs::write(builds.join(folder).join("config.toml"), config).unwrap();
    }
    let rustup =
        env::var_os("RUSTUP_HOME").map_or(env::home_dir().unwrap().join(".rustup"), PathBuf::from);
    let user = |folder: &Path, cargo_home: &str, script: &str| {
        let mut sh = shell(folder, script);
        sh.env("HOME", &home).env("RUSTUP_HOME", &rustup);
        sh.env("CARGO_HOME", builds.join(cargo_home));
        sh.env("CARGO_TARGET_DIR", builds.join("target"));
        sh.env(
            "CARGO_ALIAS_XTASK",
            "run --quiet --release --package xtask --",
        );
        sh.env(
            "TEST_RIG_CACHE",
            rig_folder("git").unwrap().parent().unwrap(),
        );
        // With the compiler that `dist` takes, the other commands need no builds of their own.
        if rig_folder(&format!("gcc-{ARCH}")).is_some() {
            let target = format!("{ARCH}_unknown_linux_gnu");
            let linker = format!("CARGO_TARGET_{}_LINKER", target.to_uppercase());
            sh.envs([(linker, gcc(ARCH)), (format!("CC_{target}"), gcc(ARCH))]);
        }
        sh.env("URL", format!("file://{}/repository", builds.display()));
        sh
    };

    // Only this step may use the network, or any crate that this machine has.
    let packed = output(&mut shell(checkout(), &source));
    let packed = Path::new(packed.lines().next().unwrap()).parent().unwrap();
    let from_packed = |script: &str| output(shell(&builds, script).env("PACKED", packed));
    from_packed(&format!(r#"cp "$PACKED/{NAME}-source.tar.gz" ."#));
    let mut script = format!("{offline}{install}{dist}");
    if rig_folder("gcc-aarch64").is_some() {
        script += &other_dist;
    }
    let mut unpack = user(&builds, "empty", &script);
    output(unpack.env("CARGO_NET_OFFLINE", "true"));
    assert!(!builds.join("empty/registry/src").exists());
    let mut collect = user(&builds, "empty", COLLECT);
    output(collect.env("NAME", NAME).env("PACKED", packed));

    // A repository without the vendored crates. Here they stand in for the registry.
    let mut commit = user(&builds, "cargo", COMMIT);
    output(commit.env("NAME", NAME).env("CHECKOUT", checkout()));
    let mut cargo_install = user(&home, "cargo", &command);
    let inherited = env::var_os("PATH").unwrap();
    let path = env::join_paths(
        [home.join("cargo/bin")]
            .into_iter()
            .chain(env::split_paths(&inherited)),
    );
    cargo_install.env("CARGO_INSTALL_ROOT", home.join("cargo"));
    output(cargo_install.env("PATH", path.unwrap()));
    output(&mut user(&home, "cargo", &format!("{dependent}{GREETER}")));

    fs::rename(&builds, &gone).unwrap();
    Shipped {
        home,
        unpacking,
        module,
        compiling: [pkg_config, cmake],
    }
}

const VENDORED: &str = r#"
[source.crates-io]
replace-with = "vendored"
[source.vendored]
directory = "NAME/vendor"
"#;

const COLLECT: &str = r#"
mv target/dist "$NAME/staging" "$HOME"
cp -R "$NAME/examples" "$HOME"
cp -R "$NAME-source.tar.gz" "$PACKED/spack_repo" "$HOME/dist"
"#;

/// The same files give the same commit, which Cargo then need not build again.
const COMMIT: &str = r#"
mkdir repository && tar -C "$NAME" --exclude ./vendor -cf - . | tar -C repository -xf -
cd repository && cp "$CHECKOUT/.cargo/config.toml" .cargo
export GIT_AUTHOR_DATE="@1000000000 +0000" GIT_COMMITTER_DATE="@1000000000 +0000"
git init --quiet && git add --all
git -c user.name=test -c user.email= commit --quiet --message Memlane
"#;

const GREETER: &str = r#"
cp ../examples/rust/src/main.rs src
cargo build --release
cp "$CARGO_TARGET_DIR/release/greeter" .
"#;
