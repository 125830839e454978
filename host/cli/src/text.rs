//! Output for people. Text from a peer, a plugin or a path never controls the terminal.

use std::io::{self, Write};
use std::{env, fmt};

use memlane_plugin_api::loader::is_unprintable;
pub use memlane_plugin_api::loader::printable;

/// JSON allows most control characters raw in its strings. This escapes them too.
pub fn json(encoded: &str) -> String {
    let mut text = String::new();
    for character in encoded.chars() {
        if character != '\n' && is_unprintable(character) {
            text += &format!("\\u{:04x}", u32::from(character));
        } else {
            text.push(character);
        }
    }
    text
}

/// Prints a line on standard error in one write, since the ranks of a job share that stream.
pub fn report(line: fmt::Arguments<'_>) {
    _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Like `Parser::parse`, whose complaints would repeat a file's name as it is.
pub fn parse_arguments<T: clap::Parser>() -> T {
    T::try_parse().unwrap_or_else(|error| {
        let tame = env::args_os().map(|word| printable(&word.to_string_lossy()));
        let again = T::try_parse_from(tame).err();
        again.unwrap_or(error).exit()
    })
}

/// A size in the largest unit that holds it exactly.
pub fn size(bytes: usize) -> String {
    memlane_plot::size_text(bytes as u64)
}

/// Writes aligned columns under their headings.
pub fn table<const N: usize>(
    out: &mut impl Write,
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows = rows.into_iter().map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<_> = [headings.map(String::from)]
        .into_iter()
        .chain(rows)
        .collect();
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| widest(column).unwrap_or(0));
    for row in &rows {
        let cells = row.iter().zip(widths);
        let line: String = cells
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}
