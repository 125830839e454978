//! Child processes, all of which are this command again.

use std::process::Command;
use std::{env, io};

/// This command, as a child that can be waited for.
pub fn command() -> io::Result<Command> {
    // An ignored SIGCHLD is inherited, and makes the kernel discard a child's exit status.
    // SAFETY: the default disposition runs no code, and this program installs no handler.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    env::current_exe().map(Command::new)
}
