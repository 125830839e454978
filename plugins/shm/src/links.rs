//! The table of a transport's links, and the paths that a small message takes through it.
//!
//! A link stays at one address, which is also its `Connection`, and the polled links form a circle. So
//! neither a send nor a poll looks anything up. Every pointer here is to a node of the table:
//! `remove` sees to that.

use std::ops::{Index, IndexMut};
use std::ptr::NonNull;

use memlane_plugin_api::{Connection, Polled};
use slab::Slab;

use crate::link::{Link, MESSAGE};
use crate::ring::{Next, ONE_CELL};

/// The most records that one round of polls takes from one ring. More would overrun the receives that
/// an application typically has posted, and make unexpected messages of the rest.
pub const BATCH: u32 = 16;

struct Node {
    link: Link,
    index: usize,
    /// While it is polled: the next one in the circle, and whether a round goes on to that.
    next: NonNull<Node>,
    goes_on: bool,
}

#[derive(Default)]
pub struct Links {
    nodes: Slab<NonNull<Node>>,
    polled: Vec<usize>,
    /// The polled link at which the round goes on, and how many messages its batch has had.
    cursor: Option<NonNull<Node>>,
    batch: u32,
    /// The messages sent since a record was last received. It tells replies from bursts, which only
    /// decides when cache lines are fetched.
    sent: u64,
    /// The link and the length of the last message sent. They are set whenever `sent` is not zero.
    last_sent: Option<NonNull<Node>>,
    last_length: usize,
}

// SAFETY: it owns its nodes as boxes would, and links can be sent.
unsafe impl Send for Links {}

impl Links {
    pub fn insert(&mut self, link: Link) -> usize {
        let node = Box::new(Node {
            link,
            index: self.nodes.vacant_key(),
            next: NonNull::dangling(),
            goes_on: false,
        });
        self.nodes.insert(NonNull::from(Box::leak(node)))
    }

    pub fn remove(&mut self, index: usize) -> Link {
        self.retain_polled(|polled, _| polled != index);
        (self.sent, self.last_sent) = (0, None);
        // SAFETY: `insert` made the box, and nothing points to it any more.
        unsafe { Box::from_raw(self.nodes.remove(index).as_ptr()) }.link
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Every index is below this.
    pub fn capacity(&self) -> usize {
        self.nodes.capacity()
    }

    pub fn get(&self, index: usize) -> Option<&Link> {
        // SAFETY: the table owns the node, and is borrowed as long as that is.
        (self.nodes.get(index)).map(|node| unsafe { &node.as_ref().link })
    }

    pub fn get_mut(&mut self, index: usize) -> Option<&mut Link> {
        // SAFETY: as in `get`.
        (self.nodes.get_mut(index)).map(|node| unsafe { &mut node.as_mut().link })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Link> {
        // SAFETY: as in `get`.
        (self.nodes.iter()).map(|(_, node)| unsafe { &node.as_ref().link })
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Link> {
        // SAFETY: as in `get`; the nodes are distinct.
        (self.nodes.iter_mut()).map(|(_, node)| unsafe { &mut node.as_mut().link })
    }

    pub fn connection(&self, index: usize) -> Connection {
        Connection(self.nodes[index].as_ptr() as u64)
    }

    /// # Safety
    /// `connection` is that of a link in this table.
    pub unsafe fn index_of(&self, connection: Connection) -> usize {
        // SAFETY: the caller's promise.
        unsafe { (*(connection.0 as *const Node)).index }
    }

    /// # Safety
    /// As for `index_of`.
    #[inline]
    pub unsafe fn link_of(&mut self, connection: Connection) -> &mut Link {
        // SAFETY: the caller's promise, and the table is borrowed as long as the link is.
        unsafe { &mut (*(connection.0 as *mut Node)).link }
    }

    /// Publishes the message that was reserved on `connection`.
    ///
    /// # Safety
    /// As for `index_of`.
    #[inline(always)]
    pub unsafe fn commit_message(&mut self, connection: Connection, length: usize) {
        self.sent += 1;
        (self.last_sent, self.last_length) = (NonNull::new(connection.0 as *mut Node), length);
        let in_a_row = self.sent;
        // SAFETY: the caller's promise.
        unsafe { self.link_of(connection) }.commit(MESSAGE, length, in_a_row);
    }

    /// Returns whether the record that has just come is the reply to a single message. If so, it is
    /// probably alone, and looking for another would be a cache miss. Another send is likely, so
    /// this starts the cache miss of that.
    #[inline]
    pub fn note_receive(&mut self) -> bool {
        let is_reply = std::mem::take(&mut self.sent) == 1;
        if is_reply {
            // SAFETY: `sent` was not zero.
            let link = unsafe { &self.last_sent.unwrap_unchecked().as_ref().link };
            link.own_next_lines(self.last_length);
        }
        is_reply
    }

    /// Starts the cache miss of an RTS that is about to be sent, probably where the last message went.
    #[inline]
    pub fn expect_rts(&self) {
        if let Some(node) = self.last_sent {
            // SAFETY: `remove` clears it, so the node is in the table.
            unsafe { node.as_ref() }.link.own_next_lines(ONE_CELL);
        }
    }

    /// Adds a link that is not polled to the end of the round.
    pub fn start_polling(&mut self, index: usize) {
        assert!(!self.polled.contains(&index), "a link is polled only once");
        self.polled.push(index);
        self.close_circle();
    }

    /// Stops polling the links for which `keep` is false.
    pub fn retain_polled(&mut self, mut keep: impl FnMut(usize, &mut Link) -> bool) {
        // SAFETY: as in `get`.
        (self.polled).retain(|&index| keep(index, unsafe { &mut self.nodes[index].as_mut().link }));
        self.close_circle();
    }

    fn close_circle(&mut self) {
        for (place, &index) in self.polled.iter().enumerate() {
            let after = self.polled.get(place + 1);
            let next = self.nodes[*after.unwrap_or(&self.polled[0])];
            // SAFETY: as in `get`.
            let node = unsafe { self.nodes[index].as_mut() };
            (node.next, node.goes_on) = (next, after.is_some());
        }
        self.end_round();
    }

    pub fn polled(&self) -> &[usize] {
        &self.polled
    }

    /// Makes the next poll start at the first link.
    #[inline]
    pub fn end_round(&mut self) {
        self.cursor = self.polled.first().map(|&index| self.nodes[index]);
        self.batch = 0;
    }

    /// The round's next message. It stays in its ring until the next call.
    // Inlined into the C entry, it saves a call, and the result's trip through memory.
    #[inline(always)]
    pub fn next_message(&mut self) -> Polled<'_> {
        while let Some(node) = self.cursor.map(NonNull::as_ptr) {
            // SAFETY: every node in the circle is in the table, which is borrowed. This borrow ends
            // before `note_receive` makes another.
            let Node {
                link,
                next,
                goes_on,
                ..
            } = unsafe { &mut *node };
            let (consumer, channels) = (&mut link.consumer, &link.channels);
            let data = match consumer.take(channels.incoming(), MESSAGE) {
                // SAFETY: nothing is published while the result borrows the table.
                Next::Taken(record) => unsafe { channels.incoming().bytes(record) },
                Next::Nothing => {
                    (self.cursor, self.batch) = (Some(*next), 0);
                    match *goes_on {
                        true => continue,
                        false => break,
                    }
                }
                Next::Due => {
                    let channel = channels.incoming();
                    match consumer.publish_early(channel, || channel.room_request.is_set()) {
                        true => continue,
                        false => return Polled::NeedsProgress,
                    }
                }
                Next::Other => return Polled::NeedsProgress,
            };
            let moves_on = self.note_receive() || self.ends_batch();
            // SAFETY: as above.
            let node = unsafe { &*node };
            if moves_on {
                self.cursor = Some(node.next);
            }
            return Polled::Message {
                cookie: node.link.cookie,
                data,
                is_last: moves_on && !node.goes_on,
            };
        }
        Polled::Nothing
    }

    #[inline]
    fn ends_batch(&mut self) -> bool {
        self.batch = (self.batch + 1) % BATCH;
        self.batch == 0
    }
}

impl Index<usize> for Links {
    type Output = Link;

    fn index(&self, index: usize) -> &Link {
        self.get(index).expect("the link exists")
    }
}

impl IndexMut<usize> for Links {
    fn index_mut(&mut self, index: usize) -> &mut Link {
        self.get_mut(index).expect("the link exists")
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        for node in self.nodes.drain() {
            // SAFETY: `insert` made the box, and the pointers to it end here.
            drop(unsafe { Box::from_raw(node.as_ptr()) });
        }
    }
}
