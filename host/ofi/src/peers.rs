//! One endpoint's own name, and its way from a row of its address vector to a Memlane endpoint.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use memlane::{Address, Endpoint as Peer, EndpointEvent, Worker};

use crate::directory::{self, Directory};
use crate::domain::Resources;
use crate::error::{Code, Result, require};
use crate::name::{self, Body, Digest, Name};
use crate::sys::*;

/// How long to look for the connection of a peer whose directory has gone.
const LAST_LOOK: Duration = Duration::from_millis(100);

pub struct Peers {
    /// By row. Empty until the endpoint is enabled.
    rows: Vec<Option<Peer>>,
    pub vector: Option<usize>,
    pub is_enabled: bool,
    /// Those that connected first. Their addresses need no fetching, and they may have ended.
    callers: Arc<Mutex<HashMap<Digest, Peer>>>,
    /// Started for the first name that cannot hold the address.
    directory: Option<Directory>,
}

impl Peers {
    pub fn new(worker: &mut Worker) -> Self {
        let callers = Arc::<Mutex<HashMap<_, _>>>::default();
        let noted = callers.clone();
        worker.on_endpoint_event(move |worker, event| {
            if let EndpointEvent::Connected(peer) = event
                && let Ok(address) = worker.endpoint_address(peer)
            {
                noted
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .insert(Digest::of(address), peer);
            }
        });
        Self {
            rows: Vec::new(),
            vector: None,
            is_enabled: false,
            callers,
            directory: None,
        }
    }

    /// The longest name that fits in `room` bytes. If none does, the one to make room for.
    pub fn own_name(&mut self, worker: &Worker, room: usize) -> Result<Vec<u8>> {
        let length = match room {
            name::SHORT..name::LONG => name::SHORT,
            _ => name::LONG,
        };
        let body = Body::Address(worker.address().as_bytes().into());
        if let Some(bytes) = (Name { body, length }).to_bytes() {
            return Ok(bytes);
        }
        let directory = match &mut self.directory {
            Some(directory) => directory,
            none => none.insert(Directory::start(worker.context(), worker.address())?),
        };
        let body = directory.body.clone();
        Name { body, length }.to_bytes().ok_or(Code(FI_EOTHER))
    }

    #[inline(always)]
    pub fn get(
        &mut self,
        worker: &mut Worker,
        resources: &Resources,
        address: u64,
    ) -> Result<Peer> {
        match self.rows.get(address as usize) {
            Some(&Some(peer)) => Ok(peer),
            _ => self.connect(worker, resources, address),
        }
    }

    #[cold]
    fn connect(
        &mut self,
        worker: &mut Worker,
        resources: &Resources,
        address: u64,
    ) -> Result<Peer> {
        require(self.is_enabled, FI_EOPBADSTATE)?;
        let row = resources.vectors[self.vector.ok_or(Code(FI_ENOAV))?].row(address)?;
        let caller = || {
            self.callers
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .get(&row.digest)
                .copied()
        };
        let peer = match (&row.name.body, caller()) {
            (_, Some(peer)) => peer,
            (Body::Address(bytes), _) => worker.connect(&Address::from_bytes(bytes)?)?,
            (Body::Directory(digest, ports), _) => match directory::fetch(*digest, ports) {
                Ok(address) => worker.connect(&address)?,
                // It may have sent its messages and ended.
                Err(error) => {
                    worker.wait_until(Some(LAST_LOOK), |_| caller().is_some());
                    caller().ok_or(error)?
                }
            },
        };
        let index = address as usize;
        self.rows.resize(self.rows.len().max(index + 1), None);
        Ok(*self.rows[index].insert(peer))
    }

    /// A row of a vector was freed. The connection stays, with the messages that came on it.
    pub fn forget(&mut self, vector: usize, address: u64) {
        if self.vector == Some(vector)
            && let Some(row) = self.rows.get_mut(address as usize)
        {
            *row = None;
        }
    }
}
