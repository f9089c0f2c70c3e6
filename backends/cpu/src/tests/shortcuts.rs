//! Uses in which a faster algorithm's rounding would show.

use tindra_ir::op::{Attention, BinaryOp, Conv, ConvTranspose, Quantization, UnaryOp, Window};
use tindra_ir::{DType, Op, Tensor};

use super::convolution::three_by_three;
use super::harness::check;

#[test]
fn a_convolution_of_zeros_is_zero() {
    check(8, |case| {
        let (conv, image, filters) = three_by_three(case);
        let x = case.input_of(&image, |rng| f32::from(rng.usize(..40 * image[1]) == 0));
        let count = filters.iter().product();
        let weights = (0..count).map(|_| 0.5 + case.rng.f32()).collect();
        let weights = Tensor::from_vec(&filters, weights).unwrap();
        let weights = case.builder.constant(weights).unwrap();
        (case.tolerance, case.relative_above) = (1e-3, Some(0.0));
        case.output_all(Op::Conv(conv), &[x, weights]);
    });
}

#[test]
fn a_huge_pixel_spoils_only_the_windows_that_cover_it() {
    check(8, |case| {
        let (conv, image, filters) = three_by_three(case);
        let huge = case.pick(&[1e4, -3.4e30]);
        let x = case.input_of(&image, |rng| match rng.usize(..30 * image[1]) {
            0 => huge,
            _ => rng.f32(),
        });
        let weights = case.weights(&filters, 9 * image[1]);
        (case.tolerance, case.relative_above) = (1e-3, Some(1.0));
        case.output_all(Op::Conv(conv), &[x, weights]);
    });
}

#[test]
fn whole_numbers_are_convolved_exactly() {
    check(8, |case| {
        let (conv, image, filters) = three_by_three(case);
        let x = case.whole_input(&image, DType::F32, 9.0);
        let count = filters.iter().product();
        let weights = (0..count).map(|_| case.rng.i8(-3..4).into()).collect();
        let weights = Tensor::from_vec::<f32>(&filters, weights).unwrap();
        let weights = case.builder.constant(weights).unwrap();
        case.tolerance = 0.0;
        case.output_all(Op::Conv(conv), &[x, weights]);
    });
}

#[test]
fn a_whole_quotient_is_whole() {
    check(40, |case| {
        let divisor = f64::from(case.rng.u8(3..120));
        let divisor = case.builder.scalar(DType::F32, divisor).unwrap();
        let mut x = case.whole_input(&[50, 8], DType::F32, 300.0);
        if case.rng.bool() {
            let ones = Tensor::from_vec(&[8, 16], vec![1.0f32; 128]).unwrap();
            let ones = case.builder.constant(ones).unwrap();
            x = case.builder.matmul(x, ones).unwrap();
        }
        let multiple = case.builder.binary(BinaryOp::Mul, x, divisor).unwrap();
        let quotient = case.builder.binary(BinaryOp::Div, multiple, divisor);
        let quotient = quotient.unwrap();
        let y = match case.rng.usize(..4) {
            0 => case.builder.unary(UnaryOp::Floor, quotient).unwrap(),
            1 => case.builder.cast(quotient, DType::I32).unwrap(),
            2 => case.builder.binary(BinaryOp::Less, quotient, x).unwrap(),
            _ => quotient,
        };
        case.tolerance = 0.0;
        case.output(y);
    });
}

#[test]
fn a_logarithm_sees_a_softmax_s_tiny_weights() {
    check(8, |case| {
        let x = case.whole_input(&[9, 40], DType::F32, 42.0);
        let axis = case.rng.i64(0..2);
        let weights = case.add(Op::Softmax { axis }, &[x]);
        case.output_all(Op::Unary(UnaryOp::Log), &[weights]);
    });
}

#[test]
fn a_long_dot_product_does_not_drift() {
    check(6, |case| {
        let depth = 400_000;
        let rows = case.pick(&[1, 2, 7]);
        let a = case.input_of(&[rows, depth], |_| 0.1f32);
        let b = Tensor::from_vec(&[depth, 2], vec![0.3f32; 2 * depth]).unwrap();
        let b = match case.rng.bool() {
            true => case.feed(b),
            false => case.builder.constant(b).unwrap(),
        };
        let y = case.builder.matmul(a, b).unwrap();
        // One running sum would be wrong in the third digit.
        case.tolerance = 1e-4;
        case.output(y);
    });
}

#[test]
fn an_infinity_stays_in_its_place_through_a_transposed_convolution() {
    check(8, |case| {
        let mut window = Window::default();
        window.strides = vec![2, 2];
        let x = case.input_of(&[1, 4, 9, 9], |rng| match rng.usize(..100) {
            0 => f32::INFINITY,
            _ => rng.f32(),
        });
        let weights = case.parameter(&[4, 5, 3, 3]);
        let op = Op::ConvTranspose(ConvTranspose::new(window, 1));
        case.output_all(op, &[x, weights]);
    });
}

#[test]
fn a_blur_of_each_channel_keeps_its_zeros() {
    check(4, |case| {
        let (conv, image, filters) = three_by_three(case);
        let x = case.input_of(&image, |rng| f32::from(rng.usize(..10) == 0));
        let weight = |k: usize| f32::from(k / 9 % image[1] == k / 9 / image[1]) / 9.0;
        let weights = (0..filters.iter().product()).map(weight).collect();
        let weights = Tensor::from_vec(&filters, weights).unwrap();
        let weights = case.builder.constant(weights).unwrap();
        case.relative_above = Some(0.0);
        case.output_all(Op::Conv(conv), &[x, weights]);
    });
}

#[test]
fn a_bias_that_cancels_a_sum_gives_zero() {
    check(4, |case| {
        let x = case.input_of(&[5, 1], |_| 777_777f32);
        let ones = Tensor::from_vec(&[1, 16], vec![1.0f32; 16]).unwrap();
        let ones = case.builder.constant(ones).unwrap();
        let mut y = case.builder.matmul(x, ones).unwrap();
        for (op, number) in [
            (BinaryOp::Mul, 0.0625),
            (BinaryOp::Sub, 48_611.062_5),
            (BinaryOp::Mul, 0.1),
        ] {
            let number = case.builder.scalar(DType::F32, number).unwrap();
            y = case.builder.binary(op, y, number).unwrap();
        }
        case.tolerance = 0.0;
        case.output_all(Op::Unary(UnaryOp::Sqrt), &[y]);
    });
}

#[test]
fn a_quotient_between_two_steps_is_quantized_to_the_even_one() {
    check(2, |case| {
        let x = case.input_of(&[250, 1], |rng| f32::from(rng.u8(..)) * 7.0);
        let one = Tensor::from_vec(&[1, 1], vec![1.0f32]).unwrap();
        let one = case.builder.constant(one).unwrap();
        let product = case.builder.matmul(x, one).unwrap();
        let [seven, step] = [7.0, 2.0].map(|n| case.builder.scalar(DType::F32, n).unwrap());
        let quotient = case.builder.binary(BinaryOp::Div, product, seven).unwrap();
        let zero = case.builder.scalar(DType::U8, 0.0).unwrap();
        case.output_all(
            Op::Quantize(Quantization::along(0)),
            &[quotient, step, zero],
        );
    });
}

#[test]
fn a_logarithm_sees_attention_s_tiny_weights() {
    check(6, |case| {
        let queries = case.pick(&[1, 9]);
        let query = case.input_of(&[1, 1, queries, 1], |_| 1f32);
        let [key, value] = [[75f32, 0.0], [0.0, 1.0]]
            .map(|numbers| case.feed(Tensor::from_vec(&[1, 1, 2, 1], numbers.to_vec()).unwrap()));
        let y = case.add(Op::Attention(Attention::new(1.0)), &[query, key, value]);
        case.output_all(Op::Unary(UnaryOp::Log), &[y]);
    });
}

#[test]
fn a_huge_depthwise_window_does_not_drift() {
    check(1, |case| {
        let x = case.input_of(&[1, 2, 300, 300], |_| 0.1f32);
        let ones = Tensor::from_vec(&[2, 1, 300, 300], vec![1f32; 180_000]).unwrap();
        let ones = case.builder.constant(ones).unwrap();
        case.tolerance = 1e-4;
        case.output_all(Op::Conv(Conv::new(Window::default(), 2)), &[x, ones]);
    });
}
