//! Attention without a matrix of all scores: many queries go through tiles with a running softmax,
//! and the few of a decoding step read the cache where it lies.

pub mod cached;
mod decode;
mod grouped;
mod online_softmax;
mod strip;
mod tiled;

use std::ops::Range;

use tindra_backend::Result;
use tindra_ir::op::CachedAttention;

use super::{Call, Kernel, Operand, Operands, Rows, Scratch};
use crate::simd::Isa;

/// `(query, key, value, [mask], output)`, shaped as for the IR's operator and contiguous in their
/// last axes. The mask has rank 4, and broadcasts on its first three axes.
pub struct Attention {
    pub isa: Isa,
    pub scale: f32,
    /// Whether a query whose weights are NaN, as when all its keys are masked, gives zeros.
    pub nan_to_zero: bool,
    /// As for [a softmax](super::softmax::Softmax::keeps_tiny).
    pub keeps_tiny: bool,
}

/// Tiles have a query in each lane, and pay only if more queries than this read the same keys.
const MAX_DECODED: usize = 4;

/// One call's operands and sizes.
struct AttentionProblem<'a> {
    query: Operand<'a>,
    key: Operand<'a>,
    value: Operand<'a>,
    mask: Option<Operand<'a>>,
    output: Operand<'a>,
    /// Over the whole batch.
    heads: usize,
    /// The consecutive heads that share a key head.
    group: usize,
    queries: usize,
    keys: usize,
    depth: usize,
    value_depth: usize,
    /// The settings and the sinks of attention over a cache, which only the tiles know. The batch
    /// is then 1.
    cached: Option<(CachedAttention, &'a [f32])>,
}

impl<'a> AttentionProblem<'a> {
    fn new(operands: Operands<'a>) -> Self {
        let query = operands.get(0);
        let key = operands.get(1);
        let value = operands.get(2);
        let output = operands.last();
        let [batch, heads, queries, depth] = query.sizes();
        let [_, key_heads, keys, value_depth] = value.sizes();
        let mask = if operands.len() == 5 {
            Some(operands.get(3))
        } else {
            None
        };
        let group = (heads / key_heads.max(1)).max(1);
        Self {
            query,
            key,
            value,
            mask,
            output,
            heads: batch * heads,
            group,
            queries,
            keys,
            depth,
            value_depth,
            cached: None,
        }
    }

    /// The keys that a query sees.
    fn visible(&self, query: usize) -> Range<usize> {
        match &self.cached {
            Some((cached, _)) => cached.visible(self.keys - self.queries + query, self.keys),
            None => 0..self.keys,
        }
    }

    fn is_decoding(&self) -> bool {
        self.group * self.queries <= MAX_DECODED || self.keys == 0
    }

    /// The rows that an operand with the query's heads has for one of them.
    fn of_head(&self, operand: &Operand<'_>, head: usize) -> Rows {
        let start = operand
            .start::<f32>()
            .wrapping_add(operand.offset_within(&self.query.shape[..2], head));
        Rows {
            start,
            stride: if operand.shape[2] == 1 {
                0
            } else {
                operand.strides[2]
            },
        }
    }

    /// The rows that the keys or the values have for one key head.
    fn of_key_head(&self, operand: &Operand<'_>, key_head: usize) -> Rows {
        let start = operand
            .start::<f32>()
            .wrapping_add(operand.offset_within(&self.key.shape[..2], key_head));
        Rows {
            start,
            stride: operand.strides[2],
        }
    }

    /// One head's mask, or absent rows if there is none.
    fn mask_of(&self, head: usize) -> Rows {
        self.mask
            .as_ref()
            .map_or(Rows::NONE, |mask| self.of_head(mask, head))
    }
}

impl Kernel for Attention {
    fn scratch(&self, operands: Operands<'_>, threads: usize) -> Scratch {
        let problem = AttentionProblem::new(operands);
        if problem.is_decoding() {
            decode::scratch(&problem)
        } else {
            tiled::scratch(self.isa, &problem, threads)
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        let AttentionProblem {
            heads,
            queries,
            keys,
            depth,
            value_depth,
            ..
        } = AttentionProblem::new(operands);
        2 * heads * queries * keys * (depth + value_depth)
    }

    /// # Safety
    /// All operands are `f32` of rank 4, with contiguous last axes. The keys have the queries'
    /// depth, and the values the keys' heads and length. The key heads divide the query heads. A
    /// mask has an element for each key. The output overlaps no input.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let problem = AttentionProblem::new(call.operands);
        if problem.is_decoding() {
            decode::run(self, &problem, call)
        } else {
            tiled::run(self, &problem, call)
        }
    }
}

impl Attention {
    /// What fills the output for a query whose weights sum to 0 or NaN, and so are NaN themselves.
    fn undefined(&self) -> f32 {
        if self.nan_to_zero { 0.0 } else { f32::NAN }
    }
}
