//! Filters on the calling thread's system calls, which its later threads and children inherit.

use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::SeqCst};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};

fn instruction(code: u32, k: u32, skip_if_false: u8) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_if_false,
        k,
    }
}

fn install(program: &mut [sock_filter], flags: libc::c_ulong) -> i32 {
    let program = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true).unwrap();
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    let result = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) };
    assert!(result >= 0, "seccomp: {}", std::io::Error::last_os_error());
    result as i32
}

/// Refuses `process_vm_readv` and `process_vm_writev`, as container runtimes do.
pub fn deny_single_copy() {
    deny(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev]);
}

pub fn deny_remote_writes() {
    deny(&[libc::SYS_process_vm_writev]);
}

pub fn deny_membarrier() {
    deny(&[libc::SYS_membarrier]);
}

/// Peers on this node then look like those on another.
pub fn deny_pidfds() {
    deny(&[libc::SYS_pidfd_open]);
}

fn deny(calls: &[libc::c_long]) {
    let mut program = vec![instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for &call in calls {
        program.push(instruction(BPF_JMP | BPF_JEQ, call as u32, 1));
        program.push(instruction(
            BPF_RET,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
            0,
        ));
    }
    program.push(instruction(BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    install(&mut program, 0);
}

/// From now on, another thread counts this one's system calls and lets each go on.
pub fn count_system_calls() -> &'static AtomicU64 {
    static LISTENER: AtomicI32 = AtomicI32::new(-1);
    static CALLS: AtomicU64 = AtomicU64::new(0);
    std::thread::spawn(|| {
        while LISTENER.load(SeqCst) < 0 {
            std::thread::yield_now();
        }
        loop {
            let listener = LISTENER.load(SeqCst);
            let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
            if unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) } == 0 {
                CALLS.fetch_add(1, SeqCst);
                let answer = libc::seccomp_notif_resp {
                    id: call.id,
                    val: 0,
                    error: 0,
                    flags: libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
                };
                unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) };
            }
        }
    });
    let mut program = [instruction(BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0)];
    LISTENER.store(
        install(&mut program, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER),
        SeqCst,
    );
    &CALLS
}
