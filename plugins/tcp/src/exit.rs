//! Holds an exiting process until the bytes in flight are acknowledged. Their sends have completed,
//! and once the socket is reset, nobody would repeat a packet that the network has dropped. The
//! peer's kernel acknowledges them, so a busy peer does not delay the exit.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::{fork, send_queue};

/// The longest wait, whatever the peer time-out is.
const LONGEST: Duration = Duration::from_secs(60);

/// In milliseconds. It stands alone, so it needs no ordering.
static PATIENCE: AtomicU64 = AtomicU64::new(0);

/// Unlike an `atexit` handler, it runs after all those of the application, which may still send.
#[used]
// SAFETY: the section holds such functions, and this one changes no socket.
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

/// From now on, the exit waits up to `timeout` for a silent network.
pub fn wait_for_acknowledgements(timeout: Duration) {
    // A static library's object file is linked only if something in it is used.
    std::hint::black_box(&AT_EXIT);
    PATIENCE.fetch_max(timeout.min(LONGEST).as_millis().max(1) as u64, Relaxed);
}

fn in_flight(socket: BorrowedFd<'_>) -> u64 {
    match send_queue::unacknowledged(socket) {
        0 => 0,
        queued => queued.saturating_sub(send_queue::unsent(socket)),
    }
}

extern "C" fn at_exit() {
    let deadline = Instant::now() + Duration::from_millis(PATIENCE.load(Relaxed));
    for number in fork::sockets() {
        // SAFETY: it is only queried. If another thread closes it meanwhile, the queries fail.
        let socket = unsafe { BorrowedFd::borrow_raw(number) };
        // What another thread sends from here on is not waited for.
        let goal = in_flight(socket) + send_queue::acknowledged(socket).unwrap_or(0);
        while in_flight(socket) > 0
            && send_queue::acknowledged(socket).is_some_and(|bytes| bytes < goal)
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_micros(500));
        }
    }
}
