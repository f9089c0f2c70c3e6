//! Cases for the operators that fewer models use.

use tindra_ir::DType::{F16, F32, F64, I8, I32, I64, U8, U16, U32, U64};
use tindra_ir::op::{
    BinaryOp, Cell, Conv, ConvTranspose, Cumulate, CumulateOp, Direction, GridSample, Interpolation,
};
use tindra_ir::op::{
    PadMode, Pool, PoolOp, Quantization, Recurrent, Resize, ResizeTarget, RoiMode, RoiPool,
    Rounding, UnaryOp,
};
use tindra_ir::{Op, Tensor};

use super::catalogue::{Catalogue, FLOATS, WIDE, WIDTHS, window};
use super::recipe::Numbers::{Any, Between, Positive, Whole};
use super::recipe::{fixed, input, ints, weights};

pub(super) fn add_to(all: &mut Catalogue) {
    for part in [
        elementwise,
        indexing,
        searching,
        sampling,
        sequences,
        quantized,
    ] {
        part(all);
    }
}

fn elementwise(all: &mut Catalogue) {
    use UnaryOp::*;
    let families: [(&[UnaryOp], _); 3] = [
        (
            &[Atan, Sinh, Cosh, Asinh, Expm1, Softplus, Elu { alpha: 0.7 }],
            Any,
        ),
        (&[Tan, Asin, Acos, Atanh, Log1p], Between(-0.9, 0.9)),
        (&[Acosh], Between(1.1, 9.0)),
    ];
    for (ops, numbers) in families {
        for &op in ops {
            all.add(Op::Unary(op), "plain", FLOATS, [input("n 7").with(numbers)]);
        }
    }
    for op in [BinaryOp::ShiftLeft, BinaryOp::ShiftRight] {
        let operands = [input("n 7"), input("7").with(Whole(0, 8))];
        all.add(Op::Binary(op), "plain", &[U32, U64, U16, U8], operands);
    }
    all.add(Op::BitCast(I32), "plain", &[F32, U32], [input("n 7")]);
}

fn indexing(all: &mut Catalogue) {
    let indices = |shape, bound: i64| input(shape).of(I64).with(Whole(-bound, bound));
    let operands = [input("n 7"), indices("n 3", 7)];
    all.add(Op::GatherElements { axis: 1 }, "plain", WIDTHS, operands);
    for (combine, variant, dtypes) in [
        (None, "replace", WIDTHS),
        (Some(BinaryOp::Add), "add", &[F32, I64]),
    ] {
        let op = Op::ScatterElements { axis: 1, combine };
        let operands = [input("n 7"), indices("n 3", 7), input("n 3")];
        all.add(op, variant, dtypes, operands);
        let operands = [input("5 3"), indices("n 1", 5), input("n 3")];
        all.add(Op::ScatterNd { combine }, variant, dtypes, operands);
    }
    for mode in [
        PadMode::Constant,
        PadMode::Edge,
        PadMode::Reflect,
        PadMode::Wrap,
    ] {
        let variant = format!("{mode:?}").to_lowercase();
        let dtypes = if mode == PadMode::Constant {
            WIDTHS
        } else {
            &[F32]
        };
        let operands = [input("n 4 5"), ints(&[0, 1, 3, 0, 2, 0]), weights("")];
        all.add(Op::Pad(mode), &variant, dtypes, operands);
    }
    all.add(Op::Tile, "plain", WIDTHS, [input("n 3"), ints(&[2, 3])]);
}

/// Whole numbers make ties, whose order is part of each operator's definition.
fn searching(all: &mut Catalogue) {
    let tied = |shape| input(shape).with(Whole(0, 4));
    let op = Op::ArgExtreme {
        axis: -1,
        greatest: true,
        last: false,
    };
    all.add(op, "first_greatest", WIDE, [tied("n 21")]);
    let op = Op::ArgExtreme {
        axis: 0,
        greatest: false,
        last: true,
    };
    all.add(op, "last_least", &[F32], [tied("5 n")]);
    let op = Op::TopK {
        axis: -1,
        greatest: true,
    };
    all.add(op, "plain", WIDE, [tied("n 21"), ints(&[7])]);
    let op = Op::Unique {
        axis: 0,
        sorted: true,
    };
    all.add(op, "plain", &[F32, I64], [tied("n")]);
    let operands = [input("n 3").with(Whole(0, 2))];
    all.add(Op::NonZero, "plain", WIDTHS, operands);
    let boxes = [
        input("1 n 4").with(Between(0.0, 9.0)),
        input("1 2 n"),
        ints(&[5]),
        fixed(Tensor::scalar(0.3f32)),
    ];
    let op = Op::NonMaxSuppression { centred: false };
    all.add(op, "plain", &[F32], boxes);
    let pool = Pool::new(PoolOp::Max, &[2, 2], window(2, 1, (0, 0)));
    let op = Op::ArgMaxPool {
        pool,
        column_major: false,
    };
    all.add(op, "plain", &[F32], [tied("n 2 4 5")]);
}

fn sampling(all: &mut Catalogue) {
    let upwards = Op::ConvTranspose(ConvTranspose::new(window(2, 1, (1, 1)), 1));
    let operands = [input("n 2 3 3"), weights("2 3 3 3"), weights("3")];
    all.add(upwards, "strided", FLOATS, operands);
    let nearest = Interpolation::Nearest(Rounding::Down);
    for (interpolation, variant) in [
        (nearest, "nearest"),
        (Interpolation::Linear, "linear"),
        (Interpolation::Cubic(-0.75), "cubic"),
    ] {
        let mut resize = Resize::new(ResizeTarget::Sizes, interpolation);
        resize.axes = vec![2, 3];
        let operands = [input("n 2 3 4"), ints(&[6, 8])];
        all.add(Op::Resize(resize), variant, &[F32, F16], operands);
    }
    let grid = GridSample::new(Interpolation::Linear, PadMode::Constant, false);
    let operands = [input("n 2 3 4"), input("n 2 3 2").with(Between(-1.2, 1.2))];
    all.add(Op::GridSample(grid), "linear", &[F32], operands);
    let regions = [
        input("2 2 6 6"),
        input("n 4").with(Between(0.0, 5.0)),
        input("n").of(I64).with(Whole(0, 2)),
    ];
    let op = Op::RoiPool(RoiPool::new(RoiMode::AlignAverage, [2, 2], 1.0));
    all.add(op, "align", &[F32], regions);
}

fn sequences(all: &mut Catalogue) {
    let axis = |axis: i64| fixed(Tensor::scalar(axis));
    let op = Op::Cumulate(Cumulate::new(CumulateOp::Sum));
    all.add(op, "sum", &[F32, F64, I64, I32], [input("n 7"), axis(1)]);
    all.add(Op::Det, "plain", &[F32, F64], [input("n 3 3")]);
    let op = Op::Dft {
        inverse: false,
        onesided: true,
    };
    all.add(op, "real", &[F32, F64], [input("n 12 1"), axis(1)]);
    // Each cell with the shapes of its W, R and B, and its number of states. There are four hidden
    // units, so each gate has four rows.
    let cells = [
        (Cell::Rnn, "rnn", ["1 4 3", "1 4 4", "1 8"], 1),
        (
            Cell::Gru {
                linear_before_reset: true,
            },
            "gru",
            ["1 12 3", "1 12 4", "1 24"],
            1,
        ),
        (
            Cell::Lstm { coupled: false },
            "lstm",
            ["1 16 3", "1 16 4", "1 32"],
            2,
        ),
    ];
    for (cell, variant, shapes, states) in cells {
        let mut operands = vec![input("5 n 3")];
        operands.extend(shapes.map(|shape| weights(shape).with(Between(-0.5, 0.5))));
        operands.push(input("n").of(I32).with(Whole(0, 6)));
        operands.extend(vec![input("1 n 4"); states]);
        let op = Op::Recurrent(Recurrent::new(cell, Direction::Forward));
        all.add(op, variant, &[F32], operands);
    }
}

fn quantized(all: &mut Catalogue) {
    let scale = |shape| weights(shape).of(F32).with(Positive);
    let wide = input("n 7").of(F32).with(Between(-400.0, 400.0));
    let op = Op::Quantize(Quantization::along(1));
    all.add(op, "plain", &[U8, I8], [wide, scale(""), weights("")]);
    let op = Op::Dequantize(Quantization::along(1));
    let operands = [input("n 7"), scale("7"), weights("7")];
    all.add(op, "by_channel", &[U8, I8], operands);
    let operands = [
        input("n 2 4 3"),
        weights("3 2 3 3").of(I8),
        weights(""),
        weights("").of(I8),
    ];
    let op = Op::ConvInteger(Conv::new(window(1, 1, (1, 1)), 1));
    all.add(op, "plain", &[U8], operands);
}
