//! The epoll set, which is also the wake-up descriptor, and the timer in it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use memlane_plugin_api::{Error, Result};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

/// What a descriptor belongs to. Smaller numbers are the slots of channels whose peers are watched.
pub const LINKS: u64 = u64::MAX;
pub const INCIDENTS: u64 = u64::MAX - 1;
pub const TIMER: u64 = u64::MAX - 2;
pub const DATAGRAMS: u64 = u64::MAX - 3;

pub struct Poller {
    epoll: OwnedFd,
    timer: OwnedFd,
    alarm: Option<Instant>,
}

fn failed(error: rustix::io::Errno) -> Error {
    Error::system("set up the wake-up descriptor", error)
}

impl Poller {
    pub fn new() -> Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC).map_err(failed)?;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
            .map_err(failed)?;
        epoll::add(
            &epoll,
            &timer,
            EventData::new_u64(TIMER),
            EventFlags::IN | EventFlags::ET,
        )
        .map_err(failed)?;
        Ok(Self {
            epoll,
            timer,
            alarm: None,
        })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub fn add(&self, fd: BorrowedFd<'_>, source: u64) -> Result<()> {
        epoll::add(&self.epoll, fd, EventData::new_u64(source), EventFlags::IN).map_err(failed)
    }

    /// Closing is not enough: a descriptor stays in the set while a forked child has a copy.
    pub fn remove(&self, fd: &OwnedFd) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// Some of the sources that are readable now.
    pub fn ready(&self) -> impl Iterator<Item = u64> + use<> {
        let mut events = [Event {
            flags: EventFlags::empty(),
            data: EventData::new_u64(0),
        }; 32];
        let count = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())).unwrap_or(0);
        events
            .into_iter()
            .take(count)
            .map(|event| { event.data }.u64())
    }

    /// Makes the set readable at `when`.
    pub fn set_alarm(&mut self, when: Instant) -> Result<()> {
        let now = Instant::now();
        if self.alarm != Some(when) || when <= now {
            // Zero would stop the timer.
            let delay = when.saturating_duration_since(now) + Duration::from_micros(1);
            let setting = Itimerspec {
                it_interval: Timespec::default(),
                it_value: delay.try_into().unwrap_or_default(),
            };
            time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)
                .map_err(failed)?;
            self.alarm = Some(when);
        }
        Ok(())
    }
}
