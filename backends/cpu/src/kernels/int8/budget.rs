//! Splits weights so that their products can be added in 16 bits. See
//! [`Layout::Budgeted`](super::Layout::Budgeted).
//!
//! One such sum takes two adjacent weights of a column, from each of one or two steps.

use super::outliers::GREATEST_NARROWED;
use super::weights::Quads;
use super::{PANEL, QUAD};

const NO_QUADS: Quads = Quads([[0; QUAD]; PANEL]);

/// What the main part of a panel lacks: single steps, each with its offset along K.
#[derive(Default)]
pub struct Leftovers {
    pub k_offsets: Vec<usize>,
    pub quads: Vec<Quads>,
}

/// What the positive weights of a 16-bit sum may add up to, and likewise the negative.
fn budget(narrows: bool) -> i16 {
    i16::MAX / i16::from(if narrows { GREATEST_NARROWED } else { u8::MAX })
}

/// What the positive and the negative weights of each 16-bit sum over these steps add up to.
#[inline]
pub fn loads(steps: &[Quads]) -> [[i16; 2 * PANEL]; 2] {
    let mut positive = [0; 2 * PANEL];
    let mut negative = [0; 2 * PANEL];
    for quads in steps {
        let pairs: [i16; 2 * PANEL] = bytemuck::cast(quads.0);
        for k in 0..2 * PANEL {
            // The low and the high byte, with their signs.
            let first = pairs[k] << 8 >> 8;
            let second = pairs[k] >> 8;
            positive[k] += first.max(0) + second.max(0);
            negative[k] -= first.min(0) + second.min(0);
        }
    }
    [positive, negative]
}

/// Whether these steps leave anything over.
#[inline]
pub fn is_heavy(steps: &[Quads], narrows: bool) -> bool {
    loads(steps)
        .as_flattened()
        .iter()
        .fold(0, |most, &load| load.max(most))
        > budget(narrows)
}

/// Keeps as much in these steps as one 16-bit sum across all of them allows, and moves the rest to
/// `excess`.
fn keep_within_budget(steps: &mut [Quads], budget: i16, excess: &mut [Quads; 2]) {
    *excess = [NO_QUADS; 2];
    let [positive, negative] = loads(steps);
    for sum in (0..2 * PANEL).filter(|&sum| positive[sum].max(negative[sum]) > budget) {
        let column = sum / 2;
        let first_k = sum % 2 * 2;
        let mut highest = budget;
        let mut lowest = -budget;
        for (quads, excess) in steps.iter_mut().zip(excess.iter_mut()) {
            for k in first_k..first_k + 2 {
                let weight = &mut quads.0[column][k];
                let kept = i16::from(*weight).clamp(lowest, highest);
                highest -= kept.max(0);
                lowest -= kept.min(0);
                excess.0[column][k] = *weight - kept as i8;
                *weight = kept as i8;
            }
        }
    }
}

/// Takes out of a panel what sums over `joined` steps cannot hold. The leftovers always meet whole
/// inputs.
pub fn take_leftovers(panel: &mut [Quads], joined: usize, narrows: bool) -> Leftovers {
    let mut leftovers = Leftovers::default();
    let mut excess = [NO_QUADS; 2];
    for (index, steps) in panel.chunks_exact_mut(joined).enumerate() {
        if !is_heavy(steps, narrows) {
            continue;
        }
        keep_within_budget(steps, budget(narrows), &mut excess);

        // What is left over may itself exceed the budget, and then becomes several steps.
        for (step, mut rest) in excess.into_iter().enumerate() {
            while rest != NO_QUADS {
                keep_within_budget(std::slice::from_mut(&mut rest), budget(false), &mut excess);
                leftovers.k_offsets.push((index * joined + step) * QUAD);
                leftovers.quads.push(rest);
                rest = excess[0];
            }
        }
    }
    leftovers
}
