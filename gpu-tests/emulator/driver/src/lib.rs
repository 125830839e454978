//! One model of a GPU driver, with the faces of CUDA, NVML, HIP, HSA and gdrcopy.
//!
//! Each vendor function is exported as `emulated_NAME`. The `memlane-emulator` crate makes small
//! libraries with the vendors' file names that jump here, so that they all share one state.

#![allow(non_snake_case, reason = "the functions carry the vendors' names")]

#[macro_use]
mod boundary;

mod control;
mod cuda;
mod error;
mod gdrcopy;
mod hip;
mod hsa;
mod ledger;
mod model;
mod nvml;
mod settings;
mod twins;
