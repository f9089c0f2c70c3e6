//! Non-maximum suppression. From the best box down, each is compared with all that were kept, a
//! vector of them at a time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::OnceLock;

use tindra_backend::{Error, Result, Run};
use tindra_interpreter::shared::{Budget, NodeContext, Scratch};
use tindra_ir::{DType, Tensor};

use super::DirectCall;
use crate::kernels::number::Number;
use crate::kernels::sort::{Entry, sort};
use crate::simd::{Vector, dispatch};

/// Up to so many candidates come from a heap, which orders only those that are looked at.
const LARGEST_HEAP: usize = 32 << 10;

/// The most work that a class may take, if each is to be a piece. It is in elements of a simple
/// pass.
const LARGEST_PIECE: usize = 1 << 20;

/// The classes whose results are held at once, if each is a piece.
const WAVE: usize = 256;

/// One call's operands. A *row* of the scores is one class in one image.
struct Suppression<'a> {
    boxes: &'a [[f32; 4]],
    scores: &'a [f32],
    classes: usize,
    box_count: usize,
    most: usize,
    overlap: f32,
    threshold: Option<f64>,
    centred: bool,
}

/// Takes the operands of the IR's operator, which have passed its type rule.
pub fn suppress(direct: &DirectCall<'_>, operands: &[&Tensor], centred: bool) -> Result<Tensor> {
    let DirectCall { call, cx } = direct;
    let [boxes, scores, most, overlap, ..] = operands else {
        unreachable!("the type rule demands four operands");
    };
    let box_count = scores.shape()[2];
    let threshold = operands
        .get(4)
        .map(|threshold| threshold.to_floats())
        .transpose()?;
    let problem = Suppression {
        boxes: boxes.as_slice()?.as_chunks().0,
        scores: scores.as_slice()?,
        classes: scores.shape()[1],
        box_count,
        most: most.to_ints()?[0].clamp(0, box_count as i64) as usize,
        overlap: overlap.as_slice()?[0],
        threshold: threshold.map(|threshold| threshold[0]),
        centred,
    };
    if box_count as u64 >= u64::HALF {
        return Err(Error::invalid(format!("{box_count} boxes are too many")));
    }

    let mut selected = Tensor::zeros(DType::I64, &[0, 3])?;
    let mut append = |row: usize, kept: &[u32]| -> Result<()> {
        for &index in kept {
            cx.tick(8)?;
            let count = selected.shape()[0];
            cx.grow(&mut selected, &[count + 1, 3])?;
            let entry = [row / problem.classes, row % problem.classes, index as usize];
            selected.as_mut_slice()?[3 * count..].copy_from_slice(&entry.map(|x| x as i64));
        }
        Ok(())
    };
    let rows = scores.len().checked_div(box_count).unwrap_or(0);
    let worst_cost = box_count.saturating_mul(32 + problem.most / 16);
    if rows == 1 || worst_cost > LARGEST_PIECE {
        for row in 0..rows {
            append(row, &problem.select(direct, row)?)?;
        }
        return Ok(selected);
    }

    // Each class is short enough to be done without giving way, and needs little memory.
    for first in (0..rows).step_by(WAVE) {
        let outcomes = vec![OnceLock::new(); WAVE.min(rows - first)];
        let select = |index: usize, lane: usize| {
            let run = Run::default();
            let budget = Budget::new(usize::MAX);
            let alone = DirectCall {
                call: call.alone(lane, &run),
                cx: &NodeContext::new(usize::MAX, run, &budget),
            };
            outcomes[index].get_or_init(|| problem.select(&alone, first + index));
        };
        // SAFETY: each class writes only its own outcome.
        unsafe {
            call.for_ranges(outcomes.len(), worst_cost, |indices, lane| {
                indices.for_each(|index| select(index, lane));
            })?;
        }
        for (index, outcome) in outcomes.into_iter().enumerate() {
            append(
                first + index,
                &outcome.into_inner().expect("each class has run")?,
            )?;
        }
    }
    Ok(selected)
}

impl Suppression<'_> {
    /// The boxes that are kept in one row, from the best down.
    fn select(&self, direct: &DirectCall<'_>, row: usize) -> Result<Vec<u32>> {
        let DirectCall { call, cx } = direct;
        let scores = &self.scores[row * self.box_count..][..self.box_count];
        let mut candidates = cx.scratch_with_capacity(self.box_count)?;
        for (block, scores) in scores.chunks(1024).enumerate() {
            cx.tick(scores.len() / 2)?;
            for (k, &score) in scores.iter().enumerate() {
                if self.threshold.is_none_or(|least| f64::from(score) > least) {
                    candidates.push(u64::new(score.rank() ^ u64::HALF, block * 1024 + k));
                }
            }
        }

        let count = candidates.len();
        if count <= LARGEST_HEAP {
            let mut heap: BinaryHeap<_> = candidates.iter().copied().map(Reverse).collect();
            return self.keep_best(direct, row, count, &mut || heap.pop().map(|entry| entry.0));
        }
        let mut spare = cx.scratch(count, |_| 0)?;
        let mut sorted = sort(call, &mut candidates, &mut spare)?.iter().copied();
        self.keep_best(direct, row, count, &mut || sorted.next())
    }

    /// Keeps each candidate that no better one overlaps too much.
    fn keep_best(
        &self,
        direct: &DirectCall<'_>,
        row: usize,
        count: usize,
        next: &mut dyn FnMut() -> Option<u64>,
    ) -> Result<Vec<u32>> {
        let DirectCall { call, cx } = direct;
        let boxes = &self.boxes[row / self.classes * self.box_count..];
        let most = self.most.min(count);
        let list = || cx.scratch_with_capacity(most);
        let mut kept = [list()?, list()?, list()?, list()?, list()?];
        let mut indices = Vec::new();
        while indices.len() < most
            && let Some(candidate) = next()
        {
            cx.tick(16 + indices.len() / 8)?;
            let own = self.rectangle(boxes[candidate.index()]);
            let (better, overlap) = (&kept, self.overlap);
            // SAFETY: the lists are equally long.
            if !unsafe { dispatch!(call.isa, is_suppressed(own, better, overlap)) } {
                kept.iter_mut()
                    .zip(own)
                    .for_each(|(list, number)| list.push(number));
                indices.push(candidate.index() as u32);
            }
        }
        Ok(indices)
    }

    /// A box's start and end along one axis, then along the other, and then its area.
    fn rectangle(&self, numbers: [f32; 4]) -> [f32; 5] {
        let [(top, bottom), (left, right)] = [0, 1].map(|axis| {
            let (first, second) = (numbers[axis], numbers[axis + 2]);
            if self.centred {
                (first - second / 2.0, first + second / 2.0)
            } else {
                (first.min(second), first.max(second))
            }
        });
        let area = (bottom - top).max(0.0) * (right - left).max(0.0);
        // A box without area shares none, as a point does. That leaves the vector code no NaN.
        if area > 0.0 {
            [top, bottom, left, right, area]
        } else {
            [0.0; 5]
        }
    }
}

/// Whether the intersection over union of `own` and any kept box is above `overlap`. The five lists
/// must be equally long.
#[inline(always)]
unsafe fn is_suppressed<V: Vector>(
    own: [f32; 5],
    kept: &[Scratch<'_, f32>; 5],
    overlap: f32,
) -> bool {
    let zero = V::zero();
    let count = kept[0].len();
    for at in (0..count).step_by(V::LANES) {
        let mut other = [zero; 5];
        for k in 0..5 {
            other[k] = V::load_up_to(kept[k].as_ptr().add(at), count - at);
        }
        let height = other[1].at_most(V::splat(own[1])) - other[0].at_least(V::splat(own[0]));
        let width = other[3].at_most(V::splat(own[3])) - other[2].at_least(V::splat(own[2]));
        let shared = height.at_least(zero) * width.at_least(zero);
        let ratio = shared / (V::splat(own[4]) + other[4] - shared);
        let is_above = V::splat(overlap).less(ratio.and(zero.less(shared)));
        if is_above.and(V::first_lanes(count - at)).sum_i32() != 0 {
            return true;
        }
    }
    false
}
