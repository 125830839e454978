//! Findings on this user's jobs that are running on the node. They are not disturbed.

use std::collections::BTreeSet;

use super::Findings;
use crate::inspect::processes::Process;

pub const ONE_NETWORK: &str =
    "start the containers of a node in one network namespace, as `--network host` does";

pub fn check(findings: &mut Findings) {
    let all = Process::find_all().unwrap_or_default();
    for ranks in all.chunk_by(|a, b| a.job().is_some() && a.job() == b.job()) {
        let count = BTreeSet::from_iter(ranks.iter().filter_map(Process::network_namespace)).len();
        if count > 1 {
            let (command, first) = (&ranks[0].command, ranks[0].name());
            let detail = format!(
                "the running job of {command}, {first}, has its ranks in {count} network namespaces, \
                 between which there is no shared memory"
            );
            findings.warn("shared memory", &detail, ONE_NETWORK);
        }
    }
}
