//! Type rules: from what is known of a node's operands to what is known of its results.
//!
//! A rule refuses what can never be right and accepts what may be, so whoever runs a graph with
//! symbolic sizes still has to check. Given concrete operands, a rule is that check.

mod containers;
mod elementwise;
mod indexing;
mod nested;
mod network;
mod numeric;
mod ordering;
mod quantized;
mod recurrent;
mod reshaping;
mod sampling;

use std::ops::RangeInclusive;

use crate::error::{Result, ensure, invalid};
use crate::op::{OptionalOp, SequenceOp};
use crate::{Constant, DType, Dim, Fact, Op, TensorType, Type};

/// Constants up to this many bytes are part of their fact, for rules and patterns to read.
const LARGEST_VISIBLE_CONSTANT: usize = 1024;

impl Op {
    /// What is known of the results, or why the operands do not suit this operator.
    pub fn infer(&self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        let arity = self.arity();
        ensure!(
            arity.contains(&operands.len()),
            "{} cannot take {} operands",
            self.name(),
            operands.len()
        );
        if self.takes_only_tensors() {
            operands
                .iter()
                .try_for_each(|operand| operand.ty().tensor().map(drop))?;
        }
        let result = match self {
            Self::Constant(constant) => constant_fact(constant)?,
            Self::Dims(dims) => reshaping::dims(dims)?,
            Self::Identity => operands[0].clone(),
            Self::Unary(op) => elementwise::unary(*op, operands[0])?,
            Self::Binary(op) => elementwise::binary(*op, operands[0], operands[1])?,
            Self::Where => elementwise::select(operands[0], operands[1], operands[2])?,
            Self::Cast(cast) => elementwise::cast(cast.to, operands[0]),
            Self::BitCast(to) => elementwise::bit_cast(*to, operands[0])?,
            Self::Shape => reshaping::shape(operands[0]),
            Self::Range => indexing::range(operands)?,
            Self::Reshape { zero_copies } => {
                reshaping::reshape(operands[0], operands[1], *zero_copies)?
            }
            Self::Flatten { axis } => reshaping::flatten(operands[0], *axis)?,
            Self::Squeeze => reshaping::squeeze(operands[0], operands.get(1).copied())?,
            Self::Unsqueeze => reshaping::unsqueeze(operands[0], operands[1])?,
            Self::Transpose(permutation) => reshaping::transpose(operands[0], permutation)?,
            Self::Expand => reshaping::expand(operands[0], operands[1])?,
            Self::Slice => indexing::slice(operands[0], &operands[1..])?,
            Self::Concat { axis } => indexing::concat(operands, *axis)?,
            Self::Gather { axis } => indexing::gather(operands[0], operands[1], *axis)?,
            Self::GatherNd { batch_dims } => {
                indexing::gather_nd(operands[0], operands[1], *batch_dims)?
            }
            Self::Reduce(reduce) => network::reduce(reduce, operands[0], operands.get(1).copied())?,
            Self::MatMul(matmul) => network::matmul(matmul, operands[0], operands[1])?,
            Self::Conv(conv) => network::conv(conv, operands)?,
            Self::Pool(pool) => network::pool(pool, operands[0])?,
            Self::Softmax { axis } => network::normalize(*axis, operands)?,
            Self::LayerNorm(norm) | Self::RmsNorm(norm) => network::normalize(norm.axis, operands)?,
            Self::Attention(_) => network::attention(operands)?,
            Self::MatMulInteger => network::matmul_integer(operands)?,
            Self::ConvInteger(conv) => quantized::conv_integer(conv, operands)?,
            Self::Quantize(quantization) => quantized::quantize(quantization, operands)?,
            Self::Dequantize(quantization) => quantized::dequantize(quantization, operands)?,
            Self::DynamicQuantize => return network::dynamic_quantize(operands[0]),
            Self::If { then, otherwise } => return nested::branch(then, otherwise, operands),
            Self::GatherElements { axis } => {
                indexing::gather_elements(operands[0], operands[1], *axis)?
            }
            Self::ScatterElements { axis, combine } => indexing::scatter(
                operands,
                *combine,
                indexing::gather_elements(operands[0], operands[1], *axis)?,
            )?,
            Self::ScatterNd { combine } => indexing::scatter(
                operands,
                *combine,
                indexing::gather_nd(operands[0], operands[1], 0)?,
            )?,
            Self::Pad(mode) => reshaping::pad(*mode, operands)?,
            Self::Tile => reshaping::tile(operands[0], operands[1])?,
            Self::ArgExtreme { axis, .. } => ordering::arg_extreme(operands[0], *axis)?,
            Self::TopK { axis, .. } => return ordering::top_k(operands[0], operands[1], *axis),
            Self::Unique { axis, .. } => return ordering::unique(operands[0], *axis),
            Self::NonZero => ordering::non_zero(operands[0]),
            Self::NonMaxSuppression { .. } => sampling::non_max_suppression(operands)?,
            Self::ArgMaxPool { pool, .. } => network::arg_max_pool(pool, operands[0])?,
            Self::ConvTranspose(conv) => network::conv_transpose(conv, operands)?,
            Self::Resize(resize) => sampling::resize(resize, operands)?,
            Self::GridSample(sample) => sampling::grid_sample(sample, operands[0], operands[1])?,
            Self::RoiPool(pool) => sampling::roi_pool(pool, operands)?,
            Self::Recurrent(layer) => return recurrent::recurrent(layer, operands),
            Self::Cumulate(cumulate) => numeric::cumulate(cumulate, operands[0], operands[1])?,
            Self::Det => numeric::det(operands[0])?,
            Self::Dft { inverse, onesided } => numeric::dft(*inverse, *onesided, operands)?,
            Self::Random(random) => numeric::random(random, operands[0])?,
            Self::Loop { body, carried } => return nested::repeat(body, *carried, operands),
            Self::Sequence(op) => containers::sequence(*op, operands)?,
            Self::Optional(op) => containers::optional(op, operands),
            Self::Custom(custom) => return custom.operator().infer(custom.attributes(), operands),
            Self::Probe(_) => return Ok(Vec::new()),
        };
        Ok(vec![result])
    }

    fn arity(&self) -> RangeInclusive<usize> {
        match self {
            Self::Constant(_) | Self::Dims(_) => 0..=0,
            Self::Identity
            | Self::Unary(_)
            | Self::Cast(_)
            | Self::Shape
            | Self::Flatten { .. } => 1..=1,
            Self::Transpose(_)
            | Self::Pool(_)
            | Self::Softmax { .. }
            | Self::DynamicQuantize
            | Self::Probe(_) => 1..=1,
            Self::Squeeze | Self::Reduce(_) | Self::RmsNorm(_) => 1..=2,
            Self::LayerNorm(_) => 1..=3,
            Self::Concat { .. } | Self::If { .. } => 1..=usize::MAX,
            Self::Binary(_)
            | Self::Reshape { .. }
            | Self::Unsqueeze
            | Self::Expand
            | Self::MatMul(_) => 2..=2,
            Self::Gather { .. } | Self::GatherNd { .. } => 2..=2,
            Self::Conv(_) => 2..=3,
            Self::Where | Self::Range | Self::Quantize(_) | Self::Dequantize(_) => 3..=3,
            Self::Attention(_) => 3..=4,
            Self::Slice => 3..=5,
            Self::MatMulInteger | Self::ConvInteger(_) => 4..=4,
            Self::BitCast(_)
            | Self::ArgExtreme { .. }
            | Self::Unique { .. }
            | Self::NonZero
            | Self::Det => 1..=1,
            Self::Optional(OptionalOp::Empty(_)) => 0..=0,
            Self::ArgMaxPool { .. } | Self::Random(_) | Self::Optional(_) => 1..=1,
            Self::GatherElements { .. } | Self::Tile | Self::TopK { .. } | Self::GridSample(_) => {
                2..=2
            }
            Self::Cumulate(_) | Self::Sequence(SequenceOp::At) => 2..=2,
            Self::ConvTranspose(_)
            | Self::Resize(_)
            | Self::Dft { .. }
            | Self::Sequence(SequenceOp::Insert) => 2..=3,
            Self::ScatterElements { .. } | Self::ScatterNd { .. } | Self::RoiPool(_) => 3..=3,
            Self::Pad(_) => 3..=4,
            Self::NonMaxSuppression { .. } => 4..=5,
            Self::Recurrent(_) => 6..=8,
            Self::Loop { carried, .. } => carried.saturating_add(2)..=usize::MAX,
            Self::Sequence(SequenceOp::Length | SequenceOp::Concat { .. }) => 1..=1,
            Self::Sequence(SequenceOp::Erase | SequenceOp::Split { .. }) => 1..=2,
            Self::Sequence(SequenceOp::Construct(_)) | Self::Custom(_) => 0..=usize::MAX,
        }
    }
}

fn constant_fact(constant: &Constant) -> Result<Fact> {
    Ok(match constant.byte_length() <= LARGEST_VISIBLE_CONSTANT {
        true => constant.load()?.into(),
        false => TensorType::new(constant.dtype(), constant.shape().iter().copied()).into(),
    })
}

fn tensor_type(
    dtype: DType,
    shape: Option<impl IntoIterator<Item = impl Into<Dim>>>,
) -> TensorType {
    shape.map_or(TensorType::unranked(dtype), |shape| {
        TensorType::new(dtype, shape)
    })
}

/// A tensor of which only the rank may be known.
fn of_rank(dtype: DType, rank: Option<usize>) -> Fact {
    // A rank that no value may have is still reported, but takes no memory to describe.
    tensor_type(dtype, rank.map(|rank| vec![Dim::UNKNOWN; rank.min(1024)])).into()
}

/// The type of `x`, without anything known of its elements.
fn like(x: &Fact) -> Fact {
    Type::clone(x.ty()).into()
}

/// Whether `x` may have exactly one element.
fn is_single(x: &Fact) -> bool {
    x.shape()
        .unwrap_or_default()
        .iter()
        .all(|size| size.fixed().is_none_or(|size| size == 1))
}

fn expect_single(what: &str, x: &Fact) -> Result<()> {
    ensure!(is_single(x), "{what} must be one number, not {}", x.ty());
    Ok(())
}

/// The shape of an operand that must have this rank.
fn ranked(what: &str, x: &Fact, rank: usize) -> Result<Vec<Dim>> {
    ensure!(
        x.rank().is_none_or(|own| own == rank),
        "{what} must have rank {rank}, but is {}",
        x.ty()
    );
    Ok(x.shape()
        .map_or_else(|| vec![Dim::UNKNOWN; rank], <[Dim]>::to_vec))
}

fn expect_shape(what: &str, x: &Fact, shape: &[Dim]) -> Result<()> {
    let agrees = |own: &[Dim]| {
        own.len() == shape.len()
            && own
                .iter()
                .zip(shape)
                .all(|(a, b)| unify(what, a, b).is_ok())
    };
    ensure!(
        x.shape().is_none_or(agrees),
        "{what} must have shape {shape:?}, but is {}",
        x.ty()
    );
    Ok(())
}

fn same_dtype(operands: &[&Fact]) -> Result<DType> {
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

fn expect_number(dtype: DType) -> Result<DType> {
    ensure!(
        is_arithmetic(dtype),
        "cannot compute with elements of type {dtype}"
    );
    Ok(dtype)
}

fn expect_float(dtype: DType) -> Result<DType> {
    ensure!(
        dtype.is_float() && is_arithmetic(dtype),
        "needs floats of 16 bits or more, but got {dtype}"
    );
    Ok(dtype)
}

fn expect_indices(what: &str, indices: &Fact) -> Result<()> {
    ensure!(
        matches!(indices.dtype(), DType::I64 | DType::I32),
        "{what} must be i64 or i32, not {}",
        indices.dtype()
    );
    Ok(())
}

/// The length of an operand that lists sizes or axes, if it is known. Exporters also write a scalar
/// for a list of one.
fn list_length(what: &str, list: &Fact) -> Result<Option<usize>> {
    expect_indices(what, list)?;
    match list.shape() {
        None => Ok(None),
        Some([]) => Ok(Some(1)),
        Some([length]) => Ok(length.size()),
        Some(_) => Err(invalid!("{what} must be a vector, not {}", list.ty())),
    }
}

/// The one size that two must both be, in its more definite form.
fn unify(what: &str, a: &Dim, b: &Dim) -> Result<Dim> {
    ensure!(
        !a.is_below(b) && !b.is_below(a),
        "{what} must agree, but are {a} and {b}"
    );
    let prefer_b = a.fixed().is_none()
        && (b.fixed().is_some() || (!a.follows_from_inputs() && !b.is_unknown()));
    Ok(if prefer_b { b } else { a }.clone())
}

fn broadcast(a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
    let rank = a.len().max(b.len());
    let one = Dim::from(1);
    let aligned = |shape: &[Dim], axis: usize| {
        (axis + shape.len())
            .checked_sub(rank)
            .map_or(&one, |k| &shape[k])
            .clone()
    };
    (0..rank)
        .map(|axis| aligned(a, axis).broadcast(&aligned(b, axis)))
        .collect::<Option<_>>()
        .ok_or_else(|| invalid!("shapes {a:?} and {b:?} do not broadcast"))
}

/// Checks that `operand` can broadcast to `shape` without enlarging it.
fn expect_broadcasts_to(what: &str, operand: &Fact, shape: &[Dim]) -> Result<()> {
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
