//! Groups of many ranks, which are threads with a context each, and of two processes.

mod failures;
mod halos;
mod processes;
mod reductions;
mod several;

use std::sync::{Barrier, Mutex};

use memlane::{Context, Group, Halo, HaloSegment};

use crate::harness::process::{self, Line};
use crate::harness::{Lane, cases, pattern, same};

/// Which ranks can map each other's memory.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    OneNode,
    Apart,
    /// Every third rank has only TCP.
    Mixed,
}

const LAYOUTS: [Layout; 3] = [Layout::OneNode, Layout::Apart, Layout::Mixed];

impl Layout {
    fn maps(self, rank: usize) -> bool {
        self == Self::OneNode || self == Self::Mixed && rank % 3 != 1
    }

    fn context(self, rank: usize) -> Context {
        let transports = if self.maps(rank) { "shm,tcp" } else { "tcp" };
        Context::with_config(cases::config().set("transports", transports)).unwrap()
    }
}

/// Runs a test in a process of its own, under the time limit.
fn isolated(entry: fn(Line)) {
    process::run("the group", Lane::Shm.command(entry));
}

/// The application's own way for its ranks to meet.
pub struct Meeting {
    table: Mutex<Vec<Vec<u8>>>,
    barrier: Barrier,
}

impl Meeting {
    fn allgather(&self, rank: usize, mine: &[u8], all: &mut [u8]) -> memlane::Result<()> {
        self.table.lock().unwrap()[rank] = mine.into();
        self.barrier.wait();
        all.copy_from_slice(&self.table.lock().unwrap().concat());
        self.barrier.wait();
        Ok(())
    }

    pub fn join(&self, context: &Context, rank: usize) -> Group {
        let size = self.table.lock().unwrap().len();
        Group::new(context, rank, size, |mine, all| {
            self.allgather(rank, mine, all)
        })
        .unwrap()
    }
}

pub fn threads<T: Send>(size: usize, body: impl Fn(usize, &Meeting) -> T + Sync) -> Vec<T> {
    let meeting = Meeting {
        table: Mutex::new(vec![Vec::new(); size]),
        barrier: Barrier::new(size),
    };
    let (body, meeting) = (&body, &meeting);
    std::thread::scope(|scope| {
        let threads =
            Vec::from_iter((0..size).map(|rank| scope.spawn(move || body(rank, meeting))));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
    })
}

/// Runs `body` on each rank of a group, and returns what each returned.
fn ranks<T: Send>(size: usize, layout: Layout, body: impl Fn(Group) -> T + Sync) -> Vec<T> {
    threads(size, |rank, meeting| {
        body(meeting.join(&layout.context(rank), rank))
    })
}

/// One rank's part of a pattern.
struct Part {
    rank: usize,
    sends: Vec<HaloSegment>,
    receives: Vec<HaloSegment>,
    /// The number of each segment's edge.
    sent: Vec<usize>,
    received: Vec<usize>,
}

impl Part {
    /// `edges` are all ranks' segments, each a sender, a receiver and a count.
    fn of(rank: usize, edges: &[(usize, usize, usize)]) -> Self {
        let numbers = |end: fn(&(usize, usize, usize)) -> usize| {
            Vec::from_iter((0..edges.len()).filter(|&edge| end(&edges[edge]) == rank))
        };
        let (sent, received) = (numbers(|edge| edge.0), numbers(|edge| edge.1));
        let to = |&edge: &usize| HaloSegment::new(edges[edge].1, edges[edge].2);
        let from = |&edge: &usize| HaloSegment::new(edges[edge].0, edges[edge].2);
        Self {
            rank,
            sends: sent.iter().map(to).collect(),
            receives: received.iter().map(from).collect(),
            sent,
            received,
        }
    }

    /// Each rank sends `count` items to both of its neighbours in a ring.
    fn in_ring(group: &Group, count: usize) -> Self {
        let size = group.size();
        let both = |rank| [1, size - 1].map(|step| (rank, (rank + step) % size, count));
        Self::of(group.rank(), &Vec::from_iter((0..size).flat_map(both)))
    }

    fn plan(&self, group: &mut Group, options: &memlane::HaloOptions) -> Halo {
        group.halo(&self.sends, &self.receives, options).unwrap()
    }

    fn start(&self, halo: &mut Halo, round: usize, item_size: usize) -> memlane::Result<()> {
        let segment = |(&edge, segment): (&usize, &HaloSegment)| {
            pattern((round * 1000 + edge) as u64, segment.count * item_size)
        };
        let packed = Vec::from_iter(self.sent.iter().zip(&self.sends).map(segment)).concat();
        halo.send_slice(item_size)?.copy_from_slice(&packed);
        // Asking again keeps what was packed.
        halo.send_buffer(item_size)?;
        halo.start(item_size)
    }

    #[track_caller]
    fn verify(&self, halo: &Halo, round: usize, item_size: usize) {
        for (index, (edge, segment)) in self.received.iter().zip(&self.receives).enumerate() {
            let expected = pattern((round * 1000 + edge) as u64, segment.count * item_size);
            same(halo.received_slice(index).unwrap(), &expected);
        }
    }

    fn round(&self, halo: &mut Halo, round: usize, item_size: usize) -> memlane::Result<()> {
        self.start(halo, round, item_size)?;
        halo.wait()?;
        self.verify(halo, round, item_size);
        Ok(())
    }
}

/// A number that depends only on its arguments.
fn random(seed: usize, index: usize, end: usize) -> usize {
    let mixed = ((seed as u64) << 32 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 33) as usize % end
}
