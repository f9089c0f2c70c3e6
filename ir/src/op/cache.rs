//! Operators on what a model remembers of several sequences from one run to the next.

use super::checks::{
    elements_or_unknown, expect_broadcasts_to, expect_float, expect_shape, list_length, ranked,
    required, same_dtype, unify,
};
use super::properties::Schema;
use crate::error::{Result, ensure, invalid};
use crate::{DType, Dim, Fact, TensorType, Type};

/// An operator on *caches*. A cache is a [sequence](Type::Sequence) with a tensor for each of the
/// texts, or other streams, that a model is working on.
///
/// The operand `plan` is `i64[count, 2]`, and says what the new cache starts from. Its row `i` is
/// `[source, length]`: tensor `i` continues tensor `source` of the old cache, of which it keeps the
/// first `length` positions. With a length of 0 it starts afresh, whatever the source. So a plan
/// can reorder, copy, drop and shorten streams.
///
/// The first rows of the plan belong to the rows of the batch. The other streams do not advance.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum CacheOp {
    /// `(query, key, value, keys, values, plan, sinks, [mask])`: gives the result of the attention,
    /// and the new caches of keys and of values.
    Attend(CachedAttention),
    /// `(cache, plan, shape)`: the tensors of the batch's streams, stacked along a new first axis
    /// to this shape. A stream that starts afresh gives zeros.
    Read,
    /// `(cache, plan, batch)`: the new cache, in which each stream of the batch holds its row. All
    /// other streams are kept whole, unless they start afresh.
    Write,
}

/// [Attention](super::Attention) that first appends keys and values to their [caches](CacheOp).
///
/// - The query and the result are `[batch, queries, heads, depth]`, and the new key and value are
///   `[batch, steps, key_heads, depth]`. The queries are those of the last positions.
/// - A cache's tensors are `[length, key_heads, depth]`, in any float type.
/// - `sinks` has a further score for each head, whose value is zero. Negative infinity means none.
/// - The mask has rank 4, and its first three axes broadcast to `[batch, heads, queries]`. A stream
///   of `length` positions takes its *last* `length` columns.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct CachedAttention {
    /// Multiplies each score.
    pub scale: f32,
    /// As [`Attention::nan_to_zero`](super::Attention::nan_to_zero).
    pub nan_to_zero: bool,
    /// Whether a query sees no key after its own position.
    pub is_causal: bool,
    /// How many positions a query sees up to and with its own, if not all.
    pub window: Option<usize>,
    /// Replaces each scaled score `s` by `softcap * tanh(s / softcap)`, before the mask.
    pub softcap: Option<f32>,
}

impl CachedAttention {
    /// Attention in which each query sees all keys.
    pub fn new(scale: f32) -> Self {
        Self {
            scale,
            nan_to_zero: false,
            is_causal: false,
            window: None,
            softcap: None,
        }
    }

    /// The keys, of `length` in all, that the query at `position` sees.
    pub fn visible(&self, position: usize, length: usize) -> std::ops::Range<usize> {
        let window = self.window.unwrap_or(usize::MAX);
        let end = if self.is_causal { position + 1 } else { length };
        (position + 1).saturating_sub(window)..end
    }

    fn infer(&self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        let [query, key, value, keys, values, plan, sinks] = required(operands);
        let mask = operands.get(7).copied();
        let floats: Vec<&Fact> = [query, key, value, sinks].into_iter().chain(mask).collect();
        for operand in &floats {
            operand.ty().tensor()?;
        }
        let dtype = expect_float(same_dtype(&floats)?)?;
        expect_cache(keys)?;
        expect_cache(values)?;
        expect_float(same_dtype(&[keys, values])?)?;
        ensure!(self.window != Some(0), "the window is empty");
        ensure!(
            self.softcap.is_none_or(|cap| cap > 0.0 && cap.is_finite()),
            "the softcap must be a positive number"
        );

        let query = ranked("the query", query, 4)?;
        let key = ranked("the key", key, 4)?;
        let value = ranked("the value", value, 4)?;
        let key_batch = unify("batch sizes", &key[0], &value[0])?;
        let batch = unify("batch sizes", &query[0], &key_batch)?;
        let queries = &query[1];
        let steps = unify("the numbers of keys and values", &key[1], &value[1])?;
        ensure!(
            !steps.is_below(queries),
            "there are {queries} queries, but only {steps} new keys"
        );
        let heads = &query[2];
        let key_heads = unify("the heads of key and value", &key[2], &value[2])?;
        if let (Some(heads), Some(key_heads)) = (heads.size(), key_heads.size()) {
            ensure!(
                heads.is_multiple_of(key_heads),
                "{heads} heads cannot share {key_heads} key heads"
            );
        }
        unify("the depths of query and key", &query[3], &key[3])?;
        expect_plan(plan, &batch)?;
        expect_shape("the sinks", sinks, std::slice::from_ref(heads))?;
        if let Some(mask) = mask {
            ranked("the mask", mask, 4)?;
            let scores = [batch.clone(), heads.clone(), queries.clone(), Dim::UNKNOWN];
            expect_broadcasts_to("a mask", mask, &scores)?;
        }
        let result = TensorType::new(dtype, [&batch, queries, heads, &value[3]]);
        Ok(vec![result.into(), keys.clone(), values.clone()])
    }
}

impl CacheOp {
    pub(super) fn schema(self) -> Schema<'static> {
        match self {
            Self::Attend(_) => Schema::new("CacheAttend", 7..=8),
            Self::Read => Schema::new("CacheRead", 3..=3),
            Self::Write => Schema::new("CacheWrite", 3..=3),
        }
        .taking_any_value()
    }

    pub(super) fn infer(self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        match self {
            Self::Attend(attention) => attention.infer(operands),
            Self::Read => Ok(vec![read(required(operands))?]),
            Self::Write => Ok(vec![write(required(operands))?]),
        }
    }
}

fn read([cache, plan, shape]: [&Fact; 3]) -> Result<Fact> {
    expect_cache(cache)?;
    shape.ty().tensor()?;
    let rank = list_length("the shape", shape)?.filter(|rank| (1..=32).contains(rank));
    let rank = rank.ok_or_else(|| invalid!("the shape must list 1 to 32 sizes"))?;
    let sizes = elements_or_unknown(shape, rank);
    ensure!(
        !sizes.iter().any(|size| size.is_below(&0.into())),
        "the shape {sizes:?} has a negative size"
    );
    expect_plan(plan, &sizes[0])?;
    Ok(TensorType::new(cache.dtype(), sizes).into())
}

fn write([cache, plan, batch]: [&Fact; 3]) -> Result<Fact> {
    expect_cache(cache)?;
    batch.ty().tensor()?;
    same_dtype(&[cache, batch])?;
    ensure!(batch.rank() != Some(0), "the batch has no first axis");
    let rows = batch.shape().map_or(Dim::UNKNOWN, |shape| shape[0].clone());
    expect_plan(plan, &rows)?;
    Ok(cache.clone())
}

fn expect_cache(cache: &Fact) -> Result<()> {
    ensure!(
        matches!(cache.ty(), Type::Sequence(_)),
        "a cache must be a sequence, not {}",
        cache.ty()
    );
    Ok(())
}

fn expect_plan(plan: &Fact, batch: &Dim) -> Result<()> {
    plan.ty().tensor()?;
    ensure!(plan.dtype() == DType::I64, "the plan must be i64");
    let shape = ranked("the plan", plan, 2)?;
    unify("the plan's columns", &shape[1], &2.into())?;
    ensure!(
        !shape[0].is_below(batch),
        "the plan has {} rows, but the batch has {batch}",
        shape[0]
    );
    Ok(())
}
