//! From a model's raw scores to its outputs.

use tindra_ir::op::{ReduceOp, UnaryOp};
use tindra_ir::{DType, Op};

use crate::error::{Result, unsupported};
use crate::import::{Node, Term};

#[derive(Clone, Copy, PartialEq)]
pub enum Transform {
    None,
    Softmax,
    Logistic,
    SoftmaxZero,
    Probit,
}

impl Transform {
    /// In the order of the numbers that `TreeEnsemble` gives them.
    pub const ALL: [(&str, Self); 5] = [
        ("NONE", Self::None),
        ("SOFTMAX", Self::Softmax),
        ("LOGISTIC", Self::Logistic),
        ("SOFTMAX_ZERO", Self::SoftmaxZero),
        ("PROBIT", Self::Probit),
    ];

    pub fn of(n: &Node<'_, '_>) -> Result<Self> {
        n.choice("post_transform", &Self::ALL)
    }

    /// For `[rows, columns]`. A single column is transformed only by the probit.
    pub fn apply(self, scores: Term<'_>) -> Term<'_> {
        match self {
            Self::Probit => probit(scores),
            _ if scores.fixed_size(1) == Some(1) => scores,
            Self::None => scores,
            Self::Softmax => scores.apply(Op::Softmax { axis: 1 }, &[]),
            Self::Logistic => scores.sigmoid(),
            Self::SoftmaxZero => {
                let greatest = scores.reduce(ReduceOp::Max, &[1], true);
                let of_zeros = scores * greatest.negated().exp();
                let weights = (scores - greatest)
                    .exp()
                    .when(scores.abs().greater(1e-7), of_zeros);
                weights / weights.reduce(ReduceOp::Sum, &[1], true)
            }
        }
    }

    /// Both classes' columns, from the second's alone. Without the logistic function, the first is
    /// what the second lacks of `total`.
    pub fn for_two_classes<'a>(
        self,
        n: &Node<'_, 'a>,
        second: Term<'a>,
        total: f64,
    ) -> Result<Term<'a>> {
        match self {
            Self::Probit => Err(unsupported!(
                "post_transform \"PROBIT\" on one score for two classes"
            )),
            Self::Logistic => Ok(n.concat(&[second.negated(), second], 1).sigmoid()),
            _ => Ok(n.concat(&[second.negated() + total, second], 1)),
        }
    }
}

/// With Winitzki's approximation of the inverse error function, as in ONNX Runtime.
fn probit(p: Term<'_>) -> Term<'_> {
    const A: f64 = 0.147;
    let x = p * 2.0 - 1.0;
    let log = ((x.negated() + 1.0) * (x + 1.0)).ln();
    let half = log * 0.5 + 2.0 / (std::f64::consts::PI * A);
    let magnitude = ((half * half - log / A).sqrt() - half).max(0.0).sqrt();
    magnitude * x.unary(UnaryOp::Sign) * std::f64::consts::SQRT_2
}

/// The first of each row's greatest columns.
pub fn best_class(scores: Term<'_>) -> Term<'_> {
    let first_greatest = Op::ArgExtreme {
        axis: 1,
        greatest: true,
        last: false,
    };
    scores.apply(first_greatest, &[]).squeeze(&[1])
}

/// 1 for each row of a column that is above the threshold, and otherwise 0.
pub fn class_above(column: Term<'_>, threshold: f64) -> Term<'_> {
    column.greater(threshold).cast(DType::I64).squeeze(&[1])
}
