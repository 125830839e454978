//! Memory handles, puts, gets and atomics.
//!
//! Operations on one peer are unordered until a fence or flush. They need the target's progress
//! unless its memory is mapped here or the lane is one-sided.

use super::worker::Worker;
use crate::Result;
use crate::memory::buffer::Buffer;
use crate::memory::handles::{MemoryHandle, RemoteAccess};
use crate::protocol::{Atomic, Endpoint, RemoteKey, Request};

/// The kind of memory that lies on a NIC.
const NIC_KIND: &str = "nic";

/// The atomic that tells a peer that a put has landed.
#[derive(Clone, Copy, Debug)]
pub struct Signal<'a> {
    /// The key of the integer, which belongs to the same peer as the put's.
    pub key: &'a RemoteKey,
    /// The integer's address in the peer's process.
    pub address: u64,
    /// What to do to it.
    pub atomic: Atomic,
}

impl Worker {
    /// Opens memory of any kind to the holders of its key. Buffers inside it need no driver query,
    /// and lanes keep their registrations of it.
    ///
    /// # Safety
    /// The memory stays valid and writable until its deregistration completes, or this worker and all
    /// others that use the handle are dropped. Peers may change it at any time until then.
    pub unsafe fn register(&mut self, address: *mut u8, length: usize) -> Result<MemoryHandle> {
        self.0
            .engine
            .core_mut()
            .check_room_for_object("register memory")?;
        // SAFETY: the caller's promise.
        unsafe {
            self.0
                .engine
                .core_mut()
                .register_memory(address as u64, length, None)
        }
    }

    /// Registers memory that peers may use only as `access` says, through [`RemoteKey::from_handle`];
    /// it has no packed key. Only buffers that name the handle count as its users, so no other holds
    /// up its deregistration.
    ///
    /// # Safety
    /// As for [`register`](Self::register), but it need be writable only if something writes to it.
    pub unsafe fn register_restricted(
        &mut self,
        address: *mut u8,
        length: usize,
        access: RemoteAccess,
    ) -> Result<MemoryHandle> {
        let core = self.0.engine.core_mut();
        core.check_room_for_object("register memory")?;
        // SAFETY: the caller's promise.
        unsafe { core.register_memory(address as u64, length, Some(access)) }
    }

    /// Allocates registered memory, and returns its handle and its first byte. Peers on this node
    /// map `host` memory, so that their puts, gets and atomics are plain loads and stores, and a
    /// large send from it is one copy. It starts zeroed if it is `host` memory.
    ///
    /// The kind `nic` is a little zeroed memory on a NIC, for 64-bit atomics. It is
    /// no buffer for other calls, and the CPU may only load and store aligned words of it.
    pub fn allocate(
        &mut self,
        kind: &str,
        device: Option<u32>,
        length: usize,
    ) -> Result<(MemoryHandle, *mut u8)> {
        self.0.engine.core_mut().check_room_for_object("allocate")?;
        let inner = &mut **self.0;
        let (engine, allocator) = (&mut inner.engine, &inner.context.0.allocator);
        let (handle, address) = match kind {
            NIC_KIND => engine.allocate_on_nic(device, length, &inner.sleep.waker()?),
            _ => engine
                .core_mut()
                .allocate_memory(allocator, kind, device, length),
        }?;
        Ok((handle, address as *mut u8))
    }

    /// Ends a handle, and frees its memory if [`allocate`](Self::allocate) made it. Later accesses
    /// fail. The request completes when no peer can touch the memory any more. It waits for a peer
    /// that has the memory mapped only while that peer is inside a put, get or atomic on it: until
    /// that ends or the peer's process does, even if it is stopped or calls `exec` meanwhile. It does
    /// not wait for a receive that has not matched: cancel those first.
    ///
    /// Any worker of the context may call it. It then needs the progress of the others that have
    /// operations which name the handle, or that have packed its key or allocated it on a NIC. It does
    /// not wait for their other operations, or for one that another thread is only now starting.
    pub fn deregister(&mut self, handle: MemoryHandle) -> Result<Request> {
        self.0.engine.deregister_memory(handle)
    }

    /// The handle's remote key, in the form in which to hand it to peers.
    pub fn pack_key(&mut self, handle: MemoryHandle) -> Result<Vec<u8>> {
        let inner = &mut **self.0;
        inner.engine.pack_key(handle, || inner.sleep.waker())
    }

    /// [`RemoteKey::from_handle`], for every worker of the context.
    pub fn key_for_handle(&self, endpoint: Endpoint, handle: u64) -> Result<RemoteKey> {
        self.0.engine.key_for_handle(endpoint, handle)
    }

    /// Checks and opens a key that the endpoint's peer packed, or another worker of that peer's context.
    /// In that case, unless the memory is mapped here, every operation needs the peer's progress. Padding after it is ignored.
    pub fn unpack_key(&mut self, endpoint: Endpoint, bytes: &[u8]) -> Result<RemoteKey> {
        self.0
            .engine
            .core_mut()
            .check_room_for_object("unpack a key")?;
        self.0.engine.unpack_key(endpoint, bytes)
    }

    /// This worker's endpoint for the peer that owns the key's memory.
    pub fn key_endpoint(&mut self, key: &RemoteKey) -> Result<Endpoint> {
        let foreign = self.0.engine.translate(key)?;
        Ok(foreign.as_deref().unwrap_or(key).endpoint())
    }

    /// Starts to write the buffer at `address` in the peer's process. When it completes, the
    /// buffer may be reused; a flush tells that the bytes are there, or that they were refused.
    ///
    /// # Safety
    /// As for [`post_send`](Self::post_send).
    #[inline(always)]
    pub unsafe fn post_put(
        &mut self,
        key: &RemoteKey,
        address: u64,
        buffer: Buffer,
    ) -> Result<Request> {
        // SAFETY: the caller's promise.
        unsafe {
            let buffer = self.0.engine.core_mut().locate(buffer)?;
            self.0.engine.put_or_get(key, address, buffer, false)
        }
    }

    /// A put, then an atomic that the peer sees only after the put's bytes. Once a put to this
    /// peer has failed, signals are skipped until a flush has reported that.
    ///
    /// # Safety
    /// As for [`post_send`](Self::post_send).
    pub unsafe fn post_put_signal(
        &mut self,
        key: &RemoteKey,
        address: u64,
        buffer: Buffer,
        signal: Signal<'_>,
    ) -> Result<Request> {
        // SAFETY: the caller's promise.
        unsafe {
            let buffer = self.0.engine.core_mut().locate(buffer)?;
            self.0.engine.put_with_signal(
                (key, address),
                buffer,
                (signal.key, signal.address),
                signal.atomic,
            )
        }
    }

    /// Starts to fill the buffer from `address` in the peer's process.
    ///
    /// # Safety
    /// As for [`post_receive`](Self::post_receive).
    #[inline(always)]
    pub unsafe fn post_get(
        &mut self,
        key: &RemoteKey,
        address: u64,
        buffer: Buffer,
    ) -> Result<Request> {
        // SAFETY: the caller's promise.
        unsafe {
            let buffer = self.0.engine.core_mut().locate(buffer)?;
            self.0.engine.put_or_get(key, address, buffer, true)
        }
    }

    /// Puts host memory, and waits until it may be reused.
    pub fn put(&mut self, key: &RemoteKey, address: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the slice is host memory, and `block_on` outlasts every use of it.
        self.block_on(|worker| unsafe {
            worker.post_put(
                key,
                address,
                Buffer::new(data.as_ptr(), data.len()).in_host_memory(),
            )
        })
        .map(drop)
    }

    /// Gets into host memory, and waits for it.
    pub fn get(&mut self, key: &RemoteKey, address: u64, room: &mut [u8]) -> Result<()> {
        // SAFETY: the slice is host memory, and `block_on` outlasts every use of it.
        self.block_on(|worker| unsafe {
            worker.post_get(
                key,
                address,
                Buffer::new(room.as_mut_ptr(), room.len()).in_host_memory(),
            )
        })
        .map(drop)
    }

    /// Starts an atomic. Like a put, it is known to be applied only after a flush.
    #[inline]
    pub fn post_atomic(
        &mut self,
        key: &RemoteKey,
        address: u64,
        atomic: Atomic,
    ) -> Result<Request> {
        self.0.engine.atomic(key, address, atomic, false)
    }

    /// Starts an atomic whose completion holds the old value.
    #[inline]
    pub fn post_fetch_atomic(
        &mut self,
        key: &RemoteKey,
        address: u64,
        atomic: Atomic,
    ) -> Result<Request> {
        self.0.engine.atomic(key, address, atomic, true)
    }

    /// Makes later puts, gets and atomics on this peer take effect after all earlier ones.
    #[inline]
    pub fn fence(&mut self, endpoint: Endpoint) -> Result<()> {
        self.0.engine.barrier(endpoint, false).map(drop)
    }

    /// Completes when all earlier puts, gets and atomics on this peer have taken effect. It fails
    /// if a put or atomic since the last flush did.
    #[inline]
    pub fn post_flush(&mut self, endpoint: Endpoint) -> Result<Request> {
        self.0.engine.barrier(endpoint, true)
    }

    /// The same, and waits for it.
    pub fn flush(&mut self, endpoint: Endpoint) -> Result<()> {
        let request = self.post_flush(endpoint)?;
        self.wait(request).map(drop)
    }

    /// Flushes every endpoint, waits for all of them, and returns the first failure.
    pub fn flush_all(&mut self) -> Result<()> {
        let flushes: Vec<_> = self
            .0
            .engine
            .unflushed_endpoints()
            .into_iter()
            .map(|endpoint| self.post_flush(endpoint))
            .collect();
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        let results: Vec<_> = flushes
            .into_iter()
            .map(|flush| self.wait(flush?).map(drop))
            .collect();
        results.into_iter().collect()
    }
}
