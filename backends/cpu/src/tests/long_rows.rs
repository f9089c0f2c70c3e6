//! Operators along one axis, which is cut into pieces where it is long.

use tindra_ir::op::{Cumulate, CumulateOp, Norm, ReduceOp};
use tindra_ir::{Builder, DType, Op, Tensor, TensorType};

use super::harness::{Case, check, run};
use crate::Cpu;

fn long_shape(case: &mut Case) -> [usize; 2] {
    [case.size(2), case.pick(&[33_000, 70_001, 140_003])]
}

#[test]
fn statistics_of_long_rows() {
    check(24, |case| {
        let shape = long_shape(case);
        let x = case.input(&shape);
        let search = Op::ArgExtreme {
            axis: 1,
            greatest: case.rng.bool(),
            last: case.rng.bool(),
        };
        let ties = case.whole_input(&shape, DType::F32, 50.0);
        case.output_all(search, &[ties]);
        case.output_all(Op::LayerNorm(Norm::new(1, 1e-5)), &[x]);
        case.output_all(Op::RmsNorm(Norm::new(1, 1e-5)), &[x]);
        for op in [ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Max] {
            let y = case.builder.reduce(op, ties, &[1], false).unwrap();
            case.output(y);
        }
    });
}

#[test]
fn a_softmax_of_long_rows() {
    check(8, |case| {
        let shape = long_shape(case);
        let x = case.whole_input(&shape, DType::F32, 10.0);
        case.relative_above = Some(0.0);
        case.output_all(Op::Softmax { axis: 1 }, &[x]);
    });
}

#[test]
fn running_sums() {
    check(150, |case| {
        let shape = match case.rng.usize(..12) {
            0 => long_shape(case).to_vec(),
            _ => case.any_shape(),
        };
        let dtype = case.pick(&[DType::F32, DType::F64, DType::I64, DType::I32]);
        let x = case.whole_input(&shape, dtype, 20.0);
        let mut op = Cumulate::new(CumulateOp::Sum);
        (op.exclusive, op.reverse) = (case.rng.bool(), case.rng.bool());
        let axis = case.rng.usize(..shape.len());
        let axis = case.builder.scalar(DType::I64, axis as f64).unwrap();
        case.tolerance = 0.0;
        case.output_all(Op::Cumulate(op), &[x, axis]);
    });
}

fn transform(case: &mut Case, rows: usize, length: usize) {
    let (inverse, onesided) = (case.rng.bool(), case.rng.bool());
    let parts = match (onesided, inverse) {
        (true, true) => 2,
        (true, false) => 1,
        _ => case.rng.usize(1..=2),
    };
    let stored = case.pick(&[length, length, length + 3, length / 2 + 1]);
    let axis = case.rng.usize(..2);
    let mut shape = [rows, rows, parts];
    shape[axis] = stored;
    let x = case.input(&shape);
    let dtype = case.pick(&[DType::F32, DType::F32, DType::F64]);
    let x = case.builder.cast(x, dtype).unwrap();
    let [axis, length] = [axis, length].map(|n| case.builder.scalar(DType::I64, n as f64).unwrap());
    case.output_all(Op::Dft { inverse, onesided }, &[x, axis, length]);
}

#[test]
fn fourier_transforms() {
    check(120, |case| {
        let (rows, length) = (case.size(9), case.pick(&[1, 2, 3, 16, 20, 97, 400]));
        transform(case, rows, length);
    });
}

#[test]
fn fourier_transforms_with_a_large_prime_factor() {
    check(24, |case| {
        let length = case.pick(&[521, 6 * 523, 4099]);
        transform(case, 2, length);
    });
}

#[test]
fn fourier_transforms_that_take_several_pieces() {
    check(4, |case| {
        let length = case.pick(&[1 << 17, 100_000]);
        transform(case, 1, length);
    });
}

/// Both backends take such a length as a convolution, so this compares with the exact answer.
#[test]
fn a_long_transform_of_prime_length_finds_an_impulse() {
    let (length, position) = (131_101, 777);
    let mut signal = vec![0f32; length];
    signal[position] = 1.0;
    let signal = Tensor::from_vec(&[length, 1], signal).unwrap();
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::from(&signal)).unwrap();
    let axis = builder.scalar(DType::I64, 0.0).unwrap();
    let (inverse, onesided) = (false, false);
    let y = builder.add(Op::Dft { inverse, onesided }, &[x, axis]);
    builder.output("y", y.unwrap()).unwrap();

    let outputs = run(&Cpu::new(), &builder.finish().unwrap(), &[signal.into()]).unwrap();
    let spectrum = outputs[0].tensor().unwrap().to_floats().unwrap();
    assert_eq!(spectrum.len(), 2 * length);
    for (k, bin) in spectrum.chunks(2).enumerate() {
        let angle = -std::f64::consts::TAU * (k * position) as f64 / length as f64;
        let error = (bin[0] - angle.cos()).hypot(bin[1] - angle.sin());
        assert!(error < 1e-5, "bin {k} is {bin:?}");
    }
}
