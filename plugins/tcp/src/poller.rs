//! The epoll set, which is also the wake-up descriptor, and the timer in it.
//!
//! Readiness is only ever a hint: an event may name a slot that has changed hands since.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use memlane_plugin_api::{Error, Result};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

/// What a descriptor belongs to.
#[derive(Clone, Copy)]
pub enum Source {
    Link(usize),
    /// The process at the other end of a link.
    Process(usize),
    Listener(usize),
    Visitor(usize),
    Timer,
}

impl Source {
    fn pack(self) -> EventData {
        let (kind, index) = match self {
            Self::Link(index) => (0, index),
            Self::Process(index) => (1, index),
            Self::Listener(index) => (2, index),
            Self::Visitor(index) => (3, index),
            Self::Timer => (4, 0),
        };
        EventData::new_u64((index as u64) << 3 | kind)
    }

    pub fn of(event: &Event) -> Self {
        let data = { event.data }.u64();
        let index = (data >> 3) as usize;
        match data & 7 {
            0 => Self::Link(index),
            1 => Self::Process(index),
            2 => Self::Listener(index),
            3 => Self::Visitor(index),
            _ => Self::Timer,
        }
    }
}

pub struct Poller {
    epoll: OwnedFd,
    timer: OwnedFd,
    alarm: Option<Instant>,
}

impl Poller {
    pub fn new() -> Result<Self> {
        let failed = |error| Error::system("create the wake-up descriptor", error);
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let poller = Self {
            epoll: epoll::create(CreateFlags::CLOEXEC).map_err(failed)?,
            timer: time::timerfd_create(TimerfdClockId::Monotonic, flags).map_err(failed)?,
            alarm: None,
        };
        let added = poller.add(
            &poller.timer,
            Source::Timer,
            EventFlags::IN | EventFlags::ET,
        );
        added.map_err(failed)?;
        Ok(poller)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub fn add(&self, fd: &OwnedFd, source: Source, flags: EventFlags) -> rustix::io::Result<()> {
        epoll::add(&self.epoll, fd, source.pack(), flags)
    }

    pub fn change(
        &self,
        fd: &OwnedFd,
        source: Source,
        flags: EventFlags,
    ) -> rustix::io::Result<()> {
        epoll::modify(&self.epoll, fd, source.pack(), flags)
    }

    /// Closing is not enough: a descriptor stays in the set while a forked child has a copy.
    pub fn remove(&self, fd: &OwnedFd) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// Fills the spare room of `ready`, without waiting.
    #[inline]
    pub fn poll(&self, ready: &mut Vec<Event>) {
        let _ = epoll::wait(
            &self.epoll,
            spare_capacity(ready),
            Some(&Timespec::default()),
        );
    }

    /// Makes the set readable at `when`.
    pub fn set_alarm(&mut self, when: Instant) -> Result<()> {
        let now = Instant::now();
        if self.alarm == Some(when) && when > now {
            return Ok(());
        }
        // Zero would stop the timer.
        let delay = when.saturating_duration_since(now) + Duration::from_micros(1);
        let setting = Itimerspec {
            it_interval: Timespec::default(),
            it_value: delay.try_into().unwrap_or_default(),
        };
        time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)
            .map_err(|error| Error::system("set a timer", error))?;
        self.alarm = Some(when);
        Ok(())
    }
}
