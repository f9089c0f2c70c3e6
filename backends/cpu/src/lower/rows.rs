//! Operators that work along some axes and treat the others alike: softmax, norms and reductions.

use tindra_backend::Result;
use tindra_ir::op::{self, BinaryOp, resolve_axis};
use tindra_ir::{DType, Dim, NodeId, ValueId};

use super::segment::{Lowered, Lowering};
use super::view::{View, with_innermost};
use crate::kernels::convert::is_float;
use crate::kernels::epilogue::Epilogue;
use crate::kernels::formula::{Formula, Slot};
use crate::kernels::function::Function;
use crate::kernels::norm::Norm;
use crate::kernels::reduce::Reduce;
use crate::kernels::search::Search;
use crate::kernels::softmax::Softmax;

impl Lowering<'_, '_> {
    /// The input as a matrix whose columns are `axes`, and the order of all axes in it.
    fn rows_of(&mut self, axes: &[usize], input: ValueId) -> Result<(View, Vec<usize>)> {
        let view = self.view(input)?;
        let (order, cut) = (
            with_innermost(&self.order_of(&view), axes),
            view.rank() - axes.len(),
        );
        Ok((
            self.fitted(&view.permute(&order), DType::F32, |view| view.merge(&[cut]))?,
            order,
        ))
    }

    /// The input and room for the result, as matrices whose columns are `axes`.
    fn rows_along(
        &mut self,
        axes: &[usize],
        input: ValueId,
        result: ValueId,
    ) -> Result<(View, View)> {
        let (rows, order) = self.rows_of(axes, input)?;
        let cut = order.len() - axes.len();
        let suits = |view: &View| view.permute(&order).merge(&[cut]).is_some();
        let output = self
            .allocate(result, DType::F32, &order, &suits)
            .permute(&order)
            .merge(&[cut]);
        Ok((rows, output.expect("a dense buffer is a matrix")))
    }

    pub fn lower_softmax(&mut self, axis: i64, input: ValueId, result: ValueId) -> Lowered {
        if !is_float(self.graph.fact(input).dtype()) {
            return Ok(false);
        }
        let (rows, output) = self.rows_along(
            &[resolve_axis(axis, self.shape(input).len())?],
            input,
            result,
        )?;
        self.emit("Softmax", Softmax, vec![rows], output);
        self.draft.allow_overwriting(0);
        Ok(true)
    }

    pub fn lower_search(
        &mut self,
        axis: i64,
        search: Search,
        input: ValueId,
        result: ValueId,
    ) -> Lowered {
        let axis = resolve_axis(axis, self.shape(input).len())?;
        if self.graph.fact(input).dtype() != DType::F32 {
            return Ok(false);
        }
        let (rows, order) = self.rows_of(&[axis], input)?;
        let output = self.fresh(DType::I64, self.shape(result), &order);
        let name = if search.greatest { "ArgMax" } else { "ArgMin" };
        self.emit(
            name,
            search,
            vec![rows],
            output.permute(&order).merge(&[]).expect("it is dense"),
        );
        self.define(result, output)
    }

    pub fn lower_norm(
        &mut self,
        norm: &op::Norm,
        is_centred: bool,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        let shape = self.shape(result);
        let axes: Vec<usize> = (resolve_axis(norm.axis, shape.len())?..shape.len()).collect();
        let is_per_column = |&x: &ValueId| {
            self.shape(x)
                .iter()
                .rev()
                .skip(axes.len())
                .all(|size| size.is(1))
        };
        if !is_float(self.graph.fact(result).dtype()) {
            return Ok(false);
        }
        // A scale for each row, as in an instance or group norm, is applied afterwards.
        let (operands, later) = operands.split_at(if operands[1..].iter().all(is_per_column) {
            operands.len()
        } else {
            1
        });
        let (rows, output) = match later {
            [] => self.rows_along(&axes, operands[0], result)?,
            _ => {
                let (rows, order) = self.rows_of(&axes, operands[0])?;
                let normal = self.fresh(DType::F32, shape, &order);
                self.views.insert(result, normal.clone());
                (
                    rows,
                    normal
                        .permute(&order)
                        .merge(&[axes[0]])
                        .expect("a dense buffer is a matrix"),
                )
            }
        };
        let mut inputs = vec![rows];
        for &operand in &operands[1..] {
            let view = self.view(operand)?.with_rank(0, shape.len()).permute(&axes);
            self.expect_broadcast(&view.shape, shape);
            let mut full = view.clone();
            if view.shape != shape[axes[0]..] {
                full = self.fresh(
                    DType::F32,
                    &shape[axes[0]..],
                    &super::view::row_major(axes.len()),
                );
                self.copy(&view, &full);
            }
            inputs.push(self.vector_of(&full, &output.shape[1])?);
        }
        let epilogue = Epilogue {
            has_scale: operands.len() > 1,
            has_bias: operands.len() > 2,
            ..Epilogue::default()
        };
        self.emit(
            if is_centred { "LayerNorm" } else { "RmsNorm" },
            Norm {
                is_centred,
                epsilon: norm.epsilon,
                epilogue,
            },
            inputs,
            output,
        );
        self.draft.allow_overwriting(0);
        if !later.is_empty() {
            let mut formula = Formula::default();
            let scaled = formula.push(
                Function::Binary(BinaryOp::Mul),
                &[Slot::Input(0), Slot::Input(1)],
            );
            if later.len() > 1 {
                formula.push(Function::Binary(BinaryOp::Add), &[scaled, Slot::Input(2)]);
            }
            let views = self.views_of(&[&[result], later].concat())?;
            self.emit_formula("Mul+Add", formula, views, result, DType::F32)?;
        }
        Ok(true)
    }

    pub fn lower_reduce(&mut self, reduce: &op::Reduce, node: NodeId) -> Lowered {
        let (operands, result) = (self.graph.operands(node), self.graph.results(node)[0]);
        let listed = operands.get(1).map(|&axes| self.graph.fact(axes).ints());
        if !is_float(self.graph.fact(result).dtype())
            || !Reduce::supports(reduce.op)
            || listed == Some(None)
        {
            return Ok(false);
        }
        let view = self.view(operands[0])?;
        let axes = reduce.axes(listed.flatten().as_deref(), view.rank())?;
        if reduce.op == op::ReduceOp::Mean && self.lower_byte_mean(&axes, node)? {
            return Ok(true);
        }
        let is_reduced = |axis: &usize| axes.contains(axis);
        // The reduced axes gather where the innermost of them lies, which moves nothing if they are
        // neighbours.
        let own = self.order_of(&view);
        let end = own
            .iter()
            .rposition(|axis| is_reduced(axis) && !view.shape[*axis].is(1))
            .map_or(own.len(), |last| last + 1);
        let (reduced, mut order): (Vec<usize>, Vec<usize>) =
            own.iter().partition(|axis| is_reduced(axis));
        let cut = own[..end].iter().filter(|axis| !is_reduced(axis)).count();
        order.splice(cut..cut, reduced);

        let cuts = [cut, cut + axes.len()];
        let input = self.fitted(&view.permute(&order), DType::F32, |view| view.merge(&cuts))?;
        let kept: Vec<Dim> = (0..view.rank())
            .map(|axis| {
                if is_reduced(&axis) {
                    1.into()
                } else {
                    view.shape[axis].clone()
                }
            })
            .collect();
        let output = self.fresh(DType::F32, &kept, &order);
        let matrix = output
            .permute(&order)
            .merge(&[cut])
            .expect("a dense buffer is a matrix");
        self.emit(reduce.op.name(), Reduce(reduce.op), vec![input], matrix);
        let remaining: Vec<usize> = (0..view.rank())
            .filter(|axis| reduce.keep_dims || !is_reduced(axis))
            .collect();
        self.define(result, output.permute(&remaining))
    }
}
