//! The library's completion queues, receive queues and queue pairs.

use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use memlane_plugin_api::{Error, Result, Status};

use super::{Device, Owned, done, made, never_block, resolving};
use crate::sys::*;

/// A completion queue with its channel, if anyone sleeps on it.
pub struct Completions {
    pub(super) queue: Owned<std::ffi::c_void>,
    channel: Option<Owned<ibv_comp_channel>>,
}

impl Completions {
    pub fn new(device: &Arc<Device>, entries: usize) -> Result<Arc<Self>> {
        let functions = device.functions;
        // SAFETY: the context is open.
        let channel = unsafe { (functions.ibv_create_comp_channel)(device.context) };
        let channel = made(channel, "make a completion channel")?;
        let channel = device.own(channel, functions.ibv_destroy_comp_channel);
        let completions = Self::with_channel(device, entries, Some(channel))?;
        never_block(completions.fd())?;
        Ok(completions)
    }

    /// One that is only polled.
    pub fn unwatched(device: &Arc<Device>, entries: usize) -> Result<Arc<Self>> {
        Self::with_channel(device, entries, None)
    }

    fn with_channel(
        device: &Arc<Device>,
        entries: usize,
        channel: Option<Owned<ibv_comp_channel>>,
    ) -> Result<Arc<Self>> {
        let (functions, raw) = (
            device.functions,
            channel.as_ref().map_or(null_mut(), |own| own.raw),
        );
        // SAFETY: the context is open, and the channel outlives the queue.
        let queue = unsafe {
            (functions.ibv_create_cq)(device.context, entries as i32, null_mut(), raw, 0)
        };
        let queue = made(queue, "make a completion queue")?;
        let queue = device.own(queue, functions.ibv_destroy_cq);
        Ok(Arc::new(Self { queue, channel }))
    }

    fn channel(&self) -> *mut ibv_comp_channel {
        (self.channel.as_ref().map(|own| own.raw)).expect("nobody sleeps on an unwatched queue")
    }

    /// Fills the start of `entries`, and returns how many.
    #[inline]
    pub fn poll(&self, entries: &mut [ibv_wc]) -> Result<usize> {
        let poll = self.queue.device.operations().poll_cq;
        // SAFETY: the queue is alive and `entries` has that much room.
        let count = poll.map_or(-1, |poll| unsafe {
            poll(self.queue.raw, entries.len() as i32, entries.as_mut_ptr())
        });
        usize::try_from(count)
            .map_err(|_| Error::new(Status::DEVICE, "the completion queue has failed"))
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.channel()).fd) }
    }

    /// Makes the next completion wake the descriptor.
    pub fn arm(&self) -> Result<()> {
        let notify = self.queue.device.operations().req_notify_cq;
        // SAFETY: the queue is alive.
        done(
            notify.map_or(libc::ENOSYS, |notify| unsafe { notify(self.queue.raw, 0) }),
            "arm the completion queue",
        )
    }

    /// Takes the wake-ups out of the descriptor, and returns how many.
    pub fn acknowledge(&self) -> u32 {
        let (functions, mut queue, mut context, mut count) =
            (self.queue.device.functions, null_mut(), null_mut(), 0);
        // SAFETY: the channel is alive, and names only its one queue.
        unsafe {
            while (functions.ibv_get_cq_event)(self.channel(), &mut queue, &mut context) == 0 {
                (functions.ibv_ack_cq_events)(queue, 1);
                count += 1;
            }
        }
        count
    }
}

/// # Safety
/// `queue` is alive, and the chain and its buffers are fit for `post`.
#[inline]
unsafe fn post<Q, R>(post: Option<Post<Q, R>>, queue: *mut Q, first: *mut R) -> Result<()> {
    // SAFETY: the caller's promise.
    done(
        post.map_or(libc::ENOSYS, |post| unsafe {
            post(queue, first, &mut null_mut())
        }),
        "post a work request",
    )
}

pub struct SharedQueue(pub(super) Owned<std::ffi::c_void>);

impl SharedQueue {
    pub fn new(device: &Arc<Device>, entries: usize) -> Result<Arc<Self>> {
        let mut attributes = ibv_srq_init_attr {
            max_wr: entries as u32,
            max_sge: 1,
            ..ibv_srq_init_attr::ZERO
        };
        // SAFETY: the domain is alive.
        let raw = unsafe { (device.functions.ibv_create_srq)(device.domain, &mut attributes) };
        Ok(Arc::new(Self(device.own(
            made(raw, "make a shared receive queue")?,
            device.functions.ibv_destroy_srq,
        ))))
    }

    /// # Safety
    /// The chain is well formed, and its buffers are the NIC's until they complete.
    #[inline]
    pub unsafe fn receive(&self, first: *mut ibv_recv_wr) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { post(self.0.device.operations().post_srq_recv, self.0.raw, first) }
    }
}

pub struct QueuePair {
    pub(super) pair: Owned<ibv_qp>,
    pub(super) _queues: ([Arc<Completions>; 2], Option<Arc<SharedQueue>>),
    pub number: u32,
}

impl QueuePair {
    /// A reliable one if it is given a shared queue, and otherwise one for datagrams.
    pub fn new(
        sent: &Arc<Completions>,
        received: &Arc<Completions>,
        shared: Option<&Arc<SharedQueue>>,
        cap: ibv_qp_cap,
    ) -> Result<Self> {
        let device = &sent.queue.device;
        let mut attributes = ibv_qp_init_attr {
            send_cq: sent.queue.raw,
            recv_cq: received.queue.raw,
            srq: shared.map_or(null_mut(), |shared| shared.0.raw),
            cap,
            qp_type: if shared.is_some() {
                IBV_QPT_RC
            } else {
                IBV_QPT_UD
            },
            ..ibv_qp_init_attr::ZERO
        };
        // SAFETY: the domain is alive, and the result keeps the queues alive.
        unsafe {
            let raw = made(
                (device.functions.ibv_create_qp)(device.domain, &mut attributes),
                "make a queue pair",
            )?;
            Ok(Self {
                pair: device.own(raw, device.functions.ibv_destroy_qp),
                _queues: ([sent.clone(), received.clone()], shared.cloned()),
                number: (*raw).qp_num,
            })
        }
    }

    /// Moves to `state`, and sets the attributes in `mask`.
    pub fn modify(&self, state: u32, mask: u32, attributes: &ibv_qp_attr) -> Result<()> {
        let mut attributes = ibv_qp_attr {
            qp_state: state,
            ..*attributes
        };
        let modify = self.pair.device.functions.ibv_modify_qp;
        // SAFETY: the queue pair is alive.
        let call = || unsafe { modify(self.pair.raw, &mut attributes, mask | IBV_QP_STATE) };
        done(resolving(call), "set up a queue pair")
    }

    /// # Safety
    /// The chain is well formed, and its buffers are the NIC's until they complete or this is
    /// dropped.
    #[inline]
    pub unsafe fn send(&self, first: *mut ibv_send_wr) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            post(
                self.pair.device.operations().post_send,
                self.pair.raw,
                first,
            )
        }
    }

    /// # Safety
    /// As for `send`.
    pub unsafe fn receive(&self, first: *mut ibv_recv_wr) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            post(
                self.pair.device.operations().post_recv,
                self.pair.raw,
                first,
            )
        }
    }
}
