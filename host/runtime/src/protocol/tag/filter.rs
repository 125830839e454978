//! What a receive accepts, as the application says it.

use crate::matching::{ANY_SOURCE, Label, Pattern};
use crate::protocol::core::Endpoint;

/// Which tagged messages a receive or probe accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    tag: u64,
    mask: u64,
    source: Option<Endpoint>,
    channel: u16,
}

impl Filter {
    /// Any tag from anyone, on channel 0.
    pub const ANY: Self = Self::tag(0).mask(0);

    /// Exactly this tag from anyone, on channel 0.
    #[inline]
    pub const fn tag(tag: u64) -> Self {
        Self {
            tag,
            mask: u64::MAX,
            source: None,
            channel: 0,
        }
    }

    /// Compares only the bits of the tag that are set in `mask`.
    #[inline]
    #[must_use]
    pub const fn mask(self, mask: u64) -> Self {
        Self { mask, ..self }
    }

    /// Accepts only this peer's messages. Such a receive fails when the peer does.
    #[inline]
    #[must_use]
    pub const fn source(self, source: Endpoint) -> Self {
        Self {
            source: Some(source),
            ..self
        }
    }

    /// Looks at another channel. See [`SendOptions::channel`](crate::SendOptions::channel).
    #[inline]
    #[must_use]
    pub const fn channel(self, channel: u16) -> Self {
        Self { channel, ..self }
    }

    /// The same filter, moved field by field, so that the original can stay in registers.
    #[inline(always)]
    pub(super) fn rebuilt(self) -> Self {
        Self {
            tag: self.tag,
            mask: self.mask,
            source: self.source,
            channel: self.channel,
        }
    }

    #[inline]
    pub(super) fn endpoint(&self) -> Option<Endpoint> {
        self.source
    }

    #[inline]
    pub(super) fn pattern(&self) -> Pattern {
        Pattern {
            label: Label {
                tag: self.tag,
                source: self.source.map_or(ANY_SOURCE, Endpoint::to_raw),
                channel: self.channel,
            },
            mask: self.mask,
        }
    }
}
