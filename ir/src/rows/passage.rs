//! Which axes pass through an operator.
//!
//! An operand's axis *passes* to an axis of a result if each position along the latter reads only
//! the same position along the former, and is computed as every other position is.

use super::{Content, Layout, Proof};
use crate::op::{FeatureOp, ResizeTarget, TextOp, resolve_axis, resolve_pads, resolve_slices};
use crate::{Dim, Fact, NodeId, Op, ValueId};

/// One axis of one operand.
#[derive(Clone, Copy)]
struct OperandAxis {
    operand: usize,
    axis: usize,
    /// The operand's rank.
    rank: usize,
}

impl OperandAxis {
    /// Itself, unless it is `other`, which may count from the back.
    fn unless(self, other: i64) -> Option<usize> {
        (resolve_axis(other, self.rank).ok()? != self.axis).then_some(self.axis)
    }

    /// Itself, if `holds`.
    fn provided(self, holds: bool) -> Option<usize> {
        holds.then_some(self.axis)
    }

    /// Where it lies when the last axes are aligned with those of a result.
    fn aligned(self, result_rank: usize) -> Option<usize> {
        (self.axis + result_rank).checked_sub(self.rank)
    }
}

impl Proof<'_> {
    /// The layout of a result, if the rows of all operands pass to one of its axes.
    pub(super) fn carry_rows(&self, node: NodeId, position: usize) -> Option<Layout> {
        let op = self.graph.op(node);
        let operands = self.graph.operands(node);
        let layout_of = |x: ValueId| match self.content(x) {
            Content::Rows(layout) | Content::Numbered(layout, _) => Some(layout),
            _ => None,
        };
        if op.only_reshapes() {
            return self.reshape(node, layout_of(operands[0])?);
        }

        let facts: Vec<&Fact> = operands.iter().map(|&x| self.graph.fact(x)).collect();
        let passes = |operand: usize, axis| {
            let rank = facts[operand].rank()?;
            let from = OperandAxis {
                operand,
                axis,
                rank,
            };
            self.passes(node, position, &facts, from)
        };

        // The operands that have rows must agree on where those go.
        let result_shape = self.shape(self.graph.results(node)[position])?;
        let mut common = None;
        for (operand, &x) in operands.iter().enumerate() {
            let Some(layout) = layout_of(x) else {
                continue;
            };
            let axis = passes(operand, layout.axis)?;
            let outer = layout.outer.clone();
            let passed = Layout { axis, outer };
            let keeps_size = self.shape(x)?[layout.axis] == *result_shape.get(axis)?;
            if !keeps_size || *common.get_or_insert_with(|| passed.clone()) != passed {
                return None;
            }
        }
        let common = common?;

        // The other operands must look the same to every row.
        for (operand, &x) in operands.iter().enumerate() {
            match self.content(x) {
                Content::Sizes if !takes_sizes(op, operand) => return None,
                Content::Shared => {
                    for (axis, size) in self.shape(x)?.iter().enumerate() {
                        let meets_rows = passes(operand, axis) == Some(common.axis);
                        if meets_rows && !(size.is(1) && broadcasts(op, operand, common.axis)) {
                            return None;
                        }
                    }
                }
                _ => {}
            }
        }
        Some(common)
    }

    /// The axis of the result at `position` to which an operand's axis passes.
    fn passes(
        &self,
        node: NodeId,
        position: usize,
        facts: &[&Fact],
        from: OperandAxis,
    ) -> Option<usize> {
        let OperandAxis {
            operand,
            axis,
            rank,
        } = from;
        let result_rank = self.graph.fact(self.graph.results(node)[position]).rank()?;
        let is_first = operand == 0;
        match *self.graph.op(node) {
            Op::Unary(_) | Op::Binary(_) | Op::Where | Op::Cast(_) | Op::BitCast(_) => {
                from.aligned(result_rank)
            }
            Op::Identity | Op::Expand | Op::Tile if is_first => from.aligned(result_rank),
            Op::LayerNorm(ref norm) | Op::RmsNorm(ref norm) => {
                let first_normalized = resolve_axis(norm.axis, result_rank).ok()?;
                let axis = from.aligned(result_rank)?;
                (axis < first_normalized).then_some(axis)
            }

            Op::Softmax { axis }
            | Op::Concat { axis }
            | Op::ScatterElements { axis, .. }
            | Op::ArgExtreme { axis, .. } => from.unless(axis),
            Op::TopK { axis, .. } if is_first => from.unless(axis),
            Op::Cumulate(_) if is_first => from.unless(*facts[1].ints()?.first()?),
            Op::Dft { .. } if is_first && axis + 1 < rank => {
                from.unless(*facts[1].ints()?.first()?)
            }
            Op::Det => from.provided(axis + 2 < rank),
            Op::Text(TextOp::Split { .. } | TextOp::Tokenize(_)) => Some(axis),
            Op::Text(_) | Op::Feature(FeatureOp::Lookup(_) | FeatureOp::Hash { .. }) => {
                from.aligned(result_rank)
            }
            Op::Forest(_) | Op::Feature(_) => from.provided(axis == 0),
            Op::Reduce(ref reduce) if is_first => {
                let listed = facts.get(1).map(|axes| axes.ints().ok_or(())).transpose();
                let reduced = reduce.axes(listed.ok()?.as_deref(), rank).ok()?;
                let is_gone = |&&other: &&usize| other < axis && !reduce.keep_dims;
                (!reduced.contains(&axis)).then(|| axis - reduced.iter().filter(is_gone).count())
            }

            Op::Transpose(ref permutation) if permutation.is_empty() => Some(rank - 1 - axis),
            Op::Transpose(ref permutation) => permutation.iter().position(|&old| old == axis),
            Op::Slice if is_first => from.provided(self.slice_keeps(facts, axis)?),
            Op::Pad(_) if is_first => from.provided(pad_keeps(facts, axis)?),
            // The caller checks that the axis keeps its size, and such an axis is not resampled.
            Op::Resize(ref resize) if is_first => {
                let is_plain = matches!(resize.target, ResizeTarget::Scales | ResizeTarget::Sizes);
                let has_region = facts.get(2).is_some_and(|region| !is_empty(region));
                from.provided(is_plain && !has_region)
            }

            Op::Gather { axis } => through_gather(from, facts, axis),
            Op::GatherElements { axis } if is_first => from.unless(axis),
            Op::GatherElements { .. } => Some(axis),
            Op::GatherNd { batch_dims } if is_first => from.provided(axis < batch_dims),
            Op::GatherNd { .. } => from.provided(axis + 1 < rank),

            Op::MatMul(ref product) => through_product(from, facts, product.transpose_b),
            // Zero points must be the same for every row: one for `a`, and a vector for `b`.
            Op::MatMulInteger if operand < 2 && is_single(facts[2]) && facts[3].rank()? < 2 => {
                let axis = through_product(from, facts, false)?;
                (is_first || axis + 1 < result_rank || is_single(facts[3])).then_some(axis)
            }
            Op::Attention(_) => through_attention(from),
            Op::Recurrent(_) => through_recurrence(from, position),
            Op::Conv(_) | Op::ConvInteger(_) | Op::ConvTranspose(_) | Op::Pool(_) if is_first => {
                from.provided(axis == 0)
            }
            Op::GridSample(_) => from.provided(axis == 0),
            Op::Quantize(ref layout) | Op::Dequantize(ref layout) if is_first => {
                if facts[1..].iter().copied().all(is_single) {
                    Some(axis)
                } else {
                    from.unless(layout.axis).filter(|_| layout.block == 0)
                }
            }
            _ => None,
        }
    }

    /// Whether a slice keeps `axis` in order from its start, and cuts the others in the same way
    /// for any number of rows.
    fn slice_keeps(&self, facts: &[&Fact], axis: usize) -> Option<bool> {
        let slices = resolve_slices(facts[0].shape()?, &facts[1..]).ok()??;
        let is_shared = |dim: &Dim| self.is_shared(&self.unified(dim));
        let are_shared = slices
            .iter()
            .all(|slice| is_shared(&slice.start) && slice.step.is_some());
        Some(are_shared && slices[axis].start.is(0) && slices[axis].step == Some(1))
    }
}

/// Whether a pad leaves `axis` alone.
fn pad_keeps(facts: &[&Fact], axis: usize) -> Option<bool> {
    let pads = resolve_pads(facts[0].rank()?, facts[1], facts.get(3).copied()).ok()??;
    let (before, after) = &pads[axis];
    Some(before.is(0) && after.is(0))
}

/// Whether an operand only says what shape the result has, or which part of an axis it keeps.
fn takes_sizes(op: &Op, operand: usize) -> bool {
    match op {
        Op::Expand | Op::Tile | Op::Resize(_) => operand == 1,
        Op::Slice => operand == 1 || operand == 2,
        _ => false,
    }
}

/// Whether an operand's axis of size 1 serves every position along this axis of the result.
fn broadcasts(op: &Op, operand: usize, axis: usize) -> bool {
    match op {
        Op::Binary(_)
        | Op::Text(TextOp::Concat)
        | Op::Where
        | Op::MatMul(_)
        | Op::MatMulInteger => true,
        Op::LayerNorm(_) | Op::RmsNorm(_) => operand > 0,
        // The mask, and a key or value with one head.
        Op::Attention(_) => operand == 3 || (operand > 0 && axis == 1),
        _ => false,
    }
}

fn is_single(fact: &Fact) -> bool {
    let shape = fact.shape();
    shape.is_some_and(|shape| shape.iter().all(|dim| dim.is(1)))
}

fn is_empty(fact: &Fact) -> bool {
    let shape = fact.shape();
    shape.is_some_and(|shape| shape.iter().any(|dim| dim.is(0)))
}

/// The axes of the indices take the place of the gathered one.
fn through_gather(from: OperandAxis, facts: &[&Fact], gathered: i64) -> Option<usize> {
    let gathered = resolve_axis(gathered, facts[0].rank()?).ok()?;
    if from.operand == 1 {
        Some(gathered + from.axis)
    } else if from.axis > gathered {
        Some(from.axis + facts[1].rank()? - 1)
    } else {
        from.provided(from.axis < gathered)
    }
}

/// Every axis passes but the one that is summed over.
fn through_product(from: OperandAxis, facts: &[&Fact], transpose_b: bool) -> Option<usize> {
    let [a_rank, b_rank] = [facts[0].rank()?, facts[1].rank()?];
    if a_rank == 1 || b_rank == 1 {
        // A vector has no axis in the result, so only the other operand's leading axes are easy.
        let kept = if from.operand == 0 { 1 } else { 2 };
        return from.provided(from.axis + kept < from.rank);
    }
    let result_rank = a_rank.max(b_rank);
    let from_back = from.rank - from.axis;
    match (from.operand, from_back) {
        (0, 1) => None,
        (1, 1) if transpose_b => None,
        (1, 2) => transpose_b.then_some(result_rank - 1),
        _ => from.aligned(result_rank),
    }
}

/// Each operand is `[batch, heads, positions, depth]`, or as a mask broadcasts to the scores.
fn through_attention(from: OperandAxis) -> Option<usize> {
    let axis = from.aligned(4)?;
    let is_key_or_value = from.operand == 1 || from.operand == 2;
    let passing = if is_key_or_value { 2 } else { 3 };
    (axis < passing).then_some(axis)
}

/// See [`Recurrent`](crate::op::Recurrent) for the shapes.
fn through_recurrence(from: OperandAxis, position: usize) -> Option<usize> {
    let batch_axis = match from.operand {
        // The input, `h` and `c`.
        0 | 5 | 6 => 1,
        // The lengths.
        4 => 0,
        _ => return None,
    };
    (from.axis == batch_axis).then_some(if position == 0 { 2 } else { 1 })
}
