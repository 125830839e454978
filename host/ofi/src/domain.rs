//! A domain owns the state of all its objects, under one lock. The domains of a process share one
//! Memlane context.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use memlane::Context;
use slab::Slab;

use crate::background::Background;
use crate::counter::{self, Counter};
use crate::endpoint::{self, Endpoint};
use crate::entries::Queue;
use crate::error::{Result, given, place, require, status};
use crate::fabric::Fabric;
use crate::info::Info;
use crate::lock::Lock;
use crate::queue;
use crate::region::{self, Region};
use crate::sys::*;
use crate::vector::{self, Vector};

#[repr(C)]
pub struct Domain {
    fid: fid_domain,
    pub state: Lock<State>,
    pub context: Arc<Context>,
    /// The release whose structs the application has.
    pub api_version: u32,
    /// Keys come from the provider, when a region is bound to an endpoint.
    pub makes_keys: bool,
    process: u32,
    _fabric: Arc<()>,
}

impl Domain {
    /// Whether this is a forked child, where the lock may belong to a thread that is not there.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// Whether the plugin for a kind of memory is loaded.
    pub fn has_memory(&self, kind: &str) -> bool {
        self.context
            .memory_kinds()
            .iter()
            .any(|known| known == kind)
    }
}

#[derive(Default)]
pub struct State {
    pub endpoints: Slab<Box<Endpoint>>,
    pub resources: Resources,
}

/// What endpoints share.
#[derive(Default)]
pub struct Resources {
    pub queues: Slab<Queue>,
    pub counters: Slab<Counter>,
    pub vectors: Slab<Vector>,
    pub regions: Slab<Region>,
    /// Polls in a row that have found nothing.
    pub idle_polls: u32,
    pub background: Background,
}

impl State {
    /// Drives every endpoint. Returns how many things happened.
    pub fn progress(&mut self) -> usize {
        let endpoints = self.endpoints.iter_mut();
        endpoints
            .map(|(_, endpoint)| endpoint.progress(&mut self.resources))
            .sum()
    }

    /// Refuses to close an object that an endpoint is bound to.
    pub fn check_unused(&self, is_used_by: impl Fn(&Endpoint) -> bool) -> Result<()> {
        require(
            !self
                .endpoints
                .iter()
                .any(|(_, endpoint)| is_used_by(endpoint)),
            FI_EBUSY,
        )
    }
}

fn shared_context() -> Result<Arc<Context>> {
    static CURRENT: Mutex<Weak<Context>> = Mutex::new(Weak::new());
    let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
    let context = current
        .upgrade()
        .map_or_else(|| Context::new().map(Arc::new), Ok)?;
    *current = Arc::downgrade(&context);
    Ok(context)
}

pub unsafe extern "C" fn open(
    fabric: &Fabric,
    info: *const fi_info,
    out: *mut *mut Domain,
    context: usize,
) -> isize {
    status(|| {
        // SAFETY: libfabric's contract.
        let (info, out) = unsafe { (Info::read(given(info)?), place(out)?) };
        require(info.is_possible(), FI_EINVAL)?;
        let ops = table!(fi_ops {
            close: close,
            bind: bind
        });
        *out = Box::into_raw(Box::new(Domain {
            fid: fid_domain {
                fid: fid {
                    fclass: FI_CLASS_DOMAIN,
                    context,
                    ops,
                },
                ops: table!(fi_ops_domain {
                    av_open: vector::open,
                    cq_open: queue::open,
                    endpoint: endpoint::open,
                    cntr_open: counter::open,
                    query_atomic: crate::atomic::query,
                }),
                mr: region::OPS,
            },
            // The other models let calls on different objects overlap, and objects share state.
            state: Lock::new(State::default(), info.domain.threading != FI_THREAD_DOMAIN),
            context: shared_context()?,
            api_version: fabric.fid.api_version,
            makes_keys: info.domain.mr_mode & FI_MR_PROV_KEY != 0,
            process: std::process::id(),
            _fabric: fabric.users.clone(),
        }));
        // SAFETY: the box stays until `close`, which first drops the thread and takes it off the list.
        unsafe {
            let state = &(**out).state;
            state.for_control().resources.background = Background::new(state);
            crate::process::add(&**out);
        }
        Ok(())
    })
}

extern "C" fn bind(_: &Domain, other: Option<&fid>, flags: u64) -> isize {
    status(|| {
        crate::error::only(flags, 0)?;
        require(
            other.is_some_and(|other| other.fclass == FI_CLASS_EQ),
            FI_EINVAL,
        )
    })
}

unsafe extern "C" fn close(domain: *mut Domain) -> isize {
    // SAFETY: it came from `open`, and without objects nothing else points to it.
    status(|| unsafe {
        if (*domain).is_inherited() {
            return Ok(());
        }
        let mut state = (*domain).state.for_control();
        let Resources {
            queues,
            counters,
            vectors,
            regions,
            ..
        } = &state.resources;
        let objects = queues.len() + counters.len() + vectors.len() + regions.len();
        require(objects + state.endpoints.len() == 0, FI_EBUSY)?;
        let background = std::mem::take(&mut state.resources.background);
        drop(state);
        drop(background);
        crate::process::remove(&*domain);
        drop(Box::from_raw(domain));
        Ok(())
    })
}
