//! Arithmetic on integers and on `f64`, for which formulas of `f32` are not exact enough.

use tindra_backend::Result;
use tindra_ir::op::{BinaryOp, ReduceOp, UnaryOp};
use tindra_ir::{DType, NodeId, Op, ValueId};

use super::elementwise::{dtypes_of, function_of};
use super::segment::{Lowered, Lowering};
use super::view::{View, row_major};
use crate::kernels::convert::{is_float, is_integer, reads_as_float};
use crate::kernels::elementwise::Elementwise;
use crate::kernels::formula::{Formula, Slot};
use crate::kernels::function::Function;
use crate::kernels::scalars::Scalars;

/// The [`Number`](crate::kernels::number::Number) that holds every element of a type, if one does.
pub fn number_type(dtype: DType) -> Option<DType> {
    match dtype {
        DType::F64 => Some(DType::F64),
        _ if is_float(dtype) => Some(DType::F32),
        _ if is_integer(dtype) => Some(DType::I64),
        _ => None,
    }
}

impl Lowering<'_, '_> {
    /// Lowers an element-wise node that is no formula.
    pub fn lower_scalars(&mut self, node: NodeId) -> Lowered {
        let graph = self.graph;
        let Some(function) = function_of(graph.op(node)) else {
            return Ok(false);
        };
        let operands = graph.operands(node);
        let result = graph.results(node)[0];
        let dtype_of = |&value: &ValueId| graph.fact(value).dtype();
        let mut dtypes = operands.iter().chain([&result]).map(dtype_of);
        let is_supported = if dtypes.clone().all(is_integer) {
            Scalars::<i64>::supports(function)
        } else {
            dtypes.all(reads_as_float) && Scalars::<f64>::supports(function)
        };
        // A cast to 16 bits must round only once, not by way of `f32`.
        let dtype = self.stored_dtype(result);
        let rounds_twice = matches!(graph.op(node), Op::Cast(cast) if cast.to != dtype);
        if !is_supported || rounds_twice {
            return Ok(false);
        }
        let views = self.views_of(operands)?;
        let (inputs, output) = self.align(views, result, dtype)?;
        self.emit_scalars(graph.op(node).name(), function, inputs, output);
        Ok(true)
    }

    /// Lowers a lone logical operator, which as a formula would pass through floats.
    pub fn lower_logic(&mut self, node: NodeId) -> Lowered {
        let graph = self.graph;
        let result = graph.results(node)[0];
        let function = function_of(graph.op(node)).filter(|&f| Scalars::<bool>::supports(f));
        let (Some(function), DType::Bool) = (function, graph.fact(result).dtype()) else {
            return Ok(false);
        };
        let views = self.views_of(graph.operands(node))?;
        if views.iter().any(|view| view.dtype != DType::Bool) {
            return Ok(false);
        }
        let (inputs, output) = self.align(views, result, DType::Bool)?;
        let kernel = Scalars::<bool>::new(function, dtypes_of(&inputs, &output));
        self.emit(graph.op(node).name(), kernel, inputs, output);
        Ok(true)
    }

    /// Emits a step that computes in `i64` if all operands are integers, and otherwise in `f64`.
    fn emit_scalars(&mut self, name: &str, function: Function, inputs: Vec<View>, output: View) {
        let dtypes = dtypes_of(&inputs, &output);
        if dtypes.iter().copied().all(is_integer) {
            self.emit(name, Scalars::<i64>::new(function, dtypes), inputs, output);
        } else {
            self.emit(name, Scalars::<f64>::new(function, dtypes), inputs, output);
        }
    }

    /// Emits a step that writes a function of `inputs`, which broadcast, to `target`. It computes
    /// in `f32` only where that loses nothing.
    pub fn compute(&mut self, name: &str, function: Function, inputs: &[&View], target: &View) {
        // The kernel goes through the elements in the order of the target's memory.
        let order = self.order_of(target);
        let aligned = |view: &&View| (*view).clone().with_rank(0, target.rank()).permute(&order);
        let inputs: Vec<View> = inputs.iter().map(aligned).collect();
        let target = target.permute(&order);

        let are_floats = inputs.iter().all(|view| is_float(view.dtype));
        let are_exact = inputs
            .iter()
            .all(|view| is_float(view.dtype) || view.dtype.bits() <= 16);
        let suits_f32 = match function {
            Function::Copy => are_floats || is_float(target.dtype),
            _ => are_exact && is_float(target.dtype),
        };
        if !suits_f32 {
            return self.emit_scalars(name, function, inputs, target);
        }
        let mut formula = Formula::default();
        formula.push(function, &[0, 1, 2].map(Slot::Input)[..inputs.len()]);
        let kernel = Elementwise::new(formula, dtypes_of(&inputs, &target));
        self.emit(name, kernel, inputs, target);
    }

    /// `a op b` in a new buffer of this type, which has the shape and the layout of `a`.
    pub fn combined(&mut self, op: BinaryOp, a: &View, b: &View, dtype: DType) -> View {
        let target = self.new_buffer(dtype, &a.shape, &self.order_of(a));
        self.compute(op.name(), Function::Binary(op), &[a, b], &target);
        target
    }

    fn mapped(&mut self, op: UnaryOp, x: &View) -> View {
        let target = self.new_buffer(x.dtype, &x.shape, &self.order_of(x));
        self.compute(op.name(), Function::Unary(op), &[x], &target);
        target
    }

    /// Records that a value is `view` converted to the value's stored type.
    pub fn define_converted(&mut self, value: ValueId, view: &View) -> Lowered {
        let dtype = self.stored_dtype(value);
        let mut view = view.clone();
        if view.dtype != dtype {
            view = self.copy_of(&view, dtype, &self.order_of(&view))?;
        }
        self.define(value, view)
    }

    /// A softmax of `f64`, one operator at a time.
    pub fn lower_double_softmax(&mut self, axis: usize, x: ValueId, result: ValueId) -> Lowered {
        let x = self.view(x)?;
        let greatest = self.reduced(ReduceOp::Max, &x, &[axis])?;
        let shifted = self.combined(BinaryOp::Sub, &x, &greatest, DType::F64);
        let weights = self.mapped(UnaryOp::Exp, &shifted);
        let sum = self.reduced(ReduceOp::Sum, &weights, &[axis])?;
        let y = self.combined(BinaryOp::Div, &weights, &sum, DType::F64);
        self.define(result, y)
    }

    /// A norm of `f64` over `axes`, one operator at a time. It subtracts the mean if it
    /// `is_centred`.
    pub fn double_norm(
        &mut self,
        operands: &[ValueId],
        axes: &[usize],
        epsilon: f32,
        is_centred: bool,
    ) -> Result<View> {
        let mut x = self.view(operands[0])?;
        if is_centred {
            let mean = self.reduced(ReduceOp::Mean, &x, axes)?;
            x = self.combined(BinaryOp::Sub, &x, &mean, DType::F64);
        }
        let squares = self.combined(BinaryOp::Mul, &x, &x, DType::F64);
        let variance = self.reduced(ReduceOp::Mean, &squares, axes)?;
        let epsilon = self.new_constant(&[epsilon])?.first_element();
        let variance = self.combined(BinaryOp::Add, &variance, &epsilon, DType::F64);
        let deviation = self.mapped(UnaryOp::Sqrt, &variance);
        let mut y = self.combined(BinaryOp::Div, &x, &deviation, DType::F64);
        for (&parameter, op) in operands[1..].iter().zip([BinaryOp::Mul, BinaryOp::Add]) {
            let parameter = self.view(parameter)?;
            self.expect_broadcast(&parameter.shape, &y.shape);
            y = self.combined(op, &y, &parameter, DType::F64);
        }
        Ok(y)
    }

    /// Indices as the kernels take them: `i64`, in any layout.
    pub fn index_view(&mut self, indices: ValueId) -> Result<View> {
        let view = self.view(indices)?;
        if view.dtype == DType::I64 {
            return Ok(view);
        }
        self.copy_of(&view, DType::I64, &row_major(view.rank()))
    }
}
