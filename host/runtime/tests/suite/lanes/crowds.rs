//! One worker with many peers, most of which are idle or away. They are all workers of rank 0.

use memlane::{Endpoint, Filter, SendOptions, Worker};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::*;

/// More than a word has bits.
const PEERS: usize = 70;
const CROWD: cases::Case = HOST
    .after(allow_descriptors)
    .with(&[("MEMLANE_YIELD_TIME", "0")]);

on_lanes! { [shm shm_denied tcp minimal offload]
    any_of_many_idle_peers_wakes_a_sleeping_worker: CROWD,
    peers_that_are_away_do_not_hold_up_the_others: CROWD,
}

fn allow_descriptors() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )
    .unwrap();
}

fn crowd(rank: &Rank) -> Vec<(Worker, Endpoint)> {
    let join = |_| {
        let mut worker = rank.context().worker().unwrap();
        let peer = worker.connect(&rank.peer_address).unwrap();
        (worker, peer)
    };
    (0..PEERS).map(join).collect()
}

fn any_of_many_idle_peers_wakes_a_sleeping_worker(rank: &mut Rank, _: Endpoint) {
    let (turns, mut room) = (
        (0..3 * PEERS).map(|turn| (turn as u64, turn * 31 % PEERS)),
        [0; 20],
    );
    if rank.index == 0 {
        let mut crowd = crowd(rank);
        for (tag, index) in turns {
            let (worker, peer) = &mut crowd[index];
            worker.send(*peer, tag, &pattern(tag, 20)).unwrap();
            worker.receive(Filter::tag(tag), &mut room).unwrap();
            same(&room, &pattern(tag, 20));
        }
        return;
    }
    let mut sources = [None; PEERS];
    for (tag, index) in turns {
        let source = rank
            .receive(Filter::ANY, &mut room)
            .unwrap()
            .source
            .unwrap();
        assert_eq!(*sources[index].get_or_insert(source), source);
        rank.send(source, tag, &room).unwrap();
    }
}

fn peers_that_are_away_do_not_hold_up_the_others(rank: &mut Rank, _: Endpoint) {
    const SIZE: usize = 400_000;
    if rank.index == 1 {
        let answer = |_| {
            let asked = rank.receive(Filter::ANY, &mut []).unwrap();
            rank.start_send(
                asked.source.unwrap(),
                0,
                pattern(asked.tag, SIZE),
                SendOptions::new(),
            )
        };
        let sends: Vec<_> = (0..PEERS).map(answer).collect();
        return sends
            .into_iter()
            .for_each(|send| _ = rank.finish(send).0.unwrap());
    }
    // Each starts its receive, which takes up the sender's buffers, and then makes no call.
    let (mut crowd, mut receives) = (crowd(rank), Vec::new());
    for (tag, (worker, peer)) in (0..).zip(&mut crowd) {
        worker.send(*peer, tag, b"").unwrap();
        worker.wait_until(None, |worker| worker.probe(Filter::ANY).unwrap().is_some());
        receives.push((tag, worker.start_receive(Filter::ANY, vec![0; SIZE])));
    }
    for ((tag, receive), (worker, _)) in receives.into_iter().zip(&mut crowd).rev() {
        let (result, room) = worker.finish(receive);
        result.unwrap();
        same(&room, &pattern(tag, SIZE));
    }
}
