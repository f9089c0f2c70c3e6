//! What graphs look like after rewriting. That they compute the same is left to the random graphs.

use std::sync::Arc;

use tindra::ir::op::BinaryOp::{self, Add, Div, Mul, Pow, Sub};
use tindra::ir::op::{
    Cast, Conv, PadMode, Pool, PoolOp, Probe, Quantization, ReduceOp, RoiMode, RoiPool, UnaryOp,
    Window,
};
use tindra::ir::{
    Builder, ByteSource, Constant, DType, Dim, Graph, Op, Result, Tensor, TensorType, Value,
    ValueId,
};
use tindra_backend::{Backend, CompileOptions, Run};
use tindra_interpreter::Interpreter;

fn dims(shape: &str) -> Vec<Dim> {
    shape
        .split_whitespace()
        .map(|size| size.parse::<i64>().map_or(Dim::symbol(size), Dim::from))
        .collect()
}

fn input(b: &mut Builder, name: &str, shape: &str) -> Result<ValueId> {
    b.input(name, TensorType::new(DType::F32, dims(shape)))
}

fn with(b: &mut Builder, function: BinaryOp, x: ValueId, number: f64) -> Result<ValueId> {
    let number = b.scalar(DType::F32, number)?;
    b.binary(function, x, number)
}

/// Weights in a file that must not be read.
fn unread(b: &mut Builder, shape: &[usize]) -> Result<ValueId> {
    struct Untouched;
    impl ByteSource for Untouched {
        fn read_at(&self, _: u64, _: &mut [u8]) -> std::io::Result<()> {
            panic!("the weights were read")
        }
    }
    b.constant(Constant::deferred(
        DType::F32,
        shape,
        Arc::new(Untouched),
        0,
    )?)
}

fn graph(shape: &str, build: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>) -> Graph {
    let mut builder = Builder::new();
    let x = input(&mut builder, "x", shape).unwrap();
    let y = build(&mut builder, x).unwrap();
    builder.output("y", y).unwrap();
    builder.finish().unwrap()
}

/// The lines for the nodes of a graph from `x` to `y`, once rewritten.
fn rewritten(
    shape: &str,
    build: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>,
) -> Vec<String> {
    let text = tindra::optimize(graph(shape, build)).to_string();
    text.lines()
        .filter(|line| !line.starts_with("input") && !line.starts_with("output"))
        .map(str::to_owned)
        .collect()
}

#[test]
fn shape_arithmetic_vanishes() {
    let lines = rewritten("b s 8", |b, x| {
        let shape = b.add(Op::Shape, &[x])?;
        let parts = [b.slice(shape, 0, 0, 2)?, b.ints(&[-1, 2])?];
        let target = b.add(Op::Concat { axis: 0 }, &parts)?;
        let split = b.add(Op::Reshape { zero_copies: true }, &[x, target])?;
        b.unsqueeze(split, &[0])
    });
    assert_eq!(
        lines,
        ["%0 = Reshape %x, [1, b, s, 4, 2]: f32[1, b, s, 4, 2]"]
    );
}

#[test]
fn identities_go_unless_they_change_the_shape_or_round() {
    let lines = rewritten("3", |b, x| {
        let x = with(b, Mul, x, 1.0)?;
        let x = b.add(Op::Cast(Cast::to(DType::F32)), &[x])?;
        let x = b.slice(x, 0, 0, i64::MAX)?;
        let x = b.cast(x, DType::I32)?;
        let x = b.cast(x, DType::F32)?;
        let zeros = b.constant(Tensor::zeros(DType::F32, &[1, 3])?)?;
        b.binary(Add, x, zeros)
    });
    let zeros = "%2 = Constant [0.0, 0.0, 0.0]: f32[1, 3]";
    assert_eq!(
        lines,
        [
            "%0 = Cast %x: i32[3]",
            "%1 = Cast %0: f32[3]",
            zeros,
            "%3 = Add %1, %2: f32[1, 3]"
        ]
    );
}

#[test]
fn equal_nodes_merge_dead_ones_go_and_names_and_probes_stay() {
    let lines = rewritten("n", |b, x| {
        let [first, second] = [b.unary(UnaryOp::Exp, x)?, b.unary(UnaryOp::Exp, x)?];
        b.name_value(second, "e");
        b.unary(UnaryOp::Log, first)?;
        let probe = Op::Probe(Probe::new(|_| {}));
        b.node(probe.clone(), &[first])?;
        b.node(probe, &[second])?;
        b.binary(Sub, first, second)
    });
    let probe = "Probe(<callback>) %0";
    assert_eq!(
        lines,
        [
            "%0 = Exp %x: f32[n]  // \"e\"",
            probe,
            probe,
            "%1 = Sub %0, %0: f32[n]"
        ]
    );
}

#[test]
fn small_constants_fold_and_huge_or_failing_ones_wait() {
    let expanded = |side: i64| {
        rewritten("", |b, _| {
            let operands = [b.scalar(DType::F32, 2.0)?, b.ints(&[side, side])?];
            b.add(Op::Expand, &operands)
        })
    };
    assert_eq!(
        expanded(2),
        ["%0 = Constant [2.0, 2.0, 2.0, 2.0]: f32[2, 2]"]
    );
    assert_eq!(
        expanded(1 << 20),
        ["%0 = Expand 2.0, [1048576, 1048576]: f32[1048576, 1048576]"]
    );
    let lines = rewritten("", |b, _| {
        let [one, zero] = [b.ints(&[1])?, b.ints(&[0])?];
        b.binary(Div, one, zero)
    });
    assert_eq!(lines, ["%0 = Div [1], [0]: i64[1]"]);
}

#[test]
fn a_tied_embedding_stays_one_unread_constant() {
    let lines = rewritten("n", |b, x| {
        let table = unread(b, &[500 * 64])?;
        let table = b.reshape(table, &dims("500 64"))?;
        let ids = b.cast(x, DType::I64)?;
        let rows = b.add(Op::Gather { axis: 0 }, &[table, ids])?;
        let transposed = b.transpose(table, &[1, 0])?;
        b.matmul(rows, transposed)
    });
    assert_eq!(lines.len(), 4);
    assert_eq!(
        lines[3],
        "%3 = MatMul { transpose_b: true } %2, %0: f32[n, 500]"
    );
}

#[test]
fn positions_are_sliced_and_still_bounded() {
    let lines = rewritten("n", |b, _| {
        let table = unread(b, &[512, 64])?;
        let count = b.dims(&dims("n"))?;
        let bounds = [
            b.scalar(DType::I64, 0.0)?,
            b.squeeze(count, &[0])?,
            b.scalar(DType::I64, 1.0)?,
        ];
        let positions = b.add(Op::Range, &bounds)?;
        b.add(Op::Gather { axis: 0 }, &[table, positions])
    });
    let slice = "%1 = Slice %0, [0], [n], [0], [1]: f32[min(512, n), 64]";
    assert_eq!(lines[1..], [slice, "%2 = Reshape %1, [n, 64]: f32[n, 64]"]);
}

fn layer_norm(
    b: &mut Builder,
    x: ValueId,
    axis: i64,
    keep_dims: bool,
    exponent: f64,
) -> Result<ValueId> {
    let mean = b.reduce(ReduceOp::Mean, x, &[axis], keep_dims)?;
    let deviation = b.binary(Sub, x, mean)?;
    let square = with(b, Pow, deviation, exponent)?;
    let variance = b.reduce(ReduceOp::Mean, square, &[axis], keep_dims)?;
    let padded = with(b, Add, variance, 0.5)?;
    let root = b.unary(UnaryOp::Sqrt, padded)?;
    let normalised = b.binary(Div, deviation, root)?;
    let weights = b.constant(Tensor::vector(vec![1.0f32, 2.0, 3.0]))?;
    let scaled = b.binary(Mul, weights, normalised)?;
    b.binary(Add, scaled, weights)
}

#[test]
fn a_layer_norm_is_recognised_and_its_near_misses_are_not() {
    let norm =
        "%0 = LayerNorm { axis: -1, epsilon: 0.5 } %x, [1.0, 2.0, 3.0], [1.0, 2.0, 3.0]: f32[3, 3]";
    assert_eq!(
        rewritten("3 3", |b, x| layer_norm(b, x, 1, true, 2.0)),
        [norm]
    );
    for (axis, keep_dims, exponent) in [(0, true, 2.0), (1, false, 2.0), (1, true, 4.0)] {
        assert!(
            !rewritten("3 3", |b, x| layer_norm(b, x, axis, keep_dims, exponent))
                .concat()
                .contains("Norm")
        );
    }
}

#[test]
fn gelu_is_recognised_even_of_a_product() {
    let lines = rewritten("n", |b, x| {
        let x = with(b, Mul, x, 3.0)?;
        let argument = with(b, Div, x, 2f64.sqrt())?;
        let erf = b.unary(UnaryOp::Erf, argument)?;
        let half = with(b, Mul, x, 0.5)?;
        let gated = b.binary(Mul, erf, half)?;
        b.binary(Add, gated, half)
    });
    assert_eq!(lines, ["%0 = Mul %x, 3.0: f32[n]", "%1 = Gelu %0: f32[n]"]);
}

/// As torch exports it, for six heads that share two.
fn grouped_attention(b: &mut Builder, query: ValueId, fill: f64) -> Result<ValueId> {
    let [key, value] = ["k", "v"].map(|name| {
        let heads = input(b, name, "b 2 t 4")?;
        let operands = [b.unsqueeze(heads, &[2])?, b.dims(&dims("b 2 3 t 4"))?];
        let repeated = b.add(Op::Expand, &operands)?;
        b.reshape(repeated, &dims("b 6 t 4"))
    });
    let key = b.reshape(key?, &dims("-1 t 4"))?;
    let key = b.transpose(key, &[0, 2, 1])?;
    let key = b.reshape(key, &dims("b 6 4 t"))?;
    let (query, key) = (with(b, Mul, query, 0.5)?, with(b, Div, key, 2.0)?);
    let scores = b.matmul(query, key)?;
    let (is_seen, fill) = (
        b.input("m", TensorType::new(DType::Bool, dims("t")))?,
        b.scalar(DType::F32, fill)?,
    );
    let scores = b.add(Op::Where, &[is_seen, scores, fill])?;
    let weights = b.add(Op::Softmax { axis: 3 }, &[scores])?;
    let operands = [
        b.unary(UnaryOp::IsNan, weights)?,
        b.scalar(DType::F32, 0.0)?,
        weights,
    ];
    let weights = b.add(Op::Where, &operands)?;
    b.matmul(weights, value?)
}

#[test]
fn attention_is_recognised_unless_its_mask_leaves_some_weight() {
    let lines = rewritten("b 6 s 4", |b, x| grouped_attention(b, x, f64::NEG_INFINITY));
    let attention =
        "%1 = Attention { scale: 0.25, nan_to_zero: true } %x, %k, %v, %0: f32[b, 6, s, 4]";
    assert_eq!(lines, ["%0 = Where %m, 0.0, -inf: f32[t]", attention]);
    assert!(
        !rewritten("b 6 s 4", |b, x| grouped_attention(b, x, -1e4))
            .concat()
            .contains("Attention")
    );
}

#[test]
fn only_the_row_that_is_kept_is_computed() {
    let lines = rewritten("b s 3", |b, x| {
        let weights = unread(b, &[3, 400])?;
        let hidden = b.matmul(x, weights)?;
        let activated = b.unary(UnaryOp::Relu, hidden)?;
        let sum = b.binary(Add, hidden, activated)?;
        let last = b.scalar(DType::I64, -1.0)?;
        b.add(Op::Gather { axis: 1 }, &[sum, last])
    });
    assert_eq!(
        lines[1..3],
        [
            "%1 = Gather { axis: 1 } %x, [-1]: f32[b, 1, 3]",
            "%2 = MatMul %1, %0: f32[b, 1, 400]"
        ]
    );
    assert_eq!(lines[5], "%5 = Reshape %4, [b, 400]: f32[b, 400]");
}

fn branches(b: &mut Builder, condition: ValueId, x: ValueId) -> Result<ValueId> {
    let [then, otherwise] = [2.0, 1.0].map(|exponent| {
        graph("m 2", |b, x| {
            let flat = b.reshape(x, &[Dim::symbol("m") * 2])?;
            with(b, Pow, flat, exponent)
        })
    });
    b.add(
        Op::If {
            then: then.into(),
            otherwise: otherwise.into(),
        },
        &[condition, x],
    )
}

#[test]
fn nested_graphs_are_rewritten_and_a_known_branch_is_inlined() {
    let open = rewritten("n 2", |b, x| {
        let condition = b.input("c", TensorType::scalar(DType::Bool))?;
        branches(b, condition, x)
    });
    assert!(
        open.contains(&"  %1 = Mul %0, %0: f32[2*m]".to_owned()) && !open.concat().contains("Pow")
    );
    let known = rewritten("n 2", |b, x| {
        let condition = b.constant(Tensor::scalar(true))?;
        branches(b, condition, x)
    });
    assert_eq!(
        known,
        [
            "%0 = Reshape %x, [2*n]: f32[2*n]",
            "%1 = Mul %0, %0: f32[2*n]"
        ]
    );
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    let lines = rewritten("2 3", |b, x| {
        let y = (0..50_000).try_fold(x, |x, _| {
            b.transpose(x, &[1, 0])
                .and_then(|x| b.add(Op::Identity, &[x]))
        })?;
        b.unary(UnaryOp::Relu, y)
    });
    assert_eq!(lines, ["%0 = Relu %x: f32[2, 3]"]);
}

#[test]
fn inlining_that_fails_at_every_level_still_ends() {
    // Each branch ends by needing a size that its caller only learns from data.
    fn level(b: &mut Builder, x: ValueId, depth: usize) -> Result<ValueId> {
        let Some(depth) = depth.checked_sub(1) else {
            return Ok(x);
        };
        let then = graph("m", |b, x| {
            let inner = level(b, x, depth)?;
            b.reshape(inner, &dims("m 1"))
        });
        let (end, start) = (b.cast(x, DType::I64)?, b.ints(&[0])?);
        let operands = [
            b.constant(Tensor::scalar(true))?,
            b.add(Op::Slice, &[x, start, end])?,
        ];
        b.add(
            Op::If {
                then: then.into(),
                otherwise: graph("m", |_, x| Ok(x)).into(),
            },
            &operands,
        )
    }
    assert!(
        rewritten("n", |b, x| level(b, x, 30))
            .concat()
            .contains("If")
    );
}

#[test]
fn zeros_before_a_convolution_join_its_padding() {
    let padded = |fill: f64| {
        rewritten("1 2 n", |b, x| {
            let operands = [x, b.ints(&[0, 0, 1, 0, 0, 2])?, b.scalar(DType::F32, fill)?];
            let operands = [
                b.add(Op::Pad(PadMode::Constant), &operands)?,
                unread(b, &[100, 2, 3])?,
            ];
            b.add(Op::Conv(Conv::new(Window::default(), 1)), &operands)
        })
    };
    let joined = padded(0.0);
    let [_, conv] = &joined[..] else {
        panic!("expected two nodes, but got {joined:?}");
    };
    assert!(conv.contains("Explicit([(1, 2)])") && conv.contains("} %x, "));
    assert!(padded(1.0)[0].contains("Pad("));
}

#[test]
fn a_product_of_flattened_rows_is_done_on_their_own_axes() {
    let lines = rewritten("b s 3", |b, x| {
        let (rows, weights) = (b.reshape(x, &dims("-1 3"))?, unread(b, &[3, 400])?);
        let product = b.matmul(rows, weights)?;
        b.name_value(product, "dense");
        let biased = with(b, Add, product, 2.0)?;
        b.reshape(biased, &dims("b s 400"))
    });
    assert_eq!(
        lines[1..],
        [
            "%1 = MatMul %x, %0: f32[b, s, 400]  // \"dense\"",
            "%2 = Add %1, 2.0: f32[b, s, 400]"
        ]
    );
}

fn converted(
    b: &mut Builder,
    op: fn(Quantization) -> Op,
    x: ValueId,
    scale: f64,
) -> Result<ValueId> {
    let parameters = [
        b.scalar(DType::F32, scale)?,
        b.constant(Tensor::scalar(-3i8))?,
    ];
    b.add(
        op(Quantization::along(1)),
        &[x, parameters[0], parameters[1]],
    )
}

fn operators(lines: &[String]) -> Vec<&str> {
    let names = lines
        .iter()
        .filter_map(|line| line.split([' ', '(', '[']).nth(2));
    names.filter(|&name| name != "Constant").collect()
}

#[test]
fn integers_stay_integers_while_they_are_only_moved() {
    let moved = |last_scale: f64| {
        rewritten("1 2 4 4", |b, x| {
            let bytes = converted(b, Op::Quantize, x, 0.3)?;
            let x = converted(b, Op::Dequantize, bytes, 0.3)?;
            let x = b.transpose(x, &[0, 1, 3, 2])?;
            let x = b.add(
                Op::Pool(Pool::new(PoolOp::Max, &[2, 2], Window::default())),
                &[x],
            )?;
            converted(b, Op::Quantize, x, last_scale)
        })
    };
    assert_eq!(operators(&moved(0.3)), ["Quantize", "Transpose", "MaxPool"]);
    assert_eq!(
        operators(&moved(0.4)),
        ["Quantize", "Transpose", "Dequantize", "Quantize", "MaxPool"]
    );
}

#[test]
fn a_quantized_table_is_looked_up_before_it_is_widened() {
    for (axis, scales, expected) in [
        (0, vec![0.5f32], [2.0, 2.5, 0.0, 0.5]),
        (0, vec![1.0, 2.0, 4.0], [16.0, 20.0, 0.0, 1.0]),
        (1, vec![1.0, 2.0], [4.0, 10.0, 0.0, 2.0]),
    ] {
        let mut b = Builder::new();
        let ids = b
            .input("ids", TensorType::new(DType::I64, dims("1 n")))
            .unwrap();
        let table = Tensor::from_vec(&[3, 2], vec![1i8, 2, 3, 4, 5, 6]).unwrap();
        let zero_points = Tensor::vector(vec![1i8; scales.len()]);
        let operands =
            [table, Tensor::vector(scales), zero_points].map(|tensor| b.constant(tensor).unwrap());
        let table = b
            .add(Op::Dequantize(Quantization::along(axis)), &operands)
            .unwrap();
        let y = b.add(Op::Gather { axis: 0 }, &[table, ids]).unwrap();
        b.output("y", y).unwrap();
        let graph = tindra::optimize(b.finish().unwrap());
        assert!(!graph.to_string().contains("f32[3, 2]"), "{graph}");

        let program = Interpreter::new()
            .compile(graph, &CompileOptions::default())
            .unwrap();
        let (ids, mut outputs) = (
            Tensor::from_vec(&[1, 2], vec![-1i64, 0]).unwrap(),
            [Value::None],
        );
        program
            .runner()
            .run(&[ids.into()], &mut outputs, &Run::default())
            .unwrap();
        assert_eq!(
            outputs[0].tensor().unwrap().as_slice::<f32>().unwrap(),
            expected
        );
    }
}

#[test]
fn a_node_that_would_take_minutes_is_not_folded() -> Result<()> {
    let mut b = Builder::new();
    let image = b.constant(Tensor::zeros(DType::F32, &[1, 1, 4, 4])?)?;
    let region = b.constant(Tensor::from_vec(&[1, 4], vec![0f32, 0.0, 1e5, 1e5])?)?;
    let first = b.ints(&[0])?;
    let pool = RoiPool::new(RoiMode::AlignAverage, [1, 1], 1.0);
    let y = b.add(Op::RoiPool(pool), &[image, region, first])?;
    b.output("y", y)?;
    let graph = tindra::optimize(b.finish()?);
    assert!(
        graph
            .nodes()
            .any(|node| *graph.op(node) == Op::RoiPool(pool))
    );
    Ok(())
}
