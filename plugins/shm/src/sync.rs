//! The atomics of the protocols that loom checks, and an asymmetric fence.
//!
//! A [`light_fence`] in a registered process and a [`heavy_fence`] in any other order memory as two
//! sequentially consistent fences do. The light one costs no instruction, because the heavy one has
//! the kernel run a fence on every core that is running a registered process (`membarrier`).

pub use self::primitives::*;

#[cfg(not(all(test, loom)))]
mod primitives {
    pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};
    use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

    use rustix::thread::{MembarrierCommand, membarrier};

    /// Makes this process's light fences effective. False if the kernel refuses.
    pub fn register_for_fences() -> bool {
        membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok()
    }

    #[inline]
    pub fn light_fence() {
        compiler_fence(SeqCst);
    }

    /// False if the kernel refuses, in which case nothing was ordered.
    pub fn heavy_fence() -> bool {
        membarrier(MembarrierCommand::GlobalExpedited).is_ok()
    }
}

#[cfg(all(test, loom))]
mod primitives {
    use std::sync::atomic::Ordering::SeqCst;

    pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};

    pub fn register_for_fences() -> bool {
        true
    }

    pub fn light_fence() {
        fence(SeqCst);
    }

    pub fn heavy_fence() -> bool {
        fence(SeqCst);
        true
    }
}
