//! Operators that work on each element alone. Gated activations are spelled as PyTorch spells them,
//! which is the form that other engines fuse.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use tindra_ir::DType;
use tindra_ir::op::family::Elementwise;
use tindra_ir::op::{BinaryOp, Cast, UnaryOp};

use super::{IrNode, linear};
use crate::error::Result;
use crate::export::OLDEST_OPSET;
use crate::export::draft::Draft;
use crate::export::support::{Support, is_tiny};
use crate::export::writer::Wire;
use crate::file::element_code;

pub fn spell<'a>(n: &IrNode<'a>, op: Elementwise) -> Result<Draft<'a>> {
    Ok(match op {
        Elementwise::Unary(op) => unary(n, op),
        Elementwise::Binary(op) => binary(n, op),
        Elementwise::Where => n.pass("Where"),
        Elementwise::Cast(attributes) => cast(n, attributes),
        Elementwise::BitCast(to) => n
            .pass("BitCast")
            .int("to", element_code(to).into())
            .since(26),
    })
}

pub fn support(op_type: &str, dtype: DType) -> Option<Support> {
    use DType::*;
    use Support::{Never, Since, Through};
    Some(match (op_type, dtype) {
        ("Cast" | "BitCast", _) => Since(OLDEST_OPSET),
        ("IsNaN", F8E4M3FN | F8E4M3FNUZ | F8E5M2 | F8E5M2FNUZ) => Since(20),
        ("Equal", String) => Since(19),
        ("Where", _) if is_tiny(dtype) => Support::widened(dtype),

        ("Add" | "Sub" | "Mul" | "Div", I8 | U8 | I16 | U16) => Since(14),
        ("PRelu", I8 | U8 | I16 | U16) => Through(I32),
        ("Relu", I8 | I16 | I32 | I64) => Since(14),
        ("Neg" | "Relu", U8 | U16 | U32) => Through(I64),
        ("Neg" | "Relu", U64) => Never,
        ("Pow", I8 | U8 | I16 | U16 | U32 | U64) => Never,
        ("BitShift", I8 | I16 | I32 | I64) => Since(28),

        ("LeakyRelu" | "PRelu" | "LessOrEqual" | "GreaterOrEqual" | "Where", BF16) => Since(16),
        ("Sin" | "Cos" | "Tan" | "Asin" | "Acos" | "Atan", BF16) => Since(22),
        ("Sinh" | "Cosh" | "Asinh" | "Acosh" | "Atanh", BF16) => Since(22),
        ("HardSwish" | "HardSigmoid" | "Softplus" | "Elu" | "Round", BF16) => Since(22),
        _ => return None,
    })
}

fn unary<'a>(n: &IrNode<'a>, op: UnaryOp) -> Draft<'a> {
    let [x] = n.wires();
    match op {
        UnaryOp::Silu => n.formula(&[x], |x| n.node("Mul", &[x[0], n.apply("Sigmoid", x)])),
        UnaryOp::Gelu if n.opset >= 20 => n.pass("Gelu"),
        UnaryOp::GeluTanh if n.opset >= 20 => n.pass("Gelu").text("approximate", "tanh"),
        UnaryOp::Gelu => n.formula(&[x], |x| gelu_by_erf(n, x[0])),
        UnaryOp::GeluTanh => n.formula(&[x], |x| gelu_by_tanh(n, x[0])),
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
        UnaryOp::Expm1 if n.opset < 29 => n.formula(&[x], |x| exp_minus_one(n, x[0])),
        UnaryOp::Log1p if n.opset < 29 => n.formula(&[x], |x| log_one_plus(n, x[0])),
        UnaryOp::IsNan => n.pass("IsNaN"),
        _ => n.pass(op.name()),
    }
}

fn gelu_by_erf<'a>(n: &IrNode<'a>, x: Wire) -> Draft<'a> {
    let scaled = n.with_number("Div", x, SQRT_2).add();
    gated(n, x, n.apply("Erf", &[scaled]))
}

fn gelu_by_tanh<'a>(n: &IrNode<'a>, x: Wire) -> Draft<'a> {
    let cube = n.with_number("Pow", x, 3.0).add();
    let cubic_term = n.with_number("Mul", cube, 0.044715).add();
    let sum = n.apply("Add", &[x, cubic_term]);
    let scaled = n.with_number("Mul", sum, FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
    gated(n, x, n.apply("Tanh", &[scaled.add()]))
}

/// `x * (gate + 1) / 2`.
fn gated<'a>(n: &IrNode<'a>, x: Wire, gate: Wire) -> Draft<'a> {
    let shifted = n.with_number("Add", gate, 1.0).add();
    n.with_number("Mul", n.apply("Mul", &[x, shifted]), 0.5)
}

/// `tanh(x / 2) * (exp(x) + 1)`, which equals `exp(x) - 1` but loses no digits near 0.
fn exp_minus_one<'a>(n: &IrNode<'a>, x: Wire) -> Draft<'a> {
    let half = n.with_number("Mul", x, 0.5).add();
    let tangent = n.apply("Tanh", &[half]);
    let exp_plus_one = n.with_number("Add", n.apply("Exp", &[x]), 1.0).add();
    n.node("Mul", &[tangent, exp_plus_one])
}

/// `log(1 + x)`. Near 0 the sum loses digits of `x`, so what that error adds to the logarithm is
/// subtracted again.
fn log_one_plus<'a>(n: &IrNode<'a>, x: Wire) -> Draft<'a> {
    let sum = n.with_number("Add", x, 1.0).add();
    let rounded_x = n.with_number("Sub", sum, 1.0).add();
    let error = n.apply("Sub", &[rounded_x, x]);
    let excess = n.apply("Div", &[error, sum]);
    let magnitude = n.apply("Abs", &[x]);
    let is_small = n
        .with_number("Less", magnitude, 0.5)
        .giving(DType::Bool)
        .add();
    let logarithm = n.apply("Log", &[sum]);
    let correction = n.apply("Where", &[is_small, excess, n.number(x.dtype, 0.0)]);
    n.node("Sub", &[logarithm, correction])
}

fn binary<'a>(n: &IrNode<'a>, op: BinaryOp) -> Draft<'a> {
    let [a, b] = n.positions();
    let dtype = n.fact(a).dtype();
    match op {
        BinaryOp::Add => linear::gemm_with_bias(n).unwrap_or_else(|| n.pass("Add")),
        BinaryOp::Mod => n
            .pass("Mod")
            .when(dtype.is_float(), |modulo| modulo.since(28)),
        BinaryOp::Fmod => n.pass("Mod").flag("fmod", true),
        BinaryOp::Pow => n
            .pass("Pow")
            .when(n.fact(b).dtype() == DType::BF16, |power| power.since(15)),
        BinaryOp::PRelu if !broadcasts_only_slope(n) => {
            let is_negative = n
                .with_number("Less", n.operand(a), 0.0)
                .giving(DType::Bool)
                .add();
            n.node("Where", &[is_negative, n.pass("Mul").add(), n.operand(a)])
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
fn broadcasts_only_slope(n: &IrNode<'_>) -> bool {
    let graph = n.scope.graph;
    let [x] = n.positions();
    let result = graph.fact(graph.results(n.id)[0]);
    n.fact(x).rank().is_some() && result.ty() == n.fact(x).ty()
}

fn cast<'a>(n: &IrNode<'a>, cast: Cast) -> Draft<'a> {
    let [mut x] = n.wires();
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
