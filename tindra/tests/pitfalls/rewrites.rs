//! Rewrites that look right and are not, and numerics.

use tindra::Tensor;

use crate::harness::*;

#[test]
fn zero_padding_is_not_a_pools_padding() {
    let text = "p = Pad a b; y = MaxPool p kernel_shape=[2]";
    nodes(13, text, [row(&[-1.0, -2.0]), ints(&[0, 0, 1, 0, 0, 1])]).give([row(&[0.0, -1.0, 0.0])]);
}

#[test]
fn casts_do_not_merge() {
    nodes(13, "i = Cast a to=6; y = Cast i to=1", [floats(&[1.7])]).give([floats(&[1.0])]);
    nodes(
        13,
        "i = Cast a to=6; y = Cast i to=9",
        [Tensor::scalar(0.2f32)],
    )
    .give([Tensor::scalar(false)]);
}

#[test]
fn a_fused_value_that_is_an_output_is_kept() {
    nodes(
        13,
        "y = Conv a b; z = Relu y",
        [row(&[-1.0, 2.0]), row(&[3.0])],
    )
    .give([row(&[-3.0, 6.0]), row(&[0.0, 6.0])]);
}

#[test]
fn near_misses_of_layer_norm_keep_their_results() {
    let x = [1.0f32, 2.0, 4.0, -3.0, 0.5, 7.0, 2.0, -6.0, 3.0];
    // The mean that broadcasts to an element: of its column, of its row, or of the row with its
    // column's number.
    type Line = fn(usize, usize) -> usize;
    let (column, own_row, other_row): (Line, Line, Line) = (
        |i, k| k * 3 + i % 3,
        |i, k| i / 3 * 3 + k,
        |i, k| i % 3 * 3 + k,
    );
    for (options, line, exponent) in [
        ("axes=[0]", column, 2.0),
        ("axes=[1] keepdims=0", other_row, 2.0),
        ("axes=[1]", own_row, 4.0),
    ] {
        let mean = |x: [f32; 9], i: usize| (0..3).map(|k| x[line(i, k)]).sum::<f32>() / 3.0;
        let centred: [f32; 9] = std::array::from_fn(|i| x[i] - mean(x, i));
        let expected: [f32; 9] = std::array::from_fn(|i| {
            centred[i] / (mean(centred.map(|c| c.powf(exponent)), i) + 1e-5).sqrt()
        });
        let text = format!(
            "m = ReduceMean a {options}; n = Sub a m; p = Pow n b; \
             v = ReduceMean p {options}; t = Add v c; s = Sqrt t; y = Div n s"
        );
        nodes(
            13,
            &text,
            [
                shaped(&[3, 3], &x),
                Tensor::scalar(exponent),
                Tensor::scalar(1e-5f32),
            ],
        )
        .give([shaped(&[3, 3], &expected)]);
    }
}

#[test]
fn adding_zeros_still_broadcasts() {
    nodes(
        13,
        "y = Add a b",
        [floats(&[1.0, 2.0, 3.0]), shaped(&[1, 3], &[0.0; 3])],
    )
    .give([shaped(&[1, 3], &[1.0, 2.0, 3.0])]);
}

#[test]
fn integer_products_do_not_saturate() {
    for (rows, columns) in [(1, 1), (7, 33)] {
        let operands = [
            tensor(&[rows, 64], &vec![255u8; rows * 64]),
            tensor(&[64, columns], &vec![127i8; 64 * columns]),
        ];
        nodes(10, "y = MatMulInteger a b", operands)
            .give([tensor(&[rows, columns], &vec![2_072_640; rows * columns])]);
    }
}

#[test]
fn quantizing_rounds_to_even_and_saturates() {
    let x = floats(&[0.5, 1.5, 2.5, 300.0, -1.0].repeat(9));
    nodes(13, "y = QuantizeLinear a b", [x, Tensor::scalar(1f32)])
        .give([Tensor::vector([0u8, 2, 2, 255, 0].repeat(9))]);
}

#[test]
fn rows_share_a_dynamic_scale() {
    let (text, zero) = ("y z w = DynamicQuantizeLinear a", || Tensor::scalar(0u8));
    nodes(11, text, [shaped(&[1, 1], &[1.0])]).give([
        tensor(&[1, 1], &[255u8]),
        Tensor::scalar(1f32 / 255.0),
        zero(),
    ]);
    nodes(11, text, [shaped(&[2, 1], &[1.0, 255.0])]).give([
        tensor(&[2, 1], &[1u8, 255]),
        Tensor::scalar(1f32),
        zero(),
    ]);
}
