//! Bad input gets a clear error, and the worker goes on working.

use std::ptr::null;

use memlane::ErrorKind::{Access, BadSetting, InvalidArgument, Limit, Unreachable, Unsupported};
use memlane::{
    ActiveMessage, Address, Atomic, AtomicOp, Buffer, Context, Endpoint, Filter, MemoryHandle,
    Message, Request, SendOptions,
};

use crate::harness::*;

on_every_lane! {
    damaged_addresses_and_keys_are_errors: HOST,
    bad_buffers_and_handles_are_errors: HOST,
}

on_lanes! { [tcp]
    unknown_and_excluded_lanes_are_named: HOST,
}

/// `open` refuses every truncation and every changed byte of `good`, and ignores padding.
fn only_whole_blobs_open(good: &[u8], mut open: impl FnMut(&[u8]) -> memlane::Result<()>) {
    for at in 0..good.len() {
        assert!(
            fails(open(&good[..at]), InvalidArgument)
                .message()
                .contains("truncated")
        );
        let mut corrupt = good.to_vec();
        corrupt[at] ^= 1 << (at % 8);
        fails(open(&corrupt), InvalidArgument);
    }
    let mut newer = good.to_vec();
    newer[4] += 1;
    assert!(
        fails(open(&newer), InvalidArgument)
            .message()
            .contains("version")
    );
    open(&[good, &[0; 9]].concat()).unwrap();
}

fn damaged_addresses_and_keys_are_errors(rank: &mut Rank, peer: Endpoint) {
    let address = rank.address().as_bytes().to_vec();
    only_whole_blobs_open(&address, |bytes| Address::from_bytes(bytes).map(drop));
    let (handle, _) = rank.expose(64);
    let key = rank.hear();
    only_whole_blobs_open(&key, |bytes| rank.unpack_key(peer, bytes).map(drop));
    fails(Address::from_bytes(&key), InvalidArgument);
    fails(rank.unpack_key(peer, &address), InvalidArgument);
    if rank.lane != Lane::Myself {
        let own = rank.pack_key(handle).unwrap();
        fails(rank.unpack_key(peer, &own), InvalidArgument);
    }
    rank.pass(peer, 1, 8);
}

fn bad_buffers_and_handles_are_errors(rank: &mut Rank, peer: Endpoint) {
    let (handle, block) = rank.expose(64);
    let (key, options) = (rank.key(peer), SendOptions::new());
    let buffers = || {
        [
            Buffer::new(null(), 1),
            Buffer::new(block.start, usize::MAX),
            Buffer::new(block.start, 65).with_handle(handle),
        ]
    };
    for (send, receive) in buffers().into_iter().zip(buffers()) {
        fails(
            unsafe { rank.post_send(peer, 0, send, options) },
            InvalidArgument,
        );
        fails(
            unsafe { rank.post_receive(Filter::ANY, receive) },
            InvalidArgument,
        );
    }
    fails(
        Buffer::strided(block.start, 8, 4, 2).map(drop),
        InvalidArgument,
    );
    fails(
        Buffer::strided(block.start, 8, 1 << 40, 1 << 40).map(drop),
        InvalidArgument,
    );
    fails(
        Buffer::iovec([(block.start.cast_const(), 1), (null(), 1)]).map(drop),
        InvalidArgument,
    );
    fails(
        unsafe { rank.register(std::ptr::null_mut(), 8) },
        InvalidArgument,
    );
    fails(rank.allocate("host", None, usize::MAX), InvalidArgument);
    fails(rank.allocate("tape", None, 8), Unsupported);
    fails(
        rank.send_active(peer, 0, &[0; ActiveMessage::MAX_HEADER + 1], b""),
        Limit,
    );
    let add = Atomic::u64(AtomicOp::Add, 1);
    fails(
        rank.post_atomic(&key, key.address() + 4, add),
        InvalidArgument,
    );
    fails(rank.post_atomic(&key, 0, add), Access);

    const UNUSED: u64 = 77 << 32 | 77;
    assert!(Endpoint::from_raw(0).is_none() && Request::from_raw(0).is_none());
    let (nobody, nothing) = (
        Endpoint::from_raw(UNUSED).unwrap(),
        Request::from_raw(UNUSED).unwrap(),
    );
    fails(rank.send(nobody, 0, b""), InvalidArgument);
    fails(
        rank.receive(Filter::ANY.source(nobody), &mut []),
        InvalidArgument,
    );
    fails(rank.probe(Filter::ANY.source(nobody)), InvalidArgument);
    fails(rank.post_flush(nobody), InvalidArgument);
    fails(rank.force_close(nobody), InvalidArgument);
    fails(rank.wait(nothing), InvalidArgument);
    fails(rank.cancel(nothing), InvalidArgument);
    fails(
        rank.receive_message(Message::from_raw(UNUSED).unwrap(), &mut []),
        InvalidArgument,
    );
    fails(
        rank.pack_key(MemoryHandle::from_raw(UNUSED).unwrap()),
        InvalidArgument,
    );

    let request = rank.deregister(handle).unwrap();
    rank.succeeds(request);
    fails(rank.wait(request), InvalidArgument);
    fails(rank.deregister(handle), InvalidArgument);
    fails(
        unsafe { rank.post_send(peer, 0, block.buffer().with_handle(handle), options) },
        InvalidArgument,
    );
    rank.pass(peer, 1, 8);
}

fn unknown_and_excluded_lanes_are_named(rank: &mut Rank, peer: Endpoint) {
    let with = |name, value| Context::with_config(cases::config().set(name, value));
    let error = fails(with("transports", "tpc").map(drop), BadSetting);
    assert!(error.message().contains("tcp"), "{error}");
    fails(with("eager_limit", "many").map(drop), BadSetting);
    let mut apart = with("transports", "minimal").unwrap().worker().unwrap();
    let error = fails(apart.connect(&rank.peer_address), Unreachable);
    assert!(
        error.message().contains("tcp") && error.message().contains("minimal"),
        "{error}"
    );
    rank.pass(peer, 1, 8);
}
