//! A program that does not know Memlane, run as it is or under `memlane run`.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::process::outputs;
use super::rows::Lane;

pub struct Client {
    /// The caller adds the program and its arguments.
    pub command: Command,
    /// The lane that Memlane must have used, if it runs on Memlane.
    lane: Option<Lane>,
}

impl Client {
    /// `via` is the way to put it on the Memlane in `prefix`, if any.
    pub fn new(
        mut command: Command,
        prefix: &Path,
        via: Option<&str>,
        lane: Lane,
        single_copy: bool,
    ) -> Self {
        if let Some(via) = via {
            command.arg(prefix.join("bin/memlane"));
            command.args(["run", "--via", via, "--"]);
            command.env("MEMLANE_STATS", "1");
        }
        if lane == Lane::Tcp {
            command.env("UCX_TLS", "tcp");
        } else if !single_copy {
            command.env("OMPI_MCA_smsc", "^cma");
            match via {
                Some(_) => command.env("MEMLANE_SHM_SINGLE_COPY", "false"),
                None => command.env("UCX_TLS", "^cma"),
            };
        }
        let lane = via.map(|_| lane);
        Self { command, lane }
    }

    /// Its standard output. Memlane's counters must show that it carried the traffic.
    pub fn output(mut self) -> Result<String> {
        let [text, errors] = outputs(&mut self.command)?;
        if let Some(lane) = self.lane.map(Lane::name) {
            ensure!(
                errors.contains(&format!(" lane.{lane}")),
                "the traffic did not take Memlane's {lane}:\n{errors}"
            );
        }
        Ok(text)
    }
}
