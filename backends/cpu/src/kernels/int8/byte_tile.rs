//! The micro-kernel for bytes that are multiplied as they are. Each instruction set picks its own
//! shapes of it.

use super::weights::{PanelInfo, Quads};
use super::{PANEL, QUAD, splat_quad};
use crate::kernels::Rows;
use crate::simd::{CACHE_LINE, Lanewise, Vector, prefetch, prefetch_l2};

/// How far a tile of few rows, which uses each weight once, prefetches ahead of itself.
const STREAM_AHEAD: usize = 16;
/// The prefetches in each two steps of a tile, for each of its panels.
const fn fetches(panels: usize) -> usize {
    panels.div_ceil(2)
}

/// A run of tiles down some panels. Running it leaves `table`, `sums` and `fetch` at its end.
///
/// # Safety
/// - `table` holds `tiles * rows` pointers, where `rows` is at least 1. Each is readable for
///   `steps * QUAD` bytes, at its start and at `whole_offset`.
/// - `weights` and `info` are readable for as many panels as the tile is wide, in the kernel's
///   layout.
/// - `sums` is writable for every row of each tile's full height and width, even beyond `rows`.
///
/// `fetch` is only prefetched.
pub struct ByteTileRun {
    /// A pointer to each row, which can be read for all steps.
    pub table: *const *const u8,
    /// The rows of each tile that lie within the block.
    pub rows: usize,
    pub tiles: usize,
    /// The first panel, which the others follow.
    pub weights: *const Quads,
    pub info: *const PanelInfo,
    /// An even number.
    pub steps: usize,
    /// Of the inputs, as the tile reads them.
    pub zero_point: i32,
    /// Where the rows are [narrowed](super::outliers): what was taken from each input, and the
    /// bytes from a row to its whole form. Otherwise 0.
    pub base: i32,
    pub whole_offset: usize,
    /// Gets the sums of the inputs, less their zero point, times the weights. It needs room for
    /// whole tiles.
    pub sums: Rows,
    /// The weights that will be wanted next, and how many bytes of them to prefetch for each two
    /// steps of a panel.
    pub fetch: *const u8,
    pub fetch_step: usize,
}

/// An instruction set's dot product of bytes.
pub trait Dot {
    type V: Vector;
    /// Whether two steps are added in 16 bits, by [`Self::dot8`].
    const JOINS_STEPS: bool = false;
    /// Whether the panels can have leftovers.
    const IS_BUDGETED: bool = false;

    /// Adds to each `i32` lane the dot product of its four unsigned inputs and its four signed
    /// weights.
    ///
    /// # Safety
    /// The processor must have the instruction that the implementation uses.
    unsafe fn dot4(sums: Self::V, inputs: Self::V, weights: Self::V) -> Self::V;

    /// As [`Self::dot4`], for two steps.
    ///
    /// # Safety
    /// As for [`Self::dot4`].
    #[inline(always)]
    unsafe fn dot8(sums: Self::V, inputs: [Self::V; 2], weights: [Self::V; 2]) -> Self::V {
        Self::dot4(
            Self::dot4(sums, inputs[0], weights[0]),
            inputs[1],
            weights[1],
        )
    }
}

impl ByteTileRun {
    /// What the sums of a vector of columns start from: the term for the inputs' zero point.
    ///
    /// # Safety
    /// `info` must be readable for the panel of `column`, which must be a multiple of the lanes.
    #[inline(always)]
    pub unsafe fn start<V: Vector>(&self, column: usize) -> V {
        let column_sums = (*self.info.add(column / PANEL))
            .column_sums
            .as_ptr()
            .add(column % PANEL);
        V::load(column_sums.cast()).mul_i32(V::splat_bits(-self.zero_point))
    }

    /// The rows of the next tile. Those that do not exist repeat the last.
    ///
    /// # Safety
    /// `table` must hold `rows` more pointers, and `rows` be at least 1.
    #[inline(always)]
    pub unsafe fn inputs<const ROWS: usize>(&self) -> [*const u8; ROWS] {
        let mut inputs = [std::ptr::null(); ROWS];
        for i in 0..ROWS {
            inputs[i] = *self.table.add(i.min(self.rows - 1));
        }
        inputs
    }

    /// Stores a tile, and moves on to the next.
    ///
    /// # Safety
    /// `sums` must be writable for `ROWS` rows of `WIDE` vectors, and `table` hold `rows` more
    /// pointers.
    #[inline(always)]
    pub unsafe fn store<V: Vector, const ROWS: usize, const WIDE: usize>(
        &mut self,
        sums: [[V; WIDE]; ROWS],
    ) {
        let to = self.sums;
        for i in 0..ROWS {
            for j in 0..WIDE {
                sums[i][j].store(to.at(i, j * V::LANES));
            }
        }
        self.sums.start = to.at(self.rows, 0);
        self.table = self.table.add(self.rows);
    }
}

/// Runs tiles of `ROWS` rows and `WIDE` vectors, which make whole panels.
///
/// # Safety
/// `job` must be as [`ByteTileRun`] states, with at most `ROWS` rows. The processor must have the
/// instructions of `D`.
#[inline(always)]
pub unsafe fn run_tiles<D: Dot, const ROWS: usize, const WIDE: usize>(job: &mut ByteTileRun) {
    let lanes = D::V::LANES;
    let steps = job.steps;
    let panels = WIDE * lanes / PANEL;
    let fetch_spacing = (job.fetch_step * panels / fetches(panels)).min(CACHE_LINE);

    // For each vector of columns, find what its sums start from and where its weights lie.
    let mut start = [D::V::zero(); WIDE];
    let mut columns = [std::ptr::null::<u8>(); WIDE];
    for j in 0..WIDE {
        start[j] = job.start(j * lanes);
        if D::IS_BUDGETED {
            let main_sums = (*job.info.add(j * lanes / PANEL))
                .main_sums
                .as_ptr()
                .add(j * lanes % PANEL);
            start[j] =
                start[j].add_i32(D::V::load(main_sums.cast()).mul_i32(D::V::splat_bits(job.base)));
        }
        columns[j] = job
            .weights
            .add(j * lanes / PANEL * steps)
            .cast::<u8>()
            .add(j * lanes % PANEL * QUAD);
    }

    for _ in 0..job.tiles {
        let inputs = job.inputs::<ROWS>();
        let mut sums = [start; ROWS];
        let mut fetch = job.fetch;
        // Sum two steps in each turn.
        let mut at = 0;
        while at < steps * QUAD {
            let mut weights = [[D::V::zero(); 2]; WIDE];
            if ROWS <= 2 {
                for j in (0..WIDE).step_by(PANEL / lanes) {
                    prefetch(
                        columns[j].wrapping_add(at * PANEL + STREAM_AHEAD * size_of::<Quads>()),
                    );
                    prefetch(
                        columns[j]
                            .wrapping_add(at * PANEL + (STREAM_AHEAD + 1) * size_of::<Quads>()),
                    );
                }
            } else {
                for _ in 0..fetches(panels) {
                    prefetch_l2(fetch);
                    fetch = fetch.wrapping_add(fetch_spacing);
                }
            }

            // Of the two loops over the rows, `JOINS_STEPS` leaves one empty.
            for step in 0..2 {
                for j in 0..WIDE {
                    weights[j][step] =
                        D::V::load(columns[j].add((at + step * QUAD) * PANEL).cast());
                }
                for i in 0..if D::JOINS_STEPS { 0 } else { ROWS } {
                    let input = splat_quad(inputs[i].add(at + step * QUAD));
                    for j in 0..WIDE {
                        sums[i][j] = D::dot4(sums[i][j], input, weights[j][step]);
                    }
                }
            }
            for i in 0..if D::JOINS_STEPS { ROWS } else { 0 } {
                let input = [
                    splat_quad(inputs[i].add(at)),
                    splat_quad(inputs[i].add(at + QUAD)),
                ];
                for j in 0..WIDE {
                    sums[i][j] = D::dot8(sums[i][j], input, weights[j]);
                }
            }
            at += 2 * QUAD;
        }
        job.fetch = fetch;
        if D::IS_BUDGETED {
            add_leftovers::<D, ROWS, WIDE, 0>(job, inputs, &mut sums);
            add_leftovers::<D, ROWS, WIDE, 1>(job, inputs, &mut sums);
            add_leftovers::<D, ROWS, WIDE, 2>(job, inputs, &mut sums);
            add_leftovers::<D, ROWS, WIDE, 3>(job, inputs, &mut sums);
        }
        job.store(sums);
    }
}

/// Adds the products with the leftovers of the tile's panel number `P`, if it has so many panels.
#[inline(always)]
unsafe fn add_leftovers<D: Dot, const ROWS: usize, const WIDE: usize, const P: usize>(
    job: &ByteTileRun,
    inputs: [*const u8; ROWS],
    sums: &mut [[D::V; WIDE]; ROWS],
) {
    if const { P * PANEL >= WIDE * D::V::LANES } {
        return;
    }
    let vectors = PANEL / D::V::LANES;
    let leftovers = &(*job.info.add(P)).leftovers;
    for (&k, quads) in leftovers.k_offsets.iter().zip(&leftovers.quads) {
        for i in 0..ROWS {
            let input = splat_quad(inputs[i].add(job.whole_offset + k));
            for j in 0..vectors {
                let weights = D::V::load(quads.0.as_ptr().add(j * D::V::LANES).cast());
                sums[i][P * vectors + j] = D::dot4(sums[i][P * vectors + j], input, weights);
            }
        }
    }
}
