//! Drives one opened device of a transport as a host does. A link is an index into the record's.

use std::ffi::c_void;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use memlane_plugin_api::abi::*;

use super::case::{Checked, Stage, Stop, broken, require};
use super::events::{EVENTS, record};
use super::loaded::{call, cause, succeeded};

const HOUSEKEEPING_PERIOD: Duration = Duration::from_millis(2);

pub struct Lane<'a> {
    pub stage: &'a Stage,
    pub table: TransportTable,
    pub raw: *mut c_void,
    pub info: TransportInfo,
    next_token: u64,
    housekeeping_due: Instant,
    /// Every other poll starts with `next_message`, so that the two ways of arriving mix.
    pulls: bool,
}

impl<'a> Lane<'a> {
    pub fn open(stage: &'a Stage) -> Checked<Self> {
        let table = stage
            .plugin
            .tables
            .transport
            .expect("only transport cases open lanes");
        let (mut raw, mut info) = (ptr::null_mut(), TransportInfo::EMPTY);
        succeeded(
            "open",
            call!(
                table.open,
                stage.plugin.instance,
                stage.device,
                &mut raw,
                &mut info
            ),
        )?;
        Ok(Self {
            stage,
            table,
            raw,
            info,
            next_token: 1 << 40,
            housekeeping_due: Instant::now(),
            pulls: false,
        })
    }

    /// Both processes open the device, and link 0 joins them. Messages have crossed both ways.
    pub fn connected(stage: &'a Stage) -> Checked<Self> {
        let mut lane = Self::open(stage)?;
        let address = stage.partner.exchange(&lane.address()?)?;
        if stage.first {
            lane.connect(&address)?;
        } else {
            lane.until("`accepted` for the peer's connection", || {
                !record().links.is_empty()
            })?;
        }
        let greeting = [b"hello".to_vec()];
        lane.send_all(0, &greeting)?;
        lane.expect(0, &greeting)?;
        lane.barrier().map(|()| lane)
    }

    pub fn address(&self) -> Checked<Vec<u8>> {
        let (mut address, mut length) = (vec![0; 2 * MAX_TRANSPORT_ADDRESS], 0);
        succeeded(
            "address",
            call!(
                self.table.address,
                self.raw,
                address.as_mut_ptr(),
                &mut length
            ),
        )?;
        require!(
            length <= MAX_TRANSPORT_ADDRESS,
            "the address has {length} bytes"
        );
        address.truncate(length);
        Ok(address)
    }

    pub fn connect(&mut self, address: &[u8]) -> Checked {
        let (at, length) = (address.as_ptr(), address.len());
        succeeded("reach", call!(self.table.reach, self.raw, at, length))?;
        let mut connection = Connection(0);
        let link = record().links.len();
        let cookie = record().add_link(connection);
        succeeded(
            "connect",
            call!(
                self.table.connect,
                self.raw,
                at,
                length,
                cookie,
                &mut connection
            ),
        )?;
        record().links[link].connection = connection;
        Ok(())
    }

    pub fn connection(&self, link: usize) -> Connection {
        record().links[link].connection
    }

    pub fn disconnect(&mut self, link: usize) {
        record().links[link].disconnected = true;
        call!(self.table.disconnect, self.raw, self.connection(link));
    }

    /// Returns how many things happened.
    pub fn progress(&mut self) -> Checked<i32> {
        let mut flags = 0;
        if Instant::now() >= self.housekeeping_due {
            flags = PROGRESS_HOUSEKEEPING;
            self.housekeeping_due = Instant::now() + HOUSEKEEPING_PERIOD;
        }
        self.pulls = !self.pulls;
        let (mut count, mut is_due) = (0, true);
        if flags == 0 && self.pulls && self.table.next_message.is_some() {
            (count, is_due) = self.pull()?;
        }
        if is_due {
            record().progressing = Some(thread::current().id());
            let happened = call!(self.table.progress, self.raw, flags, &EVENTS, self.raw);
            record().progressing = None;
            succeeded("progress", Status(happened.min(0)))?;
            count += happened;
        }
        record().violation.clone().map_or(Ok(count), Err)
    }

    /// One round of `next_message`. Returns how many came, and whether `progress` is due.
    fn pull(&mut self) -> Checked<(i32, bool)> {
        for count in 0..1 << 20 {
            let mut cookie = Cookie(0);
            let mut message = IoVec {
                base: ptr::null(),
                length: 0,
            };
            let status = call!(self.table.next_message, self.raw, &mut cookie, &mut message);
            if status != Status::OK && status != Status::PENDING {
                return Ok((count, status != Status::NOT_FOUND));
            }
            require!(
                !message.base.is_null(),
                "`next_message` gave a null message"
            );
            if let Some(link) = record().live_link("next_message", cookie) {
                // SAFETY: the plugin lends these bytes until its next call.
                let bytes = unsafe { std::slice::from_raw_parts(message.base, message.length) };
                link.messages.push(bytes.into());
            }
            if status == Status::OK {
                return Ok((count + 1, false));
            }
        }
        Err(broken("a round of `next_message` did not end".to_owned()))
    }

    /// The next `progress` is the first after a sleep.
    pub fn woke(&mut self) {
        self.housekeeping_due = Instant::now();
    }

    /// Makes progress until `done`, and says whether that came in time.
    pub fn wait(
        &mut self,
        limit: Duration,
        mut done: impl FnMut(&mut Self) -> Checked<bool>,
    ) -> Checked<bool> {
        let deadline = Instant::now() + limit;
        while !done(self)? {
            if Instant::now() > deadline {
                return Ok(false);
            }
            if self.progress()? == 0 {
                thread::sleep(Duration::from_micros(50));
            }
        }
        Ok(true)
    }

    pub fn until(&mut self, what: &str, done: impl Fn() -> bool) -> Checked {
        let patience = self.stage.patience;
        require!(
            self.wait(patience, |_| Ok(done()))?,
            "waited {patience:?} in vain for {what}"
        );
        Ok(())
    }

    /// Gives events that must not come a chance to.
    pub fn linger(&mut self) -> Checked {
        for _ in 0..3 {
            self.wait(HOUSEKEEPING_PERIOD * 3, |_| Ok(false))?;
            self.progress()?;
        }
        Ok(())
    }

    /// Makes progress until the partner tells something.
    pub fn hear(&mut self) -> Checked<Vec<u8>> {
        let partner = &self.stage.partner;
        while !self.wait(self.stage.patience, |_| Ok(partner.has_spoken()))? {}
        partner.hear()
    }

    /// Makes progress until the partner gets here too.
    pub fn barrier(&mut self) -> Checked {
        self.stage.partner.tell(&[])?;
        self.hear().map(drop)
    }

    /// Starts an operation under a new token. Returns that and the call's status.
    pub fn start(&mut self, operation: impl FnOnce(&Self, Token) -> Status) -> (u64, Status) {
        self.next_token += 1;
        let status = operation(self, Token(self.next_token));
        if status == Status::PENDING {
            record().pending.insert(self.next_token);
        }
        (self.next_token, status)
    }

    /// Like `start`, but tries again while the transport is busy.
    pub fn insist(&mut self, operation: impl Fn(&Self, Token) -> Status) -> Checked<(u64, Status)> {
        let (mut last, patience) = ((0, Status::BUSY), self.stage.patience);
        let started = self.wait(patience, |lane| {
            last = lane.start(&operation);
            Ok(last.1 != Status::BUSY)
        })?;
        require!(started, "the transport stayed `BUSY` for {patience:?}");
        Ok(last)
    }

    /// Runs an operation to its end: its status, value and cause.
    pub fn finish(
        &mut self,
        operation: impl Fn(&Self, Token) -> Status,
    ) -> Checked<(Status, u64, String)> {
        match self.insist(operation)? {
            (token, Status::PENDING) => {
                self.until("a completion", || !record().pending.contains(&token))?;
                Ok(record().completed[&token].clone())
            }
            (_, status) => Ok((status, 0, cause().unwrap_or_default())),
        }
    }

    /// One call of `send`, with pieces that are overwritten as soon as it returns.
    pub fn send(&self, link: usize, message: &[u8], flags: u32, token: Token) -> Status {
        let cuts = match token.0 % 3 {
            _ if message.len() < 3 => vec![0, message.len()],
            0 => vec![0, message.len()],
            1 => vec![0, 1, message.len()],
            _ => vec![0, message.len() / 3, message.len() - 1, message.len()],
        };
        let mut copies: Vec<_> = cuts
            .windows(2)
            .map(|cut| message[cut[0]..cut[1]].to_vec())
            .collect();
        let pieces: Vec<_> = copies
            .iter()
            .map(|copy| IoVec {
                base: copy.as_ptr(),
                length: copy.len(),
            })
            .collect();
        let connection = self.connection(link);
        let status = call!(
            self.table.send,
            self.raw,
            connection,
            pieces.as_ptr(),
            pieces.len(),
            flags,
            token
        );
        copies.iter_mut().for_each(|copy| copy.fill(0xdd));
        std::hint::black_box(copies);
        status
    }

    /// Returns once every message will arrive without any further call on this side.
    pub fn send_all(&mut self, link: usize, messages: &[Vec<u8>]) -> Checked {
        for (index, message) in messages.iter().enumerate() {
            let flags = if index % 8 >= 5 { SEND_DEFERRABLE } else { 0 };
            let (_, status) = self.insist(|lane, token| lane.send(link, message, flags, token))?;
            if status != Status::PENDING {
                succeeded("send", status)?;
            }
        }
        self.flush()
    }

    /// Waits for every pending operation, all of which must succeed.
    pub fn flush(&mut self) -> Checked {
        self.until("pending operations to complete", || {
            record().pending.is_empty()
        })?;
        match record().completed.values().find(|end| end.0 != Status::OK) {
            Some((status, _, cause)) => Err(broken(format!(
                "an operation ended with status {}: {cause}",
                status.0
            ))),
            None => Ok(()),
        }
    }

    /// Exactly these messages must be the next to arrive.
    pub fn expect(&mut self, link: usize, expected: &[Vec<u8>]) -> Checked {
        self.wait(self.stage.patience, |_| {
            let link = &record().links[link];
            Ok(link.messages.len() >= expected.len() || link.failure.is_some())
        })?;
        let link = &mut record().links[link];
        let count = expected.len().min(link.messages.len());
        let arrived: Vec<_> = link.messages.drain(..count).collect();
        if arrived == expected {
            return Ok(());
        }
        let at = arrived
            .iter()
            .zip(expected)
            .take_while(|(a, b)| a == b)
            .count();
        let (rule, detail) = match arrived
            .iter()
            .position(|message| !expected.contains(message))
        {
            Some(at) => (
                "a message arrives whole and unchanged",
                format!("message {at} is corrupt"),
            ),
            None if count < expected.len() => {
                let failure = link
                    .failure
                    .as_ref()
                    .map(|cause| format!(" before `failed` ({cause})"));
                let detail = format!(
                    "{count} of {} arrived{}",
                    expected.len(),
                    failure.unwrap_or_default()
                );
                (
                    "every accepted message arrives",
                    format!("message {at} was dropped: {detail}"),
                )
            }
            None => (
                "messages arrive once each, in the order sent",
                format!("message {at} is out of order"),
            ),
        };
        Err(Stop::Broken(Some(rule), detail))
    }

    /// Ends the case in step with the partner.
    pub fn end(mut self) -> Checked {
        self.barrier()?;
        self.linger()?;
        let extra: usize = record().links.iter().map(|link| link.messages.len()).sum();
        require!(extra == 0, "{extra} more messages arrived than were sent");
        self.close()
    }

    pub fn close(self) -> Checked {
        call!(self.table.close, self.raw);
        record().violation.clone().map_or(Ok(()), Err)
    }
}
