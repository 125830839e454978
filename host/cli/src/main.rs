//! The `memlane` command. It exits with 0 on success, 1 on failure, and 2 for bad usage or settings.

mod child;
mod doctor;
mod env;
mod info;
mod inspect;
mod manual;
mod pair;
mod perf;
mod plugin;
mod run;
mod text;
mod tune;

use std::process::ExitCode;
use std::{fmt, io};

use anyhow::Result;
use clap::{CommandFactory, Parser};

/// Inspect and measure Memlane, a GPU-aware transport runtime.
///
/// Settings come from MEMLANE_* variables, and from the TOML file that MEMLANE_CONFIG names;
/// `memlane info --config` lists them. The exit code is 0 for success, 1 for a failure, and 2 for
/// bad arguments or settings.
#[derive(Parser)]
#[command(name = "memlane", version)]
enum Command {
    /// Show the plugins, lanes and memory kinds of this machine.
    Info(info::Args),
    /// Measure latency and bandwidth between two processes.
    Perf(perf::Args),
    /// Look for what is wrong with this installation, and say how to mend it.
    Doctor(doctor::Args),
    /// Show what the running processes of this node wait for.
    Inspect(inspect::Args),
    /// Run a command, and the ranks that it starts, on Memlane.
    Run(run::Args),
    /// Print the variables that make MPI programs use the libfabric provider, for a POSIX shell.
    Env(env::Args),
    /// Measure the lanes, and write a settings file that routing can use.
    Tune(tune::Args),
    /// Write and check plugins.
    #[command(subcommand)]
    Plugin(plugin::Command),
    /// Print a shell's completion script for this command.
    Completions(manual::CompletionsArgs),
    /// Write this command's manual pages into a folder.
    Manual(manual::PagesArgs),
}

/// A mistake in the arguments that their parser cannot see.
#[derive(Debug)]
struct Usage(String);

impl fmt::Display for Usage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Info(args) => info::run(args).map(|()| ExitCode::SUCCESS),
        Command::Perf(args) => perf::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Inspect(args) => inspect::run(args).map(|()| ExitCode::SUCCESS),
        Command::Run(args) => run::run(args),
        Command::Env(args) => env::run(args).map(|()| ExitCode::SUCCESS),
        Command::Tune(args) => tune::run(args).map(|()| ExitCode::SUCCESS),
        Command::Plugin(command) => plugin::run(command),
        Command::Completions(args) => {
            manual::print_completions(args, Command::command()).map(|()| ExitCode::SUCCESS)
        }
        Command::Manual(args) => {
            manual::write_pages(args, Command::command()).map(|()| ExitCode::SUCCESS)
        }
    }
}

fn main() -> ExitCode {
    run(text::parse_arguments()).unwrap_or_else(|error| {
        // The reader of the output has seen enough, as `head` does.
        let kind = error.downcast_ref().map(io::Error::kind);
        if kind == Some(io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        let line = text::printable(&format!("{error:#}"));
        text::report(format_args!("memlane: {line}"));
        let kind = error.downcast_ref().map(memlane::Error::kind);
        let is_usage = error.is::<Usage>() || kind == Some(memlane::ErrorKind::BadSetting);
        ExitCode::from(if is_usage { 2 } else { 1 })
    })
}
