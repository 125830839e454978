//! Many workers in one thread, which all send to each other at once. The RDMA guest's tests use it too.

use std::time::{Duration, Instant};

use memlane::{Buffer, Config, Context, Endpoint, Filter, SendOptions, Worker};

pub struct AllToAll {
    pub workers: Vec<Worker>,
    endpoints: Vec<Vec<Endpoint>>,
    contexts: Vec<Context>,
}

impl AllToAll {
    /// `TEST_WORKERS` takes the place of `count`.
    pub fn new(configs: &[Config], count: usize) -> Self {
        let wanted = std::env::var("TEST_WORKERS").map(|text| text.parse().unwrap());
        Self::of(configs, wanted.unwrap_or(count))
    }

    /// The workers take the configurations in turn.
    pub fn of(configs: &[Config], count: usize) -> Self {
        let contexts = Vec::from_iter(configs.iter().map(|one| Context::with_config(one).unwrap()));
        let workers = contexts.iter().cycle().map(|one| one.worker().unwrap());
        let mut workers = Vec::from_iter(workers.take(count));
        let addresses = Vec::from_iter(workers.iter().map(|worker| worker.address().clone()));
        let endpoints = workers.iter_mut().map(|worker| {
            Vec::from_iter(addresses.iter().map(|peer| worker.connect(peer).unwrap()))
        });
        Self {
            endpoints: endpoints.collect(),
            workers,
            contexts,
        }
    }

    pub fn count(&self, name: &str) -> u64 {
        self.contexts.iter().map(|one| one.counters()[name]).sum()
    }

    /// Every worker sends to every other, all to the first one first. `each_round` sees it go on.
    pub fn exchange(&mut self, size: usize, mut each_round: impl FnMut()) {
        let count = self.workers.len();
        let message =
            |from: usize| Vec::from_iter((0..size).map(|at| (from >> (at % 2 * 8)) as u8));
        let messages = Vec::from_iter((0..count).map(message));
        let mut rooms = vec![vec![0xff; count * size]; count];
        let mut requests = vec![Vec::new(); count];
        for (own, worker) in self.workers.iter_mut().enumerate() {
            for (peer, room) in rooms[own].chunks_mut(size).enumerate() {
                if peer == own {
                    room.copy_from_slice(&messages[own]);
                    continue;
                }
                let (endpoint, options) = (self.endpoints[own][peer], SendOptions::new());
                let (bytes, room) = (messages[own].as_ptr(), room.as_mut_ptr());
                // SAFETY: the buffers outlive the requests.
                requests[own].extend(unsafe {
                    [
                        worker.post_receive(Filter::tag(peer as u64), Buffer::new(room, size)),
                        worker.post_send(endpoint, own as u64, Buffer::new(bytes, size), options),
                    ]
                    .map(Result::unwrap)
                });
            }
        }
        let (mut left, mut last_change) = (usize::MAX, Instant::now());
        while left > 0 {
            for (worker, requests) in self.workers.iter_mut().zip(&mut requests) {
                worker.wait_for_activity(Some(Duration::ZERO));
                _ = (0..16).all(|_| worker.progress() > 0);
                requests.retain(|&request| worker.test(request).map(Result::unwrap).is_none());
            }
            each_round();
            let now = requests.iter().map(Vec::len).sum();
            if std::mem::replace(&mut left, now) != now {
                last_change = Instant::now();
            }
            assert!(last_change.elapsed().as_secs() < 60, "{left} requests hang");
            // The NIC may need this core.
            std::thread::sleep(Duration::from_micros(200));
        }
        let all = messages.concat();
        assert!(rooms.iter().all(|room| *room == all));
    }
}

/// Together, as the ranks of a job do. One at a time, each would wait for the others to hear of it.
impl Drop for AllToAll {
    fn drop(&mut self) {
        std::thread::scope(|scope| {
            for worker in self.workers.drain(..) {
                scope.spawn(|| drop(worker));
            }
        });
    }
}
