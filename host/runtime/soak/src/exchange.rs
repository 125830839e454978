//! One checked operation between two ranks. The initiator announces a random tag in an active
//! message, and both sides derive the operation, its sizes and its bytes from that tag.

use std::fmt;

use fastrand::Rng;
use memlane::{Buffer, Endpoint, ErrorKind, Filter, Message, Request, Result, SendOptions};

use crate::node::{Node, until};
use crate::orders::Sabotage;

/// The active message that starts an exchange.
pub const ANNOUNCEMENT: u16 = 1;
/// The channel of what the two sides tell each other besides the payload.
pub const CONTROL: u16 = 1;
/// The bits of a tag that number the messages of its exchange.
pub const INDEX: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Tagged,
    Synchronous,
    Active,
    Cancel,
    Put,
    Get,
    Atomics,
}

impl Operation {
    pub const ALL: [Self; 7] = [
        Self::Tagged,
        Self::Synchronous,
        Self::Active,
        Self::Cancel,
        Self::Put,
        Self::Get,
        Self::Atomics,
    ];

    pub fn of(tag: u64) -> Self {
        Self::ALL[(tag >> 32) as usize % Self::ALL.len()]
    }

    pub fn counter(self) -> String {
        format!("done.{self:?}").to_lowercase()
    }
}

#[derive(Clone, Copy)]
pub struct Exchange<'a> {
    pub node: &'a Node,
    pub peer: Endpoint,
    pub tag: u64,
}

impl Exchange<'_> {
    /// From 0 to 4 MiB. Short ones are likelier, and so are those next to a power of two.
    pub fn length(self, index: u64) -> usize {
        let mut random = Rng::with_seed(!(self.tag | index));
        let most = random.choice([12, 17, 22]).unwrap_or(0);
        let power = 1 << random.u32(..=most);
        match random.bool() {
            true => random.usize(..power),
            false => random.usize(power - 1..=power + 1),
        }
    }

    pub async fn initiate(self) {
        let operation = Operation::of(self.tag);
        let steps = async {
            if operation != Operation::Active {
                let request = self.announce()?;
                self.node.finish(request).await?;
            }
            match operation {
                Operation::Tagged => self.send_tagged().await,
                Operation::Synchronous => self.send_synchronous().await,
                Operation::Active => self.send_active().await,
                Operation::Cancel => self.send_and_cancel().await,
                Operation::Put => self.put().await,
                Operation::Get => self.get().await,
                Operation::Atomics => self.apply_atomics().await,
            }?;
            self.hear().await
        };
        match steps.await {
            Ok(_) => self.node.count(&operation.counter(), 1),
            Err(error) => self.explain(error).await,
        }
    }

    fn announce(self) -> Result<Request> {
        let (header, buffer) = (self.tag.to_le_bytes(), Buffer::new(std::ptr::null(), 0));
        // SAFETY: the buffer is empty.
        unsafe { (self.node.worker()).post_active(self.peer, ANNOUNCEMENT, &header, buffer) }
    }

    /// `payload` is the announcement, if that carries the bytes.
    pub async fn answer(self, payload: Option<Message>) {
        if self.node.commits_once(Sabotage::Hang) {
            std::future::pending::<()>().await;
        }
        self.node.dawdle().await;
        let steps = async {
            match Operation::of(self.tag) {
                Operation::Tagged => self.receive_tagged().await,
                Operation::Synchronous => self.receive_synchronous().await,
                Operation::Active => self.receive_active(payload.unwrap()).await,
                Operation::Cancel => self.receive_and_cancel().await,
                Operation::Put => self.be_put_to().await,
                Operation::Get => self.be_got_from().await,
                Operation::Atomics => self.host_atomics().await,
            }?;
            self.tell(&[]).await
        };
        if let Err(error) = steps.await {
            self.explain(error).await;
        }
    }

    pub fn is_broken(self) -> bool {
        self.node.worker().endpoint_status(self.peer).is_err()
    }

    /// Only the end of its endpoint may fail an exchange, and the supervisor judges that end. A
    /// peer that has closed takes its memory away, which can show before the close does.
    async fn explain(self, error: memlane::Error) {
        use ErrorKind::{Access, Cancelled, InvalidArgument, PeerFailed, Unreachable};
        let is_plausible = match error.kind() {
            PeerFailed | Unreachable | Access => true,
            Cancelled | InvalidArgument => self.is_broken(),
            _ => false,
        };
        assert!(is_plausible, "unexplained failure of {self}: {error:?}");
        self.node.count("failed_with_their_endpoint", 1);
        until(|| self.is_broken()).await;
    }

    pub async fn tell(self, message: &[u8]) -> Result<()> {
        let buffer = Buffer::new(message.as_ptr(), message.len());
        let options = SendOptions::new().channel(CONTROL);
        // SAFETY: the message is borrowed until the request has ended.
        let request =
            unsafe { (self.node.worker()).post_send(self.peer, self.tag, buffer, options) }?;
        self.node.finish(request).await.map(drop)
    }

    pub async fn hear(self) -> Result<Vec<u8>> {
        let mut message = vec![0; 1024];
        let buffer = Buffer::new(message.as_mut_ptr(), message.len());
        let filter = Filter::tag(self.tag).channel(CONTROL).source(self.peer);
        // SAFETY: the message lives until the request has ended.
        let request = unsafe { self.node.worker().post_receive(filter, buffer) }?;
        message.truncate(self.node.finish(request).await?.length);
        Ok(message)
    }
}

impl fmt::Display for Exchange<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (operation, length) = (Operation::of(self.tag), self.length(0));
        write!(formatter, "{operation:?} {:#x} of {length} bytes", self.tag)
    }
}
