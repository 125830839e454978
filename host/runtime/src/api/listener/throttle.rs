//! Limits how fast passwords can be tried, from one host and from all together. Only wrong ones
//! count, and they are forgotten at the same rate, so nobody is locked out once the guessing stops.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

/// What a wrong password adds to its host's debt.
const HOST_COST: Duration = Duration::from_millis(250);
/// What it adds to the debt of all hosts.
const COMMON_COST: Duration = Duration::from_millis(50);
/// No password is checked while either debt is greater than this.
const CREDIT: Duration = Duration::from_secs(1);

/// Debts run down with the clock, so each is kept as the time at which it is paid.
#[derive(Default)]
pub struct Throttle {
    hosts: HashMap<IpAddr, Duration>,
    common: Duration,
}

impl Throttle {
    pub fn allows(&self, host: IpAddr, now: Duration) -> bool {
        let paid = self.hosts.get(&host).copied().unwrap_or_default();
        paid.max(self.common) <= now + CREDIT
    }

    pub fn charge(&mut self, host: IpAddr, now: Duration) {
        self.hosts.retain(|_, paid| *paid > now);
        *self.hosts.entry(host).or_insert(now) += HOST_COST;
        self.common = self.common.max(now) + COMMON_COST;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many guesses get through in a minute, if the hosts take turns every millisecond.
    fn guesses(throttle: &mut Throttle, hosts: u32) -> usize {
        let guess = |&step: &u32| {
            let now = Duration::from_millis(step.into());
            let host = IpAddr::from((step % hosts).to_be_bytes());
            let is_allowed = throttle.allows(host, now);
            if is_allowed {
                throttle.charge(host, now);
            }
            is_allowed
        };
        (0..60_000).filter(guess).count()
    }

    #[test]
    fn one_host_gets_four_guesses_a_second_and_does_not_delay_another() {
        let mut throttle = Throttle::default();
        assert_eq!(guesses(&mut throttle, 1), 4 * 61);
        let end = Duration::from_secs(60);
        assert!(throttle.allows([10, 0, 0, 1].into(), end));
        assert!(throttle.allows([0; 4].into(), end + HOST_COST));
    }

    #[test]
    fn any_number_of_hosts_get_twenty_guesses_a_second_and_are_forgotten() {
        let mut throttle = Throttle::default();
        assert_eq!(guesses(&mut throttle, 60_000), 20 * 61);
        assert!(throttle.hosts.len() <= 20);
    }
}
