//! A small message on shared memory takes no lock, and neither does a put on a mapping.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst, fence};

use memlane::{Buffer, Endpoint, Filter, SendOptions, Worker};
use rustix::thread::{MembarrierCommand, membarrier_query};

use crate::harness::process::{self, Line};
use crate::harness::stepping::{Steps, be_traced, trace, watched};
use crate::harness::{Lane, cases};

const REPEATS: usize = 8;

/// One message, whose receive is posted before or after it has arrived.
fn exchange(
    from: &mut Worker,
    to: &mut Worker,
    peer: Endpoint,
    word: u64,
    is_expected: bool,
) -> u64 {
    let mut room = 0u64;
    let mut receive = |to: &mut Worker| unsafe {
        to.post_receive(Filter::tag(1), Buffer::new((&raw mut room).cast(), 8))
    };
    let posted = is_expected.then(|| receive(to));
    let buffer = Buffer::new((&raw const word).cast(), 8);
    let send = unsafe { from.post_send(peer, 1, buffer, SendOptions::new()) };
    from.wait(send.unwrap()).unwrap();
    while !is_expected && to.progress() == 0 {}
    let request = posted.unwrap_or_else(|| receive(to)).unwrap();
    to.wait(request).unwrap();
    room
}

fn traced(line: Line) {
    be_traced(&line);
    let (mutex, word) = (Mutex::new(()), AtomicU64::new(0));
    watched(|| drop(mutex.lock()));
    watched(|| word.swap(1, SeqCst));
    watched(|| fence(SeqCst));

    let (mut from, mut to, peer) = cases::two_workers();
    for is_expected in [true, false] {
        for word in 0..200 + REPEATS as u64 {
            let mut run = || exchange(&mut from, &mut to, peer, word, is_expected);
            assert_eq!(if word < 200 { run() } else { watched(run) }, word);
        }
    }

    let (handle, start) = to.allocate("host", None, 8).unwrap();
    let key = from
        .unpack_key(peer, &to.pack_key(handle).unwrap())
        .unwrap();
    from.put(&key, key.address(), b"warm").unwrap();
    watched(|| from.put(&key, key.address(), b"12345678")).unwrap();
    assert_eq!(unsafe { *start.cast::<[u8; 8]>() }, *b"12345678");
}

#[test]
fn small_messages_and_mapped_puts_take_no_lock() {
    let tracer = |_| {
        let parts = trace(traced);
        let [mutex, swap, fence, messages @ .., put] = &parts[..] else {
            panic!("{parts:?}");
        };
        assert_eq!([mutex, swap, fence].map(|part| part.locked), [2, 1, 1]);
        assert_eq!(messages.len(), 2 * REPEATS);
        // Housekeeping, which comes by the clock and makes system calls, may fall into a few.
        for messages in messages.chunks(REPEATS) {
            let steady = Vec::from_iter(messages.iter().filter(|part| part.system_calls == 0));
            let is_free = |part: &&Steps| part.locked == 0 && part.instructions > 100;
            assert!(
                steady.len() >= REPEATS / 2 && steady.iter().all(is_free),
                "{messages:?}"
            );
        }
        let has_barrier = membarrier_query().contains_command(MembarrierCommand::GlobalExpedited);
        assert_eq!(
            (put.locked, put.system_calls),
            (usize::from(!has_barrier), 0)
        );
    };
    process::run("the tracer", Lane::Shm.command(tracer));
}
