//! What the NIC is given and what stays in software, as the counters show it.

use memlane::{Buffer, ErrorKind, Filter, SendOptions};

use super::{Cluster, EAGER, LONG, Posted, on_the_model};
use crate::harness::memory::BLANK;
use crate::harness::{cases, fails, pattern, same};

on_the_model! {
    the_counters_are_exact,
    a_full_list_is_refilled_as_it_drains,
    only_receives_that_pay_are_mirrored_by_default,
    a_buffer_that_cannot_be_registered_stays_in_software,
    a_receive_waits_behind_an_older_one_that_overlaps_it,
    a_receive_that_another_lane_could_take_stays_in_software,
    the_nic_tells_senders_apart,
    wide_tags_and_other_channels_pass_the_nic_by,
    a_header_leaves_no_trace_in_the_buffer,
    more_rendezvous_may_wait_than_the_nic_allows,
    offload_needs_both_sides_and_a_device,
}

fn the_counters_are_exact() {
    let mut cluster = Cluster::new(1, &[]);
    cluster.has_counted(&[]);
    for length in [0, 100, EAGER, EAGER + 1, LONG] {
        let posted = cluster.expect(1, 5, length);
        cluster.fill(&posted, 1, 5, length);
    }
    cluster.has_counted(&[
        ("additions", 5),
        ("expected_eager", 3),
        ("expected_rendezvous", 2),
    ]);
    // The NIC read both rendezvous by itself, with no `get` of the runtime's.
    assert_eq!(
        cluster.workers[1].counters()["sent.rendezvous_get.messages"],
        2
    );

    let lengths = [1, 2, 3, EAGER, LONG];
    let sends = lengths.map(|length| cluster.send(1, 6, length));
    cluster.settle(1);
    for (length, send) in lengths.into_iter().zip(sends) {
        let posted = cluster.expect(1, 6, length);
        cluster.receives(&posted, 1, 6, length);
        cluster.result(1, send).unwrap();
    }
    let posted = cluster.expect(1, 7, LONG);
    assert!(cluster.workers[0].cancel(posted.request).unwrap());
    fails(cluster.result(0, posted.request), ErrorKind::Cancelled);
    cluster.has_counted(&[
        ("additions", 6),
        ("removals", 1),
        ("syncs", 1),
        ("expected_eager", 3),
        ("expected_rendezvous", 2),
        ("unexpected_eager", 4),
        ("unexpected_rendezvous", 1),
    ]);
    cluster.is_clean();
}

fn a_full_list_is_refilled_as_it_drains() {
    let mut cluster = Cluster::new(1, &[("tagmodel.receives", "3")]);
    let posted: Vec<_> = (0..10).map(|tag| cluster.expect(1, tag, LONG)).collect();
    cluster.has_counted(&[("additions", 3), ("full", 7)]);
    // The last is matched in software, and each of the others is on the list by its turn.
    for tag in [9].into_iter().chain(0..9) {
        cluster.fill(&posted[tag as usize], 1, tag, 10);
        cluster.idle();
    }
    cluster.has_counted(&[
        ("additions", 9),
        ("full", 7),
        ("expected_eager", 9),
        ("unexpected_eager", 1),
        ("syncs", 1),
    ]);
    cluster.is_clean();
}

fn only_receives_that_pay_are_mirrored_by_default() {
    let mut cluster = Cluster::new(1, &[("tag_offload_min_size", "auto")]);
    let (short, long) = (cluster.expect(1, 1, EAGER - 1), cluster.expect(1, 2, EAGER));
    let rows = vec![BLANK; 2 * LONG].leak();
    let strided = Buffer::strided(rows.as_mut_ptr(), 1, 2, LONG).unwrap();
    let strided = unsafe { cluster.workers[0].post_receive(Filter::tag(3), strided) }.unwrap();
    cluster.has_counted(&[("additions", 1), ("buffer", 2)]);
    cluster.fill(&long, 1, 2, 8);
    cluster.fill(&short, 1, 1, 8);
    cluster.send(1, 3, 1);
    cluster.result(0, strided).unwrap();
    same(&rows[..3], &[pattern(3, 1)[0], BLANK, BLANK]);
    cluster.has_counted(&[
        ("additions", 1),
        ("buffer", 2),
        ("expected_eager", 1),
        ("unexpected_eager", 2),
    ]);
}

fn a_buffer_that_cannot_be_registered_stays_in_software() {
    let mut cluster = Cluster::new(1, &[("tagmodel.register_limit", "40000")]);
    let (refused, taken) = (cluster.expect(1, 1, LONG), cluster.expect(1, 2, 40_000));
    cluster.fill(&taken, 1, 2, 40_000);
    cluster.fill(&refused, 1, 1, LONG);
    cluster.has_counted(&[
        ("additions", 1),
        ("register", 1),
        ("expected_rendezvous", 1),
        ("unexpected_rendezvous", 1),
    ]);
    cluster.is_clean();
}

fn a_receive_waits_behind_an_older_one_that_overlaps_it() {
    let mut cluster = Cluster::new(1, &[("tag_offload_min_size", "100")]);
    let older = cluster.post(Filter::tag(0x10).mask(!0xf), 50);
    let (behind, beside) = (cluster.expect(1, 0x11, LONG), cluster.expect(1, 0x21, LONG));
    cluster.has_counted(&[("additions", 1), ("buffer", 1), ("order", 1)]);
    cluster.fill(&older, 1, 0x11, 50);
    cluster.idle();
    cluster.fill(&behind, 1, 0x11, LONG);
    cluster.fill(&beside, 1, 0x21, LONG);
    assert_eq!(cluster.counts()["expected_rendezvous"], 2);
}

fn a_receive_that_another_lane_could_take_stays_in_software() {
    let mut cluster = Cluster::new(1, &[]);
    let wild = [(); 3].map(|()| cluster.post(Filter::tag(1), LONG));
    cluster.idle();
    cluster.fill(&wild[0], 1, 1, 10);
    cluster.has_counted(&[("additions", 3), ("expected_eager", 1)]);

    // The first message from another lane takes the others off the list, and gets the oldest.
    let other = cluster.add(&[("transports", "tcp"), ("tag_offload", "off")]);
    cluster.fill(&wild[1], other, 1, 20);
    cluster.has_counted(&[("additions", 3), ("expected_eager", 1), ("removals", 2)]);
    cluster.fill(&wild[2], 1, 1, 30);
    let (any, theirs, ours) = (
        cluster.post(Filter::tag(2), LONG),
        cluster.expect(other, 3, LONG),
        cluster.expect(1, 3, LONG),
    );
    let counts = cluster.counts();
    assert_eq!((counts["lane"], counts["additions"]), (2, 4));
    cluster.fill(&ours, 1, 3, LONG);
    cluster.fill(&theirs, other, 3, LONG);

    // Once that peer has gone, they are mirrored again.
    let close = cluster.workers[0].close(cluster.sources[other]).unwrap();
    cluster.result(0, close).unwrap();
    cluster.idle();
    cluster.fill(&any, 1, 2, 10);
    assert_eq!(cluster.counts()["expected_eager"], 2);
}

fn the_nic_tells_senders_apart() {
    let mut cluster = Cluster::new(3, &[]);
    let named = [1, 2].map(|sender| cluster.expect(sender, 7, LONG));
    let any = cluster.post(Filter::tag(7), LONG);
    cluster.idle();
    cluster.fill(&any, 3, 7, 30);
    cluster.fill(&named[1], 2, 7, LONG);
    cluster.fill(&named[0], 1, 7, 10);
    cluster.has_counted(&[
        ("additions", 3),
        ("expected_eager", 2),
        ("expected_rendezvous", 1),
    ]);
}

fn wide_tags_and_other_channels_pass_the_nic_by() {
    const WIDE: u64 = 1 << 48 | 5;
    let mut cluster = Cluster::new(2, &[]);
    // On the NIC, the wide tag of the first sender would read as the plain tag of the second.
    let (narrow, wide) = (cluster.expect(2, 5, LONG), cluster.expect(1, WIDE, LONG));
    let channel = cluster.post(Filter::tag(5).channel(1), LONG);
    let both = cluster.post(Filter::tag(6).mask(0xff), LONG);
    cluster.fill(&wide, 1, WIDE, 10);
    cluster.send_with(2, 5, 20, SendOptions::new().channel(1));
    cluster.receives(&channel, 2, 5, 20);
    cluster.fill(&both, 1, WIDE + 1, 30);
    cluster.fill(&narrow, 2, 5, 40);
    cluster.has_counted(&[("additions", 1), ("expected_eager", 1), ("lane", 1)]);
}

fn a_header_leaves_no_trace_in_the_buffer() {
    let mut cluster = Cluster::new(1, &[]);
    let plain = SendOptions::new();
    for (length, options) in [
        (3, plain.synchronous()),
        (0, plain.synchronous()),
        (2000, plain.synchronous()),
        (LONG, plain.immediate(0)),
    ] {
        let posted = cluster.expect(1, 1, 2 * LONG);
        let send = cluster.send_with(1, 1, length, options);
        let done = cluster.receives(&posted, 1, 1, length);
        assert_eq!(done.immediate, (length == LONG).then_some(0));
        cluster.result(1, send).unwrap();
    }
    for room in [0, 10, EAGER, LONG - 1] {
        let posted = cluster.expect(1, 2, room);
        let send = cluster.send(1, 2, LONG);
        let error = fails(cluster.result(0, posted.request), ErrorKind::Truncated);
        assert_eq!(error.completion().unwrap().length, LONG);
        posted.holds(&pattern(2, LONG)[..room]);
        cluster.result(1, send).unwrap();
    }
    cluster.has_counted(&[("additions", 8), ("expected_rendezvous", 8)]);
    cluster.is_clean();
}

fn more_rendezvous_may_wait_than_the_nic_allows() {
    let mut cluster = Cluster::new(1, &[]);
    let sends: Vec<_> = (0..40).map(|tag| cluster.send(1, tag, LONG)).collect();
    for tag in (0..40).rev() {
        let posted: Posted = cluster.expect(1, tag, LONG);
        cluster.receives(&posted, 1, tag, LONG);
    }
    sends
        .into_iter()
        .for_each(|send| _ = cluster.result(1, send).unwrap());
    cluster.is_clean();
}

fn offload_needs_both_sides_and_a_device() {
    let (on, off, lacking) = (
        ("tag_offload", "on"),
        ("tag_offload", "off"),
        ("tagmodel.fault", "off"),
    );
    for (receiver, sender) in [(on, off), (off, on), (on, lacking), (lacking, on)] {
        let mut cluster = Cluster::new(0, &[receiver]);
        cluster.add(&[sender]);
        for length in [10, LONG, 10, LONG] {
            let posted = cluster.expect(1, 1, length);
            cluster.fill(&posted, 1, 1, length);
        }
        cluster.has_counted(if receiver == on { &[("lane", 4)] } else { &[] });
        let (worker, to) = (&mut cluster.workers[1], cluster.to_receiver[1]);
        assert_ne!(cases::uses_nic(worker, to), Some(true));
        let notes = worker.routes(to).unwrap().notes.join("\n");
        assert_eq!(
            notes.contains("tagmodel: the model's matching is off"),
            sender == lacking,
            "{notes}"
        );
    }
}
