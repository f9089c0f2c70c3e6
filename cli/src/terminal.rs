//! Text from models and files, made safe to print.

/// The text with control characters spelled out, so that a name can neither start a line nor steer
/// the terminal.
pub fn printable(text: &str) -> String {
    let mut printable = String::new();
    for c in text.chars() {
        if c.is_control() {
            printable.extend(c.escape_default());
        } else {
            printable.push(c);
        }
    }
    printable
}

/// An error with its causes. The lines of a long message are kept, and indented.
pub fn explain(error: &anyhow::Error) -> String {
    format!("{error:#}")
        .lines()
        .map(printable)
        .collect::<Vec<_>>()
        .join("\n    ")
}
