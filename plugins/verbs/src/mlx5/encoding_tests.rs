//! Holds our work requests against those that the encoders of `mlx5dv.h` make, and the send ring's
//! stores against the order that the library keeps.

use std::fmt::Write;
use std::process::Command;

use siphasher::sip::SipHasher13;
use zerocopy::IntoBytes;

use super::send_ring::{Registers, SendRing};
use super::tag_header::{RendezvousHeader, TagHeader};
use super::wqe::{self, ListOperation, Wqe};
use crate::batch::{Batch, MAX_INLINE};
use crate::sys::mlx5::*;
use crate::sys::*;

/// One line of input for `encoders.c`, and our request for it.
fn case(kind: char, seed: u64) -> (String, Wqe) {
    let number = |at: u64| SipHasher13::new_with_keys(seed, at).hash(&[kind as u8]);
    let place = (number(0) as u32 >> 8, number(1) as u16);
    let listed = kind.is_ascii_digit();
    let (signalled, immediate, rkey) =
        (seed % 2 == 1 && !listed, number(2) as u32, number(3) as u32);
    let (remote, first, second) = (number(4), number(5), number(6));
    let (inline, length) = match kind {
        'a' | 'c' => (0, 8),
        'z' => (32, 0),
        '0' | '2' => (0, 0),
        // Every inline length, then a header before a buffer, and then buffers alone.
        's' | 'i' | 'w' if seed <= MAX_INLINE as u64 => (seed as usize, 0),
        's' | 'i' if seed < 240 => (16, number(7) as u32 >> 2 | 1),
        _ => (0, number(7) as u32 >> 2 | 1),
    };
    let target = if seed.is_multiple_of(3) && !listed {
        number(8) as u32 >> 8 | 1
    } else {
        0
    };
    let entry = ibv_sge {
        addr: number(9),
        length,
        lkey: !rkey,
    };

    let mut request = ibv_send_wr {
        imm_data: immediate,
        send_flags: if signalled { IBV_SEND_SIGNALED } else { 0 },
        opcode: match kind {
            'i' => IBV_WR_SEND_WITH_IMM,
            'w' => IBV_WR_RDMA_WRITE,
            'r' => IBV_WR_RDMA_READ,
            'a' => IBV_WR_ATOMIC_FETCH_AND_ADD,
            'c' => IBV_WR_ATOMIC_CMP_AND_SWP,
            _ => IBV_WR_SEND,
        },
        ..ibv_send_wr::ZERO
    };
    if matches!(kind, 'a' | 'c') {
        request.wr.atomic = Atomic {
            remote_addr: remote,
            compare_add: first,
            swap: second,
            rkey,
        };
    } else {
        request.wr.rdma = Rdma {
            remote_addr: remote,
            rkey,
        };
    }
    let bytes: Vec<u8> = if kind == 'z' {
        let source = RendezvousHeader {
            address: remote.into(),
            rkey: rkey.into(),
            length: (second as u32).into(),
        };
        [
            TagHeader::new(IBV_TMH_RNDV, immediate, first).as_bytes(),
            source.as_bytes(),
        ]
        .concat()
    } else {
        (0..inline).map(|at| (at * 7 + 1) as u8).collect()
    };
    let mut path = std::array::from_fn(|at| at as u8 + 1);
    path[4..8].fill(0);
    let vector = wqe::aim(
        mlx5_wqe_av {
            _path: path,
            ..mlx5_wqe_av::ZERO
        },
        target,
        !remote,
    );
    let (mut ours, index) = (Wqe::EMPTY, remote as u16);
    match kind {
        '0' => ours.list_operation(place, &ListOperation::Sync, immediate as u16),
        '1' => ours.list_operation(
            place,
            &ListOperation::Append {
                next: index,
                tag: first,
                mask: second,
                buffer: entry,
            },
            immediate as u16,
        ),
        '2' => ours.list_operation(place, &ListOperation::Remove(index), immediate as u16),
        _ => ours.request(
            place,
            Some(&vector).filter(|_| target != 0),
            &request,
            &bytes,
            &entry,
        ),
    }
    let (pair, index, signalled, address) = (place.0, place.1, u8::from(signalled), entry.addr);
    let line = format!(
        "{kind} {pair} {index} {signalled} {immediate} {remote} {rkey} {first} {second} {address} {length} {inline} {target}\n"
    );
    (line, ours)
}

#[test]
#[ignore = "rig: verbs"]
fn work_requests_equal_those_of_the_c_encoders_byte_for_byte() {
    let cases: Vec<_> = "siwracz012"
        .chars()
        .flat_map(|kind| (0..300).map(move |seed| case(kind, seed)))
        .collect();
    let folder = tests::compile("VERBS", include_str!("encoders.c"), &[]);
    let input = folder.path().join("input");
    std::fs::write(&input, String::from_iter(cases.iter().map(|case| &*case.0))).unwrap();
    let mut encoders = Command::new(folder.path().join("output"));
    let output = encoders
        .stdin(std::fs::File::open(input).unwrap())
        .output()
        .unwrap();
    let lines = String::from_utf8(output.stdout).unwrap();
    assert_eq!(lines.lines().count(), cases.len());
    for ((input, ours), theirs) in cases.iter().zip(lines.lines()) {
        let mut text = String::new();
        ours.bytes[..ours.length]
            .iter()
            .for_each(|byte| write!(text, "{byte:02x}").unwrap());
        assert_eq!(text, theirs, "{input}");
    }
}

#[test]
fn a_lone_request_goes_to_the_doorbell_whole_and_a_batch_only_as_its_last_control_word() {
    // Four blocks, a register of two halves of 128 bytes, and the record.
    let mut memory = [0_u64; 65];
    let base = memory.as_mut_ptr().cast::<u8>();
    let (reg, dbrec) = (base.wrapping_add(256), base.wrapping_add(512).cast());
    let description = mlx5dv_qp {
        buf: base,
        wqe_cnt: 4,
        stride: 64,
        reg,
        size: 128,
        dbrec,
        ..mlx5dv_qp::ZERO
    };
    // SAFETY: the memory outlives the ring.
    let mut ring = unsafe { SendRing::new(description, 7, 4, &mut Registers::default()) }.unwrap();
    let post = |ring: &mut SendRing, lengths: &[u32]| {
        let mut batch = Batch::new();
        for &length in lengths {
            batch.inline().fill(length as u8);
            let entry = ibv_sge {
                addr: batch.inline().as_ptr() as u64,
                length,
                lkey: 0,
            };
            let request = batch.push(entry);
            (request.wr_id, request.opcode, request.send_flags) =
                (length.into(), IBV_WR_SEND, IBV_SEND_INLINE);
        }
        // SAFETY: all is inline, and the memory is read between posts.
        unsafe {
            reg.write_bytes(0, 256);
            ring.post(&mut batch, None)
                .map(|()| base.cast::<[u8; 520]>().read())
        }
    };
    let seen = post(&mut ring, &[1, 100]).unwrap();
    assert_eq!((&seen[256..264], seen[519]), (&seen[64..72], 3));
    assert_eq!(seen[264..512], [0; 248]);
    assert!(
        post(&mut ring, &[100]).is_err(),
        "it would overwrite the first"
    );
    assert_eq!((ring.complete(1), ring.complete(1)), (Some(100), None));
    // This one wraps round the ring, and takes the other half.
    let seen = post(&mut ring, &[101]).unwrap();
    assert_eq!(
        (&seen[384..512], seen[519]),
        (&[&seen[192..256], &seen[..64]].concat()[..], 5)
    );
    assert_eq!(seen[256..384], [0; 128]);
}
