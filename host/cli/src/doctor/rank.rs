//! A rank of the job that checks an MPI. It loads the MPI's library, so that no compiler is needed, and
//! prints what it finds as `doctor: KEY VALUE`.

use std::ffi::{c_int, c_void};
use std::io::{Write, stdout};
use std::path::Path;
use std::{fs, ptr};

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::limits::read_byte;

pub const MARK: &str = "doctor: ";
/// Each rank sends the other so many bytes.
pub const SIZE: usize = 1 << 20;

/// A pointer in Open MPI and an `int` in MPICH. Either is passed in the low part of a 64-bit register.
type Handle = usize;
/// Larger than either's `MPI_Status`.
type Status = [u64; 8];

struct Mpi {
    library: Library,
    world: Handle,
    byte: Handle,
    no_info: Handle,
    shared: c_int,
}

/// Calls the function of that name, whose arguments have these types.
macro_rules! call {
    ($mpi:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        let name = stringify!($name);
        let function = $mpi.library.get::<unsafe extern "C" fn($($type),*) -> c_int>(name.as_bytes())?;
        ensure!(function($($argument),*) == 0, "{name} failed");
    }};
}

impl Mpi {
    fn load(path: &Path) -> Result<Self> {
        // SAFETY: it is the library of the user's MPI. The symbols are only taken for their addresses.
        unsafe {
            let library = Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL)?;
            let object =
                |name: &str| Some(*library.get::<*mut c_void>(name.as_bytes()).ok()? as Handle);
            let names = ["ompi_mpi_comm_world", "ompi_mpi_byte", "ompi_mpi_info_null"];
            let (world, byte, no_info, shared) = match names.map(object) {
                [Some(world), Some(byte), Some(no_info)] => (world, byte, no_info, 0),
                // The ABI that MPICH shares with its relatives.
                _ => (0x4400_0000, 0x4c00_010d, 0x1c00_0000, 1),
            };
            Ok(Self {
                library,
                world,
                byte,
                no_info,
                shared,
            })
        }
    }

    /// Sends `bytes` to the other rank, and returns as many of its.
    fn exchange(&self, other: c_int, bytes: &[u8]) -> Result<Vec<u8>> {
        let (mut theirs, count) = (vec![0; bytes.len()], bytes.len() as c_int);
        let (mut request, mut status): (Handle, Status) = Default::default();
        // SAFETY: these are the functions' types, and the buffers last until both operations have ended.
        unsafe {
            call!(self, MPI_Irecv(theirs.as_mut_ptr() => *mut u8, count => c_int, self.byte => Handle,
                other => c_int, 0 => c_int, self.world => Handle, &mut request => *mut Handle));
            call!(self, MPI_Send(bytes.as_ptr() => *const u8, count => c_int, self.byte => Handle,
                other => c_int, 0 => c_int, self.world => Handle));
            call!(self, MPI_Wait(&mut request => *mut Handle, &mut status => *mut Status));
        }
        Ok(theirs)
    }
}

fn tell(key: &str, value: impl std::fmt::Display) -> Result<()> {
    Ok(stdout().write_all(format!("{MARK}{key} {value}\n").as_bytes())?)
}

pub fn run(library: &Path) -> Result<()> {
    // First, since this may be why the rest fails.
    if let Ok(namespace) = fs::read_link("/proc/self/ns/net") {
        tell("network", namespace.display())?;
    }
    // An MPI has exit handlers, so it is never unloaded.
    let mpi = Box::leak(Box::new(Mpi::load(library)?));
    let (mut rank, mut ranks, mut node, mut node_size) = (0, 0, 0, 0);
    // SAFETY: these are the functions' types, and the outputs are large enough for either MPI.
    unsafe {
        call!(mpi, MPI_Init(ptr::null_mut() => *mut c_int, ptr::null_mut() => *mut c_void));
        call!(mpi, MPI_Comm_rank(mpi.world => Handle, &mut rank => *mut c_int));
        call!(mpi, MPI_Comm_size(mpi.world => Handle, &mut ranks => *mut c_int));
        ensure!(
            ranks == 2,
            "the job has {ranks} ranks; the launcher does not belong to this library"
        );
        call!(mpi, MPI_Comm_split_type(mpi.world => Handle, mpi.shared => c_int, 0 => c_int,
            mpi.no_info => Handle, &mut node => *mut Handle));
        call!(mpi, MPI_Comm_size(node => Handle, &mut node_size => *mut c_int));
    }
    tell("node", node_size)?;

    let pattern =
        |rank: c_int| Vec::from_iter((0..SIZE).map(|at| (at % 251) as u8 + 1 + rank as u8));
    let (other, mine) = (1 - rank, pattern(rank));

    let place = [u64::from(std::process::id()), mine.as_ptr() as u64].map(u64::to_ne_bytes);
    let theirs = mpi.exchange(other, place.as_flattened())?;
    let (pid, address) = (theirs.first_chunk().zip(theirs.last_chunk())).context("no address")?;
    match read_byte(
        u64::from_ne_bytes(*pid) as i32,
        u64::from_ne_bytes(*address) as usize,
    ) {
        Ok(byte) if byte == pattern(other)[0] => {}
        Ok(_) => tell(
            "denied",
            format!("rank {rank} cannot see the process of rank {other}"),
        )?,
        Err(error) => tell(
            "denied",
            format!("rank {rank} may not read rank {other}: {error}"),
        )?,
    }
    // It comes last, since a denial ends some MPIs here. It also waits for the other's read.
    ensure!(
        mpi.exchange(other, &mine)? == pattern(other),
        "a message has arrived with wrong bytes"
    );
    // SAFETY: that is its type.
    unsafe { call!(mpi, MPI_Finalize()) };
    tell("done", rank)
}
