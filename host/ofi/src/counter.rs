//! Counters of completed operations. Reading one drives all the endpoints of its domain.

use crate::domain::Domain;
use crate::error::{Code, count, given, only, require, status};
use crate::object::Object;
use crate::sys::*;
use crate::wait;

type Handle = Object<fid_cntr>;

/// Failures, then successes.
#[derive(Default)]
pub struct Counter([u64; 2]);

impl Counter {
    fn value(&mut self, of_successes: bool) -> &mut u64 {
        &mut self.0[usize::from(of_successes)]
    }

    pub fn add(&mut self, of_successes: bool, amount: u64) {
        let value = self.value(of_successes);
        *value = value.wrapping_add(amount);
    }
}

pub unsafe extern "C" fn open(
    domain: *const Domain,
    attr: *const fi_cntr_attr,
    out: *mut *mut Handle,
    context: usize,
) -> isize {
    // SAFETY: libfabric's contract.
    unsafe {
        Object::open(domain, out, |_, state| {
            let attr = given(attr)?;
            only(attr.flags, 0)?;
            require(attr.events == FI_CNTR_EVENTS_COMP, FI_ENOSYS)?;
            wait::check_kind(attr.wait_obj)?;
            let ops = table!(fi_ops { close: close });
            let counter = fid_cntr {
                fid: fid {
                    fclass: FI_CLASS_CNTR,
                    context,
                    ops,
                },
                ops: table!(fi_ops_cntr {
                    read: read::<true>,
                    readerr: read::<false>,
                    add: add::<true>,
                    adderr: add::<false>,
                    set: set::<true>,
                    seterr: set::<false>,
                    wait: wait_for,
                }),
            };
            Ok((counter, state.resources.counters.insert(Counter::default())))
        })
    }
}

unsafe extern "C" fn close(counter: *mut Handle) -> isize {
    // SAFETY: libfabric's contract.
    unsafe {
        Object::close(counter, |state, index| {
            state.check_unused(|endpoint| endpoint.counters.contains(&Some(index)))?;
            state.resources.counters.remove(index);
            Ok(())
        })
    }
}

unsafe extern "C" fn read<const OF_SUCCESSES: bool>(counter: &Handle) -> u64 {
    let mut value = 0;
    count(|| {
        // SAFETY: libfabric's contract.
        let mut state = unsafe { counter.data() };
        let is_active = state.progress() > 0;
        value = *state.resources.counters[counter.index].value(OF_SUCCESSES);
        wait::after_poll(state, is_active);
        Ok(0)
    });
    value
}

extern "C" fn add<const OF_SUCCESSES: bool>(counter: &Handle, amount: u64) -> isize {
    status(|| {
        counter.control().resources.counters[counter.index].add(OF_SUCCESSES, amount);
        Ok(())
    })
}

extern "C" fn set<const OF_SUCCESSES: bool>(counter: &Handle, value: u64) -> isize {
    status(|| {
        *counter.control().resources.counters[counter.index].value(OF_SUCCESSES) = value;
        Ok(())
    })
}

unsafe extern "C" fn wait_for(counter: &Handle, threshold: u64, timeout: i32) -> isize {
    let mut failures_before = None;
    // SAFETY: libfabric's contract.
    status(|| unsafe {
        let outcome = wait::until(counter, timeout, |state| {
            let before =
                *failures_before.get_or_insert(state.resources.counters[counter.index].0[0]);
            let is_active = state.progress() > 0;
            let outcome = match state.resources.counters[counter.index].0 {
                [_, successes] if successes >= threshold => Some(Ok(())),
                [failures, _] => (failures != before).then_some(Err(Code(FI_EAVAIL))),
            };
            (outcome, is_active)
        });
        outcome.unwrap_or(Err(Code(FI_ETIMEDOUT)))
    })
}
