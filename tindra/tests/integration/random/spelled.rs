//! Norms and activations as exporters spell them out.

use tindra::ir::op::BinaryOp::{Add, Div, Mul, Pow, Sub};
use tindra::ir::op::{Reduce, ReduceOp, UnaryOp};
use tindra::ir::{Dim, Op, ValueId};

use super::grower::Grower;

fn mean(g: &mut Grower, x: ValueId, axes: &[i64]) -> Option<ValueId> {
    let reduce = Reduce::new(
        g.dice.mostly(ReduceOp::Mean, ReduceOp::Sum),
        g.dice.mostly(true, false),
    );
    let axes = g.dice.mostly(axes, &[0]);
    let shape = g.shape(x);
    let size = |&axis: &i64| &shape[axis.rem_euclid(shape.len() as i64) as usize];
    let is_filled = axes.iter().all(|axis| Dim::from(0).is_below(size(axis)));
    let operands = [x, g.ints(axes)];
    if is_filled {
        g.add(Op::Reduce(reduce), &operands)
    } else {
        None
    }
}

pub fn norm(g: &mut Grower, mut x: ValueId) -> Option<ValueId> {
    let last = g.shape(x).len().checked_sub(1)?;
    let axes = g
        .dice
        .pick(&[vec![-1], vec![-1], vec![last as i64], vec![-1, -2]]);
    if g.dice.chance(40) {
        let residual = g.peer(x);
        x = g.binary(Add, x, residual)?;
    }
    let mut deviation = x;
    if g.dice.chance(60) {
        let centre = mean(g, x, &axes)?;
        let [a, b] = g.dice.mostly([x, centre], [centre, x]);
        deviation = g.binary(Sub, a, b)?;
    }
    let (squared, exponent) = (g.dice.mostly(deviation, x), g.dice.mostly(2.0, 4.0));
    let square = if g.dice.chance(70) {
        g.with_number(Pow, squared, exponent)?
    } else {
        g.binary(Mul, squared, squared)?
    };
    let variance = mean(g, square, &axes)?;
    let padded = g.with_number(Add, variance, 0.05)?;
    let root = g.unary(UnaryOp::Sqrt, padded)?;
    let factor = match g.dice.below(4) {
        0 => g.unary(UnaryOp::Reciprocal, root),
        1 => {
            let exponent = g.dice.mostly(-0.5, 0.5);
            g.with_number(Pow, padded, exponent)
        }
        _ => None,
    };
    let mut result = g.binary(
        if factor.is_some() { Mul } else { Div },
        deviation,
        factor.unwrap_or(root),
    )?;
    for function in g.dice.mostly([Mul, Add], [Add, Mul]) {
        if g.dice.chance(80) {
            let weights = g.per_channel(result, last)?;
            result = g.binary(function, result, weights)?;
        }
    }
    Some(result)
}

/// `x * gate * factor`, in any association.
fn product(g: &mut Grower, x: ValueId, gate: ValueId, factor: f32) -> Option<ValueId> {
    let (other, factor) = (g.peer(x), g.dice.mostly(factor, factor * 1.01));
    let mut pair = [g.dice.mostly(x, other), gate];
    g.dice.shuffle(&mut pair);
    if g.dice.chance(60) {
        let scaled = g.scaled(pair[0], factor)?;
        return g.binary(Mul, scaled, pair[1]);
    }
    let product = g.binary(Mul, pair[0], pair[1])?;
    g.scaled(product, factor)
}

pub fn activation(g: &mut Grower, x: ValueId) -> Option<ValueId> {
    let mut near = |number: f32| g.dice.mostly(number, number * 1.02);
    let (root_half, cubic, slope, one, three) = (
        near(0.5f32.sqrt()),
        near(0.044715),
        near(0.797_884_6),
        near(1.0),
        near(3.0),
    );
    let (gate, factor) = match g.dice.below(6) {
        0 => {
            let argument = g.scaled(x, root_half)?;
            let erf = g.unary(UnaryOp::Erf, argument)?;
            (g.with_number(Add, erf, one)?, 0.5)
        }
        form @ (1 | 2) => {
            let inner = if form == 1 {
                let cube = g.with_number(Pow, x, 3.0)?;
                let term = g.scaled(cube, cubic)?;
                g.binary(Add, x, term)?
            } else {
                let square = product(g, x, x, cubic)?;
                let sum = g.with_number(Add, square, 1.0)?;
                g.binary(Mul, x, sum)?
            };
            let argument = g.scaled(inner, slope)?;
            let tanh = g.unary(UnaryOp::Tanh, argument)?;
            (g.with_number(Add, tanh, one)?, 0.5)
        }
        3 => {
            let argument = g.scaled(x, one)?;
            (g.unary(UnaryOp::Sigmoid, argument)?, 1.0)
        }
        4 => (
            g.unary(
                UnaryOp::HardSigmoid {
                    alpha: 0.5 / three,
                    beta: 0.5 * one,
                },
                x,
            )?,
            1.0,
        ),
        _ => {
            let shifted = g.with_number(Add, x, three)?;
            (
                g.unary(
                    UnaryOp::Clip {
                        min: 0.0,
                        max: 6.0 * one,
                    },
                    shifted,
                )?,
                1.0 / 6.0,
            )
        }
    };
    product(g, x, gate, factor)
}
