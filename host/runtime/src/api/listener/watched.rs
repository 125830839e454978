//! A socket that wakes its worker. Closing it is not enough while a forked child has a copy: the
//! other side would see no end, and the worker would go on being woken.

use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll;
use rustix::net::{Shutdown, shutdown};

use crate::Result;
use crate::api::sleep::Sleep;

pub struct Watched<S: AsFd> {
    socket: S,
    epoll: Arc<OwnedFd>,
    process: u32,
}

impl<S: AsFd> Watched<S> {
    pub fn new(socket: S, sleep: &Sleep) -> Result<Self> {
        sleep.watch(socket.as_fd())?;
        Ok(Self {
            socket,
            epoll: sleep.epoll.clone(),
            process: std::process::id(),
        })
    }
}

impl<S: AsFd> Deref for Watched<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.socket
    }
}

impl<S: AsFd> Drop for Watched<S> {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            let _ = epoll::delete(&self.epoll, &self.socket);
            let _ = shutdown(&self.socket, Shutdown::Both);
        }
    }
}
