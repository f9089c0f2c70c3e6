//! Graphs at the edge of what a kernel or a fusion may take on.

use tindra_backend::{Backend, CompileOptions};
use tindra_ir::op::{BinaryOp, Norm, PadMode, Pool, PoolOp, Quantization, Window};
use tindra_ir::{Builder, DType, Dim, Op, Tensor, TensorType, ValueId};

use super::harness::{Case, check, run};
use crate::Cpu;

/// An input all of whose sizes are symbols of their own.
fn feed_dynamic(case: &mut Case, name: &str, tensor: Tensor) -> ValueId {
    let dims = (0..tensor.shape().len()).map(|axis| Dim::symbol(&format!("{name}{axis}")));
    let ty = TensorType::new(tensor.dtype(), dims);
    case.feed_as(tensor, ty)
}

#[test]
fn a_pad_may_shift_by_more_than_the_length() {
    check(40, |case| {
        let (length, shift) = (case.rng.usize(1..5), case.rng.i64(-6..=6));
        let tensor = case.floats(&[length, 3]);
        let x = if case.rng.bool() {
            feed_dynamic(case, "x", tensor)
        } else {
            case.feed(tensor)
        };
        let operands = [
            x,
            case.builder.ints(&[shift, 1, -shift, 0]).unwrap(),
            case.constant(&[]),
        ];
        let y = case.add(Op::Pad(PadMode::Constant), &operands);
        case.output(y);
    });
}

#[test]
fn a_pad_of_any_mode_may_shift_an_empty_axis() {
    for mode in [PadMode::Edge, PadMode::Reflect, PadMode::Wrap] {
        check(1, |case| {
            let empty = case.floats(&[0, 3]);
            let x = feed_dynamic(case, "x", empty);
            let operands = [
                x,
                case.builder.ints(&[1, 0, -1, 0]).unwrap(),
                case.constant(&[]),
            ];
            let y = case.add(Op::Pad(mode), &operands);
            case.output(y);
        });
    }
}

#[test]
fn parameters_may_turn_out_to_have_one_element() {
    check(1, |case| {
        let (x, filler) = (case.input(&[3]), case.floats(&[1, 1]));
        let filler = feed_dynamic(case, "filler", filler);
        let operands = [
            x,
            case.builder.ints(&[1, 1]).unwrap(),
            case.builder.transpose(filler, &[1, 0]).unwrap(),
        ];
        let padded = case.add(Op::Pad(PadMode::Constant), &operands);
        let scale = feed_dynamic(case, "scale", Tensor::vector(vec![0.125f32]));
        let zero = feed_dynamic(case, "zero", Tensor::vector(vec![100u8]));
        let y = case.add(Op::Quantize(Quantization::along(1)), &[padded, scale, zero]);
        case.may_fall_back = true;
        case.output(y);
    });
}

#[test]
fn constants_are_not_merged_where_that_changes_the_result() {
    let rounding = (1.3f32, [BinaryOp::Add, BinaryOp::Sub], 12_582_912.0);
    for (input, ops, number) in [
        rounding,
        (1e30, [BinaryOp::Mul; 2], 1e-25),
        (1e30, [BinaryOp::Div; 2], 1e25),
    ] {
        check(1, |case| {
            let x = case.feed(Tensor::from_vec(&[1, 1], vec![input]).unwrap());
            let weights = case
                .builder
                .constant(Tensor::from_vec(&[1, 2], vec![1.0f32, 2.0]).unwrap())
                .unwrap();
            let (product, number) = (
                case.builder.matmul(x, weights),
                case.builder.scalar(DType::F32, number).unwrap(),
            );
            let y = ops.into_iter().fold(product.unwrap(), |y, op| {
                case.builder.binary(op, y, number).unwrap()
            });
            case.relative_above = Some(0.0);
            case.output(y);
        });
    }
}

#[test]
fn a_large_odd_exponent_keeps_the_sign() {
    check(1, |case| {
        let (x, power) = (
            case.feed(Tensor::vector(vec![-1.0f32])),
            Tensor::scalar((1i64 << 24) + 1),
        );
        let powers = [
            case.builder.constant(power.clone()).unwrap(),
            case.feed(power),
        ];
        for power in powers {
            let y = case.builder.binary(BinaryOp::Pow, x, power).unwrap();
            case.output(y);
        }
        case.may_fall_back = true;
    });
}

#[test]
fn an_empty_axis_can_be_searched_only_if_there_are_no_rows() {
    let mut builder = Builder::new();
    let x = builder
        .input(
            "x",
            TensorType::new(DType::F32, ["rows", "length"].map(Dim::symbol)),
        )
        .unwrap();
    let y = builder
        .add(
            Op::ArgExtreme {
                axis: 1,
                greatest: true,
                last: false,
            },
            &[x],
        )
        .unwrap();
    builder.output("y", y).unwrap();
    let graph = builder.finish().unwrap();
    let search = |rows: usize| {
        run(
            &Cpu::new(),
            &graph,
            &[Tensor::zeros(DType::F32, &[rows, 0]).unwrap().into()],
        )
    };
    assert_eq!(search(0).unwrap()[0].tensor().unwrap().shape(), [0, 1]);
    assert!(
        search(2)
            .unwrap_err()
            .to_string()
            .contains("an axis of size 0")
    );
}

#[test]
fn compiling_takes_no_memory_for_channels_that_are_only_declared() {
    let mut builder = Builder::new();
    let shape = [Dim::symbol("batch"), (1usize << 40).into(), 2.into()];
    let x = builder
        .input("x", TensorType::new(DType::F32, shape))
        .unwrap();
    let image = builder
        .add(
            Op::Pool(Pool::new(PoolOp::Max, &[1], Window::default())),
            &[x],
        )
        .unwrap();
    let scale = builder.scalar(DType::F32, 2.0).unwrap();
    let y = builder
        .add(Op::LayerNorm(Norm::new(2, 1e-3)), &[image, scale])
        .unwrap();
    builder.output("y", y).unwrap();
    let program = Cpu::new()
        .compile(builder.finish().unwrap(), &CompileOptions::default())
        .unwrap();
    assert!(
        program
            .steps()
            .iter()
            .any(|step| step.operator() == "LayerNorm")
    );
}
