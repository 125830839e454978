//! A long message on each route of a node is cut short after each of its steps, from either side.
//! Both workers are in one thread, so the steps come in a known order.

use std::time::{Duration, Instant};

use memlane::{Config, Context, Endpoint, Filter, Request, SendOptions, Worker};
use memlane_emulator::Control;

use super::costs::settle;
use crate::gpu::{Kind, Memory};
use crate::pattern::{assert_same, pattern};
use crate::rank::{Rank, emulator};

cases! {
    a_request_that_is_cut_short_at_any_step_leaves_its_buffer_alone: 1,
}

/// It is staged in three pieces, and is long enough for a sender to write it between GPUs.
const SIZE: usize = 260 << 10;

#[derive(Clone, Copy, Debug)]
enum Cut {
    Close(usize),
    Destroy(usize),
}

/// The sender or the receiver.
struct Side<'a> {
    worker: Option<Worker>,
    peer: Endpoint,
    memory: &'a Memory,
    request: Option<Request>,
    /// What its buffer held when its request succeeded.
    delivered: Option<Vec<u8>>,
}

impl Side<'_> {
    /// Makes progress. Once the request is over, the application reuses the buffer at once.
    fn step(&mut self, control: Control) {
        self.worker.as_mut().map(Worker::progress);
        let Some(request) = self.request else { return };
        let has_succeeded = match &mut self.worker {
            Some(worker) => worker.test(request).map(|result| result.is_ok()),
            None => Some(false),
        };
        if let Some(has_succeeded) = has_succeeded {
            control.set("DELAY_US", 0);
            self.delivered = has_succeeded.then(|| self.memory.read(0, SIZE));
            self.memory.write(0, &vec![0; SIZE]);
            control.set("DELAY_US", 2000);
            self.request = None;
        }
    }
}

/// Returns whether the message was through before the cut.
fn interrupt(context: &Context, memories: [&Memory; 2], cut: Cut, steps: usize) -> bool {
    let (control, bytes) = (emulator(), pattern(steps as u64, SIZE));
    let what = (memories.map(|memory| memory.kind), cut, steps);
    control.set("DELAY_US", 0);
    memories[0].write(0, &bytes);
    let [mut from, mut to] = [(); 2].map(|()| context.worker().unwrap());
    let peers = [from.connect(to.address()), to.connect(from.address())].map(Result::unwrap);
    let first = from.start_send(peers[0], 0, Vec::new(), SendOptions::new().synchronous());
    let _first = to.start_receive(Filter::tag(0), Vec::new());
    while from.is_pending(first.request()) {
        from.progress();
        to.progress();
    }
    // SAFETY: the memory outlives the workers.
    let requests = unsafe {
        [
            from.post_send(peers[0], 1, memories[0].part(0, SIZE), SendOptions::new()),
            to.post_receive(Filter::tag(1).source(peers[1]), memories[1].part(0, SIZE)),
        ]
    };
    settle(control);
    control.set("DELAY_US", 2000);
    let mut workers = [from, to].map(Some);
    let mut sides = [0, 1].map(|at| Side {
        worker: workers[at].take(),
        peer: peers[at],
        memory: memories[at],
        request: Some(*requests[at].as_ref().unwrap()),
        delivered: None,
    });
    for step in 0..steps {
        match step % 3 {
            2 => settle(control),
            at => sides[at].step(control),
        }
    }
    let is_over = |sides: &[Side<'_>]| sides.iter().all(|side| side.request.is_none());
    let was_through = is_over(&sides);
    let (Cut::Close(at) | Cut::Destroy(at)) = cut;
    let side = &mut sides[at];
    match (cut, &mut side.worker) {
        (Cut::Close(_), Some(worker)) => _ = worker.force_close(side.peer).unwrap(),
        _ => side.worker = None,
    }
    side.step(control);
    let start = Instant::now();
    while !is_over(&sides) {
        assert!(start.elapsed() < Duration::from_secs(20), "{what:?} hangs");
        sides.iter_mut().for_each(|side| side.step(control));
    }
    settle(control);
    control.set("DELAY_US", 0);
    assert_same(&memories[1].read(0, SIZE), &vec![0; SIZE], what);
    match &sides[1].delivered {
        Some(delivered) => assert_same(delivered, &bytes, what),
        None => assert!(sides[0].delivered.is_none(), "{what:?} was lost"),
    }
    was_through
}

fn a_request_that_is_cut_short_at_any_step_leaves_its_buffer_alone(rank: &mut Rank) {
    emulator().set("FAST_LINKS", 0);
    let [far, gpu] = rank.two_gpus();
    let context = Context::with_config(Config::new().set("transports", "^tcp")).unwrap();
    let kinds = [Kind::Device, Kind::Managed, Kind::Pinned, Kind::Host];
    let [device, managed, pinned, host] = kinds.map(|kind| gpu.allocate(kind, SIZE));
    let other = far.allocate(Kind::Device, SIZE);
    for memories in [
        [&device, &host],
        [&device, &pinned],
        [&pinned, &device],
        [&managed, &device],
        [&other, &device],
    ] {
        for cut in [0, 1]
            .map(Cut::Close)
            .into_iter()
            .chain([0, 1].map(Cut::Destroy))
        {
            let is_through = |steps| interrupt(&context, memories, cut, steps);
            assert!((0..60).any(is_through));
        }
    }
}
