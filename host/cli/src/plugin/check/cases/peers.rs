//! Cases on how connections start and end.

use memlane_plugin_api::abi::*;

use super::super::case::{Case, Checked, Stage, require};
use super::super::child::die;
use super::super::events::record;
use super::super::lane::Lane;
use super::messages::{can_wake, drain_flood, flood, has_transport, sleep_until, small_messages};

pub const CASES: &[Case] = &[
    Case {
        name: "transport/crossed-connects",
        rule: "workers that connect to each other at once get two connections",
        paired: true,
        applies: has_transport,
        run: crossed,
    },
    Case {
        name: "transport/disconnect",
        rule: "after `disconnect`, accepted messages still arrive, and then the peer gets `failed`",
        paired: true,
        applies: has_transport,
        run: disconnect,
    },
    Case {
        name: "transport/close",
        rule: "after `close`, completed sends still arrive, and then the peer gets `failed`",
        paired: true,
        applies: has_transport,
        run: close,
    },
    Case {
        name: "transport/dead-peer",
        rule: "a dead peer is reported by `failed`, after its messages, and what is pending ends",
        paired: true,
        applies: has_transport,
        run: dead_peer,
    },
    Case {
        name: "transport/dead-while-connecting",
        rule: "a peer that dies before it has accepted is reported by `failed`",
        paired: true,
        applies: has_transport,
        run: dead_while_connecting,
    },
    Case {
        name: "transport/dead-while-asleep",
        rule: "after `arm`, a peer's death makes the descriptor readable",
        paired: true,
        applies: can_wake,
        run: dead_while_asleep,
    },
];

fn has_failed() -> bool {
    record().links[0].failure.is_some()
}

/// What a host does about the end of link 0.
fn see_failure(mut lane: Lane<'_>) -> Checked {
    lane.until("`failed`", has_failed)?;
    lane.linger()?;
    lane.disconnect(0);
    lane.until("the completions that are owed", || {
        record().pending.is_empty()
    })?;
    lane.linger()?;
    lane.close()
}

fn crossed(stage: &Stage) -> Checked {
    let mut lane = Lane::open(stage)?;
    lane.connect(&stage.partner.exchange(&lane.address()?)?)?;
    lane.until("`accepted`", || record().links.len() > 1)?;
    // What one side dialled is what the other accepted.
    for link in [0, 1] {
        lane.send_all(link, &small_messages(link, 20))?;
    }
    for link in [0, 1] {
        lane.expect(link, &small_messages(1 - link, 20))?;
    }
    let count = record().links.len();
    require!(count == 2, "there are {count} connections");
    lane.end()
}

fn disconnect(stage: &Stage) -> Checked {
    let mut lane = Lane::connected(stage)?;
    stage.partner.barrier()?;
    if stage.first {
        let count = flood(&mut lane)?;
        lane.disconnect(0);
        stage.partner.tell(&count.to_ne_bytes())?;
        lane.until("the completions that are owed", || {
            record().pending.is_empty()
        })?;
    } else {
        drain_flood(&mut lane, 0)?;
        lane.until("`failed`", has_failed)?;
        lane.linger()?;
        lane.disconnect(0);
    }
    lane.end()
}

fn close(stage: &Stage) -> Checked {
    let mut lane = Lane::connected(stage)?;
    let messages = small_messages(0, 200);
    if stage.first {
        lane.send_all(0, &messages)?;
        lane.close()?;
    } else {
        lane.expect(0, &messages)?;
        see_failure(lane)?;
    }
    // The closing process stays, so that its exit cannot do the plugin's work.
    stage.partner.barrier()
}

fn dead_peer(stage: &Stage) -> Checked {
    let mut lane = Lane::connected(stage)?;
    let messages = small_messages(0, 20);
    if !stage.first {
        lane.send_all(0, &messages)?;
        lane.linger()?;
        stage.partner.tell(&[])?;
        stage.partner.hear()?;
        die();
    }
    lane.hear()?;
    flood(&mut lane)?;
    stage.partner.tell(&[])?;
    // This ends when the partner has died.
    let _ = stage.partner.hear();
    lane.expect(0, &messages)?;
    see_failure(lane)
}

fn dead_while_connecting(stage: &Stage) -> Checked {
    let mut lane = Lane::open(stage)?;
    let address = stage.partner.exchange(&lane.address()?)?;
    if !stage.first {
        stage.partner.hear()?;
        die();
    }
    lane.connect(&address)?;
    let (_, status) = lane.start(|lane, token| lane.send(0, b"early", 0, token));
    require!(
        status.0 >= Status::OK.0,
        "`send` to a living peer returned status {}",
        status.0
    );
    lane.linger()?;
    stage.partner.tell(&[])?;
    see_failure(lane)
}

fn dead_while_asleep(stage: &Stage) -> Checked {
    let mut lane = Lane::connected(stage)?;
    if !stage.first {
        stage.partner.hear()?;
        std::thread::sleep(std::time::Duration::from_millis(20));
        die();
    }
    lane.linger()?;
    stage.partner.tell(&[])?;
    sleep_until(&mut lane, "the peer's death", |_| has_failed())?;
    see_failure(lane)
}
