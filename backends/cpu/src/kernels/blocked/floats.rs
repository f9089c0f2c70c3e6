//! Decodes weights for activations that stay floats.

use std::ops::Range;

use super::weights::{BlockedWeights, RecordLayout, WIDE, fetch_ahead};
use crate::kernels::Rows;
use crate::simd::Vector;

/// Calls a function that is generic over a vector, the bits of a code, and whether codes have
/// levels.
macro_rules! for_codes {
    ($isa:expr, $weights:expr, $function:ident $arguments:tt) => {
        match ($weights.layout.bits, $weights.levels.is_some()) {
            (_, true) => $crate::simd::dispatch!($isa, $function::<4, true> $arguments),
            (2, _) => $crate::simd::dispatch!($isa, $function::<2, false> $arguments),
            (4, _) => $crate::simd::dispatch!($isa, $function::<4, false> $arguments),
            _ => $crate::simd::dispatch!($isa, $function::<8, false> $arguments),
        }
    };
}
pub(super) use for_codes;

/// Runs `$body` for each code of a word, with its position `$k` and its value `$x` before the
/// scale.
macro_rules! for_each_code {
    ($word:expr, $zero:expr, $levels:expr, |$k:ident, $x:ident| $body:expr) => {
        for_each_code!(
            @fields $word, $zero, $levels, $k, $x, $body; 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15
        )
    };
    (
        @fields $word:expr, $zero:expr, $levels:expr, $k:ident, $x:ident, $body:expr;
        $($field:literal)*
    ) => {{
        let word: V = $word;
        let halves = [word, word.shift_right::<16>()];
        let mut rest = word;
        $(if $field < 32 / BITS {
            let $k = $field / (8 / BITS) + 4 * ($field % (8 / BITS));
            let $x = if HAS_LEVELS {
                rest.look_up($levels)
            } else {
                // A code that is only masked is a power of two too large, which the subtraction of
                // the zero point undoes for free.
                let shift = $field * BITS % 16;
                let mask = V::splat_bits(((1 << BITS) - 1) << shift);
                let masked = halves[$field * BITS / 16 % 2].and(mask);
                masked.i32_to_float().mul_add(V::splat(1.0 / (1 << shift) as f32), $zero.negate())
            };
            $body;
            rest = rest.shift_right::<4>();
        })*
        _ = rest;
    }};
}

/// Writes the products of one row with the panel that starts at `column`.
///
/// # Safety
/// The weights must be packed for `V`, with such codes. `input` must be readable for `k_len`
/// floats, and `sums` writable for a panel's width.
#[inline(always)]
pub unsafe fn multiply_row<V: Vector, const BITS: usize, const HAS_LEVELS: bool>(
    weights: &BlockedWeights,
    column: usize,
    mut input: *const f32,
    sums: *mut f32,
) {
    let layout = RecordLayout {
        width: WIDE * V::LANES,
        bits: BITS,
        ..weights.layout
    };
    let levels = &weights.levels.unwrap_or_default();
    let mut totals = [V::zero(); WIDE];
    let mut record = weights.panel_of(column);
    for _ in 0..weights.records() {
        fetch_ahead::<V, BITS>(record);
        let zeros: [V; WIDE] = [layout.zeros(record, 0), layout.zeros(record, 1)];
        // Two sums in turn hide each other's latency.
        let mut partial = [[V::zero(); 2]; WIDE];
        for word in 0..layout.words() {
            for j in 0..WIDE {
                let codes = V::load(record.add((word * WIDE + j) * V::BYTES).cast());
                for_each_code!(codes, zeros[j], levels, |k, x| {
                    partial[j][k % 2] = x.mul_add(V::splat(*input.add(k)), partial[j][k % 2])
                });
            }
            input = input.add(32 / BITS);
        }
        for j in 0..WIDE {
            totals[j] =
                (partial[j][0] + partial[j][1]).mul_add(layout.scales(record, j), totals[j]);
        }
        record = record.add(layout.bytes());
    }
    for j in 0..WIDE {
        totals[j].store(sums.add(j * V::LANES));
    }
}

/// Writes the real values of some records of the panel that starts at `column`, with a row for each
/// step of K.
///
/// # Safety
/// The weights must be packed for `V`, with such codes, and have those records. `to` must be
/// writable for their rows, and a panel's width.
#[inline(always)]
pub unsafe fn decode<V: Vector, const BITS: usize, const HAS_LEVELS: bool>(
    weights: &BlockedWeights,
    column: usize,
    records: Range<usize>,
    mut to: Rows,
) {
    let layout = RecordLayout {
        width: WIDE * V::LANES,
        bits: BITS,
        ..weights.layout
    };
    let levels = &weights.levels.unwrap_or_default();
    for index in records {
        let record = weights.panel_of(column).add(index * layout.bytes());
        fetch_ahead::<V, BITS>(record);
        let zeros: [V; WIDE] = [layout.zeros(record, 0), layout.zeros(record, 1)];
        let scales: [V; WIDE] = [layout.scales(record, 0), layout.scales(record, 1)];
        for word in 0..layout.words() {
            for j in 0..WIDE {
                let codes = V::load(record.add((word * WIDE + j) * V::BYTES).cast());
                for_each_code!(codes, zeros[j], levels, |k, x| (x * scales[j])
                    .store(to.at(k, j * V::LANES)));
            }
            to.start = to.at(32 / BITS, 0);
        }
    }
}
