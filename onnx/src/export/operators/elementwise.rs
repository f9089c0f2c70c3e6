//! Operators that work on each element alone. Gated activations are spelled as PyTorch spells them,
//! which is the form that other engines fuse.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use tindra_ir::DType;
use tindra_ir::op::{BinaryOp, Cast, UnaryOp};

use super::Site;
use crate::export::draft::Draft;
use crate::export::writer::Wire;

pub fn unary<'a>(n: &Site<'a>, op: UnaryOp) -> Draft<'a> {
    let x = n.operand(0);
    match op {
        UnaryOp::Silu => n.formula(&[x], |x| n.node("Mul", &[x[0], n.apply("Sigmoid", x)])),
        UnaryOp::Gelu if n.opset >= 20 => n.pass("Gelu"),
        UnaryOp::GeluTanh if n.opset >= 20 => n.pass("Gelu").text("approximate", "tanh"),
        UnaryOp::Gelu => n.formula(&[x], |x| {
            gelu(
                n,
                x[0],
                n.apply("Erf", &[n.with_number("Div", x[0], SQRT_2).add()]),
            )
        }),
        UnaryOp::GeluTanh => n.formula(&[x], |x| {
            let cubic = n
                .with_number("Mul", n.with_number("Pow", x[0], 3.0).add(), 0.044715)
                .add();
            let argument = n.with_number(
                "Mul",
                n.apply("Add", &[x[0], cubic]),
                FRAC_2_SQRT_PI * FRAC_1_SQRT_2,
            );
            gelu(n, x[0], n.apply("Tanh", &[argument.add()]))
        }),
        UnaryOp::HardSwish => n.pass("HardSwish").since(14),
        UnaryOp::HardSigmoid { alpha, beta } => n
            .pass("HardSigmoid")
            .float("alpha", alpha)
            .float("beta", beta),
        UnaryOp::LeakyRelu { alpha } | UnaryOp::Elu { alpha } => {
            n.pass(op.name()).float("alpha", alpha)
        }
        UnaryOp::Clip { min, max } => n
            .pass("Clip")
            .inputs([min, max].map(|bound| Some(n.number(x.dtype, bound.into())))),
        UnaryOp::Expm1 if n.opset < 29 => n.formula(&[x], |x| {
            let tangent = n.apply("Tanh", &[n.with_number("Mul", x[0], 0.5).add()]);
            n.node(
                "Mul",
                &[tangent, n.with_number("Add", n.apply("Exp", x), 1.0).add()],
            )
        }),
        UnaryOp::Log1p if n.opset < 29 => n.formula(&[x], |x| log_one_plus(n, x[0])),
        UnaryOp::IsNan => n.pass("IsNaN"),
        _ => n.pass(op.name()),
    }
}

/// `x * (gate + 1) / 2`.
fn gelu<'a>(n: &Site<'a>, x: Wire, gate: Wire) -> Draft<'a> {
    n.with_number(
        "Mul",
        n.apply("Mul", &[x, n.with_number("Add", gate, 1.0).add()]),
        0.5,
    )
}

/// Near 0 the sum is rounded much, so what that adds to the logarithm is taken off again.
fn log_one_plus<'a>(n: &Site<'a>, x: Wire) -> Draft<'a> {
    let sum = n.with_number("Add", x, 1.0).add();
    let excess = n.apply(
        "Div",
        &[
            n.apply("Sub", &[n.with_number("Sub", sum, 1.0).add(), x]),
            sum,
        ],
    );
    let is_small = n
        .with_number("Less", n.apply("Abs", &[x]), 0.5)
        .giving(DType::Bool)
        .add();
    n.node(
        "Sub",
        &[
            n.apply("Log", &[sum]),
            n.apply("Where", &[is_small, excess, n.number(x.dtype, 0.0)]),
        ],
    )
}

pub fn binary<'a>(n: &Site<'a>, op: BinaryOp) -> Draft<'a> {
    let dtype = n.fact(0).dtype();
    match op {
        BinaryOp::Mod => n
            .pass("Mod")
            .when(dtype.is_float(), |modulo| modulo.since(28)),
        BinaryOp::Fmod => n.pass("Mod").flag("fmod", true),
        BinaryOp::Pow => n
            .pass("Pow")
            .when(n.fact(1).dtype() == DType::BF16, |power| power.since(15)),
        BinaryOp::PRelu if !broadcasts_only_slope(n) => {
            let is_negative = n
                .with_number("Less", n.operand(0), 0.0)
                .giving(DType::Bool)
                .add();
            n.node("Where", &[is_negative, n.pass("Mul").add(), n.operand(0)])
        }
        BinaryOp::And | BinaryOp::Or | BinaryOp::Xor if dtype != DType::Bool => {
            n.pass(&format!("Bitwise{}", op.name())).since(18)
        }
        BinaryOp::ShiftLeft => n.pass("BitShift").text("direction", "LEFT"),
        BinaryOp::ShiftRight => n.pass("BitShift").text("direction", "RIGHT"),
        _ => n.pass(op.name()),
    }
}

/// Whether the result is sure to have the shape of `x`, as ONNX's `PRelu` demands.
fn broadcasts_only_slope(n: &Site<'_>) -> bool {
    let graph = n.scope.graph;
    n.fact(0).rank().is_some() && graph.fact(graph.results(n.id)[0]).ty() == n.fact(0).ty()
}

pub fn cast<'a>(n: &Site<'a>, cast: &Cast) -> Draft<'a> {
    let mut x = n.operand(0);
    // To cast this type to itself saturates its infinities, but readers take such a cast for
    // nothing.
    if (x.dtype, cast.to) == (DType::F8E5M2, DType::F8E5M2) {
        x = n.cast(x, DType::F32);
    }
    saturating(n.casting(x, cast.to), cast.to, cast.saturate)
}

/// Only 8-bit floats have the choice, and only the opsets that have them know the attribute.
pub fn saturating(draft: Draft<'_>, to: DType, saturate: bool) -> Draft<'_> {
    draft.when(!saturate && to.is_float() && to.bits() == 8, |draft| {
        draft.int("saturate", 0)
    })
}
