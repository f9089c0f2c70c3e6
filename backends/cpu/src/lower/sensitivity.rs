//! Finds the values whose last bits matter.
//!
//! Several shortcuts change only rounding: Winograd's algorithm, merged scales, a multiplication in
//! place of a division. A network's next layer hides that, but a `Floor` turns 2.9999998 into 2. So
//! each such node marks the values that reach it through exact operators, and lowering takes no
//! shortcut to those.

use tindra_backend::Result;
use tindra_ir::op::{BinaryOp, CacheOp, UnaryOp};
use tindra_ir::{DType, Graph, NodeId, Op, ValueId};

use super::constants::Constants;

/// How much a value's rounding matters. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sensitivity {
    /// It only goes into sums with trained weights, or the like.
    None,
    /// The caller sees it, or a logarithm or a division magnifies it. A tiny number must not become
    /// zero, and a whole quotient must be whole.
    Visible,
    /// It is compared, so zeros and ties must be exact.
    Compared,
    /// It is rounded to an integer, so even a logarithm must be right to its last bit.
    Rounded,
}

/// The sensitivity of each value, if the graph's outputs have this one.
pub fn find(
    graph: &Graph,
    constants: &mut Constants<'_>,
    outputs: Sensitivity,
) -> Result<Vec<Sensitivity>> {
    let mut by_value = vec![Sensitivity::None; graph.values().len()];
    for output in graph.outputs() {
        by_value[output.index()] = outputs;
    }
    for node in graph.nodes().rev() {
        let of_results = graph.results(node).iter().map(|x| by_value[x.index()]);
        let inherited = of_results.max().unwrap_or(Sensitivity::None);
        let mut needed = own_need(graph, node);
        if inherited > needed && can_be_exact(graph, constants, node)? {
            needed = inherited;
        }
        for operand in graph.operands(node) {
            by_value[operand.index()] = by_value[operand.index()].max(needed);
        }
    }
    Ok(by_value)
}

/// The greatest need of any node in a graph.
pub fn greatest_in(graph: &Graph) -> Sensitivity {
    let needs = graph.nodes().map(|node| own_need(graph, node));
    needs.max().unwrap_or(Sensitivity::None)
}

/// What a node needs of its operands, whatever reads its results.
fn own_need(graph: &Graph, node: NodeId) -> Sensitivity {
    use {BinaryOp as B, UnaryOp as U};
    let op = graph.op(node);
    if let Some(need) = op.bodies().iter().map(|body| greatest_in(body)).max() {
        return need;
    }
    let operands = graph.operands(node);
    if !operands.iter().any(|&x| graph.fact(x).dtype().is_float()) {
        return Sensitivity::None;
    }
    match op {
        Op::Unary(U::Floor | U::Ceil | U::Round) | Op::Binary(B::Mod | B::Fmod) => {
            Sensitivity::Rounded
        }
        Op::Cast(cast) if cast.to.is_integer() || cast.to == DType::String => Sensitivity::Rounded,
        Op::Range | Op::BitCast(_) | Op::Forest(_) | Op::Feature(_) => Sensitivity::Rounded,
        Op::Binary(op) if op.is_comparison() && is_insensitive_comparison(graph, node) => {
            Sensitivity::None
        }
        Op::Binary(B::Equal) => Sensitivity::Rounded,
        Op::Binary(op) if op.is_comparison() => Sensitivity::Compared,
        Op::Cast(cast) if cast.to == DType::Bool => Sensitivity::Compared,
        Op::Unary(U::Sign) | Op::NonZero | Op::Unique { .. } => Sensitivity::Compared,
        Op::ArgExtreme { .. } | Op::TopK { .. } | Op::ArgMaxPool { .. } => Sensitivity::Compared,
        Op::NonMaxSuppression { .. } | Op::Custom(_) => Sensitivity::Compared,
        Op::Unary(U::Log | U::Reciprocal | U::Sqrt) | Op::Binary(B::Div | B::Pow) => {
            Sensitivity::Visible
        }
        // A whole quotient is often exactly between two steps.
        Op::Quantize(_) if reads(graph, node, |op| *op == Op::Binary(B::Div)) => {
            Sensitivity::Visible
        }
        _ => Sensitivity::None,
    }
}

/// Whether a node's first operand comes from such an operator.
fn reads(graph: &Graph, node: NodeId, is_such: impl Fn(&Op) -> bool) -> bool {
    let producer = graph.producer(graph.operands(node)[0]);
    producer.is_some_and(|producer| is_such(graph.op(producer)))
}

/// Whether a comparison only looks for NaN or infinity, or is part of an activation such as
/// `Where(x > 0, x, slope * x)`. Networks have these in every layer.
fn is_insensitive_comparison(graph: &Graph, node: NodeId) -> bool {
    let &[a, b] = graph.operands(node) else {
        return false;
    };
    let number = graph.fact(b).scalar();
    if a == b || number.is_some_and(|number| !number.is_finite()) {
        return true;
    }
    let keeps_input = |&reader: &NodeId| {
        *graph.op(reader) == Op::Where && graph.operands(reader)[1..].contains(&a)
    };
    let result = graph.results(node)[0];
    number == Some(0.0)
        && *graph.op(node) != Op::Binary(BinaryOp::Equal)
        && !graph.is_output(result)
        && graph.readers(result).iter().all(keeps_input)
}

/// Whether exact operands can give the node exact results, so that it passes its needs on to them.
fn can_be_exact(graph: &Graph, constants: &mut Constants<'_>, node: NodeId) -> Result<bool> {
    Ok(match graph.op(node) {
        // A softmax's tiny weights may be all that is in a sum.
        Op::MatMul(_) if reads(graph, node, |op| matches!(op, Op::Softmax { .. })) => true,
        Op::MatMul(_) | Op::Conv(_) | Op::ConvTranspose(_) => {
            let mut is_exact = true;
            for &operand in &graph.operands(node)[..2] {
                is_exact &= !is_trained(graph, constants, operand)?;
            }
            is_exact
        }
        Op::Shape => false,
        Op::Softmax { .. } | Op::LayerNorm(_) | Op::RmsNorm(_) => false,
        Op::Cache(CacheOp::Attend(_)) | Op::Attention(_) | Op::Recurrent(_) | Op::Dft { .. } => {
            false
        }
        Op::Quantize(_) | Op::DynamicQuantize => false,
        _ => true,
    })
}

/// Whether a value is a constant that does not [look hand-made](crate::kernels::look_hand_made).
pub fn is_trained(graph: &Graph, constants: &mut Constants<'_>, value: ValueId) -> Result<bool> {
    if !constants.is_constant(value) {
        return Ok(false);
    }
    // Dequantizing only to look at the weights would take long, and they are seldom hand-made.
    let mut stored = value;
    while let Some((op, &[operand, ..])) = graph.definition(stored) {
        if matches!(op, Op::Dequantize(_)) {
            return Ok(true);
        }
        stored = operand;
    }
    let constant = constants.get(graph, stored)?;
    Ok(!constants.packer.is_hand_made(&constant)?)
}
