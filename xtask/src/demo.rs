//! `cargo xtask demo`: builds Memlane, shows its plugins, and moves verified messages between two
//! processes, in host memory and on each kind of GPU that is there.

use anyhow::Result;
use serde_json::Value;
use xshell::cmd;

use crate::{install, workspace};

const SIZES: &str = "8,1k,64k,1M,16M";

#[derive(clap::Args)]
pub struct Args {
    /// Cargo's profile; `dev` builds sooner and runs slower.
    #[arg(long, default_value = "release")]
    profile: String,
}

pub fn run(args: Args) -> Result<()> {
    let memlane = install::locally(&args.profile)?.join("bin/memlane");
    let sh = workspace::shell()?;
    let show = |words: &str| {
        println!("\n$ memlane {words}");
        cmd!(sh, "{memlane}").args(words.split(' ')).quiet().run()
    };
    show("info")?;
    let info: Value =
        serde_json::from_str(&cmd!(sh, "{memlane} info --json").ignore_stderr().read()?)?;
    let kinds = info["memory_kinds"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str);
    // Kinds such as `cuda-managed` are variants of one that is listed too.
    for kind in kinds.filter(|kind| !kind.contains('-')) {
        // A plugin also loads where the GPUs are hidden from this job.
        let trial = cmd!(sh, "{memlane} perf --pair -m {kind} -s 8 -n 1")
            .ignore_status()
            .output()?;
        if kind != "host" && !trial.status.success() {
            print!(
                "\n{kind} memory is left out. {}",
                String::from_utf8_lossy(&trial.stderr)
            );
            continue;
        }
        for test in ["tag_lat", "tag_bw"] {
            show(&format!(
                "perf --pair -t {test} -m {kind} -s {SIZES} --verify"
            ))?;
        }
    }
    println!("\nEvery byte arrived. `cargo xtask bench` measures without the checks, beside UCX.");
    println!("The command is {}", memlane.display());
    Ok(())
}
