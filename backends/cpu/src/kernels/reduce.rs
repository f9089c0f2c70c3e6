//! Reductions of floats over one axis, which is either the contiguous one or lies outside it.

use tindra_backend::Result;
use tindra_ir::op::ReduceOp;

use super::{Call, Kernel, Operands, Rows};
use crate::simd::{MAX_LANES, Vector, dispatch};

/// Sums are taken over this many vectors at a time, and those sums added, so that long ones lose
/// little.
const RUN: usize = 256;

/// `(input [outer, reduced, inner], output [outer, inner])`. The inner axis is contiguous in both;
/// where it has size 1, the reduced one is.
pub struct Reduce(pub ReduceOp);

impl Reduce {
    pub fn supports(op: ReduceOp) -> bool {
        matches!(
            op,
            ReduceOp::Sum | ReduceOp::Mean | ReduceOp::Max | ReduceOp::Min
        )
    }
}

impl Kernel for Reduce {
    fn operations(&self, operands: Operands<'_>) -> usize {
        operands.get(0).count()
    }

    /// # Safety
    /// Both operands are `f32` and do not overlap, and the operator is one that it
    /// [supports](Self::supports).
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let input = call.operand(0);
        let output = call.operand(1).rows();
        let op = self.0;
        let [outer, reduced, inner] = input.sizes();

        // If the reduced axis is contiguous, each row gives one element.
        if inner == 1 && (input.strides[1] == 1 || reduced <= 1) {
            return call.for_ranges(outer, reduced + MAX_LANES, |rows, _| {
                let from = Rows {
                    start: input.start(),
                    stride: input.strides[0],
                };

                dispatch!(call.isa, along_rows(op, from, output, rows, reduced));
            });
        }

        // Otherwise an item of work is a strip of columns, four vectors wide.
        let strip = 4 * call.isa.lanes();
        let strips = inner.div_ceil(strip);
        call.for_ranges(outer * strips, reduced * strip, |items, _| {
            for item in items {
                let row = item / strips;
                let column = item % strips * strip;
                let from = Rows {
                    start: input
                        .start::<f32>()
                        .wrapping_add(row * input.strides[0] + column),
                    stride: input.strides[1],
                };
                let to = output.at(row, column);
                dispatch!(
                    call.isa,
                    down_columns(op, from, to, reduced, inner - column)
                );
            }
        })
    }
}

/// The sum of `x - centre` over a row, or of its square.
///
/// # Safety
/// `row` must be readable for `length` floats.
#[inline(always)]
pub unsafe fn sum_of<V: Vector, const SQUARES: bool>(
    row: *const f32,
    length: usize,
    centre: f32,
) -> f32 {
    let centre = V::splat(centre);
    let mut total = 0.0f64;
    let mut at = 0;
    while at < length {
        let end = length.min(at + RUN * V::LANES);
        let mut sums = [V::zero(); 4];
        while at + 4 * V::LANES <= end {
            for j in 0..4 {
                let x = V::load(row.add(at + j * V::LANES)) - centre;
                sums[j] = if SQUARES {
                    x.mul_add(x, sums[j])
                } else {
                    x + sums[j]
                };
            }
            at += 4 * V::LANES;
        }
        while at < end {
            let x = (V::load_up_to(row.add(at), end - at) - centre).and(V::first_lanes(end - at));
            sums[0] = if SQUARES {
                x.mul_add(x, sums[0])
            } else {
                x + sums[0]
            };
            at += V::LANES;
        }
        total += f64::from(((sums[0] + sums[1]) + (sums[2] + sums[3])).sum());
    }
    total as f32
}

/// What a reduction starts from.
fn neutral(op: ReduceOp) -> f32 {
    match op {
        ReduceOp::Max => f32::NEG_INFINITY,
        ReduceOp::Min => f32::INFINITY,
        _ => 0.0,
    }
}

#[inline(always)]
fn combine<V: Vector>(op: ReduceOp, a: V, b: V) -> V {
    match op {
        ReduceOp::Max => a.maximum(b),
        ReduceOp::Min => a.minimum(b),
        _ => a + b,
    }
}

/// Reduces each of these `rows` of `from`, which have `length` floats, to the first float of that
/// row of `to`.
#[inline(always)]
unsafe fn along_rows<V: Vector>(
    op: ReduceOp,
    from: Rows,
    to: Rows,
    rows: std::ops::Range<usize>,
    length: usize,
) {
    for row in rows {
        let start = from.at(row, 0);
        *to.at(row, 0) = match op {
            ReduceOp::Sum => sum_of::<V, false>(start, length, 0.0),
            ReduceOp::Mean => sum_of::<V, false>(start, length, 0.0) / length as f32,
            _ => {
                let mut best = V::splat(neutral(op));
                for at in (0..length).step_by(V::LANES) {
                    let x = V::first_lanes(length - at)
                        .select(V::load_up_to(start.add(at), length - at), best);
                    best = combine(op, best, x);
                }
                for &lane in &best.to_array()[..V::LANES] {
                    best = combine(op, best, V::splat(lane));
                }
                best.to_array()[0]
            }
        };
    }
}

/// Reduces up to four vectors' worth of the `remaining` columns.
#[inline(always)]
unsafe fn down_columns<V: Vector>(
    op: ReduceOp,
    from: Rows,
    to: *mut f32,
    rows: usize,
    remaining: usize,
) {
    let mut totals = [V::splat(neutral(op)); 4];
    for first in (0..rows).step_by(RUN) {
        let mut run = [V::splat(neutral(op)); 4];
        for row in first..rows.min(first + RUN) {
            for j in 0..4 {
                if j * V::LANES < remaining {
                    run[j] = combine(
                        op,
                        run[j],
                        V::load_up_to(from.at(row, j * V::LANES), remaining - j * V::LANES),
                    );
                }
            }
        }
        for j in 0..4 {
            totals[j] = combine(op, totals[j], run[j]);
        }
    }
    for j in 0..4 {
        if j * V::LANES < remaining {
            let result = if op == ReduceOp::Mean {
                totals[j] / V::splat(rows as f32)
            } else {
                totals[j]
            };
            result.store_up_to(to.add(j * V::LANES), remaining - j * V::LANES);
        }
    }
}
