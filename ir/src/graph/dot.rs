use super::{Graph, ValueId, text};

impl Graph {
    /// The graph in Graphviz's DOT language. A nested graph is part of its node, and is not drawn.
    pub fn to_dot(&self) -> String {
        let mut lines = vec!["digraph {".to_owned(), "  node [shape=box];".to_owned()];
        let edge = |value: ValueId, to: String| {
            let from = match self.producer(value) {
                Some(node) => format!("n{}", node.index()),
                None => format!("i{}", value.index()),
            };
            let label = quote(&[&self.fact(value).ty().to_string()]);
            format!("  {from} -> {to} [label={label}];")
        };
        for (port, input) in self.signature.inputs.iter().zip(&self.inputs) {
            let label = quote(&[port.name()]);
            lines.push(format!(
                "  i{} [shape=ellipse, label={label}];",
                input.index()
            ));
        }
        for node in self.nodes() {
            let title =
                text::literal(self, node).unwrap_or_else(|| self.op(node).name().to_owned());
            let mut label = vec![title.as_str()];
            label.extend(self.label(node));
            lines.push(format!("  n{} [label={}];", node.index(), quote(&label)));
            for &operand in self.operands(node) {
                lines.push(edge(operand, format!("n{}", node.index())));
            }
        }
        for (position, (port, value)) in self.named_outputs().enumerate() {
            let label = quote(&[port.name()]);
            lines.push(format!("  o{position} [shape=ellipse, label={label}];"));
            lines.push(edge(value, format!("o{position}")));
        }
        lines.join("\n") + "\n}\n"
    }
}

/// A label of these lines. Graphviz reads escapes and HTML entities within quotes, so both are
/// escaped.
fn quote(lines: &[&str]) -> String {
    let escape = |line: &&str| {
        line.replace(char::is_control, "\u{fffd}")
            .replace('\\', "\\\\")
            .replace('"', "\\\"")
            .replace('&', "&amp;")
    };
    let escaped: Vec<String> = lines.iter().map(escape).collect();
    format!("\"{}\"", escaped.join("\\n"))
}
