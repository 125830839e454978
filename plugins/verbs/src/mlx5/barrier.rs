//! Orders the CPU's accesses against the NIC's. The language's fences order them only against
//! other CPUs, and do not flush write-combining memory.

use std::arch::asm;

macro_rules! barrier {
    ($(#[$about:meta])* $name:ident, $x86:literal, $arm:literal) => {
        $(#[$about])*
        #[inline]
        pub fn $name() {
            // SAFETY: a barrier changes no register and no memory.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($x86, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($arm, options(nostack, preserves_flags));
            }
        }
    };
}

barrier!(
    /// The NIC sees earlier stores to memory before later ones.
    stores, "", "dmb oshst"
);
barrier!(
    /// Earlier loads of what the NIC wrote come before later loads and stores.
    loads, "", "dmb oshld"
);
barrier!(
    /// Earlier stores, to memory or to a register, have left the CPU.
    flush, "sfence", "dsb st"
);
