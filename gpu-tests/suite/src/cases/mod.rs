//! The cases, by topic. Each is a function that every process of the case runs.

use crate::rank::Rank;

pub struct Case {
    pub name: &'static str,
    pub processes: usize,
    pub run: fn(&mut Rank),
}

/// Lists a module's cases, each with its number of processes.
macro_rules! cases {
    ($($name:ident: $processes:literal,)*) => {
        pub const CASES: &[super::Case] = &[
            $(super::Case { name: stringify!($name), processes: $processes, run: $name },)*
        ];
    };
}

mod allocators;
mod coexistence;
mod costs;
mod detection;
mod failures;
mod halo;
mod interruptions;
mod messages;
mod one_sided;
mod process;
mod routes;
mod tables;
mod unserved;
mod writes;

pub fn all() -> impl Iterator<Item = &'static Case> {
    let topics = [
        messages::CASES,
        detection::CASES,
        routes::CASES,
        one_sided::CASES,
        halo::CASES,
        process::CASES,
        coexistence::CASES,
        unserved::CASES,
        failures::CASES,
        costs::CASES,
        allocators::CASES,
        writes::CASES,
        interruptions::CASES,
        tables::CASES,
    ];
    topics.into_iter().flatten()
}
