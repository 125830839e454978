//! Which process this is, in the terms of whoever started it: its host, and its rank if a launcher gave
//! it one. None of it is secret, and nothing but messages depends on it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;
use std::{env, fmt};

use memlane_plugin_api::loader::printable;
use serde::{Deserialize, Serialize};

/// The variables of a rank and of its job's size. A launcher that runs under another comes before it.
const LAUNCHERS: [(&str, &str); 7] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("RANK", "WORLD_SIZE"),
    ("PALS_RANKID", "PMI_SIZE"),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
    // A batch script has the first too, but is no rank.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];
/// Together they tell one launch from another.
const JOB_NAMES: [&str; 5] = [
    "PMIX_NAMESPACE",
    "PALS_APID",
    "FLUX_JOB_ID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
];
const NO_RANK: u32 = u32::MAX;

/// What a launcher has told this process.
#[derive(Clone, Copy)]
pub(crate) struct Launch {
    pub rank: u32,
    /// Zero if it is not known.
    pub ranks: u32,
    /// The same for the ranks of one job on one node.
    pub job: u64,
}

impl Launch {
    /// The environment is read once, at the latest by the first context.
    pub(crate) fn get() -> Option<Self> {
        static LAUNCH: OnceLock<Option<Launch>> = OnceLock::new();
        *LAUNCH.get_or_init(|| Self::read(|name| env::var(name).ok()))
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let number = |name| variable(name)?.parse::<u32>().ok();
        let (rank, ranks) = LAUNCHERS.into_iter().find_map(|(name, size)| {
            let needs_size = ["RANK", "SLURM_PROCID"].contains(&name);
            Some((number(name)?, number(size).or((!needs_size).then_some(0))?))
        })?;
        let (names, mut hasher) = (JOB_NAMES.map(variable), DefaultHasher::new());
        match names.iter().any(Option::is_some) {
            true => names.hash(&mut hasher),
            false => std::os::unix::process::parent_id().hash(&mut hasher),
        }
        let job = hasher.finish();
        Some(Self { rank, ranks, job })
    }
}

/// A process. Its encoded length is fixed, so that it does not make the addresses of a job differ in theirs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Identity {
    /// Padded with zeros.
    host: [u8; 32],
    pid: [u8; 4],
    rank: [u8; 4],
}

impl Identity {
    pub(crate) fn here() -> Self {
        let (system, mut host) = (rustix::system::uname(), [0; 32]);
        (host.iter_mut().zip(system.nodename().to_bytes())).for_each(|(to, from)| *to = *from);
        let rank = Launch::get().map_or(NO_RANK, |launch| launch.rank);
        Self {
            host,
            pid: std::process::id().to_le_bytes(),
            rank: rank.to_le_bytes(),
        }
    }

    /// The start of its host's name.
    pub fn host(&self) -> String {
        let name = self.host.split(|&byte| byte == 0).next();
        printable(&String::from_utf8_lossy(name.unwrap_or_default()))
    }

    /// As it sees that itself.
    pub fn pid(&self) -> u32 {
        u32::from_le_bytes(self.pid)
    }

    /// If a launcher gave it one.
    pub fn rank(&self) -> Option<u32> {
        Some(u32::from_le_bytes(self.rank)).filter(|&rank| rank != NO_RANK)
    }
}

/// `node7:4711 rank 3`.
impl fmt::Display for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host(), self.pid())?;
        (self.rank()).map_or(Ok(()), |rank| write!(formatter, " rank {rank}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Option<(u32, u32)> {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        let launch = Launch::read(|name| Some(pairs().find(|pair| pair.0 == name)?.1.into()))?;
        Some((launch.rank, launch.ranks))
    }

    #[test]
    fn the_innermost_launcher_gives_the_rank_and_a_batch_script_has_none() {
        let step = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2";
        assert_eq!(read(step), Some((1, 2)));
        assert_eq!(read(&format!("{step} RANK=9 WORLD_SIZE=16")), Some((9, 16)));
        assert_eq!(read(&format!("{step} PMI_RANK=5 PMI_SIZE=8")), Some((5, 8)));
        assert_eq!(read("PMIX_RANK=4"), Some((4, 0)));
        assert_eq!(read("SLURM_PROCID=0 RANK=3 PMI_RANK=first"), None);
    }
}
