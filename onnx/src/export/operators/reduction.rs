//! Operators that combine the elements along some axes: reductions, running totals, transforms and
//! norms.

use tindra_ir::op::{Cumulate, CumulateOp, Norm, Reduce, ReduceOp, resolve_axis};
use tindra_ir::{DType, Dim};

use super::Site;
use crate::error::{Result, unknown};
use crate::export::draft::Draft;
use crate::export::writer::Wire;

pub fn reduce<'a>(n: &Site<'a>, reduce: &Reduce) -> Draft<'a> {
    let x = n.operand(0);
    let draft = match n.known_ints(1) {
        Some(axes) if axes.is_empty() && !reduce.empty_means_all => return n.identity(),
        Some(axes) if is_global_average(n, reduce, &axes) => {
            return n.node("GlobalAveragePool", &[x]);
        }
        Some(axes) => over_axes(n, reduce.op, x, &axes),
        None if n.has(1) => {
            let draft = n
                .with_lists(reduce.op.name())
                .flag("noop_with_empty_axes", !reduce.empty_means_all);
            draft.when(reduce.op != ReduceOp::Sum, |draft| draft.since(18))
        }
        None => over_axes(n, reduce.op, x, &[]),
    };
    draft.int("keepdims", reduce.keep_dims.into())
}

/// Engines keep an image in their own layout, or in integers, across a pool but not across a
/// reduction.
fn is_global_average(n: &Site<'_>, reduce: &Reduce, axes: &[i64]) -> bool {
    let is_spatial = |rank: usize| {
        reduce
            .axes(Some(axes), rank)
            .is_ok_and(|axes| axes.into_iter().eq(2..rank))
    };
    let is_image = n.fact(0).dtype().is_float()
        && n.fact(0)
            .rank()
            .is_some_and(|rank| rank >= 4 && is_spatial(rank));
    reduce.op == ReduceOp::Mean && reduce.keep_dims && is_image
}

/// A reduction of these axes, or of all if there are none.
fn over_axes<'a>(n: &Site<'a>, op: ReduceOp, x: Wire, axes: &[i64]) -> Draft<'a> {
    let draft = n.node(op.name(), &[x]);
    match op == ReduceOp::Sum || n.opset >= 18 {
        true => draft.inputs([(!axes.is_empty()).then(|| n.ints(axes))]),
        false => draft.ints("axes", axes),
    }
}

pub fn cumulate<'a>(n: &Site<'a>, cumulate: &Cumulate) -> Result<Draft<'a>> {
    let draft = n.node(cumulate.op.name(), &[n.operand(0)]);
    let is_plain = !cumulate.exclusive && !cumulate.reverse;
    let draft = match (cumulate.op, n.known_ints(1)) {
        (CumulateOp::LogSumExp, Some(axis)) if is_plain => {
            return Ok(draft.int("axis", axis[0]).since(29));
        }
        (CumulateOp::LogSumExp, _) => draft.private(),
        (CumulateOp::Product, _) => draft.since(26),
        (CumulateOp::Sum, _) => draft,
        (other, _) => return Err(unknown(other)),
    };
    Ok(draft
        .inputs([Some(n.scalar(1))])
        .flag("exclusive", cumulate.exclusive)
        .flag("reverse", cumulate.reverse))
}

pub fn dft<'a>(n: &Site<'a>) -> Draft<'a> {
    let draft = n
        .node("DFT", &[n.operand(0)])
        .inputs([n.has(2).then(|| n.scalar(2))]);
    match n.known_ints(1).filter(|_| n.opset < 20) {
        Some(axis) => draft.int("axis", axis[0]).since(17),
        None => draft
            .inputs([Some(n.cast(n.scalar(1), DType::I64))])
            .since(20),
    }
}

pub fn layer_norm<'a>(n: &Site<'a>, norm: &Norm) -> Draft<'a> {
    if let Some(channels) = instance_norm_channels(n, norm) {
        let inputs = [
            n.operand(0),
            n.reshaped(1, &[channels]),
            n.reshaped(2, &[channels]),
        ];
        return n
            .node("InstanceNormalization", &inputs)
            .float("epsilon", norm.epsilon);
    }
    match trailing_axes(n, norm).filter(|_| !n.has(1)) {
        Some(axes) => n.formula(&n.operands(), |x| {
            let mean = over_axes(n, ReduceOp::Mean, x[0], &axes).add();
            over_root_mean_square(n, n.apply("Sub", &[x[0], mean]), &axes, norm)
        }),
        None => standard_norm(n, "LayerNormalization", norm).since(17),
    }
}

pub fn rms_norm<'a>(n: &Site<'a>, norm: &Norm) -> Draft<'a> {
    match trailing_axes(n, norm).filter(|_| n.opset < 23 || !n.has(1)) {
        Some(axes) => n.formula(&n.operands(), |operands| {
            let normalised = over_root_mean_square(n, operands[0], &axes, norm);
            match operands.get(1) {
                Some(&scale) => n.node("Mul", &[normalised.add(), scale]),
                None => normalised,
            }
        }),
        None => standard_norm(n, "RMSNormalization", norm).since(23),
    }
}

/// The standard norms cannot do without a scale.
fn standard_norm<'a>(n: &Site<'a>, op_type: &str, norm: &Norm) -> Draft<'a> {
    let draft = n
        .pass(op_type)
        .inputs((!n.has(1)).then(|| Some(n.number(n.fact(0).dtype(), 1.0))));
    draft.int("axis", norm.axis).float("epsilon", norm.epsilon)
}

/// The number of channels, if each is normalised alone and has one scale and one bias.
fn instance_norm_channels(n: &Site<'_>, norm: &Norm) -> Option<usize> {
    let shape = n
        .fact(0)
        .shape()
        .filter(|shape| n.has(2) && resolve_axis(norm.axis, shape.len()) == Ok(2))?;
    let by_channel: Vec<Dim> = std::iter::once(shape[1].clone())
        .chain(shape[2..].iter().map(|_| 1.into()))
        .collect();
    shape[1].size().filter(|&channels| {
        channels > 0
            && [1, 2]
                .iter()
                .all(|&k| n.fact(k).shape() == Some(&by_channel))
    })
}

/// The axes of a norm, counted from the back.
fn trailing_axes(n: &Site<'_>, norm: &Norm) -> Option<Vec<i64>> {
    let first = if norm.axis < 0 {
        norm.axis
    } else {
        norm.axis - n.fact(0).rank()? as i64
    };
    // Without a rank nothing has bounded the axis.
    (first >= -64).then(|| (first..0).collect())
}

fn over_root_mean_square<'a>(n: &Site<'a>, x: Wire, axes: &[i64], norm: &Norm) -> Draft<'a> {
    let mean = over_axes(n, ReduceOp::Mean, n.with_number("Pow", x, 2.0).add(), axes).add();
    n.node(
        "Div",
        &[
            x,
            n.apply(
                "Sqrt",
                &[n.with_number("Add", mean, norm.epsilon.into()).add()],
            ),
        ],
    )
}
