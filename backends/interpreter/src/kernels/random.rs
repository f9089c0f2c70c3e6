use std::f64::consts::TAU;
use std::hash::{BuildHasher, RandomState};

use tindra_backend::Result;
use tindra_ir::DType;
use tindra_ir::op::{Distribution, Random};

use crate::element::Output;

/// Steele, Lea and Flood's SplitMix64.
fn split_mix(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (*state ^ (*state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

pub fn random(random: &Random, y: &mut Output<'_>) -> Result<()> {
    let mut seed = random.seed.map_or_else(
        || RandomState::new().hash_one(0),
        |seed| seed.to_bits().into(),
    );
    let mut state = split_mix(&mut (split_mix(&mut seed) ^ random.next_draw()));
    // No more bits than the result holds, so that none rounds up to 1.
    let bits = if y.dtype == DType::F32 {
        f32::MANTISSA_DIGITS
    } else {
        f64::MANTISSA_DIGITS
    };
    let mut uniform = || (split_mix(&mut state) >> (64 - bits)) as f64 / (1u64 << bits) as f64;
    for index in 0..y.len() {
        let value = match random.distribution {
            Distribution::Normal => {
                (-2.0 * (1.0 - uniform()).ln()).sqrt() * (TAU * uniform()).cos()
            }
            _ => uniform(),
        };
        y.set_float(index, value);
    }
    Ok(())
}
