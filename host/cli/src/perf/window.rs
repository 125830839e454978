//! The operations in flight, oldest first. It never allocates once it is made.

use memlane::{Request, Result, Worker};

pub struct Window {
    /// A ring, in which a free place holds a request that is done.
    requests: Box<[Request]>,
    next: usize,
}

impl Window {
    pub fn new(depth: usize) -> Self {
        Self {
            requests: vec![Request::done(); depth].into(),
            next: 0,
        }
    }

    /// Waits until one more operation may start.
    #[inline(always)]
    pub fn make_room(&mut self, worker: &mut Worker) -> Result<()> {
        let oldest = std::mem::replace(&mut self.requests[self.next], Request::done());
        if !oldest.is_immediate() {
            worker.wait(oldest)?;
        }
        Ok(())
    }

    /// There is room.
    #[inline]
    pub fn add(&mut self, request: Request) {
        self.requests[self.next] = request;
        self.next += 1;
        if self.next == self.requests.len() {
            self.next = 0;
        }
    }

    pub fn drain(&mut self, worker: &mut Worker) -> Result<()> {
        for _ in 0..self.requests.len() {
            self.make_room(worker)?;
            self.add(Request::done());
        }
        Ok(())
    }
}
