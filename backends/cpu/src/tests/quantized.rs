//! Scales here are powers of two wherever results are rounded, so the oracle's floats are exact and
//! so must ours be.

use tindra_backend::{Backend, CompileOptions};
use tindra_ir::op::{
    BinaryOp, Conv, MatMul, Padding, Pool, PoolOp, Quantization, ReduceOp, UnaryOp, Window,
};
use tindra_ir::{Bindings, DType, Op, Tensor, ValueId};

use super::convolution::{any_geometry, depthwise, window};
use super::harness::{Case, check};
use super::products::bytes;
use crate::Cpu;

fn parameters(case: &mut Case, dtype: DType, scale: f32) -> [ValueId; 2] {
    let spread = case.pick(&[10, 127]);
    [Tensor::scalar(scale), bytes(case, dtype, &[], spread)]
        .map(|tensor| case.builder.constant(tensor).unwrap())
}

fn real_input(case: &mut Case, shape: &[usize], scale: f32) -> ValueId {
    let dtype = case.pick(&[DType::U8, DType::I8]);
    let (tensor, [scale, zero]) = (
        bytes(case, dtype, shape, 127),
        parameters(case, dtype, scale),
    );
    let x = case.feed(tensor);
    case.add(Op::Dequantize(Quantization::along(1)), &[x, scale, zero])
}

fn real_weights(case: &mut Case, shape: &[usize], axis: usize) -> ValueId {
    let (dtype, spread) = (
        case.pick(&[DType::U8, DType::I8, DType::I8]),
        case.pick(&[30, 50, 127]),
    );
    let each = case.pick(&[vec![], vec![shape[axis]]]);
    let scales = (0..each.iter().product())
        .map(|_| case.pick(&[1.0f32, 0.5]) / 128.0)
        .collect();
    let mut zero = bytes(case, dtype, &each, 20);
    if case.rng.usize(..4) > 0 {
        zero.bytes_mut()
            .unwrap()
            .fill(if dtype == DType::U8 { 128 } else { 0 });
    }
    let operands = [
        bytes(case, dtype, shape, spread),
        Tensor::from_vec(&each, scales).unwrap(),
        zero,
    ];
    let operands = operands.map(|tensor| case.builder.constant(tensor).unwrap());
    case.add(Op::Dequantize(Quantization::along(axis as i64)), &operands)
}

/// The bytes, their scale and their zero point.
fn quantize(case: &mut Case, x: ValueId) -> [ValueId; 3] {
    let (dtype, scale) = (
        case.pick(&[DType::U8, DType::I8]),
        case.pick(&[0.25, 0.0625]),
    );
    let [scale, zero] = parameters(case, dtype, scale);
    [
        case.add(Op::Quantize(Quantization::along(1)), &[x, scale, zero]),
        scale,
        zero,
    ]
}

fn round(case: &mut Case, x: ValueId) -> ValueId {
    let operands = quantize(case, x);
    case.add(Op::Dequantize(Quantization::along(1)), &operands)
}

fn bias(case: &mut Case, shape: &[usize]) -> ValueId {
    let numbers = (0..shape.iter().product())
        .map(|_| case.rng.i32(-64..64) as f32 / 32.0)
        .collect();
    case.builder
        .constant(Tensor::from_vec(shape, numbers).unwrap())
        .unwrap()
}

/// Appends what quantizers put after a product, and makes that an output.
fn end(case: &mut Case, mut y: ValueId, axis: usize) {
    let shape = case.shape(y);
    if case.rng.bool() {
        y = round(case, y);
    }
    if case.rng.bool() {
        let row: Vec<usize> = (axis..shape.len())
            .map(|k| if k == axis { shape[k] } else { 1 })
            .collect();
        let term = match case.rng.usize(..4) {
            0 => bias(case, &row),
            kind => {
                // Computed, so that the result may take its place.
                let (x, dims) = (
                    real_input(case, &shape, 0.03125),
                    case.builder.fact(y).shape().unwrap().to_vec(),
                );
                let x = case.builder.reshape(x, &dims).unwrap();
                if kind == 1 {
                    case.builder.unary(UnaryOp::Neg, x).unwrap()
                } else {
                    round(case, x)
                }
            }
        };
        y = case.builder.binary(BinaryOp::Add, term, y).unwrap();
    }
    let leaky = UnaryOp::LeakyRelu { alpha: 0.25 };
    if let Some(op) = case.pick(&[
        None,
        Some(UnaryOp::Relu),
        Some(UnaryOp::Clip {
            min: -1.3,
            max: 6.0,
        }),
        Some(leaky),
    ]) {
        y = case.builder.unary(op, y).unwrap();
    }
    match case.rng.usize(..3) {
        0 => y = quantize(case, y)[0],
        1 => y = round(case, y),
        _ => {}
    }
    case.tolerance = 0.0;
    case.output(y);
}

fn convolve(case: &mut Case, conv: Conv, image: &[usize], weights: &[usize]) {
    let mut operands = vec![
        real_input(case, image, 0.015625),
        real_weights(case, weights, 0),
    ];
    if case.rng.bool() {
        operands.push(bias(case, &weights[..1]));
    }
    let y = case.add(Op::Conv(conv), &operands);
    end(case, y, 1);
    // Unoptimised, the weights are no constants.
    case.may_fall_back = !case.optimizes;
    assert!(case.steps().iter().any(|step| step.starts_with("Int8")));
}

#[test]
fn quantized_convolutions_of_any_geometry() {
    check(160, |case| {
        let (conv, image, weights) = any_geometry(case);
        convolve(case, conv, &image, &weights);
    });
}

#[test]
fn quantized_depthwise_convolutions() {
    check(120, |case| {
        let (conv, image, weights) = depthwise(case);
        convolve(case, conv, &image, &weights);
    });
}

fn same_size() -> Conv {
    let mut window = Window::default();
    window.padding = Padding::SameUpper;
    Conv::new(window, 1)
}

#[test]
fn quantized_winograd_convolutions() {
    check(15, |case| {
        let (depth, filters) = (case.pick(&[48, 64, 68, 100]), case.pick(&[16, 27]));
        let image = case.pick(&[[1, depth, 12, 12], [2, depth, 11, 15], [1, depth, 31, 28]]);
        convolve(case, same_size(), &image, &[filters, depth, 3, 3]);
    });
}

#[test]
fn the_largest_bytes_overflow_no_convolution() {
    // Either side of what Winograd's algorithm can hold, and signs that give its transforms their
    // greatest values.
    for (depth, weight, alternates) in [
        (112, 127i8, false),
        (116, -128, false),
        (64, -128, true),
        (160, 127, true),
    ] {
        check(1, |case| {
            let pixel = |at: usize| {
                if alternates && (at % 12 / 2 + at / 24).is_multiple_of(2) {
                    0u8
                } else {
                    255
                }
            };
            let x = case.feed(
                Tensor::from_vec(&[1, depth, 12, 12], (0..depth * 144).map(pixel).collect())
                    .unwrap(),
            );
            let weights =
                Tensor::from_vec(&[16, depth, 3, 3], vec![weight; 16 * depth * 9]).unwrap();
            let constants = [weights, Tensor::scalar(0u8), Tensor::scalar(0i8)];
            let [weights, zero, weight_zero] =
                constants.map(|tensor| case.builder.constant(tensor).unwrap());
            let y = case.add(
                Op::ConvInteger(same_size()),
                &[x, weights, zero, weight_zero],
            );
            case.output(y);
        });
    }
}

#[test]
fn quantized_matrix_products() {
    check(160, |case| {
        let (rows, depth, columns) = (
            case.size(150),
            case.pick(&[3, 16, 45, 90, 410]),
            case.size(140),
        );
        let (is_transposed, shape) = (
            case.rng.bool(),
            case.pick(&[vec![rows, depth], vec![2, rows / 4 + 1, depth]]),
        );
        let x = real_input(case, &shape, 0.015625);
        let weights = match is_transposed {
            true => real_weights(case, &[columns, depth], 0),
            false => real_weights(case, &[depth, columns], 1),
        };
        let y = case.add(
            Op::MatMul(if is_transposed {
                MatMul::transposed_b()
            } else {
                MatMul::default()
            }),
            &[x, weights],
        );
        end(case, y, shape.len() - 1);
        assert!(
            case.steps()
                .iter()
                .any(|step| step.starts_with("Int8MatMul"))
        );
    });
}

#[test]
fn scales_along_the_depth_keep_a_product_in_floats() {
    check(4, |case| {
        let x = real_input(case, &[5, 16], 0.015625);
        let constants = [
            bytes(case, DType::I8, &[16, 16], 127),
            case.floats(&[16]),
            Tensor::scalar(0i8),
        ];
        let constants = constants.map(|tensor| case.builder.constant(tensor).unwrap());
        let weights = case.add(Op::Dequantize(Quantization::along(0)), &constants);
        let y = case.builder.matmul(x, weights).unwrap();
        case.output(y);
    });
}

#[test]
fn quantized_pools() {
    check(150, |case| {
        let rank = case.pick(&[1, 2, 2, 3]);
        let (window, kernel, image) = window(case, rank);
        let shape = [vec![case.pick(&[1, 2]), case.size(70)], image].concat();
        let x = real_input(case, &shape, 0.3);
        let y = match case.pick(&[
            Some(PoolOp::Max),
            Some(PoolOp::Average),
            Some(PoolOp::AverageWithPadding),
            None,
        ]) {
            Some(PoolOp::Max) => {
                let bytes = case.builder.graph().inputs()[0];
                case.add(Op::Pool(Pool::new(PoolOp::Max, &kernel, window)), &[bytes])
            }
            Some(op) => case.add(Op::Pool(Pool::new(op, &kernel, window)), &[x]),
            None => {
                // Its channels come last in memory.
                let order: Vec<usize> = [0, rank + 1].into_iter().chain(1..=rank).collect();
                let bytes = case
                    .builder
                    .transpose(case.builder.graph().inputs()[0], &order)
                    .unwrap();
                let [scale, zero] = parameters(case, case.builder.fact(bytes).dtype(), 0.3);
                let x = case.add(
                    Op::Dequantize(Quantization::along(1)),
                    &[bytes, scale, zero],
                );
                let (axes, keeps): (Vec<i64>, _) =
                    ((2..2 + rank as i64).collect(), case.rng.bool());
                case.builder
                    .reduce(ReduceOp::Mean, x, &axes, keeps)
                    .unwrap()
            }
        };
        case.output(y);
    });
}

#[test]
fn conversions_join_the_formulas_around_them() {
    check(80, |case| {
        let shape = [case.size(9), case.size(70)];
        let [a, b] = [0.03125, 0.125].map(|scale| real_input(case, &shape, scale));
        let y = case
            .builder
            .binary(
                case.rng.choice([BinaryOp::Add, BinaryOp::Mul]).unwrap(),
                a,
                b,
            )
            .unwrap();
        end(case, y, 1);
    });
}

#[test]
fn a_residual_block_stays_in_bytes_and_holds_shared_weights_once() {
    check(1, |case| {
        let x = case.input(&[1, 64, 7, 7]);
        let (mut x, weights) = (round(case, x), real_weights(case, &[64, 64, 1, 1], 0));
        for _ in 0..2 {
            let y = case.add(Op::Conv(same_size()), &[x, weights]);
            let y = round(case, y);
            let sum = case.builder.binary(BinaryOp::Add, x, y).unwrap();
            x = round(case, sum);
        }
        let mean = case
            .builder
            .reduce(ReduceOp::Mean, x, &[2, 3], false)
            .unwrap();
        case.output(mean);
        let block = "Int8Conv1x1+Quantize+Dequantize+Add+Quantize";
        let steps: Vec<String> = case
            .steps()
            .into_iter()
            .filter(|step| step != "Copy")
            .collect();
        assert_eq!(steps, ["Quantize", block, block, "Int8AveragePool"]);
        let program = Cpu::new()
            .compile(case.builder.graph().clone(), &CompileOptions::default())
            .unwrap();
        assert!(program.memory(&Bindings::new()).unwrap().constants() < 2 * 64 * 64);
    });
}
