//! `cargo xtask emulate`: runs a command with the emulated vendor libraries on its library path.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use memlane_emulator::Emulator;
use xshell::cmd;

use crate::workspace;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Vendor {
    Cuda,
    Rocm,
}

#[derive(clap::Args)]
pub struct Args {
    vendor: Vendor,
    /// The major version of ROCm.
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u32).range(5..=7))]
    rocm_version: u32,
    /// Add gdrcopy's library.
    #[arg(long)]
    gdrcopy: bool,
    /// The command and its arguments.
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<()> {
    let mut emulator = match args.vendor {
        Vendor::Cuda => Emulator::cuda(),
        Vendor::Rocm => Emulator::rocm(args.rocm_version),
    };
    if args.gdrcopy {
        emulator = emulator.gdrcopy();
    }
    let error = Command::new(&args.command[0])
        .args(&args.command[1..])
        .envs(build(emulator)?.environment())
        .exec();
    Err(error).with_context(|| format!("cannot run {}", args.command[0].display()))
}

/// Builds the driver for `emulator`, optimised, since commands may be measuring.
pub fn build(emulator: Emulator) -> Result<Emulator> {
    let sh = workspace::shell()?;
    cmd!(
        sh,
        "cargo build --quiet --release --package memlane-emulator-driver"
    )
    .quiet()
    .run()?;
    Ok(emulator.driver(workspace::target_dir()?.join("release/libgpu_emulator.so")))
}
