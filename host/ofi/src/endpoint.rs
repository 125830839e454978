//! Endpoints: opening, binding and closing them, and their options.

use std::collections::{BTreeMap, VecDeque};

use memlane::{Endpoint as Peer, MemoryHandle, Request, Worker};
use slab::Slab;

use crate::buffer::give_bytes;
use crate::cancel::Contexts;
use crate::deferred::Deferred;
use crate::domain::{Domain, Resources, State};
use crate::error::{Code, Result, given, only, place, require, status};
use crate::info::{Info, RX_FLAGS, TX_FLAGS};
use crate::injection::{Drain, Injections};
use crate::multi::MultiReceives;
use crate::object::Object;
use crate::operation::Operation;
use crate::peers::Peers;
use crate::receive::Receives;
use crate::rma::Writes;
use crate::sys::*;
use crate::{atomic, receive, rma, send};

pub type Handle = Object<fid_ep>;

/// Separate spaces of tags.
#[derive(Clone, Copy, PartialEq)]
pub enum Channel {
    Tagged,
    Untagged,
    /// From a worker to itself, to copy device memory.
    Copies,
}

impl Channel {
    /// What its completions say.
    #[inline]
    pub fn flag(self) -> u64 {
        if self == Self::Tagged {
            FI_TAGGED
        } else {
            FI_MSG
        }
    }
}

/// The transmitting or the receiving side of an endpoint.
#[derive(Default)]
pub struct Side {
    pub queue: Option<usize>,
    /// The flags of the calls that take none.
    pub op_flags: u64,
    /// `FI_COMPLETION`, unless completions are selective.
    pub implied: u64,
}

/// Fields drop in order: the worker stops before the copies that it may use are freed.
pub struct Endpoint {
    pub worker: Worker,
    pub operations: Slab<Operation>,
    pub contexts: Contexts,
    pub deferred: Deferred,
    pub peers: Peers,
    /// The application's, which stands in for that of an operation that has none.
    pub context: usize,
    pub tx: Side,
    pub rx: Side,
    /// For each of [`COUNTED`].
    pub counters: [Option<usize>; 4],
    pub has_counters: bool,
    pub caps: u64,
    pub receives: Receives,
    pub multi: MultiReceives,
    pub writes: Writes,
    /// The atomics that wait for an earlier one to the same peer.
    pub held_updates: BTreeMap<Peer, VecDeque<usize>>,
    pub injections: Injections,
    /// Regions that are being closed.
    pub deregistering: Vec<(usize, Request)>,
    /// By region.
    pub handles: Vec<Option<MemoryHandle>>,
}

/// The kinds of operation that a counter can be bound to.
pub const COUNTED: [u64; 4] = [FI_SEND, FI_RECV, FI_READ, FI_WRITE];

/// Runs the body of a transfer call.
///
/// # Safety
/// The application keeps to the threading model that it asked for.
#[inline]
pub unsafe fn transfer(
    handle: &Handle,
    body: impl FnOnce(&mut Endpoint, &mut Resources) -> Result<()>,
) -> isize {
    status(|| {
        // SAFETY: the caller's promise.
        let state = &mut *unsafe { handle.data() };
        body(&mut state.endpoints[handle.index], &mut state.resources)
    })
}

/// Defines entries that start transfers. A body has the endpoint and the domain's resources under
/// the names that come first, and may rely on libfabric's contract for its arguments.
macro_rules! transfers {
    (|$endpoint:ident, $resources:ident|
     $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        pub unsafe extern "C" fn $name(handle: &$crate::endpoint::Handle, $($argument: $type),*) -> isize {
            // SAFETY: libfabric's contract: the arguments are valid, buffers stay so until their
            // operation completes, and calls overlap only as the threading model allows.
            unsafe {
                $crate::endpoint::transfer(handle, |$endpoint, $resources| $body)
            }
        }
    )*};
}
pub(crate) use transfers;

impl Endpoint {
    fn new(domain: &Domain, info: &Info, context: usize) -> Result<Self> {
        let mut worker = domain.context.worker()?;
        let side = |op_flags| Side {
            op_flags,
            ..Side::default()
        };
        Ok(Self {
            operations: Slab::new(),
            contexts: Contexts::default(),
            deferred: Deferred::default(),
            context,
            peers: Peers::new(&mut worker),
            tx: side(info.tx.op_flags),
            rx: side(info.rx.op_flags),
            counters: [None; 4],
            has_counters: false,
            caps: info.caps,
            receives: Receives::default(),
            multi: MultiReceives::default(),
            writes: Writes::new(&mut worker),
            held_updates: BTreeMap::new(),
            injections: Injections::default(),
            deregistering: Vec::new(),
            handles: Vec::new(),
            worker,
        })
    }

    /// The flags of a send, read, write or atomic whose call takes none.
    #[inline]
    pub fn default_flags(&self) -> u64 {
        self.tx.op_flags | self.tx.implied
    }
}

pub unsafe extern "C" fn open(
    domain: *const Domain,
    info: *const fi_info,
    out: *mut *mut Handle,
    context: usize,
) -> isize {
    // SAFETY: libfabric's contract.
    unsafe {
        Object::open(domain, out, |domain, state| {
            let info = Info::read(given(info)?);
            require(info.is_possible(), FI_EINVAL)?;
            let index = state
                .endpoints
                .insert(Box::new(Endpoint::new(domain, &info, context)?));
            let ops = table!(fi_ops {
                close: close,
                bind: bind,
                control: control
            });
            let endpoint = fid_ep {
                fid: fid {
                    fclass: FI_CLASS_EP,
                    context,
                    ops,
                },
                ops: table!(fi_ops_ep {
                    cancel: receive::cancel,
                    getopt: get_option,
                    setopt: set_option
                }),
                cm: table!(fi_ops_cm { getname: get_name }),
                msg: table!(fi_ops_msg {
                    recv: receive::recv,
                    recvv: receive::recvv,
                    recvmsg: receive::recvmsg,
                    send: send::send,
                    sendv: send::sendv,
                    sendmsg: send::sendmsg,
                    inject: send::inject,
                    senddata: send::senddata,
                    injectdata: send::injectdata,
                }),
                tagged: table!(fi_ops_tagged {
                    recv: receive::trecv,
                    recvv: receive::trecvv,
                    recvmsg: receive::trecvmsg,
                    send: send::tsend,
                    sendv: send::tsendv,
                    sendmsg: send::tsendmsg,
                    inject: send::tinject,
                    senddata: send::tsenddata,
                    injectdata: send::tinjectdata,
                }),
                rma: rma::OPS,
                atomic: atomic::OPS,
                collective: &fi_ops_collective::NONE,
            };
            Ok((endpoint, index))
        })
    }
}

unsafe extern "C" fn close(handle: *mut Handle) -> isize {
    let mut drain = Drain::default();
    // The application was told that injected transfers are done, so they must leave first.
    let has_sent_all = |state: &mut State, index: usize| {
        let endpoint = &mut state.endpoints[index];
        (endpoint.tx.queue, endpoint.rx.queue) = (None, None);
        drain.is_over([&mut **endpoint])
    };
    // SAFETY: libfabric's contract.
    unsafe {
        Object::close_when(handle, has_sent_all, |state, index| {
            state.endpoints.remove(index);
            Ok(())
        })
    }
}

unsafe extern "C" fn bind(handle: &Handle, other: *const fid, flags: u64) -> isize {
    // SAFETY: libfabric's contract, and the class tells the type.
    status(|| unsafe {
        let mut state = handle.control();
        let endpoint = &mut *state.endpoints[handle.index];
        require(!endpoint.peers.is_enabled, FI_EOPBADSTATE)?;
        let once = |slot: &mut Option<usize>, index| {
            require(*slot.get_or_insert(index) == index, FI_EINVAL)
        };
        match given(other)?.fclass {
            FI_CLASS_EQ => {}
            FI_CLASS_AV => once(&mut endpoint.peers.vector, handle.sibling::<fid_av>(other)?)?,
            FI_CLASS_CQ => {
                only(flags, FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION)?;
                for (way, side) in [(FI_SEND, &mut endpoint.tx), (FI_RECV, &mut endpoint.rx)] {
                    if flags & way != 0 {
                        once(&mut side.queue, handle.sibling::<fid_cq>(other)?)?;
                        side.implied = if flags & FI_SELECTIVE_COMPLETION == 0 {
                            FI_COMPLETION
                        } else {
                            0
                        };
                    }
                }
            }
            FI_CLASS_CNTR => {
                only(flags, COUNTED.iter().sum())?;
                for (way, counter) in COUNTED.iter().zip(&mut endpoint.counters) {
                    if flags & way != 0 {
                        once(counter, handle.sibling::<fid_cntr>(other)?)?;
                        endpoint.has_counters = true;
                    }
                }
            }
            _ => return Err(Code(FI_EINVAL)),
        }
        Ok(())
    })
}

unsafe extern "C" fn control(handle: &Handle, command: i32, argument: *mut u64) -> isize {
    status(|| {
        let mut state = handle.control();
        let endpoint = &mut *state.endpoints[handle.index];
        if command == FI_ENABLE {
            require(endpoint.peers.vector.is_some(), FI_ENOAV)?;
            require(
                endpoint.tx.queue.or(endpoint.rx.queue).is_some() || endpoint.has_counters,
                FI_ENOCQ,
            )?;
            endpoint.peers.is_enabled = true;
            return Ok(());
        }
        require([FI_GETOPSFLAG, FI_SETOPSFLAG].contains(&command), FI_ENOSYS)?;
        // SAFETY: both commands take a `uint64_t`.
        let flags = unsafe { place(argument) }?;
        let way = *flags & (FI_SEND | FI_RECV);
        let (side, known) = match way {
            FI_SEND => (&mut endpoint.tx, TX_FLAGS),
            FI_RECV => (&mut endpoint.rx, RX_FLAGS),
            _ => return Err(Code(FI_EINVAL)),
        };
        if command == FI_SETOPSFLAG {
            only(*flags, known | way)?;
            side.op_flags = *flags & known;
        } else {
            *flags = side.op_flags;
        }
        Ok(())
    })
}

unsafe extern "C" fn get_name(handle: &Handle, room: *mut u8, length: *mut usize) -> isize {
    status(|| {
        // SAFETY: libfabric's contract.
        let (mut state, length) = (handle.control(), unsafe { place(length) }?);
        let endpoint = &mut *state.endpoints[handle.index];
        let name = endpoint.peers.own_name(&endpoint.worker, *length)?;
        let fits = name.len() <= *length && !room.is_null();
        // SAFETY: libfabric's contract.
        unsafe { give_bytes(&name, room, length) };
        require(fits, FI_ETOOSMALL)
    })
}

unsafe extern "C" fn get_option(
    handle: &Handle,
    level: i32,
    name: i32,
    room: *mut u8,
    length: *mut usize,
) -> isize {
    status(|| {
        let minimum = handle.control().endpoints[handle.index].multi.minimum;
        let value: &[u8] = match (level, name) {
            (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) => &minimum.to_ne_bytes(),
            (FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P) => &FI_HMEM_P2P_ENABLED.to_ne_bytes(),
            _ => return Err(Code(FI_ENOPROTOOPT)),
        };
        // SAFETY: libfabric's contract.
        unsafe {
            let fits = value.len() <= *given(length)?;
            give_bytes(value, room, place(length)?);
            require(fits, FI_ETOOSMALL)
        }
    })
}

unsafe extern "C" fn set_option(
    handle: &Handle,
    level: i32,
    name: i32,
    value: *const u8,
    length: usize,
) -> isize {
    status(|| {
        // SAFETY: libfabric's contract.
        let value = unsafe { items(value, length) }?;
        let wrong_size = |_| Code(FI_EINVAL);
        match (level, name) {
            (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) => {
                let minimum = usize::from_ne_bytes(value.try_into().map_err(wrong_size)?);
                handle.control().endpoints[handle.index].multi.minimum = minimum;
                Ok(())
            }
            // Memlane's settings choose the routes, and it takes direct ones where it can.
            (FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P) => {
                let wish = i32::from_ne_bytes(value.try_into().map_err(wrong_size)?);
                require(
                    [FI_HMEM_P2P_ENABLED, FI_HMEM_P2P_PREFERRED].contains(&wish),
                    FI_EOPNOTSUPP,
                )
            }
            // Even to tell CUDA memory from host memory takes a call of the driver.
            (FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED) => {
                let [is_permitted]: [u8; 1] = value.try_into().map_err(wrong_size)?;
                require(handle.domain().has_memory("cuda"), FI_EINVAL)?;
                require(is_permitted != 0, FI_EOPNOTSUPP)
            }
            _ => Err(Code(FI_ENOPROTOOPT)),
        }
    })
}
