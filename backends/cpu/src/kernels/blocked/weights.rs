//! The layout of block-quantized weights.
//!
//! A panel is two vectors of columns, and holds one *record* for each block of K:
//!
//! 1. The codes, as rows of 32-bit words with a word for each column. Byte `b` of a word holds the
//!    codes `b`, `b + 4`, `b + 8` and so on of that word, from its low bits up. So one shift and
//!    one mask leave four consecutive codes in a lane, as a dot product of bytes takes them.
//! 2. A scale for each column, as `f16` if that is exact.
//! 3. A byte with the zero point of each column, unless all blocks have the same.

use crate::memory::StoreBlock;
use crate::simd::{CACHE_LINE, Vector, prefetch_l2};

/// The steps of K in a record. Longer blocks repeat their scale.
pub const BLOCK: usize = 32;
/// The same, for weights whose blocks or K are no multiple of that. These meet only floats.
pub const SHALLOW_BLOCK: usize = 16;
/// The vectors in a panel.
pub const WIDE: usize = 2;
/// How many bytes ahead of itself a tile prefetches.
const STREAM_AHEAD: usize = 4096;

pub struct BlockedWeights {
    pub block: StoreBlock,
    pub k_len: usize,
    pub columns: usize,
    pub layout: RecordLayout,
    /// What each code stands for, if not its own number. The zero point is then 0.
    pub levels: Option<[f32; 16]>,
}

#[derive(Clone, Copy)]
pub struct RecordLayout {
    /// The columns of a panel.
    pub width: usize,
    pub depth: usize,
    pub bits: usize,
    pub has_half_scales: bool,
    /// `None` if the records have their own.
    pub zero_point: Option<u8>,
}

impl RecordLayout {
    /// The words of codes that each column has.
    #[inline(always)]
    pub fn words(self) -> usize {
        self.depth * self.bits / 32
    }

    #[inline(always)]
    pub fn scales_offset(self) -> usize {
        self.words() * self.width * 4
    }

    #[inline(always)]
    pub fn zeros_offset(self) -> usize {
        self.scales_offset() + self.width * if self.has_half_scales { 2 } else { 4 }
    }

    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.zeros_offset() + self.width * usize::from(self.zero_point.is_none())
    }

    /// The scales of one of a record's vectors.
    ///
    /// # Safety
    /// `record` must be readable, have this layout, and be as wide as [`WIDE`] of `V`.
    #[inline(always)]
    pub unsafe fn scales<V: Vector>(self, record: *const u8, vector: usize) -> V {
        let scales = record.add(self.scales_offset());
        if self.has_half_scales {
            V::load_f16(scales.cast::<u16>().add(vector * V::LANES))
        } else {
            V::load(scales.cast::<f32>().add(vector * V::LANES))
        }
    }

    /// The zero points of one of a record's vectors, as floats.
    ///
    /// # Safety
    /// As for [`Self::scales`].
    #[inline(always)]
    pub unsafe fn zeros<V: Vector>(self, record: *const u8, vector: usize) -> V {
        match self.zero_point {
            Some(zero_point) => V::splat(zero_point.into()),
            None => {
                V::widen_bytes(record.add(self.zeros_offset() + vector * V::LANES)).i32_to_float()
            }
        }
    }
}

/// Asks for as many bytes as a record can have, some way after this one.
#[inline(always)]
pub fn fetch_ahead<V: Vector, const BITS: usize>(record: *const u8) {
    let bytes = WIDE * V::LANES * (BLOCK * BITS / 8 + 4);
    for line in 0..bytes.div_ceil(CACHE_LINE) {
        prefetch_l2(record.wrapping_add(STREAM_AHEAD + line * CACHE_LINE));
    }
}

impl BlockedWeights {
    /// The records in a panel.
    pub fn records(&self) -> usize {
        self.k_len / self.layout.depth
    }

    pub fn panel_bytes(&self) -> usize {
        self.records() * self.layout.bytes()
    }

    /// The first record of the panel that has this column.
    pub fn panel_of(&self, column: usize) -> *const u8 {
        let panel = column / self.layout.width;
        self.block
            .start::<u8>()
            .wrapping_add(panel * self.panel_bytes())
    }

    /// Whether activations of 8 bits can meet these weights.
    pub fn suits_int8(&self) -> bool {
        self.layout.depth == BLOCK && self.levels.is_none()
    }

    /// Writes the real values of one column.
    ///
    /// # Safety
    /// The column must exist, and `to` be writable for `k_len` floats.
    pub unsafe fn unpack_column(&self, column: usize, to: *mut f32) {
        let layout = self.layout;
        let place = column % layout.width;
        let per_word = 32 / layout.bits;
        for index in 0..self.records() {
            let record = self.panel_of(column).add(index * layout.bytes());
            let scales = record.add(layout.scales_offset());
            let scale = if layout.has_half_scales {
                scales
                    .cast::<half::f16>()
                    .add(place)
                    .read_unaligned()
                    .to_f32()
            } else {
                scales.cast::<f32>().add(place).read_unaligned()
            };
            let zero = layout
                .zero_point
                .unwrap_or_else(|| *record.add(layout.zeros_offset() + place));
            for word in 0..layout.words() {
                let codes = record
                    .cast::<u32>()
                    .add(word * layout.width + place)
                    .read_unaligned();
                for k in 0..per_word {
                    let code =
                        codes >> (8 * (k % 4) + layout.bits * (k / 4)) & ((1 << layout.bits) - 1);
                    let level = match &self.levels {
                        Some(levels) => levels[code as usize],
                        None => code as f32 - f32::from(zero),
                    };
                    *to.add(index * layout.depth + word * per_word + k) = level * scale;
                }
            }
        }
    }
}
