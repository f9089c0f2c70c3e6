use half::{bf16, f16};
use tindra_backend::{Backend, CompileOptions};
use tindra_ir::op::{BinaryOp, MatMul};
use tindra_ir::{Bindings, Builder, DType, Op, Tensor, TensorType};

use super::harness::{Case, check, run};
use crate::{Cpu, InstructionSet};

fn linear(case: &mut Case, rows: usize, depth: usize, columns: usize) {
    let leading = case.pick(&[vec![rows], vec![1, rows], vec![2, rows.div_ceil(2)]]);
    let x = case.input(&[leading.as_slice(), &[depth]].concat());
    let transposed = case.rng.bool();
    let mut weights = case.scaled(
        &if transposed {
            [columns, depth]
        } else {
            [depth, columns]
        },
        depth,
    );
    let narrow = case.pick(&[
        |x| x,
        |x| bf16::from_f32(x).to_f32(),
        |x| f16::from_f32(x).to_f32(),
    ] as &[fn(f32) -> f32]);
    // Sometimes the first weight spoils a format that the rest suit.
    let spoiled = case.rng.usize(..4) / 3;
    weights
        .as_mut_slice::<f32>()
        .unwrap()
        .iter_mut()
        .skip(spoiled)
        .for_each(|x| *x = narrow(*x));
    let weights = case.builder.constant(weights).unwrap();
    let y = case.add(
        Op::MatMul(if transposed {
            MatMul::transposed_b()
        } else {
            MatMul::default()
        }),
        &[x, weights],
    );
    let y = case.epilogue(y, leading.len());
    case.output(y);
}

#[test]
fn small_products_with_packed_weights() {
    check(300, |case| {
        let (rows, depth, columns) = (case.size(70), case.size(40), case.size(150));
        linear(case, rows, depth, columns);
    });
}

#[test]
fn products_that_are_cut_into_blocks() {
    check(30, |case| {
        let (rows, depth, columns) = case.pick(&[
            (1, 900, 530),
            (13, 790, 70),
            (215, 801, 53),
            (20, 90, 512),
            (40, 769, 20),
            (90, 384, 33),
        ]);
        linear(case, rows, depth, columns);
    });
}

#[test]
fn products_of_two_computed_operands() {
    check(250, |case| {
        let (rows, columns, transposed) = (case.size(110), case.size(140), case.rng.bool());
        let depth = if case.rng.usize(..20) == 0 {
            case.pick(&[0, 401])
        } else {
            case.size(30)
        };
        let (left, right) = case.pick(&[
            (vec![], vec![]),
            (vec![3], vec![]),
            (vec![], vec![2]),
            (vec![2, 1], vec![3]),
        ]);
        let a = if left.is_empty() && case.rng.bool() {
            vec![depth]
        } else {
            [left, vec![rows, depth]].concat()
        };
        let b = match (transposed, right.is_empty() && case.rng.bool()) {
            (true, _) => [right, vec![columns, depth]].concat(),
            (false, true) => vec![depth],
            (false, false) => [right, vec![depth, columns]].concat(),
        };
        let operands = [case.input(&a), case.input(&b)];
        let y = case.add(
            Op::MatMul(if transposed {
                MatMul::transposed_b()
            } else {
                MatMul::default()
            }),
            &operands,
        );
        case.output(y);
    });
}

pub fn bytes(case: &mut Case, dtype: DType, shape: &[usize], spread: i8) -> Tensor {
    let centre = if dtype == DType::U8 { 128 } else { 0 };
    let elements: Vec<u8> = (0..shape.iter().product())
        .map(|_| case.rng.i8(!spread..=spread) as u8 ^ centre)
        .collect();
    Tensor::from_bytes(dtype, shape, &elements).unwrap()
}

#[test]
fn byte_products_are_exact_for_any_weights() {
    check(200, |case| {
        let (rows, depth, columns) = (case.size(140), case.size(90), case.size(140));
        let [left, right] = [(); 2].map(|()| case.pick(&[DType::U8, DType::I8]));
        let (spread, zero_shape, zero_spread) = (
            case.pick(&[20, 45, 64, 127]),
            case.pick(&[vec![], vec![columns]]),
            case.pick(&[0, 127]),
        );
        let [a, a_zero] = [&[rows, depth][..], &[]].map(|shape| {
            let tensor = bytes(case, left, shape, 127);
            case.feed(tensor)
        });
        let b = bytes(case, right, &[depth, columns], spread);
        let mut b_zero = bytes(case, right, &zero_shape, zero_spread);
        if zero_spread == 0 {
            b_zero
                .bytes_mut()
                .unwrap()
                .fill(if right == DType::U8 { 128 } else { 0 });
        }
        let [b, b_zero] = [b, b_zero].map(|tensor| case.builder.constant(tensor).unwrap());
        let mut y = case.add(Op::MatMulInteger, &[a, b, a_zero, b_zero]);
        if case.rng.bool() {
            y = case.builder.cast(y, DType::F32).unwrap();
            let scale = case.builder.scalar(DType::F32, 1e-5).unwrap();
            y = case.builder.binary(BinaryOp::Mul, y, scale).unwrap();
            y = case.epilogue(y, 1);
        }
        case.output(y);
    });
}

#[test]
fn byte_products_are_exact_with_few_inputs_far_from_the_zero_point() {
    check(60, |case| {
        let (rows, depth, columns) = (case.size(240), 8 + case.size(140), case.size(70));
        let zero_point = case.pick(&[0u8, 63, 65, 128, 191, 193, 255]);
        let mut input = || match case.rng.usize(..40) {
            0 => case.rng.choice([0, 255]).unwrap(),
            _ => zero_point.saturating_add_signed(case.rng.i8(-66..=66)),
        };
        let a =
            Tensor::from_vec(&[rows, depth], (0..rows * depth).map(|_| input()).collect()).unwrap();
        // A bell curve over the full range, as trained weights have, and a few pairs that no sum
        // can hold.
        let mut weight = || (0..4).map(|_| case.rng.i8(-32..=31)).sum::<i8>();
        let mut b: Vec<i8> = (0..depth * columns).map(|_| weight()).collect();
        b.iter_mut()
            .step_by(columns)
            .take(6)
            .for_each(|weight| *weight = case.pick(&[-128, -128, 127]));
        let constants = [
            Tensor::from_vec(&[depth, columns], b).unwrap(),
            Tensor::scalar(zero_point),
            Tensor::scalar(0i8),
        ];
        let [b, a_zero, b_zero] = constants.map(|tensor| case.builder.constant(tensor).unwrap());
        let a = case.feed(a);
        let y = case.add(Op::MatMulInteger, &[a, b, a_zero, b_zero]);
        case.output(y);
    });
}

#[test]
fn the_largest_bytes_do_not_saturate() {
    for (weight, sum) in [(127i8, 2_072_640), (-128, -2_088_960)] {
        let mut builder = Builder::new();
        let a = builder
            .input("a", TensorType::new(DType::U8, [1, 64]))
            .unwrap();
        let constants = [
            Tensor::from_vec(&[64, 1], vec![weight; 64]).unwrap(),
            Tensor::scalar(0u8),
            Tensor::scalar(0i8),
        ];
        let [b, a_zero, b_zero] = constants.map(|tensor| builder.constant(tensor).unwrap());
        let y = builder
            .add(Op::MatMulInteger, &[a, b, a_zero, b_zero])
            .unwrap();
        builder.output("y", y).unwrap();
        let (graph, input) = (
            builder.finish().unwrap(),
            Tensor::from_vec(&[1, 64], vec![255u8; 64]).unwrap(),
        );
        for instructions in InstructionSet::testable() {
            let outputs = run(
                &Cpu::new().with_instructions(instructions),
                &graph,
                &[input.clone().into()],
            )
            .unwrap();
            assert_eq!(
                outputs[0].tensor().unwrap().as_slice::<i32>().unwrap(),
                [sum]
            );
        }
    }
}

#[test]
fn dynamic_quantization() {
    check(60, |case| {
        let (count, shift) = (
            case.pick(&[0, 1, 7, 16, 45, 60_001]),
            case.pick(&[0.0, 3.0, -3.0]),
        );
        let mut tensor = case.floats(&[count]);
        tensor
            .as_mut_slice::<f32>()
            .unwrap()
            .iter_mut()
            .for_each(|x| *x += shift);
        let x = case.feed(tensor);
        let node = case.builder.node(Op::DynamicQuantize, &[x]).unwrap();
        case.tolerance = 0.0;
        case.builder
            .graph()
            .results(node)
            .to_vec()
            .into_iter()
            .for_each(|result| case.output(result));
    });
}

#[test]
fn a_tied_embedding_is_held_once_and_in_16_bits() {
    let tied = |case: &mut Case| {
        let mut table = case.floats(&[320, 24]);
        table
            .as_mut_slice::<f32>()
            .unwrap()
            .iter_mut()
            .for_each(|x| *x = bf16::from_f32(*x).to_f32());
        let (table, ids) = (
            case.builder.constant(table).unwrap(),
            Tensor::vector(vec![319i64, 0, -2, 24]),
        );
        let ids = case.feed(ids);
        let embedded = case.add(Op::Gather { axis: 0 }, &[table, ids]);
        let logits = case.add(Op::MatMul(MatMul::transposed_b()), &[embedded, table]);
        case.output(logits);
        let program = Cpu::new()
            .compile(case.builder.graph().clone(), &CompileOptions::default())
            .unwrap();
        assert_eq!(
            program.memory(&Bindings::new()).unwrap().constants(),
            320 * 24 * 2
        );
    };
    check(2, tied);
}

#[test]
fn subnormal_weights_are_zeroed() {
    let mut builder = Builder::new();
    let x = builder
        .input("x", TensorType::new(DType::F32, [1, 1]))
        .unwrap();
    let weights = builder
        .constant(Tensor::from_vec(&[1, 2], vec![1e-40f32, 2e-38]).unwrap())
        .unwrap();
    let y = builder.matmul(x, weights).unwrap();
    builder.output("y", y).unwrap();
    let input = Tensor::from_vec(&[1, 1], vec![1.0f32]).unwrap();
    let outputs = run(&Cpu::new(), &builder.finish().unwrap(), &[input.into()]).unwrap();
    assert_eq!(
        outputs[0].tensor().unwrap().as_slice::<f32>().unwrap(),
        [0.0, 2e-38]
    );
    assert!(
        (std::hint::black_box(f32::MIN_POSITIVE) / 2.0).is_subnormal(),
        "the float mode has changed"
    );
}
