//! The integer transforms of weights and inputs to the points, and of sums back to outputs.

use std::ops::Range;

use super::{BATCH, Int8Winograd, SLAB, TransformedInputs, WinogradWorkspace};
use crate::kernels::Rows;
use crate::kernels::conv::{OUT, POINTS, SIDE};
use crate::kernels::int8::weights::Quads;
use crate::kernels::int8::word_tile::{Words, split_signed, split_unsigned};
use crate::kernels::int8::{PANEL, QUAD, QuantParams};
use crate::simd::WordVector;

/// Modulo 2³².
const INVERSE_OF_NINE: i32 = 0x38e3_8e39;

/// Evaluates three taps at each point: `G g`, without its divisors.
#[inline(always)]
fn weight_transform<V: WordVector>([a, b, c]: [V; 3]) -> [V; SIDE] {
    let near = a.add_i16(c);
    let far = a.add_i16(c.shift_left_i16::<2>());
    let twice = b.add_i16(b);
    [
        a,
        near.add_i16(b),
        near.sub_i16(b),
        far.add_i16(twice),
        far.sub_i16(twice),
        c,
    ]
}

/// Writes row `I` of the transformed kernels, and its terms for the columns. `taps` has a row for
/// each tap.
///
/// # Safety
/// `taps` must be readable for nine rows of `steps` steps, at most [`STEPS`](super::STEPS).
/// `workspace` must be writable.
#[inline(always)]
pub(super) unsafe fn transform_weights<V: WordVector, const I: usize>(
    taps: Rows<Quads>,
    steps: usize,
    workspace: *mut WinogradWorkspace,
) {
    for half in (0..PANEL).step_by(V::LANES) {
        let mut terms = [V::zero(); SIDE];
        for step in 0..steps {
            let mut row = [[V::zero(); 3]; 2];
            for x in 0..3 {
                let mut column = [[V::zero(); 2]; 3];
                for y in 0..3 {
                    column[y] =
                        split_signed(V::load(taps.at(3 * y + x, step).cast::<f32>().add(half)));
                }
                for k in 0..2 {
                    row[k][x] = weight_transform([column[0][k], column[1][k], column[2][k]])[I];
                }
            }
            let [even, odd] = [weight_transform(row[0]), weight_transform(row[1])];
            for j in 0..SIDE {
                let words = (&raw mut (*workspace).transformed[j])
                    .cast::<Words>()
                    .add(step);
                even[j].store((&raw mut (*words).even).cast::<f32>().add(half));
                odd[j].store((&raw mut (*words).odd).cast::<f32>().add(half));
                terms[j] = terms[j].add_i32(even[j].dot2(odd[j]));
            }
        }
        for j in 0..SIDE {
            terms[j].store(
                (&raw mut (*workspace).column_terms[j])
                    .cast::<f32>()
                    .add(half),
            );
        }
    }
}

/// Transforms a row or a column of a tile: `Bᵀ d`.
#[inline(always)]
fn input_transform<V: WordVector>(d: [V; SIDE]) -> [V; SIDE] {
    let near_even = d[4].sub_i16(d[2].shift_left_i16::<2>());
    let near_odd = d[3].sub_i16(d[1].shift_left_i16::<2>());
    let far_even = d[4].sub_i16(d[2]);
    let odd = d[3].sub_i16(d[1]);
    let far_odd = odd.add_i16(odd);
    [
        d[0].sub_i16(d[2]).shift_left_i16::<2>().add_i16(far_even),
        near_even.add_i16(near_odd),
        near_even.sub_i16(near_odd),
        far_even.add_i16(far_odd),
        far_even.sub_i16(far_odd),
        d[5].sub_i16(d[3]).sub_i16(odd.shift_left_i16::<2>()),
    ]
}

/// Transforms one tile, which is number `index` in its batch.
///
/// # Safety
/// The tile must exist, and the image and its pixel of padding be readable. `to` must be writable
/// for a whole batch, in which `index` must lie.
#[inline(always)]
pub(super) unsafe fn transform_input<V: WordVector>(
    winograd: &Int8Winograd<'_>,
    quant_params: QuantParams,
    tile: usize,
    to: TransformedInputs,
    index: usize,
) {
    let pixels = winograd.tiling.pixels_of(tile);
    let channels = winograd.tiling.geometry.channels;
    let flip = V::splat_byte(quant_params.flip);
    let zero_byte = V::splat_byte(quant_params.zero_byte());
    let zero_point = V::splat_bits(i32::from(quant_params.zero_point) * 0x1_0001);
    let mut terms = [V::zero(); POINTS];
    for channel in (0..channels).step_by(V::BYTES) {
        let lanes = (channels - channel) / QUAD;
        let mut rows = [[[V::zero(); SIDE]; SIDE]; 2];
        // Lanes beyond the channels must come out as 0, to leave the terms alone.
        let is_channel = V::first_lanes(lanes);
        for i in 0..SIDE {
            let mut row = [[V::zero(); SIDE]; 2];
            for j in 0..SIDE {
                let from = pixels[i][j].add(channel);
                let bytes = if lanes >= V::LANES {
                    V::load(from.cast())
                } else {
                    is_channel.select(V::load_first(from.cast(), lanes), zero_byte)
                };
                [row[0][j], row[1][j]] = split_unsigned(bytes.xor(flip), zero_point);
            }
            rows[0][i] = input_transform(row[0]);
            rows[1][i] = input_transform(row[1]);
        }
        let words = to.words.add(
            channel / SLAB * POINTS * winograd.input_stride + index * 2 * SLAB + channel % SLAB,
        );
        for j in 0..SIDE {
            let mut columns = [[V::zero(); SIDE]; 2];
            for k in 0..2 {
                let rows = &rows[k];
                columns[k] = input_transform([
                    rows[0][j], rows[1][j], rows[2][j], rows[3][j], rows[4][j], rows[5][j],
                ]);
            }
            for i in 0..SIDE {
                let point = i * SIDE + j;
                columns[0][i].store(words.add(point * winograd.input_stride).cast());
                columns[1][i].store(words.add(point * winograd.input_stride + SLAB).cast());
                terms[point] = terms[point].add_i32(columns[0][i].dot2(columns[1][i]));
            }
        }
    }
    for point in 0..POINTS {
        *to.terms.add(point * BATCH + index) = terms[point].sum_i32();
    }
}

/// Interpolates, and gives 24 times the values. Lagrange's divisors are 4, -6, -6, 24, 24 and 1.
#[inline(always)]
fn output_transform<V: WordVector>(m: [V; SIDE]) -> [V; OUT] {
    let near_even = m[1].add_i32(m[2]).shift_left::<2>();
    let near_odd = m[1].sub_i32(m[2]).shift_left::<2>();
    let far_even = m[3].add_i32(m[4]);
    let far_odd = m[3].sub_i32(m[4]);
    let first = m[0].add_i32(m[0]);
    let last = m[5].add_i32(m[5]).add_i32(m[5]);
    [
        first
            .add_i32(first)
            .add_i32(first)
            .add_i32(far_even)
            .sub_i32(near_even),
        far_odd.add_i32(far_odd).sub_i32(near_odd),
        far_even.shift_left::<2>().sub_i32(near_even),
        far_odd.add_i32(last).shift_left::<3>().sub_i32(near_odd),
    ]
}

/// Lists the sums and the pixels of these tiles' outputs in the workspace, and says how many they
/// are.
///
/// # Safety
/// There must be at most [`EPILOGUE_TILES`](super::EPILOGUE_TILES) tiles. `sums` must have a row
/// for each point, with a panel's columns for each tile. `workspace` must be writable.
#[inline(always)]
pub(super) unsafe fn transform_outputs<V: WordVector>(
    winograd: &Int8Winograd<'_>,
    sums: Rows,
    tiles: Range<usize>,
    workspace: *mut WinogradWorkspace,
) -> usize {
    let outputs = (&raw mut (*workspace).outputs).cast::<f32>();
    let pixels = (&raw mut (*workspace).pixels).cast::<usize>();
    let line_length = winograd.tiling.geometry.axes[2].output;
    let mut count = 0;
    for (index, tile) in tiles.enumerate() {
        let (pixel, height, width) = winograd.tiling.outputs_of(tile);
        for half in (0..PANEL).step_by(V::LANES) {
            let mut columns = [[V::zero(); OUT]; SIDE];
            for j in 0..SIDE {
                let mut points = [V::zero(); SIDE];
                for i in 0..SIDE {
                    points[i] = V::load(sums.at(i * SIDE + j, index * PANEL + half));
                }
                columns[j] = output_transform(points);
            }
            for i in 0..height {
                let row = output_transform([
                    columns[0][i],
                    columns[1][i],
                    columns[2][i],
                    columns[3][i],
                    columns[4][i],
                    columns[5][i],
                ]);
                // What lies beyond the width is written over by the next row, or never read.
                for j in 0..OUT {
                    let at = count + i * width + j;
                    row[j]
                        .mul_i32(V::splat_bits(INVERSE_OF_NINE))
                        .shift_right_i32::<6>()
                        .store(outputs.add(at * PANEL + half));
                    *pixels.add(at) = pixel + i * line_length + j;
                }
            }
        }
        count += height * width;
    }
    count
}
