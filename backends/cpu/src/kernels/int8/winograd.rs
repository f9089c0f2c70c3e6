//! Winograd's F(4x4, 3x3) in integers, and exact.
//!
//! With the points 0, ±1, ±2 and infinity, a transformed input is at most 100 × 255 and a
//! transformed weight at most 49 × 128, so even their sum fits 16 bits. All divisions are put off:
//! the output's transform gives 576 times the result, modulo 2³². Multiplying by the inverse of 9
//! leaves 64 times the result, which is right if that is below 2²⁵.

use std::ops::Range;

use tindra_backend::Result;

use super::weights::Quads;
use super::word_tile::{WordTileRun, Words, split_signed, split_unsigned};
use super::{BoundInt8Epilogue, Int8Weights, Method, OutputRows, PANEL, QUAD, QuantParams};
use crate::kernels::conv::{Batching, Geometry, OUT, POINTS, SIDE, WinogradTiling};
use crate::kernels::cuts::share;
use crate::kernels::{Call, Rows, Scratch};
use crate::simd::{Isa, WordVector, dispatch_native};

/// The input channels whose weights are transformed at once, and the steps that they make.
const SLAB: usize = 64;
const STEPS: usize = SLAB / QUAD;
/// The most tiles that share one transform of the weights.
const BATCH: usize = 52;
/// The tiles whose outputs are ended together.
const EPILOGUE_TILES: usize = 8;
const INVERSE_OF_NINE: i32 = 0x38e3_8e39;

pub struct Int8Winograd<'a> {
    tiling: WinogradTiling<'a, u8>,
    weights: &'a Int8Weights,
    /// The bytes between the points of transformed inputs, and the floats between those of sums.
    input_stride: usize,
    sum_stride: usize,
}

/// The start of a thread's scratch. The sums follow it, in the order `[point, tile, column]`.
#[repr(C)]
struct WinogradWorkspace {
    transformed: [[Words; STEPS]; SIDE],
    column_terms: [[i32; PANEL]; SIDE],
    outputs: [[f32; PANEL]; EPILOGUE_TILES * OUT * OUT],
    pixels: [usize; EPILOGUE_TILES * OUT * OUT],
}

/// One batch's transformed inputs.
#[derive(Clone, Copy)]
struct TransformedInputs {
    /// In the order `[slab, point, tile, even or odd, channel / 2]`.
    words: *mut u8,
    /// In the order `[point, tile]`.
    terms: *mut i32,
}

impl<'a> Int8Winograd<'a> {
    pub fn is_exact(weights: &Int8Weights) -> bool {
        let has_whole_steps = weights.k_len.is_multiple_of(9 * QUAD);
        weights.kernel.widens()
            && has_whole_steps
            && !weights.has_zero_points
            && weights.reach() < 1 << 25
    }

    pub fn if_faster(
        geometry: &'a Geometry<u8>,
        weights: &'a Int8Weights,
        threads: usize,
    ) -> Option<Self> {
        let largest_private =
            4 * weights.kernel.piece_macs / (POINTS * geometry.channels * weights.columns).max(1);
        let batching = Batching {
            largest: BATCH,
            largest_private,
            panels: weights.panel_count(),
        };
        let tiling = WinogradTiling::new(geometry, &batching, threads);
        // In units of one row's product with a panel, for each channel.
        let transforms = tiling.tiles.div_ceil(BATCH) * 110
            + tiling.tiles * (20 / weights.panel_count() + 500 / geometry.channels);
        (tiling.tiles * POINTS * 11 / 10 + transforms < geometry.pixels() * 9).then(|| Self {
            weights,
            input_stride: (2 * tiling.tallest() + 1) * SLAB,
            sum_stride: (tiling.tallest() | 1) * PANEL,
            tiling,
        })
    }

    fn word_bytes(&self) -> usize {
        self.tiling.geometry.channels.div_ceil(SLAB) * POINTS * self.input_stride
    }

    fn batch_bytes(&self) -> usize {
        self.word_bytes() + POINTS * BATCH * size_of::<i32>()
    }

    pub fn scratch(&self) -> Scratch {
        Scratch {
            shared: self.tiling.slots * self.batch_bytes(),
            per_lane: size_of::<WinogradWorkspace>() + POINTS * self.sum_stride * size_of::<f32>(),
        }
    }

    pub unsafe fn run(
        &self,
        call: &Call<'_>,
        shared: *mut u8,
        quant_params: QuantParams,
        epilogue: &BoundInt8Epilogue,
    ) -> Result<()> {
        let isa = call.isa;
        let inputs = |slot: usize| {
            let words = shared.add(slot * self.batch_bytes());
            TransformedInputs {
                words,
                terms: words.add(self.word_bytes()).cast(),
            }
        };
        self.tiling.run(
            call,
            &|slot, index, tile| {
                let inputs = inputs(slot);
                dispatch_native!(
                    isa,
                    transform_input(self, quant_params, tile, inputs, index)
                );
            },
            &|slot, tiles, panel, lane| {
                let space = call.lane_scratch::<WinogradWorkspace>(lane);
                let sums = Rows {
                    start: space.add(1).cast(),
                    stride: self.sum_stride,
                };
                self.multiply(isa, inputs(slot), tiles.len(), panel, space, sums);
                let columns = self.weights.columns_of(panel);
                let parts = tiles.len().div_ceil(EPILOGUE_TILES);
                for part in (0..parts).map(|part| share(tiles.len(), parts, part)) {
                    let sums = sums.from(0, part.start * PANEL);
                    let tiles = tiles.start + part.start..tiles.start + part.end;
                    let count = dispatch_native!(isa, transform_outputs(self, sums, tiles, space));
                    let outputs = Rows {
                        start: (&raw mut (*space).outputs).cast(),
                        stride: PANEL,
                    };
                    let pixels = std::slice::from_raw_parts(
                        (&raw const (*space).pixels).cast::<usize>(),
                        count,
                    );
                    epilogue.apply(isa, outputs, &OutputRows::listed(pixels), columns.clone());
                }
            },
        )
    }

    unsafe fn multiply(
        &self,
        isa: Isa,
        inputs: TransformedInputs,
        tiles: usize,
        panel: usize,
        space: *mut WinogradWorkspace,
        sums: Rows,
    ) {
        let Method::Words { tiles: word_tiles } = &self.weights.kernel.method else {
            unreachable!("it is not exact")
        };
        let steps = self.tiling.geometry.channels / QUAD;
        // The next panel is fetched evenly over all tiles of this one.
        let runs = tiles.div_ceil(word_tiles.rows());
        let mut fetch = self.weights.panel(panel + 1).cast_const();
        let fetches = (9 * steps).div_ceil(steps.div_ceil(STEPS) * POINTS * runs);
        for first in (0..steps).step_by(STEPS) {
            let taps = Rows {
                start: self.weights.panel(panel).add(first),
                stride: steps,
            };
            let count = STEPS.min(steps - first);
            for i in 0..SIDE {
                match i {
                    0 => dispatch_native!(isa, transform_weights::<0>(taps, count, space)),
                    1 => dispatch_native!(isa, transform_weights::<1>(taps, count, space)),
                    2 => dispatch_native!(isa, transform_weights::<2>(taps, count, space)),
                    3 => dispatch_native!(isa, transform_weights::<3>(taps, count, space)),
                    4 => dispatch_native!(isa, transform_weights::<4>(taps, count, space)),
                    _ => dispatch_native!(isa, transform_weights::<5>(taps, count, space)),
                }
                for j in 0..SIDE {
                    let point = i * SIDE + j;
                    let start = inputs
                        .words
                        .add((first / STEPS * POINTS + point) * self.input_stride);
                    let mut job = WordTileRun {
                        inputs: Rows {
                            start,
                            stride: 2 * SLAB,
                        },
                        odd_offset: SLAB,
                        weights: (&raw const (*space).transformed[j]).cast(),
                        steps: count,
                        column_terms: (&raw const (*space).column_terms[j]).cast(),
                        row_terms: if first == 0 {
                            inputs.terms.add(point * BATCH)
                        } else {
                            std::ptr::null()
                        },
                        sums: Rows {
                            start: sums.at(point, 0),
                            stride: PANEL,
                        },
                        fetch,
                        fetches,
                        row: 0,
                        rows: 0,
                        tiles: 0,
                    };
                    job.cover(word_tiles, tiles, PANEL);
                    fetch = job.fetch;
                }
            }
        }
    }
}

/// Evaluates three taps at each point.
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
#[inline(always)]
unsafe fn transform_weights<V: WordVector, const I: usize>(
    taps: Rows<Quads>,
    steps: usize,
    space: *mut WinogradWorkspace,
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
                let words = (&raw mut (*space).transformed[j]).cast::<Words>().add(step);
                even[j].store((&raw mut (*words).even).cast::<f32>().add(half));
                odd[j].store((&raw mut (*words).odd).cast::<f32>().add(half));
                terms[j] = terms[j].add_i32(even[j].dot2(odd[j]));
            }
        }
        for j in 0..SIDE {
            terms[j].store((&raw mut (*space).column_terms[j]).cast::<f32>().add(half));
        }
    }
}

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
#[inline(always)]
unsafe fn transform_input<V: WordVector>(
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
            (rows[0][i], rows[1][i]) = (input_transform(row[0]), input_transform(row[1]));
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
#[inline(always)]
unsafe fn transform_outputs<V: WordVector>(
    winograd: &Int8Winograd<'_>,
    sums: Rows,
    tiles: Range<usize>,
    space: *mut WinogradWorkspace,
) -> usize {
    let outputs = (&raw mut (*space).outputs).cast::<f32>();
    let pixels = (&raw mut (*space).pixels).cast::<usize>();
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
