//! The fuzz targets on seeded input: each valid input, those with random changes, and noise.

use std::cell::Cell;
use std::panic;
use std::sync::Once;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};

thread_local! {
    /// Counts those too that a guard at a C boundary catches.
    static PANICS: Cell<usize> = const { Cell::new(0) };
}

fn survives(run: fn(&[u8]) -> bool, bytes: &[u8]) -> bool {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            PANICS.set(PANICS.get() + 1);
            report(panic);
        }));
    });
    PANICS.set(0);
    let is_accepted = run(bytes);
    assert_eq!(PANICS.get(), 0);
    is_accepted
}

fn changed(seeds: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), 0..8_u8, Just(u8::MAX)];
    let changes = vec((any::<Index>(), 0..3_usize, vec(byte, 0..4)), 1..5);
    (select(seeds), changes).prop_map(|(mut bytes, changes)| {
        for (at, removed, added) in changes {
            let at = at.index(bytes.len() + 1);
            bytes.splice(at..bytes.len().min(at + removed), added);
        }
        bytes
    })
}

fn check(run: fn(&[u8]) -> bool, seeds: Vec<Vec<u8>>) {
    for seed in &seeds {
        assert!(survives(run, seed), "a valid input is refused: {seed:?}");
    }
    let mut runner = TestRunner::new(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    });
    let inputs = prop_oneof![3 => changed(seeds), 1 => vec(any::<u8>(), 0..200)];
    let accepted = Cell::new(0);
    let result = runner.run(&inputs, |bytes| {
        accepted.set(accepted.get() + usize::from(survives(run, &bytes)));
        Ok(())
    });
    result.unwrap();
    assert!((50..1950).contains(&accepted.get()), "{accepted:?}");
}

macro_rules! properties {
    ($($parser:ident)*) => {$(
        mod $parser {
            use crate::parsers::$parser::{run, seeds};

            #[test]
            fn valid_input_is_accepted_and_no_input_does_harm() {
                super::check(run, seeds());
            }
        }
    )*};
}

properties!(addresses fabrics frames handshake keys manifests reports ring settings);
