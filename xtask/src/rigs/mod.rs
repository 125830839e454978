//! Rigs: the third-party programs, headers and libraries that tests need, set up on demand in a
//! cache folder. A rig counts as ready only once its stamp, written last, matches its table row.

mod source;
mod table;

use std::fs::{self, File};
use std::path::{self, Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use rustix::fs::{FlockOperation, flock};

use source::Source;
use table::RIGS;

/// One row of the table.
pub struct Rig {
    name: &'static str,
    about: &'static str,
    /// Applied to the rig's folder in order.
    sources: &'static [Source],
    /// Paths in the folder that must exist afterwards.
    provides: &'static [&'static str],
}

#[derive(clap::Args)]
pub struct Args {
    /// The rigs to set up.
    names: Vec<String>,
    /// Print `TEST_RIG_NAME=FOLDER`, the form in which tests take a rig.
    #[arg(long)]
    env: bool,
}

pub fn run(args: Args) -> Result<()> {
    if args.names.is_empty() {
        for rig in RIGS {
            println!("{:16} {}", rig.name, rig.about);
        }
    }
    for name in &args.names {
        let folder = set_up(name)?;
        if args.env {
            print!("{}=", variable(name));
        }
        println!("{}", folder.display());
    }
    Ok(())
}

/// The environment variable that carries a rig's folder to tests.
pub fn variable(name: &str) -> String {
    format!("TEST_RIG_{}", name.to_uppercase().replace('-', "_"))
}

/// The row of that name.
pub fn find(name: &str) -> Result<&'static Rig> {
    RIGS.iter().find(|rig| rig.name == name).with_context(|| {
        let names: Vec<_> = RIGS.iter().map(|rig| rig.name).collect();
        format!("no rig is named `{name}`; there are {}", names.join(", "))
    })
}

/// Returns a rig's folder, after setting it up if it is not ready.
pub fn set_up(name: &str) -> Result<PathBuf> {
    find(name)?
        .set_up_in(&cache()?)
        .with_context(|| format!("cannot set up the rig `{name}`"))
}

/// Sets up every rig that it can. Whoever needs one of the others hears why from `set_up`.
pub fn set_up_ahead() {
    for rig in RIGS {
        _ = set_up(rig.name);
    }
}

/// The folder that holds every rig.
pub fn cache() -> Result<PathBuf> {
    let folder = match env::var_os("TEST_RIG_CACHE") {
        Some(folder) => path::absolute(folder)?,
        None => env::home_dir()
            .context("there is no home folder; set TEST_RIG_CACHE")?
            .join(".cache/memlane-rigs"),
    };
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    Ok(folder)
}

/// Waits for the lock `name`, which lasts until the file is dropped.
fn lock(cache: &Path, name: &str) -> Result<File> {
    let file = File::create(cache.join(format!(".{name}.lock")))?;
    flock(&file, FlockOperation::LockExclusive)?;
    Ok(file)
}

impl Rig {
    fn set_up_in(&self, cache: &Path) -> Result<PathBuf> {
        let _lock = lock(cache, self.name)?;
        let folder = cache.join(self.name);
        let stamp = folder.join(".ready");
        let recipe = format!("{:?}", self.sources);
        let missing = || self.provides.iter().find(|p| !folder.join(p).exists());
        if fs::read_to_string(&stamp).is_ok_and(|made| made == recipe) && missing().is_none() {
            return Ok(folder);
        }
        eprintln!("setting up the rig `{}`: {}", self.name, self.about);
        // Conda environments cannot be moved, so a rig is made in place.
        match fs::remove_dir_all(&folder) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            _ => {}
        }
        for source in self.sources {
            source.apply(&folder, cache)?;
        }
        let missing = missing().unwrap_or(&"");
        ensure!(missing.is_empty(), "its packages lack {missing}");
        fs::write(stamp, recipe)?;
        Ok(folder)
    }
}
