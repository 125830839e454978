//! Tells the user of an MPI job that has not used Memlane, and why. Open MPI turns to another transport
//! without a word. The first rank looks, when it ends; no other process does anything.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use memlane::{Error, ErrorKind};

use crate::status::guard;

const RANKS: [&str; 4] = [
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "SLURM_PROCID",
];
/// A program may have loaded its MPI privately, as Python does.
const MPIS: [&CStr; 3] = [c"libmpi.so.40", c"libmpi.so.12", c"libmpich.so.12"];

/// They order nothing.
static WAS_STARTED: AtomicBool = AtomicBool::new(false);
static WAS_USED: AtomicBool = AtomicBool::new(false);
static FAILURE: OnceLock<String> = OnceLock::new();

pub fn note_start(failure: Option<&Error>) {
    WAS_STARTED.store(true, Relaxed);
    failure.inspect(|error| _ = FAILURE.set(error.message().into()));
}

/// An MPI may use UCP for its windows alone, so only endpoints for tagged messages count.
pub fn note_endpoint(has_tags: bool) {
    WAS_USED.fetch_or(has_tags, Relaxed);
}

fn loaded(library: &CStr) -> Option<*mut c_void> {
    // SAFETY: it loads nothing.
    let handle = unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    (!handle.is_null()).then_some(handle)
}

fn has_run_mpi() -> bool {
    let mut scopes = [libc::RTLD_DEFAULT]
        .into_iter()
        .chain(MPIS.into_iter().filter_map(loaded));
    scopes.any(|scope| {
        let mut flag = 0;
        // SAFETY: the function has this type in every MPI, and may be called at any time.
        unsafe {
            let ask: Option<unsafe extern "C" fn(*mut c_int) -> c_int> =
                std::mem::transmute(libc::dlsym(scope, c"MPI_Finalized".as_ptr()));
            ask.is_some_and(|ask| ask(&mut flag) == 0) && flag != 0
        }
    })
}

fn cause() -> String {
    if let Some(failure) = FAILURE.get() {
        return format!("it could not start: {failure}");
    }
    let chosen = ["OMPI_MCA_pml", "MPIR_CVAR_CH4_NETMOD"]
        .into_iter()
        .find_map(|name| {
            let value = std::env::var(name).ok()?;
            let is_out = value.contains("ucx") == value.starts_with('^');
            is_out.then(|| format!("{name}={value} keeps the MPI from its UCX layer"))
        });
    chosen.unwrap_or_else(|| match WAS_STARTED.load(Relaxed) {
        true => "the MPI preferred another transport; start it with `memlane run`, or Open MPI with `--mca pml ucx`".into(),
        false => "this MPI has no UCX layer; if it has one for libfabric, use `memlane run --via libfabric`".into(),
    })
}

extern "C" fn at_end() {
    guard(|| {
        let is_first = || {
            RANKS
                .iter()
                .find_map(std::env::var_os)
                .is_some_and(|rank| rank == "0")
        };
        let has_provider = || std::env::var_os("FI_PROVIDER").is_some_and(|name| name == "memlane");
        if !WAS_USED.load(Relaxed) && is_first() && !has_provider() && has_run_mpi() {
            let message = format!("this MPI job ran without Memlane: {}", cause());
            Error::new(ErrorKind::Unsupported, message).log_warning();
        }
        Ok(())
    })
}

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_END: extern "C" fn() = at_end;
