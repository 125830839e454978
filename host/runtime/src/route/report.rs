//! The routes to a peer, for people to read.

use memlane_plugin_api::abi::{MEMORY_HOST_ACCESSIBLE, MEMORY_MANAGED, TRANSPORT_DEVICE_MEMORY};

use super::{Lane, Path, Thresholds};
use crate::memory::allocation::HOST_KIND;
use crate::memory::devices::Devices;

/// How a message's payload travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// With its envelope.
    Eager,
    /// After the match, read from the sender's buffer by the lane.
    RendezvousGet,
    /// After the match, copied through a mapping of one side's buffer in the other.
    RendezvousMapped,
    /// After the match, sent in pieces; device memory is staged through the host.
    RendezvousStream,
}

impl Protocol {
    /// Its name in counters and reports.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Eager => "eager",
            Self::RendezvousGet => "rendezvous_get",
            Self::RendezvousMapped => "rendezvous_mapped",
            Self::RendezvousStream => "rendezvous_stream",
        }
    }
}

/// The first choice for a range of sizes, between contiguous buffers of one kind.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Route {
    /// The kind of memory.
    pub kind: String,
    /// The shortest message that takes it.
    pub min_size: usize,
    /// The longest, if there is a limit.
    pub max_size: Option<usize>,
    /// How the payload travels.
    pub protocol: Protocol,
    /// The lanes that carry the payload.
    pub lanes: Vec<String>,
}

/// The routes to one peer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RouteReport {
    /// By kind, then by size.
    pub routes: Vec<Route>,
    /// Why other lanes and methods are not used.
    pub notes: Vec<String>,
}

/// From `smallest_kept` on, the first rail's registrations of host memory are kept.
pub fn report(
    lanes: &[Lane],
    envelopes: Path,
    rails: &[Path],
    thresholds: Thresholds,
    same_node: bool,
    smallest_kept: u64,
    devices: &Devices,
) -> RouteReport {
    let envelope_lane = lanes[envelopes.lane].label();
    let rail_labels: Vec<String> = rails.iter().map(|rail| lanes[rail.lane].label()).collect();
    let mut routes = Vec::new();
    let mut add = |kind: &str,
                   end: usize,
                   small: Option<Vec<String>>,
                   large: Option<(Protocol, Vec<String>)>| {
        let (min_size, max_size) = (if small.is_some() { end } else { 0 }, Some(end - 1));
        routes.extend(small.map(|lanes| Route {
            kind: kind.into(),
            min_size: 0,
            max_size,
            protocol: Protocol::Eager,
            lanes,
        }));
        routes.extend(large.map(|(protocol, lanes)| Route {
            kind: kind.into(),
            min_size,
            max_size: None,
            protocol,
            lanes,
        }));
    };
    let on_host = match rails {
        [] => (Protocol::RendezvousStream, vec![envelope_lane.clone()]),
        _ => (Protocol::RendezvousGet, rail_labels.clone()),
    };
    add(
        HOST_KIND,
        thresholds.eager_end,
        Some(vec![envelope_lane.clone()]),
        Some(on_host.clone()),
    );

    let noted = lanes.iter().filter(|lane| {
        lane.name() == lanes[envelopes.lane].name() && !lane.info.note.as_str().is_empty()
    });
    let mut notes: Vec<_> = noted
        .map(|lane| format!("{}: {}", lane.label(), lane.info.note.as_str()))
        .collect();
    if thresholds.whole_end < thresholds.eager_end {
        notes.push(format!(
            "a buffer that is in a memory handle, or is not contiguous, takes a rendezvous from {} bytes",
            thresholds.whole_end
        ));
    }
    let direct = rails
        .iter()
        .any(|rail| lanes[rail.lane].has(TRANSPORT_DEVICE_MEMORY));
    for (plugin, kind) in devices
        .memories
        .iter()
        .flat_map(|plugin| plugin.kinds.iter().map(move |kind| (plugin, kind)))
    {
        let name = kind.name.as_str();
        if kind.flags & MEMORY_HOST_ACCESSIBLE != 0 {
            add(
                name,
                thresholds.eager_end,
                Some(vec![envelope_lane.clone()]),
                Some(on_host.clone()),
            );
            continue;
        }
        let sample = memlane_plugin_api::Region {
            kind: kind.name,
            flags: kind.flags,
            ..Default::default()
        };
        let staged = |attaching: bool| {
            let copiers = devices
                .copiers
                .iter()
                .filter(|copier| copier.allowed && copier.plugin.accepts(&sample));
            let copiers: Vec<_> = copiers
                .filter(|copier| attaching || !copier.plugin.needs_attachment())
                .map(|copier| copier.plugin.info.lane.as_str().to_owned())
                .collect();
            (!copiers.is_empty()).then(|| [copiers, vec![envelope_lane.clone()]].concat())
        };
        let fixed = kind.flags & MEMORY_MANAGED == 0;
        let sharing = devices
            .sharings
            .iter()
            .find(|sharing| sharing.plugin_name() == plugin.name() && !sharing.is_for_host());
        let large = match sharing {
            Some(sharing) if fixed && same_node => {
                Some((Protocol::RendezvousMapped, vec![sharing.lane().to_owned()]))
            }
            _ if fixed && direct => Some((Protocol::RendezvousGet, rail_labels.clone())),
            _ => {
                let why = match (fixed, same_node) {
                    (false, _) => "it can be neither exported nor registered",
                    (true, true) => "no allowed lane can map it in the peer",
                    (true, false) => {
                        "the peer is on another node, and no lane to it can read device memory"
                    }
                };
                notes.push(format!("{name} memory can only be staged: {why}"));
                staged(false).map(|lanes| (Protocol::RendezvousStream, lanes))
            }
        };
        let may_be_mapped = sharing.is_some() && fixed && same_node;
        add(
            name,
            devices.eager_end(thresholds.whole_end, may_be_mapped),
            staged(false).and(staged(true)),
            large,
        );
    }
    let copied_end = rails.first().map_or(0, |rail| {
        lanes[rail.lane].smallest_registered().min(smallest_kept) as usize
    });
    if copied_end > thresholds.eager_end {
        // Host memory's rendezvous is the second route.
        let copied = Route {
            max_size: Some(copied_end - 1),
            protocol: Protocol::RendezvousStream,
            lanes: vec![envelope_lane],
            ..routes[1].clone()
        };
        routes[1].min_size = copied_end;
        routes.insert(1, copied);
        notes.push(format!("host memory under {copied_end} bytes is copied, which costs less than registering it; in a memory handle, it is not"));
    }
    RouteReport { routes, notes }
}
