//! The standard operators of transformers and of their recurrent relatives.

use tindra_ir::{DType, Op};

use super::heads::{AttentionBuilder, first_rows, head_count, merge_heads, rotate, split_heads};
use super::linear_attention::{causal_conv, linear_attention};
use super::{Operator, many, one};
use crate::error::{Result, ensure};
use crate::import::{Node, Term, list};

pub const TABLE: &[Operator] = &[
    many(
        "Attention",
        "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode \
         right_window_size scale softcap softmax_precision",
        attention,
    )
    .since(23)
    .ignoring("kv_num_heads q_num_heads softmax_precision"),
    many("CausalConvWithState", "activation dilation", causal_conv).since(27),
    one(
        "FlexAttention",
        "prob_mod scale score_mod softmax_precision",
        flex_attention,
    )
    .of("ai.onnx.preview")
    .ignoring("softmax_precision"),
    many(
        "LinearAttention",
        "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads",
        linear_attention,
    )
    .since(27)
    .ignoring("chunk_size"),
    one(
        "RotaryEmbedding",
        "interleaved num_heads rotary_embedding_dim",
        rotary_embedding,
    )
    .since(23)
    .ignoring("num_heads"),
];

fn attention<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let [mut query, mut key, mut value] = n.required_inputs();
    let [attn_mask, past_key, past_value, nonpad_kv_seqlen] = n.input_slots_from(3);

    // Operands of rank 3 hold their heads side by side in the last axis.
    let is_packed = match query.rank() {
        Some(rank) => rank == 3,
        None => n.has("q_num_heads"),
    };
    if is_packed {
        query = split_heads(query, head_count(n, "q_num_heads")?);
        key = split_heads(key, head_count(n, "kv_num_heads")?);
        value = split_heads(value, head_count(n, "kv_num_heads")?);
    }
    let mut attention = AttentionBuilder::new([query, key, value], n.float("scale"));

    // The queries' positions follow those of the cached keys.
    if past_key.is_given() || past_value.is_given() {
        attention.prepend_past(n, past_key.required(), past_value.required());
    }
    let mut first_query = attention.past_length;
    let present_key = attention.key;
    let present_value = attention.value;
    attention.value = attention.value.cast(attention.query.dtype());

    // Hide keys by the mask, by each sequence's length, and by their distance from the query.
    if let Some(attn_mask) = attn_mask.optional() {
        attention.add_to_scores(additive_mask(n, &attention, attn_mask));
    }
    if let Some(nonpad_kv_seqlen) = nonpad_kv_seqlen.optional() {
        ensure!(
            !past_key.is_given(),
            "it cannot have both past keys and nonpad_kv_seqlen"
        );
        let lengths = nonpad_kv_seqlen.reshape(list![-1, 1, 1, 1]);
        attention.hide_unless(attention.key_positions.less(lengths));
        attention.key = first_rows(attention.key, lengths);
        attention.value = first_rows(attention.value, lengths);
        first_query = lengths - attention.query.size(2);
    }
    let window_size = |name: &str| n.int(name).filter(|&size| size >= 0);
    let left_window = window_size("left_window_size");
    let mut right_window = window_size("right_window_size");
    if n.flag("is_causal", false) {
        right_window = Some(0);
    }
    attention.limit_window(first_query, left_window, right_window);
    // With more queries than keys, a late query's window can lie beyond the last key.
    attention.may_hide_all |= left_window.is_some();

    // The IR's operator can neither cap the scores nor return them.
    let softcap = n.float_or("softcap", 0.0);
    let output_mode = n.count("qk_matmul_output_mode").unwrap_or(0);
    ensure!(output_mode < 4, "qk_matmul_output_mode is {output_mode}");
    let (y, qk_matmul_output) = if softcap > 0.0 || n.uses_outputs_from(3) {
        let (y, stages) = attention.unfused(softcap, None);
        (y, Some(stages[output_mode].cast(y.dtype())))
    } else {
        (attention.fused(), None)
    };
    let y = if is_packed { merge_heads(y) } else { y };
    let mut outputs = vec![y, present_key, present_value];
    outputs.extend(qk_matmul_output);
    Ok(outputs)
}

/// `attn_mask` as numbers to add to the scores, with a column for every key.
fn additive_mask<'a>(
    n: &Node<'_, 'a>,
    attention: &AttentionBuilder<'a>,
    attn_mask: Term<'a>,
) -> Term<'a> {
    let hidden = f64::NEG_INFINITY;
    let mask = if attn_mask.dtype() == DType::Bool {
        n.number(attention.query.dtype(), 0.0)
            .when(attn_mask, hidden)
    } else {
        attn_mask
    };
    // From opset 24 on, a mask may stop short of the last keys.
    let missing_keys = attention.key.size(2) - mask.size(-1);
    if n.opset < 24 || missing_keys.is_known_to_be(0) {
        return mask;
    }
    let pads = n.join(list![0, missing_keys.max(0)]);
    mask.pad(pads, hidden, Some(n.vector(&[-1])))
}

fn flex_attention<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [query, key, value] = n.required_inputs();
    let attention = AttentionBuilder::new([query, key, value], n.float("scale"));
    if !n.has("score_mod") && !n.has("prob_mod") {
        return Ok(attention.fused());
    }
    // Applies the graph in an attribute, if the node has it.
    let modify = |name: &str, x: Term<'a>| -> Result<Term<'a>> {
        if !n.has(name) {
            return Ok(x);
        }
        let results = n.inline(name, n.emitter, &[x], &|outer| outer)?;
        ensure!(results.len() == 1, "{name} must have one output");
        Ok(results[0])
    };
    let scores = attention.scores();
    let precision = n.dtype("softmax_precision")?.unwrap_or(scores.dtype());
    let scores = modify("score_mod", scores.cast(precision))?;
    let probabilities = modify("prob_mod", scores.apply(Op::Softmax { axis: -1 }, &[]))?;
    Ok(attention.weigh_values(probabilities))
}

fn rotary_embedding<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [x, cos_cache, sin_cache, position_ids] = n.input_slots();
    let x = x.required();
    let is_packed = x.known_rank()? == 3;
    let heads = if is_packed {
        split_heads(x, head_count(n, "num_heads")?)
    } else {
        x
    };

    // Each pair of elements has one angle. By default the whole head is rotated.
    let mut pairs = heads.size(3) / 2;
    let rotated_depth = n.int("rotary_embedding_dim").unwrap_or(0);
    if rotated_depth != 0 {
        pairs = n.vector(&[rotated_depth / 2]);
    }
    let mut cos = cos_cache.required().with_size(-1, pairs);
    let mut sin = sin_cache.required().with_size(-1, pairs);
    if let Some(position_ids) = position_ids.optional() {
        cos = cos.gather(position_ids, 0);
        sin = sin.gather(position_ids, 0);
    }
    let y = rotate(n, heads, [cos, sin], n.flag("interleaved", false));
    Ok(if is_packed { merge_heads(y) } else { y })
}
