//! How the host learns that a stream has passed a point: by a word that the stream writes into pinned
//! memory, whose poll needs no driver, or failing that by an event.
//!
//! A device that has failed writes no word. So the poll of a stream that stands still asks the driver now
//! and then. A word is used again only once its last value has been written.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use memlane_plugin_api::{Error, Result, Status};

use super::contexts::Context;
use super::{Calls, Driver, Event, Stream, lock, shield};

/// The driver is asked after this many polls in vain, but not more often than this.
const STALLED_POLLS: u32 = 16;
const STALLED_TIME: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub struct Word {
    place: &'static AtomicU32,
    /// Where the device sees it.
    address: u64,
    value: u32,
}

impl Word {
    fn is_written(&self) -> bool {
        // Pairs with the stream's store, which follows its earlier work.
        self.place.load(Ordering::Acquire) == self.value
    }
}

#[derive(Clone, Copy)]
enum Means {
    Word(Word),
    Event(Event),
}

/// What one context has for signals.
#[derive(Default)]
pub struct Pool {
    /// It is never unmapped, so a word can be read whatever has become of the context.
    page: Option<&'static [AtomicU32]>,
    is_pinned: bool,
    /// The driver cannot write words.
    is_refused: bool,
    /// Some were given back early, and are not written yet.
    words: Vec<Word>,
    /// How many words there are, those in use among them.
    word_count: usize,
    events: Vec<Event>,
}

impl Pool {
    pub fn is_prepared(&self) -> bool {
        self.is_pinned || self.is_refused
    }

    /// Pins the words, if they are not. The context is entered.
    pub fn prepare<D: Driver>(&mut self, driver: &D) -> Result<()> {
        if self.is_prepared() {
            return Ok(());
        }
        let page = match self.page {
            Some(page) => page,
            None => *self.page.insert(map_page()?),
        };
        if self.events.is_empty() {
            // For the question about a stream that stands still.
            self.events.push(driver.create_event()?);
        }
        let start = page.as_ptr() as u64;
        // SAFETY: the page is never unmapped.
        unsafe { driver.pin(start, size_of_val(page) as u64) }?;
        // SAFETY: it was pinned just now, and nothing uses it.
        let undo = |_: &Error| _ = unsafe { driver.unpin(start) };
        let seen_at = driver.device_address(start).inspect_err(undo)?;
        let word = |(place, address): (&'static AtomicU32, u64)| Word {
            place,
            address,
            // No stream writes it now.
            value: place.load(Ordering::Relaxed),
        };
        self.words = page.iter().zip((seen_at..).step_by(4)).map(word).collect();
        (self.word_count, self.is_pinned) = (page.len(), true);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        !self.is_pinned && self.events.is_empty()
    }

    /// Gives everything back to the driver, but for words that a stream may yet write. The context is
    /// entered.
    pub fn free<D: Driver>(&mut self, driver: &D) {
        for event in self.events.drain(..) {
            // SAFETY: the event is this context's, and no signal has it.
            unsafe { driver.destroy_event(event) };
        }
        let is_unused =
            self.words.len() == self.word_count && self.words.iter().all(Word::is_written);
        if let Some(page) = self.page.filter(|_| self.is_pinned && is_unused) {
            (self.is_pinned, self.words) = (false, Vec::new());
            // SAFETY: `prepare` pinned it, and no stream has a store to it left.
            _ = unsafe { driver.unpin(page.as_ptr() as u64) };
        }
    }

    fn take_word(&mut self) -> Option<Word> {
        let free = self.words.iter().rposition(Word::is_written);
        Some(self.words.swap_remove(free.filter(|_| !self.is_refused)?))
    }
}

/// Shared, so that a fork cannot part the process from the page that the device writes.
fn map_page() -> Result<&'static [AtomicU32]> {
    let (access, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_SHARED | libc::MAP_ANONYMOUS,
    );
    // SAFETY: it maps a new page of zeroes, which stays for ever.
    unsafe {
        let length = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let start = libc::mmap(std::ptr::null_mut(), length, access, flags, -1, 0);
        if start == libc::MAP_FAILED {
            return Err(Error::system("map a page", std::io::Error::last_os_error()));
        }
        Ok(std::slice::from_raw_parts(start.cast(), length / 4))
    }
}

/// A point in a stream. Dropping it needs no driver.
pub struct Signal {
    context: &'static Context,
    means: Means,
}

impl Signal {
    /// One behind the work that is in `stream` now.
    ///
    /// # Safety
    /// The stream is live in the context, which is entered for it.
    pub unsafe fn new<D: Driver>(
        driver: &D,
        context: &'static Context,
        stream: Stream,
        uses_words: bool,
    ) -> Result<Self> {
        let word = uses_words.then(|| lock(&context.signals).take_word());
        if let Some(old) = word.flatten() {
            let value = old.value.wrapping_add(1);
            // SAFETY: the caller's promise, and the word stays pinned until it is written.
            let Err(error) = (unsafe { driver.write_flag(stream, old.address, value) }) else {
                let means = Means::Word(Word { value, ..old });
                return Ok(Self { context, means });
            };
            let mut pool = lock(&context.signals);
            pool.words.push(old);
            pool.is_refused |= error.status() == Status::UNSUPPORTED;
        }
        let event = take_event::<D>(context)?;
        let signal = Self {
            context,
            means: Means::Event(event),
        };
        // SAFETY: the event is this context's, and the caller vouches for the stream.
        unsafe { driver.record(event, stream) }.map(|()| signal)
    }

    /// Whether the stream has passed it. `stall` counts the polls in vain, and `is_idle` may tell
    /// that the stream has passed it all the same.
    pub fn poll<D: Driver>(
        &self,
        stall: &mut Stall,
        is_idle: impl FnOnce(&D) -> Result<bool> + Send,
    ) -> Result<bool> {
        let context = self.context;
        match self.means {
            Means::Word(word) if word.is_written() => Ok(true),
            Means::Word(_) if !stall.is_due() => Ok(false),
            Means::Word(_) => shield::<D, _>(Calls::Routine, || {
                let (driver, probe) = (context.enter::<D>()?, take_event::<D>(context)?);
                // SAFETY: the event is this context's. Any query meets a device's failure.
                let health = unsafe { driver.reached(probe) };
                lock(&context.signals).events.push(probe);
                health.and_then(|_| is_idle(&driver))
            }),
            Means::Event(event) => shield::<D, _>(Calls::Routine, || {
                // SAFETY: the event is this context's.
                unsafe { context.enter::<D>()?.reached(event) }
            }),
        }
    }
}

fn take_event<D: Driver>(context: &Context) -> Result<Event> {
    let spare = lock(&context.signals).events.pop();
    spare.map_or_else(|| context.enter::<D>()?.create_event(), Ok)
}

impl Drop for Signal {
    fn drop(&mut self) {
        let mut pool = lock(&self.context.signals);
        match self.means {
            Means::Word(word) => pool.words.push(word),
            Means::Event(event) => pool.events.push(event),
        }
    }
}

/// How long a signal has been polled in vain.
#[derive(Default)]
pub struct Stall {
    polls: u32,
    since: Option<Instant>,
}

impl Stall {
    fn is_due(&mut self) -> bool {
        let since = *self.since.get_or_insert_with(Instant::now);
        self.polls = self.polls.saturating_add(1);
        let is_due = self.polls >= STALLED_POLLS && since.elapsed() >= STALLED_TIME;
        if is_due {
            *self = Self::default();
        }
        is_due
    }
}

/// A signal in a stream that may be destroyed before it is reached. Several operations may share it.
pub struct Mark {
    signal: Signal,
    stall: Mutex<Stall>,
}

impl Mark {
    pub fn new(signal: Signal) -> Arc<Self> {
        let stall = Mutex::default();
        Arc::new(Self { signal, stall })
    }

    pub fn is_reached<D: Driver>(&self) -> Result<bool> {
        self.signal.poll::<D>(&mut lock(&self.stall), |_| Ok(false))
    }
}
