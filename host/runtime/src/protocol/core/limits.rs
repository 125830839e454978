//! What the settings allow one worker, and the refusals past that. `docs/limits.md` lists them.

use super::Core;
use crate::config::Settings;
use crate::memory::reserve::shortage;
use crate::protocol::Halt;
use crate::{Error, ErrorKind, Result};

/// The tables number their entries in 32 bits, and closing an endpoint must always find room.
const MOST_ENTRIES: i64 = 1 << 31;

pub struct Limits {
    pub eager: Option<u64>,
    pub staging: usize,
    pub strict: bool,
    pub halt: Option<Halt>,
    endpoints: usize,
    requests: usize,
    /// The lower of that and the number that there is known to be memory for.
    admitted: usize,
}

impl Limits {
    pub fn new(settings: &Settings) -> Self {
        let count = |name| settings.integer(name).min(MOST_ENTRIES) as usize;
        Self {
            eager: settings.optional_size("eager_limit"),
            staging: settings.size("staging_size").clamp(4 << 10, 1 << 30) as usize,
            strict: settings.flag("strict_routes"),
            halt: None,
            endpoints: count("endpoint_limit"),
            requests: count("request_limit"),
            admitted: 0,
        }
    }

    pub fn admit_nothing(&mut self) {
        (self.endpoints, self.requests) = (0, 0);
    }

    pub(super) fn admit_requests(&mut self, count: usize) {
        self.admitted = self.requests.min(count);
    }
}

impl Core {
    /// Why this engine has taken another's place, if it has.
    #[inline]
    pub fn halt(&self) -> Option<Halt> {
        self.limits.halt
    }

    /// Whether one more request needs `check_request_limit`.
    #[inline]
    pub(in crate::protocol) fn is_at_request_limit(&self) -> bool {
        self.requests.len() >= self.limits.admitted
    }

    /// Before a send, receive, put, get or atomic that has to wait.
    #[inline]
    pub(in crate::protocol) fn check_request_limit(&mut self) -> Result<()> {
        if !self.is_at_request_limit() {
            return Ok(());
        }
        self.admit_more_requests()
    }

    #[cold]
    fn admit_more_requests(&mut self) -> Result<()> {
        const REMEDY: &str = "take the results of some";
        if self.requests.len() >= self.limits.requests {
            return Err(self.refusal("request", REMEDY));
        }
        let has_room = self.has_room_for_request();
        has_room
            .then_some(())
            .ok_or_else(|| shortage("add to this worker's requests", REMEDY))
    }

    pub(in crate::protocol) fn check_endpoint_limit(&mut self, count: usize) -> Result<()> {
        if count < self.limits.endpoints {
            return self.check_room_for_object("add an endpoint");
        }
        Err(self.refusal("endpoint", "close some"))
    }

    #[cold]
    fn refusal(&self, what: &str, remedy: &str) -> Error {
        if let Some(halt) = self.halt() {
            return halt.error();
        }
        let limit = self.devices.settings.describe(&format!("{what}_limit"));
        let message =
            format!("this worker has as many {what}s as {limit} allows; {remedy}, or raise that");
        Error::new(ErrorKind::Limit, message)
    }
}
