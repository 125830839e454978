//! An empty library that ends the loader's list and is never unloaded, so that its link to the next
//! can be watched. It lies in a `memfd`, and has no code and no symbols.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd};

use libc::{Elf64_Ehdr, Elf64_Phdr};

/// Each keeps a descriptor, because a debugger opens a library by its path.
const MOST: usize = 8;
/// In its path. The loader would take any other library of the same path for it.
const MARK: &str = "/fd/./././";

#[repr(C)]
struct Image {
    header: Elf64_Ehdr,
    segments: [Elf64_Phdr; 3],
    dynamic: [[u64; 2]; 5],
    /// The null symbol, and the empty name.
    zeroes: [u8; 24],
}

pub fn is_sentinel(path: &CStr) -> bool {
    (path.to_str()).is_ok_and(|path| path.starts_with("/proc/") && path.contains(MARK))
}

fn image() -> Image {
    // The tags of the string table, the symbol table, and their sizes.
    const TAGS: [u64; 4] = [5, 6, 10, 11];
    // SAFETY: it is all integers.
    let mut image: Image = unsafe { std::mem::zeroed() };
    let header = &mut image.header;
    header.e_ident[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
    header.e_machine = match cfg!(target_arch = "aarch64") {
        true => libc::EM_AARCH64,
        false => libc::EM_X86_64,
    };
    (header.e_type, header.e_version) = (libc::ET_DYN, 1);
    (header.e_ehsize, header.e_phoff) =
        (size_of::<Elf64_Ehdr>() as _, size_of::<Elf64_Ehdr>() as _);
    (header.e_phentsize, header.e_phnum) = (size_of::<Elf64_Phdr>() as _, 3);
    let segment = |p_type, start: usize, length: usize| Elf64_Phdr {
        p_type,
        p_flags: libc::PF_R | libc::PF_W,
        p_offset: start as _,
        p_vaddr: start as _,
        p_paddr: start as _,
        p_filesz: length as _,
        p_memsz: length as _,
        // SAFETY: it only asks.
        p_align: unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as _,
    };
    image.segments = [
        segment(libc::PT_LOAD, 0, size_of::<Image>()),
        segment(
            libc::PT_DYNAMIC,
            std::mem::offset_of!(Image, dynamic),
            size_of_val(&image.dynamic),
        ),
        // Without it, the loader would make every stack executable.
        segment(libc::PT_GNU_STACK, 0, 0),
    ];
    let zeroes = std::mem::offset_of!(Image, zeroes) as u64;
    for (at, value) in [zeroes, zeroes, 1, 24].into_iter().enumerate() {
        image.dynamic[at] = [TAGS[at], value];
    }
    image
}

/// Loads one more, if the process allows that. `paths` are those of its libraries.
pub fn append(paths: &[CString]) {
    if paths.iter().filter(|path| is_sentinel(path)).count() >= MOST {
        return;
    }
    let image = image();
    // SAFETY: the image has no padding. The descriptor is new, and the library runs no code.
    unsafe {
        let fd = libc::memfd_create(c"memlane-sentinel".as_ptr(), libc::MFD_CLOEXEC);
        let Some(mut file) = (fd >= 0).then(|| File::from_raw_fd(fd)) else {
            return;
        };
        let bytes = std::slice::from_raw_parts((&raw const image).cast(), size_of::<Image>());
        // Its number in `/proc`, which may be of another PID namespace than the process.
        let own = std::fs::read_link("/proc/self").unwrap_or_default();
        let path = format!("/proc/{}{MARK}{}\0", own.display(), file.as_raw_fd());
        let flags = libc::RTLD_LAZY | libc::RTLD_NODELETE;
        match file.write_all(bytes).is_ok() && !libc::dlopen(path.as_ptr().cast(), flags).is_null()
        {
            true => std::mem::forget(file),
            // The application must not find this error in its next call.
            false => _ = libc::dlerror(),
        }
    }
}
