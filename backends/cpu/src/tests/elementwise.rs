use tindra_ir::op::{BinaryOp as B, Quantization, UnaryOp as U};
use tindra_ir::{DType, Op, Tensor, ValueId};

use super::harness::{Case, check};

/// Numbers of every magnitude and both signs, and those that are none.
fn all_kinds(case: &mut Case) -> Vec<f32> {
    let mut numbers = vec![
        0.0,
        -0.0,
        0.5,
        1.0,
        -1.5,
        2.5,
        88.6,
        -100.0,
        200.0,
        1e-41,
        f32::MAX,
        f32::INFINITY,
        f32::NAN,
    ];
    numbers.extend((0..1500).map(|_| (case.rng.f32() - 0.5) * 24.0));
    numbers.extend((0..1500).map(|_| (case.rng.f32() - 0.5) * 2f32.powi(case.rng.i32(-30..20))));
    numbers
}

#[test]
fn functions_are_accurate_everywhere() {
    let exact = [
        U::Abs,
        U::Neg,
        U::Sign,
        U::Relu,
        U::Reciprocal,
        U::Sqrt,
        U::Floor,
        U::Ceil,
        U::Round,
        U::IsNan,
    ];
    let piecewise = [
        U::Clip {
            min: 2.0,
            max: -1.0,
        },
        U::Clip {
            min: -1.0,
            max: 6.0,
        },
        U::LeakyRelu { alpha: 0.1 },
    ];
    // These have zeros or long tails, where only the absolute error is small.
    let crossing = [
        U::Sin,
        U::Cos,
        U::Gelu,
        U::GeluTanh,
        U::Silu,
        U::HardSwish,
        U::HardSigmoid {
            alpha: 0.2,
            beta: 0.5,
        },
    ];
    let smooth = [
        U::Exp,
        U::Log,
        U::Erf,
        U::Tanh,
        U::Sigmoid,
        U::Softplus,
        U::Elu { alpha: 1.5 },
        U::Expm1,
        U::Log1p,
        U::Atan,
        U::Asin,
        U::Acos,
        U::Sinh,
        U::Cosh,
        U::Asinh,
        U::Acosh,
        U::Atanh,
    ];
    for (ops, floor) in [
        (&exact[..], 0.0),
        (&piecewise, 1e-30),
        (&smooth, 1e-30),
        (&crossing, 0.5),
    ] {
        for &op in ops {
            check(1, |case| {
                let numbers = Tensor::vector(all_kinds(case));
                let x = case.feed(numbers);
                let y = case.builder.unary(op, x).unwrap();
                (case.tolerance, case.relative_above) =
                    (if floor == 0.0 { 0.0 } else { 8e-7 }, Some(floor));
                case.output(y);
            });
        }
    }
}

#[test]
fn pairs_of_any_numbers() {
    let arithmetic = [
        B::Add,
        B::Sub,
        B::Mul,
        B::Div,
        B::Min,
        B::Max,
        B::PRelu,
        B::Pow,
    ];
    for op in arithmetic.into_iter().chain([
        B::Equal,
        B::Less,
        B::LessOrEqual,
        B::Greater,
        B::GreaterOrEqual,
    ]) {
        check(1, |case| {
            let numbers = all_kinds(case)[..21].to_vec();
            let [a, b] = [[21, 1], [1, 21]]
                .map(|shape| case.feed(Tensor::from_vec(&shape, numbers.clone()).unwrap()));
            let y = case.builder.binary(op, a, b).unwrap();
            (case.tolerance, case.relative_above) = (2e-7, Some(1e-37));
            case.output(y);
        });
    }
}

fn broadcasting_to(case: &mut Case, shape: &[usize]) -> Vec<usize> {
    let skipped = case.rng.usize(..=shape.len()) * case.rng.usize(..2);
    shape[skipped..]
        .iter()
        .map(|&size| if case.rng.usize(..4) == 0 { 1 } else { size })
        .collect()
}

fn shape(case: &mut Case) -> Vec<usize> {
    let rank = case.rng.usize(..5);
    (0..rank)
        .map(|_| case.size([60_000, 530, 18, 9][rank - 1]))
        .collect()
}

#[test]
fn fused_formulas_with_broadcasts() {
    check(200, |case| {
        let shape = shape(case);
        let mut values: Vec<ValueId> = vec![case.input(&shape)];
        for _ in 0..case.rng.usize(1..if shape.len() > 2 { 18 } else { 5 }) {
            let own = broadcasting_to(case, &shape);
            let a = values[values.len() - 1];
            let b = match case.rng.usize(..3) {
                0 => case.input(&own),
                1 => case.constant(&own),
                _ => case.pick(&values),
            };
            values.push(match case.rng.usize(..5) {
                0 => case.builder.unary(U::Tanh, a).unwrap(),
                1 => {
                    let test = case.input(&own);
                    let condition = case.builder.binary(B::Less, values[0], test).unwrap();
                    let condition = case.builder.unary(U::Not, condition).unwrap();
                    case.add(Op::Where, &[condition, a, b])
                }
                _ => {
                    let op = case.pick(&[B::Add, B::Sub, B::Mul, B::Max]);
                    case.builder.binary(op, b, a).unwrap()
                }
            });
        }
        let also = case.pick(&values);
        [values[values.len() - 1], also]
            .into_iter()
            .for_each(|value| case.output(value));
    });
}

const INTEGERS: [DType; 6] = [
    DType::I64,
    DType::I32,
    DType::I16,
    DType::U16,
    DType::I8,
    DType::U8,
];

/// Any bits, but no element is 0.
fn integers(case: &mut Case, dtype: DType, shape: &[usize]) -> ValueId {
    let mut tensor = Tensor::zeros(dtype, shape).unwrap();
    for element in tensor.bytes_mut().unwrap().chunks_mut(dtype.bits() / 8) {
        case.rng.fill(element);
        element[0] = element[0].max(1);
    }
    case.feed(tensor)
}

#[test]
fn integer_arithmetic() {
    let ops = [
        B::Add,
        B::Sub,
        B::Mul,
        B::Div,
        B::Mod,
        B::Fmod,
        B::Min,
        B::Max,
        B::And,
        B::Or,
        B::Xor,
        B::Equal,
        B::Less,
    ];
    check(200, |case| {
        let (shape, dtype, op) = (
            [case.size(5), case.size(150)],
            case.pick(&INTEGERS),
            case.pick(&ops),
        );
        let other = broadcasting_to(case, &shape);
        let [a, b] = [&shape[..], &other].map(|shape| integers(case, dtype, shape));
        let y = case.builder.binary(op, a, b).unwrap();
        case.output(y);
    });
}

#[test]
fn casts_between_plain_types() {
    let types = [
        &INTEGERS[..],
        &[DType::F32, DType::F16, DType::BF16, DType::F64, DType::Bool],
    ]
    .concat();
    check(300, |case| {
        let numbers = Tensor::vector(all_kinds(case)[..203].to_vec());
        let mut x = case.feed(numbers);
        for _ in 0..3 {
            let to = case.pick(&types);
            x = case.builder.cast(x, to).unwrap();
        }
        (case.tolerance, case.may_fall_back) = (0.0, true);
        case.output(x);
    });
}

#[test]
fn quantizing_and_back() {
    check(60, |case| {
        let (shape, axis, dtype) = (
            [case.size(9), case.size(20), case.size(20)],
            case.rng.usize(..3),
            case.pick(&INTEGERS[2..]),
        );
        let own = case.pick(&[vec![], vec![shape[axis]]]);
        let scale = Tensor::from_vec(
            &own,
            (0..own.iter().product())
                .map(|k| 0.004 + k as f32 * 0.001)
                .collect(),
        )
        .unwrap();
        let [x, scale, zero] = [
            case.input(&shape),
            case.builder.constant(scale).unwrap(),
            integers(case, dtype, &own),
        ];
        let quantized = case.add(
            Op::Quantize(Quantization::along(axis as i64)),
            &[x, scale, zero],
        );
        let restored = case.add(
            Op::Dequantize(Quantization::along(axis as i64)),
            &[quantized, scale, zero],
        );
        [quantized, restored]
            .into_iter()
            .for_each(|value| case.output(value));
    });
}
