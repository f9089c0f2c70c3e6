//! The operators that compare elements to choose among them. Those whose results' sizes depend on
//! the data allocate the results themselves, and may be handed empty operands.

use std::cmp::Ordering;

use tindra_backend::Result;
use tindra_ir::op::family::Selection;
use tindra_ir::{DType, Op, Tensor};

use super::KernelCall;
use super::sort::sort;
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
        y.cx.tick(1)?;
        let mut best = 0;
        for candidate in 1..view.size {
            y.cx.tick(4)?;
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
    let cx = values.cx;
    for line in 0..from.lines() {
        let mut positions = cx.scratch(from.size, |position| position)?;
        sort(cx, &mut positions, 4, |a, b| {
            let order = compare(x, from.at(line, a), from.at(line, b));
            Ok(if greatest { order.reverse() } else { order })
        })?;
        for (index, &position) in to.line(line).zip(positions.iter()) {
            cx.tick(4)?;
            values.set_bits(index, x.bits(from.at(line, position)));
            indices.set_int(index, position as i128);
        }
    }
    Ok(())
}

fn unique(call: &KernelCall<'_>, axis: i64, sorted: bool) -> Result<Vec<Tensor>> {
    let [x] = call.required();
    let view = AxisView::new(x.shape, axis)?;
    let cx = call.cx;
    let index_bytes = view.size.saturating_mul(size_of::<i64>());
    cx.check_size(index_bytes, "the indices")?;

    // Sort the slices lexicographically, so that equal ones form a group.
    let order = |a: usize, b: usize| {
        for line in 0..view.lines() {
            cx.tick(4)?;
            let order = compare(x, view.at(line, a), view.at(line, b));
            if order.is_ne() {
                return Ok(order);
            }
        }
        Ok(Ordering::Equal)
    };
    let mut positions = cx.scratch(view.size, |position| position)?;
    sort(cx, &mut positions, 1, order)?;

    // List where each group starts among the sorted slices, and where the last ends.
    let mut starts = cx.scratch_with_capacity(view.size + 1)?;
    for k in 0..view.size {
        cx.tick(1)?;
        if k == 0 || order(positions[k - 1], positions[k])?.is_ne() {
            starts.push(k);
        }
    }
    let mut groups = cx.scratch(starts.len(), |group| group)?;
    starts.push(view.size);
    let members = |group: usize| &positions[starts[group]..starts[group + 1]];
    if !sorted {
        sort(cx, &mut groups, 2, |a, b| {
            Ok(members(a)[0].cmp(&members(b)[0]))
        })?;
    }

    let mut firsts = cx.zeros(DType::I64, &[groups.len()])?;
    let mut inverse = cx.zeros(DType::I64, &[view.size])?;
    let mut counts = cx.zeros(DType::I64, &[groups.len()])?;
    let first_of = firsts.as_mut_slice()?;
    let group_of = inverse.as_mut_slice()?;
    let count_of = counts.as_mut_slice()?;
    for (number, &group) in groups.iter().enumerate() {
        first_of[number] = members(group)[0] as i64;
        count_of[number] = members(group).len() as i64;
        for &position in members(group) {
            cx.tick(4)?;
            group_of[position] = number as i64;
        }
    }
    let mut results = on_tensors(cx, &Op::Gather { axis }, &[x.tensor, &firsts])?;
    results.extend([firsts, inverse, counts]);
    Ok(results)
}

fn non_zero(call: &KernelCall<'_>) -> Result<Tensor> {
    let [x] = call.required();
    let mut count = 0;
    for index in 0..x.len() {
        call.cx.tick(1)?;
        count += usize::from(x.float(index) != 0.0);
    }
    let mut result = call.cx.zeros(DType::I64, &[x.shape.len(), count])?;
    let rows = result.as_mut_slice::<i64>()?;
    let mut column = 0;
    for index in 0..x.len() {
        call.cx.tick(8)?;
        if x.float(index) != 0.0 {
            for (axis, coordinate) in coordinates(index, x.shape).into_iter().enumerate() {
                rows[axis * count + column] = coordinate as i64;
            }
            column += 1;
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
    let cx = call.cx;
    let mut selected = Tensor::zeros(DType::I64, &[0, 3])?;
    // A row of the scores is one class in one image.
    for row in 0..scores.len().checked_div(box_count).unwrap_or(0) {
        let image = row / classes;
        let class = row % classes;
        let first_score = row * box_count;
        let mut candidates = cx.scratch_with_capacity(box_count)?;
        for k in 0..box_count {
            cx.tick(2)?;
            if threshold.is_none_or(|least| scores.float(first_score + k) > least) {
                candidates.push(k);
            }
        }
        sort(cx, &mut candidates, 2, |a, b| {
            Ok(compare(scores, first_score + b, first_score + a))
        })?;

        // From the best down, keep each box that no kept one overlaps too much.
        let mut kept = cx.scratch_with_capacity(candidates.len())?;
        'candidates: for &candidate in candidates.iter() {
            if kept.len() as i128 >= most {
                break;
            }
            cx.tick(16)?;
            let own = read_box(boxes, image * box_count + candidate, centred);
            for &better in kept.iter() {
                cx.tick(2)?;
                if intersection_over_union(own, better) > overlap {
                    continue 'candidates;
                }
            }
            kept.push(own);
            let count = selected.shape()[0];
            cx.grow(&mut selected, &[count + 1, 3])?;
            let entry = [image, class, candidate].map(|index| index as i64);
            selected.as_mut_slice()?[3 * count..].copy_from_slice(&entry);
        }
    }
    Ok(selected)
}
