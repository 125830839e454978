//! `cargo xtask`: the project's automation. Each command is a module with an `Args` and a `run`.

mod bench;
mod demo;
mod dist;
mod emulate;
mod gpu_bundle;
mod install;
mod mpi4py;
mod rdma_vm;
mod rigs;
mod soak;
mod test;
mod toolchain;
mod tree;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

/// Build, test and measure Memlane.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Measure Memlane beside UCX and the machine's limit.
    Bench(bench::Args),
    /// Build, show the plugins, and run verified transfers between two processes.
    Demo(demo::Args),
    /// Pack a relocatable tarball and a Debian package, or the source, in target/dist.
    Dist(dist::Args),
    /// Run a command with emulated GPU vendor libraries.
    Emulate(emulate::Args),
    /// Pack the GPU tests and benchmarks for a machine without Rust.
    GpuBundle(gpu_bundle::Args),
    /// Build Memlane and install it under a prefix.
    Install(install::Args),
    /// Run all of mpi4py's test suite, on the drop-in for UCX and on the libfabric provider.
    Mpi4py(mpi4py::Args),
    /// Run a command in a guest that has soft-RoCE devices.
    RdmaVm(rdma_vm::Args),
    /// Set up a test rig and print its folder; without a name, list the rigs.
    Rig(rigs::Args),
    /// Run every operation between many processes, with random kills and restarts.
    Soak(soak::Args),
    /// Set up what the tests need, then lint and test; with --all, everything.
    Test(test::Args),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Bench(args) => bench::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Dist(args) => dist::run(args),
        Command::Emulate(args) => emulate::run(args),
        Command::GpuBundle(args) => gpu_bundle::run(args),
        Command::Install(args) => install::run(args),
        Command::Mpi4py(args) => mpi4py::run(args),
        Command::RdmaVm(args) => rdma_vm::run(args),
        Command::Rig(args) => rigs::run(args),
        Command::Soak(args) => soak::run(args),
        Command::Test(args) => test::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
