//! Normalisations. All that have a mean and a variance of their own become the IR's layer norm.

use tindra_ir::op::{Norm, ReduceOp, UnaryOp};
use tindra_ir::{DType, Op};

use super::elementwise::formula;
use super::{Operator, many, one};
use crate::error::{Result, ensure};
use crate::import::{Node, Term, list};

pub const TABLE: &[Operator] = &[
    many(
        "BatchNormalization",
        "epsilon is_test momentum spatial training_mode",
        batch_norm,
    )
    .ignoring("is_test momentum spatial")
    .but("not the outputs `mean`, `var`, `saved_mean` and `saved_var` of opsets before 14"),
    one(
        "GroupNormalization",
        "epsilon num_groups stash_type",
        group_norm,
    )
    .ignoring("stash_type"),
    one("InstanceNormalization", "epsilon", |n| {
        let [x, scale, bias] = n.required_inputs();
        let op = Op::LayerNorm(norm(n, 2));
        Ok(x.apply(op, &[scale.aligned(x, 1), bias.aligned(x, 1)]))
    }),
    many("LayerNormalization", "axis epsilon stash_type", layer_norm).ignoring("stash_type"),
    one("LpNormalization", "axis p", lp_norm),
    one(
        "MeanVarianceNormalization",
        "across_channels axes epsilon normalize_variance",
        mean_variance_norm,
    ),
    one("RMSNormalization", "axis epsilon stash_type", rms_norm).ignoring("stash_type"),
    many(
        "SimplifiedLayerNormalization",
        "axis epsilon stash_type",
        simplified_layer_norm,
    )
    .ignoring("stash_type")
    .but("ONNX Runtime's name for RMSNormalization"),
];

fn norm(n: &Node<'_, '_>, axis: i64) -> Norm {
    Norm::new(axis, n.float("epsilon").unwrap_or(1e-5))
}

/// The mean and the variance over some axes, which are kept.
fn moments<'a>(x: Term<'a>, axes: &[i64]) -> (Term<'a>, Term<'a>) {
    let mean = x.reduce(ReduceOp::Mean, axes, true);
    let centred = x - mean;
    (mean, (centred * centred).reduce(ReduceOp::Mean, axes, true))
}

fn batch_norm<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let [x, scale, bias, input_mean, input_var] = n.required_inputs();
    let wide = if x.dtype() == DType::F64 {
        DType::F64
    } else {
        DType::F32
    };
    let scale = scale.cast(wide);
    let bias = bias.cast(wide);
    let mut mean = input_mean.cast(wide);
    let mut variance = input_var.cast(wide);

    // In training, the batch is normalised by its own statistics, which update the running ones.
    let mut running = Vec::new();
    if n.flag("training_mode", false) {
        let planes = x
            .cast(wide)
            .reshape(list![x.sizes(0, 2), x.sizes(2, i64::MAX).product()]);
        let (batch_mean, batch_variance) = moments(planes, &[0, 2]);
        let momentum = n.float_or("momentum", 0.9);
        let blend = |old: Term<'a>, new: Term<'a>| old * momentum + new * (1.0 - momentum);

        let batch_mean = batch_mean.squeeze(&[0, 2]);
        running.push(blend(mean, batch_mean).cast(input_mean.dtype()));
        mean = batch_mean;

        let batch_variance = batch_variance.squeeze(&[0, 2]);
        running.push(blend(variance, batch_variance).cast(input_var.dtype()));
        variance = batch_variance;
    }

    // Both are small and constant, so that they can be folded into a convolution before them.
    let factor = scale / (variance + n.float_or("epsilon", 1e-5)).sqrt();
    let shift = bias - mean * factor;
    let y = formula(x, |wide| wide * factor.aligned(x, 1) + shift.aligned(x, 1));
    Ok([vec![y], running].concat())
}

fn group_norm<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [x, scale, bias] = n.required_inputs();
    let groups = n.required("num_groups", Node::int);
    ensure!(groups > 0, "num_groups is {groups}");
    // Opset 18 has a scale for each group, and later ones for each channel.
    let scale = scale.reshape(list![groups, -1, 1]);
    let bias = bias.reshape(list![groups, -1, 1]);
    let grouped = x.reshape(list![
        x.size(0),
        groups,
        x.size(1) / groups,
        x.sizes(2, i64::MAX).product()
    ]);
    Ok(grouped
        .apply(Op::LayerNorm(norm(n, 2)), &[scale, bias])
        .reshape(list![x.shape()]))
}

fn layer_norm<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let x = n.first_input();
    let axis = n.axis(-1);
    let scale_and_bias: Vec<_> = n
        .inputs_from(1)
        .iter()
        .map(|input| input.cast(x.dtype()))
        .collect();
    let y = x.apply(Op::LayerNorm(norm(n, axis)), &scale_and_bias);
    if !n.uses_outputs_from(1) {
        return Ok(vec![y]);
    }

    // The IR's operator does not return its statistics, so they are computed again.
    let stash_type = n.dtype("stash_type")?.unwrap_or(DType::F32);
    let [mean, inv_std_dev] = statistics(x, &norm(n, axis), true).map(|x| x.cast(stash_type));
    Ok(vec![y, mean, inv_std_dev])
}

/// The mean, and the factor by which a norm scales. One that is not centred has a mean of 0.
pub fn statistics<'a>(x: Term<'a>, norm: &Norm, is_centred: bool) -> [Term<'a>; 2] {
    let rows = x.widened().flatten(norm.axis);
    let (mean, variance) = if is_centred {
        moments(rows, &[1])
    } else {
        let mean_square = (rows * rows).reduce(ReduceOp::Mean, &[1], true);
        (mean_square.zeros(list![mean_square.shape()]), mean_square)
    };
    let inv_std_dev = (variance + f64::from(norm.epsilon)).sqrt().recip();
    let [outer, ones] = [x.sizes(0, norm.axis), x.ones_from(norm.axis)];
    [mean, inv_std_dev].map(|statistic| statistic.reshape(list![outer, ones]))
}

fn simplified_layer_norm<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let mut outputs = vec![rms_norm(n)?];
    if n.uses_output(1) {
        let [_, inv_std_var] = statistics(n.first_input(), &norm(n, n.axis(-1)), false);
        outputs.push(inv_std_var.cast(n.dtype("stash_type")?.unwrap_or(DType::F32)));
    }
    Ok(outputs)
}

fn rms_norm<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [x, scale] = n.required_inputs();
    let op = Op::RmsNorm(norm(n, n.axis(-1)));
    Ok(if x.dtype() == scale.dtype() {
        x.apply(op, &[scale])
    } else {
        x.apply(op, &[]).cast(scale.dtype()) * scale
    })
}

fn lp_norm<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let p = n.int("p").unwrap_or(2);
    let axes = [n.axis(-1)];
    ensure!(p == 1 || p == 2, "p must be 1 or 2, not {p}");
    Ok(formula(n.first_input(), |x| {
        let length = match p {
            1 => x.abs().reduce(ReduceOp::Sum, &axes, true),
            _ => (x * x).reduce(ReduceOp::Sum, &axes, true).sqrt(),
        };
        (x / length).when(length.equals(0).unary(UnaryOp::Not), 0)
    }))
}

fn mean_variance_norm<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    // These two flags are from before opset 9, when the operator was an experiment.
    let usual_axes: &[i64] = if n.flag("across_channels", false) {
        &[0, 1, 2, 3]
    } else {
        &[0, 2, 3]
    };
    let normalize_variance = n.flag("normalize_variance", true);
    let epsilon = n.float_or("epsilon", 1e-9);
    let axes = match n.ints("axes").unwrap_or(usual_axes) {
        [] => (0..n.first_input().known_rank()?).collect(),
        axes => axes.to_vec(),
    };
    Ok(formula(n.first_input(), |x| {
        let (mean, variance) = moments(x, &axes);
        if !normalize_variance {
            return x - mean;
        }
        (x - mean) / (variance.sqrt() + epsilon)
    }))
}
