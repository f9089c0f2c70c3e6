//! The operators that compute each element of the result from the same element of each operand.

use super::checks::{broadcast, expect_float, expect_number, required, same_dtype, tensor_type};
use super::properties::Schema;
use crate::error::{Result, ensure};
use crate::{DType, Dim, Fact, TensorType};

/// Defines an enum whose `name` method gives each variant's own name.
macro_rules! named_enum {
    (
        $(#[$meta:meta])*
        $name:ident {
            $($(#[$doc:meta])* $variant:ident $({ $($fields:tt)* })?,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum $name { $($(#[$doc])* $variant $({ $($fields)* })?,)* }

        impl $name {
            /// The function's name.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant { .. } => stringify!($variant),)* }
            }
        }
    };
}

named_enum! {
    /// A function of one element.
    UnaryOp {
        /// `|x|`.
        Abs,
        /// `-x`.
        Neg,
        /// -1, 0 or 1.
        Sign,
        /// `max(x, 0)`; NaN stays NaN.
        Relu,
        /// `1 / x`.
        Reciprocal,
        /// The square root.
        Sqrt,
        /// `e` to the power `x`.
        Exp,
        /// The natural logarithm.
        Log,
        /// The error function.
        Erf,
        /// The sine.
        Sin,
        /// The cosine.
        Cos,
        /// The hyperbolic tangent.
        Tanh,
        /// `1 / (1 + exp(-x))`.
        Sigmoid,
        /// `x * sigmoid(x)`.
        Silu,
        /// `x * (1 + erf(x / sqrt(2))) / 2`.
        Gelu,
        /// `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2`.
        GeluTanh,
        /// `x * clamp(x / 6 + 1 / 2, 0, 1)`.
        HardSwish,
        /// `clamp(alpha * x + beta, 0, 1)`.
        HardSigmoid {
            /// The slope.
            alpha: f32,
            /// The value at 0.
            beta: f32,
        },
        /// `x`, or `alpha * x` where that is negative.
        LeakyRelu {
            /// The slope below 0.
            alpha: f32,
        },
        /// `min(max(x, min), max)` on floats; NaN stays NaN.
        Clip {
            /// The lower bound.
            min: f32,
            /// The upper bound, which wins if they cross.
            max: f32,
        },
        /// The tangent.
        Tan,
        /// The inverse sine.
        Asin,
        /// The inverse cosine.
        Acos,
        /// The inverse tangent.
        Atan,
        /// The hyperbolic sine.
        Sinh,
        /// The hyperbolic cosine.
        Cosh,
        /// The inverse hyperbolic sine.
        Asinh,
        /// The inverse hyperbolic cosine.
        Acosh,
        /// The inverse hyperbolic tangent.
        Atanh,
        /// `exp(x) - 1`, exact near 0.
        Expm1,
        /// `log(1 + x)`, exact near 0.
        Log1p,
        /// `log(1 + exp(x))`, without overflow.
        Softplus,
        /// `x`, or `alpha * (exp(x) - 1)` where that is negative.
        Elu {
            /// The limit of `-Elu(x)` far below 0.
            alpha: f32,
        },
        /// Rounds down.
        Floor,
        /// Rounds up.
        Ceil,
        /// Rounds to the nearest integer, ties to even.
        Round,
        /// Whether `x` is NaN.
        IsNan,
        /// Logical negation.
        Not,
    }
}

named_enum! {
    /// A function of two elements of one type. Integer arithmetic wraps, and division by zero is an
    /// error.
    BinaryOp {
        /// `a + b`.
        Add,
        /// `a - b`.
        Sub,
        /// `a * b`.
        Mul,
        /// `a / b`; integers round toward zero.
        Div,
        /// The remainder with the sign of `b`.
        Mod,
        /// The remainder with the sign of `a`.
        Fmod,
        /// `a` to the power `b`, which may have another type.
        Pow,
        /// The smaller; NaN if either is.
        Min,
        /// The larger; NaN if either is.
        Max,
        /// `a`, or `a * b` where `a` is negative.
        PRelu,
        /// `a == b`.
        Equal,
        /// `a < b`.
        Less,
        /// `a <= b`.
        LessOrEqual,
        /// `a > b`.
        Greater,
        /// `a >= b`.
        GreaterOrEqual,
        /// Conjunction, of each bit for integers.
        And,
        /// Disjunction, of each bit for integers.
        Or,
        /// Exclusive disjunction, of each bit for integers.
        Xor,
        /// `a << b` on integers; 0 if `b` is negative or at least the type's width.
        ShiftLeft,
        /// `a >> b` on integers, keeping the sign; only the sign if `b` is negative or at least the
        /// type's width.
        ShiftRight,
    }
}

impl BinaryOp {
    /// Whether the result is `bool` whatever the operands are.
    pub fn is_comparison(self) -> bool {
        matches!(
            self,
            Self::Equal | Self::Less | Self::LessOrEqual | Self::Greater | Self::GreaterOrEqual
        )
    }

    /// Whether the operands can be swapped.
    pub fn is_commutative(self) -> bool {
        matches!(
            self,
            Self::Add
                | Self::Mul
                | Self::Min
                | Self::Max
                | Self::Equal
                | Self::And
                | Self::Or
                | Self::Xor
        )
    }
}

/// A conversion of elements. Floats become integers by truncation and saturate; integers wrap, as
/// does anything on its way to an integer under a byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cast {
    /// The type of the result.
    pub to: DType,
    /// Whether a number too large for an 8-bit float becomes its largest, rather than infinity or
    /// NaN.
    pub saturate: bool,
}

impl Cast {
    /// The saturating conversion.
    pub fn to(to: DType) -> Self {
        Self { to, saturate: true }
    }
}

/// The operators of this family.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Elementwise {
    Unary(UnaryOp),
    Binary(BinaryOp),
    Where,
    Cast(Cast),
    BitCast(DType),
}

impl Elementwise {
    pub(super) fn schema(self) -> Schema<'static> {
        match self {
            Self::Unary(op) => Schema::new(op.name(), 1..=1),
            Self::Binary(op) => Schema::new(op.name(), 2..=2),
            Self::Where => Schema::new("Where", 3..=3),
            Self::Cast(_) => Schema::new("Cast", 1..=1),
            Self::BitCast(_) => Schema::new("BitCast", 1..=1),
        }
    }

    pub(super) fn infer(self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        Ok(vec![match self {
            Self::Unary(op) => unary(op, required(operands))?,
            Self::Binary(op) => binary(op, required(operands))?,
            Self::Where => select(required(operands))?,
            Self::Cast(Cast { to, .. }) => cast(to, required(operands)),
            Self::BitCast(to) => bit_cast(to, required(operands))?,
        }])
    }
}

fn unary(op: UnaryOp, [x]: [&Fact; 1]) -> Result<Fact> {
    let dtype = x.dtype();
    let result_dtype = match op {
        UnaryOp::Not => {
            ensure!(dtype == DType::Bool, "Not needs bool, but got {dtype}");
            DType::Bool
        }
        UnaryOp::IsNan => {
            ensure!(dtype.is_float(), "IsNan needs floats, but got {dtype}");
            DType::Bool
        }
        UnaryOp::Abs | UnaryOp::Neg | UnaryOp::Sign | UnaryOp::Relu => expect_number(dtype)?,
        _ => expect_float(dtype)?,
    };
    let ty = tensor_type(result_dtype, x.shape());
    Ok(track_elements(ty, [x], |[x]| match op {
        UnaryOp::Neg => x * -1,
        UnaryOp::Abs => x.greater(&(x * -1)),
        UnaryOp::Not => Dim::from(1) - x,
        _ => Dim::UNKNOWN,
    }))
}

fn binary(op: BinaryOp, [a, b]: [&Fact; 2]) -> Result<Fact> {
    let dtype = if op == BinaryOp::Pow {
        expect_number(b.dtype())?;
        a.dtype()
    } else {
        same_dtype(&[a, b])?
    };
    let is_logical = matches!(op, BinaryOp::And | BinaryOp::Or | BinaryOp::Xor);
    let is_shift = matches!(op, BinaryOp::ShiftLeft | BinaryOp::ShiftRight);
    if is_logical || is_shift {
        ensure!(
            !dtype.is_float(),
            "{} needs bool or integers, but got {dtype}",
            op.name()
        );
    }
    let takes_bools = is_logical || op == BinaryOp::Equal;
    if !(matches!(dtype, DType::Bool | DType::String) && takes_bools) {
        expect_number(dtype)?;
    }
    let result_dtype = if op.is_comparison() {
        DType::Bool
    } else {
        dtype
    };
    let ty = tensor_type(result_dtype, common_shape(&[a, b])?);
    // Symbolic sizes have no bitwise operations.
    if is_logical && dtype != DType::Bool {
        return Ok(ty.into());
    }
    Ok(track_elements(ty, [a, b], |[a, b]| symbolic(op, a, b)))
}

/// The function on symbolic integers, of which 0 and 1 also stand for false and true.
fn symbolic(op: BinaryOp, a: &Dim, b: &Dim) -> Dim {
    // Truncation and flooring agree where neither side is negative.
    let natural = Dim::from(0).is_at_most(a) && Dim::from(0).is_at_most(b);
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul | BinaryOp::And => a * b,
        BinaryOp::Div if natural => a.div_floor(b),
        BinaryOp::Mod => a - a.div_floor(b) * b,
        BinaryOp::Fmod if natural => a - a.div_floor(b) * b,
        BinaryOp::Min => a.lesser(b),
        BinaryOp::Max | BinaryOp::Or => a.greater(b),
        BinaryOp::Equal => truth((a - b).is(0), a.is_below(b) || b.is_below(a)),
        BinaryOp::Less => truth(a.is_below(b), b.is_at_most(a)),
        BinaryOp::LessOrEqual => truth(a.is_at_most(b), b.is_below(a)),
        BinaryOp::Greater => symbolic(BinaryOp::Less, b, a),
        BinaryOp::GreaterOrEqual => symbolic(BinaryOp::LessOrEqual, b, a),
        _ => Dim::UNKNOWN,
    }
}

/// The result of a comparison that is known to hold always, or never, or neither.
fn truth(always: bool, never: bool) -> Dim {
    if always || never {
        i64::from(always).into()
    } else {
        Dim::UNKNOWN
    }
}

fn select([condition, a, b]: [&Fact; 3]) -> Result<Fact> {
    ensure!(
        condition.dtype() == DType::Bool,
        "the condition must be bool, not {}",
        condition.dtype()
    );
    let ty = tensor_type(same_dtype(&[a, b])?, common_shape(&[condition, a, b])?);
    let choose = |[condition, a, b]: [&Dim; 3]| match condition.fixed() {
        Some(0) => b.clone(),
        Some(_) => a.clone(),
        None => Dim::UNKNOWN,
    };
    Ok(track_elements(ty, [condition, a, b], choose))
}

fn cast(to: DType, [x]: [&Fact; 1]) -> Fact {
    track_elements(tensor_type(to, x.shape()), [x], |[x]| match to {
        DType::Bool => Dim::from(1) - symbolic(BinaryOp::Equal, x, &0.into()),
        _ => x.clone(),
    })
}

fn bit_cast(to: DType, [x]: [&Fact; 1]) -> Result<Fact> {
    ensure!(
        to.bits() == x.dtype().bits(),
        "{} and {to} differ in width",
        x.dtype()
    );
    Ok(tensor_type(to, x.shape()).into())
}

/// The shape that all the operands broadcast to, if all their ranks are known.
pub(super) fn common_shape(operands: &[&Fact]) -> Result<Option<Vec<Dim>>> {
    let shapes: Option<Vec<_>> = operands.iter().map(|x| x.shape()).collect();
    let Some(shapes) = shapes else {
        return Ok(None);
    };
    let mut common = Vec::new();
    for shape in shapes {
        common = broadcast(&common, shape)?;
    }
    Ok(Some(common))
}

/// A fact of type `ty`, with `function` of the operands' elements where those are known. Each
/// operand must have either one element, or as many as the result.
fn track_elements<const N: usize>(
    ty: TensorType,
    operands: [&Fact; N],
    function: impl Fn([&Dim; N]) -> Dim,
) -> Fact {
    let known_elements = || {
        let lists = operands
            .iter()
            .map(|x| x.elements())
            .collect::<Option<Vec<_>>>()?;
        let count = ty.shape()?.iter().product::<Dim>().size()?;
        if lists
            .iter()
            .any(|list| list.len() != 1 && list.len() != count)
        {
            return None;
        }
        let arguments = |index: usize| {
            std::array::from_fn(|operand| match &lists[operand][..] {
                [single] => single,
                list => &list[index],
            })
        };
        Some((0..count).map(arguments).map(&function).collect())
    };
    let elements = known_elements();
    Fact::with_elements(ty, elements)
}
