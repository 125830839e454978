//! `memlane perf --pair` as a child process, for the commands that try or measure a lane.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::child;

/// The command, with only `lane` allowed if there is one.
pub fn command(lane: Option<&str>) -> Result<Command> {
    let mut perf = child::command()?;
    perf.args(["perf", "--pair", "--json"])
        .env("MEMLANE_LOG", "error");
    perf.envs(lane.map(|lane| ("MEMLANE_TRANSPORTS", lane)));
    Ok(perf)
}

/// A row for each size.
pub fn rows(command: &mut Command) -> Result<Vec<Value>> {
    let (status, output, errors) = child::finish(command)?;
    let status = status.with_context(|| format!("it did not end in {:?}", child::TIME_LIMIT))?;
    let last = errors.lines().last().unwrap_or("no message");
    ensure!(status.success(), "{last} ({status})");
    Ok(serde_json::Deserializer::from_str(&output)
        .into_iter()
        .collect::<Result<_, _>>()?)
}
