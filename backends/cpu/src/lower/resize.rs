//! Resize, one axis at a time. For each position along the new axis, a table lists the old
//! elements that contribute to it (its *taps*) and their weights.

use tindra_backend::Result;
use tindra_ir::op::{Coordinates, Dims, Interpolation, Resize, ResizeTarget, resolve_axes};
use tindra_ir::{DType, Dim, Fact, ValueId};

use super::segment::{Lowered, Lowering};
use super::stages::known_elements;
use super::view::View;
use crate::kernels::convert::is_float;
use crate::kernels::resize::{ResizeAxis, ResizeTable, ScalesOrSizes};

/// The most positions in a table that is stored as a constant.
const LONGEST_CONSTANT_TABLE: usize = 1 << 16;

/// The number of taps along each axis, if the kernels can do this kind of resize.
fn taps_of(resize: &Resize, dtype: DType) -> Option<usize> {
    let has_plain_target = matches!(resize.target, ResizeTarget::Scales | ResizeTarget::Sizes);
    if !has_plain_target || matches!(resize.coordinates, Coordinates::CropAndResize(_)) {
        return None;
    }
    let can_interpolate = !resize.antialias && is_float(dtype);
    match resize.interpolation {
        Interpolation::Nearest(_) => Some(1),
        Interpolation::Linear if can_interpolate => Some(2),
        Interpolation::Cubic(_) if can_interpolate => Some(4),
        _ => None,
    }
}

/// The operand that holds the scales or sizes, if it is a constant or follows from sizes.
fn target_of(fact: &Fact) -> Option<ScalesOrSizes> {
    if let Some(tensor) = fact.tensor() {
        return Some(ScalesOrSizes::Fixed(tensor.clone()));
    }
    let sizes = known_elements(fact)?;
    Some(ScalesOrSizes::Sizes(Dims::vector(&sizes)))
}

/// The axes whose scale is given and is not 1. A scale near 1 moves elements, though it may keep
/// their number.
fn scaled_axes(resize: &Resize, scales_or_sizes: &Fact, rank: usize) -> Result<Vec<usize>> {
    let listed = if resize.axes.is_empty() {
        (0..rank).collect()
    } else {
        resolve_axes(&resize.axes, rank)?
    };
    let mut scaled = Vec::new();
    if resize.target == ResizeTarget::Scales
        && let Some(scales) = scales_or_sizes.tensor()
    {
        for (axis, scale) in listed.into_iter().zip(scales.to_floats()?) {
            if scale != 1.0 {
                scaled.push(axis);
            }
        }
    }
    Ok(scaled)
}

impl Lowering<'_, '_> {
    pub fn lower_resize(
        &mut self,
        resize: &Resize,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        let &[x, scales_or_sizes, ..] = operands else {
            return Ok(false);
        };
        let scales_or_sizes = self.graph.fact(scales_or_sizes);
        let Some(taps) = taps_of(resize, self.graph.fact(result).dtype()) else {
            return Ok(false);
        };
        let Some(target) = target_of(scales_or_sizes) else {
            return Ok(false);
        };
        let old_shape = self.shape(x);
        let new_shape = self.shape(result);
        let scaled = scaled_axes(resize, scales_or_sizes, old_shape.len())?;
        let mut view = self.view(x)?;

        // Axes that shrink go first, to leave less work. Otherwise inner axes go first, while there
        // are few rows. The outer ones then move long runs.
        let mut axes = self.order_of(&view);
        axes.reverse();
        axes.retain(|&axis| old_shape[axis] != new_shape[axis] || scaled.contains(&axis));
        axes.sort_by_key(|&axis| !new_shape[axis].is_below(&old_shape[axis]));

        for axis in axes {
            let table = ResizeTable {
                resize: resize.clone(),
                shape: old_shape.to_vec(),
                target: target.clone(),
                axis,
                taps,
            };
            let [indices, weights] = self.table_views(table, &new_shape[axis])?;
            view = if taps == 1 {
                self.gather_along(&view, axis, indices.permute(&[0]))?
            } else {
                let tables = vec![indices, weights];
                self.resample_along(&view, DType::F32, axis, tables, "Resize", ResizeAxis)?
            };
        }
        self.define(result, view)
    }

    /// A table's indices and weights, both `[positions, taps]`. They are constants if the axis has
    /// fixed sizes, and otherwise a step computes them for each request.
    fn table_views(&mut self, table: ResizeTable, positions: &Dim) -> Result<[View; 2]> {
        let shape = [positions.clone(), table.taps.into()];
        if table.shape[table.axis].size().is_some()
            && let Some(count) = positions.size()
            && count <= LONGEST_CONSTANT_TABLE
        {
            let mut indices = vec![0; count * table.taps];
            let mut weights = vec![0.0; count * table.taps];
            // One axis's table does not depend on the sizes of the others, so any will do.
            let sizes = &self.compiler.stages.typical;
            if table.fill(sizes, &mut indices, &mut weights).is_ok() {
                let views = [self.new_constant(&indices)?, self.new_constant(&weights)?];
                return Ok(views.map(|view| view.reshape(&shape).expect("it is dense")));
            }
        }
        let views = [DType::I64, DType::F32].map(|dtype| self.new_buffer(dtype, &shape, &[0, 1]));
        self.emit_with_outputs("ResizeTable", table, Vec::new(), views.to_vec());
        Ok(views)
    }
}
