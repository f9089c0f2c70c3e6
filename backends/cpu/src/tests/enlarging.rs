use tindra_ir::op::{
    ConvTranspose, Coordinates, Interpolation, PadMode, Resize, ResizeTarget, Rounding,
};
use tindra_ir::{Op, Tensor};

use super::convolution::window;
use super::harness::check;

#[test]
fn pads_and_tiles() {
    check(200, |case| {
        let shape: Vec<usize> = (0..case.rng.usize(1..5))
            .map(|_| 2 + case.size(7))
            .collect();
        let x = case.input(&shape);
        let y = if case.rng.usize(..4) == 0 {
            let repeats: Vec<i64> = shape.iter().map(|_| case.pick(&[1, 1, 2, 3, 0])).collect();
            let repeats = case.builder.ints(&repeats).unwrap();
            case.add(Op::Tile, &[x, repeats])
        } else {
            let pads: Vec<i64> = (0..2 * shape.len())
                .map(|_| case.pick(&[0, 0, 1, 4, -1]))
                .collect();
            let mode = case.pick(&[
                PadMode::Constant,
                PadMode::Edge,
                PadMode::Reflect,
                PadMode::Wrap,
            ]);
            let operands = [x, case.builder.ints(&pads).unwrap(), case.constant(&[])];
            case.add(Op::Pad(mode), &operands)
        };
        case.tolerance = 0.0;
        case.output(y);
    });
}

#[test]
fn resizes() {
    check(200, |case| {
        let shape = [
            case.size(2),
            case.size(10),
            1 + case.size(9),
            1 + case.size(9),
        ];
        let nearest =
            Interpolation::Nearest(case.pick(&[Rounding::Down, Rounding::HalfDown, Rounding::Up]));
        let interpolation =
            case.pick(&[nearest, Interpolation::Linear, Interpolation::Cubic(-0.75)]);
        let (target, listed) = if case.rng.bool() {
            let scales = [2.0f32, 0.5, 1.0, 1.0625, 3.0];
            (
                ResizeTarget::Scales,
                Tensor::vector(vec![case.pick(&scales), case.pick(&scales)]),
            )
        } else {
            (
                ResizeTarget::Sizes,
                Tensor::vector(vec![case.size(20) as i64, case.size(20) as i64]),
            )
        };
        let mut resize = Resize::new(target, interpolation);
        (resize.axes, resize.exclude_outside) = (vec![3, 2], case.rng.bool());
        resize.antialias = case.rng.bool();
        resize.coordinates = case.pick(&[
            Coordinates::HalfPixel,
            Coordinates::AlignCorners,
            Coordinates::Asymmetric,
        ]);
        let operands = [case.input(&shape), case.builder.constant(listed).unwrap()];
        let y = case.add(Op::Resize(resize), &operands);
        case.output(y);
    });
}

#[test]
fn transposed_convolutions() {
    check(200, |case| {
        let rank = case.pick(&[1, 2, 2, 3]);
        let (window, kernel, image) = window(case, rank);
        let (groups, depth, filters) = (
            if rank < 3 { case.pick(&[1, 1, 2]) } else { 1 },
            case.size(5),
            case.size(9),
        );
        let mut op = ConvTranspose::new(window, groups);
        op.output_padding = op
            .window
            .strides
            .iter()
            .map(|&stride| case.rng.usize(..stride))
            .collect();
        // Wide strides and dilations with a small kernel are left to the interpreter.
        case.may_fall_back =
            rank > 1 && (0..rank).any(|k| op.window.strides[k] * op.window.dilations[k] > 2);
        let (image, weights) = (
            [vec![2, groups * depth], image].concat(),
            [vec![groups * depth, filters], kernel].concat(),
        );
        let operands = [
            case.input(&image),
            case.parameter(&weights),
            case.parameter(&[groups * filters]),
        ];
        let count = case.rng.usize(2..=3);
        let y = case.add(Op::ConvTranspose(op), &operands[..count]);
        case.output(y);
    });
}
