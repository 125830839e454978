//! Rendezvous that the NIC cannot finish, and peers that match no tags.

use std::ffi::{c_char, c_void};

use memlane_plugin_api::abi::*;

use crate::any_nic::{node, on_nic};
use crate::harness::{Node, join, table, until};

fn tags() -> &'static TagOffloadTable {
    unsafe { &*(*crate::PLUGIN.entry()()).tag_offload }
}

fn piece(node: &Node, bytes: &mut [u8]) -> TagPiece {
    TagPiece {
        registration: node.register(bytes).0,
        base: bytes.as_mut_ptr(),
        length: bytes.len() as u64,
    }
}

fn send_rts(node: &Node, connection: Connection, payload: &TagPiece) -> Status {
    let params = TagSendParams {
        tag: 5,
        token: Token(7),
        pieces: payload,
        piece_count: 1,
        ..TagSendParams::EMPTY
    };
    unsafe { tags().send_rendezvous.unwrap()(node.handle(), connection, &params) }
}

/// Makes progress, and notes the events that the harness does not know.
fn listen(node: &Node, heard: &mut Vec<(&'static str, Status)>) {
    fn note(heard: *mut c_void, event: &'static str, status: Status) {
        unsafe { (*heard.cast::<Vec<_>>()).push((event, status)) };
    }
    extern "C" fn consumed(heard: *mut c_void, _: Token) {
        note(heard, "consumed", Status::OK);
    }
    extern "C" fn completed(
        heard: *mut c_void,
        _: Token,
        status: Status,
        _: *const TagMessage,
        _: *const c_char,
    ) {
        note(heard, "completed", status);
    }
    extern "C" fn failed(heard: *mut c_void, _: Cookie, status: Status, _: *const c_char) {
        note(heard, "failed", status);
    }
    let events = EventTable {
        tag_consumed: Some(consumed),
        tag_completed: Some(completed),
        failed: Some(failed),
        ..EventTable::EMPTY
    };
    let heard = std::ptr::from_mut(heard).cast();
    assert!(
        unsafe { table().progress.unwrap()(node.handle(), PROGRESS_HOUSEKEEPING, &events, heard) }
            >= 0
    );
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_rendezvous_that_the_nic_cannot_read_fails_on_both_sides() {
    on_nic(|| {
        let [mut a, mut b] = [(); 2].map(|()| node("tags", &[]));
        let (out, _) = join(&mut a, &mut b);
        let (mut source, mut target, mut heard) = (vec![1; 100_000], vec![0; 100_000], Vec::new());
        let (payload, room) = (piece(&a, &mut source), piece(&b, &mut target));
        let receive = TagReceiveParams {
            receive: Token(9),
            tag: 5,
            mask: !0,
            pieces: &room,
            piece_count: 1,
            ..TagReceiveParams::EMPTY
        };
        assert_eq!(
            unsafe { tags().post.unwrap()(b.handle(), &receive) },
            Status::PENDING
        );
        listen(&b, &mut heard);
        // It runs past the end of its registration.
        let outside = TagPiece {
            base: payload.base.wrapping_add(50_000),
            ..payload
        };
        assert_eq!(send_rts(&a, out, &outside), Status::PENDING);
        until(|| {
            a.progress();
            listen(&b, &mut heard);
            heard.len() == 3 && !a.seen.failed.is_empty()
        });
        let failure = Status::PEER_FAILED;
        assert_eq!(
            heard,
            [
                ("consumed", Status::OK),
                ("completed", failure),
                ("failed", failure)
            ]
        );
        assert_eq!(a.seen.completed, [(7, failure)]);
    });
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn a_tagged_send_to_a_port_that_matches_no_tags_is_refused() {
    on_nic(|| {
        let (mut a, mut b, mut source) = (node("tags", &[]), node("direct", &[]), vec![1; 100]);
        let (out, _) = join(&mut a, &mut b);
        assert_eq!(
            send_rts(&a, out, &piece(&a, &mut source)),
            Status::UNSUPPORTED
        );
        let mut info = TagInfo::EMPTY;
        assert_eq!(
            unsafe { tags().info.unwrap()(b.handle(), &mut info) },
            Status::UNSUPPORTED
        );
        assert_eq!(b.error(), "MEMLANE_VERBS_MLX5 does not ask for `tags`");
    });
}
