//! Feeds arbitrary bytes to Memlane's parsers and to the code behind them, inside one process and
//! without sockets. `cargo fuzz` and the property tests call the same functions.
//!
//! Those enter each crate through its module `fuzzing`, so they exist only with `--cfg fuzzing`.

#[cfg(fuzzing)]
mod events;
#[cfg(fuzzing)]
mod guarded;
#[cfg(fuzzing)]
mod input;
#[cfg(fuzzing)]
mod lane;
#[cfg(fuzzing)]
mod pair;
#[cfg(fuzzing)]
pub mod parsers;
#[cfg(all(fuzzing, test))]
mod properties;

use std::fs;
use std::path::Path;

/// Puts a parser's valid inputs where `cargo fuzz` looks for its corpus.
pub fn write_seeds(name: &str, seeds: Vec<Vec<u8>>) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus");
    let folder = folder.join(name);
    fs::create_dir_all(&folder).unwrap();
    for (number, seed) in seeds.iter().enumerate() {
        fs::write(folder.join(format!("seed-{number}")), seed).unwrap();
    }
}

/// Makes a program of one of the parsers.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(
            init: $crate::write_seeds(stringify!($name), $crate::parsers::$name::seeds()),
            |bytes: &[u8]| {
                $crate::parsers::$name::run(bytes);
            }
        );

        #[cfg(not(fuzzing))]
        fn main() -> Result<(), &'static str> {
            Err(concat!("start it with: cargo fuzz run ", stringify!($name)))
        }
    };
}
