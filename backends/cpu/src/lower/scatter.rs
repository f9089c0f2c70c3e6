//! ScatterElements, ScatterND and GatherElements.

use tindra_ir::op::{BinaryOp, resolve_axis};
use tindra_ir::{DType, Dim, ValueId};

use super::scalars::number_type;
use super::segment::{Lowered, Lowering};
use super::view::{View, position_in, row_major};
use crate::kernels::MAX_RANK;
use crate::kernels::gather::GatherElements;
use crate::kernels::scatter::{Combine, ScatterElements, ScatterNd, combiner};

impl Lowering<'_, '_> {
    pub fn lower_gather_elements(
        &mut self,
        axis: i64,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        let &[x, indices] = operands else {
            return Ok(false);
        };
        let x = self.view(x)?;
        let indices = self.index_view(indices)?;
        let axis = resolve_axis(axis, x.rank())?;
        self.expect_within(&indices.shape, &x.shape, axis);

        let mut lines = View {
            shape: indices.shape.clone(),
            ..x.clone()
        };
        lines.strides[axis] = 0.into();

        let output = self.new_buffer(x.dtype, &indices.shape, &row_major(x.rank()));
        let inputs = vec![x, lines, indices];
        self.emit(
            "GatherElements",
            GatherElements { axis },
            inputs,
            output.clone(),
        );
        self.define_checked(result, output)
    }

    /// Has each request check that the indices are no larger than the data, but along `axis`.
    fn expect_within(&mut self, indices: &[Dim], data: &[Dim], axis: usize) {
        for other in (0..data.len()).filter(|&other| other != axis) {
            self.expect_equal(&indices[other], &indices[other].lesser(&data[other]));
        }
    }

    /// The type in which a scatter's elements are updated, and the function that does it.
    fn updating(&self, combine: Option<BinaryOp>, x: &View) -> Option<(DType, Combine)> {
        let dtype = match combine {
            // The data may be far larger than the updates, so it keeps its type if it can.
            None => x.dtype,
            Some(_) if matches!(x.dtype, DType::I32 | DType::F16) => x.dtype,
            // Converting each sum back to a bool would take a step of its own.
            Some(_) if x.dtype == DType::Bool => return None,
            Some(_) => number_type(x.dtype)?,
        };
        Some((dtype, combiner(combine, dtype)?))
    }

    pub fn lower_scatter_elements(
        &mut self,
        axis: i64,
        combine: Option<BinaryOp>,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        let &[x, indices, updates] = operands else {
            return Ok(false);
        };
        let x = self.view(x)?;
        let updates = self.view(updates)?;
        let rank = x.rank();
        let Some((dtype, combine)) = self.updating(combine, &x) else {
            return Ok(false);
        };
        let indices = self.index_view(indices)?;
        let axis = resolve_axis(axis, rank)?;
        self.expect_within(&indices.shape, &x.shape, axis);
        self.expect_shape(&updates.shape, &indices.shape);

        let x = self.fit_or_copy(&x, dtype, |view| view.is_row_major().then(|| view.clone()))?;
        let updates = self.fit_or_copy(&updates, dtype, |view| Some(view.clone()))?;
        let output = self.new_buffer(dtype, &x.shape, &row_major(rank));

        // The kernel's columns are the last axis, or a new one if the indices count along that.
        let mut order = row_major(rank);
        if axis + 1 < rank {
            order.remove(axis);
            order.insert(rank - 2, axis);
        }
        let kernel_rank = position_in(&order, axis) + 2;
        if kernel_rank > MAX_RANK {
            return Ok(false);
        }
        let arranged = |view: &View| view.permute(&order).with_rank(rank, kernel_rank);
        let inputs = [&x, &indices, &updates].map(arranged).to_vec();
        self.emit(
            "ScatterElements",
            ScatterElements(combine),
            inputs,
            arranged(&output),
        );
        self.draft.allow_updating();
        self.define_updated(result, &output)
    }

    pub fn lower_scatter_nd(
        &mut self,
        combine: Option<BinaryOp>,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        let &[x, indices, updates] = operands else {
            return Ok(false);
        };
        let x = self.view(x)?;
        let updates = self.view(updates)?;
        let Some((dtype, combine)) = self.updating(combine, &x) else {
            return Ok(false);
        };
        // The indices' last axis holds a coordinate for each axis of `x` that is indexed.
        let indices = self.row_major_view(indices, DType::I64)?;
        let last = indices.rank() - 1;
        let Some(indexed_axes) = indices.shape[last].size() else {
            return Ok(false);
        };
        let wanted = [&indices.shape[..last], &x.shape[indexed_axes..]].concat();
        self.expect_shape(&updates.shape, &wanted);

        let cuts: Vec<usize> = (1..=indexed_axes).collect();
        let by_slice = |view: &View| view.is_row_major().then(|| view.merge(&cuts))?;
        let output = self.new_buffer(dtype, &x.shape, &row_major(x.rank()));
        let inputs = vec![
            self.fit_or_copy(&x, dtype, by_slice)?,
            indices.merge(&[last]).expect("it is row-major"),
            self.fit_or_copy(&updates, dtype, |view| view.merge(&[last]))?,
        ];
        self.emit(
            "ScatterND",
            ScatterNd(combine),
            inputs,
            by_slice(&output).expect("it is dense"),
        );
        self.draft.allow_updating();
        self.define_updated(result, &output)
    }

    /// A 16-bit float that was only moved stays one, so that a loop can update it in place.
    fn define_updated(&mut self, result: ValueId, output: &View) -> Lowered {
        if output.dtype == self.graph.fact(result).dtype() {
            return self.define(result, output.clone());
        }
        self.define_converted(result, output)
    }
}
