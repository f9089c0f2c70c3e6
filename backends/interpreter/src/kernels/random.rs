//! Random tensors. A seed and the number of earlier draws decide each one.

use std::f64::consts::TAU;
use std::hash::{BuildHasher, RandomState};

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};
use tindra_backend::Result;
use tindra_ir::op::{Distribution, Random};
use tindra_ir::{DType, Tensor};

use super::KernelCall;
use crate::element::Output;

pub fn run(call: &KernelCall<'_>, op: &Random) -> Result<Vec<Tensor>> {
    call.fill(|y| draw(op, y))
}

/// Scrambles the bits, so that neighbouring seeds or draws give unrelated numbers.
fn mix(bits: u64) -> u64 {
    SplitMix64::seed_from_u64(bits).next_u64()
}

/// The seed of the SplitMix64 generator for the stream's next tensor.
pub fn next_seed(random: &Random) -> u64 {
    let seed = match random.seed {
        Some(seed) => seed.to_bits().into(),
        None => RandomState::new().hash_one(0),
    };
    mix(mix(seed) ^ random.next_draw())
}

fn draw(random: &Random, y: &mut Output<'_>) -> Result<()> {
    let mut generator = SplitMix64::seed_from_u64(next_seed(random));
    // No more bits than the result holds, so that none rounds up to 1.
    let bits = match y.dtype {
        DType::F32 => f32::MANTISSA_DIGITS,
        _ => f64::MANTISSA_DIGITS,
    };
    let mut uniform = || (generator.next_u64() >> (64 - bits)) as f64 / (1u64 << bits) as f64;
    for index in 0..y.len() {
        y.cx.tick(8)?;
        let value = match random.distribution {
            Distribution::Normal => {
                // The Box-Muller transform.
                let radius = (-2.0 * (1.0 - uniform()).ln()).sqrt();
                radius * (TAU * uniform()).cos()
            }
            _ => uniform(),
        };
        y.set_float(index, value);
    }
    Ok(())
}
