//! The numbers that can be reduced, and what each operation does to two of them.

/// How an allreduce combines values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    Sum,
    /// The least, or a NaN if there is one.
    Min,
    /// The greatest, or a NaN if there is one.
    Max,
}

/// A 32- or 64-bit float or integer.
pub trait Reducible: Element {}

/// Implemented only here, for types of which every bit pattern is a value.
pub trait Element: Copy {
    /// Its place in [`NAMES`].
    const CODE: u8;

    fn combine(self, other: Self, op: ReduceOp) -> Self;
}

pub const NAMES: [&str; 6] = ["i32", "u32", "i64", "u64", "f32", "f64"];

macro_rules! elements {
    ($($name:ty = $code:literal),+ => |$a:ident, $b:ident, $op:ident| $combine:expr) => {$(
        impl Reducible for $name {}

        impl Element for $name {
            const CODE: u8 = $code;

            #[inline]
            fn combine(self, $b: Self, $op: ReduceOp) -> Self {
                let $a = self;
                $combine
            }
        }
    )+};
}

elements!(i32 = 0, u32 = 1, i64 = 2, u64 = 3 => |a, b, op| match op {
    ReduceOp::Sum => a.wrapping_add(b),
    ReduceOp::Min => a.min(b),
    ReduceOp::Max => a.max(b),
});

// A NaN is picked and never computed with, since which of two a CPU keeps is not defined.
elements!(f32 = 4, f64 = 5 => |a, b, op| match op {
    _ if a.is_nan() => a,
    _ if b.is_nan() => b,
    ReduceOp::Sum => a + b,
    ReduceOp::Min => std::cmp::min_by(a, b, Self::total_cmp),
    ReduceOp::Max => std::cmp::max_by(a, b, Self::total_cmp),
});
