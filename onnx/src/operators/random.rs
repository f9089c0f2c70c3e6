//! Random operators. ONNX names no generator, so a seed repeats Tindra's own numbers and no other
//! runtime's.

use tindra_ir::op::{BinaryOp, Cumulate, CumulateOp, Distribution, Random, ReduceOp};
use tindra_ir::{DType, Op};

use super::{Operator, many, one};
use crate::error::Result;
use crate::import::{Node, Term, list};

pub const TABLE: &[Operator] = &[
    one("Bernoulli", "dtype seed", |n| {
        let chances = n.first_input().widened();
        let draws = draw(n, Distribution::Uniform, chances.dtype(), chances.shape());
        Ok(draws.less(chances).cast(dtype_like_input(n)?))
    }),
    many("Dropout", "is_test ratio seed", dropout).ignoring("is_test ratio seed"),
    one("Multinomial", "dtype sample_size seed", multinomial),
    one("RandomNormal", "dtype mean scale seed shape", |n| {
        Ok(normal(n, type_from_attributes(n)?))
    }),
    one("RandomNormalLike", "dtype mean scale seed", |n| {
        Ok(normal(n, type_like_input(n)?))
    }),
    one("RandomUniform", "dtype high low seed shape", |n| {
        Ok(uniform(n, type_from_attributes(n)?))
    }),
    one("RandomUniformLike", "dtype high low seed", |n| {
        Ok(uniform(n, type_like_input(n)?))
    }),
];

fn dtype_like_input(n: &Node<'_, '_>) -> Result<DType> {
    Ok(n.dtype("dtype")?.unwrap_or(n.first_input().dtype()))
}

/// The element type and the shape of the output, for the operators that end in `Like`.
fn type_like_input<'a>(n: &Node<'_, 'a>) -> Result<(DType, Term<'a>)> {
    Ok((dtype_like_input(n)?, n.first_input().shape()))
}

/// The element type and the shape of the output, for the operators without inputs.
fn type_from_attributes<'a>(n: &Node<'_, 'a>) -> Result<(DType, Term<'a>)> {
    let dtype = n.dtype("dtype")?.unwrap_or(DType::F32);
    let shape = n.vector(n.required("shape", Node::ints));
    Ok((dtype, shape))
}

/// Random `f64` if that is wanted, and otherwise `f32`.
fn draw<'a>(
    n: &Node<'_, 'a>,
    distribution: Distribution,
    wanted: DType,
    shape: Term<'a>,
) -> Term<'a> {
    let dtype = if wanted == DType::F64 {
        wanted
    } else {
        DType::F32
    };
    let seed = if n.proto.op_type == "Dropout" {
        n.int("seed").map(|seed| seed as f32)
    } else {
        n.float("seed")
    };
    n.apply(Op::Random(Random::new(distribution, dtype, seed)), &[shape])
}

fn normal<'a>(n: &Node<'_, 'a>, (dtype, shape): (DType, Term<'a>)) -> Term<'a> {
    let draws = draw(n, Distribution::Normal, dtype, shape);
    let scale = n.float_or("scale", 1.0);
    let mean = n.float_or("mean", 0.0);
    (draws.scaled(scale) + mean).cast(dtype)
}

fn uniform<'a>(n: &Node<'_, 'a>, (dtype, shape): (DType, Term<'a>)) -> Term<'a> {
    let low = n.float_or("low", 0.0);
    let high = n.float_or("high", 1.0);
    let draws = draw(n, Distribution::Uniform, dtype, shape);
    (draws.scaled(high - low) + low).cast(dtype)
}

fn dropout<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let ([data], [ratio, training_mode]) = n.required_and_optional();
    let training_mode = match training_mode {
        Some(mode) if !mode.is_known_to_be(0) => mode,
        _ => return Ok(dropout_in_inference(n, data)),
    };
    let wide = data.widened();
    let ratio = match ratio {
        Some(ratio) => ratio.cast(wide.dtype()),
        None => n.number(wide.dtype(), 0.5),
    };
    let ratio = ratio.when(training_mode, 0);
    let draws = draw(n, Distribution::Uniform, wide.dtype(), data.shape());
    let is_kept = draws.binary(BinaryOp::GreaterOrEqual, ratio);
    // What is kept is scaled up, so that the mean stays the same.
    let scaled = wide / (ratio.negated() + 1);
    let output = scaled.when(is_kept, 0).cast(data.dtype());
    Ok(vec![output, is_kept])
}

/// The data itself, and a mask that keeps all of it.
fn dropout_in_inference<'a>(n: &Node<'_, 'a>, data: Term<'a>) -> Vec<Term<'a>> {
    if !n.uses_outputs_from(1) {
        return vec![data];
    }
    let mask_dtype = if n.opset < 10 {
        data.dtype()
    } else {
        DType::Bool
    };
    let mask = n.number(mask_dtype, 1.0).expand(list![data.shape()]);
    vec![data, mask]
}

/// A sample's class is the number of classes whose cumulative probability its uniform number
/// reaches.
fn multinomial<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let logits = n.first_input().cast(DType::F64);
    let probabilities = logits.apply(Op::Softmax { axis: 1 }, &[]);
    let cumsum = Op::Cumulate(Cumulate::new(CumulateOp::Sum));
    let cumulative = probabilities.apply(cumsum, &[n.vector(&[1])]);

    let sample_size = n.int("sample_size").unwrap_or(1);
    let shape = n.join(list![logits.size(0), sample_size, 1]);
    let draws = draw(n, Distribution::Uniform, DType::F64, shape);
    // The last class takes whatever the others leave, even if rounding keeps the total below 1.
    let thresholds = cumulative.slice(1, 0, -1).unsqueeze(&[1]);
    let is_reached = draws.binary(BinaryOp::GreaterOrEqual, thresholds);
    let dtype = n.dtype("dtype")?.unwrap_or(DType::I32);
    Ok(is_reached.cast(dtype).reduce(ReduceOp::Sum, &[2], false))
}
