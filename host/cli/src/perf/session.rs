//! The two sides' conversation. The client leads, and the server mirrors each of its steps.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};
use memlane::{Address, Endpoint, Worker};

use super::clock::Timing;
use super::control::{Control, Line, out_of_turn};
use super::halo::Exchange;
use super::one_sided::Keys;
use super::payload::Payload;
use super::plan::{Memory, Plan, Test};
use super::report::Measurement;
use super::round::Round;

/// The defaults of `ucx_perftest`. Here they are upper limits, for tests that would take long.
const MAX_ITERATIONS: u64 = 1_000_000;
const MAX_WARM_UP: u64 = 10_000;

/// How the model of an emulator's device starts.
const EMULATED: &str = "Emulated";

/// How long to run each plan.
#[derive(Clone, Copy)]
pub struct Length {
    pub iterations: Option<u64>,
    pub warm_up: Option<u64>,
    /// What to aim for when no count is given.
    pub time: Duration,
}

pub struct Session<'a> {
    control: &'a mut Control,
    worker: &'a mut Worker,
    peer: Endpoint,
    is_client: bool,
}

/// What one side holds for one plan.
struct Stage {
    plan: Plan,
    outgoing: Payload,
    incoming: Payload,
    keys: Option<Keys>,
    halo: Option<Exchange>,
    emulated: bool,
    iterations: u64,
}

impl<'a> Session<'a> {
    pub fn open(control: &'a mut Control, worker: &'a mut Worker, is_client: bool) -> Result<Self> {
        control.send(&Line::Hello {
            address: worker.address().as_bytes().into(),
        })?;
        let Line::Hello { address } = control.receive(worker)? else {
            return Err(out_of_turn());
        };
        let peer = worker.connect(&Address::from_bytes(&address)?)?;
        worker.establish(peer)?;
        Ok(Self {
            control,
            worker,
            peer,
            is_client,
        })
    }

    /// The server's whole part.
    pub fn serve(mut self) -> Result<()> {
        let mut stage = None;
        loop {
            stage = match (self.control.receive(self.worker)?, stage) {
                (Line::Plan(plan), None) => Some(self.set_up(plan)?),
                (Line::Run { iterations }, Some(mut stage)) => {
                    let (_, moved) = self.round(&mut stage, iterations)?;
                    self.control.send(&Line::Moved(moved))?;
                    Some(stage)
                }
                (Line::Release, Some(mut stage)) => {
                    stage.keys = None;
                    self.free(stage)?;
                    self.control.send(&Line::Release)?;
                    None
                }
                (Line::Goodbye, None) => return self.control.send(&Line::Goodbye),
                _ => return Err(out_of_turn()),
            }
        }
    }

    pub fn measure(&mut self, plan: Plan, length: Length) -> Result<Measurement> {
        self.control.send(&Line::Plan(plan.clone()))?;
        let mut stage = self.set_up(plan.clone())?;
        let iterations = match length.iterations {
            Some(iterations) => iterations,
            None => self.iterations_for(&mut stage, length.time)?,
        };
        // As in `ucx_perftest`, the warm-up is at most a tenth of the run.
        let warm_up = length
            .warm_up
            .unwrap_or(MAX_WARM_UP)
            .min(iterations.div_ceil(10));
        if warm_up > 0 {
            self.lead(&mut stage, warm_up)?;
        }
        let (timing, moved) = self.lead(&mut stage, iterations)?;
        let mut measurement = Measurement::new(&plan, iterations, &timing, &moved, stage.emulated);
        if plan.size == 0 {
            // No lane counts a byte then, and the envelopes take the first route.
            let routes = self.worker.routes(self.peer)?.routes;
            measurement.lanes = routes
                .into_iter()
                .take(1)
                .flat_map(|route| route.lanes)
                .collect();
        }
        measurement.emulated |= self.any_is_emulated(&measurement.lanes);
        stage.keys = None;
        self.control.send(&Line::Release)?;
        let Line::Release = self.control.receive(self.worker)? else {
            return Err(out_of_turn());
        };
        self.free(stage)?;
        Ok(measurement)
    }

    pub fn close(self) -> Result<()> {
        self.control.send(&Line::Goodbye)?;
        self.control.receive(self.worker).map(drop)
    }

    /// Runs longer and longer rounds until one tells how many iterations fill `time`.
    fn iterations_for(&mut self, stage: &mut Stage, time: Duration) -> Result<u64> {
        self.lead(stage, 1)?;
        let mut iterations = 2;
        loop {
            let took = self.lead(stage, iterations)?.0.total;
            if took >= time / 10 || iterations >= MAX_ITERATIONS / 10 {
                let fitting = iterations as f64 * time.div_duration_f64(took);
                return Ok((fitting as u64).clamp(iterations, MAX_ITERATIONS));
            }
            iterations *= 4;
        }
    }

    /// A round on both sides, and what it added to both sides' counters.
    fn lead(
        &mut self,
        stage: &mut Stage,
        iterations: u64,
    ) -> Result<(Timing, BTreeMap<String, u64>)> {
        self.control.send(&Line::Run { iterations })?;
        let (timing, mut moved) = self.round(stage, iterations)?;
        let Line::Moved(theirs) = self.control.receive(self.worker)? else {
            return Err(out_of_turn());
        };
        for (name, amount) in theirs {
            let sum = moved.entry(name).or_default();
            *sum = sum.saturating_add(amount);
        }
        Ok((timing, moved))
    }

    fn round(
        &mut self,
        stage: &mut Stage,
        iterations: u64,
    ) -> Result<(Timing, BTreeMap<String, u64>)> {
        let first = stage.iterations;
        let Some(end) = first.checked_add(iterations) else {
            bail!("{iterations} iterations are too many");
        };
        stage.iterations = end;
        let before = self.counters(stage);
        let mut round = Round {
            worker: self.worker,
            peer: self.peer,
            is_client: self.is_client,
            plan: &stage.plan,
            outgoing: &mut stage.outgoing,
            incoming: &mut stage.incoming,
            numbers: first..end,
        };
        let timing = round.run(stage.keys.as_ref(), stage.halo.as_mut())?;
        let mut moved = self.counters(stage);
        moved.retain(|name, count| {
            *count = count.saturating_sub(before.get(name).copied().unwrap_or(0));
            *count > 0
        });
        Ok((timing, moved))
    }

    fn counters(&mut self, stage: &Stage) -> BTreeMap<String, u64> {
        match &stage.halo {
            Some(halo) => halo.group.counters(),
            None => self.worker.counters(),
        }
    }

    fn set_up(&mut self, plan: Plan) -> Result<Stage> {
        plan.check()?;
        let halo = (plan.test == Test::Halo)
            .then(|| Exchange::new(self.control, self.worker, &plan, self.is_client))
            .transpose()?;
        // A halo plan has its own buffers.
        let size = if halo.is_some() { 0 } else { plan.size };
        let mut payload =
            |memory| Payload::new(self.worker, memory, plan.buffers, size, plan.slots());
        let (mut outgoing, mut incoming) =
            (payload(&plan.send_memory)?, payload(&plan.receive_memory)?);
        let mut keys = Vec::new();
        if plan.test.is_one_sided() {
            incoming.write_with(0, |bytes| bytes.fill(0))?;
            for payload in [&mut outgoing, &mut incoming] {
                let handle = payload.handle(self.worker)?;
                keys.push(self.worker.pack_key(handle)?);
            }
        }
        let here =
            self.is_emulated(&plan.send_memory)? || self.is_emulated(&plan.receive_memory)?;
        self.control.send(&Line::Ready {
            keys,
            emulated: here,
        })?;
        let Line::Ready { keys, emulated } = self.control.receive(self.worker)? else {
            return Err(out_of_turn());
        };
        let keys = match (&keys[..], plan.test.is_one_sided()) {
            ([], false) => None,
            ([outgoing, incoming], true) => Some(Keys {
                outgoing: self.worker.unpack_key(self.peer, outgoing)?,
                incoming: self.worker.unpack_key(self.peer, incoming)?,
            }),
            _ => return Err(out_of_turn()),
        };
        Ok(Stage {
            plan,
            outgoing,
            incoming,
            keys,
            halo,
            emulated: here || emulated,
            iterations: 0,
        })
    }

    fn is_emulated(&self, memory: &Memory) -> Result<bool> {
        let devices = self.worker.context().devices(&memory.kind)?;
        Ok(devices
            .iter()
            .any(|device| device.name.starts_with(EMULATED)))
    }

    /// Takes lanes as counters name them: `LANE` or `LANE/DEVICE`.
    fn any_is_emulated(&self, used: &[String]) -> bool {
        let mut lanes = self.worker.lanes();
        lanes.retain(|lane| lane.model.starts_with(EMULATED));
        used.iter().any(|label| {
            let (name, device) = label.split_once('/').unwrap_or((label, ""));
            (lanes.iter()).any(|lane| lane.name == name && lane.device == device)
        })
    }

    fn free(&mut self, stage: Stage) -> Result<()> {
        stage.outgoing.free(self.worker)?;
        stage.incoming.free(self.worker)
    }
}
