//! Groups, allreduce and barrier.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};

use memlane::{Error, ErrorKind, Group, ReduceOp, Reducible, Result};

use crate::argument::{array, growable, input, known_flags, required};
use crate::context::{context_of, memlane_context_t};
use crate::handle::{self, Kind, Opaque};
use crate::status::{guard, invalid, memlane_status_t};

/// Processes that are numbered from zero, such as those of an MPI communicator. Every rank makes
/// the same calls on it in the same order. Two ranks connect when they first need each other.
pub struct memlane_group_t(UnsafeCell<Group>);

impl Opaque for memlane_group_t {
    const KINDS: &[Kind] = &[Kind::Group];
    const NAME: &str = "group";
}

#[inline(always)]
pub fn group_of<'call>(group: *mut memlane_group_t) -> Result<&'call mut Group> {
    // SAFETY: by the header's rules, one thread at a time uses it, and it calls no application code.
    Ok(unsafe { &mut *handle::get(group)?.0.get() })
}

/// Fills `all` with the `length` bytes at `mine` of every rank, in the order of the ranks, and
/// returns zero. Anything else is a failure.
pub type memlane_allgather_t = Option<
    unsafe extern "C" fn(
        mine: *const c_void,
        all: *mut c_void,
        length: usize,
        argument: *mut c_void,
    ) -> c_int,
>;

/// For memlane_group_create().
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_group_params_t {
    pub size: u64,
    /// None is defined.
    pub flags: u64,
}
growable!(memlane_group_params_t);

/// Forms a group of `size` ranks. `allgather` is called twice, and only during this call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_group_create(
    context: *mut memlane_context_t,
    rank: c_int,
    size: c_int,
    allgather: memlane_allgather_t,
    argument: *mut c_void,
    params: *const memlane_group_params_t,
    group: Option<&mut *mut memlane_group_t>,
) -> memlane_status_t {
    guard(|| {
        let (allgather, group) = (required(allgather, "allgather")?, required(group, "group")?);
        // SAFETY: the header's rules for structs.
        known_flags(unsafe { input(params, "params") }?.flags, 0)?;
        let (Ok(rank), Ok(size)) = (rank.try_into(), size.try_into()) else {
            return Err(invalid(format!(
                "there is no rank {rank} in a group of {size}"
            )));
        };
        let gather = |mine: &[u8], all: &mut [u8]| {
            let (length, mine, all) = (mine.len(), mine.as_ptr(), all.as_mut_ptr());
            // SAFETY: the application's own function and argument, and buffers as it expects them.
            match unsafe { allgather(mine.cast(), all.cast(), length, argument) } {
                0 => Ok(()),
                code => Err(Error::new(
                    ErrorKind::PeerFailed,
                    format!("the application's allgather failed with code {code}"),
                )),
            }
        };
        let made = Group::new(&context_of(context)?.clone(), rank, size, gather)?;
        *group = handle::insert(memlane_group_t(UnsafeCell::new(made)))?;
        Ok(())
    })
}

/// Ends the handle. It does not wait for other ranks, and the group's halo plans keep working.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_group_destroy(group: *mut memlane_group_t) -> memlane_status_t {
    guard(|| handle::destroy(group))
}

/// One of MEMLANE_TYPE_*.
pub type memlane_type_t = u32;
pub const MEMLANE_TYPE_INT32: memlane_type_t = 1;
pub const MEMLANE_TYPE_UINT32: memlane_type_t = 2;
pub const MEMLANE_TYPE_INT64: memlane_type_t = 3;
pub const MEMLANE_TYPE_UINT64: memlane_type_t = 4;
pub const MEMLANE_TYPE_FLOAT: memlane_type_t = 5;
pub const MEMLANE_TYPE_DOUBLE: memlane_type_t = 6;

/// One of MEMLANE_REDUCE_*.
pub type memlane_reduce_op_t = u32;
/// The sum. Integers wrap.
pub const MEMLANE_REDUCE_SUM: memlane_reduce_op_t = 1;
/// The least, or a NaN if there is one.
pub const MEMLANE_REDUCE_MIN: memlane_reduce_op_t = 2;
/// The greatest, or a NaN if there is one.
pub const MEMLANE_REDUCE_MAX: memlane_reduce_op_t = 3;

/// # Safety
/// `values` is null, or points to `count` writable elements.
#[inline(always)]
unsafe fn reduce<T: Reducible>(
    group: &mut Group,
    values: *mut c_void,
    count: usize,
    op: ReduceOp,
) -> Result<()> {
    if count > 0 && !values.cast::<T>().is_aligned() {
        return Err(invalid("`values` is not aligned for its type"));
    }
    // SAFETY: the caller's promise, and `array` has refused a null pointer.
    let values = unsafe {
        match array::<T>(values, count, "values")? {
            [] => &mut [],
            _ => std::slice::from_raw_parts_mut(values.cast::<T>(), count),
        }
    };
    group.allreduce(values, op)
}

/// Replaces each of `count` values in host memory by its reduction over all ranks. The order of the
/// operations depends only on the group's size, so every rank and every run gets the same bits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_group_allreduce(
    group: *mut memlane_group_t,
    values: *mut c_void,
    count: usize,
    value_type: memlane_type_t,
    op: memlane_reduce_op_t,
) -> memlane_status_t {
    guard(|| {
        let group = group_of(group)?;
        let op = match op {
            MEMLANE_REDUCE_SUM => ReduceOp::Sum,
            MEMLANE_REDUCE_MIN => ReduceOp::Min,
            MEMLANE_REDUCE_MAX => ReduceOp::Max,
            _ => return Err(invalid(format!("`op` is {op}, not a MEMLANE_REDUCE_*"))),
        };
        // SAFETY: the caller passes that many values of that type.
        unsafe {
            match value_type {
                MEMLANE_TYPE_INT32 => reduce::<i32>(group, values, count, op),
                MEMLANE_TYPE_UINT32 => reduce::<u32>(group, values, count, op),
                MEMLANE_TYPE_INT64 => reduce::<i64>(group, values, count, op),
                MEMLANE_TYPE_UINT64 => reduce::<u64>(group, values, count, op),
                MEMLANE_TYPE_FLOAT => reduce::<f32>(group, values, count, op),
                MEMLANE_TYPE_DOUBLE => reduce::<f64>(group, values, count, op),
                _ => Err(invalid(format!(
                    "`value_type` is {value_type}, not a MEMLANE_TYPE_*"
                ))),
            }
        }
    })
}

/// Returns once every rank has called it.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_group_barrier(group: *mut memlane_group_t) -> memlane_status_t {
    guard(|| group_of(group)?.barrier())
}
