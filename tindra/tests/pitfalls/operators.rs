//! Operator semantics.

use tindra::{DType, Tensor};

use crate::harness::*;
use crate::writer::message;

#[test]
fn softmax_changed_its_axis() {
    for (opset, weight) in [(11, 0.25), (13, 0.5)] {
        nodes(opset, "y = Softmax a", [shaped(&[1, 2, 2], &[0.0; 4])])
            .give([shaped(&[1, 2, 2], &[weight; 4])]);
    }
}

#[test]
fn axes_moved_from_attribute_to_input() {
    let x = || shaped(&[2, 2], &[1.0, 2.0, 3.0, 4.0]);
    nodes(17, "y = ReduceMean a axes=[1]", [x()]).give([shaped(&[2, 1], &[1.5, 3.5])]);
    nodes(18, "y = ReduceMean a b", [x(), ints(&[1])]).give([shaped(&[2, 1], &[1.5, 3.5])]);
    nodes(18, "y = ReduceMean a; z = ReduceMean a b", [x(), ints(&[])])
        .give([0, 1].map(|_| shaped(&[1, 1], &[2.5])));
    let untouched =
        "y = ReduceMean a noop_with_empty_axes=1; z = ReduceMean a b noop_with_empty_axes=1";
    nodes(18, untouched, [x(), ints(&[])]).give([x(), x()]);
    let sums = || [floats(&[3.0, 7.0]), shaped(&[2, 1], &[3.0, 7.0])];
    nodes(
        12,
        "s = ReduceSum a axes=[1]; y = Squeeze s axes=[1]; z = Unsqueeze y axes=[1]",
        [x()],
    )
    .give(sums());
    nodes(
        13,
        "s = ReduceSum a b; y = Squeeze s b; z = Unsqueeze y b",
        [x(), ints(&[1])],
    )
    .give(sums());
}

#[test]
fn einsum_broadcasts_the_axes_that_it_sums() {
    let (wide, tall) = (
        || shaped(&[1, 3], &[1.0, 2.0, 3.0]),
        || shaped(&[3, 1], &[10.0, 20.0, 30.0]),
    );
    nodes(13, "y = Einsum a b equation=ij,ij->", [wide(), tall()]).give([Tensor::scalar(360f32)]);
    nodes(13, "y = Einsum a b equation=ij,kj->ik", [wide(), tall()])
        .give([shaped(&[1, 3], &[60.0, 120.0, 180.0])]);
    let mismatched = [shaped(&[2, 3], &[1.0; 6]), shaped(&[3, 2], &[1.0; 6])];
    nodes(13, "y = Einsum a b equation=ij,ij->", mismatched).fail(&["Einsum"]);
    nodes(
        13,
        "y = Einsum a equation=ii->i",
        [shaped(&[2, 3], &[1.0; 6])],
    )
    .fail(&["does not suit f32[2, 3]"]);
}

#[test]
fn clip_follows_its_bounds() {
    nodes(6, "y = Clip a min=0.0 max=6.0", [floats(&[-2.0, 9.0])]).give([floats(&[0.0, 6.0])]);
    nodes(
        13,
        "y = Clip a b c",
        [
            floats(&[-2.0, 9.0]),
            Tensor::scalar(5f32),
            Tensor::scalar(1f32),
        ],
    )
    .give([floats(&[1.0, 1.0])]);
}

#[test]
fn resize_follows_its_coordinate_mode() {
    let modes = [
        ("half_pixel", [0.0, 0.75, 2.25, 3.0]),
        ("align_corners", [0.0, 1.0, 2.0, 3.0]),
        ("asymmetric", [0.0, 1.5, 3.0, 3.0]),
    ];
    for (mode, expected) in modes {
        let text = format!("y = Resize a _ _ b mode=linear coordinate_transformation_mode={mode}");
        nodes(13, &text, [floats(&[0.0, 3.0]), ints(&[4])]).give([floats(&expected)]);
    }
}

#[test]
fn resize_takes_empty_inputs_as_absent() {
    let text = "y = Resize a b b c; z = Resize a b b c nearest_mode=round_prefer_ceil";
    let graph = message()
        .input("a", DType::F32, "4")
        .initializer("b", &floats(&[]))
        .initializer("c", &ints(&[2]));
    let expected = [floats(&[1.0, 3.0]), floats(&[2.0, 4.0])];
    gives(
        &graph.nodes(text).outputs("y z").model(11),
        &[("a", floats(&[1.0, 2.0, 3.0, 4.0]))],
        &expected,
    );
    nodes(
        11,
        text,
        [floats(&[1.0, 2.0, 3.0, 4.0]), floats(&[]), ints(&[2])],
    )
    .give(expected);
}

#[test]
fn slice_clamps() {
    let cases: [(_, &[f32]); 3] = [
        ([1, i64::MAX, 1], &[1.0, 2.0, 3.0]),
        ([-1, i64::MIN, -1], &[3.0, 2.0, 1.0, 0.0]),
        ([3, 1, 1], &[]),
    ];
    for (bounds, expected) in cases {
        let [start, end, step] = bounds.map(|bound| ints(&[bound]));
        nodes(
            13,
            "y = Slice a b c _ d",
            [floats(&[0.0, 1.0, 2.0, 3.0]), start, end, step],
        )
        .give([floats(expected)]);
    }
}

#[test]
fn ceil_mode_rounds_the_output_size_up() {
    let pool = "MaxPool a kernel_shape=[2] strides=[2] ceil_mode=1";
    nodes(
        12,
        &format!("y = {pool}; z = {pool} pads=[1,1]"),
        [row(&[1.0, 2.0, 3.0, 4.0, 5.0])],
    )
    .give([row(&[2.0, 4.0, 5.0]), row(&[1.0, 3.0, 5.0])]);
}

#[test]
fn same_padding_is_split_as_its_mode_says() {
    let text = "y = Conv a b auto_pad=SAME_UPPER; z = Conv a b auto_pad=SAME_LOWER";
    nodes(11, text, [row(&[1.0, 2.0, 3.0]), row(&[1.0, 1.0])])
        .give([row(&[3.0, 5.0, 3.0]), row(&[1.0, 3.0, 5.0])]);
}

#[test]
fn integer_division_truncates() {
    let all = "y = Div a b; z = Mod a b; w = Mod a b fmod=1";
    nodes(14, all, [ints(&[-7]), ints(&[2])]).give([-3, 1, -1].map(|y| ints(&[y])));
    nodes(14, all, [ints(&[i64::MIN]), ints(&[-1])]).give([i64::MIN, 0, 0].map(|y| ints(&[y])));
    nodes(14, all, [i32::MIN, -1].map(Tensor::scalar)).give([i32::MIN, 0, 0].map(Tensor::scalar));
    for text in ["y = Div a b", "y = Mod a b", "y = Mod a b fmod=1"] {
        nodes(14, text, [ints(&[-7]), ints(&[0])]).fail(&["\"y\"", "division by zero"]);
    }
}

#[test]
fn empty_tensors_are_valid_operands() {
    nodes(
        13,
        "y = MatMul a b",
        [shaped(&[2, 0], &[]), shaped(&[0, 3], &[])],
    )
    .give([shaped(&[2, 3], &[0.0; 6])]);
    nodes(18, "y = ReduceSum a; z = ReduceMax a", [floats(&[])])
        .give([floats(&[0.0]), floats(&[f32::NEG_INFINITY])]);
    nodes(
        14,
        "y = Reshape a b allowzero=1",
        [shaped(&[0, 3], &[]), ints(&[3, 0])],
    )
    .give([shaped(&[3, 0], &[])]);
}

#[test]
fn a_fully_masked_row_follows_the_definition() {
    let heads = |elements: &[f32]| shaped(&[1, 1, 2, 1], elements);
    let operands = |hidden: f32| {
        let mask = shaped(&[1, 1, 2, 2], &[0.0, hidden, hidden, hidden]);
        [
            heads(&[1.0, 2.0]),
            heads(&[1.0, 0.5]),
            heads(&[2.0, 4.0]),
            mask,
            Tensor::scalar(0f32),
        ]
    };
    nodes(23, "y = Attention a b c d", operands(f32::NEG_INFINITY)).give([heads(&[2.0, 0.0])]);
    let weights = "k = Transpose b perm=[0,1,3,2]; s = MatMul a k; m = Add s d; p = Softmax m";
    let (plain, guarded) = (
        format!("{weights}; y = MatMul p c"),
        format!("{weights}; n = IsNaN p; q = Where n e p; y = MatMul q c"),
    );
    nodes(20, &plain, operands(f32::NEG_INFINITY)).give([heads(&[2.0, f32::NAN])]);
    nodes(20, &guarded, operands(f32::NEG_INFINITY)).give([heads(&[2.0, 0.0])]);
    nodes(20, &plain, operands(f32::MIN)).give([heads(&[2.0, 3.0])]);
}

#[test]
fn casts_follow_the_definition() {
    nodes(21, "y = Cast a to=3", [Tensor::scalar(200i16)]).give([Tensor::scalar(-56i8)]);
    nodes(21, "h = Cast a to=10; y = Cast h to=1", [floats(&[1e5])])
        .give([floats(&[f32::INFINITY])]);
    nodes(21, "y = Cast a to=9", [Tensor::scalar(f32::NAN)]).give([Tensor::scalar(true)]);
    let text = "p = Cast a to=17; y = Cast p to=1; q = Cast a to=17 saturate=0; z = Cast q to=1";
    nodes(21, text, [floats(&[1e6])]).give([floats(&[448.0]), floats(&[f32::NAN])]);
    // Long enough for vector code and its remainder.
    nodes(21, "y = Cast a to=6", [floats(&[1e20, -1e20].repeat(19))])
        .give([Tensor::vector([i32::MAX, i32::MIN].repeat(19))]);
}

#[test]
fn gather_indices_may_be_negative() {
    nodes(
        13,
        "y = Gather a b",
        [floats(&[4.0, 5.0, 6.0]), Tensor::scalar(-1i64)],
    )
    .give([Tensor::scalar(6f32)]);
    nodes(
        13,
        "y = Gather a b",
        [floats(&[4.0, 5.0, 6.0]), Tensor::scalar(3i64)],
    )
    .fail(&["\"y\"", "3", "out of range"]);
}
