//! The standard operators of transformers and of their recurrent relatives.

use tindra_ir::op::{Conv, ReduceOp, UnaryOp, Window};
use tindra_ir::{DType, Op};

use super::control::counted_loop;
use super::heads::{
    AttentionBuilder, first_rows, head_count, merge_heads, repeat_heads, rotate, split_heads,
};
use super::{Operator, many, one};
use crate::error::{Result, ensure, unsupported};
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

/// A depthwise convolution over time, whose left padding is the end of the previous input.
fn causal_conv<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let ([input, weight], [bias, past_state]) = n.required_and_optional();
    let dilation = n.count("dilation").unwrap_or(1);
    let state_length = (weight.size(2) - 1) * dilation as i64;
    let past_state = match past_state {
        Some(past_state) => past_state.with_size(2, state_length),
        None => input.zeros(list![input.sizes(0, 2), state_length]),
    };
    let padded = n.concat(&[past_state, input], 2);

    let Some(channels) = weight.fixed_size(0) else {
        return Err(unsupported!(
            "a number of channels that is not known at load"
        ));
    };
    let mut window = Window::default();
    window.dilations = vec![dilation];
    let conv = Op::Conv(Conv::new(window, channels as usize));
    let mut output = padded.apply_with_optional(conv, &[weight], bias);
    let is_silu = [("none", false), ("silu", true), ("swish", true)];
    if n.choice("activation", &is_silu)? {
        output = output.unary(UnaryOp::Silu);
    }
    let present_state = padded.slice(2, input.size(2), i64::MAX);
    Ok(vec![output, present_state])
}

/// The recurrence, one step at a time, on a state `[batch, heads, key_depth, value_depth]`.
fn linear_attention<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let rules = [
        ("gated_delta", (true, true)),
        ("linear", (false, false)),
        ("gated", (true, false)),
        ("delta", (false, true)),
    ];
    let (is_gated, is_delta) = n.choice("update_rule", &rules)?;

    // There is a state for each head of the values, which several queries may read.
    let query_heads = head_count(n, "q_num_heads")?;
    let key_heads = head_count(n, "kv_num_heads")?;
    let value_heads = if n.flag("v_num_heads", false) {
        head_count(n, "v_num_heads")?
    } else {
        key_heads
    };
    let output_heads = query_heads.max(value_heads);
    ensure!(
        value_heads % key_heads == 0
            && output_heads % value_heads == 0
            && output_heads % query_heads == 0,
        "the numbers of heads do not divide"
    );

    // Bring the inputs to `[batch, heads, steps, depth]`.
    let [query, key, value, past_state, decay, beta] = n.input_slots();
    let output_dtype = query.required().dtype();
    let state_dtype = past_state.optional().map_or(output_dtype, Term::dtype);
    let split = |x: Term<'a>, own_heads: i64, wanted_heads: i64| {
        let heads = split_heads(x.widened(), own_heads);
        repeat_heads(heads, n.number(DType::I64, wanted_heads as f64))
    };
    let query = split(query.required(), query_heads, output_heads);
    let key = split(key.required(), key_heads, value_heads);
    let value = split(value.required(), value_heads, value_heads);
    let decay = is_gated.then(|| split(decay.required(), value_heads, value_heads).exp());
    let beta = is_delta.then(|| {
        beta.required()
            .widened()
            .transpose(&[0, 2, 1])
            .unsqueeze(&[3])
    });
    let first_state = match past_state.optional() {
        Some(past_state) => past_state.widened(),
        None => key.zeros(list![key.sizes(0, 2), key.size(3), value.size(3)]),
    };

    // Each step decays the state, adds the outer product of key and value, and reads by the query.
    let results = counted_loop(query.size(2), &[first_state], &|body, step, carried| {
        let row = |x: Term<'a>| body.capture(x).gather(step, 2).unsqueeze(&[2]);
        let column = |x: Term<'a>| body.capture(x).gather(step, 2).unsqueeze(&[3]);
        let mut state = carried[0];
        if let Some(decay) = decay {
            state = state * column(decay);
        }
        // The delta rule writes only what the state does not yet give for this key.
        let mut written = row(value);
        if let Some(beta) = beta {
            written = row(beta) * (written - row(key).matmul(state));
        }
        state = state + column(key) * written;

        let weighted =
            column(query) * repeat_heads(state, step.number(DType::I64, output_heads as f64));
        let mut results = vec![state, weighted.reduce(ReduceOp::Sum, &[2], false)];
        if n.uses_outputs_from(2) {
            results.push(state);
        }
        Ok(results)
    })?;
    // There are no results if the emitter has failed.
    let &[present_state, output, ref all_states @ ..] = results.as_slice() else {
        return Ok(results);
    };

    // Scale the output. The loop stacked the steps along the first axis, so move them back.
    let output = match n.float_or("scale", 0.0) {
        0.0 => output / query.size(3).cast(output.dtype()).sqrt(),
        scale => output * scale,
    };
    let output = merge_heads(output.transpose(&[1, 2, 0, 3])).cast(output_dtype);
    let mut outputs = vec![output, present_state.cast(state_dtype)];
    if let Some(all_states) = all_states.first() {
        outputs.push(all_states.transpose(&[1, 0, 2, 3, 4]).cast(state_dtype));
    }
    Ok(outputs)
}
