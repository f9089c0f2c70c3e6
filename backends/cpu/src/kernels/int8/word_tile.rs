//! The innermost loop of a product of 16-bit numbers: four rows by one panel, or two by two.
//!
//! It uses Winograd's inner product, `x₀w₀ + x₁w₁ = (x₀ + w₁)(x₁ + w₀) - x₀x₁ - w₀w₁`, whose last terms belong to a row
//! or a column alone. That takes as many instructions as the plain way, but half the multiplications, and processors
//! have more adders than multipliers. All of it is exact modulo 2³², if each `x + w` fits 16 bits.
//!
//! Both sides are kept as their even and their odd lines, since shifts and masks part the bytes of a lane that way.

use super::weights::Quads;
use super::{QUAD, TILE_ROWS, cover_rows, load_pair, splat_quad, store_pair};
use crate::kernels::Rows;
use crate::kernels::gemm::PANEL;
use crate::simd::{Isa, Vector, dispatch, prefetch};

/// One step of a panel, widened.
#[repr(C, align(64))]
pub struct Words {
    pub even: [[i16; 2]; PANEL],
    pub odd: [[i16; 2]; PANEL],
}

pub struct WordTiles {
    /// The even lines of each row. Its odd ones are `odd_offset` bytes on.
    pub inputs: Rows<u8>,
    pub odd_offset: usize,
    /// For each step, each panel's.
    pub weights: *const Words,
    /// 1, or 2 if the instruction set [favours that](Isa::favours_memory_operands).
    pub panels: usize,
    pub steps: usize,
    /// The `w₀w₁` of each column in these steps.
    pub column_terms: *const i32,
    /// The `x₀x₁` of each row in all steps. Null, if `sums` holds those of earlier steps.
    pub row_terms: *const i32,
    pub sums: Rows,
    /// Weights that will be wanted later, and how many lines of the cache each tile fetches of them.
    pub fetch: *const Quads,
    pub fetches: usize,
}

impl WordTiles {
    pub unsafe fn multiply(&self, isa: Isa, rows: usize) {
        if self.panels == 2 {
            dispatch!(isa, sweep::<2, 2, true>(self, 0, rows / 2));
            dispatch!(isa, sweep::<1, 2, true>(self, rows / 2 * 2, rows % 2));
        } else if isa.favours_memory_operands() {
            cover_rows!(isa, sweep::<1, true>(self), rows);
        } else {
            cover_rows!(isa, sweep::<1, false>(self), rows);
        }
    }
}

/// With `REREADS`, each row reads the weights for itself, as operands of its sums.
#[inline(always)]
unsafe fn sweep<V: Vector, const ROWS: usize, const PANELS: usize, const REREADS: bool>(
    job: &WordTiles,
    first: usize,
    tiles: usize,
) {
    // The compiler must not see that these are the same.
    let weights = if REREADS { std::hint::black_box([job.weights; ROWS]) } else { [job.weights; ROWS] };
    let mut fetch = job.fetch.wrapping_add(first * PANELS / TILE_ROWS * job.fetches);
    for row in (0..tiles).map(|tile| first + tile * ROWS) {
        for _ in 0..job.fetches {
            prefetch(fetch);
            fetch = fetch.wrapping_add(1);
        }
        let (mut sums, mut inputs) = ([[[V::zero(); 2]; PANELS]; ROWS], [std::ptr::null::<u8>(); ROWS]);
        for i in 0..ROWS {
            inputs[i] = job.inputs.at(row + i, 0);
            for p in 0..PANELS {
                let start = match job.row_terms.is_null() {
                    true => load_pair(job.sums.at(row + i, p * PANEL)),
                    false => [V::zero().sub_i32(splat_quad(job.row_terms.add(row + i).cast())); 2],
                };
                let terms = load_pair::<V, _>(job.column_terms.add(p * PANEL));
                sums[i][p] = [start[0].sub_i32(terms[0]), start[1].sub_i32(terms[1])];
            }
        }
        for step in 0..job.steps {
            for i in 0..ROWS {
                let from = inputs[i].add(step * QUAD);
                let x = [splat_quad::<V>(from), splat_quad::<V>(from.add(job.odd_offset))];
                for p in 0..PANELS {
                    let words = weights[i].add(step * PANELS + p);
                    let (even, odd) =
                        (load_pair::<V, _>(&raw const (*words).even), load_pair::<V, _>(&raw const (*words).odd));
                    for j in 0..2 {
                        sums[i][p][j] = sums[i][p][j].add_i32(x[0].add_i16(odd[j]).dot2(x[1].add_i16(even[j])));
                    }
                }
            }
        }
        for i in 0..ROWS {
            for p in 0..PANELS {
                store_pair(sums[i][p], job.sums.at(row + i, p * PANEL));
            }
        }
    }
}

/// The even and the odd bytes, if they are signed.
#[inline(always)]
pub fn split_signed<V: Vector>(bytes: V) -> [V; 2] {
    [bytes.shift_left_i16::<8>().shift_right_i16::<8>(), bytes.shift_right_i16::<8>()]
}

/// The even and the odd bytes, if they are unsigned, each less `zero_point`, which is in every half of a lane.
#[inline(always)]
pub unsafe fn split_unsigned<V: Vector>(bytes: V, zero_point: V) -> [V; 2] {
    let low = V::splat_bits(0x00ff_00ff);
    [bytes.and(low).sub_i16(zero_point), bytes.shift_right::<8>().and(low).sub_i16(zero_point)]
}

/// Widens some steps of a panel, and writes their terms for the columns.
#[inline(always)]
pub unsafe fn widen<V: Vector>(from: *const Quads, steps: usize, to: Rows<Words>, column_terms: *mut i32) {
    let mut terms = [V::zero(); 2];
    for step in 0..steps {
        let bytes = load_pair::<V, _>(from.add(step));
        let [left, right] = [split_signed(bytes[0]), split_signed(bytes[1])];
        store_pair([left[0], right[0]], &raw mut (*to.at(step, 0)).even);
        store_pair([left[1], right[1]], &raw mut (*to.at(step, 0)).odd);
        terms = [terms[0].add_i32(left[0].dot2(left[1])), terms[1].add_i32(right[0].dot2(right[1]))];
    }
    store_pair(terms, column_terms);
}
