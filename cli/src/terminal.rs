//! Text from models and files, made safe to print.

/// The text with control characters spelled out, so that a name can neither start a line nor steer
/// the terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .flat_map(|c| {
            if c.is_control() {
                c.escape_default().collect()
            } else {
                vec![c]
            }
        })
        .collect()
}

/// An error with its causes. The lines of a long message are kept, and indented.
pub fn explain(error: &anyhow::Error) -> String {
    format!("{error:#}")
        .lines()
        .map(printable)
        .collect::<Vec<_>>()
        .join("\n    ")
}
