//! The line between the two processes of a paired case. It does not depend on the plugin.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::case::{Checked, Stop};

pub struct Partner(UnixStream);

impl Partner {
    /// The runner passes a socket as standard input.
    pub fn from_stdin() -> std::io::Result<Self> {
        Ok(Self(std::io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    pub fn tell(&self, bytes: &[u8]) -> Checked {
        let frame = [&(bytes.len() as u32).to_ne_bytes(), bytes].concat();
        (&self.0).write_all(&frame).map_err(|_| Stop::PartnerLeft)
    }

    /// Waits for what the partner tells next, without calling the plugin.
    pub fn hear(&self) -> Checked<Vec<u8>> {
        let read = |bytes: &mut [u8]| (&self.0).read_exact(bytes).map_err(|_| Stop::PartnerLeft);
        let mut length = [0; 4];
        read(&mut length)?;
        let mut bytes = vec![0; u32::from_ne_bytes(length) as usize];
        read(&mut bytes).map(|()| bytes)
    }

    /// Whether `hear` would return at once.
    pub fn has_spoken(&self) -> bool {
        is_readable(&self.0, Duration::ZERO)
    }

    pub fn exchange(&self, bytes: &[u8]) -> Checked<Vec<u8>> {
        self.tell(bytes)?;
        self.hear()
    }

    /// Waits for the partner to get here too, without calling the plugin.
    pub fn barrier(&self) -> Checked {
        self.exchange(&[]).map(drop)
    }
}

pub fn is_readable(fd: impl AsFd, wait: Duration) -> bool {
    use rustix::event::{PollFd, PollFlags, poll};
    let wait = wait.try_into().ok();
    loop {
        match poll(&mut [PollFd::new(&fd, PollFlags::IN)], wait.as_ref()) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            ready => return ready == Ok(1),
        }
    }
}
