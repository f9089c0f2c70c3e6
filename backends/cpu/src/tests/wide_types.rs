//! Arithmetic in `f64` and in integers, which must not pass through `f32`.

use tindra_ir::op::{BinaryOp, Norm, ReduceOp, UnaryOp};
use tindra_ir::{DType, Op};

use super::harness::check;

#[test]
fn doubles_keep_their_digits() {
    check(60, |case| {
        let [rows, depth, columns] = [30, 300, 40].map(|most| case.size(most));
        let a = case.input_of(&[2, rows, depth], |rng| rng.f64() - 0.5);
        let b = case.input_of(&[depth, columns], |rng| rng.f64() - 0.5);
        let product = case.builder.matmul(a, b).unwrap();
        let function = case.pick(&[UnaryOp::Exp, UnaryOp::Tanh, UnaryOp::Sin, UnaryOp::Erf]);
        let y = case.builder.unary(function, product).unwrap();
        let y = case.builder.binary(BinaryOp::Mul, y, product).unwrap();
        let axis = case.rng.i64(0..3);
        case.output_all(Op::Softmax { axis }, &[y]);
        case.output_all(Op::LayerNorm(Norm::new(axis, 1e-3)), &[y]);
        let mean = case.builder.reduce(ReduceOp::Mean, y, &[axis], false);
        case.output(mean.unwrap());
        case.tolerance = 1e-12;
    });
}

#[test]
fn integers_are_exact_beyond_the_range_of_floats() {
    check(60, |case| {
        let [rows, depth, columns] = [20, 40, 20].map(|most| case.size(most));
        let dtype = case.pick(&[DType::I64, DType::I32]);
        let bound = if dtype == DType::I64 { 1e8 } else { 5e3 };
        let a = case.whole_input(&[rows, depth], dtype, bound);
        let b = case.whole_input(&[depth, columns], dtype, bound);
        let product = case.builder.matmul(a, b).unwrap();
        let divisor = case.builder.scalar(dtype, -977.0).unwrap();
        let op = case.pick(&[BinaryOp::Div, BinaryOp::Mod, BinaryOp::Sub, BinaryOp::Max]);
        let y = case.builder.binary(op, product, divisor).unwrap();
        let (op, axis) = (
            case.pick(&[ReduceOp::Max, ReduceOp::Min]),
            case.rng.i64(0..2),
        );
        let extreme = case.builder.reduce(op, y, &[axis], true).unwrap();
        let sum = case
            .builder
            .reduce(ReduceOp::Sum, a, &[axis], true)
            .unwrap();
        for value in [y, extreme, sum] {
            case.output(value);
        }
    });
}
