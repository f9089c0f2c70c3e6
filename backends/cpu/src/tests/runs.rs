//! What holds for whole programs: rebinding, errors, and sizes that depend on data.

use tindra_backend::{Backend, CompileOptions, Error, Run};
use tindra_ir::op::{BinaryOp, UnaryOp};
use tindra_ir::{Builder, DType, Dim, Graph, Op, Tensor, TensorType, Value};

use super::harness::{check, run};
use crate::Cpu;

/// `softmax(a + b)` of two vectors whose lengths are unrelated.
fn sum_of_two() -> Graph {
    let mut builder = Builder::new();
    let [a, b] = ["a", "b"].map(|name| {
        builder
            .input(name, TensorType::new(DType::F32, [Dim::symbol(name)]))
            .unwrap()
    });
    let sum = builder.binary(BinaryOp::Add, a, b).unwrap();
    let y = builder.add(Op::Softmax { axis: 0 }, &[sum]).unwrap();
    builder.output("y", y).unwrap();
    builder.finish().unwrap()
}

fn zeros(lengths: [usize; 2]) -> [Value; 2] {
    lengths.map(|length| Tensor::zeros(DType::F32, &[length]).unwrap().into())
}

#[test]
fn one_runner_serves_changing_sizes_and_survives_errors() {
    let mut runner = Cpu::new()
        .compile(sum_of_two(), &CompileOptions::default())
        .unwrap()
        .runner();
    let mut outputs = [Value::None];
    for (lengths, expected) in [
        ([4, 4], Some(4)),
        ([2, 3], None),
        ([1, 8], Some(8)),
        ([2, 1], Some(2)),
        ([0, 1], Some(0)),
    ] {
        let result = runner.run(&zeros(lengths), &mut outputs, &Run::default());
        assert_eq!(result.is_ok(), expected.is_some(), "{lengths:?}");
        if let Some(length) = expected {
            assert_eq!(
                outputs[0].tensor().unwrap().as_slice::<f32>().unwrap(),
                vec![1.0 / length as f32; length]
            );
        }
    }
}

#[test]
fn outputs_are_reused_unless_the_caller_kept_them() {
    let mut runner = Cpu::new()
        .compile(sum_of_two(), &CompileOptions::default())
        .unwrap()
        .runner();
    let mut outputs = [Value::None];
    let mut address_after = |outputs: &mut [Value], length: usize| {
        runner
            .run(&zeros([length, 1]), outputs, &Run::default())
            .unwrap();
        outputs[0].tensor().unwrap().bytes().as_ptr()
    };
    assert_eq!(
        address_after(&mut outputs, 4),
        address_after(&mut outputs, 4)
    );
    let kept = outputs[0].tensor().unwrap().clone();
    address_after(&mut outputs, 2);
    assert_eq!(kept.as_slice::<f32>().unwrap(), [0.25; 4]);
}

#[test]
fn limits_are_reported_before_anything_is_allocated() {
    let program = Cpu::new()
        .compile(
            sum_of_two(),
            &CompileOptions::default().with_largest_tensor(8000),
        )
        .unwrap();
    let (mut runner, limited) = (program.runner(), Run::default().with_memory_limit(1000));
    let error = runner
        .run(&zeros([1000, 1]), &mut [Value::None], &limited)
        .unwrap_err();
    assert!(
        matches!(
            error,
            Error::OutOfMemory {
                needed: 4000..,
                limit: 1000,
                ..
            }
        ),
        "{error}"
    );
    let error = runner
        .run(&zeros([2001, 1]), &mut [Value::None], &Run::default())
        .unwrap_err();
    assert!(error.to_string().contains("limit of 8000 bytes"), "{error}");
}

#[test]
fn bad_indices_and_divisors_are_errors() {
    for (op, message) in [
        (Op::Gather { axis: 0 }, "index 3 is out of range"),
        (Op::Binary(BinaryOp::Div), "division by zero"),
    ] {
        let mut builder = Builder::new();
        let operands = ["a", "b"].map(|name| {
            builder
                .input(name, TensorType::new(DType::I64, [3]))
                .unwrap()
        });
        let y = builder.add(op, &operands).unwrap();
        builder.output("y", y).unwrap();
        let inputs =
            [vec![4i64, 5, 6], vec![0, 3, 1]].map(|elements| Tensor::vector(elements).into());
        let error = run(&Cpu::new(), &builder.finish().unwrap(), &inputs).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}

#[test]
fn kernels_run_on_both_sides_of_a_size_that_data_decides() {
    check(20, |case| {
        let (x, end) = (
            case.input(&[9, 5]),
            Tensor::vector(vec![case.rng.i64(0..10)]),
        );
        let before = case.builder.unary(UnaryOp::Exp, x).unwrap();
        let bounds = [case.builder.ints(&[0]).unwrap(), case.feed(end)];
        let (kept, weights) = (
            case.add(Op::Slice, &[before, bounds[0], bounds[1]]),
            case.constant(&[5, 5]),
        );
        let product = case.builder.matmul(kept, weights).unwrap();
        let (joined, shape) = (
            case.add(Op::Concat { axis: 0 }, &[product, before]),
            case.add(Op::Shape, &[product]),
        );
        [joined, shape, x]
            .into_iter()
            .for_each(|value| case.output(value));
    });
}

#[test]
fn branches_are_compiled_and_share_their_weights() {
    check(4, |case| {
        let weights = tindra_ir::Constant::from(case.floats(&[8, 32]));
        let [then, otherwise] = [UnaryOp::Relu, UnaryOp::Neg].map(|op| {
            let mut builder = Builder::new();
            let x = builder
                .input(
                    "x",
                    TensorType::new(DType::F32, [Dim::symbol("rows"), 8.into()]),
                )
                .unwrap();
            let weights = builder.constant(weights.clone()).unwrap();
            let y = builder
                .matmul(x, weights)
                .and_then(|product| builder.unary(op, product))
                .unwrap();
            builder.output("y", y).unwrap();
            builder.finish().unwrap().into()
        });
        let (condition, x) = (Tensor::scalar(case.rng.bool()), case.floats(&[3, 8]));
        let operands = [
            case.feed(condition),
            case.feed_as(x, TensorType::new(DType::F32, [3, 8])),
        ];
        let y = case.add(Op::If { then, otherwise }, &operands);
        case.output(y);
        let program = Cpu::new()
            .compile(case.builder.graph().clone(), &CompileOptions::default())
            .unwrap();
        assert_eq!(
            program
                .memory(&tindra_ir::Bindings::new())
                .unwrap()
                .constants(),
            8 * 32 * 4
        );
    });
}

#[test]
fn weights_are_counted_while_sizes_are_unknown() {
    let mut builder = Builder::new();
    let x = builder
        .input(
            "x",
            TensorType::new(DType::F32, [Dim::symbol("rows"), 8.into()]),
        )
        .unwrap();
    let weights = builder
        .constant(Tensor::from_vec(&[8, 16], vec![0.1f32; 128]).unwrap())
        .unwrap();
    let y = builder.matmul(x, weights).unwrap();
    builder.output("y", y).unwrap();
    let program = Cpu::new()
        .compile(builder.finish().unwrap(), &CompileOptions::default())
        .unwrap();
    assert_eq!(program.constant_bytes(), 8 * 16 * 4);
}
