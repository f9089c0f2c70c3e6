//! The gather and scatter families.

use tindra_ir::op::{BinaryOp, UnaryOp};
use tindra_ir::{DType, Op, ValueId};

use super::harness::{Case, check};

const DTYPES: &[DType] = &[DType::F32, DType::F32, DType::I64, DType::I32, DType::F64];
const COMBINATIONS: &[Option<BinaryOp>] = &[
    None,
    Some(BinaryOp::Add),
    Some(BinaryOp::Min),
    Some(BinaryOp::Max),
];

/// Indices into axes of these sizes, which take turns. Many repeat, and half are negative.
fn indices(case: &mut Case, shape: &[usize], sizes: &[usize]) -> ValueId {
    let mut sizes = sizes.iter().cycle();
    case.input_of(shape, |rng| {
        let size = *sizes.next().unwrap() as i64;
        rng.i64(-size..size)
    })
}

/// Now and then large enough to be cut into pieces.
fn data_shape(case: &mut Case) -> Vec<usize> {
    if case.rng.usize(..20) == 0 {
        case.pick(&[vec![150_001], vec![3, 50_000], vec![9000, 17]])
    } else {
        case.any_shape()
    }
}

/// The shape of indices along `axis`. Its other axes may be shorter than the data's.
fn index_shape(case: &mut Case, shape: &[usize], axis: usize) -> Vec<usize> {
    let mut own = shape.to_vec();
    for size in &mut own {
        *size = case.pick(&[*size, *size, size.div_ceil(2)]);
    }
    own[axis] = case.rng.usize(..=shape[axis] + 5);
    own
}

#[test]
fn elements_are_gathered() {
    check(150, |case| {
        let shape = data_shape(case);
        let axis = case.rng.usize(..shape.len());
        let dtype = case.pick(&[DType::F32, DType::I64, DType::I8, DType::F16]);
        let x = case.whole_input(&shape, dtype, 100.0);
        let own = index_shape(case, &shape, axis);
        let mut picks = indices(case, &own, &shape[axis..=axis]);
        if case.rng.bool() {
            picks = case.builder.cast(picks, DType::I32).unwrap();
        }
        case.tolerance = 0.0;
        case.output_all(Op::GatherElements { axis: axis as i64 }, &[x, picks]);
    });
}

#[test]
fn elements_are_scattered_in_order() {
    check(200, |case| {
        let shape = data_shape(case);
        let axis = case.rng.usize(..shape.len());
        let dtype = case.pick(DTYPES);
        let x = case.whole_input(&shape, dtype, 100.0);
        let own = index_shape(case, &shape, axis);
        let picks = indices(case, &own, &shape[axis..=axis]);
        let updates = case.whole_input(&own, dtype, 100.0);
        let op = Op::ScatterElements {
            axis: axis as i64,
            combine: case.pick(COMBINATIONS),
        };
        case.tolerance = 0.0;
        case.output_all(op, &[x, picks, updates]);
        read_again(case, x);
    });
}

#[test]
fn slices_are_scattered_in_order() {
    check(200, |case| {
        let shape = data_shape(case);
        let depth = case.rng.usize(1..=shape.len());
        let dtype = case.pick(DTYPES);
        let x = case.whole_input(&shape, dtype, 100.0);
        let outer = case.pick(&[vec![], vec![0], vec![1], vec![7], vec![2, 3]]);
        let picks = indices(case, &[&outer[..], &[depth]].concat(), &shape[..depth]);
        let updates = case.whole_input(&[&outer, &shape[depth..]].concat(), dtype, 100.0);
        let combine = case.pick(COMBINATIONS);
        case.tolerance = 0.0;
        case.output_all(Op::ScatterNd { combine }, &[x, picks, updates]);
        read_again(case, x);
    });
}

/// Now and then gives `x` a later reader, so that a scatter must not write over it.
fn read_again(case: &mut Case, x: ValueId) {
    if case.rng.bool() {
        case.output_all(Op::Unary(UnaryOp::Neg), &[x]);
    }
}
