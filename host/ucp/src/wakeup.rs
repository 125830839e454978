//! Sleeping until a worker has work.
//!
//! Any use of the runtime's worker undoes its arming, while UCX's lasts. So a use wakes the sleeper,
//! which then arms again.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use memlane::{Error, ErrorKind};
use rustix::event::{PollFd, PollFlags, epoll, poll};

use crate::status::{Result, Status, status, unsupported};
use crate::sys::*;
use crate::worker::Worker;

pub struct Wakeup {
    /// The runtime's descriptor, which lives as long as the worker.
    fd: RawFd,
    /// It was added to the client's own epoll set.
    is_external: bool,
}

impl Wakeup {
    pub fn new(core: &memlane::Worker, params: &Masked<ucp_worker_params_t>) -> Result<Self> {
        let external =
            field!(params.event_fd, UCP_WORKER_PARAM_FIELD_EVENT_FD).filter(|&fd| fd >= 0);
        if let Some(set) = external {
            let data = field!(params.user_data, UCP_WORKER_PARAM_FIELD_USER_DATA).unwrap_or(0);
            let events = field!(params.events, UCP_WORKER_PARAM_FIELD_EVENTS).unwrap_or(0);
            let mut flags = epoll::EventFlags::IN;
            flags.set(epoll::EventFlags::ET, events & UCP_WAKEUP_EDGE != 0);
            // SAFETY: the client keeps it open during the call.
            let set = unsafe { BorrowedFd::borrow_raw(set) };
            let data = epoll::EventData::new_u64(data as u64);
            epoll::add(set, core.wakeup_fd(), data, flags).map_err(|error| {
                let message = format!("cannot add the worker to its event_fd: {error}");
                Error::new(ErrorKind::InvalidArgument, message)
            })?;
        }
        Ok(Self {
            fd: core.wakeup_fd().as_raw_fd(),
            is_external: external.is_some(),
        })
    }
}

impl Worker {
    pub fn disarm(&self) {
        if self.lock.disarm() {
            self.waker.wake();
        }
    }

    /// False if there is work.
    fn arm(&self) -> bool {
        let _entered = self.enter_quietly();
        self.collect(None);
        let is_armed = self.core(|core| core.arm()) && !self.has_chores();
        match is_armed {
            true => self.lock.arm(),
            // This call may have taken a wake that was meant for another thread.
            false => self.disarm(),
        }
        is_armed
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_efd(worker: &Worker, fd: Out<RawFd>) -> Status {
    status(|| {
        if worker.wakeup.is_external {
            return Err(unsupported(
                "ucp_worker_get_efd on a worker with an event_fd",
            ));
        }
        fd.write(worker.wakeup.fd);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_arm(worker: &Worker) -> Status {
    status(|| worker.arm().then_some(()).ok_or(Status(UCS_ERR_BUSY)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait(worker: &Worker) -> Status {
    status(|| {
        if worker.arm() {
            // SAFETY: it lives as long as the worker.
            let fd = unsafe { BorrowedFd::borrow_raw(worker.wakeup.fd) };
            // A signal ends it early, which is allowed.
            let _ = poll(&mut [PollFd::from_borrowed_fd(fd, PollFlags::IN)], None);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_signal(worker: &Worker) -> Status {
    worker.waker.wake();
    Status::OK
}

/// A store by a peer wakes nobody, so it only pauses.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait_mem(_worker: *const Worker, _address: *const u8) {
    std::hint::spin_loop();
}
