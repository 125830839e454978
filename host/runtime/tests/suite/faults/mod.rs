//! Situations that have broken the users of other transport libraries.

mod allocations;
mod bounds;
mod containers;
mod deaths;
mod deregistration;
mod forks;
pub mod limits;
mod memory;
mod networks;
mod process;
mod queues;
mod scale;
mod secrets;
mod strangers;
