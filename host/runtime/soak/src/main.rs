//! The soak: processes that use every operation on each other while some are killed and restarted.
//! It fails on a wrong byte, a lost message, a hang, a leak, or a failure that no kill or close explains.
//!
//! | Module | Job |
//! |---|---|
//! | `supervisor`, `crew` | The rounds and the kills; the processes |
//! | `orders` | What the supervisor and a rank tell each other |
//! | `rank`, `node` | One process: its loop, and what its tasks share |
//! | `exchange`, `messages`, `windows` | One checked operation between two ranks |
//! | `deliveries` | Whether every send that completed was received |
//! | `block` | Guarded buffers of each kind |
//! | `usage` | What a process holds |

mod block;
mod crew;
mod deliveries;
mod exchange;
mod messages;
mod node;
mod orders;
mod rank;
mod supervisor;
mod usage;
mod windows;

use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;

/// Run every operation between many processes, with random kills and restarts.
#[derive(Parser)]
#[command(bin_name = "cargo xtask soak")]
struct Args {
    /// How long to run.
    #[arg(long, default_value_t = 600)]
    seconds: u64,
    /// How many processes run at once.
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(6..=256))]
    processes: u16,
    /// Decides the operations and the kills, but not their timing. Random by default.
    #[arg(long)]
    seed: Option<u64>,
    /// The seconds after which an operation counts as hung, and a resource as leaked.
    #[arg(long, default_value_t = 120)]
    patience: u64,
    /// Have one process commit this fault, to show that it is found.
    #[arg(long)]
    sabotage: Option<orders::Sabotage>,
    /// Be one of the processes.
    #[arg(long, hide = true)]
    rank: bool,
}

impl Args {
    fn patience(&self) -> Duration {
        Duration::from_secs(self.patience)
    }
}

fn main() -> ExitCode {
    let args = Args::parse();
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    if args.rank {
        rank::run(&args, seed);
    } else if let Err(error) = supervisor::run(&args, seed) {
        eprintln!("the soak with seed {seed} failed: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
