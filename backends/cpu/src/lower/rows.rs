//! Operators that work along some axes and treat the others alike: softmax, norms and reductions.
//! Their kernels see a matrix, and work on each of its rows.

use tindra_backend::Result;
use tindra_ir::op::{self, BinaryOp, ReduceOp, resolve_axis};
use tindra_ir::{DType, Dim, NodeId, ValueId};

use super::scalars::number_type;
use super::segment::{Lowered, Lowering};
use super::sensitivity::Sensitivity;
use super::view::{View, row_major, with_innermost};
use crate::kernels::epilogue::Epilogue;
use crate::kernels::formula::{Formula, Slot};
use crate::kernels::function::Function;
use crate::kernels::norm::Norm;
use crate::kernels::reduce::Reduce;
use crate::kernels::softmax::Softmax;
use crate::kernels::totals::ReduceScalars;

/// The least and the greatest value of an integer type or of `bool`.
fn integer_range(dtype: DType) -> (i64, i64) {
    let unused_bits = 64 - dtype.bits();
    match dtype {
        DType::Bool => (0, 1),
        _ if dtype.is_signed_integer() => (i64::MIN >> unused_bits, i64::MAX >> unused_bits),
        _ => (0, (u64::MAX >> unused_bits) as i64),
    }
}

impl Lowering<'_, '_> {
    /// `x` as a matrix of `dtype` whose columns are `axes`, and the order of all axes in it.
    pub fn rows_of(
        &mut self,
        axes: &[usize],
        x: ValueId,
        dtype: DType,
    ) -> Result<(View, Vec<usize>)> {
        let view = self.view(x)?;
        let order = with_innermost(&self.order_of(&view), axes);
        let cut = view.rank() - axes.len();
        let rows = self.fit_or_copy(&view.permute(&order), dtype, |view| view.merge(&[cut]))?;
        Ok((rows, order))
    }

    /// `x` and room for a result of its shape, as matrices whose columns are `axes`.
    fn input_and_output_rows(
        &mut self,
        axes: &[usize],
        x: ValueId,
        result: ValueId,
    ) -> Result<(View, View)> {
        let (rows, order) = self.rows_of(axes, x, DType::F32)?;
        let cut = order.len() - axes.len();
        let as_matrix = |view: &View| view.permute(&order).merge(&[cut]);
        let output = self.allocate(result, DType::F32, &order, &|view| {
            as_matrix(view).is_some()
        });
        Ok((
            rows,
            as_matrix(&output).expect("a dense buffer is a matrix"),
        ))
    }

    pub fn lower_softmax(&mut self, axis: i64, x: ValueId, result: ValueId) -> Lowered {
        let axis = resolve_axis(axis, self.shape(x).len())?;
        if self.graph.fact(x).dtype() == DType::F64 {
            return self.lower_double_softmax(axis, x, result);
        }
        let (rows, output) = self.input_and_output_rows(&[axis], x, result)?;
        let keeps_tiny = self.keeps_tiny_weights(result);
        self.emit("Softmax", Softmax { keeps_tiny }, vec![rows], output);
        self.draft.allow_overwriting(0);
        Ok(true)
    }

    /// Whether a softmax that leads to `result` must not turn tiny weights into 0.
    pub fn keeps_tiny_weights(&self, result: ValueId) -> bool {
        self.compiler.sensitivity(result) > Sensitivity::None || !self.compiler.options.optimize()
    }

    /// Lowers a `LayerNorm` if it `is_centred`, and otherwise an `RmsNorm`.
    pub fn lower_norm(
        &mut self,
        norm: &op::Norm,
        is_centred: bool,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        // The parameters are a scale and a bias, or just a scale, or nothing.
        let &[x, ref parameters @ ..] = operands else {
            return Ok(false);
        };
        let shape = self.shape(result);
        let first_axis = resolve_axis(norm.axis, shape.len())?;
        let axes: Vec<usize> = (first_axis..shape.len()).collect();
        if self.graph.fact(result).dtype() == DType::F64 {
            let y = self.double_norm(operands, &axes, norm.epsilon, is_centred)?;
            return self.define(result, y);
        }

        // The kernel's epilogue applies parameters that are the same for every row. Others, as in
        // an instance or group norm, take a second step.
        let varies_by_row = |&parameter: &ValueId| {
            let mut outer_sizes = self.shape(parameter).iter().rev().skip(axes.len());
            outer_sizes.any(|size| !size.is(1))
        };
        // So do all if the result must be rounded as each operator alone would round it.
        let is_compared = self.compiler.sensitivity(result) >= Sensitivity::Compared;
        let needs_second_step =
            parameters.iter().any(varies_by_row) || (is_compared && !parameters.is_empty());
        let in_epilogue = if needs_second_step { &[] } else { parameters };

        let (rows, output) = if needs_second_step {
            // Until that step, the result stands for the normalized values alone.
            let (rows, order) = self.rows_of(&axes, x, DType::F32)?;
            let normalized = self.new_buffer(DType::F32, shape, &order);
            let matrix = normalized.permute(&order).merge(&[first_axis]);
            self.views.insert(result, normalized);
            (rows, matrix.expect("a dense buffer is a matrix"))
        } else {
            self.input_and_output_rows(&axes, x, result)?
        };
        let mut inputs = vec![rows];
        for &parameter in in_epilogue {
            let row = self.broadcast_to_row(parameter, shape, &axes)?;
            inputs.push(self.float_vector(&row, &output.shape[1])?);
        }

        let epilogue = Epilogue {
            has_scale: !in_epilogue.is_empty(),
            has_bias: in_epilogue.len() > 1,
            ..Epilogue::default()
        };
        let name = if is_centred { "LayerNorm" } else { "RmsNorm" };
        self.emit(
            name,
            Norm {
                is_centred,
                epsilon: norm.epsilon,
                divides: is_compared,
                epilogue,
            },
            inputs,
            output,
        );
        self.draft.allow_overwriting(0);
        if needs_second_step {
            self.scale_and_shift(result, parameters)?;
        }
        Ok(true)
    }

    /// A norm's parameter at the full size of the normalized `axes`, the last ones of `shape`.
    fn broadcast_to_row(
        &mut self,
        parameter: ValueId,
        shape: &[Dim],
        axes: &[usize],
    ) -> Result<View> {
        let view = self
            .view(parameter)?
            .with_rank(0, shape.len())
            .permute(axes);
        self.expect_broadcast(&view.shape, shape);
        let row_shape = &shape[axes[0]..];
        if view.shape == row_shape {
            return Ok(view);
        }
        let row = self.new_buffer(DType::F32, row_shape, &row_major(axes.len()));
        self.copy(&view, &row);
        Ok(row)
    }

    /// Replaces `value` by `value * scale + bias`. The bias may be missing from `parameters`.
    fn scale_and_shift(&mut self, value: ValueId, parameters: &[ValueId]) -> Result<()> {
        let [x, scale, bias] = [0, 1, 2].map(Slot::Input);
        let mut formula = Formula::default();
        let scaled = formula.push(Function::Binary(BinaryOp::Mul), &[x, scale]);
        if parameters.len() > 1 {
            formula.push(Function::Binary(BinaryOp::Add), &[scaled, bias]);
        }
        let views = self.views_of(&[&[value], parameters].concat())?;
        self.emit_formula("Mul+Add", formula, views, value, DType::F32)
    }

    pub fn lower_reduce(&mut self, reduce: &op::Reduce, node: NodeId) -> Lowered {
        let graph = self.graph;
        let &[x, ref axes @ ..] = graph.operands(node) else {
            return Ok(false);
        };
        let result = graph.results(node)[0];
        let has_kernel = Reduce::supports(reduce.op) || reduce.op == ReduceOp::Product;
        if !has_kernel || number_type(graph.fact(result).dtype()).is_none() {
            return Ok(false);
        }
        // If axes are listed, they must be known.
        let mut listed = None;
        if let Some(&axes) = axes.first() {
            listed = graph.fact(axes).ints();
            if listed.is_none() {
                return Ok(false);
            }
        }
        let view = self.view(x)?;
        let axes = reduce.axes(listed.as_deref(), view.rank())?;
        if reduce.op == ReduceOp::Mean && self.lower_int8_mean(&axes, node)? {
            return Ok(true);
        }

        let output = self.reduced(reduce.op, &view, &axes)?;
        let mut remaining = row_major(view.rank());
        if !reduce.keep_dims {
            remaining.retain(|axis| !axes.contains(axis));
        }
        self.define_converted(result, &output.permute(&remaining))
    }

    /// Emits a reduction, whose result keeps `axes` with a size of 1. It may have a wider type.
    pub fn reduced(&mut self, op: ReduceOp, view: &View, axes: &[usize]) -> Result<View> {
        let dtype = match number_type(view.dtype).expect("the caller has checked the type") {
            DType::F32 if op == ReduceOp::Product => DType::F64,
            number => number,
        };

        // The kernels reduce `[outer, reduced, inner]` to `[outer, inner]`.
        let (order, outer_rank) = self.reduction_order(view, axes);
        let as_three_axes = |view: &View| view.merge(&[outer_rank, outer_rank + axes.len()]);
        let inputs = vec![self.fit_or_copy(&view.permute(&order), dtype, as_three_axes)?];
        let mut output_shape = view.shape.clone();
        for &axis in axes {
            output_shape[axis] = 1.into();
        }
        let output = self.new_buffer(dtype, &output_shape, &order);
        let matrix = output
            .permute(&order)
            .merge(&[outer_rank])
            .expect("a dense buffer is a matrix");
        match dtype {
            DType::F32 => self.emit(op.name(), Reduce(op), inputs, matrix),
            DType::F64 => {
                let range = (f64::NEG_INFINITY, f64::INFINITY);
                self.emit(op.name(), ReduceScalars { op, range }, inputs, matrix);
            }
            _ => {
                let range = integer_range(view.dtype);
                self.emit(op.name(), ReduceScalars { op, range }, inputs, matrix);
            }
        }
        Ok(output)
    }

    /// An order in which the reduced `axes` are neighbours, and the number of axes before them.
    ///
    /// They gather where the innermost of them lies, so neighbours need not move.
    fn reduction_order(&self, view: &View, axes: &[usize]) -> (Vec<usize>, usize) {
        let current = self.order_of(view);
        let is_reduced = |axis: &usize| axes.contains(axis);
        // An axis of size 1 lies nowhere in particular.
        let innermost = current
            .iter()
            .rposition(|axis| is_reduced(axis) && !view.shape[*axis].is(1));
        let before_innermost = &current[..innermost.unwrap_or(current.len())];
        let outer_rank = before_innermost
            .iter()
            .filter(|axis| !is_reduced(axis))
            .count();

        let (reduced, kept): (Vec<usize>, Vec<usize>) = current.into_iter().partition(is_reduced);
        let (outer, inner) = kept.split_at(outer_rank);
        ([outer, &reduced, inner].concat(), outer_rank)
    }
}
