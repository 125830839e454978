//! Our mirror of the NIC's list of posted receives, and the commands that change it.
//!
//! Every command asks for a completion, and those come in order. An entry is reused only once it
//! has left the NIC's list and none of its commands is outstanding.

use std::collections::VecDeque;

use memlane_plugin_api::{Error, Outcome, Result, Status, Token};

use super::send_ring::{ListOperation, SendRing};
use super::tag_header::TagHeader;
use crate::sys::ibv_sge;

/// More synchronisations than this wait for a completion, and then go as one.
const MAX_SYNCS: usize = 8;

#[derive(Clone, Copy)]
pub enum Stage {
    Listed {
        cancelled: bool,
    },
    /// By a message on the link in that slot. One that is too long leaves only its headers.
    Consumed {
        slot: usize,
        header: TagHeader,
        by_headers: bool,
    },
    Ended,
}

pub struct Entry {
    /// `NONE` once the host has heard the last of it.
    pub receive: Token,
    pub stage: Stage,
    /// The buffer as the CPU sees it.
    pub buffer: (u64, usize),
    commands: u8,
}

pub struct TagList {
    ring: Box<SendRing>,
    pub entries: Box<[Entry]>,
    /// The NIC has been told of the first, so it is never empty.
    free: VecDeque<u16>,
    /// The entry of each outstanding command; none for a synchronisation.
    commands: VecDeque<Option<u16>>,
    syncs: usize,
    sync_is_owed: bool,
    /// The unexpected messages that the host has heard of, and those that it has covered.
    pub reported: u64,
    synced: u64,
}

impl TagList {
    /// The blocks of a ring that takes all commands for that many entries.
    pub fn blocks(entries: usize) -> usize {
        (2 * entries + MAX_SYNCS).next_power_of_two()
    }

    pub fn new(ring: Box<SendRing>, entries: usize) -> Self {
        let entry = |_| Entry {
            receive: Token::NONE,
            stage: Stage::Ended,
            buffer: (0, 0),
            commands: 0,
        };
        Self {
            ring,
            entries: (0..entries).map(entry).collect(),
            free: (0..entries as u16).collect(),
            commands: VecDeque::with_capacity(Self::blocks(entries)),
            syncs: 0,
            sync_is_owed: false,
            reported: 0,
            synced: 0,
        }
    }

    pub fn capacity(&self) -> usize {
        self.entries.len() - 1
    }

    pub fn is_idle(&self) -> bool {
        self.commands.is_empty()
    }

    fn find(&self, receive: Token) -> Option<usize> {
        (self
            .entries
            .iter()
            .position(|entry| entry.receive == receive))
        .filter(|_| receive != Token::NONE)
    }

    /// # Safety
    /// As for `SendRing::change_list`.
    unsafe fn command(&mut self, operation: ListOperation, index: Option<u16>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.ring.change_list(&operation, self.synced as u16) }?;
        self.commands.push_back(index);
        match index {
            Some(index) => self.entries[usize::from(index)].commands += 1,
            None => self.syncs += 1,
        }
        Ok(())
    }

    /// # Safety
    /// The buffer, which the CPU sees at `base`, is the NIC's until the receive ends.
    pub unsafe fn post(
        &mut self,
        receive: Token,
        (tag, mask): (u64, u64),
        base: u64,
        buffer: ibv_sge,
    ) -> Result<Outcome> {
        if receive == Token::NONE || self.find(receive).is_some() {
            return Err(Error::new(
                Status::INVALID,
                "a receive of that name is posted already",
            ));
        }
        let (Some(&index), Some(&next)) = (self.free.front(), self.free.get(1)) else {
            if self
                .entries
                .iter()
                .filter(|entry| entry.receive != Token::NONE)
                .count()
                < self.capacity()
            {
                return Ok(Outcome::Busy);
            }
            let message = format!("the NIC's list holds only {} receives", self.capacity());
            return Err(Error::new(Status::LIMIT, message));
        };
        // SAFETY: the caller's promise.
        unsafe {
            self.command(
                ListOperation::Append {
                    next,
                    tag,
                    mask,
                    buffer,
                },
                Some(index),
            )
        }?;
        self.free.pop_front();
        let entry = &mut self.entries[usize::from(index)];
        (entry.receive, entry.buffer) = (receive, (base, buffer.length as usize));
        entry.stage = Stage::Listed { cancelled: false };
        Ok(Outcome::Pending)
    }

    /// Returns whether this asked the NIC to remove it.
    pub fn cancel(&mut self, receive: Token, force: bool) -> Result<bool> {
        let index = (self.find(receive))
            .ok_or_else(|| Error::new(Status::NOT_FOUND, "the receive has ended"))?;
        let Stage::Listed { cancelled } = self.entries[index].stage else {
            return Ok(false);
        };
        if !cancelled {
            // SAFETY: it names no buffer.
            unsafe { self.command(ListOperation::Remove(index as u16), Some(index as u16)) }?;
            self.entries[index].stage = Stage::Listed { cancelled: true };
        }
        if force {
            self.entries[index].receive = Token::NONE;
        }
        Ok(!cancelled)
    }

    /// Returns whether it covered a new message.
    pub fn sync(&mut self) -> Result<bool> {
        let news = std::mem::replace(&mut self.synced, self.reported) != self.reported;
        self.sync_is_owed |= news;
        self.send_sync().map(|()| news)
    }

    fn send_sync(&mut self) -> Result<()> {
        if self.syncs < MAX_SYNCS && std::mem::take(&mut self.sync_is_owed) {
            // SAFETY: it names no buffer.
            return unsafe { self.command(ListOperation::Sync, None) };
        }
        Ok(())
    }

    /// Takes the oldest command's completion. If that has `removed` its entry, returns the receive.
    pub fn command_done(&mut self, removed: bool) -> Result<Token> {
        self.ring.complete_oldest();
        let command = self.commands.pop_front();
        match command.ok_or_else(|| {
            Error::new(
                Status::DEVICE,
                "the NIC completed a list command that it was not given",
            )
        })? {
            Some(index) => {
                let entry = &mut self.entries[usize::from(index)];
                entry.commands -= 1;
                let over = removed || matches!(entry.stage, Stage::Ended);
                Ok(if over {
                    self.end(index.into())
                } else {
                    Token::NONE
                })
            }
            None => {
                self.syncs -= 1;
                self.send_sync().map(|()| Token::NONE)
            }
        }
    }

    /// The entry has left the NIC's list. Returns its receive, unless the host has forgotten it.
    pub fn end(&mut self, index: usize) -> Token {
        let entry = &mut self.entries[index];
        entry.stage = Stage::Ended;
        if entry.commands == 0 {
            self.free.push_back(index as u16);
        }
        std::mem::replace(&mut entry.receive, Token::NONE)
    }
}
