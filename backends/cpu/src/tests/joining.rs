//! Steps that run as one: depthwise convolutions with their neighbours, and products of one input.

use tindra_backend::{Backend, CompileOptions};
use tindra_ir::op::{BinaryOp, Conv, Padding, UnaryOp, Window};
use tindra_ir::{Bindings, DType, Op, TensorType, ValueId};

use super::harness::{Case, check};
use crate::Cpu;

/// A convolution with a bias and some activation.
fn layer(case: &mut Case, x: ValueId, conv: Conv, weights: [usize; 4]) -> ValueId {
    let operands = [
        x,
        case.weights(&weights, weights[1..].iter().product()),
        case.constant(&weights[..1]),
    ];
    let y = case.add(Op::Conv(conv), &operands);
    match case.pick(&[
        None,
        Some(UnaryOp::Clip { min: 0.0, max: 6.0 }),
        Some(UnaryOp::Gelu),
    ]) {
        Some(op) => case.builder.unary(op, y).unwrap(),
        None => y,
    }
}

fn padded(stride: usize, groups: usize) -> Conv {
    let mut window = Window::default();
    window.strides = vec![stride; 2];
    window.padding = Padding::SameUpper;
    Conv::new(window, groups)
}

/// MobileNet's block, which may lack its first or its last convolution.
fn inverted_residual(case: &mut Case, [batch, height, width]: [usize; 3], wide: usize) {
    let (expands, projects) =
        case.pick(&[(true, true), (true, true), (true, false), (false, true)]);
    let narrow = case.pick(&[3, 8]);
    let shape = [batch, if expands { narrow } else { wide }, height, width];
    let image = case.floats(&shape);
    let x = case.feed_as(image, TensorType::new(DType::F32, shape));

    let mut y = x;
    if expands {
        let taps = case.pick(&[1, 1, 2]);
        y = layer(case, y, padded(1, 1), [wide, narrow, taps, taps]);
    }
    let (stride, taps) = case.pick(&[(1, 3), (1, 3), (2, 3), (1, 5), (3, 2)]);
    let mut depthwise = padded(stride, wide);
    depthwise.window.dilations = vec![case.pick(&[1, 1, 2]), 1];
    y = layer(case, y, depthwise, [wide, 1, taps, taps]);
    if projects {
        y = layer(case, y, padded(1, 1), [narrow, wide, 1, 1]);
    }
    if expands && projects && stride == 1 {
        y = case.builder.binary(BinaryOp::Add, y, x).unwrap();
    }
    case.output(y);
}

#[test]
fn blocks_with_small_images() {
    check(80, |case| {
        let image = [case.pick(&[1, 2]), case.size(13), case.size(13)];
        let wide = 1 + case.size(70);
        inverted_residual(case, image, wide);
        assert!(
            case.steps()
                .iter()
                .any(|step| step.matches("Conv").count() > 1)
        );
    });
}

#[test]
fn blocks_with_images_too_large_for_l2() {
    check(12, |case| {
        let (image, wide) = case.pick(&[([1, 61, 50], 96), ([2, 47, 43], 70), ([1, 330, 9], 100)]);
        inverted_residual(case, image, wide);
    });
}

#[test]
fn the_wide_images_of_a_large_block_are_never_whole() {
    check(1, |case| {
        let shape = [1, 2, 64, 64];
        let image = case.floats(&shape);
        let mut y = case.feed_as(image, TensorType::new(DType::F32, shape));
        for (groups, weights) in [(1, [96, 2, 1, 1]), (96, [96, 1, 3, 3]), (1, [2, 96, 1, 1])] {
            y = layer(case, y, padded(1, groups), weights);
        }
        case.output(y);
        let program = Cpu::new()
            .compile(case.builder.graph().clone(), &CompileOptions::default())
            .unwrap();
        assert!(
            program.memory(&Bindings::new()).unwrap().arena() < 96 * 64 * 64 * size_of::<f32>()
        );
    });
}

#[test]
fn projections_of_one_input() {
    check(60, |case| {
        let (rows, depth) = (case.size(70), case.pick(&[5, 24, 60, 800]));
        let x = case.floats(&[rows, depth]);
        let x = case.feed(x);
        for _ in 0..case.rng.usize(2..=5) {
            let columns = case.size(if depth < 100 { 140 } else { 70 });
            let weights = case.weights(&[depth, columns], depth);
            let mut y = case.builder.matmul(x, weights).unwrap();
            if case.rng.bool() {
                let bias = case.constant(&[columns]);
                y = case.builder.binary(BinaryOp::Add, y, bias).unwrap();
            }
            if case.rng.bool() {
                y = case.builder.unary(UnaryOp::Gelu, y).unwrap();
            }
            case.output(y);
        }
        assert!(
            case.steps().iter().any(|step| step.contains('|')),
            "{:?}",
            case.steps()
        );
    });
}
