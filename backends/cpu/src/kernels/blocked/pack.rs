//! Packs block-quantized weights, straight from their file.

use half::f16;
use half::slice::HalfFloatSliceExt;
use tindra_backend::Result;
use tindra_ir::{Constant, DType, Tensor};

use super::weights::{BLOCK, BlockedWeights, RecordLayout, SHALLOW_BLOCK, WIDE};
use crate::kernels::Rows;
use crate::kernels::gemm::Packer;
use crate::kernels::transpose::transpose;
use crate::simd::Isa;

/// About how many bytes of codes a thread reads at once.
const PIECE_BYTES: usize = 96 << 10;

/// Weights as a graph has them. K and the block are multiples of [`SHALLOW_BLOCK`].
pub struct BlockedSource {
    /// Integers of 2, 4 or 8 bits.
    pub codes: Constant,
    /// One for each block of each column.
    pub scales: Constant,
    pub zero_points: ZeroPoints,
    pub levels: Option<[f32; 16]>,
    pub k_len: usize,
    pub columns: usize,
    pub block: usize,
    /// Whether all of them are `[columns, K]`, rather than `[K, columns]`.
    pub is_by_column: bool,
}

/// Of the codes' type.
pub enum ZeroPoints {
    None,
    One(Tensor),
    ForEachBlock(Tensor),
}

/// Element `index` of a tensor of codes. A signed one is moved up to be unsigned.
fn unsigned(tensor: &Tensor, index: usize) -> u8 {
    let bits = tensor.dtype().bits();
    let stored = tensor.bytes()[index * bits / 8] >> (index * bits % 8);
    (stored ^ sign_bits(tensor.dtype()) as u8) & (u8::MAX >> (8 - bits))
}

/// The bits of a word of codes that are signs.
fn sign_bits(dtype: DType) -> u32 {
    match dtype {
        DType::I2 => 0xaaaa_aaaa,
        DType::I4 => 0x8888_8888,
        DType::I8 => 0x8080_8080,
        _ => 0,
    }
}

/// Exchanges the bits of `mask` with those `distance` above them.
fn swap_bits(word: u32, mask: u32, distance: u32) -> u32 {
    let differences = (word ^ (word >> distance)) & mask;
    word ^ differences ^ (differences << distance)
}

/// Moves consecutive codes into [consecutive bytes](super::weights).
fn interleave(words: &mut [u32], bits: usize) {
    let [(first, near), (second, far)] = match bits {
        2 => [(0x00cc_00cc, 6), (0x0000_f0f0, 12)],
        4 => [(0x0000_ff00, 8), (0x00f0_00f0, 4)],
        _ => return,
    };
    for word in words {
        *word = swap_bits(swap_bits(*word, first, near), second, far);
    }
}

/// The scales, in 16 bits if that loses nothing.
enum Scales {
    Half(Vec<f16>),
    Single(Vec<f32>),
}

impl Scales {
    fn read(constant: &Constant) -> Result<Self> {
        let tensor = constant.load()?;
        let floats: Vec<f32> = match tensor.dtype() {
            DType::F16 => return Ok(Self::Half(tensor.into_vec()?)),
            DType::F32 => tensor.into_vec()?,
            _ => tensor.to_floats()?.into_iter().map(|x| x as f32).collect(),
        };
        Ok(as_halves(&floats).map_or(Self::Single(floats), Self::Half))
    }
}

/// The same numbers in 16 bits, if all are exact there.
fn as_halves(floats: &[f32]) -> Option<Vec<f16>> {
    const AT_ONCE: usize = 1024;
    let mut halves = vec![f16::ZERO; floats.len()];
    let mut widened = [0.0; AT_ONCE];
    for (halves, floats) in halves.chunks_mut(AT_ONCE).zip(floats.chunks(AT_ONCE)) {
        let widened = &mut widened[..floats.len()];
        halves.convert_from_f32_slice(floats);
        halves.convert_to_f32_slice(widened);
        if bytemuck::cast_slice::<_, u8>(widened) != bytemuck::cast_slice::<_, u8>(floats) {
            return None;
        }
    }
    Some(halves)
}

impl BlockedSource {
    pub fn pack(&self, packer: &mut Packer<'_>) -> Result<BlockedWeights> {
        let isa = packer.isa;
        let only_counts = packer.store.only_counts();
        let scales = (!only_counts)
            .then(|| Scales::read(&self.scales))
            .transpose()?;
        let is_deep = self.k_len.is_multiple_of(BLOCK) && self.block.is_multiple_of(BLOCK);
        let layout = RecordLayout {
            width: WIDE * isa.lanes(),
            depth: if is_deep { BLOCK } else { SHALLOW_BLOCK },
            bits: self.codes.dtype().bits(),
            has_half_scales: self.scales.dtype() == DType::F16
                || matches!(scales, Some(Scales::Half(_))),
            zero_point: match &self.zero_points {
                ZeroPoints::None => Some(0),
                ZeroPoints::One(tensor) => Some(unsigned(tensor, 0)),
                ZeroPoints::ForEachBlock(all) => {
                    let first = unsigned(all, 0);
                    (1..all.len())
                        .all(|index| unsigned(all, index) == first)
                        .then_some(first)
                }
            },
        };
        let panels = self.columns.div_ceil(layout.width);
        let panel_bytes = self.k_len / layout.depth * layout.bytes();
        // Such weights are mostly those of decoders, which wait for memory.
        if panels * panel_bytes >= 256 << 10 {
            packer.store.insist_on_huge_pages();
        }
        let weights = BlockedWeights {
            block: packer.store.allocate(panels * panel_bytes)?,
            k_len: self.k_len,
            columns: self.columns,
            layout,
            levels: self.levels,
        };
        let Some(scales) = scales else {
            return Ok(weights);
        };

        // A column of `[K, columns]` is spread over the whole constant.
        let whole = (!self.is_by_column)
            .then(|| self.codes.load())
            .transpose()?;
        let at_once = (PIECE_BYTES / panel_bytes).max(1) * layout.width;
        packer.try_each(self.columns.div_ceil(at_once), |piece, _| {
            let columns = piece * at_once..self.columns.min((piece + 1) * at_once);
            let mut words = self.read_columns(columns.clone(), layout.width, whole.as_ref())?;
            let panel_words = layout.width * weights.records() * layout.words();
            let mut transposed = vec![0u32; panel_words];
            for (first, words) in columns
                .step_by(layout.width)
                .zip(words.chunks_mut(panel_words))
            {
                // SAFETY: the block is new, and each piece has its own panels of it.
                let panel = unsafe {
                    std::slice::from_raw_parts_mut(weights.panel_of(first).cast_mut(), panel_bytes)
                };
                write_codes(isa, layout, words, &mut transposed, panel);
                self.write_parameters(layout, first, &scales, panel);
            }
            Ok(())
        })?;
        Ok(weights)
    }

    /// The words of these columns, one column after another, and zeros up to a whole panel.
    fn read_columns(
        &self,
        columns: std::ops::Range<usize>,
        width: usize,
        whole: Option<&Tensor>,
    ) -> Result<Vec<u32>> {
        let bits = self.codes.dtype().bits();
        let words_each = self.k_len * bits / 32;
        let mut words = vec![0u32; columns.len().next_multiple_of(width) * words_each];
        let own = &mut words[..columns.len() * words_each];
        if let Some(whole) = whole {
            for k in 0..self.k_len {
                for (place, column) in columns.clone().enumerate() {
                    let code = u32::from(unsigned(whole, k * self.columns + column));
                    own[place * words_each + k * bits / 32] |= code << (k * bits % 32);
                }
            }
        } else {
            self.codes.read(
                columns.start * words_each * 4,
                bytemuck::cast_slice_mut(own),
            )?;
            let signs = sign_bits(self.codes.dtype());
            if signs != 0 {
                own.iter_mut().for_each(|word| *word ^= signs);
            }
        }
        interleave(own, bits);
        Ok(words)
    }

    /// Writes the scales and zero points of the panel that starts at column `first`.
    fn write_parameters(
        &self,
        layout: RecordLayout,
        first: usize,
        scales: &Scales,
        panel: &mut [u8],
    ) {
        let blocks = self.k_len.div_ceil(self.block);
        let count = layout.width.min(self.columns - first);
        for (index, record) in panel.chunks_mut(layout.bytes()).enumerate() {
            let block = index * layout.depth / self.block;
            let (start, step) = if self.is_by_column {
                (first * blocks + block, blocks)
            } else {
                (block * self.columns + first, 1)
            };
            let sources = (0..count).map(|place| start + place * step);
            let (own, zeros) = record[layout.scales_offset()..]
                .split_at_mut(layout.zeros_offset() - layout.scales_offset());
            match scales {
                Scales::Half(scales) => {
                    for (to, source) in own.as_chunks_mut().0.iter_mut().zip(sources.clone()) {
                        *to = scales[source].to_le_bytes();
                    }
                }
                Scales::Single(scales) => {
                    for (to, source) in own.as_chunks_mut().0.iter_mut().zip(sources.clone()) {
                        *to = scales[source].to_le_bytes();
                    }
                }
            }
            if let ZeroPoints::ForEachBlock(zero_points) = &self.zero_points {
                for (to, source) in zeros.iter_mut().zip(sources) {
                    *to = unsigned(zero_points, source);
                }
            }
        }
    }
}

/// Spreads the `words` of a panel's columns over its records. `transposed` is as long as they are.
fn write_codes(
    isa: Isa,
    layout: RecordLayout,
    words: &mut [u32],
    transposed: &mut [u32],
    panel: &mut [u8],
) {
    assert_eq!(words.len(), transposed.len());
    let words_each = words.len() / layout.width;
    let from = Rows {
        start: words.as_mut_ptr().cast(),
        stride: words_each,
    };
    let to = Rows {
        start: transposed.as_mut_ptr().cast(),
        stride: layout.width,
    };
    // SAFETY: both hold `width` by `words_each` words, whose bits a transposition only moves.
    unsafe { transpose(isa, from, to, words_each, layout.width) };
    let codes = bytemuck::cast_slice::<u32, u8>(transposed).chunks(layout.scales_offset());
    for (record, codes) in panel.chunks_mut(layout.bytes()).zip(codes) {
        record[..codes.len()].copy_from_slice(codes);
    }
}
