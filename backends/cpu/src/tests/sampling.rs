//! Operators that read an image where data says, and pools with wide windows.

use tindra_ir::op::{
    GridSample, Interpolation, PadMode, Padding, Pool, PoolOp, RoiMode, RoiPool, Rounding, Window,
};
use tindra_ir::{DType, Op, Tensor};

use super::convolution::window;
use super::harness::check;

#[test]
fn grids_are_sampled() {
    check(250, |case| {
        let rank = case.pick(&[1, 2, 2, 2, 3]);
        let interpolation = case.pick(&[
            Interpolation::Nearest(Rounding::HalfDown),
            Interpolation::Linear,
            Interpolation::Linear,
            Interpolation::Cubic(-0.75),
        ]);
        let padding = case.pick(&[PadMode::Constant, PadMode::Edge, PadMode::Reflect]);
        let sample = GridSample::new(interpolation, padding, case.rng.bool());
        let batch = case.size(2);
        let (mut image, mut grid) = (vec![batch, case.size(20)], vec![batch]);
        for _ in 0..rank {
            image.push(case.size(24 / rank));
            grid.push(case.size(24 / rank));
        }
        grid.push(rank);
        let x = case.input(&image);
        let grid = case.input_of(&grid, |rng| rng.f32() * 3.0 - 1.5);
        case.output_all(Op::GridSample(sample), &[x, grid]);
    });
}

#[test]
fn regions_are_pooled() {
    check(150, |case| {
        let mode = case.pick(&[RoiMode::AlignAverage, RoiMode::AlignMax, RoiMode::Max]);
        let bins = [case.size(7), case.size(7)];
        let mut pool = RoiPool::new(mode, bins, case.pick(&[1.0, 0.25]));
        (pool.samples, pool.half_pixel) = (case.rng.usize(..3), case.rng.bool());
        let shape = [case.size(2), case.size(20), case.size(16), case.size(16)];
        let count = case.rng.usize(..5);
        let operands = [
            case.input(&shape),
            case.input_of(&[count, 4], |rng| rng.f32() * 24.0 - 4.0),
            case.input_of(&[count], |rng| rng.i64(0..shape[0] as i64)),
        ];
        case.output_all(Op::RoiPool(pool), &operands);
    });
}

#[test]
fn a_huge_bin_takes_several_rounds() {
    check(6, |case| {
        let mode = case.pick(&[RoiMode::AlignAverage, RoiMode::AlignMax, RoiMode::Max]);
        let operands = [
            case.input(&[1, 2, 400, 300]),
            case.feed(Tensor::from_vec(&[1, 4], vec![3f32, 5.0, 290.0, 390.0]).unwrap()),
            case.builder.ints(&[0]).unwrap(),
        ];
        case.output_all(Op::RoiPool(RoiPool::new(mode, [1, 1], 1.0)), &operands);
    });
}

#[test]
fn pools_with_wide_windows() {
    check(120, |case| {
        let rank = case.pick(&[1, 2, 2]);
        let widest = [400, 17][rank - 1];
        let kernel: Vec<usize> = (0..rank).map(|_| 7 + case.size(widest)).collect();
        let mut window = Window::default();
        window.strides = (0..rank).map(|_| case.pick(&[1, 1, 2, 5])).collect();
        window.ceil_mode = case.rng.bool();
        let pads = kernel
            .iter()
            .map(|&taps| (case.rng.usize(..taps), taps / 2));
        window.padding = Padding::Explicit(pads.collect());
        let mut shape = vec![case.size(2), case.size(9)];
        shape.extend(kernel.iter().map(|taps| taps + case.size(widest)));
        // A sum that slides by subtracting would never lose an outlier's rounding error.
        let outlier = case.pick(&[0.0, 1e20, f32::NAN, f32::INFINITY]);
        let x = case.input_of(&shape, |rng| match rng.usize(..2000) {
            0 => outlier,
            _ => rng.f32(),
        });
        let op = case.pick(&[PoolOp::Max, PoolOp::Average, PoolOp::AverageWithPadding]);
        case.relative_above = Some(0.0);
        case.output_all(Op::Pool(Pool::new(op, &kernel, window)), &[x]);
    });
}

#[test]
fn positions_of_each_window_s_greatest_element() {
    check(80, |case| {
        let rank = case.pick(&[1, 2, 2, 3]);
        let (window, kernel, image) = window(case, rank);
        let shape = [vec![case.size(2), case.size(5)], image].concat();
        let x = case.whole_input(&shape, DType::F32, 4.0);
        let op = Op::ArgMaxPool {
            pool: Pool::new(PoolOp::Max, &kernel, window),
            column_major: case.rng.bool(),
        };
        case.output_all(op, &[x]);
    });
}
