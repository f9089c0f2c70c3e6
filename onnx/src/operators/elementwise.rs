//! Operators that work on each element alone.

use tindra_ir::op::{BinaryOp, Cast, Dims, UnaryOp};
use tindra_ir::{DType, Op};

use super::{Operator, one};
use crate::error::{Result, invalid, unsupported};
use crate::import::{Node, Term, list};

macro_rules! unary {
    ($name:literal, $op:ident) => {
        one($name, "", |n| n.pass(Op::Unary(UnaryOp::$op)))
    };
}

macro_rules! binary {
    ($name:literal, $op:ident) => {
        one($name, "", |n| n.pass(Op::Binary(BinaryOp::$op)))
    };
    ($name:literal, $op:ident, legacy) => {
        one($name, "axis broadcast", |n| {
            Ok(n.input(0).binary(BinaryOp::$op, second_operand(n)))
        })
    };
}

pub const TABLE: &[Operator] = &[
    unary!("Abs", Abs),
    unary!("Acos", Acos),
    unary!("Acosh", Acosh),
    unary!("Asin", Asin),
    unary!("Asinh", Asinh),
    unary!("Atan", Atan),
    unary!("Atanh", Atanh),
    unary!("Ceil", Ceil),
    unary!("Cos", Cos),
    unary!("Cosh", Cosh),
    unary!("Exp", Exp),
    unary!("Expm1", Expm1),
    unary!("Floor", Floor),
    unary!("HardSwish", HardSwish),
    unary!("IsNaN", IsNan),
    unary!("Log", Log),
    unary!("Log1p", Log1p),
    unary!("Neg", Neg),
    unary!("Not", Not),
    unary!("Reciprocal", Reciprocal),
    unary!("Relu", Relu),
    unary!("Round", Round),
    unary!("Sigmoid", Sigmoid),
    unary!("Sign", Sign),
    unary!("Sin", Sin),
    unary!("Sinh", Sinh),
    unary!("Softplus", Softplus),
    unary!("Sqrt", Sqrt),
    unary!("Tan", Tan),
    unary!("Tanh", Tanh),
    binary!("Add", Add, legacy),
    binary!("And", And, legacy),
    binary!("Equal", Equal, legacy),
    binary!("Greater", Greater, legacy),
    binary!("Less", Less, legacy),
    binary!("Mul", Mul, legacy),
    binary!("Or", Or, legacy),
    binary!("Pow", Pow, legacy),
    binary!("Sub", Sub, legacy),
    binary!("Xor", Xor, legacy),
    binary!("BitwiseAnd", And),
    binary!("BitwiseOr", Or),
    binary!("BitwiseXor", Xor),
    binary!("GreaterOrEqual", GreaterOrEqual),
    binary!("LessOrEqual", LessOrEqual),
    one("BitCast", "to", |n| n.pass(Op::BitCast(target(n)?))),
    one("BitShift", "direction", |n| {
        n.required("direction", Node::text);
        n.pass(Op::Binary(n.choice(
            "direction",
            &[
                ("LEFT", BinaryOp::ShiftLeft),
                ("RIGHT", BinaryOp::ShiftRight),
            ],
        )?))
    }),
    one("BitwiseNot", "", |n| {
        Ok(n.input(0).binary(BinaryOp::Xor, -1))
    }),
    one("Cast", "round_mode saturate to", |n| cast(n, target(n)?))
        .since(6)
        .but(CAST_CAVEAT),
    one("CastLike", "round_mode saturate", |n| {
        cast(n, n.input(1).dtype())
    })
    .but(CAST_CAVEAT),
    one("Celu", "alpha", |n| {
        let alpha = n.real("alpha", 1.0);
        Ok(formula(n.input(0), |x| {
            (x / alpha).unary(UnaryOp::Elu { alpha: 1.0 }).scaled(alpha)
        }))
    }),
    one("Clip", "max min", clip),
    one("Div", "axis broadcast", |n| {
        Ok(divide(n, n.input(0), second_operand(n)))
    }),
    one("Elu", "alpha", |n| {
        n.pass(Op::Unary(UnaryOp::Elu {
            alpha: n.float("alpha").unwrap_or(1.0),
        }))
    }),
    one("Erf", "", |n| match n.input(0) {
        x if x.dtype().is_float() => Ok(x.unary(UnaryOp::Erf)),
        x => Ok(formula(x, |x| x.unary(UnaryOp::Erf))),
    }),
    one("GeGLU", "approximate", |n| {
        Ok(n.input(0).unary(gelu(n)?) * n.input(1))
    }),
    one("Gelu", "approximate", |n| n.pass(Op::Unary(gelu(n)?))),
    one("HardSigmoid", "alpha beta", |n| {
        let (alpha, beta) = (
            n.float("alpha").unwrap_or(0.2),
            n.float("beta").unwrap_or(0.5),
        );
        n.pass(Op::Unary(UnaryOp::HardSigmoid { alpha, beta }))
    }),
    one("IsInf", "detect_negative detect_positive", is_inf),
    one("LeakyRelu", "alpha", |n| {
        n.pass(Op::Unary(UnaryOp::LeakyRelu {
            alpha: n.float("alpha").unwrap_or(0.01),
        }))
    }),
    one("Max", "", |n| fold(n, BinaryOp::Max)),
    one("Mean", "", |n| {
        Ok(fold(n, BinaryOp::Add)? / n.inputs().len() as f64)
    }),
    one("Min", "", |n| fold(n, BinaryOp::Min)),
    one("Mish", "", |n| {
        Ok(formula(n.input(0), |x| {
            x * x.unary(UnaryOp::Softplus).tanh()
        }))
    }),
    one("Mod", "fmod", |n| {
        n.pass(Op::Binary(if n.flag("fmod", false) {
            BinaryOp::Fmod
        } else {
            BinaryOp::Mod
        }))
    }),
    one("PRelu", "", |n| {
        // Before opset 7, a vector of slopes had one for each channel.
        let (x, slope) = (n.input(0), n.input(1));
        Ok(x.binary(
            BinaryOp::PRelu,
            if n.opset < 7 && slope.rank() == Some(1) {
                slope.aligned(x, 1)
            } else {
                slope
            },
        ))
    }),
    one("Selu", "alpha gamma", |n| {
        let (alpha, gamma) = if n.opset < 6 {
            (1.6732, 1.0507)
        } else {
            (1.673_263_2, 1.050_701)
        };
        let elu = UnaryOp::Elu {
            alpha: n.float("alpha").unwrap_or(alpha),
        };
        Ok(formula(n.input(0), |x| {
            x.unary(elu).scaled(n.real("gamma", gamma))
        }))
    }),
    one("Shrink", "bias lambd", |n| {
        let (bias, lambda) = (n.real("bias", 0.0), n.real("lambd", 0.5));
        Ok(formula(n.input(0), |x| {
            (x + bias).when(x.less(-lambda), (x - bias).when(x.greater(lambda), 0))
        }))
    }),
    one("Softsign", "", |n| {
        Ok(formula(n.input(0), |x| x / (x.abs() + 1)))
    }),
    one("Sum", "", |n| fold(n, BinaryOp::Add)),
    one("SwiGLU", "alpha", |n| {
        Ok(swish(n.input(0), n.real("alpha", 1.0)) * n.input(1))
    }),
    one("Swish", "alpha", |n| {
        Ok(swish(n.input(0), n.real("alpha", 1.0)))
    }),
    one("ThresholdedRelu", "alpha", |n| {
        Ok(formula(n.input(0), |x| {
            x.when(x.greater(n.real("alpha", 1.0)), 0)
        }))
    }),
    one("Where", "", |n| n.pass(Op::Where)),
];

const CAST_CAVEAT: &str = "no strings; to `float8e8m0` only with `round_mode` `up`";

/// A function of several steps, rounded to the type of `x` once.
pub fn formula<'a>(x: Term<'a>, function: impl FnOnce(Term<'a>) -> Term<'a>) -> Term<'a> {
    function(x.widened()).cast(x.dtype())
}

pub fn swish(x: Term<'_>, alpha: f64) -> Term<'_> {
    if alpha == 1.0 {
        x.unary(UnaryOp::Silu)
    } else {
        formula(x, |x| x * (x * alpha).sigmoid())
    }
}

fn gelu(n: &Node<'_, '_>) -> Result<UnaryOp> {
    n.choice(
        "approximate",
        &[("none", UnaryOp::Gelu), ("tanh", UnaryOp::GeluTanh)],
    )
}

/// Before opset 7, an attribute said at which axis of the first operand the second one starts.
fn second_operand<'a>(n: &Node<'_, 'a>) -> Term<'a> {
    n.int("axis")
        .filter(|_| n.flag("broadcast", false))
        .map_or(n.input(1), |axis| n.input(1).aligned(n.input(0), axis))
}

/// The IR follows sizes through a division only if neither is negative. Where nothing remains,
/// signs do not matter.
fn divide<'a>(n: &Node<'_, 'a>, a: Term<'a>, b: Term<'a>) -> Term<'a> {
    let quotient = a / b;
    let size = |x: Term<'a>| match x.fact().elements().as_deref() {
        Some([size]) if x.dtype() == DType::I64 && size.follows_from_inputs() => Some(size.clone()),
        _ => None,
    };
    if let (Some(a), Some(b), None, Some(1)) = (size(a), size(b), size(quotient), quotient.rank()) {
        let exact = a.div_floor(&b);
        if &exact * b == a {
            return n.apply(Op::Dims(Dims::vector(&[exact])), &[]);
        }
    }
    quotient
}

fn fold<'a>(n: &Node<'_, 'a>, op: BinaryOp) -> Result<Term<'a>> {
    n.inputs()
        .into_iter()
        .reduce(|total, x| total.binary(op, x))
        .ok_or_else(|| invalid!("it has no inputs"))
}

fn target(n: &Node<'_, '_>) -> Result<DType> {
    n.dtype("to")?
        .ok_or_else(|| invalid!("attribute \"to\" is missing"))
}

fn cast<'a>(n: &Node<'_, 'a>, to: DType) -> Result<Term<'a>> {
    if let Some(mode) = n
        .text("round_mode")
        .filter(|mode| to == DType::F8E8M0 && mode != "up")
    {
        return Err(unsupported!("round_mode {mode:?}"));
    }
    let mut cast = Cast::to(to);
    cast.saturate = n.flag("saturate", true) || !(to.is_float() && to.bits() == 8);
    Ok(if n.input(0).dtype() == to {
        n.input(0)
    } else {
        n.input(0).apply(Op::Cast(cast), &[])
    })
}

fn clip<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let x = n.input(0);
    let bound = |name: &str, index: usize, default: f32| match n.optional(index) {
        Some(bound) => bound
            .fact()
            .scalar()
            .filter(|&value| f64::from(value as f32) == value)
            .map(|value| value as f32),
        None => Some(n.float(name).unwrap_or(if n.opset < 11 {
            default
        } else {
            default * f32::INFINITY
        })),
    };
    if let (Some(min), Some(max), true) = (
        bound("min", 1, f32::MIN),
        bound("max", 2, f32::MAX),
        x.dtype().is_float(),
    ) {
        return Ok(x.unary(UnaryOp::Clip { min, max }));
    }
    let limit = |x: Term<'a>, op: BinaryOp, name: &str, index: usize| match (
        n.optional(index),
        n.float(name),
    ) {
        (Some(bound), _) => x.binary(
            op,
            if bound.rank() == Some(0) {
                bound
            } else {
                bound.reshape(list![])
            },
        ),
        (None, Some(bound)) => x.binary(op, f64::from(bound)),
        (None, None) => x,
    };
    Ok(limit(
        limit(x, BinaryOp::Max, "min", 1),
        BinaryOp::Min,
        "max",
        2,
    ))
}

fn is_inf<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let x = n.input(0).widened();
    Ok(
        match (
            n.flag("detect_negative", true),
            n.flag("detect_positive", true),
        ) {
            (true, true) => x.abs().equals(f64::INFINITY),
            (true, false) => x.equals(f64::NEG_INFINITY),
            (false, true) => x.equals(f64::INFINITY),
            (false, false) => x.greater(f64::INFINITY),
        },
    )
}
