//! The operators that make a tensor without reading another's elements one by one: constants,
//! sizes and ranges, and the same elements under another shape.

use super::axes::{rank_without, resolve_axis_set};
use super::checks::{
    axis_count, expect_number, list_length, of_rank, required, same_dtype, single_element,
};
use super::properties::Schema;
use super::{resolve_axes, resolve_axis};
use crate::error::{Result, ensure, invalid};
use crate::fact::MOST_TRACKED_ELEMENTS;
use crate::{Bindings, Constant, DType, Dim, Fact, Tensor, TensorType};

/// Constants up to this many bytes are part of their fact, for rules and patterns to read.
const LARGEST_VISIBLE_CONSTANT: usize = 1024;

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
        let elements = self.elements.iter().map(|dim| sizes.evaluate(dim));
        Tensor::from_vec(&self.shape(), elements.collect::<Result<_>>()?)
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

/// The operators of this family.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Shaping<'a> {
    Constant(&'a Constant),
    Dims(&'a Dims),
    Identity,
    Shape,
    Range,
    Reshape { zero_copies: bool },
    Flatten { axis: i64 },
    Squeeze,
    Unsqueeze,
}

impl Shaping<'_> {
    pub(super) fn schema(self) -> Schema<'static> {
        match self {
            Self::Constant(_) => Schema::new("Constant", 0..=0),
            Self::Dims(_) => Schema::new("Dims", 0..=0),
            Self::Identity => Schema::new("Identity", 1..=1)
                .only_reshaping()
                .taking_any_value(),
            Self::Shape => Schema::new("Shape", 1..=1),
            Self::Range => Schema::new("Range", 3..=3),
            Self::Reshape { .. } => Schema::new("Reshape", 2..=2).only_reshaping(),
            Self::Flatten { .. } => Schema::new("Flatten", 1..=1).only_reshaping(),
            Self::Squeeze => Schema::new("Squeeze", 1..=2).only_reshaping(),
            Self::Unsqueeze => Schema::new("Unsqueeze", 2..=2).only_reshaping(),
        }
    }

    pub(super) fn infer(self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        Ok(vec![match self {
            Self::Constant(tensor) => constant(tensor)?,
            Self::Dims(sizes) => dims(sizes)?,
            Self::Identity => operands[0].clone(),
            Self::Shape => shape(required(operands)),
            Self::Range => range(required(operands))?,
            Self::Reshape { zero_copies } => reshape(zero_copies, required(operands))?,
            Self::Flatten { axis } => flatten(axis, required(operands))?,
            Self::Squeeze => squeeze(operands)?,
            Self::Unsqueeze => unsqueeze(required(operands))?,
        }])
    }
}

fn constant(constant: &Constant) -> Result<Fact> {
    if constant.byte_length() <= LARGEST_VISIBLE_CONSTANT {
        return Ok(constant.load()?.into());
    }
    Ok(TensorType::new(constant.dtype(), constant.shape().iter().copied()).into())
}

fn dims(dims: &Dims) -> Result<Fact> {
    let elements = dims.elements();
    ensure!(
        elements.iter().all(Dim::follows_from_inputs),
        "{elements:?} does not follow from the graph's inputs"
    );
    Ok(Fact::with_elements(
        TensorType::new(DType::I64, dims.shape()),
        Some(elements.to_vec()),
    ))
}

fn shape([x]: [&Fact; 1]) -> Fact {
    let length = x.rank().map_or(Dim::UNKNOWN, Dim::from);
    Fact::with_elements(
        TensorType::new(DType::I64, [length]),
        x.shape().map(<[Dim]>::to_vec),
    )
}

fn range([start, limit, step]: [&Fact; 3]) -> Result<Fact> {
    let dtype = expect_number(same_dtype(&[start, limit, step])?)?;
    for operand in [start, limit, step] {
        let count = operand
            .shape()
            .and_then(|shape| shape.iter().product::<Dim>().fixed());
        ensure!(
            count.is_none_or(|count| count == 1),
            "start, limit and step must be scalars, not {}",
            operand.ty()
        );
    }
    ensure!(step.scalar() != Some(0.0), "the step is 0");
    let numbers = [start, limit, step].map(Fact::scalar);
    let [start, limit, step] = [start, limit, step].map(single_element);
    let count = match numbers {
        [Some(start), Some(limit), Some(step)] if !matches!(dtype, DType::I64 | DType::I32) => {
            // As in ONNX Runtime, the difference is rounded to `f32` and the quotient is not.
            let steps = match dtype {
                DType::F32 => f64::from(limit as f32 - start as f32) / step,
                _ => (limit - start) / step,
            };
            ensure!(
                steps.is_finite(),
                "the range from {start} to {limit} by {step} has no end"
            );
            Dim::from(steps.ceil().max(0.0) as i64)
        }
        // This is `ceil((limit - start) / step)`, for a step of either sign.
        _ => ((&start - limit).div_floor(&step) * -1).greater(&0.into()),
    };
    let elements = match count.size() {
        Some(count @ ..=MOST_TRACKED_ELEMENTS) => {
            Some((0..count).map(|i| &step * i + &start).collect())
        }
        _ => None,
    };
    Ok(Fact::with_elements(
        TensorType::new(dtype, [count]),
        elements,
    ))
}

fn same_elements(x: &Fact, shape: Vec<Dim>) -> Fact {
    Fact::with_elements(TensorType::new(x.dtype(), shape), x.elements())
}

fn reshape(zero_copies: bool, [x, target]: [&Fact; 2]) -> Result<Fact> {
    let rank = list_length("the shape", target)?;
    let Some(written) = target.elements() else {
        return Ok(of_rank(x.dtype(), rank));
    };
    let refuse = || invalid!("cannot reshape {} to {written:?}", x.ty());

    // A size of 0 may stand for that of `x`.
    let mut shape = written.clone();
    for (axis, size) in shape.iter_mut().enumerate() {
        if zero_copies && size.is(0) {
            *size = match x.shape() {
                Some(x_shape) => x_shape.get(axis).ok_or_else(refuse)?.clone(),
                None => Dim::UNKNOWN,
            };
        }
    }

    // A size of -1 stands for whatever the others leave.
    let count = x.shape().map_or(Dim::UNKNOWN, |own| own.iter().product());
    if let Some(free) = shape.iter().position(|size| size.is(-1)) {
        shape[free] = 1.into();
        let others: Dim = shape.iter().product();
        if others.is(0) {
            return Err(refuse());
        }
        shape[free] = count.div_floor(&others);
    }

    let is_negative = |size: &Dim| size.fixed().is_some_and(i64::is_negative);
    let new_count: Dim = shape.iter().product();
    let overflows = new_count.is_unknown() && shape.iter().all(|size| size.fixed().is_some());
    let changes_count = matches!((count.fixed(), new_count.fixed()), (Some(a), Some(b)) if a != b);
    if shape.iter().any(is_negative) || overflows || changes_count {
        return Err(refuse());
    }
    Ok(same_elements(x, shape))
}

fn flatten(axis: i64, [x]: [&Fact; 1]) -> Result<Fact> {
    let Some(shape) = x.shape() else {
        return Ok(of_rank(x.dtype(), Some(2)));
    };
    let split = if axis == shape.len() as i64 {
        shape.len()
    } else {
        resolve_axis(axis, shape.len())?
    };
    let rows = shape[..split].iter().product();
    let columns = shape[split..].iter().product();
    Ok(same_elements(x, vec![rows, columns]))
}

fn squeeze(operands: &[&Fact]) -> Result<Fact> {
    let [x] = required(operands);
    let axes = operands.get(1).copied();
    let axis_count = axis_count(axes)?;
    let Some(shape) = x.shape() else {
        return Ok(of_rank(x.dtype(), None));
    };
    let removed = if let Some(axes) = axes {
        let Some(axes) = axes.ints() else {
            return Ok(of_rank(x.dtype(), rank_without(shape.len(), axis_count)));
        };
        resolve_axis_set(&axes, shape.len())?
    } else {
        // Every axis of size 1 goes, and a symbolic size may or may not be 1.
        if shape.iter().any(|size| size.fixed().is_none()) {
            return Ok(of_rank(x.dtype(), None));
        }
        (0..shape.len()).filter(|&axis| shape[axis].is(1)).collect()
    };
    for &axis in &removed {
        ensure!(
            shape[axis].fixed().is_none_or(|size| size == 1),
            "cannot squeeze axis {axis} of {shape:?}"
        );
    }
    let kept = (0..shape.len()).filter(|axis| !removed.contains(axis));
    Ok(same_elements(
        x,
        kept.map(|axis| shape[axis].clone()).collect(),
    ))
}

fn unsqueeze([x, axes]: [&Fact; 2]) -> Result<Fact> {
    let (Some(added), Some(x_shape)) = (list_length("axes", axes)?, x.shape()) else {
        return Ok(of_rank(x.dtype(), None));
    };
    let rank = added.saturating_add(x_shape.len());
    let mut positions = match axes.ints() {
        Some(axes) if rank <= MOST_TRACKED_ELEMENTS => resolve_axes(&axes, rank)?,
        _ => return Ok(of_rank(x.dtype(), Some(rank))),
    };
    positions.sort_unstable();
    let mut shape = x_shape.to_vec();
    for axis in positions {
        shape.insert(axis, 1.into());
    }
    Ok(same_elements(x, shape))
}
