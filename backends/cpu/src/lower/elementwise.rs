//! Element-wise nodes. The result takes the layout of its main operand, so that layouts carry
//! through them.

use std::collections::HashMap;

use tindra_backend::Result;
use tindra_ir::op::{BinaryOp, UnaryOp};
use tindra_ir::{DType, Graph, NodeId, Op, ValueId};

use super::Compiler;
use super::quantization::conversion;
use super::segment::{Lowered, Lowering};
use super::sensitivity::Sensitivity;
use super::view::{View, row_major};
use crate::kernels::convert::{is_float, reads_as_float};
use crate::kernels::elementwise::{Elementwise, Flat};
use crate::kernels::formula::{Formula, Slot};
use crate::kernels::function::Function;

/// The kernels' name for an element-wise operator.
pub fn function_of(op: &Op) -> Option<Function> {
    match op {
        Op::Unary(op) => Some(Function::Unary(*op)),
        Op::Binary(op) => Some(Function::Binary(*op)),
        Op::Where => Some(Function::Select),
        Op::Cast(_) => Some(Function::Copy),
        _ => None,
    }
}

/// What a node computes, if it can be part of a formula. Formulas compute in `f32`, which must be
/// exact enough for the node.
pub fn float_function(graph: &Graph, node: NodeId) -> Option<Function> {
    let operands = graph.operands(node);
    if let Some(function) = conversion(graph, node)
        && let &[_x, scale, zero_point] = operands
    {
        let has_fixed_params = is_number(graph, scale) && is_number(graph, zero_point);
        return has_fixed_params.then_some(function);
    }

    let function = function_of(graph.op(node))?;
    if !function.is_supported() {
        return None;
    }
    let from = graph.fact(operands[0]).dtype();
    let to = graph.fact(graph.results(node)[0]).dtype();
    let is_float_or_bool = |dtype| is_float(dtype) || dtype == DType::Bool;
    let suits_f32 = match function {
        Function::Copy if is_float_or_bool(from) => reads_as_float(to),
        // An integer may round on its way through `f32`, unless that is where it is going.
        Function::Copy => reads_as_float(from) && to == DType::F32,
        Function::Select => is_float_or_bool(to),
        Function::Binary(BinaryOp::Pow) => {
            let exponent = operands[1];
            is_float(to) && is_float_exponent(graph, exponent)
        }
        Function::Unary(UnaryOp::Not) => from == DType::Bool,
        _ => is_float_or_bool(from),
    };
    suits_f32.then_some(function)
}

/// Whether an exponent can be read as `f32`. A large odd integer would round to an even one, and
/// change the sign of a power.
fn is_float_exponent(graph: &Graph, exponent: ValueId) -> bool {
    let largest_exact = f64::from(1 << f32::MANTISSA_DIGITS);
    let fact = graph.fact(exponent);
    match fact.dtype() {
        DType::I32 | DType::I64 => fact
            .scalar()
            .is_some_and(|power| power.abs() <= largest_exact),
        other => reads_as_float(other),
    }
}

fn is_cube(graph: &Graph, power: NodeId) -> bool {
    graph.fact(graph.operands(power)[1]).scalar() == Some(3.0)
}

/// Whether the node's result is right as an `f32` within a formula. A cast to another type rounds
/// only when it is stored.
pub fn can_stay_in_register(graph: &Graph, node: NodeId) -> bool {
    !matches!(graph.op(node), Op::Cast(cast) if cast.to != DType::F32)
}

/// Whether a value is a constant of one element, which a formula holds itself.
pub fn is_number(graph: &Graph, value: ValueId) -> bool {
    graph.fact(value).scalar().is_some()
}

impl Compiler<'_> {
    /// Whether a node is a logarithm or an exponential that must be right to its last bit, as the
    /// polynomials are not. `Floor(Log(1000) / Log(10))` depends on that.
    pub fn needs_doubles(&self, node: NodeId) -> bool {
        matches!(self.graph.op(node), Op::Unary(UnaryOp::Log | UnaryOp::Exp))
            && self.sensitivity(self.graph.results(node)[0]) == Sensitivity::Rounded
    }

    /// Whether a node can be part of a formula.
    pub fn fits_formula(&self, node: NodeId) -> bool {
        float_function(self.graph, node).is_some() && !self.needs_doubles(node)
    }
}

impl Lowering<'_, '_> {
    /// Lowers one element-wise node: as a formula if it can be one, or else in wider numbers.
    pub fn lower_elementwise(&mut self, node: NodeId) -> Lowered {
        if !self.compiler.fits_formula(node) {
            return self.lower_scalars(node);
        }
        self.lower_formula(&[node])?;
        Ok(true)
    }

    /// Lowers element-wise nodes of one shape to one step, which stores only the last one's result.
    pub fn lower_formula(&mut self, nodes: &[NodeId]) -> Result<()> {
        let graph = self.graph;
        let last = nodes[nodes.len() - 1];
        if nodes.len() == 1 && self.lower_logic(last)? {
            return Ok(());
        }

        // Translate each node to an instruction. A value's slot is where the formula finds it.
        let mut formula = Formula::default();
        let mut slots = HashMap::new();
        let mut inputs = Vec::new();
        for &node in nodes {
            let mut arguments = Vec::new();
            for &operand in graph.operands(node) {
                let slot = slots
                    .entry(operand)
                    .or_insert_with(|| self.add_input(&mut formula, &mut inputs, operand, node));
                arguments.push(*slot);
            }
            let slot = match float_function(graph, node).expect("only such nodes are grouped") {
                // Within a formula everything is `f32`, so a cast has nothing to do.
                Function::Copy if node != last => arguments[0],
                Function::Binary(BinaryOp::Pow) if is_cube(graph, node) => {
                    let multiply = Function::Binary(BinaryOp::Mul);
                    let square = formula.push(multiply, &[arguments[0]; 2]);
                    formula.push(multiply, &[square, arguments[0]])
                }
                function => formula.push(function, &arguments),
            };
            slots.insert(graph.results(node)[0], slot);
        }

        // A cast must round, and what leaves the segment must have its own type in the end.
        let result = graph.results(last)[0];
        let needs_own_type = matches!(graph.op(last), Op::Cast(_)) || self.escapes(result);
        let dtype = if needs_own_type {
            graph.fact(result).dtype()
        } else {
            self.stored_dtype(result)
        };

        let names: Vec<&str> = nodes.iter().map(|&node| graph.op(node).name()).collect();
        let views = self.views_of(&inputs)?;
        self.emit_formula(&names.join("+"), formula, views, result, dtype)
    }

    /// Gives a formula the slot for a value that `reader` takes from outside it. A tensor that the
    /// step must read for that is appended to `inputs`.
    fn add_input(
        &self,
        formula: &mut Formula,
        inputs: &mut Vec<ValueId>,
        value: ValueId,
        reader: NodeId,
    ) -> Slot {
        if let Some(number) = self.graph.fact(value).scalar() {
            return formula.number(number as f32);
        }
        let input = Slot::Input(inputs.len());
        let Some((bytes, params)) = self.compiler.quantized_source(value, reader) else {
            inputs.push(value);
            return input;
        };
        // Read the bytes and dequantize them here, so that the floats need not be stored.
        inputs.push(bytes);
        let scale = formula.number(params.scale);
        // `params` has the zero point of signed bytes as an unsigned one, which is `flip` more.
        let zero_point = formula.number(f32::from(params.zero_point) - f32::from(params.flip));
        formula.push(Function::Dequantize, &[input, scale, zero_point])
    }

    /// Emits a step that computes `result` from `operands` by a formula, and stores it as `dtype`.
    pub fn emit_formula(
        &mut self,
        name: &str,
        formula: Formula,
        operands: Vec<View>,
        result: ValueId,
        dtype: DType,
    ) -> Result<()> {
        let (inputs, output) = self.align(operands, result, dtype)?;
        let input_count = inputs.len();
        // One instruction on plain vectors has a kernel with less overhead.
        if formula.instructions.len() == 1
            && let Some((inputs, output)) = as_flat_floats(&inputs, &output)
        {
            self.emit(name, Flat(formula), inputs, output);
        } else {
            let kernel = Elementwise::new(formula, dtypes_of(&inputs, &output));
            self.emit(name, kernel, inputs, output);
        }
        for input in 0..input_count {
            self.draft.allow_overwriting(input);
        }
        Ok(())
    }

    /// Allocates the result of an element-wise step. Returns the step's inputs and its output, all
    /// of one rank, with their axes permuted to the order of the result's memory.
    pub fn align(
        &mut self,
        operands: Vec<View>,
        result: ValueId,
        dtype: DType,
    ) -> Result<(Vec<View>, View)> {
        let shape = self.shape(result);
        let mut views = Vec::new();
        for view in operands {
            self.expect_broadcast(&view.shape, shape);
            views.push(view.with_rank(0, shape.len()));
        }

        // The kernel's vectors run along the innermost axis that has more than one element.
        let order = match self.main_operand(&views) {
            Some(main) => self.order_of(main),
            None => row_major(shape.len()),
        };
        let inner = order.iter().copied().rfind(|&axis| !shape[axis].is(1));
        let suits = |view: &View| inner.is_none_or(|axis| view.is_contiguous_along(axis));
        let output = self.allocate(result, dtype, &order, &suits);

        // Transposing an operand first is faster than reading it across its rows.
        let mut inputs = Vec::new();
        for mut view in views {
            if inner.is_some_and(|inner| is_transposed(&view, inner)) {
                view = self.copy_of(&view, view.dtype, &order)?;
            }
            inputs.push(view.permute(&order));
        }
        Ok((inputs, output.permute(&order)))
    }

    /// The operand whose layout the result takes: the one that is broadcast along the fewest axes.
    /// Among those, one in the arena is preferred, and then the first.
    fn main_operand<'v>(&self, operands: &'v [View]) -> Option<&'v View> {
        // Of equals, `max_by_key` returns the last.
        operands.iter().rev().max_by_key(|view| {
            let full_axes = (0..view.rank()).filter(|&axis| !view.is_broadcast_along(axis));
            (full_axes.count(), self.draft.is_in_arena(view))
        })
    }
}

/// The element types of a step's inputs, and then of its output.
pub fn dtypes_of(inputs: &[View], output: &View) -> Vec<DType> {
    inputs
        .iter()
        .chain([output])
        .map(|view| view.dtype)
        .collect()
}

/// A step's inputs and output as vectors, if all are contiguous `f32` of one shape.
fn as_flat_floats(inputs: &[View], output: &View) -> Option<(Vec<View>, View)> {
    let flatten = |view: &View| {
        if view.dtype != DType::F32 || view.shape != output.shape {
            return None;
        }
        view.merge(&[])
    };
    let inputs = inputs.iter().map(flatten).collect::<Option<_>>()?;
    Some((inputs, flatten(output)?))
}

/// Whether a view is strided along `inner`, and contiguous along some other axis instead.
fn is_transposed(view: &View, inner: usize) -> bool {
    let has_unit_stride = |axis: usize| view.strides[axis].is(1) && !view.shape[axis].is(1);
    let is_strided = !view.is_broadcast_along(inner) && !has_unit_stride(inner);
    is_strided && (0..view.rank()).any(has_unit_stride)
}
