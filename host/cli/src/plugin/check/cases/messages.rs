//! Cases on a transport's devices, addresses and messages.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use memlane_plugin_api::abi::*;

use super::super::case::{Case, Checked, Stage, Stop, fenced, pattern, require};
use super::super::events::record;
use super::super::lane::Lane;
use super::super::loaded::{Loaded, call, honours_size, refused, succeeded};
use super::super::partner::is_readable;

pub fn has_transport(plugin: &Loaded) -> bool {
    plugin.tables.transport.is_some()
}

pub fn can_wake(plugin: &Loaded) -> bool {
    plugin
        .tables
        .transport
        .is_some_and(|table| table.arm.is_some())
}

pub const CASES: &[Case] = &[
    Case {
        name: "transport/info",
        rule: "a device claims only lanes and capabilities that the plugin has",
        paired: false,
        applies: has_transport,
        run: info,
    },
    Case {
        name: "transport/bad-address",
        rule: "an address comes from the peer, and is checked before use",
        paired: false,
        applies: has_transport,
        run: bad_address,
    },
    Case {
        name: "transport/messages",
        rule: "messages of 1 to `max_message` bytes cross in both directions",
        paired: true,
        applies: has_transport,
        run: messages,
    },
    Case {
        name: "transport/backpressure",
        rule: "`send` never blocks, and loses nothing when the peer is not reading",
        paired: true,
        applies: has_transport,
        run: backpressure,
    },
    Case {
        name: "transport/idle-sender",
        rule: "a completed send arrives without any further call by its sender",
        paired: true,
        applies: has_transport,
        run: idle_sender,
    },
    Case {
        name: "transport/unknown-flag",
        rule: "a flag of a newer ABI gets `UNSUPPORTED`",
        paired: true,
        applies: has_transport,
        run: unknown_flag,
    },
    Case {
        name: "transport/reserve",
        rule: "a committed message arrives like a sent one, and in order with them",
        paired: true,
        applies: |plugin| {
            plugin
                .tables
                .transport
                .is_some_and(|table| table.reserve.is_some())
        },
        run: reserve,
    },
    Case {
        name: "transport/wakeup",
        rule: "after `arm`, a message or the end of `BUSY` makes the descriptor readable",
        paired: true,
        applies: can_wake,
        run: wakeup,
    },
];

/// `count` different messages that every transport takes.
pub fn small_messages(seed: usize, count: usize) -> Vec<Vec<u8>> {
    let message = |index| pattern(seed * 1_000_000 + index, 8 + index * 37 % 500);
    (0..count).map(message).collect()
}

fn info(stage: &Stage) -> Checked {
    let lane = Lane::open(stage)?;
    let (info, table) = (lane.info, lane.table);
    stage.plugin.declares(&info.lane)?;
    require!(
        info.max_message >= MIN_MESSAGE as u64,
        "`max_message` is below {MIN_MESSAGE}"
    );
    require!(info.bandwidth > 0, "`bandwidth` is zero");
    let registering = TRANSPORT_ONE_SIDED
        | TRANSPORT_REGISTER_LOCAL
        | TRANSPORT_DEVICE_MEMORY
        | TRANSPORT_SHARED_COPY
        | TRANSPORT_STREAMED_PUT
        | TRANSPORT_RENDEZVOUS_HINT
        | TRANSPORT_PAYLOAD_RAIL
        | TRANSPORT_OPTIONAL_HINT
        | TRANSPORT_FOLLOWS_MAPPINGS
        | TRANSPORT_KEEP_REGISTERED;
    let registers = table.register_memory.is_some();
    require!(
        info.flags & registering == 0 || registers,
        "its flags need `register_memory`, which it lacks"
    );
    require!(
        info.flags & TRANSPORT_STREAMED_PUT == 0
            || table.put.is_some()
                && info.flags & (TRANSPORT_ONE_SIDED | TRANSPORT_REGISTER_LOCAL) == 0,
        "a streamed put needs `put`, and is neither one-sided nor from registered memory"
    );
    let atomics = info.atomics32 | info.atomics64;
    require!(
        atomics == 0 || table.atomic.is_some(),
        "it claims atomics, but lacks `atomic`"
    );
    let mut other = ptr::null_mut();
    honours_size("open", |info| {
        call!(
            table.open,
            stage.plugin.instance,
            stage.device,
            &mut other,
            info
        )
    })?;
    call!(table.close, other);
    lane.close()
}

fn bad_address(stage: &Stage) -> Checked {
    let lane = Lane::open(stage)?;
    let address = lane.address()?;
    // Only `reach` gets these, because it makes no traffic whatever they happen to name.
    let reach = |bytes: &[u8]| {
        fenced(bytes, |at| {
            call!(lane.table.reach, lane.raw, at, bytes.len())
        })
    };
    refused("`reach` of an empty address", reach(&[]))?;
    for index in 0..address.len() {
        reach(&address[..index]);
        let mut corrupt = address.clone();
        corrupt[index] ^= 0xff;
        reach(&corrupt);
    }
    reach(&pattern(1, MAX_TRANSPORT_ADDRESS));
    let mut connection = Connection(0);
    let status = fenced(&[], |at| {
        call!(
            lane.table.connect,
            lane.raw,
            at,
            0,
            Cookie(1),
            &mut connection
        )
    });
    refused("`connect` to an empty address", status)?;
    lane.close()
}

fn messages(stage: &Stage) -> Checked {
    let mut lane = Lane::connected(stage)?;
    let longest = lane.info.max_message.min(4 << 20) as usize;
    let around_powers = (1..23).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    let sizes: Vec<_> = around_powers
        .filter(|&size| size < longest)
        .chain([longest])
        .collect();
    let from = |first: bool| {
        let seed = usize::from(first);
        let sized = sizes.iter().map(|&size| pattern(size * 2 + seed, size));
        sized.chain(small_messages(seed, 2000)).collect::<Vec<_>>()
    };
    lane.send_all(0, &from(stage.first))?;
    lane.expect(0, &from(!stage.first))?;
    lane.end()
}

/// Sends to a peer that is not reading, until `BUSY` or a good deal is queued.
pub fn flood(lane: &mut Lane<'_>) -> Checked<usize> {
    for index in 0..8192 {
        let message = flood_message(index);
        match lane.start(|lane, token| lane.send(0, &message, 0, token)).1 {
            Status::BUSY => return Ok(index),
            Status::PENDING => {}
            status => succeeded("send", status)?,
        }
    }
    Ok(8192)
}

pub fn flood_message(index: usize) -> Vec<u8> {
    let mut message = index.to_ne_bytes().repeat(MIN_MESSAGE / 8);
    message.truncate(MIN_MESSAGE - index % 7);
    message
}

/// Takes what the partner's `flood` sent, and `more` of the same.
pub fn drain_flood(lane: &mut Lane<'_>, more: usize) -> Checked {
    let count = usize::from_ne_bytes(lane.stage.partner.hear()?.try_into().unwrap_or_default());
    lane.expect(0, &(0..count + more).map(flood_message).collect::<Vec<_>>())
}

fn backpressure(stage: &Stage) -> Checked {
    let mut lane = Lane::connected(stage)?;
    stage.partner.barrier()?;
    if stage.first {
        let count = flood(&mut lane)?;
        stage.partner.tell(&count.to_ne_bytes())?;
        lane.send_all(
            0,
            &(count..count + 100).map(flood_message).collect::<Vec<_>>(),
        )?;
    } else {
        drain_flood(&mut lane, 100)?;
    }
    lane.end()
}

fn idle_sender(stage: &Stage) -> Checked {
    let mut lane = Lane::connected(stage)?;
    for count in [1, 8, 300] {
        if stage.first {
            lane.send_all(0, &small_messages(count, count))?;
        } else {
            lane.expect(0, &small_messages(count, count))?;
            // The sender's completions may need this side's acknowledgements.
            lane.barrier()?;
            continue;
        }
        stage.partner.barrier()?;
    }
    lane.end()
}

fn unknown_flag(stage: &Stage) -> Checked {
    let mut lane = Lane::connected(stage)?;
    let (_, status) = lane.insist(|lane, token| lane.send(0, b"new", 1 << 31, token))?;
    require!(
        status == Status::UNSUPPORTED,
        "`send` returned status {}",
        status.0
    );
    lane.end()
}

fn reserve(stage: &Stage) -> Checked {
    let mut lane = Lane::connected(stage)?;
    let (messages, mut reserved) = (small_messages(0, 3000), 0);
    if !stage.first {
        lane.expect(0, &messages)?;
        return lane.end();
    }
    for (index, message) in messages.iter().enumerate() {
        let (connection, length) = (lane.connection(0), message.len());
        let room =
            (index % 4 != 0).then(|| call!(lane.table.reserve, lane.raw, connection, length));
        let Some(room) = room.filter(|room| !room.is_null()) else {
            let (_, status) = lane.insist(|lane, token| lane.send(0, message, 0, token))?;
            require!(status.0 >= 0, "`send` returned status {}", status.0);
            continue;
        };
        // SAFETY: the plugin has promised room for this many bytes.
        unsafe { room.copy_from_nonoverlapping(message.as_ptr(), length) };
        succeeded(
            "commit",
            call!(lane.table.commit, lane.raw, connection, length),
        )?;
        reserved += 1;
    }
    lane.flush()?;
    lane.end()?;
    if reserved == 0 {
        return Err(Stop::Skip("`reserve` never gave any room".into()));
    }
    Ok(())
}

/// Like `Lane::until`, but sleeps on the descriptor whenever `arm` allows it.
pub fn sleep_until(
    lane: &mut Lane<'_>,
    what: &str,
    mut done: impl FnMut(&mut Lane<'_>) -> bool,
) -> Checked {
    let (fd, patience) = (call!(lane.table.wakeup_fd, lane.raw), lane.stage.patience);
    require!(fd >= 0, "`wakeup_fd` returned {fd}");
    // SAFETY: the descriptor lives as long as the transport.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    let deadline = Instant::now() + patience * 2;
    while !done(lane) {
        require!(Instant::now() < deadline, "waited in vain for {what}");
        match call!(lane.table.arm, lane.raw) {
            Status::BUSY => thread::yield_now(),
            status => {
                succeeded("arm", status)?;
                require!(
                    is_readable(fd, patience),
                    "no wake-up in {patience:?} for {what}"
                );
                lane.woke();
            }
        }
        lane.progress()?;
    }
    Ok(())
}

fn wakeup(stage: &Stage) -> Checked {
    let mut lane = Lane::connected(stage)?;
    for round in 0..100 {
        let message = small_messages(round, 1);
        if stage.first == (round % 2 == 0) {
            thread::sleep(Duration::from_micros(round as u64 * 37 % 400));
            lane.send_all(0, &message)?;
        } else {
            sleep_until(&mut lane, "a message", |_| {
                !record().links[0].messages.is_empty()
            })?;
            lane.expect(0, &message)?;
        }
    }
    lane.barrier()?;
    stage.partner.barrier()?;
    if stage.first {
        let count = flood(&mut lane)?;
        stage.partner.tell(&count.to_ne_bytes())?;
        let last = flood_message(count);
        sleep_until(&mut lane, "the end of `BUSY`", |lane| {
            lane.start(|lane, token| lane.send(0, &last, 0, token)).1 != Status::BUSY
        })?;
        sleep_until(&mut lane, "completions", |_| record().pending.is_empty())?;
    } else {
        // Time for the sender to fall asleep.
        is_readable(std::io::stdin(), stage.patience);
        thread::sleep(Duration::from_millis(10));
        drain_flood(&mut lane, 1)?;
    }
    lane.end()
}
