//! Quantization to `u8` over the range that a tensor turns out to have.

use std::sync::atomic::{AtomicU32, Ordering};

use tindra_backend::Result;

use super::load_strip;
use crate::kernels::{Call, Kernel, Operands};
use crate::simd::{Vector, dispatch};

/// `(f32 input, u8 output, f32 scale [], u8 zero point [])`, contiguous.
pub struct DynamicQuantize;

impl Kernel for DynamicQuantize {
    fn operations(&self, operands: Operands<'_>) -> usize {
        4 * operands.get(0).count()
    }

    /// # Safety
    /// The input and the output are contiguous, have the same number of elements, and do not
    /// overlap. The scale and the zero point are outputs of one element each.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let input = call.operand(0).start::<f32>();
        let output = call.operand(1).start::<u8>();
        let scale_output = call.operand(2).start::<f32>();
        let zero_point_output = call.operand(3).start::<u8>();
        let count = call.operand(0).count();

        // Find how far the input reaches below and above 0. Floats that are not negative are
        // ordered as their bits are, so an atomic integer can keep their maximum.
        let reach = [AtomicU32::new(0), AtomicU32::new(0)];
        call.for_ranges(count, 1, |part, _| {
            let from = input.add(part.start);
            let length = part.len();
            let found = dispatch!(call.isa, reach_of(from, length));
            for (most, found) in reach.iter().zip(found) {
                most.fetch_max(found.abs().to_bits(), Ordering::Relaxed);
            }
        })?;

        // Choose the parameters that cover that range.
        let [below, above] = reach.map(|bits| f32::from_bits(bits.into_inner()));
        let scale = if below + above == 0.0 {
            1.0
        } else {
            (below + above) / 255.0
        };
        let zero_point = (below / scale).clamp(0.0, 255.0).round_ties_even();
        *scale_output = scale;
        *zero_point_output = zero_point as u8;

        call.for_ranges(count, 1, |part, _| {
            let from = input.add(part.start);
            let to = output.add(part.start);
            let length = part.len();
            dispatch!(call.isa, quantize(from, to, length, scale, zero_point));
        })
    }
}

/// How far the elements reach below and above 0. NaN is passed over.
#[inline(always)]
unsafe fn reach_of<V: Vector>(from: *const f32, length: usize) -> [f32; 2] {
    let mut low = [V::zero(); 4];
    let mut high = [V::zero(); 4];
    for at in (0..length).step_by(V::BYTES) {
        let floats = if length - at >= V::BYTES {
            load_strip::<V>(from.add(at), V::BYTES)
        } else {
            load_strip::<V>(from.add(at), length - at)
        };
        for j in 0..4 {
            let x = floats[j].and(floats[j].equal(floats[j]));
            low[j] = x.at_most(low[j]);
            high[j] = x.at_least(high[j]);
        }
    }
    let lowest = low[0].at_most(low[1]).at_most(low[2].at_most(low[3]));
    let highest = high[0]
        .at_least(high[1])
        .at_least(high[2].at_least(high[3]));
    [lowest.negate().greatest_lane(), highest.greatest_lane()]
}

/// Quantizes `length` floats. NaN becomes 0.
#[inline(always)]
unsafe fn quantize<V: Vector>(
    from: *const f32,
    to: *mut u8,
    length: usize,
    scale: f32,
    zero_point: f32,
) {
    let lowest = V::splat(-zero_point);
    for at in (0..length).step_by(V::BYTES) {
        let mut steps = load_strip::<V>(from.add(at), length - at);
        for j in 0..4 {
            let quotient = steps[j] / V::splat(scale);
            steps[j] = quotient
                .equal(quotient)
                .select(quotient.at_most(V::splat(255.0)), lowest);
        }
        V::round_to_bytes(steps, zero_point as u8).store_bytes_up_to(to.add(at), length - at);
    }
}
