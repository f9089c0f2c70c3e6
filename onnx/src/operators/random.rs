//! Random operators. ONNX names no generator, so a seed repeats Tindra's own numbers and no other
//! runtime's.

use tindra_ir::op::{BinaryOp, Cumulate, CumulateOp, Distribution, Random, ReduceOp};
use tindra_ir::{DType, Op};

use super::{Operator, many, one};
use crate::error::Result;
use crate::import::{Node, Operand, Term, list};

pub const TABLE: &[Operator] = &[
    one("Bernoulli", "dtype seed", |n| {
        let chances = n.input(0).widened();
        Ok(
            draw(n, Distribution::Uniform, chances.dtype(), chances.shape())
                .less(chances)
                .cast(like(n)?),
        )
    }),
    many("Dropout", "is_test ratio seed", dropout),
    one("Multinomial", "dtype sample_size seed", multinomial),
    one("RandomNormal", "dtype mean scale seed shape", |n| {
        Ok(normal(n, listed(n)?))
    }),
    one("RandomNormalLike", "dtype mean scale seed", |n| {
        Ok(normal(n, (like(n)?, n.input(0).shape())))
    }),
    one("RandomUniform", "dtype high low seed shape", |n| {
        Ok(uniform(n, listed(n)?))
    }),
    one("RandomUniformLike", "dtype high low seed", |n| {
        Ok(uniform(n, (like(n)?, n.input(0).shape())))
    }),
];

fn like(n: &Node<'_, '_>) -> Result<DType> {
    Ok(n.dtype("dtype")?.unwrap_or(n.input(0).dtype()))
}

fn listed<'a>(n: &Node<'_, 'a>) -> Result<(DType, Term<'a>)> {
    Ok((
        n.dtype("dtype")?.unwrap_or(DType::F32),
        n.vector(n.required("shape", Node::ints)),
    ))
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
    (draw(n, Distribution::Normal, dtype, shape).scaled(n.real("scale", 1.0)) + n.real("mean", 0.0))
        .cast(dtype)
}

fn uniform<'a>(n: &Node<'_, 'a>, (dtype, shape): (DType, Term<'a>)) -> Term<'a> {
    let (low, high) = (n.real("low", 0.0), n.real("high", 1.0));
    (draw(n, Distribution::Uniform, dtype, shape).scaled(high - low) + low).cast(dtype)
}

fn dropout<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let x = n.input(0);
    let Some(is_training) = n.optional(2).filter(|mode| mode.ints() != Some(vec![0])) else {
        let mask = || {
            n.number(if n.opset < 10 { x.dtype() } else { DType::Bool }, 1.0)
                .expand(list![x.shape()])
        };
        return Ok(std::iter::once(x)
            .chain(n.wants_from(1).then(mask))
            .collect());
    };
    let wide = x.widened();
    let ratio = n
        .optional(1)
        .map_or_else(
            || n.number(wide.dtype(), 0.5),
            |ratio| ratio.cast(wide.dtype()),
        )
        .when(is_training, 0);
    let is_kept = draw(n, Distribution::Uniform, wide.dtype(), x.shape())
        .binary(BinaryOp::GreaterOrEqual, ratio);
    Ok(vec![
        (wide / (ratio.negated() + 1))
            .when(is_kept, 0)
            .cast(x.dtype()),
        is_kept,
    ])
}

/// A sample's class is the number of classes whose cumulative probability its uniform number
/// reaches.
fn multinomial<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let x = n.input(0).cast(DType::F64);
    let totals = x.apply(Op::Softmax { axis: 1 }, &[]).apply(
        Op::Cumulate(Cumulate::new(CumulateOp::Sum)),
        &[n.vector(&[1])],
    );
    let draws = draw(
        n,
        Distribution::Uniform,
        DType::F64,
        n.join(list![x.size(0), n.int("sample_size").unwrap_or(1), 1]),
    );
    let is_reached = draws.binary(
        BinaryOp::GreaterOrEqual,
        totals.slice(1, 0, -1).unsqueeze(&[1]),
    );
    Ok(is_reached
        .cast(n.dtype("dtype")?.unwrap_or(DType::I32))
        .reduce(ReduceOp::Sum, &[2], false))
}
