//! Recognises weights that are quantized in blocks, so that they stay packed.

use std::sync::Arc;

use tindra_backend::Result;
use tindra_ir::op::{BinaryOp, resolve_axis};
use tindra_ir::{DType, Graph, Op, Tensor, ValueId};

use super::constants::constant_shape;
use super::segment::Lowering;
use crate::kernels::blocked::{BlockedSource, BlockedWeights, SHALLOW_BLOCK, ZeroPoints};
use crate::kernels::convert::is_float;

/// The constants that block-quantized weights are made of. `K` names a constant.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct BlockedParts<K> {
    pub codes: K,
    pub scales: K,
    pub offsets: Offsets<K>,
    block: usize,
    is_by_column: bool,
}

/// What turns a code into the number that is scaled.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Offsets<K> {
    /// The type of the codes, and the byte of their one zero point.
    ZeroPoint(DType, u8),
    ZeroPoints(K),
    Levels(K),
}

impl<K> BlockedParts<K> {
    /// The same parts under other names, if all have one.
    pub fn renamed<N>(self, name: impl Fn(K) -> Option<N>) -> Option<BlockedParts<N>> {
        Some(BlockedParts {
            codes: name(self.codes)?,
            scales: name(self.scales)?,
            offsets: match self.offsets {
                Offsets::ZeroPoint(dtype, byte) => Offsets::ZeroPoint(dtype, byte),
                Offsets::ZeroPoints(all) => Offsets::ZeroPoints(name(all)?),
                Offsets::Levels(levels) => Offsets::Levels(name(levels)?),
            },
            block: self.block,
            is_by_column: self.is_by_column,
        })
    }
}

/// The table and the codes, if the value is `levels[codes]` for codes of four bits.
pub fn as_levels(graph: &Graph, value: ValueId) -> Option<[ValueId; 2]> {
    let (Op::Gather { axis: 0 }, &[levels, indices]) = graph.definition(value)? else {
        return None;
    };
    let (Op::Cast(_), &[codes]) = graph.definition(indices)? else {
        return None;
    };
    let is_table = matches!(graph.fact(levels).shape()?, [length] if length.is(16));
    (is_table && graph.fact(codes).dtype() == DType::U4).then_some([levels, codes])
}

/// The table, the codes and the scales, if the value is `levels[codes] * scales` of the shape
/// `[columns, blocks, block]`.
pub fn as_scaled_levels(graph: &Graph, value: ValueId) -> Option<[ValueId; 3]> {
    let (Op::Binary(BinaryOp::Mul), &[looked_up, scales]) = graph.definition(value)? else {
        return None;
    };
    let [levels, codes] = as_levels(graph, looked_up)?;
    let [columns, blocks, _] = graph.fact(codes).shape()? else {
        return None;
    };
    let has_scale_for_each =
        graph.fact(scales).shape()? == [columns.clone(), blocks.clone(), 1.into()];
    has_scale_for_each.then_some([levels, codes, scales])
}

impl Lowering<'_, '_> {
    /// The packed form of a constant matrix, if it is quantized in blocks along K. It is
    /// `[columns, K]` if `is_by_column`, and otherwise `[K, columns]`.
    pub fn blocked_weights(
        &mut self,
        value: ValueId,
        is_by_column: bool,
    ) -> Result<Option<Arc<BlockedWeights>>> {
        let graph = self.graph;
        let Some(&[outer, inner]) = constant_shape(graph, self.compiler.stages, value).as_deref()
        else {
            return Ok(None);
        };
        let (columns, k_len) = if is_by_column {
            (outer, inner)
        } else {
            (inner, outer)
        };
        let Some(parts) = self.blocked_parts(value, is_by_column, columns)? else {
            return Ok(None);
        };
        let is_whole = |length: usize| length > 0 && length.is_multiple_of(SHALLOW_BLOCK);
        let scales = self.fixed_shape(parts.scales).iter().product::<usize>();
        if columns == 0
            || !is_whole(k_len)
            || !is_whole(parts.block)
            || scales != columns * k_len.div_ceil(parts.block)
        {
            return Ok(None);
        }

        let packed = self
            .compiler
            .constants
            .blocked_weights(graph, parts, |constants| {
                let mut levels = None;
                let zero_points = match parts.offsets {
                    Offsets::ZeroPoint(dtype, byte) => {
                        ZeroPoints::One(Tensor::from_bytes(dtype, &[], &[byte])?)
                    }
                    Offsets::ZeroPoints(all) => {
                        ZeroPoints::ForEachBlock(constants.get(graph, all)?.load()?)
                    }
                    Offsets::Levels(table) => {
                        levels = constants.floats(graph, table)?.try_into().ok();
                        ZeroPoints::None
                    }
                };
                Ok(BlockedSource {
                    codes: constants.get(graph, parts.codes)?,
                    scales: constants.get(graph, parts.scales)?,
                    zero_points,
                    levels,
                    k_len,
                    columns,
                    block: parts.block,
                    is_by_column,
                })
            })?;
        Ok(Some(packed))
    }

    fn blocked_parts(
        &mut self,
        mut value: ValueId,
        is_by_column: bool,
        columns: usize,
    ) -> Result<Option<BlockedParts<ValueId>>> {
        let graph = self.graph;
        // Weights are computed with as `f32`, whatever floats they pass through.
        while let Some((Op::Cast(cast), &[x])) = graph.definition(value)
            && is_float(cast.to)
        {
            value = x;
        }
        if !is_float(graph.fact(value).dtype()) {
            return Ok(None);
        }
        Ok(match graph.definition(value) {
            Some((Op::Dequantize(layout), &[codes, scales, zero_points])) => {
                let dtype = graph.fact(codes).dtype();
                let is_along_k = resolve_axis(layout.axis, 2) == Ok(usize::from(is_by_column));
                if layout.block == 0 || !is_along_k || !dtype.is_integer() || dtype.bits() > 8 {
                    return Ok(None);
                }
                let offsets = if self.shape(zero_points).iter().all(|size| size.is(1)) {
                    let zero_point = self.compiler.constants.get(graph, zero_points)?.load()?;
                    Offsets::ZeroPoint(dtype, zero_point.bytes()[0])
                } else {
                    Offsets::ZeroPoints(zero_points)
                };
                Some(BlockedParts {
                    codes,
                    scales,
                    offsets,
                    block: layout.block,
                    is_by_column,
                })
            }
            Some((Op::Reshape { .. }, &[blocks, _])) if is_by_column => {
                let found = as_scaled_levels(graph, blocks)
                    .filter(|_| self.fixed_shape(blocks)[0] == columns);
                found.map(|[levels, codes, scales]| BlockedParts {
                    codes,
                    scales,
                    offsets: Offsets::Levels(levels),
                    block: self.fixed_shape(codes)[2],
                    is_by_column,
                })
            }
            _ => None,
        })
    }
}
