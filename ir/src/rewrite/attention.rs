//! Attention is recognised backwards from its second product: the softmax, then masks, then scales,
//! then the first product. Its operands are then brought to `[batch, heads, rows, depth]`.

use super::pattern::{as_attribute, either_order};
use super::sweep::{NodeView, Sweep};
use crate::op::{Attention, BinaryOp, UnaryOp, resolve_axis};
use crate::{Dim, Graph, Op, Tensor, ValueId};

/// How many nodes may lie between the first product and the softmax.
const FARTHEST: usize = 8;
/// Adding a score of any plausible size to a number below this leaves it unchanged. So a `Where`
/// that chooses such a number is the same as adding it.
const ABSORBING: f64 = -1e38;

enum Mask {
    /// A tensor that is added to the scores.
    Added(ValueId),
    /// A `Where` that chooses between the scores and an absorbing number.
    Chosen {
        operands: [ValueId; 3],
        scores_at: usize,
    },
}

/// What lies between the first product and the softmax.
struct Scores {
    product: ValueId,
    scale: f64,
    /// In the order in which they are applied.
    masks: Vec<Mask>,
    /// The shape of the scores after the last mask.
    masked_shape: Option<Vec<Dim>>,
    /// Whether the axes before the last two are regrouped on the way.
    is_regrouped: bool,
}

/// Recognises `softmax(scale * query @ key + mask) @ value`.
pub fn fuse_attention(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let (Op::MatMul(second), &[weights, value]) = (node.op, node.operands) else {
        return None;
    };
    if second.transpose_b {
        return None;
    }

    // Walk back to the first product. The softmax's result may be reshaped on its way here.
    let before_reshape = match sweep.reader_count(weights) {
        0 | 1 => sweep.first_operand_if(weights, Op::only_reshapes),
        _ => None,
    };
    let (logits, nan_to_zero) = under_softmax(sweep, before_reshape.unwrap_or(weights))?;
    let mut scores = match_scores(sweep, logits, FARTHEST)?;
    if before_reshape.is_some() {
        scores = regrouped(sweep, scores, logits, weights)?;
    }
    let (&Op::MatMul(first), &[query, key]) = sweep.definition(scores.product)? else {
        return None;
    };
    let shape = sweep.shape_of(node.result)?;
    let rank = shape.len();
    let has_rank = |x| sweep.fact(x).rank() == Some(rank);
    if !(2..=4).contains(&rank) || ![query, key, value].into_iter().all(has_rank) {
        return None;
    }

    // Collect the scale, which may be spread over the queries, the keys and the scores.
    let mut scale = scores.scale;
    let query = unscaled(sweep, query, &mut scale);
    let mut key = unscaled(sweep, key, &mut scale);
    if !first.transpose_b {
        // This cancels the model's own transpose, and may bring another factor into view.
        let swap_last_two = (0..rank - 2).chain([rank - 1, rank - 2]).collect();
        key = sweep.add(Op::Transpose(swap_last_two), &[key])?;
        key = unscaled(sweep, key, &mut scale);
    }
    let scale = as_attribute(sweep.fact(query).dtype(), scale)?;
    if !scale.is_normal() || scale < 0.0 {
        return None;
    }

    let mut operands = four_axes(sweep, [query, key, value], &shape, &scores)?;
    if !scores.masks.is_empty() {
        operands.push(combined_mask(sweep, &scores.masks)?);
    }
    let attended = sweep.add(Op::Attention(Attention { scale, nan_to_zero }), &operands)?;
    sweep.reshape(attended, &shape)
}

/// The operand of a softmax along the last axis, and whether NaNs in its result are then replaced
/// by 0.
fn under_softmax(sweep: &Sweep<'_, '_>, weights: ValueId) -> Option<(ValueId, bool)> {
    let (softmax, nan_to_zero) = match sweep.definition(weights)? {
        (Op::Where, &[is_nan, zero, softmax]) => {
            let is_guard = sweep.as_unary(is_nan, UnaryOp::IsNan)? == softmax
                && sweep.fill_value(zero)? == 0.0
                && sweep.same_type(softmax, weights);
            let has_other_readers =
                sweep.reader_count(is_nan) > 1 || sweep.reader_count(softmax) > 2;
            if !is_guard || has_other_readers {
                return None;
            }
            (softmax, true)
        }
        _ => (weights, false),
    };
    let (Op::Softmax { axis }, &[logits]) = sweep.definition(softmax)? else {
        return None;
    };
    let rank = sweep.fact(logits).rank()?;
    if resolve_axis(*axis, rank) != Ok(rank - 1) || sweep.reader_count(weights) > 1 {
        return None;
    }
    Some((logits, nan_to_zero))
}

/// Follows `value` back to a matrix product, through at most `reach` scales, masks and reshapes
/// that nothing else reads.
fn match_scores(sweep: &Sweep<'_, '_>, value: ValueId, reach: usize) -> Option<Scores> {
    if reach == 0 || sweep.reader_count(value) > 1 {
        return None;
    }
    let match_inner = |inner: ValueId| match_scores(sweep, inner, reach - 1);
    let shape = sweep.fact(value).shape()?;
    let masked = |inner: ValueId, mask: Mask| {
        let mut scores = match_inner(inner)?;
        // After a reshape, the masks must all apply to one shape, and must not broadcast it.
        if scores.is_regrouped {
            let differs_from_earlier = scores
                .masked_shape
                .as_deref()
                .is_some_and(|earlier| earlier != shape);
            if differs_from_earlier || !sweep.same_type(inner, value) {
                return None;
            }
        }
        scores.masks.push(mask);
        scores.masked_shape = Some(shape.to_vec());
        Some(scores)
    };

    if let Some((inner, factor)) = sweep.as_scaled(value) {
        let mut scores = match_inner(inner)?;
        // The operator scales the product, but not the mask.
        if !scores.masks.is_empty() {
            return None;
        }
        scores.scale *= factor;
        return Some(scores);
    }
    match sweep.definition(value)? {
        (Op::MatMul(_), _) => Some(Scores {
            product: value,
            scale: 1.0,
            masks: Vec::new(),
            masked_shape: None,
            is_regrouped: false,
        }),
        (Op::Binary(BinaryOp::Add), &[a, b]) => {
            either_order([a, b], |inner, mask| masked(inner, Mask::Added(mask)))
        }
        (Op::Where, &[condition, a, b]) => either_order([a, b], |inner, fill| {
            let is_absorbing = sweep.fill_value(fill)? <= ABSORBING;
            if !is_absorbing {
                return None;
            }
            let operands = [condition, a, b];
            let scores_at = if inner == a { 1 } else { 2 };
            masked(
                inner,
                Mask::Chosen {
                    operands,
                    scores_at,
                },
            )
        }),
        (Op::Reshape { .. }, &[inner, _]) => regrouped(sweep, match_inner(inner)?, inner, value),
        _ => None,
    }
}

/// The scores after a reshape, if that leaves each matrix whole and no mask has enlarged them
/// before.
fn regrouped(graph: &Graph, mut scores: Scores, before: ValueId, after: ValueId) -> Option<Scores> {
    let matrix = |value| graph.fact(value).shape()?.last_chunk::<2>();
    let has_grown = !scores.is_regrouped && !graph.same_type(before, scores.product);
    if matrix(before)? != matrix(after)? || has_grown {
        return None;
    }
    scores.is_regrouped = true;
    Some(scores)
}

/// `x` without a constant factor, which goes into `scale`.
fn unscaled(graph: &Graph, x: ValueId, scale: &mut f64) -> ValueId {
    let (inner, factor) = graph.as_scaled(x).unwrap_or((x, 1.0));
    *scale *= factor;
    inner
}

/// Query, key and value as `[batch, heads, rows, depth]`, broadcast as the products would have
/// broadcast them. All three have the rank of `result_shape`.
fn four_axes(
    sweep: &mut Sweep<'_, '_>,
    [query, key, value]: [ValueId; 3],
    result_shape: &[Dim],
    scores: &Scores,
) -> Option<Vec<ValueId>> {
    let query_shape = sweep.shape_of(query)?;
    let key_shape = sweep.shape_of(key)?;
    let value_shape = sweep.shape_of(value)?;
    let (leading, [query_count, _]) = result_shape.split_last_chunk()?;
    let query_matrix @ [_, query_depth] = query_shape.last_chunk()?;
    let [key_count, key_depth] = key_shape.last_chunk()?;
    let [value_count, value_depth] = value_shape.last_chunk()?;
    // With equal counts no mask can add keys, or the second product would fail.
    if key_count != value_count {
        return None;
    }

    let mut batch_and_heads = batch_axes(sweep, query, query_matrix, leading, scores)?;
    if batch_and_heads.len() > 2 {
        return None;
    }
    while batch_and_heads.len() < 2 {
        batch_and_heads.insert(0, 1.into());
    }
    // The operator can share one head of keys and values itself, without a broadcast.
    let shares_one_head = batch_and_heads == leading && key_shape[1].is(1) && value_shape[1].is(1);

    let mut lift = |x: ValueId, matrix: [&Dim; 2], keeps_one_head: bool| {
        let with_matrix = |outer: &[Dim]| {
            let mut shape: Vec<Dim> = outer.iter().chain(matrix).cloned().collect();
            if keeps_one_head {
                shape[1] = 1.into();
            }
            shape
        };
        let broadcast = sweep.expand(x, &with_matrix(leading))?;
        sweep.reshape(broadcast, &with_matrix(&batch_and_heads))
    };
    Some(vec![
        lift(query, [query_count, query_depth], false)?,
        lift(key, [key_count, key_depth], shares_one_head)?,
        lift(value, [value_count, value_depth], shares_one_head)?,
    ])
}

/// The axes before the matrices, grouped so that the masks broadcast against them. `leading` is how
/// the second product groups them.
fn batch_axes(
    graph: &Graph,
    query: ValueId,
    query_matrix: &[Dim; 2],
    leading: &[Dim],
    scores: &Scores,
) -> Option<Vec<Dim>> {
    if scores.is_regrouped && !graph.fact(scores.product).shape()?.starts_with(leading) {
        return None;
    }
    match (&scores.masked_shape, leading) {
        (Some(masked_shape), _) if scores.is_regrouped => {
            let (masked_leading, _) = masked_shape.split_last_chunk::<2>()?;
            let matrix_count: Dim = masked_leading.iter().product();
            (matrix_count == leading.iter().product()).then(|| masked_leading.to_vec())
        }
        // Heads that were merged into the batch are best taken apart again, so that both reshapes
        // go.
        (None, [merged]) => {
            let unmerged = merged_heads(graph, query, merged, query_matrix);
            Some(unmerged.unwrap_or(leading.to_vec()))
        }
        _ => Some(leading.to_vec()),
    }
}

/// The batch and the heads, if `query` is a reshape that merges them into one axis of this size.
fn merged_heads(
    graph: &Graph,
    query: ValueId,
    merged: &Dim,
    query_matrix: &[Dim; 2],
) -> Option<Vec<Dim>> {
    let before = graph.first_operand_if(query, Op::only_reshapes)?;
    let [batch, heads, matrix @ ..] = graph.fact(before).shape()? else {
        return None;
    };
    if matrix != query_matrix || batch * heads != *merged {
        return None;
    }
    Some(vec![batch.clone(), heads.clone()])
}

/// One additive mask that does the work of several, of which there must be at least one.
fn combined_mask(sweep: &mut Sweep<'_, '_>, masks: &[Mask]) -> Option<ValueId> {
    let mut combined = None;
    for mask in masks {
        let next = match (mask, combined) {
            (&Mask::Added(mask), None) => mask,
            (&Mask::Added(mask), Some(earlier)) => sweep.binary(BinaryOp::Add, earlier, mask)?,
            // The same choice, with the earlier masks in the place of the scores.
            (
                &Mask::Chosen {
                    mut operands,
                    scores_at,
                },
                _,
            ) => {
                let zero = Tensor::zeros(sweep.fact(operands[scores_at]).dtype(), &[]).ok()?;
                operands[scores_at] = combined.or_else(|| sweep.add_constant(zero))?;
                sweep.add(Op::Where, &operands)?
            }
        };
        combined = Some(next);
    }
    combined
}

/// Takes keys and values as they were before each head was repeated for its group.
pub fn unrepeated_heads(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let (Op::Attention(_), &[query, key, value, ref mask @ ..]) = (node.op, node.operands) else {
        return None;
    };
    let (key, key_shape) = before_repeating(sweep, key)?;
    let (value, value_shape) = before_repeating(sweep, value)?;
    let [_, key_heads, ..] = &key_shape;
    let [_, value_heads, ..] = &value_shape;
    if key_heads != value_heads {
        return None;
    }
    let key = sweep.reshape(key, &key_shape)?;
    let value = sweep.reshape(value, &value_shape)?;
    sweep.add(node.op.clone(), &[&[query, key, value], mask].concat())
}

/// The heads that `x` repeats, and their shape on four axes. Exporters repeat them by an `Expand`
/// of `[batch, kv_heads, 1, rows, depth]`, and may leave out the second axis if its size is 1.
fn before_repeating(graph: &Graph, x: ValueId) -> Option<(ValueId, [Dim; 4])> {
    let [batch, heads, rows, depth] = graph.fact(x).shape()? else {
        return None;
    };
    let repeated = graph.first_operand_if(x, Op::only_reshapes).unwrap_or(x);
    let original = graph.first_operand_if(repeated, |op| *op == Op::Expand)?;
    let before = graph.fact(original).shape()?;
    let after = graph.fact(repeated).shape()?;

    let one = Dim::from(1);
    let kv_heads = match before {
        [_, kv_heads, _, _, _] => kv_heads,
        _ => &one,
    };
    let [repeats, _, _] = after.last_chunk()?;
    let has_shape = |shape: &[Dim], repeats: &Dim| {
        shape.iter().eq([batch, kv_heads, repeats, rows, depth])
            || (kv_heads.is(1) && shape.iter().eq([batch, repeats, rows, depth]))
    };
    let is_repeat =
        has_shape(before, &one) && has_shape(after, repeats) && kv_heads * repeats == *heads;
    if !is_repeat || heads.fixed().is_none_or(|heads| heads <= 0) {
        return None;
    }
    Some((original, [batch, kv_heads, rows, depth].map(Dim::clone)))
}

/// Leaves broadcasting the mask to the operator, and drops a mask of zeros.
pub fn smaller_mask(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let (Op::Attention(_), &[query, key, value, mask]) = (node.op, node.operands) else {
        return None;
    };
    if sweep.fill_value(mask) == Some(0.0) {
        return sweep.add(node.op.clone(), &[query, key, value]);
    }
    let mask = sweep.unexpanded(mask);
    sweep.add(node.op.clone(), &[query, key, value, mask])
}
