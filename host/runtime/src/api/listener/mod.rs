//! Connecting by host and port. A listener only hands out its worker's address, to clients that
//! prove that they know its password; the traffic then takes the best lane as usual.
//! `wire::password` describes the exchange.

mod acceptor;
mod client;
mod throttle;
mod watched;

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::time::{Duration, Instant};

pub(super) use acceptor::Listeners;
use acceptor::Port;
use client::Client;
use watched::Watched;

use super::worker::Worker;
use crate::protocol::Endpoint;
use crate::{Address, Error, ErrorKind, Result};

/// How soon a socket that no descriptor watches is tried again.
const RETRY: Duration = Duration::from_millis(1);

crate::handle::key!(ListenerId);

crate::handle::handle! {
    /// A TCP port on which a worker gives out its address.
    ///
    /// It means something only to the worker that made it.
    Listener(ListenerId)
}

impl Worker {
    /// Listens on a host and port; port 0 picks one. Whoever can reach it and knows `password`,
    /// which may be empty and never travels, can connect. New peers are reported to
    /// [`on_endpoint_event`](Self::on_endpoint_event).
    pub fn listen(&mut self, on: impl ToSocketAddrs, password: &[u8]) -> Result<Listener> {
        let socket = TcpListener::bind(on)
            .and_then(|port| port.set_nonblocking(true).map(|()| port))
            .map_err(|error| Error::system("listen", error))?;
        let socket = Watched::new(socket, &self.0.sleep)?;
        let password = password.to_vec();
        let port = Port { socket, password };
        Ok(Listener(self.0.listeners.ports.insert(port)))
    }

    /// The host and port that a listener is bound to.
    pub fn listener_address(&self, listener: Listener) -> Result<SocketAddr> {
        let port = self
            .0
            .listeners
            .ports
            .get(listener.0)
            .ok_or_else(unknown_listener)?;
        port.socket
            .local_addr()
            .map_err(|error| Error::system("ask for the listener's address", error))
    }

    /// Stops a listener. Its peers stay connected.
    pub fn close_listener(&mut self, listener: Listener) -> Result<()> {
        self.0
            .listeners
            .ports
            .remove(listener.0)
            .map(drop)
            .ok_or_else(unknown_listener)
    }

    /// Connects to the worker that listens on a host and port. It makes progress while it waits.
    pub fn connect_to(
        &mut self,
        server: impl ToSocketAddrs,
        password: &[u8],
        timeout: Duration,
    ) -> Result<Endpoint> {
        let started = Instant::now();
        let candidates = server.to_socket_addrs().map_err(|error| {
            Error::new(
                ErrorKind::Unreachable,
                format!("cannot find the listener: {error}"),
            )
        })?;
        let candidates: Vec<SocketAddr> = candidates.collect();
        let mut failure = Error::new(
            ErrorKind::Unreachable,
            "cannot find the listener: the host has no address",
        );
        for (tried, &candidate) in candidates.iter().enumerate() {
            let share =
                timeout.saturating_sub(started.elapsed()) / (candidates.len() - tried) as u32;
            let mut wait = |time| _ = self.wait_until(Some(time), |_| false);
            match Client::new(&mut wait, candidate, share).fetch(password) {
                Ok((address, _)) => {
                    let endpoint = self.connect(&address)?;
                    return self.establish(endpoint).map(|()| endpoint);
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

impl Address {
    /// Asks a listener for its worker's address, which is the first half of [`Worker::connect_to`].
    /// It needs no worker, and sleeps while it waits. It also returns this side's host and port.
    pub fn fetch(
        server: SocketAddr,
        password: &[u8],
        timeout: Duration,
    ) -> Result<(Self, SocketAddr)> {
        Client::new(&mut std::thread::sleep, server, timeout).fetch(password)
    }
}

fn unknown_listener() -> Error {
    Error::invalid("the listener is not valid: it was closed, or belongs to another worker")
}
