//! GELU, SiLU and HardSwish are each `x` times a gate: `x * (a + b * gate(p(x)))`, for a polynomial
//! `p`. Exporters associate the products in every way, so both levels are multiplied out and their
//! coefficients compared.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use smallvec::{SmallVec, smallvec};

use super::pattern::is_near;
use super::sweep::{Node, Sweep};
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
const X_GATE: Powers = (1, 1);

type Terms = SmallVec<[(Powers, f64); 2]>;

struct Form {
    activation: UnaryOp,
    argument: &'static [(Powers, f64)],
    result: &'static [(Powers, f64)],
}

fn form(gate: &Op, dtype: DType) -> Option<Form> {
    const ROOT_OF_TWO_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const HALF_OF_EACH: &[(Powers, f64)] = &[(X, 0.5), (X_GATE, 0.5)];
    let (activation, argument, result): (_, &[_], &[_]) = match *gate {
        Op::Unary(UnaryOp::Erf) => (UnaryOp::Gelu, &[(X, FRAC_1_SQRT_2)], HALF_OF_EACH),
        Op::Unary(UnaryOp::Tanh) => (
            UnaryOp::GeluTanh,
            &[
                (X, ROOT_OF_TWO_OVER_PI),
                (X_CUBED, ROOT_OF_TWO_OVER_PI * 0.044715),
            ],
            HALF_OF_EACH,
        ),
        Op::Unary(UnaryOp::Sigmoid) => (UnaryOp::Silu, &[(X, 1.0)], &[(X_GATE, 1.0)]),
        Op::Unary(UnaryOp::HardSigmoid { alpha, beta: 0.5 })
            if is_near(dtype, alpha.into(), 1.0 / 6.0) =>
        {
            (UnaryOp::HardSwish, &[(X, 1.0)], &[(X_GATE, 1.0)])
        }
        Op::Unary(UnaryOp::Clip { min: 0.0, max: 6.0 }) => (
            UnaryOp::HardSwish,
            &[(ONE, 3.0), (X, 1.0)],
            &[(X_GATE, 1.0 / 6.0)],
        ),
        _ => return None,
    };
    Some(Form {
        activation,
        argument,
        result,
    })
}

/// Recognises a gated activation at the node that completes it.
pub fn gated(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let dtype = sweep.fact(node.result).dtype();
    if !dtype.is_float() || !is_arithmetic(node.op) {
        return None;
    }
    let mut parts = SmallVec::new();
    collect_parts(sweep, node.result, OUTER_LEVELS, &mut parts);
    let (activation, x) = parts.iter().find_map(|&gate| {
        let (op, operands) = sweep.definition(gate)?;
        let form = form(op, dtype)?;
        let fits = |&&x: &&ValueId| {
            let expansion = Expansion {
                graph: sweep,
                x,
                gate,
            };
            x < gate
                && sweep.same_type(x, node.result)
                && are_near(dtype, expansion.of(node.result, OUTER_LEVELS), form.result)
                && are_near(
                    dtype,
                    expansion.of(operands[0], INNER_LEVELS),
                    form.argument,
                )
        };
        Some((form.activation, *parts.iter().find(fits)?))
    })?;
    sweep.add(Op::Unary(activation), &[x])
}

fn is_arithmetic(op: &Op) -> bool {
    matches!(
        op,
        Op::Binary(BinaryOp::Add | BinaryOp::Mul | BinaryOp::Div)
    )
}

fn collect_parts(
    graph: &Graph,
    value: ValueId,
    levels: usize,
    parts: &mut SmallVec<[ValueId; 32]>,
) {
    let Some((_, operands)) = graph
        .definition(value)
        .filter(|(op, _)| levels > 0 && is_arithmetic(op))
    else {
        return;
    };
    for &operand in operands {
        parts.push(operand);
        collect_parts(graph, operand, levels - 1, parts);
    }
}

fn are_near(dtype: DType, found: Option<Terms>, wanted: &[(Powers, f64)]) -> bool {
    let has = |found: &Terms, &(powers, coefficient): &(Powers, f64)| {
        found
            .iter()
            .any(|term| term.0 == powers && is_near(dtype, term.1, coefficient))
    };
    found.is_some_and(|found| {
        found.len() == wanted.len() && wanted.iter().all(|term| has(&found, term))
    })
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
        match scalar(value) {
            _ if value == self.x => return Some(smallvec![(X, 1.0)]),
            _ if value == self.gate => return Some(smallvec![((0, 1), 1.0)]),
            Some(number) => return Some(smallvec![(ONE, number)]),
            None => {}
        }
        let (Op::Binary(function), &[a, b]) = self.graph.definition(value)? else {
            return None;
        };
        let levels = levels.checked_sub(1)?;
        let terms = match function {
            BinaryOp::Add => self
                .of(a, levels)?
                .into_iter()
                .chain(self.of(b, levels)?)
                .collect(),
            BinaryOp::Mul => product(&self.of(a, levels)?, &self.of(b, levels)?),
            BinaryOp::Div => product(&self.of(a, levels)?, &[(ONE, scalar(b)?.recip())]),
            BinaryOp::Pow if a == self.x && scalar(b) == Some(3.0) => smallvec![(X_CUBED, 1.0)],
            _ => return None,
        };
        (terms.len() <= 2).then_some(terms)
    }
}

fn product(left: &[(Powers, f64)], right: &[(Powers, f64)]) -> Terms {
    let times = |&((i, j), a): &(Powers, f64)| {
        right
            .iter()
            .map(move |&((k, l), b)| ((i + k, j + l), a * b))
    };
    left.iter().flat_map(times).collect()
}
