//! Buffers whose bytes the application packs and unpacks itself.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};

use crate::{Error, Result};

/// Makes and takes the bytes of a [`Buffer::packed`](crate::Buffer::packed), such as an MPI datatype.
///
/// Its calls come from inside any call on the worker, one at a time. It is dropped before the
/// operation's result is handed over. An error or a panic fails the operation.
pub trait Packer: Send {
    /// Fills all of `bytes` with those of the message from `offset`. Ranges come in rising order, but
    /// may start anywhere, and one that the lane had no room for is asked for again.
    fn pack(&mut self, offset: usize, bytes: &mut [u8]) -> Result<()>;

    /// Takes the bytes of the message from `offset`. Each range comes once, in rising order.
    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Comes first if a message may take several calls of `unpack`, with the sum of their lengths.
    fn expect(&mut self, _length: usize) -> Result<()> {
        Ok(())
    }
}

/// The lock is never contended. It lets a shared buffer be packed, and keeps buffers `Sync`.
pub struct Packed(Mutex<Option<Box<dyn Packer>>>);

/// The application's panic must not unwind through an operation that is half done.
fn contain<T>(call: impl FnOnce() -> T) -> Option<T> {
    // Dropping the payload could panic again.
    (catch_unwind(AssertUnwindSafe(call)).map_err(std::mem::forget)).ok()
}

impl Packed {
    pub fn new(packer: Box<dyn Packer>) -> Self {
        Self(Mutex::new(Some(packer)))
    }

    pub fn call(&self, call: impl FnOnce(&mut dyn Packer) -> Result<()>) -> Result<()> {
        let mut packer = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        (packer.as_deref_mut())
            .and_then(|packer| contain(|| call(packer)))
            .unwrap_or_else(|| Err(Error::invalid("the buffer's packer panicked")))
    }
}

impl Drop for Packed {
    fn drop(&mut self) {
        let packer = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        contain(|| *packer = None);
    }
}
