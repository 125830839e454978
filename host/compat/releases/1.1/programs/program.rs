//! A Rust program written against release 1.1. Two threads use each family of calls on each other.
#![allow(warnings, clippy::all)]

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use memlane::*;

const PATIENCE: Duration = Duration::from_secs(60);

struct Rank {
    number: usize,
    to: Sender<Vec<u8>>,
    from: Receiver<Vec<u8>>,
}

impl Rank {
    fn swap(&self, mine: &[u8]) -> Vec<u8> {
        self.to.send(mine.into()).unwrap();
        self.from.recv_timeout(PATIENCE).unwrap()
    }
}

fn swap(worker: &mut Worker, peer: Endpoint, mine: Vec<u8>) -> Result<Vec<u8>> {
    let filter = Filter::tag(0x70).mask(0xf0).source(peer);
    let receiving = worker.start_receive(filter, vec![0u8; 1 << 20]);
    let sending = worker.start_send(peer, 0x71, mine, SendOptions::new().immediate(99).confirm());
    worker.finish(sending).0?;
    let (got, mut theirs) = worker.finish(receiving);
    let got = got?;
    assert_eq!(
        (got.tag, got.source, got.immediate),
        (0x71, Some(peer), Some(99))
    );
    theirs.truncate(got.length);
    Ok(theirs)
}

fn messages(worker: &mut Worker, peer: Endpoint, rank: u8) -> Result<()> {
    assert_eq!(
        swap(worker, peer, vec![rank; 300_000])?,
        vec![1 - rank; 300_000]
    );

    worker.send(peer, 2, b"xyz")?;
    let mut room = [0; 2];
    let error = worker.receive(Filter::tag(2), &mut room).unwrap_err();
    assert_eq!((error.kind(), &room), (ErrorKind::Truncated, b"xy"));

    let (tell, heard) = channel();
    worker.set_active_handler(3, move |_, message| {
        tell.send([message.header(), message.data().unwrap()].concat())
            .unwrap();
    });
    worker.send_active(peer, 3, b"head", b"body")?;
    assert!(worker.wait_until(Some(PATIENCE), {
        let mut has_come = false;
        move |_| {
            has_come |= heard.try_recv().is_ok_and(|bytes| bytes == b"headbody");
            has_come
        }
    }));
    Ok(())
}

fn one_sided(worker: &mut Worker, peer: Endpoint) -> Result<()> {
    let (handle, _) = worker.allocate("host", None, 64)?;
    let packed = worker.pack_key(handle)?;
    let packed = swap(worker, peer, packed)?;
    let key = worker.unpack_key(peer, &packed)?;
    worker.put(&key, key.address(), &40u64.to_ne_bytes())?;
    worker.flush(peer)?;
    let adding = worker.post_fetch_atomic(&key, key.address(), Atomic::u64(AtomicOp::Add, 2))?;
    assert_eq!(worker.wait_timeout(adding, PATIENCE)?.value, 40);
    let mut word = [0; 8];
    worker.get(&key, key.address(), &mut word)?;
    assert_eq!(u64::from_ne_bytes(word), 42);
    drop(key);
    swap(worker, peer, vec![0])?;
    let ending = worker.deregister(handle)?;
    worker.wait(ending).map(drop)
}

fn group(context: &Context, rank: &Rank) -> Result<()> {
    let (me, other) = (rank.number, 1 - rank.number);
    let mut group = Group::new(context, me, 2, |mine, all| {
        all[me * mine.len()..][..mine.len()].copy_from_slice(mine);
        all[other * mine.len()..][..mine.len()].copy_from_slice(&rank.swap(mine));
        Ok(())
    })?;
    let segments = [HaloSegment::new(other, 1)];
    let mut halo = group.halo(&segments, &segments, &HaloOptions::new().in_place())?;
    halo.send_slice(2)?.fill(me as u8 + 1);
    halo.start(2)?;
    halo.wait()?;
    assert_eq!(halo.received_slice(0)?, [other as u8 + 1; 2]);
    let mut sum = [1.5 + me as f64];
    group.allreduce(&mut sum, ReduceOp::Sum)?;
    assert_eq!(sum, [4.0]);
    Ok(())
}

fn run(rank: Rank, lane: &str) -> Result<()> {
    let context = Context::with_config(Config::new().set("transports", lane))?;
    let mut worker = context.worker()?;
    let address = Address::from_bytes(&rank.swap(worker.address().as_bytes()))?;
    let peer = worker.connect(&address)?;
    messages(&mut worker, peer, rank.number as u8)?;
    one_sided(&mut worker, peer)?;
    group(&context, &rank)?;
    let (counters, prefix) = (worker.counters(), format!("lane.{lane}"));
    if (counters.iter()).any(|(name, &bytes)| name.starts_with(&prefix) && bytes > 0) {
        println!("{lane}");
    }
    Ok(())
}

/// Takes the lane to use, which each thread prints if it has carried payload.
fn main() {
    let lane = &std::env::args().nth(1).unwrap();
    let ((to_0, from_1), (to_1, from_0)) = (channel(), channel());
    std::thread::scope(|scope| {
        for (number, to, from) in [(0, to_1, from_1), (1, to_0, from_0)] {
            scope.spawn(move || run(Rank { number, to, from }, lane).unwrap());
        }
    });
}
