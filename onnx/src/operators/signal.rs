//! Fourier transforms, their windows, and the mel scale.

use std::f64::consts::TAU;

use tindra_ir::op::UnaryOp;
use tindra_ir::{DType, Op};

use super::{Operator, one};
use crate::error::Result;
use crate::import::{Node, Operand, Term, list};

pub const TABLE: &[Operator] = &[
    one("BlackmanWindow", "output_datatype periodic", |n| {
        cosine_window(n, [0.42, 0.5, 0.08])
    }),
    one("DFT", "axis inverse onesided", dft),
    one(
        "HammingWindow",
        "alpha beta output_datatype periodic",
        |n| match n.opset {
            ..29 => cosine_window(n, [25.0 / 46.0, 21.0 / 46.0, 0.0]),
            _ => cosine_window(n, [n.real("alpha", 0.54), n.real("beta", 0.46), 0.0]),
        },
    ),
    one("HannWindow", "output_datatype periodic", |n| {
        cosine_window(n, [0.5, 0.5, 0.0])
    }),
    one("MelWeightMatrix", "output_datatype", mel_weights),
    one("STFT", "onesided", stft),
];

fn scalar<'a>(n: &Node<'_, 'a>, index: usize) -> Term<'a> {
    n.input(index).reshape(list![]).cast(DType::I64)
}

fn output<'a>(n: &Node<'_, 'a>, y: Term<'a>) -> Result<Term<'a>> {
    Ok(y.cast(n.dtype("output_datatype")?.unwrap_or(DType::F32)))
}

fn cosine_window<'a>(n: &Node<'_, 'a>, [a0, a1, a2]: [f64; 3]) -> Result<Term<'a>> {
    let size = scalar(n, 0);
    let period = if n.flag("periodic", true) {
        size
    } else {
        size - 1
    };
    let angles = size.range_from(0).cast(DType::F64) * TAU / period.cast(DType::F64);
    output(
        n,
        (angles * 2).unary(UnaryOp::Cos) * a2 - angles.unary(UnaryOp::Cos) * a1 + a0,
    )
}

fn dft<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let axis = n.optional(2).unwrap_or_else(|| {
        n.axis(if n.opset < 20 { 1 } else { -2 })
            .term(n.emitter, DType::I64)
    });
    let op = Op::Dft {
        inverse: n.flag("inverse", false),
        onesided: n.flag("onesided", false),
    };
    Ok(n.input(0)
        .apply(op, &[&[axis], n.optional(1).as_slice()].concat()))
}

fn stft<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (signal, step, window) = (n.input(0), scalar(n, 1), n.optional(2));
    // PyTorch leaves out the axis of a real signal's one part.
    let signal = if signal.rank() == Some(2) {
        signal.unsqueeze(&[2])
    } else {
        signal
    };
    let length = n
        .optional(3)
        .map(|_| scalar(n, 3))
        .unwrap_or_else(|| window.map_or(signal.size(1), |window| window.size(0)));
    let starts = ((signal.size(1) - length + step) / step).range_from(0) * step;
    let frames = signal.gather(starts.unsqueeze(&[1]) + length.range_from(0), 1);
    let frames = window.map_or(frames, |window| frames * window.reshape(list![length, 1]));
    Ok(frames.apply(
        Op::Dft {
            inverse: false,
            onesided: n.flag("onesided", true),
        },
        &[n.number(DType::I64, 2.0)],
    ))
}

/// Triangles whose corners are evenly spaced on the mel scale, and rounded down to whole bins.
fn mel_weights<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [bands, length, rate] = [0, 1, 2].map(|index| scalar(n, index));
    let [low, high] =
        [3, 4].map(|index| (n.input(index).cast(DType::F64) / 700).unary(UnaryOp::Log1p));
    let mels = (bands + 2).range_from(0).cast(DType::F64)
        * ((high - low) / (bands + 2).cast(DType::F64))
        + low;
    let hertz = mels.unary(UnaryOp::Expm1) * 700;
    let corners =
        (hertz * (length + 1).cast(DType::F64) / rate.cast(DType::F64)).unary(UnaryOp::Floor);
    let [left, peak, right] = [0, 1, 2].map(|first| corners.slice(0, first, bands + first));
    let bins = (length / 2 + 1)
        .range_from(0)
        .cast(DType::F64)
        .unsqueeze(&[1]);
    let slopes = ((bins - left) / (peak - left).max(1))
        .when(bins.less(peak), (right - bins) / (right - peak).max(1));
    output(
        n,
        n.number(DType::F64, 1.0)
            .when(bins.equals(peak), slopes.max(0)),
    )
}
