//! Matrix multiplication of floats: with weights that were packed at load, or with a right side
//! that is packed as it comes.

use std::ops::Range;

use smallvec::SmallVec;
use tindra_backend::Result;

use super::cuts::{by_owner, piece_count, row_blocks, share, share_tiles};
use super::epilogue::Epilogue;
use super::gemm::{BoundGemm, Gemm, GemmBlock, Lhs, Panels, Weights, multiply};
use super::{Call, Kernel, Operand, Operands, Rows, Scratch};
use crate::simd::Isa;

/// GEMMs of one input, such as attention's three gemms, which run as one.
///
/// `(input [rows, depth], each one's epilogue..., each one's output [rows, columns]...)`, all with
/// contiguous rows.
#[derive(Clone)]
pub struct Linear {
    /// At most [`Self::MAX_PARTS`].
    pub parts: Vec<(Weights, Epilogue)>,
}

impl Linear {
    pub const MAX_PARTS: usize = 4;
}

impl Kernel for Linear {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        let rows = operands.get(0).shape[0];
        let needs = self
            .parts
            .iter()
            .map(|(weights, _)| Gemm::new(weights, rows, 1).lane_bytes());
        Scratch {
            shared: 0,
            per_lane: needs.max().unwrap_or(0),
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        let columns: usize = self.parts.iter().map(|(weights, _)| weights.columns).sum();
        2 * operands.get(0).count() * columns
    }

    fn weight_bytes(&self) -> usize {
        self.parts.iter().map(|(weights, _)| weights.bytes()).sum()
    }

    /// # Safety
    /// All operands are `f32`. For each part, the input has `weights.k_len` columns and the output
    /// `weights.columns`. An output may lie exactly over its own residual if it has no scale.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let input = call.operand(0);
        let first_output = call.operands.len() - self.parts.len();
        let mut gemms = SmallVec::<[BoundGemm<'_>; Self::MAX_PARTS]>::new();
        let mut epilogue_end = 1;
        for (index, (weights, epilogue)) in self.parts.iter().enumerate() {
            epilogue_end += epilogue.operands();
            gemms.push(BoundGemm {
                gemm: Gemm::new(weights, input.shape[0], 1),
                epilogue: epilogue.bind_before(call.operands, epilogue_end),
                target: call.operand(first_output + index).rows(),
            });
        }
        for alike in gemms.chunk_by(|a, b| a.gemm.is_like(&b.gemm)) {
            Gemm::run_all(call, &input.rows(), alike)?;
        }
        Ok(())
    }
}

/// `(a [..., rows, depth], b [..., depth, columns], output [..., rows, columns])`, of one rank. The
/// leading axes broadcast. Rows are contiguous, except that `b`'s columns are instead if it
/// `is_transposed`.
pub struct MatMul {
    pub isa: Isa,
    pub is_transposed: bool,
}

/// The most tiles in one block of rows.
const MAX_BLOCK_TILES: usize = 16;
/// About how many bytes each thread packs before they are used.
const WAVE_BYTES: usize = 384 << 10;
/// The most steps of K in one piece.
const LONGEST_K: usize = 4096;

/// The panels of all right sides are numbered consecutively. They are packed and used a *wave* at a
/// time: as many as fit the cache.
struct Waves {
    matrices: usize,
    rows: usize,
    /// The shape of each right side.
    packed: Panels,
    panels_per_wave: usize,
}

impl Waves {
    fn new(isa: Isa, operands: Operands<'_>, threads: usize) -> Self {
        let a = operands.get(0);
        let output = operands.get(2);
        let &[ref batch @ .., rows, columns] = output.shape else {
            unreachable!("lowering gives matrices")
        };
        let matrices = batch.iter().product();
        let packed =
            Panels::of_floats(isa, std::ptr::null_mut(), a.shape[batch.len() + 1], columns);
        let fitting =
            threads * (WAVE_BYTES / packed.kernel.bytes(packed.k_len.max(1), packed.width)).max(1);
        Self {
            matrices,
            rows,
            packed,
            panels_per_wave: fitting.min(matrices * packed.count()),
        }
    }

    fn panel_bytes(&self) -> usize {
        self.packed
            .kernel
            .bytes(self.packed.k_len, self.packed.width)
    }

    /// A matrix's panels, as they lie while the wave that starts with panel `wave_start` is in
    /// `scratch`.
    fn panels_of(&self, matrix: usize, wave_start: usize, scratch: *mut u8) -> Panels {
        let before_wave = scratch.wrapping_sub(wave_start * self.panel_bytes());
        Panels {
            start: before_wave.wrapping_add(matrix * self.packed.count() * self.panel_bytes()),
            ..self.packed
        }
    }
}

impl Kernel for MatMul {
    fn scratch(&self, operands: Operands<'_>, threads: usize) -> Scratch {
        let waves = Waves::new(self.isa, operands, threads);
        let tallest = MAX_BLOCK_TILES * waves.packed.kernel.tiles.rows();
        Scratch {
            shared: waves.panels_per_wave * waves.panel_bytes(),
            per_lane: tallest * size_of::<*const f32>(),
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        2 * operands.get(2).count() * Waves::new(self.isa, operands, 1).packed.k_len
    }

    /// # Safety
    /// All three operands are `f32`, and agree in their rows, depth and columns. The output
    /// overlaps neither input.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let a = call.operand(0);
        let b = call.operand(1);
        let output = call.operand(2);
        let waves = Waves::new(self.isa, call.operands, call.threads);
        let batch = &output.shape[..output.shape.len() - 2];
        let matrix_of = |operand: &Operand<'_>, matrix: usize| -> Rows {
            Rows {
                start: operand
                    .start::<f32>()
                    .wrapping_add(operand.offset_within(batch, matrix)),
                ..operand.rows()
            }
        };
        let Panels {
            kernel,
            k_len,
            width,
            ..
        } = waves.packed;
        let panels_each = waves.packed.count();
        let total = waves.matrices * panels_each;
        let tiles = waves.rows.div_ceil(kernel.tiles.rows());

        let starts = (0..total).step_by(waves.panels_per_wave);
        let k_starts = (0..k_len.max(1)).step_by(LONGEST_K);
        for (start, first_k) in starts.flat_map(|start| k_starts.clone().map(move |k| (start, k))) {
            call.run.parallel().checkpoint()?;
            let depth = LONGEST_K.min(k_len - first_k);
            let slabs = depth.div_ceil(self.isa.floats.max_k).max(1);
            let count = waves.panels_per_wave.min(total - start);
            let by_matrix =
                |part: Range<usize>| by_owner(start + part.start..start + part.end, panels_each);

            // Pack the wave.
            call.for_ranges(count, 2 * depth * width, |part, _| {
                for (matrix, panels) in by_matrix(part) {
                    let from = matrix_of(&b, matrix);
                    let packed = waves.panels_of(matrix, start, call.shared_scratch());
                    for panel in panels {
                        let k_range = first_k..first_k + depth;
                        if self.is_transposed {
                            let from = Rows {
                                stride: b.strides[batch.len() + 1],
                                ..from
                            };
                            packed.pack_transposed(
                                call.isa,
                                panel,
                                k_range,
                                from.from(panel * width, first_k),
                            );
                        } else {
                            packed.pack(panel, k_range, from.from(first_k, panel * width), false);
                        }
                    }
                }
            })?;

            // Multiply by it.
            let blocks = row_blocks(
                tiles,
                tiles.div_ceil(MAX_BLOCK_TILES),
                count,
                1,
                call.threads,
            );
            let work = (waves.rows * depth.max(1)).saturating_mul(count * width);
            let pieces = piece_count(
                blocks * count,
                work,
                self.isa.floats.piece_macs,
                call.threads,
            );
            call.for_each(pieces, |piece, lane| {
                for (block, part) in by_owner(share(blocks * count, pieces, piece), count) {
                    let rows = share_tiles(waves.rows, kernel.tiles.rows(), blocks, block);
                    for (matrix, panels) in by_matrix(part) {
                        let lhs = matrix_of(&a, matrix).from(rows.start, first_k);
                        let lhs = Lhs::of_rows(lhs, rows.len(), depth, call.lane_scratch(lane));
                        let packed = waves.panels_of(matrix, start, call.shared_scratch());
                        let target = matrix_of(&output, matrix).from(rows.start, 0);
                        let whole = GemmBlock {
                            panels,
                            first_k,
                            addend: if first_k > 0 { target } else { Rows::NONE },
                            ..GemmBlock::new(lhs, rows.len(), packed, target)
                        };
                        multiply_by_slabs(call.isa, whole, slabs);
                    }
                }
            })?;
        }
        Ok(())
    }
}

/// As [`multiply`], with the same requirements, but takes K in this many slabs.
unsafe fn multiply_by_slabs(isa: Isa, mut block: GemmBlock, slabs: usize) {
    let depth = block.lhs.depth;
    let first_k = block.first_k;
    for slab in 0..slabs {
        let k_range = share(depth, slabs, slab);
        block.lhs.offset = k_range.start;
        block.lhs.depth = k_range.len();
        block.first_k = first_k + k_range.start;
        multiply(isa, &block);
        block.addend = block.target;
    }
}
