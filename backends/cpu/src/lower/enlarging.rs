//! Pad, Tile and Resize, which make an axis longer from its own elements.

use tindra_backend::{Result, Step};
use tindra_ir::op::{
    Coordinates, Dims, Interpolation, PadMode, Resize, ResizeTarget, resolve_axes, resolve_pads,
};
use tindra_ir::{Bindings, DType, Dim, ValueId};

use super::segment::{Lowered, Lowering};
use super::stages::known_elements;
use super::view::View;
use crate::kernels::MAX_RANK;
use crate::kernels::convert::is_float;
use crate::kernels::generate::Elements;
use crate::kernels::resize::{ResizeAxis, ResizeTable, ScalesOrSizes};

impl Lowering<'_, '_> {
    pub fn lower_pad(&mut self, mode: PadMode, operands: &[ValueId], result: ValueId) -> Lowered {
        let (graph, zero) = (self.graph, Dim::from(0));
        let pads = resolve_pads(
            self.shape(result).len(),
            graph.fact(operands[1]),
            operands.get(3).map(|&axes| graph.fact(axes)),
        )?;
        let is_known = |pads: &Vec<(Dim, Dim)>| {
            !pads
                .iter()
                .any(|(before, after)| before.is_unknown() || after.is_unknown())
        };
        let is_usual = matches!(
            mode,
            PadMode::Constant | PadMode::Edge | PadMode::Reflect | PadMode::Wrap
        );
        let Some(pads) = pads.filter(|pads| is_usual && is_known(pads)) else {
            return Ok(false);
        };

        let (mut view, mut margins) = (self.view(operands[0])?, Vec::new());
        for (axis, (before, after)) in pads.iter().enumerate() {
            let [cut_before, cut_after] = [before, after].map(|pad| (pad * -1).greater(&zero));
            let mut kept = &view.shape[axis] - &cut_before - cut_after;
            let (mut before, mut after) = (before.greater(&zero), after.greater(&zero));
            // A shift by more than the axis's length cuts into the margin at its other end.
            let is_cut = pads[axis].0.is_below(&zero) || pads[axis].1.is_below(&zero);
            if let Some(margin) = [&mut before, &mut after]
                .into_iter()
                .find(|margin| is_cut && zero.is_below(margin))
            {
                let clamped = kept.greater(&zero);
                (*margin, kept) = (&*margin + (&kept - &clamped), clamped);
            }
            view = view.slice(axis, &cut_before, &kept);
            margins.push((before, after));
        }
        if mode == PadMode::Constant {
            let (filler, order) = (self.view(operands[2])?, self.order_of(&view));
            self.expect_equal(&filler.count(), &1.into());
            view = self.padded(&view, &margins, &filler, &order);
        } else {
            for (axis, (before, after)) in margins
                .into_iter()
                .enumerate()
                .filter(|(_, (before, after))| !(before.is(0) && after.is(0)))
            {
                let size = view.shape[axis].clone();
                let indices = self.generated(
                    &(&size + &before + after),
                    Elements::Padded { mode, size, before },
                );
                view = self.gathered(&view, axis, indices)?;
            }
        }
        self.define_as(result, view)
    }

    /// Defines a value by a view whose sizes are the same, though they may be written differently.
    pub fn define_as(&mut self, value: ValueId, view: View) -> Lowered {
        let shape = self.shape(value);
        view.shape
            .iter()
            .zip(shape)
            .for_each(|(own, wanted)| self.expect_equal(own, wanted));
        self.define(
            value,
            View {
                shape: shape.to_vec(),
                ..view
            },
        )
    }

    pub fn lower_tile(&mut self, operands: &[ValueId], result: ValueId) -> Lowered {
        let Some(repeats) = known_elements(self.graph.fact(operands[1])) else {
            return Ok(false);
        };
        let view = self.view(operands[0])?;
        let order = self.order_of(&view);
        let axes = order.iter().flat_map(|&axis| {
            [
                (repeats[axis].clone(), 0.into()),
                (view.shape[axis].clone(), view.strides[axis].clone()),
            ]
        });
        let (shape, strides): (Vec<Dim>, Vec<Dim>) = axes.filter(|(size, _)| !size.is(1)).unzip();
        if shape.len() > MAX_RANK {
            return Ok(false);
        }
        let (repeated, output) = (
            View {
                shape,
                strides,
                ..view
            },
            self.fresh(view.dtype, self.shape(result), &order),
        );
        self.copy(
            &repeated,
            &output
                .permute(&order)
                .reshape(&repeated.shape)
                .expect("it is dense"),
        );
        self.define(result, output)
    }

    pub fn lower_resize(
        &mut self,
        resize: &Resize,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        let (fact, own, shape) = (
            self.graph.fact(operands[1]),
            self.shape(operands[0]),
            self.shape(result),
        );
        let target = fact
            .tensor()
            .cloned()
            .map(ScalesOrSizes::Fixed)
            .or_else(|| Some(ScalesOrSizes::Sizes(Dims::vector(&known_elements(fact)?))));
        let taps = match resize.interpolation {
            Interpolation::Nearest(_) => 1,
            Interpolation::Linear => 2,
            Interpolation::Cubic(_) => 4,
            _ => return Ok(false),
        };
        let is_usual = matches!(resize.target, ResizeTarget::Scales | ResizeTarget::Sizes)
            && !matches!(resize.coordinates, Coordinates::CropAndResize(_))
            && (taps == 1 || (!resize.antialias && is_float(self.graph.fact(result).dtype())));
        let Some(target) = target.filter(|_| is_usual) else {
            return Ok(false);
        };

        // A scale near 1 moves elements though it keeps their number.
        let listed = if resize.axes.is_empty() {
            (0..own.len()).collect()
        } else {
            resolve_axes(&resize.axes, own.len())?
        };
        let scales = fact
            .tensor()
            .filter(|_| resize.target == ResizeTarget::Scales)
            .map(|scales| scales.to_floats())
            .transpose()?;
        let is_scaled = |axis: usize| {
            listed
                .iter()
                .zip(scales.iter().flatten())
                .any(|(&other, &scale)| other == axis && scale != 1.0)
        };
        let mut view = self.view(operands[0])?;
        // Inner axes go first, while there are few rows; the outer ones then move long runs.
        // Shrinking precedes all.
        let mut axes: Vec<usize> = self
            .order_of(&view)
            .into_iter()
            .rev()
            .filter(|&axis| own[axis] != shape[axis] || is_scaled(axis))
            .collect();
        axes.sort_by_key(|&axis| !shape[axis].is_below(&own[axis]));
        for axis in axes {
            let table = ResizeTable {
                resize: resize.clone(),
                shape: own.to_vec(),
                target: target.clone(),
                axis,
                taps,
            };
            let [indices, weights] = self.table(table, &shape[axis])?;
            view = match taps {
                1 => self.gathered(&view, axis, indices.permute(&[0]))?,
                _ => self.resampled(
                    &view,
                    DType::F32,
                    axis,
                    vec![indices, weights],
                    "Resize",
                    ResizeAxis,
                )?,
            };
        }
        self.define(result, view)
    }

    /// A table's indices and weights: constants if the sizes are, and otherwise the results of a
    /// step.
    fn table(&mut self, table: ResizeTable, positions: &Dim) -> Result<[View; 2]> {
        const LARGEST_CONSTANT: usize = 1 << 16;
        let (shape, taps) = ([positions.clone(), table.taps.into()], table.taps);
        let resized_are_fixed = table.shape[table.axis].size().is_some()
            && positions
                .size()
                .is_some_and(|count| count <= LARGEST_CONSTANT);
        if let Some(count) = positions.size().filter(|_| resized_are_fixed) {
            // One axis's table does not depend on the sizes of the others.
            let (mut indices, mut weights, typical): (_, _, &Bindings) = (
                vec![0; count * taps],
                vec![0.0; count * taps],
                &self.compiler.stages.typical,
            );
            if table.fill(typical, &mut indices, &mut weights).is_ok() {
                let views = [self.stored(&indices)?, self.stored(&weights)?];
                return Ok(views.map(|view| view.reshape(&shape).expect("it is dense")));
            }
        }
        let views = [DType::I64, DType::F32].map(|dtype| self.fresh(dtype, &shape, &[0, 1]));
        self.draft.push(
            Step::new("ResizeTable", self.label()),
            Box::new(table),
            Vec::new(),
            views.to_vec(),
        );
        Ok(views)
    }
}
