//! Recognises attention over `Concat(past, new)`, as PyTorch, optimum and ONNX's own operator have
//! it.

use crate::op::resolve_axis;
use crate::{DType, Graph, NodeId, Op, ValueId};

/// The axis of `[batch, heads, positions, depth]` along which a cache grows.
const POSITIONS: usize = 2;

/// A past tensor that only grows, goes into one attention, and is handed on.
pub struct Concatenated {
    pub attention: NodeId,
    /// Whether it holds that one's keys, rather than its values.
    pub is_key: bool,
    /// What is appended.
    pub new: ValueId,
    /// The type in which it is attended to.
    pub dtype: DType,
    /// The concatenation, and the casts around it.
    pub nodes: Vec<NodeId>,
}

pub fn recognise(graph: &Graph, past: ValueId, present: ValueId) -> Option<Concatenated> {
    let is_cast = |node: NodeId| matches!(graph.op(node), Op::Cast(_));
    let mut nodes = Vec::new();

    // A model that computes in 16 bits may take and give its caches in 32.
    let mut old = past;
    let mut concat = graph.sole_reader(past)?;
    if is_cast(concat) {
        nodes.push(concat);
        old = graph.results(concat)[0];
        concat = graph.sole_reader(old)?;
    }
    let (&Op::Concat { axis }, &[first, new]) = (graph.op(concat), graph.operands(concat)) else {
        return None;
    };
    let whole = graph.results(concat)[0];
    let is_append = first == old && new != old && resolve_axis(axis, 4) == Ok(POSITIONS);
    if !is_append || graph.fact(whole).rank() != Some(4) {
        return None;
    }
    nodes.push(concat);

    let dtype = graph.fact(whole).dtype();
    if present != whole {
        let cast = graph.producer(present)?;
        let is_only_handed_on = graph.readers(present).is_empty() && !graph.is_output(whole);
        let loses_nothing = graph.fact(present).dtype() == DType::F32 && dtype.bits() == 16;
        if !is_cast(cast) || graph.operands(cast) != [whole] || !is_only_handed_on || !loses_nothing
        {
            return None;
        }
        nodes.push(cast);
    } else if old != past {
        return None;
    }

    // Nothing else may see the whole.
    let mut readers = graph
        .readers(whole)
        .iter()
        .filter(|node| !nodes.contains(node));
    let (Some(&attention), None) = (readers.next(), readers.next()) else {
        return None;
    };
    let operands = graph.operands(attention);
    let uses = operands.iter().filter(|&&operand| operand == whole).count();
    let times_given = graph.outputs().iter().filter(|&&x| x == present).count();
    let is_attention = matches!(graph.op(attention), Op::Attention(_));
    if !is_attention || uses != 1 || times_given != 1 || !operands[1..3].contains(&whole) {
        return None;
    }
    Some(Concatenated {
        attention,
        is_key: operands[1] == whole,
        new,
        dtype,
        nodes,
    })
}
