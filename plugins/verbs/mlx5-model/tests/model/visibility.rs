//! A put or an atomic completes only when its bytes are in the target's memory.

use memlane_mlx5_model::{Nic, hold_writes};
use memlane_plugin_api::abi::*;

use crate::any_nic::{WIRES, node};
use crate::harness::{Node, join, pattern, table};

const EVERYTHING: u32 = ACCESS_REMOTE_READ | ACCESS_REMOTE_WRITE | ACCESS_REMOTE_ATOMIC;

fn register(node: &Node, words: &[u64], flags: u64, access: u32) -> Result<Vec<u8>, Status> {
    let region = Region {
        flags,
        ..Region::host(words.as_ptr() as u64, size_of_val(words) as u64)
    };
    let (mut id, mut key, mut length) = (0, [0; MAX_KEY], 0);
    let register = table().register_memory.unwrap();
    match unsafe {
        register(
            node.handle(),
            &region,
            access,
            &mut id,
            key.as_mut_ptr(),
            &mut length,
        )
    } {
        Status::OK => Ok(key[..length].into()),
        status => Err(status),
    }
}

fn bytes(words: &[u64]) -> &[u8] {
    unsafe { words.align_to().1 }
}

fn succeeds(node: &mut Node, started: Status) {
    assert_eq!(started, Status::PENDING, "{}", node.error());
    node.sleep_until(|seen| !seen.completed.is_empty());
    assert_eq!(node.seen.completed.remove(0), (1, Status::OK));
}

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn puts_and_atomics_are_visible_in_host_and_gpu_memory_when_they_complete() {
    Nic::new().isolate(|| {
        let host = MEMORY_HOST_ACCESSIBLE;
        for (features, flags) in WIRES.into_iter().flat_map(|wire| [(wire, host), (wire, 0)]) {
            let (target, source) = (vec![0_u64; 20_000], pattern(1, 160_000));
            let [mut a, mut b] = [(); 2].map(|()| node(features, &[]));
            let (out, _) = join(&mut a, &mut b);
            hold_writes(if flags == host { &[] } else { bytes(&target) });
            let key = register(&b, &target, flags, EVERYTHING).unwrap();
            for (op, operand, new) in [(AtomicOp::ADD, 5, 5), (AtomicOp::XOR, 6, 3)] {
                let params = AtomicParams {
                    op,
                    width: 8,
                    operand,
                    remote: target.as_ptr() as u64,
                    key: key.as_ptr(),
                    key_length: key.len() as u64,
                    token: Token(1),
                    ..AtomicParams::EMPTY
                };
                let started = unsafe { table().atomic.unwrap()(a.handle(), out, &params) };
                succeeds(&mut a, started);
                assert_eq!(
                    unsafe { target.as_ptr().read_volatile() },
                    new,
                    "{features}"
                );
            }
            // Host memory need not be readable for this.
            let access = if flags == host {
                ACCESS_REMOTE_WRITE
            } else {
                EVERYTHING
            };
            let key = register(&b, &target, flags, access).unwrap();
            for length in [8, source.len()] {
                let params = TransferParams {
                    local: source.as_ptr().cast_mut(),
                    local_registration: a.register(&source).0,
                    length: length as u64,
                    remote: target.as_ptr() as u64,
                    key: key.as_ptr(),
                    key_length: key.len() as u64,
                    token: Token(1),
                    ..TransferParams::EMPTY
                };
                let started = unsafe { table().put.unwrap()(a.handle(), out, &params) };
                succeeds(&mut a, started);
                assert!(bytes(&target)[..length] == source[..length], "{features}");
            }
            assert_eq!(
                register(&b, &target, 0, ACCESS_REMOTE_WRITE),
                Err(Status::UNSUPPORTED)
            );
        }
    });
}
