//! The oracle of one promise: a send that has completed is received once, and in order. Ranks send
//! numbered messages beside their exchanges, and report which completed and which came.

use std::collections::{BTreeMap, BTreeSet};
use std::process;
use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::{Result, ensure};
use memlane::{Buffer, Endpoint, Filter, SendOptions};

use crate::node::Node;
use crate::orders::{Report, Sabotage};

const CHANNEL: u16 = 3;
static PAYLOAD: [u8; 8000] = [0; 8000];

/// Its receiver's process id, and its tag.
type Message = (u32, u64);

/// A rank's side. A tag is its process id, and then a number that only grows.
pub struct Numbers {
    next: u64,
    completed: (Sender<Message>, Receiver<Message>),
    received: Vec<u64>,
}

impl Numbers {
    pub fn new() -> Self {
        Self {
            next: u64::from(process::id()) << 32,
            completed: mpsc::channel(),
            received: Vec::new(),
        }
    }

    /// Starts up to `most` sends to the process `pid`. Any of them may fail.
    pub fn send(&mut self, node: &Node, to: Endpoint, pid: u32, most: u64) {
        for _ in 0..node.below(most + 1) {
            let (tag, completed) = (self.next, self.completed.0.clone());
            self.next += 1;
            let buffer = Buffer::new(PAYLOAD.as_ptr(), node.below(PAYLOAD.len() as u64) as usize);
            let (options, mut worker) = (SendOptions::new().channel(CHANNEL), node.worker());
            // SAFETY: the payload is static.
            if let Ok(request) = unsafe { worker.post_send(to, tag, buffer, options) } {
                let record = move |_: &mut _, result: memlane::Result<_>| {
                    _ = result.map(|_| completed.send((pid, tag)))
                };
                worker.on_complete(request, record).unwrap();
            }
        }
    }

    pub fn receive(&mut self, node: &Node) {
        let mut worker = node.worker();
        while let Some((message, seen)) = worker.claim(Filter::ANY.channel(CHANNEL)).unwrap() {
            worker.release_message(message).unwrap();
            self.received.push(seen.tag);
        }
        if node.commits(Sabotage::Loss) {
            self.received.pop();
        } else if node.commits(Sabotage::Order) {
            self.received.reverse();
        }
    }

    pub fn report(&mut self) {
        Report::Numbers {
            completed: self.completed.1.try_iter().collect(),
            received: std::mem::take(&mut self.received),
        }
        .send();
    }
}

/// The supervisor's side.
#[derive(Default)]
pub struct Oracle {
    /// What only the sender has reported so far, and what only the receiver has.
    owed: BTreeSet<Message>,
    early: BTreeSet<Message>,
    /// The last tag, by receiver and sender.
    latest: BTreeMap<(u32, u32), u64>,
    pub checked: u64,
}

fn sender(tag: u64) -> u32 {
    (tag >> 32) as u32
}

impl Oracle {
    pub fn completed(&mut self, message: Message) {
        match self.early.remove(&message) {
            true => self.checked += 1,
            false => _ = self.owed.insert(message),
        }
    }

    pub fn received(&mut self, by: u32, tag: u64) -> Result<()> {
        let latest = self.latest.insert((by, sender(tag)), tag);
        ensure!(
            latest < Some(tag),
            "message {tag:#x} came twice or out of order"
        );
        match self.owed.remove(&(by, tag)) {
            true => self.checked += 1,
            false => _ = self.early.insert((by, tag)),
        }
        Ok(())
    }

    /// Forgets the messages whose receiver and sender explain their loss, and counts the others
    /// that have not come.
    pub fn missing(&mut self, is_excused: impl Fn(u32, u32) -> bool) -> usize {
        self.owed.retain(|&(to, tag)| !is_excused(to, sender(tag)));
        self.owed.len()
    }
}
