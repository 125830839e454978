//! Finds the copy of a vendor library that the application loaded, whenever it does so. Looking
//! never loads anything, and a library that was found stays mapped for the life of the process.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

use super::Function;
use crate::{Error, Facts, Result, Status};

/// A library that is never unloaded.
#[derive(Clone, Copy)]
pub struct Library(*mut c_void);

// SAFETY: the loader's handles may be used from any thread.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

/// The public head of the loader's `struct link_map`.
#[repr(C)]
struct LinkMap {
    bias: usize,
    name: *const c_char,
    dynamic: *const c_void,
    next: AtomicPtr<c_void>,
}

impl Library {
    fn open(name: &CStr, flags: c_int) -> Option<Self> {
        // SAFETY: `name` is a C string, and callers name only libraries that are fit to run.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags) };
        (!handle.is_null()).then_some(Self(handle))
    }

    /// The library of that file name or soname, if the process has it.
    fn resident(name: &CStr) -> Option<Self> {
        Self::open(name, libc::RTLD_NOLOAD).or_else(|| {
            // The application must not find our error in its next `dlerror`.
            loader_error();
            None
        })
    }

    /// Loads the first of `names` that can be loaded.
    pub fn load(names: &[&CStr]) -> Result<Self> {
        let mut causes = Vec::new();
        for name in names {
            match Self::open(name, libc::RTLD_LOCAL) {
                Some(library) => return Ok(library),
                None => causes.push(loader_error()),
            }
        }
        Err(Error::new(Status::NOT_FOUND, causes.join("; ")))
    }

    fn link_map(self) -> Option<&'static LinkMap> {
        let mut map: *const LinkMap = ptr::null();
        // SAFETY: the request stores one pointer, to a record that lives as long as the library.
        unsafe {
            libc::dlinfo(self.0, libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
            map.as_ref()
        }
    }

    /// The file that it was loaded from.
    pub fn path(self) -> String {
        // SAFETY: the loader keeps the name as long as the library.
        let name = |map: &LinkMap| unsafe { CStr::from_ptr(map.name) }.to_string_lossy();
        self.link_map().map(name).unwrap_or_default().into_owned()
    }

    /// The function `name`, if the library has it.
    ///
    /// # Safety
    /// `F` is the type of a pointer to that function.
    pub unsafe fn function<F: Copy>(self, name: &str) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let name = CString::new(name).ok()?;
        // SAFETY: the handle is open and `name` is a C string.
        let address = unsafe { libc::dlsym(self.0, name.as_ptr()) };
        if address.is_null() {
            loader_error();
            return None;
        }
        // SAFETY: the caller's promise.
        Some(unsafe { std::mem::transmute_copy(&address) })
    }

    /// Like [`function`](Self::function), but its absence is an error.
    ///
    /// # Safety
    /// `F` is the type of a pointer to that function.
    pub unsafe fn required<F: Copy>(self, name: &str) -> Result<F> {
        // SAFETY: the caller's promise.
        unsafe { self.function(name) }.ok_or_else(|| self.lacks(name))
    }

    /// The error for a function that the library does not have.
    #[cold]
    pub fn lacks(self, name: &str) -> Error {
        let message = format!("{} lacks {name}; install a newer version", self.path());
        Error::new(Status::UNSUPPORTED, message)
    }

    /// Reports the library's file, and a `limitation` for each of `functions` that it lacks.
    pub fn report(self, functions: &[Function], facts: &mut Facts<'_>) {
        facts.add("library", self.path());
        for &Function { name, enables, .. } in functions {
            // SAFETY: the function is not called.
            let found = unsafe { self.function::<unsafe extern "C" fn()>(name) };
            if let (None, Some(what)) = (found, enables) {
                let cause = format_args!("{what} is off: the library lacks {name}");
                facts.add("limitation", cause);
            }
        }
    }
}

fn loader_error() -> String {
    // SAFETY: `dlerror` gives null or a string that is valid until this thread's next loader call.
    unsafe {
        let text = libc::dlerror();
        if text.is_null() {
            return String::new();
        }
        CStr::from_ptr(text).to_string_lossy().into_owned()
    }
}

/// A table of a vendor library's functions.
pub trait Binding: Sized + Send + Sync + 'static {
    /// The library's versioned names, the preferred one first.
    const NAMES: &'static [&'static CStr];

    /// Makes the table. It must not start the driver.
    fn bind(library: Library) -> Result<Self>;
}

/// A [`Binding`] that is made once the process has the library.
pub struct Late<B> {
    bound: OnceLock<Result<B>>,
    /// The record that ended the loader's list at the last miss, if it can never be freed. The
    /// loader appends, so nothing new is loaded while its link is null.
    last: AtomicPtr<LinkMap>,
    /// The loader's count of loads at the last miss.
    loads: AtomicU64,
}

impl<B: Binding> Late<B> {
    /// Not yet bound.
    #[allow(clippy::new_without_default, reason = "it only initialises statics")]
    pub const fn new() -> Self {
        Self {
            bound: OnceLock::new(),
            last: AtomicPtr::new(ptr::null_mut()),
            loads: AtomicU64::new(0),
        }
    }

    /// The binding, or why it cannot be made, if the process has loaded the library.
    #[inline(always)]
    pub fn resident(&self) -> Option<&Result<B>> {
        if let Some(bound) = self.bound.get() {
            return Some(bound);
        }
        // Pairs with the store in `look`.
        // SAFETY: `look` stores only records of libraries that it holds open.
        let last = unsafe { self.last.load(Ordering::Acquire).as_ref() };
        // Whoever has a pointer from a new library has synchronised with its loading.
        if last.is_some_and(|last| last.next.load(Ordering::Relaxed).is_null()) {
            return None;
        }
        self.look_if_changed()
    }

    /// The binding to the application's copy of the library, or else to one that this loads.
    pub fn load(&self) -> Result<&B> {
        let bound = match self.resident() {
            Some(bound) => bound,
            None => self.bind(Library::load(B::NAMES)?),
        };
        bound.as_ref().map_err(Error::clone)
    }

    #[inline(never)]
    fn look_if_changed(&self) -> Option<&Result<B>> {
        let loads = load_count();
        // The count is only ever that of a miss, so it orders nothing.
        if loads == self.loads.load(Ordering::Relaxed) {
            return None;
        }
        self.look(loads)
    }

    #[cold]
    fn look(&self, loads: u64) -> Option<&Result<B>> {
        let paths = loaded_paths();
        // Python packages ship the libraries under other names, so file names count as well.
        let renamed = paths.iter().map(CString::as_c_str);
        let renamed = renamed.filter(|path| B::NAMES.iter().any(|name| same_stem(path, name)));
        if let Some(library) = (B::NAMES.iter().copied().chain(renamed)).find_map(Library::resident)
        {
            return Some(self.bind(library));
        }
        // Holding one of the application's own libraries open would defeat its `dlclose`.
        let permanent = |path: &&CString| {
            let starts = |prefix: &&str| file_name(path).starts_with(prefix.as_bytes());
            [
                "libmemlane",
                "libc.so",
                "libgcc_s.so",
                "libm.so",
                "ld-linux",
            ]
            .iter()
            .any(starts)
        };
        let last = paths.last().filter(permanent);
        if let Some(last) = last.and_then(|path| Library::resident(path)?.link_map()) {
            // Pairs with the load in `resident`.
            let last = ptr::from_ref(last).cast_mut();
            self.last.store(last, Ordering::Release);
        }
        self.loads.store(loads, Ordering::Relaxed);
        None
    }

    fn bind(&self, library: Library) -> &Result<B> {
        // Binding takes the loader's lock, which a thread that waits for this cell may hold.
        let bound = B::bind(library);
        self.bound.get_or_init(|| bound)
    }
}

fn file_name(path: &CStr) -> &[u8] {
    let mut parts = path.to_bytes().rsplit(|&byte| byte == b'/');
    parts.next().unwrap_or_default()
}

/// Whether both are the same library, whatever their version suffixes.
fn same_stem(a: &CStr, b: &CStr) -> bool {
    let stem = |path| file_name(path).split(|&byte| byte == b'.').next();
    stem(a) == stem(b)
}

fn load_count() -> u64 {
    unsafe extern "C" fn first(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and `out` is the count below.
        unsafe { out.cast::<u64>().write((*info).dlpi_adds) };
        1
    }
    let mut count = 0u64;
    // SAFETY: the callback matches its argument.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut count).cast()) };
    count
}

fn loaded_paths() -> Vec<CString> {
    unsafe extern "C" fn each(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record with a name, and `out` is the list below.
        unsafe { (*out.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into()) };
        0
    }
    let mut paths = Vec::<CString>::new();
    // SAFETY: the callback matches its argument.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut paths).cast()) };
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A part of the C library that test programs do not link.
    struct Resolver;

    impl Binding for Resolver {
        const NAMES: &'static [&'static CStr] = &[c"libresolv.so.2"];

        fn bind(_: Library) -> Result<Self> {
            Ok(Self)
        }
    }

    #[test]
    fn a_library_is_found_once_the_application_loads_it() {
        let late = Late::<Resolver>::new();
        assert!(late.resident().is_none());
        assert!(late.resident().is_none(), "looking must not load it");
        Library::load(&[c"libanl.so.1"]).unwrap();
        assert!(late.resident().is_none());
        Library::load(Resolver::NAMES).unwrap();
        assert!(late.resident().is_some());
    }

    #[test]
    fn only_the_same_library_has_the_same_stem() {
        assert!(same_stem(c"/x/libamdhip64.so", c"libamdhip64.so.6"));
        assert!(!same_stem(c"/x/libcudart.so.12", c"libcuda.so.1"));
        assert!(!same_stem(c"", c"libcuda.so.1"));
    }
}
