//! Situations that have broken the users of other transport libraries.

mod allocations;
mod bounds;
mod containers;
mod deaths;
mod deregistration;
mod forks;
mod limits;
mod networks;
mod process;
mod scale;
mod strangers;
