//! The settings file. Every later release must read format 1 as this one does: `tests/stored`
//! keeps files of each release.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use toml::de::{DeTable, DeValue};

/// The key that gives a file's format, and the format of a file that lacks it.
const FORMAT: (&str, &str) = ("format", "1");
const MAX_LENGTH: u64 = 1 << 20;

type Parsed<T> = Result<T, String>;

/// The names and values in the file, or why it cannot be used.
pub(super) fn read(path: &Path) -> Parsed<Vec<(String, String)>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_LENGTH + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_LENGTH {
        return Err("a settings file may have at most 1 MiB".into());
    }
    parse(str::from_utf8(&bytes).map_err(|error| {
        let line = line_at(&bytes, error.valid_up_to());
        format!("line {line} is not UTF-8 text; save the file as UTF-8")
    })?)
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    let before = bytes.iter().take(offset);
    1 + before.filter(|&&byte| byte == b'\n').count()
}

pub(super) fn parse(text: &str) -> Parsed<Vec<(String, String)>> {
    let text = text.trim_start_matches('\u{feff}');
    let table = DeTable::parse(text).map_err(|error| syntax_error(text, &error))?;
    let (key, known) = FORMAT;
    // Another format may have other kinds of value, so this comes first.
    for (name, format) in table.get_ref() {
        let format = scalar(format.get_ref()).unwrap_or_default();
        if name.get_ref().eq_ignore_ascii_case(key) && format.trim() != known {
            return Err(format!(
                "it has {key} {format:?}, and this Memlane reads {key} {known}"
            ));
        }
    }
    let (mut pairs, mut names) = (Vec::new(), BTreeSet::new());
    flatten("", table.get_ref(), &mut pairs)?;
    for (name, _) in &pairs {
        if !names.insert(name.trim().to_ascii_lowercase()) {
            return Err(format!("it sets {name:?} twice"));
        }
    }
    pairs.retain(|pair| !pair.0.eq_ignore_ascii_case(key));
    Ok(pairs)
}

/// Shows the line with its invisible characters spelled out, since they are often the cause.
fn syntax_error(text: &str, error: &toml::de::Error) -> String {
    let number = line_at(text.as_bytes(), error.span().map_or(0, |span| span.start));
    let line = text.lines().nth(number - 1).unwrap_or_default();
    let remedy = if line.contains('\r') {
        "save the file with LF or CRLF line ends"
    } else if line.contains('\0') {
        "save the file as UTF-8"
    } else {
        r#"the file is TOML: write each setting once, as name = "value", with plain spaces and straight quotes"#
    };
    let start: String = line.chars().take(60).collect();
    format!("line {number}, {start:?}: {}; {remedy}", error.message())
}

fn flatten(prefix: &str, table: &DeTable<'_>, pairs: &mut Vec<(String, String)>) -> Parsed<()> {
    for (key, value) in table {
        let name = format!("{prefix}{}", key.get_ref());
        let is_folders = name.eq_ignore_ascii_case("plugin_path");
        let value = match value.get_ref() {
            DeValue::Table(table) => {
                flatten(&format!("{name}."), table, pairs)?;
                continue;
            }
            DeValue::Array(items) => (items.iter().map(|item| scalar(item.get_ref())))
                .collect::<Option<Vec<_>>>()
                .map(|items| items.join(if is_folders { ":" } else { "," })),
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
