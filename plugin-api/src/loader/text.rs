//! Text from a peer, a plugin or a path, made safe to show.

/// Whether a character can end a line, steer a terminal or reverse the text after it.
pub fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` on one line, with such characters spelled out. A second pass changes nothing.
pub fn printable(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unprintable(character) {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_could_mislead_is_spelled_out() {
        let line = printable("é 涪 \"a\\b\"\x1b[2J\r\n\u{9b}\u{2028}\u{202e}");
        assert_eq!(line, r#"é 涪 "a\b"\u{1b}[2J\r\n\u{9b}\u{2028}\u{202e}"#);
        assert_eq!(printable(&line), line);
    }
}
