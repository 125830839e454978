//! Gathers what the API, the environment and the settings file say, without judging it.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use toml::de::{DeTable, DeValue};

use super::Config;
use crate::{Error, ErrorKind, Result};

const PREFIX: &str = "MEMLANE_";
pub(super) const FILE_VARIABLE: &str = "MEMLANE_CONFIG";
/// The key in a settings file that gives its format, and the format that this release reads.
const FORMAT: (&str, &str) = ("format", "1");
const MAX_FILE: u64 = 1 << 20;

/// Where a setting's value comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SettingSource {
    /// Nothing sets it.
    Default,
    /// [`Config::set`].
    Api,
    /// Its `MEMLANE_*` variable.
    Environment,
    /// The settings file at this path.
    File(PathBuf),
}

impl fmt::Display for SettingSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => formatter.write_str("default"),
            Self::Api => formatter.write_str("api"),
            Self::Environment => formatter.write_str("environment"),
            Self::File(path) => path.display().fmt(formatter),
        }
    }
}

/// One value, under the name that its source uses.
pub(super) struct Given {
    pub(super) key: String,
    pub(super) value: OsString,
    pub(super) source: SettingSource,
}

impl Given {
    pub(super) fn sets(&self, name: &str) -> bool {
        match self.source {
            SettingSource::Environment => self.key == variable(name),
            _ => self.key.trim().eq_ignore_ascii_case(name),
        }
    }
}

/// Everything that was set, strongest first.
#[derive(Default)]
pub(crate) struct Sources(pub(super) Vec<Given>);

/// The variable of the setting `name`.
pub(super) fn variable(name: &str) -> String {
    format!("{PREFIX}{}", name.to_ascii_uppercase().replace('.', "_"))
}

impl Sources {
    /// Reads this process's environment, unless the process has more privileges than its user.
    pub(crate) fn gather(config: &Config) -> Result<Self> {
        // SAFETY: `getauxval` has no preconditions.
        let trusted = unsafe { libc::getauxval(libc::AT_SECURE) } == 0;
        Self::with_environment(config, env::vars_os().filter(|_| trusted))
    }

    pub(super) fn with_environment(
        config: &Config,
        environment: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<Self> {
        let api = config.values.iter().rev().map(|(name, value)| Given {
            key: name.clone(),
            value: value.into(),
            source: SettingSource::Api,
        });
        let mut given: Vec<_> = api.collect();
        let mut file = None;
        for (key, value) in environment {
            let key = key.to_string_lossy();
            // `export NAME=` is how scripts unset a variable.
            if !key.starts_with(PREFIX) || value.as_encoded_bytes().trim_ascii().is_empty() {
                continue;
            }
            if key == FILE_VARIABLE {
                file = Some(PathBuf::from(value));
            } else {
                let source = SettingSource::Environment;
                given.push(Given {
                    key: key.into(),
                    value,
                    source,
                });
            }
        }
        if let Some(path) = file {
            let pairs = read(&path).and_then(|text| parse(&text)).map_err(|why| {
                let message = format!("cannot use {FILE_VARIABLE}={}: {why}", path.display());
                Error::new(ErrorKind::BadSetting, message)
            })?;
            given.extend(pairs.into_iter().map(|(key, value)| Given {
                key,
                value: value.into(),
                source: SettingSource::File(path.clone()),
            }));
        }
        Ok(Self(given))
    }
}

type Parsed<T> = std::result::Result<T, String>;

fn read(path: &Path) -> Parsed<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_FILE {
        return Err("a settings file may have at most 1 MiB".into());
    }
    String::from_utf8(bytes).map_err(|_| "it is not UTF-8 text; save it as UTF-8".into())
}

/// The names and values in a settings file.
pub(super) fn parse(text: &str) -> Parsed<Vec<(String, String)>> {
    let text = text.trim_start_matches('\u{feff}');
    let table = DeTable::parse(text).map_err(|error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        let line = 1 + before.filter(|&byte| byte == b'\n').count();
        format!("line {line}: {}", error.message())
    })?;
    let mut pairs = Vec::new();
    flatten("", table.get_ref(), &mut pairs)?;
    let (key, known) = FORMAT;
    if let Some((_, format)) = pairs.iter().find(|pair| pair.0 == key && pair.1 != known) {
        return Err(format!(
            "it has {key} {format:?}, and this Memlane reads {key} {known}"
        ));
    }
    pairs.retain(|pair| pair.0 != key);
    Ok(pairs)
}

fn flatten(prefix: &str, table: &DeTable<'_>, pairs: &mut Vec<(String, String)>) -> Parsed<()> {
    for (key, value) in table {
        let name = format!("{prefix}{}", key.get_ref());
        let value = match value.get_ref() {
            DeValue::Table(table) => {
                flatten(&format!("{name}."), table, pairs)?;
                continue;
            }
            DeValue::Array(items) => (items.iter().map(|item| scalar(item.get_ref())))
                .collect::<Option<Vec<_>>>()
                .map(|items| items.join(",")),
            value => scalar(value),
        };
        let value = value.ok_or_else(|| {
            format!("{name:?} must be text, a number, true, false or a list of them")
        })?;
        pairs.push((name, value));
    }
    Ok(())
}

fn scalar(value: &DeValue<'_>) -> Option<String> {
    Some(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(n) => i128::from_str_radix(n.as_str(), n.radix())
            .ok()?
            .to_string(),
        DeValue::Float(number) => number.as_str().into(),
        DeValue::Boolean(flag) => flag.to_string(),
        _ => return None,
    })
}
