//! Operators that only move elements. Most of them become views, and emit no step.

use tindra_ir::op::{resolve_axis, resolve_slices};
use tindra_ir::{Dim, Op, ValueId};

use super::segment::{Lowered, Lowering};
use super::stages::known_elements;
use super::view::View;
use crate::kernels::generate::{Elements, Generate};

/// No axis that fits in memory is longer than this, so a larger step picks the same one element.
/// Limiting it keeps the stride from overflowing.
const LARGEST_SLICE_STEP: i64 = 1 << 40;

impl Lowering<'_, '_> {
    /// Whether the elements of all these values follow from sizes.
    fn are_known(&self, values: &[ValueId]) -> bool {
        values
            .iter()
            .all(|&value| known_elements(self.graph.fact(value)).is_some())
    }

    pub fn lower_range(&mut self, operands: &[ValueId], result: ValueId) -> Lowered {
        let &[start, _limit, step] = operands else {
            return Ok(false);
        };
        if !self.are_known(operands) {
            return Ok(false);
        }
        // The limit is implied by the result's length.
        let number = |value| {
            known_elements(self.graph.fact(value))
                .expect("it is known")
                .remove(0)
        };
        let elements = Elements::Range {
            start: number(start),
            step: number(step),
        };
        let dtype = self.graph.fact(result).dtype();
        let output = self.new_buffer(dtype, self.shape(result), &[0]);
        self.emit(
            "Range",
            Generate { dtype, elements },
            Vec::new(),
            output.clone(),
        );
        self.define(result, output)
    }

    /// Lowers any operator that keeps the elements in row-major order, and changes only the shape.
    pub fn lower_reshape(&mut self, operands: &[ValueId], result: ValueId) -> Lowered {
        let &[x, ref shape_or_axes @ ..] = operands else {
            return Ok(false);
        };
        if !self.are_known(shape_or_axes) {
            return Ok(false);
        }
        let view = self.view(x)?;
        let shape = self.shape(result);
        self.expect_equal(&view.count(), &shape.iter().product());
        if let Some((Op::Reshape { zero_copies: true }, _)) = self.graph.definition(result) {
            self.expect_no_copying_zero(&view.shape, shape_or_axes[0]);
        }
        let reshaped = self.fit_or_copy(&view, view.dtype, |view| view.reshape(shape))?;
        self.define(result, reshaped)
    }

    /// A size of 0 in a reshape's `target` stands for the operand's, which the result's type does
    /// not foresee. The signature checks the sizes that follow from the inputs, and this the rest.
    fn expect_no_copying_zero(&mut self, operand_shape: &[Dim], target: ValueId) {
        let target = self.graph.fact(target).elements().unwrap_or_default();
        for (size, own) in target.iter().zip(operand_shape) {
            if !size.follows_from_inputs() && size != own {
                let is_zero = (Dim::from(1) - size).greater(&0.into());
                let meant = size + own * is_zero;
                if !meant.is_unknown() {
                    self.expect_equal(size, &meant);
                }
            }
        }
    }

    /// Without `axes`, a transpose reverses them all.
    pub fn lower_transpose(&mut self, axes: &[usize], x: ValueId, result: ValueId) -> Lowered {
        let view = self.view(x)?;
        let reversed: Vec<usize> = (0..view.rank()).rev().collect();
        let axes = if axes.is_empty() { &reversed } else { axes };
        self.define(result, view.permute(axes))
    }

    /// An expanded axis gets a stride of 0.
    pub fn lower_expand(&mut self, operands: &[ValueId], result: ValueId) -> Lowered {
        let &[x, target] = operands else {
            return Ok(false);
        };
        let Some(target) = known_elements(self.graph.fact(target)) else {
            return Ok(false);
        };
        let shape = self.shape(result);
        let mut view = self.view(x)?.with_rank(0, shape.len());
        self.expect_broadcast(&target, shape);
        self.expect_broadcast(&view.shape, shape);
        for (axis, size) in shape.iter().enumerate() {
            if view.shape[axis] == *size {
                continue;
            }
            // Only a request may tell whether the old size is 1. So the stride is multiplied by
            // `clamp(old size - 1, 0, 1)`, which is 0 in that case and 1 for any longer axis.
            let is_long = (&view.shape[axis] - 1).lesser(&1.into()).greater(&0.into());
            view.strides[axis] = &view.strides[axis] * is_long;
            view.shape[axis] = size.clone();
        }
        self.define(result, view)
    }

    pub fn lower_slice(&mut self, operands: &[ValueId], result: ValueId) -> Lowered {
        let &[x, ref bounds @ ..] = operands else {
            return Ok(false);
        };
        let bounds: Vec<_> = bounds.iter().map(|&bound| self.graph.fact(bound)).collect();
        let Some(slices) = resolve_slices(self.shape(x), &bounds)? else {
            return Ok(false);
        };
        for slice in &slices {
            if slice.step.is_none() || slice.start.is_unknown() || slice.count.is_unknown() {
                return Ok(false);
            }
        }

        let mut view = self.view(x)?;
        for (axis, slice) in slices.iter().enumerate() {
            let step = slice.step.expect("all steps are known");
            if step > 0 {
                view = view.slice(axis, &slice.start, &slice.count);
                if !slice.count.is_at_most(&1.into()) {
                    view.strides[axis] = &view.strides[axis] * step.min(LARGEST_SLICE_STEP);
                }
            } else {
                // A stride cannot be negative, so going backward takes a gather.
                let elements = Elements::Range {
                    start: slice.start.clone(),
                    step: step.into(),
                };
                let indices = self.generate_indices(&slice.count, elements);
                view = self.gather_along(&view, axis, indices)?;
            }
        }
        self.define(result, view)
    }

    /// Copies into the result those operands that were not [allocated](Self::allocate) there.
    pub fn lower_concat(&mut self, axis: i64, operands: &[ValueId], result: ValueId) -> Lowered {
        let shape = self.shape(result);
        let axis = resolve_axis(axis, shape.len())?;

        // If the result has no room yet, it takes the layout of the first computed operand.
        let first_computed = operands.iter().find(|&&operand| !self.is_constant(operand));
        let main = self.view(*first_computed.unwrap_or(&operands[0]))?;
        let whole = self.allocate_concat(result, &self.order_of(&main), 0);

        let mut start = Dim::from(0);
        for &operand in operands {
            let view = self.view(operand)?;
            for other_axis in (0..shape.len()).filter(|&k| k != axis) {
                self.expect_equal(&view.shape[other_axis], &shape[other_axis]);
            }
            let place = whole.clone().slice(axis, &start, &view.shape[axis]);
            start = start + &view.shape[axis];

            // An operand that is listed twice is a part of the result, but in only one place.
            let is_in_place = self.draft.is_part_of(&view, &whole)
                && place
                    == View {
                        region: whole.region,
                        ..view.clone()
                    };
            if !is_in_place {
                let place = self.draft.part(place);
                self.copy(&view, &place);
            }
        }
        if shape[..axis].iter().all(|size| size.is(1)) {
            let first = self.view(operands[0])?;
            self.draft.allow_appending(&first, &whole);
        }
        Ok(true)
    }
}
