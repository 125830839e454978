//! Contexts. Each thread has its own stack of them; a context owns its allocations, streams and
//! events, and a fault sticks to it until it is destroyed.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;

use super::device::Device;
use super::{Gpu, Handle, State};
use crate::control::rocm_version;
use crate::error::{Error, Result};

thread_local! {
    // Without a destructor, because exit handlers call the driver after those have run.
    static STACK: RefCell<ManuallyDrop<Vec<Handle>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

pub struct Context {
    pub device: Device,
    /// Changes when a primary context is made anew under its old handle.
    pub id: u64,
    pub flags: u32,
    pub(super) fault: Option<Error>,
    primary: bool,
    live: bool,
    retained: u32,
    peers: BTreeSet<Device>,
}

impl Context {
    pub fn is_live(&self) -> bool {
        self.live
    }
}

/// The top of this thread's stack.
pub fn top() -> Option<Handle> {
    STACK.with_borrow(|stack| stack.last().copied())
}

pub fn pop() -> Option<Handle> {
    STACK.with_borrow_mut(|stack| stack.pop())
}

impl State {
    fn add_context(&mut self, device: Device, primary: bool) -> Handle {
        let handle = self.new_handle();
        let context = Context {
            device,
            id: 0,
            flags: 0,
            fault: None,
            primary,
            live: false,
            retained: 0,
            peers: BTreeSet::new(),
        };
        self.contexts.insert(handle, context);
        handle
    }

    fn activate(&mut self, handle: Handle) -> &mut Context {
        let id = self.new_handle();
        let context = self.contexts.get_mut(&handle).expect("a known context");
        if !context.live {
            (context.live, context.id) = (true, id);
            self.ledger.add("contexts_created", 1);
        }
        context
    }

    pub fn create_context(&mut self, device: Device, flags: u32) -> Handle {
        let handle = self.add_context(device, false);
        self.activate(handle).flags = flags;
        handle
    }

    /// The handle of a device's primary context, live or not.
    pub fn primary(&mut self, device: Device) -> Handle {
        let mut contexts = self.contexts.iter();
        match contexts.find(|(_, context)| context.primary && context.device == device) {
            Some((&handle, _)) => handle,
            None => self.add_context(device, true),
        }
    }

    pub fn retain_primary(&mut self, device: Device) -> Handle {
        let handle = self.primary(device);
        self.activate(handle).retained += 1;
        handle
    }

    pub fn context(&mut self, handle: Handle) -> Result<&mut Context> {
        if !self.contexts.contains_key(&handle) {
            return Err(self.misuse(Error::INVALID_CONTEXT, "no such context"));
        }
        Ok(self.contexts.get_mut(&handle).expect("just seen"))
    }

    pub fn context_device(&self, handle: Handle) -> Device {
        self.contexts[&handle].device
    }

    pub fn push(&mut self, handle: Handle) -> Result {
        self.context(handle)?;
        STACK.with_borrow_mut(|stack| stack.push(handle));
        Ok(())
    }

    /// Replaces the top of the stack; 0 only pops.
    pub fn set_current(&mut self, handle: Handle) -> Result {
        if handle == 0 {
            pop();
            return Ok(());
        }
        self.context(handle)?;
        pop();
        self.push(handle)
    }

    /// The current context, for calls that need one that works. HIP makes one when it is needed.
    pub fn current(&mut self) -> Result<(Handle, Device)> {
        let handle = match (top(), rocm_version()) {
            (Some(handle), _) => handle,
            (None, Some(_)) => self.primary(self.visible[0]),
            (None, None) => {
                return Err(self.misuse(Error::INVALID_CONTEXT, "this thread has no context"));
            }
        };
        if rocm_version().is_some() {
            self.activate(handle);
        }
        if !self.contexts[&handle].live {
            return Err(self.misuse(Error::CONTEXT_DESTROYED, "the context is destroyed"));
        }
        self.healthy(handle)?;
        Ok((handle, self.contexts[&handle].device))
    }

    /// For calls on memory that CUDA wants a context for. HIP goes by the memory's own device.
    pub(super) fn expect_context(&mut self) -> Result {
        match rocm_version() {
            Some(_) => Ok(()),
            None => self.current().map(drop),
        }
    }

    pub(super) fn healthy(&self, context: Handle) -> Result {
        self.contexts[&context].fault.map_or(Ok(()), Err)
    }

    /// What a kernel's fault does: queued work is dropped, and later calls return `error`.
    pub fn fault(&mut self, device: Device, error: Error) {
        for context in self.contexts.values_mut() {
            if context.live && context.device == device {
                context.fault = Some(error);
            }
        }
        self.drop_faulted_work();
    }

    pub fn set_peer_access(&mut self, peer: Device, enable: bool) -> Result {
        let (handle, device) = self.current()?;
        Error::NO_PEER_ACCESS.unless(device != peer && self.can_reach(device, peer))?;
        let peers = &mut self.context(handle)?.peers;
        match enable {
            true => Error::PEER_ENABLED.unless(peers.insert(peer)),
            false => Error::PEER_NOT_ENABLED.unless(peers.remove(&peer)),
        }
    }
}

impl Gpu {
    pub fn release_primary(&mut self, device: Device) -> Result {
        let handle = self.primary(device);
        let context = self.context(handle)?;
        let Some(retained) = context.retained.checked_sub(1) else {
            return Err(self.misuse(Error::INVALID_CONTEXT, "the context is not retained"));
        };
        context.retained = retained;
        if retained == 0 {
            self.reset_context(handle);
        }
        Ok(())
    }

    pub fn destroy_context(&mut self, handle: Handle) -> Result {
        let context = self.context(handle)?;
        if context.primary || !context.live {
            return Err(self.misuse(Error::INVALID_CONTEXT, "primary or already destroyed"));
        }
        self.reset_context(handle);
        if top() == Some(handle) {
            pop();
        }
        Ok(())
    }

    /// Waits for a context's work and frees all that it owns.
    pub fn reset_context(&mut self, handle: Handle) {
        let _ = self.synchronize_context(handle);
        self.streams.retain(|_, stream| stream.context != handle);
        self.events.retain(|_, event| event.context != handle);
        let owned = self.regions.values().filter(|r| r.context == Some(handle));
        for base in owned.map(|region| region.base).collect::<Vec<_>>() {
            self.remove_region(base);
        }
        let context = self.contexts.get_mut(&handle).expect("a known context");
        (context.live, context.fault) = (false, None);
        context.peers.clear();
    }
}
