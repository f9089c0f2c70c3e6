//! The operators that compare elements to choose among them. Those whose results' sizes depend on
//! the data allocate the results themselves, and may be handed empty operands.

use std::cmp::Ordering;

use tindra_backend::Result;
use tindra_ir::op::resolve_axis;
use tindra_ir::{DType, Op, Tensor};

use crate::context::{Context, scratch};
use crate::dispatch::on_tensors;
use crate::element::{Input, Output};
use crate::walk::{Around, coordinates};

/// A total order in which NaN is greatest.
fn compare(x: Input<'_>, i: usize, j: usize) -> Ordering {
    if !x.dtype.is_float() {
        return x.int(i).cmp(&x.int(j));
    }
    let (a, b) = (x.float(i), x.float(j));
    a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
}

pub fn arg_extreme(
    axis: i64,
    greatest: bool,
    last: bool,
    x: Input<'_>,
    y: &mut Output<'_>,
) -> Result<()> {
    let around = Around::new(x.shape, axis)?;
    ensure!(around.size > 0, "axis {axis} is empty");
    for line in 0..around.lines() {
        let better = |best: usize, next: usize| {
            let (i, j) = (around.at(line, next), around.at(line, best));
            let order = if greatest || x.float(i).is_nan() || x.float(j).is_nan() {
                compare(x, i, j)
            } else {
                compare(x, j, i)
            };
            if order.is_gt() || (last && order.is_eq()) {
                next
            } else {
                best
            }
        };
        y.set_int(line, (1..around.size).fold(0, better) as i128);
    }
    Ok(())
}

pub fn top_k(axis: i64, greatest: bool, x: Input<'_>, results: &mut [Output<'_>]) -> Result<()> {
    let (from, to) = (
        Around::new(x.shape, axis)?,
        Around::new(&results[0].shape, axis)?,
    );
    for line in 0..from.lines() {
        let order = |&a: &usize, &b: &usize| {
            let ascending = compare(x, from.at(line, a), from.at(line, b));
            if greatest {
                ascending.reverse()
            } else {
                ascending
            }
            .then(a.cmp(&b))
        };
        let mut positions = scratch(from.size, |position| position)?;
        positions.select_nth_unstable_by(to.size - 1, order);
        positions[..to.size].sort_unstable_by(order);
        for (index, position) in to.line(line).zip(positions) {
            results[0].set_bits(index, x.bits(from.at(line, position)));
            results[1].set_int(index, position as i128);
        }
    }
    Ok(())
}

pub fn unique(cx: &Context<'_>, axis: i64, sorted: bool, x: Input<'_>) -> Result<Vec<Tensor>> {
    let around = Around::new(x.shape, axis)?;
    cx.check_size(
        x.shape[resolve_axis(axis, x.shape.len())?].saturating_mul(size_of::<i64>()),
        "the indices",
    )?;
    let order = |&a: &usize, &b: &usize| {
        let mut orders =
            (0..around.lines()).map(|line| compare(x, around.at(line, a), around.at(line, b)));
        orders
            .find(|order| order.is_ne())
            .unwrap_or(Ordering::Equal)
    };
    let mut positions = scratch(around.size, |position| position)?;
    positions.sort_unstable_by(|a, b| order(a, b).then(a.cmp(b)));
    let mut groups: Vec<&[usize]> = positions.chunk_by(|a, b| order(a, b).is_eq()).collect();
    if !sorted {
        groups.sort_unstable_by_key(|group| group[0]);
    }
    let mut inverse = scratch(around.size, |_| 0)?;
    for (number, group) in (0i64..).zip(&groups) {
        group
            .iter()
            .for_each(|&position| inverse[position] = number);
    }
    let firsts = Tensor::vector(scratch(groups.len(), |k| groups[k][0] as i64)?);
    let mut results = on_tensors(cx, &Op::Gather { axis }, &[x.tensor, &firsts])?;
    results.extend([
        firsts,
        Tensor::vector(inverse),
        Tensor::vector(scratch(groups.len(), |k| groups[k].len() as i64)?),
    ]);
    Ok(results)
}

pub fn non_zero(cx: &Context<'_>, x: Input<'_>) -> Result<Tensor> {
    let found = (0..x.len()).filter(|&index| x.float(index) != 0.0);
    let count = found.clone().count();
    let mut result = cx.zeros(DType::I64, &[x.shape.len(), count])?;
    let rows = result.as_mut_slice::<i64>()?;
    for (column, index) in found.enumerate() {
        coordinates(index, x.shape)
            .into_iter()
            .enumerate()
            .for_each(|(axis, at)| rows[axis * count + column] = at as i64);
    }
    Ok(result)
}

/// The intersection over union of two boxes, each a pair of intervals. In `f32`, as thresholds are.
fn overlap(a: [(f32, f32); 2], b: [(f32, f32); 2]) -> f32 {
    let area = |sides: [(f32, f32); 2]| {
        sides
            .iter()
            .map(|(low, high)| (high - low).max(0.0))
            .product::<f32>()
    };
    let shared = area([0, 1].map(|k| (a[k].0.max(b[k].0), a[k].1.min(b[k].1))));
    if shared > 0.0 {
        shared / (area(a) + area(b) - shared)
    } else {
        0.0
    }
}

pub fn non_max_suppression(
    cx: &Context<'_>,
    centred: bool,
    operands: &[Input<'_>],
) -> Result<Tensor> {
    let (boxes, scores, most, limit) = (
        operands[0],
        operands[1],
        operands[2].int(0),
        operands[3].float(0) as f32,
    );
    let (classes, count) = (scores.shape[1], scores.shape[2]);
    let sides = |index: usize| {
        [0, 1].map(
            |axis| match [axis, axis + 2].map(|k| boxes.float(index * 4 + k) as f32) {
                [centre, length] if centred => (centre - length / 2.0, centre + length / 2.0),
                [a, b] => (a.min(b), a.max(b)),
            },
        )
    };
    let mut selected = Vec::new();
    for row in 0..scores.len().checked_div(count).unwrap_or(0) {
        let passes = |&k: &usize| {
            operands
                .get(4)
                .is_none_or(|least| scores.float(row * count + k) > least.float(0))
        };
        let mut candidates: Vec<usize> = (0..count).filter(passes).collect();
        candidates.sort_by(|a, b| compare(scores, row * count + b, row * count + a));
        let mut kept = Vec::new();
        for candidate in candidates {
            if kept.len() as i128 >= most {
                break;
            }
            cx.checkpoint()?;
            let own = sides(row / classes * count + candidate);
            if !kept.iter().any(|&other| overlap(own, other) > limit) {
                kept.push(own);
                selected
                    .extend([row / classes, row % classes, candidate].map(|index| index as i64));
            }
        }
        cx.check_size(size_of_val(selected.as_slice()), "the selection")?;
    }
    Ok(Tensor::from_vec(&[selected.len() / 3, 3], selected)?)
}
