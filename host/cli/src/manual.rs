//! `memlane manual` and `memlane completions`: both are generated from the command's definition.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct PagesArgs {
    /// Where memlane.1 and a page for each subcommand go. It is created if need be.
    #[arg(value_hint = clap::ValueHint::DirPath)]
    folder: PathBuf,
}

#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell that will read the script.
    shell: Shell,
}

pub fn write_pages(PagesArgs { folder }: PagesArgs, definition: Command) -> Result<()> {
    fs::create_dir_all(&folder)
        .and_then(|()| clap_mangen::generate_to(definition, &folder))
        .with_context(|| format!("cannot write the manual in {}", folder.display()))
}

pub fn print_completions(args: CompletionsArgs, definition: Command) -> Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(
        args.shell,
        &mut visible(&definition),
        "memlane",
        &mut script,
    );
    Ok(io::stdout().write_all(&script)?)
}

/// The generator would also offer what is hidden.
fn visible(command: &Command) -> Command {
    let arguments = command.get_arguments().filter(|arg| !arg.is_hide_set());
    let subcommands = command.get_subcommands().filter(|sub| !sub.is_hide_set());
    Command::new(command.get_name().to_owned())
        .about(command.get_about().cloned().unwrap_or_default())
        .version(clap::builder::Resettable::from(
            command.get_version().map(|text| text.to_owned().into()),
        ))
        .args(arguments.cloned())
        .subcommands(subcommands.map(visible))
}
