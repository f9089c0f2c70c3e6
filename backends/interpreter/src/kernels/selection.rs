//! The operators that compare elements to choose among them. Those whose results' sizes depend on
//! the data allocate the results themselves, and may be handed empty operands.

use std::cmp::Ordering;

use tindra_backend::Result;
use tindra_ir::op::family::Selection;
use tindra_ir::{DType, Op, Tensor};

use super::KernelCall;
use crate::context::scratch;
use crate::dispatch::on_tensors;
use crate::element::{Input, Output};
use crate::walk::{AxisView, coordinates};

pub fn run(call: &KernelCall<'_>, op: Selection) -> Result<Vec<Tensor>> {
    match op {
        Selection::ArgExtreme {
            axis,
            greatest,
            last,
        } => call.fill(|y| arg_extreme(axis, greatest, last, call.required(), y)),
        Selection::TopK { axis, greatest } => {
            call.fill_all(|results| top_k(axis, greatest, call.required(), results))
        }
        Selection::Unique { axis, sorted } => unique(call, axis, sorted),
        Selection::NonZero => Ok(vec![non_zero(call)?]),
        Selection::NonMaxSuppression { centred } => Ok(vec![non_max_suppression(call, centred)?]),
    }
}

/// Compares the elements at two offsets, by a total order in which NaN is greatest.
fn compare(x: Input<'_>, i: usize, j: usize) -> Ordering {
    if !x.dtype.is_float() {
        return x.int(i).cmp(&x.int(j));
    }
    let a = x.float(i);
    let b = x.float(j);
    a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
}

fn arg_extreme(
    axis: i64,
    greatest: bool,
    last: bool,
    [x]: [Input<'_>; 1],
    y: &mut Output<'_>,
) -> Result<()> {
    let view = AxisView::new(x.shape, axis)?;
    ensure!(view.size > 0, "axis {axis} is empty");
    for line in 0..view.lines() {
        let mut best = 0;
        for candidate in 1..view.size {
            let new = view.at(line, candidate);
            let old = view.at(line, best);
            // A NaN wins even where the least is sought.
            let order = if greatest || x.float(new).is_nan() || x.float(old).is_nan() {
                compare(x, new, old)
            } else {
                compare(x, old, new)
            };
            if order.is_gt() || (last && order.is_eq()) {
                best = candidate;
            }
        }
        y.set_int(line, best as i128);
    }
    Ok(())
}

fn top_k(axis: i64, greatest: bool, [x]: [Input<'_>; 1], results: &mut [Output<'_>]) -> Result<()> {
    let [values, indices] = results else {
        unreachable!("the type rule gives two results");
    };
    let from = AxisView::new(x.shape, axis)?;
    let to = AxisView::new(&values.shape, axis)?;
    let k = to.size;
    for line in 0..from.lines() {
        let order = |&a: &usize, &b: &usize| {
            let mut by_value = compare(x, from.at(line, a), from.at(line, b));
            if greatest {
                by_value = by_value.reverse();
            }
            by_value.then(a.cmp(&b))
        };
        let mut positions = scratch(from.size, |position| position)?;
        positions.select_nth_unstable_by(k - 1, order);
        positions[..k].sort_unstable_by(order);
        for (index, position) in to.line(line).zip(positions) {
            values.set_bits(index, x.bits(from.at(line, position)));
            indices.set_int(index, position as i128);
        }
    }
    Ok(())
}

fn unique(call: &KernelCall<'_>, axis: i64, sorted: bool) -> Result<Vec<Tensor>> {
    let [x] = call.required();
    let view = AxisView::new(x.shape, axis)?;
    let index_bytes = view.size.saturating_mul(size_of::<i64>());
    call.cx.check_size(index_bytes, "the indices")?;

    // Sort the slices lexicographically, so that equal ones form a group.
    let order = |&a: &usize, &b: &usize| {
        (0..view.lines())
            .map(|line| compare(x, view.at(line, a), view.at(line, b)))
            .find(|order| order.is_ne())
            .unwrap_or(Ordering::Equal)
    };
    let mut positions = scratch(view.size, |position| position)?;
    positions.sort_unstable_by(|a, b| order(a, b).then(a.cmp(b)));
    let mut groups: Vec<&[usize]> = positions.chunk_by(|a, b| order(a, b).is_eq()).collect();
    if !sorted {
        groups.sort_unstable_by_key(|group| group[0]);
    }

    let mut inverse = scratch(view.size, |_| 0)?;
    for (number, &group) in (0i64..).zip(&groups) {
        for &position in group {
            inverse[position] = number;
        }
    }
    let firsts = Tensor::vector(scratch(groups.len(), |k| groups[k][0] as i64)?);
    let mut results = on_tensors(call.cx, &Op::Gather { axis }, &[x.tensor, &firsts])?;
    let counts = scratch(groups.len(), |k| groups[k].len() as i64)?;
    results.extend([firsts, Tensor::vector(inverse), Tensor::vector(counts)]);
    Ok(results)
}

fn non_zero(call: &KernelCall<'_>) -> Result<Tensor> {
    let [x] = call.required();
    let found = (0..x.len()).filter(|&index| x.float(index) != 0.0);
    let count = found.clone().count();
    let mut result = call.cx.zeros(DType::I64, &[x.shape.len(), count])?;
    let rows = result.as_mut_slice::<i64>()?;
    for (column, index) in found.enumerate() {
        for (axis, coordinate) in coordinates(index, x.shape).into_iter().enumerate() {
            rows[axis * count + column] = coordinate as i64;
        }
    }
    Ok(result)
}

/// A box, as its `(low, high)` along each axis. In `f32`, as thresholds are.
type Rectangle = [(f32, f32); 2];

fn read_box(boxes: Input<'_>, index: usize, centred: bool) -> Rectangle {
    [0, 1].map(|axis| {
        let first = boxes.float(index * 4 + axis) as f32;
        let second = boxes.float(index * 4 + axis + 2) as f32;
        if centred {
            (first - second / 2.0, first + second / 2.0)
        } else {
            (first.min(second), first.max(second))
        }
    })
}

fn intersection_over_union(a: Rectangle, b: Rectangle) -> f32 {
    let length = |(low, high): (f32, f32)| (high - low).max(0.0);
    let area = |sides: Rectangle| length(sides[0]) * length(sides[1]);
    let shared = area([0, 1].map(|k| (a[k].0.max(b[k].0), a[k].1.min(b[k].1))));
    if shared > 0.0 {
        shared / (area(a) + area(b) - shared)
    } else {
        0.0
    }
}

fn non_max_suppression(call: &KernelCall<'_>, centred: bool) -> Result<Tensor> {
    let [boxes, scores, most, overlap] = call.required();
    let threshold = call.optional(4).map(|threshold| threshold.float(0));
    let most = most.int(0);
    let overlap = overlap.float(0) as f32;
    let classes = scores.shape[1];
    let box_count = scores.shape[2];
    let mut selected = Vec::new();
    // A row of the scores is one class in one image.
    for row in 0..scores.len().checked_div(box_count).unwrap_or(0) {
        let image = row / classes;
        let class = row % classes;
        let first_score = row * box_count;
        let passes =
            |&k: &usize| threshold.is_none_or(|least| scores.float(first_score + k) > least);
        let mut candidates: Vec<usize> = (0..box_count).filter(passes).collect();
        candidates.sort_by(|a, b| compare(scores, first_score + b, first_score + a));

        // From the best down, keep each box that no kept one overlaps too much.
        let mut kept = Vec::new();
        for candidate in candidates {
            if kept.len() as i128 >= most {
                break;
            }
            call.cx.checkpoint()?;
            let own = read_box(boxes, image * box_count + candidate, centred);
            let suppresses = |&better: &Rectangle| intersection_over_union(own, better) > overlap;
            if !kept.iter().any(suppresses) {
                kept.push(own);
                selected.extend([image, class, candidate].map(|index| index as i64));
            }
        }
        call.cx
            .check_size(size_of_val(selected.as_slice()), "the selection")?;
    }
    Ok(Tensor::from_vec(&[selected.len() / 3, 3], selected)?)
}
