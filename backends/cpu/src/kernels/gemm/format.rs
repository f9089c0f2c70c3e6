//! How a line of float weights is stored, for vectors of any width.

use super::Packing;
use crate::simd::Vector;

/// The formats that are smaller than `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Bf16,
    F16,
}

/// A format's code. Vectors come in pairs, so that a format can put two into the room of one.
pub trait Encoding {
    /// Of each weight.
    const BYTES: usize;

    /// Vector number `index` of a line.
    unsafe fn load<V: Vector>(weight_row: *const u8, index: usize) -> V;
    /// Stores the vectors from `index` on, of which only the first may be `within` the line.
    /// Returns the bits lost.
    unsafe fn store<V: Vector>(pair: [V; 2], weight_row: *mut u8, index: usize, within: usize)
    -> V;

    /// One weight of a line that was stored from vectors of these `lanes`.
    unsafe fn weight(weight_row: *const u8, column: usize, lanes: usize) -> f32;
}

pub struct F32;
/// The first vector of a pair lies in the low halves of the lanes and the second in the high
/// halves, so a shift and a mask widen them.
pub struct Bf16;
pub struct F16;

impl Encoding for F32 {
    const BYTES: usize = 4;

    #[inline(always)]
    unsafe fn load<V: Vector>(weight_row: *const u8, index: usize) -> V {
        V::load(weight_row.add(index * V::BYTES).cast())
    }

    #[inline(always)]
    unsafe fn store<V: Vector>(
        pair: [V; 2],
        weight_row: *mut u8,
        index: usize,
        within: usize,
    ) -> V {
        pair[0].store(weight_row.add(index * V::BYTES).cast());
        if within > 1 {
            pair[1].store(weight_row.add((index + 1) * V::BYTES).cast());
        }
        V::zero()
    }

    unsafe fn weight(weight_row: *const u8, column: usize, _: usize) -> f32 {
        *weight_row.cast::<f32>().add(column)
    }
}

impl Encoding for Bf16 {
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<V: Vector>(weight_row: *const u8, index: usize) -> V {
        let pair = V::load(weight_row.add(index / 2 * V::BYTES).cast());
        if index.is_multiple_of(2) {
            pair.shift_left::<16>()
        } else {
            pair.and(V::splat_bits(-1 << 16))
        }
    }

    #[inline(always)]
    unsafe fn store<V: Vector>(
        [low, high]: [V; 2],
        weight_row: *mut u8,
        index: usize,
        _: usize,
    ) -> V {
        low.shift_right::<16>()
            .or(high)
            .store(weight_row.add(index / 2 * V::BYTES).cast());
        low.or(high).shift_left::<16>()
    }

    unsafe fn weight(weight_row: *const u8, column: usize, lanes: usize) -> f32 {
        let vector = column / lanes;
        let both = *weight_row
            .cast::<u32>()
            .add(vector / 2 * lanes + column % lanes);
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
    unsafe fn load<V: Vector>(weight_row: *const u8, index: usize) -> V {
        V::load_f16(weight_row.cast::<u16>().add(index * V::LANES))
    }

    #[inline(always)]
    unsafe fn store<V: Vector>(
        [low, high]: [V; 2],
        weight_row: *mut u8,
        index: usize,
        _: usize,
    ) -> V {
        let first = weight_row.cast::<u16>().add(index * V::LANES);
        let second = first.add(V::LANES);
        low.store_f16(first);
        high.store_f16(second);
        V::load_f16(first)
            .xor(low)
            .or(V::load_f16(second).xor(high))
    }

    unsafe fn weight(weight_row: *const u8, column: usize, _: usize) -> f32 {
        (*weight_row.cast::<half::f16>().add(column)).to_f32_const()
    }
}

/// For [`FloatKernel::pack`](super::FloatKernel::pack). A panel of 16-bit weights must have an even
/// number of vectors.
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
    for weight_row in 0..k_len {
        for index in (0..vectors).step_by(2) {
            let mut pair = [V::zero(); 2];
            for half in 0..2 {
                let column = (index + half) * V::LANES;
                let weights =
                    V::load_up_to(from.at(weight_row, column), columns.saturating_sub(column));
                pair[half] = weights.abs().less(smallest_kept).select(V::zero(), weights);
            }
            lost = lost.or(E::store(
                pair,
                to.add(weight_row * width * E::BYTES),
                index,
                vectors - index,
            ));
        }
    }
    lost.sum_bytes().sum_i32() == 0
}

/// For [`FloatKernel::weight`](super::FloatKernel::weight).
pub unsafe fn weight<V: Vector, E: Encoding>(
    panel: *const u8,
    width: usize,
    (weight_row, column): (usize, usize),
) -> f32 {
    E::weight(panel.add(weight_row * width * E::BYTES), column, V::LANES)
}
