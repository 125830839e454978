//! Refuses a file that any user could have written or replaced. Another account's files are fine:
//! that is how sites share an install.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::find::MODULE;

const OTHERS_WRITE: u32 = 0o002;
const STICKY: u32 = 0o1000;
/// As many symbolic links as the kernel follows.
const MAX_LINKS: u32 = 40;

/// Checks the file, and every folder and link on the way to it. `chosen` if the user named its
/// folder, and so vouches for whoever owns that.
pub(super) fn check(path: &Path, chosen: bool) -> Result<(), String> {
    walk(path, chosen, &mut 0)
}

fn walk(path: &Path, chosen: bool, links: &mut u32) -> Result<(), String> {
    for step in path.ancestors() {
        let unreadable = |error| format!("{} cannot be examined: {error}", step.display());
        let entry = fs::symlink_metadata(step).map_err(unreadable)?;
        let folder = step.parent().unwrap_or(step);
        if entry.is_symlink() {
            *links += 1;
            if *links > MAX_LINKS {
                return Err(format!("{} is part of a loop of links", step.display()));
            }
            walk(
                &folder.join(fs::read_link(step).map_err(unreadable)?),
                chosen,
                links,
            )?;
        } else if entry.mode() & OTHERS_WRITE != 0 && !is_shared_folder(&entry) {
            return Err(format!(
                "{} is writable by anyone; run `chmod o-w` on it",
                step.display()
            ));
        }
        let vouched = chosen && step.is_dir();
        let shared = || fs::metadata(folder).is_ok_and(|folder| is_shared_folder(&folder));
        if !vouched && !is_trusted(entry.uid()) && shared() {
            let (step, user) = (step.display(), entry.uid());
            return Err(format!(
                "user {user} put {step} in a folder that is writable by anyone; move it"
            ));
        }
    }
    Ok(())
}

/// A folder like `/tmp`: anyone may add to it, but nobody may replace another's entry.
fn is_shared_folder(entry: &Metadata) -> bool {
    entry.is_dir() && entry.mode() & (OTHERS_WRITE | STICKY) == OTHERS_WRITE | STICKY
}

/// Root, this user, and the owner of the code that is running already.
fn is_trusted(user: u32) -> bool {
    let module = || MODULE.as_ref().and_then(|path| fs::metadata(path).ok());
    user == 0
        || user == rustix::process::geteuid().as_raw()
        || module().is_some_and(|module| module.uid() == user)
}
