//! Gather and GatherND, and the gathers that other operators are made of.

use tindra_backend::Result;
use tindra_ir::op::resolve_axis;
use tindra_ir::{DType, Dim, NodeId, ValueId};

use super::constants::constant_shape;
use super::gemm::{transposes_b, weight_matrix};
use super::segment::{Lowered, Lowering};
use super::view::{View, position_in, row_major};
use crate::kernels::Kernel;
use crate::kernels::blocked::GatherBlocked;
use crate::kernels::convert::is_float;
use crate::kernels::gather::{Gather, GatherColumns, GatherNd};
use crate::kernels::generate::{Elements, Generate};

impl Lowering<'_, '_> {
    pub fn lower_gather(&mut self, axis: i64, operands: &[ValueId], result: ValueId) -> Lowered {
        let &[x, indices] = operands else {
            return Ok(false);
        };
        let axis = resolve_axis(axis, self.shape(x).len())?;
        let blocked = if axis == 0 {
            self.blocked_weights(x, true)?
        } else {
            None
        };
        let picked = if let Some(weights) = blocked {
            self.gather_columns(indices, weights.k_len, GatherBlocked(weights))?
        } else if let Some(index) = self.only_index(indices, &self.shape(x)[axis]) {
            self.view(x)?.slice(axis, &index.into(), &1.into())
        } else if axis == 0 && self.is_tied_embedding(x) {
            self.gather_from_packed(x, indices)?
        } else {
            let view = self.view(x)?;
            let indices = self.index_vector(indices)?;
            self.gather_along(&view, axis, indices)?
        };
        // So far the indices were a vector, but the result has their own axes.
        let shape = self.shape(result);
        let reshaped = self.fit_or_copy(&picked, picked.dtype, |view| view.reshape(shape))?;
        self.define(result, reshaped)
    }

    /// The index, if there is just one and it is known to lie within an axis of this size.
    fn only_index(&self, indices: ValueId, size: &Dim) -> Option<usize> {
        let [index] = self.graph.fact(indices).ints()?[..] else {
            return None;
        };
        // A negative index counts from the end, as a negative axis does.
        resolve_axis(index, size.size()?).ok()
    }

    /// Whether a table of embeddings is also the weights of a GEMM, as in many language models.
    fn is_tied_embedding(&self, table: ValueId) -> bool {
        let graph = self.graph;
        let is_matrix = constant_shape(graph, self.compiler.stages, table)
            .is_some_and(|shape| shape.len() == 2 && !shape.contains(&0));
        let takes_as_weights =
            |&node: &NodeId| transposes_b(graph.op(node)) && graph.operands(node)[1] == table;
        is_matrix
            && is_float(graph.fact(table).dtype())
            && graph.readers(table).iter().any(takes_as_weights)
    }

    /// Looks up a tied embedding in the GEMM's packed weights, so that it is stored only once. The
    /// table's rows are the columns there.
    fn gather_from_packed(&mut self, table: ValueId, indices: ValueId) -> Result<View> {
        let matrix = weight_matrix(self.shape(table), true);
        let weights = self.compiler.constants.weights(self.graph, table, matrix)?;
        self.gather_columns(indices, weights.k_len, GatherColumns(weights))
    }

    /// Emits a kernel that looks up columns of this length in packed weights.
    fn gather_columns(
        &mut self,
        indices: ValueId,
        length: usize,
        kernel: impl Kernel,
    ) -> Result<View> {
        let indices = self.index_vector(indices)?;
        let shape = [indices.shape[0].clone(), length.into()];
        let output = self.new_buffer(DType::F32, &shape, &[0, 1]);
        self.emit("Gather", kernel, vec![indices], output.clone());
        Ok(output)
    }

    /// Indices of any shape, as one contiguous vector.
    fn index_vector(&mut self, indices: ValueId) -> Result<View> {
        Ok(self
            .row_major_view(indices, DType::I64)?
            .merge(&[])
            .expect("it is row-major"))
    }

    /// Emits a step that makes a vector of `count` indices from the request's sizes.
    pub fn generate_indices(&mut self, count: &Dim, elements: Elements) -> View {
        let dtype = DType::I64;
        let indices = self.new_buffer(dtype, std::slice::from_ref(count), &[0]);
        self.emit(
            "Indices",
            Generate { dtype, elements },
            Vec::new(),
            indices.clone(),
        );
        indices
    }

    /// The slices along `axis` at a vector of indices, laid out as `view` is.
    pub fn gather_along(&mut self, view: &View, axis: usize, indices: View) -> Result<View> {
        let count = indices.shape[0].clone();
        self.resample_along(
            view,
            view.dtype,
            (axis, &count),
            vec![indices],
            "Gather",
            Gather,
        )
    }

    /// Emits a kernel that replaces one axis of `view` by an axis of another size. The
    /// result has elements of `dtype`, and is laid out as `view` is.
    ///
    /// The kernel takes the view as `[outer, axis, inner]`, and then the tables.
    pub fn resample_along(
        &mut self,
        view: &View,
        dtype: DType,
        (axis, size): (usize, &Dim),
        tables: Vec<View>,
        name: &str,
        kernel: impl Kernel + 'static,
    ) -> Result<View> {
        let order = self.order_of(view);
        let position = position_in(&order, axis);
        let as_three_axes = |view: &View| view.merge(&[position, position + 1]);
        let mut shape = view.shape.clone();
        shape[axis] = size.clone();

        let mut inputs = vec![self.fit_or_copy(&view.permute(&order), dtype, as_three_axes)?];
        inputs.extend(tables);
        let output = self.new_buffer(dtype, &shape, &order);
        let target = as_three_axes(&output.permute(&order)).expect("it is dense");
        self.emit(name, kernel, inputs, target);
        Ok(output)
    }

    pub fn lower_gather_nd(
        &mut self,
        batch_dims: usize,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        let &[x, indices] = operands else {
            return Ok(false);
        };
        let x = self.view(x)?;
        let indices = self.row_major_view(indices, DType::I64)?;
        // The indices' last axis holds a coordinate for each axis of `x` that is indexed.
        let last = indices.rank() - 1;
        let Some(indexed_axes) = indices.shape[last].size() else {
            return Ok(false);
        };
        self.expect_shape(&x.shape[..batch_dims], &indices.shape[..batch_dims]);

        // The kernel takes `x` as `[batch, indexed axes…, slice]`, and the indices as
        // `[batch, picks, coordinates]`. It writes `[batch, picks, slice]`.
        let cuts: Vec<usize> = (batch_dims..=batch_dims + indexed_axes).collect();
        let x = self.fit_or_copy(&x, x.dtype, |view| view.merge(&cuts))?;
        let shape = self.shape(result);
        let output = self.new_buffer(x.dtype, shape, &row_major(shape.len()));
        let by_pick = |view: &View| view.merge(&[batch_dims, last]).expect("it is row-major");
        self.emit(
            "GatherND",
            GatherNd,
            vec![x, by_pick(&indices)],
            by_pick(&output),
        );
        self.define(result, output)
    }
}
