//! Brings a graph to the form that backends match against.
//!
//! Graphs are never edited, so a [`Sweep`] copies one node by node. It offers each copy to the
//! rules, which look back at the new graph and may answer with another value; the nodes that they
//! add are offered to the rules in turn. What nobody reads any more is pruned after the sweep. A
//! rule looks a bounded distance back and the number of sweeps is fixed, so the time is linear.

mod activations;
mod attention;
mod broadcasts;
mod fold;
mod identities;
mod iota;
mod narrow;
mod nested;
mod norms;
mod padding;
mod pattern;
mod quantized;
mod sweep;
mod views;

use fold::ConstantFolder;
pub(crate) use iota::non_negative_start;
use sweep::{NodeView, Sweep};

use crate::{Graph, Op, Value, ValueId};

/// Computes a node's results from its operands, or gives `None` if it cannot.
pub type Evaluator<'a> = dyn Fn(&Op, &[Value]) -> Option<Vec<Value>> + 'a;

/// Gives a value that equals the node's only result, or `None` if the rule does not apply.
type Rule = fn(&mut Sweep<'_, '_>, &NodeView<'_>) -> Option<ValueId>;

/// Rules that go before folding, since they spare it work.
const BEFORE_FOLDING: &[Rule] = &[
    fold::known_integers,
    identities::same_value,
    identities::neutral_operand,
    identities::whole_slice,
    identities::empty_parts,
    views::reshape_constant,
    iota::gather_as_slice,
];

const AFTER_FOLDING: &[Rule] = &[
    identities::cheaper_arithmetic,
    views::split_before_transpose,
    views::merge_reshapes,
    views::merge_transposes,
    views::transposed_matrix,
    padding::nothing_added,
    padding::into_convolution,
    broadcasts::expand_last,
    quantized::round_trip,
    quantized::dequantize_last,
    iota::never_negative,
    activations::fuse_gated,
    norms::fuse_rms_norm,
    norms::fuse_layer_norm,
    attention::unrepeated_heads,
    attention::smaller_mask,
];

/// Rules that merge several nodes into one, which would repeat work if anything else read those
/// nodes. They wait for the second sweep, because the first removes the readers that only want a
/// shape.
const FUSIONS: &[Rule] = &[
    norms::scale_and_bias,
    attention::fuse_attention,
    views::unflatten_matmul,
    quantized::quantize_first,
];

/// Simplifies a graph, and those nested in it, without changing its inputs or what it computes,
/// rounding apart.
///
/// Shape arithmetic becomes constants or [`Op::Dims`]; constants fold through `evaluate`, unless
/// that would enlarge them much; identities, repeated nodes and dead ones go; norms, gated
/// activations and attention that are spelled out become one node; and rows that are sliced away
/// later are not computed. Whatever would fail is left to fail when the graph runs.
///
/// ```
/// # use tindra_ir::{Builder, DType, TensorType, op::{BinaryOp, UnaryOp}};
/// let mut builder = Builder::new();
/// let x = builder.input("x", TensorType::new(DType::F32, [8]))?;
/// let gate = builder.unary(UnaryOp::Sigmoid, x)?;
/// let y = builder.binary(BinaryOp::Mul, gate, x)?;
/// builder.output("y", y)?;
/// let graph = tindra_ir::rewrite(builder.finish()?, &|_, _| None);
/// assert_eq!(graph.to_string(), "input %x: f32[8]\n%0 = Silu %x: f32[8]\noutput y = %0\n");
/// # Ok::<(), tindra_ir::Error>(())
/// ```
pub fn rewrite(graph: Graph, evaluate: &Evaluator<'_>) -> Graph {
    let mut folder = ConstantFolder::new(evaluate, &graph);
    rewrite_with(graph, &mut folder)
}

fn rewrite_with(mut graph: Graph, folder: &mut ConstantFolder<'_>) -> Graph {
    graph.prune();
    for phase in [Phase::Simplify, Phase::Fuse, Phase::Narrow] {
        let swept = match phase {
            Phase::Narrow => narrow::narrow(&graph, folder),
            _ => Sweep::run(&graph, phase, folder, Sweep::copy),
        };
        // A sweep fails if it finds that some node can never run. The graph then stays as it is, so
        // that the error comes when it runs.
        let Some(swept) = swept else { break };
        graph = swept;
        graph.prune();
        debug_assert_eq!(graph.verify(), Ok(()));
    }
    graph
}

/// The sweeps, in their order.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Folds constants, and applies all rules but the fusions.
    Simplify,
    /// Applies the fusions too.
    Fuse,
    /// Moves slices towards the inputs; see [`narrow`].
    Narrow,
}
