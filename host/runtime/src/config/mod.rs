//! Settings: declared once, taken from the API, the environment and a file in that order, and
//! checked before any plugin runs.

mod costs;
mod declarations;
mod file;
#[cfg(all(test, feature = "default"))]
mod page;
mod selection;
mod settings;
mod sources;
mod spelling;
#[cfg(all(test, feature = "default"))]
mod stored;
#[cfg(test)]
mod tests;

use std::fmt;

use memlane_plugin_api::manifest::Linked;

pub(crate) use costs::Costs;
pub(crate) use selection::Selection;
pub use settings::SettingInfo;
pub(crate) use settings::Settings;
pub use sources::SettingSource;
pub(crate) use sources::Sources;
pub(crate) use spelling::suggestion;

/// What the application sets itself. It overrides `MEMLANE_*` variables and the settings file.
#[derive(Clone, Default)]
pub struct Config {
    values: Vec<(String, String)>,
    /// Names, values and their origins.
    fallbacks: Vec<[String; 3]>,
    linked: Vec<Linked>,
}

impl Config {
    /// Leaves everything to the environment, the settings file and the defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a value under the name that it has in the settings file, such as `transports` or
    /// `tcp.linger`. Both are checked when a context is created.
    pub fn set(&mut self, name: &str, value: &str) -> &mut Self {
        self.values.push((name.into(), value.into()));
        self
    }

    /// Sets a value that holds only if neither [`set`](Self::set), a variable nor the settings file
    /// gives one. It is for what was meant for another library, so a setting, plugin, lane or device
    /// that is not here is no error. `origin` names it in messages, as `UCX_TLS=rc` would.
    pub fn set_fallback(&mut self, name: &str, value: &str, origin: &str) -> &mut Self {
        self.fallbacks.push([name, value, origin].map(String::from));
        self
    }

    /// Adds a plugin that is part of this program. A plugin file of the same name wins over it.
    pub fn link(&mut self, plugin: Linked) -> &mut Self {
        self.linked.push(plugin);
        self
    }

    pub(crate) fn linked(&self) -> &[Linked] {
        &self.linked
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter
            .debug_struct("Config")
            .field("values", &self.values))
        .finish_non_exhaustive()
    }
}
