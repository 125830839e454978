//! Contexts.

use std::ffi::c_char;
use std::sync::Arc;

use memlane::{Config, Context, Error, ErrorKind, Result};

use crate::argument::{growable, input, known_flags, required, text};
use crate::handle::{self, Kind, Opaque};
use crate::keys::ContextKeys;
use crate::status::{guard, memlane_status_t};

/// The loaded plugins and the settings.
pub struct memlane_context_t {
    pub(crate) context: Context,
    pub(crate) keys: Arc<ContextKeys>,
}

impl Opaque for memlane_context_t {
    const KINDS: &[Kind] = &[Kind::Context];
    const NAME: &str = "context";
}

pub fn context_of<'call>(context: *mut memlane_context_t) -> Result<&'call Context> {
    handle::get(context).map(|context| &context.context)
}

/// For memlane_context_create().
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_context_params_t {
    pub size: u64,
    /// None is defined.
    pub flags: u64,
    /// Strings such as "transports=shm,tcp", then a null pointer. They override MEMLANE_*
    /// variables and the settings file.
    pub settings: *const *const c_char,
}
growable!(memlane_context_params_t);

/// Reads the settings and loads the plugins.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_context_create(
    params: *const memlane_context_params_t,
    context: Option<&mut *mut memlane_context_t>,
) -> memlane_status_t {
    guard(|| {
        let (context, mut config) = (required(context, "context")?, Config::new());
        // SAFETY: the header describes the struct and its list.
        unsafe {
            let params = input(params, "params")?;
            known_flags(params.flags, 0)?;
            let mut next = params.settings;
            while !next.is_null() && !next.read().is_null() {
                let setting = text(next.read(), "params->settings")?;
                let (name, value) = setting.split_once('=').ok_or_else(|| {
                    Error::new(
                        ErrorKind::BadSetting,
                        format!("the setting {setting:?} is not of the form NAME=VALUE"),
                    )
                })?;
                config.set(name, value);
                next = next.add(1);
            }
        }
        *context = handle::insert(memlane_context_t {
            context: Context::with_config(&config)?,
            keys: ContextKeys::new(),
        })?;
        Ok(())
    })
}

/// Ends the handle. The context's workers and allocations keep working.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_context_destroy(context: *mut memlane_context_t) -> memlane_status_t {
    guard(|| handle::destroy(context))
}
