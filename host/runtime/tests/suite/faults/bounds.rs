//! The limits in `docs/limits.md`: each can be reached, one more is refused by name, and the worker
//! goes on.

use memlane::ErrorKind::{InvalidArgument, Limit, PeerFailed};
use memlane::{ActiveMessage, Address, Buffer, Context, Endpoint, Filter, SendOptions};

use crate::harness::*;

on_lanes! { [shm tcp offload]
    requests_are_limited: HOST.with(&[("MEMLANE_REQUEST_LIMIT", "8")]),
}

on_lanes! { [shm tcp]
    endpoints_are_limited_whoever_connects: HOST.with(&[("MEMLANE_LOG", "off")]),
    buffers_and_headers_are_limited: HOST,
}

on_lanes! { [tcp]
    a_hundred_thousand_endpoints_need_no_setting: HOST,
    addresses_are_limited: HOST,
}

#[track_caller]
fn names<T: std::fmt::Debug>(result: memlane::Result<T>, kind: memlane::ErrorKind, limit: &str) {
    let error = fails(result, kind);
    assert!(error.message().contains(limit), "{error}");
}

/// The address with a changed body, and the length and checksum of that.
pub fn resealed(address: &Address, change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let bytes = address.as_bytes();
    let mut body = bytes[9..bytes.len() - 4].to_vec();
    change(&mut body);
    let mut bytes = [&bytes[..5], &(body.len() as u32).to_le_bytes(), &body].concat();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

fn requests_are_limited(rank: &mut Rank, peer: Endpoint) {
    const LIMIT: &str = "MEMLANE_REQUEST_LIMIT=8";
    let _exposed = rank.expose(64);
    let (key, block) = (rank.key(peer), rank.block(8));
    let synchronous = SendOptions::new().synchronous();
    let mut requests = Vec::new();
    for tag in 0..4 {
        requests.push(rank.sending_with(peer, tag, 8, synchronous));
        requests.push(rank.receiving(Filter::tag(100 + tag), 8).0);
    }
    // This leaves a free place in the table.
    let flush = rank.post_flush(peer).unwrap();
    rank.succeeds(flush);
    let long = rank.block(1 << 20);
    unsafe {
        names(rank.post_receive(Filter::ANY, long.buffer()), Limit, LIMIT);
        let send = rank.post_send(peer, 9, long.buffer(), SendOptions::new());
        names(send, Limit, LIMIT);
        let send = rank.post_send(peer, 9, block.buffer(), synchronous);
        names(send, Limit, LIMIT);
        let strided = Buffer::strided(block.start, 1, 2, 4).unwrap();
        names(rank.post_receive(Filter::ANY, strided), Limit, LIMIT);
        let get = rank.post_get(&key, key.address(), block.buffer());
        names(get, Limit, LIMIT);
    }
    rank.barrier();
    for &receive in requests.iter().skip(1).step_by(2) {
        assert!(rank.cancel(receive).unwrap());
        rank.result(receive).unwrap_err();
    }
    // What was refused has left no trace.
    for tag in 0..4 {
        assert_eq!(rank.receive(Filter::ANY, &mut [0; 8]).unwrap().tag, tag);
    }
    for &send in requests.iter().step_by(2) {
        rank.succeeds(send);
    }
    rank.barrier();
    rank.pass(peer, 10, 100_000);
}

fn endpoints_are_limited_whoever_connects(rank: &mut Rank, peer: Endpoint) {
    let context = Context::with_config(cases::config().set("endpoint_limit", "2")).unwrap();
    let mut worker = context.worker().unwrap();
    let [one, two, mut three] = [(); 3].map(|()| rank.context().worker().unwrap());
    let first = worker.connect(one.address()).unwrap();
    worker.connect(two.address()).unwrap();
    assert_eq!(worker.connect(one.address()).unwrap(), first);
    names(worker.connect(three.address()), Limit, "endpoint_limit=2");

    let full = three.connect(worker.address()).unwrap();
    let answer = three.start_receive(Filter::ANY.source(full), vec![0]);
    while three.is_pending(answer.request()) {
        _ = (three.progress(), worker.progress());
        std::thread::yield_now();
    }
    fails(three.finish(answer).0, PeerFailed);

    let closing = worker.force_close(first).unwrap();
    worker.wait(closing).unwrap();
    worker.connect(three.address()).unwrap();
    rank.pass(peer, 1, 8);
}

fn a_hundred_thousand_endpoints_need_no_setting(rank: &mut Rank, peer: Endpoint) {
    if rank.index == 0 {
        let mut worker = rank.context().worker().unwrap();
        for number in 0..100_000_u32 {
            let rename = |body: &mut Vec<u8>| body[..4].copy_from_slice(&number.to_le_bytes());
            let address = Address::from_bytes(&resealed(&rank.peer_address, rename));
            worker.connect(&address.unwrap()).unwrap();
        }
        assert!(format!("{worker:?}").contains("endpoints: 100000"));
    }
    rank.pass(peer, 1, 8);
}

fn addresses_are_limited(rank: &mut Rank, peer: Endpoint) {
    let padded = |length: usize| resealed(&rank.peer_address, |body| body.resize(length - 13, 0));
    let longest = Address::from_bytes(&padded(Address::MAX_LENGTH)).unwrap();
    let too_long = Address::from_bytes(&padded(Address::MAX_LENGTH + 1));
    names(too_long, Limit, "65537 bytes, and at most 65536");
    assert_eq!(rank.connect(&longest).unwrap(), peer);
    rank.pass(peer, 1, 8);
}

fn buffers_and_headers_are_limited(rank: &mut Rank, peer: Endpoint) {
    let block = rank.block(8);
    let longest = Buffer::new(block.start, isize::MAX as usize);
    // No message has this tag, so nothing touches the buffer.
    let request = unsafe { rank.post_receive(Filter::tag(99), longest) }.unwrap();
    assert!(rank.cancel(request).unwrap());
    rank.result(request).unwrap_err();
    let too_long = Buffer::new(block.start, isize::MAX as usize + 1);
    let send = unsafe { rank.post_send(peer, 0, too_long, SendOptions::new()) };
    names(send, InvalidArgument, "at most 2^63 - 1 bytes");

    let header = pattern(3, ActiveMessage::MAX_HEADER + 1);
    names(
        rank.send_active(peer, 0, &header, b""),
        Limit,
        "at most 1024",
    );
    let (sender, heard) = std::sync::mpsc::channel();
    rank.set_active_handler(0, move |_, message| {
        sender.send(message.header().to_vec()).unwrap()
    });
    rank.send_active(peer, 0, &header[1..], b"").unwrap();
    rank.until(|_| heard.try_recv().is_ok_and(|heard| heard == header[1..]));
    rank.pass(peer, 1, 8);
}
