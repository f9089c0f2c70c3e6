//! What the model builder writes for models that mix attention with convolutions or linear
//! attention.

use tindra_ir::op::{Norm, UnaryOp};
use tindra_ir::{DType, Op, Tensor};

use super::DOMAIN;
use super::attention::rotate_by_positions;
use crate::error::{Result, ensure, unsupported};
use crate::import::{Node, Term, list};
use crate::operators::heads::head_count;
use crate::operators::linear_attention::{causal_conv, recurrence};
use crate::operators::{Operator, many, one};

pub const TABLE: &[Operator] = &[
    many("CausalConvWithState", "activation dilation", causal_conv)
        .of(DOMAIN)
        .but(
            "no `state_update`; `ndim`, `channels_last`, `state_channels_last`, `state_length`, \
         `state_window`, `state_update_capacity`, `input_channels` and `input_channel_offset` only \
         at their defaults",
        ),
    one("GatedRMSNorm", "activation epsilon", gated_rms_norm).of(DOMAIN),
    many(
        "LinearAttention",
        "chunk_size kv_num_heads q_num_heads scale update_rule",
        linear_attention,
    )
    .of(DOMAIN)
    .ignoring("chunk_size")
    .but("no `state_window`"),
    many("LinearAttentionGate", "", |n| {
        let ([a, dt_bias, decay_scale], [b]) = n.required_and_optional();
        let decay = (a.cast(DType::F32) + dt_bias).unary(UnaryOp::Softplus) * decay_scale;
        let mut outputs = vec![decay.cast(a.dtype())];
        outputs.extend(b.map(Term::sigmoid));
        Ok(outputs)
    })
    .of(DOMAIN),
    one(
        "MRotaryEmbedding",
        "interleaved mrope_layout mrope_section num_heads rotary_embedding_dim",
        multimodal_rotary_embedding,
    )
    .of(DOMAIN)
    .but("no `scale` or `is_packed_batching`"),
];

/// The norm is over groups of the last axis, each as long as the scale.
fn gated_rms_norm<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [x, scale, gate] = n.required_inputs();
    let activations = [
        ("silu", UnaryOp::Silu),
        ("swish", UnaryOp::Silu),
        ("sigmoid", UnaryOp::Sigmoid),
    ];
    let activation = n.choice("activation", &activations)?;
    let norm = Norm::new(-1, n.float("epsilon").unwrap_or(1e-5));
    let group_count = x.size(-1) / scale.size(0);
    let normalized = x
        .widened()
        .reshape(list![x.sizes(0, -1), group_count, scale.size(0)])
        .apply(Op::RmsNorm(norm), &[scale.widened()]);
    let gated = normalized.reshape(list![x.shape()]) * gate.widened().unary(activation);
    Ok(gated.cast(x.dtype()))
}

/// `kv_num_heads` counts the values' heads. The keys may have fewer, which their width shows.
fn linear_attention<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let query_heads = head_count(n, "q_num_heads")?;
    let value_heads = head_count(n, "kv_num_heads")?;
    let [query, key] = n.required_inputs();
    let (Some(query_width), Some(key_width)) = (query.fixed_size(2), key.fixed_size(2)) else {
        return Err(unsupported!(
            "queries or keys whose width is not known at load"
        ));
    };
    let depth = query_width / query_heads;
    ensure!(
        depth > 0 && key_width >= depth,
        "the keys are narrower than a head"
    );
    recurrence(n, [query_heads, key_width / depth, value_heads])
}

/// Each token has three positions, and each pair of a head turns by one of them.
fn multimodal_rotary_embedding<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let sections = n.counts("mrope_section").unwrap_or_default();
    let &[time, height, width] = &sections[..] else {
        return Err(unsupported!("attribute \"mrope_section\" of {sections:?}"));
    };
    let pairs = time.saturating_add(height).saturating_add(width);
    ensure!(pairs <= 1 << 16, "mrope_section is {sections:?}");
    let is_interleaved = n.flag("mrope_layout", false);
    let stream_of = |pair: usize| match pair % 3 {
        _ if !is_interleaved => i64::from(pair >= time) + i64::from(pair >= time + height),
        1 if pair < 3 * height => 1,
        2 if pair < 3 * width => 2,
        _ => 0,
    };
    let streams = n.constant(Tensor::vector((0..pairs).map(stream_of).collect()));
    rotate_by_positions(n, &|_, position_ids, cache| {
        let of_stream = |stream: i64| cache.gather(position_ids.gather(stream, 0), 0);
        let spatial = of_stream(1).when(streams.equals(1), of_stream(2));
        of_stream(0).when(streams.equals(0), spatial)
    })
}
