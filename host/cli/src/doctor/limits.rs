//! Findings on what the system allows this process.

use std::{fs, io, thread};

use memlane::{Context, PluginState};
use rustix::process::{Resource, getrlimit};

use super::Findings;

const DESCRIPTORS_PER_PEER: u64 = 4;
/// Less locked memory than this is too little for a NIC's buffers and registrations.
const LOCKED_FOR_RDMA: u64 = 1 << 30;
/// Less than this is too little even for a test.
const LOCKED_AT_LEAST: u64 = 1 << 20;

pub fn check(context: &Context, findings: &mut Findings) {
    let plugins = context.plugins().iter();
    let rdma = plugins
        .filter(|plugin| plugin.state == PluginState::Loaded)
        .any(|plugin| plugin.name == "verbs");
    locked_memory(rdma, findings);
    descriptors(findings);
    single_copy(findings);
}

fn locked_memory(rdma: bool, findings: &mut Findings) {
    let check = "locked memory";
    let Some(limit) = getrlimit(Resource::Memlock).current else {
        return findings.ok(check, "unlimited");
    };
    let value = format!("RLIMIT_MEMLOCK is {} KiB", limit >> 10);
    if limit
        >= if rdma {
            LOCKED_FOR_RDMA
        } else {
            LOCKED_AT_LEAST
        }
    {
        return findings.ok(check, &value);
    }
    findings.warn(
        check,
        &format!("{value}, and RDMA must lock every buffer that it does not copy"),
        "run `ulimit -l unlimited`; set memlock in /etc/security/limits.conf, or pass `--ulimit memlock=-1` to the container",
    );
}

fn descriptors(findings: &mut Findings) {
    let check = "descriptors";
    let Some(limit) = getrlimit(Resource::Nofile).current else {
        return findings.ok(check, "unlimited");
    };
    let peers = limit / DESCRIPTORS_PER_PEER;
    let detail = format!("RLIMIT_NOFILE is {limit}, enough for about {peers} peers");
    // Two nodes like this one, with a rank on every core.
    let cores = thread::available_parallelism().map_or(1, usize::from) as u64;
    if peers >= (2 * cores).max(256) {
        return findings.ok(check, &detail);
    }
    findings.warn(check, &detail, "raise it with `ulimit -n 65536`");
}

fn single_copy(findings: &mut Findings) {
    let check = "single copy";
    let slower = "so large messages on this node are copied twice";
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    if let Err(error) = read_byte(std::process::id() as i32, check.as_ptr() as usize) {
        findings.warn(
            check,
            &format!("process_vm_readv is denied ({error}), {slower}"),
            "allow process_vm_readv and process_vm_writev in the seccomp profile, or pass `--cap-add SYS_PTRACE` to the container",
        );
    } else if let scope @ ("1" | "2" | "3") = scope.trim() {
        findings.warn(
            check,
            &format!("Yama's ptrace_scope is {scope}, which keeps ranks out of each other's memory, {slower}"),
            "run `sysctl kernel.yama.ptrace_scope=0`",
        );
    } else {
        findings.ok(check, "process_vm_readv is allowed");
    }
}

/// Reads a byte of a process, as a single copy would.
pub fn read_byte(pid: i32, address: usize) -> io::Result<u8> {
    let mut byte = 0_u8;
    let [here, there] = [&raw mut byte, address as *mut u8].map(|byte| libc::iovec {
        iov_base: byte.cast(),
        iov_len: 1,
    });
    // SAFETY: it writes only the byte on this stack, and the kernel checks the other.
    match unsafe { libc::process_vm_readv(pid, &here, 1, &there, 1, 0) } {
        1 => Ok(byte),
        _ => Err(io::Error::last_os_error()),
    }
}
