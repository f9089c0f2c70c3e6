//! Resize, one axis at a time. For each position along the new axis, a table lists the old
//! elements that contribute to it (its *taps*) and their weights.

use tindra_backend::Result;
use tindra_ir::op::{
    Coordinates, Dims, Interpolation, Resize, ResizeTarget, UnaryOp, resolve_axes,
};
use tindra_ir::{DType, Dim, Fact, ValueId};

use super::segment::{Lowered, Lowering};
use super::stages::known_elements;
use super::view::View;
use crate::kernels::convert::is_float;
use crate::kernels::formula::{Formula, Slot};
use crate::kernels::function::Function;
use crate::kernels::resize::{ResizeAxis, ResizeTable, ScalesOrSizes};

/// The most taps in a table that is stored as a constant.
const LONGEST_CONSTANT_TABLE: usize = 1 << 17;

/// The number of taps along an axis that does not shrink, if the kernels can do this kind of
/// resize.
fn taps_of(resize: &Resize, dtype: DType) -> Option<usize> {
    if matches!(resize.coordinates, Coordinates::CropAndResize(_)) {
        return None;
    }
    let can_interpolate = is_float(dtype) || matches!(dtype, DType::U8 | DType::I8);
    match resize.interpolation {
        Interpolation::Nearest(_) => Some(1),
        Interpolation::Linear if can_interpolate => Some(2),
        Interpolation::Cubic(_) if can_interpolate => Some(4),
        _ => None,
    }
}

/// The most taps of an antialiasing filter, which widens by as much as the axis shrinks.
fn widened_taps(resize: &Resize, taps: usize, old_size: &Dim, new_size: &Dim) -> Dim {
    // A size that was rounded to the nearest may be up to twice what the scale gives.
    let is_rounded = !matches!(resize.target, ResizeTarget::Scales | ResizeTarget::Sizes);
    let reach = old_size * taps * (1 + usize::from(is_rounded));
    reach
        .div_floor(&new_size.greater(&1.into()))
        .greater(&taps.into())
        + 2
}

/// The operand that holds the scales or sizes, if it is a constant or follows from sizes.
fn target_of(fact: &Fact) -> Option<ScalesOrSizes> {
    if let Some(tensor) = fact.tensor() {
        return Some(ScalesOrSizes::Fixed(tensor.clone()));
    }
    let sizes = known_elements(fact)?;
    Some(ScalesOrSizes::Sizes(Dims::vector(&sizes)))
}

/// The axes whose scale may not be 1, whatever their new size. A scale near 1 moves elements,
/// though it may keep their number.
fn scaled_axes(resize: &Resize, scales_or_sizes: &Fact, rank: usize) -> Result<Vec<usize>> {
    let listed = if resize.axes.is_empty() {
        (0..rank).collect()
    } else {
        resolve_axes(&resize.axes, rank)?
    };
    if !matches!(resize.target, ResizeTarget::Scales | ResizeTarget::Sizes) {
        return Ok(listed);
    }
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

        // Axes that shrink go first, to leave less work. An outer axis is the faster to resize,
        // since it moves long runs. So that gets the larger image: the first of those that shrink,
        // and the last of those that grow.
        let antialiases = resize.antialias && taps > 1;
        let mut axes = self.order_of(&view);
        axes.retain(|&axis| old_shape[axis] != new_shape[axis] || scaled.contains(&axis));
        let (shrinking, growing): (Vec<usize>, Vec<usize>) = axes.into_iter().partition(|&axis| {
            let grows = old_shape[axis].is_below(&new_shape[axis]);
            new_shape[axis].is_below(&old_shape[axis]) || (antialiases && !grows)
        });

        for axis in shrinking.into_iter().chain(growing.into_iter().rev()) {
            let table = ResizeTable {
                resize: resize.clone(),
                shape: old_shape.to_vec(),
                target: target.clone(),
                axis,
            };
            let room = if antialiases {
                widened_taps(resize, taps, &old_shape[axis], &new_shape[axis])
            } else {
                taps.into()
            };
            let [indices, weights] = self.table_views(table, [new_shape[axis].clone(), room])?;
            view = if taps == 1 {
                self.gather_along(&view, axis, indices.permute(&[0]))?
            } else {
                let tables = vec![indices, weights];
                self.resample_along(
                    &view,
                    DType::F32,
                    (axis, &new_shape[axis]),
                    tables,
                    "Resize",
                    ResizeAxis,
                )?
            };
        }
        // Integers were blended as floats.
        let dtype = self.stored_dtype(result);
        if !dtype.is_float() && view.dtype != dtype {
            let mut formula = Formula::default();
            formula.push(Function::Unary(UnaryOp::Round), &[Slot::Input(0)]);
            self.emit_formula("Round", formula, vec![view], result, dtype)?;
            return Ok(true);
        }
        self.define(result, view)
    }

    /// A table's indices and weights, both `[positions, taps]`. They are constants if the axis has
    /// fixed sizes, and otherwise a step computes them for each request.
    fn table_views(&mut self, table: ResizeTable, shape: [Dim; 2]) -> Result<[View; 2]> {
        if table.shape[table.axis].size().is_some()
            && let [Some(count), Some(taps)] = shape.each_ref().map(Dim::size)
            && count.saturating_mul(taps) <= LONGEST_CONSTANT_TABLE
        {
            let mut indices = vec![0; count * taps];
            let mut weights = vec![0.0; count * taps];
            // One axis's table does not depend on the sizes of the others, so any will do.
            let sizes = &self.compiler.stages.typical;
            if let Ok(along) = table.along(sizes, count)
                && table
                    .fill(along.as_ref(), 0..count, &mut indices, &mut weights)
                    .is_ok()
            {
                let views = [self.new_constant(&indices)?, self.new_constant(&weights)?];
                return Ok(views.map(|view| view.reshape(&shape).expect("it is dense")));
            }
        }
        let views = [DType::I64, DType::F32].map(|dtype| self.new_buffer(dtype, &shape, &[0, 1]));
        self.emit_with_outputs("ResizeTable", table, Vec::new(), views.to_vec());
        Ok(views)
    }
}
