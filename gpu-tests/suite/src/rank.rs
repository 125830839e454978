//! One process of a case: its device, its socket to the other process, and what it needs to run.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process;

use memlane_emulator::Control;

use crate::gpu::{Gpu, Kind, Vendor};
use crate::runner::SKIPPED;

pub struct Rank {
    pub vendor: Vendor,
    /// Zero or one.
    pub index: usize,
    pub socket: UnixStream,
}

/// Ends a case that cannot run on this machine.
pub fn skip(needed: &str) -> ! {
    println!("needs {needed}");
    process::exit(SKIPPED)
}

/// Ends a case that cannot run on real hardware.
pub fn emulator() -> Control {
    Control::current().unwrap_or_else(|| skip("the emulator"))
}

impl Rank {
    pub fn new(vendor: Vendor, index: usize) -> Self {
        let socket = io::stdin()
            .as_fd()
            .try_clone_to_owned()
            .expect("the socket")
            .into();
        Self {
            vendor,
            index,
            socket,
        }
    }

    /// Starts the driver on the first device.
    pub fn gpu(&self) -> Gpu {
        Gpu::open(self.vendor, 0)
    }

    /// Starts it on two devices, and leaves the second current.
    pub fn two_gpus(&self) -> [Gpu; 2] {
        if Gpu::count(self.vendor) < 2 {
            skip("two GPUs");
        }
        [0, 1].map(|device| Gpu::open(self.vendor, device))
    }

    /// Shows this process one device only. The driver must not have started.
    pub fn see_only(&self, device: usize) {
        for mask in ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"] {
            // SAFETY: the process has no other thread yet.
            unsafe { std::env::set_var(mask, device.to_string()) };
        }
    }

    /// The name of one of this vendor's lanes, such as `ipc`.
    pub fn lane(&self, suffix: &str) -> String {
        format!("{}_{suffix}", self.vendor.name())
    }

    /// The counter of that lane's bytes.
    pub fn lane_bytes(&self, suffix: &str) -> String {
        format!("lane.{}.bytes", self.lane(suffix))
    }

    /// The first of the two on CUDA, and the second on ROCm.
    pub fn either<T>(&self, cuda: T, rocm: T) -> T {
        if self.vendor == Vendor::Cuda {
            cuda
        } else {
            rocm
        }
    }

    pub fn needs_cuda(&self) {
        if self.vendor != Vendor::Cuda {
            skip("CUDA");
        }
    }

    /// Every way to get device memory with this vendor.
    pub fn device_kinds(&self) -> &'static [Kind] {
        use Kind::*;
        match self.vendor {
            Vendor::Cuda => &[
                Device,
                Managed,
                Pool,
                SharedPool,
                Virtual,
                SharedVirtual,
                Spanning,
            ],
            Vendor::Rocm => &[Device, Managed],
        }
    }

    pub fn tell(&mut self, bytes: &[u8]) {
        let framed = [&bytes.len().to_ne_bytes(), bytes].concat();
        self.socket.write_all(&framed).expect("the other rank");
    }

    pub fn hear(&mut self) -> Vec<u8> {
        let mut length = [0; size_of::<usize>()];
        self.socket.read_exact(&mut length).expect("the other rank");
        let mut bytes = vec![0; usize::from_ne_bytes(length)];
        self.socket.read_exact(&mut bytes).expect("the other rank");
        bytes
    }

    /// Swaps a few bytes with the other rank, and so waits for it.
    pub fn swap(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.tell(bytes);
        self.hear()
    }
}
