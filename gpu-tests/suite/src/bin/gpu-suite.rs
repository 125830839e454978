//! Runs the GPU suite on whichever driver the loader finds.

fn main() -> std::process::ExitCode {
    memlane_gpu_suite::runner::main()
}
