//! What the tasks of one rank share. A task is a future that the rank's loop polls after every
//! progress, so it needs no waker.

use std::cell::{Cell, RefCell, RefMut};
use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};

use fastrand::Rng;
use memlane::{Completion, Context, Request, Result, Worker};

use crate::orders::{Counts, Sabotage};

pub struct Node {
    worker: RefCell<Worker>,
    random: RefCell<Rng>,
    counts: RefCell<Counts>,
    sabotage: Cell<Option<Sabotage>>,
    /// The kind of its device memory.
    pub gpu: Option<String>,
}

impl Node {
    pub fn new(seed: u64, sabotage: Option<Sabotage>) -> Self {
        let context = Context::new().unwrap();
        Self {
            worker: context.worker().unwrap().into(),
            random: Rng::with_seed(seed).into(),
            counts: RefCell::default(),
            sabotage: sabotage.into(),
            gpu: context.memory_kinds().into_iter().nth(1),
        }
    }

    pub fn worker(&self) -> RefMut<'_, Worker> {
        self.worker.borrow_mut()
    }

    pub fn below(&self, end: u64) -> u64 {
        self.random.borrow_mut().u64(..end)
    }

    pub fn count(&self, name: &str, amount: u64) {
        *self.counts.borrow_mut().entry(name.into()).or_default() += amount;
    }

    /// Its own counts, and the bytes that each lane has carried.
    pub fn counts(&self) -> Counts {
        let mut counts = self.worker().counters();
        counts.retain(|name, _| name.starts_with("lane."));
        counts.extend(self.counts.borrow().clone());
        counts
    }

    /// Whether this is the fault to commit. It is repeated, since a kill or a close can hide it.
    pub fn commits(&self, fault: Sabotage) -> bool {
        self.sabotage.get() == Some(fault)
    }

    /// The same, but true only once.
    pub fn commits_once(&self, fault: Sabotage) -> bool {
        self.commits(fault) && self.sabotage.take().is_some()
    }

    pub async fn finish(&self, request: Request) -> Result<Completion> {
        poll_fn(|_| {
            self.worker()
                .test(request)
                .map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Lets the other tasks and ranks get ahead, half of the time.
    pub async fn dawdle(&self) {
        let pause = Duration::from_micros(self.below(2) * self.below(3000));
        let start = Instant::now();
        until(|| start.elapsed() >= pause).await;
    }
}

pub async fn until(mut is_done: impl FnMut() -> bool) {
    poll_fn(|_| {
        if is_done() {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    })
    .await;
}

/// Starts the steps in order, and runs them all to their end, since each owns a buffer in use.
pub async fn all<T>(
    steps: impl Iterator<Item = impl Future<Output = Result<T>>>,
) -> Result<Vec<T>> {
    let mut steps: Vec<_> = steps.map(|step| (Box::pin(step), None)).collect();
    poll_fn(|context| {
        for (step, result) in steps.iter_mut().filter(|(_, result)| result.is_none()) {
            if let Poll::Ready(ended) = step.as_mut().poll(context) {
                *result = Some(ended);
            }
        }
        if steps.iter().any(|(_, result)| result.is_none()) {
            return Poll::Pending;
        }
        Poll::Ready(steps.drain(..).filter_map(|(_, result)| result).collect())
    })
    .await
}
