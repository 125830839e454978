//! Runs parts of another process one instruction at a time, and counts those that synchronise.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

use super::Process;
use super::process::{self, Line};

const BREAKPOINT: u8 = 0xcc;

/// What one watched part has run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Steps {
    pub instructions: usize,
    /// Those that every lock needs: with a `lock` prefix, an `xchg` with memory, or an `mfence`.
    pub locked: usize,
    pub system_calls: usize,
}

/// The first call of a function that `trace` runs.
pub fn be_traced(line: &Line) {
    let result =
        unsafe { libc::ptrace(libc::PTRACE_TRACEME, 0, null_mut::<u8>(), null_mut::<u8>()) };
    assert_eq!(result, 0, "ptrace: {}", std::io::Error::last_os_error());
    line.tell(&unsafe { libc::gettid() }.to_ne_bytes());
}

/// Marks a part that `trace` is to step through.
pub fn watched<T>(part: impl FnOnce() -> T) -> T {
    unsafe { std::arch::asm!("int3") };
    let result = part();
    unsafe { std::arch::asm!("int3") };
    result
}

impl Steps {
    fn count(&mut self, mut code: &[u8]) {
        let mut is_locked = false;
        // Legacy prefixes, and REX.
        while let [
            prefix @ (0xf0 | 0xf2 | 0xf3 | 0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0x40..=0x4f),
            rest @ ..,
        ] = code
        {
            (is_locked, code) = (is_locked || *prefix == 0xf0, rest);
        }
        is_locked |= matches!(code, [0x86 | 0x87, ..0xc0, ..] | [0x0f, 0xae, 0xf0, ..]);
        self.instructions += 1;
        self.locked += usize::from(is_locked);
        self.system_calls += usize::from(code.starts_with(&[0x0f, 0x05]));
    }
}

/// Runs `entry` to its end in a new process, and returns the watched parts.
pub fn trace(entry: fn(Line)) -> Vec<Steps> {
    let (process, line) = Process::start(process::command(entry));
    let thread = i32::from_ne_bytes(line.hear().try_into().unwrap());
    let memory = File::open(format!("/proc/{}/mem", process.pid().as_raw_nonzero())).unwrap();
    // Whether it has stopped at a trap, and not ended.
    let wait = || {
        let mut status = 0;
        assert_eq!(
            unsafe { libc::waitpid(thread, &mut status, libc::__WALL) },
            thread
        );
        let is_trap = libc::WIFSTOPPED(status) && libc::WSTOPSIG(status) == libc::SIGTRAP;
        assert!(
            is_trap || status == 0,
            "the traced process gave status {status:#x}"
        );
        is_trap
    };
    let ask = |request, data: *mut libc::user_regs_struct| {
        assert_eq!(
            unsafe { libc::ptrace(request, thread, null_mut::<u8>(), data) },
            0
        );
    };
    let mut parts = Vec::new();
    while wait() {
        let (mut steps, mut code) = (Steps::default(), [0; 15]);
        while code[0] != BREAKPOINT {
            let mut registers = unsafe { std::mem::zeroed() };
            ask(libc::PTRACE_GETREGS, &mut registers);
            assert!(memory.read_at(&mut code, registers.rip).unwrap() > 0);
            steps.count(&code);
            ask(libc::PTRACE_SINGLESTEP, null_mut());
            assert!(wait());
        }
        parts.push(steps);
        ask(libc::PTRACE_CONT, null_mut());
    }
    parts
}
