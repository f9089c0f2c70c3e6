//! Scaled dot-product attention.

use super::checks::{expect_broadcasts_to, expect_float, ranked, required, same_dtype, unify};
use super::properties::Schema;
use crate::error::{Result, ensure};
use crate::{Fact, TensorType};

/// `softmax(scale * query @ key^T + mask) @ value`.
///
/// The query is `[batch, heads, queries, depth]`, the key `[batch, key_heads, keys, depth]` and the
/// value `[batch, key_heads, keys, value_depth]`. Consecutive groups of `heads / key_heads` heads
/// share a key head. The mask has the query's element type and broadcasts to
/// `[batch, heads, queries, keys]`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attention {
    /// Multiplies each score.
    pub scale: f32,
    /// Whether weights that come out as NaN, as those of a fully masked row do, count as 0.
    pub nan_to_zero: bool,
}

impl Attention {
    pub(super) const SCHEMA: Schema<'static> = Schema::new("Attention", 3..=4);

    /// Attention as the formula gives it.
    pub fn new(scale: f32) -> Self {
        Self {
            scale,
            nan_to_zero: false,
        }
    }

    pub(super) fn infer(operands: &[&Fact]) -> Result<Fact> {
        let [query, key, value] = required(operands);
        let mask = operands.get(3);
        let dtype = expect_float(same_dtype(operands)?)?;
        // Each is `[batch, heads, positions, depth]`.
        let query = ranked("the query", query, 4)?;
        let key = ranked("the key", key, 4)?;
        let value = ranked("the value", value, 4)?;

        let key_batch = unify("batch sizes", &key[0], &value[0])?;
        let batch = unify("batch sizes", &query[0], &key_batch)?;
        let heads = &query[1];
        let key_heads = unify("the heads of key and value", &key[1], &value[1])?;
        if let (Some(heads), Some(key_heads)) = (heads.size(), key_heads.size()) {
            ensure!(
                heads.is_multiple_of(key_heads),
                "{heads} heads cannot share {key_heads} key heads"
            );
        }
        let queries = &query[2];
        let keys = unify("the numbers of keys and values", &key[2], &value[2])?;
        unify("the depths of query and key", &query[3], &key[3])?;
        if let Some(mask) = mask {
            let scores = [batch.clone(), heads.clone(), queries.clone(), keys];
            expect_broadcasts_to("a mask", mask, &scores)?;
        }
        Ok(TensorType::new(dtype, [&batch, heads, queries, &value[3]]).into())
    }
}
