//! The provider under real libfabrics and MPIs. Each test that moves data reads from Memlane's
//! counters that Memlane moved it.

mod devices;
mod fabric;
mod job;
mod mpi;
mod mpi4py;
#[path = "../../../capi/tests/installed/staging.rs"]
mod staging;
