//! The micro-kernel for 16-bit numbers. Each instruction set picks its own shapes of it.
//!
//! It uses Winograd's inner product, `x₀w₀ + x₁w₁ = (x₀ + w₁)(x₁ + w₀) - x₀x₁ - w₀w₁`, whose last
//! terms belong to a row or a column alone. That takes as many instructions as the plain way, but
//! half the multiplications, and processors have more adders than multipliers. All of it is exact
//! modulo 2³², if each `x + w` fits 16 bits.
//!
//! Both sides are kept as the even and the odd elements of K, since shifts and masks part the bytes
//! of a lane that way.

use super::weights::Quads;
use super::{PANEL, QUAD, splat_quad};
use crate::kernels::Rows;
use crate::kernels::gemm::Tiles;
use crate::simd::{WordVector, prefetch};

/// One step of a panel, widened.
#[repr(C, align(64))]
pub struct Words {
    pub even: [[i16; 2]; PANEL],
    pub odd: [[i16; 2]; PANEL],
}

/// A run of tiles down some panels.
///
/// # Safety
/// - For each row that the tiles cover, `inputs` is readable for `steps * QUAD` bytes, at its start
///   and at `odd_offset`, and `row_terms` is null or has an integer.
/// - `weights` is readable for `steps` steps of as many panels as the tile is wide, and
///   `column_terms` for their columns.
/// - `sums` is readable and writable for those rows and columns.
///
/// `fetch` is only prefetched.
pub struct WordTileRun {
    /// The even words of each row. Its odd ones are `odd_offset` bytes on.
    pub inputs: Rows<u8>,
    pub odd_offset: usize,
    /// For each step, each panel's.
    pub weights: *const Words,
    pub steps: usize,
    /// The `w₀w₁` of each column in these steps.
    pub column_terms: *const i32,
    /// The `x₀x₁` of each row in all steps. Null, if `sums` holds those of earlier steps.
    pub row_terms: *const i32,
    pub sums: Rows,
    /// Weights that will be wanted later, and how many cache lines each tile fetches of
    /// them.
    pub fetch: *const Quads,
    pub fetches: usize,
    /// The first row, and those of each tile that exist. Running leaves `row` and `fetch` at the
    /// end.
    pub row: usize,
    pub rows: usize,
    pub tiles: usize,
}

impl WordTileRun {
    /// Covers `rows` with the tallest tiles of this many `columns`.
    ///
    /// # Safety
    /// The run must be as its type states for `rows` rows from `row` on. `tiles` must be those of
    /// an available instruction set.
    pub unsafe fn cover(&mut self, tiles: &Tiles<Self>, rows: usize, columns: usize) {
        let tallest = tiles
            .0
            .iter()
            .rfind(|tile| tile.columns == columns)
            .map_or(1, |tile| tile.rows);
        for (height, count) in [(tallest, rows / tallest), (rows % tallest, 1)] {
            if height * count > 0 {
                self.rows = height;
                self.tiles = count;
                (tiles.covering(height, columns).run)(self);
            }
        }
    }
}

/// Runs tiles of `ROWS` rows and `WIDE` vectors, which make whole panels. With `REREADS`, each row
/// reads the weights for itself, as operands of its sums, which suits processors where a load costs
/// as much as arithmetic.
///
/// # Safety
/// `job` must be as [`WordTileRun`] states. It must have exactly `ROWS` rows, or from 1 to `ROWS`
/// if the set has masks.
#[inline(always)]
pub unsafe fn run_tiles<
    V: WordVector,
    const ROWS: usize,
    const WIDE: usize,
    const REREADS: bool,
>(
    job: &mut WordTileRun,
) {
    let WordTileRun {
        odd_offset,
        steps,
        column_terms,
        row_terms,
        sums: all_sums,
        fetches,
        rows,
        ..
    } = *job;
    let panels = WIDE * V::LANES / PANEL;
    // The compiler must not see that these are the same.
    let weights = if REREADS {
        std::hint::black_box([job.weights; ROWS])
    } else {
        [job.weights; ROWS]
    };
    let mut first = job.row;
    let mut fetch = job.fetch;
    for _ in 0..job.tiles {
        for _ in 0..fetches {
            prefetch(fetch);
            fetch = fetch.wrapping_add(1);
        }
        // Only sets with many registers lack some heights. There, rows that do not exist repeat the
        // last.
        let row = |i: usize| first + if V::HAS_MASKS { i.min(rows - 1) } else { i };

        // Start from the earlier sums or the row terms, less the column terms.
        let mut sums = [[V::zero(); WIDE]; ROWS];
        let mut inputs = [std::ptr::null::<u8>(); ROWS];
        for i in 0..ROWS {
            inputs[i] = job.inputs.at(row(i), 0);
            for j in 0..WIDE {
                let start = if row_terms.is_null() {
                    V::load(all_sums.at(row(i), j * V::LANES))
                } else {
                    V::zero().sub_i32(splat_quad(row_terms.add(row(i)).cast()))
                };
                sums[i][j] = start.sub_i32(V::load(column_terms.add(j * V::LANES).cast()));
            }
        }
        for step in 0..steps {
            for i in 0..ROWS {
                let from = inputs[i].add(step * QUAD);
                let even_input = splat_quad::<V>(from);
                let odd_input = splat_quad::<V>(from.add(odd_offset));
                for j in 0..WIDE {
                    let words = weights[i].add(step * panels + j * V::LANES / PANEL);
                    let even = V::load(
                        (&raw const (*words).even)
                            .cast::<f32>()
                            .add(j * V::LANES % PANEL),
                    );
                    let odd = V::load(
                        (&raw const (*words).odd)
                            .cast::<f32>()
                            .add(j * V::LANES % PANEL),
                    );
                    sums[i][j] =
                        sums[i][j].add_i32(even_input.add_i16(odd).dot2(odd_input.add_i16(even)));
                }
            }
        }
        for i in 0..ROWS {
            for j in 0..WIDE {
                sums[i][j].store(all_sums.at(row(i), j * V::LANES));
            }
        }
        first += rows;
    }
    job.row = first;
    job.fetch = fetch;
}

/// The even and the odd bytes, if they are signed.
#[inline(always)]
pub fn split_signed<V: WordVector>(bytes: V) -> [V; 2] {
    [
        bytes.shift_left_i16::<8>().shift_right_i16::<8>(),
        bytes.shift_right_i16::<8>(),
    ]
}

/// The even and the odd bytes, if they are unsigned, each less `zero_point`, which is in every half
/// of a lane.
///
/// # Safety
/// The processor must have the instructions of `V`.
#[inline(always)]
pub unsafe fn split_unsigned<V: WordVector>(bytes: V, zero_point: V) -> [V; 2] {
    let low = V::splat_bits(0x00ff_00ff);
    [
        bytes.and(low).sub_i16(zero_point),
        bytes.shift_right::<8>().and(low).sub_i16(zero_point),
    ]
}

/// Widens some steps of a panel, and writes their terms for the columns.
///
/// # Safety
/// `from` must be readable for `steps` steps, and `to` writable for as many rows of one [`Words`].
/// `column_terms` must be writable for [`PANEL`] integers.
#[inline(always)]
pub unsafe fn widen<V: WordVector>(
    from: *const Quads,
    steps: usize,
    to: Rows<Words>,
    column_terms: *mut i32,
) {
    for column in (0..PANEL).step_by(V::LANES) {
        let mut terms = V::zero();
        for step in 0..steps {
            let [even, odd] = split_signed(V::load(from.add(step).cast::<f32>().add(column)));
            even.store((&raw mut (*to.at(step, 0)).even).cast::<f32>().add(column));
            odd.store((&raw mut (*to.at(step, 0)).odd).cast::<f32>().add(column));
            terms = terms.add_i32(even.dot2(odd));
        }
        terms.store(column_terms.add(column).cast());
    }
}
