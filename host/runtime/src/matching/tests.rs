//! The matcher against two plain lists.

use proptest::prelude::*;

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Post(Pattern),
    Probe(Pattern),
    Arrive(Label),
    Cancel(usize),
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
    (0..16u64, sources, 0..2u16).prop_map(|(tag, source, channel)| Label {
        tag,
        source,
        channel,
    })
}

fn pattern() -> impl Strategy<Value = Pattern> {
    (
        label(0..4),
        prop_oneof![4 => Just(u64::MAX), 1 => Just(0), 3 => 0..16u64],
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
        ];
        prop::collection::vec(step, 0..120)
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
                    prop_assert_eq!(unexpected.take(&pattern), wanted);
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
                    let first = posted.first_if_fits(&label).inspect(|_| posted.remove_first());
                    prop_assert_eq!(first.or_else(|| posted.take(&label)), wanted);
                    if wanted.is_none() {
                        messages.push((label, id));
                        unexpected.push(label, id);
                    }
                }
                Step::Cancel(choice) if !receives.is_empty() => {
                    posted.remove(receives.remove(choice % receives.len()).1);
                }
                Step::Cancel(_) => {}
            }
            prop_assert_eq!(unexpected.is_empty(), messages.is_empty());
        }
        // Nothing that was cancelled is left, and nothing else is gone.
        for (tag, source, channel) in (0..16).flat_map(|tag| (1..4).flat_map(move |source| [(tag, source, 0), (tag, source, 1)])) {
            let label = Label { tag, source, channel };
            let wanted: Vec<_> = receives.extract_if(.., |(pattern, _)| fits(pattern, &label)).map(|(_, receive)| receive).collect();
            prop_assert_eq!(std::iter::from_fn(|| posted.take(&label)).collect::<Vec<_>>(), wanted);
        }
    }
}
