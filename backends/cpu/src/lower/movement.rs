//! Operators that only move elements. Most of them become views.

use tindra_backend::Result;
use tindra_ir::op::{resolve_axis, resolve_slices};
use tindra_ir::{DType, Dim, Op, ValueId};

use super::constants::constant_shape;
use super::product::right_side;
use super::segment::{Lowered, Lowering};
use super::stages::known_elements;
use super::view::{View, row_major};
use crate::kernels::Kernel;
use crate::kernels::convert::is_float;
use crate::kernels::gather::{Gather, GatherColumns, GatherNd};
use crate::kernels::generate::{Elements, Generate};

impl Lowering<'_, '_> {
    fn are_known(&self, values: &[ValueId]) -> bool {
        values
            .iter()
            .all(|&value| known_elements(self.graph.fact(value)).is_some())
    }

    pub fn lower_range(&mut self, operands: &[ValueId], result: ValueId) -> Lowered {
        if !self.are_known(operands) {
            return Ok(false);
        }
        let [start, step] = [0, 2].map(|k| {
            known_elements(self.graph.fact(operands[k]))
                .expect("as above")
                .remove(0)
        });
        let dtype = self.graph.fact(result).dtype();
        let output = self.fresh(dtype, self.shape(result), &[0]);
        self.emit(
            "Range",
            Generate {
                dtype,
                elements: Elements::Range { start, step },
            },
            Vec::new(),
            output.clone(),
        );
        self.define(result, output)
    }

    pub fn lower_reshape(&mut self, operands: &[ValueId], result: ValueId) -> Lowered {
        if !self.are_known(&operands[1..]) {
            return Ok(false);
        }
        let (view, shape) = (self.view(operands[0])?, self.shape(result));
        self.expect_equal(&view.count(), &shape.iter().product());
        let reshaped = self.fitted(&view, view.dtype, |view| view.reshape(shape))?;
        self.define(result, reshaped)
    }

    pub fn lower_transpose(&mut self, axes: &[usize], input: ValueId, result: ValueId) -> Lowered {
        let view = self.view(input)?;
        let reversed: Vec<usize> = (0..view.rank()).rev().collect();
        self.define(
            result,
            view.permute(if axes.is_empty() { &reversed } else { axes }),
        )
    }

    pub fn lower_expand(&mut self, operands: &[ValueId], result: ValueId) -> Lowered {
        let Some(target) = known_elements(self.graph.fact(operands[1])) else {
            return Ok(false);
        };
        let shape = self.shape(result);
        let mut view = self.view(operands[0])?.with_rank(0, shape.len());
        self.expect_broadcast(&target, shape);
        self.expect_broadcast(&view.shape, shape);
        for (axis, size) in shape
            .iter()
            .enumerate()
            .filter(|(axis, size)| view.shape[*axis] != **size)
            .collect::<Vec<_>>()
        {
            // The stride vanishes just where the size is 1.
            let is_long = (&view.shape[axis] - 1).lesser(&1.into()).greater(&0.into());
            (view.strides[axis], view.shape[axis]) = (&view.strides[axis] * is_long, size.clone());
        }
        self.define(result, view)
    }

    pub fn lower_slice(&mut self, operands: &[ValueId], result: ValueId) -> Lowered {
        let bounds: Vec<_> = operands[1..]
            .iter()
            .map(|&bound| self.graph.fact(bound))
            .collect();
        let Some(slices) = resolve_slices(self.shape(operands[0]), &bounds)? else {
            return Ok(false);
        };
        if slices.iter().any(|slice| {
            slice.step.is_none() || slice.start.is_unknown() || slice.count.is_unknown()
        }) {
            return Ok(false);
        }
        let mut view = self.view(operands[0])?;
        for (axis, slice) in slices.iter().enumerate() {
            match slice.step.expect("as above") {
                step @ 1.. => {
                    view = view.slice(axis, &slice.start, &slice.count);
                    if !slice.count.is_at_most(&1.into()) {
                        view.strides[axis] = &view.strides[axis] * step.min(1 << 40);
                    }
                }
                step => {
                    let indices = self.generated(
                        &slice.count,
                        Elements::Range {
                            start: slice.start.clone(),
                            step: step.into(),
                        },
                    );
                    view = self.gathered(&view, axis, indices)?;
                }
            }
        }
        self.define(result, view)
    }

    pub fn lower_concat(&mut self, axis: i64, operands: &[ValueId], result: ValueId) -> Lowered {
        let shape = self.shape(result);
        let (axis, first) = (
            resolve_axis(axis, shape.len())?,
            operands.iter().find(|&&x| !self.is_constant(x)),
        );
        let main = self.view(*first.unwrap_or(&operands[0]))?;
        let whole = self.concat_home(result, &self.order_of(&main), 0);
        let mut start = Dim::from(0);
        for &operand in operands {
            let view = self.view(operand)?;
            (0..shape.len())
                .filter(|&k| k != axis)
                .for_each(|k| self.expect_equal(&view.shape[k], &shape[k]));
            let place = whole.clone().slice(axis, &start, &view.shape[axis]);
            start = start + &view.shape[axis];
            if !self.draft.is_part_of(&view, &whole)
                || (View {
                    region: whole.region,
                    ..view.clone()
                }) != place
            {
                let place = self.draft.part(place);
                self.copy(&view, &place);
            }
        }
        Ok(true)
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
        let shape: Vec<Dim> = view
            .shape
            .iter()
            .zip(margins)
            .map(|(size, (before, after))| size + before + after)
            .collect();
        let dtype = if is_float(view.dtype) {
            DType::F32
        } else {
            view.dtype
        };
        let whole = self.fresh(dtype, &shape, order);
        let (filler, mut rest) = (filler.first_element(), whole.clone());
        for &axis in order {
            let (before, after) = &margins[axis];
            for (start, count) in [(Dim::from(0), before), (before + &view.shape[axis], after)] {
                if !count.is(0) {
                    let margin = self.draft.part(rest.clone().slice(axis, &start, count));
                    self.copy(&filler, &margin);
                }
            }
            rest = rest.slice(axis, before, &view.shape[axis]);
        }
        let interior = self.draft.part(rest);
        self.copy(view, &interior);
        whole
    }

    fn indices(&mut self, value: ValueId) -> Result<View> {
        Ok(self.as_written(value)?.merge(&[]).expect("it is row-major"))
    }

    /// A vector of indices.
    pub fn generated(&mut self, count: &Dim, elements: Elements) -> View {
        let indices = self.fresh(DType::I64, std::slice::from_ref(count), &[0]);
        self.emit(
            "Indices",
            Generate {
                dtype: DType::I64,
                elements,
            },
            Vec::new(),
            indices.clone(),
        );
        indices
    }

    /// The slices along `axis` at a vector of indices, laid out as `view` is.
    pub fn gathered(&mut self, view: &View, axis: usize, indices: View) -> Result<View> {
        self.resampled(view, view.dtype, axis, vec![indices], "Gather", Gather)
    }

    /// Runs a kernel that takes `[outer, axis, inner]` and `tables`, and gives the axis the tables'
    /// length.
    pub fn resampled(
        &mut self,
        view: &View,
        dtype: DType,
        axis: usize,
        mut tables: Vec<View>,
        name: &str,
        kernel: impl Kernel + 'static,
    ) -> Result<View> {
        let order = self.order_of(view);
        let position = order
            .iter()
            .position(|&other| other == axis)
            .expect("an order lists every axis");
        let (cuts, mut shape) = ([position, position + 1], view.shape.clone());
        shape[axis] = tables[0].shape[0].clone();
        tables.insert(
            0,
            self.fitted(&view.permute(&order), dtype, |view| view.merge(&cuts))?,
        );
        let output = self.fresh(dtype, &shape, &order);
        self.emit(
            name,
            kernel,
            tables,
            output.permute(&order).merge(&cuts).expect("it is dense"),
        );
        Ok(output)
    }

    pub fn lower_gather(&mut self, axis: i64, operands: &[ValueId], result: ValueId) -> Lowered {
        let (graph, data, shape) = (self.graph, operands[0], self.shape(result));
        let axis = resolve_axis(axis, self.shape(data).len())?;
        let only_index = graph
            .fact(operands[1])
            .ints()
            .filter(|indices| indices.len() == 1)
            .zip(self.shape(data)[axis].size());
        let picked = if let Some(index) =
            only_index.and_then(|(indices, size)| resolve_axis(indices[0], size).ok())
        {
            self.view(data)?.slice(axis, &index.into(), &1.into())
        } else if axis == 0 && self.is_tied_table(data) {
            let weights =
                self.compiler
                    .constants
                    .weights(graph, data, right_side(self.shape(data), true))?;
            let indices = self.indices(operands[1])?;
            let output = self.fresh(
                DType::F32,
                &[indices.shape[0].clone(), weights.k_len.into()],
                &[0, 1],
            );
            self.emit(
                "Gather",
                GatherColumns(weights),
                vec![indices],
                output.clone(),
            );
            output
        } else {
            let (view, indices) = (self.view(data)?, self.indices(operands[1])?);
            self.gathered(&view, axis, indices)?
        };
        let reshaped = self.fitted(&picked, picked.dtype, |view| view.reshape(shape))?;
        self.define(result, reshaped)
    }

    /// Whether a table of embeddings is also the weights of a product.
    fn is_tied_table(&self, table: ValueId) -> bool {
        let graph = self.graph;
        let multiplies = |&node: &_| matches!(graph.op(node), Op::MatMul(matmul) if matmul.transpose_b && graph.operands(node)[1] == table);
        let is_matrix = constant_shape(graph, self.compiler.stages, table)
            .is_some_and(|shape| shape.len() == 2 && !shape.contains(&0));
        is_matrix
            && is_float(graph.fact(table).dtype())
            && graph.readers(table).iter().any(multiplies)
    }

    pub fn lower_gather_nd(
        &mut self,
        batch_dims: usize,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        let (data, indices) = (self.view(operands[0])?, self.as_written(operands[1])?);
        let last = indices.rank() - 1;
        let Some(depth) = indices.shape[last].size() else {
            return Ok(false);
        };
        (0..batch_dims).for_each(|axis| self.expect_equal(&data.shape[axis], &indices.shape[axis]));
        let cuts: Vec<usize> = (batch_dims..=batch_dims + depth).collect();
        let data = self.fitted(&data, data.dtype, |view| view.merge(&cuts))?;
        let output = self.fresh(
            data.dtype,
            self.shape(result),
            &row_major(self.shape(result).len()),
        );
        let [indices, slices] = [&indices, &output]
            .map(|view| view.merge(&[batch_dims, last]).expect("it is row-major"));
        self.emit("GatherND", GatherNd, vec![data, indices], slices);
        self.define(result, output)
    }
}
