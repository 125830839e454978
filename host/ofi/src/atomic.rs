//! The atomic calls: which are offered, and their arguments. `update` carries them out.

use std::ffi::c_void;

use libc::iovec;

use crate::buffer::Memory;
use crate::domain::Resources;
use crate::endpoint::{Endpoint, transfers};
use crate::error::{Code, Result, given, only, place, require, status};
use crate::info::{INJECT_SIZE, IOV_LIMIT, TX_FLAGS};
use crate::operation::{Operation, Parts, Then};
use crate::region::remote_key;
use crate::rma::Target;
use crate::sys::*;
use crate::update::Update;

/// The most items in one call. Any call may be injected.
pub const MAX_COUNT: usize = INJECT_SIZE / 8;

pub const OPS: &fi_ops_atomic = table!(fi_ops_atomic {
    write: write,
    writev: writev,
    writemsg: writemsg,
    inject: inject,
    readwrite: fetch,
    readwritev: fetchv,
    readwritemsg: fetchmsg,
    compwrite: compare,
    compwritev: comparev,
    compwritemsg: comparemsg,
    writevalid: is_valid::<0>,
    readwritevalid: is_valid::<FI_FETCH_ATOMIC>,
    compwritevalid: is_valid::<FI_COMPARE_ATOMIC>,
});

/// The width of an item, if the operation is offered in the calls that `family` stands for.
fn width(datatype: i32, op: i32, family: u64) -> Result<usize> {
    let (width, is_integer) = match datatype {
        FI_INT32 | FI_UINT32 => (4, true),
        FI_INT64 | FI_UINT64 => (8, true),
        FI_FLOAT => (4, false),
        FI_DOUBLE => (8, false),
        _ => return Err(Code(FI_EOPNOTSUPP)),
    };
    let is_offered = match op {
        FI_SUM | FI_BOR | FI_BAND | FI_BXOR | FI_MIN | FI_MAX | FI_LOR | FI_LAND | FI_LXOR => {
            is_integer && family != FI_COMPARE_ATOMIC
        }
        FI_ATOMIC_WRITE => family != FI_COMPARE_ATOMIC,
        FI_ATOMIC_READ => family == FI_FETCH_ATOMIC,
        FI_CSWAP => is_integer && family == FI_COMPARE_ATOMIC,
        _ => false,
    };
    require(is_offered, FI_EOPNOTSUPP).map(|()| width)
}

struct Call<'a> {
    operands: &'a [fi_ioc],
    expected: Option<&'a [fi_ioc]>,
    results: Option<&'a [fi_ioc]>,
    target: Target,
    /// How many items the target has, if the call says.
    count: Option<usize>,
    datatype: i32,
    op: i32,
    context: usize,
    flags: u64,
}

impl<'a> Call<'a> {
    fn new(
        operands: &'a [fi_ioc],
        (peer, address, key): (u64, u64, u64),
        (datatype, op): (i32, i32),
        context: usize,
        flags: u64,
    ) -> Self {
        let target = Target { peer, address, key };
        Self {
            operands,
            expected: None,
            results: None,
            target,
            count: None,
            datatype,
            op,
            context,
            flags,
        }
    }

    /// # Safety
    /// The message and its arrays are valid during `'a`.
    unsafe fn from_message(
        endpoint: &Endpoint,
        message: *const fi_msg_atomic,
        flags: u64,
    ) -> Result<Self> {
        only(flags, TX_FLAGS | FI_MORE)?;
        // SAFETY: the caller's promise.
        let (message, operands, remote) = unsafe {
            let message = given(message)?;
            require(message.rma_iov_count == 1, FI_EINVAL)?;
            let count = if message.op == FI_ATOMIC_READ {
                0
            } else {
                message.iov_count
            };
            (
                message,
                items(message.msg_iov, count)?,
                given(message.rma_iov)?,
            )
        };
        let (target, kind) = (
            (message.addr, remote.addr, remote.key),
            (message.datatype, message.op),
        );
        let call = Self::new(
            operands,
            target,
            kind,
            message.context,
            flags | endpoint.tx.implied,
        );
        Ok(Self {
            count: Some(remote.count),
            ..call
        })
    }

    fn fetching(self, results: &'a [fi_ioc]) -> Self {
        Self {
            results: Some(results),
            ..self
        }
    }

    fn comparing(self, expected: &'a [fi_ioc]) -> Self {
        Self {
            expected: Some(expected),
            ..self
        }
    }
}

fn total(array: &[fi_ioc]) -> usize {
    array
        .iter()
        .fold(0, |sum, piece| sum.saturating_add(piece.count))
}

impl Endpoint {
    /// # Safety
    /// The results are valid until the operation completes, and the other arrays during the call.
    unsafe fn atomics(&mut self, resources: &mut Resources, call: Call<'_>) -> Result<()> {
        let Call {
            target,
            op,
            expected,
            results,
            ..
        } = call;
        let (family, way, access) = match (expected, results) {
            (Some(_), _) => (FI_COMPARE_ATOMIC, FI_READ, FI_REMOTE_READ | FI_REMOTE_WRITE),
            (_, None) => (0, FI_WRITE, FI_REMOTE_WRITE),
            _ if op == FI_ATOMIC_READ => (FI_FETCH_ATOMIC, FI_READ, FI_REMOTE_READ),
            _ => (FI_FETCH_ATOMIC, FI_READ, FI_REMOTE_READ | FI_REMOTE_WRITE),
        };
        let width = width(call.datatype, op, family)?;
        let operands = (op != FI_ATOMIC_READ).then_some(call.operands);
        let count = operands.or(results).map_or(0, total);
        require(count <= MAX_COUNT, FI_EMSGSIZE)?;
        let fits = |array: &[fi_ioc]| total(array) == count && array.len() <= IOV_LIMIT;
        let agree = [operands, expected, results]
            .into_iter()
            .flatten()
            .all(fits);
        require(
            agree && count > 0 && call.count.unwrap_or(count) == count,
            FI_EINVAL,
        )?;
        require(target.address.is_multiple_of(width as u64), FI_EINVAL)?;
        let peer = self.target(resources, target.peer)?;
        let key = remote_key(peer, target.key, access)?;
        self.admit_one_sided(resources, call.flags)?;

        let pieces = |array: Option<&[fi_ioc]>| -> Vec<iovec> {
            let piece = |piece: &fi_ioc| iovec {
                iov_base: piece.addr,
                iov_len: piece.count * width,
            };
            array.unwrap_or_default().iter().map(piece).collect()
        };
        // SAFETY: the caller's promise.
        let mut copy = |array| unsafe { self.gather(Memory::Pieces(&pieces(array)), INJECT_SIZE) };
        let update = Update {
            key,
            address: target.address,
            op,
            width,
            is_signed: [FI_INT32, FI_INT64].contains(&call.datatype),
            operands: copy(operands)?,
            expected: copy(expected)?,
            old: vec![0; count * width],
            results: pieces(results),
        };
        let parts = Parts {
            left: count,
            is_injected: call.flags & FI_INJECT != 0,
            then: Then::Store(Box::new(update)),
            ..Parts::default()
        };
        let flags = FI_ATOMIC | way | call.flags & FI_COMPLETION;
        let index = self.begin(Operation::new(call.context, flags), parts);
        self.start_update(resources, index);
        Ok(())
    }
}

transfers! {
    |endpoint, resources|

    fn write(
        addr: *mut c_void, count: usize, _region: usize, peer: u64, address: u64, key: u64,
        datatype: i32, op: i32, context: usize,
    ) {
        let (operands, flags) = (&[fi_ioc { addr, count }], endpoint.default_flags());
        endpoint.atomics(resources, Call::new(operands, (peer, address, key), (datatype, op), context, flags))
    }

    fn writev(
        operands: *const fi_ioc, _regions: usize, count: usize, peer: u64, address: u64, key: u64,
        datatype: i32, op: i32, context: usize,
    ) {
        let (operands, flags) = (items(operands, count)?, endpoint.default_flags());
        endpoint.atomics(resources, Call::new(operands, (peer, address, key), (datatype, op), context, flags))
    }

    fn writemsg(message: *const fi_msg_atomic, flags: u64) {
        endpoint.atomics(resources, Call::from_message(endpoint, message, flags)?)
    }

    fn inject(addr: *mut c_void, count: usize, peer: u64, address: u64, key: u64, datatype: i32, op: i32) {
        let operands = &[fi_ioc { addr, count }];
        endpoint.atomics(resources, Call::new(operands, (peer, address, key), (datatype, op), endpoint.context, FI_INJECT))
    }

    fn fetch(
        operands: *mut c_void, count: usize, _region: usize, results: *mut c_void, _result_region: usize,
        peer: u64, address: u64, key: u64, datatype: i32, op: i32, context: usize,
    ) {
        let [operands, results] = &[operands, results].map(|addr| [fi_ioc { addr, count }]);
        let call = Call::new(operands, (peer, address, key), (datatype, op), context, endpoint.default_flags());
        endpoint.atomics(resources, call.fetching(results))
    }

    fn fetchv(
        operands: *const fi_ioc, _regions: usize, count: usize,
        results: *const fi_ioc, _result_regions: usize, result_count: usize,
        peer: u64, address: u64, key: u64, datatype: i32, op: i32, context: usize,
    ) {
        let operands = items(operands, if op == FI_ATOMIC_READ { 0 } else { count })?;
        let call = Call::new(operands, (peer, address, key), (datatype, op), context, endpoint.default_flags());
        endpoint.atomics(resources, call.fetching(items(results, result_count)?))
    }

    fn fetchmsg(
        message: *const fi_msg_atomic, results: *const fi_ioc, _regions: usize, result_count: usize,
        flags: u64,
    ) {
        let call = Call::from_message(endpoint, message, flags)?;
        endpoint.atomics(resources, call.fetching(items(results, result_count)?))
    }

    fn compare(
        operands: *mut c_void, count: usize, _region: usize, expected: *mut c_void,
        _expected_region: usize, results: *mut c_void, _result_region: usize,
        peer: u64, address: u64, key: u64, datatype: i32, op: i32, context: usize,
    ) {
        let [operands, expected, results] = &[operands, expected, results].map(|addr| [fi_ioc { addr, count }]);
        let call = Call::new(operands, (peer, address, key), (datatype, op), context, endpoint.default_flags());
        endpoint.atomics(resources, call.comparing(expected).fetching(results))
    }

    fn comparev(
        operands: *const fi_ioc, _regions: usize, count: usize,
        expected: *const fi_ioc, _expected_regions: usize, expected_count: usize,
        results: *const fi_ioc, _result_regions: usize, result_count: usize,
        peer: u64, address: u64, key: u64, datatype: i32, op: i32, context: usize,
    ) {
        let (operands, flags) = (items(operands, count)?, endpoint.default_flags());
        let (expected, results) = (items(expected, expected_count)?, items(results, result_count)?);
        let call = Call::new(operands, (peer, address, key), (datatype, op), context, flags);
        endpoint.atomics(resources, call.comparing(expected).fetching(results))
    }

    fn comparemsg(
        message: *const fi_msg_atomic,
        expected: *const fi_ioc, _expected_regions: usize, expected_count: usize,
        results: *const fi_ioc, _result_regions: usize, result_count: usize, flags: u64,
    ) {
        let (expected, results) = (items(expected, expected_count)?, items(results, result_count)?);
        let call = Call::from_message(endpoint, message, flags)?;
        endpoint.atomics(resources, call.comparing(expected).fetching(results))
    }
}

unsafe extern "C" fn is_valid<const FAMILY: u64>(
    _: usize,
    datatype: i32,
    op: i32,
    count: *mut usize,
) -> isize {
    status(|| {
        width(datatype, op, FAMILY)?;
        // SAFETY: libfabric's contract.
        *unsafe { place(count) }? = MAX_COUNT;
        Ok(())
    })
}

pub unsafe extern "C" fn query(
    _: usize,
    datatype: i32,
    op: i32,
    attr: *mut fi_atomic_attr,
    flags: u64,
) -> isize {
    status(|| {
        require(flags & FI_TAGGED == 0, FI_EOPNOTSUPP)?;
        require(
            [0, FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC].contains(&flags),
            FI_EBADFLAGS,
        )?;
        let size = width(datatype, op, flags)?;
        // SAFETY: libfabric's contract.
        *unsafe { place(attr) }? = fi_atomic_attr {
            count: MAX_COUNT,
            size,
        };
        Ok(())
    })
}
