//! The operators that compare elements to choose among them.

use super::checks::{
    expect_float, expect_indices, expect_number, expect_shape, expect_single, expect_single_index,
    ranked, required, same_dtype, single_element, tensor_type,
};
use super::properties::Schema;
use super::resolve_axis;
use crate::error::{Result, ensure};
use crate::{DType, Dim, Fact, TensorType};

/// The operators of this family.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Selection {
    ArgExtreme {
        axis: i64,
        greatest: bool,
        last: bool,
    },
    TopK {
        axis: i64,
        greatest: bool,
    },
    Unique {
        axis: i64,
        sorted: bool,
    },
    NonZero,
    NonMaxSuppression {
        centred: bool,
    },
}

impl Selection {
    pub(super) fn schema(self) -> Schema<'static> {
        match self {
            Self::ArgExtreme { greatest: true, .. } => Schema::new("ArgMax", 1..=1),
            Self::ArgExtreme { .. } => Schema::new("ArgMin", 1..=1),
            Self::TopK { .. } => Schema::new("TopK", 2..=2),
            Self::Unique { .. } => Schema::new("Unique", 1..=1),
            Self::NonZero => Schema::new("NonZero", 1..=1),
            Self::NonMaxSuppression { .. } => Schema::new("NonMaxSuppression", 4..=5),
        }
    }

    pub(super) fn infer(self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        Ok(match self {
            Self::ArgExtreme { axis, .. } => vec![arg_extreme(axis, required(operands))?],
            Self::TopK { axis, .. } => top_k(axis, required(operands))?,
            Self::Unique { axis, .. } => unique(axis, required(operands))?,
            Self::NonZero => vec![non_zero(required(operands))],
            Self::NonMaxSuppression { .. } => vec![non_max_suppression(operands)?],
        })
    }
}

/// The shape of `x` with one size replaced.
fn resized(x: &Fact, axis: i64, new: impl FnOnce(&Dim) -> Result<Dim>) -> Result<Option<Vec<Dim>>> {
    let Some(mut shape) = x.shape().map(<[Dim]>::to_vec) else {
        return Ok(None);
    };
    let axis = resolve_axis(axis, shape.len())?;
    shape[axis] = new(&shape[axis])?;
    Ok(Some(shape))
}

fn arg_extreme(axis: i64, [x]: [&Fact; 1]) -> Result<Fact> {
    expect_number(x.dtype())?;
    let shape = resized(x, axis, |_| Ok(1.into()))?;
    Ok(tensor_type(DType::I64, shape).into())
}

fn top_k(axis: i64, [x, k]: [&Fact; 2]) -> Result<Vec<Fact>> {
    expect_number(x.dtype())?;
    expect_single_index("k", k)?;
    let k = single_element(k);
    let shape = resized(x, axis, |size| {
        ensure!(
            !k.is_below(&0.into()) && !size.is_below(&k),
            "cannot take {k} of {size} elements"
        );
        Ok(k)
    })?;
    let values = tensor_type(x.dtype(), shape.as_ref());
    let indices = tensor_type(DType::I64, shape);
    Ok(vec![values.into(), indices.into()])
}

fn unique(axis: i64, [x]: [&Fact; 1]) -> Result<Vec<Fact>> {
    let mut slice_count = Dim::UNKNOWN;
    let shape = resized(x, axis, |size| {
        slice_count = size.clone();
        Ok(Dim::UNKNOWN)
    })?;
    let distinct = tensor_type(x.dtype(), shape);
    let firsts = TensorType::new(DType::I64, [Dim::UNKNOWN]);
    let inverse = TensorType::new(DType::I64, [slice_count]);
    let counts = firsts.clone();
    Ok([distinct, firsts, inverse, counts].map(Fact::from).into())
}

fn non_zero([x]: [&Fact; 1]) -> Fact {
    let rank = x.rank().map_or(Dim::UNKNOWN, Dim::from);
    TensorType::new(DType::I64, [rank, Dim::UNKNOWN]).into()
}

fn non_max_suppression(operands: &[&Fact]) -> Result<Fact> {
    let [boxes, scores, most, overlap] = required(operands);
    expect_float(same_dtype(&[boxes, scores, overlap])?)?;
    // The scores are `[images, classes, boxes]`.
    let scores = ranked("the scores", scores, 3)?;
    expect_shape(
        "the boxes",
        boxes,
        &[scores[0].clone(), scores[2].clone(), 4.into()],
    )?;
    expect_indices("the most boxes", most)?;
    for limit in &operands[2..] {
        expect_single("a limit", limit)?;
    }
    Ok(TensorType::new(DType::I64, [Dim::UNKNOWN, 3.into()]).into())
}
