//! `cargo xtask soak`: builds and runs `host/runtime/soak`.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use xshell::cmd;

use crate::workspace;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// Cargo's profile. `dev` checks assertions and overflow; `release` gets more done.
    #[arg(long, default_value = "dev")]
    profile: String,
    /// The soak's own arguments, which `--help` lists.
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    rest: Vec<String>,
}

pub fn run(Args { profile, rest }: Args) -> Result<()> {
    let sh = workspace::shell()?;
    let cargo = cmd!(
        sh,
        "cargo run --profile {profile} --package memlane-soak -- {rest...}"
    );
    Err(Command::from(cargo).exec()).context("cannot run cargo")
}
