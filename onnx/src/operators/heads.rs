//! What the attention operators of all domains share: splitting into heads, masks, and rotary
//! embeddings.

use tindra_ir::op::{Attention, ReduceOp};
use tindra_ir::{DType, Op};

use crate::error::{Result, ensure};
use crate::import::{Node, Operand, Term, list};

/// A number of heads, which must be given.
pub fn head_count(n: &Node<'_, '_>, name: &str) -> Result<i64> {
    let heads = n.required(name, Node::int);
    ensure!((1..1 << 24).contains(&heads), "{name} is {heads}");
    Ok(heads)
}

/// `[batch, steps, heads * depth]` as `[batch, heads, steps, depth]`.
pub fn split_heads(x: Term<'_>, heads: i64) -> Term<'_> {
    x.reshape(list![x.size(0), x.size(1), heads, x.size(2) / heads])
        .transpose(&[0, 2, 1, 3])
}

/// The inverse of [`split_heads`].
pub fn merge_heads(x: Term<'_>) -> Term<'_> {
    x.transpose(&[0, 2, 1, 3])
        .reshape(list![x.size(0), x.size(2), x.size(1) * x.size(3)])
}

/// Repeats each head of `[batch, heads, ...]`, so that there are as many as wanted.
pub fn repeat_heads<'a>(x: Term<'a>, wanted: Term<'a>) -> Term<'a> {
    if x.fixed_size(1)
        .is_some_and(|heads| wanted.is_known_to_be(heads))
    {
        return x;
    }
    let new_heads = wanted.range_from(0);
    let repeats = wanted / x.size(1);
    x.gather(new_heads / repeats, 1)
}

/// A cache `[batch, heads, rows, depth]`, with zeros after each sequence's first `counts` rows.
///
/// A mask alone cannot keep unused rows out of attention, since they may hold anything: NaN
/// survives both an added infinity and a weight of 0.
pub fn first_rows<'a>(cache: Term<'a>, counts: Term<'a>) -> Term<'a> {
    let rows = cache.size(2).range_from(0).unsqueeze(&[1]);
    let zero = cache.number(cache.dtype(), 0.0);
    cache.when(rows.less(counts.reshape(list![-1, 1, 1, 1])), zero)
}

/// Attention on `[batch, heads, steps, depth]`, whose mask is built up step by step.
pub struct AttentionBuilder<'a> {
    pub query: Term<'a>,
    pub key: Term<'a>,
    pub value: Term<'a>,
    /// The position of each key in its sequence, along the last axis.
    pub key_positions: Term<'a>,
    /// The number of keys that come from earlier steps.
    pub past_length: Term<'a>,
    /// Whether the mask can hide every key from a query, which then gives zeros.
    pub may_hide_all: bool,
    scale: f32,
    mask: Option<Term<'a>>,
}

impl<'a> AttentionBuilder<'a> {
    /// Without a scale, it is the inverse of the depth's square root.
    pub fn new([mut query, key, value]: [Term<'a>; 3], scale: Option<f32>) -> Self {
        let scale = match (scale, query.fixed_size(3)) {
            (Some(scale), _) => scale,
            (None, Some(depth)) => (depth as f32).sqrt().recip(),
            // The operator's scale is an attribute, so one that varies goes into the queries.
            (None, None) => {
                query = query / query.size(3).cast(DType::F32).sqrt().cast(query.dtype());
                1.0
            }
        };
        Self {
            query,
            key,
            value,
            key_positions: key.size(2).range_from(0),
            past_length: key.number(DType::I64, 0.0),
            may_hide_all: false,
            scale,
            mask: None,
        }
    }

    /// Puts earlier keys and values before the new ones.
    pub fn prepend_past(&mut self, n: &Node<'_, 'a>, past_key: Term<'a>, past_value: Term<'a>) {
        self.key = n.concat(&[past_key, self.key], 2);
        self.value = n.concat(&[past_value, self.value], 2);
        self.key_positions = self.key.size(2).range_from(0);
        self.past_length = past_key.size(2);
    }

    pub fn add_to_scores(&mut self, bias: Term<'a>) {
        self.mask = Some(bias.cast(self.query.dtype()).plus(self.mask));
        self.may_hide_all = true;
    }

    /// Adds `penalty` to the scores that are not allowed.
    pub fn penalize_unless(&mut self, is_allowed: Term<'a>, penalty: f64) {
        let zero = is_allowed.number(self.query.dtype(), 0.0);
        self.mask = Some(zero.when(is_allowed, penalty).plus(self.mask));
        self.may_hide_all |= penalty == f64::NEG_INFINITY;
    }

    /// Hides the keys that are not allowed, whatever was added to their scores so far.
    pub fn hide_unless(&mut self, is_allowed: Term<'a>) {
        self.restrict(is_allowed);
        self.may_hide_all = true;
    }

    /// As [`Self::hide_unless`], for a rule that leaves each query some key.
    pub fn restrict(&mut self, is_allowed: Term<'a>) {
        let zero = || is_allowed.number(self.query.dtype(), 0.0);
        let mask = self.mask.unwrap_or_else(zero);
        self.mask = Some(mask.when(is_allowed, f64::NEG_INFINITY));
    }

    /// How far each key lies after each query, if the first query is at position `first`.
    pub fn distances(&self, first: impl Operand<'a>) -> Term<'a> {
        self.key_positions - (self.query.size(2).range_from(0).unsqueeze(&[1]) + first)
    }

    /// Hides the keys that lie more than `before` positions before a query, or `after` after it.
    pub fn limit_window(&mut self, first: Term<'a>, before: Option<i64>, after: Option<i64>) {
        if let Some(before) = before {
            self.restrict(self.distances(first).at_least(-before));
        }
        if let Some(after) = after {
            self.restrict(self.distances(first).at_most(after));
        }
    }

    /// The result, by the IR's own operator. A query that may see no key gives zeros.
    pub fn fused(&self) -> Term<'a> {
        let op = Op::Attention(Attention::new(self.scale));
        let operands = [self.key, self.value];
        let result = self.query.apply_with_optional(op, &operands, self.mask);
        self.zero_where_blind(result)
    }

    /// Clears the rows of the queries that may see no key. The operator's own `nan_to_zero` would
    /// also hide a NaN that comes from the data.
    fn zero_where_blind(&self, rows: Term<'a>) -> Term<'a> {
        let Some(mask) = self.mask.filter(|_| self.may_hide_all) else {
            return rows;
        };
        let greatest = mask.expand(list![1]).reduce(ReduceOp::Max, &[-1], true);
        let zero = rows.number(rows.dtype(), 0.0);
        zero.when(greatest.equals(f64::NEG_INFINITY), rows)
    }

    /// The scaled products of queries and keys, without the mask.
    pub fn scores(&self) -> Term<'a> {
        let key = repeat_heads(self.key, self.query.size(1));
        self.query
            .widened()
            .matmul_transposed(key.widened())
            .scaled(self.scale.into())
    }

    pub fn weigh_values(&self, weights: Term<'a>) -> Term<'a> {
        let value = repeat_heads(self.value, self.query.size(1)).widened();
        weights
            .cast(value.dtype())
            .matmul(value)
            .cast(self.query.dtype())
    }

    /// The result, by elementary operators, and four stages of the scores: raw, capped, masked and
    /// after the softmax. A `sink` is the score of a further key, whose value is zero.
    pub fn unfused(&self, softcap: f64, sink: Option<Term<'a>>) -> (Term<'a>, [Term<'a>; 4]) {
        let scores = self.scores();
        let capped = if softcap > 0.0 {
            (scores / softcap).tanh() * softcap
        } else {
            scores
        };
        let masked = capped.plus(self.mask.map(Term::widened));
        let softmax = |scores: Term<'a>| scores.apply(Op::Softmax { axis: -1 }, &[]);
        let weights = match sink {
            Some(sink) => {
                let column = sink.cast(masked.dtype());
                let column = column.expand(list![masked.sizes(0, 3), 1]);
                let extended = masked.apply(Op::Concat { axis: 3 }, &[column]);
                softmax(extended).slice(3, 0, masked.size(3))
            }
            None => softmax(masked),
        };
        let weights = self.zero_where_blind(weights);
        let y = self.weigh_values(weights);
        (y, [scores, capped, masked, weights])
    }
}

/// Rotates pairs from the start of the last axis of `[batch, heads, steps, depth]`, by angles
/// `[batch, steps, pairs]`.
pub fn rotate<'a>(
    n: &Node<'_, 'a>,
    x: Term<'a>,
    [cos, sin]: [Term<'a>; 2],
    is_interleaved: bool,
) -> Term<'a> {
    let pairs = cos.size(-1);
    let cos = cos.unsqueeze(&[1]);
    let sin = sin.unsqueeze(&[1]);

    // A pair's elements are neighbours if interleaved, and otherwise lie in the two halves.
    let rotated = x.slice(3, 0, pairs * 2);
    let (halves, axis) = if is_interleaved {
        (rotated.reshape(list![x.sizes(0, 3), pairs, 2]), 4)
    } else {
        (rotated.reshape(list![x.sizes(0, 3), 2, pairs]), 3)
    };
    let [a, b] = [0, 1].map(|half| halves.slice(axis, half, half + 1).squeeze(&[axis]));
    let turned = [a * cos - b * sin, a * sin + b * cos].map(|half| half.unsqueeze(&[axis]));
    let turned = n.concat(&turned, axis).reshape(list![rotated.shape()]);

    // The rest of the last axis stays as it is.
    let is_whole = x
        .fixed_size(3)
        .is_some_and(|depth| rotated.fixed_size(3) == Some(depth));
    if is_whole {
        turned
    } else {
        n.concat(&[turned, x.slice(3, pairs * 2, i64::MAX)], 3)
    }
}
