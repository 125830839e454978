//! Writing an installed tree. Files go in whole and by renaming, so that running programs keep the
//! old ones. Their modes do not depend on the umask, since the runtime rejects plugins that others
//! can write.

use std::fs::{self, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::process;

use anyhow::{Context, Result};

pub struct Tree<'a>(pub &'a Path);

impl Tree<'_> {
    pub fn copy(&self, from: &Path, to: &str) -> Result<()> {
        let unreadable = || format!("cannot read {}", from.display());
        let metadata = fs::metadata(from).with_context(unreadable)?;
        if metadata.is_dir() {
            for entry in fs::read_dir(from)? {
                let entry = entry?;
                self.copy(
                    &entry.path(),
                    &format!("{to}/{}", entry.file_name().display()),
                )?;
            }
            return Ok(());
        }
        let mode = if metadata.permissions().mode() & 0o100 != 0 {
            0o755
        } else {
            0o644
        };
        self.write(to, &fs::read(from).with_context(unreadable)?, mode)
    }

    pub fn write(&self, to: &str, bytes: &[u8], mode: u32) -> Result<()> {
        // An unchanged plugin keeps the verdict of its trial load.
        if fs::read(self.0.join(to)).is_ok_and(|old| old == bytes) {
            return Ok(());
        }
        self.replace(to, |new| {
            fs::write(new, bytes)?;
            fs::set_permissions(new, Permissions::from_mode(mode))
        })
    }

    pub fn replace(&self, to: &str, make: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
        let path = self.0.join(to);
        let new = path.with_file_name(format!(".memlane-{}", process::id()));
        let folder = path.parent().unwrap_or(self.0);
        (fs::DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(folder))
        .and_then(|()| make(&new))
        .and_then(|()| fs::rename(&new, &path))
        .with_context(|| format!("cannot write {}", path.display()))
    }
}
