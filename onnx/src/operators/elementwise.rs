//! Operators that work on each element alone.

use tindra_ir::op::{BinaryOp, Cast, Dims, UnaryOp};
use tindra_ir::{DType, Dim, Op};

use super::{Operator, one};
use crate::error::{Result, invalid, unsupported};
use crate::import::{Node, Term, list};

macro_rules! unary {
    ($name:literal, $op:ident) => {
        one($name, "", |n| n.pass(Op::Unary(UnaryOp::$op)))
    };
}

/// `legacy` marks the operators that had attributes for broadcasting before opset 7.
macro_rules! binary {
    ($name:literal, $op:ident) => {
        one($name, "", |n| n.pass(Op::Binary(BinaryOp::$op)))
    };
    ($name:literal, $op:ident, legacy) => {
        one($name, "axis broadcast", |n| {
            let [a, b] = legacy_operands(n);
            Ok(a.binary(BinaryOp::$op, b))
        })
        .ignoring("broadcast")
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
    one("BitCast", "to", |n| n.pass(Op::BitCast(target_dtype(n)?))),
    one("BitShift", "direction", bit_shift),
    one("BitwiseNot", "", |n| {
        Ok(n.first_input().binary(BinaryOp::Xor, -1))
    }),
    one("Cast", "round_mode saturate to", |n| {
        cast(n, target_dtype(n)?)
    })
    .since(6)
    .but(CAST_CAVEAT),
    one("CastLike", "round_mode saturate", |n| {
        let [_input, target_type] = n.input_slots();
        cast(n, target_type.required().dtype())
    })
    .but(CAST_CAVEAT),
    one("Celu", "alpha", |n| {
        Ok(celu(n.first_input(), n.float_or("alpha", 1.0)))
    }),
    one("Clip", "max min", clip),
    one("Div", "axis broadcast", divide).ignoring("broadcast"),
    one("Elu", "alpha", |n| {
        let alpha = n.float("alpha").unwrap_or(1.0);
        n.pass(Op::Unary(UnaryOp::Elu { alpha }))
    }),
    one("Erf", "", |n| match n.first_input() {
        x if x.dtype().is_float() => Ok(x.unary(UnaryOp::Erf)),
        x => Ok(formula(x, |x| x.unary(UnaryOp::Erf))),
    }),
    one("GeGLU", "approximate", |n| {
        let [gate, value] = n.required_inputs();
        Ok(gate.unary(gelu(n)?) * value)
    }),
    one("Gelu", "approximate", |n| n.pass(Op::Unary(gelu(n)?))),
    one("HardSigmoid", "alpha beta", |n| {
        let alpha = n.float("alpha").unwrap_or(0.2);
        let beta = n.float("beta").unwrap_or(0.5);
        n.pass(Op::Unary(UnaryOp::HardSigmoid { alpha, beta }))
    }),
    one("IsInf", "detect_negative detect_positive", is_inf),
    one("LeakyRelu", "alpha", |n| {
        let alpha = n.float("alpha").unwrap_or(0.01);
        n.pass(Op::Unary(UnaryOp::LeakyRelu { alpha }))
    }),
    one("Max", "", |n| combine_inputs(n, BinaryOp::Max)),
    one("Mean", "", |n| {
        Ok(combine_inputs(n, BinaryOp::Add)? / n.inputs().len() as f64)
    }),
    one("Min", "", |n| combine_inputs(n, BinaryOp::Min)),
    one("Mish", "", |n| {
        Ok(formula(n.first_input(), |x| {
            x * x.unary(UnaryOp::Softplus).tanh()
        }))
    }),
    one("Mod", "fmod", |n| {
        let is_fmod = n.flag("fmod", false);
        let op = if is_fmod {
            BinaryOp::Fmod
        } else {
            BinaryOp::Mod
        };
        n.pass(Op::Binary(op))
    }),
    one("PRelu", "", prelu),
    one("Selu", "alpha gamma", selu),
    one("Shrink", "bias lambd", shrink),
    one("Softsign", "", |n| {
        Ok(formula(n.first_input(), |x| x / (x.abs() + 1)))
    }),
    one("Sum", "", |n| combine_inputs(n, BinaryOp::Add)),
    one("SwiGLU", "alpha", |n| {
        let [gate, value] = n.required_inputs();
        Ok(swish(gate, n.float_or("alpha", 1.0)) * value)
    }),
    one("Swish", "alpha", |n| {
        Ok(swish(n.first_input(), n.float_or("alpha", 1.0)))
    }),
    one("ThresholdedRelu", "alpha", |n| {
        Ok(thresholded_relu(n.first_input(), n.float_or("alpha", 1.0)))
    }),
    one("Where", "", |n| n.pass(Op::Where)),
];

pub const SELU_ALPHA: f32 = 1.673_263_2;
pub const SELU_GAMMA: f32 = 1.050_701;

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

pub fn celu(x: Term<'_>, alpha: f64) -> Term<'_> {
    formula(x, |x| {
        if alpha > 0.0 {
            return (x / alpha).unary(UnaryOp::Elu { alpha: 1.0 }).scaled(alpha);
        }
        // Here `x / alpha` has the other sign, so `Elu` would bend the wrong half.
        x.max(0) + ((x / alpha).unary(UnaryOp::Expm1) * alpha).min(0)
    })
}

pub fn thresholded_relu(x: Term<'_>, alpha: f64) -> Term<'_> {
    formula(x, |x| x.when(x.greater(alpha), 0))
}

fn gelu(n: &Node<'_, '_>) -> Result<UnaryOp> {
    n.choice(
        "approximate",
        &[("none", UnaryOp::Gelu), ("tanh", UnaryOp::GeluTanh)],
    )
}

fn prelu<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [x, mut slope] = n.required_inputs();
    // Before opset 7, a vector of slopes had one for each channel.
    if n.opset < 7 && slope.rank() == Some(1) {
        slope = slope.aligned(x, 1);
    }
    Ok(x.binary(BinaryOp::PRelu, slope))
}

fn selu<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    // Opset 6 gave the defaults more digits.
    let default_alpha = if n.opset < 6 { 1.6732 } else { SELU_ALPHA };
    let default_gamma = if n.opset < 6 { 1.0507 } else { SELU_GAMMA };
    let alpha = n.float("alpha").unwrap_or(default_alpha);
    let gamma = n.float_or("gamma", default_gamma);
    Ok(scaled_elu(n.first_input(), alpha, gamma))
}

pub fn scaled_elu(x: Term<'_>, alpha: f32, gamma: f64) -> Term<'_> {
    formula(x, |x| x.unary(UnaryOp::Elu { alpha }).scaled(gamma))
}

fn shrink<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let bias = n.float_or("bias", 0.0);
    let lambda = n.float_or("lambd", 0.5);
    Ok(formula(n.first_input(), |x| {
        let raised = x + bias;
        let is_below = x.less(-lambda);
        let lowered_or_zero = (x - bias).when(x.greater(lambda), 0);
        raised.when(is_below, lowered_or_zero)
    }))
}

fn bit_shift<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    // The direction has no default, whereas `choice` would take the first.
    n.required("direction", Node::text);
    let directions = [
        ("LEFT", BinaryOp::ShiftLeft),
        ("RIGHT", BinaryOp::ShiftRight),
    ];
    n.pass(Op::Binary(n.choice("direction", &directions)?))
}

/// Both inputs. Before opset 7, an attribute said at which axis of `a` the axes of `b` start.
fn legacy_operands<'a>(n: &Node<'_, 'a>) -> [Term<'a>; 2] {
    let [a, b] = n.required_inputs();
    match n.int("axis") {
        Some(axis) if n.flag("broadcast", false) => [a, b.aligned(a, axis)],
        _ => [a, b],
    }
}

/// Divides, and keeps track of a quotient of symbolic sizes where it can.
fn divide<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [a, b] = legacy_operands(n);
    let quotient = a / b;
    // The IR follows sizes through a division only if neither is negative. But if there is no
    // remainder, signs do not matter.
    if let Some(dividend) = as_size(a)
        && let Some(divisor) = as_size(b)
        && as_size(quotient).is_none()
        && quotient.rank() == Some(1)
    {
        let exact = dividend.div_floor(&divisor);
        if &exact * divisor == dividend {
            return Ok(n.apply(Op::Dims(Dims::vector(&[exact])), &[]));
        }
    }
    Ok(quotient)
}

/// The one element of `x`, if it is an expression in the sizes of the graph's inputs.
fn as_size(x: Term<'_>) -> Option<Dim> {
    match x.fact().elements().as_deref() {
        Some([size]) if x.dtype() == DType::I64 && size.follows_from_inputs() => Some(size.clone()),
        _ => None,
    }
}

fn combine_inputs<'a>(n: &Node<'_, 'a>, op: BinaryOp) -> Result<Term<'a>> {
    n.inputs()
        .into_iter()
        .reduce(|total, x| total.binary(op, x))
        .ok_or_else(|| invalid!("it has no inputs"))
}

fn target_dtype(n: &Node<'_, '_>) -> Result<DType> {
    n.dtype("to")?
        .ok_or_else(|| invalid!("attribute \"to\" is missing"))
}

fn cast<'a>(n: &Node<'_, 'a>, to: DType) -> Result<Term<'a>> {
    if let Some(mode) = n.text("round_mode")
        && to == DType::F8E8M0
        && mode != "up"
    {
        return Err(unsupported!("round_mode {mode:?}"));
    }
    // The attribute applies only to floats of 8 bits.
    let is_float8 = to.is_float() && to.bits() == 8;
    let mut cast = Cast::to(to);
    cast.saturate = n.flag("saturate", true) || !is_float8;

    let input = n.first_input();
    if input.dtype() == to {
        return Ok(input);
    }
    Ok(input.apply(Op::Cast(cast), &[]))
}

/// The bounds are attributes before opset 11, and inputs from then on.
fn clip<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let ([x], [min, max]) = n.required_and_optional();

    // The IR's `Clip` takes floats, and bounds that are constant and exact as `f32`.
    let constant_bound = |input: Option<Term<'a>>, name: &str, default: f32| {
        let Some(input) = input else {
            return Some(n.float(name).unwrap_or(default));
        };
        let value = input.fact().scalar()?;
        let narrowed = value as f32;
        (f64::from(narrowed) == value).then_some(narrowed)
    };
    let unbounded = if n.opset < 11 {
        f32::MAX
    } else {
        f32::INFINITY
    };
    let constant_min = constant_bound(min, "min", -unbounded);
    let constant_max = constant_bound(max, "max", unbounded);
    if x.dtype().is_float()
        && let (Some(min), Some(max)) = (constant_min, constant_max)
    {
        return Ok(x.unary(UnaryOp::Clip { min, max }));
    }

    // Anything else becomes a `Max` and a `Min`.
    let limit = |x: Term<'a>, op: BinaryOp, input: Option<Term<'a>>, name: &str| match (
        input,
        n.float(name),
    ) {
        (Some(bound), _) if bound.rank() == Some(0) => x.binary(op, bound),
        (Some(bound), _) => x.binary(op, bound.reshape(list![])),
        (None, Some(bound)) => x.binary(op, f64::from(bound)),
        (None, None) => x,
    };
    let raised = limit(x, BinaryOp::Max, min, "min");
    Ok(limit(raised, BinaryOp::Min, max, "max"))
}

fn is_inf<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let x = n.first_input().widened();
    let detect_negative = n.flag("detect_negative", true);
    let detect_positive = n.flag("detect_positive", true);
    Ok(match (detect_negative, detect_positive) {
        (true, true) => x.abs().equals(f64::INFINITY),
        (true, false) => x.equals(f64::NEG_INFINITY),
        (false, true) => x.equals(f64::INFINITY),
        // This is false everywhere, and has the right shape.
        (false, false) => x.greater(f64::INFINITY),
    })
}
