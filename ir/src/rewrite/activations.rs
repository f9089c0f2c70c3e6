//! GELU, SiLU and HardSwish are each `x` times a gate: `x * (a + b * gate(p(x)))`, for a polynomial
//! `p`. Exporters associate the products in every way, so both levels are multiplied out and their
//! coefficients compared.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use smallvec::{SmallVec, smallvec};

use super::pattern::is_near;
use super::sweep::{NodeView, Sweep};
use crate::op::{BinaryOp, UnaryOp};
use crate::{DType, Graph, Op, ValueId};

/// How many levels of arithmetic may lie between the result and the gate, and between the gate and
/// `x`.
const OUTER_LEVELS: usize = 4;
const INNER_LEVELS: usize = 6;

/// The powers of `x` and of the gate in a term.
type Powers = (u8, u8);
const ONE: Powers = (0, 0);
const X: Powers = (1, 0);
const X_CUBED: Powers = (3, 0);
const GATE: Powers = (0, 1);
const X_GATE: Powers = (1, 1);

/// A polynomial, as the coefficient of each of its terms.
type Terms = SmallVec<[(Powers, f64); 2]>;

/// How an activation is spelled around its gate.
struct GatedForm {
    activation: UnaryOp,
    /// The gate's operand, as a polynomial in `x`.
    argument: &'static [(Powers, f64)],
    /// The activation, as a polynomial in `x` and the gate.
    result: &'static [(Powers, f64)],
}

fn gated_form(gate: &Op, dtype: DType) -> Option<GatedForm> {
    const ROOT_OF_TWO_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const HALF_OF_EACH: &[(Powers, f64)] = &[(X, 0.5), (X_GATE, 0.5)];
    let Op::Unary(gate) = *gate else {
        return None;
    };
    Some(match gate {
        UnaryOp::Erf => GatedForm {
            activation: UnaryOp::Gelu,
            argument: &[(X, FRAC_1_SQRT_2)],
            result: HALF_OF_EACH,
        },
        UnaryOp::Tanh => GatedForm {
            activation: UnaryOp::GeluTanh,
            argument: &[
                (X, ROOT_OF_TWO_OVER_PI),
                (X_CUBED, ROOT_OF_TWO_OVER_PI * 0.044715),
            ],
            result: HALF_OF_EACH,
        },
        UnaryOp::Sigmoid => GatedForm {
            activation: UnaryOp::Silu,
            argument: &[(X, 1.0)],
            result: &[(X_GATE, 1.0)],
        },
        UnaryOp::HardSigmoid { alpha, beta: 0.5 } if is_near(dtype, alpha.into(), 1.0 / 6.0) => {
            GatedForm {
                activation: UnaryOp::HardSwish,
                argument: &[(X, 1.0)],
                result: &[(X_GATE, 1.0)],
            }
        }
        UnaryOp::Clip { min: 0.0, max: 6.0 } => GatedForm {
            activation: UnaryOp::HardSwish,
            argument: &[(ONE, 3.0), (X, 1.0)],
            result: &[(X_GATE, 1.0 / 6.0)],
        },
        _ => return None,
    })
}

/// Recognises a gated activation at the node that completes it.
pub fn fuse_gated(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let dtype = sweep.fact(node.result).dtype();
    if !dtype.is_float() || !is_arithmetic(node.op) {
        return None;
    }
    // Try each part of the expression as the gate, and each as `x`.
    let mut parts = SmallVec::new();
    collect_parts(sweep, node.result, OUTER_LEVELS, &mut parts);
    let (activation, x) = parts.iter().find_map(|&gate| {
        let (op, operands) = sweep.definition(gate)?;
        let form = gated_form(op, dtype)?;
        let argument = operands[0];
        let fits = |&x: &ValueId| {
            let expansion = Expansion {
                graph: sweep,
                x,
                gate,
            };
            // Values are numbered in the order of their definitions, and the gate depends on `x`.
            x < gate
                && sweep.same_type(x, node.result)
                && are_near(dtype, expansion.of(node.result, OUTER_LEVELS), form.result)
                && are_near(dtype, expansion.of(argument, INNER_LEVELS), form.argument)
        };
        let x = parts.iter().copied().find(fits)?;
        Some((form.activation, x))
    })?;
    sweep.add(Op::Unary(activation), &[x])
}

fn is_arithmetic(op: &Op) -> bool {
    matches!(
        op,
        Op::Binary(BinaryOp::Add | BinaryOp::Mul | BinaryOp::Div)
    )
}

/// Lists the operands of the arithmetic that gives `value`, down to so many levels.
fn collect_parts(
    graph: &Graph,
    value: ValueId,
    levels: usize,
    parts: &mut SmallVec<[ValueId; 32]>,
) {
    let Some((op, operands)) = graph.definition(value) else {
        return;
    };
    if levels == 0 || !is_arithmetic(op) {
        return;
    }
    for &operand in operands {
        parts.push(operand);
        collect_parts(graph, operand, levels - 1, parts);
    }
}

/// Whether two polynomials have the same terms, with nearly the same coefficients.
fn are_near(dtype: DType, found: Option<Terms>, wanted: &[(Powers, f64)]) -> bool {
    let Some(found) = found else {
        return false;
    };
    let is_found = |&(wanted_powers, wanted_coefficient): &(Powers, f64)| {
        found.iter().any(|&(powers, coefficient)| {
            powers == wanted_powers && is_near(dtype, coefficient, wanted_coefficient)
        })
    };
    found.len() == wanted.len() && wanted.iter().all(is_found)
}

/// Multiplies out expressions in `x`, a gate and scalar constants. Like terms are never added,
/// since they might cancel in exact arithmetic only.
struct Expansion<'a> {
    graph: &'a Graph,
    x: ValueId,
    gate: ValueId,
}

impl Expansion<'_> {
    fn of(&self, value: ValueId, levels: usize) -> Option<Terms> {
        let scalar = |value| self.graph.fact(value).scalar();
        if value == self.x {
            return Some(smallvec![(X, 1.0)]);
        }
        if value == self.gate {
            return Some(smallvec![(GATE, 1.0)]);
        }
        if let Some(number) = scalar(value) {
            return Some(smallvec![(ONE, number)]);
        }
        let (Op::Binary(function), &[a, b]) = self.graph.definition(value)? else {
            return None;
        };
        let levels = levels.checked_sub(1)?;
        let terms = match function {
            BinaryOp::Add => {
                let mut sum = self.of(a, levels)?;
                sum.extend(self.of(b, levels)?);
                sum
            }
            BinaryOp::Mul => product(&self.of(a, levels)?, &self.of(b, levels)?),
            BinaryOp::Div => product(&self.of(a, levels)?, &[(ONE, scalar(b)?.recip())]),
            BinaryOp::Pow if a == self.x && scalar(b) == Some(3.0) => smallvec![(X_CUBED, 1.0)],
            _ => return None,
        };
        // No form has more than two terms.
        (terms.len() <= 2).then_some(terms)
    }
}

fn product(left: &[(Powers, f64)], right: &[(Powers, f64)]) -> Terms {
    let mut terms = Terms::new();
    for &((left_x, left_gate), left_coefficient) in left {
        for &((right_x, right_gate), right_coefficient) in right {
            let powers = (left_x + right_x, left_gate + right_gate);
            terms.push((powers, left_coefficient * right_coefficient));
        }
    }
    terms
}
