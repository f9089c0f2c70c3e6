//! Reductions and running totals.

use tindra_ir::op::family::Reduction;
use tindra_ir::op::{Cumulate, CumulateOp, Reduce, ReduceOp};
use tindra_ir::{DType, Fact};

use super::IrNode;
use crate::error::{Result, unknown};
use crate::export::draft::Draft;
use crate::export::support::Support;
use crate::export::writer::Wire;

pub fn spell<'a>(n: &IrNode<'a>, op: Reduction<'_>) -> Result<Draft<'a>> {
    Ok(match op {
        Reduction::Reduce(attributes) => reduce(n, attributes),
        Reduction::Cumulate(attributes) => cumulate(n, attributes)?,
    })
}

pub fn support(op_type: &str, dtype: DType) -> Option<Support> {
    use DType::{BF16, Bool, F16, I8, I16, I32, U8, U16};
    Some(match (op_type, dtype) {
        ("ReduceSum" | "ReduceProd", I8 | U8 | I16 | U16) => Support::Through(I32),
        ("ReduceMean", I8 | U8 | I16 | U16) => Support::Never,
        ("ReduceMin" | "ReduceMax", Bool) => Support::Since(20),
        ("ReduceMin" | "ReduceMax", I16 | U16) => Support::Never,
        ("CumSum" | "CumProd", I8 | U8 | I16 | U16) => Support::Through(I32),
        ("CumSum", F16 | BF16) => Support::Since(14),
        _ => return None,
    })
}

fn reduce<'a>(n: &IrNode<'a>, reduce: &Reduce) -> Draft<'a> {
    let [x, axes] = n.positions();
    let input = n.operand(x);
    let draft = match n.known_ints(axes) {
        Some(axes) if axes.is_empty() && !reduce.empty_means_all => return n.identity(),
        Some(axes) if is_global_average(reduce, n.fact(x), &axes) => {
            return n.node("GlobalAveragePool", &[input]);
        }
        Some(axes) => over_axes(n, reduce.op, input, &axes),
        None if n.has(axes) => n
            .with_lists(reduce.op.name())
            .flag("noop_with_empty_axes", !reduce.empty_means_all)
            .when(reduce.op != ReduceOp::Sum, |draft| draft.since(18)),
        None => over_axes(n, reduce.op, input, &[]),
    };
    draft.int("keepdims", reduce.keep_dims.into())
}

/// Engines keep an image in their own layout, or in integers, across a pool but not across a
/// reduction.
fn is_global_average(reduce: &Reduce, x: &Fact, axes: &[i64]) -> bool {
    let Some(rank @ 4..) = x.rank() else {
        return false;
    };
    let reduced = reduce.axes(Some(axes), rank);
    let is_spatial = reduced.is_ok_and(|reduced| reduced.into_iter().eq(2..rank));
    reduce.op == ReduceOp::Mean && reduce.keep_dims && x.dtype().is_float() && is_spatial
}

/// A reduction of these axes, or of all if there are none.
pub fn over_axes<'a>(n: &IrNode<'a>, op: ReduceOp, x: Wire, axes: &[i64]) -> Draft<'a> {
    let draft = n.node(op.name(), &[x]);
    let axes_are_an_input = op == ReduceOp::Sum || n.opset >= 18;
    if axes_are_an_input {
        draft.inputs([(!axes.is_empty()).then(|| n.ints(axes))])
    } else {
        draft.ints("axes", axes)
    }
}

fn cumulate<'a>(n: &IrNode<'a>, cumulate: &Cumulate) -> Result<Draft<'a>> {
    let [x, axis] = n.positions();
    let draft = n.node(cumulate.op.name(), &[n.operand(x)]);
    let is_plain = !cumulate.exclusive && !cumulate.reverse;
    let draft = match (cumulate.op, n.known_ints(axis)) {
        (CumulateOp::LogSumExp, Some(axis)) if is_plain => {
            return Ok(draft.int("axis", axis[0]).since(29));
        }
        (CumulateOp::LogSumExp, _) => draft.private(),
        (CumulateOp::Product, _) => draft.since(26),
        (CumulateOp::Sum, _) => draft,
        (other, _) => return Err(unknown(other)),
    };
    Ok(draft
        .inputs([Some(n.scalar(axis))])
        .flag("exclusive", cumulate.exclusive)
        .flag("reverse", cumulate.reverse))
}
