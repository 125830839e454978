//! Calls the emulated libraries by symbol. Integers and pointers travel in the same registers, so
//! one untyped call serves nearly every function.

use std::ffi::CString;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use std::{env, thread};

pub const MIB: usize = 1 << 20;

/// An IPC handle, which is passed by value.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct IpcHandle(pub [u8; 64]);

/// The address of a symbol, or 0, from the library in which the vendor keeps it.
pub fn symbol(name: &str) -> usize {
    let library = match &name[..2] {
        "cu" => "libcuda.so.1".into(),
        "gd" => "libgdrapi.so.2".into(),
        "hs" => "libhsa-runtime64.so.1".into(),
        _ => env::var("GPU_EMULATOR")
            .unwrap()
            .replace("rocm", "libamdhip64.so."),
    };
    let (library, name) = (CString::new(library).unwrap(), CString::new(name).unwrap());
    // SAFETY: both are C strings.
    unsafe {
        let library = libc::dlopen(library.as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null());
        libc::dlsym(library, name.as_ptr()) as usize
    }
}

pub fn invoke(name: &str, arguments: &[usize]) -> usize {
    type Function = extern "C" fn(usize, usize, usize, usize, usize, usize, usize, usize) -> usize;
    // SAFETY: callers pass what the function takes, and it ignores the rest.
    let function = unsafe { std::mem::transmute::<usize, Option<Function>>(symbol(name)) };
    let [a, b, c, d, e, f, g, h] = std::array::from_fn(|i| arguments.get(i).copied().unwrap_or(0));
    function.expect(name)(a, b, c, d, e, f, g, h)
}

pub fn open_handle(name: &str, handle: IpcHandle, flags: u32) -> Result<usize, i32> {
    type Open = extern "C" fn(&mut usize, IpcHandle, u32) -> i32;
    // SAFETY: that is the signature of both vendors' functions.
    let open = unsafe { std::mem::transmute::<usize, Option<Open>>(symbol(name)) }.unwrap();
    let mut address = 0;
    match open(&mut address, handle, flags) {
        0 => Ok(address),
        code => Err(code),
    }
}

/// Calls a function and returns its code.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        crate::calls::invoke(stringify!($name), &[$($argument as usize),*]) as i32
    };
}

/// Calls a function that must succeed.
macro_rules! ok {
    ($name:ident $arguments:tt) => {
        assert_eq!(call!($name $arguments), 0, stringify!($name))
    };
}

/// The same for a function whose first argument receives its result.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut result = 0_usize;
        ok!($name(&raw mut result $(, $argument)*));
        result
    }};
}

pub fn pattern(size: usize, seed: u8) -> Vec<u8> {
    let period: Vec<u8> = (0..251_u8).map(|byte| byte ^ seed).collect();
    let mut bytes = period.repeat(size / 251 + 1);
    bytes.truncate(size);
    bytes
}

/// The first word of memory that the CPU can reach.
pub fn peek(address: usize) -> u32 {
    // SAFETY: callers pass aligned memory that is mapped, unless they are after the fault.
    unsafe { (address as *const u32).read_volatile() }
}

pub fn poke(address: usize, value: u32) {
    // SAFETY: as in `peek`.
    unsafe { (address as *mut u32).write_volatile(value) }
}

/// Waits for something that needs no driver call.
pub fn eventually(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Long enough for anything that is not held back to have run, on an idle machine.
pub fn linger() {
    thread::sleep(Duration::from_millis(30));
}

/// Sends `mine` and returns what the peer sent.
pub fn swap<const N: usize>(mut peer: &UnixStream, mine: [u8; N]) -> [u8; N] {
    let mut theirs = [0; N];
    peer.write_all(&mine).unwrap();
    peer.read_exact(&mut theirs).unwrap();
    theirs
}

pub fn meet(peer: &UnixStream) {
    swap(peer, [0]);
}
