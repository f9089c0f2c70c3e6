use tindra_ir::op::{BinaryOp, Norm, Pool, PoolOp, ReduceOp, Window};
use tindra_ir::{DType, Dim, Op, TensorType};

use super::harness::{Case, check};

fn shape(case: &mut Case) -> Vec<usize> {
    let rank = case.rng.usize(1..5);
    (0..rank)
        .map(|_| case.size([2500, 70, 18, 9][rank - 1]))
        .collect()
}

#[test]
fn softmax_along_any_axis() {
    check(150, |case| {
        let shape = shape(case);
        let (x, spread) = (case.input(&shape), case.pick(&[1.0, 20.0]));
        let spread = case.builder.scalar(DType::F32, spread).unwrap();
        let (x, axis) = (
            case.builder.binary(BinaryOp::Mul, x, spread).unwrap(),
            case.rng.i64(0..shape.len() as i64),
        );
        let y = case.add(Op::Softmax { axis }, &[x]);
        case.output(y);
    });
}

#[test]
fn norms() {
    check(200, |case| {
        let shape = shape(case);
        let (axis, is_centred) = (case.rng.usize(..shape.len()), case.rng.bool());
        let mut operands = vec![case.input(&shape)];
        for _ in 0..case.rng.usize(..=1 + usize::from(is_centred)) {
            let own = case.pick(&[&shape[axis..], &shape[shape.len() - 1..], &[], &shape]);
            operands.push(if case.rng.bool() {
                case.constant(own)
            } else {
                case.input(own)
            });
        }
        let norm = Norm::new(axis as i64, 1e-3);
        let y = case.add(
            if is_centred {
                Op::LayerNorm(norm)
            } else {
                Op::RmsNorm(norm)
            },
            &operands,
        );
        case.output(y);
    });
}

#[test]
fn group_and_instance_norms_of_images() {
    check(80, |case| {
        let (batch, groups, each, height, width) = (
            case.pick(&[1, 2]),
            case.size(9),
            case.pick(&[1, 3, 8]),
            case.size(20),
            case.size(20),
        );
        let shape = [batch, groups * each, height, width];
        let (tensor, size) = (case.floats(&shape), |k: usize| {
            if k == 1 {
                shape[k].into()
            } else {
                Dim::symbol(&format!("d{k}"))
            }
        });
        let dims: Vec<Dim> = (0..4).map(size).collect();
        let x = case.feed_as(tensor, TensorType::new(DType::F32, dims.clone()));
        let x = case.add(
            Op::Pool(Pool::new(PoolOp::Max, &[1, 1], Window::default())),
            &[x],
        );
        let (pixels, lead) = (&dims[2] * &dims[3], vec![dims[0].clone(), groups.into()]);
        let (grouped, own) = match case.rng.usize(..3) {
            _ if each == 1 => (dims.clone(), vec![groups, 1, 1]),
            0 => ([lead, vec![pixels * each]].concat(), vec![groups, 1]),
            _ => (
                [lead, vec![each.into(), pixels]].concat(),
                case.pick(&[vec![groups, each, 1], vec![each, 1]]),
            ),
        };
        let mut operands = vec![if each == 1 {
            x
        } else {
            case.builder.reshape(x, &grouped).unwrap()
        }];
        (0..case.rng.usize(..3)).for_each(|_| operands.push(case.constant(&own)));
        let y = case.add(Op::LayerNorm(Norm::new(2, 1e-2)), &operands);
        let y = if each == 1 {
            y
        } else {
            case.builder.reshape(y, &dims).unwrap()
        };
        let y = case.epilogue(y, 1);
        case.output(y);
    });
}

#[test]
fn reductions_over_any_axes() {
    check(300, |case| {
        let mut shape = shape(case);
        shape[0] *= usize::from(case.rng.usize(..12) > 0);
        let axes: Vec<i64> = (0..shape.len() as i64)
            .filter(|_| case.rng.bool())
            .collect();
        let (x, op) = (
            case.input(&shape),
            case.pick(&[ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Max, ReduceOp::Min]),
        );
        let y = case.builder.reduce(op, x, &axes, case.rng.bool()).unwrap();
        case.output(y);
    });
}

#[test]
fn searches_among_equals_and_nans() {
    check(150, |case| {
        let shape = shape(case);
        let kinds = case.pick(&[
            &[1.0, -2.0, 0.0, -0.0, 7.5][..],
            &[f32::NEG_INFINITY],
            &[3.0, f32::INFINITY, 4.0, f32::NAN],
        ]);
        let elements = (0..shape.iter().product())
            .map(|_| case.pick(kinds))
            .collect();
        let (x, axis) = (
            case.feed(tindra_ir::Tensor::from_vec(&shape, elements).unwrap()),
            case.rng.i64(0..shape.len() as i64),
        );
        let (greatest, last) = (case.rng.bool(), case.rng.bool());
        let y = case.add(
            Op::ArgExtreme {
                axis,
                greatest,
                last,
            },
            &[x],
        );
        case.output(y);
    });
}
