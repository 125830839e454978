//! Resource limits that are too low.

use std::fs;
use std::os::fd::AsRawFd;
use std::time::Duration;

use memlane::{Context, Endpoint, Filter, Result, SendOptions};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::*;

on_lanes! { [shm tcp]
    nothing_needs_locked_memory: HOST_AND_ALLOCATED.after(|| limit(Resource::Memlock, Some(0))),
    a_shortage_of_descriptors_is_named_at_every_step: HOST.with(&[("MEMLANE_LOG", "off")]),
    a_peer_without_descriptors_refuses_and_later_accepts: HOST.with(&[("MEMLANE_LOG", "off")]),
}

pub fn limit(resource: Resource, current: Option<u64>) {
    let maximum = getrlimit(resource).maximum;
    setrlimit(resource, Rlimit { current, maximum }).unwrap();
}

fn nothing_needs_locked_memory(rank: &mut Rank, peer: Endpoint) {
    rank.exercise(peer);
    // The limit does not bind root, so the kernel's count is asked too.
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let locked = status
        .lines()
        .filter(|line| line.starts_with("VmLck") || line.starts_with("VmPin"));
    assert_eq!(
        locked.filter(|line| line.ends_with(" 0 kB")).count(),
        2,
        "{status}"
    );
}

pub fn first_free_descriptor() -> u64 {
    fs::File::open("/proc/self/status").unwrap().as_raw_fd() as u64
}

/// Everything from the start to a large message from allocated memory.
fn whole_job(rank: &Rank) -> Result<()> {
    let mut worker = Context::with_config(&cases::config())?.worker()?;
    let peer = worker.connect(&rank.peer_address)?;
    let (_, start) = worker.allocate("host", None, 100_000)?;
    let buffer = memlane::Buffer::new(start, 100_000);
    let request = unsafe { worker.post_send(peer, 1, buffer, SendOptions::new()) }?;
    worker.wait(request).map(drop)
}

fn a_shortage_of_descriptors_is_named_at_every_step(rank: &mut Rank, _: Endpoint) {
    if rank.index == 1 {
        // A job may fail after its message has matched.
        while rank
            .receive(Filter::ANY, &mut vec![1; 100_000])
            .map_or(true, |message| message.tag == 1)
        {}
        return;
    }
    let (usual, first) = (getrlimit(Resource::Nofile).current, first_free_descriptor());
    let mut successes = 0;
    for allowed in first..first + 24 {
        limit(Resource::Nofile, Some(allowed));
        let result = whole_job(rank);
        limit(Resource::Nofile, usual);
        match result {
            Ok(()) => successes += 1,
            Err(error) => {
                let names = |word: &str| error.message().contains(word);
                assert!(
                    names("RLIMIT_NOFILE") && names(&allowed.to_string()) && names("peer needs"),
                    "at {allowed}: {error}"
                );
            }
        }
        assert_eq!(first_free_descriptor(), first);
    }
    assert!((1..24).contains(&successes));
    let peer = rank.reconnect();
    rank.pass(peer, 2, 8);
}

fn a_peer_without_descriptors_refuses_and_later_accepts(rank: &mut Rank, _: Endpoint) {
    if rank.index == 1 {
        let usual = getrlimit(Resource::Nofile).current;
        rank.set_active_handler(0, |worker, message| {
            _ = worker.send(message.source(), 0, b"here")
        });
        for spare in 0..6 {
            limit(Resource::Nofile, Some(first_free_descriptor() + spare));
            rank.barrier();
            rank.barrier();
            limit(Resource::Nofile, usual);
        }
        rank.barrier();
        return rank.barrier();
    }
    let mut answers = Vec::new();
    // A refusal that comes before the first frame would send it to the next lane.
    let context =
        Context::with_config(cases::config().set("transports", &rank.lane.carrier())).unwrap();
    for _ in 0..7 {
        rank.barrier();
        let mut worker = context.worker().unwrap();
        let peer = worker.connect(&rank.peer_address).unwrap();
        let answer = worker.start_receive(Filter::ANY.source(peer), vec![0; 4]);
        let _ = worker.start_active(peer, 0, b"", vec![0]);
        let has_ended = worker.wait_until(Some(Duration::from_secs(20)), |worker| {
            !worker.is_pending(answer.request())
        });
        assert!(has_ended, "it hangs after {answers:?}");
        answers.push(worker.finish(answer).0.is_ok());
        drop(worker);
        rank.barrier();
    }
    assert!(!answers[0] && answers[6], "{answers:?}");
}
