//! The application's completion callback, as a request's slot holds it. A closure of up to four
//! words lies in the slot itself, so setting it allocates nothing.

use std::mem::{ManuallyDrop, MaybeUninit};

use crate::protocol::Slot;
use crate::{Completion, Result, Worker};

type Room = MaybeUninit<[usize; 4]>;

struct Entries {
    call: unsafe fn(*mut Room, &mut Worker, *mut Slot),
    drop: unsafe fn(*mut Room),
}

pub struct Callback {
    entries: &'static Entries,
    /// Holds the closure that `entries` was made for.
    room: Room,
}

impl Callback {
    #[inline(always)]
    pub fn new<F: FnOnce(&mut Worker, Result<Completion>) + Send + 'static>(closure: F) -> Self {
        Self::in_place(closure).unwrap_or_else(|closure| {
            let boxed = Self::in_place(Box::new(closure));
            boxed.unwrap_or_else(|_| unreachable!("a box is one word"))
        })
    }

    #[inline(always)]
    fn in_place<F>(closure: F) -> std::result::Result<Self, F>
    where
        F: FnOnce(&mut Worker, Result<Completion>) + Send + 'static,
    {
        if size_of::<F>() > size_of::<Room>() || align_of::<F>() > align_of::<Room>() {
            return Err(closure);
        }
        let mut room = Room::uninit();
        // SAFETY: the room is large and aligned enough.
        unsafe { room.as_mut_ptr().cast::<F>().write(closure) };
        let entries = &Entries {
            // SAFETY: the room holds an `F`, and only one of the two entries is called, once. The slot is
            // read before anything uses the worker.
            call: |room, worker, slot| unsafe {
                room.cast::<F>().read()(worker, (*slot).take_result())
            },
            // SAFETY: the same.
            drop: |room| unsafe { room.cast::<F>().drop_in_place() },
        };
        Ok(Self { entries, room })
    }

    /// The closure takes its result straight from the slot.
    ///
    /// # Safety
    /// `slot` is its own, and the worker has not been used since that was freed.
    #[inline(always)]
    pub unsafe fn call(self, worker: &mut Worker, slot: *mut Slot) {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: the room holds the closure, which is not dropped afterwards.
        unsafe { (this.entries.call)(&mut this.room, worker, slot) }
    }
}

impl Drop for Callback {
    fn drop(&mut self) {
        // SAFETY: the room holds the closure, which was not called.
        unsafe { (self.entries.drop)(&mut self.room) }
    }
}
