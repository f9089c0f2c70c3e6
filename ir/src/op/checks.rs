//! What the type rules of all families share. An argument `what` names an operand in errors.

use crate::error::{Result, ensure, invalid};
use crate::{DType, Dim, Fact, TensorType, Type};

/// Larger ranks are described as this one. No value may have it, so it is still refused, but a
/// model cannot make a shape take much memory.
pub const LARGEST_DESCRIBED_RANK: usize = 1024;

/// The first `N` operands, which the schema guarantees, so that a rule can name them.
pub fn required<'a, const N: usize>(operands: &[&'a Fact]) -> [&'a Fact; N] {
    std::array::from_fn(|index| operands[index])
}

/// A tensor type whose shape may be unknown.
pub fn tensor_type(
    dtype: DType,
    shape: Option<impl IntoIterator<Item = impl Into<Dim>>>,
) -> TensorType {
    match shape {
        Some(shape) => TensorType::new(dtype, shape),
        None => TensorType::unranked(dtype),
    }
}

/// A tensor of which only the rank may be known.
pub fn of_rank(dtype: DType, rank: Option<usize>) -> Fact {
    let shape = rank.map(|rank| vec![Dim::UNKNOWN; rank.min(LARGEST_DESCRIBED_RANK)]);
    tensor_type(dtype, shape).into()
}

/// The type of `x`, without anything known of its elements.
pub fn like(x: &Fact) -> Fact {
    Type::clone(x.ty()).into()
}

/// Whether `x` may have exactly one element.
pub fn is_single(x: &Fact) -> bool {
    x.shape()
        .unwrap_or_default()
        .iter()
        .all(|size| size.fixed().is_none_or(|size| size == 1))
}

pub fn expect_single(what: &str, x: &Fact) -> Result<()> {
    ensure!(is_single(x), "{what} must be one number, not {}", x.ty());
    Ok(())
}

/// What is known of the one element of `x`.
pub fn single_element(x: &Fact) -> Dim {
    match x.elements() {
        Some(elements) => elements[0].clone(),
        None => Dim::UNKNOWN,
    }
}

/// What is known of the elements of a vector that has this length.
pub fn elements_or_unknown(list: &Fact, length: usize) -> Vec<Dim> {
    list.elements()
        .unwrap_or_else(|| vec![Dim::UNKNOWN; length])
}

/// Whether `x` may be a vector of this length.
pub fn may_be_vector(x: &Fact, length: usize) -> bool {
    match x.shape() {
        None => true,
        Some([size]) => size.size().is_none_or(|size| size == length),
        Some(_) => false,
    }
}

/// The shape of an operand that must have this rank.
pub fn ranked(what: &str, x: &Fact, rank: usize) -> Result<Vec<Dim>> {
    ensure!(
        x.rank().is_none_or(|own| own == rank),
        "{what} must have rank {rank}, but is {}",
        x.ty()
    );
    Ok(x.shape()
        .map_or_else(|| vec![Dim::UNKNOWN; rank], <[Dim]>::to_vec))
}

/// Whether two shapes may turn out to be the same.
pub fn may_be_equal(a: &[Dim], b: &[Dim]) -> bool {
    a.len() == b.len()
        && a.iter()
            .zip(b)
            .all(|(a, b)| !a.is_below(b) && !b.is_below(a))
}

pub fn expect_shape(what: &str, x: &Fact, shape: &[Dim]) -> Result<()> {
    ensure!(
        x.shape().is_none_or(|actual| may_be_equal(actual, shape)),
        "{what} must have shape {shape:?}, but is {}",
        x.ty()
    );
    Ok(())
}

/// The element type that all the operands must have.
pub fn same_dtype(operands: &[&Fact]) -> Result<DType> {
    let dtype = operands[0].dtype();
    match operands.iter().find(|other| other.dtype() != dtype) {
        Some(other) => Err(invalid!(
            "operands must have one element type, but are {dtype} and {}",
            other.dtype()
        )),
        None => Ok(dtype),
    }
}

/// Floats narrower than 16 bits and integers narrower than 8 are for storage: they can be moved and
/// converted only.
fn is_arithmetic(dtype: DType) -> bool {
    (dtype.is_float() && dtype.bits() >= 16) || (dtype.is_integer() && dtype.bits() >= 8)
}

pub fn expect_number(dtype: DType) -> Result<DType> {
    ensure!(
        is_arithmetic(dtype),
        "cannot compute with elements of type {dtype}"
    );
    Ok(dtype)
}

pub fn expect_float(dtype: DType) -> Result<DType> {
    ensure!(
        dtype.is_float() && is_arithmetic(dtype),
        "needs floats of 16 bits or more, but got {dtype}"
    );
    Ok(dtype)
}

pub fn expect_indices(what: &str, indices: &Fact) -> Result<()> {
    ensure!(
        matches!(indices.dtype(), DType::I64 | DType::I32),
        "{what} must be i64 or i32, not {}",
        indices.dtype()
    );
    Ok(())
}

/// Checks that `x` is one integer.
pub fn expect_single_index(what: &str, x: &Fact) -> Result<()> {
    expect_indices(what, x)?;
    expect_single(what, x)
}

/// Checks that a quantized operand and its zero point have the same 8-bit integer type.
pub fn expect_bytes(x: &Fact, zero_point: &Fact) -> Result<()> {
    let dtype = same_dtype(&[x, zero_point])?;
    ensure!(
        matches!(dtype, DType::I8 | DType::U8),
        "needs i8 or u8 operands, but got {dtype}"
    );
    Ok(())
}

/// The length of an operand that lists sizes or axes, if it is known. Exporters also write a scalar
/// for a list of one.
pub fn list_length(what: &str, list: &Fact) -> Result<Option<usize>> {
    expect_indices(what, list)?;
    match list.shape() {
        None => Ok(None),
        Some([]) => Ok(Some(1)),
        Some([length]) => Ok(length.size()),
        Some(_) => Err(invalid!("{what} must be a vector, not {}", list.ty())),
    }
}

/// The number of axes that an optional operand lists, if it is there and its length is known.
pub fn axis_count(axes: Option<&Fact>) -> Result<Option<usize>> {
    match axes {
        Some(axes) => list_length("axes", axes),
        None => Ok(None),
    }
}

/// The position in `x` of the axis that an operand gives, if it is known.
pub fn axis_of(x: &Fact, axis: &Fact) -> Result<Option<usize>> {
    expect_single_index("the axis", axis)?;
    let (Some(rank), Some(axis)) = (x.rank(), axis.ints()) else {
        return Ok(None);
    };
    super::resolve_axis(axis[0], rank).map(Some)
}

/// The one size that two must both be, in its more definite form.
pub fn unify(what: &str, a: &Dim, b: &Dim) -> Result<Dim> {
    ensure!(
        !a.is_below(b) && !b.is_below(a),
        "{what} must agree, but are {a} and {b}"
    );
    // A number is best, then an expression in the inputs' sizes, then anything that is known.
    if a.fixed().is_some() {
        return Ok(a.clone());
    }
    let prefer_b = b.fixed().is_some() || (!a.follows_from_inputs() && !b.is_unknown());
    Ok(if prefer_b { b } else { a }.clone())
}

/// The shape that two broadcast to, as in NumPy.
pub fn broadcast(a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
    let rank = a.len().max(b.len());
    // Shapes are aligned at their last axes, and a missing axis has size 1.
    let aligned = |shape: &[Dim], axis: usize| match (axis + shape.len()).checked_sub(rank) {
        Some(own_axis) => shape[own_axis].clone(),
        None => Dim::from(1),
    };
    (0..rank)
        .map(|axis| aligned(a, axis).broadcast(&aligned(b, axis)))
        .collect::<Option<_>>()
        .ok_or_else(|| invalid!("shapes {a:?} and {b:?} do not broadcast"))
}

/// Checks that `operand` can broadcast to `shape` without enlarging it.
pub fn expect_broadcasts_to(what: &str, operand: &Fact, shape: &[Dim]) -> Result<()> {
    let Some(own) = operand.shape() else {
        return Ok(());
    };
    let clashes = |(a, b): (&Dim, &Dim)| {
        a.fixed()
            .is_some_and(|size| size != 1 && b.fixed().is_some_and(|b| b != size))
    };
    let fits = own.len() <= shape.len() && !own.iter().rev().zip(shape.iter().rev()).any(clashes);
    ensure!(
        fits,
        "{what} of shape {own:?} does not broadcast to {shape:?}"
    );
    Ok(())
}
