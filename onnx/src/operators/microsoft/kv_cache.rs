//! The caches of keys and values, `[batch, heads, rows, depth]`, that attention operators update.

use tindra_ir::op::{BinaryOp, UnaryOp};
use tindra_ir::{DType, Op};

use crate::error::{Result, unsupported};
use crate::import::{InputSlot, Node, Term, list};
use crate::operators::heads::first_rows;

/// The cache with `new` in the `rows` of each sequence, which are `[batch, steps]`.
pub fn write_rows<'a>(cache: Term<'a>, rows: Term<'a>, new: Term<'a>) -> Term<'a> {
    let indices = rows.unsqueeze(&[1, 3]).expand(list![new.shape()]);
    let scatter = Op::ScatterElements {
        axis: 2,
        combine: None,
    };
    cache.apply(scatter, &[indices, new])
}

/// The `rows` of each sequence's cache, which are `[batch, count]`.
fn read_rows<'a>(cache: Term<'a>, rows: Term<'a>) -> Term<'a> {
    let indices = rows.unsqueeze(&[1, 3]);
    let indices = indices.expand(list![cache.sizes(0, 2), rows.size(1), cache.size(3)]);
    cache.apply(Op::GatherElements { axis: 2 }, &[indices])
}

/// Where one call's steps lie in their sequences. Lengths are `[batch, 1]`.
pub struct Steps<'a> {
    /// The positions that the cache holds before the call.
    pub past_lengths: Term<'a>,
    /// The positions that it holds afterwards. Any further steps are padding.
    pub lengths: Term<'a>,
    /// A scalar that no length exceeds.
    pub total_length: Term<'a>,
    /// Whether steps that are padding go into the cache too, as ONNX Runtime's prompts do.
    pub stores_padding: bool,
}

/// What attention reads of a cache, and what the cache holds after the call.
pub struct Updated<'a> {
    /// Rows that are not in use hold harmless numbers.
    pub visible: Term<'a>,
    /// The position of each visible row, `[batch, 1, 1, rows]`, unless that is its index.
    pub positions: Option<Term<'a>>,
    pub present: Term<'a>,
}

impl<'a> Steps<'a> {
    /// The position of each of the new rows, `[batch, steps]`.
    fn positions(&self, new: Term<'a>) -> Term<'a> {
        self.past_lengths + new.size(2).range_from(0)
    }

    /// New rows that a mask can hide. Padding that is stored stays as it is, unless it is NaN or so
    /// large that a hidden score could overflow.
    pub fn harmless(&self, new: Term<'a>) -> Term<'a> {
        const LARGEST_HARMLESS: f64 = 1e12;
        let is_used = self.positions(new).less(self.lengths).unsqueeze(&[1, 3]);
        if !self.stores_padding {
            return new.when(is_used, 0);
        }
        new.when(is_used.or(new.abs().less(LARGEST_HARMLESS)), 0)
    }

    /// Puts each sequence's new rows after its own past ones, in a cache that grows if it has to.
    pub fn append(&self, n: &Node<'_, 'a>, past: Option<Term<'a>>, new: Term<'a>) -> Updated<'a> {
        let mut present = new;
        if let Some(past) = past {
            // Growing copies the cache anyway, so the unused rows are cleared on the way.
            let growth = (self.total_length - past.size(2)).max(0);
            let room = past.zeros(list![past.sizes(0, 2), growth, past.size(3)]);
            let cache = n.concat(&[first_rows(past, self.past_lengths), room], 2);
            present = write_rows(cache, self.positions(new), new);
        }
        Updated {
            visible: present.slice(2, 0, self.total_length),
            positions: None,
            present,
        }
    }

    /// Updates a cache of fixed capacity, which keeps the latest positions from its first row on.
    /// When it is full, it drops all those that the `window` no longer needs.
    pub fn slide(
        &self,
        n: &Node<'_, 'a>,
        past: Term<'a>,
        new: Term<'a>,
        window: i64,
    ) -> Updated<'a> {
        let capacity = past.size(2);
        let dropped_at_once = (capacity - window + 1).max(1);
        let first_kept = |lengths: Term<'a>| {
            let excess = (lengths - capacity).max(0);
            (excess + dropped_at_once - 1) / dropped_at_once * dropped_at_once
        };

        // Attention reads the old rows and then the new ones. Unused rows lie in the future.
        let first_old = first_kept(self.past_lengths);
        let old_count = self.past_lengths - first_old;
        let rows = capacity.range_from(0);
        let old_positions = (first_old + rows).when(rows.less(old_count), self.lengths);
        let positions = n.concat(&[old_positions, self.positions(new)], 1);
        let visible = n.concat(&[first_rows(past, old_count), new], 2);

        // Each row of the new cache comes from one of those.
        let first_present = first_kept(self.lengths);
        let wanted = first_present + rows;
        let as_new_row = wanted - self.past_lengths + capacity;
        let sources = (wanted - first_old).when(wanted.less(self.past_lengths), as_new_row);
        let sources = sources.when(wanted.less(self.lengths), 0);
        Updated {
            visible,
            positions: Some(positions.unsqueeze(&[1, 2])),
            present: first_rows(read_rows(visible, sources), self.lengths - first_present),
        }
    }
}

/// How a cache stores its numbers as integers.
pub struct CacheQuantization<'a> {
    /// One scale, or `[1, heads, 1, depth]`.
    scale: Term<'a>,
    /// Whether a byte holds two elements, each with 8 added, rather than one signed.
    is_packed: bool,
}

impl<'a> CacheQuantization<'a> {
    /// The quantization that the attribute `quant_type` asks for, of rows like `new`.
    pub fn of(
        n: &Node<'_, 'a>,
        quant_type: &str,
        scale: InputSlot<'a>,
        new: Term<'a>,
    ) -> Result<Option<Self>> {
        let kinds = [
            ("NONE", None),
            ("PER_TENSOR", Some(false)),
            ("PER_CHANNEL", Some(true)),
        ];
        let Some(is_per_channel) = n.choice(quant_type, &kinds)? else {
            return Ok(None);
        };
        let scale = scale.required().cast(DType::F32);
        let scale = if is_per_channel {
            scale.reshape(list![1, new.size(1), 1, new.size(3)])
        } else {
            scale.reshape(list![])
        };
        let is_packed = match n.required("kv_cache_bit_width", Node::int) {
            4 => true,
            8 => false,
            bits => return Err(unsupported!("attribute \"kv_cache_bit_width\" of {bits}")),
        };
        Ok(Some(Self { scale, is_packed }))
    }

    pub fn quantize(&self, x: Term<'a>) -> Term<'a> {
        let steps = (x.cast(DType::F32) / self.scale).unary(UnaryOp::Round);
        if !self.is_packed {
            return steps.cast(DType::I8);
        }
        let codes = steps.unary(UnaryOp::Clip {
            min: -8.0,
            max: 7.0,
        }) + 8;
        let pairs = codes.reshape(list![x.sizes(0, 3), x.size(3) / 2, 2]);
        (pairs.gather(0, 4) + pairs.gather(1, 4) * 16).cast(DType::U8)
    }

    pub fn dequantize(&self, n: &Node<'_, 'a>, stored: Term<'a>) -> Term<'a> {
        if !self.is_packed {
            return stored.cast(DType::F32) * self.scale;
        }
        let halves = [stored.binary(BinaryOp::And, 15), stored / 16];
        let codes = n.concat(&halves.map(|half| half.unsqueeze(&[4])), 4);
        let codes = codes.reshape(list![stored.sizes(0, 3), stored.size(3) * 2]);
        (codes.cast(DType::F32) - 8) * self.scale
    }
}
