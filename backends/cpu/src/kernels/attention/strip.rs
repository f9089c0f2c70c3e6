//! Takes one strip of queries through blocks of keys.

use std::ops::Range;

use super::online_softmax::{
    Mask, PanelState, ScoreBlock, cap_scores, divide_by_sums, softmax_block,
};
use super::tiled::{AttentionPlan, AttentionWorkspace};
use super::{Attention, AttentionProblem};
use crate::kernels::Rows;
use crate::kernels::cuts::{by_owner, share_tiles};
use crate::kernels::gemm::{GemmBlock, Lhs, Panels, multiply};
use crate::kernels::transpose::transpose;
use crate::simd::dispatch;

/// Some columns of the queries that read one key head.
pub struct Strip<'a> {
    pub attention: &'a Attention,
    pub problem: &'a AttentionProblem<'a>,
    pub plan: &'a AttentionPlan,
    pub key_head: usize,
    pub columns: Range<usize>,
    /// Holds a [`PanelState`] for each panel of the columns.
    pub state: *mut f32,
    pub workspace: *mut AttentionWorkspace,
}

impl Strip<'_> {
    /// Takes in these blocks of keys. The first block begins the strip, and the last writes its
    /// output.
    ///
    /// # Safety
    /// The operands must be as [`Attention`] requires. `workspace` must be this thread's scratch.
    /// `state` must be valid for `plan.state_bytes`, and unless `blocks` starts at 0, hold what the
    /// earlier blocks left.
    pub unsafe fn advance(&self, blocks: Range<usize>) {
        let Self { problem, plan, .. } = *self;
        if blocks.start == 0 {
            for panel in self.panels() {
                self.begin(&panel);
            }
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

            // List the rows of `K`, and those of `Vᵀ`, which are strided.
            let key_rows = (&raw mut (*self.workspace).key_rows).cast();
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
                self.workspace.add(1).cast(),
            );
            let value_side = Lhs {
                step: value.stride,
                ..value_side
            };
            for panel in self.panels() {
                // Keys that no query of the panel sees are left out.
                let (seen_by_any, _) = self.visible(&panel);
                let keys = keys.start..keys.end.min(seen_by_any.end);
                if keys.start < keys.end && seen_by_any.start < keys.end {
                    let value_side = Lhs {
                        depth: keys.len(),
                        ..value_side
                    };
                    self.take_block(&panel, &keys, [key_side, value_side], [key, value]);
                }
            }
        }
        if blocks.end == plan.key_blocks {
            for panel in self.panels() {
                self.write_output(&panel);
            }
        }
    }

    /// Where the state of each panel lies.
    unsafe fn panels(&self) -> impl Iterator<Item = PanelState> {
        let AttentionProblem {
            depth, value_depth, ..
        } = *self.problem;
        let widest = self.plan.isa.floats.f32.columns;
        self.columns.clone().step_by(widest).map(move |first| {
            let columns = first..self.columns.end.min(first + widest);
            let width = columns.len().next_multiple_of(self.plan.isa.lanes());
            let start = self
                .state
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

    /// The keys that any of a panel's queries sees, and those that all of them see.
    fn visible(&self, panel: &PanelState) -> (Range<usize>, Range<usize>) {
        let problem = self.problem;
        if problem.cached.is_none() {
            return (0..problem.keys, 0..problem.keys);
        }
        let span = |(first, last), (_, queries, _): (usize, Range<usize>, usize)| {
            (queries.start.min(first), (queries.end - 1).max(last))
        };
        let (first, last) = self.heads_in(panel).fold((usize::MAX, 0), span);
        let (first, last) = (problem.visible(first), problem.visible(last));
        (first.start..last.end, last.start..first.end)
    }

    /// Transposes a panel's queries into its state, and resets its softmax.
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
        // Starting from a finite maximum makes a block that is wholly masked weigh 0, not NaN.
        std::slice::from_raw_parts_mut(panel.maxima, panel.width).fill(f32::MIN);
        panel.sums.write_bytes(0, panel.width);
        let Some((_, sinks)) = problem.cached else {
            return;
        };
        // The first block of keys may be left out. A sink is a score that came before all of them.
        panel
            .output
            .start
            .write_bytes(0, problem.value_depth * panel.width);
        for (head, queries, position) in self.heads_in(panel) {
            if sinks[head] != f32::NEG_INFINITY {
                std::slice::from_raw_parts_mut(panel.maxima.add(position), queries.len())
                    .fill(sinks[head]);
                std::slice::from_raw_parts_mut(panel.sums.add(position), queries.len()).fill(1.0);
            }
        }
    }

    /// Adds one block of keys to a panel's output.
    unsafe fn take_block(
        &self,
        panel: &PanelState,
        keys: &Range<usize>,
        [key_side, value_side]: [Lhs; 2],
        [key, value]: [Rows; 2],
    ) {
        let AttentionProblem {
            depth, value_depth, ..
        } = *self.problem;
        let isa = self.plan.isa;
        let is_first = keys.start == 0;
        let scores = Rows {
            start: (&raw mut (*self.workspace).scores).cast(),
            stride: panel.width,
        };

        // The scores are `K · Qᵀ`.
        let queries = Panels::of_floats(isa, panel.queries.start, depth, panel.width);
        let scoring = GemmBlock::new(key_side, keys.len(), queries, scores);
        // Each panel prefetches its own part of the values, and then of the next keys.
        let fetched = panel.columns.start - self.columns.start;
        multiply(
            isa,
            &GemmBlock {
                ahead: value.from(keys.start, fetched),
                ..scoring
            },
        );

        // Turn them into weights, in place.
        let mut scale = self.attention.scale;
        if let Some(cap) = self.problem.cached.and_then(|(cached, _)| cached.softcap) {
            let count = keys.len() * panel.width;
            dispatch!(isa, cap_scores(scores.start, count, scale, cap));
            scale = 1.0;
        }
        let block = &ScoreBlock {
            panel,
            scores,
            keys: keys.len(),
            scale,
            keeps_tiny: self.attention.keeps_tiny,
            mask: self.mask(panel, keys),
            output_rows: if is_first { 0 } else { value_depth },
        };
        dispatch!(isa, softmax_block(block));

        // Add `Vᵀ · weights` to the output.
        let weights = Panels::of_floats(isa, scores.start, keys.len(), panel.width);
        let summing = GemmBlock::new(value_side, value_depth, weights, panel.output);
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

    /// The mask for a panel and some keys. One that differs from query to query is transposed into
    /// the workspace.
    unsafe fn mask(&self, panel: &PanelState, keys: &Range<usize>) -> Mask {
        let problem = self.problem;
        let (_, seen_by_all) = self.visible(panel);
        let hides_some = keys.start < seen_by_all.start || seen_by_all.end < keys.end;
        if !hides_some {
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
        }
        let to = Rows {
            start: (&raw mut (*self.workspace).mask).cast::<f32>(),
            stride: panel.width,
        };
        if panel.columns.len() < panel.width || problem.mask.is_none() {
            to.start.write_bytes(0, keys.len() * panel.width);
        }
        for (head, queries, position) in self.heads_in(panel) {
            if problem.mask.is_some() {
                let from = problem.mask_of(head).from(queries.start, keys.start);
                transpose(
                    self.plan.isa,
                    from,
                    to.from(0, position),
                    keys.len(),
                    queries.len(),
                );
            }
            for (query, column) in queries.zip(position..).filter(|_| hides_some) {
                let visible = problem.visible(query);
                let before = keys.start..visible.start.min(keys.end);
                for key in before.chain(visible.end.max(keys.start)..keys.end) {
                    *to.at(key - keys.start, column) = f32::NEG_INFINITY;
                }
            }
        }
        Mask::ByScore(to)
    }

    /// Divides a panel's output by its sums, and transposes it into the call's output.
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
