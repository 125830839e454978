//! What only RDMA has: registration, rails, NIC atomics and GPUDirect. Both sides are workers of
//! one process in the soft-RoCE guest, where time means nothing, so these tests count.

// Every buffer in here outlives the wait for its request, and every registration its worker's use.
#![allow(clippy::undocumented_unsafe_blocks)]

#[path = "../../../../../host/runtime/tests/suite/lanes/all_to_all.rs"]
mod all_to_all;
mod fabrics;
mod gpus;
mod one_sided;
mod pair;
mod rails;
mod registration;
mod wrapper;
