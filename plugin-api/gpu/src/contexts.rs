//! Names the driver's contexts. Drivers reuse handles, so a name stands for one life of a context,
//! and nothing that was made in a context is passed to the driver once that life has ended.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, Once, TryLockError};
use std::thread;
use std::time::{Duration, Instant};

use memlane_plugin_api::{DeviceInfo, Error, Result, Status};

use super::null_stream::NullStream;
use super::{Calls, DEVICE, Driver, Event, Place, Stream, lock, shield};

/// Set when the process starts to exit, after which a driver's own state may be gone.
static EXITING: AtomicBool = AtomicBool::new(false);

/// Held by a thread of ours while it is in the driver. An exit waits this long for it to come out.
static IN_BACKGROUND: Mutex<()> = Mutex::new(());
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

/// Every context that was ever seen. A context's name is its index plus one.
pub struct Contexts(Mutex<Vec<&'static Context>>);

/// One life of a driver context.
pub struct Context {
    pub name: u64,
    pub place: Place,
    pub device: DeviceInfo,
    life: Life,
    spare_events: Mutex<Vec<Event>>,
    null_stream: Mutex<Option<NullStream>>,
}

/// How the end of a context's life is seen.
enum Life {
    /// The driver numbers its contexts.
    Generation(u64),
    /// It does not, so a small allocation of ours dies with the context.
    Witness { address: u64, identity: u64 },
}

impl Contexts {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// Gives the driver back what marks have needed. None is left, and none is made meanwhile.
    pub fn free_marks<D: Driver>(&self) {
        let all = lock(&self.0).clone();
        for context in all {
            let events = std::mem::take(&mut *lock(&context.spare_events));
            let null = lock(&context.null_stream).take();
            if events.is_empty() && null.is_none() {
                continue;
            }
            shield::<D, _>(Calls::Routine, || {
                if let Some(driver) = context.enter_to_free::<D>() {
                    // SAFETY: the events are this context's, and no mark has them.
                    (events.into_iter()).for_each(|event| unsafe { driver.destroy_event(event) });
                    null.into_iter().for_each(|null| null.destroy(&*driver));
                }
            });
        }
    }
}

impl Context {
    /// The context that lives at `place` now.
    pub fn at<D: Driver>(driver: &'static D, place: Place) -> Result<&'static Self> {
        let mut all = lock(&D::process().contexts.0);
        let newest = all.iter().rfind(|context| context.place == place);
        if let Some(context) = newest.filter(|context| context.exists(driver)) {
            return Ok(context);
        }
        watch_for_exit();
        let context = Box::leak(Box::new(Self {
            name: all.len() as u64 + 1,
            place,
            device: driver.device_info(place.device)?,
            life: Life::of(driver, place)?,
            spare_events: Mutex::default(),
            null_stream: Mutex::default(),
        }));
        all.push(context);
        Ok(context)
    }

    /// The context that a region names.
    pub fn named<D: Driver>(name: u64) -> Result<&'static Self> {
        let all = lock(&D::process().contexts.0);
        let context = all.get((name as usize).wrapping_sub(1)).copied();
        context.ok_or_else(|| Error::new(Status::INVALID, "the region names no known GPU context"))
    }

    /// Whether the application has not destroyed it.
    pub fn exists<D: Driver>(&self, driver: &D) -> bool {
        match self.life {
            Life::Generation(number) => {
                matches!(driver.generation(self.place), Some(Ok(now)) if now == number)
            }
            Life::Witness { address, identity } => {
                matches!(D::classify(address, 1), Ok(Some(now)) if now.identity == identity)
            }
        }
    }

    /// Makes the context current until the result is dropped.
    pub fn enter<D: Driver>(&self) -> Result<Entered<D>> {
        let driver = D::running()?;
        // Some memory outlives its context. Under a witness none does, and asking is slow.
        if let (&Life::Generation(number), Some(now)) = (&self.life, driver.generation(self.place))
            && now? != number
        {
            let message = "the application has destroyed the GPU context of this memory";
            return Err(Error::new(Status::DEVICE, message));
        }
        Entered::at(driver, self.place)
    }

    /// Enters the context to free something in it. `None` if that has gone already.
    pub fn enter_to_free<D: Driver>(&self) -> Option<Entered<D>> {
        Entered::at(self.driver_if_alive()?, self.place).ok()
    }

    /// The driver, unless the context has gone, and all its work with it.
    pub fn driver_if_alive<D: Driver>(&self) -> Option<&'static D> {
        let driver = D::running().ok()?;
        (!is_exiting() && self.exists(driver)).then_some(driver)
    }

    /// An event behind the work that is in `stream` now.
    ///
    /// # Safety
    /// The stream is live in this context, which is entered.
    pub unsafe fn mark<D: Driver>(&self, driver: &D, stream: Stream) -> Result<Event> {
        let spare = lock(&self.spare_events).pop();
        let event = spare.map_or_else(|| driver.create_event(), Ok)?;
        // SAFETY: the event is this context's, and the caller vouches for the stream.
        unsafe { driver.record(event, stream) }
            .inspect_err(|_| lock(&self.spare_events).push(event))
            .map(|()| event)
    }

    /// Keeps a mark's event for reuse, without a driver call.
    pub fn release_mark(&self, event: Event) {
        if !(lock(&self.null_stream).as_ref()).is_some_and(|null| null.owns(event)) {
            lock(&self.spare_events).push(event);
        }
    }

    /// Runs `work` on the null stream of this context, which is entered.
    pub fn with_null_stream<D: Driver, T>(
        &self,
        driver: &D,
        work: impl FnOnce(&NullStream) -> Result<T>,
    ) -> Result<T> {
        match &mut *lock(&self.null_stream) {
            Some(null) => work(null),
            none => work(none.insert(NullStream::new(driver)?)),
        }
    }
}

impl Life {
    fn of<D: Driver>(driver: &'static D, place: Place) -> Result<Self> {
        if let Some(number) = driver.generation(place) {
            return number.map(Self::Generation);
        }
        let address = Entered::at(driver, place)?.allocate(DEVICE, 1)?;
        let unknown = || Error::new(Status::DEVICE, "the driver disowns its own allocation");
        let identity = D::classify(address, 1)?.ok_or_else(unknown)?.identity;
        Ok(Self::Witness { address, identity })
    }
}

/// The driver, while a context is current on this thread.
pub struct Entered<D: Driver> {
    driver: &'static D,
    saved: u64,
}

impl<D: Driver> Entered<D> {
    fn at(driver: &'static D, place: Place) -> Result<Self> {
        let saved = driver.enter(place)?;
        Ok(Self { driver, saved })
    }

    /// Stays in the context, and returns what [`Driver::leave`] needs.
    pub fn stay(self) -> u64 {
        std::mem::ManuallyDrop::new(self).saved
    }
}

impl<D: Driver> std::ops::Deref for Entered<D> {
    type Target = D;

    fn deref(&self) -> &D {
        self.driver
    }
}

impl<D: Driver> Drop for Entered<D> {
    fn drop(&mut self) {
        self.driver.leave(self.saved);
    }
}

pub fn is_exiting() -> bool {
    // The flag guards no data.
    EXITING.load(Ordering::Relaxed)
}

/// Runs driver calls on a thread of ours, and holds the driver's exit handlers back meanwhile.
pub fn delaying_exit(work: impl FnOnce()) {
    let _held = lock(&IN_BACKGROUND);
    work();
}

/// The driver has registered its own exit handlers by now, so this one runs before them.
fn watch_for_exit() {
    extern "C" fn exiting() {
        EXITING.store(true, Ordering::Relaxed);
        let start = Instant::now();
        while matches!(IN_BACKGROUND.try_lock(), Err(TryLockError::WouldBlock))
            && start.elapsed() < EXIT_PATIENCE
        {
            thread::sleep(Duration::from_millis(1));
        }
    }
    static REGISTER: Once = Once::new();
    // SAFETY: plugins stay loaded for the life of the process.
    REGISTER.call_once(|| _ = unsafe { libc::atexit(exiting) });
}
