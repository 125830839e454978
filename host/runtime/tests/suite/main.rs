//! The runtime, tested through its public API.
//!
//! `faults` puts it in hostile surroundings, and `simulation` on a seeded link that misbehaves.
//! `groups` has halo plans and reductions, and `offload` races a model of a NIC that matches tags.
//! `lanes` is one suite for all lanes and kinds of memory. A test's name ends in its lane. The
//! tests that end in `chosen` are ignored by default, and take their lane from the environment:
//!
//! ```sh
//! MEMLANE_TRANSPORTS=verbs MEMLANE_NET_DEVICES=rxe0:1 TEST_RANK1_MEMLANE_NET_DEVICES=rxe1:1 \
//!     TEST_MEMORY=host,allocated TEST_TIME_LIMIT=300 suite --ignored ::chosen
//! ```

// Every unsafe block in here posts a buffer that outlives its request, or calls libc as documented.
#![allow(clippy::undocumented_unsafe_blocks)]

#[macro_use]
mod harness;
mod faults;
mod groups;
mod lanes;
mod offload;
mod simulation;
