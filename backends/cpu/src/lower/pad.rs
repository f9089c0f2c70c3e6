//! Pad and Tile, which make axes longer with a filler or with their own elements.

use tindra_backend::Result;
use tindra_ir::op::{PadMode, resolve_pads};
use tindra_ir::{Dim, ValueId};

use super::layout::widened;
use super::segment::{Lowered, Lowering};
use super::stages::known_elements;
use super::view::View;
use crate::kernels::MAX_RANK;
use crate::kernels::generate::Elements;

/// Negative pads remove elements. This removes them from one axis of a view, and returns what is
/// left, with the margins that must still be added before and after it.
fn crop(view: View, axis: usize, pad_before: &Dim, pad_after: &Dim) -> (View, (Dim, Dim)) {
    let zero = Dim::from(0);
    let cut_before = (pad_before * -1).greater(&zero);
    let cut_after = (pad_after * -1).greater(&zero);
    let mut kept = &view.shape[axis] - &cut_before - cut_after;
    let mut before = pad_before.greater(&zero);
    let mut after = pad_after.greater(&zero);

    // A cut that is longer than the axis goes on into the margin at the other end.
    let is_cut = pad_before.is_below(&zero) || pad_after.is_below(&zero);
    let margin = [&mut before, &mut after]
        .into_iter()
        .find(|margin| zero.is_below(margin));
    if is_cut && let Some(margin) = margin {
        let clamped = kept.greater(&zero);
        *margin = &*margin + (&kept - &clamped);
        kept = clamped;
    }
    (view.slice(axis, &cut_before, &kept), (before, after))
}

impl Lowering<'_, '_> {
    pub fn lower_pad(&mut self, mode: PadMode, operands: &[ValueId], result: ValueId) -> Lowered {
        let graph = self.graph;
        let &[x, pads, value, ref axes @ ..] = operands else {
            return Ok(false);
        };
        let rank = self.shape(result).len();
        let axes = axes.first().map(|&axes| graph.fact(axes));
        let Some(pads) = resolve_pads(rank, graph.fact(pads), axes)? else {
            return Ok(false);
        };
        let has_kernel = matches!(
            mode,
            PadMode::Constant | PadMode::Edge | PadMode::Reflect | PadMode::Wrap
        );
        let is_unknown = |(before, after): &(Dim, Dim)| before.is_unknown() || after.is_unknown();
        if !has_kernel || pads.iter().any(is_unknown) {
            return Ok(false);
        }

        let mut view = self.view(x)?;
        let mut margins = Vec::new();
        for (axis, (before, after)) in pads.iter().enumerate() {
            let (cropped, margin) = crop(view, axis, before, after);
            view = cropped;
            margins.push(margin);
        }

        if mode == PadMode::Constant {
            let filler = self.view(value)?;
            self.expect_equal(&filler.count(), &1.into());
            view = self.padded(&view, &margins, &filler, &self.order_of(&view));
        } else {
            for (axis, (before, after)) in margins.iter().enumerate() {
                if !before.is(0) || !after.is(0) {
                    view = self.repeating_margins(&view, axis, mode, [before, after])?;
                }
            }
        }
        self.define_checked(result, view)
    }

    /// A copy of `view` with margins along one axis, which are gathered from its own elements.
    fn repeating_margins(
        &mut self,
        view: &View,
        axis: usize,
        mode: PadMode,
        [before, after]: [&Dim; 2],
    ) -> Result<View> {
        let size = view.shape[axis].clone();
        let mut shape = view.shape.clone();
        shape[axis] = &size + before + after;
        let whole = self.new_buffer(view.dtype, &shape, &self.order_of(view));

        for (start, count) in [(Dim::from(0), before), (before + &size, after)] {
            if count.is(0) {
                continue;
            }
            let elements = Elements::Padded {
                mode,
                size: size.clone(),
                before: before - &start,
            };
            let indices = self.generate_indices(count, elements);
            let margin = self.gather_along(view, axis, indices)?;
            let target = self.draft.part(whole.clone().slice(axis, &start, count));
            self.copy(&margin, &target);
        }
        let interior = self.draft.part(whole.clone().slice(axis, before, &size));
        self.copy(view, &interior);
        Ok(whole)
    }

    /// A copy of `view` with margins of `filler` before and after each axis, and the axes in
    /// `order`.
    pub fn padded(
        &mut self,
        view: &View,
        margins: &[(Dim, Dim)],
        filler: &View,
        order: &[usize],
    ) -> View {
        let sizes = view.shape.iter().zip(margins);
        let shape: Vec<Dim> = sizes
            .map(|(size, (before, after))| size + before + after)
            .collect();
        let whole = self.new_buffer(widened(view.dtype), &shape, order);

        // Fill the two margins of each axis in turn. What is still unwritten shrinks each time, so
        // that no corner is written twice.
        let filler = filler.first_element();
        let mut unwritten = whole.clone();
        for &axis in order {
            let (before, after) = &margins[axis];
            let end = before + &view.shape[axis];
            for (start, count) in [(Dim::from(0), before), (end, after)] {
                if !count.is(0) {
                    let margin = self
                        .draft
                        .part(unwritten.clone().slice(axis, &start, count));
                    self.copy(&filler, &margin);
                }
            }
            unwritten = unwritten.slice(axis, before, &view.shape[axis]);
        }
        let interior = self.draft.part(unwritten);
        self.copy(view, &interior);
        whole
    }

    /// Tile is one copy, from a view that has an axis of stride 0 before each of the input's.
    pub fn lower_tile(&mut self, operands: &[ValueId], result: ValueId) -> Lowered {
        let &[x, repeats] = operands else {
            return Ok(false);
        };
        let Some(repeats) = known_elements(self.graph.fact(repeats)) else {
            return Ok(false);
        };
        let view = self.view(x)?;
        let order = self.order_of(&view);

        let mut shape = Vec::new();
        let mut strides = Vec::new();
        for &axis in &order {
            if !repeats[axis].is(1) {
                shape.push(repeats[axis].clone());
                strides.push(Dim::from(0));
            }
            if !view.shape[axis].is(1) {
                shape.push(view.shape[axis].clone());
                strides.push(view.strides[axis].clone());
            }
        }
        if shape.len() > MAX_RANK {
            return Ok(false);
        }

        let source = View {
            shape,
            strides,
            ..view
        };
        let output = self.new_buffer(source.dtype, self.shape(result), &order);
        let target = output
            .permute(&order)
            .reshape(&source.shape)
            .expect("it is dense");
        self.copy(&source, &target);
        self.define(result, output)
    }
}
