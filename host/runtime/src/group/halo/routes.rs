//! A plan's routes, for people to read, and its counters.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::wiring::{Blueprint, Wiring};
use crate::Result;
use crate::plugin::SELF_LANE;

/// How a neighbour's data gets here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HaloMethod {
    /// The application reads the neighbour's send buffer.
    InPlace,
    /// One copy from a mapping of the neighbour's send buffer.
    Copy,
    /// The neighbour puts it into the receive buffer, with a signal.
    Put,
    /// The same, through pinned host memory on this side.
    Staged,
}

impl HaloMethod {
    /// Its name in reports.
    pub const fn name(self) -> &'static str {
        match self {
            Self::InPlace => "in_place",
            Self::Copy => "copy",
            Self::Put => "put",
            Self::Staged => "staged",
        }
    }
}

/// The route between this rank and one neighbour.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HaloRoute {
    /// The neighbour.
    pub rank: usize,
    /// How its data gets here.
    pub method: HaloMethod,
    /// The lanes that carry it.
    pub lanes: Vec<String>,
    /// Why it is not mapped. Empty if it is.
    pub note: String,
}

/// What a halo plan does in a round.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HaloReport {
    /// By ascending rank.
    pub routes: Vec<HaloRoute>,
    /// Why the host waits in each round. `None` if only the stream does, which is certain once the
    /// first round has started.
    pub blocking: Option<String>,
}

pub enum Choice {
    /// With its place among the mapped links.
    Mapped(usize),
    /// With the reason. It is staged if the buffers are on a device that the NIC does not reach.
    Put { why: String, is_staged: bool },
}

/// The lane through which a mapped neighbour's data is read.
fn mapping_lane(plan: &Blueprint, wiring: &Wiring, rank: usize) -> String {
    let mut sharings = plan.team.comm.context.detector().sharings.iter();
    let sharing = match &wiring.device {
        _ if rank == plan.team.comm.rank => None,
        Some(device) => device.resident.sharing.as_ref(),
        None => sharings.find(|sharing| sharing.is_for_host()),
    };
    sharing.map_or(SELF_LANE, |sharing| sharing.lane()).into()
}

/// The lane that copies between a device plan's buffers and the host.
fn staging_lane(plan: &Blueprint, wiring: &Wiring) -> Option<String> {
    let copiers = &plan.team.comm.context.detector().copiers;
    let accepting = wiring.device.as_ref()?.resident.copiers.iter();
    let mut plugins = accepting.map(|&index| &copiers[index].plugin);
    let plugin = plugins.find(|plugin| !plugin.needs_attachment())?;
    Some(plugin.info.lane.as_str().into())
}

pub fn report(plan: &Blueprint, wiring: &Wiring) -> Result<HaloReport> {
    let on_host = wiring.device.is_none();
    let route = |(&(rank, _), choice): (&(usize, _), &Choice)| {
        let (method, lanes, note) = match choice {
            Choice::Mapped(_) => {
                let method = match plan.in_place && on_host {
                    true => HaloMethod::InPlace,
                    false => HaloMethod::Copy,
                };
                (
                    method,
                    vec![mapping_lane(plan, wiring, rank)],
                    String::new(),
                )
            }
            Choice::Put { why, is_staged } => {
                let mut control = plan.team.comm.lock();
                let endpoint = control.endpoint(plan.team.comm.group, rank)?;
                // A neighbour that has gone has no lanes.
                let routes = control.worker.routes(endpoint).into_iter();
                let carriers = routes.flat_map(|report| report.routes).take(1);
                let lanes = (staging_lane(plan, wiring)
                    .filter(|_| *is_staged)
                    .into_iter())
                .chain(carriers.flat_map(|route| route.lanes));
                let method = match is_staged {
                    true => HaloMethod::Staged,
                    false => HaloMethod::Put,
                };
                (method, lanes.collect(), why.clone())
            }
        };
        Ok(HaloRoute {
            rank,
            method,
            lanes,
            note,
        })
    };
    let routes = plan.pattern.neighbours.iter().zip(&wiring.choices);
    Ok(HaloReport {
        routes: routes.map(route).collect::<Result<_>>()?,
        blocking: match &wiring.device {
            Some(device) => device.refusal().map(Into::into),
            None => Some("the buffers are in host memory".into()),
        },
    })
}

/// The counters that a round adds to, each with its number of items. The worker counts the puts.
#[derive(Default)]
pub struct Meter(Vec<(Arc<AtomicU64>, u64)>);

impl Meter {
    pub fn new(plan: &Blueprint, wiring: &Wiring) -> Self {
        let mut meter = Self::default();
        let mut add = |name: &str, items: usize| {
            let counter = plan.team.comm.context.detector().counters.get(name);
            match (meter.0.iter_mut()).find(|known| Arc::ptr_eq(&known.0, &counter)) {
                Some(known) => known.1 += items as u64,
                None => meter.0.push((counter, items as u64)),
            }
        };
        for ((rank, spans), choice) in plan.pattern.neighbours.iter().zip(&wiring.choices) {
            let items = spans.receives.iter().map(|span| span.count).sum();
            let lane = match choice {
                Choice::Mapped(_) => {
                    add("received.halo_mapped.bytes", items);
                    Some(mapping_lane(plan, wiring, *rank))
                }
                Choice::Put { is_staged, .. } => staging_lane(plan, wiring).filter(|_| *is_staged),
            };
            lane.inspect(|lane| add(&format!("lane.{lane}.bytes"), items));
        }
        meter
    }

    #[inline]
    pub fn count(&self, item_size: usize) {
        for (counter, items) in &self.0 {
            // Counters order nothing.
            counter.fetch_add(items * item_size as u64, Ordering::Relaxed);
        }
    }
}
