//! The text form, for people and for tests: a line for each node, with short constants written
//! where they are read.

use std::fmt;

use super::{Graph, NodeId, ValueId};
use crate::{Op, Symbol};

const MOST_INLINE_ELEMENTS: usize = 8;

/// ```
/// # use tindra_ir::{Builder, DType, Dim, TensorType};
/// let mut builder = Builder::new();
/// let x = builder.input("x", TensorType::new(DType::F32, [Dim::symbol("n"), 4.into()]))?;
/// let y = builder.reshape(x, &[(-1).into()])?;
/// builder.output("y", y)?;
/// let text = "input %x: f32[n, 4]\n%0 = Reshape %x, [-1]: f32[4*n]\noutput y = %0\n";
/// assert_eq!(builder.finish()?.to_string(), text);
/// # Ok::<(), tindra_ir::Error>(())
/// ```
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_graph(f, self, "")
    }
}

fn write_graph(f: &mut fmt::Formatter<'_>, graph: &Graph, indent: &str) -> fmt::Result {
    // How each value is written where it is read: as a name, a number or a literal.
    let mut spellings = vec![String::new(); graph.values.len()];
    for (port, input) in graph.signature.inputs.iter().zip(&graph.inputs) {
        let spelling = format!("%{}", Symbol::named(port.name()));
        writeln!(f, "{indent}input {spelling}: {}", port.ty())?;
        spellings[input.index()] = spelling;
    }

    let mut numbers = 0..;
    for node in graph.nodes() {
        let results = graph.results(node);
        if let Some(literal) = literal(graph, node) {
            spellings[results[0].index()] = literal;
            continue;
        }
        for (result, number) in results.iter().zip(&mut numbers) {
            spellings[result.index()] = format!("%{number}");
        }
        let spell = |value: ValueId| spellings[value.index()].clone();
        let names = list("", results, spell);
        let operator = operator(graph.op(node));
        let operands = list(" ", graph.operands(node), spell);
        let types = list(": ", results, |value| graph.fact(value).ty().to_string());
        let equals = if results.is_empty() { "" } else { " = " };
        let label = graph
            .label(node)
            .map(|label| format!("  // {label:?}"))
            .unwrap_or_default();
        writeln!(
            f,
            "{indent}{names}{equals}{operator}{operands}{types}{label}"
        )?;
        for body in graph.op(node).bodies() {
            writeln!(f, "{indent}{{")?;
            write_graph(f, body, &format!("{indent}  "))?;
            writeln!(f, "{indent}}}")?;
        }
    }
    for (port, value) in graph.named_outputs() {
        let name = Symbol::named(port.name());
        writeln!(f, "{indent}output {name} = {}", spellings[value.index()])?;
    }
    Ok(())
}

/// The elements in the `Debug` form of a tensor, such as `f32[2] [1.0, 2.0]`, if it lists them.
fn listed_elements(tensor: &impl fmt::Debug) -> Option<String> {
    let described = format!("{tensor:?}");
    let (_type, elements) = described.split_once("] ")?;
    Some(elements.to_owned())
}

/// The values with commas between them and `lead` before them, or nothing if there are none.
fn list(lead: &str, values: &[ValueId], spell: impl Fn(ValueId) -> String) -> String {
    let spelled: Vec<String> = values.iter().map(|&value| spell(value)).collect();
    if values.is_empty() {
        String::new()
    } else {
        format!("{lead}{}", spelled.join(", "))
    }
}

/// The elements of a node that is a short scalar or vector.
pub(super) fn literal(graph: &Graph, node: NodeId) -> Option<String> {
    let (listed, rank) = match graph.op(node) {
        Op::Dims(dims) => (format!("{:?}", dims.elements()), dims.shape().len()),
        Op::Constant(_) => {
            let tensor = graph.fact(graph.results(node)[0]).tensor()?;
            if tensor.len() > MOST_INLINE_ELEMENTS || tensor.shape().len() > 1 {
                return None;
            }
            (listed_elements(tensor)?, tensor.shape().len())
        }
        _ => return None,
    };
    // A scalar goes without the brackets.
    Some(if rank == 0 {
        listed[1..listed.len() - 1].to_owned()
    } else {
        listed
    })
}

/// The operator's name with its attributes, which come from its `Debug` form so that a new operator
/// needs no line here.
pub(super) fn operator(op: &Op) -> String {
    match op {
        Op::Unary(function) => format!("{function:?}"),
        Op::Binary(function) => format!("{function:?}"),
        Op::Transpose(permutation) => format!("Transpose{permutation:?}"),
        Op::Reshape { zero_copies: false } | Op::Cast(_) => op.name().to_owned(),
        Op::MatMul(matmul) => {
            let flags = [
                ("transpose_b", matmul.transpose_b),
                ("allows_int8", matmul.allows_int8),
            ];
            let set = flags.into_iter().filter(|&(_, is_set)| is_set);
            let fields: Vec<String> = set.map(|(name, _)| format!("{name}: true")).collect();
            if fields.is_empty() {
                op.name().to_owned()
            } else {
                format!("MatMul {{ {} }}", fields.join(", "))
            }
        }
        Op::Constant(constant) => match listed_elements(constant) {
            Some(elements) => format!("Constant {elements}"),
            None => "Constant".to_owned(),
        },
        _ => {
            let described = format!("{op:?}");
            match described.find('{').zip(described.rfind('}')) {
                Some((open, close)) if open < close => {
                    format!("{} {}", op.name(), &described[open..=close])
                }
                _ => described,
            }
        }
    }
}
