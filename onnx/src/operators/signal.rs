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
            _ => cosine_window(
                n,
                [n.float_or("alpha", 0.54), n.float_or("beta", 0.46), 0.0],
            ),
        },
    ),
    one("HannWindow", "output_datatype periodic", |n| {
        cosine_window(n, [0.5, 0.5, 0.0])
    }),
    one("MelWeightMatrix", "output_datatype", mel_weights),
    one("STFT", "onesided", stft),
];

fn integer_scalar(x: Term<'_>) -> Term<'_> {
    x.reshape(list![]).cast(DType::I64)
}

fn cast_to_output_type<'a>(n: &Node<'_, 'a>, y: Term<'a>) -> Result<Term<'a>> {
    Ok(y.cast(n.dtype("output_datatype")?.unwrap_or(DType::F32)))
}

/// `a0 - a1 * cos(angle) + a2 * cos(2 * angle)`, over one turn.
fn cosine_window<'a>(n: &Node<'_, 'a>, [a0, a1, a2]: [f64; 3]) -> Result<Term<'a>> {
    let size = integer_scalar(n.first_input());
    let period = if n.flag("periodic", true) {
        size
    } else {
        size - 1
    };
    let angles = size.range_from(0).cast(DType::F64) * TAU / period.cast(DType::F64);
    let window = (angles * 2).unary(UnaryOp::Cos) * a2 - angles.unary(UnaryOp::Cos) * a1 + a0;
    cast_to_output_type(n, window)
}

fn dft<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let ([input], [dft_length, axis]) = n.required_and_optional();
    // Opset 20 made the axis an input, and changed its default.
    let default_axis = if n.opset < 20 { 1 } else { -2 };
    let axis = axis.unwrap_or_else(|| n.axis(default_axis).term(n.emitter, DType::I64));
    let op = Op::Dft {
        inverse: n.flag("inverse", false),
        onesided: n.flag("onesided", false),
    };
    Ok(input.apply_with_optional(op, &[axis], dft_length))
}

fn stft<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let ([mut signal, frame_step], [window, frame_length]) = n.required_and_optional();
    let frame_step = integer_scalar(frame_step);
    // PyTorch leaves out the last axis of a real signal, which has size 1.
    if signal.rank() == Some(2) {
        signal = signal.unsqueeze(&[2]);
    }
    let frame_length = match (frame_length, window) {
        (Some(frame_length), _) => integer_scalar(frame_length),
        (None, Some(window)) => window.size(0),
        (None, None) => signal.size(1),
    };

    // Gather the frames as `[batch, frames, frame_length, parts]`, and transform each.
    let frame_count = (signal.size(1) - frame_length + frame_step) / frame_step;
    let starts = frame_count.range_from(0) * frame_step;
    let mut frames = signal.gather(starts.unsqueeze(&[1]) + frame_length.range_from(0), 1);
    if let Some(window) = window {
        frames = frames * window.reshape(list![frame_length, 1]);
    }
    let op = Op::Dft {
        inverse: false,
        onesided: n.flag("onesided", true),
    };
    let axis = n.number(DType::I64, 2.0);
    Ok(frames.apply(op, &[axis]))
}

/// Triangles whose corners are evenly spaced on the mel scale, and rounded down to whole bins.
fn mel_weights<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [
        num_mel_bins,
        dft_length,
        sample_rate,
        lower_edge_hertz,
        upper_edge_hertz,
    ] = n.required_inputs();
    let bands = integer_scalar(num_mel_bins);
    let dft_length = integer_scalar(dft_length);
    let sample_rate = integer_scalar(sample_rate);

    // Find the corners. The mel scale's constant factor cancels, so it is left out.
    let to_mel = |hertz: Term<'a>| (hertz.cast(DType::F64) / 700).unary(UnaryOp::Log1p);
    let low = to_mel(lower_edge_hertz);
    let high = to_mel(upper_edge_hertz);
    let corner_indices = (bands + 2).range_from(0).cast(DType::F64);
    let spacing = (high - low) / (bands + 2).cast(DType::F64);
    let mels = corner_indices * spacing + low;
    let hertz = mels.unary(UnaryOp::Expm1) * 700;
    let corners = hertz * (dft_length + 1).cast(DType::F64) / sample_rate.cast(DType::F64);
    let corners = corners.unary(UnaryOp::Floor);
    let [left, peak, right] = [0, 1, 2].map(|first| corners.slice(0, first, bands + first));

    // Evaluate each triangle at each bin of the spectrum.
    let bins = (dft_length / 2 + 1)
        .range_from(0)
        .cast(DType::F64)
        .unsqueeze(&[1]);
    let rising = (bins - left) / (peak - left).max(1);
    let is_before_peak = bins.less(peak);
    let falling = (right - bins) / (right - peak).max(1);
    let slopes = rising.when(is_before_peak, falling);
    let weights = n
        .number(DType::F64, 1.0)
        .when(bins.equals(peak), slopes.max(0));
    cast_to_output_type(n, weights)
}
