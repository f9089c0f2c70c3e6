//! The operators that move elements by a pattern, whatever the elements are.

use super::checks::{
    axis_count, broadcast, elements_or_unknown, expect_shape, expect_single, list_length,
    may_be_vector, of_rank, ranked, required, same_dtype, tensor_type, unify,
};
use super::properties::Schema;
use super::resolve_axis;
use crate::error::{Result, ensure, invalid};
use crate::fact::MOST_TRACKED_ELEMENTS;
use crate::{DType, Dim, Fact, TensorType};

/// What a slice keeps of one axis: `count` elements from `start` on, `step` apart.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AxisSlice {
    /// The first index; meaningless if `count` is 0.
    pub start: Dim,
    /// The distance between indices; `None` if it is not known yet.
    pub step: Option<i64>,
    /// The size of the result's axis.
    pub count: Dim,
}

impl AxisSlice {
    fn new(size: &Dim, start: &Dim, end: &Dim, step: Option<i64>) -> Result<Self> {
        let Some(step) = step else {
            return Ok(Self {
                start: Dim::UNKNOWN,
                step,
                count: Dim::UNKNOWN,
            });
        };
        ensure!(step != 0, "a step is 0");
        let zero = Dim::from(0);
        let clamp = |index: &Dim, low: &Dim, high: &Dim| {
            let from_front = if zero.is_at_most(index) {
                index.clone()
            } else if index.is_below(&zero) {
                index + size
            } else {
                Dim::UNKNOWN
            };
            from_front.greater(low).lesser(high)
        };
        let (start, span) = if step > 0 {
            let start = clamp(start, &zero, size);
            (start.clone(), clamp(end, &zero, size) - start)
        } else {
            // The last element needs no clamp, so a reversed axis keeps the plain form of its size.
            let start = if start.is(-1) {
                size - 1
            } else {
                clamp(start, &zero, &(size - 1))
            };
            (start.clone(), start - clamp(end, &(-1).into(), &(size - 1)))
        };
        let span = span.greater(&zero);
        let stride = Dim::from(step.saturating_abs());
        // A symbolic quotient adds the divisor to the span when it is evaluated, which would
        // overflow for a huge step.
        let count = if span.is_at_most(&stride) {
            span.lesser(&1.into())
        } else {
            (span - 1).div_floor(&stride) + 1
        };
        Ok(Self {
            start,
            step: Some(step),
            count,
        })
    }
}

/// What an [`Op::Slice`](crate::Op::Slice) keeps of each axis of `shape`, given the operands after
/// the first. `None` if it is not known yet which axes are sliced. Fails if the lists do not suit
/// each other or the rank, or a step is 0.
pub fn resolve_slices(shape: &[Dim], bounds: &[&Fact]) -> Result<Option<Vec<AxisSlice>>> {
    let [starts, ends, rest @ ..] = bounds else {
        return Err(invalid!("a slice needs starts and ends"));
    };
    let mut lengths = Vec::new();
    for bound in bounds {
        let is_index = matches!(bound.dtype(), DType::I64 | DType::I32)
            && bound.rank().is_none_or(|rank| rank == 1);
        ensure!(
            is_index,
            "starts, ends, axes and steps must be integer vectors, not {}",
            bound.ty()
        );
        lengths.extend(bound.shape().and_then(|shape| shape[0].size()));
    }
    let Some(&length) = lengths.first() else {
        return Ok(None);
    };
    ensure!(
        lengths.iter().all(|&other| other == length),
        "starts, ends, axes and steps have lengths {lengths:?}"
    );
    ensure!(
        length <= shape.len(),
        "{length} axes are sliced, but the rank is {}",
        shape.len()
    );
    let axes = match rest.first().map(|axes| axes.ints()) {
        Some(Some(axes)) => super::resolve_axes(&axes, shape.len())?,
        Some(None) => return Ok(None),
        None => (0..length).collect(),
    };
    let starts = elements_or_unknown(starts, length);
    let ends = elements_or_unknown(ends, length);
    let steps = match rest.get(1) {
        Some(steps) => elements_or_unknown(steps, length),
        None => vec![1.into(); length],
    };

    let whole = |size: &Dim| AxisSlice {
        start: 0.into(),
        step: Some(1),
        count: size.clone(),
    };
    let mut slices: Vec<AxisSlice> = shape.iter().map(whole).collect();
    for (k, axis) in axes.into_iter().enumerate() {
        slices[axis] = AxisSlice::new(&shape[axis], &starts[k], &ends[k], steps[k].fixed())?;
    }
    Ok(Some(slices))
}

/// What lies beyond the ends of an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PadMode {
    /// One value.
    Constant,
    /// The outermost element.
    Edge,
    /// The elements mirrored about the outermost.
    Reflect,
    /// The elements from the other end.
    Wrap,
}

/// How many elements an [`Op::Pad`](crate::Op::Pad) adds before and after each of `rank` axes. A
/// negative number removes elements, before any are added. `None` if it is not known yet which axes
/// are padded. Fails if the lists do not suit each other or the rank.
pub fn resolve_pads(
    rank: usize,
    pads: &Fact,
    axes: Option<&Fact>,
) -> Result<Option<Vec<(Dim, Dim)>>> {
    let axes = match axes.map(Fact::ints) {
        Some(Some(axes)) => super::resolve_axes(&axes, rank)?,
        Some(None) => return Ok(None),
        None => (0..rank).collect(),
    };
    let count = 2 * axes.len();
    ensure!(
        may_be_vector(pads, count),
        "{} axes need {count} pads, not {}",
        axes.len(),
        pads.ty()
    );
    let pads = elements_or_unknown(pads, count);
    let mut resolved = vec![(Dim::from(0), Dim::from(0)); rank];
    for (k, &axis) in axes.iter().enumerate() {
        resolved[axis] = (pads[k].clone(), pads[k + axes.len()].clone());
    }
    Ok(Some(resolved))
}

/// The operators of this family.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Movement<'a> {
    Transpose(&'a [usize]),
    Expand,
    Slice,
    Concat { axis: i64 },
    Pad(PadMode),
    Tile,
}

impl Movement<'_> {
    pub(super) fn schema(self) -> Schema<'static> {
        match self {
            Self::Transpose(_) => Schema::new("Transpose", 1..=1),
            Self::Expand => Schema::new("Expand", 2..=2),
            Self::Slice => Schema::new("Slice", 3..=5),
            Self::Concat { .. } => Schema::new("Concat", 1..=usize::MAX),
            Self::Pad(_) => Schema::new("Pad", 3..=4),
            Self::Tile => Schema::new("Tile", 2..=2),
        }
    }

    pub(super) fn infer(self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        let [x] = required(operands);
        Ok(vec![match self {
            Self::Transpose(permutation) => transpose(x, permutation)?,
            Self::Expand => {
                let [x, shape] = required(operands);
                expand(x, shape)?
            }
            Self::Slice => slice(x, &operands[1..])?,
            Self::Concat { axis } => concat(operands, axis)?,
            Self::Pad(mode) => pad(mode, operands)?,
            Self::Tile => tile(required(operands))?,
        }])
    }
}

fn transpose(x: &Fact, permutation: &[usize]) -> Result<Fact> {
    if permutation.is_empty() {
        return Ok(tensor_type(x.dtype(), x.shape().map(|shape| shape.iter().rev())).into());
    }
    let rank = x.rank().unwrap_or(permutation.len());
    let mut sorted = permutation.to_vec();
    sorted.sort_unstable();
    ensure!(
        sorted.into_iter().eq(0..rank),
        "{permutation:?} is not a permutation of {rank} axes"
    );
    let size = |&axis: &usize| x.shape().map_or(Dim::UNKNOWN, |shape| shape[axis].clone());
    Ok(TensorType::new(x.dtype(), permutation.iter().map(size)).into())
}

pub fn expand(x: &Fact, target: &Fact) -> Result<Fact> {
    let (Some(x_shape), Some(rank)) = (x.shape(), list_length("the shape", target)?) else {
        return Ok(of_rank(x.dtype(), None));
    };
    if rank > MOST_TRACKED_ELEMENTS {
        return Ok(of_rank(x.dtype(), Some(rank)));
    }
    let target = elements_or_unknown(target, rank);
    ensure!(
        !target.iter().any(|size| size.is_below(&0.into())),
        "cannot expand to {target:?}"
    );
    let shape = broadcast(x_shape, &target)?;
    let count = shape.iter().product::<Dim>().size();
    let elements = match (x.elements(), count) {
        (Some(elements), Some(count @ ..=MOST_TRACKED_ELEMENTS)) => match elements.as_slice() {
            [single] => Some(vec![single.clone(); count]),
            _ => Some(elements),
        },
        _ => None,
    };
    Ok(Fact::with_elements(
        TensorType::new(x.dtype(), shape),
        elements,
    ))
}

fn slice(x: &Fact, bounds: &[&Fact]) -> Result<Fact> {
    let Some(shape) = x.shape() else {
        return Ok(of_rank(x.dtype(), None));
    };
    let Some(slices) = resolve_slices(shape, bounds)? else {
        return Ok(of_rank(x.dtype(), x.rank()));
    };
    let elements = sliced_elements(x, &slices);
    let ty = TensorType::new(x.dtype(), slices.into_iter().map(|slice| slice.count));
    Ok(Fact::with_elements(ty, elements))
}

/// The elements that a known slice keeps of a known vector, such as a shape.
fn sliced_elements(x: &Fact, slices: &[AxisSlice]) -> Option<Vec<Dim>> {
    let elements = x.elements()?;
    let [slice] = slices else {
        return None;
    };
    let start = slice.start.fixed()?;
    let step = slice.step?;
    (0..slice.count.fixed()?)
        .map(|i| elements.get((start + i * step) as usize).cloned())
        .collect()
}

fn concat(operands: &[&Fact], axis: i64) -> Result<Fact> {
    let dtype = same_dtype(operands)?;
    let Some(first) = operands.iter().find_map(|x| x.shape()) else {
        return Ok(of_rank(dtype, None));
    };
    let axis = resolve_axis(axis, first.len())?;
    let mut shape = first.to_vec();
    shape[axis] = 0.into();
    for operand in operands {
        let Some(own) = operand.shape() else {
            shape[axis] = Dim::UNKNOWN;
            continue;
        };
        ensure!(
            own.len() == first.len(),
            "cannot join {first:?} and {own:?}, whose ranks differ"
        );
        for (k, (size, own)) in shape.iter_mut().zip(own).enumerate() {
            *size = if k == axis {
                &*size + own
            } else {
                unify("the axes that are not joined", size, own)?
            };
        }
    }
    let elements = joined_elements(operands, &shape);
    Ok(Fact::with_elements(TensorType::new(dtype, shape), elements))
}

/// The elements of vectors, one after another, if the result has this shape and is short.
fn joined_elements(operands: &[&Fact], shape: &[Dim]) -> Option<Vec<Dim>> {
    let [length] = shape else {
        return None;
    };
    if length.size()? > MOST_TRACKED_ELEMENTS {
        return None;
    }
    let mut joined = Vec::new();
    for operand in operands {
        // If one operand's elements are unknown, those of the others are still useful.
        joined.extend(match operand.elements() {
            Some(elements) => elements,
            None => vec![Dim::UNKNOWN; operand.shape()?[0].size()?],
        });
    }
    Some(joined)
}

fn pad(mode: PadMode, operands: &[&Fact]) -> Result<Fact> {
    let [x, pads, value] = required(operands);
    let axes = operands.get(3).copied();
    let dtype = same_dtype(&[x, value])?;
    expect_single("the value", value)?;
    axis_count(axes)?;
    // Without `axes` there are two pads for every axis, which gives the rank.
    let implied_rank = match list_length("pads", pads)? {
        Some(count @ ..=MOST_TRACKED_ELEMENTS) if axes.is_none() => Some(count / 2),
        _ => None,
    };
    let Some(rank) = x.rank().or(implied_rank) else {
        return Ok(of_rank(dtype, None));
    };
    let Some(pads) = resolve_pads(rank, pads, axes)? else {
        return Ok(of_rank(dtype, Some(rank)));
    };
    let mut shape = ranked("the input", x, rank)?;
    let zero = Dim::from(0);
    for (size, (before, after)) in shape.iter_mut().zip(pads) {
        let kept = &*size + before.lesser(&zero) + after.lesser(&zero);
        let padded = &*size + &before + &after;
        // All modes but the constant one copy elements, so negative pads must leave some.
        let lacks_source =
            mode != PadMode::Constant && kept.is_at_most(&zero) && zero.is_below(&padded);
        ensure!(
            !padded.is_below(&zero) && !lacks_source,
            "cannot pad an axis of size {size} by {before} and {after}"
        );
        *size = padded;
    }
    Ok(TensorType::new(dtype, shape).into())
}

fn tile([x, repeats]: [&Fact; 2]) -> Result<Fact> {
    let implied_rank = list_length("the repeats", repeats)?;
    let Some(shape) = x.shape() else {
        return Ok(of_rank(x.dtype(), implied_rank));
    };
    expect_shape("the repeats", repeats, &[shape.len().into()])?;
    let repeats = elements_or_unknown(repeats, shape.len());
    ensure!(
        !repeats.iter().any(|count| count.is_below(&0.into())),
        "repeats {repeats:?} must not be negative"
    );
    let tiled = shape.iter().zip(repeats).map(|(size, count)| size * count);
    Ok(TensorType::new(x.dtype(), tiled).into())
}
