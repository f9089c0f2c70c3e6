//! Reductions of floats over one axis, which is either the contiguous one or lies outside it.

use tindra_backend::Result;
use tindra_ir::op::ReduceOp;

use super::cuts::CHUNK;
use super::{Call, Kernel, Operands, Rows, Scratch};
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

/// A reduction of `[outer, reduced, inner]`.
#[derive(Clone, Copy)]
struct Reduction {
    op: ReduceOp,
    from: *const f32,
    sizes: [usize; 3],
    /// Of the first two axes.
    strides: [usize; 2],
    /// What a sum is divided by.
    divisor: f32,
}

impl Reduction {
    fn new(op: ReduceOp, operands: Operands<'_>) -> Self {
        let input = operands.get(0);
        Self {
            op,
            from: input.start(),
            sizes: input.sizes(),
            strides: [input.strides[0], input.strides[1]],
            divisor: if op == ReduceOp::Mean {
                input.shape[1] as f32
            } else {
                1.0
            },
        }
    }

    fn is_along_rows(&self) -> bool {
        self.sizes[2] == 1 && (self.strides[1] == 1 || self.sizes[1] <= 1)
    }

    /// The most steps of the reduced axis in one piece. A longer axis is reduced in parts, and
    /// their results are then reduced again.
    fn longest_part(&self) -> usize {
        if self.is_along_rows() {
            2 * CHUNK
        } else {
            8 * RUN
        }
    }

    /// The reduction of the parts' results, which lie at `from`. `None` if there is only one part.
    fn of_parts(&self, from: *const f32) -> Option<Self> {
        let [outer, reduced, inner] = self.sizes;
        let parts = reduced.div_ceil(self.longest_part());
        (parts > 1).then_some(Self {
            from,
            sizes: [outer, parts, inner],
            strides: [parts * inner, inner],
            ..*self
        })
    }

    /// Reduces each of `parts` parts of the axis, to a row of `to` for each part of each outer
    /// index.
    unsafe fn run(&self, call: &Call<'_>, parts: usize, to: Rows) -> Result<()> {
        let [outer, reduced, inner] = self.sizes;
        let longest = self.longest_part().min(reduced);
        let divisor = if parts == 1 { self.divisor } else { 1.0 };
        let op = self.op;
        // Where a row of `to` starts in the input, and how many steps it covers.
        let part_of = |row: usize| {
            let (index, first) = if parts == 1 {
                (row, 0)
            } else {
                (row / parts, row % parts * longest)
            };
            let offset = index * self.strides[0] + first * self.strides[1];
            (self.from.wrapping_add(offset), longest.min(reduced - first))
        };

        // If the reduced axis is contiguous, each row gives one element.
        if self.is_along_rows() {
            return call.for_ranges(outer * parts, longest + MAX_LANES, |rows, _| {
                dispatch!(call.isa, along_rows(op, &part_of, divisor, to, rows));
            });
        }

        // Otherwise an item of work is a strip of columns, four vectors wide.
        let strip = 4 * call.isa.lanes();
        let strips = inner.div_ceil(strip);
        call.for_ranges(outer * parts * strips, longest * strip, |items, _| {
            for item in items {
                let row = item / strips;
                let column = item % strips * strip;
                let (start, steps) = part_of(row);
                let from = Rows {
                    start: start.cast_mut().wrapping_add(column),
                    stride: self.strides[1],
                };
                let to = to.at(row, column);
                dispatch!(
                    call.isa,
                    down_columns(op, from, divisor, to, steps, inner - column)
                );
            }
        })
    }
}

impl Kernel for Reduce {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        let first = Reduction::new(self.0, operands);
        let rounds = std::iter::successors(Some(first), |it| it.of_parts(it.from)).skip(1);
        let floats: usize = rounds
            .map(|round| round.sizes.iter().product::<usize>())
            .sum();
        Scratch {
            shared: floats * size_of::<f32>(),
            per_lane: 0,
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        operands.get(0).count()
    }

    /// # Safety
    /// Both operands are `f32` and do not overlap, and the operator is one that it
    /// [supports](Self::supports).
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let mut reduction = Reduction::new(self.0, call.operands);
        let mut start = call.shared_scratch::<f32>();
        while let Some(next) = reduction.of_parts(start) {
            let [outer, parts, inner] = next.sizes;
            reduction.run(
                call,
                parts,
                Rows {
                    start,
                    stride: inner,
                },
            )?;
            start = start.add(outer * parts * inner);
            reduction = next;
        }
        reduction.run(call, 1, call.operand(1).rows())
    }
}

/// Adds up the sums of a row's chunks.
///
/// # Safety
/// `sums` must be readable for `chunks` floats.
pub unsafe fn sum_of_chunks(sums: *const f32, chunks: usize) -> f64 {
    (0..chunks).map(|chunk| f64::from(*sums.add(chunk))).sum()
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

/// Writes the first float of each of these `rows` of `to`. `part_of` says which floats it stands
/// for.
#[inline(always)]
unsafe fn along_rows<V: Vector>(
    op: ReduceOp,
    part_of: &impl Fn(usize) -> (*const f32, usize),
    divisor: f32,
    to: Rows,
    rows: std::ops::Range<usize>,
) {
    for row in rows {
        let (start, length) = part_of(row);
        *to.at(row, 0) = match op {
            ReduceOp::Sum | ReduceOp::Mean => sum_of::<V, false>(start, length, 0.0) / divisor,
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
    divisor: f32,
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
                totals[j] / V::splat(divisor)
            } else {
                totals[j]
            };
            result.store_up_to(to.add(j * V::LANES), remaining - j * V::LANES);
        }
    }
}
