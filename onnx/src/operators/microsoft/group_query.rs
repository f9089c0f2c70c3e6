//! `GroupQueryAttention`: attention over a cache, for a batch of sequences of different lengths.

use tindra_ir::op::{CacheOp, CachedAttention, Norm};
use tindra_ir::{DType, Op, Type};

use super::DOMAIN;
use super::attention::{scale, split_qkv};
use super::kv_cache::{CacheQuantization, Steps, Updated};
use crate::error::{Result, ensure, invalid};
use crate::import::{InputSlot, Node, Term, list};
use crate::operators::heads::{AttentionBuilder, head_count, merge_heads, rotate, split_heads};
use crate::operators::{Operator, many};
use crate::proto::NodeProto;

pub const TABLE: &[Operator] = &[many(
    "GroupQueryAttention",
    "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads \
     local_window_size num_heads q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved \
     scale sliding_window_cache smooth_softmax softcap v_quant_type",
    group_query_attention,
)
.of(DOMAIN)
.ignoring("k_norm_epsilon kv_cache_bit_width q_norm_epsilon qk_norm_epsilon rotary_interleaved")];

/// The names of a node's past and present keys and values, if those can be caches.
pub fn cache_names(node: &NodeProto) -> Option<([&str; 2], [&str; 2])> {
    const SCALES_AND_QUERY_LENGTHS: [usize; 3] = [12, 13, 16];
    let is_given =
        |names: &[String], index: usize| names.get(index).is_some_and(|name| !name.is_empty());
    let is_plain = !SCALES_AND_QUERY_LENGTHS
        .iter()
        .any(|&index| is_given(&node.input, index))
        && !is_given(&node.output, 3);
    if node.op_type != "GroupQueryAttention" || node.domain != DOMAIN || !is_plain {
        return None;
    }
    match (&node.input[..], &node.output[..]) {
        ([_, _, _, past_key, past_value, ..], [_, key, value, ..]) => {
            Some(([past_key, past_value], [key, value]))
        }
        _ => None,
    }
}

fn group_query_attention<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let [query, key, value, past_key, past_value] = n.input_slots();
    let [seqlens_k, total_sequence_length, cos_cache, sin_cache] = n.input_slots_from(5);
    let [position_ids, attention_bias, head_sink, k_scale, v_scale] = n.input_slots_from(9);
    let [q_norm_weight, k_norm_weight, query_seqlens] = n.input_slots_from(14);
    let [query, key, value] = into_heads(n, query.required(), key, value)?;
    let mut query = normalized(n, query, q_norm_weight, "q_norm_epsilon");
    let mut key = normalized(n, key, k_norm_weight, "k_norm_epsilon");
    let is_cache = |past: Term<'a>| matches!(past.fact().ty(), Type::Sequence(_));
    if past_key.optional().is_some_and(is_cache) {
        return with_caches(n, [query, key, value]);
    }

    // Find where the new steps start in each sequence. `seqlens_k` holds the lengths less one.
    let per_sequence = |x: Term<'a>| x.cast(DType::I64).reshape(list![query.size(0), 1]);
    let lengths = per_sequence(seqlens_k.required()) + 1;
    let total_length = total_sequence_length.required().cast(DType::I64);
    let total_length = total_length.reshape(list![]);
    let query_counts = query_seqlens.optional().map(per_sequence);
    let start_of = |steps: Term<'a>| match query_counts {
        Some(counts) => lengths - counts,
        // A first prompt may be padded at its end, and has no past.
        None => (lengths - steps).when(steps.less(total_length), 0),
    };
    let first_query = start_of(query.size(2));
    // A layer that shares another's cache has queries, but no new keys.
    let steps = Steps {
        past_lengths: start_of(key.size(2)),
        lengths,
        total_length,
        stores_padding: query_counts.is_none(),
    };

    if n.flag("do_rotary", false) {
        let offsets = query.size(2).range_from(0);
        let positions = match position_ids.optional() {
            // Padding may lie beyond the tables of angles.
            None if query_counts.is_some() => (first_query + offsets).min(lengths - 1),
            None => first_query + offsets,
            Some(ids) if query_counts.is_some() => ids,
            Some(ids) => {
                // Of a first prompt's positions, only the first counts.
                let counted = ids.reshape(list![-1]).gather(0, 0) + offsets;
                ids.when(query.size(2).less(total_length), counted)
            }
        };
        let angles = [cos_cache, sin_cache].map(|cache| cache.required().gather(positions, 0));
        let is_interleaved = n.flag("rotary_interleaved", false);
        let key_angles = angles.map(|x| x.slice(1, 0, key.size(2)).with_size(1, key.size(2)));
        query = rotate(n, query, angles, is_interleaved);
        key = rotate(n, key, key_angles, is_interleaved);
    }

    // The window counts the query's own position.
    let window = n.int("local_window_size").filter(|&size| size > 0);
    let keys = update(n, &steps, window, [past_key, k_scale], key, "k_quant_type")?;
    let values = update(
        n,
        &steps,
        window,
        [past_value, v_scale],
        value,
        "v_quant_type",
    )?;
    let mut attention = AttentionBuilder::new([query, keys.visible, values.visible], scale(n));
    attention.key_positions = keys.positions.unwrap_or(attention.key_positions);
    // Rows before every query's window take no part, even if they hold NaN.
    if let Some(window) = window {
        let from_first = attention.key_positions - first_query.unsqueeze(&[2, 3]);
        let is_reached = from_first.greater(-window).transpose(&[0, 1, 3, 2]);
        for rows in [&mut attention.key, &mut attention.value] {
            *rows = rows.when(is_reached, rows.number(rows.dtype(), 0.0));
        }
    }

    // Each query sees the keys of its own sequence that are in use, and within its window.
    if let Some(bias) = attention_bias.optional() {
        attention.add_to_scores(by_key(bias, &keys));
    }
    let distances = attention.distances(first_query.unsqueeze(&[2, 3]));
    let mut is_visible = attention.key_positions.less(lengths.unsqueeze(&[2, 3]));
    if n.flag("causal", true) {
        is_visible = is_visible.and(distances.at_most(0));
    }
    if let Some(window) = window {
        is_visible = is_visible.and(distances.greater(-window));
    }
    attention.restrict(is_visible);
    // The window of a query that is padding can lie beyond the last key.
    attention.may_hide_all |= window.is_some();

    let (output, output_qk) = attend(n, &attention, is_visible, head_sink.optional())?;
    let mut outputs = vec![merge_heads(output), keys.present, values.present];
    outputs.extend(output_qk);
    Ok(outputs)
}

/// The operator on caches. They know their own lengths, and keep the rows that a window has left.
fn with_caches<'a>(
    n: &Node<'_, 'a>,
    [mut query, mut key, value]: [Term<'a>; 3],
) -> Result<Vec<Term<'a>>> {
    let [keys, values] = n.input_slots_from(3).map(InputSlot::required);
    let [
        cos_cache,
        sin_cache,
        position_ids,
        attention_bias,
        head_sink,
    ] = n.input_slots_from(7);
    let plan = n
        .last_input()
        .ok_or_else(|| invalid!("a cache needs a plan"))?;
    // These describe how a tensor holds a cache, or an output that the node does not have.
    _ = (n.int("sliding_window_cache"), n.int("qk_output"));

    if n.flag("do_rotary", false) {
        let positions = position_ids.optional().unwrap_or_else(|| {
            let lengths = plan.gather(query.size(0).range_from(0), 0).slice(1, 1, 2);
            lengths + query.size(2).range_from(0)
        });
        let angles = [cos_cache, sin_cache].map(|cache| cache.required().gather(positions, 0));
        let is_interleaved = n.flag("rotary_interleaved", false);
        query = rotate(n, query, angles, is_interleaved);
        key = rotate(n, key, angles, is_interleaved);
    }

    let depth = query
        .fixed_size(3)
        .ok_or_else(|| invalid!("the heads' depth must be fixed"))?;
    let mut attention = CachedAttention::new(scale(n).unwrap_or((depth as f32).sqrt().recip()));
    attention.is_causal = n.flag("causal", true);
    attention.window = n
        .int("local_window_size")
        .filter(|&size| size > 0)
        .map(|size| size as usize);
    attention.softcap = n.float("softcap").filter(|&cap| cap > 0.0);
    let sinks = sink_scores(n, head_sink.optional())
        .unwrap_or_else(|| n.number(DType::F32, f64::NEG_INFINITY));

    let [by_step, key, value] = [query, key, value].map(|x| x.transpose(&[0, 2, 1, 3]).widened());
    let sinks = sinks.cast(by_step.dtype()).expand(list![query.size(1)]);
    let mut operands = vec![by_step, key, value, keys, values, plan, sinks];
    operands.extend(attention_bias.optional().map(Term::widened));
    let mut results = n.node(Op::Cache(CacheOp::Attend(attention)), &operands);
    if let Some(y) = results.first_mut() {
        *y = y
            .reshape(list![y.sizes(0, 2), y.size(2) * y.size(3)])
            .cast(query.dtype());
    }
    Ok(results)
}

/// A smooth softmax has a further score of 0, unless each head has its own.
fn sink_scores<'a>(n: &Node<'_, 'a>, head_sink: Option<Term<'a>>) -> Option<Term<'a>> {
    let is_smooth = n.int("smooth_softmax") == Some(1);
    head_sink.or_else(|| is_smooth.then(|| n.number(DType::F32, 0.0)))
}

/// Queries, keys and values as `[batch, heads, steps, depth]`.
fn into_heads<'a>(
    n: &Node<'_, 'a>,
    input: Term<'a>,
    key: InputSlot<'a>,
    value: InputSlot<'a>,
) -> Result<[Term<'a>; 3]> {
    let num_heads = head_count(n, "num_heads")?;
    let kv_num_heads = head_count(n, "kv_num_heads")?;
    let [query, key, value] = if key.is_given() || value.is_given() {
        [input, key.required(), value.required()]
    } else {
        // The first input holds all three side by side.
        let depth = input.size(-1) / (num_heads + 2 * kv_num_heads);
        split_qkv(input, [depth * num_heads, depth * kv_num_heads])
    };
    let key = split_heads(key, kv_num_heads);
    let value = split_heads(value, kv_num_heads);
    Ok([split_heads(query, num_heads), key, value])
}

/// The RMS norm of each head, if there is a weight for it. `epsilon` names its attribute.
fn normalized<'a>(n: &Node<'_, 'a>, x: Term<'a>, weight: InputSlot<'a>, epsilon: &str) -> Term<'a> {
    let Some(weight) = weight.optional() else {
        return x;
    };
    let epsilon = n.float(epsilon).or(n.float("qk_norm_epsilon"));
    let norm = Norm::new(-1, epsilon.unwrap_or(1e-6));
    x.apply(Op::RmsNorm(norm), &[weight])
}

/// Adds the `new` keys or values to their cache. `quant_type` names its attribute.
fn update<'a>(
    n: &Node<'_, 'a>,
    steps: &Steps<'a>,
    window: Option<i64>,
    [past, scale]: [InputSlot<'a>; 2],
    new: Term<'a>,
    quant_type: &str,
) -> Result<Updated<'a>> {
    let quantization = CacheQuantization::of(n, quant_type, scale, new)?;
    let stored = match &quantization {
        Some(quantization) => quantization.quantize(new),
        None => steps.harmless(new),
    };
    let mut updated = if n.flag("sliding_window_cache", false) {
        let window = window.ok_or_else(|| invalid!("sliding_window_cache needs a window"))?;
        steps.slide(n, past.required(), stored, window)
    } else {
        steps.append(n, past.optional(), stored)
    };
    if let Some(quantization) = quantization {
        updated.visible = quantization
            .dequantize(n, updated.visible)
            .cast(new.dtype());
    }
    Ok(updated)
}

/// A bias whose last axis has a column for each position, with one for each visible key instead.
fn by_key<'a>(bias: Term<'a>, keys: &Updated<'a>) -> Term<'a> {
    let count = keys.visible.size(2);
    let Some(positions) = keys.positions else {
        return bias.slice(-1, 0, count).with_size(-1, count);
    };
    // Keys that lie beyond the last column are hidden anyway.
    let bias = bias.expand(list![positions.size(0), 1, 1, 1]);
    let columns = positions.min(bias.size(3) - 1);
    let indices = columns.expand(list![bias.sizes(0, 3), count]);
    bias.apply(Op::GatherElements { axis: 3 }, &[indices])
}

/// The output, and the scores or the weights if the node asks for them.
fn attend<'a>(
    n: &Node<'_, 'a>,
    attention: &AttentionBuilder<'a>,
    is_visible: Term<'a>,
    head_sink: Option<Term<'a>>,
) -> Result<(Term<'a>, Option<Term<'a>>)> {
    let sink = sink_scores(n, head_sink).map(|sink| sink.reshape(list![-1, 1, 1]));
    let softcap = n.float_or("softcap", 0.0);
    let qk_output = n.count("qk_output").unwrap_or(0);
    ensure!(
        qk_output <= 2 && (qk_output > 0 || !n.uses_output(3)),
        "qk_output is {qk_output}, but must be 1 or 2 for the output \"output_qk\""
    );
    if sink.is_none() && softcap <= 0.0 && !n.uses_output(3) {
        return Ok((attention.fused(), None));
    }
    let (output, [_, _, scores, weights]) = attention.unfused(softcap, sink);
    let output_qk = match qk_output {
        1 => scores.when(is_visible, 0),
        _ => weights,
    };
    Ok((
        output,
        n.uses_output(3).then(|| output_qk.cast(output.dtype())),
    ))
}
