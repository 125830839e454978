//! What the driver does without Memlane: plain copies in one process, and plain IPC copies between
//! two, counted as `memlane perf` counts them. Usage: `gpu-baseline cuda|rocm SIZE…`.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, io};

use memlane_gpu_suite::gpu::{Gpu, IpcHandle, Kind, Vendor};

/// Set in the second process.
const PEER: &str = "GPU_BASELINE_PEER";
/// Each figure is measured for about this long.
const PERIOD: Duration = Duration::from_millis(40);
/// Copies in flight when measuring bandwidth.
const WINDOW: usize = 32;

/// The median time of `round`, in seconds.
fn median(mut round: impl FnMut()) -> f64 {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 5 || start.elapsed() < PERIOD {
        let before = Instant::now();
        round();
        times.push(before.elapsed());
    }
    times.sort();
    times[times.len() / 2].as_secs_f64()
}

/// Spins on the socket, as a transport would on shared memory.
fn await_byte(socket: &mut UnixStream) -> bool {
    loop {
        match socket.read(&mut [0]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            read => return read.is_ok_and(|count| count == 1),
        }
    }
}

fn main() -> io::Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let vendor = arguments.first().and_then(|name| Vendor::named(name));
    let sizes: Option<Vec<usize>> = arguments
        .iter()
        .skip(1)
        .map(|size| size.parse().ok())
        .collect();
    let (Some(vendor), Some(sizes)) = (vendor, sizes.filter(|sizes| !sizes.is_empty())) else {
        eprintln!("usage: gpu-baseline cuda|rocm SIZE...");
        std::process::exit(2);
    };
    let (mut socket, child) = if env::var_os(PEER).is_some() {
        (
            UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?),
            None,
        )
    } else {
        let (near, far) = UnixStream::pair()?;
        let mut peer = Command::new(env::current_exe()?);
        (
            near,
            Some(
                peer.args(&arguments)
                    .env(PEER, "1")
                    .stdin(OwnedFd::from(far))
                    .spawn()?,
            ),
        )
    };

    let (gpu, largest) = (
        Gpu::open(vendor, 0),
        sizes.iter().copied().max().unwrap_or(1),
    );
    let [here, there, pinned] =
        [Kind::Device, Kind::Device, Kind::Pinned].map(|kind| gpu.allocate(kind, largest));
    let mut handle = IpcHandle([0; 64]);
    socket.write_all(&gpu.export(&there).0)?;
    socket.read_exact(&mut handle.0)?;
    let imported = gpu.import(handle);
    let copy = |to, from, size, count| {
        (0..count).for_each(|_| gpu.start_copy(to, from, size));
        gpu.finish();
    };
    socket.write_all(&[0])?;
    socket.read_exact(&mut [0])?;

    let Some(mut child) = child else {
        let mut size = [0; 8];
        while socket.read_exact(&mut size).is_ok() {
            // It sleeps between sizes, so that it leaves the other process's figures alone.
            socket.set_nonblocking(true)?;
            let mut turn = [1];
            while turn[0] == 1 {
                match socket.read(&mut turn) {
                    Ok(1) if turn[0] == 1 => {
                        copy(here.address, imported, usize::from_ne_bytes(size), 1);
                        socket.write_all(&turn)?;
                    }
                    Ok(0) => return Ok(()),
                    _ => {}
                }
            }
            socket.set_nonblocking(false)?;
        }
        return Ok(());
    };

    socket.set_nonblocking(true)?;
    println!(
        "{}\n{:<16}{:>12}{:>14}{:>12}",
        gpu.name(),
        "copy",
        "bytes",
        "latency (us)",
        "GB/s"
    );
    let copies = [
        ("host to device", here.address, pinned.address),
        ("device to host", pinned.address, here.address),
        ("device", here.address, there.address),
        ("IPC", here.address, imported),
    ];
    for (name, to, from) in copies {
        for &size in &sizes {
            let latency = median(|| copy(to, from, size, 1)) * 1e6;
            let bandwidth = (size * WINDOW) as f64 / median(|| copy(to, from, size, WINDOW)) / 1e9;
            println!("{name:<16}{size:>12}{latency:>14.2}{bandwidth:>12.3}");
        }
    }
    // The processes take turns, as in a latency test. On one GPU, each turn switches its context.
    for &size in &sizes {
        socket.write_all(&size.to_ne_bytes())?;
        let round_trip = median(|| {
            copy(here.address, imported, size, 1);
            assert!(
                socket.write_all(&[1]).is_ok() && await_byte(&mut socket),
                "the peer ended"
            );
        });
        socket.write_all(&[0])?;
        println!(
            "{:<16}{size:>12}{:>14.2}",
            "IPC ping-pong",
            round_trip / 2.0 * 1e6
        );
    }
    drop(socket);
    assert!(child.wait()?.success(), "the peer failed");
    Ok(())
}
