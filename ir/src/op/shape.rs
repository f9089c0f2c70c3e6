//! Attributes and geometry of the operators that compute with shapes.

use crate::error::{Result, ensure, invalid};
use crate::{Bindings, DType, Dim, Fact, Tensor};

/// The elements of an [`Op::Dims`](crate::Op::Dims): an `i64` scalar or vector.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Dims {
    elements: Vec<Dim>,
    is_scalar: bool,
}

impl Dims {
    /// A tensor of rank 0.
    pub fn scalar(element: Dim) -> Self {
        Self {
            elements: vec![element],
            is_scalar: true,
        }
    }

    /// A tensor of rank 1.
    pub fn vector(elements: &[Dim]) -> Self {
        Self {
            elements: elements.to_vec(),
            is_scalar: false,
        }
    }

    /// The expression for each element.
    pub fn elements(&self) -> &[Dim] {
        &self.elements
    }

    /// The tensor's shape.
    pub fn shape(&self) -> Vec<usize> {
        if self.is_scalar {
            Vec::new()
        } else {
            vec![self.elements.len()]
        }
    }

    /// The tensor at these sizes. Fails as [`Bindings::evaluate`] does.
    pub fn evaluate(&self, sizes: &Bindings) -> Result<Tensor> {
        Tensor::from_vec(
            &self.shape(),
            self.elements
                .iter()
                .map(|dim| sizes.evaluate(dim))
                .collect::<Result<_>>()?,
        )
    }

    /// The same tensor with each element replaced.
    #[must_use]
    pub fn map(&self, new: impl FnMut(&Dim) -> Dim) -> Self {
        Self {
            elements: self.elements.iter().map(new).collect(),
            is_scalar: self.is_scalar,
        }
    }
}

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
            let start = clamp(start, &zero, &(size - 1));
            (start.clone(), start - clamp(end, &(-1).into(), &(size - 1)))
        };
        let (span, stride) = (span.greater(&zero), Dim::from(step.saturating_abs()));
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
    let elements = |fact: &Fact| {
        fact.elements()
            .unwrap_or_else(|| vec![Dim::UNKNOWN; length])
    };
    let (starts, ends) = (elements(starts), elements(ends));
    let steps = rest
        .get(1)
        .map_or_else(|| vec![1.into(); length], |steps| elements(steps));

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
    let fits = pads
        .shape()
        .is_none_or(|shape| shape.len() == 1 && shape[0].size().is_none_or(|size| size == count));
    ensure!(
        fits,
        "{} axes need {count} pads, not {}",
        axes.len(),
        pads.ty()
    );
    let pads = pads.elements().unwrap_or_else(|| vec![Dim::UNKNOWN; count]);
    let mut resolved = vec![(Dim::from(0), Dim::from(0)); rank];
    for (k, &axis) in axes.iter().enumerate() {
        resolved[axis] = (pads[k].clone(), pads[k + axes.len()].clone());
    }
    Ok(Some(resolved))
}
