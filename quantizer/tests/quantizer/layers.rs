//! Weights and biases, of each kind of layer.

use tindra_ir::op::{BinaryOp, Cast, Conv, ConvTranspose, MatMul, Window};
use tindra_ir::{Builder, DType, Dim, Graph, Op, Tensor, TensorType};
use tindra_quantizer::{Outcome, QuantizeOptions, Scheme};

use crate::net::{Net, Sample, edited, quantize, quantize_well, random, samples};

/// A layer with a bias, and a batch norm after it.
fn normalised(op: Op, input: &[usize], weights: &[usize], channels: usize) -> Graph {
    let mut net = Net::new(input);
    let aligned = [&[channels][..], &vec![1; input.len() - 1]].concat();
    let mut operands = vec![net.x, net.weights(weights)];
    operands.extend((input.len() > 1).then(|| net.weights(&[channels])));
    let (layer, factor, shift) = (
        net.add("layer", op, &operands),
        net.weights(&aligned),
        net.weights(&aligned),
    );
    let scaled = net.binary("scaled", BinaryOp::Mul, factor, layer);
    let y = net.binary("shifted", BinaryOp::Add, scaled, shift);
    net.finish(y)
}

#[test]
fn each_kind_of_layer_takes_in_its_batch_norm() {
    let conv = |groups| Op::Conv(Conv::new(Window::default(), groups));
    let transposed = |groups| Op::ConvTranspose(ConvTranspose::new(Window::default(), groups));
    let cases: [(Op, &[usize], &[usize], &str); 8] = [
        (conv(1), &[4, 9], &[6, 4, 3], "i8 i8 i32"),
        (conv(2), &[4, 5, 5], &[6, 2, 3, 3], "i8 i8 i32"),
        (conv(6), &[6, 5, 5], &[6, 1, 3, 3], "i8 i8 i32"),
        (conv(1), &[2, 3, 3, 3], &[6, 2, 2, 2, 2], "i8 i8 i32"),
        (transposed(1), &[4, 5], &[4, 6, 3], "f32 i8 f32"),
        (transposed(2), &[4, 3, 3], &[4, 3, 2, 2], "f32 i8 f32"),
        (Op::MatMul(MatMul::default()), &[8], &[8, 6], "i8 i8"),
        (Op::MatMul(MatMul::transposed_b()), &[8], &[6, 8], "i8 i8"),
    ];
    for (op, input, weights, reads) in cases {
        let quantized = quantize_well(&normalised(op, input, weights, 6), &samples(input));
        assert_eq!(
            (quantized.reads("layer").as_str(), quantized.count("Mul")),
            (reads, 0)
        );
        assert_eq!(quantized.constants(weights), [DType::I8]);
    }
}

#[test]
fn a_scale_along_another_axis_is_not_folded() {
    let mut net = Net::new(&[2, 4, 4]);
    let (conv, factor) = (net.conv("conv", net.x, 4), net.weights(&[4]));
    let y = net.binary("y", BinaryOp::Mul, conv, factor);
    assert_eq!(
        quantize_well(&net.finish(y), &samples(&[2, 4, 4])).count("Mul"),
        1
    );
}

#[test]
fn a_bias_has_the_scale_of_the_input_times_the_weights() {
    let graph = normalised(
        Op::Conv(Conv::new(Window::default(), 1)),
        &[4, 9],
        &[6, 4, 3],
        6,
    );
    for scheme in [Scheme::Asymmetric, Scheme::Symmetric, Scheme::PowerOfTwo] {
        for (per_channel, count) in [(true, 6), (false, 1)] {
            let quantized = quantize(
                &graph,
                &samples(&[4, 9]),
                &QuantizeOptions::new()
                    .with_scheme(scheme)
                    .with_per_channel(per_channel),
            );
            let [[input, zero], [weights, zeros], [bias, _]] =
                [0, 1, 2].map(|k| quantized.parameters("layer", k));
            assert_eq!(
                bias,
                Vec::from_iter(
                    weights
                        .iter()
                        .map(|scale| f64::from((scale * input[0]) as f32))
                )
            );
            assert_eq!(zeros, vec![0.0; count]);
            assert!(quantized.error < 0.03 && (scheme == Scheme::Asymmetric || zero == [0.0]));
            assert_eq!(
                input
                    .iter()
                    .chain(&weights)
                    .all(|x| x.log2().fract() == 0.0),
                scheme == Scheme::PowerOfTwo
            );
        }
    }
}

#[test]
fn weights_fill_their_range_and_no_more() {
    let graph = normalised(Op::MatMul(MatMul::default()), &[8], &[8, 6], 6);
    for (reduce_range, largest) in [(false, 127.0), (true, 64.0)] {
        let graph = quantize(
            &graph,
            &samples(&[8]),
            &QuantizeOptions::new().with_reduced_range(reduce_range),
        )
        .graph;
        let weights = graph
            .values()
            .filter_map(|value| graph.constant(value))
            .find(|own| own.shape() == [8, 6]);
        let weights = weights.unwrap().load().unwrap().to_floats().unwrap();
        let peak = |column: usize| {
            weights[column..]
                .iter()
                .step_by(6)
                .fold(0.0, |peak, x| x.abs().max(peak))
        };
        assert_eq!(Vec::from_iter((0..6).map(peak)), [largest; 6]);
    }
}

#[test]
fn a_dead_channel_keeps_its_bias() {
    for (tiny, bias) in [
        (0.0, 0.37),
        (1e-12, 5.0),
        (1e-42, -2.0),
        (1e-30, 1e-3),
        (1e-42, 0.0),
        (1.0, -1e9),
    ] {
        let mut net = Net::new(&[8]);
        let weights = net.constant(edited(random(1, &[3, 8]), |w| {
            w[..8].iter_mut().for_each(|w| *w *= tiny)
        }));
        let product = net.add(
            "product",
            Op::MatMul(MatMul::transposed_b()),
            &[net.x, weights],
        );
        let biases = net.constant(Tensor::vector(vec![bias, 0.5, -0.5f32]));
        let y = net.binary("y", BinaryOp::Add, biases, product);
        let (graph, samples) = (net.finish(y), samples(&[8]));
        for per_channel in [true, false] {
            let quantized = quantize(
                &graph,
                &samples,
                &QuantizeOptions::new().with_per_channel(per_channel),
            );
            let [exact, rounded] =
                [&graph, &quantized.graph].map(|graph| crate::net::run(graph, &samples[0]));
            assert!(
                (exact[0] - rounded[0]).abs() <= 1e-4 * exact[0].abs().max(1.0),
                "{exact:?}, {rounded:?}"
            );
            assert!(
                (exact[1] - rounded[1]).abs() < 0.03,
                "{exact:?}, {rounded:?}"
            );
            assert!(!per_channel || quantized.reads("y") == "f32 i32");
        }
    }
}

#[test]
fn weights_that_are_not_finite_stay_float() {
    let mut net = Net::new(&[4]);
    let weights = net.constant(edited(random(1, &[4, 4]), |w| w[0] = f32::INFINITY));
    let product = net.product("product", net.x, weights);
    let y = net.add("y", Op::Unary(tindra_ir::op::UnaryOp::Tanh), &[product]);
    let quantized = quantize_well(&net.finish(y), &samples(&[4]));
    assert_eq!(
        (quantized.outcome("product"), quantized.error),
        (Outcome::Unsuitable, 0.0)
    );
}

#[test]
fn shared_weights_stay_shared_whatever_scales_follow() {
    let mut net = Net::new(&[8]);
    let (weights, factor) = (net.weights(&[8, 8]), net.weights(&[8]));
    let first = net.product("first", net.x, weights);
    let scaled = net.binary("scaled", BinaryOp::Mul, first, factor);
    let y = net.product("second", scaled, weights);
    assert_eq!(
        quantize_well(&net.finish(y), &samples(&[8])).constants(&[8, 8]),
        [DType::I8]
    );
}

#[test]
fn batched_and_left_hand_weights_are_stored_in_int8() {
    let mut net = Net::new(&[2, 5, 4]);
    let (right, left) = (net.weights(&[2, 4, 3]), net.weights(&[6, 5]));
    let batched = net.product("batched", net.x, right);
    let y = net.product("left", left, batched);
    let quantized = quantize_well(&net.finish(y), &samples(&[2, 5, 4]));
    assert_eq!(
        [quantized.reads("batched"), quantized.reads("left")],
        ["f32 i8", "i8 f32"]
    );
    assert_eq!(quantized.outcome("left"), Outcome::WeightsOnly);
}

#[test]
fn weights_that_are_stored_in_16_bits_are_found() {
    let mut net = Net::new(&[2]);
    let halves = [0x3c00u16, 0xb555, 0x3123, 0x4000].map(u16::to_le_bytes);
    let narrow =
        net.constant(Tensor::from_bytes(DType::F16, &[2, 2], halves.as_flattened()).unwrap());
    let weights = net.add("weights", Op::Cast(Cast::to(DType::F32)), &[narrow]);
    let y = net.product("y", net.x, weights);
    assert_eq!(
        quantize_well(&net.finish(y), &samples(&[2])).constants(&[2, 2]),
        [DType::I8]
    );
}

/// Looks rows up in a table, and with `is_tied` multiplies them by its transpose.
fn embedding(table: Tensor, is_tied: bool) -> (Graph, Vec<Sample>) {
    let mut builder = Builder::new();
    let x = builder
        .input("x", TensorType::new(DType::I64, [Dim::symbol("length")]))
        .unwrap();
    let mut net = Net { builder, x };
    let table = net.constant(table);
    let mut y = net.add("lookup", Op::Gather { axis: 0 }, &[table, x]);
    if is_tied {
        y = net.add("head", Op::MatMul(MatMul::transposed_b()), &[y, table]);
    }
    (
        net.finish(y),
        vec![vec![("x", Tensor::vector(vec![3i64, -1]))]],
    )
}

#[test]
fn a_large_table_is_int8_once_even_if_a_product_shares_it() {
    for is_tied in [false, true] {
        let (graph, samples) = embedding(
            edited(random(1, &[1024, 64]), |table| table[0] = 50.0),
            is_tied,
        );
        let quantized = quantize_well(&graph, &samples);
        assert_eq!(
            (
                quantized.constants(&[1024, 64]),
                quantized.outcome("lookup")
            ),
            (vec![DType::I8], Outcome::Int8)
        );
    }
    let (graph, samples) = embedding(random(1, &[1024, 64]), false);
    assert!(
        quantize(
            &graph,
            &samples,
            &QuantizeOptions::new().with_per_channel(false)
        )
        .error
            < 0.01
    );
}

#[test]
fn small_tables_and_those_with_masks_stay_exact() {
    let masked = edited(random(1, &[1024, 64]), |table| {
        table.iter_mut().step_by(64).for_each(|x| *x = -1e9)
    });
    for table in [random(1, &[16, 64]), masked] {
        let (graph, samples) = embedding(table, false);
        assert_eq!(quantize_well(&graph, &samples).error, 0.0);
    }
}
