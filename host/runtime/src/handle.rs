//! The keys of a worker's tables, and the form of the public handles: small, copyable, and checked on
//! every use, so that a stale one is an error and never another object.

/// A key of one word, which is passed, stored and compared in one piece.
macro_rules! key {
    ($name:ident) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(std::num::NonZeroU64);

        impl $name {
            /// The number of one that is stale, or that was never made, finds nothing.
            #[inline]
            pub fn from_raw(raw: u64) -> Self {
                // The upper half of a key is its version, which is odd.
                Self(std::num::NonZeroU64::new(1 << 32).unwrap() | raw)
            }

            #[inline]
            pub fn to_raw(self) -> u64 {
                self.0.get()
            }
        }

        impl From<slotmap::KeyData> for $name {
            #[inline]
            fn from(key: slotmap::KeyData) -> Self {
                Self::from_raw(key.as_ffi())
            }
        }

        impl From<$name> for u64 {
            #[inline]
            fn from(key: $name) -> Self {
                key.to_raw()
            }
        }

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                slotmap::KeyData::default().into()
            }
        }

        // SAFETY: `from_ffi` gives back exactly the key that `as_ffi` was given, so every method acts
        // as it would on that key.
        unsafe impl slotmap::Key for $name {
            #[inline]
            fn data(&self) -> slotmap::KeyData {
                slotmap::KeyData::from_ffi(self.to_raw())
            }
        }
    };
}
pub(crate) use key;

/// `from_raw` makes a key of any number but zero that it accepts. Without it, only odd versions are taken.
macro_rules! handle {
    ($(#[$doc:meta])* $name:ident($key:ty)) => {
        $crate::handle::handle! {
            $(#[$doc])*
            $name($key), from_raw: |raw: std::num::NonZeroU64| {
                Some(<$key>::from_raw(raw.get())).filter(|key| key.to_raw() == raw.get())
            }
        }
    };
    ($(#[$doc:meta])* $name:ident($key:ty), from_raw: $from_raw:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub(crate) $key);

        impl $name {
            /// The handle as a number, which is never zero.
            #[inline]
            pub fn to_raw(self) -> u64 {
                self.0.to_raw()
            }

            /// Undoes [`to_raw`](Self::to_raw). `None` for a number that no handle has.
            #[inline]
            pub fn from_raw(raw: u64) -> Option<Self> {
                std::num::NonZeroU64::new(raw).and_then($from_raw).map(Self)
            }
        }
    };
}
pub(crate) use handle;
