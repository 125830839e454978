//! The exchanges of tagged and active messages: each side's steps.

use memlane::{
    Buffer, Completion, ErrorKind, Filter, Message, Request, Result, SendOptions, Worker,
};
use rustix::time::{ClockId, clock_gettime};

use crate::block::{Block, assert_same, pattern};
use crate::exchange::{ANNOUNCEMENT, Exchange, INDEX};
use crate::node::{all, until};
use crate::orders::Sabotage;

/// Nanoseconds, on a clock that all ranks share.
fn now() -> i64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

impl Exchange<'_> {
    pub fn payload(self, index: u64) -> Vec<u8> {
        pattern(self.tag | index, self.length(index))
    }

    /// Runs an operation that reads a payload, and overwrites that the moment it has ended. With
    /// `cancel` it tries to withdraw the operation, and returns false if that worked.
    pub async fn give(
        self,
        index: u64,
        cancel: bool,
        post: impl FnOnce(&mut Worker, Buffer) -> Result<Request>,
    ) -> Result<bool> {
        let mut bytes = self.payload(index);
        if bytes.len() > 1000 && self.node.commits(Sabotage::Byte) {
            bytes[500] ^= 1;
        }
        let mut block = Block::new(self.node, bytes.len());
        block.write(&bytes);
        let request = post(&mut self.node.worker(), block.buffer())?;
        let cancelled = cancel && self.node.worker().cancel(request)?;
        let result = self.node.finish(request).await;
        block.blank();
        if cancelled {
            return self.was_cancelled(result).map(|()| false);
        }
        result.map(|_| true)
    }

    fn was_cancelled(self, result: Result<Completion>) -> Result<()> {
        let error = result.expect_err("a request that was withdrawn has succeeded");
        if error.kind() != ErrorKind::Cancelled {
            return Err(error);
        }
        self.node.count("done.withdrawn", 1);
        Ok(())
    }

    async fn send(self, index: u64, options: SendOptions, cancel: bool) -> Result<bool> {
        self.give(index, cancel, |worker, buffer| {
            // SAFETY: `give` keeps the buffer until the request has ended.
            unsafe { worker.post_send(self.peer, self.tag | index, buffer, options) }
        })
        .await
    }

    /// Receives the next message, and returns its index; or with `cancel`, maybe none.
    async fn receive(self, room: usize, cancel: bool) -> Result<Option<u64>> {
        let mut block = Block::new(self.node, room);
        let mut filter = Filter::tag(self.tag).mask(!INDEX);
        let from_anyone = self.node.below(3) == 0;
        if !from_anyone {
            filter = filter.source(self.peer);
        }
        // SAFETY: the block lives until the request has ended.
        let request = unsafe { self.node.worker().post_receive(filter, block.buffer()) }?;
        if cancel {
            self.node.dawdle().await;
            if self.node.worker().cancel(request)? {
                self.was_cancelled(self.node.finish(request).await)?;
                block.holds(&[], "a cancelled receive");
                return Ok(None);
            }
        }
        if from_anyone {
            until(|| self.is_broken() || !self.node.worker().is_pending(request)).await;
            self.node.worker().cancel(request)?;
        }
        let result = self.node.finish(request).await;
        let index = result.map(|message| {
            let index = message.tag & INDEX;
            assert_eq!(message.tag, self.tag | index, "the tag of {self}");
            assert_eq!(message.length, self.length(index), "the length of {self}");
            block.holds(&self.payload(index), &self.to_string());
            Some(index)
        });
        if index.is_err() {
            block.stays_untouched().await;
        }
        index
    }

    fn count(self) -> u64 {
        1 + (self.tag >> 8 & INDEX)
    }

    /// Room for any of the exchange's messages.
    fn room(self) -> usize {
        (0..=INDEX)
            .map(|index| self.length(index))
            .fold(0, usize::max)
    }

    pub async fn send_tagged(self) -> Result<()> {
        let sends = (0..self.count()).map(|index| self.send(index, SendOptions::new(), false));
        all(sends).await.map(drop)
    }

    pub async fn receive_tagged(self) -> Result<()> {
        let order = all((0..self.count()).map(|_| self.receive(self.room(), false))).await?;
        let sent = (0..self.count()).map(Some);
        assert!(sent.eq(order.clone()), "{self} came in the order {order:?}");
        Ok(())
    }

    pub async fn send_synchronous(self) -> Result<()> {
        self.send(0, SendOptions::new().synchronous(), false)
            .await?;
        let completed = now();
        let posted = i64::from_le_bytes(self.hear().await?.try_into().unwrap());
        assert!(posted <= completed, "{self} completed before its receive");
        Ok(())
    }

    pub async fn receive_synchronous(self) -> Result<()> {
        let posted = now();
        self.receive(self.length(0), false).await?;
        self.tell(&posted.to_le_bytes()).await
    }

    /// A message that was withdrawn is followed by another, and only that one may arrive.
    pub async fn send_and_cancel(self) -> Result<()> {
        let has_left = self.send(0, SendOptions::new(), true).await?;
        if !has_left {
            self.send(1, SendOptions::new(), false).await?;
        }
        self.tell(&[u8::from(!has_left)]).await
    }

    pub async fn receive_and_cancel(self) -> Result<()> {
        let mut index = self.receive(self.room(), true).await?;
        if index.is_none() {
            index = self.receive(self.room(), false).await?;
        }
        let sent = self.hear().await?[0].into();
        assert_eq!(index, Some(sent), "the message that arrived in {self}");
        Ok(())
    }

    /// The tag, and then bytes that are checked.
    fn header(self) -> Vec<u8> {
        let rest = pattern(!self.tag, (self.tag >> 8) as usize % 200);
        [&self.tag.to_le_bytes()[..], &rest].concat()
    }

    pub async fn send_active(self) -> Result<()> {
        let post = |worker: &mut Worker, buffer| {
            // SAFETY: `give` keeps the buffer until the request has ended.
            unsafe { worker.post_active(self.peer, ANNOUNCEMENT, &self.header(), buffer) }
        };
        self.give(0, false, post).await.map(drop)
    }

    pub fn check_header(self, header: &[u8]) {
        assert_same(header, &self.header(), "the header of an active message");
    }

    pub async fn receive_active(self, message: Message) -> Result<()> {
        let mut block = Block::new(self.node, self.length(0));
        // SAFETY: the block lives until the request has ended.
        let request = unsafe { (self.node.worker()).post_receive_message(message, block.buffer()) };
        let result = self.node.finish(request.unwrap()).await;
        self.took(&mut block, result).await
    }

    /// Checks a block that an operation has filled with the payload, or has failed to.
    pub async fn took<T>(self, block: &mut Block<'_>, result: Result<T>) -> Result<()> {
        match result {
            Ok(_) => block.holds(&self.payload(0), &self.to_string()),
            Err(_) => block.stays_untouched().await,
        }
        result.map(drop)
    }
}
