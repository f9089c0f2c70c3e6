//! LayerNorm and RMSNorm along contiguous rows.

use tindra_backend::Result;

use super::cuts::chunk_count;
use super::epilogue::{BoundEpilogue, Epilogue};
use super::reduce::{sum_of, sum_of_chunks};
use super::{Call, Kernel, Operands, Rows, Scratch};
use crate::simd::{Vector, dispatch};

/// `(input [rows, length], epilogue..., output [rows, length])`, with contiguous rows. The output
/// may lie over the input.
pub struct Norm {
    /// Whether the mean is subtracted, as LayerNorm does and RMSNorm does not.
    pub is_centred: bool,
    pub epsilon: f32,
    /// Whether it divides by the deviation, rather than multiply by its inverse.
    pub divides: bool,
    pub epilogue: Epilogue,
}

impl Kernel for Norm {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        Scratch::for_chunks::<[f32; 2]>(operands.get(0).sizes())
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        6 * operands.last().count()
    }

    /// # Safety
    /// All operands are `f32`. The input and the output have one shape and contiguous rows, and the
    /// epilogue's operands are as [`Epilogue`] states. The output may lie exactly over the input.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let [rows, length] = call.operand(0).sizes();
        let input = call.operand(0).rows();
        let output = call.operands.last().rows();
        let epilogue = self.epilogue.bind(call.operands);
        if chunk_count(length) > 1 {
            return self.run_by_chunks(call, &epilogue);
        }
        call.for_ranges(rows, 2 * length, |rows, _| {
            let input = input.from(rows.start, 0);
            let output = output.from(rows.start, 0);
            let epilogue = &epilogue.from(rows.start, 0);
            let rows = rows.len();
            dispatch!(
                call.isa,
                normalize(self, input, epilogue, output, rows, length)
            );
            epilogue.activate(call.isa, output, rows, length);
        })
    }
}

impl Norm {
    /// For rows that are too long for one piece.
    unsafe fn run_by_chunks(&self, call: &Call<'_>, epilogue: &BoundEpilogue) -> Result<()> {
        let [rows, length] = call.operand(0).sizes();
        let input = call.operand(0).rows::<f32>();
        let output = call.operands.last().rows::<f32>();
        let chunks = chunk_count(length);
        let sums = Rows {
            start: call.shared_scratch::<f32>(),
            stride: chunks,
        };
        let squares = sums.from(rows, 0);
        let mean_of =
            |table: Rows, row| (sum_of_chunks(table.at(row, 0), chunks) / length as f64) as f32;
        let centre_of = |row| {
            if self.is_centred {
                mean_of(sums, row)
            } else {
                0.0
            }
        };

        if self.is_centred {
            call.for_chunks(rows, length, 1, |row, chunk, part| {
                let from = input.at(row, part.start);
                *sums.at(row, chunk) = dispatch!(call.isa, sum_of::<false>(from, part.len(), 0.0));
            })?;
        }
        call.for_chunks(rows, length, 1, |row, chunk, part| {
            let (from, mean) = (input.at(row, part.start), centre_of(row));
            *squares.at(row, chunk) = dispatch!(call.isa, sum_of::<true>(from, part.len(), mean));
        })?;
        call.for_chunks(rows, length, 2, |row, _, part| {
            let statistics = (centre_of(row), mean_of(squares, row));
            let (from, to) = (input.at(row, part.start), output.from(row, part.start));
            let epilogue = &epilogue.from(row, part.start);
            let count = part.len();
            dispatch!(
                call.isa,
                write_row(self, from, statistics, epilogue, to.start, count)
            );
            epilogue.activate(call.isa, to, 1, count);
        })
    }
}

#[inline(always)]
unsafe fn normalize<V: Vector>(
    norm: &Norm,
    input: Rows,
    epilogue: &BoundEpilogue,
    output: Rows,
    rows: usize,
    length: usize,
) {
    for row in 0..rows {
        let from = input.at(row, 0);
        let to = output.at(row, 0);
        // Centring before squaring keeps a large mean from swallowing the variance.
        let mean = if norm.is_centred {
            sum_of::<V, false>(from, length, 0.0) / length as f32
        } else {
            0.0
        };
        let variance = sum_of::<V, true>(from, length, mean) / length as f32;
        write_row::<V>(
            norm,
            from,
            (mean, variance),
            &epilogue.from(row, 0),
            to,
            length,
        );
    }
}

/// Normalizes `length` elements of a row, and applies the epilogue, which starts at the first.
#[inline(always)]
unsafe fn write_row<V: Vector>(
    norm: &Norm,
    from: *const f32,
    (mean, variance): (f32, f32),
    epilogue: &BoundEpilogue,
    to: *mut f32,
    length: usize,
) {
    let epilogue = *epilogue;
    let mean = V::splat(mean);
    let deviation = (variance + norm.epsilon).sqrt();
    let factor = V::splat(1.0 / deviation);
    let whole = if norm.divides {
        0
    } else {
        length / V::LANES * V::LANES
    };
    for at in (0..whole).step_by(V::LANES) {
        let mut normal = [[(V::load(from.add(at)) - mean) * factor]];
        epilogue.apply(&mut normal, (0, at), (1, V::LANES));
        normal[0][0].store(to.add(at));
    }
    for at in (whole..length).step_by(V::LANES) {
        let centred = V::load_up_to(from.add(at), length - at) - mean;
        let mut normal = [[if norm.divides {
            centred / V::splat(deviation)
        } else {
            centred * factor
        }]];
        epilogue.apply(&mut normal, (0, at), (1, length - at));
        normal[0][0].store_up_to(to.add(at), length - at);
    }
}
