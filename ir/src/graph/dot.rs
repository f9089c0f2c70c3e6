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
            format!(
                "  {from} -> {to} [label={}];",
                quote(&[&self.fact(value).ty().to_string()])
            )
        };
        for (port, input) in self.signature.inputs.iter().zip(&self.inputs) {
            lines.push(format!(
                "  i{} [shape=ellipse, label={}];",
                input.index(),
                quote(&[port.name()])
            ));
        }
        for node in self.nodes() {
            let title =
                text::literal(self, node).unwrap_or_else(|| self.op(node).name().to_owned());
            let label: Vec<&str> = [title.as_str()]
                .into_iter()
                .chain(self.label(node))
                .collect();
            lines.push(format!("  n{} [label={}];", node.index(), quote(&label)));
            lines.extend(
                self.operands(node)
                    .iter()
                    .map(|&operand| edge(operand, format!("n{}", node.index()))),
            );
        }
        for (position, (port, value)) in self.named_outputs().enumerate() {
            lines.push(format!(
                "  o{position} [shape=ellipse, label={}];",
                quote(&[port.name()])
            ));
            lines.push(edge(value, format!("o{position}")));
        }
        lines.join("\n") + "\n}\n"
    }
}

/// A label of these lines. Graphviz reads escapes and HTML entities within quotes, so both are
/// disarmed.
fn quote(lines: &[&str]) -> String {
    let escape = |line: &&str| {
        let visible: String = line
            .chars()
            .map(|c| {
                if c.is_control() {
                    char::REPLACEMENT_CHARACTER
                } else {
                    c
                }
            })
            .collect();
        visible
            .replace('\\', "\\\\")
            .replace('"', "\\\"")
            .replace('&', "&amp;")
    };
    format!(
        "\"{}\"",
        lines.iter().map(escape).collect::<Vec<_>>().join("\\n")
    )
}
