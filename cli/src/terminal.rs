//! Text from models, files and workers, made safe to print.

use std::io::{self, Write};

/// Whether a character could steer the terminal, start a line, reorder text or hide in it.
fn is_unsafe(c: char) -> bool {
    let is_separator = matches!(c, '\u{2028}' | '\u{2029}');
    let is_bidirectional = matches!(
        c,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{206f}'
    );
    // The joiners U+200C and U+200D are not among these, since some scripts need them.
    let is_invisible = matches!(
        c,
        '\u{ad}'
            | '\u{180e}'
            | '\u{200b}'
            | '\u{2060}'..='\u{2064}'
            | '\u{feff}'
            | '\u{fff9}'..='\u{fffb}'
            | '\u{e0000}'..='\u{e007f}'
    );
    c.is_control() || is_separator || is_bidirectional || is_invisible
}

/// The lines of `text`, with each unsafe character in them replaced by its `spelling`.
fn lines_with(text: &str, spelling: impl Fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c != '\n' && is_unsafe(c) {
            safe += &spelling(c);
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Text of several lines, with unsafe characters spelled out.
fn printable_lines(text: &str) -> String {
    lines_with(text, |c| c.escape_default().to_string())
}

/// As [`printable_lines`], for text that is indented with tabs.
pub fn printable_prose(text: &str) -> String {
    Vec::from_iter(text.split('\t').map(printable_lines)).join("\t")
}

/// A name with unsafe characters spelled out, so that it can neither start a line nor steer the
/// terminal.
pub fn printable(text: &str) -> String {
    printable_lines(text).replace('\n', "\\n")
}

/// The same JSON value, with unsafe characters escaped. They can only be within its strings.
pub fn printable_json(json: &str) -> String {
    lines_with(json, |c| {
        let mut units = [0; 2];
        let units = c.encode_utf16(&mut units).iter();
        units.map(|unit| format!("\\u{unit:04x}")).collect()
    })
}

/// The same graph for Graphviz, with unsafe characters spelled out. They can only be within its
/// quoted labels, where a backslash is doubled.
pub fn printable_dot(dot: &str) -> String {
    lines_with(dot, |c| format!("\\{}", c.escape_default()))
}

/// An error with its causes. The lines of a long message are kept, and indented.
pub fn explain(error: &anyhow::Error) -> String {
    printable_lines(format!("{error:#}").trim_end_matches('\n')).replace('\n', "\n    ")
}

/// Passes on text with [`printable_lines`], so that nothing that a command prints is left out.
/// Each write must hold whole characters, as those of `write!` do.
pub struct Terminal<W>(pub W);

impl<W: Write> Write for Terminal<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let text = printable_lines(&String::from_utf8_lossy(bytes));
        self.0.write_all(text.as_bytes())?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAME: &str = "é\u{1b}\u{7f}\u{9b}\u{202e}\u{2067}\u{2028}\u{e0041}\r\n字";

    #[test]
    fn unsafe_characters_are_spelled_out_and_others_stay() {
        assert_eq!(
            printable(NAME),
            r"é\u{1b}\u{7f}\u{9b}\u{202e}\u{2067}\u{2028}\u{e0041}\r\n字"
        );
    }

    #[test]
    fn escaped_json_has_the_same_value() {
        let value = serde_json::json!({ NAME: [NAME] });
        let json = printable_json(&format!("{value:#}"));
        assert!(!json.contains(|c| c != '\n' && is_unsafe(c)));
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&json).unwrap(),
            value
        );
    }
}
