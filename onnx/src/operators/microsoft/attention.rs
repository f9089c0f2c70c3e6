//! ONNX Runtime's attention operators.

use tindra_ir::op::BinaryOp;
use tindra_ir::{DType, Op};

use super::quantized::scaled_integer_matmul;
use super::{DOMAIN, refuse_beyond};
use crate::error::{Result, ensure, unsupported};
use crate::import::{Node, Term, list};
use crate::operators::heads::{AttentionBuilder, head_count, merge_heads, rotate, split_heads};
use crate::operators::{Operator, many, one};

const ATTENTION_ATTRIBUTES: &str = "do_rotary mask_filter_value num_heads \
    past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim scale unidirectional";
const ATTENTION_CAVEAT: &str = "no rotary embedding, shared buffer or mask of rank 4";

pub const TABLE: &[Operator] = &[
    many("Attention", ATTENTION_ATTRIBUTES, attention)
        .of(DOMAIN)
        .but(ATTENTION_CAVEAT),
    many(
        "GroupQueryAttention",
        "do_rotary kv_num_heads local_window_size num_heads qk_output rotary_interleaved scale \
         smooth_softmax softcap",
        group_query_attention,
    )
    .of(DOMAIN)
    .but("no smooth softmax, head sink or quantized cache"),
    many(
        "MultiHeadAttention",
        "mask_filter_value num_heads scale unidirectional",
        multi_head_attention,
    )
    .of(DOMAIN)
    .but("no packed operands of rank 5, and no shared buffer"),
    many("QAttention", ATTENTION_ATTRIBUTES, quantized_attention)
        .of(DOMAIN)
        .but(ATTENTION_CAVEAT),
    one(
        "RotaryEmbedding",
        "interleaved is_packed_batching num_heads rotary_embedding_dim scale",
        rotary_embedding,
    )
    .of(DOMAIN)
    .but("no packed batches or scale"),
];

/// A scale of 0 stands for the default.
fn scale(n: &Node<'_, '_>) -> Option<f32> {
    n.float("scale").filter(|&scale| scale != 0.0)
}

/// Cuts the last axis into queries, keys and values.
fn split_qkv<'a>(x: Term<'a>, [query_width, key_width]: [Term<'a>; 2]) -> [Term<'a>; 3] {
    [
        x.slice(-1, 0, query_width),
        x.slice(-1, query_width, query_width + key_width),
        x.slice(-1, query_width + key_width, i64::MAX),
    ]
}

/// Where each sequence's keys end and start, from a mask of rank 1. Its length gives its form:
/// - `batch`: the ends;
/// - `2 * batch`: the ends, and then the starts;
/// - `3 * batch + 2`: the ends, and then offsets into a packed batch, which are not needed.
fn key_bounds<'a>(mask: Term<'a>, batch: Term<'a>) -> [Term<'a>; 2] {
    let length = mask.size(0);
    let has_starts = length.equals(batch * 2);
    let has_offsets = length.equals(batch * 3 + 2);
    let valid_length = length.when(has_starts.binary(BinaryOp::Or, has_offsets), batch);
    let mask = mask.with_size(0, valid_length);

    let starts = mask.slice(0, length - batch, i64::MAX).when(has_starts, 0);
    let ends = mask.slice(0, 0, batch);
    [ends, starts].map(|bounds| bounds.reshape(list![batch, 1, 1, 1]))
}

/// Hides padding, given as bounds or as ones and zeros; then adds the bias, and attends.
fn masked_attention<'a>(
    n: &Node<'_, 'a>,
    mut attention: AttentionBuilder<'a>,
    padding_mask: Option<Term<'a>>,
    attention_bias: Option<Term<'a>>,
) -> Result<Term<'a>> {
    if let Some(mask) = padding_mask {
        let mask = mask.cast(DType::I64);
        let is_allowed = match mask.known_rank()? {
            1 => {
                let [ends, starts] = key_bounds(mask, attention.query.size(0));
                let keys = attention.key_positions();
                let is_before_end = keys.less(ends);
                let is_from_start = keys.binary(BinaryOp::GreaterOrEqual, starts);
                is_before_end.binary(BinaryOp::And, is_from_start)
            }
            2 => mask.greater(0).unsqueeze(&[1, 2]),
            3 => mask.greater(0).unsqueeze(&[1]),
            rank => return Err(unsupported!("a mask of rank {rank}")),
        };
        attention.allow_only(is_allowed, n.float_or("mask_filter_value", -10000.0));
    }
    if let Some(attention_bias) = attention_bias {
        attention.add_to_scores(attention_bias);
    }
    if n.flag("unidirectional", false) {
        let first_query = attention.key.size(2) - attention.query.size(2);
        attention.limit_window(first_query, None, Some(0));
    }
    Ok(merge_heads(attention.fused()))
}

fn attention<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    refuse_beyond(n, 6, 2, &["do_rotary", "past_present_share_buffer"])?;
    let ([input, weights], [bias, mask_index, past, attention_bias]) = n.required_and_optional();
    let qkv = input.matmul(weights).plus(bias);
    self_attention(n, qkv, mask_index, past, attention_bias)
}

fn quantized_attention<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    refuse_beyond(n, 9, 2, &["do_rotary", "past_present_share_buffer"])?;
    let (required, optional) = n.required_and_optional();
    let [input, weight, bias, input_scale, weight_scale] = required;
    let [mask_index, input_zero_point, weight_zero_point, past] = optional;
    let zero_points = [input_zero_point, weight_zero_point];
    let product = scaled_integer_matmul([input, weight], zero_points, input_scale * weight_scale);
    self_attention(n, product + bias, mask_index, past, None)
}

/// `qkv` holds the queries, keys and values side by side. `past` and the second output hold keys
/// and values stacked along a first axis.
fn self_attention<'a>(
    n: &Node<'_, 'a>,
    qkv: Term<'a>,
    mask_index: Option<Term<'a>>,
    past: Option<Term<'a>>,
    attention_bias: Option<Term<'a>>,
) -> Result<Vec<Term<'a>>> {
    let num_heads = head_count(n, "num_heads")?;
    let widths = match n.ints("qkv_hidden_sizes").unwrap_or_default() {
        &[query, key, _] => [query, key].map(|width| n.vector(&[width])),
        _ => [qkv.size(-1) / 3; 2],
    };
    let operands = split_qkv(qkv, widths).map(|x| split_heads(x, num_heads));
    let mut attention = AttentionBuilder::new(operands, scale(n));
    if let Some(past) = past {
        attention.prepend_past(n, past.gather(0, 0), past.gather(1, 0));
    }
    let mut present = None;
    if n.uses_outputs_from(1) {
        let parts = [attention.key, attention.value].map(|x| x.unsqueeze(&[0]));
        present = Some(n.concat(&parts, 0));
    }
    let mut outputs = vec![masked_attention(n, attention, mask_index, attention_bias)?];
    outputs.extend(present);
    Ok(outputs)
}

fn multi_head_attention<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    refuse_beyond(n, 8, 3, &[])?;
    let [query, key, value, bias] = n.input_slots();
    let [key_padding_mask, attention_bias, past_key, past_value] = n.input_slots_from(4);
    if !value.is_given() {
        return Err(unsupported!("packed operands"));
    }
    let num_heads = head_count(n, "num_heads")?;
    let [query_bias, key_bias, value_bias] = match bias.optional() {
        Some(bias) => split_qkv(bias, [query.required().size(-1); 2]).map(Some),
        None => [None; 3],
    };
    let into_heads = |x: Term<'a>, bias: Option<Term<'a>>| {
        // Keys and values that are already split come from a cache, and have their bias.
        if x.rank() == Some(4) {
            return x;
        }
        split_heads(x.plus(bias), num_heads)
    };
    let query = into_heads(query.required(), query_bias);
    let key = into_heads(key.required(), key_bias);
    let value = into_heads(value.required(), value_bias);

    let mut attention = AttentionBuilder::new([query, key, value], scale(n));
    if past_key.is_given() || past_value.is_given() {
        attention.prepend_past(n, past_key.required(), past_value.required());
    }
    let present_key = attention.key;
    let present_value = attention.value;
    let output = masked_attention(
        n,
        attention,
        key_padding_mask.optional(),
        attention_bias.optional(),
    )?;
    Ok(vec![output, present_key, present_value])
}

/// Each sequence's new keys go after its own past ones, in a cache that grows if it has to.
fn group_query_attention<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    refuse_beyond(n, 11, 3, &["qk_output"])?;
    if n.int("smooth_softmax") == Some(1) {
        return Err(unsupported!("attribute \"smooth_softmax\""));
    }
    let [
        query,
        key,
        value,
        past_key,
        past_value,
        seqlens_k,
        total_sequence_length,
    ] = n.input_slots();
    let [cos_cache, sin_cache, position_ids, attention_bias] = n.input_slots_from(7);
    let num_heads = head_count(n, "num_heads")?;
    let kv_num_heads = head_count(n, "kv_num_heads")?;

    // Without a key, the first input holds queries, keys and values side by side.
    let input = query.required();
    let depth = input.size(-1) / (num_heads + 2 * kv_num_heads);
    let [query, key, value] = match key.optional() {
        Some(key) => [input, key, value.required()],
        None => split_qkv(input, [depth * num_heads, depth * kv_num_heads]),
    };
    let mut query = split_heads(query, num_heads);
    let mut key = split_heads(key, kv_num_heads);

    // Find each new step's position in its sequence. `seqlens_k` holds the lengths less one.
    let steps = input.size(1);
    let total_length = total_sequence_length
        .required()
        .cast(DType::I64)
        .reshape(list![]);
    let lengths = seqlens_k.required().cast(DType::I64).reshape(list![-1, 1]) + 1;
    // A first prompt may be padded at its end, and has no past.
    let past_lengths = (lengths - steps).when(steps.less(total_length), 0);
    let positions = past_lengths + steps.range_from(0);

    if n.flag("do_rotary", false) {
        let position_ids = position_ids.optional().unwrap_or(positions);
        let cos = cos_cache.required().gather(position_ids, 0);
        let sin = sin_cache.required().gather(position_ids, 0);
        let is_interleaved = n.flag("rotary_interleaved", false);
        query = rotate(n, query, [cos, sin], is_interleaved);
        key = rotate(n, key, [cos, sin], is_interleaved);
    }

    // Write the new keys and values into the caches.
    let append = |past: Option<Term<'a>>, new: Term<'a>| {
        let Some(past) = past else {
            return new;
        };
        let growth = (total_length - past.size(2)).max(0);
        let cache = past.pad(n.join(list![0, growth]), 0, Some(n.vector(&[2])));
        let indices = positions.unsqueeze(&[1, 3]).expand(list![new.shape()]);
        let scatter = Op::ScatterElements {
            axis: 2,
            combine: None,
        };
        cache.apply(scatter, &[indices, new])
    };
    let present_key = append(past_key.optional(), key);
    let present_value = append(past_value.optional(), split_heads(value, kv_num_heads));

    // Attend causally to the part of the caches that is in use.
    let key = present_key.slice(2, 0, total_length);
    let value = present_value.slice(2, 0, total_length);
    let mut attention = AttentionBuilder::new([query, key, value], scale(n));
    let keys_before = match n.int("local_window_size") {
        // The window counts the query's own position.
        Some(size) if size > 0 => Some(size - 1),
        _ => None,
    };
    attention.limit_window(past_lengths.unsqueeze(&[2, 3]), keys_before, Some(0));
    if let Some(attention_bias) = attention_bias.optional() {
        attention.add_to_scores(attention_bias);
    }
    let output = match n.float_or("softcap", 0.0) {
        0.0 => attention.fused(),
        softcap => attention.unfused(softcap).0,
    };
    Ok(vec![merge_heads(output), present_key, present_value])
}

fn rotary_embedding<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    refuse_beyond(n, 4, 1, &["is_packed_batching"])?;
    if n.float_or("scale", 1.0) != 1.0 {
        return Err(unsupported!("attribute \"scale\""));
    }
    let [input, mut position_ids, cos_cache, sin_cache] = n.required_inputs();
    let is_packed = input.known_rank()? == 3;
    let has_num_heads = n.flag("num_heads", false);
    let heads = if !is_packed {
        input
    } else if has_num_heads {
        split_heads(input, head_count(n, "num_heads")?)
    } else {
        // The whole head is rotated, so the cache tells its depth.
        let heads = input.reshape(list![input.sizes(0, 2), -1, cos_cache.size(-1) * 2]);
        heads.transpose(&[0, 2, 1, 3])
    };

    // A single position is the first step's.
    let rank = position_ids.known_rank()?;
    ensure!(rank <= 2, "the positions have rank {rank}");
    if rank < 2 {
        position_ids = position_ids.reshape(list![1, 1]) + heads.size(2).range_from(0);
    }
    let cos = cos_cache.gather(position_ids, 0);
    let sin = sin_cache.gather(position_ids, 0);
    let y = rotate(n, heads, [cos, sin], n.flag("interleaved", false));
    Ok(if is_packed { merge_heads(y) } else { y })
}
