//! The discrete Fourier transform.

use std::f64::consts::TAU;

use tindra_backend::Result;
use tindra_ir::op::resolve_axis;

use super::KernelCall;
use crate::context::{NodeContext, Scratch};
use crate::element::Output;
use crate::walk::AxisView;

type Complex = (f64, f64);

/// Splitting by a factor takes that many passes, so a prime length would take quadratic time.
const LARGEST_FACTOR: usize = 512;

fn times((a, b): Complex, (c, d): Complex) -> Complex {
    (a * c - b * d, a * d + b * c)
}

fn conjugate((re, im): Complex) -> Complex {
    (re, -im)
}

/// The powers of a root of unity of this order. `turn` is a full turn, in either direction.
fn roots_of_unity<'c>(
    cx: &NodeContext<'c>,
    order: usize,
    turn: f64,
) -> Result<Scratch<'c, Complex>> {
    cx.scratch(order, |k| {
        let angle = turn * k as f64 / order as f64;
        (angle.cos(), angle.sin())
    })
}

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
    if factor > LARGEST_FACTOR {
        let turn = TAU.copysign(roots[1].1);
        return transform_by_convolution(cx, &signal, turn);
    }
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

/// Bluestein's algorithm. Since `2jk = j² + k² - (k - j)²`, a transform of any length is a
/// convolution with a chirp, which transforms whose length is a power of two can compute.
fn transform_by_convolution<'c>(
    cx: &NodeContext<'c>,
    signal: &[Complex],
    turn: f64,
) -> Result<Scratch<'c, Complex>> {
    let length = signal.len();
    let chirp = cx.scratch(length, |k| {
        // Whole turns are taken off first, so that the angle stays accurate.
        let half_steps = (k as u128).pow(2) % (2 * length as u128);
        let angle = turn * half_steps as f64 / (2 * length) as f64;
        (angle.cos(), angle.sin())
    })?;

    // The padding keeps the circular convolution from wrapping around.
    let padded = (2 * length).next_power_of_two();
    let roots = roots_of_unity(cx, padded, -TAU)?;
    let weighted = cx.scratch(padded, |k| {
        signal.get(k).map_or((0.0, 0.0), |&x| times(x, chirp[k]))
    })?;
    let filter = cx.scratch(padded, |k| {
        let distance = k.min(padded - k);
        chirp.get(distance).copied().map_or((0.0, 0.0), conjugate)
    })?;
    let weighted = transform(cx, weighted, &roots)?;
    let filter = transform(cx, filter, &roots)?;

    // Conjugating before and after a transform inverts it, but for a factor.
    let product = cx.scratch(padded, |k| conjugate(times(weighted[k], filter[k])))?;
    let convolution = transform(cx, product, &roots)?;
    let mut spectrum = cx.scratch(length, |k| {
        let (re, im) = times(conjugate(convolution[k]), chirp[k]);
        (re / padded as f64, im / padded as f64)
    })?;

    // The first bin is a plain sum. That of a real signal must be exactly real.
    spectrum[0] = (0.0, 0.0);
    for (re, im) in signal {
        cx.tick(1)?;
        spectrum[0] = (spectrum[0].0 + re, spectrum[0].1 + im);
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
    let roots = roots_of_unity(cx, length, turn)?;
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
