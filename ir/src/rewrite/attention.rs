//! Attention is recognised backwards from its second product: the softmax, then masks, then scales,
//! then the first product. Its operands are then brought to `[batch, heads, rows, depth]`.

use super::pattern::{as_attribute, either};
use super::sweep::{Node, Sweep};
use crate::op::{Attention, BinaryOp, UnaryOp, resolve_axis};
use crate::{Dim, Graph, Op, Tensor, ValueId};

/// How many nodes may lie between the first product and the softmax.
const FARTHEST: usize = 8;
/// A number below this is not changed by adding a finite score of any plausible size, so to choose
/// it is to add it.
const ABSORBING: f64 = -1e38;

enum Mask {
    Added(ValueId),
    /// The operands of a `Where`, and which of them is the scores.
    Chosen([ValueId; 3], usize),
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
pub fn spelled_out(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let (Op::MatMul(second), &[weights, value]) = (node.op, node.operands) else {
        return None;
    };
    let grouped = sweep
        .source(weights, Op::only_reshapes)
        .filter(|_| sweep.reader_count(weights) <= 1);
    let (logits, nan_to_zero) =
        under_softmax(sweep, grouped.unwrap_or(weights)).filter(|_| !second.transpose_b)?;
    let mut scores = scores(sweep, logits, FARTHEST)?;
    if grouped.is_some() {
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
    let mut scale = scores.scale;
    let query = unscaled(sweep, query, &mut scale);
    let mut key = unscaled(sweep, key, &mut scale);
    if !first.transpose_b {
        key = sweep.add(
            Op::Transpose((0..rank - 2).chain([rank - 1, rank - 2]).collect()),
            &[key],
        )?;
        key = unscaled(sweep, key, &mut scale);
    }
    let scale = as_attribute(sweep.fact(query).dtype(), scale)
        .filter(|scale| scale.is_normal() && *scale > 0.0)?;

    let mut operands = four_axes(sweep, [query, key, value], &shape, &scores)?;
    operands.extend(combined_mask(sweep, &scores.masks)?);
    let attended = sweep.add(Op::Attention(Attention { scale, nan_to_zero }), &operands)?;
    sweep.reshape(attended, &shape)
}

/// The operand of a softmax along the last axis, and whether NaNs in its result are then replaced
/// by 0.
fn under_softmax(sweep: &Sweep<'_, '_>, weights: ValueId) -> Option<(ValueId, bool)> {
    let (softmax, is_guarded) = match sweep.definition(weights)? {
        (Op::Where, &[is_nan, zero, softmax]) => {
            let is_guard =
                sweep.as_unary(is_nan, UnaryOp::IsNan)? == softmax && sweep.uniform(zero)? == 0.0;
            let is_private = sweep.reader_count(is_nan) <= 1 && sweep.reader_count(softmax) <= 2;
            (is_guard && is_private && sweep.same_type(softmax, weights))
                .then_some((softmax, true))?
        }
        _ => (weights, false),
    };
    let (Op::Softmax { axis }, &[logits]) = sweep.definition(softmax)? else {
        return None;
    };
    let rank = sweep.fact(logits).rank()?;
    (resolve_axis(*axis, rank) == Ok(rank - 1) && sweep.reader_count(weights) <= 1)
        .then_some((logits, is_guarded))
}

fn scores(sweep: &Sweep<'_, '_>, value: ValueId, reach: usize) -> Option<Scores> {
    let reach = reach
        .checked_sub(1)
        .filter(|_| sweep.reader_count(value) <= 1)?;
    let shape = sweep.fact(value).shape()?;
    let masked = |inner: ValueId, mask: Mask| {
        let mut scores = scores(sweep, inner, reach)?;
        let is_regrouped_between =
            scores.is_regrouped && scores.masked_shape.as_deref().is_some_and(|at| at != shape);
        let regroups_and_grows = scores.is_regrouped && !sweep.same_type(inner, value);
        scores.masks.push(mask);
        scores.masked_shape = Some(shape.to_vec());
        (!is_regrouped_between && !regroups_and_grows).then_some(scores)
    };
    if let Some((inner, factor)) = sweep.as_scaled(value) {
        let scores = scores(sweep, inner, reach).filter(|scores| scores.masks.is_empty())?;
        return Some(Scores {
            scale: scores.scale * factor,
            ..scores
        });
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
            either([a, b], |inner, mask| masked(inner, Mask::Added(mask)))
        }
        (Op::Where, &[condition, a, b]) => either([a, b], |inner, fill| {
            sweep.uniform(fill).filter(|&fill| fill <= ABSORBING)?;
            masked(
                inner,
                Mask::Chosen([condition, a, b], if inner == a { 1 } else { 2 }),
            )
        }),
        (Op::Reshape { .. }, &[inner, _]) => {
            regrouped(sweep, scores(sweep, inner, reach)?, inner, value)
        }
        _ => None,
    }
}

/// The scores after a reshape, if that leaves each matrix whole and no mask has enlarged them
/// before.
fn regrouped(graph: &Graph, scores: Scores, before: ValueId, after: ValueId) -> Option<Scores> {
    let matrix = |value| graph.fact(value).shape()?.last_chunk::<2>();
    let has_grown = !scores.is_regrouped && !graph.same_type(before, scores.product);
    (matrix(before)? == matrix(after)? && !has_grown).then_some(Scores {
        is_regrouped: true,
        ..scores
    })
}

fn unscaled(graph: &Graph, x: ValueId, scale: &mut f64) -> ValueId {
    let (inner, factor) = graph.as_scaled(x).unwrap_or((x, 1.0));
    *scale *= factor;
    inner
}

/// Query, key and value, broadcast as the products would have, with two leading axes under which
/// the masks apply.
fn four_axes(
    sweep: &mut Sweep<'_, '_>,
    operands: [ValueId; 3],
    result: &[Dim],
    scores: &Scores,
) -> Option<Vec<ValueId>> {
    let [query, key, value] = operands.map(|operand| sweep.shape_of(operand));
    let (query, key, value) = (query?, key?, value?);
    let (leading, [queries, _]) = result.split_last_chunk()?;
    let rows = leading.len();
    // With equal counts no mask can add keys, or the second product would fail.
    if key[rows] != value[rows] {
        return None;
    }
    let frame = match (&scores.masked_shape, leading) {
        _ if scores.is_regrouped && !sweep.fact(scores.product).shape()?.starts_with(leading) => {
            return None;
        }
        (Some(masked), _) if scores.is_regrouped => {
            let (own, _) = masked.split_last_chunk::<2>()?;
            (own.iter().product::<Dim>() == leading.iter().product()).then(|| own.to_vec())?
        }
        // Heads that were merged into the batch are best taken apart again, so that both reshapes
        // go.
        (None, [_]) => merged_heads(sweep, operands[0], &[leading, &query[rows..]].concat())
            .unwrap_or(leading.to_vec()),
        _ => leading.to_vec(),
    };
    let frame = [
        &vec![Dim::from(1); 2usize.checked_sub(frame.len())?],
        &frame[..],
    ]
    .concat();
    let shares_one_head = frame == leading && key[1].is(1) && value[1].is(1);

    let matrices = [
        [queries, &query[rows + 1]],
        [&key[rows], &key[rows + 1]],
        [&value[rows], &value[rows + 1]],
    ];
    let lift = |(position, (x, matrix)): (usize, (ValueId, [&Dim; 2]))| {
        let mut shapes =
            [leading, &frame].map(|outer| outer.iter().chain(matrix).cloned().collect::<Vec<_>>());
        if shares_one_head && position > 0 {
            shapes.iter_mut().for_each(|shape| shape[1] = 1.into());
        }
        let broadcast = sweep.expand(x, &shapes[0])?;
        sweep.reshape(broadcast, &shapes[1])
    };
    operands
        .into_iter()
        .zip(matrices)
        .enumerate()
        .map(lift)
        .collect()
}

/// The batch and the heads, if `query` has this shape by merging them.
fn merged_heads(graph: &Graph, query: ValueId, shape: &[Dim]) -> Option<Vec<Dim>> {
    let before = graph.source(query, Op::only_reshapes)?;
    let [batch, heads, matrix @ ..] = graph.fact(before).shape()? else {
        return None;
    };
    (matrix == &shape[1..] && batch * heads == shape[0]).then(|| vec![batch.clone(), heads.clone()])
}

/// One additive mask for all of them; the inner `None` is for no mask.
fn combined_mask(sweep: &mut Sweep<'_, '_>, masks: &[Mask]) -> Option<Option<ValueId>> {
    masks.iter().try_fold(None, |earlier, mask| {
        let combined = match (mask, earlier) {
            (&Mask::Added(mask), None) => mask,
            (&Mask::Added(mask), Some(earlier)) => sweep.binary(BinaryOp::Add, earlier, mask)?,
            (&Mask::Chosen(mut operands, position), _) => {
                let zero = Tensor::zeros(sweep.fact(operands[position]).dtype(), &[]).ok()?;
                operands[position] = earlier.or_else(|| sweep.add_constant(zero))?;
                sweep.add(Op::Where, &operands)?
            }
        };
        Some(Some(combined))
    })
}

/// Takes keys and values as they were before each head was repeated for its group.
pub fn unrepeated_heads(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let (Op::Attention(_), [_, key, value, ..]) = (node.op, node.operands) else {
        return None;
    };
    let (key, value) = (
        before_repeating(sweep, *key)?,
        before_repeating(sweep, *value)?,
    );
    if key.1[1] != value.1[1] {
        return None;
    }
    let mut operands = node.operands.to_vec();
    operands[1] = sweep.reshape(key.0, &key.1)?;
    operands[2] = sweep.reshape(value.0, &value.1)?;
    sweep.add(node.op.clone(), &operands)
}

/// The heads that `x` repeats, and their shape on four axes.
fn before_repeating(graph: &Graph, x: ValueId) -> Option<(ValueId, [Dim; 4])> {
    let [batch, heads, rows, depth] = graph.fact(x).shape()? else {
        return None;
    };
    let repeated = graph.source(x, Op::only_reshapes).unwrap_or(x);
    let single = graph.source(repeated, |op| *op == Op::Expand)?;
    let one = Dim::from(1);
    let (before, after) = (graph.fact(single).shape()?, graph.fact(repeated).shape()?);
    let own = if let [_, own, _, _, _] = before {
        own
    } else {
        &one
    };
    let group = after.get(after.len().checked_sub(3)?)?;
    let has_shape = |shape: &[Dim], group: &Dim| {
        shape.iter().eq([batch, own, group, rows, depth])
            || (own.is(1) && shape.iter().eq([batch, group, rows, depth]))
    };
    let is_repeat = has_shape(before, &one) && has_shape(after, group) && own * group == *heads;
    (is_repeat && heads.fixed() > Some(0))
        .then(|| (single, [batch, own, rows, depth].map(Dim::clone)))
}

/// Leaves broadcasting the mask to the operator, and drops a mask of zeros.
pub fn smaller_mask(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let (Op::Attention(_), &[query, key, value, mask]) = (node.op, node.operands) else {
        return None;
    };
    let operands = [query, key, value, sweep.unexpanded(mask)];
    sweep.add(
        node.op.clone(),
        &operands[..if sweep.uniform(mask) == Some(0.0) {
            3
        } else {
            4
        }],
    )
}
