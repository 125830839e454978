//! The operations in flight, oldest first. It never allocates once it is made.

use std::collections::VecDeque;

use memlane::{Request, Result, Worker};

pub struct Window {
    pending: VecDeque<Request>,
    depth: usize,
}

impl Window {
    pub fn new(depth: usize) -> Self {
        Self {
            pending: VecDeque::with_capacity(depth),
            depth,
        }
    }

    /// Waits until one more operation may start.
    #[inline(always)]
    pub fn make_room(&mut self, worker: &mut Worker) -> Result<()> {
        if self.pending.len() == self.depth
            && let Some(oldest) = self.pending.pop_front()
        {
            worker.wait(oldest)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn add(&mut self, worker: &mut Worker, request: Request) -> Result<()> {
        if !request.is_immediate() {
            match worker.test(request) {
                Some(result) => _ = result?,
                None => self.pending.push_back(request),
            }
        }
        Ok(())
    }

    pub fn drain(&mut self, worker: &mut Worker) -> Result<()> {
        self.pending
            .drain(..)
            .try_for_each(|request| worker.wait(request).map(drop))
    }
}
