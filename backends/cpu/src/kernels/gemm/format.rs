//! How a row of a panel is stored, for vectors of any width.

use super::Packing;
use crate::simd::Vector;

/// The formats that are smaller than `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Bf16,
    F16,
}

/// Loads and stores one format. Vectors come in pairs, so that a format can put two into the room
/// of one.
pub trait Encoding {
    /// Of each weight.
    const BYTES: usize;

    /// Vector number `index` of a row.
    ///
    /// # Safety
    /// The row must be readable up to the end of that vector, and for 16-bit weights of its pair.
    unsafe fn load<V: Vector>(row: *const u8, index: usize) -> V;
    /// Stores two vectors from the even `index` on. `within` is how many vectors the row has from
    /// there. Returns a vector that has some bit set if anything was lost.
    ///
    /// # Safety
    /// The row must be writable for those of the two that it has. For 16-bit weights it must have
    /// both.
    unsafe fn store<V: Vector>(pair: [V; 2], row: *mut u8, index: usize, within: usize) -> V;

    /// One weight of a row that was stored from vectors of this many `lanes`.
    ///
    /// # Safety
    /// The whole row must be readable, and `column` within it.
    unsafe fn weight(row: *const u8, column: usize, lanes: usize) -> f32;
}

pub struct F32;
/// The first vector of a pair lies in the low halves of the lanes and the second in the high
/// halves, so a shift and a mask widen them.
pub struct Bf16;
pub struct F16;

impl Encoding for F32 {
    const BYTES: usize = 4;

    #[inline(always)]
    unsafe fn load<V: Vector>(row: *const u8, index: usize) -> V {
        V::load(row.add(index * V::BYTES).cast())
    }

    #[inline(always)]
    unsafe fn store<V: Vector>(pair: [V; 2], row: *mut u8, index: usize, within: usize) -> V {
        pair[0].store(row.add(index * V::BYTES).cast());
        if within > 1 {
            pair[1].store(row.add((index + 1) * V::BYTES).cast());
        }
        V::zero()
    }

    unsafe fn weight(row: *const u8, column: usize, _: usize) -> f32 {
        *row.cast::<f32>().add(column)
    }
}

impl Encoding for Bf16 {
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<V: Vector>(row: *const u8, index: usize) -> V {
        let pair = V::load(row.add(index / 2 * V::BYTES).cast());
        if index.is_multiple_of(2) {
            pair.shift_left::<16>()
        } else {
            pair.and(V::splat_bits(-1 << 16))
        }
    }

    #[inline(always)]
    unsafe fn store<V: Vector>([low, high]: [V; 2], row: *mut u8, index: usize, _: usize) -> V {
        low.shift_right::<16>()
            .or(high)
            .store(row.add(index / 2 * V::BYTES).cast());
        low.or(high).shift_left::<16>()
    }

    unsafe fn weight(row: *const u8, column: usize, lanes: usize) -> f32 {
        let vector = column / lanes;
        let both = *row.cast::<u32>().add(vector / 2 * lanes + column % lanes);
        f32::from_bits(if vector.is_multiple_of(2) {
            both << 16
        } else {
            both & 0xffff_0000
        })
    }
}

impl Encoding for F16 {
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<V: Vector>(row: *const u8, index: usize) -> V {
        V::load_f16(row.cast::<u16>().add(index * V::LANES))
    }

    #[inline(always)]
    unsafe fn store<V: Vector>([low, high]: [V; 2], row: *mut u8, index: usize, _: usize) -> V {
        let first = row.cast::<u16>().add(index * V::LANES);
        let second = first.add(V::LANES);
        low.store_f16(first);
        high.store_f16(second);
        V::load_f16(first)
            .xor(low)
            .or(V::load_f16(second).xor(high))
    }

    unsafe fn weight(row: *const u8, column: usize, _: usize) -> f32 {
        (*row.cast::<half::f16>().add(column)).to_f32_const()
    }
}

/// For [`FloatKernel::pack`](super::FloatKernel::pack).
///
/// # Safety
/// `from` must be readable for `k_len` by `columns` floats, and `to` writable for `k_len * width`
/// weights. `width` must be a whole number of vectors, and for 16-bit weights an even number.
#[inline(always)]
pub unsafe fn pack<V: Vector, E: Encoding>(packing: &Packing) -> bool {
    let Packing {
        from,
        k_len,
        columns,
        width,
        to,
        flushes,
    } = *packing;
    let smallest_kept = V::splat(if flushes { f32::MIN_POSITIVE } else { 0.0 });
    let vectors = width / V::LANES;
    let mut lost = V::zero();
    for k in 0..k_len {
        for index in (0..vectors).step_by(2) {
            let mut pair = [V::zero(); 2];
            for half in 0..2 {
                let column = (index + half) * V::LANES;
                let weights = V::load_up_to(from.at(k, column), columns.saturating_sub(column));
                pair[half] = weights.abs().less(smallest_kept).select(V::zero(), weights);
            }
            let row_start = to.add(k * width * E::BYTES);
            lost = lost.or(E::store(pair, row_start, index, vectors - index));
        }
    }
    lost.sum_bytes().sum_i32() == 0
}

/// For [`FloatKernel::weight`](super::FloatKernel::weight).
///
/// # Safety
/// `panel` must have been packed with the same `V`, `E` and `width`, and have that row and column.
pub unsafe fn weight<V: Vector, E: Encoding>(
    panel: *const u8,
    width: usize,
    (k, column): (usize, usize),
) -> f32 {
    E::weight(panel.add(k * width * E::BYTES), column, V::LANES)
}
