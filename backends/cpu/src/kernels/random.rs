//! Random `f32` tensors, with the interpreter's numbers up to rounding.

use std::f32::consts::TAU;
use std::ops::Range;

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};
use tindra_backend::Result;
use tindra_interpreter::shared::next_seed;
use tindra_ir::op::{self, Distribution};

use super::{Call, Kernel};
use crate::simd::{MAX_LANES, Vector, dispatch, math};

/// What SplitMix64 adds to its state for each number. So a piece can start anywhere in the stream.
const STATE_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// `(output)`, contiguous.
pub struct Random(pub op::Random);

impl Kernel for Random {
    /// # Safety
    /// The output is contiguous `f32`.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let seed = next_seed(&self.0);
        let output = call.operand(0);
        let to = output.start::<f32>();
        call.for_ranges(output.count(), 8, |part, _| {
            if self.0.distribution == Distribution::Normal {
                return dispatch!(call.isa, normal(seed, part, to));
            }
            let mut uniform = uniform_from(seed, part.start);
            part.for_each(|index| *to.add(index) = uniform());
        })
    }
}

/// The stream's numbers from 0 up to but without 1, after the first `skipped`.
#[inline(always)]
fn uniform_from(seed: u64, skipped: usize) -> impl FnMut() -> f32 {
    const BITS: u32 = f32::MANTISSA_DIGITS;
    let state = seed.wrapping_add(STATE_STEP.wrapping_mul(skipped as u64));
    let mut generator = SplitMix64::seed_from_u64(state);
    move || (generator.next_u64() >> (64 - BITS)) as i32 as f32 / (1 << BITS) as f32
}

/// The Box-Muller transform, which takes two numbers for each element.
#[inline(always)]
unsafe fn normal<V: Vector>(seed: u64, part: Range<usize>, output: *mut f32) {
    let mut uniform = uniform_from(seed, 2 * part.start);
    for start in part.clone().step_by(V::LANES) {
        let mut tails = [0.0; MAX_LANES];
        let mut turns = [0.0; MAX_LANES];
        for lane in 0..V::LANES {
            tails[lane] = 1.0 - uniform();
            turns[lane] = uniform();
        }
        let radius = (math::log(V::load(tails.as_ptr())) * V::splat(-2.0)).sqrt();
        let cosine = math::cos(V::load(turns.as_ptr()) * V::splat(TAU));
        (radius * cosine).store_up_to(output.add(start), part.end - start);
    }
}
