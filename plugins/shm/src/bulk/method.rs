//! Which way two busy cores share a get. That differs by machine, size and placement, so each size
//! class times both ways on the real traffic, keeps to the faster, and tries the other now and then.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    /// The owner copies into its slots, and the getter out of them.
    Pipeline,
    /// Each side moves half with one kernel copy.
    Split,
}

/// Below this, the fixed cost of a kernel copy decides.
const SMALLEST_SPLIT: usize = 128 << 10;
/// A trial is this many gets in a row, since neighbours of another method blur the timing.
const TRIAL: u32 = 4;
const GETS_BETWEEN_TRIALS: u32 = 256;

#[derive(Clone, Copy, Default)]
struct Class {
    gets: u32,
    /// Nanoseconds for a MiB, by method. Zero until measured.
    cost: [u64; 2],
}

pub struct Chooser {
    fixed: Option<Method>,
    /// By the logarithm of the length.
    classes: [Class; 32],
}

impl Chooser {
    pub fn new(fixed: Option<Method>) -> Self {
        Self {
            fixed,
            classes: Default::default(),
        }
    }

    /// Whether gets of this length are worth timing.
    pub fn measures(&self, length: usize) -> bool {
        self.fixed.is_none() && length >= SMALLEST_SPLIT
    }

    pub fn choose(&mut self, length: usize) -> Method {
        if !self.measures(length) {
            return self.fixed.unwrap_or(Method::Pipeline);
        }
        let class = &mut self.classes[length.ilog2() as usize];
        class.gets = class.gets.wrapping_add(1);
        let [pipeline, split] = class.cost;
        // The first trials come soon, because the first gets are slow whatever their method.
        let period = if class.gets < 8 * TRIAL {
            2 * TRIAL
        } else {
            GETS_BETWEEN_TRIALS
        };
        let is_trial = class.gets % period >= period - TRIAL;
        if (split != 0 && split < pipeline) != is_trial {
            Method::Split
        } else {
            Method::Pipeline
        }
    }

    /// Disturbances only ever add time, so the estimate falls quickly and rises slowly.
    pub fn record(&mut self, length: usize, method: Method, time: Duration) {
        let cost = &mut self.classes[length.ilog2() as usize].cost[method as usize];
        let sample = ((time.as_nanos() << 20) / length as u128).clamp(1, u32::MAX.into()) as u64;
        *cost = match *cost {
            old if old == 0 || sample < old / 2 => sample,
            old if sample < old => (old + sample) / 2,
            old => old + (sample.min(2 * old) - old) / 4,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_faster_method_carries_most_gets_and_a_change_is_followed() {
        let mut chooser = Chooser::new(None);
        for faster in [Method::Split, Method::Pipeline, Method::Split] {
            let mut run = |gets| {
                let methods = (0..gets).map(|_| {
                    let method = chooser.choose(1 << 20);
                    chooser.record(
                        1 << 20,
                        method,
                        Duration::from_micros(if method == faster { 60 } else { 80 }),
                    );
                    method
                });
                methods.filter(|&method| method == faster).count()
            };
            run(600);
            assert!(run(1000) > 950);
        }
    }
}
