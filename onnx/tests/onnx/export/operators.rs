//! Single operators, in the forms that no standard model has.

use tindra_ir::DType::{self, Bool, F32, I8, I32, I64, U8};
use tindra_ir::op::*;
use tindra_ir::{Builder, Graph, Op, Tensor, TensorType, Value};
use tindra_onnx::{ExportOptions, ImportOptions, ModelFile, ModelLimits, export};

use super::{assert_survives, converted, exported, finish, round_trip, run};

#[derive(Clone)]
enum Operand {
    /// Small numbers of the type under test.
    Own(&'static [usize]),
    Given(Tensor),
}
use Operand::{Given, Own};

fn numbers(dtype: DType, shape: &[usize], offset: usize) -> Tensor {
    let numbers = (0..shape.iter().product())
        .map(|k: usize| [1.0, 3.0, -1.25, 2.0, 1.5, -2.0, 5.0][(k + offset) % 7]);
    let signed = |x: f64| {
        if dtype.is_signed_integer() || dtype.is_float() && dtype != DType::F8E8M0 {
            x
        } else {
            x.abs()
        }
    };
    converted(
        Tensor::from_vec(shape, numbers.map(signed).collect()).unwrap(),
        dtype,
    )
}

fn of(dtype: DType, shape: &[usize]) -> Operand {
    Given(numbers(dtype, shape, 0))
}

fn narrow(shape: &[usize], values: &[i32]) -> Operand {
    Given(Tensor::from_vec(shape, values.to_vec()).unwrap())
}

fn list(values: &[i64]) -> Operand {
    Given(Tensor::vector(values.to_vec()))
}

/// How much a graph knows of the operands.
#[derive(Clone, Copy, PartialEq)]
enum Known {
    Values,
    Shapes,
    Nothing,
}

fn one_node(op: &Op, operands: &[Tensor], known: Known) -> Option<(Graph, Vec<Value>)> {
    let (mut builder, mut inputs, mut values) = (Builder::new(), Vec::new(), Vec::new());
    for (index, tensor) in operands.iter().enumerate() {
        values.push(if index > 0 && known == Known::Values {
            builder.constant(tensor.clone()).ok()?
        } else {
            inputs.push(tensor.clone().into());
            let ty = if known == Known::Nothing {
                TensorType::unranked(tensor.dtype())
            } else {
                tensor.into()
            };
            builder.input(&format!("x{index}"), ty).ok()?
        });
    }
    let node = builder.node(op.clone(), &values).ok()?;
    let results = builder.graph().results(node).to_vec();
    Some((finish(builder, &results), inputs))
}

/// In each type that the interpreter can run it in, and however much is known of the operands.
fn survives(op: Op, operands: &[Operand]) {
    let mut compared = 0;
    let is_generic = operands.iter().any(|operand| matches!(operand, Own(_)));
    for &dtype in if is_generic { DType::ALL } else { &[F32] } {
        let tensor = |(index, operand): (usize, &Operand)| match operand {
            Own(shape) => numbers(dtype, shape, index),
            Given(tensor) => tensor.clone(),
        };
        let tensors: Vec<Tensor> = operands.iter().enumerate().map(tensor).collect();
        let graphs = [Known::Values, Known::Shapes, Known::Nothing]
            .map(|known| one_node(&op, &tensors, known));
        for (graph, inputs) in graphs
            .into_iter()
            .flatten()
            .filter(|(graph, inputs)| run(graph, inputs).is_ok())
        {
            assert_survives(&graph, &inputs);
            compared += 1;
        }
    }
    assert!(compared > 0, "{op:?} never ran");
}

fn changed<T>(mut value: T, change: impl FnOnce(&mut T)) -> T {
    change(&mut value);
    value
}

#[test]
fn elementwise_operators_survive_in_every_type() {
    use BinaryOp::*;
    use UnaryOp::*;
    for op in [
        Abs,
        Neg,
        Sign,
        Relu,
        IsNan,
        Expm1,
        Log1p,
        Clip {
            min: 0.3,
            max: f32::INFINITY,
        },
    ] {
        survives(Op::Unary(op), &[Own(&[7])]);
    }
    for op in [
        Add,
        Div,
        Mod,
        Fmod,
        Pow,
        Min,
        PRelu,
        Equal,
        LessOrEqual,
        Xor,
        ShiftLeft,
        ShiftRight,
    ] {
        survives(Op::Binary(op), &[Own(&[3]), Own(&[2, 1])]);
    }
    survives(
        Op::Where,
        &[
            Given(Tensor::vector(vec![true, false])),
            Own(&[2]),
            Own(&[]),
        ],
    );
    for &to in DType::ALL {
        survives(
            Op::Cast(changed(Cast::to(to), |cast| cast.saturate = false)),
            &[Given(Tensor::vector(vec![1f32, 1e9]))],
        );
    }
    let infinite = Tensor::from_bytes(DType::F8E5M2, &[1], &[0x7c]).unwrap();
    survives(
        Op::Cast(Cast::to(DType::F8E5M2)),
        &[Given(infinite.clone())],
    );
    survives(Op::Tile, &[Given(infinite), list(&[2])]);
}

#[test]
fn small_arguments_keep_their_precision() {
    for op in [UnaryOp::Expm1, UnaryOp::Log1p] {
        let x = Tensor::vector(vec![
            1e-20f32,
            -3e-8,
            1e-4,
            -0.4,
            0.7,
            80.0,
            -1.0,
            f32::INFINITY,
        ]);
        let (graph, inputs) = one_node(&Op::Unary(op), &[x], Known::Shapes).unwrap();
        let floats = |graph: &Graph| {
            run(graph, &inputs).unwrap()[0]
                .tensor()
                .unwrap()
                .to_floats()
                .unwrap()
        };
        for (actual, expected) in floats(&round_trip(&graph)).into_iter().zip(floats(&graph)) {
            assert!(
                actual == expected || (actual / expected - 1.0).abs() < 1e-6,
                "{op:?}: {actual} for {expected}"
            );
        }
    }
}

#[test]
fn moving_operators_survive_in_every_type() {
    let x = || Own(&[2, 1, 3]);
    survives(Op::Reshape { zero_copies: true }, &[x(), list(&[0, -1])]);
    survives(
        Op::Reshape { zero_copies: false },
        &[Own(&[2, 0]), list(&[0, 5])],
    );
    survives(Op::Flatten { axis: -1 }, &[x()]);
    survives(Op::Squeeze, &[x()]);
    survives(Op::Squeeze, &[x(), narrow(&[1], &[1])]);
    survives(Op::Unsqueeze, &[x(), Given(Tensor::scalar(1i64))]);
    survives(Op::Transpose(Vec::new()), &[x()]);
    survives(Op::Expand, &[x(), list(&[2, 1])]);
    survives(
        Op::Slice,
        &[x(), narrow(&[1], &[1]), list(&[9]), narrow(&[1], &[-1])],
    );
    survives(Op::Concat { axis: 1 }, &[x(), x()]);
    survives(Op::Gather { axis: 2 }, &[x(), narrow(&[], &[-1])]);
    survives(
        Op::GatherNd { batch_dims: 0 },
        &[x(), narrow(&[1, 2], &[1, 0])],
    );
    for combine in [
        None,
        Some(BinaryOp::Mul),
        Some(BinaryOp::Max),
        Some(BinaryOp::Sub),
        Some(BinaryOp::Div),
    ] {
        survives(
            Op::ScatterNd { combine },
            &[Own(&[3]), narrow(&[2, 1], &[2, 0]), Own(&[2])],
        );
    }
    survives(
        Op::Pad(PadMode::Constant),
        &[x(), list(&[1, -1]), Own(&[1]), narrow(&[1], &[-1])],
    );
    survives(Op::Range, &[Own(&[]), Own(&[]), Own(&[])]);
    survives(Op::NonZero, &[x()]);
    survives(
        Op::Unique {
            axis: -1,
            sorted: false,
        },
        &[x()],
    );
    survives(
        Op::TopK {
            axis: 2,
            greatest: false,
        },
        &[x(), narrow(&[], &[2])],
    );
    survives(
        Op::NonMaxSuppression { centred: true },
        &[
            Own(&[1, 3, 4]),
            Own(&[1, 1, 3]),
            narrow(&[], &[2]),
            Own(&[]),
        ],
    );
    survives(Op::Sequence(SequenceOp::Split { axis: 2 }), &[x()]);
    survives(Op::Optional(OptionalOp::Wrap), &[x()]);
}

#[test]
fn an_empty_list_of_axes_means_none() {
    for op in [
        Op::Squeeze,
        Op::Unsqueeze,
        Op::Reduce(Reduce::new(ReduceOp::Max, false)),
    ] {
        let (graph, inputs) = one_node(
            &op,
            &[numbers(F32, &[2, 1], 0), Tensor::vector::<i64>(Vec::new())],
            Known::Values,
        )
        .unwrap();
        assert_survives(&graph, &inputs);
    }
}

#[test]
fn reductions_and_products_survive_in_every_type() {
    for op in [
        ReduceOp::Sum,
        ReduceOp::Mean,
        ReduceOp::Product,
        ReduceOp::Max,
    ] {
        survives(
            Op::Reduce(Reduce::new(op, true)),
            &[Own(&[1, 2, 2, 2]), list(&[-1, 2])],
        );
    }
    survives(
        Op::Reduce(changed(Reduce::new(ReduceOp::Min, false), |all| {
            all.empty_means_all = true
        })),
        &[Own(&[3]), list(&[])],
    );
    for op in [CumulateOp::Sum, CumulateOp::Product, CumulateOp::LogSumExp] {
        survives(Op::Cumulate(Cumulate::new(op)), &[Own(&[2, 3]), list(&[1])]);
        let backwards = changed(Cumulate::new(op), |totals| {
            (totals.exclusive, totals.reverse) = (true, true)
        });
        survives(Op::Cumulate(backwards), &[of(F32, &[2, 3]), list(&[1])]);
    }
    survives(
        Op::Dft {
            inverse: true,
            onesided: true,
        },
        &[Own(&[2, 3, 2]), narrow(&[1], &[-2]), narrow(&[], &[5])],
    );
    survives(
        Op::MatMul(MatMul::transposed_b()),
        &[Own(&[2, 3]), Own(&[4, 3])],
    );
    survives(
        Op::MatMul(MatMul::transposed_b()),
        &[of(F32, &[3]), of(F32, &[2, 2, 4, 3])],
    );
}

#[test]
fn norms_and_attention_survive() {
    let x = || Own(&[2, 3, 2, 2]);
    for operands in [
        vec![x()],
        vec![x(), Own(&[2])],
        vec![x(), Own(&[3, 1, 1]), Own(&[3, 1, 1])],
    ] {
        survives(Op::LayerNorm(Norm::new(2, 0.1)), &operands);
    }
    survives(Op::RmsNorm(Norm::new(1, 0.1)), &[x()]);
    survives(Op::RmsNorm(Norm::new(-2, 0.1)), &[x(), Own(&[2])]);
    let guarded = changed(Attention::new(-0.5), |attention| {
        attention.nan_to_zero = true
    });
    let mask = Given(Tensor::from_vec(&[2, 1], vec![f32::NEG_INFINITY, 1.0]).unwrap());
    survives(
        Op::Attention(guarded),
        &[
            of(F32, &[1, 4, 2, 3]),
            of(F32, &[1, 2, 5, 3]),
            of(F32, &[1, 2, 5, 2]),
            mask,
        ],
    );
    survives(
        Op::Attention(Attention::new(1.0)),
        &[Own(&[2, 3, 2, 3]), Own(&[2, 1, 5, 3]), Own(&[2, 1, 5, 2])],
    );
}

#[test]
fn windows_survive() {
    let paddings = [
        Padding::Explicit(vec![(1, 1)]),
        Padding::SameUpper,
        Padding::SameLower,
    ];
    for (padding, ceil_mode) in paddings
        .into_iter()
        .flat_map(|padding| [(padding.clone(), false), (padding, true)])
    {
        for (stride, dilation) in [(3, 1), (2, 2)] {
            let window = changed(Window::default(), |window| {
                (window.strides, window.dilations) = (vec![stride], vec![dilation]);
                (window.padding, window.ceil_mode) = (padding.clone(), ceil_mode);
            });
            let (x, weights) = (of(F32, &[1, 2, 8]), of(F32, &[2, 1, 2]));
            for op in [
                PoolOp::Max,
                PoolOp::Average,
                PoolOp::AverageWithPadding,
                PoolOp::Sum,
            ] {
                survives(
                    Op::Pool(Pool::new(op, &[2], window.clone())),
                    std::slice::from_ref(&x),
                );
            }
            survives(
                Op::Conv(Conv::new(window.clone(), 2)),
                &[x.clone(), weights.clone()],
            );
            let sized = changed(ConvTranspose::new(window, 2), |conv| {
                conv.output_shape = vec![16]
            });
            survives(Op::ConvTranspose(sized), &[x, weights]);
        }
    }
    let pool = Pool::new(PoolOp::Max, &[2, 2], Window::default());
    survives(
        Op::ArgMaxPool {
            pool,
            column_major: true,
        },
        &[Own(&[1, 1, 3, 4])],
    );
    let conv = Conv::new(Window::default(), 1);
    survives(Op::Conv(conv.clone()), &[Own(&[1, 2, 4]), Own(&[1, 2, 2])]);
    survives(
        Op::ConvInteger(conv),
        &[
            of(U8, &[1, 2, 4]),
            of(I8, &[3, 2, 2]),
            of(U8, &[2]),
            of(I8, &[3]),
        ],
    );
}

#[test]
fn sampling_survives() {
    let image = || Own(&[1, 1, 3, 4]);
    for coordinates in [
        Coordinates::HalfPixelSymmetric,
        Coordinates::HalfPixelForNearest,
        Coordinates::CropAndResize(2.0),
    ] {
        let resize = changed(
            Resize::new(
                ResizeTarget::SizesAtLeast,
                Interpolation::Nearest(Rounding::Up),
            ),
            |resize| {
                (resize.coordinates, resize.axes) = (coordinates, vec![-1, 2]);
            },
        );
        survives(Op::Resize(resize), &[of(F32, &[1, 1, 3, 4]), list(&[5, 7])]);
    }
    for interpolation in [Interpolation::Cubic(-0.75), Interpolation::Cubic(-0.5)] {
        survives(
            Op::GridSample(GridSample::new(interpolation, PadMode::Reflect, true)),
            &[image(), of(F32, &[1, 2, 2, 2])],
        );
    }
    for mode in [RoiMode::AlignMax, RoiMode::Max] {
        let pool = changed(RoiPool::new(mode, [2, 1], 0.5), |pool| {
            (pool.samples, pool.half_pixel) = (2, false)
        });
        survives(
            Op::RoiPool(pool),
            &[image(), Own(&[2, 4]), narrow(&[2], &[0, 0])],
        );
    }
}

#[test]
fn recurrent_layers_survive_with_any_activation() {
    use UnaryOp::*;
    let hard = HardSigmoid {
        alpha: 0.3,
        beta: 0.4,
    };
    for activations in [
        [hard, LeakyRelu { alpha: 0.2 }, Elu { alpha: 0.5 }],
        [
            Clip {
                min: -0.5,
                max: 0.7,
            },
            Gelu,
            hard,
        ],
    ] {
        let layer = changed(
            Recurrent::new(Cell::Lstm { coupled: true }, Direction::Both),
            |layer| {
                (layer.activations, layer.clip) = (activations.repeat(2), Some(2.0));
            },
        );
        let [x, weights, recurrence, bias, state, peepholes] = [
            &[3, 2, 1][..],
            &[2, 4, 1],
            &[2, 4, 1],
            &[2, 8],
            &[2, 2, 1],
            &[2, 3],
        ]
        .map(|shape| of(F32, shape));
        survives(
            Op::Recurrent(layer),
            &[
                x,
                weights,
                recurrence,
                bias,
                list(&[3, 1]),
                state.clone(),
                state,
                peepholes,
            ],
        );
    }
}

#[test]
fn quantization_survives_in_every_type_and_layout() {
    let layouts: [(_, &[usize], &[usize]); 5] = [
        (Quantization::along(0), &[1, 1], &[]),
        (Quantization::along(-1), &[4], &[]),
        (Quantization::along(0), &[], &[2]),
        (Quantization::blocked(1, 2), &[2, 2], &[2, 2]),
        (Quantization::blocked(1, 2), &[2, 2], &[1]),
    ];
    for (layout, scale, zero) in layouts {
        for (op, operands) in [
            (
                Op::Quantize(layout),
                [of(F32, &[2, 4]), of(F32, scale), Own(zero)],
            ),
            (
                Op::Dequantize(layout),
                [Own(&[2, 4]), of(F32, scale), Own(zero)],
            ),
        ] {
            let tensors = |dtype| {
                operands.clone().map(|operand| match operand {
                    Own(shape) => numbers(dtype, shape, 0),
                    Given(tensor) => tensor,
                })
            };
            let graphs = DType::ALL
                .iter()
                .filter_map(|&dtype| one_node(&op, &tensors(dtype), Known::Values));
            assert!(
                graphs
                    .map(|(graph, inputs)| assert_survives(&graph, &inputs))
                    .count()
                    > 10
            );
        }
    }
    survives(
        Op::Quantize(Quantization::along(1)),
        &[Own(&[3]), Own(&[]), of(I8, &[])],
    );
    survives(
        Op::Dequantize(Quantization::along(1)),
        &[of(I32, &[3]), Own(&[]), of(I32, &[])],
    );
}

#[test]
fn a_seeded_stream_starts_again() {
    for (distribution, dtype) in [
        (Distribution::Uniform, F32),
        (Distribution::Normal, DType::F64),
    ] {
        let op = Op::Random(Random::new(distribution, dtype, Some(3.0)));
        let (graph, inputs) =
            one_node(&op, &[Tensor::vector(vec![2i64, 3])], Known::Shapes).unwrap();
        assert_survives(&graph, &inputs);
    }
}

#[test]
fn a_newer_private_domain_is_refused() {
    let operands = [0, 1].map(|offset| numbers(I64, &[1, 1, 2], offset));
    let (graph, _) = one_node(
        &Op::Conv(Conv::new(Window::default(), 1)),
        &operands,
        Known::Values,
    )
    .unwrap();
    let mut model = export(&graph, &ExportOptions::new()).unwrap().protobuf();
    let import = model
        .windows(8)
        .position(|bytes| bytes == b"tindra\x10\x01")
        .unwrap();
    model[import + 7] = 2;
    let error = ModelFile::from_bytes(model, &ModelLimits::default())
        .unwrap()
        .import(&ImportOptions::new())
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("tindra.Conv as a newer Tindra wrote it"),
        "{error}"
    );
}

#[test]
fn the_opset_is_the_oldest_that_serves() {
    type Operands<'a> = &'a [(DType, &'a [usize])];
    type Opsets<'a> = &'a [(&'a str, i64)];
    let cases: [(Op, Operands<'_>, Opsets<'_>); 7] = [
        (Op::Unary(UnaryOp::Gelu), &[(F32, &[2])], &[("ai.onnx", 13)]),
        (
            Op::Attention(Attention::new(0.5)),
            &[(F32, &[1, 2, 2, 2][..]); 3],
            &[("ai.onnx", 13)],
        ),
        (
            Op::Dequantize(Quantization::along(0)),
            &[(I8, &[2, 2]), (F32, &[2]), (I8, &[2])],
            &[("ai.onnx", 13)],
        ),
        (
            Op::Binary(BinaryOp::Add),
            &[(U8, &[2][..]); 2],
            &[("ai.onnx", 14)],
        ),
        (
            Op::LayerNorm(Norm::new(-1, 1e-5)),
            &[(F32, &[2][..]); 2],
            &[("ai.onnx", 17)],
        ),
        (
            Op::Reduce(Reduce::new(ReduceOp::Max, true)),
            &[(Bool, &[2])],
            &[("ai.onnx", 20)],
        ),
        (
            Op::Conv(Conv::new(Window::default(), 1)),
            &[(I64, &[1, 1, 2][..]); 2],
            &[("ai.onnx", 13), ("tindra", 1)],
        ),
    ];
    for (op, operands, opsets) in cases {
        let operands: Vec<Tensor> = operands
            .iter()
            .map(|(dtype, shape)| numbers(*dtype, shape, 0))
            .collect();
        let file = exported(&one_node(&op, &operands, Known::Values).unwrap().0);
        assert_eq!(
            file.metadata().opsets().collect::<Vec<_>>(),
            opsets,
            "{op:?}"
        );
    }
}
