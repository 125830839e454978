//! Talks to the emulator in this process, without loading a vendor's library or starting the driver.

use std::env;
use std::ffi::{CString, c_char};
use std::sync::OnceLock;

use libloading::Library;

use crate::libraries::DRIVER;
use crate::{MARKER, Report};

/// The emulator that this process runs on.
#[derive(Clone, Copy)]
pub struct Control {
    set: unsafe extern "C" fn(*const c_char, *const c_char) -> bool,
    report: unsafe extern "C" fn(*mut u8, usize) -> usize,
}

impl Control {
    /// `None` unless the process has an emulator's environment: on real hardware, for instance.
    pub fn current() -> Option<Self> {
        static LIBRARY: OnceLock<Library> = OnceLock::new();
        env::var_os(MARKER)?;
        // SAFETY: the library is ours, has no constructor, is never unloaded and has these functions.
        unsafe {
            let library = LIBRARY.get_or_init(|| Library::new(DRIVER).expect("the emulator"));
            Some(Self {
                set: *library
                    .get(b"gpu_emulator_set")
                    .expect("the control interface"),
                report: *library
                    .get(b"gpu_emulator_report")
                    .expect("the control interface"),
            })
        }
    }

    /// The counts, levels and misuse so far.
    pub fn report(&self) -> Report {
        let mut text = vec![0; 16 << 10];
        loop {
            // SAFETY: the buffer has that capacity.
            let length = unsafe { (self.report)(text.as_mut_ptr(), text.len()) };
            if length < text.len() {
                return Report::parse(&String::from_utf8_lossy(&text[..length]));
            }
            text.resize(2 * length, 0);
        }
    }

    /// Changes a setting, such as `FORBID_NULL_STREAM` or `PAUSED`.
    pub fn set(&self, setting: &str, value: impl ToString) {
        let c_string = |text: String| CString::new(text).expect("no null byte");
        let (name, value) = (c_string(setting.into()), c_string(value.to_string()));
        // SAFETY: both are C strings.
        let accepted = unsafe { (self.set)(name.as_ptr(), value.as_ptr()) };
        assert!(accepted, "the emulator refuses {setting}={value:?}");
    }

    /// Makes every call of `function` return `code`. A final `*` matches any ending.
    pub fn fail(&self, function: &str, code: i32) {
        self.set("FAIL", format!("{function}:{code}"));
    }

    /// Lets `skip` calls of `function` through, then fails one with `code`.
    pub fn fail_once(&self, function: &str, code: i32, skip: u64) {
        self.set("FAIL", format!("{function}:{code}:{skip}:1"));
    }

    /// Cancels the injected failures.
    pub fn stop_failing(&self) {
        self.set("FAIL", "");
    }

    /// Acts as if a kernel had faulted on a device: its queued work is lost, and `code` sticks.
    pub fn fault(&self, ordinal: u32, code: i32) {
        self.set("FAULT", format!("{ordinal}:{code}"));
    }

    /// Shuts the driver down, as the end of the process does.
    pub fn shut_down(&self) {
        self.set("SHUT_DOWN", "");
    }

    /// Returns the misuse so far, which then no longer fails the process.
    pub fn take_misuse(&self) -> Vec<String> {
        let misuse = self.report().misuse;
        self.set("FORGIVE", "");
        misuse
    }
}
