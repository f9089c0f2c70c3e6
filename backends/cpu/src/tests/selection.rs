//! Operators that sort, or whose sizes depend on data.

use tindra_ir::op::{BinaryOp, UnaryOp};
use tindra_ir::{Builder, DType, Dim, Op, Tensor, TensorType, ValueId};

use super::harness::{Case, check};

const DTYPES: &[DType] = &[DType::F32, DType::I64, DType::F64, DType::I32, DType::U8];

/// An input with many ties, or one with NaN and both zeros.
fn awkward_input(case: &mut Case, shape: &[usize]) -> ValueId {
    if case.rng.usize(..4) == 0 {
        let special = [f32::NAN, 0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY];
        return case.input_of(shape, |rng| match special.get(rng.usize(..40)) {
            Some(&number) => number,
            None => rng.f32() - 0.5,
        });
    }
    let (dtype, bound) = (case.pick(DTYPES), case.pick(&[2.0, 100.0]));
    case.whole_input(shape, dtype, bound)
}

#[test]
fn the_top_elements_keep_their_order() {
    check(200, |case| {
        let shape = match case.rng.usize(..15) {
            0 => case.pick(&[vec![70_001], vec![2, 40_000], vec![3000, 20]]),
            _ => case.any_shape(),
        };
        let axis = case.rng.usize(..shape.len());
        let length = shape[axis];
        let k = case.pick(&[0, 1, 5, 50, length / 2, length]).min(length);
        let k = Tensor::vector(vec![k as i64]);
        let k = match case.rng.bool() {
            true => case.feed(k),
            false => case.builder.constant(k).unwrap(),
        };
        let op = Op::TopK {
            axis: axis as i64,
            greatest: case.rng.bool(),
        };
        let x = awkward_input(case, &shape);
        case.tolerance = 0.0;
        case.output_all(op, &[x, k]);
    });
}

#[test]
fn distinct_elements() {
    check(80, |case| {
        let length = case.pick(&[0, 1, 9, 300, 301, 1000, 2000, 70_001]);
        let x = awkward_input(case, &[length]);
        let sorted = case.rng.bool();
        case.tolerance = 0.0;
        case.output_all(Op::Unique { axis: 0, sorted }, &[x]);
    });
}

#[test]
fn coordinates_of_what_is_not_zero() {
    check(80, |case| {
        let shape = match case.rng.usize(..10) {
            0 => case.pick(&[vec![], vec![0, 3], vec![3, 200, 301]]),
            _ => case.any_shape(),
        };
        let mut x = awkward_input(case, &shape);
        if case.rng.bool() {
            x = case.builder.cast(x, DType::Bool).unwrap();
        }
        case.output_all(Op::NonZero, &[x]);
    });
}

#[test]
fn overlapping_boxes_are_suppressed() {
    check(80, |case| {
        let (images, classes) = (case.size(2), case.size(4));
        let count = case.pick(&[0, 1, 7, 8, 40, 700]);
        // Whole coordinates make equal, empty and flipped boxes common.
        let boxes = case.input_of(&[images, count, 4], |rng| rng.u8(..12) as f32);
        let scores = case.input_of(&[images, classes, count], |rng| rng.u8(..50) as f32 / 50.0);
        let most = case.pick(&[0, 1, 10, i64::MAX]);
        let [overlap, threshold] = [[0.0, 0.31, 0.73], [0.0, 0.5, 0.9]].map(|choices| {
            let number = case.pick(&choices);
            case.builder.scalar(DType::F32, number).unwrap()
        });
        let most = case.builder.ints(&[most]).unwrap();
        let operands = [boxes, scores, most, overlap, threshold];
        let (centred, given) = (case.rng.bool(), case.rng.usize(4..=5));
        case.output_all(Op::NonMaxSuppression { centred }, &operands[..given]);
    });
}

#[test]
fn a_value_of_unknown_rank_leaves_later_nodes_on_kernels() {
    check(12, |case| {
        let [then, otherwise] = [vec![0], vec![0, 1]].map(|axes| {
            let mut builder = Builder::new();
            let ty = TensorType::new(DType::F32, [Dim::symbol("rows"), 8.into()]);
            let x = builder.input("x", ty).unwrap();
            let y = builder.unsqueeze(x, &axes).unwrap();
            builder.output("y", y).unwrap();
            builder.finish().unwrap().into()
        });
        let condition = case.input_of(&[], fastrand::Rng::bool);
        let x = case.input_of(&[3, 8], fastrand::Rng::f32);
        let unranked = case.add(Op::If { then, otherwise }, &[condition, x]);
        assert!(case.builder.fact(unranked).shape().is_none());

        let (weights, bias) = (case.weights(&[8, 20], 8), case.constant(&[20]));
        let y = case.builder.matmul(unranked, weights).unwrap();
        let y = case.builder.binary(BinaryOp::Add, y, bias).unwrap();
        let y = case.builder.unary(UnaryOp::Tanh, y).unwrap();
        case.output_all(Op::Softmax { axis: -1 }, &[y]);
    });
}
