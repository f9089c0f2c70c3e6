use tindra_ir::op::UnaryOp;
use tindra_ir::{DType, Dim, Op, Tensor, ValueId};

use super::harness::{Case, check};

fn indices(case: &mut Case, shape: &[usize], sizes: &[usize]) -> ValueId {
    let picks = sizes
        .iter()
        .cycle()
        .take(shape.iter().product())
        .map(|&size| case.rng.i64(-(size as i64)..size as i64));
    let tensor = Tensor::from_vec(shape, picks.collect()).unwrap();
    let fixed = tindra_ir::TensorType::from(&tensor);
    if case.rng.bool() {
        case.builder.constant(tensor).unwrap()
    } else {
        case.feed_as(tensor, fixed)
    }
}

fn moved(case: &mut Case, x: ValueId) -> ValueId {
    let shape = case.shape(x);
    if shape.is_empty() || shape.len() > 5 || shape.iter().product::<usize>() > 20_000 {
        return case.builder.reshape(x, &[(-1).into()]).unwrap();
    }
    let (axis, has_elements) = (case.rng.usize(..shape.len()), !shape.contains(&0));
    match case.rng.usize(..8) {
        0 => {
            let mut order: Vec<usize> = (0..shape.len()).collect();
            case.rng.shuffle(&mut order);
            case.builder.transpose(x, &order).unwrap()
        }
        1 => {
            let (start, end, step) = case.pick(&[
                (1, i64::MAX, 1),
                (0, -1, 2),
                (-1, i64::MIN, -1),
                (-2, 0, -2),
                (-3, 99, 1),
            ]);
            let bounds =
                [start, end, axis as i64, step].map(|bound| case.builder.ints(&[bound]).unwrap());
            case.add(Op::Slice, &[&[x], &bounds[..]].concat())
        }
        2 => case.add(Op::Flatten { axis: axis as i64 }, &[x]),
        3 => {
            let target: Vec<Dim> = (axis..=shape.len())
                .map(|k| Dim::from(if k == axis { 3 } else { 1 }))
                .collect();
            let (x, target) = (
                case.builder.unsqueeze(x, &[axis as i64]).unwrap(),
                case.builder.dims(&target).unwrap(),
            );
            case.add(Op::Expand, &[x, target])
        }
        4 | 5 => {
            let computed = case.builder.unary(UnaryOp::Abs, x).unwrap();
            let parts: Vec<ValueId> = (0..case.rng.usize(1..4))
                .map(|_| case.pick(&[x, computed]))
                .collect();
            case.add(Op::Concat { axis: axis as i64 }, &parts)
        }
        6 if has_elements => {
            let own = case.pick(&[vec![], vec![1], vec![5], vec![2, 3]]);
            let indices = indices(case, &own, &shape[axis..=axis]);
            case.add(Op::Gather { axis: axis as i64 }, &[x, indices])
        }
        7 if has_elements => {
            let batch_dims = case.rng.usize(..=axis);
            let own = [&shape[..batch_dims], &[3, axis + 1 - batch_dims]].concat();
            let indices = indices(case, &own, &shape[batch_dims..=axis]);
            case.add(Op::GatherNd { batch_dims }, &[x, indices])
        }
        _ => x,
    }
}

#[test]
fn chains_of_views_and_copies() {
    check(600, |case| {
        let rank = case.rng.usize(1..5);
        let shape: Vec<usize> = (0..rank)
            .map(|_| case.size([300, 80, 18, 6][rank - 1]))
            .collect();
        let (x, scale) = (
            case.input(&shape),
            case.builder.scalar(DType::F32, 100.0).unwrap(),
        );
        let x = case
            .builder
            .binary(tindra_ir::op::BinaryOp::Mul, x, scale)
            .unwrap();
        let dtype = case.pick(&[DType::F32, DType::F32, DType::I64, DType::I8, DType::F16]);
        let mut values = vec![case.builder.cast(x, dtype).unwrap()];
        for _ in 0..case.rng.usize(1..6) {
            let next = moved(case, values[values.len() - 1]);
            values.push(next);
        }
        let also = case.pick(&values);
        case.tolerance = 0.0;
        [values[values.len() - 1], also]
            .into_iter()
            .for_each(|value| case.output(value));
    });
}
