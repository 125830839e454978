//! Feeds arbitrary bytes to Memlane's parsers and to the code behind them, inside one process and
//! without sockets. `cargo fuzz` and the property tests call the same functions.

mod events;
mod guarded;
mod input;
mod lane;
mod pair;
pub mod parsers;
mod product;

use std::fs;
use std::path::Path;

// The borrowed modules look for each other at the root of their crate.
use product::*;

/// Puts a parser's valid inputs where `cargo fuzz` looks for its corpus.
pub fn write_seeds(name: &str, seeds: Vec<Vec<u8>>) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus");
    let folder = folder.join(name);
    fs::create_dir_all(&folder).unwrap();
    for (number, seed) in seeds.iter().enumerate() {
        fs::write(folder.join(format!("seed-{number}")), seed).unwrap();
    }
}

/// Makes a program of one of the [`parsers`].
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        use $crate::parsers::$name as parser;

        libfuzzer_sys::fuzz_target!(
            init: $crate::write_seeds(stringify!($name), parser::seeds()),
            |bytes: &[u8]| {
                parser::run(bytes);
            }
        );

        #[cfg(not(fuzzing))]
        fn main() -> Result<(), &'static str> {
            Err(concat!("start it with: cargo fuzz run ", stringify!($name)))
        }
    };
}
