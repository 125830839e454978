//! What to measure. The client decides, and the server checks the same plan before it acts on it.

use std::str::FromStr;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::Usage;

/// With `--verify`, each operation in flight has its own buffer. They take at most this together.
const VERIFY_BYTES: usize = 64 << 20;
const MAX_WINDOW: usize = 1 << 20;

/// The tests, under the names that `ucx_perftest` gives those that it has.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Test {
    /// Tagged messages, there and back
    TagLat,
    /// A stream of tagged messages
    TagBw,
    /// Synchronous sends, there and back
    TagSyncLat,
    /// A stream of synchronous sends
    TagSyncBw,
    /// Puts, there and back
    UcpPutLat,
    /// A stream of puts
    UcpPutBw,
    /// Gets
    UcpGet,
    /// Atomic additions
    UcpAdd,
    /// Atomic additions that fetch
    UcpFadd,
    /// Atomic swaps
    UcpSwap,
    /// Atomic compare-and-swaps
    UcpCswap,
    /// Active messages, there and back
    UcpAmLat,
    /// A stream of active messages
    UcpAmBw,
    /// Rounds of a halo plan, in which each side fills and checks its buffers
    Halo,
}

impl Test {
    pub fn name(self) -> String {
        (self.to_possible_value()).map_or_else(String::new, |value| value.get_name().into())
    }

    /// One iteration is a message each way, and counts as two.
    pub fn is_round_trip(self) -> bool {
        matches!(
            self,
            Self::TagLat | Self::TagSyncLat | Self::UcpPutLat | Self::UcpAmLat
        )
    }

    pub fn is_atomic(self) -> bool {
        matches!(
            self,
            Self::UcpAdd | Self::UcpFadd | Self::UcpSwap | Self::UcpCswap
        )
    }

    pub fn is_one_sided(self) -> bool {
        self.is_atomic() || matches!(self, Self::UcpPutLat | Self::UcpPutBw | Self::UcpGet)
    }

    pub fn default_window(self) -> usize {
        match self {
            Self::TagBw | Self::TagSyncBw | Self::UcpPutBw | Self::UcpAmBw => 32,
            _ => 1,
        }
    }
}

/// Where buffers come from.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Buffers {
    /// From `malloc`, or from the GPU's driver
    Malloc,
    /// Registered memory that peers on the node map, as from `memlane_mem_alloc`
    Memlane,
}

/// A kind of memory, and optionally its device: `cuda` or `cuda:1`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub kind: String,
    pub device: Option<u32>,
}

impl FromStr for Memory {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, device) = text
            .split_once(':')
            .map_or((text, None), |(kind, device)| (kind, Some(device)));
        let device = device.map(str::parse).transpose();
        match device {
            Ok(device) if !kind.is_empty() => Ok(Self {
                kind: kind.into(),
                device,
            }),
            _ => Err("expected a kind such as `host`, `cuda` or `cuda:1`".into()),
        }
    }
}

/// One test at one size.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub test: Test,
    pub size: usize,
    pub window: usize,
    pub send_memory: Memory,
    pub receive_memory: Memory,
    pub buffers: Buffers,
    pub verify: bool,
}

impl Plan {
    pub fn check(&self) -> Result<()> {
        let (name, size) = (self.test.name(), self.size);
        ensure!(
            !self.test.is_atomic() || size == 4 || size == 8,
            Usage(format!("{name} works on 4 or 8 bytes, not {size}"))
        );
        ensure!(
            self.test != Test::UcpPutLat || size > 0,
            Usage(format!(
                "{name} watches the last byte, so it needs at least one"
            ))
        );
        ensure!(
            self.test != Test::Halo || self.send_memory == self.receive_memory && self.window == 1,
            Usage(format!(
                "{name} has one kind of memory, and one round in flight"
            ))
        );
        ensure!(
            (1..=MAX_WINDOW).contains(&self.window),
            Usage(format!(
                "at most {MAX_WINDOW} operations can be outstanding"
            ))
        );
        Ok(())
    }

    /// How many operations may be in flight.
    pub fn depth(&self) -> usize {
        match self.verify {
            false => self.window,
            // An old value can be predicted only if the atomics come one at a time.
            true if self.test.is_atomic() || self.test.is_round_trip() => 1,
            true => self.window.min(VERIFY_BYTES / self.size.max(1)).max(1),
        }
    }

    /// How many buffers each direction has.
    pub fn slots(&self) -> usize {
        if self.verify { self.depth() } else { 1 }
    }
}

/// A count of bytes such as `512`, `64k` or `1MiB`. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let shift = match unit.trim().to_ascii_lowercase().as_str() {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        _ => None,
    };
    let number = text[..text.len() - unit.len()].parse::<usize>().ok();
    (number.zip(shift))
        .and_then(|(number, shift)| number.checked_mul(1 << shift))
        .ok_or_else(|| "expected a size such as 512, 64k or 1MiB".into())
}
