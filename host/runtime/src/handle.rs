//! The form of the public handles: small, copyable, and checked on every use, so that a stale one
//! is an error and never another object.

macro_rules! handle {
    ($(#[$doc:meta])* $name:ident($key:ty)) => {
        $(#[$doc])*
        ///
        /// It means something only to the worker that made it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub(crate) $key);

        impl $name {
            /// The handle as a number, which is never zero.
            #[inline]
            pub fn to_raw(self) -> u64 {
                slotmap::Key::data(&self.0).as_ffi()
            }

            /// Undoes [`to_raw`](Self::to_raw). `None` for a number that no handle has.
            #[inline]
            pub fn from_raw(raw: u64) -> Option<Self> {
                // The upper half of a key is its version, which is odd.
                (raw & 1 << 32 != 0).then(|| Self(slotmap::KeyData::from_ffi(raw).into()))
            }
        }
    };
}
pub(crate) use handle;
