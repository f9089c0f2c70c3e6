//! Attention for many queries, computed transposed: each query has a lane of its own.
//!
//! The scores are `K · Qᵀ` and the output is `Vᵀ · weights`. So keys and values are both left
//! sides, which are read where they lie, and softmax never sums across lanes. A *strip* of queries
//! meets one block of keys at a time, so that its scores stay in L1, and keeps a running maximum
//! and sum from block to block.

use std::ops::Range;

use tindra_backend::Result;

use super::{Attention, AttentionProblem};
use crate::kernels::cuts::{by_owner, piece_count, share, share_tiles};
use crate::kernels::gemm::{GemmBlock, Lhs, Panels, multiply};
use crate::kernels::transpose::transpose;
use crate::kernels::{Call, Rows, Scratch};
use crate::simd::{CACHE_LINE, Four, Isa, Vector, dispatch, l2_bytes, math};

/// The most queries in a strip, unless there are many queries and keys.
const STRIP: usize = 64;
/// The most scores that a panel has for one block of keys, and the most keys. Whole tiles of any
/// set fill a block.
const SCORES: usize = 72 * STRIP;
const MAX_KEYS: usize = 288;
/// Softmax costs each score as much as this many multiply-adds.
const SOFTMAX_COST: usize = 20;
/// The strips for each thread that are under way at once, if each takes several pieces.
const STRIPS_IN_FLIGHT: usize = 2;

/// How the work is cut. The heads that share a key head lay their queries side by side, as
/// *columns*.
struct AttentionPlan {
    isa: Isa,
    columns: usize,
    strips_each: usize,
    key_blocks: usize,
    /// The multiply-adds in one strip.
    strip_work: usize,
    /// The pieces that one strip takes, one after another.
    phases: usize,
    /// The bytes of a strip's [`PanelState`] panels.
    running_bytes: usize,
}

/// The start of a thread's scratch. After it come the rows of `Vᵀ`, and a strip that takes only one
/// piece.
#[repr(C, align(64))]
struct AttentionWorkspace {
    scores: [f32; SCORES],
    mask: [f32; SCORES],
    key_rows: [*const f32; MAX_KEYS],
}

/// What one panel of a strip keeps from block to block. All of it has a column for each query.
struct PanelState {
    columns: Range<usize>,
    /// The columns with their padding.
    width: usize,
    queries: Rows,
    output: Rows,
    maxima: *mut f32,
    sums: *mut f32,
}

impl AttentionPlan {
    fn new(isa: Isa, problem: &AttentionProblem<'_>) -> Self {
        let columns = problem.group * problem.queries;
        let key_blocks = problem
            .keys
            .div_ceil((SCORES / isa.floats.f32.columns).min(MAX_KEYS));
        let both_depths = problem.depth + problem.value_depth;
        // Each strip reads all keys and values, which is slow once they overflow L2.
        let is_long =
            problem.keys * both_depths * size_of::<f32>() > l2_bytes() && columns >= 16 * STRIP;
        let strip = if is_long { 3 * STRIP } else { STRIP };
        let strip_work = columns.min(strip).next_multiple_of(isa.lanes())
            * problem.keys
            * (both_depths + SOFTMAX_COST);
        Self {
            isa,
            columns,
            strips_each: columns.div_ceil(strip),
            key_blocks,
            strip_work,
            phases: strip_work
                .div_ceil(2 * isa.floats.piece_macs)
                .min(key_blocks),
            running_bytes: (both_depths + 2) * strip * size_of::<f32>(),
        }
    }

    /// Strips differ by at most one vector, since a narrow one is slow.
    fn columns_of(&self, strip: usize) -> Range<usize> {
        let lanes = self.isa.lanes();
        let vectors = share(self.columns.div_ceil(lanes), self.strips_each, strip);
        vectors.start * lanes..self.columns.min(vectors.end * lanes)
    }
}

fn value_table_bytes(problem: &AttentionProblem<'_>) -> usize {
    (problem.value_depth * size_of::<*const f32>()).next_multiple_of(CACHE_LINE)
}

pub fn scratch(isa: Isa, problem: &AttentionProblem<'_>, threads: usize) -> Scratch {
    let plan = AttentionPlan::new(isa, problem);
    let fixed = size_of::<AttentionWorkspace>() + value_table_bytes(problem);
    match plan.phases {
        1 => Scratch {
            shared: 0,
            per_lane: fixed + plan.running_bytes,
        },
        _ => Scratch {
            shared: STRIPS_IN_FLIGHT * threads * plan.running_bytes,
            per_lane: fixed,
        },
    }
}

pub unsafe fn run(
    attention: &Attention,
    problem: &AttentionProblem<'_>,
    call: &Call<'_>,
) -> Result<()> {
    let plan = &AttentionPlan::new(call.isa, problem);
    let strips = problem.heads / problem.group * plan.strips_each;
    let strip = |index: usize, lane: usize, running: *mut u8| Strip {
        attention,
        problem,
        plan,
        key_head: index / plan.strips_each,
        columns: plan.columns_of(index % plan.strips_each),
        running: running.cast(),
        space: call.lane_scratch(lane),
    };

    if plan.phases == 1 {
        let pieces = piece_count(
            strips,
            strips.saturating_mul(plan.strip_work),
            call.isa.floats.piece_macs,
            call.threads,
        );
        return call.for_each(pieces, |piece, lane| {
            let running = call
                .lane_scratch::<u8>(lane)
                .add(size_of::<AttentionWorkspace>() + value_table_bytes(problem));
            share(strips, pieces, piece)
                .for_each(|index| strip(index, lane, running).advance(0..plan.key_blocks));
        });
    }
    let in_flight = STRIPS_IN_FLIGHT * call.threads;
    for first in (0..strips).step_by(in_flight) {
        for phase in 0..plan.phases {
            call.for_each(in_flight.min(strips - first), |slot, lane| {
                let running = call.shared_scratch::<u8>().add(slot * plan.running_bytes);
                strip(first + slot, lane, running).advance(share(
                    plan.key_blocks,
                    plan.phases,
                    phase,
                ));
            })?;
        }
    }
    Ok(())
}

struct Strip<'a> {
    attention: &'a Attention,
    problem: &'a AttentionProblem<'a>,
    plan: &'a AttentionPlan,
    key_head: usize,
    columns: Range<usize>,
    running: *mut f32,
    space: *mut AttentionWorkspace,
}

impl Strip<'_> {
    /// Takes in these blocks of keys. The first block begins the strip, and the last writes its
    /// output.
    unsafe fn advance(&self, blocks: Range<usize>) {
        let Self { problem, plan, .. } = *self;
        if blocks.start == 0 {
            self.panels().for_each(|panel| self.begin(&panel));
        }
        let key = problem.of_key_head(&problem.key, self.key_head);
        let value = problem.of_key_head(&problem.value, self.key_head);
        for block in blocks.clone() {
            let keys = share_tiles(
                problem.keys,
                plan.isa.floats.f32.tiles.rows(),
                plan.key_blocks,
                block,
            );
            let key_rows = (&raw mut (*self.space).key_rows).cast();
            let key_side =
                Lhs::of_rows(key.from(keys.start, 0), keys.len(), problem.depth, key_rows);
            let value_columns = Rows {
                start: value.at(keys.start, 0),
                stride: 1,
            };
            let value_side = Lhs::of_rows(
                value_columns,
                problem.value_depth,
                keys.len(),
                self.space.add(1).cast(),
            );
            let value_side = Lhs {
                step: value.stride,
                ..value_side
            };
            for panel in self.panels() {
                self.take_block(&panel, &keys, [key_side, value_side], [key, value]);
            }
        }
        if blocks.end == plan.key_blocks {
            self.panels().for_each(|panel| self.write_output(&panel));
        }
    }

    unsafe fn panels(&self) -> impl Iterator<Item = PanelState> {
        let AttentionProblem {
            depth, value_depth, ..
        } = *self.problem;
        let widest = self.plan.isa.floats.f32.columns;
        self.columns.clone().step_by(widest).map(move |first| {
            let columns = first..self.columns.end.min(first + widest);
            let width = columns.len().next_multiple_of(self.plan.isa.lanes());
            let start = self
                .running
                .add((first - self.columns.start) * (depth + value_depth + 2));
            let queries = Rows {
                start,
                stride: width,
            };
            let output = queries.from(depth, 0);
            let maxima = output.at(value_depth, 0);
            let sums = output.at(value_depth + 1, 0);
            PanelState {
                columns,
                width,
                queries,
                output,
                maxima,
                sums,
            }
        })
    }

    /// For each head with queries in this panel: the head, its queries, and the place of the first
    /// in the panel.
    fn heads_in(&self, panel: &PanelState) -> impl Iterator<Item = (usize, Range<usize>, usize)> {
        let AttentionProblem {
            queries: each,
            group,
            ..
        } = *self.problem;
        let first_head = self.key_head * group;
        let first_column = panel.columns.start;
        by_owner(panel.columns.clone(), each).map(move |(head, queries)| {
            let position = head * each + queries.start - first_column;
            (first_head + head, queries, position)
        })
    }

    unsafe fn begin(&self, panel: &PanelState) {
        let problem = self.problem;
        if panel.columns.len() < panel.width {
            panel
                .queries
                .start
                .write_bytes(0, problem.depth * panel.width);
        }
        for (head, queries, position) in self.heads_in(panel) {
            let from = problem.of_head(&problem.query, head).from(queries.start, 0);
            transpose(
                self.plan.isa,
                from,
                panel.queries.from(0, position),
                problem.depth,
                queries.len(),
            );
        }
        // Starting from a finite top makes a block that is wholly masked softmax_block 0, not NaN.
        std::slice::from_raw_parts_mut(panel.maxima, panel.width).fill(f32::MIN);
        panel.sums.write_bytes(0, panel.width);
    }

    unsafe fn take_block(
        &self,
        panel: &PanelState,
        keys: &Range<usize>,
        sides: [Lhs; 2],
        [key, value]: [Rows; 2],
    ) {
        let AttentionProblem {
            depth, value_depth, ..
        } = *self.problem;
        let isa = self.plan.isa;
        let is_first = keys.start == 0;
        let scores = Rows {
            start: (&raw mut (*self.space).scores).cast(),
            stride: panel.width,
        };

        let queries = Panels::of_floats(isa, panel.queries.start, depth, panel.width);
        let scoring = GemmBlock::new(sides[0], keys.len(), queries, scores);
        // Each panel prefetches its own part of the values, and then of the next keys.
        let fetched = panel.columns.start - self.columns.start;
        multiply(
            isa,
            &GemmBlock {
                ahead: value.from(keys.start, fetched),
                ..scoring
            },
        );

        let block = &ScoreBlock {
            panel,
            scores,
            keys: keys.len(),
            scale: self.attention.scale,
            mask: self.mask(panel, keys),
            output_rows: if is_first { 0 } else { value_depth },
        };
        dispatch!(isa, softmax_block(block));

        let weights = Panels::of_floats(isa, scores.start, keys.len(), panel.width);
        let summing = GemmBlock::new(sides[1], value_depth, weights, panel.output);
        let addend = if is_first { Rows::NONE } else { panel.output };
        multiply(
            isa,
            &GemmBlock {
                addend,
                ahead: key.from(keys.end, fetched),
                ..summing
            },
        );
    }

    unsafe fn mask(&self, panel: &PanelState, keys: &Range<usize>) -> Mask {
        let problem = self.problem;
        let Some(mask) = &problem.mask else {
            return Mask::Absent;
        };
        let is_broadcast = |axis: usize| mask.shape[axis] == 1 || mask.strides[axis] == 0;
        if is_broadcast(2) && (problem.group == 1 || is_broadcast(1)) {
            return Mask::ByKey(
                problem
                    .mask_of(self.key_head * problem.group)
                    .at(0, keys.start),
            );
        }
        let to = Rows {
            start: (&raw mut (*self.space).mask).cast::<f32>(),
            stride: panel.width,
        };
        if panel.columns.len() < panel.width {
            to.start.write_bytes(0, keys.len() * panel.width);
        }
        for (head, queries, position) in self.heads_in(panel) {
            let from = problem.mask_of(head).from(queries.start, keys.start);
            transpose(
                self.plan.isa,
                from,
                to.from(0, position),
                keys.len(),
                queries.len(),
            );
        }
        Mask::ByScore(to)
    }

    unsafe fn write_output(&self, panel: &PanelState) {
        let Self { problem, plan, .. } = *self;
        dispatch!(
            plan.isa,
            divide_by_sums(panel, problem.value_depth, self.attention.undefined())
        );
        for (head, queries, position) in self.heads_in(panel) {
            let to = problem
                .of_head(&problem.output, head)
                .from(queries.start, 0);
            transpose(
                plan.isa,
                panel.output.from(0, position),
                to,
                queries.len(),
                problem.value_depth,
            );
        }
    }
}

#[derive(Clone, Copy)]
enum Mask {
    Absent,
    /// The same for all queries.
    ByKey(*const f32),
    ByScore(Rows),
}

struct ScoreBlock<'a> {
    panel: &'a PanelState,
    scores: Rows,
    keys: usize,
    scale: f32,
    mask: Mask,
    /// Those that hold sums from earlier blocks.
    output_rows: usize,
}

/// Turns scores into weights relative to the greatest score so far, and brings what came before to
/// the same scale.
#[inline(always)]
unsafe fn softmax_block<V: Vector>(job: &ScoreBlock<'_>) {
    let ScoreBlock { panel, keys, .. } = *job;
    for column in (0..panel.width).step_by(V::LANES) {
        let scores = job.scores.from(0, column);
        let old_max = V::load(panel.maxima.add(column));
        let max = scale_and_mask(job, column, old_max);
        max.store(panel.maxima.add(column));

        let mut sum = V::zero();
        let mut rest = scores;
        for _ in 0..keys / 4 {
            let mut four = Four([max; 4]);
            for k in 0..4 {
                four.0[k] = V::load(rest.at(k, 0)) - max;
            }
            let Four(weights) = math::exp_of_negative(four);
            for k in 0..4 {
                weights[k].store(rest.at(k, 0));
            }
            sum = sum + ((weights[0] + weights[1]) + (weights[2] + weights[3]));
            rest.start = rest.at(4, 0);
        }
        for key in 0..keys % 4 {
            let weight = math::exp_of_negative(V::load(rest.at(key, 0)) - max);
            weight.store(rest.at(key, 0));
            sum = sum + weight;
        }

        let shrink = math::exp_of_negative(old_max - max);
        V::load(panel.sums.add(column))
            .mul_add(shrink, sum)
            .store(panel.sums.add(column));
        if (max - old_max).sum() != 0.0 {
            for row in 0..job.output_rows {
                let output = panel.output.at(row, column);
                (V::load(output) * shrink).store(output);
            }
        }
    }
}

/// Scales one vector's scores and adds their mask. Returns the greatest, or `max` if that is
/// greater.
#[inline(always)]
unsafe fn scale_and_mask<V: Vector>(job: &ScoreBlock<'_>, column: usize, max: V) -> V {
    let scores = job.scores.from(0, column);
    let scale = V::splat(job.scale);
    // Four maxima in turn hide each other's latency.
    let mut maxima = [max; 4];
    macro_rules! pass {
        (|$key:ident| $added:expr) => {
            for $key in 0..job.keys {
                let score = V::load(scores.at($key, 0)).mul_add(scale, $added);
                score.store(scores.at($key, 0));
                maxima = [maxima[1], maxima[2], maxima[3], maxima[0].at_least(score)];
            }
        };
    }
    match job.mask {
        Mask::Absent => pass!(|key| V::zero()),
        Mask::ByKey(mask) => pass!(|key| V::splat(*mask.add(key))),
        Mask::ByScore(mask) => pass!(|key| V::load(mask.at(key, column))),
    }
    maxima[0]
        .at_least(maxima[1])
        .at_least(maxima[2].at_least(maxima[3]))
}

#[inline(always)]
unsafe fn divide_by_sums<V: Vector>(panel: &PanelState, rows: usize, undefined: f32) {
    for column in (0..panel.width).step_by(V::LANES) {
        let sum = V::load(panel.sums.add(column));
        let is_defined = V::zero().less(sum);
        let factor = V::splat(1.0) / sum;
        for row in 0..rows {
            let output = panel.output.at(row, column);
            is_defined
                .select(V::load(output) * factor, V::splat(undefined))
                .store(output);
        }
    }
}
