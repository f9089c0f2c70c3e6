//! Operators that move elements, with the shape arithmetic that exporters put around them.

use tindra::ir::op::BinaryOp;
use tindra::ir::{Dim, Op, Tensor, ValueId};

use super::grower::Grower;

pub fn view(g: &mut Grower, mut x: ValueId) -> Option<ValueId> {
    for _ in 0..1 + g.dice.below(4) {
        let mut shape = g.shape(x);
        let (rank, axis) = (shape.len(), g.dice.below(shape.len()));
        let listed = g.ints(&[axis as i64]);
        x = match g.dice.below(10) {
            0..3 => {
                let mut permutation: Vec<usize> = (0..rank).collect();
                g.dice.shuffle(&mut permutation);
                g.transpose(x, &permutation)?
            }
            3 if axis + 1 < rank => {
                let inner = shape.remove(axis + 1);
                shape[axis] = &shape[axis] * inner;
                g.reshape(x, &shape)?
            }
            4 if rank < 5 => split_axis(g, x, axis)?,
            5 if rank < 5 => {
                let thin = g.add(Op::Unsqueeze, &[x, listed])?;
                shape.insert(axis, g.dice.pick(&[1.into(), 2.into(), Dim::symbol("b")]));
                g.expand(thin, &shape)?
            }
            6 if shape.get(axis)?.is(1) => g.add(Op::Squeeze, &[x, listed])?,
            7 => g.add(Op::Flatten { axis: axis as i64 }, &[x])?,
            _ => cut(g, x)?,
        };
    }
    Some(x)
}

/// Splits an axis in two, by a shape that the graph computes.
fn split_axis(g: &mut Grower, x: ValueId, axis: usize) -> Option<ValueId> {
    let size = g.shape(x).get(axis)?.clone();
    let factor = g.dice.pick(&[2, 3, 4]);
    let factor = if size.div_floor(&factor.into()) * factor == size {
        factor
    } else {
        1
    };
    let shape = g.private(Op::Shape, &[x])?;
    let before = g.builder.slice(shape, 0, 0, axis).ok()?;
    let after = g.builder.slice(shape, 0, axis + 1, i64::MAX).ok()?;
    let parts = g.dice.pick(&[[-1, factor], [factor, -1]]);
    let parts = g.ints(&parts);
    let target = g.private(Op::Concat { axis: 0 }, &[before, parts, after])?;
    g.add(Op::Reshape { zero_copies: false }, &[x, target])
}

/// A slice or a gather along one axis.
pub fn cut(g: &mut Grower, x: ValueId) -> Option<ValueId> {
    let axis = g.dice.below(g.shape(x).len()) as i64;
    if g.dice.chance(40) {
        let indices = g.dice.pick(&[
            Tensor::scalar(0i64),
            Tensor::scalar(-1i64),
            Tensor::vector(vec![0i64]),
            Tensor::vector(vec![0i64, 1]),
            Tensor::vector(vec![1i64, 0, 1]),
        ]);
        let indices = g.constant(indices);
        return g.add(Op::Gather { axis }, &[x, indices]);
    }
    let (first, last) = (i64::MIN, i64::MAX);
    let [start, end, step] = g.dice.pick(&[
        [0, 1, 1],
        [-1, last, 1],
        [1, last, 1],
        [0, last, 1],
        [0, last, 2],
        [1, 4, 1],
        [-1, first, -1],
        [3, 1, 1],
    ]);
    let operands = [
        x,
        g.ints(&[start]),
        g.ints(&[end]),
        g.ints(&[axis]),
        g.ints(&[step]),
    ];
    g.add(Op::Slice, &operands)
}

/// Adds rows of a table that are looked up by position.
pub fn positions(g: &mut Grower, x: ValueId) -> Option<ValueId> {
    const ROWS: usize = 80;
    let [rows, width] = g.shape(x).last_chunk::<2>()?.clone();
    let (start, step) = (g.dice.pick(&[0i64, 0, 2, -3]), g.dice.mostly(1i64, 2));
    let indices = if g.dice.chance(50) {
        let table = Tensor::from_vec(
            &[1, ROWS],
            (0..ROWS as i64).map(|i| start + i * step).collect(),
        )
        .unwrap();
        let table = g.constant(table);
        g.builder.slice(table, 1, 0, rows).ok()?
    } else if g.dice.chance(30) {
        return as_strided(g, x);
    } else {
        let limit = g.builder.dims(&[rows * step + start]).ok()?;
        let operands = [
            g.constant(Tensor::scalar(start)),
            g.builder.squeeze(limit, &[0]).ok()?,
            g.constant(Tensor::scalar(step)),
        ];
        g.private(Op::Range, &operands)?
    };
    let table = g.weights(&[ROWS, width.size().filter(|&width| width <= 64)?], 1.0);
    let looked_up = g.add(Op::Gather { axis: 0 }, &[table, indices])?;
    g.binary(BinaryOp::Add, x, looked_up)
}

/// Reads the elements of `x` by computed offsets, as torch exports `as_strided`.
fn as_strided(g: &mut Grower, x: ValueId) -> Option<ValueId> {
    let shape = g.shape(x);
    let (width, outer) = shape.split_last()?;
    let (width, rows) = (width.fixed()?, outer.iter().product::<Dim>());
    let (stride, count) = (
        g.dice.mostly(width, width - 1),
        g.dice.mostly(width, width / 2),
    );
    let limit = g.builder.dims(&[rows]).ok()?;
    let [zero, one, stride] = [0, 1, stride].map(|number| g.constant(Tensor::scalar(number)));
    let rows = g.private(Op::Range, &[zero, limit, one])?;
    let starts = g.private(Op::Binary(BinaryOp::Mul), &[rows, stride])?;
    let offsets = g.ints(&Vec::from_iter(0..count));
    let [starts, offsets] = match g.dice.chance(85) {
        true => [g.builder.unsqueeze(starts, &[1]).ok()?, offsets],
        false => [starts, g.builder.unsqueeze(offsets, &[1]).ok()?],
    };
    let indices = g.private(Op::Binary(BinaryOp::Add), &[starts, offsets])?;
    let flat = g.reshape(x, &[shape.iter().product()])?;
    g.add(Op::Gather { axis: 0 }, &[flat, indices])
}
