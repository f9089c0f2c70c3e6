//! ONNX Runtime's attention operators.

use tindra_ir::{DType, Op};

use super::DOMAIN;
use super::kv_cache::write_rows;
use super::quantized::scaled_integer_matmul;
use crate::error::{Result, ensure, invalid, unsupported};
use crate::import::{InputSlot, Node, Term, list};
use crate::operators::heads::{AttentionBuilder, head_count, merge_heads, rotate, split_heads};
use crate::operators::{Operator, many, one};

const ATTENTION_ATTRIBUTES: &str = "do_rotary mask_filter_value num_heads \
    past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim scale unidirectional";

pub const TABLE: &[Operator] = &[
    many("Attention", ATTENTION_ATTRIBUTES, attention)
        .of(DOMAIN)
        .ignoring("rotary_embedding_dim")
        .but(
            "no `do_rotary`, `past_present_share_buffer`, `past_sequence_length` or mask of rank 4",
        ),
    many(
        "DecoderMaskedMultiHeadAttention",
        "mask_filter_value num_heads output_qk past_present_share_buffer scale",
        decoder_masked_attention,
    )
    .of(DOMAIN)
    .ignoring("output_qk past_present_share_buffer"),
    many(
        "MultiHeadAttention",
        "mask_filter_value num_heads scale unidirectional",
        multi_head_attention,
    )
    .of(DOMAIN),
    many("QAttention", ATTENTION_ATTRIBUTES, quantized_attention)
        .of(DOMAIN)
        .ignoring("rotary_embedding_dim")
        .but("no `do_rotary`, `past_present_share_buffer` or mask of rank 4"),
    one(
        "RotaryEmbedding",
        "interleaved is_packed_batching num_heads rotary_embedding_dim scale",
        rotary_embedding,
    )
    .of(DOMAIN)
    .ignoring("is_packed_batching")
    .but("no `scale` but 1"),
];

/// A scale of 0 stands for the default.
pub fn scale(n: &Node<'_, '_>) -> Option<f32> {
    n.float("scale").filter(|&scale| scale != 0.0)
}

/// Cuts the last axis into queries, keys and values.
pub fn split_qkv<'a>(x: Term<'a>, [query_width, key_width]: [Term<'a>; 2]) -> [Term<'a>; 3] {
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
    let valid_length = length.when(has_starts.or(has_offsets), batch);
    let mask = mask.with_size(0, valid_length);

    let starts = mask.slice(0, length - batch, i64::MAX).when(has_starts, 0);
    let ends = mask.slice(0, 0, batch);
    [ends, starts].map(|bounds| bounds.reshape(list![batch, 1, 1, 1]))
}

/// Hides padding, given as bounds or as ones and zeros, and adds the bias.
fn add_masks<'a>(
    n: &Node<'_, 'a>,
    attention: &mut AttentionBuilder<'a>,
    padding_mask: Option<Term<'a>>,
    attention_bias: Option<Term<'a>>,
) -> Result<()> {
    let mask_filter_value = n.float_or("mask_filter_value", -10000.0);
    if let Some(mask) = padding_mask {
        let mask = mask.cast(DType::I64);
        let is_allowed = match mask.known_rank()? {
            1 => {
                let [ends, starts] = key_bounds(mask, attention.query.size(0));
                let keys = attention.key_positions;
                keys.less(ends).and(keys.at_least(starts))
            }
            2 => mask.greater(0).unsqueeze(&[1, 2]),
            3 => mask.greater(0).unsqueeze(&[1]),
            rank => return Err(unsupported!("a mask of rank {rank}")),
        };
        attention.penalize_unless(is_allowed, mask_filter_value);
    }
    if let Some(attention_bias) = attention_bias {
        attention.add_to_scores(attention_bias);
    }
    if n.flag("unidirectional", false) {
        let mut is_visible = attention.distances(attention.past_length).at_most(0);
        // If there are more new keys than queries, the last query sees the others too.
        let queries = attention.query.size(2);
        if !(attention.key.size(2) - attention.past_length - queries).is_known_to_be(0) {
            let is_last = queries.range_from(0).equals(queries - 1);
            is_visible = is_visible.or(is_last.unsqueeze(&[1]));
        }
        attention.restrict(is_visible);
    }
    Ok(())
}

fn attention<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let ([input, weights], [bias, mask_index, past, attention_bias]) = n.required_and_optional();
    let qkv = input.matmul(weights).plus(bias);
    self_attention(n, qkv, mask_index, past, attention_bias)
}

fn quantized_attention<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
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
    n.refuse_flag("do_rotary")?;
    n.refuse_flag("past_present_share_buffer")?;
    let num_heads = head_count(n, "num_heads")?;
    let widths = match n.ints("qkv_hidden_sizes").unwrap_or_default() {
        &[query, key, _] => [query, key].map(|width| n.vector(&[width])),
        [] => [qkv.size(-1) / 3; 2],
        sizes => return Err(invalid!("qkv_hidden_sizes is {sizes:?}")),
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
    add_masks(n, &mut attention, mask_index, attention_bias)?;
    let mut outputs = vec![merge_heads(attention.fused())];
    outputs.extend(present);
    Ok(outputs)
}

fn multi_head_attention<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let [query, key, value, bias, key_padding_mask, attention_bias] = n.input_slots();
    let [
        past_key,
        past_value,
        past_sequence_length,
        cache_indirection,
    ] = n.input_slots_from(6);
    let past = Past {
        caches: [past_key, past_value],
        length: past_sequence_length.optional(),
        indirection: cache_indirection.optional(),
    };
    let operands = into_heads(n, [query, key, value], bias.optional())?;
    attend_with_past(n, operands, past, [key_padding_mask, attention_bias])
}

/// This is `MultiHeadAttention` for one step of decoding, with its inputs in another order.
fn decoder_masked_attention<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let [query, key, value, mask_index, attention_bias] = n.input_slots();
    let [past_key, past_value, past_sequence_length] = n.input_slots_from(5);
    // The shape of `cache_indirection` tells the beam's width too.
    let [_beam_width, cache_indirection, bias] = n.input_slots_from(8);
    let past = Past {
        caches: [past_key, past_value],
        length: past_sequence_length.optional(),
        indirection: cache_indirection.optional(),
    };
    let operands = into_heads(n, [query, key, value], bias.optional())?;
    attend_with_past(n, operands, past, [mask_index, attention_bias])
}

/// Queries, keys and values with their biases, as `[batch, heads, steps, depth]`.
fn into_heads<'a>(
    n: &Node<'_, 'a>,
    [query, key, value]: [InputSlot<'a>; 3],
    bias: Option<Term<'a>>,
) -> Result<[Term<'a>; 3]> {
    // A packed operand is `[batch, steps, heads, parts, depth]`, or has its parts side by side.
    let part = |x: Term<'a>, index: i64| {
        let width = x.size(2) * x.size(4);
        x.gather(index, 3).reshape(list![x.sizes(0, 2), width])
    };
    let query = query.required();
    let operands = match (key.optional(), value.optional()) {
        (None, None) if query.rank() == Some(5) => [0, 1, 2].map(|index| part(query, index)),
        (None, None) => split_qkv(query, [query.size(-1) / 3; 2]),
        (Some(packed), None) if packed.rank() == Some(5) => {
            [query, part(packed, 0), part(packed, 1)]
        }
        _ => [query, key.required(), value.required()],
    };

    let num_heads = head_count(n, "num_heads")?;
    let biases = bias.map(|bias| split_qkv(bias, [operands[0].size(-1); 2]));
    Ok(std::array::from_fn(|index| {
        // Keys and values that are already split come from a cache, and have their bias.
        let x = operands[index];
        if x.rank() == Some(4) {
            return x;
        }
        split_heads(x.plus(biases.map(|biases| biases[index])), num_heads)
    }))
}

/// The keys and values of earlier steps.
struct Past<'a> {
    caches: [InputSlot<'a>; 2],
    /// How many rows are in use, if the caches are buffers with room for more.
    length: Option<Term<'a>>,
    /// For each `[batch, beam, row]`, the beam whose cache holds that row.
    indirection: Option<Term<'a>>,
}

impl<'a> Past<'a> {
    /// The rows of a buffer that are in use, each from its own beam.
    fn used_rows(&self, buffer: Term<'a>, length: Term<'a>) -> Term<'a> {
        let rows = buffer.slice(2, 0, length);
        let Some(indirection) = self.indirection else {
            return rows;
        };
        let first_beams = indirection.size(0).range_from(0) * indirection.size(1);
        let beams = indirection.cast(DType::I64).slice(2, 0, length);
        let sources = beams + first_beams.unsqueeze(&[1, 2]);
        let sources = sources.reshape(list![rows.size(0), 1, rows.size(2), 1]);
        let indices = sources.expand(list![rows.shape()]);
        rows.apply(Op::GatherElements { axis: 0 }, &[indices])
    }
}

/// Gives the output, the present keys and values, and the scores if the node has them.
fn attend_with_past<'a>(
    n: &Node<'_, 'a>,
    [query, key, value]: [Term<'a>; 3],
    past: Past<'a>,
    [padding_mask, attention_bias]: [InputSlot<'a>; 2],
) -> Result<Vec<Term<'a>>> {
    let mut attention = AttentionBuilder::new([query, key, value], scale(n));
    let mut present = [key, value];
    if past.caches.iter().any(|cache| cache.is_given()) {
        let [past_key, past_value] = past.caches.map(InputSlot::required);
        if let Some(length) = past.length {
            let length = length.cast(DType::I64).reshape(list![]);
            let used_rows = |buffer| past.used_rows(buffer, length);
            attention.prepend_past(n, used_rows(past_key), used_rows(past_value));
            let rows = (key.size(2).range_from(0) + length).unsqueeze(&[0]);
            present = [
                write_rows(past_key, rows, key),
                write_rows(past_value, rows, value),
            ];
        } else {
            ensure!(
                past.indirection.is_none(),
                "cache_indirection needs past_sequence_length"
            );
            attention.prepend_past(n, past_key, past_value);
            present = [attention.key, attention.value];
        }
    }
    add_masks(
        n,
        &mut attention,
        padding_mask.optional(),
        attention_bias.optional(),
    )?;

    if !n.uses_output(3) {
        return Ok([&[merge_heads(attention.fused())], &present[..]].concat());
    }
    let (output, [_, _, masked_scores, _]) = attention.unfused(0.0, None);
    // ONNX Runtime gives hidden keys the lowest finite score.
    let qk = masked_scores.max(f64::from(f32::MIN)).cast(output.dtype());
    Ok([&[merge_heads(output)], &present[..], &[qk]].concat())
}

fn rotary_embedding<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    if n.float_or("scale", 1.0) != 1.0 {
        return Err(unsupported!("attribute \"scale\""));
    }
    let [_, position_ids] = n.required_inputs();
    let rank = position_ids.known_rank()?;
    // The model builder gives a text model the three equal positions of a multimodal one.
    let has_streams = rank == 3 && position_ids.fixed_size(0) == Some(3);
    ensure!(rank <= 2 || has_streams, "the positions have rank {rank}");
    rotate_by_positions(n, &|steps, position_ids, cache| {
        let positions = match rank {
            2 => position_ids,
            3 => position_ids.gather(0, 0),
            // A single position is the first step's.
            _ => position_ids.reshape(list![1, 1]) + steps.range_from(0),
        };
        cache.gather(positions, 0)
    })
}

/// Rotates the first input. `look_up(steps, position_ids, cache)` gives the cosines or the sines.
pub fn rotate_by_positions<'a>(
    n: &Node<'_, 'a>,
    look_up: &dyn Fn(Term<'a>, Term<'a>, Term<'a>) -> Term<'a>,
) -> Result<Term<'a>> {
    let [input, position_ids, cos_cache, sin_cache] = n.required_inputs();
    let is_packed = input.known_rank()? == 3;
    let has_num_heads = n.flag("num_heads", false);
    let heads = if !is_packed {
        input
    } else if has_num_heads {
        split_heads(input, head_count(n, "num_heads")?)
    } else {
        // The whole head is rotated, so the cache tells its depth.
        let depth = cos_cache.size(-1) * 2;
        let heads = input.reshape(list![input.sizes(0, 2), input.size(2) / depth, depth]);
        heads.transpose(&[0, 2, 1, 3])
    };

    let mut caches = [cos_cache, sin_cache];

    // The caches may be wide enough for the whole head, even if only a part of it is rotated.
    // ONNX Runtime then reads their elements as if their rows were no longer than needed.
    let pairs = n.count("rotary_embedding_dim").unwrap_or(0) as i64 / 2;
    if pairs > 0 && cos_cache.fixed_size(1) != Some(pairs) {
        caches = caches.map(|cache| {
            let elements = cache.reshape(list![-1]).slice(0, 0, cache.size(0) * pairs);
            elements.reshape(list![cache.size(0), pairs])
        });
    }
    let angles = caches.map(|cache| look_up(heads.size(2), position_ids, cache));
    let y = rotate(n, heads, angles, n.flag("interleaved", false));
    Ok(if is_packed { merge_heads(y) } else { y })
}
