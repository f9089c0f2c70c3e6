//! Mixtures of experts. Each expert is a few matrix products on just the tokens that chose it.

use tindra_ir::op::{BinaryOp, ReduceOp, UnaryOp};
use tindra_ir::{DType, Op};

use super::DOMAIN;
use super::blocks::{BlockedMatrix, code_type, unpack};
use super::constant_bytes::view;
use crate::error::{Result, ensure, invalid, unsupported};
use crate::import::{InputSlot, Node, Term, list};
use crate::operators::elementwise::swish;
use crate::operators::{Operator, one};

pub const TABLE: &[Operator] = &[
    one(
        "MoE",
        "activation_alpha activation_beta activation_type k normalize_routing_weights \
         swiglu_fusion swiglu_limit",
        float_mixture,
    )
    .of(DOMAIN)
    .ignoring("activation_alpha activation_beta swiglu_fusion swiglu_limit")
    .but(
        "no `use_sparse_mixer`, `swiglu_limit_after_activation`, `fc3_experts_weights` or \
         `fc3_experts_bias`",
    ),
    one(
        "QMoE",
        "accuracy_level activation_alpha activation_beta activation_type block_size \
         expert_weight_bits fc1_expert_weight_bits fc2_expert_weight_bits k \
         normalize_routing_weights swiglu_fusion swiglu_limit weights_prepacked",
        quantized_mixture,
    )
    .of(DOMAIN)
    .ignoring("activation_alpha activation_beta swiglu_fusion swiglu_limit")
    .but(
        "2, 4 or 8 bits; only the default `quant_type`; no `use_sparse_mixer`, \
         `swiglu_limit_after_activation`, `fc3_experts_weights`, `fc3_scales`, `fc3_experts_bias`, \
         `fc3_zero_points`, `fc3_expert_weight_bits`, `fc1_global_scale`, `fc2_global_scale`, \
         `fc1_act_scale`, `fc2_act_scale`, `fc1_act_block_scale` or `fc2_act_block_scale`",
    ),
];

/// One of the two layers, with a first axis of experts on all its tensors.
struct Layer<'a> {
    /// `[experts, outputs, inputs]`.
    weights: Term<'a>,
    bias: Option<Term<'a>>,
    quantization: Option<Quantized<'a>>,
}

struct Quantized<'a> {
    dtype: DType,
    scales: Term<'a>,
    zero_points: Option<Term<'a>>,
    allows_int8: bool,
}

fn float_mixture<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [fc1, fc1_bias, fc2, fc2_bias] = n.input_slots_from(2);
    let layer = |weights: InputSlot<'a>, bias: InputSlot<'a>| Layer {
        weights: weights.required(),
        bias: bias.optional(),
        quantization: None,
    };
    mixture(n, [layer(fc1, fc1_bias), layer(fc2, fc2_bias)], None)
}

fn quantized_mixture<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    if n.int("weights_prepacked") == Some(1) {
        return Err(unsupported!("attribute \"weights_prepacked\""));
    }
    let [fc1, fc1_scales, fc1_bias, fc2, fc2_scales, fc2_bias] = n.input_slots_from(2);
    let [fc1_zero_points, fc2_zero_points] = n.input_slots_from(11);
    let [router_weights] = n.input_slots_from(14);
    // The scales' shape says how long a block is.
    _ = n.int("block_size");
    let usual_bits = n.int("expert_weight_bits").unwrap_or(4);
    let layer = |[weights, scales, bias, zero_points]: [InputSlot<'a>; 4], bits: &str| {
        let quantized = Quantized {
            dtype: code_type("expert_weight_bits", n.int(bits).unwrap_or(usual_bits))?,
            scales: scales.required(),
            zero_points: zero_points.optional(),
            allows_int8: n.int("accuracy_level") == Some(4),
        };
        Result::<Layer<'a>>::Ok(Layer {
            weights: weights.required(),
            bias: bias.optional(),
            quantization: Some(quantized),
        })
    };
    let first = layer(
        [fc1, fc1_scales, fc1_bias, fc1_zero_points],
        "fc1_expert_weight_bits",
    )?;
    let second = layer(
        [fc2, fc2_scales, fc2_bias, fc2_zero_points],
        "fc2_expert_weight_bits",
    )?;
    mixture(n, [first, second], router_weights.optional())
}

fn mixture<'a>(
    n: &Node<'_, 'a>,
    [first, second]: [Layer<'a>; 2],
    router_weights: Option<Term<'a>>,
) -> Result<Term<'a>> {
    let [input, router_probs] = n.required_inputs();
    let experts = first.weights.fixed_size(0);
    let experts =
        experts.ok_or_else(|| unsupported!("a number of experts that is not known at load"))?;
    let k = n.int("k").unwrap_or(1);
    ensure!(
        (1..=experts).contains(&k),
        "k is {k}, with {experts} experts"
    );
    let tokens = input.reshape(list![input.sizes(0, -1).product(), input.size(-1)]);
    let by_token = |x: Term<'a>| x.widened().reshape(list![tokens.size(0), experts]);

    // Each token chooses its `k` best experts, and weighs them.
    let scores = by_token(router_probs);
    let top_k = Op::TopK {
        axis: 1,
        greatest: true,
    };
    // There are no results if the emitter has failed.
    let [_, chosen] = n.node(top_k, &[scores, n.vector(&[k])])[..] else {
        return Ok(input);
    };
    let all_weights =
        router_weights.map_or_else(|| scores.apply(Op::Softmax { axis: 1 }, &[]), by_token);
    let mut weights = all_weights.apply(Op::GatherElements { axis: 1 }, &[chosen]);
    if n.flag("normalize_routing_weights", false) {
        weights = weights / weights.reduce(ReduceOp::Sum, &[1], true);
    }
    let weights = weights.reshape(list![tokens.size(0) * k, 1]);
    let chosen = chosen.reshape(list![tokens.size(0) * k]);

    // Each expert takes the tokens that chose it, and adds to their results.
    let mut total = weights.zeros(list![tokens.shape()]);
    for expert in 0..experts {
        n.check()?;
        let choices = chosen.equals(expert).apply(Op::NonZero, &[]).squeeze(&[0]);
        let rows = choices / k;
        let hidden = activate(n, first.apply(n, expert, tokens.gather(rows, 0))?)?;
        let weighted = second.apply(n, expert, hidden)?.widened() * weights.gather(choices, 0);
        let add = Op::ScatterNd {
            combine: Some(BinaryOp::Add),
        };
        total = total.apply(add, &[rows.unsqueeze(&[1]), weighted]);
    }
    Ok(total.cast(input.dtype()).reshape(list![input.shape()]))
}

impl<'a> Layer<'a> {
    fn apply(&self, n: &Node<'_, 'a>, expert: i64, x: Term<'a>) -> Result<Term<'a>> {
        let mut weights = of_expert(n, self.weights, expert)?;
        let mut allows_int8 = false;
        if let Some(quantized) = &self.quantization {
            weights = quantized.dequantize(n, expert, weights)?.cast(x.dtype());
            allows_int8 = quantized.allows_int8;
        }
        let bias = self
            .bias
            .map(|bias| of_expert(n, bias, expert))
            .transpose()?;
        Ok(x.apply(n.product(true, allows_int8), &[weights]).plus(bias))
    }
}

impl<'a> Quantized<'a> {
    fn dequantize(&self, n: &Node<'_, 'a>, expert: i64, codes: Term<'a>) -> Result<Term<'a>> {
        let scales = of_expert(n, self.scales, expert)?;
        let is_per_row = scales.rank() == Some(1);
        let blocks = if is_per_row {
            Some(1)
        } else {
            scales.fixed_size(1)
        };
        let sizes = [codes.fixed_size(0), codes.fixed_size(1), blocks];
        let [Some(rows @ 1..), Some(bytes @ 1..), Some(blocks @ 1..)] = sizes else {
            return Err(unsupported!("experts whose sizes are not known at load"));
        };
        let depth = bytes as usize * 8 / self.dtype.bits();
        ensure!(
            depth.is_multiple_of(blocks as usize),
            "{depth} weights are not {blocks} blocks"
        );
        let matrix = BlockedMatrix {
            rows: rows as usize,
            depth,
            block_size: depth / blocks as usize,
            dtype: self.dtype,
        };
        let mut zero_points = self
            .zero_points
            .map(|all| of_expert(n, all, expert))
            .transpose()?;
        if is_per_row && let Some(packed) = zero_points {
            // These are packed across the rows, and the matrix wants a byte for each.
            let each = unpack(n, packed, self.dtype).slice(0, 0, rows);
            zero_points = Some(each.cast(scales.dtype()));
        }
        matrix.dequantize(n, [codes, scales], zero_points, None)
    }
}

/// One expert's part of a tensor. A constant stays in its file.
fn of_expert<'a>(n: &Node<'_, 'a>, all: Term<'a>, expert: i64) -> Result<Term<'a>> {
    let Some(constant) = all.constant().filter(|it| it.dtype().bits() >= 8) else {
        return Ok(all.gather(expert, 0));
    };
    let (&experts, shape) = constant
        .shape()
        .split_first()
        .ok_or_else(|| invalid!("{constant:?} has no experts"))?;
    ensure!(
        (expert as usize) < experts,
        "{constant:?} has too few experts"
    );
    let offset = constant.byte_length() / experts * expert as usize;
    view(n, &constant, offset, constant.dtype(), shape)
}

fn activate<'a>(n: &Node<'_, 'a>, x: Term<'a>) -> Result<Term<'a>> {
    Ok(
        match n.text("activation_type").as_deref().unwrap_or("relu") {
            "relu" => x.unary(UnaryOp::Relu),
            "gelu" => x.unary(UnaryOp::GeluTanh),
            "silu" => x.unary(UnaryOp::Silu),
            "identity" => x,
            "swiglu" => swiglu(n, x)?,
            other => return Err(unsupported!("activation_type {other:?}")),
        },
    )
}

/// The first layer has given both the gates and what they gate.
fn swiglu<'a>(n: &Node<'_, 'a>, x: Term<'a>) -> Result<Term<'a>> {
    let half = x.size(1) / 2;
    let (pairs, axis) = match n.int("swiglu_fusion").unwrap_or(0) {
        // Without a third layer, 0 has always meant 1.
        0 | 1 => (x.reshape(list![x.size(0), half, 2]), 2),
        2 => (x.reshape(list![x.size(0), 2, half]), 1),
        other => return Err(unsupported!("attribute \"swiglu_fusion\" of {other}")),
    };
    let max = n.float("swiglu_limit").unwrap_or(f32::INFINITY);
    let gate = pairs.gather(0, axis).unary(UnaryOp::Clip {
        min: f32::NEG_INFINITY,
        max,
    });
    let linear = pairs
        .gather(1, axis)
        .unary(UnaryOp::Clip { min: -max, max });
    Ok(swish(gate, n.float_or("activation_alpha", 1.0))
        * (linear + n.float_or("activation_beta", 0.0)))
}
