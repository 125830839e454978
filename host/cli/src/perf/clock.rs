//! Timing of one round. Like `ucx_perftest`, it reads the CPU's counter once in each iteration and
//! stores one sample, so that the two tools carry the same overhead.

use std::time::{Duration, Instant};

/// Samples are spread over the whole round. A prime, so that they do not beat with a window.
const SAMPLES: usize = 2039;

#[inline]
fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, which touches no memory.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(target_arch = "aarch64")]
    {
        let count: u64;
        // SAFETY: Linux lets every process read this register.
        unsafe { std::arch::asm!("mrs {}, cntvct_el0", out(reg) count, options(nomem, nostack)) };
        count
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
    }
}

pub struct Clock {
    started: (Instant, u64),
    last: u64,
    samples: Vec<u64>,
    /// The next sample's index and its step, with 48 bits of fraction.
    position: u64,
    step: u64,
}

/// The times of a round, and of single iterations in it.
pub struct Timing {
    pub total: Duration,
    pub p50_s: f64,
    pub p99_s: f64,
}

impl Clock {
    pub fn start(iterations: u64) -> Self {
        let samples = vec![0; iterations.clamp(1, SAMPLES as u64) as usize];
        let step = ((samples.len() as u64) << 48) / iterations.max(1);
        let started = (Instant::now(), ticks());
        Self {
            started,
            last: started.1,
            samples,
            position: 0,
            step,
        }
    }

    /// Ends an iteration.
    #[inline]
    pub fn tick(&mut self) {
        let now = ticks();
        if let Some(sample) = self.samples.get_mut((self.position >> 48) as usize) {
            *sample = now.saturating_sub(self.last);
        }
        (self.last, self.position) = (now, self.position + self.step);
    }

    pub fn stop(mut self) -> Timing {
        let (ticks, total) = (
            ticks().saturating_sub(self.started.1),
            self.started.0.elapsed(),
        );
        let tick_s = total.as_secs_f64() / ticks.max(1) as f64;
        self.samples.sort_unstable();
        let percentile =
            |rank: usize| self.samples[self.samples.len() * rank / 100] as f64 * tick_s;
        Timing {
            total,
            p50_s: percentile(50),
            p99_s: percentile(99),
        }
    }
}
