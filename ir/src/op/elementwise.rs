use crate::DType;

macro_rules! named_enum {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident $({ $($fields:tt)* })?,)* }) => {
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
