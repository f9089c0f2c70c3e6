//! What the attention operators of all domains share: splitting into heads, masks, and rotary
//! embeddings.

use tindra_ir::op::{Attention, BinaryOp};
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

/// Attention on `[batch, heads, steps, depth]`, whose mask is built up step by step.
pub struct AttentionBuilder<'a> {
    pub query: Term<'a>,
    pub key: Term<'a>,
    pub value: Term<'a>,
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
            scale,
            mask: None,
        }
    }

    /// Puts earlier keys and values before the new ones.
    pub fn prepend_past(&mut self, n: &Node<'_, 'a>, past_key: Term<'a>, past_value: Term<'a>) {
        self.key = n.concat(&[past_key, self.key], 2);
        self.value = n.concat(&[past_value, self.value], 2);
    }

    pub fn add_to_scores(&mut self, bias: Term<'a>) {
        self.mask = Some(bias.cast(self.query.dtype()).plus(self.mask));
    }

    /// Adds `penalty` to the scores that are not allowed.
    pub fn allow_only(&mut self, is_allowed: Term<'a>, penalty: f64) {
        let zero = is_allowed.number(self.query.dtype(), 0.0);
        self.add_to_scores(zero.when(is_allowed, penalty));
    }

    /// The position of each key.
    pub fn key_positions(&self) -> Term<'a> {
        self.key.size(2).range_from(0)
    }

    /// How far each key lies after each query, if the first query is at position `first`.
    pub fn distances(&self, first: impl Operand<'a>) -> Term<'a> {
        self.key_positions() - (self.query.size(2).range_from(0).unsqueeze(&[1]) + first)
    }

    /// Hides the keys that lie more than `before` positions before a query, or `after` after it.
    pub fn limit_window(&mut self, first: Term<'a>, before: Option<i64>, after: Option<i64>) {
        if let Some(before) = before {
            let is_near = self
                .distances(first)
                .binary(BinaryOp::GreaterOrEqual, -before);
            self.allow_only(is_near, f64::NEG_INFINITY);
        }
        if let Some(after) = after {
            let is_near = self.distances(first).binary(BinaryOp::LessOrEqual, after);
            self.allow_only(is_near, f64::NEG_INFINITY);
        }
    }

    /// The result, by the IR's own operator. A query that may see no key gives zeros.
    pub fn fused(&self) -> Term<'a> {
        let mut attention = Attention::new(self.scale);
        attention.nan_to_zero = self.mask.is_some();
        let op = Op::Attention(attention);
        self.query
            .apply_with_optional(op, &[self.key, self.value], self.mask)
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
    /// after the softmax.
    pub fn unfused(&self, softcap: f64) -> (Term<'a>, [Term<'a>; 4]) {
        let scores = self.scores();
        let capped = if softcap > 0.0 {
            (scores / softcap).tanh() * softcap
        } else {
            scores
        };
        let masked = capped.plus(self.mask.map(Term::widened));
        let mut weights = masked.apply(Op::Softmax { axis: -1 }, &[]);
        if self.mask.is_some() {
            // A row that is wholly masked gives NaN, which alone differs from itself.
            weights = weights.when(weights.equals(weights), 0);
        }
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
