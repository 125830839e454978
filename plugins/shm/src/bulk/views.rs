//! Mappings of peers' shared allocations, through which a get needs no kernel copy.
//!
//! A mapping keeps memory alive that its owner may have freed, so there are few, and they age.

use std::time::{Duration, Instant};

use crate::backing::Handle;
use crate::segment::Mapping;
use crate::sharing::Window;

const MOST: usize = 64;
/// A view that is not used for this long is closed.
pub const AGE: Duration = Duration::from_secs(1);

struct View {
    handle: Handle,
    /// `None` if it cannot be mapped here.
    mapping: Option<Mapping>,
    idle_since: Option<Instant>,
}

/// The least recently used first.
#[derive(Default)]
pub struct Views(Vec<View>);

impl Views {
    /// Where the peer's range lies in this process. That holds until the next call.
    pub fn find(&mut self, window: &Window, address: u64, length: usize) -> Option<usize> {
        let offset = address.checked_sub(window.base)?;
        match self.0.iter().rposition(|view| view.handle == window.handle) {
            Some(at) => self.0[at..].rotate_left(1),
            None => {
                self.0.drain(..usize::from(self.0.len() == MOST));
                let handle = window.handle;
                self.0.push(View {
                    handle,
                    mapping: handle.open().ok(),
                    idle_since: None,
                });
            }
        }
        let view = self.0.last_mut()?;
        view.idle_since = None;
        let mapping = view.mapping.as_ref()?;
        (offset.checked_add(length as u64)? <= mapping.length as u64)
            .then(|| mapping.address + offset as usize)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn close_idle(&mut self) {
        if !self.0.is_empty() {
            let now = Instant::now();
            self.0
                .retain_mut(|view| now - *view.idle_since.get_or_insert(now) < AGE);
        }
    }
}
