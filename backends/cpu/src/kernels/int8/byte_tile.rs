//! The innermost loop of a product of bytes as they are: up to four rows by one panel.

use super::weights::Quads;
use super::{ByteWeights, QUAD, TILE_ROWS, cover_rows, load_pair, splat_quad, store_pair};
use crate::kernels::Rows;
use crate::simd::{Isa, Vector, dispatch, prefetch};

pub struct ByteTiles<'a> {
    pub weights: &'a ByteWeights,
    pub panel: usize,
    /// Each row can be read for all the weights' steps.
    pub inputs: Rows<u8>,
    pub zero_point: u8,
    pub sums: Rows,
}

impl ByteTiles<'_> {
    /// Writes the sums of the inputs, less their zero point, times the weights.
    pub unsafe fn multiply(&self, isa: Isa, rows: usize) {
        cover_rows!(isa, sweep(self), rows);
    }
}

#[inline(always)]
unsafe fn sweep<V: Vector, const ROWS: usize>(job: &ByteTiles<'_>, first: usize, tiles: usize) {
    let ByteTiles { weights, panel, .. } = *job;
    let (facts, main, steps) = (&weights.panels[panel], weights.panel(panel), weights.steps());
    let (column_sums, factor) = (load_pair::<V, _>(&facts.column_sums), V::DOT_BIAS - i32::from(job.zero_point));
    let start = [column_sums[0].mul_i32(V::splat_bits(factor)), column_sums[1].mul_i32(V::splat_bits(factor))];
    // The next panel is fetched evenly over all tiles of this one.
    let (mut fetch, fetch_step) =
        (weights.panel(panel + 1).cast::<u8>(), (2 * size_of::<Quads>()).div_ceil(tiles.max(1)));

    for row in (0..tiles).map(|tile| first + tile * ROWS) {
        let (mut inputs, mut sums) = ([std::ptr::null::<u8>(); ROWS], [start; ROWS]);
        for i in 0..ROWS {
            inputs[i] = job.inputs.at(row + i, 0);
        }
        for step in (0..steps / 2).map(|pair| 2 * pair) {
            prefetch(fetch);
            let (first, second) = (load_pair::<V, _>(main.add(step)), load_pair::<V, _>(main.add(step + 1)));
            for i in 0..ROWS {
                let x =
                    [splat_quad::<V>(inputs[i].add(step * QUAD)), splat_quad::<V>(inputs[i].add(step * QUAD + QUAD))];
                sums[i] = [sums[i][0].dot8(x, [first[0], second[0]]), sums[i][1].dot8(x, [first[1], second[1]])];
            }
            fetch = fetch.wrapping_add(fetch_step);
        }
        for (line, quads) in &facts.leftovers {
            let quads = load_pair::<V, _>(quads);
            for i in 0..ROWS {
                let x = splat_quad::<V>(inputs[i].add(*line));
                sums[i] = [sums[i][0].dot4(x, quads[0]), sums[i][1].dot4(x, quads[1])];
            }
        }
        for i in 0..ROWS {
            store_pair(sums[i], job.sums.at(row + i, 0));
        }
    }
}
