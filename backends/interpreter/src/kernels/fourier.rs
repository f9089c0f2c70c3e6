use std::f64::consts::TAU;

use tindra_backend::Result;
use tindra_ir::op::resolve_axis;

use crate::context::{Context, scratch};
use crate::element::{Input, Output};
use crate::walk::Around;

type Complex = (f64, f64);

/// Cooley and Tukey's algorithm, which splits by the least factor of the length. `roots` are the
/// powers of a root of unity whose order is a multiple of the length.
fn transform(cx: &Context<'_>, signal: Vec<Complex>, roots: &[Complex]) -> Result<Vec<Complex>> {
    let length = signal.len();
    if length == 1 {
        return Ok(signal);
    }
    let factor = (2..=length.isqrt())
        .find(|&factor| length.is_multiple_of(factor))
        .unwrap_or(length);
    let mut spectrum = scratch(length, |_| (0.0, 0.0))?;
    for phase in 0..factor {
        cx.checkpoint()?;
        let part = transform(
            cx,
            scratch(length / factor, |k| signal[k * factor + phase])?,
            roots,
        )?;
        let mut power = 0;
        for (sum, (re, im)) in spectrum.iter_mut().zip(part.iter().cycle()) {
            let (cos, sin) = roots[power * (roots.len() / length)];
            *sum = (sum.0 + re * cos - im * sin, sum.1 + re * sin + im * cos);
            power = (power + phase) % length;
        }
    }
    Ok(spectrum)
}

pub fn dft(
    cx: &Context<'_>,
    inverse: bool,
    onesided: bool,
    operands: &[Input<'_>],
    y: &mut Output<'_>,
) -> Result<()> {
    let (x, last) = (operands[0], operands[0].shape.len() - 1);
    let axis = resolve_axis(operands[1].int(0) as i64, last + 1)? as i64;
    let (from, to) = (
        Around::new(&x.shape[..last], axis)?,
        Around::new(&y.shape[..last], axis)?,
    );
    let (parts_in, parts_out) = (x.shape[last], y.shape[last]);
    let length = operands
        .get(2)
        .map_or(if inverse { to.size } else { from.size }, |length| {
            length.int(0) as usize
        });
    let (turn, divisor) = if inverse {
        (TAU, length as f64)
    } else {
        (-TAU, 1.0)
    };
    let roots = scratch(length, |k| turn * k as f64 / length as f64)?;
    let roots = scratch(length, |k| (roots[k].cos(), roots[k].sin()))?;
    for line in 0..from.lines() {
        let part = |k: usize, part: usize| match k < from.size && part < parts_in {
            true => x.float(from.at(line, k) * parts_in + part),
            false => 0.0,
        };
        let element = |k: usize| match inverse && onesided && k > length / 2 {
            true => (part(length - k, 0), -part(length - k, 1)),
            false => (part(k, 0), part(k, 1)),
        };
        for (index, (re, im)) in
            to.line(line)
                .zip(transform(cx, scratch(length, element)?, &roots)?)
        {
            (0..parts_out)
                .for_each(|part| y.set_float(index * parts_out + part, [re, im][part] / divisor));
        }
    }
    Ok(())
}
