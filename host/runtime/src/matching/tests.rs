//! The matcher against two plain lists, and how its cost grows.

use proptest::prelude::*;

use super::*;

const TAGS: u64 = 64;

#[derive(Clone, Debug)]
enum Step {
    Post(Pattern),
    Probe(Pattern),
    Arrive(Label),
    Cancel(usize),
    Close(u64),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Receive {
    id: usize,
    number: usize,
}

impl Numbered for Receive {
    fn number(self) -> usize {
        self.number
    }
}

fn label(sources: std::ops::Range<u64>) -> impl Strategy<Value = Label> {
    (0..TAGS, sources, 0..2u16).prop_map(|(tag, source, channel)| Label {
        tag,
        source,
        channel,
    })
}

fn pattern() -> impl Strategy<Value = Pattern> {
    (
        label(0..4),
        prop_oneof![4 => Just(u64::MAX), 1 => Just(0), 3 => 0..TAGS, 6 => (0..TAGS, 0..TAGS).prop_map(|(one, other)| one | other)],
    )
        .prop_map(|(label, mask)| Pattern { label, mask })
}

/// Runs of mostly posts and of mostly arrivals, so that both queues grow long.
fn steps() -> impl Strategy<Value = Vec<Step>> {
    let run = (1..12u32, 1..12u32).prop_flat_map(|(posts, arrivals)| {
        let step = prop_oneof![
            posts => pattern().prop_map(Step::Post),
            arrivals => label(1..4).prop_map(Step::Arrive),
            1 => pattern().prop_map(Step::Probe),
            1 => any::<usize>().prop_map(Step::Cancel),
            1 => (1..40u64).prop_map(Step::Close),
        ];
        prop::collection::vec(step, 0..300)
    });
    prop::collection::vec(run, 1..6).prop_map(|runs| runs.concat())
}

fn fits(pattern: &Pattern, label: &Label) -> bool {
    pattern.label.tag & pattern.mask == label.tag & pattern.mask
        && pattern.label.channel == label.channel
        && [ANY_SOURCE, label.source].contains(&pattern.label.source)
}

proptest! {
    #[test]
    fn matches_are_those_of_a_plain_list(steps in steps()) {
        let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
        let mut receives: Vec<(Pattern, Receive)> = Vec::new();
        let mut messages: Vec<(Label, usize)> = Vec::new();
        for (id, step) in steps.into_iter().enumerate() {
            match step {
                Step::Post(pattern) => {
                    let wanted = messages.iter().position(|(label, _)| fits(&pattern, label)).map(|at| messages.remove(at).1);
                    prop_assert_eq!(unexpected.take(pattern), wanted);
                    if wanted.is_none() {
                        // Numbers are reused, as those of requests are.
                        let number = (0..).find(|&number| receives.iter().all(|(_, other)| other.number != number)).unwrap();
                        posted.insert(pattern, Receive { id, number });
                        receives.push((pattern, Receive { id, number }));
                    }
                }
                Step::Probe(pattern) => {
                    let wanted = messages.iter().find(|(label, _)| fits(&pattern, label)).map(|(_, id)| id);
                    prop_assert_eq!(unexpected.peek(&pattern), wanted);
                }
                Step::Arrive(label) => {
                    let wanted = receives.iter().position(|(pattern, ..)| fits(pattern, &label)).map(|at| receives.remove(at).1);
                    prop_assert_eq!(posted.take(label), wanted);
                    if wanted.is_none() {
                        messages.push((label, id));
                        unexpected.push(label, id);
                    }
                }
                Step::Cancel(choice) if !receives.is_empty() => {
                    posted.remove(receives.remove(choice % receives.len()).1);
                }
                Step::Cancel(_) => {}
                Step::Close(source) => {
                    let wanted: Vec<_> = receives.extract_if(.., |(pattern, _)| pattern.label.source == source).map(|(_, receive)| receive).collect();
                    prop_assert_eq!(posted.take_from(source), wanted);
                }
            }
        }
        // Nothing that was cancelled is left, and nothing else is gone.
        for (tag, source, channel) in (0..TAGS).flat_map(|tag| (1..4).flat_map(move |source| [(tag, source, 0), (tag, source, 1)])) {
            let label = Label { tag, source, channel };
            let wanted: Vec<_> = receives.extract_if(.., |(pattern, _)| fits(pattern, &label)).map(|(_, receive)| receive).collect();
            prop_assert_eq!(std::iter::from_fn(|| posted.take(label)).collect::<Vec<_>>(), wanted);
            let wanted: Vec<_> = messages.extract_if(.., |(its, _)| *its == label).map(|(_, message)| message).collect();
            prop_assert_eq!(std::iter::from_fn(|| unexpected.take(Pattern { label, mask: u64::MAX })).collect::<Vec<_>>(), wanted);
        }
    }
}

/// The tag of the n-th message, and the mask of its receive.
type Family = fn(u64) -> (u64, u64);

fn noise(seed: u64) -> u64 {
    fastrand::Rng::with_seed(seed).u64(..)
}

const FAMILIES: [(&str, Family); 8] = [
    ("five masks", |n| (n, 0xff_ffff | (n % 5) << 32)),
    ("a mask each", |n| (n, 0xff_ffff | n << 32)),
    ("a mask each, over bits that vary", |n| {
        (n | noise(n) << 24, 0xff_ffff | noise(!n) << 24)
    }),
    ("a mask each, below the number", |n| {
        (n << 40 | noise(n) >> 24, !0 << 40 | noise(!n) >> 24)
    }),
    ("one bit left out", |n| (n, !(1 << (n % 64)))),
    ("prefixes", |n| (noise(n), !0 << (n % 44))),
    ("windows", |n| {
        (noise(n), 0xf_ffff_u64.rotate_left(n as u32))
    }),
    ("unrelated masks", |n| (noise(n), noise(n % 24))),
];

fn cpu_time() -> std::time::Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    time.try_into().unwrap()
}

/// Sixteen times the entries may take six times as long each. A scan takes sixteen.
fn grows_with_the_work(run: fn(&[(Label, Pattern)], &[usize])) {
    let mut too_slow = Vec::new();
    for ((name, family), is_shuffled) in FAMILIES
        .into_iter()
        .flat_map(|one| [(one, false), (one, true)])
    {
        let cost = |count: usize| {
            let entries = (0..count as u64).map(family).map(|(tag, mask)| {
                let label = Label {
                    tag,
                    source: 1,
                    channel: 0,
                };
                (label, Pattern { label, mask })
            });
            let (entries, mut order) = (Vec::from_iter(entries), Vec::from_iter((0..count).rev()));
            if is_shuffled {
                fastrand::Rng::with_seed(1).shuffle(&mut order);
            }
            let start = cpu_time();
            run(&entries, &order);
            (cpu_time() - start) / count as u32
        };
        let (few, many) = (cost(2_000), cost(32_000));
        let line = format!("{name}, shuffled {is_shuffled}: {few:?} and {many:?} each");
        println!("{line}");
        if many > 6 * few && cost(32_000) > 6 * cost(2_000) {
            too_slow.push(line);
        }
    }
    assert!(too_slow.is_empty(), "{too_slow:#?}");
}

fn post_all(entries: &[(Label, Pattern)]) -> Posted<Receive> {
    let mut posted = Posted::default();
    for (number, &(_, pattern)) in entries.iter().enumerate() {
        posted.insert(pattern, Receive { id: 0, number });
    }
    posted
}

#[test]
fn finding_unexpected_messages_costs_in_proportion_with_any_masks() {
    grows_with_the_work(|entries, order| {
        let mut unexpected = Unexpected::default();
        for &(label, _) in entries {
            unexpected.push(label, ());
        }
        let found = order.iter().filter_map(|&n| unexpected.take(entries[n].1));
        assert!(found.count() > order.len() * 3 / 4);
    });
}

#[test]
fn finding_posted_receives_costs_in_proportion_with_any_masks() {
    grows_with_the_work(|entries, order| {
        let mut posted = post_all(entries);
        let found = order.iter().filter_map(|&n| posted.take(entries[n].0));
        assert!(found.count() > order.len() * 3 / 4);
    });
}

#[test]
fn removing_posted_receives_costs_in_proportion_with_any_masks() {
    grows_with_the_work(|entries, order| {
        let mut posted = post_all(entries);
        for &number in order {
            let stray = Label {
                channel: 1,
                ..entries[number].0
            };
            assert_eq!(posted.take(stray), None);
            posted.remove(Receive { id: 0, number });
        }
        assert_eq!(posted.take_from(ANY_SOURCE), []);
    });
}
