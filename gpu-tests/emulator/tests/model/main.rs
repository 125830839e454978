//! The emulator's promises, checked through the vendors' own symbols.

#[macro_use]
mod calls;

mod cuda;
mod cuda_sharing;
mod cuda_streams;
mod gdrcopy;
mod rocm;
