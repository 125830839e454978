//! The application's side of the vendor API. It shares no code with the plugins, so that a mistake
//! in their bindings cannot cancel out here.

mod memory;

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use libloading::Library;

pub use memory::{GRANULE, Kind, Memory};

/// A vendor's API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    /// The CUDA driver API.
    Cuda,
    /// HIP.
    Rocm,
}

impl Vendor {
    /// Its plugin, which is also the name of its device memory.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Rocm => "rocm",
        }
    }

    /// The vendor of that name.
    pub fn named(name: &str) -> Option<Self> {
        [Self::Cuda, Self::Rocm]
            .into_iter()
            .find(|vendor| vendor.name() == name)
    }

    fn libraries(self) -> &'static [&'static str] {
        match self {
            Self::Cuda => &["libcuda.so.1"],
            Self::Rocm => &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"],
        }
    }
}

/// The code of the function `$name`, whose argument types are those of the arguments.
#[macro_export]
macro_rules! try_call {
    ($gpu:expr, $name:ident($($argument:expr),*)) => {{
        let function: unsafe extern "C" fn($($crate::try_call!(@infer $argument)),*) -> i32 =
            $gpu.function(stringify!($name));
        #[allow(clippy::macro_metavars_in_unsafe, reason = "test code calls the vendor freely")]
        // SAFETY: callers pass what the vendor's header asks for.
        let code = unsafe { function($($argument),*) };
        code
    }};
    (@infer $argument:expr) => { _ };
}

/// Calls a function that must succeed; or one of two, the first for CUDA and the second for HIP.
#[macro_export]
macro_rules! call {
    ($gpu:expr, $name:ident $arguments:tt) => {
        assert_eq!($crate::try_call!($gpu, $name $arguments), 0, stringify!($name))
    };
    ($gpu:expr, $cuda:ident $cuda_arguments:tt, $hip:ident $hip_arguments:tt) => {
        match $gpu.vendor {
            $crate::gpu::Vendor::Cuda => $crate::call!($gpu, $cuda $cuda_arguments),
            $crate::gpu::Vendor::Rocm => $crate::call!($gpu, $hip $hip_arguments),
        }
    };
}

/// The handle of a legacy IPC export.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct IpcHandle(pub [u8; 64]);

/// One device, with its primary context and a stream.
#[derive(Clone, Copy)]
pub struct Gpu {
    /// Whose it is.
    pub vendor: Vendor,
    /// Its ordinal.
    pub device: i32,
    /// A non-blocking stream.
    pub stream: usize,
    context: usize,
    library: &'static Library,
}

impl Gpu {
    /// Loads the vendor's library without starting the driver. Only `function` works on the result.
    pub fn load(vendor: Vendor) -> Option<Self> {
        static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
        // SAFETY: these are the vendors' libraries, or stand in for them.
        let open = |name: &&str| unsafe { Library::new(name) }.ok();
        let library = LIBRARY.get_or_init(|| vendor.libraries().iter().find_map(open));
        Some(Self {
            vendor,
            device: 0,
            stream: 0,
            context: 0,
            library: library.as_ref()?,
        })
    }

    /// Starts the driver, and tells how many devices are visible.
    pub fn count(vendor: Vendor) -> i32 {
        let (gpu, mut count) = (Self::load(vendor).expect("the vendor's library"), 0i32);
        call!(gpu, cuInit(0), hipInit(0));
        call!(
            gpu,
            cuDeviceGetCount(&raw mut count),
            hipGetDeviceCount(&raw mut count)
        );
        count
    }

    /// Like `count`, but in another process, so that this one's driver stays as it is.
    pub fn count_elsewhere(vendor: Vendor) -> i32 {
        let mut status = 0;
        // SAFETY: cases call this before they start any thread, and the child only exits.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(Self::count(vendor)),
                child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
            }
        }
        assert!(libc::WIFEXITED(status));
        libc::WEXITSTATUS(status)
    }

    /// Starts the driver, and makes a device current.
    pub fn open(vendor: Vendor, device: i32) -> Self {
        assert!(device < Self::count(vendor), "there is no device {device}");
        let mut gpu = Self {
            device,
            ..Self::load(vendor).expect("the vendor's library")
        };
        let (mut context, mut stream) = (0usize, 0usize);
        if vendor == Vendor::Cuda {
            call!(gpu, cuDevicePrimaryCtxRetain(&raw mut context, device));
        }
        gpu.context = context;
        gpu.select();
        call!(
            gpu,
            cuStreamCreate(&raw mut stream, 1),
            hipStreamCreateWithFlags(&raw mut stream, 1)
        );
        Self { stream, ..gpu }
    }

    /// Makes a CUDA context that is not the primary one, and leaves it current.
    pub fn in_new_context() -> Self {
        Self::count(Vendor::Cuda);
        let (gpu, mut context, mut stream) = (
            Self::load(Vendor::Cuda).expect("the library"),
            0usize,
            0usize,
        );
        call!(gpu, cuCtxCreate_v2(&raw mut context, 0, 0));
        call!(gpu, cuStreamCreate(&raw mut stream, 1));
        Self {
            context,
            stream,
            ..gpu
        }
    }

    /// The same device with another stream. Zero is the null stream.
    pub fn on_stream(self, stream: usize) -> Self {
        Self { stream, ..self }
    }

    /// A function of the library.
    pub fn function<F: Copy>(&self, name: &str) -> F {
        // SAFETY: calling the result is unsafe, and that is where its type matters.
        *unsafe { self.library.get(name.as_bytes()) }.expect(name)
    }

    /// The device's model.
    pub fn name(&self) -> String {
        let mut name = [0u8; 128];
        let (room, device) = (name.as_mut_ptr().cast::<c_char>(), self.device);
        call!(
            self,
            cuDeviceGetName(room, 127, device),
            hipDeviceGetName(room, 127, device)
        );
        let name = CStr::from_bytes_until_nul(&name).expect("a final NUL");
        name.to_string_lossy().into_owned()
    }

    /// The driver's version, in its vendor's form.
    pub fn version(&self) -> i32 {
        let mut version = 0i32;
        call!(
            self,
            cuDriverGetVersion(&raw mut version),
            hipRuntimeGetVersion(&raw mut version)
        );
        version
    }

    /// Runs `work` while the stream captures a graph, and checks that the capture survives.
    pub fn capturing(&self, work: impl FnOnce()) {
        const GLOBAL: u32 = 0;
        let (stream, mut graph) = (self.stream, 0usize);
        call!(
            self,
            cuStreamBeginCapture_v2(stream, GLOBAL),
            hipStreamBeginCapture(stream, GLOBAL)
        );
        work();
        call!(
            self,
            cuStreamEndCapture(stream, &raw mut graph),
            hipStreamEndCapture(stream, &raw mut graph)
        );
    }

    /// Makes this device current on the thread.
    pub fn select(&self) {
        call!(
            self,
            cuCtxSetCurrent(self.context),
            hipSetDevice(self.device)
        );
    }

    /// The thread's current context or device.
    pub fn current(&self) -> usize {
        let mut current = 0usize;
        call!(
            self,
            cuCtxGetCurrent(&raw mut current),
            hipGetDevice(&raw mut current)
        );
        current
    }

    /// Destroys the context with everything in it, and starts again.
    pub fn reset(self) -> Self {
        self.select();
        call!(
            self,
            cuDevicePrimaryCtxReset_v2(self.device),
            hipDeviceReset()
        );
        Self::open(self.vendor, self.device)
    }

    /// The bytes that are free on the device.
    pub fn free_bytes(&self) -> usize {
        let (mut free, mut total) = (0usize, 0usize);
        let (out, unused) = (&raw mut free, &raw mut total);
        call!(
            self,
            cuMemGetInfo_v2(out, unused),
            hipMemGetInfo(out, unused)
        );
        free
    }

    /// Enqueues a copy on the stream.
    pub fn start_copy(&self, to: u64, from: u64, length: usize) {
        let stream = self.stream;
        call!(
            self,
            cuMemcpyAsync(to, from, length, stream),
            hipMemcpyAsync(to, from, length, 4, stream)
        );
    }

    /// Waits for the stream.
    pub fn finish(&self) {
        call!(
            self,
            cuStreamSynchronize(self.stream),
            hipStreamSynchronize(self.stream)
        );
    }

    /// Holds the stream until the first word of some pinned memory is at least one.
    pub fn hold_stream(&self, flag: &Memory) {
        let (stream, flag) = (self.stream, flag.address);
        call!(
            self,
            cuStreamWaitValue32_v2(stream, flag, 1, 0),
            hipStreamWaitValue32(stream, flag, 1, 0, u32::MAX)
        );
    }

    /// Exports plain device memory.
    pub fn export(&self, memory: &Memory) -> IpcHandle {
        let mut handle = IpcHandle([0; 64]);
        let (out, address) = (&raw mut handle, memory.address);
        call!(
            self,
            cuIpcGetMemHandle(out, address),
            hipIpcGetMemHandle(out, address)
        );
        handle
    }

    /// Maps another process's memory for the life of this one.
    pub fn import(&self, handle: IpcHandle) -> u64 {
        let mut address = 0u64;
        let (out, lazy) = (&raw mut address, i32::from(self.version() >= 60_000_000));
        call!(
            self,
            cuIpcOpenMemHandle_v2(out, handle, 1),
            hipIpcOpenMemHandle(out, handle, lazy)
        );
        address
    }

    /// Runs a CUDA kernel that stores to a bad address, which fails the context for good.
    pub fn run_faulting_kernel(&self) {
        self.launch_faulting_kernel();
        assert_ne!(try_call!(self, cuStreamSynchronize(self.stream)), 0);
    }

    /// The same without waiting, so that the driver has not been asked about it.
    pub fn launch_faulting_kernel(&self) {
        const CODE: &CStr = c".version 7.0\n.target sm_52\n.address_size 64\n\
            .visible .entry fault() { .reg .b64 a; mov.u64 a, 8; st.global.u64 [a], a; ret; }";
        let (mut module, mut kernel, none) = (0usize, 0usize, 0usize);
        call!(self, cuModuleLoadData(&raw mut module, CODE.as_ptr()));
        call!(
            self,
            cuModuleGetFunction(&raw mut kernel, module, c"fault".as_ptr())
        );
        call!(
            self,
            cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, self.stream, none, none)
        );
    }
}
