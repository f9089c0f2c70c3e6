//! Operators that treat one axis as a series: ArgMax, TopK, running totals and Fourier transforms.

use tindra_backend::Result;
use tindra_ir::op::{self, resolve_axis};
use tindra_ir::{DType, Dim, NodeId, ValueId};

use super::scalars::number_type;
use super::segment::{Lowered, Lowering};
use super::stages::known_elements;
use super::view::{View, position_in, with_innermost};
use crate::kernels::fourier::Fourier;
use crate::kernels::search::Search;
use crate::kernels::top_k::TopK;
use crate::kernels::totals::Cumulate;

/// The narrowest number that orders the elements of a type as they are ordered themselves.
fn ordering_type(dtype: DType) -> Option<DType> {
    let number = number_type(dtype)?;
    Some(if dtype.bits() <= 16 {
        DType::F32
    } else {
        number
    })
}

impl Lowering<'_, '_> {
    /// The axis that an operand names, if it is known.
    fn known_axis(&self, axis: ValueId, rank: usize) -> Result<Option<usize>> {
        match self.graph.fact(axis).ints().as_deref() {
            Some(&[axis]) => Ok(Some(resolve_axis(axis, rank)?)),
            _ => Ok(None),
        }
    }

    /// Lowers ArgMax or ArgMin.
    pub fn lower_arg_extreme(
        &mut self,
        axis: i64,
        greatest: bool,
        last: bool,
        node: NodeId,
    ) -> Lowered {
        let x = self.graph.operands(node)[0];
        let result = self.graph.results(node)[0];
        let axis = resolve_axis(axis, self.shape(x).len())?;
        let Some(dtype) = ordering_type(self.graph.fact(x).dtype()) else {
            return Ok(false);
        };
        let (rows, order) = self.rows_of(&[axis], x, dtype)?;
        let output = self.new_buffer(DType::I64, self.shape(result), &order);
        let index_by_row = output.permute(&order).merge(&[]).expect("it is dense");
        let name = if greatest { "ArgMax" } else { "ArgMin" };
        self.emit(
            name,
            Search {
                dtype,
                greatest,
                last,
            },
            vec![rows],
            index_by_row,
        );
        self.define(result, output)
    }

    pub fn lower_top_k(&mut self, axis: i64, greatest: bool, node: NodeId) -> Lowered {
        let graph = self.graph;
        let (&[x, _k], &[values, indices]) = (graph.operands(node), graph.results(node)) else {
            return Ok(false);
        };
        let Some(dtype) = ordering_type(graph.fact(x).dtype()) else {
            return Ok(false);
        };
        let shape = self.shape(values);
        let axis = resolve_axis(axis, shape.len())?;
        let (rows, order) = self.rows_of(&[axis], x, dtype)?;
        let outputs = [dtype, DType::I64].map(|dtype| self.new_buffer(dtype, shape, &order));
        let as_rows = |view: &View| view.permute(&order).as_rows().expect("it is dense");
        let matrices = outputs.iter().map(as_rows).collect();
        self.emit_with_outputs("TopK", TopK { dtype, greatest }, vec![rows], matrices);
        self.define_converted(values, &outputs[0])?;
        self.define(indices, outputs[1].clone())
    }

    pub fn lower_cumulate(
        &mut self,
        op: &op::Cumulate,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        let &[x, axis] = operands else {
            return Ok(false);
        };
        let view = self.view(x)?;
        let (Some(dtype), Some(axis)) =
            (number_type(view.dtype), self.known_axis(axis, view.rank())?)
        else {
            return Ok(false);
        };
        if !Cumulate::supports(op.op) {
            return Ok(false);
        }
        let order = self.order_of(&view);
        let position = position_in(&order, axis);
        let as_three_axes = |view: &View| view.merge(&[position, position + 1]);
        let input = self.fit_or_copy(&view.permute(&order), dtype, as_three_axes)?;
        let output = self.new_buffer(dtype, &view.shape, &order);
        let target = as_three_axes(&output.permute(&order)).expect("it is dense");
        self.emit(
            op.op.name(),
            Cumulate { dtype, op: *op },
            vec![input],
            target,
        );
        self.define_converted(result, &output)
    }

    pub fn lower_dft(
        &mut self,
        inverse: bool,
        onesided: bool,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        let &[x, axis, ref length @ ..] = operands else {
            return Ok(false);
        };
        let view = self.view(x)?;
        let shape = self.shape(result);
        let dtype = self.stored_dtype(result);
        let Some(axis) = self.known_axis(axis, view.rank())? else {
            return Ok(false);
        };
        let length: Dim = match length.first() {
            Some(&length) => match known_elements(self.graph.fact(length)) {
                Some(mut elements) => elements.remove(0),
                None => return Ok(false),
            },
            None if inverse => shape[axis].clone(),
            None => view.shape[axis].clone(),
        };

        // The kernel takes `[rows, numbers, parts]`.
        let parts_axis = view.rank() - 1;
        let order = with_innermost(&self.order_of(&view), &[axis, parts_axis]);
        let by_row = |view: &View| view.merge(&[parts_axis - 1, parts_axis]);
        let input = self.fit_or_copy(&view.permute(&order), dtype, by_row)?;
        let output = self.new_buffer(dtype, shape, &order);
        let target = by_row(&output.permute(&order)).expect("it is dense");
        let inputs = vec![input, self.size_operand(&length)?];
        match dtype {
            DType::F32 => self.emit(
                "DFT",
                Fourier::<f32>::new(inverse, onesided, &length),
                inputs,
                target,
            ),
            _ => self.emit(
                "DFT",
                Fourier::<f64>::new(inverse, onesided, &length),
                inputs,
                target,
            ),
        }
        self.define(result, output)
    }

    /// An operand that only tells a kernel a size: one byte, repeated that often.
    pub fn size_operand(&mut self, size: &Dim) -> Result<View> {
        Ok(View {
            shape: vec![size.clone()],
            strides: vec![0.into()],
            ..self.new_constant(&[0u8])?
        })
    }
}
