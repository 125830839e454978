//! Taking receives off the NIC's list. A message may be taking one at that very moment, so the
//! lane is polled until the NIC has answered for each. That needs no call by any peer.

use super::Offload;
use super::invitation::Inward;
use super::mirror::{Mirror, Stage, token};
use crate::memory::handles::RegionId;
use crate::protocol::core::{Core, Peer, PeerId, RequestId};
use crate::protocol::engine::{Engine, View};
use crate::protocol::tag::Tag;
use crate::{Error, ErrorKind, Result};

/// A NIC answers within microseconds. After this many polls the CPU is yielded between them, and
/// the time is watched: nothing else can tell that the NIC has hung.
const EAGER_POLLS: usize = 1 << 10;

impl Engine {
    /// Returns when each of the chosen receives is off the list. Those that no message took go back
    /// to software, or with `fate` they fail.
    ///
    /// Without `fate`, the choice must take along every newer receive that overlaps a chosen one.
    pub(super) fn withdraw(
        &mut self,
        is_chosen: impl Fn(RequestId, &Mirror) -> bool,
        fate: Option<&Error>,
    ) {
        let mut chosen = Vec::new();
        for (&request, mirror) in &mut self.view.tag.offload.mirrors {
            if matches!(mirror.stage, Stage::Listed) && is_chosen(request, mirror) {
                mirror.stage = Stage::Leaving(fate.cloned());
                chosen.push((mirror.receive.sequence, request));
            }
        }
        let Some(nic) = self
            .view
            .tag
            .offload
            .nic
            .as_ref()
            .filter(|_| !chosen.is_empty())
        else {
            return;
        };
        self.view.tag.offload.leaving += chosen.len();
        // The newest go first, so that none stays on the list behind an older one that has left.
        chosen.sort_unstable_by(|a, b| b.cmp(a));
        if let Err(error) = self.await_cancels(nic.lane, &chosen) {
            self.nic_failed(error);
        }
    }

    fn await_cancels(&mut self, lane: usize, chosen: &[(u64, RequestId)]) -> Result<()> {
        for &(_, request) in chosen {
            // SAFETY: it is not forced.
            unsafe { self.lanes[lane].cancel_tagged(token(request), false) }?;
        }
        let (mut polls, mut since, mut is_late) = (0, None, false);
        while self.view.tag.offload.leaving > 0 {
            polls += 1;
            if polls % EAGER_POLLS == 0 {
                // A process that was stopped gets one more round of polls.
                if is_late {
                    return Err(Error::new(
                        ErrorKind::Device,
                        "the device does not answer the cancel of a receive",
                    ));
                }
                let now = crate::clock::coarse_now();
                is_late = now - *since.get_or_insert(now)
                    > self.view.core.devices.settings.duration("peer_timeout");
            }
            if since.is_some() {
                std::thread::yield_now();
            }
            self.poll_nic(lane)?;
        }
        Ok(())
    }

    /// Returns how many things happened.
    fn poll_nic(&mut self, lane: usize) -> Result<u32> {
        let count = self.poll_lane(lane, false)?;
        (self.view.tag.offload)
            .settle_list(&mut self.view.core, &mut self.lanes)
            .map(|()| count)
    }

    /// Called before a peer's connections go. What the NIC has of its messages completes now, and
    /// the rest can no longer take a receive from any source.
    pub(in crate::protocol) fn take_last_matches(&mut self, id: PeerId) {
        let is_switched = matches!(self.view.core.peers[id].offload.inward, Inward::Switched(_));
        let Some(lane) = self
            .view
            .tag
            .offload
            .nic
            .as_ref()
            .filter(|_| is_switched)
            .map(|nic| nic.lane)
        else {
            return;
        };
        if self.view.tag.offload.wild > 0 {
            self.withdraw(|_, _| true, None);
        }
        for _ in 0..EAGER_POLLS {
            if self
                .view
                .tag
                .offload
                .mirrors
                .values()
                .all(|mirror| mirror.source.is_some())
            {
                return;
            }
            match self.poll_nic(lane) {
                Ok(0) => return,
                Ok(_) => {}
                Err(error) => return self.nic_failed(error),
            }
        }
    }

    /// `None` unless the receive is on the list. Otherwise, whether it ended as cancelled.
    pub(in crate::protocol) fn cancel_mirror(
        &mut self,
        request: RequestId,
        cause: impl Fn() -> Error,
    ) -> Option<bool> {
        self.view.tag.offload.mirrors.get(&request)?;
        self.view.tag.offload.cancelled = None;
        self.withdraw(|other, _| other == request, Some(&cause()));
        Some(self.view.tag.offload.cancelled == Some(request))
    }

    /// Fails the mirrored receives that name a peer which has failed or is closing. With `is_silent`,
    /// nothing more comes from it.
    pub(in crate::protocol) fn end_mirrors_of(
        &mut self,
        id: PeerId,
        cause: &Error,
        is_silent: bool,
    ) {
        if !self.view.tag.offload.is_on {
            return;
        }
        self.withdraw(|_, mirror| mirror.source == Some(id), Some(cause));
        if is_silent {
            self.view.tag.offload.dismiss(&mut self.view.core, id);
            let receive = self
                .view
                .tag
                .offload
                .partials
                .remove(&id)
                .and_then(|partial| partial.receive);
            if let Some(request) = receive {
                self.view
                    .core
                    .requests
                    .complete(request, Err(cause.clone()));
            }
        } else {
            // No receive from any source is mirrored while its last messages come.
            self.view.tag.offload.outsiders.insert(id);
        }
        self.view.tag.offload.wake(&mut self.view.core);
    }

    /// A receive that only waits must not keep its memory handle from being deregistered.
    pub(in crate::protocol) fn unmirror_region(&mut self, region: RegionId) {
        if self
            .view
            .tag
            .offload
            .mirrors
            .values()
            .any(|mirror| mirror.region == Some(region))
        {
            self.withdraw(|_, _| true, None);
            self.run_tasks();
        }
    }
}

impl Tag {
    /// The NIC has given up a receive that no message took.
    pub(super) fn mirror_left(&mut self, core: &mut Core, mirror: &Mirror) {
        let receive = mirror.receive;
        if let Stage::Leaving(Some(error)) = &mirror.stage {
            self.posted.remove(receive.request);
            self.offload.cancelled = Some(receive.request);
            return core.requests.complete(receive.request, Err(error.clone()));
        }
        let waiting = &mut self.offload.waiting;
        let place = waiting.partition_point(|other| other.sequence < receive.sequence);
        waiting.insert(place, receive);
    }
}

impl Offload {
    /// Whether a closing peer's message may be on its way into a receive. If so, it is woken later.
    pub fn delays_close(&mut self, id: PeerId, peer: &Peer) -> bool {
        let may_be_its = |mirror: &Mirror| match mirror.stage {
            Stage::Consumed => mirror.source.is_none_or(|source| source == id),
            _ => mirror.source.is_none(),
        };
        let is_delayed = peer.is_open()
            && (self.partials.contains_key(&id) || self.mirrors.values().any(may_be_its));
        if is_delayed && !self.closers.contains(&id) {
            self.closers.push(id);
        }
        is_delayed
    }
}

impl View {
    /// The lane has been closed, so its list is gone.
    pub(in crate::protocol) fn nic_closed(&mut self, lane: usize, cause: &Error) {
        let (core, tag) = (&mut self.core, &mut self.tag);
        if (tag.offload.nic.as_ref()).is_none_or(|nic| nic.lane != lane) {
            return;
        }
        for request in Vec::from_iter(tag.offload.mirrors.keys().copied()) {
            let Some(mirror) = tag.offload.unlist(request) else {
                continue;
            };
            match mirror.stage {
                Stage::Consumed => core.requests.complete(request, Err(cause.clone())),
                _ => tag.mirror_left(core, &mirror),
            }
            tag.offload.spend(core, mirror, false);
        }
    }
}
