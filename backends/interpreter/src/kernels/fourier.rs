//! The discrete Fourier transform.

use std::f64::consts::TAU;

use tindra_backend::Result;
use tindra_ir::op::resolve_axis;

use super::KernelCall;
use crate::context::{NodeContext, Scratch};
use crate::element::Output;
use crate::walk::AxisView;

type Complex = (f64, f64);

/// Cooley and Tukey's algorithm, which splits by the least factor of the length. `roots` are the
/// powers of a root of unity whose order is a multiple of the length.
fn transform<'c>(
    cx: &NodeContext<'c>,
    signal: Scratch<'c, Complex>,
    roots: &[Complex],
) -> Result<Scratch<'c, Complex>> {
    let length = signal.len();
    if length == 1 {
        return Ok(signal);
    }
    let factor = (2..=length.isqrt())
        .find(|&factor| length.is_multiple_of(factor))
        .unwrap_or(length);
    let mut spectrum = cx.scratch(length, |_| (0.0, 0.0))?;
    for phase in 0..factor {
        cx.tick(8)?;
        // Transform every `factor`th element from `phase` on, and add it with its twiddle factors.
        let decimated = cx.scratch(length / factor, |k| signal[k * factor + phase])?;
        let part = transform(cx, decimated, roots)?;
        let mut power = 0;
        for (sum, (re, im)) in spectrum.iter_mut().zip(part.iter().cycle()) {
            cx.tick(2)?;
            let (cos, sin) = roots[power * (roots.len() / length)];
            *sum = (sum.0 + re * cos - im * sin, sum.1 + re * sin + im * cos);
            power = (power + phase) % length;
        }
    }
    Ok(spectrum)
}

pub fn dft(call: &KernelCall<'_>, inverse: bool, onesided: bool, y: &mut Output<'_>) -> Result<()> {
    let cx = call.cx;
    let [x, axis] = call.required();
    let length = call.optional(2);
    // The last axis holds the parts of each number: the real one, and maybe the imaginary one.
    let last = x.shape.len() - 1;
    let parts_in = x.shape[last];
    let parts_out = y.shape[last];
    let axis = resolve_axis(axis.int(0) as i64, last + 1)? as i64;
    let from = AxisView::new(&x.shape[..last], axis)?;
    let to = AxisView::new(&y.shape[..last], axis)?;
    let length = match length {
        Some(length) => length.int(0) as usize,
        None if inverse => to.size,
        None => from.size,
    };
    let turn = if inverse { TAU } else { -TAU };
    let divisor = if inverse { length as f64 } else { 1.0 };
    let angles = cx.scratch(length, |k| turn * k as f64 / length as f64)?;
    let roots = cx.scratch(length, |k| (angles[k].cos(), angles[k].sin()))?;
    for line in 0..from.lines() {
        let read = |k: usize, part: usize| {
            if k < from.size && part < parts_in {
                x.float(from.at(line, k) * parts_in + part)
            } else {
                0.0
            }
        };
        let element = |k: usize| {
            // The missing half of a real signal's spectrum is the conjugate of the other, mirrored.
            if inverse && onesided && k > length / 2 {
                (read(length - k, 0), -read(length - k, 1))
            } else {
                (read(k, 0), read(k, 1))
            }
        };
        let spectrum = transform(cx, cx.scratch(length, element)?, &roots)?;
        for (index, (re, im)) in to.line(line).zip(spectrum.iter()) {
            let parts = [re / divisor, im / divisor];
            y.set_floats(index * parts_out, &parts[..parts_out])?;
        }
    }
    Ok(())
}
