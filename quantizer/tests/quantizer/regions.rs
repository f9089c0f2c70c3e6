//! Which tensors are int8.

use tindra_ir::op::{BinaryOp, Pool, PoolOp, UnaryOp, Window};
use tindra_ir::{DType, Graph, Op, Tensor, TensorType};
use tindra_quantizer::{Error, Outcome, QuantizeOptions, Quantizer};

use crate::net::{Interpreted, Net, edited, quantize, quantize_well, random, samples};

const IMAGE: &[usize] = &[2, 6, 6];

fn two_products() -> Graph {
    let mut net = Net::new(&[8]);
    let (first, bias) = (net.dense("first", net.x, 8), net.weights(&[8]));
    let sum = net.binary("sum", BinaryOp::Add, first, bias);
    let y = net.dense("second", sum, 8);
    net.finish(y)
}

fn pool(op: PoolOp) -> Op {
    Op::Pool(Pool::new(op, &[2, 2], Window::default()))
}

#[test]
fn only_the_excluded_add_is_float() {
    let reads = |options| {
        let quantized = quantize(&two_products(), &samples(&[8]), &options);
        ["first", "sum", "second"].map(|node| quantized.reads(node))
    };
    assert_eq!(reads(QuantizeOptions::new()), ["i8 i8", "f32 i32", "i8 i8"]);
    assert_eq!(
        reads(QuantizeOptions::new().with_excluded_kind("Add")),
        ["i8 i8", "f32 f32", "i8 i8"]
    );
}

#[test]
fn a_node_is_excluded_by_a_name_that_exists() {
    let (graph, samples) = (two_products(), samples(&[8]));
    let quantized = quantize(
        &graph,
        &samples,
        &QuantizeOptions::new().with_excluded_node("second"),
    );
    assert_eq!(
        [quantized.reads("first"), quantized.reads("second")],
        ["i8 i8", "f32 f32"]
    );
    assert_eq!(quantized.outcome("second"), Outcome::Excluded);
    assert_eq!(
        quantize(
            &graph,
            &samples,
            &QuantizeOptions::new().with_excluded_kind("MatMul")
        )
        .error,
        0.0
    );
    let refusal = Quantizer::new(graph, Interpreted)
        .unwrap()
        .check_settings(&QuantizeOptions::new().with_excluded_node("third"));
    assert!(matches!(refusal, Err(Error::Settings(message)) if message.contains("\"third\"")));
}

#[test]
fn a_residual_block_quantizes_only_what_layers_read() {
    let mut net = Net::new(IMAGE);
    let stem = net.conv("stem", net.x, 4);
    let skip = net.relu("skip", stem);
    let inner = net.conv("inner", skip, 4);
    let sum = net.binary("sum", BinaryOp::Add, inner, skip);
    let y = net.conv("head", sum, 4);
    let graph = net.finish(y);
    let quantized = quantize_well(&graph, &samples(IMAGE));
    assert_eq!(
        (quantized.reads("sum").as_str(), quantized.count("Quantize")),
        ("f32 i8", 3)
    );
    assert_eq!(
        quantize(
            &graph,
            &samples(IMAGE),
            &QuantizeOptions::new().with_excluded_node("sum")
        )
        .reads("sum"),
        "f32 f32"
    );
}

#[test]
fn operators_that_move_integers_share_their_parameters() {
    let mut net = Net::new(IMAGE);
    let (left, right) = (net.conv("left", net.x, 2), net.conv("right", net.x, 2));
    let joined = net.add("join", Op::Concat { axis: 1 }, &[left, right]);
    let pooled = net.add("pool", pool(PoolOp::Max), &[joined]);
    let turned = net.add("turn", Op::Transpose(vec![0, 1, 3, 2]), &[pooled]);
    let flat = net.add("flat", Op::Flatten { axis: 1 }, &[turned]);
    let y = net.dense("head", flat, 4);
    let quantized = quantize_well(&net.finish(y), &samples(IMAGE));
    for (node, operand) in [
        ("join", 0),
        ("join", 1),
        ("pool", 0),
        ("turn", 0),
        ("flat", 0),
    ] {
        assert_eq!(
            quantized.parameters(node, operand),
            quantized.parameters("head", 0),
            "{node}"
        );
    }
}

#[test]
fn a_pool_is_int8_only_between_layers() {
    let mut net = Net::new(IMAGE);
    let before = net.add("before", pool(PoolOp::Average), &[net.x]);
    let first = net.conv("first", before, 4);
    let between = net.add("between", pool(PoolOp::Average), &[first]);
    let second = net.conv("second", between, 4);
    let y = net.add("after", pool(PoolOp::Max), &[second]);
    let quantized = quantize_well(&net.finish(y), &samples(IMAGE));
    assert_eq!(
        ["before", "between", "after"].map(|node| quantized.reads(node)),
        ["f32", "i8", "f32"]
    );
}

#[test]
fn a_mask_never_sets_a_scale() {
    for huge in [-1e4, -1e9, f32::MIN, f32::NEG_INFINITY] {
        let masks = |shape: &[usize]| {
            edited(random(0, shape), |mask| {
                mask.iter_mut().step_by(2).for_each(|x| *x = huge)
            })
        };
        for reader in [pool(PoolOp::Max), Op::Softmax { axis: -1 }] {
            let mut net = Net::new(IMAGE);
            let (scores, mask) = (net.conv("scores", net.x, 4), net.constant(masks(&[6])));
            let masked = net.binary("masked", BinaryOp::Add, scores, mask);
            let kept = net.add("reader", reader, &[masked]);
            let y = net.dense("head", kept, 4);
            let quantized = quantize_well(&net.finish(y), &samples(IMAGE));
            assert_eq!(
                [quantized.reads("reader"), quantized.reads("head")],
                ["f32", "i8 i8"]
            );
        }

        // Here a layer reads masked rows, whose results are then dropped.
        let mut net = Net::new(&[2, 4]);
        let mask = net.constant(masks(&[2, 1]));
        let masked = net.binary("masked", BinaryOp::Add, net.x, mask);
        let rows = net.dense("rows", masked, 4);
        let y = net.builder.slice(rows, 1, 1, 2).unwrap();
        assert_eq!(
            quantize_well(&net.finish(y), &samples(&[2, 4])).reads("rows"),
            "f32 i8"
        );
    }
}

#[test]
fn an_input_that_was_always_zero_stays_float() {
    let zeros = vec![vec![("x", Tensor::zeros(DType::F32, &[1, 8]).unwrap())]];
    let quantized = quantize_well(&two_products(), &zeros);
    assert_eq!(
        [quantized.outcome("first"), quantized.outcome("second")],
        [Outcome::WeightsOnly, Outcome::Int8]
    );
}

#[test]
fn parts_that_are_quantized_already_are_kept() {
    let mut net = Net::new(&[8]);
    let (left, right) = (net.dense("left", net.x, 8), net.dense("right", net.x, 8));
    let y = net.binary("y", BinaryOp::Mul, left, right);
    let samples = samples(&[8]);
    let mut half = quantize(
        &net.finish(y),
        &samples,
        &QuantizeOptions::new().with_excluded_node("right"),
    );
    for _ in 0..2 {
        let whole = quantize_well(&half.graph, &samples);
        assert_eq!([whole.reads("left"), whole.reads("right")], ["i8 i8"; 2]);
        assert_eq!(whole.parameters("left", 0), half.parameters("left", 0));
        half = whole;
    }
    assert!(half.report.layers().is_empty() && half.error == 0.0);
}

#[test]
fn a_layer_reads_the_integers_that_a_graph_already_has() {
    let mut net = Net::new(&[8]);
    let (scale, zero) = (
        net.constant(Tensor::scalar(0.01f32)),
        net.constant(Tensor::scalar(128u8)),
    );
    let along = tindra_ir::op::Quantization::along(1);
    let integers = net.add("integers", Op::Quantize(along), &[net.x, scale, zero]);
    let rounded = net.add("rounded", Op::Dequantize(along), &[integers, scale, zero]);
    let y = net.dense("y", rounded, 8);
    let quantized = quantize_well(&net.finish(y), &samples(&[8]));
    assert_eq!(
        (quantized.reads("y").as_str(), quantized.count("Quantize")),
        ("u8 i8", 1)
    );
}

/// A layer in a loop in one branch, and `two_products` in the other, which no sample takes.
fn nested() -> Graph {
    let mut body = tindra_ir::Builder::new();
    body.input("index", TensorType::scalar(DType::I64)).unwrap();
    let go_on = body
        .input("go_on", TensorType::scalar(DType::Bool))
        .unwrap();
    let x = body
        .input("x", two_products().signature().inputs()[0].ty().clone())
        .unwrap();
    body.output("go_on", go_on).unwrap();
    let mut body = Net { builder: body, x };
    let step = body.dense("step", x, 8);
    let y = body.add("state", Op::Unary(UnaryOp::Tanh), &[step]);

    let mut then = Net::new(&[8]);
    let operands = [
        then.constant(Tensor::scalar(2i64)),
        then.constant(Tensor::scalar(true)),
        then.x,
    ];
    let looped = then.add(
        "loop",
        Op::Loop {
            body: body.finish(y).into(),
            carried: 1,
        },
        &operands,
    );

    let mut net = Net::new(&[8]);
    let operands = [net.constant(Tensor::scalar(true)), net.x];
    let y = net.add(
        "if",
        Op::If {
            then: then.finish(looped).into(),
            otherwise: two_products().into(),
        },
        &operands,
    );
    net.finish(y)
}

#[test]
fn nested_graphs_are_quantized_as_far_as_samples_reach() {
    let quantized = quantize_well(&nested(), &samples(&[8]));
    assert_eq!(
        [quantized.outcome("step"), quantized.outcome("first")],
        [Outcome::Int8, Outcome::WeightsOnly]
    );
    assert!(quantized.error > 0.0);
    let quantized = quantize(
        &nested(),
        &samples(&[8]),
        &QuantizeOptions::new().with_excluded_node("loop"),
    );
    assert_eq!(
        (quantized.outcome("step"), quantized.error),
        (Outcome::Excluded, 0.0)
    );
}
