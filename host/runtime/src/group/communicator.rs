//! One group's place on its context's worker. It lasts as long as the group or any of its plans.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering, fence};

use super::control::GroupId;
use super::waiting::GroupWorker;
use crate::{Context, Result};

pub struct Communicator {
    pub group: GroupId,
    pub rank: usize,
    pub size: usize,
    pub shared: Arc<GroupWorker>,
}

impl std::ops::Deref for Communicator {
    type Target = GroupWorker;

    #[inline]
    fn deref(&self) -> &GroupWorker {
        &self.shared
    }
}

impl Communicator {
    /// It reaches nobody until the control plane has its directory.
    pub fn new(context: &Context, rank: usize, size: usize) -> Result<Arc<Self>> {
        let shared = context.shared_by_groups(|| GroupWorker::new(context))?;
        shared.note_caller();
        let group = shared.lock().open_group(rank, size);
        Ok(Arc::new(Self {
            group,
            rank,
            size,
            shared,
        }))
    }

    /// Wakes those of the ranks that sleep. It follows the stores of their flags.
    #[inline]
    pub fn wake<'a>(&self, wakeup_requests: impl IntoIterator<Item = (usize, &'a AtomicU32)>) {
        // Pairs with the fence in `GroupWorker::sleep`.
        fence(Ordering::SeqCst);
        for (rank, wakeup_request) in wakeup_requests {
            if wakeup_request.load(Ordering::Relaxed) != 0 {
                self.send_wakeup(rank, wakeup_request);
            }
        }
    }

    #[cold]
    fn send_wakeup(&self, rank: usize, wakeup_request: &AtomicU32) {
        if wakeup_request.swap(0, Ordering::Relaxed) != 0 && rank != self.rank {
            self.lock().send_wakeup(self.group, rank);
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.lock().close_group(self.group);
        }
    }
}
