//! The tile for 8-bit activations. Within a block its sums are integers, which two multiply-adds
//! then bring into the floats of the whole row.

use super::activations::ActivationBlock;
use super::weights::{BLOCK, RecordLayout, WIDE, fetch_ahead};
use crate::kernels::Rows;
use crate::kernels::gemm::Tiles;
use crate::simd::{Lanewise, Vector};

/// An instruction set's tiles for block-quantized weights.
pub struct BlockedKernel {
    /// For codes of 2, 4 and 8 bits.
    pub tiles: [Tiles<BlockedTileRun>; 3],
    /// The multiply-adds in a piece of about 100 µs.
    pub piece_macs: usize,
}

impl BlockedKernel {
    pub fn tiles(&self, bits: usize) -> &Tiles<BlockedTileRun> {
        &self.tiles[bits.ilog2() as usize - 1]
    }
}

/// Multiplies four unsigned codes in each lane by four signed activations.
pub trait BlockDot {
    type V: Vector;

    /// Whether a code may fill its byte. Otherwise it is multiplied as two halves.
    const TAKES_BYTES: bool = false;

    /// Adds the products to sums that started as zeros. There are at most eight calls for one sum.
    ///
    /// # Safety
    /// The processor must have the instructions.
    unsafe fn add(sums: Self::V, codes: Self::V, inputs: Self::V) -> Self::V;

    /// The sums as `i32` lanes.
    ///
    /// # Safety
    /// The processor must have the instructions.
    #[inline(always)]
    unsafe fn widen(sums: Self::V) -> Self::V {
        sums
    }
}

/// Some rows times one panel.
pub struct BlockedTileRun {
    /// Readable for `records` blocks of each of the rows, one row after another.
    pub inputs: *const ActivationBlock,
    /// From 1 to the tile's height.
    pub rows: usize,
    /// Readable for `records` records, whose depth is [`BLOCK`].
    pub panel: *const u8,
    pub records: usize,
    pub layout: RecordLayout,
    /// Writable for the rows, and for the whole width of the panel.
    pub sums: Rows,
}

/// # Safety
/// `job` must be as [`BlockedTileRun`] states, with codes of `BITS` bits and `VECTORS` = [`WIDE`].
#[inline(always)]
pub unsafe fn run_tile<D: BlockDot, const ROWS: usize, const VECTORS: usize, const BITS: usize>(
    job: &mut BlockedTileRun,
) {
    let layout = RecordLayout {
        width: WIDE * D::V::LANES,
        depth: BLOCK,
        bits: BITS,
        ..job.layout
    };
    let mut rows = [job.inputs; ROWS];
    for i in 0..ROWS {
        rows[i] = job.inputs.add(i.min(job.rows - 1) * job.records);
    }
    let mut totals = [[D::V::zero(); WIDE]; ROWS];
    let mut record = job.panel;
    for _ in 0..job.records {
        fetch_ahead::<D::V, BITS>(record);
        let mut sums = block_sums::<D, ROWS, BITS, false>(record, &rows);
        if BITS == 8 && !D::TAKES_BYTES {
            let high = block_sums::<D, ROWS, BITS, true>(record, &rows);
            for i in 0..ROWS {
                for j in 0..WIDE {
                    sums[i][j] = sums[i][j].add_i32(high[i][j].shift_left::<4>());
                }
            }
        }

        macro_rules! add_to_totals {
            (|$j:ident, $correction:ident| $corrected:expr) => {
                for $j in 0..WIDE {
                    let scales = layout.scales::<D::V>(record, $j);
                    for i in 0..ROWS {
                        let $correction = D::V::splat((*rows[i]).correction);
                        let block = sums[i][$j]
                            .i32_to_float()
                            .mul_add(D::V::splat((*rows[i]).scale), $corrected);
                        totals[i][$j] = block.mul_add(scales, totals[i][$j]);
                    }
                }
            };
        }
        if layout.zero_point.is_some() {
            add_to_totals!(|j, correction| correction);
        } else {
            add_to_totals!(|j, correction| correction * layout.zeros(record, j));
        }
        record = record.add(layout.bytes());
        for i in 0..ROWS {
            rows[i] = rows[i].add(1);
        }
    }
    for i in 0..ROWS {
        for j in 0..WIDE {
            if i < job.rows {
                totals[i][j].store(job.sums.at(i, j * D::V::LANES));
            }
        }
    }
}

/// The `i32` products of one record with one block of each row. Of codes that are multiplied as two
/// halves, it takes the `HIGH` or the low one.
#[inline(always)]
unsafe fn block_sums<D: BlockDot, const ROWS: usize, const BITS: usize, const HIGH: bool>(
    record: *const u8,
    rows: &[*const ActivationBlock; ROWS],
) -> [[D::V; WIDE]; ROWS] {
    let is_whole_byte = BITS == 8 && D::TAKES_BYTES;
    let mask = D::V::splat_byte(if BITS == 2 { 0x03 } else { 0x0f });
    let per_byte = 8 / BITS;
    let mut sums = [[D::V::zero(); WIDE]; ROWS];
    macro_rules! take_quads {
        ($($quad:literal)*) => {$(
            let mut codes = [mask; WIDE];
            for j in 0..WIDE {
                let vector = $quad / per_byte * WIDE + j;
                let word = D::V::load(record.add(vector * D::V::BYTES).cast());
                codes[j] = match if HIGH { 4 } else { $quad % per_byte * BITS } {
                    _ if is_whole_byte => word,
                    0 => word.and(mask),
                    2 => word.shift_right::<2>().and(mask),
                    4 => word.shift_right::<4>().and(mask),
                    _ => word.shift_right::<6>().and(mask),
                };
            }
            for i in 0..ROWS {
                let inputs = D::V::splat_bits(*rows[i].cast::<i32>().add($quad));
                for j in 0..WIDE {
                    sums[i][j] = D::add(sums[i][j], codes[j], inputs);
                }
            }
            D::V::keep_order(&mut sums);
        )*};
    }
    take_quads!(0 1 2 3 4 5 6 7);
    for i in 0..ROWS {
        for j in 0..WIDE {
            sums[i][j] = D::widen(sums[i][j]);
        }
    }
    sums
}
