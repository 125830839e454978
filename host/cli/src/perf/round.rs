//! One timed round of a test. The client's clock runs from the server's word that it is ready to
//! its word that it has everything, so nothing that still lies in a buffer counts as delivered.

use std::ops::Range;

use anyhow::Result;
use memlane::{Endpoint, Filter, Worker};

use super::clock::{Clock, Timing};
use super::halo::Exchange;
use super::messages::{Active, Tagged};
use super::one_sided::Keys;
use super::payload::Payload;
use super::plan::{Plan, Test};

const TURN: u64 = 1;

pub struct Round<'a> {
    pub worker: &'a mut Worker,
    pub peer: Endpoint,
    pub is_client: bool,
    pub plan: &'a Plan,
    pub outgoing: &'a mut Payload,
    pub incoming: &'a mut Payload,
    /// The iterations. Their numbers go on from the plan's previous round.
    pub numbers: Range<u64>,
}

impl Round<'_> {
    pub fn run(&mut self, keys: Option<&Keys>, halo: Option<&mut Exchange>) -> Result<Timing> {
        let (test, peer) = (self.plan.test, self.peer);
        let in_place = !self.plan.verify && self.incoming.is_on_host();
        let active = matches!(test, Test::UcpAmLat | Test::UcpAmBw)
            .then(|| Active::new(self.worker, peer, in_place));
        self.await_server()?;
        let mut clock = Clock::start(self.numbers.end - self.numbers.start);
        match (test, keys, active, halo) {
            (.., Some(halo)) => halo.run(self.numbers.clone(), &mut clock),
            (_, Some(keys), ..) => self.access(keys, &mut clock),
            (_, _, Some(active), _) => self.pass(active, &mut clock),
            (Test::TagSyncLat | Test::TagSyncBw, ..) => self.pass(Tagged::<true>(peer), &mut clock),
            _ => self.pass(Tagged::<false>(peer), &mut clock),
        }?;
        // A flush has told the client of a one-sided test already.
        if keys.is_none() && !test.is_round_trip() {
            self.await_server()?;
        }
        let timing = clock.stop();
        // The server makes progress until the client is done.
        if self.is_client {
            self.pass_turn()
        } else {
            self.await_turn()
        }?;
        Ok(timing)
    }

    fn await_server(&mut self) -> Result<()> {
        if self.is_client {
            self.await_turn()
        } else {
            self.pass_turn()
        }
    }

    pub fn pass_turn(&mut self) -> Result<()> {
        Ok(self.worker.send(self.peer, TURN, &[])?)
    }

    pub fn await_turn(&mut self) -> Result<()> {
        self.worker
            .receive(Filter::tag(TURN).source(self.peer), &mut [])?;
        Ok(())
    }
}
