//! The control interface, for tests. Its calls are not counted and never start the driver.

use std::ffi::c_char;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::boundary::{In, Out};
use crate::error::Error;
use crate::model::{Gpu, Phase};

/// Written by a vendor library's constructor, which the dynamic loader orders before its calls.
static ROCM_VERSION: AtomicU32 = AtomicU32::new(0);

/// The major version of ROCm that is emulated; `None` for CUDA.
pub fn rocm_version() -> Option<u32> {
    Some(ROCM_VERSION.load(Relaxed)).filter(|&version| version != 0)
}

#[unsafe(no_mangle)]
extern "C" fn gpu_emulator_identify(rocm_version: u32) {
    ROCM_VERSION.store(rocm_version, Relaxed);
}

/// Changes a setting, or acts on `FAULT` (`ORDINAL:CODE`), `SHUT_DOWN` or `FORGIVE`.
#[unsafe(no_mangle)]
extern "C" fn gpu_emulator_set(name: In<c_char>, value: In<c_char>) -> bool {
    let set = || {
        let (name, value) = (name.text().ok()?, value.text().ok()?);
        let mut gpu = Gpu::lock();
        match name.as_str() {
            "FAULT" => {
                let (ordinal, code) = value.split_once(':')?;
                let device = gpu.device(ordinal.parse().ok()?).ok()?;
                gpu.fault(device, Error(code.parse().ok()?));
            }
            "SHUT_DOWN" => gpu.phase = Phase::ShutDown,
            "FORGIVE" => {
                gpu.ledger.misuse.clear();
                gpu.save_report();
            }
            _ => gpu.settings.set(&name, &value)?,
        }
        gpu.wake();
        Some(())
    };
    set().is_some()
}

/// Writes the report as a C string, cut to fit, and returns its whole length.
#[unsafe(no_mangle)]
extern "C" fn gpu_emulator_report(buffer: Out<u8>, capacity: usize) -> usize {
    let report = Gpu::lock().report();
    let _ = buffer.set_text(capacity, &report);
    report.len()
}
