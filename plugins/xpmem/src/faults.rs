//! Catches the `SIGBUS` of a copy through an attachment, and abandons that copy. Any other `SIGBUS`
//! goes where it went before. The attachment is left alone: the module kills whoever maps over one.

use std::arch::asm;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{
    AtomicUsize,
    Ordering::{Acquire, Relaxed, Release},
};
use std::sync::{Once, OnceLock};
use std::{mem, ptr};

/// Attachments are made of whole units, and of fewer than a page has bytes.
pub const UNIT: usize = 2 << 20;
const UNITS: usize = 0xfff;

/// A copy that is running. Only its own thread acts on it.
#[repr(C, align(128))]
struct Running {
    /// The stack pointer and the instruction at which it is given up.
    resume: [AtomicUsize; 2],
    /// Its attachment's start and number of units, or zero if this is free.
    range: AtomicUsize,
}

static RUNNING: [Running; 256] = [const {
    Running {
        resume: [const { AtomicUsize::new(0) }; 2],
        range: AtomicUsize::new(0),
    }
}; 256];
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

fn current() -> libc::sigaction {
    // SAFETY: zeroes are a valid action, and the call only fills it.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &mut action);
        action
    }
}

pub fn install() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let mut action = *PREVIOUS.get_or_init(current);
        action.sa_sigaction = handle as Handler as usize;
        action.sa_flags = action.sa_flags & !libc::SA_RESETHAND | libc::SA_SIGINFO;
        // SAFETY: plugins are never unloaded.
        unsafe { libc::sigaction(libc::SIGBUS, &action, ptr::null_mut()) };
    });
}

/// Whether a fault of this thread would reach the handler, which the application may have replaced.
pub fn are_caught() -> bool {
    // SAFETY: zeroes are a valid set, and the first call only fills it.
    let is_blocked = unsafe {
        let mut blocked = mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut blocked);
        libc::sigismember(&blocked, libc::SIGBUS) != 0
    };
    !is_blocked && current().sa_sigaction == handle as Handler as usize
}

/// Copies, and says whether that ran to its end. False too if too many threads are copying.
///
/// # Safety
/// Faults are caught. One range lies in the attachment, which only this thread is using, and the
/// other is valid.
pub unsafe fn copy(to: usize, from: usize, length: usize, attachment: (usize, usize)) -> bool {
    let range = attachment.0 | (attachment.1 / UNIT);
    let take = |one: &&Running| {
        one.range.load(Relaxed) == 0
            && one
                .range
                .compare_exchange(0, range, Acquire, Relaxed)
                .is_ok()
    };
    let Some(running) = RUNNING.iter().find(take) else {
        return false;
    };
    let (resume, memcpy) = (running.resume.as_ptr(), libc::memcpy as *const ());
    let is_whole: usize;
    // SAFETY: the caller's promise. The handler may leave `memcpy` anywhere, which holds no lock, and
    // go on at the label with the saved stack pointer. So every register is saved or given up.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "push rbx", "push rbp", "lea rbx, [rip + 2f]", "mov [rcx], rsp", "mov [rcx + 8], rbx",
            "call rax", "mov eax, 1", "jmp 3f",
            "2:", "xor eax, eax",
            "3:", "pop rbp", "pop rbx",
            in("rdi") to, in("rsi") from, in("rdx") length, in("rcx") resume,
            inout("rax") memcpy => is_whole,
            out("r12") _, out("r13") _, out("r14") _, out("r15") _, clobber_abi("C"),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "stp x19, x29, [sp, #-16]!", "mov x9, sp", "adr x10, 2f", "stp x9, x10, [x3]",
            "blr x4", "mov x0, #1", "b 3f",
            "2:", "mov x0, #0",
            "3:", "ldp x19, x29, [sp], #16",
            inout("x0") to => is_whole, in("x1") from, in("x2") length, in("x3") resume, in("x4") memcpy,
            out("x20") _, out("x21") _, out("x22") _, out("x23") _, out("x24") _, out("x25") _,
            out("x26") _, out("x27") _, out("x28") _, clobber_abi("C"),
        );
    }
    // Pairs with the next thread that takes it, whose `resume` must come after this one's.
    running.range.store(0, Release);
    is_whole != 0
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes valid records. A fault in an attachment is that of its one copy, on
    // this thread. The previous action has the type that its flags say.
    unsafe {
        let (is_fault, address) = ((*info).si_code > 0, (*info).si_addr() as usize);
        let is_hit = |one: &&Running| {
            let range = one.range.load(Relaxed);
            is_fault && address.wrapping_sub(range & !UNITS) < (range & UNITS) * UNIT
        };
        if let Some(running) = RUNNING.iter().find(is_hit) {
            let [stack, next] = running
                .resume
                .each_ref()
                .map(|word| word.load(Relaxed) as _);
            let registers = &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext;
            #[cfg(target_arch = "x86_64")]
            {
                registers.gregs[libc::REG_RSP as usize] = stack;
                registers.gregs[libc::REG_RIP as usize] = next;
            }
            #[cfg(target_arch = "aarch64")]
            {
                (registers.sp, registers.pc) = (stack, next);
            }
            return;
        }
        let Some(previous) = PREVIOUS.get() else {
            return;
        };
        if previous.sa_flags & libc::SA_RESETHAND != 0 && previous.sa_sigaction != libc::SIG_IGN {
            libc::signal(signal, libc::SIG_DFL);
        }
        match previous.sa_sigaction {
            libc::SIG_IGN if !is_fault => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
            handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, Handler>(handler)(signal, info, context)
            }
            handler => mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
        }
    }
}
