//! Reads of a peer's memory, for `get` and for matched rendezvous. The peer's NIC serves them
//! during its host's progress.

use std::io::IoSlice;

use memlane_plugin_api::abi::ACCESS_REMOTE_READ;
use memlane_plugin_api::{Error, TagPiece, Token};

use crate::nic::Nic;
use crate::report::{Event, Filled};
use crate::wire::{Head, MAX_BODY, Remote};

pub enum Reader {
    Get(Token),
    /// With the sender's number for the rendezvous.
    Receive(Filled, u64),
}

pub struct Read {
    pub link: u64,
    pieces: Vec<TagPiece>,
    length: usize,
    arrived: usize,
    reader: Reader,
}

/// Something that the NIC sends of its own accord.
#[derive(Clone, Copy)]
pub enum Duty {
    Ask(u64, Remote),
    /// What is left of a peer's read.
    Serve(u64, Remote),
    /// The receive completes once this has left.
    Fin(Filled, u64),
}

impl Nic {
    pub fn owe(&mut self, link: u64, duty: Duty) {
        let link = self.links.get_mut(&link).expect("it is in use");
        link.duties.push_back(duty);
    }

    pub fn start_read(&mut self, link: u64, remote: Remote, pieces: Vec<TagPiece>, reader: Reader) {
        let (id, length) = (self.number(), remote.length as usize);
        self.reads.insert(
            id,
            Read {
                link,
                pieces,
                length,
                arrived: 0,
                reader,
            },
        );
        self.owe(link, Duty::Ask(id, remote));
    }

    pub fn take_data(&mut self, id: u64, bytes: &[u8]) {
        let mut read = self.reads.remove(&id).expect("it was asked for");
        self.scatter(&read.pieces, read.arrived, bytes);
        read.arrived += bytes.len();
        match read.reader {
            _ if read.arrived < read.length => _ = self.reads.insert(id, read),
            Reader::Get(token) => self.events.push_back(Event::Completed(token, Ok(()))),
            Reader::Receive(filled, _) if self.has("no_finish") => {
                self.events.push_back(Event::Filled(filled))
            }
            Reader::Receive(filled, id) => self.owe(read.link, Duty::Fin(filled, id)),
        }
    }

    pub fn fail_read(&mut self, id: u64, error: Error) {
        let read = self.reads.remove(&id).expect("it was asked for");
        self.events.push_back(match read.reader {
            Reader::Get(token) => Event::Completed(token, Err(error)),
            Reader::Receive(filled, _) => Event::Ended(filled.serial, error),
        });
    }

    /// Sends one message of a link's duties. False if it has none, or no room.
    pub fn do_duty(&mut self, id: u64) -> bool {
        let link = &self.links[&id];
        let (Some(cable), Some(&duty), false) = (&link.cable, link.duties.front(), link.is_full)
        else {
            return false;
        };
        let (mut body, mut rest) = (&[][..], None);
        let head = match duty {
            Duty::Ask(id, remote) => Head::Read { id, remote },
            Duty::Fin(_, id) => Head::Fin { id },
            Duty::Serve(
                id,
                Remote {
                    key,
                    address,
                    length,
                },
            ) if self.allows(key, address, length, ACCESS_REMOTE_READ) => {
                let now = length.min(MAX_BODY as u64);
                // SAFETY: the range is registered, and so valid.
                body = unsafe { std::slice::from_raw_parts(address as *const u8, now as usize) };
                let remote = Remote {
                    key,
                    address: address + now,
                    length: length - now,
                };
                rest = (now < length).then_some(Duty::Serve(id, remote));
                Head::Data { id }
            }
            Duty::Serve(id, _) => Head::Refused { id },
        };
        // After an error the link's end is yet to be read, and that ends its duties.
        let is_sent = self
            .port
            .send(cable, id, &head, &[IoSlice::new(body)])
            .unwrap_or(false);
        let link = self.links.get_mut(&id).expect("it is in use");
        link.is_full = !is_sent;
        if is_sent {
            link.duties.pop_front();
            link.duties.extend(rest);
            if let Duty::Fin(filled, _) = duty {
                self.events.push_back(Event::Filled(filled));
            }
        }
        is_sent
    }
}
