//! Functions of the application that a stream calls.

use std::sync::Arc;

use super::engine::Action;
use super::{Handle, State};
use crate::error::{Error, Result};

/// `CUhostFn` and `hipHostFn_t`.
pub type HostFn = Option<extern "C" fn(usize)>;
/// `CUstreamCallback` and `hipStreamCallback_t`.
pub type Callback = Option<extern "C" fn(Handle, i32, usize)>;

impl State {
    pub fn launch_host_function(
        &mut self,
        stream: Handle,
        function: HostFn,
        data: usize,
    ) -> Result {
        let (stream, function) = (self.stream(stream)?, function.ok_or(Error::INVALID_VALUE)?);
        self.enqueue(stream, Action::Call(Arc::new(move || function(data))), None);
        Ok(())
    }

    pub fn add_callback(&mut self, stream: Handle, callback: Callback, data: usize) -> Result {
        let (queue, callback) = (self.stream(stream)?, callback.ok_or(Error::INVALID_VALUE)?);
        self.enqueue(
            queue,
            Action::Call(Arc::new(move || callback(stream, 0, data))),
            None,
        );
        Ok(())
    }
}
