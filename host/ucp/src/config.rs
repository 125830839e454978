//! A configuration: the `UCX_` variables, and what the client changes of them.

use std::collections::BTreeMap;

use crate::report::print;
use crate::status::{Status, guard, invalid, status};
use crate::sys::*;

/// Values by their names without `UCX_`.
#[derive(Clone, Default)]
pub struct Config(pub BTreeMap<String, String>);

impl Config {
    /// With a prefix such as `MPI`, `MPI_UCX_TLS` wins over `UCX_TLS`.
    pub fn read(prefix: Option<String>) -> Self {
        // SAFETY: `getauxval` has no preconditions.
        let is_trusted = unsafe { libc::getauxval(libc::AT_SECURE) } == 0;
        let starts = [Some("UCX_".into()), prefix.map(|it| format!("{it}_UCX_"))];
        let mut values = BTreeMap::new();
        for start in starts.iter().flatten().filter(|_| is_trusted) {
            for (name, value) in std::env::vars_os() {
                let value = value.to_string_lossy().trim().to_owned();
                let name = name.to_str().and_then(|name| name.strip_prefix(start));
                values.extend(
                    name.filter(|_| !value.is_empty())
                        .map(|it| (it.into(), value)),
                );
            }
        }
        Self(values)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_read(prefix: Text, _file: Text, config: Out<Box<Config>>) -> Status {
    status(|| {
        config.write(Box::new(Config::read(prefix.get())));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_release(_config: Option<Box<Config>>) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_modify(config: &mut Config, name: Text, value: Text) -> Status {
    status(|| {
        let pair = name.get().zip(value.get());
        let (name, value) = pair.ok_or_else(|| invalid("a setting's name or value is null"))?;
        config.0.insert(name, value.trim().into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_print(config: &Config, stream: *mut libc::FILE, _: Text, flags: u32) {
    guard(|| {
        let mut values = config.0.clone();
        // Clients read from it whether they may pass device memory.
        values.entry("TLS".into()).or_insert("all".into());
        for (name, value) in values
            .iter()
            .filter(|_| flags & UCS_CONFIG_PRINT_CONFIG != 0)
        {
            print(stream, &format!("UCX_{name}={value}\n"));
        }
        Ok(())
    })
}
