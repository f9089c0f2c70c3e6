use tindra_ir::op::{Conv, Padding, Pool, PoolOp, Window};
use tindra_ir::{DType, Op};

use super::harness::{Case, check};
use super::products::bytes;

/// A window, its kernel, and an image that it fits.
pub fn window(case: &mut Case, rank: usize) -> (Window, Vec<usize>, Vec<usize>) {
    let mut window = Window::default();
    let kernel: Vec<usize> = (0..rank)
        .map(|_| case.pick(&[1, 2, 3, 3, 5, 7]).min(12 / rank))
        .collect();
    window.strides = (0..rank).map(|_| case.pick(&[1, 1, 2, 3])).collect();
    window.dilations = (0..rank).map(|_| case.pick(&[1, 1, 1, 2])).collect();
    let pads = kernel
        .iter()
        .map(|&taps| (case.rng.usize(..taps), case.rng.usize(..taps)))
        .collect();
    window.padding = case.pick(&[
        Padding::Explicit(pads),
        Padding::Explicit(Vec::new()),
        Padding::SameUpper,
        Padding::SameLower,
    ]);
    let image = (0..rank)
        .map(|k| (kernel[k] - 1) * window.dilations[k] + case.size([60, 16, 4][rank - 1]))
        .collect();
    (window, kernel, image)
}

/// A convolution, and the shapes of its image and its weights.
pub fn any_geometry(case: &mut Case) -> (Conv, Vec<usize>, Vec<usize>) {
    let rank = case.pick(&[1, 2, 2, 3]);
    let (window, kernel, image) = window(case, rank);
    let (batch, groups, depth, filters) = (
        case.pick(&[1, 2]),
        case.pick(&[1, 1, 3]),
        case.size(14),
        case.size(18),
    );
    let image = [vec![batch, groups * depth], image].concat();
    (
        Conv::new(window, groups),
        image,
        [vec![groups * filters, depth], kernel].concat(),
    )
}

/// As [`any_geometry`], with a group for each channel.
pub fn depthwise(case: &mut Case) -> (Conv, Vec<usize>, Vec<usize>) {
    let rank = case.pick(&[1, 2, 2, 3]);
    let ((window, kernel, image), batch, channels) =
        (window(case, rank), case.pick(&[1, 2]), 1 + case.size(70));
    (
        Conv::new(window, channels),
        [vec![batch, channels], image].concat(),
        [vec![channels, 1], kernel].concat(),
    )
}

fn convolve(case: &mut Case, conv: Conv, image: &[usize], weights: &[usize]) {
    let mut operands = vec![
        case.input(image),
        case.weights(weights, weights[1..].iter().product()),
    ];
    if case.rng.bool() {
        operands.push(case.constant(&weights[..1]));
    }
    let y = case.add(Op::Conv(conv), &operands);
    let y = case.epilogue(y, 1);
    case.output(y);
}

#[test]
fn convolutions_of_any_geometry() {
    check(200, |case| {
        let (conv, image, weights) = any_geometry(case);
        convolve(case, conv, &image, &weights);
    });
}

#[test]
fn convolutions_whose_taps_are_cut_into_slabs() {
    check(6, |case| {
        let (mut window, depth) = (Window::default(), case.pick(&[150, 410]));
        (window.strides, window.padding) = (vec![2, 1], Padding::SameUpper);
        convolve(
            case,
            Conv::new(window, 1),
            &[1, depth, 5, 4],
            &[83, depth, 3, 3],
        );
    });
}

#[test]
fn depthwise_convolutions() {
    check(250, |case| {
        let (conv, image, weights) = depthwise(case);
        convolve(case, conv, &image, &weights);
    });
}

pub fn three_by_three(case: &mut Case) -> (Conv, [usize; 4], [usize; 4]) {
    let mut window = Window::default();
    window.padding = Padding::Explicit(vec![
        case.pick(&[(1, 1), (0, 0), (2, 0)]),
        (1, case.rng.usize(..2)),
    ]);
    let (depth, filters) = (case.pick(&[32, 37, 66]), case.pick(&[16, 27, 40, 70]));
    let image = case.pick(&[
        [1, depth, 7, 7],
        [1, depth, 8, 8],
        [2, depth, 10, 15],
        [1, depth, 33, 28],
    ]);
    (Conv::new(window, 1), image, [filters, depth, 3, 3])
}

#[test]
fn winograd_convolutions() {
    check(20, |case| {
        let (conv, image, weights) = three_by_three(case);
        convolve(case, conv, &image, &weights);
    });
}

#[test]
fn an_infinity_reaches_only_the_windows_that_cover_it() {
    check(2, |case| {
        let (conv, image, weights) = three_by_three(case);
        let mut tensor = case.floats(&image);
        tensor.as_mut_slice::<f32>().unwrap()[2 * image[3] + 2] = f32::INFINITY;
        let operands = [case.feed(tensor), case.constant(&weights)];
        let y = case.add(Op::Conv(conv), &operands);
        case.output(y);
    });
}

#[test]
fn pools() {
    check(250, |case| {
        let rank = case.pick(&[1, 2, 2, 3]);
        let (mut window, kernel, image) = window(case, rank);
        window.ceil_mode = case.rng.bool();
        let op = case.pick(&[PoolOp::Max, PoolOp::Average, PoolOp::AverageWithPadding]);
        let shape = [vec![case.pick(&[1, 2]), case.size(42)], image].concat();
        let mut tensor = case.floats(&shape);
        tensor.as_mut_slice::<f32>().unwrap()[0] = case.pick(&[0.0, f32::NAN]);
        let x = if case.rng.bool() {
            case.feed(tensor)
        } else {
            case.input(&shape)
        };
        let y = case.add(Op::Pool(Pool::new(op, &kernel, window)), &[x]);
        case.output(y);
    });
}

#[test]
fn integer_convolutions() {
    check(60, |case| {
        let rank = case.pick(&[1, 2]);
        let (window, kernel, image) = window(case, rank);
        let (groups, depth, filters) = case.pick(&[(1, 3, 10), (1, 17, 20), (9, 1, 9)]);
        let zero_shape = case.pick(&[vec![], vec![filters]]);
        let [x, x_zero] = [[vec![1, groups * depth], image].concat(), vec![]].map(|shape| {
            let tensor = bytes(case, DType::U8, &shape, 127);
            case.feed(tensor)
        });
        let [weights, zero] = [[vec![filters, depth], kernel].concat(), zero_shape].map(|shape| {
            let tensor = bytes(case, DType::I8, &shape, 127);
            case.builder.constant(tensor).unwrap()
        });
        let sums = case.add(
            Op::ConvInteger(Conv::new(window, groups)),
            &[x, weights, x_zero, zero],
        );
        let y = if case.rng.bool() {
            case.builder.cast(sums, DType::F32).unwrap()
        } else {
            sums
        };
        case.output(y);
    });
}
