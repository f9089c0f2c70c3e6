use tindra_ir::op::BinaryOp;
use tindra_ir::{DType, Op};

use super::quantized::scaled_product;
use super::{DOMAIN, refuse_beyond};
use crate::error::{Result, ensure, unsupported};
use crate::import::{Node, Term, list};
use crate::operators::heads::{Heads, head_count, merge_heads, rotate, split_heads};
use crate::operators::{Operator, many, one};

const PACKED: &str = "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim scale unidirectional";
const PACKED_CAVEAT: &str = "no rotary embedding, shared buffer or mask of rank 4";

pub const TABLE: &[Operator] = &[
    many("Attention", PACKED, |n| {
        refuse_beyond(n, 6, 2, &["do_rotary", "past_present_share_buffer"])?;
        self_attention(n, n.input(0).matmul(n.input(1)).plus(n.optional(2)), [3, 4, 5])
    })
    .of(DOMAIN)
    .but(PACKED_CAVEAT),
    many(
        "GroupQueryAttention",
        "do_rotary kv_num_heads local_window_size num_heads qk_output rotary_interleaved scale smooth_softmax softcap",
        group_query_attention,
    )
    .of(DOMAIN)
    .but("no smooth softmax, head sink or quantized cache"),
    many("MultiHeadAttention", "mask_filter_value num_heads scale unidirectional", multi_head_attention)
        .of(DOMAIN)
        .but("no packed operands of rank 5, and no shared buffer"),
    many("QAttention", PACKED, |n| {
        refuse_beyond(n, 9, 2, &["do_rotary", "past_present_share_buffer"])?;
        let projected =
            scaled_product(n, [n.input(0), n.input(1)], [n.optional(6), n.optional(7)], n.input(3) * n.input(4));
        self_attention(n, projected + n.input(2), [5, 8, 9])
    })
    .of(DOMAIN)
    .but(PACKED_CAVEAT),
    one("RotaryEmbedding", "interleaved is_packed_batching num_heads rotary_embedding_dim scale", rotary_embedding)
        .of(DOMAIN)
        .but("no packed batches or scale"),
];

fn scale(n: &Node<'_, '_>) -> Option<f32> {
    n.float("scale").filter(|&scale| scale != 0.0)
}

/// Three consecutive stretches of the last axis.
fn thirds<'a>(x: Term<'a>, [first, second]: [Term<'a>; 2]) -> [Term<'a>; 3] {
    [
        x.slice(-1, 0, first),
        x.slice(-1, first, first + second),
        x.slice(-1, first + second, i64::MAX),
    ]
}

/// Where each sequence's keys end and start. The list has the ends, and then the starts if it is
/// twice as long as the batch. One of `3 * batch + 2` goes on with offsets into a packed batch,
/// which are no starts.
fn key_bounds<'a>(list: Term<'a>, batch: Term<'a>) -> [Term<'a>; 2] {
    let length = list.size(0);
    let (has_starts, has_offsets) = (length.equals(batch * 2), length.equals(batch * 3 + 2));
    let list = list.with_size(
        0,
        length.when(has_starts.binary(BinaryOp::Or, has_offsets), batch),
    );
    let starts = list.slice(0, length - batch, i64::MAX).when(has_starts, 0);
    [list.slice(0, 0, batch), starts].map(|bounds| bounds.reshape(list![batch, 1, 1, 1]))
}

/// Hides padding, given as bounds or as ones and zeros; then adds the bias, and attends.
fn masked<'a>(
    n: &Node<'_, 'a>,
    mut heads: Heads<'a>,
    padding: Option<Term<'a>>,
    bias: Option<Term<'a>>,
) -> Result<Term<'a>> {
    if let Some(padding) = padding.map(|padding| padding.cast(DType::I64)) {
        let is_allowed = match padding.known_rank()? {
            1 => {
                let ([ends, starts], keys) = (
                    key_bounds(padding, heads.query.size(0)),
                    heads.key_positions(),
                );
                keys.less(ends)
                    .binary(BinaryOp::And, keys.binary(BinaryOp::GreaterOrEqual, starts))
            }
            2 => padding.greater(0).unsqueeze(&[1, 2]),
            3 => padding.greater(0).unsqueeze(&[1]),
            rank => return Err(unsupported!("a mask of rank {rank}")),
        };
        heads.allow_only(is_allowed, n.real("mask_filter_value", -10000.0));
    }
    bias.into_iter().for_each(|bias| heads.add_to_scores(bias));
    if n.flag("unidirectional", false) {
        heads.limit_window(heads.key.size(2) - heads.query.size(2), None, Some(0));
    }
    Ok(merge_heads(heads.attend()))
}

/// The mask, the past and the bias are the inputs at these indices.
fn self_attention<'a>(
    n: &Node<'_, 'a>,
    projected: Term<'a>,
    [mask, past, bias]: [usize; 3],
) -> Result<Vec<Term<'a>>> {
    let count = head_count(n, "num_heads")?;
    let widths = match n.ints("qkv_hidden_sizes").unwrap_or_default() {
        &[query, key, _] => [query, key].map(|width| n.vector(&[width])),
        _ => [projected.size(-1) / 3; 2],
    };
    let mut heads = Heads::new(
        thirds(projected, widths).map(|x| split_heads(x, count)),
        scale(n),
    );
    if let Some(past) = n.optional(past) {
        heads.prepend(n, past.gather(0, 0), past.gather(1, 0));
    }
    let present = n
        .wants_from(1)
        .then(|| n.concat(&[heads.key, heads.value].map(|x| x.unsqueeze(&[0])), 0));
    Ok(
        std::iter::once(masked(n, heads, n.optional(mask), n.optional(bias))?)
            .chain(present)
            .collect(),
    )
}

fn multi_head_attention<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    refuse_beyond(n, 8, 3, &[])?;
    if n.optional(2).is_none() {
        return Err(unsupported!("packed operands"));
    }
    let count = head_count(n, "num_heads")?;
    let biases = n
        .optional(3)
        .map(|bias| thirds(bias, [n.input(0).size(-1); 2]));
    // Keys and values that are already split come from a cache, and have their bias.
    let operand = |index: usize| match n.input(index) {
        x if x.rank() == Some(4) => x,
        x => split_heads(x.plus(biases.map(|biases| biases[index])), count),
    };
    let mut heads = Heads::new([0, 1, 2].map(operand), scale(n));
    if n.optional(6).or(n.optional(7)).is_some() {
        heads.prepend(n, n.input(6), n.input(7));
    }
    let (key, value) = (heads.key, heads.value);
    Ok(vec![
        masked(n, heads, n.optional(4), n.optional(5))?,
        key,
        value,
    ])
}

/// Each sequence's new keys go after its own past ones, in a cache that grows if it has to.
fn group_query_attention<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    refuse_beyond(n, 11, 3, &["qk_output"])?;
    if n.int("smooth_softmax") == Some(1) {
        return Err(unsupported!("attribute \"smooth_softmax\""));
    }
    let (count, key_count, x) = (
        head_count(n, "num_heads")?,
        head_count(n, "kv_num_heads")?,
        n.input(0),
    );
    let depth = x.size(-1) / (count + 2 * key_count);
    let [query, key, value] = match n.optional(1) {
        Some(key) => [x, key, n.input(2)],
        None => thirds(x, [depth * count, depth * key_count]),
    };
    let (mut query, mut key) = (split_heads(query, count), split_heads(key, key_count));
    let (steps, total) = (x.size(1), n.input(6).cast(DType::I64).reshape(list![]));
    let lengths = n.input(5).cast(DType::I64).reshape(list![-1, 1]) + 1;
    // A first prompt may be padded at its end, and has no past.
    let first = (lengths - steps).when(steps.less(total), 0);
    let places = first + steps.range_from(0);
    if n.flag("do_rotary", false) {
        let angles = [7, 8].map(|table| n.input(table).gather(n.optional(9).unwrap_or(places), 0));
        [query, key] =
            [query, key].map(|x| rotate(n, x, angles, n.flag("rotary_interleaved", false)));
    }
    let cached = |index: usize, new: Term<'a>| {
        let Some(past) = n.optional(index) else {
            return new;
        };
        let cache = past.pad(
            n.join(list![0, (total - past.size(2)).max(0)]),
            0,
            Some(n.vector(&[2])),
        );
        cache.apply(
            Op::ScatterElements {
                axis: 2,
                combine: None,
            },
            &[places.unsqueeze(&[1, 3]).expand(list![new.shape()]), new],
        )
    };
    let present = [cached(3, key), cached(4, split_heads(value, key_count))];
    let mut heads = Heads::new(
        [
            query,
            present[0].slice(2, 0, total),
            present[1].slice(2, 0, total),
        ],
        scale(n),
    );
    let window = n
        .int("local_window_size")
        .filter(|&size| size > 0)
        .map(|size| size - 1);
    heads.limit_window(first.unsqueeze(&[2, 3]), window, Some(0));
    n.optional(10)
        .into_iter()
        .for_each(|bias| heads.add_to_scores(bias));
    let y = match n.real("softcap", 0.0) {
        0.0 => heads.attend(),
        cap => heads.spelled_out(cap).0,
    };
    Ok(vec![merge_heads(y), present[0], present[1]])
}

fn rotary_embedding<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    refuse_beyond(n, 4, 1, &["is_packed_batching"])?;
    if n.real("scale", 1.0) != 1.0 {
        return Err(unsupported!("attribute \"scale\""));
    }
    let (x, positions) = (n.input(0), n.input(1));
    let is_packed = x.known_rank()? == 3;
    let heads = match (is_packed, n.int("num_heads").unwrap_or(0)) {
        (false, _) => x,
        (true, 0) => x
            .reshape(list![x.sizes(0, 2), -1, n.input(2).size(-1) * 2])
            .transpose(&[0, 2, 1, 3]),
        (true, _) => split_heads(x, head_count(n, "num_heads")?),
    };
    // A single position is the first step's.
    let rank = positions.known_rank()?;
    ensure!(rank <= 2, "the positions have rank {rank}");
    let positions = if rank == 2 {
        positions
    } else {
        positions.reshape(list![1, 1]) + heads.size(2).range_from(0)
    };
    let y = rotate(
        n,
        heads,
        [2, 3].map(|table| n.input(table).gather(positions, 0)),
        n.flag("interleaved", false),
    );
    Ok(if is_packed { merge_heads(y) } else { y })
}
