//! Attention over [caches](tindra_ir::op::CacheOp), which grow in place. It runs between segments.

use std::sync::Arc;

use half::f16;
use half::slice::HalfFloatSliceExt;
use tindra_backend::Result;
use tindra_interpreter::shared::{check_mask, infer_from_values, planned_rows};
use tindra_ir::op::{CacheOp, CachedAttention};
use tindra_ir::{DType, Element, Graph, NodeId, Op, Tensor, Value};

use super::{Attention, AttentionProblem, grouped, tiled};
use crate::kernels::copy::copy_bytes;
use crate::kernels::direct::DirectCall;
use crate::kernels::{Call, Operand, Scratch};
use crate::memory::Extension;
use crate::simd::MAX_LANES;

/// Tiles have a query in each lane, and pay only if at least so many read the same keys.
const FEWEST_TILED: usize = 9;
/// Rows of a multiple of this many floats compete for a few cache sets while tiles read them.
const ALIASING_ROW_LENGTH: usize = 512;

/// A node's operands, which have passed its type rule, after the append.
pub(super) struct CachedProblem<'a> {
    pub attention: CachedAttention,
    pub query: &'a [f32],
    /// One for each stream of the batch, as the values are.
    pub keys: &'a [Tensor],
    pub values: &'a [Tensor],
    pub sinks: &'a [f32],
    mask: Option<&'a Tensor>,
    pub output: *mut f32,
    pub queries: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub depth: usize,
    pub value_depth: usize,
}

/// Whether a node is attention over caches of types that this kernel has.
pub fn supports(graph: &Graph, node: NodeId) -> bool {
    let dtype = |result: usize| graph.fact(graph.results(node)[result]).dtype();
    matches!(graph.op(node), Op::Cache(CacheOp::Attend(_)))
        && dtype(0) == DType::F32
        && matches!(dtype(1), DType::F32 | DType::F16)
}

/// Computes the results of a node that is [supported](supports).
pub fn run(
    direct: &DirectCall<'_>,
    attention: CachedAttention,
    operands: &[Value],
) -> Result<Vec<Value>> {
    let results = infer_from_values(&Op::Cache(CacheOp::Attend(attention)), operands)?;
    let [
        query,
        key,
        value,
        old_keys,
        old_values,
        plan,
        sinks,
        mask @ ..,
    ] = operands
    else {
        unreachable!("the type rule counts the operands");
    };
    let [query, key, value] = [query.tensor()?, key.tensor()?, value.tensor()?];
    let dtype = results[1].dtype();
    let append = if dtype == DType::F16 {
        append::<f16>
    } else {
        append::<f32>
    };
    let keys = append(direct, old_keys, plan, key)?;
    let values = append(direct, old_values, plan, value)?;

    let [batch, queries, heads, depth] = std::array::from_fn(|axis| query.shape()[axis]);
    let value_depth = value.shape()[3];
    let mut output = direct
        .cx
        .zeros(DType::F32, &[batch, queries, heads, value_depth])?;
    if !output.is_empty() {
        let mask = mask.first().map(Value::tensor).transpose()?;
        for (stream, mask) in keys[..batch].iter().zip(mask.iter().cycle()) {
            check_mask(mask, stream.shape()[0])?;
        }
        let problem = CachedProblem {
            attention,
            query: query.as_slice()?,
            keys: &keys[..batch],
            values: &values[..batch],
            sinks: sinks.tensor()?.as_slice()?,
            mask,
            output: output.as_mut_slice()?.as_mut_ptr(),
            queries,
            heads,
            key_heads: key.shape()[2],
            depth,
            value_depth,
        };
        // SAFETY: the type rule, the plan and the mask have been checked, and the output is new.
        unsafe { problem.solve(direct)? };
    }
    let [keys, values] = [keys, values].map(|streams| Value::Sequence(dtype, Arc::new(streams)));
    Ok(vec![output.into(), keys, values])
}

/// The type of a cache's elements.
trait Cached: Element {
    fn convert(from: &[f32], to: &mut [Self]);
}

impl Cached for f32 {
    fn convert(from: &[f32], to: &mut [Self]) {
        to.copy_from_slice(from);
    }
}

impl Cached for f16 {
    fn convert(from: &[f32], to: &mut [Self]) {
        to.convert_from_f32_slice(from);
    }
}

/// The planned streams, with the batch's `new` rows after their own.
fn append<T: Cached>(
    direct: &DirectCall<'_>,
    cache: &Value,
    plan: &Value,
    new: &Tensor,
) -> Result<Vec<Tensor>> {
    let [batch, steps, heads, depth] = std::array::from_fn(|axis| new.shape()[axis]);
    let row = heads * depth;
    let planned = planned_rows(cache, plan, new, T::DTYPE)?;
    let mut streams = Vec::with_capacity(planned.len());
    for (index, (old, kept)) in planned.into_iter().enumerate() {
        direct.cx.tick(16)?;
        let added = if index < batch { steps } else { 0 };
        if let Some(old) = old.filter(|old| added == 0 && old.shape()[0] == kept) {
            streams.push(old.clone());
            continue;
        }
        let length = kept.saturating_add(added);
        let extension = Extension::<T>::of(old, kept * row, length * row)?;
        let written = (length * row - extension.present) * size_of::<T>();
        let charge = direct.cx.budget.charge(written)?;
        let new = &new.as_slice::<f32>()?[(index * steps * row).min(new.len())..][..added * row];

        // SAFETY: the old stream has the kept rows, and the extension has room for all. Its memory
        // is zeros where nothing has been written.
        streams.push(unsafe {
            if let Some(old) = old.filter(|_| extension.present == 0) {
                let bytes = kept * row * size_of::<T>();
                copy_bytes(
                    &direct.call,
                    old.bytes().as_ptr(),
                    extension.start().cast(),
                    bytes,
                )?;
            }
            direct.call.for_ranges(new.len(), 2, |part, _| {
                let to = extension.start().add(kept * row + part.start);
                T::convert(
                    &new[part.clone()],
                    std::slice::from_raw_parts_mut(to, part.len()),
                );
            })?;
            extension.finish(&[length, heads, depth], charge)?
        });
    }
    Ok(streams)
}

/// Working memory is made of these, so that its parts can start on cache lines.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "it is used through pointers")] [f32; 16]);

/// Calls `work` with a call that has this scratch.
pub(super) fn with_scratch(
    direct: &DirectCall<'_>,
    scratch: Scratch,
    work: impl FnOnce(&Call<'_>) -> Result<()>,
) -> Result<()> {
    let scratch = scratch.aligned();
    let lines = scratch.total(direct.call.threads) / size_of::<CacheLine>();
    let mut memory = direct.cx.scratch(lines, |_| CacheLine::default())?;
    work(&Call {
        scratch,
        scratch_start: memory.as_mut_ptr().cast(),
        ..direct.call
    })
}

impl CachedProblem<'_> {
    unsafe fn solve(&self, direct: &DirectCall<'_>) -> Result<()> {
        let has_whole_vectors =
            self.depth.is_multiple_of(MAX_LANES) && self.value_depth.is_multiple_of(MAX_LANES);
        let is_few = self.queries == 1 || self.heads / self.key_heads * self.queries < FEWEST_TILED;
        if is_few && has_whole_vectors {
            return grouped::run(self, direct);
        }
        (0..self.keys.len()).try_for_each(|stream| self.by_tiles(direct, stream))
    }

    /// The strides of the mask, with 0 where it is broadcast.
    fn mask_strides(mask: &Tensor) -> [usize; 4] {
        let shape = mask.shape();
        std::array::from_fn(|axis| {
            if shape[axis] == 1 {
                0
            } else {
                shape[axis + 1..].iter().product()
            }
        })
    }

    /// Where the mask has the element of a stream's first key, or null if there is no mask.
    pub fn mask_row(&self, stream: usize, head: usize, query: usize) -> *const f32 {
        let Some(mask) = self.mask else {
            return std::ptr::null();
        };
        let strides = Self::mask_strides(mask);
        let unused = mask.shape()[3] - self.keys[stream].shape()[0];
        let offset = stream * strides[0] + head * strides[1] + query * strides[2] + unused;
        mask.bytes().as_ptr().cast::<f32>().wrapping_add(offset)
    }

    unsafe fn by_tiles(&self, direct: &DirectCall<'_>, stream: usize) -> Result<()> {
        let Self {
            queries,
            heads,
            key_heads,
            depth,
            value_depth,
            ..
        } = *self;
        // Rows before the first query's window take no part.
        let length = self.keys[stream].shape()[0];
        let first = self.attention.visible(length - queries, length).start;
        let keys = length - first;
        let key = FloatRows::of(direct, &self.keys[stream], first)?;
        let value = FloatRows::of(direct, &self.values[stream], first)?;

        // The tiles take `[1, heads, positions, depth]`.
        let by_head = |depth: usize| ([1, heads, queries, depth], [0, depth, heads * depth, 1]);
        let (query_shape, query_strides) = by_head(depth);
        let (output_shape, output_strides) = by_head(value_depth);
        let (key_shape, key_strides) = ([1, key_heads, keys, depth], [0, depth, key.stride, 1]);
        let (value_shape, value_strides) = (
            [1, key_heads, keys, value_depth],
            [0, value_depth, value.stride, 1],
        );
        let mask_shape = [1, heads, queries, keys];
        let mask_strides = self.mask.map(Self::mask_strides);
        let mask_start = self.mask_row(stream, 0, 0).wrapping_add(first);
        let earlier = stream * queries * heads;
        let problem = AttentionProblem {
            query: Operand::of_floats(
                self.query.as_ptr().add(earlier * depth),
                &query_shape,
                &query_strides,
            ),
            key: Operand::of_floats(key.start, &key_shape, &key_strides),
            value: Operand::of_floats(value.start, &value_shape, &value_strides),
            mask: mask_strides
                .as_ref()
                .map(|strides| Operand::of_floats(mask_start, &mask_shape, strides)),
            output: Operand::of_floats(
                self.output.add(earlier * value_depth),
                &output_shape,
                &output_strides,
            ),
            heads,
            group: heads / key_heads,
            queries,
            keys,
            depth,
            value_depth,
            cached: Some((self.attention, self.sinks)),
        };
        let isa = direct.call.isa;
        let attention = Attention {
            isa,
            scale: self.attention.scale,
            nan_to_zero: self.attention.nan_to_zero,
            keeps_tiny: false,
        };
        let scratch = tiled::scratch(isa, &problem, direct.call.threads);
        with_scratch(direct, scratch, |call| {
            tiled::run(&attention, &problem, call)
        })
    }
}

/// The rows of a stream as the tiles like them: in place if they can be, and otherwise copied.
struct FloatRows {
    start: *const f32,
    stride: usize,
    _copy: Option<Tensor>,
}

impl FloatRows {
    fn of(direct: &DirectCall<'_>, stream: &Tensor, first: usize) -> Result<Self> {
        let row = stream.shape()[1] * stream.shape()[2];
        let floats = stream.as_slice::<f32>().ok();
        if let Some(floats) = floats.filter(|_| !row.is_multiple_of(ALIASING_ROW_LENGTH)) {
            return Ok(Self {
                start: floats[first * row..].as_ptr(),
                stride: row,
                _copy: None,
            });
        }
        let halves = stream.as_slice::<f16>().unwrap_or_default();
        let count = stream.shape()[0] - first;
        let stride = row + MAX_LANES;
        let mut copy = direct.cx.zeros(DType::F32, &[count, stride])?;
        let start = copy.as_mut_slice::<f32>()?.as_mut_ptr();
        // SAFETY: each piece writes its own rows of the copy.
        unsafe {
            direct.call.for_ranges(count, row, |rows, _| {
                for index in rows {
                    let to = std::slice::from_raw_parts_mut(start.add(index * stride), row);
                    let own = (first + index) * row..(first + index + 1) * row;
                    match floats {
                        Some(floats) => to.copy_from_slice(&floats[own]),
                        None => halves[own].convert_to_f32_slice(to),
                    }
                }
            })?;
        }
        Ok(Self {
            start,
            stride,
            _copy: Some(copy),
        })
    }
}
