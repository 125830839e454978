//! `memlane plugin`: the tools for people who write plugins.

mod check;
mod layout;
mod new;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a small working transport plugin into a new folder.
    New(new::Args),
    /// Run the conformance suite on a plugin file.
    Check(check::Args),
    /// One process of one case of `check`.
    #[command(hide = true)]
    Case { order: String },
    /// The layout comparison of a trial load.
    #[command(hide = true)]
    Layout { file: PathBuf },
}

pub fn run(command: Command) -> Result<ExitCode> {
    let passed = match command {
        Command::New(args) => new::run(args).map(|()| true)?,
        Command::Check(args) => check::run(args)?,
        Command::Case { order } => check::child::run(&order).map(|()| true)?,
        Command::Layout { file } => layout::compare(&file)
            .inspect_err(|why| print!("{why}"))
            .is_ok(),
    };
    Ok(if passed {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
