//! Normalisations. All that have a mean and a variance of their own become the IR's layer norm.

use tindra_ir::op::{Norm, ReduceOp, UnaryOp};
use tindra_ir::{DType, Op};

use super::elementwise::formula;
use super::{Operator, many, one};
use crate::error::{Result, ensure, unsupported};
use crate::import::{Node, Term, list};

pub const TABLE: &[Operator] = &[
    many(
        "BatchNormalization",
        "epsilon is_test momentum spatial training_mode",
        batch_norm,
    )
    .but("training outputs only from opset 14"),
    one(
        "GroupNormalization",
        "epsilon num_groups stash_type",
        group_norm,
    ),
    one("InstanceNormalization", "epsilon", |n| {
        let x = n.input(0);
        Ok(x.apply(
            Op::LayerNorm(norm(n, 2)),
            &[n.input(1).aligned(x, 1), n.input(2).aligned(x, 1)],
        ))
    }),
    many("LayerNormalization", "axis epsilon stash_type", layer_norm),
    one("LpNormalization", "axis p", lp_norm),
    one(
        "MeanVarianceNormalization",
        "axes epsilon",
        mean_variance_norm,
    ),
    one("RMSNormalization", "axis epsilon stash_type", rms_norm),
    one(
        "SimplifiedLayerNormalization",
        "axis epsilon stash_type",
        rms_norm,
    )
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
    let x = n.input(0);
    let wide = if x.dtype() == DType::F64 {
        DType::F64
    } else {
        DType::F32
    };
    let [scale, bias, mut mean, mut variance] = [1, 2, 3, 4].map(|index| n.input(index).cast(wide));
    let mut running = Vec::new();
    if n.flag("training_mode", false) {
        let (own_mean, own_variance) =
            moments(x.cast(wide).reshape(list![x.sizes(0, 2), -1]), &[0, 2]);
        let momentum = n.real("momentum", 0.9);
        for (statistic, own, index) in [(&mut mean, own_mean, 3), (&mut variance, own_variance, 4)]
        {
            let own = own.squeeze(&[0, 2]);
            running.push(
                (*statistic * momentum + own * (1.0 - momentum)).cast(n.input(index).dtype()),
            );
            *statistic = own;
        }
    } else if n.wants_from(1) {
        return Err(unsupported!("the outputs for training"));
    }
    // Both are small and constant, so that they can be folded into a convolution before them.
    let factor = scale / (variance + n.real("epsilon", 1e-5)).sqrt();
    let shift = bias - mean * factor;
    let y = formula(x, |wide| wide * factor.aligned(x, 1) + shift.aligned(x, 1));
    Ok([vec![y], running].concat())
}

fn group_norm<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (x, groups) = (n.input(0), n.required("num_groups", Node::int));
    ensure!(groups > 0, "num_groups is {groups}");
    // Opset 18 has a scale for each group, and later ones for each channel.
    let [scale, bias] = [1, 2].map(|index| n.input(index).reshape(list![groups, -1, 1]));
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
    let (x, axis) = (n.input(0), n.axis(-1));
    let parameters: Vec<_> = n
        .inputs()
        .iter()
        .skip(1)
        .map(|parameter| parameter.cast(x.dtype()))
        .collect();
    let mut results = vec![x.apply(Op::LayerNorm(norm(n, axis)), &parameters)];
    if n.wants_from(1) {
        let stash = n.dtype("stash_type")?.unwrap_or(DType::F32);
        let (mean, variance) = moments(x.widened().flatten(axis), &[1]);
        let shape = n.join(list![x.sizes(0, axis), x.ones_from(axis)]);
        let inverse_deviation = (variance + n.real("epsilon", 1e-5)).sqrt().recip();
        results.extend(
            [mean, inverse_deviation].map(|statistic| statistic.reshape(list![shape]).cast(stash)),
        );
    }
    Ok(results)
}

fn rms_norm<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (x, scale, op) = (n.input(0), n.input(1), Op::RmsNorm(norm(n, n.axis(-1))));
    Ok(if x.dtype() == scale.dtype() {
        x.apply(op, &[scale])
    } else {
        x.apply(op, &[]).cast(scale.dtype()) * scale
    })
}

fn lp_norm<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (p, axes) = (n.int("p").unwrap_or(2), [n.axis(-1)]);
    ensure!(p == 1 || p == 2, "p must be 1 or 2, not {p}");
    Ok(formula(n.input(0), |x| {
        let length = match p {
            1 => x.abs().reduce(ReduceOp::Sum, &axes, true),
            _ => (x * x).reduce(ReduceOp::Sum, &axes, true).sqrt(),
        };
        (x / length).when(length.equals(0).unary(UnaryOp::Not), 0)
    }))
}

fn mean_variance_norm<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let axes = match n.ints("axes").unwrap_or(&[0, 2, 3]) {
        [] => (0..n.input(0).known_rank()?).collect(),
        axes => axes.to_vec(),
    };
    Ok(formula(n.input(0), |x| {
        let (mean, variance) = moments(x, &axes);
        (x - mean) / (variance.sqrt() + n.real("epsilon", 1e-9))
    }))
}
