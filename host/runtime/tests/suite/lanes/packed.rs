//! Buffers that the application's callbacks pack and unpack.

use std::sync::{Arc, Mutex};

use memlane::{Buffer, Endpoint, Error, ErrorKind, Filter, Packer, Result, SendOptions};

use crate::harness::*;

on_every_lane! {
    packed_messages_meet_plain_ones_and_each_other: HOST_AND_ALLOCATED,
    puts_pack_and_gets_unpack: HOST_AND_ALLOCATED,
    a_packer_that_fails_or_panics_fails_only_its_own_message: HOST,
}

/// Keeps the message back to front, so that only its calls can make sense of it.
struct Mirror {
    bytes: Arc<Mutex<Vec<u8>>>,
    unpacked: usize,
    /// What it does at the message's last byte.
    fault: Option<fn() -> Result<()>>,
}

impl Mirror {
    fn reaches(&self, end: usize) -> Result<()> {
        let is_last = end == self.bytes.lock().unwrap().len();
        self.fault
            .filter(|_| is_last)
            .map_or(Ok(()), |fault| fault())
    }
}

impl Packer for Mirror {
    fn pack(&mut self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.reaches(offset + bytes.len())?;
        let stored = self.bytes.lock().unwrap();
        bytes.copy_from_slice(&stored[stored.len() - offset - bytes.len()..][..bytes.len()]);
        bytes.reverse();
        Ok(())
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        assert_eq!(offset, self.unpacked, "each range comes once, in order");
        self.unpacked += bytes.len();
        self.reaches(self.unpacked)?;
        let mut stored = self.bytes.lock().unwrap();
        let start = stored.len() - self.unpacked;
        let place = &mut stored[start..][..bytes.len()];
        place.copy_from_slice(bytes);
        place.reverse();
        Ok(())
    }
}

/// A buffer, and a function that gives its message once the operation has let go of the packer.
fn mirror(
    mut message: Vec<u8>,
    fault: Option<fn() -> Result<()>>,
) -> (Buffer, impl FnOnce() -> Vec<u8>) {
    message.reverse();
    let (length, bytes) = (message.len(), Arc::new(Mutex::new(message)));
    let packer = Mirror {
        bytes: bytes.clone(),
        unpacked: 0,
        fault,
    };
    let read = || {
        let mut bytes = Arc::into_inner(bytes)
            .expect("the packer is dropped")
            .into_inner()
            .unwrap();
        bytes.reverse();
        bytes
    };
    (Buffer::packed(length, packer).unwrap(), read)
}

fn packed_messages_meet_plain_ones_and_each_other(rank: &mut Rank, peer: Endpoint) {
    for size in rank.sizes(peer) {
        for packs in [[true, false], [false, true], [true, true]] {
            if !packs[rank.index] {
                rank.pass(peer, 5, size);
                continue;
            }
            let (buffer, read) = mirror(pattern(5 + rank.index as u64, size), None);
            let request = match rank.index {
                0 => unsafe { rank.post_send(peer, 5, buffer, SendOptions::new()) },
                _ => unsafe { rank.post_receive(Filter::tag(5), buffer) },
            };
            rank.succeeds(request.unwrap());
            same(&read(), &pattern(5, size));
        }
    }
}

fn puts_pack_and_gets_unpack(rank: &mut Rank, peer: Endpoint) {
    for size in rank.sizes(peer).into_iter().filter(|&size| size > 0) {
        if rank.index == 1 {
            let (_, block) = rank.expose(size);
            rank.barrier();
            same(&block.read(), &pattern(1, size));
            continue;
        }
        let (key, (buffer, read)) = (rank.key(peer), mirror(pattern(1, size), None));
        let put = unsafe { rank.post_put(&key, key.address(), buffer) }.unwrap();
        rank.succeeds(put);
        read();
        rank.flushed(peer).unwrap();
        let (buffer, read) = mirror(vec![0; size], None);
        let get = unsafe { rank.post_get(&key, key.address(), buffer) }.unwrap();
        rank.succeeds(get);
        same(&read(), &pattern(1, size));
        rank.barrier();
    }
}

fn a_packer_that_fails_or_panics_fails_only_its_own_message(rank: &mut Rank, peer: Endpoint) {
    type Fault = fn() -> Result<()>;
    let faults: [(Fault, &str); 2] = [
        (
            || Err(Error::new(ErrorKind::InvalidArgument, "no such datatype")),
            "no such datatype",
        ),
        (|| std::panic::resume_unwind(Box::new(())), "panicked"),
    ];
    for size in [9, 700_000] {
        for (culprit, (fault, words)) in [0, 1]
            .into_iter()
            .flat_map(|at| faults.map(|fault| (at, fault)))
        {
            let (buffer, _) = mirror(pattern(1, size), (rank.index == culprit).then_some(fault));
            let request = match rank.index {
                0 => unsafe { rank.post_send(peer, 1, buffer, SendOptions::new()) },
                _ => unsafe { rank.post_receive(Filter::tag(1), buffer) },
            };
            match rank.result(request.unwrap()) {
                Err(error) => assert!(error.message().contains(words), "{error}"),
                // Only an eager send does not hear of its receiver's failure.
                Ok(_) => assert_eq!((rank.index, culprit, size), (0, 1, 9)),
            }
            rank.pass(peer, 2, size);
        }
    }
}
