//! Counts the users of pinned host ranges, and leaves those that the application pinned as they are.

use std::sync::Mutex;

use memlane_plugin_api::{Error, Result, Status};

use super::contexts::{Context, delaying_exit};
use super::{Driver, lock};

/// Host memory that this process pinned. Drivers pin a range once, for all contexts.
pub type Pins = Mutex<Vec<Pin>>;

pub struct Pin {
    address: u64,
    length: u64,
    /// Zero while it is being unpinned.
    users: usize,
    /// The context whose end undoes the pin. `None` if the application made it.
    owner: Option<&'static Context>,
}

/// Returns the address under which the device sees the pages.
///
/// # Safety
/// They stay mapped until `unpin`.
pub unsafe fn pin<D: Driver>(context: u64, address: u64, length: u64) -> Result<u64> {
    let context = Context::named::<D>(context)?;
    let driver = context.enter::<D>()?;
    let mut pins = lock(&D::process().pins);
    let known = pins.iter().position(|pin| pin.address == address);
    if known.is_some_and(|index| pins[index].users == 0) {
        return Err(Error::new(Status::LIMIT, "the range is being unpinned"));
    }
    let index = known.unwrap_or(pins.len());
    let mut pin = Pin {
        address,
        length,
        users: pins.get(index).map_or(0, |pin| pin.users) + 1,
        owner: None,
    };
    let standing = |pin: &&Pin| pin.owner.is_some_and(|owner| owner.exists(&*driver));
    let mut made = false;
    if let Some(old) = pins.get(index).filter(standing) {
        if length > old.length {
            let message = "a shorter range is pinned at the same address";
            return Err(Error::new(Status::INVALID, message));
        }
        (pin.length, pin.owner) = (old.length, old.owner);
    } else {
        // SAFETY: the caller's promise.
        made = unsafe { driver.pin(address, length) }?;
        pin.owner = made.then_some(context);
    }
    let seen_at = driver.device_address(address).inspect_err(|_| {
        if made {
            // SAFETY: the range was pinned just now, and nothing uses it.
            _ = unsafe { driver.unpin(address) };
        }
    })?;
    match pins.get_mut(index) {
        Some(old) => *old = pin,
        None => pins.push(pin),
    }
    Ok(seen_at)
}

/// # Safety
/// The caller's device work no longer uses the pages.
pub unsafe fn unpin<D: Driver>(address: u64) -> Result<()> {
    let mut pins = lock(&D::process().pins);
    let index = (pins.iter()).position(|pin| pin.address == address && pin.users > 0);
    let index = index.ok_or_else(|| Error::new(Status::INVALID, "the range is not pinned"))?;
    pins[index].users -= 1;
    if pins[index].users > 0 {
        return Ok(());
    }
    // It may wait for the device, on any thread of the host's, and others go on pinning meanwhile.
    let owner = pins[index].owner;
    drop(pins);
    let result = delaying_exit(|| match owner.and_then(Context::enter_to_free::<D>) {
        // SAFETY: the caller's promise, and it was the last user.
        Some(driver) => unsafe { driver.unpin(address) },
        None => Ok(()),
    });
    lock(&D::process().pins).retain(|pin| pin.address != address);
    result
}
