//! Softmax and the norms.

use tindra_ir::op::family::Normalization;
use tindra_ir::op::{Norm, ReduceOp, resolve_axis};
use tindra_ir::{DType, Dim, Fact};

use super::IrNode;
use super::reduction::over_axes;
use crate::error::Result;
use crate::export::draft::Draft;
use crate::export::support::Support;
use crate::export::writer::Wire;

pub fn spell<'a>(n: &IrNode<'a>, op: Normalization<'_>) -> Result<Draft<'a>> {
    Ok(match op {
        Normalization::Softmax { axis } => n.pass("Softmax").int("axis", axis),
        Normalization::LayerNorm(norm) => layer_norm(n, norm),
        Normalization::RmsNorm(norm) => rms_norm(n, norm),
    })
}

pub fn support(op_type: &str, dtype: DType) -> Option<Support> {
    match (op_type, dtype) {
        ("InstanceNormalization", DType::BF16) => Some(Support::Since(22)),
        _ => None,
    }
}

fn layer_norm<'a>(n: &IrNode<'a>, norm: &Norm) -> Draft<'a> {
    let [x, scale, bias] = n.positions();
    if let Some(channels) = instance_norm_channels(n, norm) {
        let inputs = [
            n.operand(x),
            n.reshaped(scale, &[channels]),
            n.reshaped(bias, &[channels]),
        ];
        return n
            .node("InstanceNormalization", &inputs)
            .float("epsilon", norm.epsilon);
    }
    match trailing_axes(n.fact(x), norm) {
        Some(axes) if !n.has(scale) => n.formula(&n.operands(), |operands| {
            let mean = over_axes(n, ReduceOp::Mean, operands[x], &axes).add();
            let centred = n.apply("Sub", &[operands[x], mean]);
            over_root_mean_square(n, centred, &axes, norm)
        }),
        _ => standard_norm(n, "LayerNormalization", norm).since(17),
    }
}

fn rms_norm<'a>(n: &IrNode<'a>, norm: &Norm) -> Draft<'a> {
    let [x, scale] = n.positions();
    match trailing_axes(n.fact(x), norm) {
        Some(axes) if n.opset < 23 || !n.has(scale) => n.formula(&n.operands(), |operands| {
            let normalised = over_root_mean_square(n, operands[x], &axes, norm);
            match operands.get(scale) {
                Some(&scale) => n.node("Mul", &[normalised.add(), scale]),
                None => normalised,
            }
        }),
        _ => standard_norm(n, "RMSNormalization", norm).since(23),
    }
}

fn standard_norm<'a>(n: &IrNode<'a>, op_type: &str, norm: &Norm) -> Draft<'a> {
    let [x, scale] = n.positions();
    let mut draft = n.pass(op_type);
    // The standard norms cannot do without a scale.
    if !n.has(scale) {
        draft = draft.inputs([Some(n.number(n.fact(x).dtype(), 1.0))]);
    }
    draft.int("axis", norm.axis).float("epsilon", norm.epsilon)
}

/// The number of channels, if each is normalised alone and has one scale and one bias.
fn instance_norm_channels(n: &IrNode<'_>, norm: &Norm) -> Option<usize> {
    let [x, scale, bias] = n.positions();
    let shape = n.fact(x).shape()?;
    if !n.has(bias) || resolve_axis(norm.axis, shape.len()) != Ok(2) {
        return None;
    }
    let channels = shape[1].size()?;
    let mut by_channel = vec![Dim::from(1); shape.len() - 1];
    by_channel[0] = shape[1].clone();
    let is_by_channel = |parameter: usize| n.fact(parameter).shape() == Some(&by_channel);
    (channels > 0 && is_by_channel(scale) && is_by_channel(bias)).then_some(channels)
}

/// The axes of a norm, counted from the back.
fn trailing_axes(x: &Fact, norm: &Norm) -> Option<Vec<i64>> {
    let first = if norm.axis < 0 {
        norm.axis
    } else {
        norm.axis - x.rank()? as i64
    };
    // Without a rank nothing has bounded the axis.
    (first >= -64).then(|| (first..0).collect())
}

/// `x / sqrt(mean(x * x) + epsilon)`.
fn over_root_mean_square<'a>(n: &IrNode<'a>, x: Wire, axes: &[i64], norm: &Norm) -> Draft<'a> {
    let squares = n.with_number("Pow", x, 2.0).add();
    let mean = over_axes(n, ReduceOp::Mean, squares, axes).add();
    let padded = n.with_number("Add", mean, norm.epsilon.into()).add();
    let root = n.apply("Sqrt", &[padded]);
    n.node("Div", &[x, root])
}
