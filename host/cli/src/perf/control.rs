//! The socket on which the two sides agree what to do, as lines of JSON. Nothing on it is timed,
//! and it keeps their talk out of the counters.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use memlane::Worker;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use serde::{Deserialize, Serialize};

use super::plan::Plan;

const MAX_LINE: usize = 1 << 20;
/// How long the worker runs between two looks at the socket.
const SLICE: Duration = Duration::from_micros(200);
/// How long a failure waits for the peer's account of it.
const LAST_WORDS: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 200_000_000,
};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    Hello {
        address: Vec<u8>,
    },
    Plan(Plan),
    /// The buffers exist; one-sided tests have a key for each.
    Ready {
        keys: Vec<Vec<u8>>,
        emulated: bool,
    },
    /// This side's part of an allgather, which forms the group of the halo test.
    Gathered(Vec<u8>),
    Run {
        iterations: u64,
    },
    /// How much the server's counters moved in the round.
    Moved(BTreeMap<String, u64>),
    /// The plan is done with, and this side has dropped the other's keys.
    Release,
    Goodbye,
    Failed(String),
}

pub struct Control {
    socket: OwnedFd,
    received: Vec<u8>,
}

impl Control {
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self {
            socket: socket.into(),
            received: Vec::new(),
        }
    }

    pub fn send(&mut self, line: &Line) -> Result<()> {
        let mut bytes = serde_json::to_vec(line)?;
        bytes.push(b'\n');
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            match send(&self.socket, rest, SendFlags::NOSIGNAL) {
                Ok(sent) => rest = &rest[sent..],
                Err(Errno::INTR) => {}
                Err(error) => bail!("the peer has gone: {error}"),
            }
        }
        Ok(())
    }

    /// Waits for a line, and keeps the worker going: the peer may need it.
    pub fn receive(&mut self, worker: &mut Worker) -> Result<Line> {
        loop {
            match self.try_receive()? {
                Some(Line::Failed(why)) => bail!("the peer failed: {why}"),
                Some(line) => return Ok(line),
                None => worker.wait_until(Some(SLICE), |_| false),
            };
        }
    }

    fn try_receive(&mut self) -> Result<Option<Line>> {
        loop {
            if let Some(end) = self.received.iter().position(|&byte| byte == b'\n') {
                let line = serde_json::from_slice(&self.received[..end]);
                self.received.drain(..=end);
                return line
                    .map(Some)
                    .context("the peer is not `memlane perf` of this version");
            }
            ensure!(
                self.received.len() < MAX_LINE,
                "the peer is not `memlane perf`"
            );
            let mut room = [0; 4096];
            match recv(&self.socket, &mut room, RecvFlags::DONTWAIT) {
                Ok((0, _)) => bail!("the peer has gone"),
                Ok((length, _)) => self.received.extend_from_slice(&room[..length]),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Err(error) => bail!("the peer has gone: {error}"),
            }
        }
    }

    /// Tells the peer of a failure. If the peer failed first, its reason is the better one.
    pub fn share(&mut self, error: anyhow::Error) -> anyhow::Error {
        let _ = self.send(&Line::Failed(format!("{error:#}")));
        if error.downcast_ref().map(memlane::Error::kind) == Some(memlane::ErrorKind::PeerFailed) {
            let _ = poll(
                &mut [PollFd::new(&self.socket, PollFlags::IN)],
                Some(&LAST_WORDS),
            );
        }
        match self.try_receive() {
            Ok(Some(Line::Failed(why))) if error.is::<memlane::Error>() => {
                anyhow!("the peer failed: {why}")
            }
            _ => error,
        }
    }
}

pub fn out_of_turn() -> anyhow::Error {
    anyhow!("the peer spoke out of turn")
}
