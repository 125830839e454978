//! Which way a get is copied. That differs severalfold by machine, size and core placement, and
//! placement changes while a job runs. So each size class of each connection times the methods on
//! its real traffic, keeps to the fastest, and tries the others now and then.
//!
//! Gets that overlap blur each other's timing, and a method inherits the caches of the one before
//! it. So a class changes method only when its earlier gets have ended, and leaves the first gets
//! after a change out.

use crate::clock::Nanos;
use crate::layout::{SLOT_BYTES, SLOTS};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Method {
    /// The owner copies into its slots, and the getter out of them. Best under a shared cache.
    #[default]
    Pipeline,
    /// Each side moves about half with one kernel copy.
    Split,
    /// A pipeline whose slots are written past the cache.
    Stream,
    /// The getter reads it all with kernel copies, and spares the exchange with the owner.
    Read,
}

/// Whether this side has a long message of its own under way, and so the owner probably a get.
#[derive(Clone, Copy, PartialEq)]
pub enum Traffic {
    OneWay,
    TwoWay,
}

impl Traffic {
    fn single_copy(self) -> Method {
        match self {
            Self::OneWay => Method::Split,
            Self::TwoWay => Method::Read,
        }
    }
}

const COUNT: usize = 4;
const METHODS: [Method; COUNT] = [
    Method::Pipeline,
    Method::Split,
    Method::Stream,
    Method::Read,
];

/// From this length on, an idle core always gains more than asking for it costs.
const LONGEST_READ: usize = 128 << 10;
/// One sample covers about this many bytes, in at most `SAMPLE_GETS` gets.
const SAMPLE_BYTES: usize = 4 << 20;
const SAMPLE_GETS: usize = 12;
const SHORTEST_TRIAL: usize = 3;
/// A method is tried again after this many samples of the best one, and more rarely the further
/// it was behind, so that trials cost about one part in this many of the time.
const RETRY: u64 = 128;
/// The shortest such wait doubles with each further trial that the method loses, this many times.
const DOUBLINGS: u8 = 3;

#[derive(Clone, Copy, Default)]
struct Class {
    /// Nanoseconds for a MiB, by method. Zero where there is no estimate.
    cost: [u64; COUNT],
    /// The samples until each method is tried again.
    wait: [u64; COUNT],
    /// The trials that each method has lost in a row.
    losses: [u8; COUNT],
    /// The fastest method so far.
    best: Method,
    /// The best cost when the others were last judged against it.
    settled: u64,
    /// The method of new gets.
    method: Method,
    in_flight: u32,
    /// The method of the gets in flight.
    running: Method,
    /// How many more of its gets are not timed.
    warm_up: usize,
    /// The sample so far: gets, bytes and nanoseconds.
    sample: (usize, u64, u64),
}

pub struct Chooser {
    fixed: Option<Method>,
    traffic: Traffic,
    single_copy: bool,
    /// By the logarithm of the length. Made at the first get.
    classes: Vec<Class>,
}

impl Method {
    /// `None` for `auto`, and for `swap`, which stored settings may still name.
    pub fn from_setting(name: &str) -> Option<Self> {
        ["pipeline", "split", "stream", "read"]
            .iter()
            .position(|&known| known == name)
            .map(|index| METHODS[index])
    }

    /// The gets until it runs on the caches that it has left itself. A pipeline needs several turns of
    /// all slots for that: after one, it still takes nearly twice its usual time.
    fn warm_up(self, length: usize) -> usize {
        match self {
            Self::Pipeline => (4 * SLOTS * SLOT_BYTES / length).clamp(1, 2 * SLOTS),
            _ => 1,
        }
    }

    fn is_possible(self, length: usize, single_copy: bool, traffic: Traffic) -> bool {
        match self {
            Self::Pipeline | Self::Stream => true,
            // With no idle core it gains nothing, and it leaves half the message in the wrong cache.
            Self::Split => single_copy && traffic == Traffic::OneWay,
            Self::Read => single_copy && (traffic == Traffic::TwoWay || length < LONGEST_READ),
        }
    }
}

impl Chooser {
    pub fn new(fixed: Option<Method>, traffic: Traffic) -> Self {
        Self {
            fixed,
            traffic,
            single_copy: false,
            classes: Vec::new(),
        }
    }

    /// The method that copies each byte once, unless the settings name one.
    pub fn single_copy(&self) -> Option<Method> {
        self.fixed.is_none().then_some(self.traffic.single_copy())
    }

    /// The method of a new get, which must end in `ended`. `None` until earlier ones have.
    pub fn start(&mut self, length: usize, single_copy: bool) -> Option<Method> {
        if let Some(fixed) = self.fixed {
            return Some(if single_copy || fixed == Method::Stream {
                fixed
            } else {
                Method::Pipeline
            });
        }
        if self.classes.is_empty() {
            // A program that sends only a few messages gets the method that is never far behind.
            let class = |logarithm: u32| Class {
                method: self.traffic.single_copy(),
                warm_up: Method::default().warm_up(1 << logarithm),
                ..Class::default()
            };
            self.classes = (0..32).map(class).collect();
        }
        self.single_copy = single_copy;
        let class = &mut self.classes[length.ilog2() as usize];
        if !class.method.is_possible(length, single_copy, self.traffic) {
            class.method = Method::Pipeline;
        }
        if class.running != class.method {
            if class.in_flight > 0 {
                return None;
            }
            (class.running, class.sample) = (class.method, (0, 0, 0));
            class.warm_up = class.method.warm_up(length);
        }
        // A trial takes no more gets than it needs. Its timed ones wait for the warm-up to end, or else some
        // of their work would be done in time that is not counted.
        let is_trial = class.wait[class.method as usize] != 0;
        let needed = match class.warm_up {
            0 => sample_gets(length).saturating_sub(class.sample.0),
            left => left,
        };
        if is_trial && class.in_flight as usize >= needed.max(1) {
            return None;
        }
        class.in_flight += 1;
        Some(class.method)
    }

    /// `time` is what the get added to the time in which the connection was busy.
    pub fn ended(&mut self, length: usize, time: Option<Nanos>) {
        let Some(class) = self.classes.get_mut(length.ilog2() as usize) else {
            return;
        };
        class.in_flight -= 1;
        let Some(time) = time.filter(|_| class.running == class.method) else {
            return;
        };
        if let Some(left) = class.warm_up.checked_sub(1) {
            class.warm_up = left;
            return;
        }
        let (gets, bytes, nanoseconds) = class.sample;
        class.sample = (
            gets + 1,
            bytes + length as u64,
            nanoseconds + time.min(1 << 36),
        );
        if class.sample.0 >= sample_gets(length) || class.has_lost_trial() {
            let (_, bytes, nanoseconds) = std::mem::take(&mut class.sample);
            class.judge(((nanoseconds << 20) / bytes).max(1), length, |method| {
                method.is_possible(length, self.single_copy, self.traffic)
            });
        }
    }
}

fn sample_gets(length: usize) -> usize {
    (SAMPLE_BYTES / length).clamp(1, SAMPLE_GETS)
}

/// Whether two costs differ by more than noise does.
fn is_far_above(cost: u64, other: u64) -> bool {
    cost > other + other / 2
}

impl Class {
    /// Whether the running method is on trial, and already so far behind that the rest is not needed.
    #[inline]
    fn has_lost_trial(&self) -> bool {
        let (gets, bytes, nanoseconds) = self.sample;
        let is_clearly_better =
            |&cost: &u64| cost != 0 && cost + cost / 4 < (nanoseconds << 20) / bytes;
        self.wait[self.running as usize] != 0
            && gets >= SHORTEST_TRIAL
            && (self.cost.iter().zip(METHODS))
                .any(|(cost, method)| method != self.running && is_clearly_better(cost))
    }

    /// Takes in a sample of the running method, and picks the next.
    fn judge(&mut self, sample: u64, length: usize, is_possible: impl Fn(Method) -> bool) {
        let (running, was_trial) = (self.running as usize, self.wait[self.running as usize] != 0);
        // Disturbances only ever add time, so a running estimate rises slowly.
        self.cost[running] = match self.cost[running] {
            old if old == 0 || was_trial => sample,
            old if sample < old => old - (old - sample) / 2,
            old => old + (sample.min(2 * old) - old) / 8,
        };
        let possible = || METHODS.into_iter().filter(|&method| is_possible(method));
        let best = possible()
            .filter(|&method| self.cost[method as usize] != 0)
            .min_by_key(|&method| self.cost[method as usize])
            .unwrap_or(self.running);
        let cost = self.cost[best as usize].max(1);
        let former = std::mem::replace(&mut self.best, best);
        if was_trial && best != former {
            // If it was close, the former best gets another try at once: its first sample was cold.
            if is_far_above(self.cost[former as usize], cost) {
                self.put_off(former, cost, length);
            }
            self.settled = cost;
        } else if !was_trial
            && (is_far_above(cost, self.settled) || is_far_above(self.settled, cost))
        {
            // A process has moved, so the other estimates are stale too.
            (self.settled, self.wait, self.losses) = (cost, [0; COUNT], [0; COUNT]);
        }
        self.wait = self.wait.map(|wait| wait.saturating_sub(1));
        if best != self.running {
            self.put_off(self.running, cost, length);
        }
        (self.wait[best as usize], self.losses[best as usize]) = (0, 0);
        self.method =
            match possible().find(|&method| method != best && self.wait[method as usize] == 0) {
                Some(due) => {
                    self.wait[due as usize] = 1;
                    due
                }
                None => best,
            };
    }

    /// Sets the wait of a method that has lost to the cost `best`.
    fn put_off(&mut self, method: Method, best: u64, length: usize) {
        let at = method as usize;
        // Bounded, since the sample may have been disturbed.
        // It may be the faster one, and no longer possible.
        let behind = RETRY * self.cost[at].min(4 * best).saturating_sub(best) / best;
        // A trial takes as long as this many samples, with its warm-up.
        let samples = 1 + method.warm_up(length).div_ceil(sample_gets(length)) as u64;
        let shortest = 2 << self.losses[at];
        self.wait[at] = (behind * samples.max(shortest)).max(RETRY / 8 * shortest);
        self.losses[at] = DOUBLINGS.min(self.losses[at] + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs gets with up to `window` in flight, and returns their methods.
    fn run(
        chooser: &mut Chooser,
        gets: usize,
        window: usize,
        single_copy: bool,
        fastest: Method,
    ) -> Vec<Method> {
        let (mut methods, mut ended) = (Vec::new(), 0);
        while ended < gets {
            let may_start = methods.len() < gets.min(ended + window);
            match may_start
                .then(|| chooser.start(1 << 16, single_copy))
                .flatten()
            {
                Some(method) => methods.push(method),
                None => {
                    chooser.ended(
                        1 << 16,
                        Some(1000 * (if methods[ended] == fastest { 5 } else { 9 })),
                    );
                    ended += 1;
                }
            }
        }
        methods
    }

    #[test]
    fn the_fastest_method_carries_most_gets_and_a_change_is_followed() {
        for window in [1, 16] {
            let mut chooser = Chooser::new(None, Traffic::OneWay);
            for fastest in [
                Method::Split,
                Method::Pipeline,
                Method::Read,
                Method::Stream,
                Method::Split,
            ] {
                run(&mut chooser, 3000, window, true, fastest);
                let methods = run(&mut chooser, 5000, window, true, fastest);
                assert!(
                    methods.iter().filter(|&&method| method == fastest).count() > 4750,
                    "{fastest:?}"
                );
            }
        }
    }

    #[test]
    fn methods_that_keep_losing_are_tried_rarely_but_still_tried() {
        let mut chooser = Chooser::new(None, Traffic::OneWay);
        run(&mut chooser, 50_000, 1, true, Method::Split);
        let methods = run(&mut chooser, 100_000, 1, true, Method::Split);
        for loser in [Method::Pipeline, Method::Stream, Method::Read] {
            let trials = methods
                .chunk_by(Method::eq)
                .filter(|run| run[0] == loser)
                .count();
            assert!((1..8).contains(&trials), "{loser:?}: {trials}");
        }
        let on_trial = methods.iter().filter(|&&method| method != Method::Split);
        assert!(on_trial.count() < methods.len() / RETRY as usize);
    }

    #[test]
    fn a_new_best_method_does_not_start_all_trials_again() {
        let (mut chooser, mut methods) = (Chooser::new(None, Traffic::OneWay), Vec::new());
        for _ in 0..2000 {
            let method = chooser.start(1 << 16, true).unwrap();
            let time = match method {
                Method::Split => 19_000,
                Method::Pipeline => 12_000,
                Method::Stream => 5500,
                Method::Read => 29_000,
            };
            chooser.ended(1 << 16, Some(time));
            methods.push(method);
        }
        methods.dedup();
        use Method::*;
        assert_eq!(methods[..5], [Split, Pipeline, Stream, Read, Stream]);
        assert!(!methods[5..].contains(&Pipeline), "{methods:?}");
    }

    #[test]
    fn a_pipeline_that_has_lost_narrowly_is_soon_tried_again() {
        let mut chooser = Chooser::new(None, Traffic::OneWay);
        let mut method = None;
        for get in 0..800 {
            method = chooser.start(1 << 16, true);
            let time = match method.unwrap() {
                Method::Pipeline if get < 200 => 4600,
                Method::Pipeline => 3300,
                Method::Split => 4500,
                _ => 7000,
            };
            chooser.ended(1 << 16, Some(time));
        }
        assert_eq!(method, Some(Method::Pipeline));
    }

    #[test]
    fn the_timed_get_of_a_trial_does_not_overlap_its_warm_up() {
        let (mut chooser, length) = (Chooser::new(None, Traffic::OneWay), SAMPLE_BYTES);
        while chooser.start(length, true) == Some(Method::Split) {
            chooser.ended(length, Some(200_000));
        }
        assert_eq!(chooser.start(length, true), None);
        chooser.ended(length, Some(900_000));
        assert_eq!(chooser.start(length, true), Some(Method::Pipeline));
    }

    #[test]
    fn a_pipeline_is_not_judged_by_its_first_turns_of_the_slots() {
        let (mut chooser, mut in_a_row) = (Chooser::new(None, Traffic::OneWay), 0);
        for _ in 0..500 {
            let is_pipeline = chooser.start(1 << 16, true) == Some(Method::Pipeline);
            in_a_row = if is_pipeline { in_a_row + 1 } else { 0 };
            let time = match in_a_row {
                0 => 5000,
                1..48 => 6500,
                _ => 3500,
            };
            chooser.ended(1 << 16, Some(time));
        }
        assert!(in_a_row > 100, "{in_a_row}");
    }

    #[test]
    fn the_fastest_method_may_become_impossible_while_it_runs() {
        let mut chooser = Chooser::new(None, Traffic::OneWay);
        run(&mut chooser, 200, 1, true, Method::Split);
        for _ in 0..SAMPLE_GETS {
            assert_eq!(chooser.start(1 << 16, true), Some(Method::Split));
        }
        chooser.start(1 << 20, false);
        (0..SAMPLE_GETS).for_each(|_| chooser.ended(1 << 16, Some(5000)));
        let next = chooser.start(1 << 16, false);
        assert!(matches!(next, Some(Method::Pipeline | Method::Stream)));
    }

    #[test]
    fn two_way_traffic_is_never_split() {
        let mut chooser = Chooser::new(None, Traffic::TwoWay);
        let methods = run(&mut chooser, 2000, 1, true, Method::Split);
        assert!(methods[0] == Method::Read && !methods.contains(&Method::Split));
    }

    #[test]
    fn a_get_always_starts_when_none_is_in_flight() {
        let mut chooser = Chooser::new(None, Traffic::OneWay);
        for round in 0..5000 {
            let length = (1 << 20) + round * round % 7 / 4 * (512 << 10);
            assert!(chooser.start(length, true).is_some(), "round {round}");
            chooser.ended(length, Some(1000 * (50 + round as u64 % 40)));
        }
    }

    #[test]
    fn without_single_copy_only_pipelines_are_chosen() {
        for fixed in [None, Some(Method::Split), Some(Method::Read)] {
            let mut chooser = Chooser::new(fixed, Traffic::OneWay);
            run(&mut chooser, 200, 4, true, Method::Split);
            let methods = run(&mut chooser, 2000, 4, false, Method::Split);
            assert!(
                methods
                    .iter()
                    .all(|method| matches!(method, Method::Pipeline | Method::Stream))
            );
        }
    }
}
