//! *Direct* kernels, for the operators whose results' sizes depend on data. They run between
//! segments, read row-major tensors, and allocate their own results.

mod movement;
mod non_zero;
mod suppression;
mod unique;

use tindra_backend::Result;
use tindra_interpreter::shared::NodeContext;
use tindra_ir::op::CacheOp;
use tindra_ir::{DType, Graph, NodeId, Op, Tensor, Value};

use super::Call;
use super::attention::cached;
use super::convert::{is_integer, reads_as_float};

/// What a direct kernel is handed beside its operands.
pub struct DirectCall<'a> {
    /// For its threads. It has no operands or scratch.
    pub call: Call<'a>,
    /// For its memory, and for giving way while it works alone.
    pub cx: &'a NodeContext<'a>,
}

/// Whether the elements of the operator's data decide its results' sizes, rather than a few
/// settings.
pub fn decides_by_data(op: &Op) -> bool {
    matches!(
        op,
        Op::NonZero | Op::Unique { .. } | Op::NonMaxSuppression { .. } | Op::Range
    )
}

/// Whether there is a direct kernel for a node whose tensors have whole bytes.
pub fn supports(graph: &Graph, node: NodeId) -> bool {
    let operands = graph.operands(node);
    let Some(x) = operands.first().map(|&x| graph.fact(x)) else {
        return false;
    };
    let is_ranked = |&value: &_| graph.fact(value).rank().is_some();
    let has_ranks = operands.iter().chain(graph.results(node)).all(is_ranked);
    has_ranks
        && match graph.op(node) {
            // A stride cannot be negative.
            Op::Slice => operands.get(4).is_none_or(|&steps| {
                let steps = graph.fact(steps).ints();
                steps.is_some_and(|steps| steps.iter().all(|&step| step > 0))
            }),
            Op::Expand => true,
            Op::Range => is_integer(x.dtype()) || matches!(x.dtype(), DType::F32 | DType::F64),
            Op::NonZero => reads_as_float(x.dtype()),
            Op::Unique { .. } => reads_as_float(x.dtype()) && x.rank() == Some(1),
            Op::NonMaxSuppression { .. } => x.dtype() == DType::F32,
            _ => false,
        }
}

/// Computes the results of a node that is [supported](supports).
pub fn run(direct: &DirectCall<'_>, op: &Op, operands: &[Value]) -> Result<Vec<Value>> {
    if let Op::Cache(CacheOp::Attend(attention)) = *op {
        return cached::run(direct, attention, operands);
    }
    let tensors = operands.iter().map(Value::tensor);
    let tensors = tensors.collect::<Result<Vec<&Tensor>, _>>()?;
    let facts: Vec<_> = tensors
        .iter()
        .map(|&tensor| tensor.clone().into())
        .collect();
    let facts: Vec<_> = facts.iter().collect();
    // The type rule checks the operands, and gives the shape wherever settings decide it.
    let result = op.infer(&facts)?.swap_remove(0);
    let x = tensors[0];
    let results = match *op {
        Op::Slice => vec![movement::slice(direct, x, &facts, &result)?],
        Op::Expand => vec![movement::expand(direct, x, &result)?],
        Op::Range => vec![movement::range(direct, x, tensors[2], &result)?],
        Op::NonZero => vec![non_zero::non_zero(direct, x)?],
        Op::Unique { sorted, .. } => unique::unique(direct, x, sorted)?,
        Op::NonMaxSuppression { centred } => {
            vec![suppression::suppress(direct, &tensors, centred)?]
        }
        _ => unreachable!("{} has no direct kernel", op.name()),
    };
    Ok(results.into_iter().map(Value::from).collect())
}
