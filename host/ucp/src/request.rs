//! Requests as a client sees them: the address of its own bytes, with a header before them. They come
//! from the worker's pool, unless the client brings the memory.

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::atomic::AtomicI8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use memlane::{Error, Request};

use crate::block::Block;
use crate::endpoint::Endpoint;
use crate::status::{Answer, Result, Status, StatusPtr, guard, invalid, status};
use crate::sys::*;
use crate::worker::{Outcome, Owner, Worker};

/// The slots that a pool gets at once.
const GROWTH: usize = 64;

/// What a request's result is, and what its callback is told.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A tag and a length.
    Tagged,
    /// A length.
    Bytes,
    Plain,
    /// These count among their endpoint's operations. The last has a result of so many bytes.
    Send,
    Access,
    Fetch32,
    Fetch64,
}

impl Kind {
    /// Gives the client the old value, if it is a fetch.
    ///
    /// # Safety
    /// `reply` is then a writable integer of its width.
    #[inline]
    pub unsafe fn store(self, reply: *mut u8, old: u64) {
        match self {
            // SAFETY: the caller's promise.
            Self::Fetch32 => unsafe { reply.cast::<u32>().write_unaligned(old as u32) },
            // SAFETY: the same.
            Self::Fetch64 => unsafe { reply.cast::<u64>().write_unaligned(old) },
            _ => {}
        }
    }
}

/// Only `status` is read without entering the worker, and after it `info`.
#[repr(C)]
pub struct Header {
    status: AtomicI8,
    kind: Cell<Kind>,
    /// The client has let go of it.
    is_released: Cell<bool>,
    callback: Cell<Option<AnyCallback>>,
    user_data: Cell<usize>,
    info: Cell<ucp_tag_recv_info_t>,
    /// The runtime's, while it is pending.
    request: Cell<Option<Request>>,
    next_free: Cell<Option<Handle>>,
    /// `None` in the client's own memory.
    pool: Option<Owner>,
    endpoint: Cell<*const Endpoint>,
    reply: Cell<*mut u8>,
}

const _: () = assert!(size_of::<Header>().is_multiple_of(16));

impl Header {
    #[inline]
    fn new(pool: Option<Owner>) -> Self {
        Self {
            status: AtomicI8::new(UCS_OK),
            kind: Cell::new(Kind::Plain),
            is_released: Cell::new(false),
            callback: Cell::new(None),
            user_data: Cell::new(0),
            info: Cell::new(ucp_tag_recv_info_t {
                sender_tag: 0,
                length: 0,
            }),
            request: Cell::new(None),
            next_free: Cell::new(None),
            pool,
            endpoint: Cell::new(std::ptr::null()),
            reply: Cell::new(std::ptr::null_mut()),
        }
    }
}

/// A request, by the address of the client's bytes. It is not used after it has both ended and been
/// released, or in the client's memory after its callback.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq)]
pub struct Handle(NonNull<u8>);

/// What the client has in each slot.
#[derive(Clone, Copy)]
pub struct Slots {
    pub size: usize,
    pub init: Option<SlotCallback>,
    pub cleanup: Option<SlotCallback>,
}

pub struct Pool {
    first_free: Cell<Option<Handle>>,
    slots: Slots,
    blocks: RefCell<Vec<Block>>,
}

impl Pool {
    pub fn new(slots: Slots) -> Self {
        Self {
            first_free: Cell::new(None),
            slots,
            blocks: RefCell::default(),
        }
    }

    fn stride(&self) -> usize {
        (self.slots.size.saturating_add(size_of::<Header>() + 63)) & !63
    }

    fn handles(&self, block: &Block) -> impl Iterator<Item = Handle> + use<> {
        let (first, stride) = (
            block.first().wrapping_add(size_of::<Header>()),
            self.stride(),
        );
        (0..GROWTH).filter_map(move |at| NonNull::new(first.wrapping_add(at * stride)).map(Handle))
    }

    #[cold]
    fn grow(&self, worker: &Worker) -> Result<()> {
        let block = Block::new(self.stride().saturating_mul(GROWTH), 64)?;
        // SAFETY: the block is new, and holds each header and the client's bytes after it.
        unsafe {
            block.first().write_bytes(0, block.length);
            for handle in self.handles(&block) {
                handle.address().write(Header::new(Some(worker.owner())));
                self.slots.init.inspect(|init| init(handle.0.as_ptr()));
                self.recycle(handle);
            }
        }
        self.blocks.borrow_mut().push(block);
        Ok(())
    }

    #[inline(always)]
    fn recycle(&self, handle: Handle) {
        (handle.header().next_free).set(self.first_free.replace(Some(handle)));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for handle in self
            .blocks
            .borrow()
            .iter()
            .flat_map(|block| self.handles(block))
        {
            drop(handle.take_endpoint());
            // SAFETY: the client asked for this call, once for each slot.
            (self.slots.cleanup).inspect(|cleanup| unsafe { cleanup(handle.0.as_ptr()) });
        }
    }
}

/// A client's `ucp_request_param_t`, which is valid during the call that it was passed to.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Param(NonNull<ucp_request_param_t>);

macro_rules! optional {
    ($($name:ident: $type:ty = $bit:ident;)*) => {$(
        #[inline(always)]
        pub fn $name(self) -> Option<$type> {
            // SAFETY: the client has set each field that its mask names.
            self.has($bit).then(|| unsafe { (*self.0.as_ptr()).$name })
        }
    )*};
}

impl Param {
    /// For the length of one call.
    pub fn of(param: &ucp_request_param_t) -> Self {
        Self(param.into())
    }

    /// Whether it has any of these bits.
    #[inline(always)]
    pub fn has(self, bits: u32) -> bool {
        // SAFETY: every release's struct starts with the mask.
        unsafe { (*self.0.as_ptr()).op_attr_mask & bits != 0 }
    }

    optional! {
        flags: u32 = UCP_OP_ATTR_FIELD_FLAGS;
        request: *mut u8 = UCP_OP_ATTR_FIELD_REQUEST;
        cb: Option<AnyCallback> = UCP_OP_ATTR_FIELD_CALLBACK;
        datatype: u64 = UCP_OP_ATTR_FIELD_DATATYPE;
        user_data: usize = UCP_OP_ATTR_FIELD_USER_DATA;
        reply_buffer: *mut u8 = UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        memory_type: u32 = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
        recv_info: *mut u8 = UCP_OP_ATTR_FIELD_RECV_INFO;
        memh: *const crate::memory::Memory = UCP_OP_ATTR_FIELD_MEMH;
        remote: *mut ucp_dt_remote_sgl_t = UCP_OP_ATTR_FIELD_REMOTE;
        remote_count: usize = UCP_OP_ATTR_FIELD_REMOTE_COUNT;
    }

    /// For the operations that can never promise to end within their call.
    #[inline(always)]
    pub fn allow_waiting(self) -> Result<()> {
        match self.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            true => Err(Status(UCS_ERR_NO_RESOURCE)),
            false => Ok(()),
        }
    }
}

impl StatusPtr {
    /// For what an operation has returned: its request, or else its status.
    pub fn request(self) -> Result<Handle> {
        match (NonNull::new(self.0), i8::try_from(self.0 as isize)) {
            (_, Ok(code @ UCS_ERR_LAST..0)) => Err(Status(code)),
            (address, _) => address.map(Handle).ok_or(Status::OK),
        }
    }
}

impl Handle {
    /// A pending request. It has no callback before `hand_out`, which ends its call.
    #[inline(always)]
    pub fn start(worker: &Worker, param: Param, kind: Kind) -> Result<Self> {
        loop {
            match Self::start_at_once(worker, param, kind) {
                Some(handle) => return Ok(handle),
                None if param.request().is_none() => worker.pool.grow(worker)?,
                None => return Err(invalid("a request is null or not aligned")),
            }
        }
    }

    /// The same, unless it would fail or the pool has to grow.
    #[inline(always)]
    pub fn start_at_once(worker: &Worker, param: Param, kind: Kind) -> Option<Self> {
        let handle = match param.request() {
            Some(memory) => Self::in_memory(memory)?,
            None => {
                let handle = worker.pool.first_free.get()?;
                worker.pool.first_free.set(handle.header().next_free.get());
                handle
            }
        };
        let header = handle.header();
        header.status.store(UCS_INPROGRESS, Relaxed);
        header.kind.set(kind);
        header.is_released.set(false);
        Some(handle)
    }

    #[inline(always)]
    fn in_memory(memory: *mut u8) -> Option<Self> {
        let handle = Self(NonNull::new(memory).filter(|it| it.cast::<Header>().is_aligned())?);
        // SAFETY: the client has left `request_size` bytes before it.
        unsafe { handle.address().write(Header::new(None)) };
        Some(handle)
    }

    /// One of `Send`, `Access` and the fetches, which the endpoint counts until it ends.
    pub fn start_on(endpoint: &Endpoint, param: Param, kind: Kind) -> Result<Self> {
        let handle = Self::start(&endpoint.worker, param, kind)?;
        let header = handle.header();
        header.reply.set(param.reply_buffer().unwrap_or_default());
        header
            .endpoint
            .set(Rc::into_raw(endpoint.count(kind == Kind::Send)));
        Ok(handle)
    }

    fn take_endpoint(self) -> Option<Rc<Endpoint>> {
        let endpoint = self.header().endpoint.replace(std::ptr::null());
        // SAFETY: it came from `Rc::into_raw`.
        (!endpoint.is_null()).then(|| unsafe { Rc::from_raw(endpoint) })
    }

    /// # Safety
    /// It is the `context` of a pending request.
    #[inline(always)]
    pub unsafe fn from_context(context: u64) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { NonNull::new_unchecked(context as *mut u8) })
    }

    #[inline(always)]
    pub fn context(self) -> u64 {
        self.0.as_ptr() as u64
    }

    #[inline(always)]
    fn address(self) -> *mut Header {
        self.0.as_ptr().cast::<Header>().wrapping_sub(1)
    }

    #[inline(always)]
    fn header<'a>(self) -> &'a Header {
        // SAFETY: see the type.
        unsafe { &*self.address() }
    }

    #[inline(always)]
    pub fn status(self) -> Status {
        // Pairs with the store in `end`.
        Status(self.header().status.load(Acquire))
    }

    /// Has progress complete it when the runtime's request ends.
    #[inline(always)]
    pub fn await_end(self, worker: &Worker, request: Request) {
        self.header().request.set(Some(request));
        if let Err(error) = worker.core(|core| core.queue_completion(request, self.context())) {
            self.wait_for(worker, request, error);
        }
    }

    /// Ends the call that started a request whose result will come with its `context`.
    #[inline(always)]
    pub fn queued(self, request: Request, param: Param) -> StatusPtr {
        self.header().request.set(Some(request));
        self.set_callback(param)
    }

    /// There is no room to queue the result, but the buffer is in use until there is one.
    #[cold]
    fn wait_for(self, worker: &Worker, request: Request, _: Error) {
        worker.later(move |worker| match worker.test(&Ok(request)) {
            Some(outcome) => self.complete(worker, outcome),
            None => self.await_end(worker, request),
        });
    }

    /// Ends the call that started the runtime's request, or failed to.
    #[inline(always)]
    pub fn follow(
        self,
        worker: &Worker,
        param: Param,
        started: memlane::Result<Request>,
    ) -> StatusPtr {
        let request = match started {
            Ok(request) => request,
            Err(error) => return self.refuse(worker, error),
        };
        match worker.core(|core| core.test(request)) {
            None => {
                self.await_end(worker, request);
                self.set_callback(param)
            }
            Some(outcome) => {
                self.publish(self.record(outcome));
                self.hand_out_ended(worker, param)
            }
        }
    }

    #[cold]
    fn refuse(self, worker: &Worker, error: Error) -> StatusPtr {
        let status = self.record(Err(error));
        self.abandon(worker, status);
        StatusPtr::from_status(status)
    }

    /// For a call that fails. Open MPI does not look at what a receive returns, but polls its request.
    #[cold]
    pub fn abandon(self, worker: &Worker, status: Status) {
        self.end(worker, Err(status));
        self.release(worker);
    }

    #[inline(always)]
    fn set_callback(self, param: Param) -> StatusPtr {
        if let Some(callback) = param.cb() {
            self.header().user_data.set(param.user_data().unwrap_or(0));
            self.header().callback.set(callback);
        }
        StatusPtr(self.0.as_ptr())
    }

    /// Ends the call that started it, whether it has ended meanwhile or not.
    pub fn hand_out(self, worker: &Worker, param: Param) -> StatusPtr {
        match self.status() {
            Status::IN_PROGRESS => self.set_callback(param),
            _ => self.hand_out_ended(worker, param),
        }
    }

    #[inline(always)]
    fn hand_out_ended(self, worker: &Worker, param: Param) -> StatusPtr {
        let (header, status) = (self.header(), self.status());
        if param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
            if let Some(callback) = param.cb().flatten() {
                self.call(
                    callback,
                    header.kind.get(),
                    status,
                    param.user_data().unwrap_or(0),
                );
            }
            return StatusPtr(self.0.as_ptr());
        }
        if let Some(place) = param.recv_info().filter(|place| !place.is_null()) {
            let info = header.info.get();
            match header.kind.get() {
                // SAFETY: the client has room there for what its operation yields.
                Kind::Tagged => unsafe { place.cast::<ucp_tag_recv_info_t>().write(info) },
                // SAFETY: the same.
                Kind::Bytes => unsafe { place.cast::<usize>().write(info.length) },
                _ => {}
            }
        }
        self.release(worker);
        StatusPtr::from_status(status)
    }

    #[inline(always)]
    fn release(self, worker: &Worker) {
        if self.header().pool.is_some() {
            worker.pool.recycle(self);
        }
    }

    pub fn set_length(self, length: usize) {
        let sender_tag = 0;
        (self.header().info).set(ucp_tag_recv_info_t { sender_tag, length });
    }

    pub fn length(self) -> usize {
        self.header().info.get().length
    }

    /// Keeps what the client may ask for, and returns the status.
    #[inline(always)]
    fn record(self, outcome: Outcome) -> Status {
        match outcome {
            Ok(done) if matches!(self.header().kind.get(), Kind::Tagged | Kind::Bytes) => {
                let (sender_tag, length) = (done.tag, done.length);
                (self.header().info).set(ucp_tag_recv_info_t { sender_tag, length });
                Status::OK
            }
            Ok(done) => self.record_other(Ok(done.value)),
            Err(error) => self.record_other(Err(error)),
        }
    }

    #[inline(never)]
    fn record_other(self, outcome: memlane::Result<u64>) -> Status {
        let header = self.header();
        let message = outcome.as_ref().err().and_then(Error::completion);
        let (sender_tag, length) = message.map_or((0, 0), |it| (it.tag, it.length));
        header.info.set(ucp_tag_recv_info_t { sender_tag, length });
        let (reply, kind) = (header.reply.get(), header.kind.get());
        if let Ok(old) = outcome {
            // SAFETY: the client keeps the integer valid until the request ends.
            unsafe { kind.store(reply, old) };
        }
        let endpoint = self.take_endpoint();
        endpoint
            .as_ref()
            .inspect(|it| it.discount(kind == Kind::Send));
        match (outcome, endpoint) {
            (Ok(_), _) => Status::OK,
            (Err(error), Some(endpoint)) => endpoint.status_of(error),
            (Err(error), None) => error.into(),
        }
    }

    #[inline(always)]
    fn publish(self, status: Status) {
        // Pairs with the load in `status`.
        self.header().status.store(status.0, Release);
    }

    pub fn complete(self, worker: &Worker, outcome: Outcome) {
        self.announce(worker, self.header().kind.get(), self.record(outcome));
    }

    #[inline(always)]
    pub fn is_tagged(self) -> bool {
        self.header().kind.get() == Kind::Tagged
    }

    /// `complete`, for the success of a tagged one.
    #[inline(always)]
    pub fn received(self, worker: &Worker, sender_tag: u64, length: usize) {
        (self.header().info).set(ucp_tag_recv_info_t { sender_tag, length });
        self.announce(worker, Kind::Tagged, Status::OK);
    }

    /// Completes one that no request of the runtime stands for.
    pub fn end(self, worker: &Worker, result: Result<()>) {
        let kind = self.header().kind.get();
        self.take_endpoint()
            .inspect(|it| it.discount(kind == Kind::Send));
        self.announce(worker, kind, result.err().unwrap_or(Status::OK));
    }

    /// Once the status is there, the client may reuse its own memory, or in a callback free the slot.
    #[inline(always)]
    fn announce(self, worker: &Worker, kind: Kind, status: Status) {
        let header = self.header();
        let (callback, is_released) = (header.callback.take(), header.is_released.get());
        let Some(callback) = callback else {
            self.publish(status);
            if is_released {
                worker.pool.recycle(self);
            }
            return;
        };
        let user_data = header.user_data.get();
        self.publish(status);
        self.call(callback, kind, status, user_data);
        if is_released {
            worker.pool.recycle(self);
        }
    }

    /// The callbacks of the older calls lack the last argument, which C's conventions allow.
    #[inline(always)]
    fn call(self, callback: AnyCallback, kind: Kind, status: Status, user_data: usize) {
        type With = unsafe extern "C" fn(Handle, i32, usize, usize);
        type Without = unsafe extern "C" fn(Handle, i32, usize);
        let (header, status) = (self.header(), i32::from(status.0));
        // SAFETY: the client gave a callback of its operation's type.
        unsafe {
            let extra = match kind {
                Kind::Tagged => header.info.as_ptr() as usize,
                Kind::Bytes => header.info.get().length,
                _ => {
                    return std::mem::transmute::<AnyCallback, Without>(callback)(
                        self, status, user_data,
                    );
                }
            };
            std::mem::transmute::<AnyCallback, With>(callback)(self, status, extra, user_data)
        }
    }

    /// The client lets go of it. If it is pending, it runs on.
    #[inline(always)]
    pub fn let_go(self, keeps_callback: bool) {
        /// It cannot unwind, so an entry jumps to it.
        #[inline(never)]
        extern "C" fn under_lock(handle: Handle, worker: &Worker, keeps_callback: bool) {
            guard(|| {
                let _entered = worker.enter_quietly();
                handle.give_back(worker, keeps_callback);
                Ok(())
            })
        }
        let Some(worker) = &self.header().pool else {
            return;
        };
        match worker.lock.try_enter() {
            Some(_held) => self.give_back(worker, keeps_callback),
            None => under_lock(self, worker, keeps_callback),
        }
    }

    #[inline(always)]
    fn give_back(self, worker: &Worker, keeps_callback: bool) {
        let header = self.header();
        // One that is inside its callback may have been released before.
        if header.is_released.replace(true) {
            return;
        }
        if self.status() != Status::IN_PROGRESS {
            worker.pool.recycle(self);
        } else if !keeps_callback {
            header.callback.set(None);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_check_status(request: Handle) -> Status {
    request.status()
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_tag_recv_request_test(
    request: Handle,
    info: Out<ucp_tag_recv_info_t>,
) -> Status {
    let status = request.status();
    if status != Status::IN_PROGRESS {
        info.write(request.header().info.get());
    }
    status
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_request_test(request: Handle, length: Out<usize>) -> Status {
    let status = request.status();
    if status != Status::IN_PROGRESS {
        length.write(request.length());
    }
    status
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_free(request: Handle) {
    request.let_go(false)
}

/// As in UCX, only a tagged receive can be cancelled, and its callback runs within the call.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_cancel(worker: &Worker, request: Handle) {
    guard(|| {
        let _entered = worker.enter();
        let header = request.header();
        let is_posted =
            request.status() == Status::IN_PROGRESS && header.kind.get() == Kind::Tagged;
        // The runtime no longer knows one whose result waits in its queue.
        if let Some(posted) = header.request.get().filter(|_| is_posted)
            && worker.core(|core| core.cancel(posted)).unwrap_or(false)
            && let Some(outcome) = worker.collect(Some(request.context()))
        {
            request.complete(worker, outcome);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_query(request: Handle, attr: Masked<ucp_request_attr_t>) -> Status {
    status(|| {
        answer!(attr.status, UCP_REQUEST_ATTR_FIELD_STATUS, request.status());
        answer!(
            attr.mem_type,
            UCP_REQUEST_ATTR_FIELD_MEM_TYPE,
            UCS_MEMORY_TYPE_UNKNOWN
        );
        let Some(place) = field!(attr.debug_string, UCP_REQUEST_ATTR_FIELD_INFO_STRING) else {
            return Ok(());
        };
        let room = field!(
            attr.debug_string_size,
            UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE
        );
        let room = room.ok_or_else(|| invalid("a request's description has no size"))?;
        // SAFETY: the client has that much room there.
        unsafe { libc::snprintf(place.cast(), room, c"carried by Memlane".as_ptr()) };
        Ok(())
    })
}
