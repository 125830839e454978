//! A plan's buffers and routes for one capacity, and the four control messages in which neighbours
//! agree on them: what each exports, whether each could map the other's, and failing that where to
//! put, and whether a NIC reaches both devices.
//!
//! Growing makes a new wiring. A rank sends its exports only when it has finished with the old one,
//! so that is freed once every neighbour's have come.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};

use super::device::Device;
use super::links::{Link, Links, inbox_offset};
use super::nic::NicBuffers;
use super::pattern::{Pattern, Spans, fit, half, moves};
use super::puts::{Agreement, Halves, Puts};
use super::round::sizes_differ;
use super::routes::Choice;
use crate::group::block::{Block, Extent, View};
use crate::group::communicator::Communicator;
use crate::group::team::{Team, malformed};
use crate::memory::allocation::HOST_KIND;
use crate::memory::copies::no_lane;
use crate::memory::pages::Pages;
use crate::{Error, ErrorKind, Result};

const STEPS: u32 = 4;

/// What a wiring is made from.
pub struct Blueprint {
    pub team: Arc<Team>,
    pub pattern: Pattern,
    pub kind: String,
    pub device: Option<u32>,
    pub in_place: bool,
    /// Why rounds are not ordered on streams, once that is known.
    pub refusal: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
enum Share {
    /// The key of a block.
    Host(Vec<u8>),
    Device {
        lane: String,
        handle: Vec<u8>,
    },
    Unexported,
}

#[derive(Serialize, Deserialize)]
struct Exports {
    capacity: usize,
    spans: Spans,
    flag_block: Vec<u8>,
    /// Where the reader's inbox lies in that.
    inbox: usize,
    share: Share,
    half: usize,
    may_use_streams: bool,
}

/// A neighbour's flag block and send buffer, as they are mapped here.
struct Mapping {
    flag_block: Extent,
    buffer: Extent,
    views: Vec<View>,
    import: Option<crate::plugin::sharing::Import>,
}

/// Fields drop in order: the device lets go of the host memory that it has pinned.
pub struct Wiring {
    pub device: Option<Device>,
    pub links: Arc<Links>,
    pub generation: u32,
    /// The largest item size that fits.
    pub capacity: usize,
    /// By turn. `receive` is zero in a plan that needs none.
    pub send: [u64; 2],
    pub receive: [u64; 2],
    /// How much of a send buffer goes through `ownership::own_lines`. Zero unless it is host memory.
    pub owned_bytes: usize,
    /// For each of the pattern's neighbours.
    pub choices: Vec<Choice>,
    _send: Option<Arc<Block>>,
    _receive: Option<Pages>,
}

/// The buffers that are needed whatever the routes are.
struct Draft<'a> {
    plan: &'a Blueprint,
    comm: &'a Arc<Communicator>,
    capacity: usize,
    /// Of the send buffer and of the receive buffer.
    halves: [usize; 2],
    device: Option<Device>,
    on_host: Option<Arc<Block>>,
    send: Extent,
    flag_block: Block,
}

impl Wiring {
    pub fn new(plan: &Blueprint, generation: u32, capacity: usize) -> Result<Self> {
        let (team, step) = (&plan.team, generation * STEPS);
        let mut draft = Draft::new(plan, capacity)?;
        let me = draft.comm.rank;
        let neighbours = &plan.pattern.neighbours;
        let others = (0..neighbours.len()).filter(|&index| neighbours[index].0 != me);
        let rank = |index: usize| neighbours[index].0;

        let all_exports = others.clone().map(|at| Ok((rank(at), draft.exports(at)?)));
        let mut all_exports = team.exchange(step, all_exports.collect::<Result<Vec<_>>>()?)?;
        if let Some(own) = neighbours.iter().position(|(rank, _)| *rank == me) {
            all_exports.insert(own, draft.exports(own)?);
        }
        let (mut agreements, mut mappings) = (Vec::new(), Vec::new());
        for (index, exports) in all_exports.iter().enumerate() {
            agreements.push(draft.agree(index, exports)?);
            mappings.push(draft.map(rank(index), exports)?);
        }
        let verdict = |index: usize| (rank(index), mappings[index].as_ref().err().cloned());
        let verdicts: Vec<Option<String>> = team.exchange(step + 1, others.clone().map(verdict))?;
        for (index, refusal) in others.zip(verdicts) {
            if let (Ok(_), Some(why)) = (&mappings[index], refusal) {
                mappings[index] = Err(format!("on rank {}, {why}", rank(index)));
            }
        }

        let (mut mapped, mut unmapped, mut choices) = (Vec::new(), Vec::new(), Vec::new());
        let mut is_silent = false;
        for (index, (agreement, mapping)) in agreements.into_iter().zip(mappings).enumerate() {
            match mapping {
                Ok(mapping) => {
                    is_silent |= all_exports[index].may_use_streams;
                    choices.push(Choice::Mapped(mapped.len()));
                    mapped.push(draft.link(index, &all_exports[index], agreement, mapping)?);
                }
                Err(why) => {
                    let is_staged = draft.device.is_some();
                    choices.push(Choice::Put { why, is_staged });
                    unmapped.push(agreement);
                }
            }
        }
        let puts = (!unmapped.is_empty())
            .then(|| draft.puts(step + 2, unmapped, &mut choices))
            .transpose()?;
        let links = Arc::new(Links {
            mapped,
            puts,
            header: draft.flag_block.place(0),
            flag_block: draft.flag_block,
            is_silent,
            renewal: team.topic(step + STEPS),
            team: team.clone(),
        });

        let needs_own = draft.device.is_none() && links.puts.is_none() && !plan.in_place;
        let own = needs_own.then(|| Pages::new(draft.halves[1])).transpose()?;
        let receive = match (&mut draft.device, &links.puts) {
            (Some(device), _) => {
                device.prepare(&links, plan.refusal.clone());
                [0, 1].map(|turn| device.receive_address(turn))
            }
            (None, Some(puts)) => [0, 1].map(|turn| puts.incoming.address(turn)),
            (None, None) => [own.as_ref().map_or(0, |pages| pages.address); 2],
        };
        let is_read = draft.device.is_none() && links.mapped.iter().any(|link| link.rank != me);
        let limit = draft
            .comm
            .context
            .detector()
            .settings
            .size("halo_claim_size");
        Ok(Self {
            owned_bytes: if is_read { limit as usize } else { 0 },
            device: draft.device,
            links,
            generation,
            capacity,
            send: [0, draft.halves[0] as u64].map(|offset| draft.send.address + offset),
            receive,
            choices,
            _send: draft.on_host,
            _receive: own,
        })
    }
}

impl<'a> Draft<'a> {
    fn new(plan: &'a Blueprint, capacity: usize) -> Result<Self> {
        let (comm, pattern) = (&plan.team.comm, &plan.pattern);
        let halves = [
            half(pattern.send_items, capacity)?,
            half(pattern.receive_items, capacity)?,
        ];
        let (device, on_host, address) = if plan.kind == HOST_KIND {
            let block = Block::new(comm, 2 * halves[0])?;
            let address = block.extent.address;
            (None, Some(Arc::new(block)), address)
        } else {
            let device = Device::new(comm, &plan.kind, plan.device, halves)?;
            let address = device.send_address(0);
            (Some(device), None, address)
        };
        Ok(Self {
            plan,
            comm,
            capacity,
            halves,
            device,
            on_host,
            send: Extent {
                address,
                length: 2 * halves[0],
            },
            flag_block: Block::new(comm, inbox_offset(pattern.neighbours.len()))?,
        })
    }

    fn exports(&self, index: usize) -> Result<Exports> {
        let detector = self.comm.context.detector();
        let export = (self.device.as_ref()).and_then(|device| detector.export(&device.resident));
        let share = match (&self.on_host, export) {
            (Some(block), _) => Share::Host(block.key()?),
            (None, Some(export)) => Share::Device {
                lane: export.plugin.lane().into(),
                handle: export.handle.clone(),
            },
            (None, None) => Share::Unexported,
        };
        Ok(Exports {
            capacity: self.capacity,
            spans: self.plan.pattern.neighbours[index].1.clone(),
            flag_block: self.flag_block.key()?,
            inbox: inbox_offset(index),
            share,
            half: self.halves[0],
            may_use_streams: self.device.is_some() && self.plan.refusal.is_none(),
        })
    }

    fn agree(&self, index: usize, exports: &Exports) -> Result<Agreement> {
        let (me, &(rank, ref ours)) = (self.comm.rank, &self.plan.pattern.neighbours[index]);
        if exports.capacity != self.capacity {
            return Err(sizes_differ(me, rank));
        }
        Ok(Agreement {
            rank,
            outgoing: moves((me, &ours.sends), (rank, &exports.spans.receives))?,
            incoming: moves((rank, &exports.spans.sends), (me, &ours.receives))?,
            theirs: exports.spans.clone(),
        })
    }

    /// The inner error says why the neighbour cannot be mapped.
    fn map(&self, rank: usize, exports: &Exports) -> Result<std::result::Result<Mapping, String>> {
        let mut mapping = Mapping {
            flag_block: self.flag_block.extent,
            buffer: self.send,
            views: Vec::new(),
            import: None,
        };
        if rank == self.comm.rank {
            return Ok(Ok(mapping));
        }
        let refuse = |why: &str| Ok(Err(why.into()));
        let Some(flag_block) = View::open(self.comm, rank, &exports.flag_block)? else {
            return refuse("it is on another node, or no allowed lane can map its memory");
        };
        mapping.flag_block = flag_block.extent;
        mapping.views.push(flag_block);
        match (&exports.share, &self.device) {
            (Share::Host(key), None) => {
                let Some(buffer) = View::open(self.comm, rank, key)? else {
                    return refuse("its send buffer cannot be mapped");
                };
                mapping.buffer = buffer.extent;
                mapping.views.push(buffer);
            }
            (Share::Device { lane, handle }, Some(Device { resident, .. })) => {
                let sharing = resident.sharing.as_ref();
                let Some(sharing) = sharing.filter(|sharing| sharing.lane() == lane) else {
                    return refuse("no allowed lane can map its kind of memory");
                };
                let import = match sharing.import(handle, &resident.region) {
                    Ok(import) => mapping.import.insert(import),
                    Err(error) => {
                        let fallbacks =
                            self.comm.context.detector().counters.get("fallback.import");
                        fallbacks.fetch_add(1, Ordering::Relaxed);
                        return refuse(&format!("{lane} cannot map its send buffer: {error}"));
                    }
                };
                mapping.buffer = Extent {
                    address: import.region.base,
                    length: import.region.length as usize,
                };
            }
            (Share::Unexported, _) => return refuse("no allowed lane can export its send buffer"),
            _ => return refuse("the two sides have different kinds of memory"),
        }
        Ok(Ok(mapping))
    }

    fn link(
        &mut self,
        index: usize,
        exports: &Exports,
        agreement: Agreement,
        mapping: Mapping,
    ) -> Result<Link> {
        let (rank, flag_block, buffer) = (agreement.rank, mapping.flag_block, mapping.buffer);
        let is_sound = exports.half <= buffer.length / 2
            && fit(&exports.spans.sends, self.capacity, exports.half);
        let (true, Some(header), Some(outbox)) = (
            is_sound,
            flag_block.place(0),
            flag_block.place(exports.inbox),
        ) else {
            return Err(malformed(rank));
        };
        if let Some(device) = &mut self.device {
            device.imports.extend(mapping.import);
        }
        Ok(Link {
            rank,
            inbox: self.flag_block.place(inbox_offset(index)),
            outbox,
            header,
            flag_block,
            source: [buffer.address, buffer.address + exports.half as u64],
            incoming: agreement.incoming,
            _views: mapping.views,
        })
    }

    /// Agrees on the puts, and notes in `choices` which of them are not staged after all.
    fn puts(&self, step: u32, unmapped: Vec<Agreement>, choices: &mut [Choice]) -> Result<Puts> {
        let (team, neighbours) = (&self.plan.team, &self.plan.pattern.neighbours);
        let check = |choices: &[Choice]| {
            (neighbours.iter().zip(choices)).try_for_each(|(&(rank, _), choice)| match choice {
                Choice::Put {
                    why,
                    is_staged: true,
                } => self.check_staging(rank, why),
                _ => Ok(()),
            })
        };
        let is_blocking = self.plan.refusal.is_some();
        let nic =
            (self.device.as_ref()).and_then(|device| NicBuffers::new(team, device, is_blocking));
        if nic.is_none() {
            // So the neighbours fail to make their plans too.
            check(choices)?;
        }
        let puts = Puts::new(
            team,
            step,
            self.capacity,
            (self.put_buffers()?, nic),
            unmapped,
        )?;
        let staged = choices.iter_mut().filter_map(|choice| match choice {
            Choice::Put { is_staged, .. } => Some(is_staged),
            Choice::Mapped(_) => None,
        });
        staged
            .zip(&puts.targets)
            .for_each(|(is_staged, target)| *is_staged &= !target.is_direct);
        check(choices).map(|()| puts)
    }

    /// Fails if device memory may not go through the host.
    fn check_staging(&self, rank: usize, why: &str) -> Result<()> {
        let detector = self.comm.context.detector();
        match &self.device {
            Some(device) if !device.resident.can_stage => Err(no_lane(detector, &device.resident)),
            Some(_) if detector.settings.flag("strict_routes") => Err(Error::new(
                ErrorKind::Unsupported,
                format!(
                    "the halo for rank {rank} would be staged, which {} forbids: {why}",
                    detector.settings.describe("strict_routes")
                ),
            )),
            _ => Ok(()),
        }
    }

    /// The host memory that puts leave from and land in.
    fn put_buffers(&self) -> Result<[Halves; 2]> {
        let block = |half: usize| Block::new(self.comm, 2 * half).map(Arc::new);
        let [send, receive] = self.halves;
        Ok([
            Halves {
                block: self.on_host.clone().map_or_else(|| block(send), Ok)?,
                half: send,
            },
            Halves {
                block: Arc::new(Block::for_puts(&self.plan.team, 2 * receive)?),
                half: receive,
            },
        ])
    }
}
