//! The one-sided exchanges: the target opens a window, the initiator uses it, and the target closes
//! it again.

use fastrand::Rng;
use memlane::{Atomic, AtomicOp, RemoteKey, Result};

use crate::block::Block;
use crate::exchange::Exchange;

/// What the integer of an exchange of atomics starts as.
const START: u64 = 0x0123_4567_89ab_cdef;

impl Exchange<'_> {
    /// Lends the block to the peer until that is done, and then checks that it holds `expected`.
    async fn lend(self, mut block: Block<'_>, expected: &[u8]) -> Result<()> {
        let registered = block.handle().is_none().then(|| {
            // SAFETY: the block lives until the deregistration below has ended.
            unsafe {
                self.node
                    .worker()
                    .register(block.start(), expected.len().max(1))
            }
            .unwrap()
        });
        let handle = registered.or(block.handle()).unwrap();
        let key = self.node.worker().pack_key(handle).unwrap();
        let message = [&(block.start() as u64).to_le_bytes()[..], &key].concat();
        let visit = async {
            self.tell(&message).await?;
            self.hear().await
        };
        let result = visit
            .await
            .map(|_| block.holds(expected, &self.to_string()));
        if let Some(handle) = registered {
            let request = self.node.worker().deregister(handle).unwrap();
            self.node.finish(request).await.unwrap();
            block.stays_untouched().await;
        }
        result
    }

    async fn borrow(self) -> Result<(RemoteKey, u64)> {
        let message = self.hear().await?;
        let (address, key) = message.split_first_chunk().unwrap();
        let key = self.node.worker().unpack_key(self.peer, key)?;
        Ok((key, u64::from_le_bytes(*address)))
    }

    async fn hand_back(self) -> Result<()> {
        let flush = self.node.worker().post_flush(self.peer)?;
        self.node.finish(flush).await?;
        self.tell(&[]).await
    }

    pub async fn put(self) -> Result<()> {
        let (key, address) = self.borrow().await?;
        self.give(0, false, |worker, buffer| {
            // SAFETY: `give` keeps the buffer until the request has ended.
            unsafe { worker.post_put(&key, address, buffer) }
        })
        .await?;
        self.hand_back().await
    }

    pub async fn be_put_to(self) -> Result<()> {
        let block = Block::new(self.node, self.length(0));
        self.lend(block, &self.payload(0)).await
    }

    pub async fn get(self) -> Result<()> {
        let (key, address) = self.borrow().await?;
        let mut block = Block::new(self.node, self.length(0));
        // SAFETY: the block lives until the request has ended.
        let request = unsafe { self.node.worker().post_get(&key, address, block.buffer()) }?;
        let result = self.node.finish(request).await;
        self.took(&mut block, result).await?;
        self.tell(&[]).await
    }

    pub async fn be_got_from(self) -> Result<()> {
        let (mut block, payload) = (Block::new(self.node, self.length(0)), self.payload(0));
        block.write(&payload);
        self.lend(block, &payload).await
    }

    /// A series of atomics, each with the value that it must find, and the value that they leave.
    fn atomics(self) -> (Vec<(Atomic, u64)>, u64) {
        let (mut random, mut value) = (Rng::with_seed(self.tag), START);
        let series = (0..random.usize(1..12)).map(|_| {
            let (old, operand) = (value, random.u64(..));
            let op;
            (op, value) = match random.u8(..7) {
                0 => (AtomicOp::Add, old.wrapping_add(operand)),
                1 => (AtomicOp::And, old & operand),
                2 => (AtomicOp::Or, old | operand),
                3 => (AtomicOp::Xor, old ^ operand),
                4 => (AtomicOp::Swap, operand),
                5 => (AtomicOp::CompareSwap(old), operand),
                _ => (AtomicOp::CompareSwap(!old), old),
            };
            (Atomic::u64(op, operand), old)
        });
        (series.collect(), value)
    }

    pub async fn apply_atomics(self) -> Result<()> {
        let (key, address) = self.borrow().await?;
        for (atomic, old) in self.atomics().0 {
            if self.node.below(2) == 0 {
                let request = self
                    .node
                    .worker()
                    .post_fetch_atomic(&key, address, atomic)?;
                let found = self.node.finish(request).await?.value;
                assert_eq!(found, old, "wrong byte in what {self} fetched");
            } else {
                let request = self.node.worker().post_atomic(&key, address, atomic)?;
                self.node.finish(request).await?;
                self.node.worker().fence(self.peer)?;
            }
        }
        self.hand_back().await
    }

    pub async fn host_atomics(self) -> Result<()> {
        let mut block = Block::for_atomics(self.node, size_of::<u64>());
        block.write(&START.to_ne_bytes());
        self.lend(block, &self.atomics().1.to_ne_bytes()).await
    }
}
